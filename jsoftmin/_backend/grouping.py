"""Sums over the instances of each group, without a sort and without gathering shards."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.mesh import AxisName, across, axis_names, positions
from jsoftmin._backend.platform import is_local

_FEW_GROUPS = 8  # Up to here a masked sum for each group beats a scatter.
_TERMS_PER_BIN = 32  # A scatter adds floats one by one, so long sums would lose digits.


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
        self.shape, self.num_groups = counted.shape, num_groups or 0
        self.axes = axis_names(axis_name)
        self.is_scattered = self.num_groups > _FEW_GROUPS and is_local(counted)
        self.is_valid: Array = jnp.array(True)
        self.members = counted
        if labels is not None:
            self.labels = labels + jnp.zeros_like(counted, labels.dtype)
            self.is_valid = ~self.any(
                counted & ((self.labels < 0) | (self.labels >= self.num_groups))
            )
            if not self.is_scattered:
                group = lax.broadcasted_iota(
                    jnp.int32, (1,) * counted.ndim + (self.num_groups,), counted.ndim
                )
                self.members = counted[..., None] & (self.labels[..., None] == group)

    def align(self, x: Array) -> Array:
        """An array with one entry an instance."""
        return x[..., None] if self.num_groups and not self.is_scattered else x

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
        bins = 1 if x.dtype == jnp.int32 else max(1, x.size // (_TERMS_PER_BIN * self.num_groups))
        bin_index = jnp.arange(x.size, dtype=jnp.int32) % bins
        sums = (
            jnp.zeros((self.num_groups, bins), x.dtype)
            .at[self.labels.ravel(), bin_index]
            .add(x.ravel())
        )
        return across(lax.psum, jnp.sum(sums, 1, x.dtype), self.axes)

    def first(self, mask: Array) -> Array:
        """The mask with only each group's first true entry left."""
        index, last = positions(self.shape, self.axes), jnp.iinfo(jnp.int32).max
        index = jnp.where(mask & self.members, self.align(index), last)
        return (index == self.lookup(self.least(index, last))) & (index < last)

    def least(self, x: Array, if_none: Any) -> Array:
        """Each group's minimum."""
        x = jnp.where(self.members, x, if_none)
        if self.is_scattered:
            least = jax.ops.segment_min(x.ravel(), self.labels.ravel(), self.num_groups)
        else:
            least = jnp.min(x, tuple(range(len(self.shape))), initial=if_none)
        return across(lax.pmin, least, self.axes)


def first_true(mask: Array, axis_name: AxisName = None) -> Array:
    """The mask with only its first true entry left. It needs no reshape, so shards stay put."""
    return Grouping(mask, axis_name=axis_name).first(mask)
