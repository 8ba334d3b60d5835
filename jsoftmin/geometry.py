"""Descriptors of a cost vector, and of its Gibbs distribution.

Every function takes `axis`, a prior, `where` and `maximize` as `jsoftmin.softmin` does, and
gives NaN for an instance with a NaN or −inf cost. None sorts a row. Result numbers are the paper's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin._backend.elementary import divide, log, over_inv_temp
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._softmin import statistics
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Tile
from jsoftmin._softmin.landscape import (
    Landscape,
    Options,
    WholeLandscape,
    check_epsilon,
    check_options,
    survey,
)
from jsoftmin._softmin.prior import Prior
from jsoftmin._softmin.statistics import Statistic

__all__ = [
    "cost_variance",
    "effective_sample_size",
    "entropy",
    "excess_costs",
    "kl_to_prior",
    "log_odds",
    "mean_cost",
    "mean_excess",
    "multiplicity",
    "near_optimal_count",
    "near_optimal_mass",
    "relative_effective_sample_size",
    "spread",
    "top_two_gap",
    "variational_objective",
]


def excess_costs(costs: Values, **options: Unpack[Options]) -> Array:
    """The excess costs δ = ρ − min ρ (equation 13), in the shape of `costs`.

    They are never negative, with `maximize` too. A candidate that is masked or has weight 0 gets
    +inf, like any other that is never chosen.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.excess_costs([3.0, 1.0, 0.0], where=[True, True, False]))
      [ 2.  0. inf]
    """
    return _excess_costs(check_options(costs, options))


def top_two_gap(costs: Values, **options: Unpack[Options]) -> Array:
    """The top-two gap ρ₍₂₎ − ρ₍₁₎ (Definition 3): 0 for a tie, +inf with no finite runner-up.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.top_two_gap([[4.0, 1.0, 1.5], [2.0, 2.0, 7.0]]))
      [0.5 0. ]
    """
    return _per_row(_top_two_gap, check_options(costs, options))


def near_optimal_count(costs: Values, epsilon: Values, **options: Unpack[Options]) -> Array:
    """N_ε = #{i : δᵢ ≤ ε} (Definition 3), among the finite costs of positive weight.

    `epsilon` is at least 0: a scalar, or one for each instance. The count is a float, so that it
    can be NaN.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.near_optimal_count([1.0, 1.25, 3.0], 0.5))
      2.0
    """
    given = check_options(costs, options)
    return _per_row(_near_count, given, check_epsilon(given, epsilon))


def near_optimal_mass(costs: Values, epsilon: Values, **options: Unpack[Options]) -> Array:
    """M_ε = Σ wᵢ over δᵢ ≤ ε (Remark 1): N_ε/N if uniform, and the minimisers' mass at ε = 0.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.near_optimal_mass([1.0, 1.25, 3.0], 0.5, weights=[1, 2, 5]))
      0.375
    """
    given = check_options(costs, options)
    return _per_row(_near_share, given, check_epsilon(given, epsilon))


def multiplicity(costs: Values, **options: Unpack[Options]) -> Array:
    """The number of minimisers (Proposition 9): `near_optimal_count` at ε = 0.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.multiplicity([2.0, 2.0, 7.0]))
      2.0
    """
    return _per_row(_near_count, check_options(costs, options))


def spread(costs: Values, **options: Unpack[Options]) -> Array:
    """Σ w·δ under the prior renormalised over the finite costs: `mean_excess` at λ = 0.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.spread([1.0, 4.0, float("inf")]))
      1.5
    """
    return _per_row(statistics.spread, check_options(costs, options))


def mean_excess(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """G = Σ p·δ, the regret of a draw from the Gibbs weights p. The error is G + KL/λ.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(f"{geometry.mean_excess([1e6, 1e6 + 1], 20.0):.4e}")
      2.0612e-09
    """
    return _describe(statistics.regret, costs, inv_temp, options)


def mean_cost(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """Σ p·ρ under the Gibbs weights p, in the type of `costs`; +inf for an empty instance.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(f"{geometry.mean_cost([1.0, 2.0], 1.0):.4f}")
      1.2689
    """
    given = check_options(costs, options, keep_level=True)
    value = _per_row(statistics.mean_cost, given, given.check_inv_temp(inv_temp))
    return value.astype(given.costs.dtype)


def cost_variance(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """The variance of the cost under the Gibbs weights. It is −dG/dλ, and (dKL/dλ)/λ.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.cost_variance([1e6, 1e6 + 1], 0.0))
      0.25
    """
    return _describe(statistics.variance, costs, inv_temp, options)


def entropy(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """The entropy −Σ p·log p of the Gibbs weights, in nats.

    It is sure to fall with λ only under a uniform prior. `kl_to_prior` rises under any.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(f"{geometry.entropy([0.0, 0.0, float('inf')], 1.0):.4f}")
      0.6931
    """
    return _describe(statistics.entropy, costs, inv_temp, options)


def kl_to_prior(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """KL(p‖w) = Σ p·log(p/w) = −λ²·dE/dλ (Lemma 1), in nats.

    The prior w is the original one: a candidate of infinite cost keeps its mass.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(f"{geometry.kl_to_prior([0.0, 1.0], 1e-6):.4e}")
      1.2500e-13
    """
    return _describe(statistics.divergence, costs, inv_temp, options)


def effective_sample_size(costs: Values, inv_temp: Values, **options: Unpack[Options]) -> Array:
    """Kish's 1/Σ p², from 1 to N; 0 for an empty instance.

    It is sure to fall with λ only under a uniform prior. `relative_effective_sample_size` falls
    under any.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.effective_sample_size([0.0, 0.0, 1.0], float("inf")))
      2.0
    """
    return _describe(statistics.sample_size, costs, inv_temp, options)


def relative_effective_sample_size(
    costs: Values, inv_temp: Values, **options: Unpack[Options]
) -> Array:
    """1/Σ (p²/w), from 1 down to the minimisers' mass. It is Kish's size over N if w is uniform.

    The prior w is the original one, as in `kl_to_prior`. An empty instance gives 0.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.relative_effective_sample_size([0, 1], float("inf"), weights=[1, 3]))
      0.25
    """
    return _describe(statistics.relative_sample_size, costs, inv_temp, options)


def log_odds(
    costs: Values, inv_temp: Values, first: int, second: int, **options: Unpack[Options]
) -> Array:
    """The pairwise odds of two candidates, log(pⱼ/pₖ) = log(wⱼ/wₖ) − λ(ρⱼ − ρₖ).

    `first` is j and `second` is k: static indices along `axis`, or flat ones in C order over
    several axes. The odds stay accurate where both Gibbs weights underflow. They are infinite if
    one of the two is masked, of weight 0 or of infinite cost, and NaN if both are.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(geometry.log_odds([0.0, 500.0, 501.0], 2.0, 1, 2))
      2.0
    """
    given = check_options(costs, options)
    pair = _check_index(given, "first", first), _check_index(given, "second", second)
    return _log_odds(given, given.check_inv_temp(inv_temp), pair)


def variational_objective(
    costs: Values, inv_temp: Values, distribution: Values, **options: Unpack[Options]
) -> Array:
    """Σ q·ρ + KL(q‖w)/λ (Proposition 5). Its minimum over q is `softmin`, at the Gibbs weights.

    `distribution` is q, given like `weights` and normalised over what is unmasked. `maximize`
    subtracts the KL term, so that the maximum over q is the soft maximum. The result has the type
    of `costs`, and is +inf if q has mass on a candidate of weight 0 or of infinite cost.

    Examples:
      >>> from jsoftmin import geometry
      >>> print(f"{geometry.variational_objective([0.0, 1.0], 2.0, [1.0, 0.0]):.4f}")
      0.3466
    """
    given = check_options(costs, options, keep_level=True)
    try:
        other = check_options(given.costs, options | {"weights": distribution, "log_weights": None})
        other.check_has_candidates()
    except (TypeError, ValueError) as error:
        message = str(error).replace("weights are", "distribution is")
        raise type(error)(message.replace("weights", "distribution")) from None
    return _variational_objective(given, given.check_inv_temp(inv_temp), other.weights)


def _check_index(given: Arguments, name: str, index: int) -> int:
    length, index = given.length, checks.static_integer(name, index)
    if not -length <= index < length:
        raise ValueError(f"{name} must index one of the {length} candidates, got {index}.")
    return index % length


def _describe(statistic: Statistic, costs: Values, inv_temp: Values, options: Options) -> Array:
    given = check_options(costs, options)
    return _per_row(statistic, given, given.check_inv_temp(inv_temp))


@functools.partial(jax.jit, static_argnums=0)
def _per_row(function: Callable[..., Array], given: Arguments, *per_instance: Array) -> Array:
    candidates = given.candidates()
    return function(candidates, *map(candidates.per_instance, per_instance))[..., 0]


@jax.jit
def _excess_costs(given: Arguments) -> Array:
    landscape = WholeLandscape(given.candidates())
    return given.restore_axis(landscape.or_nan(landscape.excess))


_near_count, _near_share = survey(Landscape.near_count), survey(Landscape.near_share)
_top_two_gap = survey(lambda x: jnp.where(x.near_count() > 1, 0, x.next_level))


@functools.partial(jax.jit, static_argnums=2)
def _log_odds(given: Arguments, inv_temp: Array, pair: tuple[int, int]) -> Array:
    candidates = given.candidates()
    landscape, inv_temp = WholeLandscape(candidates), candidates.per_instance(inv_temp)
    live = landscape.excess < jnp.inf

    def both(x: Array) -> tuple[Array, ...]:
        return tuple(x[..., i : i + 1] for i in pair)

    cost_j, cost_k = both(candidates.signed(jnp.where(live, candidates.costs, 0)))
    if landscape.tile.in_logs:
        odds = jnp.subtract(*both(jnp.where(live, landscape.tile.log_weights, 0)))
    else:
        odds = log(divide(*both(jnp.where(live, _normalized_prior(landscape.tile), 1))))
    live_j, live_k = both(live)
    odds += jnp.where(inv_temp == jnp.inf, 0, inv_temp) * (cost_k - cost_j)
    certain = jnp.where(cost_j < cost_k, jnp.inf, -jnp.inf)
    odds = jnp.where((inv_temp == jnp.inf) & (cost_j != cost_k), certain, odds)
    odds = jnp.where(live_j & live_k, odds, jnp.where(live_j, jnp.inf, -jnp.inf))
    return landscape.or_nan(jnp.where((live_j | live_k) & (inv_temp >= 0), odds, jnp.nan))[..., 0]


@jax.jit
def _variational_objective(given: Arguments, inv_temp: Array, distribution: Prior) -> Array:
    candidates, other = given.candidates(), dataclasses.replace(given, weights=distribution).prior()
    value = survey(_objective, True)(candidates, None, candidates.per_instance(inv_temp), other)
    return value[..., 0].astype(given.costs.dtype)


def _objective(landscape: Landscape, inv_temp: Array, distribution: Prior) -> Array:
    tile, live = landscape.tile, landscape.excess < jnp.inf
    candidates, row_sum = tile.candidates, tile.layout.sum
    other = Tile(dataclasses.replace(candidates, weights=distribution), tile.layout)
    q, w = _normalized_prior(other), _normalized_prior(tile)
    log_w = tile.log_mass - log(tile.total)
    divergence = row_sum(_divergence_terms(jnp.where(live, q, 0), w, log_w))
    # At λ = 0 only the prior is finite, and it must not be refused for its rounding.
    is_prior = (inv_temp == 0) & (divergence < (8 * np.finfo(w.dtype).eps) ** 2)
    penalty = over_inv_temp(jnp.where(is_prior, 0, divergence), inv_temp)
    worst, is_forbidden = candidates.signed(jnp.inf), other.if_present(~live, False)
    mean = row_sum(jnp.where(is_forbidden, worst, q * jnp.where(live, candidates.costs, 0)))
    value = jnp.where(tile.is_empty() | (mean == worst), worst, mean + candidates.signed(penalty))
    is_valid = (row_sum(other.weighted(jnp.ones((), q.dtype))) > 0) | tile.is_empty()
    return jnp.where(is_valid & (inv_temp >= 0), value, jnp.nan)


def _normalized_prior(tile: Tile) -> Array:
    return divide(tile.weighted(jnp.ones_like(tile.candidates.costs)), tile.total)


def _divergence_terms(q: Array, w: Array, log_w: Array) -> Array:
    """q·log(q/w) − q + w. These sum to the KL, and none is negative, so the sum cannot cancel."""
    close = jnp.abs(q - w) < w / 2
    # Where q is close to w, both parts use the same rounded q/w, whose error then cancels.
    r = divide(jnp.where(q > 0, q, 1), jnp.where(close, w, 1))
    log_ratio = log(r) - jnp.where(close | (q == 0), 0, log_w)
    return q * log_ratio - jnp.where(close, w * (r - 1), q - w)
