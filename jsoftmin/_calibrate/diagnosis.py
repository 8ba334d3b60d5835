"""A summary of what one inverse temperature does to given costs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.mesh import AxisName
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._base.export import exportable
from jsoftmin._calibrate.coverage import MEASURES_ONLY, measure, share_covered
from jsoftmin._calibrate.scores import oriented, threshold_scores
from jsoftmin._criteria.ess import ESS
from jsoftmin._quantile.pool import Pool, Sample, check_pool
from jsoftmin._quantile.quantile import quantile
from jsoftmin._quantile.rank import Level, check_level
from jsoftmin._quantile.rule import Rule
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._threshold.goal import Goal, check_goal

_TAILS = (0.5, 0.1, 0.01)


@exportable
class Diagnosis(NamedTuple):
    """The result of `diagnose`, a pytree. Each field is a scalar, or has one entry a group.

    Attributes:
      coverage: The share of instances that meet the tolerance.
      error_q50: The error that half of the instances meet. Under another criterion, the four error
        fields hold that criterion's value, and for a floor such as ``"ess"`` smaller is worse.
      error_q90: The error that 90% meet.
      error_q99: The error that 99% meet.
      error_worst: The error that all meet.
      worst_case_ratio: The mean λ over `Calibration.worst_case`. Near 1, calibration saves nothing.
        It is 0 if the worst case is +inf, and +inf if that is 0, unless λ equals it.
      zero_share: The share of thresholds that are 0. Near 1, the tolerance is too loose to tell the
        candidates apart.
      relative_ess: The mean effective sample size 1/Σ(p²/w), as a share of the candidates.
      num_instances: n, which leaves out instances with no finite candidate.
    """

    coverage: Array
    error_q50: Array
    error_q90: Array
    error_q99: Array
    error_worst: Array
    worst_case_ratio: Array
    zero_share: Array
    relative_ess: Array
    num_instances: Array

    def __repr__(self) -> str:
        lines = (f"  {name}={_rounded(value)},\n" for name, value in self._asdict().items())
        return f"Diagnosis(\n{''.join(lines)})"


@checks.refuses(confidence=MEASURES_ONLY)
def diagnose(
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
) -> Diagnosis:
    """Describes how `inv_temp` fares on these costs. It guarantees nothing about other costs.

    The arguments are those of `coverage`. Instances with no finite candidate are left out. If none
    is left, or if any is bad, all but `num_instances` are NaN. No field has a derivative.

    Examples:
      >>> import jsoftmin as jsm
      >>> report = jsm.diagnose([[0.0, 0.1], [0.0, 1.0]], 2.0, tol=0.1)
      >>> print(report.coverage, report.zero_share, f"{report.error_worst:.3f}")
      0.5 0.5 0.283
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, normalize)
    goal = check_goal(given, tol, rtol, criterion, normalize)
    pool = check_pool(given.batch_shape, groups, num_groups, sample_weight, axis_name)
    return _diagnose(given, given.check_inv_temp(inv_temp), goal, pool)


@jax.jit
def _diagnose(given: Arguments, inv_temp: Array, goal: Goal, pool: Pool) -> Diagnosis:
    given, inv_temp, goal = lax.stop_gradient((given, inv_temp, goal))
    candidates, criterion = given.candidates(), goal.criterion
    tol, values, counted = measure(candidates, inv_temp, goal)
    covered, sample = share_covered(criterion, tol, values, counted, pool), Sample(pool, counted)

    losses = oriented(values, criterion.is_floor)
    largest = -sample.least(sample.align(jnp.where(sample.weight > 0, -losses, jnp.inf)), jnp.inf)

    def empirical_quantile(level: Level) -> Array:
        # It is the conformal one for a new instance of weight 0.
        found = quantile(losses, counted, Rule(level, pool, jnp.zeros((), losses.dtype)))
        return jnp.minimum(found.value, largest)

    quantiles = *check_level(_TAILS).each(empirical_quantile), largest

    scores, inv_temp = threshold_scores(given, goal), candidates.per_instance(inv_temp)
    worst = scores.worst_across(pool.axis_name)
    ratio = jnp.where(inv_temp == worst, 1, inv_temp / worst)[..., 0]
    fields = (
        *(oriented(x, criterion.is_floor) for x in quantiles),
        ratio.reshape(()) if ratio.size == 1 and not pool.axis_name else sample.mean(ratio),
        sample.share(scores.values == 0, values.dtype),
        sample.mean(ESS.value(candidates, inv_temp)[..., 0]),
    )
    return Diagnosis._make(
        [covered, *(jnp.where(jnp.isnan(covered), jnp.nan, x) for x in fields), sample.size]
    )


def _rounded(value: object) -> str:
    if checks.is_traced(value) or not isinstance(value, jax.Array | np.ndarray | np.generic):
        return str(value)
    return np.array2string(np.asarray(value), formatter={"float_kind": "{:.3g}".format})
