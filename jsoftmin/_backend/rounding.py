"""A conversion that never rounds past a limit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jsoftmin._backend.barriers import as_unknown


def rounded(x: Any, dtype: DTypeLike, *, up: bool) -> Any:
    """A JAX or NumPy array in this type, rounded one way. It has the derivative of a plain cast."""
    if x.dtype == dtype:
        return x
    on_host = not isinstance(x, jax.Array)
    xp: Any = np if on_host else jnp
    exact = np.asarray(x, np.float64) if on_host else jnp.asarray(lax.stop_gradient(x))
    with np.errstate(over="ignore"):
        # XLA would skip a conversion that is undone at once.
        nearest = exact.astype(dtype) if on_host else as_unknown(exact.astype(dtype))
        back = nearest.astype(exact.dtype)
        beyond = xp.nextafter(nearest, xp.full_like(nearest, np.inf if up else -np.inf))
    result = xp.where(back < exact if up else back > exact, beyond, nearest)
    return result if on_host else result + jnp.where(jnp.isfinite(x), x - exact, 0).astype(dtype)
