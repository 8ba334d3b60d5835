"""Spreads that sentinels cannot inflate, and tolerances that flat instances cannot shrink."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.mesh import AxisName, across, axis_names, count
from jsoftmin._backend.selection import kth_smallest
from jsoftmin._base import checks
from jsoftmin._criteria import get_criterion
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._softmin.statistics import spread
from jsoftmin._threshold.threshold import solve_batch
from jsoftmin.layer._sentinels import GAP, ordinary_costs
from jsoftmin.layer._settings import Settings

Select = Callable[[Array, Array, AxisName], Array]

_ERROR = get_criterion("error", normalize=True)

_CLEAR_ONE_IN = 8  # With fewer clear instances than this, the suspects are the ordinary ones.

# As shares of the typical spread.
FLAT = 0.01
FLOOR = 0.1
_LOOSEST = 0.5


class Spreads(NamedTuple):
    """The spread of each instance, with the candidate axis kept.

    Attributes:
      size: The spread without sentinels; 0 for an empty instance, NaN for an invalid one.
      is_suspect: Whether the best cost is 0 and all others could be sentinels. Only the other
        instances can tell that from an isolated minimum in large units.
    """

    size: Array
    is_suspect: Array

    @classmethod
    def of(cls, candidates: Candidates) -> "Spreads":
        """Measures a batch. Each result depends on its own instance alone."""
        top, is_suspect, is_invalid = candidates.map(ordinary_costs)
        kept = ~(candidates.signed(candidates.costs) > top)
        where = kept if candidates.where is None else kept & candidates.where
        size = spread(dataclasses.replace(candidates, where=where))
        return cls(jnp.where(is_invalid, jnp.nan, size), is_suspect)

    def beside(self, typical: Array) -> Array:
        """The sizes, with 0 for the suspects that dwarf a typical spread."""
        dwarfs = self.size / GAP > typical.astype(self.size.dtype)
        return jnp.where(self.is_suspect & dwarfs, 0, self.size)

    def typical(self, axis_name: AxisName = None, select: Select = kth_smallest) -> Array:
        """The median of the spreads that are neither flat nor sentinels; 0 if there is none."""
        counted = self.size > 0
        clear = counted & ~self.is_suspect
        trusted = count(clear, axis_name) * _CLEAR_ONE_IN >= count(counted, axis_name)
        rough = _quartile(self.size, clear | (counted & ~trusted), 3, axis_name, select)
        return _quartile(self.size, self.beside(rough) > FLAT * rough, 2, axis_name, select)


def tolerances(settings: Settings, size: Array, typical: Array) -> Array:
    """The tolerance of each instance, from its `Spreads.beside` the typical spread."""
    unit = jnp.where(typical == 0, 1, typical).astype(size.dtype)
    size = jnp.where(size < FLAT * unit, unit, jnp.maximum(size, FLOOR * unit))
    # Past the spread every threshold is 0: heads merge, and training never recovers.
    tol = _LOOSEST * size
    if settings.rtol is not None:
        tol = jnp.minimum(tol, _positive(settings.rtol, size) * size)
    elif settings.temperature != "per-instance":
        tol = jnp.where(jnp.isnan(size), jnp.nan, _LOOSEST * unit)
    if settings.tol is not None:
        tol = jnp.minimum(tol, _positive(settings.tol, size))
    return jnp.maximum(tol, checks.least_tol(size.dtype))


def thresholds(settings: Settings, candidates: Candidates, size: Array, typical: Array) -> Array:
    """The threshold of each instance at its `tolerances`."""
    return solve_batch(_ERROR, candidates, tolerances(settings, size, typical))


def at_least_one_positive(quantile: Array, scores: Array, axes: AxisName = ()) -> Array:
    """`quantile`, or the least positive score if it is 0, as it can be for a large α."""
    least = jnp.min(jnp.where(scores > 0, lax.stop_gradient(scores), jnp.inf), initial=jnp.inf)
    return jnp.where(quantile == 0, across(lax.pmin, least, axes), quantile)


def _positive(x: Array, like: Array) -> Array:
    return jnp.where(x > 0, x, jnp.nan).astype(like.dtype)


def _quartile(
    values: Array, counted: Array, quarters: int, axis_name: AxisName, select: Select
) -> Array:
    """A quartile of the counted values, rounded up and differentiable; 0 if there are none."""
    n = count(counted, axis_name)
    fixed = lax.stop_gradient(jnp.where(counted, values, jnp.inf))
    rank = jnp.minimum(n // 4 * quarters + ((n % 4 + 1) * quarters + 3) // 4, n)
    found = select(fixed, rank, axis_name)
    chosen = counted & (fixed == found)
    moves = lax.psum(jnp.sum(jnp.where(chosen, values - fixed, 0)), axis_names(axis_name))
    ties = jnp.maximum(count(chosen, axis_name), 1).astype(values.dtype)
    return jnp.where(n > 0, found, 0) + moves / ties
