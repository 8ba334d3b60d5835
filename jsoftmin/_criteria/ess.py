"""The relative effective sample size 1/Σ(p²/w)."""

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, log
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria._upper_limit import log_prior_search, straightened, tile_search
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Masses, Tile
from jsoftmin._softmin.statistics import relative_sample_size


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
    """Solves log Z(2λ) − 2·log Z(λ) = −log τ."""
    # The other candidates hold under τ/e of the prior, so until the root the likely ones hold much
    # of p. The best of them then serves as the pivot that a `Tilt` would take three passes to find.
    is_likely = tile.finite_only().log_mass > log(tol) - log(jnp.full_like(tol, tile.length)) - 1
    costs = tile.if_present(tile.candidates.signed(tile.candidates.costs), jnp.inf)
    gaps = costs - tile.layout.min(jnp.where(is_likely, costs, jnp.inf))

    def divergence(inv_temp: Array) -> Array:
        once, twice = (tile.log_sum_exp(tile.log_mass - x * gaps) for x in (inv_temp, 2 * inv_temp))
        nats = (twice - once) - (once - log(tile.total))
        return jnp.where(once < 1e4, nats, jnp.inf)  # Far past the root, that difference cancels.

    # A logarithm's rounding grows with its size, so the margin does too.
    budget = -log(tighten(tol, is_floor=True)) * (1 - noise(tile.dtype) / 16)
    return log_prior_search(tile, divergence, budget, -log(tol), jnp.ones_like(tol))


ESS = Criterion(
    relative_sample_size,
    _search,
    worst_value=lambda nats, inv_temp: exp(-nats),
    limits_above=True,
    is_floor=True,
    largest_tol=1,
)
