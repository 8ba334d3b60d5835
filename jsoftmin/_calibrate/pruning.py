"""The root of conformal rank: by solving every instance, or only those that could be it.

A *root* is a threshold as the solver finds it, which is 1/Λ for a criterion that limits λ from
above. A larger one is always safer.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.grouping import first_true
from jsoftmin._backend.mesh import Axes, count
from jsoftmin._backend.schedule import skip_rows_if_faster
from jsoftmin._backend.selection import kth_smallest
from jsoftmin._backend.tiling import batch_rows, row_taker
from jsoftmin._base.margins import noise, snap
from jsoftmin._base.sampling import stratified_sample
from jsoftmin._calibrate.bracket import close_in
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._quantile.rank import Level, rank_at
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._threshold.threshold import solve_tile

_BATCH_SHARE = 64  # The pilot, and each later batch of solves, is about one row in this many.
_DEVIATIONS = 2.5  # The answer lies beyond the pilot's outer guesses about once in 80 calls.


class Selection(NamedTuple):
    """The k-th smallest root; NaN for bad input, and meaningless if k > n.

    Attributes:
      value: The root. The largest float stands for +inf.
      rank: k.
      num_instances: n, the number of instances that are not empty.
    """

    value: Array
    rank: Array
    num_instances: Array


def select_root(
    criterion: Criterion, candidates: Candidates, tol: Array, level: Level, worst: Array, axes: Axes
) -> tuple[Array, Selection]:
    """A mask of the one instance of conformal rank, and its root. None exceeds `worst`."""
    return skip_rows_if_faster(
        functools.partial(_solve_few, criterion, candidates.origin == -candidates.costs.ndim),
        functools.partial(_solve_all, criterion),
        *lax.stop_gradient(((candidates, tol), (level, worst))),
        axes,
    )


def _roots(criterion: Criterion, candidates: Candidates, tol: Array) -> Array:
    def kernel(tile: Tile, tol: Array) -> Array:
        return _marking_empty(tile, solve_tile(criterion, tile, tol))

    return candidates.map(kernel, tol, loops=True)


def _marking_empty(tile: Tile, root: Array) -> Array:
    """Gives an empty instance +inf, and so makes a real +inf finite."""
    finite = jnp.minimum(root, jnp.finfo(tile.dtype).max)
    return jnp.where(jnp.isnan(root), root, jnp.where(tile.is_empty(), jnp.inf, finite))


def _census(marked: Array, level: Level, axes: Axes) -> tuple[Array, Array, Array]:
    """k, n, and whether any instance is bad."""
    n = count(marked != jnp.inf, axes)
    return level.rank(n, marked.size * lax.axis_size(axes)), n, count(jnp.isnan(marked), axes) > 0


def _solve_all(
    criterion: Criterion, rows: tuple[Candidates, Array], shared: tuple[Level, Array], axes: Axes
) -> tuple[Array, Selection]:
    roots = _roots(criterion, *rows)
    rank, n, invalid = _census(roots, shared[0], axes)
    value = jnp.where(invalid, jnp.nan, kth_smallest(roots, rank, axes))
    return first_true(roots == value, axes), Selection(value, rank, n)


def _solve_few(
    criterion: Criterion,
    is_transposed: bool,
    rows: tuple[Candidates, Array],
    shared: tuple[Level, Array],
    axes: Axes,
) -> tuple[Array, Selection]:
    """Guesses the answer from a pilot sample, bounds every root, and solves the near ones."""
    (candidates, tol), (level, worst) = rows, shared
    size = len(candidates.costs)
    # Without a bound, all the rows between two guesses are solved. One batch should hold them.
    least = math.isqrt(size) if criterion.bound else round(1.5 * size ** (2 / 3))
    batch = batch_rows(max(size // _BATCH_SHARE, least))
    # A loop that gathered from the widened costs would have them all stored.
    stored = candidates.costs.astype(
        tol.dtype if candidates.stored_as is None else candidates.stored_as
    )
    take = row_taker((dataclasses.replace(candidates, costs=stored), tol), is_transposed)

    def solve_at(indices: Array) -> Array:
        picked, own_tol = take(indices)
        picked = dataclasses.replace(picked, costs=picked.costs.astype(tol.dtype), origin=-1)
        roots = _roots(criterion, picked, own_tol)[:, 0]
        # Under a mask a row's own worst case may round to just above the common one.
        return jnp.where((worst < roots) & (roots < jnp.inf), worst, roots)

    pilot = solve_at(jnp.asarray(stratified_sample(batch, size)))
    pilot_size = count(pilot < jnp.inf, axes)
    middle = jnp.minimum(rank_at(pilot_size, level.alpha_digits), pilot_size)
    # Just under the worst case, the bounds can prove that a root equals it.
    highest = jnp.minimum(worst, jnp.finfo(worst.dtype).max) * (1 - 2.0**-10)

    def guess(rank: Array) -> Array:
        found = jnp.minimum(kth_smallest(pilot, rank, axes), highest)
        return jnp.where(rank > 0, found, 0)

    guesses = [guess(middle)]
    if criterion.bound is None:
        variance = pilot_size.astype(pilot.dtype) * level.alpha(pilot.dtype)
        reach = _DEVIATIONS * jnp.sqrt(variance * level.coverage(pilot.dtype)) + 1
        guesses += [guess(middle + side * reach.astype(jnp.int32)) for side in (-1, 1)]

    def bound(tile: Tile, tol: Array, worst: Array, *guesses: Array) -> Array:
        bounding = criterion.bound or functools.partial(_bound_by_probes, criterion)
        return _marking_empty(tile, snap(bounding(tile, tol, *guesses), worst))

    scalars = map(candidates.per_instance, (worst, *guesses))
    bounds = candidates.map(bound, tol, *scalars, has_temporaries=criterion.bound is None)[:, 0]
    rank, n, invalid = _census(bounds, level, axes)
    skip = invalid | (rank > n)
    value, chosen = close_in(solve_at, batch, bounds, guesses[0], worst, rank, skip, axes)
    selection = Selection(jnp.where(invalid, jnp.nan, value), rank, n)
    return first_true(chosen, axes)[:, None], selection


def _bound_by_probes(
    criterion: Criterion, tile: Tile, tol: Array, pivot: Array, low: Array, high: Array
) -> Array:
    """`Criterion.bound` from monotonicity alone: which side of two points each root lies on."""
    search, slack = criterion.search(tile, jnp.where(tol > 0, tol, 1)), 4 * noise(tile.dtype)

    def residual(x: Array) -> Array:
        is_usable = (x > 0) & (x < 0.125 / jnp.finfo(x.dtype).tiny)  # Neither x nor 1/x is 0.
        return jnp.where(is_usable, search.probe(x)[0], 0)

    bound = jnp.where(residual(low) > slack, low, jnp.where(residual(high) < -slack, high, pivot))
    bound = jnp.where(search.known < 0, bound, search.known)
    bound = jnp.where((search.known == 0) & (pivot == 0), -1, bound)
    is_bad = jnp.isnan(tol) | jnp.isnan(search.known)
    return jnp.where(is_bad, jnp.nan, jnp.where(tol > 0, bound, pivot))
