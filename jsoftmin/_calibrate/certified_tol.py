"""The dual of calibration: the tolerance that a given inverse temperature certifies."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jsoftmin._backend.elementary import ratio
from jsoftmin._backend.mesh import AxisName, count
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._base.margins import noise
from jsoftmin._calibrate.conclude import Calibration, conclude
from jsoftmin._calibrate.scores import Scores, or_raise, oriented, with_counted
from jsoftmin._criteria import get_criterion
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._quantile.rule import Rule, check_rule
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.statistics import spread
from jsoftmin._threshold.goal import certain_inv_temp


@checks.refuses(rtol="the tolerance is its result. Pass relative=True to get an rtol")
def certified_tol(
    costs: Values,
    inv_temp: Values,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    relative: bool = False,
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
) -> Array:
    """The tolerance that a new instance meets at `inv_temp` with chance at least 1 − α.

    It is the error of conformal rank (Definition 6), rounded to the safe side, so the minimum of a
    new exchangeable instance lies within it of `softmin`. Choose λ without looking at these costs.
    The errors raised, and arguments not listed below, are those of `softmin` and `calibrate`.

    Args:
      relative: Give the `rtol` that holds, a share of each instance's spread, in place of `tol`.
      criterion: As in `threshold`. For ``"ess"`` and ``"entropy"`` the result is a floor.

    Returns:
      The tolerance, shaped as `calibrate` shapes λ*. With too few instances it is what holds for
      any costs: log(1/w_min)/λ for the error and the regret, log(1/w_min) for ``"kl"``, w_min
      for ``"ess"``, 0 for ``"entropy"``, and +inf with `relative`. A prior that varies by instance
      counts as w_min = 0, and such a λ as 0.

    Examples:
      >>> import jsoftmin as jsm
      >>> costs = [[0.0, gap / 50] for gap in range(1, 20)]
      >>> print(f"{jsm.certified_tol(costs, 5.74):.3f}")
      0.100
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, normalize)
    chosen = get_criterion(criterion, normalize, given.weights is not None)
    if relative and not chosen.is_cost_error:
        raise ValueError(f"criterion={criterion!r} has no cost units, so it cannot be relative.")
    options = confidence, groups, num_groups, sample_weight, test_weight, axis_name
    rule = check_rule(given.batch_shape, alpha, *options, given.check_episode_axis(episode_axis))
    result = certify(given, given.check_inv_temp(inv_temp), rule, chosen, bool(relative))
    return or_raise(given, result.inv_temp)


@functools.partial(jax.jit, static_argnums=(3, 4))
def certify(
    given: Arguments, inv_temp: Array, rule: Rule, criterion: Criterion, relative: bool = False
) -> Calibration:
    """`certified_tol` of checked arguments. The result's first two fields hold tolerances."""
    candidates = given.candidates()
    values = criterion.value(candidates, candidates.per_instance(inv_temp))
    worst = _worst_value(given, inv_temp.astype(values.dtype), criterion)
    if relative:
        size = spread(candidates)
        values = jnp.where((size == 0) & (values > 0), jnp.inf, ratio(values, size))
        worst = jnp.full_like(worst, jnp.inf)
    # Isolated minima have the same error but for rounding, so they would fail together.
    values *= 1 + oriented(noise(values.dtype), criterion.is_floor)
    result = conclude(Scores(*with_counted(candidates, values), worst, criterion.is_floor), rule)
    is_bad = count(~(inv_temp >= 0), rule.pool.axis_name) > 0
    return result._replace(inv_temp=jnp.where(is_bad, jnp.nan, result.inv_temp))


def _worst_value(given: Arguments, inv_temp: Array, criterion: Criterion) -> Array:
    """The tolerance that any future instance meets, whatever its costs and mask."""
    nats = certain_inv_temp(given, jnp.ones((), inv_temp.dtype))
    if given.varies_by_instance(inv_temp.shape):  # A new instance's own λ may be the worst one.
        inv_temp = jnp.full_like(nats, jnp.inf if criterion.limits_above else 0)
    return criterion.worst_value(nats, inv_temp.reshape(()))
