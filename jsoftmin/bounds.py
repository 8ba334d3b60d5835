"""Bounds on the relaxation error E, and on the inverse temperature that a tolerance needs.

The paper states them for a uniform prior. These hold for any prior w: a count over N becomes a
prior mass. W₀ is the mass of the minimisers, Δ the smallest positive excess and W₁ its mass.

Every function takes `axis`, a prior, `where` and `maximize` as `jsoftmin.softmin` does, and
gives one result an instance: 0 for an empty one and NaN for a bad one. Bounds are rounded outward
by a relative 4e-6 (7e-15 in float64), so they also bracket `relaxation_error` as computed.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import divide, exp, log1p, over_inv_temp, ratio
from jsoftmin._base.checks import Values
from jsoftmin._base.export import exportable
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria import _lower_limit
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._softmin.gibbs import relax
from jsoftmin._softmin.landscape import (
    Landscape,
    Options,
    check_epsilon,
    check_options,
    describe,
    survey,
)
from jsoftmin._softmin.prior import LogWeights

__all__ = [
    "Interval",
    "asymptote",
    "asymptote_remainder",
    "best_epsilon",
    "best_near_optimal",
    "cost_range",
    "near_optimal",
    "near_optimal_inv_temp",
    "near_optimal_lower",
    "top_two_gap",
    "worst_case",
    "worst_case_inv_temp",
]

_UP, _DOWN = 1, -1


@exportable
class Interval(NamedTuple):
    """A lower and an upper bound for each instance."""

    lower: Array
    upper: Array


def worst_case(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """E ≤ log(1/w_min)/λ, which is log(N)/λ for a uniform prior (Proposition 6).

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.worst_case([0.0, 1.0, 2.0], 2.0):.4f}")
      0.5493
    """
    return describe(_outward(_worst_case, _UP), costs, options, inv_temp)


def near_optimal(
    costs: Values, inv_temp: Values, epsilon: Values, **options: Unpack[Options]
) -> Array:
    """E ≤ ε + log(1/M)/λ, where M is `geometry.near_optimal_mass` (Proposition 8, Theorem 1).

    `epsilon` is at least 0: a scalar, or one for each instance.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.near_optimal([0.0, 0.05, 2.0], 2.0, 0.1):.4f}")
      0.3027
    """
    return describe(_outward(_near_optimal, _UP), costs, options, inv_temp, epsilon)


def near_optimal_lower(
    costs: Values, inv_temp: Values, epsilon: Values, **options: Unpack[Options]
) -> Array:
    """E ≥ −log(M + (1 − M)·exp(−λε))/λ, the other side of `near_optimal`.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.near_optimal_lower([0.0, 0.05, 2.0], 2.0, 1.0):.4f}")
      0.1700
    """
    return describe(_outward(_near_optimal_lower, _DOWN), costs, options, inv_temp, epsilon)


def best_near_optimal(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """The least `near_optimal` bound over all ε ≥ 0. It is exact, and sorts each row once.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.best_near_optimal([0.0, 0.05, 2.0], 2.0):.4f}")
      0.2527
    """
    return describe(_outward(_best_near_optimal, _UP), costs, options, inv_temp)


def best_epsilon(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """The ε of `best_near_optimal`, which is always one of the excess costs.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(bounds.best_epsilon([0.0, 0.05, 2.0], 2.0))
      0.05
    """
    return describe(_outward(_best_epsilon, 0), costs, options, inv_temp)


def top_two_gap(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Interval:
    """−log(W₀ + (1 − W₀)·exp(−λΔ))/λ ≤ E ≤ −log(W₀ + W₁·exp(−λΔ))/λ (Proposition 10).

    With a uniform prior and no ties these are the paper's bounds. With ties they are tighter, since
    Δ is the smallest positive excess and all the mass at 0 and at Δ counts.

    Examples:
      >>> from jsoftmin import bounds
      >>> lower, upper = bounds.top_two_gap([0.0, 1.0, 2.0], 2.0)
      >>> print(f"{lower:.4f} {upper:.4f}")
      0.4295 0.4858
    """
    lower = describe(_outward(_gap_lower, _DOWN), costs, options, inv_temp)
    return Interval(lower, describe(_outward(_gap_upper, _UP), costs, options, inv_temp))


def cost_range(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """E ≤ −log(W₀ + (1 − W₀)·exp(−λR))/λ, where R is the largest excess.

    Unlike `worst_case`, it stays finite as λ → 0 if the costs are.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.cost_range([0.0, 1.0, 2.0], 0.0):.4f}")
      1.3333
    """
    return describe(_outward(_cost_range, _UP), costs, options, inv_temp)


def asymptote(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """log(1/W₀)/λ, which E approaches from below as λ grows (Proposition 9, Theorem 2).

    For k minimisers and a uniform prior it is log(N/k)/λ.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.asymptote([0.0, 0.0, 1.0, 2.0], 2.0):.4f}")
      0.3466
    """
    return near_optimal(costs, inv_temp, 0, **options)


def asymptote_remainder(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """log(1/W₀)/λ − E ≤ ((1 − W₀)/W₀)·exp(−λΔ)/λ: the o(1/λ) of Theorem 2, made explicit.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.asymptote_remainder([0.0, 0.0, 1.0, 2.0], 2.0):.4f}")
      0.0677
    """
    return describe(_outward(_asymptote_remainder, _UP), costs, options, inv_temp)


def worst_case_inv_temp(costs: Values, tol: Values, **options: Unpack[Options]) -> Array:
    """Λ ≤ log(1/w_min)/τ, for each instance's own prior and mask.

    It is rounded to the safe side as `jsoftmin.threshold` is. For one value that serves any future
    instance, see `baselines.worst_case`.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.worst_case_inv_temp([0.0, 1.0], 0.1):.3f}")
      6.932
    """
    given = check_options(costs, options)
    return survey(_worst_case_inv_temp, given, jnp.inf, given.check_tol(tol))


def near_optimal_inv_temp(
    costs: Values, tol: Values, epsilon: Values, **options: Unpack[Options]
) -> Array:
    """Λ ≤ log(1/M)/(τ − ε): `near_optimal` solved for λ. It is +inf if ε ≥ τ.

    At ε = 0 it is log(1/W₀)/τ. It is rounded to the safe side as `jsoftmin.threshold` is.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.near_optimal_inv_temp([0.0, 0.01, 2.0], 0.1, 0.02):.3f}")
      5.068
    """
    given = check_options(costs, options)
    limits = given.check_tol(tol), check_epsilon(given, epsilon)
    return survey(_near_optimal_inv_temp, given, jnp.inf, *limits)


@functools.cache  # `survey` compiles once for each function object.
def _outward(formula: Callable[..., Array], side: int) -> Callable[..., Array]:
    """The formula of a bound, rounded to one side."""

    def rounded(landscape: Landscape, *epsilon: Array) -> Array:
        value = formula(landscape, *epsilon) * (1 + side * noise(landscape.tile.dtype))
        return _finish(landscape, value, *(x >= 0 for x in epsilon))

    return rounded


def _finish(landscape: Landscape, value: Array, valid: Array | bool = True) -> Array:
    return jnp.where(valid, jnp.where(landscape.tile.is_empty(), 0, value), jnp.nan)


def _worst_case_inv_temp(landscape: Landscape, tol: Array) -> Array:
    return _finish(landscape, _lower_limit.worst_case_inv_temp(landscape.tile, tol), tol > 0)


def _near_optimal_inv_temp(landscape: Landscape, tol: Array, epsilon: Array) -> Array:
    room = jnp.where(tol == jnp.inf, tol, tighten(tol) - epsilon)
    nats = landscape.tile.log_inverse_share(landscape.within(epsilon))
    value = jnp.where(room > 0, divide(nats, jnp.where(room > 0, room, 1)), jnp.inf)
    return _finish(landscape, value, (tol > 0) & (epsilon >= 0))


def _lumped_error(landscape: Landscape, *lumps: tuple[Array | float, Array]) -> Array:
    """The error once each set of candidates is moved to one level.

    E rises with every excess, so raising them gives an upper bound and lowering them a lower one.
    """
    tile = landscape.tile
    masses = [(tile.log_mass_of if tile.in_logs else landscape.mass)(chosen) for _, chosen in lumps]
    levels = [level + jnp.zeros_like(masses[0]) for level, _ in lumps]
    prior = jnp.concatenate(masses, -1)
    lumped = Candidates(
        jnp.concatenate(levels, -1), LogWeights(prior) if tile.in_logs else prior, None, False
    )
    return relax(lumped, landscape.inv_temp).error


def _worst_case(landscape: Landscape) -> Array:
    return over_inv_temp(landscape.tile.log_inverse_least_weight(), landscape.inv_temp)


def _near_optimal(landscape: Landscape, epsilon: Array) -> Array:
    nats = landscape.tile.log_inverse_share(landscape.within(epsilon))
    return epsilon + over_inv_temp(nats, landscape.inv_temp)


def _near_optimal_lower(landscape: Landscape, epsilon: Array) -> Array:
    near = landscape.within(epsilon)
    return _lumped_error(landscape, (0, near), (epsilon, ~near))


def _best_epsilon(landscape: Landscape) -> Array:
    """The bound rises with ε between two excess costs, so only those need trying."""
    tile = landscape.tile
    excess, mass, inv_temp = lax.stop_gradient(
        (landscape.excess, tile.log_mass if tile.in_logs else tile.mass, landscape.inv_temp)
    )
    last = excess.ndim - 1
    if mass is None:  # XLA would take seconds to fold a cumulative sum of ones.
        levels = lax.sort(excess, is_stable=False)
        within = lax.broadcasted_iota(excess.dtype, excess.shape, last) + 1
        nats = log1p(ratio(tile.total - within, within))
    else:
        levels, mass = lax.sort((excess, mass + jnp.zeros_like(excess)), is_stable=False)
        cumulate, none = (lax.cumlogsumexp, -jnp.inf) if tile.in_logs else (lax.cumsum, 0)
        following = jnp.concatenate([mass[..., 1:], jnp.full_like(mass[..., :1], none)], last)
        within, beyond = cumulate(mass, last), cumulate(following, last, reverse=True)
        nats = jax.nn.softplus(beyond - within) if tile.in_logs else log1p(ratio(beyond, within))
    bound, layout = levels + over_inv_temp(nats, inv_temp), tile.layout
    return landscape.excess_at(layout.min(jnp.where(bound == layout.min(bound), levels, jnp.inf)))


def _best_near_optimal(landscape: Landscape) -> Array:
    return _near_optimal(landscape, _best_epsilon(landscape))


def _gap_lower(landscape: Landscape) -> Array:
    best = landscape.within(0)
    return _lumped_error(landscape, (0, best), (landscape.next_level, ~best))


def _gap_upper(landscape: Landscape) -> Array:
    best = landscape.within(0)
    gap, near = landscape.next_level, landscape.within(landscape.next_level)
    return _lumped_error(landscape, (0, best), (gap, near & ~best), (jnp.inf, ~near))


def _cost_range(landscape: Landscape) -> Array:
    best = landscape.within(0)
    return _lumped_error(landscape, (0, best), (landscape.last_level, ~best))


def _asymptote_remainder(landscape: Landscape) -> Array:
    best = landscape.within(0)
    gap = landscape.next_level
    exponent, tile = -landscape.rate * jnp.where(gap == jnp.inf, 0, gap), landscape.tile
    if tile.in_logs:  # The odds alone may overflow.
        exponent += tile.log_mass_of(~best) - tile.log_mass_of(best)
        fits = exponent < math.log(jnp.finfo(tile.dtype).max)
        nats = jnp.where(fits, exp(jnp.where(fits, exponent, 0)), jnp.inf)
    else:
        nats = ratio(landscape.mass(~best), landscape.mass(best)) * exp(exponent)
    return over_inv_temp(jnp.where(gap == jnp.inf, 0, nats), landscape.inv_temp)
