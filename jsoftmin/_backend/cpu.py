"""The schedule for one CPU device: tiles that stay in cache, and branches round rare cases."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend import tiling
from jsoftmin._backend.barriers import as_unknown, in_a_branch, or_zeros
from jsoftmin._backend.layout import Layout, Work
from jsoftmin._backend.stragglers import finish_stragglers
from jsoftmin._backend.tiling import (
    BLOCK_ROWS,
    batch_rows,
    flatten_rows,
    in_order,
    in_slices,
    shape_of,
    tile_step,
)

T = TypeVar("T")


# Rows shorter than the first number are transposed even for a plain sum, and more rows side by side
# than the second are cut into blocks. JAX 0.10 is slower at both.
_SHORT_FOR_SUMS, _MANY_SIDE_BY_SIDE = (
    (32, 2**12) if jax.__version_info__ < (0, 11) else (14, math.inf)
)
_STRAGGLERS_FROM_ROWS = 2**16  # Among this many short rows, a few take twice the usual steps.
_STRAGGLERS_ONE_IN = 20  # Starting one row in this many again costs about one more step for all.
_LONG_ROW = 2**15  # Above this, XLA's CPU sums use one thread unless they are windowed.
_WINDOW = 2**10
_FEW_ELEMENTS = 2**12  # Below this, XLA's CPU backend does not call its vector library.


@dataclasses.dataclass(frozen=True)
class CpuLayout(Layout):
    """The verbs as one CPU device takes them.

    Attributes:
      is_stored: Whether the rows are read from memory, so that XLA cannot fuse their producer.
      leaves_stragglers: Whether a loop stops with a few rows unfinished. Their result is −1, and
        the schedule runs them again.
    """

    is_stored: bool = False
    leaves_stragglers: bool = False

    def sum(self, x: Array) -> Array:
        if x.size < _FEW_ELEMENTS:
            return super().sum(x)
        if self.axis == -1 and x.shape[-1] > _LONG_ROW:
            window = (1,) * (x.ndim - 1) + (_WINDOW,)
            padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _WINDOW)]
            x = _end_fusion(lax.reduce_window(x, 0.0, lax.add, window, window, padding))
        return _end_fusion(super().sum(x))

    def inner_sum(self, x: Array) -> Array:
        return self.sum(x) if x.shape[-1] > _LONG_ROW else super().sum(x)

    # Comparisons do not fuse into a sum. Any positive float times the largest is above 1.
    def step(self, x: Array) -> Array:
        return jnp.minimum(jnp.maximum(x, 0) * jnp.finfo(x.dtype).max, 1)

    def least_positive(self, x: Array) -> Array:
        tiny = float(jnp.finfo(x.dtype).tiny)
        return self.min(jnp.maximum(x, tiny / (x * (1 / tiny))))

    def dot(self, finite: Array, x: Array) -> Array:
        # Given a bare product, XLA's CPU library accumulates naively and loses two digits.
        return self.sum(finite * x + finite * 0)

    def difference(self, a: Array, b: Array) -> Array:
        return a - b if self.is_stored else super().difference(a, b)

    def first_attempt(self, quick: Callable[[], Array], careful: Callable[[], Array]) -> Array:
        return quick()

    def only_if(
        self,
        needed: Array,
        kernel: Callable[..., T],
        otherwise: Callable[..., T] | None,
        rows: Any,
        work: Work,
    ) -> T:
        def run() -> T:
            if _needs_tiles(work) and math.prod(shape_of(rows)) > 2 * tiling.TILE_ELEMENTS:
                return on_cpu(kernel, rows, work, self.axis)
            return kernel(dataclasses.replace(self, is_stored=True), *rows)

        if otherwise is None:
            return or_zeros(_any(needed), run)
        return lax.cond(_any(needed), run, lambda: otherwise(self, *rows))

    @property
    def retries_nan(self) -> bool:
        return self.is_stored

    def with_infinite_differences(self, kernel: Callable[..., T], *rows: Any) -> T:
        result = kernel(self, *rows)
        if not self.retries_nan:
            return result

        # A loop of at most one round works in place, where a branch would copy the result.
        def again(state: tuple[Array, T]) -> tuple[Array, T]:
            # Tied to the state, the work on the rows cannot be moved out of the loop.
            is_needed, inside = as_unknown((state[0], rows))
            return ~is_needed, kernel(CpuLayout(self.axis), *inside)

        has_nan = _any(jnp.isnan(lax.index_in_dim(jax.tree.leaves(result)[0], 0, self.axis)))
        return lax.while_loop(lambda state: state[0], again, (has_nan, result))[1]

    def keeps_looping(self, is_unfinished: Array) -> Array:
        spared = is_unfinished.size // _STRAGGLERS_ONE_IN if self.leaves_stragglers else 0
        return jnp.sum(is_unfinished) > spared

    def finish_rows(self, found: Array, is_unfinished: Array, finish: Callable[[], Array]) -> Array:
        return jnp.where(is_unfinished, -1, found) if self.leaves_stragglers else finish()


def _any(mask: Array) -> Array:
    return jnp.max(mask.astype(jnp.float32), initial=0) > 0  # Floats reduce faster.


def _needs_tiles(work: Work) -> bool:
    return work.has_temporaries or (work.is_masked and not work.output_is_elementwise)


def _short_row(work: Work) -> int:
    """The row length below which it pays to transpose."""
    if work.has_temporaries:
        return 64
    if work.output_is_elementwise:
        return 33 if work.branches else 10
    return _SHORT_FOR_SUMS


def _end_fusion(x: Array) -> Array:
    # XLA's CPU library would fuse the next operations too and size its tiles by their output,
    # which triples the time for rows under 128 long. It cannot fuse a select.
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def on_cpu(kernel: Callable[..., T], rows: Any, work: Work, axis: int = -1) -> T:
    """Runs a kernel over every row."""
    shape = shape_of(rows)
    if math.prod(shape) < _FEW_ELEMENTS:
        return kernel(CpuLayout(axis), *rows)
    if axis != -1:
        results = _side_by_side(kernel, flatten_rows(rows, axis), work)
        return jax.tree.map(lambda x: x.reshape(*shape[:axis], -1, *shape[axis + 1 :]), results)
    short = shape[-1] < _short_row(work)
    least = _STRAGGLERS_FROM_ROWS // (8 if work.steps_vary else 1)
    if work.loops and (short or work.steps_vary) and math.prod(shape[:-1]) >= least:
        return _stragglers_apart(kernel, rows, transpose=short)
    if short or _needs_tiles(work):
        return _in_tiles(kernel, rows, transpose=short)
    return _from_memory(kernel, -1, rows)


def _stragglers_apart(kernel: Callable[..., Any], rows: Any, *, transpose: bool) -> Any:
    """Stops the loop when few rows are left, then runs those again, gathered into batches."""
    *batch, _ = shape_of(rows)
    rows = flatten_rows(rows)
    results = _in_tiles(
        lambda layout, *tile: kernel(dataclasses.replace(layout, leaves_stragglers=True), *tile),
        rows,
        transpose=transpose,
    )
    size = batch_rows(min(len(results) // 128, _FEW_ELEMENTS))
    results = finish_stragglers(lambda picked: on_cpu(kernel, picked, Work()), rows, results, size)
    return results.reshape(*batch, 1)


def _from_memory(kernel: Callable[..., T], axis: int, rows: Any) -> T:
    return in_a_branch(lambda: kernel(CpuLayout(axis, is_stored=True), *rows))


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
            if step == count:
                return _from_memory(kernel, -1, tile)
            return kernel(CpuLayout(is_stored=True), *tile)
        results = _from_memory(kernel, -2, jax.tree.map(to_blocks, tile))
        return jax.tree.map(lambda x: x.swapaxes(1, 2).reshape(step, -1), results)

    return jax.tree.map(lambda x: x.reshape(*batch, x.shape[1]), in_slices(run, rows, 0, step))


def _side_by_side(kernel: Callable[..., T], rows: Any, work: Work) -> T:
    """Runs the kernel over rows that are stored as (outer, N, inner)."""
    shape = shape_of(rows)
    outer, _, inner = shape
    if not _needs_tiles(work) and inner <= _MANY_SIDE_BY_SIDE:
        return _from_memory(kernel, -2, rows)
    if outer * BLOCK_ROWS >= inner or inner < 2 * BLOCK_ROWS:
        return in_slices(lambda x: _from_memory(kernel, -2, x), rows, 0, tile_step(shape, 0))

    def to_blocks(x: Array) -> Array:
        if x.shape[2] == 1:
            return x
        return in_order(x.reshape(outer, x.shape[1], -1, BLOCK_ROWS).swapaxes(1, 2)).reshape(
            -1, x.shape[1], BLOCK_ROWS
        )

    def run(tile: Any) -> T:
        if inner <= _MANY_SIDE_BY_SIDE:
            return _from_memory(kernel, -2, tile)
        results = _from_memory(kernel, -2, jax.tree.map(to_blocks, tile))
        return jax.tree.map(
            lambda x: (
                x.reshape(outer, -1, *x.shape[1:]).swapaxes(1, 2).reshape(outer, x.shape[1], -1)
            ),
            results,
        )

    return in_slices(run, rows, 2, tile_step(shape, 2, BLOCK_ROWS))
