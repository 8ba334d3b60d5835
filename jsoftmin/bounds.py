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
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import divide, exp, log1p, over_inv_temp, ratio
from jsoftmin._base.checks import Values
from jsoftmin._base.export import exportable
from jsoftmin._base.margins import noise, tighten
from jsoftmin._criteria import _lower_limit
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._softmin.gibbs import relax
from jsoftmin._softmin.landscape import (
    Landscape,
    Options,
    WholeLandscape,
    check_epsilon,
    check_options,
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
# The level to which each set of candidates is moved, and its mass. E rises with every excess, so
# raising them gives an upper bound and lowering them a lower one.
_Lumps = list[tuple[Any, Array]]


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
    return _at_inv_temp(_worst_case, _UP, costs, options, inv_temp)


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
    return _at_inv_temp(_near_optimal, _UP, costs, options, inv_temp, epsilon)


def near_optimal_lower(
    costs: Values, inv_temp: Values, epsilon: Values, **options: Unpack[Options]
) -> Array:
    """E ≥ −log(M + (1 − M)·exp(−λε))/λ, the other side of `near_optimal`.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.near_optimal_lower([0.0, 0.05, 2.0], 2.0, 1.0):.4f}")
      0.1700
    """
    return _at_inv_temp(_near_optimal_lower, _DOWN, costs, options, inv_temp, epsilon)


def best_near_optimal(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """The least `near_optimal` bound over all ε ≥ 0. It is exact, and sorts each row once.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.best_near_optimal([0.0, 0.05, 2.0], 2.0):.4f}")
      0.2527
    """
    return _at_inv_temp(_best_near_optimal, _UP, costs, options, inv_temp)


def best_epsilon(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """The ε of `best_near_optimal`, which is always one of the excess costs.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(bounds.best_epsilon([0.0, 0.05, 2.0], 2.0))
      0.05
    """
    return _at_inv_temp(_best_epsilon, 0, costs, options, inv_temp)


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
    lower = _at_inv_temp(_gap_lower, _DOWN, costs, options, inv_temp)
    return Interval(lower, _at_inv_temp(_gap_upper, _UP, costs, options, inv_temp))


def cost_range(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """E ≤ −log(W₀ + (1 − W₀)·exp(−λR))/λ, where R is the largest excess.

    Unlike `worst_case`, it stays finite as λ → 0 if the costs are.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.cost_range([0.0, 1.0, 2.0], 0.0):.4f}")
      1.3333
    """
    return _at_inv_temp(_cost_range, _UP, costs, options, inv_temp)


def asymptote(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """log(1/W₀)/λ, which E approaches from below as λ grows (Proposition 9, Theorem 2).

    For k minimisers and a uniform prior it is log(N/k)/λ.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.asymptote([0.0, 0.0, 1.0, 2.0], 2.0):.4f}")
      0.3466
    """
    return _at_inv_temp(_near_optimal, _UP, costs, options, inv_temp)


def asymptote_remainder(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """log(1/W₀)/λ − E ≤ ((1 − W₀)/W₀)·exp(−λΔ)/λ: the o(1/λ) of Theorem 2, made explicit.

    Examples:
      >>> from jsoftmin import bounds
      >>> print(f"{bounds.asymptote_remainder([0.0, 0.0, 1.0, 2.0], 2.0):.4f}")
      0.0677
    """
    return _at_inv_temp(_asymptote_remainder, _UP, costs, options, inv_temp)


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
    return _bound(_worst_case_inv_temp, 0, given, given.check_tol(tol), None)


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
    return _bound(_near_optimal_inv_temp, 0, given, *limits)


def _at_inv_temp(
    formula: Callable[..., Any],
    side: int,
    costs: Values,
    options: Options,
    inv_temp: Values,
    *epsilon: Values,
) -> Array:
    given = check_options(costs, options)
    width = check_epsilon(given, *epsilon) if epsilon else None
    return _bound(formula, side, given, given.check_inv_temp(inv_temp), width)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bound(
    formula: Callable[..., Any], side: int, given: Arguments, x: Array, epsilon: Array | None
) -> Array:
    """A formula of the landscape and of λ or τ, rounded to one side. It may give `_Lumps`."""

    def zero_if_empty(landscape: Landscape, x: Array) -> Any:
        is_empty, zero = landscape.tile.is_empty(), jnp.zeros_like(x)
        return jax.tree.map(lambda y: jnp.where(is_empty, zero, y), formula(landscape, x))

    candidates = given.candidates()
    x, epsilon = jax.tree.map(candidates.per_instance, (x, epsilon))
    if formula in (_best_epsilon, _best_near_optimal):  # A kernel cannot sort.
        landscape = WholeLandscape(candidates)
        value = landscape.or_nan(zero_if_empty(landscape, x))
    else:
        value = survey(zero_if_empty)(candidates, epsilon, x)
    if isinstance(value, list):
        levels, masses = (
            jnp.moveaxis(jnp.stack(y)[..., 0], 0, -1) for y in zip(*value, strict=True)
        )
        prior = LogWeights(masses) if isinstance(given.weights, LogWeights) else masses
        value = relax(Candidates(levels, prior, None, False, -levels.ndim), x).error
    is_valid = x > 0 if formula in (_worst_case_inv_temp, _near_optimal_inv_temp) else x >= 0
    return (value * jnp.where(is_valid, jnp.ones_like(x) + side * noise(x.dtype), jnp.nan))[..., 0]


def _worst_case_inv_temp(landscape: Landscape, tol: Array) -> Array:
    return _lower_limit.worst_case_inv_temp(landscape.tile, tol)


def _near_optimal_inv_temp(landscape: Landscape, tol: Array) -> Array:
    room = jnp.where(tol == jnp.inf, tol, tighten(tol) - landscape.epsilon)
    return jnp.where(room > 0, divide(landscape.near_nats(), jnp.where(room > 0, room, 1)), jnp.inf)


def _worst_case(landscape: Landscape, inv_temp: Array) -> Array:
    return over_inv_temp(landscape.tile.log_inverse_least_weight(), inv_temp)


def _near_optimal(landscape: Landscape, inv_temp: Array) -> Array:
    value = over_inv_temp(landscape.near_nats(), inv_temp)
    return value if landscape.epsilon is None else landscape.epsilon + value


def _best_epsilon(landscape: Landscape, inv_temp: Array) -> Array:
    """The bound rises with ε between two excess costs, so only those need trying."""
    tile = landscape.tile
    excess, mass, inv_temp = lax.stop_gradient(
        (landscape.excess, tile.log_mass if tile.in_logs else tile.mass, inv_temp)
    )
    # Floats that are not negative have the order of their bits, which sort faster.
    last, bits = excess.ndim - 1, excess.view(f"int{8 * excess.itemsize}")
    if mass is None:  # XLA would take seconds to fold a cumulative sum of ones.
        bits = lax.sort(bits, is_stable=False)
        within = lax.broadcasted_iota(excess.dtype, excess.shape, last) + 1
        nats = log1p(ratio(tile.total - within, within))
    else:
        bits, mass = lax.sort((bits, mass + jnp.zeros_like(excess)), is_stable=False)
        cumulate, none = (lax.cumlogsumexp, -jnp.inf) if tile.in_logs else (lax.cumsum, 0)
        following = jnp.concatenate([mass[..., 1:], jnp.full_like(mass[..., :1], none)], last)
        within, beyond = cumulate(mass, last), cumulate(following, last, reverse=True)
        nats = jax.nn.softplus(beyond - within) if tile.in_logs else log1p(ratio(beyond, within))
    levels, layout = bits.view(excess.dtype), tile.layout
    bound = levels + over_inv_temp(nats, inv_temp)
    return landscape.excess_at(layout.min(jnp.where(bound == layout.min(bound), levels, jnp.inf)))


def _best_near_optimal(landscape: Landscape, inv_temp: Array) -> Array:
    landscape.epsilon = _best_epsilon(landscape, inv_temp)
    return _near_optimal(landscape, inv_temp)


def _near_optimal_lower(landscape: Landscape, _: Array) -> _Lumps:
    return [(0, landscape.near), (landscape.epsilon, landscape.far)]


def _gap_lower(landscape: Landscape, _: Array) -> _Lumps:
    return [(0, landscape.near), (landscape.next_level, landscape.far)]


def _gap_upper(landscape: Landscape, _: Array) -> _Lumps:
    rest = landscape.beyond(landscape.next_level)
    second = landscape.next_level, landscape.mass(landscape.beyond(None) - rest)
    return [(0, landscape.near), second, (jnp.inf, landscape.mass(rest))]


def _cost_range(landscape: Landscape, _: Array) -> _Lumps:
    return [(0, landscape.near), (landscape.last_level(), landscape.far)]


def _asymptote_remainder(landscape: Landscape, inv_temp: Array) -> Array:
    gap = landscape.next_level
    exponent = -jnp.where(inv_temp == jnp.inf, 0, inv_temp) * jnp.where(gap == jnp.inf, 0, gap)
    if landscape.tile.in_logs:  # The odds alone may overflow.
        exponent += landscape.far - landscape.near
        fits = exponent < math.log(jnp.finfo(gap.dtype).max)
        nats = jnp.where(fits, exp(jnp.where(fits, exponent, 0)), jnp.inf)
    else:
        nats = ratio(landscape.far, landscape.near) * exp(exponent)
    return over_inv_temp(jnp.where(gap == jnp.inf, 0, nats), inv_temp)
