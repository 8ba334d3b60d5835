"""An inverse temperature that depends on the context, through a fitted scale."""

from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jsoftmin._backend.elementary import divide
from jsoftmin._backend.mesh import AxisName, by_label
from jsoftmin._base import checks
from jsoftmin._base.arrays import is_positive_and_finite, with_rank
from jsoftmin._base.checks import Axis, Values
from jsoftmin._base.export import exportable
from jsoftmin._calibrate.conclude import conclude
from jsoftmin._calibrate.scores import Scores, or_raise, threshold_scores
from jsoftmin._quantile.pool import check_labels
from jsoftmin._quantile.rule import Rule, check_rule
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._threshold.goal import Goal, check_goal

_ROUNDING = 4  # In units of the type's epsilon. It covers Λ/s, and the product that undoes it.


@exportable
class ScaledCalibration(NamedTuple):
    """The result of `calibrate_scaled`, a pytree. Its other fields are those of `Calibration`.

    Attributes:
      factor: q, the conformal quantile of Λ/scale. It has one entry for each α, and within
        that for each group or test weight.
      is_fallback: Whether k > n, so that λ is `worst_case` at every scale.
      limits_above: Whether λ must be small enough, as for ``"kl"``.
    """

    factor: Array
    worst_case: Array
    rank: Array
    num_instances: Array
    is_fallback: Array
    limits_above: Array

    def inv_temp(self, scale: Values, groups: Values | None = None) -> Array:
        """λ = q·scale for new instances, on the safe side and no further than the worst case.

        Args:
          scale: Their scales. Without `groups`, it broadcasts with `factor`.
          groups: Their groups, if the calibration had groups.
        """
        array, result = _check_scale(scale, self.factor.dtype), self
        if groups is not None:
            if not self.factor.ndim:
                raise ValueError("groups was given, but this calibration had none. Drop it.")
            labels = check_labels(groups, self.factor.shape[-1])
            result = self._replace(factor=by_label(jnp.asarray(self.factor), labels))
        try:
            np.broadcast_shapes(array.shape, result.factor.shape)
        except ValueError:
            raise ValueError(
                f"scale has shape {array.shape}, which does not broadcast with that of "
                f"test_weight or groups, {result.factor.shape}. Give one scale for each, or pass "
                "each new instance's group as `groups`."
            ) from None
        return _inv_temp(result, array)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!s}" for name, value in self._asdict().items())
        return f"ScaledCalibration({fields})"


def calibrate_scaled(
    costs: Values,
    tol: Values | None = None,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    scale: Values,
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
) -> ScaledCalibration:
    """Calibrates λ(x) = min(q·s(x), B), where q is the conformal quantile of Λ/s.

    It has the coverage of `calibrate`, averaged over contexts, however poor the scale s. The nearer
    s is to a multiple of the `threshold` Λ, the less λ overshoots. If the criterion limits λ from
    above, q is the k-th *largest* ratio, and there is no cap. The errors raised, and arguments not
    listed below, are those of `calibrate`.

    Args:
      scale: s(x) > 0 for each instance, from a model fitted on *other* instances.

    Returns:
      A `ScaledCalibration`, whose method ``inv_temp(scale)`` gives λ for new instances.

    References:
      Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018), *Distribution-free predictive
      inference for regression*, on locally weighted scores.

    Examples:
      >>> import jsoftmin as jsm
      >>> gaps = [gap / 50 for gap in range(1, 20)]
      >>> result = jsm.calibrate_scaled([[0.0, gap] for gap in gaps], tol=0.1, scale=gaps)
      >>> print(*(f"{x:.2f}" for x in result.inv_temp([0.1, 0.3, 9.0])))
      1.62 4.85 6.93
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, normalize)
    goal = check_goal(given, tol, rtol, criterion, normalize)
    options = confidence, groups, num_groups, sample_weight, test_weight, axis_name
    rule = check_rule(given.batch_shape, alpha, *options, given.check_episode_axis(episode_axis))
    array = _check_scale(scale, checks.working_dtype(given.costs.dtype))
    checks.check_broadcasts("scale", array.shape, given.batch_shape, "the batch shape")
    result = _calibrate_scaled(given, goal, rule, array)
    or_raise(given, result.factor)
    return result


def _check_scale(scale: Values, dtype: DTypeLike) -> Any:
    array, limits = checks.as_real("scale", scale), jnp.finfo(dtype)
    rule = f"positive and finite in {limits.dtype}"
    checks.require_if_concrete(
        "scale", array, lambda x: (x >= limits.tiny) & (x <= limits.max), rule
    )
    return array.astype(dtype)


def _in_range(x: Array, limits_above: Array | bool) -> Array:
    """Moves a positive result that overflowed or underflowed to the safe side."""
    limits = jnp.finfo(x.dtype)
    smaller = jnp.where(x < limits.tiny, 0, jnp.minimum(x, limits.max))
    return jnp.where(limits_above, smaller, jnp.maximum(x, limits.tiny))


@jax.jit
def _calibrate_scaled(given: Arguments, goal: Goal, rule: Rule, scale: Array) -> ScaledCalibration:
    scores = threshold_scores(given, goal)
    above, scale = scores.lower_is_safer, with_rank(scale, scores.values.ndim)
    is_valid, is_ordinary = is_positive_and_finite(scale), is_positive_and_finite(scores.values)
    ratios = divide(jnp.where(is_ordinary, scores.values, 1), jnp.where(is_valid, scale, 1))
    ratios = jnp.where(is_ordinary, _in_range(ratios, above), scores.values)
    any_scale = jnp.full_like(scores.worst_case, 0 if above else jnp.inf)
    scaled = Scores(jnp.where(is_valid, ratios, jnp.nan), scores.counted, any_scale, above)
    factor, _, *counts = conclude(scaled, rule)
    worst = scores.worst_across(rule.pool.axis_name)
    return ScaledCalibration._make([factor, worst, *counts, jnp.array(above)])


@jax.jit
def _inv_temp(result: ScaledCalibration, scale: Array) -> Array:
    factor, worst = result.factor, result.worst_case
    is_ordinary = is_positive_and_finite(factor)
    margin = jnp.where(result.limits_above, -_ROUNDING, _ROUNDING) * jnp.finfo(scale.dtype).eps
    product = jnp.where(is_ordinary, factor, 1) * (1 + margin) * scale
    product = jnp.where(is_ordinary, _in_range(product, result.limits_above), factor)
    capped = jnp.where(~result.limits_above & (product > worst), worst, product)
    return jnp.where(is_positive_and_finite(scale), capped, jnp.nan)
