"""Finds the true entries of a long, sparse mask."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

_WORD = 32


def locator(mask: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Counts a 1-D mask, and gives a function from j to the index of its j-th true entry.

    `jnp.nonzero` scatters every entry. This packs them into words, and pays only for each j asked.
    """
    bits = jnp.pad(mask, (0, -len(mask) % _WORD)).reshape(-1, _WORD).astype(jnp.uint32)
    words = lax.reduce(
        bits << jnp.arange(_WORD, dtype=jnp.uint32)[None], jnp.uint32(0), lax.bitwise_or, (1,)
    )
    sizes = lax.population_count(words).astype(jnp.int32)
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    return ends[-1], functools.partial(_locate, words, ends - sizes)


def _locate(words: Array, starts: Array, ordinals: Array) -> Array:
    def at(table: Array, index: Array) -> Array:
        return table.at[index].get(mode="clip", wrap_negative_indices=False)

    word = jnp.zeros_like(ordinals)
    for step in reversed(range((len(words) - 1).bit_length())):
        trial = jnp.minimum(word + (1 << step), len(words) - 1)
        word = jnp.where(at(starts, trial) <= ordinals, trial, word)
    bits, skip = at(words, word), (ordinals - at(starts, word)).astype(jnp.uint32)
    position = jnp.zeros_like(bits)
    for width in (16, 8, 4, 2, 1):
        below = lax.population_count(bits & ((1 << (position + width)) - 1))
        position = jnp.where(below <= skip, position + width, position)
    return word * _WORD + position.astype(jnp.int32)
