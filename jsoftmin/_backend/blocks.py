"""Maps a differentiable function over blocks of rows that are computed, not stored.

The function is ``function(rows, shared)``. It treats rows independently and returns arrays with
one entry a row. A leaf of `rows` has the leading length of the first, or 1 if all rows share it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.mesh import anywhere
from jsoftmin._backend.pair_program import FUSED_NUMBERS, Footprint
from jsoftmin._backend.platform import per_platform

T = TypeVar("T")

# From this many columns, JAX 0.10's CPU backend sums them 30 times slower than it takes a product.
_SLOW_COLUMNS = 2**14 if jax.__version_info__ < (0, 11) else math.inf

# The pairs in a block: on a CPU, and on an accelerator or a mesh. A derivative holds several
# arrays of that size where a value holds one, and on a CPU they must stay in cache together.
_VALUE_PAIRS = 2**21, 2**24
_DERIVATIVE_PAIRS = 2**19, 2**23


def with_block_size(
    run: Callable[[int], T],
    arrays: Any,
    shape: tuple[int, int],
    footprints: Sequence[Footprint],
    differentiable: bool,
) -> T:
    """``run(rows)``, with as many rows to a block of a matrix as suit where the arrays lie."""
    small, large = (
        min(_block_rows(pairs, footprint, shape[1]) for footprint in footprints)
        for pairs in (_DERIVATIVE_PAIRS if differentiable else _VALUE_PAIRS)
    )
    if small == large or (isinstance(shape[0], int) and shape[0] <= small):
        return run(small)
    return per_platform(arrays, cpu=lambda: run(small), default=lambda: run(large))


def is_worth_guarding(needed: Array, footprint: Footprint) -> Array:
    """Whether to take a guarded branch: if any row needs it, or if asking would cost more."""
    found = anywhere(needed)
    if footprint.y > FUSED_NUMBERS:
        return found
    return lax.platform_dependent(cpu=lambda: found, default=lambda: jnp.array(True))


def in_blocks(function: Callable[[Any, Any], T], rows: Any, shared: Any, size: int) -> T:
    """Runs about `size` rows at a time. The backward pass computes each block again.

    `tiling.in_slices` avoids this one's padded copy, but its backward pass would be quadratic.
    """
    count = _length(rows)
    is_known = isinstance(count, int)
    if is_known and count <= size:
        return jax.checkpoint(function, prevent_cse=False)(rows, shared)
    steps = (count + size - 1) // size
    size = (count + steps - 1) // steps if is_known else size

    def cut(x: Array) -> Array | None:
        if _is_common(x):
            return None
        # The padding repeats a real row, since the function may be singular at a made-up one.
        if not is_known:
            x = x[jnp.minimum(jnp.arange(steps * size), count - 1)]
        elif steps * size > count:
            x = jnp.concatenate([x, jnp.repeat(x[-1:], steps * size - count, 0)])
        return x.reshape(steps, size, *x.shape[1:])

    def join(x: Array) -> Array:
        x = x.reshape(steps * size, *x.shape[2:])
        return x[:count] if is_known else x[jnp.arange(count)]

    # A gradient is summed over the blocks in the type that enters the loop.
    wide = jax.tree.map(_widen, shared)

    def run(block: Any) -> T:
        block = jax.tree.map(lambda x, part: x if part is None else part, rows, block)
        return function(block, jax.tree.map(_cast_like, wide, shared))

    results = lax.map(jax.checkpoint(run, prevent_cse=False), jax.tree.map(cut, rows))
    return jax.tree.map(join, results)


def only_at(
    function: Callable[[Any, Any], Array], rows: Any, shared: Any, chosen: Array, most: int
) -> Array:
    """Runs the `chosen` rows, which number `most` or fewer. The result is 0 at the others."""
    ordinals = jnp.cumsum(chosen, dtype=jnp.int32) - 1
    slots = jnp.arange(most, dtype=jnp.int32)
    indices = jnp.argmax(ordinals[None] == slots[:, None], 1)
    results = function(jax.tree.map(lambda x: x if _is_common(x) else x[indices], rows), shared)
    return jnp.where(chosen, results[ordinals], 0)


def on_shards(function: Callable[[Any, Any], T], rows: Any, shared: Any) -> T:
    """Gives each device's rows a loop of their own. One loop over all would visit them in turn."""
    first, count = jax.tree.leaves(rows)[0], _length(rows)
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(rows)]
    mesh = max([*meshes, jax.sharding.get_abstract_mesh()], key=lambda mesh: mesh.size)
    specs = [jax.typeof(x).sharding.spec[0] for x in jax.tree.leaves(rows) if x.ndim]
    names = next((spec for spec in specs if spec is not None), ())
    names = names if isinstance(names, tuple) else (names,)

    def sharding(*spec: Any) -> Any:
        return jax.NamedSharding(mesh, jax.P(*spec)) if mesh.explicit_axes else None

    def place(x: Array, *spec: Any) -> Array:
        return jax.sharding.reshard(x, sharding(*spec)) if mesh.explicit_axes else x

    rows = jax.tree.map(lambda x: place(x) if _is_common(x) else place(x, names or None), rows)
    shared = jax.tree.map(place, shared)
    # An automatic mesh does not say where the rows lie, so split them over all of its devices.
    shards = math.prod(mesh.shape[name] for name in (*names, *mesh.auto_axes))
    shards = math.gcd(shards, count) if isinstance(count, int) and first.size else 1
    if shards == 1:
        return function(rows, shared)

    def copies(x: Array) -> Array:
        # Each shard sums the gradient of its own copy, and they communicate once, at the end.
        return jnp.broadcast_to(x, (shards, *x.shape), out_sharding=sharding(names or None))

    def by_shard(x: Array) -> Array:
        return copies(x) if _is_common(x) else x.reshape(shards, count // shards, *x.shape[1:])

    results = jax.vmap(function)(jax.tree.map(by_shard, rows), jax.tree.map(copies, shared))
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)


def for_each_row(x: Array, count: int) -> Array:
    """`count` copies of `x`, whose gradients are cheap to sum."""

    def by_product() -> Array:
        ones = jnp.ones(count, x.dtype)
        return lax.dot_general(ones, x, (((), ()), ((), ())), lax.Precision.HIGHEST)

    def by_broadcast() -> Array:
        return jnp.broadcast_to(x, (count, *x.shape))

    is_wide = isinstance(x.size, int) and x.size >= _SLOW_COLUMNS
    if not (is_wide and jnp.issubdtype(x.dtype, jnp.floating)):
        return by_broadcast()
    return lax.platform_dependent(cpu=by_product, default=by_broadcast)


def _length(rows: Any) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def _is_common(x: Array) -> bool:
    return x.ndim == 0 or x.shape[0] == 1


def _widen(x: Array) -> Array:
    is_half = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_half else x


def _cast_like(x: Array, like: Array) -> Array:
    return x if x.dtype == like.dtype else x.astype(like.dtype)


def _block_rows(pairs: int, footprint: Footprint, length: int) -> int:
    """The rows in a block of about this many pairs."""
    length = length if isinstance(length, int) else 2**14  # It is symbolic under some exports.
    per_row = length * max(footprint.pair, FUSED_NUMBERS) + footprint.x
    # Every block repeats the work on y alone, so it may as well be as large as that work.
    return max(1, (pairs * FUSED_NUMBERS) // per_row, footprint.y // max(footprint.pair, 4))
