"""What a temperature must achieve. A criterion is a monotone function of λ with a tolerance."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jsoftmin._budgets import divergence_search, sample_size_search
from jsoftmin._candidates import Candidates, Masses, Tile
from jsoftmin._gibbs import Gibbs, in_tiles, relax
from jsoftmin._partition import relax_tile
from jsoftmin._solver import Search, noise, tighten
from jsoftmin._statistics import divergence, regret, relative_sample_size


class Criterion(NamedTuple):
    """A quantity to hold within a tolerance.

    Attributes:
      value: The quantity for each instance. Coverage and the implicit derivatives come from it.
      search: Sets the solver up for a tile and a tolerance.
      bound: Optional. From one evaluation at λ₀, a number u with Λ ≥ u if u > λ₀ and Λ ≤ u if
        u < λ₀; NaN for bad input. It lets calibration skip most rows.
      limits_above: Whether λ must be small enough, not large enough. `search` then solves for 1/λ.
      is_floor: Whether the value must be at least the tolerance, not at most.
      largest_tol: The largest tolerance that makes sense.
    """

    value: Callable[[Candidates, Array], Array]
    search: Callable[[Tile, Array], Search]
    bound: Callable[[Tile, Array, Array], Array] | None = None
    limits_above: bool = False
    is_floor: bool = False
    largest_tol: float = math.inf

    def is_met(self, value: Array, tol: Array) -> Array:
        """Compares a value with the tolerance."""
        return value >= tol if self.is_floor else value <= tol

    def as_score(self, x: Array) -> Array:
        """Converts between λ and a score, of which more is always safer."""
        return 0 - x if self.limits_above else x


def get_criterion(name: str, normalize: bool) -> Criterion:
    """Looks a criterion up by its public name."""
    if not isinstance(name, str) or name not in _CRITERIA:
        raise ValueError(f"criterion must be one of {list(_CRITERIA)}, got {name!r}.")
    # The other criteria depend only on the Gibbs weights, which are the same in both forms.
    return _UNNORMALIZED_ERROR if name == "error" and not normalize else _CRITERIA[name]


def worst_case(tile: Tile, tol: Array) -> Array:
    """B = log(1/w_min)/τ, which meets the tolerance whatever the costs."""
    return tile.log_rarest() / tighten(jnp.where(tol == jnp.inf, tol, _invertible(tol)))


def _invertible(x: Array) -> Array:
    """Caps a divisor. Its reciprocal, by which XLA may multiply, must not underflow."""
    return jnp.minimum(x, jnp.finfo(x.dtype).max / 8)


def _rounded_down(gap: Array) -> Array:
    """For exp(−λ·gap), whose rounding grows with its exponent and would outrun the margin."""
    return gap * (1 - 2 * jnp.finfo(gap.dtype).eps)


def _known(tile: Tile, tol: Array, row_sum: Array, met_at_zero: Array) -> Array:
    known = jnp.where(met_at_zero | tile.is_empty() | (tol == jnp.inf), 0, -jnp.ones_like(row_sum))
    return jnp.where(tile.is_invalid(row_sum), jnp.nan, known)


def _error_search(tile: Tile, tol: Array) -> Search:
    """Solves Σ w·expm1(λ(τ − δ)) = 0, which is accurate near its root at any λ."""
    target = tighten(_invertible(tol))
    slack = 1 - tile.excess / target
    mean = 1 - tile.mean(slack)

    def probe(x: Array) -> tuple[Array, Array]:
        residual = jnp.log1p(tile.mean(jnp.expm1(x * target * slack))) / (x * target)
        # 1/E − 1/μ is nearly a power of λ. This is its logarithm, less that at the root.
        return residual, jnp.log(1 + residual / ((1 - residual) * (1 - 1 / mean)))

    known = _known(tile, tol, mean, _mean_is_within(tile, mean * target, tol))
    return Search(probe, worst_case(tile, tol), known)


def _mean_is_within(tile: Tile, mean: Array, tol: Array) -> Array:
    """Whether μ ≤ τ, both exactly and as any program computes it."""
    rounding = noise(tile.dtype) / 2
    clear = mean <= tol * (1 - rounding)
    if tile.candidates.weights is not None:
        return clear
    close = ~clear & (mean <= tol * (1 + rounding))
    return clear | (close & tile.only_if(close, _exact_mean_is_within, tol))


def _exact_mean_is_within(tile: Tile, tol: Array) -> Array:
    """Settles a close call if nothing is rounded on the way to Σ δ, as with whole-number costs."""
    _, exponent = jnp.frexp(tol * tile.total)
    quantum = jnp.ldexp(jnp.full_like(tol, jnp.finfo(tile.dtype).epsneg), exponent)
    steps = tile.if_present(tile.candidates.costs, 0) / quantum
    is_exact = tile.layout.sum(jnp.abs(steps - jnp.round(steps))) == 0
    # Σ δ ≤ N·τ, with τ split so that its product with N is not rounded either.
    coarse = jnp.floor(tol / quantum) * quantum
    within = tile.sum(tile.excess) - tile.total * coarse <= tile.total * (tol - coarse)
    return is_exact & within & (tile.mean_excess() <= tol)


def _error_bound(tile: Tile, tol: Array, pivot: Array) -> Array:
    """λ·E(λ) rises with λ, so λ₀·E(λ₀)/τ lies between λ₀ and Λ."""
    error, slack = relax_tile(tile, pivot, normalize=True).error, noise(tile.dtype)
    # Whatever overflows or underflows must leave the bound nearer to λ₀, not further.
    info = jnp.finfo(tile.dtype)
    scaled = pivot * jnp.clip(jnp.maximum(error, info.tiny) / tighten(tol), info.tiny, info.max)
    above = (error > tol * (1 + slack)) & (pivot > 0)
    below = error < tighten(tol) * (1 - slack)
    bound = jnp.where(above, scaled * (1 - slack), pivot)
    bound = jnp.where(below, jnp.where(pivot > 0, scaled * (1 + slack), -1), bound)
    return jnp.where(jnp.isnan(error) | jnp.isnan(tol), jnp.nan, bound)


def _unnormalized_search(tile: Tile, tol: Array) -> Search:
    """Solves R = expm1(λτ), where R = Σ exp(−λδ) − 1 is summed without the minimum's own term."""
    target = tighten(tol)
    excess = tile.if_present(tile.excess, jnp.inf)
    ties = tile.layout.sum((excess == 0).astype(tile.dtype)) - 1
    rivals = jnp.where(excess == 0, jnp.inf, excess)
    gap = jnp.where(ties > 0, 0, tile.layout.min(rivals))
    beyond = rivals - gap  # Measured from the runner-up, so that their sum cannot underflow.

    def probe(x: Array) -> tuple[Array, Array]:
        rest, allowed = ties + tile.layout.sum(jnp.exp(-x * beyond)), jnp.expm1(x * target)
        residual = 1 - jnp.log1p(jnp.exp(jnp.log(rest) - x * _rounded_down(gap))) / (x * target)
        # log(N/R) is nearly linear in λ. The 1 keeps both sides away from 0.
        reached, needed = x * gap + jnp.log(tile.total / rest), jnp.log(tile.total / allowed)
        return residual, jnp.log((1 + reached) / (1 + needed))

    known = _known(tile, tol, tile.layout.sum(excess), gap == jnp.inf)
    return Search(probe, worst_case(tile, tol), known)


def _regret_search(tile: Tile, tol: Array) -> Search:
    """Solves log G = log τ. Both sums are taken from the runner-up, so neither underflows."""
    masses, target, largest = Masses.of(tile), tighten(_invertible(tol)), jnp.finfo(tile.dtype).max
    rivals = jnp.where(tile.excess > 0, tile.excess, jnp.inf)
    gap = tile.layout.min(rivals)
    beyond, unit = rivals - gap, _invertible(jnp.maximum(gap, target))
    moments = tile.weighted(jnp.minimum(tile.excess / unit, largest))
    log_unit, reach = _log_quotient(unit, target), _log_quotient(masses.mean, target)
    # A term that underflows may still matter if its cost is near τ/tiny. This λ disposes of those.
    tiny = float(jnp.finfo(tile.dtype).tiny)
    least = -32 * math.log(tiny) * tiny / target

    def probe(x: Array) -> tuple[Array, Array]:
        terms = jnp.exp(-x * beyond)
        share = tile.layout.dot(moments, terms) / (
            masses.ties + tile.sum(terms) * jnp.exp(-x * gap)
        )
        log_ratio = jnp.log(share) + (log_unit - x * _rounded_down(gap))
        log_ratio = jnp.where(x < least, jnp.maximum(log_ratio, 1), log_ratio)
        # log(μ/G) is nearly linear in λ.
        return -jnp.expm1(log_ratio), jnp.log1p(-log_ratio / reach)

    # G falls as 1/λ in a crowd of costs, and exponentially once λ resolves the gap.
    in_crowd = 1 / target - 1 / masses.mean
    past_gap = jnp.maximum(jnp.log(masses.rest / masses.ties) + _log_quotient(gap, target), 1) / gap
    known = _known(tile, tol, masses.mean, _mean_is_within(tile.finite_only(), masses.mean, tol))
    return Search(probe, worst_case(tile, tol), known, 0.8 / (1 / in_crowd + 1 / past_gap))


def _log_quotient(x: Array, y: Array) -> Array:
    return jnp.where(x / y < jnp.inf, jnp.log(x / y), jnp.log(x) - jnp.log(y))


_UNNORMALIZED_ERROR = Criterion(
    lambda c, x: relax(c, x, normalize=False).error, _unnormalized_search
)
_CRITERIA = {
    "error": Criterion(lambda c, x: relax(c, x).error, _error_search, _error_bound),
    "regret": Criterion(lambda c, x: in_tiles(regret, c, x), _regret_search),
    "kl": Criterion(
        lambda c, x: divergence(Gibbs(c.finite_only(), x)), divergence_search, limits_above=True
    ),
    "ess": Criterion(
        lambda c, x: in_tiles(relative_sample_size, c.finite_only(), x),
        sample_size_search,
        limits_above=True,
        is_floor=True,
        largest_tol=1,
    ),
}
