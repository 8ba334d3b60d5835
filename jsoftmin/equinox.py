"""The self-calibrating soft-min as a stateful Equinox layer."""

from typing import Any

import jax
from jax import Array

from jsoftmin import layer
from jsoftmin._base.checks import Values
from jsoftmin._calibrate.conclude import Calibration

try:
    import equinox as eqx
except ImportError as error:
    raise ImportError(
        "jsoftmin.equinox needs Equinox. Install it, from the source tree, with: "
        'pip install ".[equinox]"',
        name="equinox",
    ) from error

__all__ = ["SoftMin"]


class SoftMin(eqx.nn.StatefulLayer):
    """A soft-min that finds its own temperature in training, and freezes it in inference.

    Args:
      inference: Whether the temperature is frozen. `eqx.nn.inference_mode` sets it.
      **options: The arguments of `layer.configure`, such as `anneal_steps` or `rtol`.

    Attributes:
      settings: The `layer.Settings`.
      index: Where the `layer.State` is. Its `inv_temp` is the floor for a learned temperature.
      log_inv_temp: The parameter of a learned temperature; otherwise None.

    Examples:
      >>> import equinox as eqx, jax
      >>> batch, held_out = jax.random.uniform(jax.random.key(0), (2, 500, 8))
      >>> softmin, state = eqx.nn.make_with_state(SoftMin)()
      >>> values, state = softmin(batch, state)
      >>> calibration, state = softmin.calibrate(held_out, state)
      >>> values, state = eqx.nn.inference_mode(softmin)(batch, state)
      >>> softmin.kind(state)
      'certified'
    """

    settings: layer.Settings = eqx.field(static=True)
    index: eqx.nn.StateIndex
    log_inv_temp: Array | None
    inference: bool

    def __init__(self, *, inference: bool = False, **options: Any) -> None:
        self.settings = layer.configure(**options)
        self.index = eqx.nn.StateIndex(layer.init(self.settings))
        self.log_inv_temp = layer.init_log_inv_temp(self.settings)
        self.inference = inference

    def __call__(
        self,
        costs: Values,
        state: eqx.nn.State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        **options: Any,
    ) -> tuple[Array, eqx.nn.State]:
        """`layer.apply`. `inference` overrides the mode for this call, and `key` is ignored."""
        frozen = self.inference if inference is None else inference
        mode: Any = {"training": not frozen, "log_inv_temp": self.log_inv_temp}
        output, new = layer.apply(self.settings, state.get(self.index), costs, **mode, **options)
        return output, state if frozen else self._with(new, state)

    def calibrate(
        self, costs: Values, state: eqx.nn.State, **options: Any
    ) -> tuple[Calibration, eqx.nn.State]:
        """`layer.calibrate` on held-out costs. The next call in training mode undoes it."""
        result, new = layer.calibrate(self.settings, state.get(self.index), costs, **options)
        return result, self._with(new, state)

    def coverage(self, costs: Values, state: eqx.nn.State, **options: Any) -> Array:
        """`layer.coverage`."""
        own = state.get(self.index)
        return layer.coverage(self.settings, own, costs, log_inv_temp=self.log_inv_temp, **options)

    def tolerance(self, costs: Values | None, state: eqx.nn.State, **options: Any) -> Array:
        """`layer.tolerance`."""
        return layer.tolerance(self.settings, state.get(self.index), costs, **options)

    def inv_temp(self, state: eqx.nn.State) -> Array:
        """`layer.inv_temp`."""
        return layer.inv_temp(self.settings, state.get(self.index), self.log_inv_temp)

    def kind(self, state: eqx.nn.State) -> Any:
        """`layer.kind`."""
        return layer.kind(self.settings, state.get(self.index))

    def _with(self, new: layer.State, state: eqx.nn.State) -> eqx.nn.State:
        # `State.set` refuses a state that has moved onto the mesh of sharded costs.
        structure = jax.tree.structure(state.substate(self))
        return state.update(jax.tree.unflatten(structure, jax.tree.leaves(new)))
