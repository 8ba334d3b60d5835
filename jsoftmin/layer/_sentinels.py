"""Finds the huge finite costs that were written where +inf or a mask was meant."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._candidates import Tile

# A gap alone does not make a sentinel: two heads that share a mode leave one too. So a sentinel is
# either a number that people type, `GAP` times above the cheaper costs, or is vast on both counts.
GAP = 256.0
_TYPED = (1e4, 65504.0, 1e5, 1e6, 1e7, 1e8, 1e9)
_VAST_SIZE, _VAST_GAP = 5e5, 1e5
# A typed number may have been rounded, and added to an ordinary cost.
_ROUNDING, _ADDED = 1e-3, 16.0


def ordinary_costs(tile: Tile) -> tuple[Array, Array, Array]:
    """The worst cost that is no sentinel, and whether the row is suspect or invalid.

    The two best costs always count as ordinary. The row is suspect if either might not be.
    """
    signed = tile.candidates.signed
    costs, best = tile.if_present(signed(tile.candidates.costs), jnp.inf), signed(tile.best)
    runner_up = tile.layout.min(jnp.where(costs > best, costs, jnp.inf))

    def climb(last: tuple[Array, Array]) -> tuple[Array, Array]:
        level = jnp.maximum(jnp.abs(best), jnp.abs(last[0]))
        top = tile.layout.max(jnp.where(_is_sentinel(costs, level), -jnp.inf, costs))
        return jnp.maximum(top, last[0]), last[0]

    start = jnp.where(runner_up < jnp.inf, runner_up, best)
    top, _ = lax.while_loop(
        lambda last: jnp.any(last[0] > last[1]), climb, (start, jnp.full_like(start, -jnp.inf))
    )
    is_suspect = _is_sentinel(runner_up, jnp.abs(best)) | (_off_typed(best) <= 0)
    return top, is_suspect, tile.is_invalid(tile.sum(tile.excess))


def _is_sentinel(costs: Array, level: Array) -> Array:
    """Whether a cost is one, if `level` is the largest magnitude among the cheaper costs."""
    is_typed = (_off_typed(costs) <= _ADDED * level) & (costs >= GAP * level)
    return is_typed | (costs >= jnp.maximum(_VAST_SIZE, _VAST_GAP * level))


def _off_typed(costs: Array) -> Array:
    return functools.reduce(jnp.minimum, (jnp.abs(costs - x) - _ROUNDING * x for x in _TYPED))
