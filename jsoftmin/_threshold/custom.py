"""The threshold of a user's own error function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.elementary import divide, log
from jsoftmin._backend.rounding import rounded
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria.criterion import Search
from jsoftmin._threshold.implicit import as_root
from jsoftmin._threshold.solver import solve


def custom_threshold(
    error_fn: Callable[..., Array], tol: Values, bracket: tuple[Values, Values], *args: Any
) -> Array:
    """The smallest inverse temperature Λ at which ``error_fn(inv_temp, *args)`` is at most `tol`.

    Use it for the end-to-end error of nested soft minima, as in soft-DTW or a soft shortest path.
    `conformal_quantile` of the thresholds of a sample then calibrates λ. The result is on the safe
    side: `error_fn` has been evaluated there, and was at most `tol`. Derivatives are implicit, in
    `tol`, in `args` and in whatever `error_fn` closes over.

    Each call traces and compiles `error_fn` afresh, so put repeated calls under `jax.jit`.

    Args:
      error_fn: The error, which must not rise with λ. It gives a scalar, or one error for each
        instance of a batch. It must then take one λ for each instance too, and each error must
        depend on its own λ alone. It is never evaluated outside the bracket.
      tol: The tolerance τ > 0. A scalar, or one for each instance.
      bracket: A pair ``(low, high)`` with 0 ≤ low ≤ high < inf, each shaped like `tol`.
      *args: Further arguments of `error_fn`.

    Returns:
      One Λ an instance. It is 0 if low = 0 and the tolerance is met there. It is NaN if the bracket
      holds no root, so that the error is above τ at high or below it at a positive low, and if the
      error is NaN at high or at a positive low. At λ = 0 it may be +inf or NaN, as it is for nested
      soft minima with ``normalize=False``.

    Examples:
      >>> import jsoftmin as jsm
      >>> def error(inv_temp):
      ...     return jsm.softmin([jsm.softmin([0.0, 1.0], inv_temp), 2.0], inv_temp)
      >>> print(f"{jsm.custom_threshold(error, 0.1, (0, 100)):.3f}")
      13.863
      >>> print(jsm.custom_threshold(error, 0.1, (0, 10)))
      nan
    """
    if not callable(error_fn):
        raise TypeError(f"error_fn must be a function of inv_temp, got {type(error_fn).__name__}.")
    tolerance, low, high = _check_limits(tol, bracket)

    def error_at(inv_temp: Array) -> Array:
        return checks.as_floats("The result of error_fn", error_fn(inv_temp, *args))

    like = _one_per_instance(error_at, tolerance.shape, low.shape, high.shape)
    # Tracing turns what the function closes over into arguments that a derivative rule can see.
    traced = jax.make_jaxpr(error_at)(like)
    if traced.out_avals[0].shape != like.shape:
        raise ValueError(
            f"error_fn gave shape {traced.out_avals[0].shape} for an inv_temp of shape "
            f"{like.shape}. Return one error for each inv_temp, or use jax.vmap over the instances."
        )

    def error(operands: list[Any], inv_temp: Array) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, operands, inv_temp)[0].astype(like.dtype)

    limits = (
        rounded(tolerance, like.dtype, up=False),
        rounded(low, like.dtype, up=True),
        rounded(high, like.dtype, up=False),
    )
    return jax.jit(functools.partial(_custom_threshold, error, like.shape))(traced.consts, *limits)


def _check_limits(tol: Values, bracket: Any) -> tuple[Any, Any, Any]:
    try:
        low, high = bracket
    except (TypeError, ValueError):
        raise TypeError(f"bracket must be a pair (low, high), got {bracket!r}.") from None
    tolerance = checks.as_real("tol", tol)
    low, high = checks.as_real("bracket", low), checks.as_real("bracket", high)
    checks.require_if_concrete("tol", tolerance, lambda x: x > 0, "positive")
    rule = "finite and ≥ 0"
    for end in low, high:
        checks.require_if_concrete("bracket", end, lambda x: (x >= 0) & (x < np.inf), rule)
    _common_shape(tolerance.shape, low.shape, high.shape)
    if not (checks.is_traced(low) or checks.is_traced(high)):
        known = np.asarray(high, np.float64)
        ordered = known >= np.asarray(low, np.float64)
        checks.require("bracket's high end", known, ordered, "at least its low end")
    return tolerance, low, high


def _common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"The shapes of tol, the bracket's ends and the error, {shapes}, do not broadcast. "
            "Give each as a scalar, or with one value for each instance."
        ) from None


def _one_per_instance(error_at: Callable[[Array], Array], *shapes: tuple[int, ...]) -> Any:
    """The shape and type of Λ. A weakly typed λ leaves the precision to the function."""
    weak = jax.ShapeDtypeStruct(_common_shape(*shapes), jnp.result_type(float), weak_type=True)
    error = jax.eval_shape(error_at, weak)
    shape = _common_shape(*shapes, error.shape)
    return jax.ShapeDtypeStruct(shape, checks.working_dtype(error.dtype))


def _custom_threshold(
    error: Callable[[list[Any], Array], Array],
    shape: tuple[int, ...],
    operands: list[Any],
    *limits: Array,
) -> Array:
    tol, low, high = (jnp.broadcast_to(x, shape) for x in limits)
    fixed, limit, low, high = lax.stop_gradient((operands, tol, low, high))
    root = solve(_search(functools.partial(error, fixed), limit, low, high))
    found = ~jnp.isnan(root)

    def value(given: Any, inv_temp: Array) -> Array:
        operands, low, high = given
        return error(operands, jnp.where((inv_temp >= low) & (inv_temp <= high), inv_temp, high))

    root = as_root(value, (operands, low, high), tol, jnp.where(found, root, 0))
    return jnp.where(found, root, jnp.nan)


def _search(error: Callable[[Array], Array], tol: Array, low: Array, high: Array) -> Search:
    target = tighten(tol)
    at_low, at_high = lax.map(error, jnp.stack([low, high]))

    def probe(x: Array) -> tuple[Array, Array]:
        inside = jnp.clip(x, low, high)
        used = divide(error(inside), target)
        # The function may be noisy or kinked. With only the sign of the residual, the solver cannot
        # extrapolate, and so stops only at a λ that it has evaluated. NaN counts as too large.
        side = jnp.where(jnp.abs(1 - used) <= noise(tol.dtype), 0, jnp.where(used < 1, 1, -1))
        side = jnp.where(x == inside, side, jnp.where(x > high, 1, -1))
        return side.astype(tol.dtype), log(x / inside) - log(used)

    known = jnp.where(at_high >= target, high, -1)
    known = jnp.where(at_low <= tol, jnp.where(low == 0, 0, known), known)
    has_root = (at_high <= tol) & ((at_low >= target) | (low == 0))
    valid = (tol > 0) & (low >= 0) & (low <= high) & (high < jnp.inf)
    return Search(probe, high, jnp.where(has_root & valid, known, jnp.nan))
