"""The relative effective sample size 1/Σ(p²/w)."""

import functools

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, log
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria._upper_limit import straightened, tile_search, tilt_search
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Masses, Tile
from jsoftmin._softmin.gibbs import in_tiles
from jsoftmin._softmin.statistics import relative_sample_size
from jsoftmin._softmin.tilt import Tilt


def _search(tile: Tile, tol: Array) -> Search:
    """Solves Z(λ)²/Z(2λ) = τ. Infinite costs keep their mass, which scales the left side down."""
    if tile.in_logs:
        return _search_in_logs(tile, tol)
    masses = Masses.of(tile)
    finite, ceiling = masses.ties + masses.rest, masses.log_inverse_tie_share
    total = finite + masses.infinite
    target = tighten(tol, is_floor=True) * divide(total, finite)

    def measure(inv_temp: Array) -> tuple[Array, Array]:
        # Two exponentials that each fuse into their sum beat one that is stored.
        once, twice = (tile.sum(exp(-x * tile.excess)) for x in (inv_temp, 2 * inv_temp))
        size = divide(once, finite) * divide(once, twice)
        return divide(size, target) - 1, straightened(-log(size), ceiling)

    always = (masses.rest + masses.infinite == 0) | (
        masses.ties >= tol * total * (1 + noise(tile.dtype))
    )
    if tile.candidates.weights is None:  # With a tolerance such as 1/2, nothing is rounded.
        is_exact = (jnp.round(tol * 256) == tol * 256) & (total < 2**16)
        always |= is_exact & (masses.ties >= tol * total)
    return tile_search(tile, masses, measure, straightened(-log(target), ceiling), always)


def _search_in_logs(tile: Tile, tol: Array) -> Search:
    """Solves log Σ(p²/w) = −log τ."""

    def divergence(tilt: Tilt) -> Array:
        scale = divide(tile.total, tilt.partition * tilt.partition)
        return tile.log_sum_exp(tilt.log_terms + tilt.exponent) + log(scale)

    # A logarithm's rounding grows with its size, so the margin does too.
    budget = -log(tighten(tol, is_floor=True)) * (1 - noise(tile.dtype) / 16)
    return tilt_search(tile, divergence, budget, -log(tol), jnp.ones_like(tol))


ESS = Criterion(
    functools.partial(in_tiles, relative_sample_size),
    _search,
    worst_value=lambda nats, inv_temp: exp(-nats),
    limits_above=True,
    is_floor=True,
    largest_tol=1,
)
