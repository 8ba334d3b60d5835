"""Cuts a batch of any shape into blocks of a few fixed shapes, which bounds recompilation."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jsoftmin._base import checks
from jsoftmin._base.arrays import along_axis
from jsoftmin._softmin.arguments import check_arguments

BLOCK_ELEMENTS = (2**12, 2**15, 2**18, 2**21)


class Batch(NamedTuple):
    """Costs with the arguments that differ by instance, in the shapes that `calibrate` takes.

    Attributes:
      costs: An array. One that lies on disk, such as a `numpy.memmap`, is read a slice at a time.
      where: As in `softmin`.
      weights: A prior in place of the shared one.
      tol: A tolerance in place of the shared one.
      rtol: A relative tolerance in place of the shared one.
    """

    costs: Any
    where: Any = None
    weights: Any = None
    tol: Any = None
    rtol: Any = None


class Block(NamedTuple):
    """Some instances of a batch as rows, then padding.

    Attributes:
      rows: The arrays, with the candidates last.
      start: The index in the batch of the first instance.
      shape: The batch shape of the instances, before they became rows.
    """

    rows: Batch
    start: tuple[int, ...]
    shape: tuple[int, ...]

    def instance(self, row: int) -> int | tuple[int, ...]:
        """A row's index in the batch."""
        index = tuple(np.add(self.start, np.unravel_index(row, self.shape)).astype(int).tolist())
        return index if len(index) > 1 else sum(index)


def as_batch(item: Any) -> Batch:
    """An array or a `Batch`, as a `Batch` whose costs have a shape and can be sliced."""
    batch = item if isinstance(item, Batch) else Batch(item)
    costs = batch.costs
    if isinstance(costs, tuple | list) and any(getattr(x, "ndim", 0) for x in costs):
        raise TypeError(
            f"a batch must be one array, got a {type(costs).__name__} of arrays. Stack them if "
            "all are costs, or pass jsoftmin.batches.Batch(costs, where=mask)."
        )
    can_slice = isinstance(getattr(costs, "dtype", None), np.dtype) and not hasattr(costs, "iloc")
    if isinstance(costs, np.ndarray) or not can_slice:
        batch = batch._replace(costs=checks.as_real("costs", costs))
    if any(map(checks.is_traced, batch)):
        raise TypeError("batches must be concrete. Under jit, vmap or grad, use jsm.calibrate.")
    return batch


@functools.lru_cache(maxsize=256, typed=True)
def split_shape(shape: tuple[int, ...], axis: int) -> tuple[tuple[int, ...], int]:
    """The batch shape and the number of candidates. It checks `axis` without reading any cost."""
    given = jax.eval_shape(
        lambda costs: check_arguments(costs, axis, None, None, False),
        jax.ShapeDtypeStruct(shape, np.float32),
    )
    return given.batch_shape, shape[given.axis]


def blocks(batch: Batch, axis: int, width: int) -> Iterator[Block]:
    """Reads the batch a block at a time. Rows shorter than `width` get masked candidates."""
    shape = tuple(batch.costs.shape)
    batch_shape, length = split_shape(shape, axis)
    axis %= len(shape)
    whole = _broadcast(batch, axis, batch_shape)
    if length < width and whole.where is None:
        whole = whole._replace(where=np.broadcast_to(True, shape))
    strides = np.delete(getattr(whole.costs, "strides", range(len(shape), 0, -1)), axis)
    size = _block_rows(math.prod(batch_shape), width)

    for window in _windows(batch_shape, np.argsort(np.abs(strides)).tolist(), size):
        index = (*window[:axis], slice(None), *window[axis:])
        extent = tuple(x.stop - x.start for x in window)
        costs, where, weights = (None if x is None else _as_rows(x[index], axis) for x in whole[:3])
        if weights is not None and not weights.any():  # Empty instances, not a prior of all 0.
            where, weights = np.zeros(weights.shape, bool), np.ones_like(weights)
        tol, rtol = (None if x is None else np.ravel(x[window]) for x in whole[3:])
        rows = Batch(
            _padded(costs, (size, width), 0),
            _padded(where, (size, width), False),
            _padded(weights, (size, width), 1),
            _padded(tol, (size,), 1),
            _padded(rtol, (size,), 1),
        )
        yield Block(rows, tuple(x.start for x in window), extent)


def _broadcast(batch: Batch, axis: int, batch_shape: tuple[int, ...]) -> Batch:
    """Views of the other arguments at full size, so that one index slices them all."""
    shape = tuple(batch.costs.shape)

    def spread(name: str, value: Any, to: tuple[int, ...], what: str) -> Any:
        if value is None:
            return None
        array = np.asarray(checks.as_real(name, value))
        if name == "weights":
            array = along_axis(array, axis, len(to))
        checks.check_broadcasts(name, array.shape, to, what)
        return np.broadcast_to(array, to)

    return Batch(
        # Slicing a JAX array would compile a program for each shape.
        np.asarray(batch.costs) if isinstance(batch.costs, jax.Array) else batch.costs,
        spread("where", batch.where, shape, "the shape of costs"),
        spread("weights", batch.weights, shape, "the shape of costs"),
        spread("tol", batch.tol, batch_shape, "the batch shape"),
        spread("rtol", batch.rtol, batch_shape, "the batch shape"),
    )


def _block_rows(count: int, width: int) -> int:
    """The largest block that `count` instances fill at least half of, or else the smallest."""
    sizes = [max(1, elements >> (width - 1).bit_length()) for elements in BLOCK_ELEMENTS]
    return max((size for size in sizes if size <= 2 * count), default=sizes[0])


def _windows(
    shape: tuple[int, ...], fastest_first: list[int], size: int
) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `size` entries that tile `shape`, in the order of its memory."""
    if 0 in shape:
        return
    steps = {}
    for axis in fastest_first:
        steps[axis] = min(shape[axis], size)
        size //= steps[axis]
    order = fastest_first[::-1]
    for corner in itertools.product(*(range(0, shape[i], steps[i]) for i in order)):
        starts = sorted(zip(order, corner, strict=True))
        yield tuple(slice(start, min(start + steps[i], shape[i])) for i, start in starts)


def _as_rows(window: Any, axis: int) -> np.ndarray:
    array = checks.as_real("costs", window)
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _padded(array: np.ndarray | None, shape: tuple[int, ...], fill: float) -> np.ndarray | None:
    if array is None or array.shape == shape:
        return array
    padded = np.full(shape, fill, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
