"""Tells one CPU device from all else. Only this folder may ask."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

T = TypeVar("T")


def is_local(rows: Any) -> bool:
    """Whether the rows have a known shape and lie on one device, so that slicing them is cheap."""

    def is_whole(x: Array) -> bool:
        sharding = jax.typeof(x).sharding
        # Even on one device, an axis that is typed as sharded cannot be sliced or reshaped freely.
        return sharding.mesh.size <= 1 and not any(sharding.spec)

    return all(
        all(isinstance(n, int) for n in x.shape) and is_whole(x) for x in jax.tree.leaves(rows)
    )


def per_platform(rows: Any, *, cpu: Callable[[], T], default: Callable[[], T]) -> T:
    """Calls `cpu` for rows on one CPU device and `default` for all others."""
    return lax.platform_dependent(cpu=cpu, default=default) if is_local(rows) else default()
