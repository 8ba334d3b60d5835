"""A sample of a batch's rows on which all devices agree."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.mesh import Axes
from jsoftmin._base.sampling import stratified_sample

T = TypeVar("T")


def sample_rows(tree: T, shape: tuple[int, ...], most: int, seed: Any, axes: Axes) -> T:
    """Up to `most` rows of arrays that broadcast to `shape`, pooled over `axes`, as matrices."""
    batch = shape[:-1]
    local = math.prod(batch)
    total = local * lax.axis_size(axes)
    has_mesh = any(not jax.typeof(x).sharding.mesh.empty for x in jax.tree.leaves(tree))
    if total <= most and not has_mesh and not axes:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, shape).reshape(local, -1), tree)
    chosen = stratified_sample(min(total, most), total, seed)
    index = jnp.unravel_index(chosen % local, batch or (1,))

    def take(x: Array) -> Array:
        x = x if batch else x[None]
        sharding = jax.typeof(x).sharding
        everywhere = sharding.update(spec=jax.P()) if any(sharding.spec) else None
        rows = x.at[index].get(mode="clip", out_sharding=everywhere)
        if not axes:
            return rows
        is_mine = (chosen // local == lax.axis_index(axes))[:, None]
        return lax.psum(jnp.where(is_mine, rows, jnp.zeros_like(rows)), axes).astype(x.dtype)

    return jax.tree.map(take, tree)
