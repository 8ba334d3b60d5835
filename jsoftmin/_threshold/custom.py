"""The threshold of a user's own error function."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.elementary import divide, log
from jsoftmin._backend.mesh import varying_along, varying_in
from jsoftmin._backend.pair_program import Program, record
from jsoftmin._backend.rounding import rounded
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria.criterion import Search
from jsoftmin._threshold.implicit import as_root
from jsoftmin._threshold.solver import solve

_WIDENING = 16  # An open bracket grows by this factor a step.


def custom_threshold(
    error_fn: Callable[..., Array],
    tol: Values,
    bracket: tuple[Values, Values] = (0, math.inf),
    *args: Any,
    rises: bool = False,
) -> Array:
    """The inverse temperature Λ at which ``error_fn(inv_temp, *args)`` just meets `tol`.

    Use it for the end-to-end error of nested soft minima, as in soft-DTW or a soft shortest path.
    `conformal_quantile` of the thresholds of a sample then calibrates λ. The result is on the safe
    side: `error_fn` has been evaluated there, and was at most `tol`. Derivatives are implicit, in
    `tol`, in `args` and in whatever `error_fn` closes over.

    An eager call traces `error_fn` again, and compiles again only if its operations have changed.

    Args:
      error_fn: The error, which must be monotone in λ. It gives a scalar, or one error for each
        instance of a batch. It must then take one λ for each instance too, and each error must
        depend on its own λ alone. It is never evaluated outside the bracket.
      tol: The tolerance τ > 0. A scalar, or one for each instance.
      bracket: A pair ``(low, high)`` with 0 ≤ low ≤ high ≤ inf, each shaped like `tol`.
      *args: Further arguments of `error_fn`.
      rises: If false, the error falls with λ, and Λ is the smallest λ that meets `tol`. If true, it
        rises, as a divergence from a prior does, and Λ is the largest.

    Returns:
      One Λ an instance. If the root lies beyond an end of the bracket, the result is that end if it
      is 0 or inf, and else NaN. An error of NaN counts as too large at an end of 0 or inf, where
      many formulas are undefined. At any other end it gives NaN, as does an error that is
      seen to move against `rises`.

    Examples:
      >>> import jsoftmin as jsm
      >>> def error(inv_temp):
      ...     return jsm.softmin([jsm.softmin([0.0, 1.0], inv_temp), 2.0], inv_temp)
      >>> print(f"{jsm.custom_threshold(error, 0.1):.3f}")
      13.863
      >>> print(jsm.custom_threshold(error, 0.1, (0, 10)))
      nan
    """
    if not callable(error_fn):
        raise TypeError(f"error_fn must be a function of inv_temp, got {type(error_fn).__name__}.")
    tolerance, low, high = _check_limits(tol, bracket)

    def error_at(inv_temp: Array) -> Array:
        return checks.as_floats("The result of error_fn", error_fn(inv_temp, *args))

    # A weakly typed λ leaves the precision to the function.
    shapes = tolerance.shape, low.shape, high.shape
    weak = jax.ShapeDtypeStruct(_common_shape(*shapes), jnp.result_type(float), weak_type=True)
    like = jnp.zeros_like(jax.eval_shape(error_at, weak))
    shape, dtype = _common_shape(*shapes, like.shape), checks.working_dtype(like.dtype)
    limits = [
        jnp.broadcast_to(rounded(x, dtype, up=up), shape)
        for x, up in [(tolerance, False), (low, True), (high, False)]
    ]
    tolerance, low, high = varying_along(varying_in([like, *limits]), limits)
    # Tracing turns what the function closes over into arguments that a derivative rule can see.
    traced = jax.make_jaxpr(error_at)(low)
    if traced.out_avals[0].shape != shape:
        raise ValueError(
            f"error_fn gave shape {traced.out_avals[0].shape} for an inv_temp of shape "
            f"{shape}. Return one error for each inv_temp, or use jax.vmap over the instances."
        )

    def error(given: Any, inv_temp: Array) -> Array:
        operands, low, high = given
        is_inside = (inv_temp >= low) & (inv_temp <= high) & (inv_temp < jnp.inf)
        inv_temp = jnp.where(is_inside, inv_temp, _inside(low, high))
        return jax.core.eval_jaxpr(traced.jaxpr, operands, inv_temp)[0].astype(dtype)

    # Only the solver is cached, so the derivatives always follow the function's present rules.
    program, constants = record(traced)
    root = _solve(program, bool(rises), *lax.stop_gradient((constants, tolerance, low, high)))
    found = ~jnp.isnan(root)
    given = traced.consts, *lax.stop_gradient((low, high))
    return jnp.where(found, as_root(error, given, tolerance, jnp.where(found, root, 0)), jnp.nan)


def _check_limits(tol: Values, bracket: Any) -> tuple[Any, Any, Any]:
    try:
        low, high = bracket
    except (TypeError, ValueError):
        raise TypeError(f"bracket must be a pair (low, high), got {bracket!r}.") from None
    tolerance = checks.as_real("tol", tol)
    low, high = checks.as_real("bracket", low), checks.as_real("bracket", high)
    checks.require_if_concrete("tol", tolerance, lambda x: x > 0, "positive")
    rule = "finite and ≥ 0 at its low end"
    checks.require_if_concrete("bracket", low, lambda x: (x >= 0) & (x < np.inf), rule)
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve(
    program: Program, rises: bool, constants: list[Any], tol: Array, low: Array, high: Array
) -> Array:
    """An error that rises with λ falls with 1/λ, so that is what the solver then looks for."""

    def inv_temp(x: Array) -> Array:
        return jnp.clip(divide(1, x), low, high) if rises else x

    def error(x: Array) -> Array:
        return program(constants, [inv_temp(x)], []).astype(tol.dtype)

    ends = (divide(1, high), divide(1, jnp.abs(low))) if rises else (low, high)
    is_valid = (tol > 0) & (low >= 0) & (low <= high) & (low < jnp.inf)
    return inv_temp(solve(_search(error, jnp.where(is_valid, tol, jnp.nan), *ends)))


def _inside(low: Array, high: Array) -> Array:
    """A finite point of the bracket: the high end, if it has one."""
    return jnp.where(high < jnp.inf, high, jnp.maximum(2 * low, 1))


def _close(
    error: Callable[[Array], Array], tol: Array, low: Array, high: Array
) -> tuple[Array, Array, Array]:
    """The error at `low`, a finite high end that meets `tol` if any does, and the error there."""
    last = jnp.finfo(tol.dtype).max / _WIDENING**2

    def widens(x: Array, at_x: Array) -> Array:
        return (high == jnp.inf) & ~(at_x <= tol) & (x < last) & (tol > 0)

    # One loop serves both ends, so that the function is compiled once for them.
    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, at_low, x, at_x = state
        x = jnp.where(widens(x, at_x), x * _WIDENING, x)
        x = jnp.where(count == 0, low, jnp.where(count == 1, _inside(low, high), x))
        at_x = error(x)
        return count + 1, jnp.where(count == 0, at_x, at_low), x, at_x

    state = jnp.int32(0), low, low, low
    return lax.while_loop(lambda s: (s[0] < 2) | jnp.any(widens(*s[2:])), advance, state)[1:]


def _search(error: Callable[[Array], Array], tol: Array, low: Array, high: Array) -> Search:
    target, is_open = tighten(tol), high == jnp.inf
    at_low, high, at_high = _close(error, tol, low, high)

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
    is_beyond = is_open & (at_high > tol) & ~(at_low <= tol)  # Else it moves the wrong way.
    otherwise = jnp.where(is_beyond, jnp.inf, jnp.full_like(tol, jnp.nan))
    return Search(probe, high, jnp.where(has_root, known, otherwise))
