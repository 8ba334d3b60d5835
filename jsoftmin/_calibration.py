"""Conformal calibration of the inverse temperature, and its coverage."""

import functools
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._arguments import Arguments, check_arguments
from jsoftmin._candidates import Candidates
from jsoftmin._checks import Values
from jsoftmin._conformal import Level
from jsoftmin._criteria import Criterion
from jsoftmin._goal import Goal, check_goal
from jsoftmin._order_statistic import select_threshold
from jsoftmin._rules import Quantile, Rule, check_pool, check_rule, quantile
from jsoftmin._sample import counted_instances, or_raise
from jsoftmin._selection import AxisName, axis_names, count
from jsoftmin._threshold import as_root, solve_batch


class Calibration(NamedTuple):
    """The result of `calibrate`, a pytree.

    With groups or several test weights, all but `worst_case` have one entry for each.

    Attributes:
      inv_temp: The calibrated inverse temperature λ*.
      worst_case: log(1/w_min)/tol, which meets the tolerance whatever the costs. It is +inf with
        `rtol` or if `weights` or `tol` vary by instance, and 0 for ``"kl"`` and ``"ess"``.
      rank: The conformal rank k.
      num_instances: n, which leaves out instances with no finite candidate.
      is_fallback: Whether k > n, so that `inv_temp` is `worst_case`.
    """

    inv_temp: Array
    worst_case: Array
    rank: Array
    num_instances: Array
    is_fallback: Array

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!s}" for name, value in self._asdict().items())
        return f"Calibration({fields})"


jax.export.register_namedtuple_serialization(Calibration, serialized_name="jsoftmin.Calibration")


def calibrate(
    costs: Values,
    tol: Values | None = None,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    rtol: Values | None = None,
    axis: int = -1,
    weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
    confidence: ArrayLike | None = None,
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    test_weight: Values | None = None,
    axis_name: AxisName = None,
) -> Calibration:
    """The smallest λ whose error on a new instance is at most `tol` with chance at least 1 − α.

    λ* is the k-th smallest `threshold`, for k = `conformal_rank`. The guarantee needs the new
    instance to be exchangeable with these, and is an average over calibration sets.

    Args:
      costs: The calibration instances, one slice along `axis` each. All other axes are pooled.
      tol: The tolerance τ > 0, in the units of the costs. A scalar, or one for each instance.
      alpha: The miscoverage level, a scalar in (0, 1).
      rtol: As in `threshold`.
      axis: As in `softmin`.
      weights: As in `softmin`.
      where: As in `softmin`.
      maximize: As in `softmin`.
      criterion: As in `threshold`. For ``"kl"`` and ``"ess"``, λ* is the k-th *largest* threshold.
      normalize: As in `softmin`.
      confidence: The chance, such as 0.95, that this very calibration set gives coverage of at
        least 1 − α. It needs independent instances.
      groups: Each instance's group, from 0. Each group gets its own λ and its own guarantee.
      num_groups: The number of groups, a static integer.
      sample_weight: Each instance's likelihood ratio, test over calibration, for covariate shift.
      test_weight: The new instance's ratio on the same scale, or an upper bound on it. An array
        gives one λ for each entry; with `groups` it has one entry a group.
      axis_name: Inside `shard_map`, `vmap` or `pmap`, the mapped axis or axes to pool as well.

    Returns:
      A `Calibration`. Its `inv_temp` has the derivatives of the selected instance's threshold.

    Raises:
      ValueError: If an instance has a NaN or −inf cost. Under jit, `inv_temp` is NaN instead.

    Examples:
      >>> import jsoftmin as jsm
      >>> result = jsm.calibrate([[0.0, gap / 50] for gap in range(1, 20)], tol=0.1)
      >>> print(f"{result.inv_temp:.2f} of {result.worst_case:.2f}, rank {result.rank}")
      5.74 of 6.93, rank 18
    """
    given = check_arguments(costs, axis, weights, where, maximize, normalize)
    goal = check_goal(given, tol, rtol, criterion, normalize)
    rule = check_rule(
        given.batch_shape,
        alpha,
        confidence,
        groups,
        num_groups,
        sample_weight,
        test_weight,
        axis_name,
    )
    result = _calibrate(given, goal, rule)
    or_raise(given, result.inv_temp)
    return result


def coverage(
    costs: Values,
    inv_temp: Values,
    tol: Values | None = None,
    *,
    rtol: Values | None = None,
    axis: int = -1,
    weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
    axis_name: AxisName = None,
) -> Array:
    """The share of instances whose error at `inv_temp` is at most `tol`.

    The arguments are those of `softmin` and `calibrate`. Instances with no finite candidate are
    left out. The result is NaN if none is left, or if any is bad.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(jsm.coverage([[0.0, 0.1], [0.0, 1.0]], 2.0, tol=0.1))
      0.5
    """
    given = check_arguments(costs, axis, weights, where, maximize, normalize)
    axis_name = check_pool(given.batch_shape, axis_name)
    goal = check_goal(given, tol, rtol, criterion, normalize)
    return _coverage(given, given.check_inv_temp(inv_temp), goal, axis_name)


@jax.jit
def _calibrate(given: Arguments, goal: Goal, rule: Rule) -> Calibration:
    candidates, criterion, worst = given.candidates(), goal.criterion, goal.worst_case(given)
    tol = goal.tolerance(candidates)
    if rule.is_pooled and candidates.costs.size != 0:
        found = _pooled(criterion, candidates, tol, rule.level, worst)
    else:
        scores = criterion.as_score(solve_batch(criterion, candidates, tol))[..., 0]
        counted = counted_instances(candidates)[..., 0] | jnp.isnan(scores)
        found = quantile(scores, counted, rule)
    return conclude(criterion, found, worst, rule.axis_name)


def conclude(
    criterion: Criterion, found: Quantile, worst: Array, axis_name: AxisName = None
) -> Calibration:
    """From the quantile of the thresholds, as scores, and the worst case."""
    worst = _shared(worst, axis_name)
    # Both bounds hold, and they may have been rounded differently.
    use_worst = found.is_fallback | (found.value > criterion.as_score(worst))
    inv_temp = jnp.where(use_worst, worst, criterion.as_score(found.value))
    inv_temp = jnp.where(jnp.isnan(found.value), jnp.nan, inv_temp)
    return Calibration(inv_temp, worst, found.rank, found.num_instances, found.is_fallback)


def _shared(worst: Array, axis_name: AxisName) -> Array:
    """The worst case on every shard. It is +inf if their tolerances or priors differ."""
    axes, fixed = axis_names(axis_name), lax.stop_gradient(worst)
    if not axes:
        return worst
    first = lax.psum(jnp.where(lax.axis_index(axes) == 0, worst, 0), axes)
    return jnp.where(lax.pmin(fixed, axes) < lax.pmax(fixed, axes), jnp.inf, first)


def _pooled(
    criterion: Criterion, candidates: Candidates, tol: Array, level: Level, worst: Array
) -> Quantile:
    """`quantile` of the thresholds, which solves few of them and differentiates one."""
    score, rank, n, chosen = select_threshold(criterion, candidates, tol, level, worst)

    def chosen_row(x: Array) -> Array:
        row = jnp.where(chosen, x, jnp.zeros((), x.dtype))
        return (jnp.any if x.dtype == bool else jnp.sum)(row, tuple(range(x.ndim - 1)))

    root = criterion.as_score(score)
    root = jnp.where(rank > n, 0, jnp.where(root == jnp.finfo(root.dtype).max, jnp.inf, root))
    root = as_root(criterion, jax.tree.map(chosen_row, candidates), chosen_row(tol), root[None])[0]
    invalid = jnp.isnan(score) | ~level.is_valid
    return Quantile(jnp.where(invalid, jnp.nan, criterion.as_score(root)), rank, n, rank > n)


@functools.partial(jax.jit, static_argnums=3)
def _coverage(given: Arguments, inv_temp: Array, goal: Goal, axis_name: AxisName) -> Array:
    judged = judge(*lax.stop_gradient((given.candidates(), inv_temp, goal)))
    return share_covered(goal.criterion, *judged, axis_name)


def judge(candidates: Candidates, inv_temp: Array, goal: Goal) -> tuple[Array, Array, Array]:
    """Each instance's value of the criterion, its tolerance, and whether it counts."""
    value = goal.criterion.value(candidates, candidates.per_instance(inv_temp))
    return value, goal.tolerance(candidates) + jnp.zeros_like(value), counted_instances(candidates)


def share_covered(
    criterion: Criterion, value: Array, tol: Array, counted: Array, axis_name: AxisName
) -> Array:
    """The coverage, from the results of `judge`."""
    met = count(counted & criterion.is_met(value, tol), axis_name)
    share = met.astype(value.dtype) / count(counted, axis_name).astype(value.dtype)
    return jnp.where(count(jnp.isnan(value) | jnp.isnan(tol), axis_name) > 0, jnp.nan, share)
