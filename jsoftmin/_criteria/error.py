"""The error E = D − min ρ of the soft-min, which is the paper's criterion."""

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, expm1, log, log1p
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria._lower_limit import (
    invertible,
    known_roots,
    mean_is_within,
    worst_case_inv_temp,
    worst_error,
)
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import relax
from jsoftmin._softmin.partition import relax_tile


def _value(candidates: Candidates, inv_temp: Array) -> Array:
    return relax(candidates, inv_temp).error


def _search(tile: Tile, tol: Array) -> Search:
    """Solves Σ w·expm1(λ(τ − δ)) = 0, which is accurate near its root at any λ."""
    target = tighten(invertible(tol))
    slack = 1 - divide(tile.excess, target)
    mean = 1 - tile.mean(slack)

    def probe(x: Array) -> tuple[Array, Array]:
        if tile.in_logs:  # Here exp(λτ) may overflow.
            residual = 1 - divide(relax_tile(tile, x).error, target)
        else:
            residual = divide(log1p(tile.mean(expm1(x * target * slack))), x * target)
        # Steer by log(1/E − 1/μ), which is nearly linear in log λ, shifted to be 0 at the root.
        return residual, log(1 + residual / ((1 - residual) * (1 - 1 / mean)))

    known = known_roots(tile, tol, mean, mean_is_within(tile, mean * target, tol))
    return Search(probe, worst_case_inv_temp(tile, tol), known)


def _bound(tile: Tile, tol: Array, pivot: Array) -> Array:
    """λ·E(λ) rises with λ, so λ₀·E(λ₀)/τ lies between λ₀ and Λ."""
    error, slack = relax_tile(tile, pivot, normalize=True).error, noise(tile.dtype)
    # Whatever overflows or underflows must leave the bound nearer to λ₀, not further.
    info = jnp.finfo(tile.dtype)
    used = divide(jnp.maximum(error, info.tiny), tighten(tol))
    scaled = pivot * jnp.clip(used, info.tiny, info.max)
    above = (error > tol * (1 + slack)) & (pivot > 0)
    below = error < tighten(tol) * (1 - slack)
    bound = jnp.where(above, scaled * (1 - slack), pivot)
    bound = jnp.where(below, jnp.where(pivot > 0, scaled * (1 + slack), -1), bound)
    return jnp.where(jnp.isnan(error) | jnp.isnan(tol), jnp.nan, bound)


ERROR = Criterion(_value, _search, worst_error, _bound, is_cost_error=True)
