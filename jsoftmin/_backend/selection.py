"""Order statistics without a sort, which is slow on a CPU and gathers shards."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsoftmin._backend.mesh import AxisName, count
from jsoftmin._backend.platform import per_platform


def kth_smallest(values: Array, rank: Array, axis_name: AxisName = None) -> Array:
    """The `rank`-th smallest of all `values`, from 1; +inf if there are too few. NaN is skipped."""
    keys = order_key(lax.stop_gradient(values))
    return kth_among(keys, lambda key: count(keys <= key, axis_name), rank, values.dtype)


def kth_among(
    keys: Array,
    count_at_most: Callable[[Array], Array],
    rank: Array,
    dtype: DTypeLike,
    like: Array | None = None,
) -> Array:
    """`kth_by_counting`, in the number of rounds that suits where the keys lie."""
    # On an accelerator or a mesh a round costs its launches, so it decides more bits.
    return per_platform(
        keys,
        cpu=lambda: kth_by_counting(count_at_most, rank, dtype, 1, like),
        default=lambda: kth_by_counting(count_at_most, rank, dtype, 4, like),
    )


def kth_by_counting(
    count_at_most: Callable[[Array], Array],
    rank: Array,
    dtype: DTypeLike,
    width: int = 1,
    like: Array | None = None,
) -> Array:
    """The smallest float whose `order_key` counts `rank` or more, found `width` bits at a time."""
    bits = jnp.finfo(dtype).bits
    key_type = jnp.dtype(f"uint{bits}")
    one = jnp.ones((), key_type)

    def decide_digit(i: Array, key: Array) -> Array:
        unit = one << jnp.asarray(bits - width * (i + 1), key_type)
        too_few = (count_at_most(key + (unit * j - one)) < rank for j in range(1, 2**width))
        return key + unit * sum(x.astype(key_type) for x in too_few)

    # The start depends on the data so that its type is right inside shard_map.
    start = jnp.zeros_like(count_at_most(one) + rank if like is None else like, dtype=key_type)
    key = lax.fori_loop(jnp.int32(0), jnp.int32(bits // width), decide_digit, start)
    key = jnp.minimum(key, order_key(jnp.array(jnp.inf, dtype)))
    sign = one << (bits - 1)
    return lax.bitcast_convert_type(jnp.where(key >= sign, key ^ sign, ~key), dtype)


def order_key(x: Array) -> Array:
    """Unsigned integers in the order of the floats, with NaN last."""
    key_type = jnp.dtype(f"uint{8 * x.dtype.itemsize}")
    sign = jnp.ones((), key_type) << (8 * key_type.itemsize - 1)
    key = lax.bitcast_convert_type(x, key_type)
    return jnp.where(jnp.isnan(x), ~(sign ^ sign), jnp.where(key >= sign, ~key, key | sign))
