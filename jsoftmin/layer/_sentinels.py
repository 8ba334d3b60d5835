"""Finds the huge finite costs that were written where +inf or a mask was meant."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._softmin.candidates import Tile

# A gap alone does not make a sentinel: two heads that share a mode leave one too. So a sentinel is
# a number that people type, or is vast. The less it looks typed, the wider the gap that it needs.
_WRITTEN = np.array([*10.0 ** np.arange(4, 13), 65504, 2**31])
_TYPED = np.union1d(_WRITTEN, _WRITTEN.astype(jnp.bfloat16).astype(float)).tolist()
_EXACT_GAP, GAP = 8.0, 256.0
_VAST_SIZE, _VAST_GAP = 5e5, 1e5
# A typed number may have been rounded, and added to an ordinary cost.
_ROUNDING, _ADDED = 1e-3, 16.0


def ordinary_costs(tile: Tile) -> tuple[Array, Array, Array]:
    """The worst cost that is no sentinel, and whether the row is suspect or invalid.

    A best cost of 0 shows no units, so the next one is kept; the row is suspect if it might not be.
    """
    signed = tile.candidates.signed
    costs, best = tile.if_present(signed(tile.candidates.costs), jnp.inf), signed(tile.best)
    runner_up = tile.layout.min(jnp.where(costs > best, costs, jnp.inf))
    off = _off_typed(costs)
    is_alone = _is_sentinel(runner_up, _off_typed(runner_up), jnp.abs(best))
    is_suspect = is_alone & (best == 0) & (runner_up < jnp.inf)

    def climb(last: tuple[Array, Array]) -> tuple[Array, Array]:
        level = jnp.maximum(jnp.abs(best), jnp.abs(last[0]))
        top = tile.layout.max(jnp.where(_is_sentinel(costs, off, level), -jnp.inf, costs))
        return jnp.maximum(top, last[0]), last[0]

    start = jnp.where(is_alone & ~is_suspect, best, runner_up)
    top, _ = lax.while_loop(
        lambda last: jnp.any(last[0] > last[1]), climb, (start, jnp.full_like(start, -jnp.inf))
    )
    return top, is_suspect, tile.is_invalid(tile.sum(tile.excess))


def _is_sentinel(costs: Array, off: Array, level: Array) -> Array:
    """Whether a cost is one, if `level` is the largest magnitude among the cheaper costs."""
    is_exact = (off <= 1) & (costs >= _EXACT_GAP * level)  # The 1 admits 999,999.
    is_near = (off <= _ROUNDING * costs + _ADDED * level) & (costs >= GAP * level)
    return is_exact | is_near | (costs >= jnp.maximum(_VAST_SIZE, _VAST_GAP * level))


def _off_typed(costs: Array) -> Array:
    return functools.reduce(jnp.minimum, (jnp.abs(costs - x) for x in _TYPED))
