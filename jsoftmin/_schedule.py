"""How a batch of rows is cut up and laid out on each platform. No mathematics lives here.

A *kernel* is a function ``kernel(layout, *rows)``. Its arguments are pytrees of arrays of one
rank that broadcast to the shape of the first leaf. It returns one value a row, with the reduced
axis kept, or one value an element. It treats rows independently, and is never differentiated.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._compaction import locator
from jsoftmin._tiling import (
    BLOCK_ROWS,
    TILE_ELEMENTS,
    batch_rows,
    flatten_rows,
    in_order,
    in_slices,
    shape_of,
    take_rows,
    tile_step,
)

T = TypeVar("T")

# What a kernel does with memory. It "streams" if it is a chain of arithmetic into one sum at a
# time, and "fills" if it first overwrites some of its input. It "writes" if its one large array is
# its result, and "fuses" if it gets there by arithmetic alone. It "stores" if it has large
# temporaries. One that "iterates" stores too, and honours `Layout.hasty`.
Work: TypeAlias = Literal["streams", "fills", "writes", "fuses", "stores", "iterates"]

# For each kind of work, the row length below which it pays to transpose. JAX 0.10 is slower to
# broadcast along a short row, and to reduce many rows that lie side by side.
_SHORT_STREAM, _WIDE = (32, 2**12) if jax.__version_info__ < (0, 11) else (14, math.inf)
_UNTILED = "streams", "writes", "fuses"
_SHORT_ROW = {"streams": _SHORT_STREAM, "fills": _SHORT_STREAM, "writes": 33, "fuses": 10}
_HASTY_FROM_ROWS = 2**16  # Among this many short rows, a few take twice the usual steps.
_UNROLLED_ROW = 12
_NARROW = 16  # Fewer rows than this, side by side, do not fill a vector.
_LONG_ROW = 2**15  # Above this, XLA's CPU sums use one thread unless they are windowed.
_WINDOW = 2**10
_FEW_ELEMENTS = 2**12  # Below this, XLA's CPU backend does not call its vector library.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a kernel's rows lie, and what is cheap there.

    Attributes:
      axis: The axis to reduce.
      on_cpu: Whether the rows are on one CPU device, where a branch costs no round trip.
      stored: Whether the rows are read from memory, so that XLA cannot fuse their producer.
      unrolled: Whether to reduce column by column, which fuses a whole kernel on an accelerator.
      hasty: Whether the kernel may give up on a few rows, with a negative result, to be run again.
    """

    axis: int = -1
    on_cpu: bool = False
    stored: bool = False
    unrolled: bool = False
    hasty: bool = False

    def min(self, x: Array) -> Array:
        """Row minimum. On a CPU it may skip a NaN."""
        return self._fold(jnp.minimum, x) if self.unrolled else x.min(self.axis, keepdims=True)

    def max(self, x: Array) -> Array:
        """Row maximum. On a CPU it may skip a NaN."""
        return self._fold(jnp.maximum, x) if self.unrolled else x.max(self.axis, keepdims=True)

    def sum(self, x: Array) -> Array:
        """Row sum."""
        if self.unrolled:
            return self._fold(jnp.add, x)
        if not self.on_cpu or x.size < _FEW_ELEMENTS:
            return jnp.sum(x, self.axis, keepdims=True)
        if self.axis == -1 and x.shape[-1] > _LONG_ROW:
            window = (1,) * (x.ndim - 1) + (_WINDOW,)
            padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _WINDOW)]
            x = _end_fusion(lax.reduce_window(x, 0.0, lax.add, window, window, padding))
        return _end_fusion(jnp.sum(x, self.axis, keepdims=True))

    def dot(self, finite: Array, x: Array) -> Array:
        """Row sum of a product."""
        # Given a bare product, XLA's CPU library accumulates naively and loses two digits.
        return self.sum(finite * x + finite * 0 if self.on_cpu else finite * x)

    def only_if(
        self,
        needed: Array,
        kernel: Callable[..., T],
        otherwise: Callable[..., T] | None,
        rows: Any,
        work: Work,
    ) -> T:
        """Runs a kernel. Where a branch is cheap and no row needs it, runs `otherwise` instead."""
        if not self.on_cpu:
            return kernel(self, *rows)

        def run() -> T:
            if work != "streams" and math.prod(shape_of(rows)) > 2 * TILE_ELEMENTS:
                return _on_cpu(kernel, rows, work, self.axis)
            return kernel(dataclasses.replace(self, stored=True), *rows)

        any_needed = jnp.max(needed.astype(jnp.float32), initial=0) > 0  # Floats reduce faster.
        if otherwise is None:
            return or_zeros(any_needed, run)
        return lax.cond(any_needed, run, lambda: otherwise(self, *rows))

    def _fold(self, combine: Callable[[Array, Array], Array], x: Array) -> Array:
        columns = (lax.index_in_dim(x, i, self.axis) for i in range(x.shape[self.axis]))
        return functools.reduce(combine, columns)


def map_rows(kernel: Callable[..., T], *rows: Any, work: Work, origin: int = -1) -> T:
    """Runs a kernel over every row, on the schedule that suits the platform.

    Args:
      kernel: See the module's docstring.
      *rows: Its arguments, with the reduced axis last.
      work: What it does with memory.
      origin: Where that axis was moved from, counted from the end. Moving it back saves a copy.
    """
    shape = shape_of(rows)
    beside = math.prod(shape[origin:-1])
    if origin < -len(shape) or not isinstance(beside, int) or beside < _NARROW:
        origin = -1
    rows = jax.tree.map(lambda x: jnp.moveaxis(x, -1, origin), rows)
    return jax.tree.map(lambda x: jnp.moveaxis(x, origin, -1), _map(kernel, rows, work, origin))


def _map(kernel: Callable[..., T], rows: Any, work: Work, axis: int) -> T:
    @jax.custom_batching.custom_vmap
    def mapped(*rows: Any) -> T:
        return per_platform(
            rows,
            cpu=lambda: _on_cpu(kernel, rows, work, axis),
            default=lambda: kernel(Layout(axis, unrolled=_can_unroll(rows, axis)), *rows),
        )

    # vmap would turn each branch into a select and make every row wait for the slowest.
    @mapped.def_vmap
    def as_more_rows(size: int, batched: Any, *rows: Any) -> tuple[T, Any]:
        leaves, tree = jax.tree.flatten(rows)
        flags = jax.tree.leaves(batched)
        if size and not flags[0] and is_local(leaves[0]) and leaves[0].size >= TILE_ELEMENTS // 4:

            def one(i: Array) -> T:
                picked = [x[i] if flag else x for x, flag in zip(leaves, flags, strict=True)]
                return mapped(*jax.tree.unflatten(tree, picked))

            result = lax.map(one, jnp.arange(size))
        else:
            leaves = [x if flag else x[None] for x, flag in zip(leaves, flags, strict=True)]
            leaves[0] = jnp.broadcast_to(leaves[0], (size, *leaves[0].shape[1:]))
            result = _map(kernel, jax.tree.unflatten(tree, leaves), work, axis)
        return result, jax.tree.map(lambda _: True, result)

    # The barrier stops XLA from folding a constant input, which is slow and sums naively.
    return mapped(*lax.optimization_barrier(rows))


def is_local(rows: Any) -> bool:
    """Whether the rows have a known shape and lie on one device, so that slicing them is cheap."""
    return all(
        all(isinstance(n, int) for n in x.shape) and jax.typeof(x).sharding.mesh.size <= 1
        for x in jax.tree.leaves(rows)
    )


def per_platform(rows: Any, *, cpu: Callable[[], T], default: Callable[[], T]) -> T:
    """Calls `cpu` for rows on one CPU device and `default` for all others."""
    return lax.platform_dependent(cpu=cpu, default=default) if is_local(rows) else default()


def _can_unroll(rows: Any, axis: int) -> bool:
    length = shape_of(rows)[axis]
    whole = all(jax.typeof(x).sharding.spec[axis] is None for x in jax.tree.leaves(rows))
    return whole and isinstance(length, int) and length <= _UNROLLED_ROW


def _end_fusion(x: Array) -> Array:
    # XLA's CPU library would fuse the next operations too and size its tiles by their output,
    # which triples the time for rows under 128 long. It cannot fuse a select.
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def or_zeros(condition: Array, run: Callable[[], T]) -> T:
    """`run()` if the condition holds, and else zeros of the same types."""
    run = jax.jit(run)  # Traced once, for both uses.
    shapes = jax.eval_shape(run)
    return lax.cond(condition, run, lambda: jax.tree.map(jnp.zeros_like, shapes))


def _on_cpu(kernel: Callable[..., T], rows: Any, work: Work, axis: int = -1) -> T:
    shape = shape_of(rows)
    if math.prod(shape) < _FEW_ELEMENTS:
        return kernel(Layout(axis, on_cpu=True), *rows)
    if axis != -1:
        results = _side_by_side(kernel, flatten_rows(rows, axis), work)
        return jax.tree.map(lambda x: x.reshape(*shape[:axis], -1, *shape[axis + 1 :]), results)
    short = shape[-1] < _SHORT_ROW.get(work, 64)
    if short and work == "iterates" and math.prod(shape[:-1]) >= _HASTY_FROM_ROWS:
        return _stragglers_apart(kernel, rows)
    if short or work not in _UNTILED:
        return _in_tiles(kernel, rows, transpose=short)
    return _from_memory(kernel, Layout(on_cpu=True), rows)


def _stragglers_apart(kernel: Callable[..., Any], rows: Any) -> Any:
    """Runs the kernel hastily, then again on the rows that it gave up, gathered into batches."""
    *batch, length = shape_of(rows)
    rows = flatten_rows(rows)
    results = _in_tiles(
        lambda layout, *tile: kernel(dataclasses.replace(layout, hasty=True), *tile),
        rows,
        transpose=True,
    )[:, 0]
    number, locate = locator(results < 0)
    size = batch_rows(min(len(results) // 128, _FEW_ELEMENTS), length)

    def redo(i: Array, results: Array) -> Array:
        indices = locate(jnp.minimum(i * size + jnp.arange(size, dtype=jnp.int32), number - 1))
        return results.at[indices].set(_on_cpu(kernel, take_rows(rows, indices), "stores")[:, 0])

    results = lax.fori_loop(jnp.int32(0), (number + size - 1) // size, redo, results)
    return results.reshape(*batch, 1)


def _from_memory(kernel: Callable[..., T], layout: Layout, rows: Any) -> T:
    """Runs the kernel in a branch that is always taken. XLA stores a branch's operands."""
    leaf = jax.tree.leaves(rows)[0]
    first = leaf[(0,) * leaf.ndim]
    return or_zeros(
        jnp.isnan(first) | (first <= jnp.inf),
        lambda: kernel(dataclasses.replace(layout, stored=True), *rows),
    )


def _in_tiles(kernel: Callable[..., T], rows: Any, *, transpose: bool) -> T:
    batch, rows = shape_of(rows)[:-1], flatten_rows(rows)
    count = math.prod(batch)
    block = BLOCK_ROWS if count > _FEW_ELEMENTS else count
    step = tile_step(shape_of(rows), 0, block if transpose else 1)

    def to_blocks(x: Array) -> Array:
        """(rows, N) to (rows / block, N, block): short rows vectorise across, not along."""
        if len(x) == 1:
            return x[..., None]
        return in_order(x.reshape(-1, block, x.shape[-1]).swapaxes(1, 2))

    def run(tile: Any) -> T:
        if not transpose:
            return kernel(Layout(on_cpu=True, stored=step < count), *tile)
        results = _from_memory(kernel, Layout(-2, on_cpu=True), jax.tree.map(to_blocks, tile))
        return jax.tree.map(lambda x: x.swapaxes(1, 2).reshape(step, -1), results)

    return jax.tree.map(lambda x: x.reshape(*batch, x.shape[1]), in_slices(run, rows, 0, step))


def _side_by_side(kernel: Callable[..., T], rows: Any, work: Work) -> T:
    """Runs the kernel over rows that are stored as (outer, N, inner)."""
    shape, layout = shape_of(rows), Layout(-2, on_cpu=True)
    outer, _, inner = shape
    if work in _UNTILED and inner <= _WIDE:
        return _from_memory(kernel, layout, rows)
    if outer * BLOCK_ROWS >= inner or inner < 2 * BLOCK_ROWS:
        return in_slices(lambda x: _from_memory(kernel, layout, x), rows, 0, tile_step(shape, 0))

    def to_blocks(x: Array) -> Array:
        if x.shape[2] == 1:
            return x
        return in_order(x.reshape(outer, x.shape[1], -1, BLOCK_ROWS).swapaxes(1, 2)).reshape(
            -1, x.shape[1], BLOCK_ROWS
        )

    def run(tile: Any) -> T:
        if inner <= _WIDE:
            return _from_memory(kernel, layout, tile)
        results = _from_memory(kernel, layout, jax.tree.map(to_blocks, tile))
        return jax.tree.map(
            lambda x: (
                x.reshape(outer, -1, *x.shape[1:]).swapaxes(1, 2).reshape(outer, x.shape[1], -1)
            ),
            results,
        )

    return in_slices(run, rows, 2, tile_step(shape, 2, BLOCK_ROWS))
