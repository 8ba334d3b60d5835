"""The error with ``normalize=False``: how far the plain log-sum-exp lies below the minimum."""

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, expm1, log, log1p
from jsoftmin._base.margins import tighten
from jsoftmin._criteria._lower_limit import (
    known_roots,
    rounded_down,
    worst_case_inv_temp,
    worst_error,
)
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import relax


def _value(candidates: Candidates, inv_temp: Array) -> Array:
    return relax(candidates, inv_temp, normalize=False).error


def _search(tile: Tile, tol: Array) -> Search:
    """Solves R = expm1(λτ), where R = Σ exp(−λδ) − 1 is summed without the minimum's own term."""
    target = tighten(tol)
    excess = tile.if_present(tile.excess, jnp.inf)
    ties = tile.layout.sum((excess == 0).astype(tile.dtype)) - 1
    rivals = jnp.where(excess == 0, jnp.inf, excess)
    gap = jnp.where(ties > 0, 0, tile.layout.min(rivals))
    beyond = rivals - gap  # Measured from the runner-up, so that their sum cannot underflow.

    def probe(x: Array) -> tuple[Array, Array]:
        rest, allowed = ties + tile.layout.sum(exp(-x * beyond)), expm1(x * target)
        residual = 1 - divide(log1p(exp(log(rest) - x * rounded_down(gap))), x * target)
        # Steer by log(N/R), which is nearly linear in λ. Adding 1 keeps the ratio finite at 0.
        reached, needed = x * gap + log(divide(tile.total, rest)), log(divide(tile.total, allowed))
        return residual, log(divide(1 + reached, 1 + needed))

    # Start from the root for costs that rise in steps of the gap, or from Jensen's lower bound.
    mean, upper = tile.mean_excess(), worst_case_inv_temp(tile, tol)
    larger = jnp.maximum(gap, target)
    ratio = larger / jnp.minimum(gap, target)
    start = jnp.maximum(log1p(ratio / log(2 + ratio)) / larger, log(tile.total) / (target + mean))
    known = known_roots(tile, tol, mean, gap == jnp.inf)
    return Search(probe, upper, known, jnp.where(start < upper, start, upper))


UNNORMALIZED_ERROR = Criterion(_value, _search, worst_error, is_cost_error=True)
