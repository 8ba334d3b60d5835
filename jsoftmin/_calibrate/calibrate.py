"""Conformal calibration of the inverse temperature on an array of costs."""

from fractions import Fraction

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.elementary import divide
from jsoftmin._backend.mesh import Axes, AxisName, across, axis_names
from jsoftmin._base.checks import Axis, Values
from jsoftmin._calibrate.conclude import Calibration, conclude, from_quantile
from jsoftmin._calibrate.pruning import select_root
from jsoftmin._calibrate.scores import or_raise, oriented, shared_worst_case, threshold_scores
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._quantile.quantile import Quantile
from jsoftmin._quantile.rank import Level
from jsoftmin._quantile.rule import Rule, check_rule
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._threshold.goal import Goal, check_goal
from jsoftmin._threshold.implicit import as_root


def calibrate(
    costs: Values,
    tol: Values | None = None,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    rtol: Values | None = None,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
    confidence: ArrayLike | None = None,
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    test_weight: Values | None = None,
    episode_axis: int | None = None,
    axis_name: AxisName = None,
) -> Calibration:
    """The smallest λ whose error on a new instance is at most `tol` with chance at least 1 − α.

    λ* is the k-th smallest `threshold`, for k = `conformal_rank`. The guarantee needs the new
    instance to be exchangeable with these, and is an average over calibration sets. Arguments not
    listed below are those of `threshold`.

    Args:
      costs: The calibration instances, one slice along `axis` each. All other axes are pooled.
      tol: The tolerance τ > 0, in the units of the costs. A scalar, or one for each instance.
      alpha: The miscoverage level, in (0, 1). An array adds its axes in front of the result's.
      criterion: As in `threshold`. If it limits λ from above, λ* is the k-th *largest* threshold.
      confidence: The chance, such as 0.95, that this very calibration set gives coverage of at
        least 1 − α. It needs independent instances, or independent episodes and `episode_axis`.
      groups: Each instance's group, from 0. Each group gets its own λ and its own guarantee.
      num_groups: The number of groups, a static integer.
      sample_weight: Each instance's likelihood ratio, test over calibration, for covariate shift.
      test_weight: The new instance's ratio on the same scale, or an upper bound on it. An array
        gives one λ for each entry; with `groups` it has one entry a group.
      episode_axis: For correlated instances, such as the steps of episodes or the tokens of
        sequences, the axis of `costs` that runs over the episodes. The guarantee is then for a
        random instance of a new episode, and only the episodes need be exchangeable.
      axis_name: Inside `shard_map`, `vmap` or `pmap`, the mapped axis or axes to pool as well.
        Each shard must hold whole episodes. If their `test_weight` differs, the largest is used.

    Returns:
      A `Calibration`. Its `inv_temp` has the derivatives of the selected instance's threshold.

    Raises:
      ValueError: If an instance has a NaN or −inf cost. Under jit, `inv_temp` is NaN instead.

    References:
      For `confidence` and `groups`: Vovk (2012), *Conditional validity of inductive conformal
      predictors*. For `sample_weight`: Tibshirani, Barber, Candès and Ramdas (2019), *Conformal
      prediction under covariate shift*. For `episode_axis`: Lee, Barber and Willett (2023),
      *Distribution-free inference with hierarchical data*, and with `confidence`, Bates,
      Angelopoulos, Lei, Malik and Jordan (2021), *Distribution-free, risk-controlling prediction
      sets*.

    Examples:
      >>> import jsoftmin as jsm
      >>> result = jsm.calibrate([[0.0, gap / 50] for gap in range(1, 20)], tol=0.1)
      >>> print(f"{result.inv_temp:.2f} of {result.worst_case:.2f}, rank {result.rank}")
      5.74 of 6.93, rank 18
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, normalize)
    goal = check_goal(given, tol, rtol, criterion, normalize)
    options = confidence, groups, num_groups, sample_weight, test_weight, axis_name
    rule = check_rule(given.batch_shape, alpha, *options, given.check_episode_axis(episode_axis))
    result = _calibrate(given, goal, rule)
    or_raise(given, result.inv_temp)
    return result


@jax.jit
def _calibrate(given: Arguments, goal: Goal, rule: Rule) -> Calibration:
    if not rule.is_plain or given.costs.size == 0:
        return conclude(threshold_scores(given, goal), rule)
    candidates, criterion = given.candidates(), goal.criterion
    axes = axis_names(rule.pool.axis_name)
    worst = shared_worst_case(goal.worst_case(given), criterion.limits_above, axes)
    tol = goal.tolerance(candidates)
    found = _plain_quantile(criterion, candidates, tol, rule.level, worst, axes)
    return from_quantile(found, worst, criterion.limits_above)


def _plain_quantile(
    criterion: Criterion, candidates: Candidates, tol: Array, level: Level, worst: Array, axes: Axes
) -> Quantile:
    """`quantile` of the thresholds, which solves few of them and differentiates one."""
    highest = jnp.full_like(worst, jnp.inf) if criterion.limits_above else worst
    chosen, (value, rank, n) = select_root(criterion, candidates, tol, level, highest, axes)

    def chosen_row(x: Array) -> Array:
        row = jnp.sum(jnp.where(chosen, x, jnp.zeros((), x.dtype)), tuple(range(x.ndim - 1)))
        return across(lax.psum, row, axes).astype(x.dtype)

    root = jnp.where(value == jnp.finfo(value.dtype).max, jnp.inf, value)
    root = jnp.where(rank > n, 0, divide(1, root) if criterion.limits_above else root)
    row = jax.tree.map(chosen_row, candidates)
    root = as_root(criterion.value, row, chosen_row(tol), root[None])[0]
    root = jnp.where(jnp.isnan(value) | ~level.is_valid, jnp.nan, root)
    return Quantile(oriented(root, criterion.limits_above), rank, n, rank > n)
