"""Order statistics. A sort is slow on a CPU and gathers shards, so those count instead."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsoftmin._backend.mesh import AxisName, across, axis_names, count
from jsoftmin._backend.platform import is_local, per_platform


def kth_smallest(values: Array, rank: Array, axis_name: AxisName = None) -> Array:
    """The `rank`-th smallest of all `values`, from 1; +inf if there are too few. NaN is skipped."""
    values = lax.stop_gradient(values)

    def by_counting(width: int) -> Array:
        keys = order_key(values)
        return kth_by_counting(lambda key: count(keys <= key, axis_name), rank, values.dtype, width)

    def by_sorting() -> Array:
        ordered = jnp.sort(jnp.where(jnp.isnan(values), jnp.inf, values).ravel(), stable=False)
        found = ordered[jnp.clip(rank - 1, 0, values.size - 1)]
        return jnp.where(rank > values.size, jnp.inf, found)

    can_sort = is_local(values) and values.size and not axis_names(axis_name)
    return per_platform(
        values,
        cpu=lambda: by_counting(1),
        default=by_sorting if can_sort else lambda: by_counting(4),
    )


def kth_in_prefix(
    values: Array, length: Array, rank: Array, axis_name: AxisName, usual: tuple[int, ...]
) -> Array:
    """`kth_smallest` of ``values[:length]``. It reads only a `usual` length, if one will do."""

    def among(most: int) -> Array:
        is_inside = jnp.arange(most, dtype=jnp.int32) < length
        return kth_smallest(jnp.where(is_inside, values[:most], jnp.nan), rank, axis_name)

    longest = across(lax.pmax, length, axis_name)
    lengths = [*(most for most in usual if most < len(values)), len(values)]
    choice = sum((longest > most).astype(jnp.int32) for most in lengths)
    return lax.switch(choice, [functools.partial(among, most) for most in lengths])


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
