"""The one root finder: secant steps in log λ, then bisection for any row that they fail."""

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
    start = upper if search.start is None else jnp.where(wanted, search.start, 1)
    found, step = _secant(search, start, wanted, layout)
    root = layout.finish_rows(found, step != 0, lambda: _bisect(search, found, upper, step != 0))
    return jnp.where(wanted, snap(root, upper), search.known)


def _secant(search: Search, start: Array, wanted: Array, layout: Layout) -> tuple[Array, Array]:
    """The last iterate, and the last step in log λ, which is 0 once a row has converged."""
    limit = _RESIDUAL * float(jnp.finfo(start.dtype).eps)

    def advance(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, x, last_step, last_height = state
        residual, height = search.probe(x)
        step = -height * jnp.where(count == 0, 1, last_step / (height - last_height))
        step = jnp.where(step * residual < 0, step, -jnp.sign(residual))
        step = jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
        # Near Λ = 0 the root is ill-conditioned and the steps never shrink, so convergence is
        # judged on the residual: the present one, or an estimate of the one after this step.
        settled = (jnp.abs(residual) <= limit) | (last_step == 0)
        span = jnp.abs(step) + jnp.abs(last_step) + jnp.abs(last_height)
        finished = settled | (jnp.abs(residual) * span <= limit)
        x *= exp(jnp.where(settled, 0, step))
        return count + 1, x, jnp.where(finished, 0, jnp.where(jnp.isnan(step), 1, step)), height

    def unfinished(state: tuple[Array, Array, Array, Array]) -> Array:
        return (state[0] < _SECANT_STEPS) & layout.keeps_looping(jnp.sign(jnp.abs(state[2])))

    state = (jnp.int32(0), start, wanted.astype(start.dtype), jnp.zeros_like(start))
    return lax.while_loop(unfinished, advance, state)[1:3]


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
