"""Which instances are pooled: over which mapped axes, in which groups and with what weights."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jsoftmin._backend.elementary import divide, ratio
from jsoftmin._backend.grouping import Grouping
from jsoftmin._backend.mesh import AxisName, across, axis_names, manual_axes
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._quantile.rank import check_count


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """The checked arguments that say how to pool. The arrays broadcast to the batch shape."""

    groups: Array | None = None
    sample_weight: Array | None = None
    num_groups: int | None = dataclasses.field(default=None, metadata={"static": True})
    axis_name: AxisName = dataclasses.field(default=None, metadata={"static": True})

    @property
    def is_plain(self) -> bool:
        """Whether it is one unweighted array of instances, on one device or across several."""
        is_on_devices = set(axis_names(self.axis_name)) <= set(manual_axes())
        return self.groups is None and self.sample_weight is None and is_on_devices


class Sample(Grouping):
    """The instances of a pool that count. Each result has one entry a group.

    Attributes:
      size: The number of instances.
      weight: Each instance's weight, which is an integer if the pool has none; 0 if not counted.
      is_valid: False for a traced label or weight that makes no sense.
    """

    def __init__(self, pool: Pool, counted: Array) -> None:
        super().__init__(counted, pool.groups, pool.num_groups, pool.axis_name)
        self.counted, self.weight = counted, counted.astype(jnp.int32)
        self.size = self.total(self.align(self.weight))
        if pool.sample_weight is not None:
            weight = pool.sample_weight.astype(checks.working_dtype(pool.sample_weight.dtype))
            self.weight = lax.stop_gradient(jnp.where(counted, weight, 0))
            self.is_valid &= ~self.any(~((self.weight >= 0) & (self.weight < jnp.inf)))

    def largest_weight(self, dtype: DTypeLike) -> Array:
        """A positive divisor that keeps any sum of the weights from overflowing."""
        largest = jnp.max(self.weight.astype(dtype), initial=jnp.finfo(dtype).tiny)
        return across(lax.pmax, largest, self.axes)

    def share(self, chosen: Array, dtype: DTypeLike) -> Array:
        """The share of the weight on the `chosen` instances; NaN if there is no weight."""
        weight = self.align(self._summable_weight(dtype))
        part = self.total(jnp.where(self.align(chosen), weight, 0))
        return divide(part.astype(dtype), self.total(weight).astype(dtype))

    def mean(self, x: Array) -> Array:
        """The weighted mean; 0 if there is no weight, and NaN if any entry is."""
        weight = self.align(self._summable_weight(x.dtype))
        share = ratio(weight.astype(x.dtype), self.lookup(self.total(weight).astype(x.dtype)))
        x = self.align(x)
        return self.total(jnp.where((weight > 0) | jnp.isnan(x), x, 0) * share)

    def _summable_weight(self, dtype: DTypeLike) -> Array:
        if self.weight.dtype == jnp.int32:  # A count stays exact past 2**24.
            return self.weight
        return divide(self.weight.astype(dtype), self.largest_weight(dtype))


def check_pool(
    batch_shape: tuple[int, ...],
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    axis_name: AxisName = None,
) -> Pool:
    """Checks the arguments that say how to pool, and the number of instances."""
    axes = axis_names(axis_name)
    try:
        check_count(math.prod(batch_shape) * lax.axis_size(axes))
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map, vmap or pmap. "
            "Sharded arrays under plain jit need none."
        ) from None
    if (groups is None) != (num_groups is None):
        raise ValueError("groups and num_groups go together. Pass both, or neither.")
    labels = weight = None
    if groups is not None:
        num_groups = checks.static_integer("num_groups", num_groups, 1)
        labels = check_labels(groups, num_groups)
        checks.check_broadcasts("groups", labels.shape, batch_shape, "the batch shape")
    if sample_weight is not None:
        (weight,) = check_ratios(sample_weight=sample_weight)
        checks.check_broadcasts("sample_weight", weight.shape, batch_shape, "the batch shape")
    return Pool(labels, weight, num_groups, axes or None)


def check_labels(groups: Values, num_groups: int) -> Array:
    """Checks the instances' group labels."""
    labels = checks.as_integers("groups", groups, "Number the groups from 0.", "biu")
    rule = f"from 0 to num_groups - 1 = {num_groups - 1}"
    checks.require_if_concrete("groups", labels, lambda x: (x >= 0) & (x < num_groups), rule)
    return labels.astype(np.int32)


def check_ratios(**ratios: Values) -> list[Array]:
    """Checks likelihood ratios. If the first would not fit in float32, all are rescaled."""
    arrays = {name: checks.as_real(name, value) for name, value in ratios.items()}
    for name, array in arrays.items():
        rule = "finite and non-negative"
        checks.require_if_concrete(name, array, lambda x: (x >= 0) & (x < np.inf), rule)
    if not any(map(checks.is_traced, arrays.values())):
        arrays = {name: np.asarray(array, np.float64) for name, array in arrays.items()}
        largest = next(iter(arrays.values())).max(initial=0)
        if largest != 0 and not 1e-9 < largest < 1e9:
            with np.errstate(over="ignore"):
                arrays = {name: np.minimum(x / largest, 1e30) for name, x in arrays.items()}
    return [checks.as_floats(name, array) for name, array in arrays.items()]
