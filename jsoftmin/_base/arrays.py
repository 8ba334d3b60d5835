"""Small functions of arrays that several formulas share."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def with_rank(x: Array, rank: int) -> Array:
    """Adds leading axes of length 1."""
    return x[(None,) * (rank - x.ndim)]


def along_axis(x: Any, axis: Any, rank: int) -> Any:
    """Lines a 1-D array up with `axis`."""
    return x.reshape(x.shape + (1,) * (rank - 1 - axis)) if x.ndim == 1 else x


def choose(condition: Array, new: T, old: T) -> T:
    """`jnp.where` for a whole pytree."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def reduce_jointly(operands: T, starts: T, combine: Callable[[T, T], T], axis: int) -> T:
    """`lax.reduce` of a pytree, with all the calls in `combine` inlined.

    XLA does not drop an unused reduction that holds a call, and then crashes on it.
    """
    with jax.disable_jit():
        return lax.reduce(operands, starts, combine, (axis,))


def horner(coefficients: list[float], u: Array) -> Array:
    """Σ coefficients[k]·u**k, unrolled so that it fuses."""
    result = jnp.full_like(u, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * u + coefficient
    return result


def is_positive_and_finite(x: Array) -> Array:
    """False for 0, infinities and NaN."""
    return (x > 0) & (x < jnp.inf)
