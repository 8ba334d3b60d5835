"""The verbs for ragged rows: the segments of one axis, reduced by scatters and never sorted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.barriers import as_unknown, computed_once, or_zeros
from jsoftmin._backend.layout import Layout, Work

T = TypeVar("T")

# A scatter adds its terms one by one, which loses digits. So each segment has several bins. The
# first number bounds a bin's mean load. If any load passes the second, sums take a longer route.
_USUAL_TERMS, _MOST_TERMS = 28, 64


def joined(first: Array, second: Array) -> Array:
    """`jnp.concatenate` for vectors, which on JAX 0.10's CPU takes 40 times as long as this."""
    whole = as_unknown(jnp.empty_like(first, shape=(first.size + second.size,)))
    whole = lax.dynamic_update_slice(whole, first, (0,))
    return lax.dynamic_update_slice(whole, second, (first.size,))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segments:
    """`count` segments of `bins` bins each. `slots` has the bin of each entry of the first axis.

    The last segment is padding. The last entries are *anchors*: one for each of the others.
    """

    slots: Array
    is_crowded: Array
    count: int = dataclasses.field(metadata={"static": True})
    bins: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, ids: Array, where: Array, count: int) -> "Segments":
        """Takes int32 ids below `count`, and the mask of the entries that will be summed."""
        (size,) = ids.shape
        # An odd number of bins keeps ids that repeat every 2**k entries from sharing one.
        bins = -(-size // (_USUAL_TERMS * count)) | 1 if isinstance(size, int) else 1
        slots = as_unknown(ids) * bins + lax.rem(lax.iota(jnp.int32, size), jnp.int32(bins))
        loads = jax.ops.segment_sum(where.astype(jnp.int32), slots, count * bins)
        return cls(slots, loads.max(initial=0) > _MOST_TERMS, count, bins)

    def read(self, x: Array) -> Array:
        """Undoes `spread`."""
        return x if x.shape[0] == 1 else x[1 - self.count :]

    def spread(self, x: Array) -> Array:
        """From one value a segment to one an entry. An axis of length 1 broadcasts as it is."""
        if x.shape[0] == 1:
            return x
        # The padding has no λ or tolerance of its own, and 1 is an ordinary value for both.
        x = jnp.concatenate([x, jnp.ones_like(x, shape=(self.count - x.shape[0], *x.shape[1:]))])
        return self._take(jnp.repeat(x, self.bins, 0))

    def into_bins(self, scatter: Callable[..., Array], x: Array) -> Array:
        """A reduction of `jax.ops`, with the shape (count, bins, ...)."""
        table = scatter(x, self.slots, self.count * self.bins)
        return table.reshape(self.count, self.bins, *x.shape[1:])

    def sums(self, x: Array) -> Array:
        """Each bin's sum, which is linear in `x` but may lose digits."""
        return self.into_bins(jax.ops.segment_sum, x)

    def careful_sums(self, x: Array) -> Array:
        """`sums`, with the whole multiples of a small unit counted in integers."""
        info, size = jnp.finfo(x.dtype), self.sums(jnp.abs(x))
        power = jnp.maximum(jnp.frexp(size)[1] - (info.bits - 3), info.minexp)
        unit = ((power - info.minexp + 1).astype(f"int{info.bits}") << info.nmant).view(x.dtype)
        step = self._take(unit.reshape(self.count * self.bins, *x.shape[1:]))
        whole = jnp.round(x / step).astype(f"int{info.bits}")
        rest = self.sums(x - whole.astype(x.dtype) * step)
        # XLA would start that scatter from the large part, and so lose its terms after all.
        return self.sums(whole).astype(x.dtype) * unit + as_unknown(rest)

    def _take(self, table: Array) -> Array:
        return table.at[self.slots].get(mode="clip", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentLayout(Layout):
    """A row is a segment. Its values are repeated at each entry, so every formula runs unchanged.

    Attributes:
      is_linear: Whether its sums serve a derivative rule, which JAX must be able to transpose.
    """

    segments: Segments
    is_linear: bool = False
    axis: int = 0

    def min(self, x: Array) -> Array:
        return self._stored(self.segments.into_bins(jax.ops.segment_min, x).min(1))

    def max(self, x: Array) -> Array:
        return self._stored(self.segments.into_bins(jax.ops.segment_max, x).max(1))

    def _stored(self, x: Array) -> Array:
        """`spread`, kept apart from the exp that follows, which would else not be vectorised."""
        spread = functools.partial(self.segments.spread, x)
        return spread() if self.is_linear or x.ndim > 1 else computed_once(spread)

    def sum(self, x: Array) -> Array:
        plain, careful = self.segments.sums, self.segments.careful_sums
        sums = plain(x) if self.is_linear else lax.cond(self.segments.is_crowded, careful, plain, x)
        return self.segments.spread(sums.sum(1))

    def count(self, where: Array, dtype: Any) -> Array:
        return self.segments.spread(
            self.segments.sums(where.astype(jnp.int32)).sum(1).astype(dtype)
        )

    def only_if(
        self,
        needed: Array,
        kernel: Callable[..., T],
        otherwise: Callable[..., T] | None,
        rows: Any,
        work: Work,
    ) -> T:
        # A branch stores what passes in and out, so row values pass with one entry a segment.
        read, spread = (
            functools.partial(jax.tree.map, f) for f in (self.segments.read, self.segments.spread)
        )
        is_needed, values = jnp.any(read(needed)), read(rows[1:])

        def branch(f: Callable[..., T]) -> Callable[[], T]:
            return lambda: read(f(self, rows[0], *spread(values)))

        if otherwise is None:
            return spread(or_zeros(is_needed, branch(kernel)))
        return spread(lax.cond(is_needed, branch(kernel), branch(otherwise)))
