"""Finishes the few rows that a loop left, without another pass over all."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.compaction import locator
from jsoftmin._backend.tiling import take_rows


def finish_stragglers(run: Callable[[Any], Array], rows: Any, results: Array, size: int) -> Array:
    """Replaces each negative result by running its row again, `size` flattened rows at a time."""
    number, locate = locator(results[:, 0] < 0)

    def redo(i: Array, results: Array) -> Array:
        indices = locate(jnp.minimum(i * size + jnp.arange(size, dtype=jnp.int32), number - 1))
        return results.at[indices].set(run(take_rows(rows, indices))[:, 0])

    batches = (number + size - 1) // size
    return lax.fori_loop(jnp.int32(0), batches, redo, results[:, 0])[:, None]
