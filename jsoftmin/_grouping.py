"""Sums over the instances of each group, without a sort and without gathering shards."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._schedule import is_local
from jsoftmin._selection import AxisName, across, axis_names

_FEW_GROUPS = 8  # Up to here a masked sum for each group beats a scatter.
_CHAIN = 32  # A scatter adds one by one, so floats go to bins of about this many.


class Grouping:
    """The counted instances, pooled or by group.

    Arrays over instances go through `align`, and arrays over groups through `lookup`. The two then
    combine elementwise, and `total` takes the result back to the groups. Every reduction also runs
    over the mapped axes in `axis_name`.
    """

    def __init__(
        self,
        counted: Array,
        labels: Array | None = None,
        num_groups: int | None = None,
        axis_name: AxisName = None,
    ) -> None:
        self.shape, self.size = counted.shape, num_groups or 0
        self.axes = axis_names(axis_name)
        self.is_scattered = self.size > _FEW_GROUPS and is_local(counted)
        self.is_valid: Array = jnp.array(True)
        self.members = counted
        if labels is not None:
            self.labels = labels + jnp.zeros_like(counted, labels.dtype)
            self.is_valid = ~self.any(counted & ((self.labels < 0) | (self.labels >= self.size)))
            if not self.is_scattered:
                group = lax.broadcasted_iota(
                    jnp.int32, (1,) * counted.ndim + (self.size,), counted.ndim
                )
                self.members = counted[..., None] & (self.labels[..., None] == group)

    def align(self, x: Array) -> Array:
        """An array with one entry an instance."""
        return x[..., None] if self.size and not self.is_scattered else x

    def lookup(self, x: Array) -> Array:
        """An array with one entry a group."""
        return x[self.labels] if self.is_scattered else x[(None,) * len(self.shape)]

    def any(self, mask: Array) -> Array:
        """Whether any entry is true, in any group."""
        return across(lax.pmax, jnp.any(mask).astype(jnp.int32), self.axes) > 0

    def total(self, x: Array) -> Array:
        """Each group's sum."""
        x = jnp.where(self.members, x, 0)
        if not self.is_scattered:
            return across(lax.psum, jnp.sum(x, tuple(range(len(self.shape))), x.dtype), self.axes)
        bins = 1 if x.dtype == jnp.int32 else max(1, x.size // (_CHAIN * self.size))
        bin_index = jnp.arange(x.size, dtype=jnp.int32) % bins
        sums = (
            jnp.zeros((self.size, bins), x.dtype).at[self.labels.ravel(), bin_index].add(x.ravel())
        )
        return across(lax.psum, jnp.sum(sums, 1, x.dtype), self.axes)

    def first(self, mask: Array) -> Array:
        """The mask with only each group's first true entry left."""
        index, last = jnp.zeros(self.shape, jnp.int32), jnp.iinfo(jnp.int32).max
        for axis in range(len(self.shape)):
            stride = math.prod(self.shape[axis + 1 :])
            index += lax.broadcasted_iota(jnp.int32, self.shape, axis) * stride
        if self.axes:
            index += lax.axis_index(self.axes) * math.prod(self.shape)
        index = jnp.where(mask & self.members, self.align(index), last)
        if self.is_scattered:
            least = jax.ops.segment_min(index.ravel(), self.labels.ravel(), self.size)
        else:
            least = jnp.min(index, tuple(range(len(self.shape))), initial=last)
        return (index == self.lookup(across(lax.pmin, least, self.axes))) & (index < last)


def first_true(mask: Array) -> Array:
    """The mask with only its first true entry left. It needs no reshape, so shards stay put."""
    return Grouping(mask).first(mask)
