"""The self-calibrating soft-min as a Flax NNX module."""

from importlib import metadata
from typing import Any

from jax import Array

from jsoftmin import layer
from jsoftmin._base.checks import Values
from jsoftmin._calibrate.conclude import Calibration

try:
    from flax import nnx
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"jsoftmin.nnx needs a Flax whose NNX works with JAX {metadata.version('jax')} ({error}). "
        'If Flax is missing, install it, from the source tree, with: pip install ".[flax]". '
        "Otherwise it does not match this JAX: upgrade Flax or, if it is the newest, go back one "
        "release of JAX. "
        "jsoftmin.layer and jsoftmin.equinox need no Flax.",
        name="flax",
    ) from error

__all__ = ["SoftMin", "TemperatureStat"]


class TemperatureStat(nnx.BatchStat):
    """The type of a `SoftMin`'s state. It is no `nnx.Param`, so no optimiser touches it."""


class _Stats(nnx.Module):
    """One variable for each field of a `layer.State`."""

    def __init__(self, state: layer.State) -> None:
        for name, value in state._asdict().items():
            setattr(self, name, TemperatureStat(value))

    def read(self) -> layer.State:
        return layer.State(*(getattr(self, name).get_value() for name in layer.State._fields))

    def write(self, state: layer.State) -> None:
        for name, value in state._asdict().items():
            getattr(self, name).set_value(value)


class SoftMin(nnx.Module):
    """A soft-min that finds its own temperature in training, and freezes it in eval.

    Args:
      use_running_average: Whether to start in eval mode. `train`, `eval` and `nnx.view` set it.
      rngs: Unused, as the layer draws no keys. `nnx.bridge.to_linen` passes it.
      **options: The arguments of `layer.configure`, such as `anneal_steps` or `rtol`.

    Attributes:
      settings: The `layer.Settings`.
      log_inv_temp: The `nnx.Param` of a learned temperature; otherwise None.

    Examples:
      >>> import jax
      >>> batch, held_out = jax.random.uniform(jax.random.key(0), (2, 500, 8))
      >>> softmin = SoftMin()
      >>> softmin(batch).shape, softmin.kind
      ((500,), 'running')
      >>> calibration = softmin.calibrate(held_out)
      >>> softmin.eval()
      >>> softmin(batch).shape, softmin.kind
      ((500,), 'certified')
    """

    def __init__(
        self,
        *,
        use_running_average: bool = False,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> None:
        self.settings = layer.configure(**options)
        self.use_running_average = use_running_average
        self.stats = _Stats(layer.init(self.settings))
        start = layer.init_log_inv_temp(self.settings)
        self.log_inv_temp = None if start is None else nnx.Param(start)

    def __call__(
        self, costs: Values, *, use_running_average: bool | None = None, **options: Any
    ) -> Array:
        """`layer.apply`. `use_running_average` overrides the mode for this call."""
        frozen = self.use_running_average if use_running_average is None else use_running_average
        mode: Any = {"training": not frozen, "log_inv_temp": self._parameter}
        output, state = layer.apply(self.settings, self.state, costs, **mode, **options)
        if not frozen and self.settings.temperature != "fixed":
            self.stats.write(state)
        return output

    def calibrate(self, costs: Values, **options: Any) -> Calibration:
        """`layer.calibrate` on held-out costs. The next call in training mode undoes it."""
        result, state = layer.calibrate(self.settings, self.state, costs, **options)
        self.stats.write(state)
        return result

    def coverage(self, costs: Values, **options: Any) -> Array:
        """`layer.coverage`."""
        parameter = self._parameter
        return layer.coverage(self.settings, self.state, costs, log_inv_temp=parameter, **options)

    def tolerance(self, costs: Values | None = None, **options: Any) -> Array:
        """`layer.tolerance`."""
        return layer.tolerance(self.settings, self.state, costs, **options)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` set the mode.

        Args:
          use_running_average: If true, the temperature is frozen.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    @property
    def state(self) -> layer.State:
        """The `layer.State`. Its `inv_temp` is the floor for a learned temperature."""
        return self.stats.read()

    @property
    def inv_temp(self) -> Array:
        """`layer.inv_temp`."""
        return layer.inv_temp(self.settings, self.state, self._parameter)

    @property
    def kind(self) -> Any:
        """`layer.kind`."""
        return layer.kind(self.settings, self.state)

    @property
    def _parameter(self) -> Array | None:
        return None if self.log_inv_temp is None else self.log_inv_temp.get_value()
