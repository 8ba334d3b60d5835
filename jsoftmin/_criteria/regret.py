"""The regret G = Σ p·δ: the expected excess cost of the Gibbs policy."""

import math

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, expm1, log, log1p
from jsoftmin._base.margins import tighten
from jsoftmin._criteria._lower_limit import (
    invertible,
    known_roots,
    mean_is_within,
    rounded_down,
    worst_case_inv_temp,
    worst_error,
)
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Masses, Tile
from jsoftmin._softmin.statistics import regret
from jsoftmin._softmin.tilt import Tilt


def _search(tile: Tile, tol: Array) -> Search:
    """Solves log G = log τ. Both sums are taken from the runner-up, so neither underflows."""
    masses, target, largest = Masses.of(tile), tighten(invertible(tol)), jnp.finfo(tile.dtype).max
    rivals = jnp.where(tile.excess > 0, tile.excess, jnp.inf)
    gap = tile.layout.min(rivals)
    beyond, unit = rivals - gap, invertible(jnp.maximum(gap, target))
    moments = tile.weighted(jnp.minimum(divide(tile.excess, unit), largest))
    log_unit, log_mean_over_tol = _log_quotient(unit, target), _log_quotient(masses.mean, target)
    # Below this λ a term that underflowed could still exceed τ, so the probe reports failure.
    tiny = float(jnp.finfo(tile.dtype).tiny)
    least = divide(-32 * math.log(tiny) * tiny, target)

    def log_regret_over_tol(x: Array) -> Array:
        if tile.in_logs:
            tilt, sizes = Tilt.of(tile, x), _log_quotient(tile.excess, target)
            logs = jnp.where(rivals < jnp.inf, tilt.log_terms + sizes, -jnp.inf)
            return tile.log_sum_exp(logs) - log(tilt.partition)
        terms = exp(-x * beyond)
        partition = masses.ties + tile.sum(terms) * exp(-x * gap)
        share = divide(tile.layout.dot(moments, terms), partition)
        return log(share) + (log_unit - x * rounded_down(gap))

    def probe(x: Array) -> tuple[Array, Array]:
        log_ratio = log_regret_over_tol(x)
        log_ratio = jnp.where(x < least, jnp.maximum(log_ratio, 1), log_ratio)
        # Steer by log(μ/G), which is nearly linear in λ.
        return -expm1(log_ratio), log1p(-log_ratio / log_mean_over_tol)

    # Start from two estimates of the root. G falls as 1/λ while many costs lie within 1/λ of the
    # minimum, and exponentially once none does.
    in_crowd = 1 / target - 1 / masses.mean
    log_odds = log(masses.rest / masses.ties)
    if tile.in_logs:
        log_odds = tile.log_inverse_share(tile.excess == 0)
    past_gap = jnp.maximum(log_odds + _log_quotient(gap, target), 1) / gap
    known = known_roots(
        tile, tol, masses.mean, mean_is_within(tile.finite_only(), masses.mean, tol)
    )
    return Search(probe, worst_case_inv_temp(tile, tol), known, 0.8 / (1 / in_crowd + 1 / past_gap))


def _log_quotient(x: Array, y: Array) -> Array:
    quotient = divide(x, y)
    return jnp.where(quotient < jnp.inf, log(quotient), log(x) - log(y))


REGRET = Criterion(regret, _search, worst_error, is_cost_error=True)
