"""Small functions of arrays that several formulas share."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def with_rank(x: Array, rank: int) -> Array:
    """Adds leading axes of length 1."""
    return x[(None,) * (rank - x.ndim)]


def along_axis(x: Any, axis: int, rank: int) -> Any:
    """Lines a 1-D array up with `axis`."""
    return x.reshape(x.shape + (1,) * (rank - 1 - axis)) if x.ndim == 1 else x


def horner(coefficients: list[float], u: Array) -> Array:
    """Σ coefficients[k]·u**k, unrolled so that it fuses."""
    result = jnp.full_like(u, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * u + coefficient
    return result


def ratio(x: Array, y: Array) -> Array:
    """x/y, or x where y is 0."""
    return x / jnp.where(y == 0, 1, y)


def over_inv_temp(nats: Array, inv_temp: Array) -> Array:
    """nats/λ with its limits: 0 for no nats, and else +inf at λ = 0, where derivatives are 0."""
    frozen = (inv_temp == 0) | (inv_temp == jnp.inf) | (nats == jnp.inf)
    is_infinite = (nats == jnp.inf) | ((nats > 0) & (inv_temp == 0))
    limit = jnp.where(is_infinite, jnp.inf, jnp.zeros_like(nats))
    return jnp.where(frozen, limit, jnp.where(frozen, 0, nats) / jnp.where(frozen, 1, inv_temp))


def is_positive_and_finite(x: Array) -> Array:
    """False for 0, infinities and NaN."""
    return (x > 0) & (x < jnp.inf)
