"""Cuts a batch of any shape into blocks of a few fixed shapes, which bounds recompilation."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jsoftmin._base import checks
from jsoftmin._base.checks import Axis
from jsoftmin._softmin.arguments import check_arguments
from jsoftmin._softmin.prior import line_up, name_and_array, one_prior, zero_weight

BLOCK_ELEMENTS = (2**12, 2**15, 2**18, 2**21)


class Batch(NamedTuple):
    """Costs with the arguments that differ by instance, in the shapes that `calibrate` takes.

    Attributes:
      costs: An array. One that lies on disk, such as a `numpy.memmap`, is read a slice at a time.
      where: As in `softmin`.
      weights: A prior in place of the shared one.
      tol: A tolerance in place of the shared one.
      rtol: A relative tolerance in place of the shared one.
      groups: As in `calibrate`. Every batch needs them if `num_groups` is set.
      sample_weight: As in `calibrate`, on one scale. Give it with every batch or with none.
      log_weights: The logarithm of a prior, in place of `weights`.
    """

    costs: Any
    where: Any = None
    weights: Any = None
    tol: Any = None
    rtol: Any = None
    groups: Any = None
    sample_weight: Any = None
    log_weights: Any = None

    @property
    def prior(self) -> Any:
        """`weights` or `log_weights`, as the `weights` of any function; None if it has neither."""
        return one_prior(self.weights, self.log_weights)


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
def split_shape(shape: tuple[int, ...], axis: Axis) -> tuple[tuple[int, ...], int]:
    """The batch shape and the number of candidates. It checks `axis` without reading any cost."""
    given = jax.eval_shape(
        lambda costs: check_arguments(costs, axis, None, None, None, False).check_has_candidates(),
        jax.ShapeDtypeStruct(shape, np.float32),
    )
    return given.batch_shape, given.length


def blocks(batch: Batch, axis: Axis, width: int) -> Iterator[tuple[tuple[slice, ...], Batch]]:
    """Each block's slices of the batch shape, and its instances as padded rows of this width."""
    shape = tuple(batch.costs.shape)
    batch_shape, length = split_shape(shape, axis)
    axis, size = checks.as_axes(axis, shape), _block_rows(math.prod(batch_shape), width)
    axes = checks.axis_tuple(axis)
    # Slicing a JAX array would compile a program for each shape.
    costs = np.asarray(batch.costs) if isinstance(batch.costs, jax.Array) else batch.costs
    strides = np.delete(getattr(costs, "strides", range(len(shape), 0, -1)), axes)
    where = _broadcast(
        "where", True if batch.where is None and length < width else batch.where, shape
    )
    (kind, weights), zero = name_and_array(batch.prior), zero_weight(batch.prior)
    if weights is not None:
        weights = np.broadcast_to(line_up(kind, np.asarray(weights), axis, shape), shape)
        weights = weights.astype(float) if zero and weights.dtype.kind in "biu" else weights
    others = {
        name: _broadcast(name, getattr(batch, name), batch_shape)
        for name in ("tol", "rtol", "groups", "sample_weight")
    }

    def as_rows(array: Any, window: tuple[slice, ...], fill: float) -> Any:
        if array is None:
            return None
        slices = iter(window)
        index = tuple(slice(None) if i in axes else next(slices) for i in range(len(shape)))
        part = np.moveaxis(checks.as_real("costs", array[index]), axes, range(-len(axes), 0))
        return _padded(part.reshape(-1, length), (size, width), fill)

    for window in _windows(batch_shape, np.argsort(np.abs(strides)).tolist(), size):
        mask, prior = as_rows(where, window, False), as_rows(weights, window, zero)
        if prior is not None and (prior == zero).all():  # Empty instances, not a prior of all 0.
            mask, prior = np.zeros(prior.shape, bool), np.ones_like(prior)
        rest = {
            k: _padded(np.ravel(x[window]), (size,), 1) for k, x in others.items() if x is not None
        }
        yield window, Batch(as_rows(costs, window, 0), mask, **{kind: prior}, **rest)


def _broadcast(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """A view at full size, so that one index slices it and the costs."""
    if value is None:
        return None
    array = np.asarray(checks.as_real(name, value))
    checks.check_broadcasts(name, array.shape, shape, "its batch")
    return np.broadcast_to(array, shape)


def _padded(array: np.ndarray, shape: tuple[int, ...], fill: float) -> np.ndarray:
    padding = [(0, full - n) for full, n in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else np.pad(array, padding, constant_values=fill)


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
