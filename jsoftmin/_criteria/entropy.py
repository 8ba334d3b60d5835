"""The entropy −Σ p·log p of the Gibbs weights, in nats."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import divide, exp, log, log1p
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria._upper_limit import tile_search
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._softmin.candidates import Masses, Tile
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
        # A step far too cold underflows, and the secant needs a finite height to come back.
        reached = jnp.minimum(log(divide(ceiling, above)), -math.log(info.tiny))
        return divide(least + above, target) - 1, reached

    always = least >= tol * (1 + noise(tile.dtype))
    goal = jnp.where(target < least + ceiling, log(divide(ceiling, target - least)), 0)
    depth = 1 - (target - least) / ceiling  # 0 for uniform weights, and 1 for the hard minimum.
    depth *= jnp.sqrt(depth)

    # The lower the entropy, the more the root depends on the nearest rivals and the less on the
    # mean. Above log 2 it takes a second rival. The constants below are fitted to step counts.
    first = tile.layout.min(rivals)
    second = tile.layout.min(jnp.where(rivals > first, rivals, jnp.inf))
    gap = jnp.where((target - least > math.log(2)) & (second < jnp.inf), second, first)
    typical = masses.mean * exp(depth * log(math.e * gap / masses.mean))
    search = tile_search(tile, masses, measure, goal, always, typical)

    def probe(temperature: Array) -> tuple[Array, Array]:
        # A few close rivals make a plateau beside a cliff, where secant steps crawl. Taking the
        # square root of large heights flattens the cliff.
        residual, height = search.probe(temperature)
        return residual, (1 + depth) * height * lax.rsqrt(jnp.sqrt(1 + (5 * depth * height) ** 2))

    return search._replace(probe=probe)


ENTROPY = Criterion(
    entropy,
    _search,
    worst_value=lambda nats, inv_temp: jnp.zeros_like(nats),
    limits_above=True,
    is_floor=True,
    takes_prior=False,
    steps_vary=True,
)
