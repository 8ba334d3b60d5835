"""Which mapped axes share a state, and a sample of their instances on which all replicas agree."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jsoftmin._backend.mesh import axis_names, positions, varying_axes
from jsoftmin._base.sampling import scramble, stratified_sample
from jsoftmin._quantile.pool import check_pool
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin.layer._settings import Settings
from jsoftmin.layer._state import State

Axes = tuple[Hashable, ...]


def pooled_axes(settings: Settings, state: State, given: Arguments) -> Axes:
    """The mapped axes to pool over: those named, or those on which replicas would diverge."""
    if settings.axis_name is not None:
        return axis_names(check_pool(given.batch_shape, axis_name=settings.axis_name).axis_name)
    manual = _manual_axes()
    if manual and not _varying(lax.axis_index(manual[0])):
        raise ValueError(
            "Inside pmap, or shard_map with check_vma=False, the layer cannot tell whether the "
            f"devices along {manual} share its state. Give it axis_name= the data-parallel axis, "
            "or axis_name=() to keep the devices apart."
        )
    return tuple(x for x in manual if x in _varying(given) - _varying((state, settings)))


def sample(candidates: Candidates, most: int, seed: Array, axes: Axes) -> Candidates:
    """Up to `most` instances of the pool, as a matrix that is the same on every device."""
    batch = candidates.costs.shape[:-1]
    local = math.prod(batch)
    total = local * lax.axis_size(axes)
    if total <= most and jax.typeof(candidates.costs).sharding.mesh.empty and not axes:
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, candidates.costs.shape).reshape(local, -1), candidates
        )
    chosen = stratified_sample(min(total, most), total, seed)
    index = jnp.unravel_index(chosen % local, batch or (1,))

    def take(x: Array) -> Array:
        x = x if batch else x[None]
        sharding = jax.typeof(x).sharding
        everywhere = sharding.update(spec=PartitionSpec()) if any(sharding.spec) else None
        rows = x.at[index].get(mode="clip", out_sharding=everywhere)
        if not axes:
            return rows
        is_mine = (chosen // local == lax.axis_index(axes))[:, None]
        return lax.psum(jnp.where(is_mine, rows, jnp.zeros_like(rows)), axes).astype(x.dtype)

    return jax.tree.map(take, candidates)


def lots(like: Array, axes: Axes) -> Array:
    """A fixed pseudo-random number for each position in the pool."""
    position = positions(like.shape, axes).astype(jnp.uint32) + jnp.zeros_like(like, jnp.uint32)
    return scramble(position + 1).astype(jnp.float32)


def _manual_axes() -> Axes:
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def _varying(tree: Any) -> set[Hashable]:
    return {name for x in jax.tree.leaves(tree) for name in varying_axes(x)}
