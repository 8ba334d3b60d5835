"""Chooses how a batch of rows is run on each platform."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend import tiling
from jsoftmin._backend.barriers import as_unknown
from jsoftmin._backend.cpu import on_cpu
from jsoftmin._backend.layout import Layout, UnrolledLayout, Work
from jsoftmin._backend.platform import is_local, per_platform
from jsoftmin._backend.tiling import flatten_rows, in_slices, shape_of, tile_step
from jsoftmin._base.autodiff import evaluated_by

T = TypeVar("T")

_UNROLLED_ROW = 12
_FEW_SIDE_BY_SIDE = 16  # Fewer rows than this do not fill a vector.
_SKIP_FROM_ELEMENTS, _SKIP_FROM_ROWS = 2**18, 32


def map_rows(kernel: Callable[..., T], *rows: Any, work: Work, origin: int = -1) -> T:
    """Runs a kernel over every row, on the schedule that suits the platform.

    Args:
      kernel: See `layout`.
      *rows: Its arguments, with the reduced axis last.
      work: What it does.
      origin: Where that axis was moved from, counted from the end. Moving it back saves a copy.
    """
    shape = shape_of(rows)
    beside = math.prod(shape[origin:-1])
    if origin < -len(shape) or not isinstance(beside, int) or beside < _FEW_SIDE_BY_SIDE:
        origin = -1
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, origin), rows)
    return jax.tree.map(lambda x: jnp.moveaxis(x, origin, -1), _map(kernel, rows, work, origin))


def _map(kernel: Callable[..., T], rows: Any, work: Work, axis: int) -> T:
    @jax.custom_batching.custom_vmap
    def mapped(*rows: Any) -> T:
        return per_platform(
            rows,
            cpu=lambda: on_cpu(kernel, rows, work, axis),
            default=lambda: kernel(_whole_layout(rows, axis), *rows),
        )

    # vmap would turn each branch into a select and make every row wait for the slowest.
    @mapped.def_vmap
    def as_more_rows(size: int, batched: Any, *rows: Any) -> tuple[T, Any]:
        leaves, tree = jax.tree.flatten(rows)
        flags = jax.tree.leaves(batched)
        if (
            size
            and not flags[0]
            and is_local(leaves[0])
            and leaves[0].size >= tiling.TILE_ELEMENTS // 4
        ):

            def one(i: Array) -> T:
                picked = [x[i] if flag else x for x, flag in zip(leaves, flags, strict=True)]
                return mapped(*jax.tree.unflatten(tree, picked))

            result = lax.map(one, jnp.arange(size))
        else:
            leaves = [x if flag else x[None] for x, flag in zip(leaves, flags, strict=True)]
            leaves[0] = jnp.broadcast_to(leaves[0], (size, *leaves[0].shape[1:]))
            result = _map(kernel, jax.tree.unflatten(tree, leaves), work, axis)
        return result, jax.tree.map(lambda _: True, result)

    return mapped(*as_unknown(rows))


def map_differentiable(function: Callable[..., Array], *rows: Any) -> Array:
    """``function(*rows)``, one value a row, with its own derivatives. A CPU takes it in tiles."""
    function, shape = jax.jit(function), shape_of(rows)

    def in_tiles(*rows: Any) -> Array:
        flat = flatten_rows(rows)
        step = tile_step(shape_of(flat), 0)
        return per_platform(
            rows,
            cpu=lambda: in_slices(lambda x: function(*x), flat, 0, step).reshape(shape[:-1]),
            default=lambda: function(*rows),
        )

    is_large = is_local(rows) and math.prod(shape) > tiling.TILE_ELEMENTS
    return evaluated_by(in_tiles, function, *rows) if is_large else function(*rows)


def skip_rows_if_faster(skipping: Callable[..., T], plain: Callable[..., T], *rows: Any) -> T:
    """Calls one of two equal functions. `skipping` reads every row once, then gathers a few."""
    size, length = math.prod(shape_of(rows)), shape_of(rows)[-1]
    if not is_local(rows) or size < max(_SKIP_FROM_ELEMENTS, _SKIP_FROM_ROWS * length):
        return plain(*rows)
    # Under vmap each problem keeps its own loops, rather than all waiting for the slowest.
    each = jax.custom_batching.sequential_vmap(skipping)
    return per_platform(rows, cpu=lambda: each(*rows), default=lambda: plain(*rows))


def _whole_layout(rows: Any, axis: int) -> Layout:
    length = shape_of(rows)[axis]
    is_unsharded = all(jax.typeof(x).sharding.spec[axis] is None for x in jax.tree.leaves(rows))
    is_short = isinstance(length, int) and length <= _UNROLLED_ROW
    return UnrolledLayout(axis) if is_unsharded and is_short else Layout(axis)
