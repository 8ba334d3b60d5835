"""Mapped axes and meshes: pooling over them, and the types that `shard_map` asks for."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._base import checks

T = TypeVar("T")

# One name of a mapped axis, a tuple of them, or None.
AxisName: TypeAlias = Hashable
Axes: TypeAlias = tuple[Hashable, ...]


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    """The names as a tuple."""
    if isinstance(axis_name, tuple | list):
        return tuple(axis_name)
    return () if axis_name is None else (axis_name,)


def across(collective: Callable[..., Array], x: Array, axis_name: AxisName) -> Array:
    """A collective such as `lax.pmax`, which `shard_map` would refuse to run over no axis."""
    axes = axis_names(axis_name)
    return collective(x, axes) if axes else x


def count(mask: Array, axis_name: AxisName = None) -> Array:
    """The number of true entries, exact past 2**24."""
    return across(lax.psum, jnp.sum(mask, dtype=jnp.int32), axis_name)


def varying_axes(x: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which `x` may differ."""
    return jax.typeof(x).manual_axis_type.varying


def varying_in(tree: Any) -> frozenset[Any]:
    """`varying_axes` of any leaf."""
    return frozenset().union(*map(varying_axes, filter(checks.is_traced, jax.tree.leaves(tree))))


def manual_axes() -> tuple[Hashable, ...]:
    """The axes of any enclosing `shard_map` or `pmap`."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def varying_along(axes: frozenset[Any], tree: T) -> T:
    """Lets every leaf differ along these axes of an enclosing `shard_map`."""
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying_axes(x)), to="varying"), tree)


@jax.custom_batching.custom_vmap
def anywhere(flags: Array) -> Array:
    """Whether any flag is set, in any mapped copy of the program. All then take one branch."""
    found = jnp.max(flags.astype(jnp.float32), initial=0)
    return across(lax.pmax, found, tuple(varying_axes(found))) > 0


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def gathered(x: Array) -> Array:
    """`x` flattened. On an explicit mesh, every device gets all of it."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):
        x = jax.sharding.reshard(x, sharding.update(spec=jax.P()))
    return x.ravel()


def by_label(table: Array, labels: Array) -> Array:
    """``table[..., labels]``, on the devices that hold the labels; NaN for one out of range."""
    sharding = jax.typeof(labels).sharding
    spec = jax.P(*[None] * (table.ndim - 1), *sharding.spec)
    placed = sharding.update(spec=spec) if any(spec) else None
    return table.at[..., labels].get(mode="fill", wrap_negative_indices=False, out_sharding=placed)


def positions(shape: tuple[int, ...], axis_name: AxisName = None) -> Array:
    """Each entry's flat index in the pool. It needs no reshape, so shards stay where they are."""
    index = jnp.zeros(shape, jnp.int32)
    for axis in range(len(shape)):
        index += lax.broadcasted_iota(jnp.int32, shape, axis) * math.prod(shape[axis + 1 :])
    axes = axis_names(axis_name)
    return index + lax.axis_index(axes) * math.prod(shape) if axes else index


def is_on_one_cpu(x: Array) -> bool:
    """Whether NumPy can read a concrete array without any transfer."""
    return [device.platform for device in x.devices()] == ["cpu"]


def gather_vmapped(tree: T, axis_name: AxisName) -> tuple[T, tuple[Hashable, ...]]:
    """Turns the axes of a vmap into leading axes, which moves no data. Also returns the others."""
    axes, on_devices = axis_names(axis_name), manual_axes()
    for name in reversed(axes):
        if name not in on_devices:
            tree = jax.tree.map(functools.partial(lax.all_gather, axis_name=name), tree)
    return tree, tuple(name for name in axes if name in on_devices)
