"""What a layer is asked to do, checked once."""

import dataclasses
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jsoftmin._backend.mesh import AxisName, axis_names
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._base.margins import noise
from jsoftmin._criteria import get_criterion
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._quantile.rank import as_meant, check_alpha, required_instances
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._threshold.goal import Goal, check_goal

DEFAULT_RTOL = 0.2
"""The `rtol` of a layer that needs a tolerance and has none."""

Temperature = Literal["calibrated", "fixed", "per-instance", "learned"]
Gradient = Literal["stop", "implicit", "smooth"]
Output = Literal["value", "weights", "log_weights"]
Tolerance = ArrayLike | Callable[[Any], ArrayLike]

_ANNEAL_STEPS = 800
_WINDOW = 256
_WINDOW_MISSES = 4  # The default window holds at least this many thresholds above the quantile.
_GRADIENTS = {"calibrated": get_args(Gradient), "per-instance": ("stop", "implicit")}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Schedule:
    at: Callable[[Any], ArrayLike]

    def positive_at(self, step: Array) -> Array:
        """Many schedules end at 0, which stands for the limit of a tiny tolerance."""
        value, first = (jnp.asarray(self.at(x)) for x in (step.astype(jnp.int32), 0))
        # Once compiled, a schedule may pass 0 by the rounding of its first value.
        is_zero = (value <= 0) & (value >= -noise(np.float32) * first)
        return jnp.where(is_zero, checks.least_tol(np.float32), value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked arguments of `configure`: a pytree, and hashable unless a number is traced."""

    anneal_steps: Any
    rtol: Any
    tol: Any
    inv_temp: Any
    alpha: float | Fraction = dataclasses.field(metadata={"static": True})
    criterion: str = dataclasses.field(metadata={"static": True})
    normalize: bool = dataclasses.field(metadata={"static": True})
    temperature: Temperature = dataclasses.field(metadata={"static": True})
    gradient: Gradient = dataclasses.field(metadata={"static": True})
    output: Output = dataclasses.field(metadata={"static": True})
    axis: Axis = dataclasses.field(metadata={"static": True})
    maximize: bool = dataclasses.field(metadata={"static": True})
    axis_name: AxisName = dataclasses.field(metadata={"static": True})
    window: int = dataclasses.field(metadata={"static": True})

    @property
    def anneals(self) -> bool:
        """Whether training follows the layer's own schedule, and no tolerance."""
        return self.anneal_steps is not None

    @property
    def limited(self) -> Criterion:
        """The criterion that the tolerance limits."""
        return get_criterion(self.criterion, self.normalize)

    def goal(self, step: Array) -> Goal:
        """The tolerances after this many batches."""
        tol, rtol = (
            x.positive_at(step) if isinstance(x, _Schedule) else x for x in (self.tol, self.rtol)
        )
        tol, rtol = jax.tree.map(jnp.asarray, (tol, rtol))
        return Goal(tol, rtol, self.limited)

    def check(
        self,
        costs: Values,
        weights: Values | None,
        log_weights: Values | None,
        where: Values | None,
    ) -> Arguments:
        """Checks the arguments of a call."""
        given = check_arguments(
            costs, self.axis, weights, log_weights, where, self.maximize, self.normalize
        )
        get_criterion(self.criterion, self.normalize, has_prior=given.weights is not None)
        return given


def configure(
    *,
    anneal_steps: ArrayLike | None = None,
    tol: Tolerance | None = None,
    rtol: Tolerance | None = None,
    alpha: float | Fraction = 0.1,
    criterion: str = "error",
    normalize: bool = True,
    temperature: Temperature | None = None,
    inv_temp: ArrayLike | None = None,
    gradient: Gradient = "stop",
    output: Output = "value",
    axis: Axis = -1,
    maximize: bool = False,
    axis_name: AxisName = None,
    window: int | None = None,
) -> Settings:
    """The settings of a layer. With none, it chooses its own λ and anneals it.

    Arguments not listed below are those of `threshold`.

    Args:
      anneal_steps: The number of batches over which to anneal: the length of the run. The default
        is 800. It goes with no tolerance, and with the default `temperature` and `gradient`.
      tol: As in `jsoftmin.calibrate`. λ then follows it, and is not annealed. It is a scalar, or a
        function of the number of batches seen, such as an Optax schedule.
      rtol: Likewise. It is `DEFAULT_RTOL` if `temperature` or `gradient` needs a tolerance.
      alpha: The miscoverage level, a number in (0, 1).
      temperature: ``"calibrated"`` is one λ found from the batches, and the default. ``"fixed"``
        is `inv_temp`, and the default if that is given. ``"per-instance"`` is each instance's own
        threshold. ``"learned"`` is a parameter that starts at `inv_temp`, or at 1.
      inv_temp: The fixed λ, or the first value of a learned one.
      gradient: How training differentiates λ. ``"stop"`` holds it constant. ``"implicit"`` uses the
        batch's own conformal quantile and ``"smooth"`` its `smooth_quantile`, each with its exact
        derivative. A batch too small for the rank gets the running λ, held constant.
      output: ``"value"`` for `softmin`, ``"weights"`` for `gibbs_weights`, or ``"log_weights"``.
        With weights, the model sets their sharpness, so the layer picks λ early and then holds it.
      axis_name: The mapped axes whose instances share one state. By default, those axes of a
        `shard_map` over which the costs vary and the state does not.
      window: How many recent instances the running λ rests on. The default is 256, or 4/α if more.

    Examples:
      >>> configure(inv_temp=2.0).temperature
      'fixed'
    """
    if checks.is_traced(alpha):
        raise TypeError("alpha sets the size of the state, so it cannot be traced. Pass a number.")
    check_alpha(alpha)
    alpha = alpha if isinstance(alpha, Fraction) else float(str(np.asarray(alpha)[()]))
    temperature, inv_temp = _check_temperature(temperature, inv_temp, gradient)
    _check_choice("output", output, get_args(Output))

    if tol is None and rtol is None and temperature == "calibrated" and gradient == "stop":
        steps = _ANNEAL_STEPS if anneal_steps is None else anneal_steps
        anneal_steps = _scalar("anneal_steps", steps, lambda x: x >= 1, "at least 1")
    elif anneal_steps is not None:
        raise ValueError(
            "anneal_steps goes with no tol, rtol, inv_temp, temperature or gradient, since each of "
            "those sets λ another way. To anneal a tolerance, pass an Optax schedule as it."
        )
    if temperature == "fixed" and (callable(tol) or callable(rtol)):
        raise ValueError("A fixed temperature counts no steps, so its tolerance must be a number.")
    if get_criterion(criterion, normalize).limits_above and tol is None:
        raise ValueError(f"criterion={criterion!r} has no cost units, so it needs tol, alone.")
    rtol = DEFAULT_RTOL if tol is None and rtol is None else rtol
    first = (x(0) if callable(x) else x for x in (tol, rtol))
    tol_0, rtol_0 = map(_scalar, ("tol", "rtol"), first)
    like: Any = np.zeros(1, np.float32)
    check_goal(Arguments(like, None, None, 0, False), tol_0, rtol_0, criterion, normalize)

    return Settings(
        anneal_steps=anneal_steps,
        rtol=_Schedule(rtol) if callable(rtol) else rtol_0,
        tol=_Schedule(tol) if callable(tol) else tol_0,
        inv_temp=inv_temp,
        alpha=alpha,
        criterion=criterion,
        normalize=bool(normalize),
        temperature=temperature,
        gradient=gradient,
        output=output,
        axis=axes[0] if len(axes := checks.axis_tuple(axis)) == 1 else axes,
        maximize=bool(maximize),
        axis_name=None if axis_name is None else axis_names(axis_name),
        window=_check_window(window, alpha),
    )


def _check_temperature(kind: Any, inv_temp: Any, gradient: Gradient) -> tuple[Temperature, Any]:
    if kind is None:
        kind = "calibrated" if inv_temp is None else "fixed"
    if isinstance(kind, int | float):
        raise ValueError(
            f"temperature names a kind, got {kind}. To fix it, pass inv_temp=1/temperature."
        )
    _check_choice("temperature", kind, get_args(Temperature))
    _check_choice(f"With temperature={kind!r}, gradient", gradient, _GRADIENTS.get(kind, ("stop",)))
    if kind == "fixed" and inv_temp is None:
        raise ValueError("temperature='fixed' needs inv_temp. Pass the λ to use.")
    if kind in _GRADIENTS and inv_temp is not None:
        raise ValueError(f"temperature={kind!r} finds its own inv_temp. Drop one of them.")
    if kind != "learned":
        return kind, _scalar("inv_temp", inv_temp, lambda x: x >= 0, checks.INV_TEMP_RULE)
    start, info = 1.0 if inv_temp is None else inv_temp, np.finfo(np.float32)
    rule = "positive and finite"
    return kind, _scalar("inv_temp", start, lambda x: (x >= info.tiny) & (x <= info.max), rule)


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def _scalar(
    name: str, value: Any, allows: Callable[[Any], Any] = lambda x: x > 0, rule: str = "positive"
) -> Any:
    if value is None:
        return None
    array = checks.as_scalar(name, value, "A layer has one for all instances.")
    checks.require_if_concrete(name, array, allows, rule)
    return array if checks.is_traced(array) else float(array)


def _check_window(window: int | None, alpha: float | Fraction) -> int:
    if window is None:
        return max(_WINDOW, int(_WINDOW_MISSES / alpha))
    window = checks.static_integer("window", window)
    if (window + 1) * as_meant(alpha) < 1:
        with jax.ensure_compile_time_eval():
            least = required_instances(alpha)
        raise ValueError(f"window must be at least {least} for alpha={alpha}, got {window}.")
    return window
