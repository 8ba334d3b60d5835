"""What the criteria share that have cost units, and need λ to be large enough."""

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, over_inv_temp
from jsoftmin._base.margins import noise, tighten
from jsoftmin._softmin.candidates import Tile


def worst_case_inv_temp(tile: Tile, tol: Array) -> Array:
    """B = log(1/w_min)/τ, which meets the tolerance whatever the costs."""
    divisor = jnp.where(tol == jnp.inf, tol, invertible(tol))
    return divide(tile.log_inverse_least_weight(), tighten(divisor))


def worst_error(nats: Array, inv_temp: Array) -> Array:
    """log(1/w_min)/λ, given its numerator."""
    return jnp.where(inv_temp == jnp.inf, 0, over_inv_temp(nats, inv_temp))


def known_roots(tile: Tile, tol: Array, row_sum: Array, met_at_zero: Array) -> Array:
    """`Search.known`, given any sum over the excess costs, which shows the invalid rows."""
    known = jnp.where(met_at_zero | tile.is_empty() | (tol == jnp.inf), 0, -jnp.ones_like(row_sum))
    return jnp.where(tile.is_invalid(row_sum), jnp.nan, known)


def invertible(x: Array) -> Array:
    """Caps a divisor, so that its reciprocal does not underflow."""
    return jnp.minimum(x, jnp.finfo(x.dtype).max / 8)


def rounded_down(gap: Array) -> Array:
    """Shrinks the gap in exp(−λ·gap), whose rounding error grows with λ·gap past the margin."""
    return gap * (1 - 2 * jnp.finfo(gap.dtype).eps)


def mean_is_within(tile: Tile, mean: Array, tol: Array) -> Array:
    """Whether μ ≤ τ, both exactly and as any program computes it."""
    rounding = noise(tile.dtype) / 2
    clear = mean <= tol * (1 - rounding)
    if tile.candidates.weights is not None:
        return clear
    close = ~clear & (mean <= tol * (1 + rounding))
    return clear | (close & tile.only_if(close, _exact_mean_is_within, tol))


def _exact_mean_is_within(tile: Tile, tol: Array) -> Array:
    """Whether μ ≤ τ for a μ within rounding of τ. It is false unless Σ δ is computed exactly."""
    most = tol * tile.total
    quantum = divide(most * jnp.finfo(tile.dtype).epsneg, jnp.frexp(most)[0])  # A power of two.
    steps = divide(tile.if_present(tile.candidates.costs, 0), quantum)
    is_exact = tile.layout.sum(jnp.abs(steps - jnp.round(steps))) == 0
    # Σ δ ≤ N·τ, with τ split so that its product with N is not rounded either.
    coarse = jnp.floor(divide(tol, quantum)) * quantum
    within = tile.sum(tile.excess) - tile.total * coarse <= tile.total * (tol - coarse)
    return is_exact & within & (tile.mean_excess() <= tol)
