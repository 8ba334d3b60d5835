"""Chooses how a batch of rows is run on each platform."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend import tiling
from jsoftmin._backend.accelerator import on_accelerator
from jsoftmin._backend.barriers import as_unknown
from jsoftmin._backend.cpu import on_cpu
from jsoftmin._backend.layout import Layout, Work
from jsoftmin._backend.mesh import Axes
from jsoftmin._backend.platform import cpu_or_accelerator, is_local
from jsoftmin._backend.shards import can_gather_rows, count_shards, each_shard
from jsoftmin._backend.tiling import shape_of

T = TypeVar("T")

_FEW_SIDE_BY_SIDE = 16  # Fewer rows than this do not fill a vector.
_SKIP_FROM_ELEMENTS, _SKIP_FROM_ROWS = 2**18, 32
_ACCELERATOR_LEAD = 32  # It solves this many times more before skipping repays the extra launches.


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
    def cpu(*rows: Any) -> T:
        rows = as_unknown(rows)
        return on_cpu(kernel, rows, work, axis) if is_local(rows) else kernel(Layout(axis), *rows)

    @jax.custom_batching.custom_vmap
    def mapped(*rows: Any) -> T:
        return cpu_or_accelerator(cpu, lambda *x: on_accelerator(kernel, x, work, axis), *rows)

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

    return mapped(*rows)


def skip_rows_if_faster(
    skipping: Callable[..., T], plain: Callable[..., T], rows: Any, shared: Any, axes: Axes
) -> T:
    """Calls one of two equal functions of ``(rows, shared, axes)``, which pool the mapped `axes`.

    `skipping` reads every row once, then gathers a few. Each returns an array with an entry for
    each row, and a pytree for the whole pool.
    """
    *batch, length = shape_of(rows)

    def pays(least: int) -> bool:
        return math.prod(batch) // count_shards(rows) * length >= max(
            least, _SKIP_FROM_ROWS * length
        )

    if not can_gather_rows(rows) or not pays(_SKIP_FROM_ELEMENTS):
        return plain(rows, shared, axes)
    # Under vmap each problem keeps its own loops, rather than all waiting for the slowest.
    in_turn = jax.custom_batching.sequential_vmap(lambda x, y: each_shard(skipping, x, y, axes))
    each = functools.partial(in_turn, rows, shared)
    if pays(_SKIP_FROM_ELEMENTS * _ACCELERATOR_LEAD):
        return each()
    return lax.platform_dependent(cpu=each, default=lambda: plain(rows, shared, axes))
