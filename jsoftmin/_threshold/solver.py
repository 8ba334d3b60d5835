"""The one root finder: quick steps in log λ, then bisection for any row that they fail."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import exp
from jsoftmin._backend.layout import Layout
from jsoftmin._base.margins import snap
from jsoftmin._criteria.criterion import Search

_RESIDUAL = 8  # A row has converged within this many epsilons of its target.

_SECANT_STEPS = 16  # Four or five are usual.
_LONGEST_STEP = 8.0


def solve(search: Search, layout: Layout | None = None) -> Array:
    """The root of each row, which does not depend on the others. A kernel passes its layout."""
    wanted, layout = search.known < 0, layout or Layout()
    upper = jnp.where(wanted, search.upper, 1)
    start = search.upper if search.start is None else search.start
    found, step = (_halley if layout.fixed_steps else _secant)(search, start, wanted, layout)
    root = layout.finish_rows(found, step != 0, lambda: _bisect(search, found, upper, step != 0))
    return jnp.where(wanted, snap(root, upper), search.known)


def _secant(search: Search, start: Array, wanted: Array, layout: Layout) -> tuple[Array, Array]:
    """The last iterate, and the last step in log λ, which is 0 once a row has converged."""

    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, x, last_step, last_height = state
        residual, height = search.probe(x)
        step = -height * jnp.where(count == 0, 1, last_step / (height - last_height))
        slope_error = jnp.abs(last_step) + jnp.abs(last_height)
        return count + 1, *_move(x, residual, step, slope_error, last_step == 0), height

    def unfinished(state: tuple[Array, Array, Array, Array]) -> Array:
        return (state[0] < _SECANT_STEPS) & layout.keeps_looping(jnp.sign(jnp.abs(state[2])))

    start = jnp.where(wanted, start, 1)
    state = (jnp.int32(0), start, wanted.astype(start.dtype), jnp.zeros_like(start))
    return lax.while_loop(unfinished, advance, state)[1:3]


def _halley(search: Search, start: Array, wanted: Array, layout: Layout) -> tuple[Array, Array]:
    """As `_secant`, in a fixed number of steps that each use the height's slope and curvature."""

    @jax.jit  # Traced once, for all the steps.
    def advance(x: Array, last_step: Array, last_residual: Array) -> tuple[Array, Array, Array]:
        ((residual, height), (_, slope)), (_, (_, curvature)) = jax.jvp(
            lambda x: jax.jvp(search.probe, (x,), (x,)), (x,), (x,)
        )
        newton, bend = -height / slope, curvature / slope
        step = newton / jnp.clip(1 + newton * bend / 2, 0.5, 2)
        # The progress that the last step made is what vouches for the derivatives.
        slope_error = jnp.abs(step * bend) + jnp.abs(residual / last_residual)
        return *_move(x, residual, step, slope_error, last_step == 0), residual

    state = start, wanted.astype(start.dtype), jnp.zeros_like(start)
    for _ in range(layout.fixed_steps):
        state = advance(*state)
    return state[:2]


def _move(
    x: Array, residual: Array, step: Array, slope_error: Array, is_done: Array
) -> tuple[Array, Array]:
    """Takes a step, or a unit step if it points the wrong way. The last one is returned as 0."""
    limit = _RESIDUAL * float(jnp.finfo(x.dtype).eps)
    step = jnp.where(step * residual < 0, step, -jnp.sign(residual))
    step = jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
    # Near Λ = 0 the root is ill-conditioned and the steps never shrink, so convergence is
    # judged on the residual: the present one, or an estimate of the one after this step.
    settled = (jnp.abs(residual) <= limit) | is_done
    finished = settled | (jnp.abs(residual) * (jnp.abs(step) + slope_error) <= limit)
    x *= exp(jnp.where(settled, 0, step))
    return x, jnp.where(finished, 0, jnp.where(jnp.isnan(step), 1, step))


def _bisect(search: Search, root: Array, upper: Array, wanted: Array) -> Array:
    """Replaces the wanted roots. Halving the range of their bit patterns always ends."""
    dtype, integer = root.dtype, jnp.dtype(f"int{8 * root.dtype.itemsize}")

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = high - (high - low) // 2
        # A residual of exactly 0 proves nothing: at a tiny λ, all its terms underflow.
        meets = search.probe(lax.bitcast_convert_type(middle, dtype))[0] > 0
        meets |= middle == high
        return jnp.where(meets, low, middle), jnp.where(meets, middle, high)

    high = lax.bitcast_convert_type(jnp.where(wanted, upper, root), integer)
    bracket = jnp.where(wanted, 0, high), high
    _, high = lax.while_loop(lambda b: jnp.any(b[1] - b[0] > 1), halve, bracket)
    return lax.bitcast_convert_type(high, dtype)
