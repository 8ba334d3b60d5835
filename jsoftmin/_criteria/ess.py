"""The relative effective sample size 1/Σ(p²/w)."""

import jax.numpy as jnp
from jax import Array

from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria._upper_limit import straightened, tile_search
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Masses, Tile
from jsoftmin._softmin.gibbs import in_tiles
from jsoftmin._softmin.statistics import relative_sample_size


def _search(tile: Tile, tol: Array) -> Search:
    """Solves Z(λ)²/Z(2λ) = τ."""
    masses, target = Masses.of(tile), tighten(tol, is_floor=True)
    finite, ceiling = masses.ties + masses.rest, masses.log_inverse_tie_share

    def measure(inv_temp: Array) -> tuple[Array, Array]:
        # Two exponentials that each fuse into their sum beat one that is stored.
        once, twice = (tile.sum(jnp.exp(-x * tile.excess)) for x in (inv_temp, 2 * inv_temp))
        size = once / finite * (once / twice)
        return size / target - 1, straightened(-jnp.log(size), ceiling)

    always = (masses.rest == 0) | (masses.ties >= tol * finite * (1 + noise(tile.dtype)))
    if tile.candidates.weights is None:  # With a tolerance such as 1/2, nothing is rounded.
        is_exact = (jnp.round(tol * 256) == tol * 256) & (finite < 2**16)
        always |= is_exact & (masses.ties >= tol * finite)
    return tile_search(tile, masses, measure, straightened(-jnp.log(target), ceiling), always)


def _worst_value(nats: Array, inv_temp: Array) -> Array:
    return jnp.exp(-jnp.where(inv_temp == 0, 0, nats))


ESS = Criterion(
    lambda candidates, inv_temp: in_tiles(relative_sample_size, candidates.finite_only(), inv_temp),
    _search,
    _worst_value,
    limits_above=True,
    is_floor=True,
    largest_tol=1,
)
