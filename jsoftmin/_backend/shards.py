"""Lets each device of a mesh gather from its own rows, so that no row crosses to another."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jsoftmin._backend.mesh import Axes
from jsoftmin._backend.tiling import flatten_rows, shape_of


def can_gather_rows(rows: Any) -> bool:
    """Whether the rows have a known shape, and flattening them moves none to another device."""
    types = [jax.typeof(x) for x in jax.tree.leaves(rows)]
    # An automatic mesh does not say which axes it has split.
    return all(
        all(isinstance(n, int) for n in kind.shape)
        and not any(kind.sharding.spec[1:])
        and (kind.ndim <= 2 or not kind.sharding.mesh.auto_axes or kind.sharding.mesh.size == 1)
        for kind in types
    )


def count_shards(rows: Any) -> int:
    """The number of parts that `each_shard` makes."""
    mesh, names = _split_over(rows)
    devices = math.prod(mesh.shape[name] for name in names or mesh.auto_axes)
    return math.gcd(devices, shape_of(rows)[0])


def each_shard(function: Callable[..., Any], rows: Any, shared: Any, axes: Axes) -> Any:
    """Calls ``function(flat_rows, shared, axes)`` on each shard, with the shards among the axes.

    It returns a column with an entry for each row, and a pytree that all shards agree on.
    """
    (mesh, names), shards, batch = _split_over(rows), count_shards(rows), shape_of(rows)[:-1]

    def run(axes: Axes, rows: Any, shared: Any) -> tuple[Array, Any]:
        by_row, pooled = function(flatten_rows(rows), shared, axes)
        return by_row.reshape(*shape_of(rows)[:-1], 1), pooled

    if names:
        specs = jax.tree.map(lambda x: jax.P(names if len(x) > 1 else None), rows)
        rows = jax.tree.map(lambda x, p: jax.reshard(x, jax.NamedSharding(mesh, p)), rows, specs)
        return jax.shard_map(
            lambda *x: run((*axes, *names), *x),
            mesh=mesh,
            in_specs=(specs, jax.P()),
            out_specs=(jax.P(names), jax.P()),
            axis_names=set(names),
        )(rows, shared)
    if shards == 1:
        return run(axes, rows, shared)
    # Equal blocks of rows are local to the devices however an automatic mesh has split them.
    name, mapped = object(), jax.tree.map(lambda x: 0 if len(x) > 1 else None, rows)
    blocks = jax.tree.map(lambda x: x.reshape(shards, -1, x.shape[1]) if len(x) > 1 else x, rows)
    by_row, pooled = jax.vmap(
        lambda *x: run((*axes, name), *x), (mapped, None), (0, None), axis_name=name
    )(blocks, shared)
    return by_row.reshape(*batch, 1), pooled


def _split_over(rows: Any) -> tuple[Any, Axes]:
    """The mesh, and those of its explicit axes that split the first axis of the rows."""
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(rows)]
    split = max(shardings, key=lambda x: (bool(x.spec[0]), x.mesh.size))
    names = split.spec[0] or ()
    return split.mesh, names if isinstance(names, tuple) else (names,)
