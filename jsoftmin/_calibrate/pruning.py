"""The threshold of conformal rank: by solving every instance, or only those that could be it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.compaction import locator
from jsoftmin._backend.grouping import first_true
from jsoftmin._backend.mesh import count
from jsoftmin._backend.schedule import skip_rows_if_faster
from jsoftmin._backend.selection import kth_by_counting, kth_smallest, order_key
from jsoftmin._backend.tiling import batch_rows, flatten_rows, row_taker
from jsoftmin._base.margins import snap
from jsoftmin._base.sampling import stratified_sample
from jsoftmin._calibrate.scores import oriented
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._quantile.rank import Level, rank_at
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._threshold.threshold import solve_tile

_BATCH_SHARE = 64  # The pilot, and each later batch of solves, is about one row in this many.
_BOUND_SAMPLE = 4096
_MAX_ROUNDS = 16  # Enough for a bracket of size/128 rows, quadrupled each round, to hold them all.


class Selection(NamedTuple):
    """The k-th smallest `oriented` threshold; NaN for bad input, and meaningless if k > n.

    Attributes:
      value: The threshold.
      rank: k.
      num_instances: n, the number of instances that are not empty.
      chosen: True for the one instance that has this threshold.
    """

    value: Array
    rank: Array
    num_instances: Array
    chosen: Array


def select_threshold(
    criterion: Criterion, candidates: Candidates, tol: Array, level: Level, worst: Array
) -> Selection:
    """Finds the threshold of conformal rank. None exceeds `worst`. No derivatives."""
    arguments = lax.stop_gradient((candidates, tol, level, worst))
    solve_all = functools.partial(_solve_all, criterion)
    if criterion.bound is None:
        return solve_all(*arguments)
    return skip_rows_if_faster(functools.partial(_solve_few, criterion), solve_all, *arguments)


def _scores(criterion: Criterion, candidates: Candidates, tol: Array, **work: bool) -> Array:
    """The `oriented` thresholds. An empty instance has +inf, so a real +inf is made finite."""
    roots = candidates.map(
        lambda tile, tol: _marking_empty(tile, solve_tile(criterion, tile, tol)), tol, **work
    )
    return jnp.where(roots == jnp.inf, jnp.inf, oriented(roots, criterion.limits_above))


def _marking_empty(tile: Tile, score: Array) -> Array:
    finite = jnp.minimum(score, jnp.finfo(tile.dtype).max)
    return jnp.where(jnp.isnan(score), score, jnp.where(tile.is_empty(), jnp.inf, finite))


def _solve_all(
    criterion: Criterion, candidates: Candidates, tol: Array, level: Level, _: Array
) -> Selection:
    scores = _scores(criterion, candidates, tol, loops=True)
    n = count(scores != jnp.inf)
    rank = level.rank(n, candidates.costs.size // candidates.costs.shape[-1])
    value = jnp.where(jnp.any(jnp.isnan(scores)), jnp.nan, kth_smallest(scores, rank))
    return Selection(value, rank, n, first_true(scores == value))


class _Progress(NamedTuple):
    """The state of `_close_in`, which has solved the rows whose bounds lie in [low, high].

    Attributes:
      low: The bracket's lower end.
      high: Its upper end.
      reach: About how many rows the next bracket should hold.
      batches: The number of batches solved.
      keys: The `order_key` of each solved threshold, a batch a row.
      indices: The rows that they belong to.
      value: The threshold of the rank, if the bracket is right; −1 before the first round.
      done: Whether it is right.
    """

    low: Array
    high: Array
    reach: Array
    batches: Array
    keys: Array
    indices: Array
    value: Array
    done: Array


def _solve_few(
    criterion: Criterion, candidates: Candidates, tol: Array, level: Level, worst: Array
) -> Selection:
    """Guesses the answer from a pilot sample, bounds every threshold, and solves the near ones."""
    shape = candidates.costs.shape
    candidates, tol = flatten_rows((candidates, tol))
    size = len(candidates.costs)
    batch = batch_rows(size // _BATCH_SHARE, shape[-1])
    take = row_taker((candidates, tol), is_transposed=candidates.origin == -len(shape))

    def solve_at(indices: Array) -> Array:
        picked, own_tol = take(indices)
        scores = _scores(criterion, dataclasses.replace(picked, origin=-1), own_tol)[:, 0]
        # Under a mask a row's own worst case may round to just above the common one.
        return jnp.where((worst < scores) & (scores < jnp.inf), worst, scores)

    pilot = solve_at(jnp.asarray(stratified_sample(batch, size)))
    pilot_size = count(pilot < jnp.inf)
    pilot_rank = jnp.minimum(rank_at(pilot_size, level.alpha_digits), pilot_size)
    pivot = jnp.where(pilot_size > 0, kth_smallest(pilot, pilot_rank), 0)
    # Just under the worst case, the bounds can prove that a threshold equals it.
    pivot = jnp.minimum(pivot, worst * (1 - 2.0**-10))

    def bound(tile: Tile, tol: Array, pivot: Array, worst: Array) -> Array:
        assert criterion.bound is not None
        return _marking_empty(tile, snap(criterion.bound(tile, tol, pivot), worst))

    scalars = map(candidates.per_instance, (pivot, worst))
    bounds = candidates.map(bound, tol, *scalars, has_temporaries=False)[:, 0]
    n = count(bounds != jnp.inf)
    rank = level.rank(n, candidates.costs.size // candidates.costs.shape[-1])
    invalid = jnp.any(jnp.isnan(bounds))
    value, index = _close_in(solve_at, batch, bounds, pivot, worst, rank, invalid | (rank > n))
    chosen = jnp.where(
        index >= 0, jnp.arange(size, dtype=jnp.int32) == index, first_true(bounds == value)
    )
    return Selection(jnp.where(invalid, jnp.nan, value), rank, n, chosen.reshape(*shape[:-1], 1))


def _close_in(
    solve_at: Callable[[Array], Array],
    batch: int,
    bounds: Array,
    pivot: Array,
    worst: Array,
    rank: Array,
    skip: Array,
) -> tuple[Array, Array]:
    """Widens a bracket round the pivot until it provably holds the threshold of this rank.

    Returns that threshold and its row, or −1 for a row that never had to be solved. The pivot and
    the choice of brackets affect only the time taken.
    """
    size, dtype = len(bounds), bounds.dtype
    slots = jnp.arange(batch, dtype=jnp.int32)
    sample = bounds[stratified_sample(min(size, _BOUND_SAMPLE), size)]
    shortfall = rank - count(bounds < pivot)
    direction = jnp.where(shortfall > 0, 1, -1).astype(dtype)

    def is_below(low: Array) -> Array:
        return (bounds <= low) & (bounds < pivot)

    def is_inside(low: Array, high: Array) -> Array:
        return ~is_below(low) & ((bounds < high) | (bounds == pivot))

    def widen(last: _Progress) -> _Progress:
        # Once enough rows are solved their order statistic bounds the answer. Until then, take in
        # about `reach` rows.
        sample_rank = count(sample < pivot).astype(dtype) + direction * last.reach * (
            len(sample) / size
        )
        guess = jnp.where(sample_rank >= 1, kth_smallest(sample, sample_rank.astype(jnp.int32)), 0)
        end = jnp.where((last.value > 0) & (last.value < worst), last.value, guess)
        exhausted = last.reach > 4.0 * size
        end = jnp.minimum(jnp.where(exhausted, last.value, end), worst)
        low, high = jnp.minimum(last.low, end), jnp.maximum(last.high, end)

        is_new = is_inside(low, high) & ~(is_inside(last.low, last.high) & (last.value >= 0))
        fresh, locate = locator(is_new)

        def solve_batch(i: Array, stored: tuple[Array, Array]) -> tuple[Array, Array]:
            ordinals = (i - last.batches) * batch + slots
            indices = locate(jnp.minimum(ordinals, fresh - 1))
            scores = jnp.where(ordinals < fresh, solve_at(indices), jnp.nan)
            return stored[0].at[i].set(order_key(scores)), stored[1].at[i].set(indices)

        batches = last.batches + (fresh + batch - 1) // batch
        keys, indices = lax.fori_loop(last.batches, batches, solve_batch, (last.keys, last.indices))

        def count_at_most(key: Array) -> Array:
            zero = jnp.int32(0)
            return lax.fori_loop(zero, batches, lambda i, n: n + count(keys[i] <= key), zero)

        local_rank = rank - count(is_below(low))
        value = kth_by_counting(count_at_most, local_rank, dtype)
        value = jnp.where(local_rank > 0, jnp.minimum(value, worst), 0)
        done = (low <= value) & (value <= high)
        return _Progress(low, high, 4 * last.reach, batches, keys, indices, value, done)

    capacity = (math.ceil(size / batch) + _MAX_ROUNDS, batch)
    start = _Progress(
        low=pivot,
        high=pivot,
        reach=1.1 * jnp.abs(shortfall).astype(dtype) + (batch / 2 + 2 * size / len(sample)),
        batches=jnp.int32(0),
        keys=lax.empty(capacity, order_key(pivot).dtype),
        indices=lax.empty(capacity, jnp.int32),
        value=-jnp.ones_like(pivot),
        done=skip,
    )
    end = lax.while_loop(lambda last: ~last.done, widen, start)
    filled = jnp.arange(capacity[0], dtype=jnp.int32)[:, None] < end.batches
    return end.value, jnp.max(
        jnp.where(filled & (end.keys == order_key(end.value)), end.indices, -1)
    )
