"""Tells penalties from real costs by a huge relative jump, with no regard to units or digits."""

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import ratio
from jsoftmin._backend.mesh import count
from jsoftmin._backend.selection import kth_smallest
from jsoftmin._base.arrays import is_positive_and_finite
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._threshold.goal import Goal
from jsoftmin._threshold.threshold import solve_batch

# A penalty's excess is over this many times the mean excess of the batch's cheaper costs.
JUMP = 200.0

# One instance in this many must have two candidates that are not penalties. With a higher number,
# two nearly equal candidates that seldom win would make all the others look like penalties.
_REAL_GAPS_ONE_IN = 4
_INSTANCES_TO_DOUBLE = 64  # So fast does a jump in all the costs come to be believed.


def excess_of(candidates: Candidates) -> Array:
    """The excess costs; +inf for an absent candidate, and throughout an invalid instance."""
    tile = Tile(candidates)
    excess = tile.if_present(tile.gap, jnp.inf)
    return jnp.where(tile.is_invalid(tile.sum(tile.excess)), jnp.inf, excess)


def typical_spread(excess: Array, before: Array | float = 0.0) -> Array:
    """The mean positive excess of a matrix of instances, without its penalties; 0 if there is none.

    It starts at a low quantile of the gaps to the runner-up, and takes in dearer costs until it
    meets a jump. In a small batch all those gaps may be penalties, so the start is at most a
    little above the typical spread from `before`, if there was one.
    """
    counted = is_positive_and_finite(excess)
    gaps = jnp.min(jnp.where(counted, excess, jnp.inf), -1)
    n = count(gaps < jnp.inf)
    start = kth_smallest(gaps, n // _REAL_GAPS_ONE_IN + 1)
    growth = jnp.clip(2 ** (n.astype(start.dtype) / _INSTANCES_TO_DOUBLE), 1.1, 2)
    ceiling = jnp.asarray(before, start.dtype) * growth
    start = jnp.where((ceiling > 0) & (n > 0), jnp.minimum(start, ceiling), start)

    def widen(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        near = counted & (excess <= JUMP * pair[1])
        mean = jnp.sum(ratio(jnp.where(near, excess, 0), count(near).astype(excess.dtype)))
        return pair[1], jnp.maximum(mean, pair[1])

    start = jnp.where(start < jnp.inf, start, 0)
    usual = widen(widen((start, start)))  # Each round of a loop makes an accelerator wait.
    return lax.while_loop(lambda pair: pair[1] > pair[0], widen, usual)[1]


def guarded_thresholds(goal: Goal, candidates: Candidates, typical: Array) -> Array:
    """The thresholds, with penalties left out of `rtol`'s spread as +inf is.

    That only lowers tolerances. So whatever data `typical` comes from, no threshold falls, and
    their quantile keeps the guarantee of the unguarded one.
    """
    real = candidates
    if goal.rtol is not None:
        limit = jnp.where(typical > 0, JUMP * typical.astype(candidates.costs.dtype), jnp.inf)
        real = candidates.only(~(Tile(lax.stop_gradient(candidates)).gap > limit))
    return solve_batch(goal.criterion, candidates, goal.tolerance(real))
