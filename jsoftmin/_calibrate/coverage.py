"""The share of instances that a given inverse temperature covers."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.mesh import AxisName
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._calibrate.scores import with_counted
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._quantile.pool import Pool, Sample, check_pool
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._threshold.goal import Goal, check_goal

MEASURES_ONLY = "it measures these instances, and promises nothing about others. Use calibrate"


@checks.refuses(confidence=MEASURES_ONLY)
def coverage(
    costs: Values,
    inv_temp: Values,
    tol: Values | None = None,
    *,
    rtol: Values | None = None,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The share of instances whose error at `inv_temp` is at most `tol`.

    The arguments are those of `softmin` and `calibrate`. With `groups` there is one share a group,
    and with `sample_weight` it is a share of the weight. Instances with no finite candidate are
    left out. The result is NaN if none is left, or if any is bad.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(jsm.coverage([[0.0, 0.1], [0.0, 1.0]], 2.0, tol=0.1))
      0.5
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, normalize)
    pool = check_pool(given.batch_shape, groups, num_groups, sample_weight, axis_name)
    goal = check_goal(given, tol, rtol, criterion, normalize)
    return _coverage(given, given.check_inv_temp(inv_temp), goal, pool)


@jax.jit
def _coverage(given: Arguments, inv_temp: Array, goal: Goal, pool: Pool) -> Array:
    measured = measure(*lax.stop_gradient((given.candidates(), inv_temp, goal)))
    return share_covered(goal.criterion, *measured, pool)


def measure(candidates: Candidates, inv_temp: Array, goal: Goal) -> tuple[Array, Array, Array]:
    """Each instance's tolerance, its value of the criterion, and whether it counts."""
    value = goal.criterion.value(candidates, candidates.per_instance(inv_temp))
    tol = goal.tolerance(candidates) + jnp.zeros_like(value)
    return tol[..., 0], *with_counted(candidates, jnp.where(jnp.isnan(tol), jnp.nan, value))


def share_covered(
    criterion: Criterion, tol: Array, value: Array, counted: Array, pool: Pool
) -> Array:
    """The coverage, from the results of `measure`."""
    sample = Sample(pool, counted)
    share = sample.share(criterion.is_met(value, tol), value.dtype)
    return jnp.where(sample.is_valid & ~sample.any(jnp.isnan(value)), share, jnp.nan)
