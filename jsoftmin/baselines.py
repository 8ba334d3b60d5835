"""The rules that the paper compares for choosing one inverse temperature (section 6.2).

Every function takes `axis`, a prior, `where` and `maximize` as `jsoftmin.softmin` does. As in
`jsoftmin.calibrate`, all other axes are pooled, instances with no finite candidate are left out,
and a NaN or −inf cost raises `ValueError`, or gives NaN under jit.

A `grid` is a 1-D array of inverse temperatures in any order. With one, a rule gives the smallest
grid value that satisfies it, or +inf if none does, and has no derivative. Without one it is solved
exactly, on the safe side, with implicit derivatives.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.mesh import by_label
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._calibrate.certified_tol import certify
from jsoftmin._calibrate.conclude import conclude
from jsoftmin._calibrate.mean import mean_value, solve_mean
from jsoftmin._calibrate.scores import or_raise, threshold_scores
from jsoftmin._criteria.error import ERROR
from jsoftmin._quantile.pool import Pool, Sample, check_pool
from jsoftmin._quantile.rank import Level, check_alpha
from jsoftmin._quantile.rule import Rule
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._threshold.goal import Goal, certain_inv_temp

__all__ = ["calibration_curve", "global_fixed", "grid_conformal", "mean_risk", "worst_case"]


def worst_case(
    costs: Values,
    tol: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> Array:
    """WorstCase: log(1/w_min)/τ, which meets the tolerance on any future instance.

    It reads the length of `axis` and the prior, and neither the costs nor the mask. It is +inf if
    `weights` or `tol` vary by instance, since the next instance's are then unknown.

    Examples:
      >>> from jsoftmin import baselines
      >>> print(f"{baselines.worst_case([[0.0, 0.1], [0.0, 1.0]], 0.1):.3f}")
      6.932
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize)
    return _worst_case(given, given.check_tol(tol))


def mean_risk(
    costs: Values,
    tol: Values,
    *,
    grid: Values | None = None,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> Array:
    """MeanRisk: the smallest λ at which the mean error of these instances is at most τ.

    It is `jsoftmin.mean_threshold`, and promises nothing about the next instance. If `tol` varies
    by instance, τ is its mean. With no instance left, the result is `worst_case`.

    Examples:
      >>> from jsoftmin import baselines
      >>> print(f"{baselines.mean_risk([[0.0, 0.1], [0.0, 1.0]], 0.1):.3f}")
      4.379
      >>> print(baselines.mean_risk([[0.0, 0.1], [0.0, 1.0]], 0.1, grid=range(10)))
      5.0
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize)
    points = None if grid is None else _check_grid(given, "grid", grid)
    pool = check_pool(given.batch_shape)
    return or_raise(given, _mean_risk(given, given.check_tol(tol), pool, points))


def global_fixed(
    costs: Values,
    tol: Values,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    groups: Values,
    num_groups: int,
    grid: Values | None = None,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> Array:
    """GlobalFixed: the plain mean of each group's conformal λ. It has no coverage guarantee.

    Args:
      groups: Each instance's group, an integer from 0 to ``num_groups - 1``.
      num_groups: The number of groups, a static integer. One with too few instances for `alpha`,
        or none, contributes `worst_case`.
      grid: If given, each group's λ is that of `grid_conformal`. Their mean may lie off the grid.

    Examples:
      >>> from jsoftmin import baselines
      >>> costs, groups = [[0.0, 0.1], [0.0, 1.0]], [0, 1]
      >>> print(f"{baselines.global_fixed(costs, 0.1, 0.5, groups=groups, num_groups=2):.3f}")
      3.461
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize)
    rule = _check_rule(given, alpha, groups, num_groups)
    points = None if grid is None else _check_grid(given, "grid", grid)
    return or_raise(given, _global_fixed(given, given.check_tol(tol), rule, points))


def grid_conformal(
    costs: Values,
    tol: Values,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    grid: Values,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> Array:
    """ProposedConf as the paper runs it: the smallest grid value with q̂(λ) ≤ τ (Definition 7).

    By Lemma 3 it is `calibrate` rounded up to the grid, fallback included. Since q̂ never rises
    (Lemma 2), a grid of m values takes about log₂ m passes over the costs.

    Examples:
      >>> from jsoftmin import baselines
      >>> costs = [[0.0, gap / 50] for gap in range(1, 20)]
      >>> print(baselines.grid_conformal(costs, 0.1, grid=range(10)))
      6.0
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize)
    points, rule = _check_grid(given, "grid", grid), _check_rule(given, alpha)
    return or_raise(given, _grid_conformal(given, given.check_tol(tol), rule, points))


def calibration_curve(
    costs: Values,
    inv_temps: Values,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> Array:
    """q̂(λ), the error of conformal rank (Definition 6), for each entry of the 1-D `inv_temps`.

    Each entry is `jsoftmin.certified_tol`, so with too few instances it is log(1/w_min)/λ. One λ is
    evaluated at a time, so the memory does not grow with their number, for gradients either.

    Examples:
      >>> from jsoftmin import baselines
      >>> costs = [[0.0, gap / 50] for gap in range(1, 20)]
      >>> print(*(f"{q:.3f}" for q in baselines.calibration_curve(costs, [0.0, 5.74, 100.0])))
      0.180 0.100 0.007
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize)
    points = _check_grid(given, "inv_temps", inv_temps)
    return or_raise(given, _calibration_curve(given, points, _check_rule(given, alpha)))


def _check_rule(given: Arguments, alpha: ArrayLike | Fraction, *groups: Any) -> Rule:
    return Rule(Level(check_alpha(alpha), None), check_pool(given.batch_shape, *groups))


def _check_grid(given: Arguments, name: str, grid: Values) -> Array:
    array = checks.as_real(name, grid)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"{name} must be a 1-D array of inverse temperatures, got shape {array.shape}. "
            "Give at least one, as in jnp.linspace(1, 100, 500)."
        )
    checks.require_if_concrete(name, array, lambda x: x >= 0, checks.INV_TEMP_RULE)
    with np.errstate(over="ignore"):
        return array.astype(checks.working_dtype(given.costs.dtype))


_worst_case = jax.jit(certain_inv_temp)


def _errors(candidates: Candidates, inv_temp: Array) -> Array:
    return ERROR.value(candidates, candidates.per_instance(inv_temp))


def _is_valid(candidates: Candidates, tol: Array) -> Array:
    errors = _errors(lax.stop_gradient(candidates), jnp.array(jnp.inf))
    return ~jnp.any(jnp.isnan(errors)) & jnp.all(tol > 0)


def _first_on_grid(grid: Array, meets: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """The smallest grid values at which some rules hold, if each holds at all larger ones."""
    grid = lax.stop_gradient(grid)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) // 2
        holds = (middle == high) | meets(points[middle])
        return jnp.where(holds, low, middle + 1), jnp.where(holds, middle, high)

    points = jnp.append(jnp.sort(grid), jnp.inf)
    bracket = jnp.zeros(shape, jnp.int32), jnp.full(shape, len(grid), jnp.int32)
    _, first = lax.fori_loop(0, len(grid).bit_length(), halve, bracket)
    return jnp.where(jnp.all(grid >= 0), points[first], jnp.nan)


@jax.jit
def _mean_risk(given: Arguments, tol: Array, pool: Pool, grid: Array | None) -> Array:
    candidates, worst = given.candidates(), _worst_case(given, tol)
    sample, valid = Sample(pool, candidates.counted()), _is_valid(candidates, tol)
    has_data = sample.size > 0
    if tol.ndim:
        tol = jnp.where(has_data, sample.mean(candidates.per_instance(tol)), 1)
    tol = tol.astype(candidates.costs.dtype)
    fixed, limit = lax.stop_gradient((candidates, tol))

    def meets(x: Array) -> Array:
        return jnp.where(has_data, mean_value(ERROR, fixed, x)[0] <= limit, x >= worst)

    if grid is None:
        result = jnp.where(has_data, solve_mean(given, Goal(tol, None, ERROR), pool), worst)
    else:
        result = _first_on_grid(grid, meets, ())
    return jnp.where(valid, result, jnp.nan)


@jax.jit
def _global_fixed(given: Arguments, tol: Array, rule: Rule, grid: Array | None) -> Array:
    if grid is None:
        return conclude(threshold_scores(given, Goal(tol, None, ERROR)), rule).inv_temp.mean()
    return _grid_conformal(given, tol, rule, grid).mean()


@jax.jit
def _grid_conformal(given: Arguments, tol: Array, rule: Rule, grid: Array) -> Array:
    """Each pass over the costs serves every group, at its own λ."""
    given, tol = lax.stop_gradient((given, tol))
    candidates, worst, groups = given.candidates(), _worst_case(given, tol), rule.pool.groups
    sample = Sample(rule.pool, candidates.counted()[..., 0])
    rank = rule.level.rank(sample.size, sample.counted.size)

    def meets(x: Array) -> Array:
        errors = _errors(candidates, x if groups is None else by_label(x, groups))
        within = (errors <= candidates.per_instance(tol))[..., 0].astype(jnp.int32)
        return jnp.where(rank > sample.size, x >= worst, sample.total(sample.align(within)) >= rank)

    valid = _is_valid(candidates, tol) & rule.level.is_valid & sample.is_valid
    return jnp.where(valid, _first_on_grid(grid, meets, rank.shape), jnp.nan)


@jax.jit
def _calibration_curve(given: Arguments, inv_temps: Array, rule: Rule) -> Array:
    at = functools.partial(certify, given, rule=rule, criterion=ERROR)
    return lax.map(jax.checkpoint(at), inv_temps).inv_temp
