"""The entropy −Σ p·log p of the Gibbs weights, in nats."""

import functools

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide, exp, log, log1p
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria._upper_limit import tile_search
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Masses, Tile
from jsoftmin._softmin.gibbs import in_tiles
from jsoftmin._softmin.statistics import entropy


def _search(tile: Tile, tol: Array) -> Search:
    """Solves H = log(c) + log(1 + S/c) + Σ p·λδ = τ, where S sums exp(−λδ) beyond the c minimisers.

    No term is negative, so a small entropy keeps its digits.
    """
    masses, target = Masses.of(tile), tighten(tol, is_floor=True)
    least, ceiling = log(masses.ties), masses.log_inverse_tie_share
    info = jnp.finfo(tile.dtype)
    rivals = jnp.where(tile.excess > 0, tile.excess, jnp.inf)

    def measure(inv_temp: Array) -> tuple[Array, Array]:
        # The rounding error of exp(−λδ) grows with λδ, past the margin. So λ errs upward.
        exponents = jnp.minimum(inv_temp * (1 + 2 * info.eps) * rivals, info.max)
        terms = exp(-exponents)
        rest = tile.layout.sum(terms)
        above = log1p(divide(rest, masses.ties))
        above += divide(tile.layout.dot(exponents, terms), masses.ties + rest)
        return divide(least + above, target) - 1, log(divide(ceiling, above))

    always = least >= tol * (1 + noise(tile.dtype))
    goal = jnp.where(target < least + ceiling, log(divide(ceiling, target - least)), 0)
    return tile_search(tile, masses, measure, goal, always)


ENTROPY = Criterion(
    functools.partial(in_tiles, entropy),
    _search,
    worst_value=lambda nats, inv_temp: jnp.zeros_like(nats),
    limits_above=True,
    is_floor=True,
    takes_prior=False,
)
