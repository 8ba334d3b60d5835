"""The verbs for ragged rows: the segments of one axis, reduced by scatters and never sorted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.barriers import as_unknown, or_zeros
from jsoftmin._backend.layout import Layout, Work

T = TypeVar("T")

# A scatter adds its terms one by one, which loses digits. So each segment has several bins. The
# first number bounds a bin's mean load. If any load passes the second, sums take a longer route.
_USUAL_TERMS, _MOST_TERMS = 28, 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """Which of `count` segments each entry of the last axis belongs to."""

    ids: Array
    slots: Array
    is_crowded: Array
    count: int = dataclasses.field(metadata={"static": True})
    bins: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, ids: Array, count: int) -> "Segments":
        """Takes int32 ids below `count`. The last segment is padding, whose sums do not matter."""
        ids, (size,) = as_unknown(ids), ids.shape
        # An odd number of bins keeps ids that repeat every 2**k entries from sharing one.
        bins = -(-size // (_USUAL_TERMS * count)) | 1 if isinstance(size, int) else 1
        slots = ids * bins + lax.rem(lax.iota(jnp.int32, size), jnp.int32(bins))
        terms = jax.ops.segment_sum(jnp.ones(size, jnp.float32), slots, count * bins)
        return cls(ids, slots, terms[:-bins].max() > _MOST_TERMS, count, bins)

    def spread(self, x: Array) -> Array:
        """From one value a segment to one an entry. An axis of length 1 broadcasts as it is."""
        return x if x.shape[-1] == 1 else _gather(x, self.ids)

    def extreme(self, reduce: Callable[..., Array], x: Array) -> Array:
        """Each segment's minimum or maximum."""
        return _scatter(reduce, x, self.ids, self.count)

    def sum(self, x: Array, is_linear: bool) -> Array:
        """Each segment's sum. Only the linear form, which may lose digits, can be transposed."""
        add = functools.partial(
            _scatter, jax.ops.segment_sum, index=self.slots, count=self.count * self.bins
        )

        def exact(x: Array) -> Array:
            """Counts whole multiples of a small unit in integers. What is left is far smaller."""
            info, size = jnp.finfo(x.dtype), add(jnp.abs(lax.stop_gradient(x)))
            power = jnp.maximum(jnp.frexp(size)[1] - (info.bits - 3), info.minexp)
            unit = ((power - info.minexp + 1).astype(f"int{info.bits}") << info.nmant).view(x.dtype)
            step = _gather(unit, self.slots)
            whole = jnp.round(x / step).astype(f"int{info.bits}")
            rest = add(x - whole.astype(x.dtype) * step)
            # XLA would start that scatter from the large part, and so lose its terms after all.
            return add(whole).astype(x.dtype) * unit + as_unknown(rest)

        sums = add(x) if is_linear else lax.cond(self.is_crowded, exact, add, x)
        return sums.reshape(*x.shape[:-1], self.count, self.bins).sum(-1)


def _scatter(reduce: Callable[..., Array], x: Array, index: Array, count: int) -> Array:
    entries = jnp.moveaxis(x, -1, 0)
    return jnp.moveaxis(reduce(entries, index, count, mode="promise_in_bounds"), 0, -1)


def _gather(x: Array, index: Array) -> Array:
    table = jnp.moveaxis(x, -1, 0)
    return jnp.moveaxis(table.at[index].get(mode="clip", wrap_negative_indices=False), 0, -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentLayout(Layout):
    """A row is a segment. Its values are repeated at each entry, so every formula runs unchanged.

    Attributes:
      is_linear: Whether its sums serve a derivative rule, and not a kernel.
    """

    segments: Segments
    is_linear: bool = False

    def min(self, x: Array) -> Array:
        return self.segments.spread(self.segments.extreme(jax.ops.segment_min, x))

    def max(self, x: Array) -> Array:
        return self.segments.spread(self.segments.extreme(jax.ops.segment_max, x))

    def sum(self, x: Array) -> Array:
        return self.segments.spread(self.segments.sum(x, self.is_linear))

    def only_if(
        self,
        needed: Array,
        kernel: Callable[..., T],
        otherwise: Callable[..., T] | None,
        rows: Any,
        work: Work,
    ) -> T:
        run = functools.partial(kernel, self, *rows)
        if otherwise is None:
            return or_zeros(jnp.any(needed), run)
        return lax.cond(jnp.any(needed), run, functools.partial(otherwise, self, *rows))
