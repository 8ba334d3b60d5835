"""What a layer is asked to do, checked once."""

import dataclasses
import operator
from fractions import Fraction
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax.typing import ArrayLike

from jsoftmin._backend.mesh import AxisName, axis_names
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._quantile.rank import check_alpha, required_instances
from jsoftmin._softmin.arguments import Arguments, check_arguments

DEFAULT_RTOL = 0.2
"""The `rtol` of a layer that is given no tolerance."""

Temperature = Literal["calibrated", "fixed", "per-instance", "learned"]
Gradient = Literal["stop", "implicit", "smooth"]
Output = Literal["value", "weights"]

_WINDOW = 256
_WINDOW_MISSES = 4  # The default window holds at least this many thresholds above the quantile.
_GRADIENTS = {"calibrated": get_args(Gradient), "per-instance": ("stop", "implicit")}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked arguments of `configure`: a pytree, and hashable unless a number is traced."""

    rtol: Any
    tol: Any
    inv_temp: Any
    alpha: float | Fraction = dataclasses.field(metadata={"static": True})
    temperature: Temperature = dataclasses.field(metadata={"static": True})
    gradient: Gradient = dataclasses.field(metadata={"static": True})
    output: Output = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    maximize: bool = dataclasses.field(metadata={"static": True})
    axis_name: AxisName = dataclasses.field(metadata={"static": True})
    window: int = dataclasses.field(metadata={"static": True})

    def check(self, costs: Values, weights: Values | None, where: Values | None) -> Arguments:
        """Checks the arguments of a call."""
        return check_arguments(costs, self.axis, weights, where, self.maximize, keep_level=True)


def configure(
    *,
    rtol: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    alpha: float | Fraction = 0.1,
    temperature: Temperature | None = None,
    inv_temp: ArrayLike | None = None,
    gradient: Gradient = "stop",
    output: Output = "value",
    axis: int = -1,
    maximize: bool = False,
    axis_name: AxisName = None,
    window: int | None = None,
) -> Settings:
    """The settings of a layer.

    Args:
      rtol: The error to allow, as a share of each instance's spread; see `tolerance`. It is
        `DEFAULT_RTOL` if `tol` is not given either.
      tol: The error to allow, in the units of the costs. With `rtol`, both must hold.
      alpha: The miscoverage level, a number in (0, 1).
      temperature: ``"calibrated"`` is a running quantile of the thresholds, and the default.
        ``"fixed"`` is `inv_temp`, and the default if that is given. ``"per-instance"`` is each
        instance's own threshold. ``"learned"`` is a parameter that starts at `inv_temp`, or at 1.
      inv_temp: The fixed λ, or the first value of a learned one.
      gradient: How training differentiates λ. ``"stop"`` holds it constant. ``"implicit"`` uses the
        batch's own conformal quantile and ``"smooth"`` its `smooth_quantile`, each with its exact
        derivative. A batch too small for the rank gets the running λ, held constant.
      output: ``"value"`` for `softmin`, or ``"weights"`` for `gibbs_weights`.
      axis: As in `softmin`.
      maximize: As in `softmin`.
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
    if temperature is None:
        temperature = "calibrated" if inv_temp is None else "fixed"
    if isinstance(temperature, int | float):
        raise ValueError(
            f"temperature names a kind, got {temperature}. To fix it, pass inv_temp=1/temperature."
        )
    _check_choice("temperature", temperature, get_args(Temperature))
    _check_choice("output", output, get_args(Output))
    gradients = _GRADIENTS.get(temperature, ("stop",))
    _check_choice(f"With temperature={temperature!r}, gradient", gradient, gradients)
    if temperature == "fixed" and inv_temp is None:
        raise ValueError("temperature='fixed' needs inv_temp. Pass the λ to use.")
    if temperature in _GRADIENTS and inv_temp is not None:
        raise ValueError(f"temperature={temperature!r} finds its own inv_temp. Drop one of them.")
    least = checks.least_tol(np.float32)
    if temperature == "learned":
        start = 1.0 if inv_temp is None else inv_temp
        inv_temp = _scalar("inv_temp", start, least, "positive and finite", np.finfo("f").max)
    return Settings(
        rtol=_scalar("rtol", DEFAULT_RTOL if rtol is None and tol is None else rtol, least),
        tol=_scalar("tol", tol, least),
        inv_temp=_scalar("inv_temp", inv_temp, 0, checks.INV_TEMP_RULE),
        alpha=alpha,
        temperature=temperature,
        gradient=gradient,
        output=output,
        axis=_integer("axis", axis),
        maximize=bool(maximize),
        axis_name=None if axis_name is None else axis_names(axis_name),
        window=_check_window(window, alpha),
    )


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")


def _scalar(name: str, value: Any, least: float, rule: str = "positive", most: Any = np.inf) -> Any:
    if value is None:
        return None
    array = checks.as_real(name, value)
    if array.ndim:
        raise ValueError(f"A layer's {name} must be a scalar, got shape {array.shape}.")
    if checks.is_traced(array):
        return array
    known = np.asarray(array, np.float64)
    checks.require(name, known, np.asarray((known >= least) & (known <= most)), rule)
    return float(known)


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be one static integer, got {value!r}.") from None


def _check_window(window: int | None, alpha: float | Fraction) -> int:
    if window is None:
        return max(_WINDOW, int(_WINDOW_MISSES / alpha))
    if _integer("window", window) * alpha < 1 - alpha:
        with jax.ensure_compile_time_eval():
            least = required_instances(alpha)
        raise ValueError(f"window must be at least {least} for alpha={alpha}, got {window}.")
    return operator.index(window)
