"""The divergence KL(p‖w) of the Gibbs weights from the prior."""

import functools

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, expm1, log, log1p
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria._upper_limit import log_prior_search, straightened, tile_search
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Masses, Tile
from jsoftmin._softmin.gibbs import SERIES_RADIUS, divergence_terms, psi
from jsoftmin._softmin.statistics import divergence
from jsoftmin._softmin.tilt import Tilt

# Without its series, the divergence is good to about eps/√KL.
_SMALL_DIVERGENCE = 2.0**-8


def _search(tile: Tile, tol: Array) -> Search:
    """Solves Σ w·(u·exp(u) − exp(u) + 1) = τ, with u = log(p/w). No term is negative.

    The sum is over the finite costs. Never choosing the others adds a constant floor.
    """
    if tile.in_logs:
        in_logs = functools.partial(_divergence_in_logs, tile)
        return log_prior_search(tile, in_logs, tighten(tol), tol, tol)
    masses, target = Masses.of(tile), tighten(tol)
    finite, ceiling = masses.ties + masses.rest, masses.log_inverse_tie_share
    floor = log1p(divide(masses.infinite, finite))
    # The plain sum also loses digits where the mass of infinite costs must be taken off it.
    needs_series = (tol < _SMALL_DIVERGENCE) | (masses.infinite > 4 * tol * finite)

    def terms(tile: Tile, inv_temp: Array, log_ratio: Array) -> tuple[Array, Array]:
        u = jnp.maximum(log_ratio - inv_temp * tile.excess, -100)
        t = expm1(u)
        return u, (t * u + u) - t

    def careful_sum(tile: Tile, inv_temp: Array, log_ratio: Array) -> Array:
        u, direct = terms(tile, inv_temp, log_ratio)
        exact = jnp.where(jnp.abs(u) < SERIES_RADIUS, u * u * psi(u), direct)
        return tile.sum(jnp.where(tile.excess < jnp.inf, exact, 0))

    def quick_sum(inv_temp: Array, log_ratio: Array) -> Array:
        plain = tile.sum(terms(tile, inv_temp, log_ratio)[1]) - masses.infinite
        careful = tile.only_if(needs_series, careful_sum, inv_temp, log_ratio)
        return jnp.where(needs_series, careful, plain)

    def measure(inv_temp: Array) -> tuple[Array, Array]:
        # The sum is stationary in log Z, whose rounding therefore does not matter.
        log_ratio = log(divide(finite, tile.sum(exp(-inv_temp * tile.excess))))
        total = tile.layout.first_attempt(
            lambda: quick_sum(inv_temp, log_ratio), lambda: careful_sum(tile, inv_temp, log_ratio)
        )
        used = divide(total, finite)
        return 1 - divide(floor + used, target), straightened(used, ceiling)

    always = (floor + ceiling) * (1 + noise(tile.dtype)) <= tol
    return tile_search(tile, masses, measure, straightened(target - floor, ceiling), always)


def _divergence_in_logs(tile: Tile, inv_temp: Array) -> Array:
    """The same sum over all costs, with p in place of w·exp(u), whose factors may not fit."""
    tilt = Tilt.of(tile, inv_temp)
    u = tilt.exponent - log(divide(tilt.partition, tile.total))
    p, w = divide(exp(tilt.log_terms), tilt.partition), divide(tile.mass, tile.total)
    return tile.layout.sum(divergence_terms(u, p, w))


KL = Criterion(
    divergence,
    _search,
    worst_value=lambda nats, inv_temp: nats,
    limits_above=True,
)
