"""Cuts rows into tiles: pytrees of arrays of one rank that broadcast to the first leaf."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.barriers import as_unknown

T = TypeVar("T")

TILE_ELEMENTS = 2**19  # A tile and its temporaries stay in cache, yet fill two threads.
BLOCK_ROWS = 128  # Rows that lie side by side in a transposed tile.


def shape_of(rows: Any) -> tuple[int, ...]:
    """The shape that all leaves broadcast to."""
    return jax.tree.leaves(rows)[0].shape


def flatten_rows(rows: T, axis: int = -1) -> T:
    """Merges the axes before `axis`, and any after it. A leaf that all rows share keeps one row."""
    shape = shape_of(rows)
    before, after = shape[:axis], shape[axis:][1:]

    def flatten(x: Array) -> Array:
        length, is_shared = x.shape[axis], x.size == x.shape[axis]
        if not is_shared:
            x = jnp.broadcast_to(x, (*before, length, *after))
        trailing = (1 if is_shared else math.prod(after),) if after else ()
        return x.reshape(-1, length, *trailing)

    return jax.tree.map(flatten, rows)


def batch_rows(wanted: int) -> int:
    """About `wanted` rows, as a number that needs no partial block."""
    return wanted - wanted % BLOCK_ROWS if wanted > BLOCK_ROWS else max(2, wanted)


def take_rows(rows: T, indices: Array) -> T:
    """Gathers from flattened rows."""
    return jax.tree.map(lambda x: _take(x, indices, 0), rows)


def row_taker(rows: T, is_transposed: bool) -> Callable[[Array], T]:
    """`take_rows` for use in a loop, which would else copy rows that are stored transposed."""
    if not is_transposed:
        return functools.partial(take_rows, rows)
    columns = jax.tree.map(jnp.transpose, rows)
    return lambda indices: jax.tree.map(lambda x: _take(x, indices, 1).T, columns)


def _take(x: Array, indices: Array, axis: int) -> Array:
    index = (slice(None),) * axis + (indices,)
    return x if x.shape[axis] == 1 else x.at[index].get(mode="clip", wrap_negative_indices=False)


def tile_step(shape: tuple[int, ...], axis: int, multiple: int = 1) -> int:
    """The length along `axis` of equal tiles. It is a multiple of `multiple`, or the whole axis."""
    count, size = shape[axis], math.prod(shape)
    elements = TILE_ELEMENTS * (2 if size >= 16 * TILE_ELEMENTS else 1)
    tiles = math.ceil(count / max(1, elements * count // size))
    step = math.ceil(count / max(tiles, 2 if count % multiple else 1))
    return min(count, step + -step % multiple)


def in_slices(run: Callable[[Any], T], rows: Any, axis: int, step: int) -> T:
    """Joins the results of `run` on each slice. The last slice overlaps the one before."""
    count = shape_of(rows)[axis]
    if step == count:
        return run(rows)

    @jax.jit  # Traced once, for both uses.
    def run_from(start: Array) -> T:
        def cut(x: Array) -> Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, step, axis)

        return run(jax.tree.map(cut, rows))

    def advance(i: Array, results: T) -> T:
        start = jnp.minimum(i * step, count - step)
        store = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
        return jax.tree.map(store, results, run_from(start))

    results = jax.tree.map(
        lambda x: lax.empty((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype),
        jax.eval_shape(run_from, np.int32(0)),
    )
    return lax.fori_loop(np.int32(0), np.int32(math.ceil(count / step)), advance, results)


def in_order(x: Array) -> Array:
    """`x`, stored in its own order. XLA would keep that of a transposed source."""
    return as_unknown(x.ravel()).reshape(x.shape)
