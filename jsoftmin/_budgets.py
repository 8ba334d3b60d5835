"""Searches for the criteria that limit λ from above. They solve for the temperature 1/λ."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jsoftmin._candidates import Masses, Tile
from jsoftmin._gibbs import SERIES_RADIUS, psi
from jsoftmin._solver import Search, noise, tighten

# Without its series, the divergence is good to about eps/√KL.
_SMALL_DIVERGENCE = 2.0**-8


def divergence_search(tile: Tile, tol: Array) -> Search:
    """Solves Σ w·(u·exp(u) − exp(u) + 1) = τ, with u = log(p/w). No term is negative."""
    masses, target = Masses.of(tile), tighten(tol)
    finite = masses.ties + masses.rest
    # Each infinite cost adds its mass to the plain sum. Taking that off again costs digits too.
    delicate = (tol < _SMALL_DIVERGENCE) | (masses.infinite > 4 * tol * finite)

    def terms(tile: Tile, inv_temp: Array, log_ratio: Array) -> tuple[Array, Array]:
        u = jnp.maximum(log_ratio - inv_temp * tile.excess, -100)
        t = jnp.expm1(u)
        return u, (t * u + u) - t

    def careful_sum(tile: Tile, inv_temp: Array, log_ratio: Array) -> Array:
        u, direct = terms(tile, inv_temp, log_ratio)
        exact = jnp.where(jnp.abs(u) < SERIES_RADIUS, u * u * psi(u), direct)
        return tile.sum(jnp.where(tile.excess < jnp.inf, exact, 0))

    def measure(inv_temp: Array) -> tuple[Array, Array]:
        # The sum is stationary in log Z, whose rounding therefore does not matter.
        log_ratio = jnp.log(finite / tile.sum(jnp.exp(-inv_temp * tile.excess)))
        plain = tile.sum(terms(tile, inv_temp, log_ratio)[1]) - masses.infinite
        careful = tile.only_if(delicate, careful_sum, inv_temp, log_ratio)
        used = jnp.where(delicate, careful, plain) / finite
        return 1 - used / target, used

    always = masses.log_rarity * (1 + noise(tile.dtype)) <= tol
    return _search(tile, masses, measure, target, always)


def sample_size_search(tile: Tile, tol: Array) -> Search:
    """Solves Z(λ)²/Z(2λ) = τ."""
    masses, target = Masses.of(tile), tol / tighten(jnp.ones_like(tol))
    finite = masses.ties + masses.rest

    def measure(inv_temp: Array) -> tuple[Array, Array]:
        # Two exponentials that each fuse into their sum beat one that is stored.
        once, twice = (tile.sum(jnp.exp(-x * tile.excess)) for x in (inv_temp, 2 * inv_temp))
        size = once / finite * (once / twice)
        return size / target - 1, -jnp.log(size)

    always = (masses.rest == 0) | (masses.ties >= tol * finite * (1 + noise(tile.dtype)))
    if tile.candidates.weights is None:  # With a tolerance such as 1/2, nothing is rounded.
        is_exact = (jnp.round(tol * 256) == tol * 256) & (finite < 2**16)
        always |= is_exact & (masses.ties >= tol * finite)
    return _search(tile, masses, measure, -jnp.log(target), always)


def _search(
    tile: Tile,
    masses: Masses,
    measure: Callable[[Array], tuple[Array, Array]],
    budget: Array,
    always: Array,
) -> Search:
    """For a `measure` whose second result grows from 0, as λ², to log(1/W₀)."""

    def progress(used: Array) -> Array:
        """It grows as λ² at first, and as λ in the end."""
        return -jnp.log1p(-used / masses.log_rarity)

    goal, info = progress(budget), jnp.finfo(tile.dtype)

    def probe(temperature: Array) -> tuple[Array, Array]:
        residual, used = measure(1 / temperature)
        return residual, 0.6 * jnp.log(goal / progress(used))

    hottest = jnp.full_like(goal, info.max)  # Its λ counts as 0. No other is safe for every gap.
    start = masses.mean / (2 * jnp.sqrt(goal * masses.log_rarity) + goal)
    known = jnp.where(always, 0, jnp.where(budget > 0, -jnp.ones_like(goal), jnp.inf))
    known = jnp.where(tile.is_empty(), jnp.inf, known)
    known = jnp.where(tile.is_invalid(masses.mean), jnp.nan, known)
    return Search(probe, hottest, known, jnp.clip(start, 8 * info.tiny, hottest))
