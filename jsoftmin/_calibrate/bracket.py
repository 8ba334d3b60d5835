"""The exact order statistic of roots that are costly to solve, given a bound on each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.compaction import locator
from jsoftmin._backend.mesh import Axes, across, count, varying_along, varying_axes
from jsoftmin._backend.selection import kth_in_prefix, kth_smallest
from jsoftmin._base.sampling import stratified_sample

_BOUND_SAMPLE = 4096


class _Progress(NamedTuple):
    """The state after solving the rows whose bounds lie in [low, high].

    Attributes:
      low: The bracket's lower end.
      high: Its upper end.
      reach: About how many rows the next bracket should hold.
      solved: The number of rows solved.
      roots: Their roots, followed by room for the others.
      indices: The rows that those belong to.
      value: The root of the rank, if the bracket is right; −1 before the first round.
      done: Whether it is right.
    """

    low: Array
    high: Array
    reach: Array
    solved: Array
    roots: Array
    indices: Array
    value: Array
    done: Array


def close_in(
    solve_at: Callable[[Array], Array],
    batch: int,
    bounds: Array,
    pivot: Array,
    worst: Array,
    rank: Array,
    skip: Array,
    axes: Axes,
) -> tuple[Array, Array]:
    """Widens a bracket round the pivot until it provably holds the root of this rank.

    The bounds are those of `Criterion.bound`. The pivot and the choice of brackets affect only the
    time taken. Returns the root, and a mask of rows that have it.
    """
    size, dtype, shards = len(bounds), bounds.dtype, lax.axis_size(axes)
    slots = jnp.arange(batch, dtype=jnp.int32)
    sample = bounds[stratified_sample(min(size, _BOUND_SAMPLE), size)]
    shortfall = rank - count(bounds < pivot, axes)
    direction = jnp.where(shortfall > 0, 1, -1).astype(dtype)

    def is_below(low: Array) -> Array:
        return (bounds <= low) & (bounds < pivot)

    def is_inside(low: Array, high: Array) -> Array:
        return ~is_below(low) & ((bounds < high) | (bounds == pivot))

    def widen(last: _Progress) -> _Progress:
        # Once enough rows are solved their order statistic bounds the answer. Until then, take in
        # about `reach` rows.
        place = count(sample < pivot, axes).astype(dtype)
        place += direction * last.reach * (len(sample) / size)
        guess = jnp.where(place >= 1, kth_smallest(sample, place.astype(jnp.int32), axes), 0)
        end = jnp.where((last.value > 0) & (last.value < worst), last.value, guess)
        exhausted = last.reach > 4.0 * size * shards
        end = jnp.minimum(jnp.where(exhausted, last.value, end), worst)
        low, high = jnp.minimum(last.low, end), jnp.maximum(last.high, end)

        is_new = is_inside(low, high) & ~(is_inside(last.low, last.high) & (last.value >= 0))
        fresh, locate = locator(is_new)

        def solve_batch(i: Array, stored: Any) -> Any:
            indices = locate(jnp.clip(i * batch + slots, 0, fresh - 1))
            start = (last.solved + jnp.minimum(i * batch, fresh),)
            found = solve_at(indices), indices
            return tuple(map(lax.dynamic_update_slice, stored, found, (start, start)))

        batches, solved = (across(lax.pmax, fresh, axes) + batch - 1) // batch, last.solved + fresh
        roots, indices = lax.fori_loop(
            jnp.int32(0), batches, solve_batch, (last.roots, last.indices)
        )
        local_rank = rank - count(is_below(low), axes)
        value = kth_in_prefix(roots, solved, local_rank, axes, (2 * batch, 8 * batch))
        value = jnp.where(local_rank > 0, jnp.minimum(value, worst), 0)
        # It is the answer if a bracket that reached as far would hold no further row.
        wider = is_inside(jnp.minimum(low, value), jnp.maximum(high, value))
        done = count(wider & ~is_inside(low, high), axes) == 0
        return _Progress(low, high, 4 * last.reach, solved, roots, indices, value, done)

    stored = lax.empty((size + batch,), dtype), lax.empty((size + batch,), jnp.int32)
    needed = 1.5 * jnp.abs(shortfall).astype(dtype) + 2 * size / len(sample)
    start = _Progress(
        pivot,
        pivot,
        jnp.maximum(needed, 0.75 * batch * shards),
        *varying_along(varying_axes(bounds), (jnp.int32(0), *stored)),
        value=-jnp.ones_like(pivot),
        done=skip,
    )
    end = lax.while_loop(lambda last: ~last.done, widen, start)
    is_filled = jnp.arange(size + batch, dtype=jnp.int32) < end.solved
    index = jnp.max(jnp.where(is_filled & (end.roots == end.value), end.indices, -1))
    was_solved = across(lax.pmax, index, axes) >= 0
    is_chosen = jnp.arange(size, dtype=jnp.int32) == index
    return end.value, jnp.where(was_solved, is_chosen, bounds == end.value)
