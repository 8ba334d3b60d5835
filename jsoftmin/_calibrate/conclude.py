"""The one step from scores and a rule to a result, whatever the source of the instances."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jsoftmin._base.export import exportable
from jsoftmin._calibrate.scores import Scores, oriented
from jsoftmin._quantile.quantile import Quantile, quantile
from jsoftmin._quantile.rule import Rule


@exportable
class Calibration(NamedTuple):
    """The result of `calibrate`, a pytree.

    With groups, or an array of α or of test weights, all but `worst_case` have one entry for each.

    Attributes:
      inv_temp: The calibrated inverse temperature λ*.
      worst_case: log(1/w_min)/tol, which meets the tolerance whatever the costs. It is +inf with
        `rtol` or if `weights` or `tol` vary by instance, and 0 for the criteria that limit λ from
        above, which an instance with too few finite costs may fail even there.
      rank: The conformal rank k.
      num_instances: n, which leaves out instances with no finite candidate.
      is_fallback: Whether `inv_temp` is `worst_case` for want of anything better: k > n, or too
        many instances meet the tolerance at no λ > 0.
    """

    inv_temp: Array
    worst_case: Array
    rank: Array
    num_instances: Array
    is_fallback: Array

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!s}" for name, value in self._asdict().items())
        return f"Calibration({fields})"


def conclude(scores: Scores, rule: Rule) -> Calibration:
    """The conformal quantile of the scores, on their safe side and within their worst case."""
    found = quantile(oriented(scores.values, scores.lower_is_safer), scores.counted, rule)
    worst = scores.worst_across(rule.pool.axis_name)
    return from_quantile(found, worst, scores.lower_is_safer)


def from_quantile(found: Quantile, worst: Array, lower_is_safer: bool) -> Calibration:
    """The end of `conclude`, for a source that finds the quantile of `oriented` scores faster."""
    # Both bounds hold, and they may have been rounded differently.
    use_worst = found.is_fallback | (found.value > oriented(worst, lower_is_safer))
    value = jnp.where(use_worst, worst, oriented(found.value, lower_is_safer))
    value = jnp.where(jnp.isnan(found.value), jnp.nan, value)
    is_fallback = found.is_fallback | ((value == 0) & lower_is_safer)
    return Calibration(value, worst, found.rank, found.num_instances, is_fallback)
