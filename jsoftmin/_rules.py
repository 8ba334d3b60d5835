"""The one conformal quantile: pooled or by group, marginal or confident, plain or weighted."""

import dataclasses
import math
import operator
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin import _checks
from jsoftmin._checks import Values
from jsoftmin._conformal import Level, check_count, check_level, rank_at
from jsoftmin._grouping import Grouping
from jsoftmin._selection import AxisName, across, axis_names, kth_among, order_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """Which guarantee to give. The arrays broadcast to the scores, but for `test_weight`."""

    level: Level
    groups: Array | None = None
    sample_weight: Array | None = None
    test_weight: Array | None = None
    num_groups: int | None = dataclasses.field(default=None, metadata={"static": True})
    axis_name: AxisName = dataclasses.field(default=None, metadata={"static": True})

    @property
    def is_pooled(self) -> bool:
        """Whether the answer is one unweighted order statistic of one array."""
        return self.groups is None and self.sample_weight is None and self.axis_name is None


class Quantile(NamedTuple):
    """A conformal quantile. Each field has one entry a group or test weight.

    Attributes:
      value: The score selected; +inf on a fallback, NaN for bad input.
      rank: Its rank k, or n + 1 on a fallback.
      num_instances: n.
      is_fallback: Whether the scores are too few, or weigh too little.
    """

    value: Array
    rank: Array
    num_instances: Array
    is_fallback: Array


def conformal_quantile(
    scores: Values,
    alpha: ArrayLike | Fraction,
    *,
    where: Values | None = None,
    confidence: ArrayLike | None = None,
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    test_weight: Values | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The score of conformal rank: a new exchangeable score is at most this, with chance ≥ 1 − α.

    Args:
      scores: The calibration scores. All axes are pooled.
      alpha: The miscoverage level, a scalar in (0, 1).
      where: A Boolean mask that broadcasts to `scores`. Masked scores do not count.
      confidence: As in `calibrate`.
      groups: As in `calibrate`.
      num_groups: As in `calibrate`.
      sample_weight: As in `calibrate`.
      test_weight: As in `calibrate`.
      axis_name: As in `calibrate`.

    Returns:
      The k-th smallest score; +inf if k > n; NaN if any score is NaN. Its gradient goes to the
      score selected.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(jsm.conformal_quantile(range(1, 20), 0.1))
      18.0
      >>> print(jsm.conformal_quantile(range(1, 9), 0.1))
      inf
      >>> print(jsm.conformal_quantile([1, 2, 3], 0.25, sample_weight=[6, 1, 1], test_weight=1))
      2.0
    """
    array = _checks.as_floats("scores", scores)
    rule = check_rule(
        array.shape, alpha, confidence, groups, num_groups, sample_weight, test_weight, axis_name
    )
    mask = _checks.check_mask(where, array.shape, "scores")
    return quantile(array, mask, rule).value.astype(array.dtype)


def check_rule(
    batch_shape: tuple[int, ...],
    alpha: Any,
    confidence: Any = None,
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    test_weight: Values | None = None,
    axis_name: AxisName = None,
) -> Rule:
    """Checks the arguments that choose a guarantee, and refuses those that together give none."""
    axis_name = check_pool(batch_shape, axis_name)
    rule = Rule(check_level(alpha, confidence), axis_name=axis_name)
    if (groups is None) != (num_groups is None):
        raise ValueError("groups and num_groups go together. Pass both, or neither.")
    if groups is not None:
        labels, num_groups = check_groups(groups, num_groups, batch_shape)
        rule = dataclasses.replace(rule, groups=labels, num_groups=num_groups)
    if sample_weight is None and test_weight is None:
        return rule
    if sample_weight is None or test_weight is None:
        raise ValueError(
            "sample_weight and test_weight go together: without the new instance's own weight the "
            "rule under-covers. Pass that weight, or an upper bound on it."
        )
    if confidence is not None:
        raise ValueError(
            "confidence cannot be combined with sample_weight: it rests on the calibration and "
            "test instances sharing one distribution. Drop one of them."
        )
    sample = _checks.as_real("sample_weight", sample_weight)
    test = _checks.as_real("test_weight", test_weight)
    _checks.check_broadcasts("sample_weight", sample.shape, batch_shape, "the batch shape")
    if num_groups is not None:
        _checks.check_broadcasts("test_weight", test.shape, (num_groups,), "one for each group")
    for name, array in (("sample_weight", sample), ("test_weight", test)):
        if not _checks.is_traced(array):
            known = np.asarray(array)
            _checks.require(name, known, (known >= 0) & (known < np.inf), "finite and non-negative")
    if not (_checks.is_traced(sample) or _checks.is_traced(test)):
        sample, test = _on_one_scale(np.asarray(sample, np.float64), np.asarray(test, np.float64))
    return dataclasses.replace(
        rule,
        sample_weight=_checks.as_floats("sample_weight", sample),
        test_weight=_checks.as_floats("test_weight", test),
    )


def check_pool(batch_shape: tuple[int, ...], axis_name: AxisName) -> AxisName:
    """Checks the mapped axes to pool over, and the number of instances in the pool."""
    axes = axis_names(axis_name)
    try:
        check_count(math.prod(batch_shape) * lax.axis_size(axes))
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map, vmap or pmap. "
            "Sharded arrays under plain jit need none."
        ) from None
    return axes or None


def check_groups(
    groups: Values, num_groups: Any, batch_shape: tuple[int, ...]
) -> tuple[Array, int]:
    """Checks the group labels of a batch."""
    try:
        num_groups = operator.index(num_groups)
    except TypeError:
        raise TypeError(f"num_groups must be a static integer, got {num_groups!r}.") from None
    if num_groups < 1:
        raise ValueError(f"num_groups must be at least 1, got {num_groups}.")
    labels = _checks.as_real("groups", groups)
    if labels.dtype.kind not in "biu":
        raise TypeError(f"groups must hold integers, got {labels.dtype}. Number the groups from 0.")
    _checks.check_broadcasts("groups", labels.shape, batch_shape, "the batch shape")
    if not _checks.is_traced(labels):
        known = np.asarray(labels)
        valid = np.asarray((known >= 0) & (known < num_groups))
        _checks.require("groups", known, valid, f"from 0 to num_groups - 1 = {num_groups - 1}")
    return labels.astype(np.int32), num_groups


def _on_one_scale(sample: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Brings likelihood ratios such as 1e-200 into float32's range. Others are left as they are."""
    largest = sample.max(initial=0)
    if largest == 0 or 1e-9 < largest < 1e9:
        return sample, test
    with np.errstate(over="ignore"):
        return sample / largest, np.minimum(test / largest, 1e30)


@jax.jit
def quantile(scores: Array, where: Array | None, rule: Rule) -> Quantile:
    """The conformal quantile of checked arguments, differentiable in the score selected."""
    test = rule.test_weight
    if test is not None and test.ndim and rule.groups is None:
        each = lax.map(
            lambda x: quantile(scores, where, dataclasses.replace(rule, test_weight=x)),
            test.ravel(),
        )
        shape = test.shape
        return jax.tree.map(lambda x: x.reshape(shape), each)

    scores = scores.astype(_checks.working_dtype(scores.dtype))
    counted = jnp.ones_like(scores, bool) if where is None else where | jnp.zeros_like(scores, bool)
    grouping = Grouping(counted, rule.groups, rule.num_groups, rule.axis_name)
    n = grouping.total(grouping.align(counted.astype(jnp.int32)))
    invalid = grouping.any(counted & jnp.isnan(scores)) | ~rule.level.is_valid | ~grouping.is_valid
    if rule.sample_weight is None or test is None:
        most = scores.size * lax.axis_size(grouping.axes)
        weight, needed = counted.astype(jnp.int32), rule.level.rank(n, most)
    else:
        sample = jnp.where(counted, rule.sample_weight.astype(scores.dtype), 0)
        sample, test = lax.stop_gradient((sample, test.astype(scores.dtype)))
        invalid |= grouping.any(~((sample >= 0) & (sample < jnp.inf))) | ~jnp.all(test >= 0)
        weight, needed = _weight_needed(grouping, sample, test, rule.level)

    keys, weight = grouping.align(order_key(lax.stop_gradient(scores))), grouping.align(weight)

    def weight_at_most(key: Array) -> Array:
        return grouping.total(jnp.where(keys <= grouping.lookup(key), weight, 0))

    value = kth_among(keys, weight_at_most, needed, scores.dtype, like=n)
    is_fallback = grouping.total(weight) < needed
    at_value = grouping.lookup(order_key(value))
    chosen = grouping.first((keys == at_value) & (weight > 0))
    selected = grouping.total(jnp.where(chosen, grouping.align(scores), 0))
    value = jnp.where(jnp.isfinite(value), selected, value)
    rank = needed if test is None else grouping.total((keys <= at_value).astype(jnp.int32))
    rank = jnp.where(is_fallback, n + 1, rank)
    return Quantile(jnp.where(invalid, jnp.nan, value), rank, n, is_fallback)


def _weight_needed(
    grouping: Grouping, sample: Array, test: Array, level: Level
) -> tuple[Array, Array]:
    """The weights on a safe scale, and (1 − α)·(Σ sample + test) on that scale, rounded up."""

    def are_multiples(unit: Array) -> Array:
        sample_is_not, test_is_not = (jnp.round(x / unit) * unit != x for x in (sample, test))
        return ~(grouping.any(sample_is_not) | jnp.any(test_is_not))

    # Whole multiples of one weight, as when all are equal, have an exact rank.
    least = jnp.minimum(
        *(jnp.min(jnp.where(x > 0, x, jnp.inf), initial=jnp.inf) for x in (sample, test))
    )
    least = across(lax.pmin, least, grouping.axes)
    unit = jnp.where(are_multiples(least), least, 1)
    counts = jnp.round(sample / unit)
    whole_total = grouping.total(grouping.align(counts)) + jnp.round(test / unit)
    is_whole = are_multiples(unit) & jnp.all(whole_total < 2**24)

    largest = across(lax.pmax, jnp.max(sample, initial=jnp.finfo(sample.dtype).tiny), grouping.axes)
    total = grouping.total(grouping.align(sample / largest)) + test / largest
    needed = total * level.coverage(sample.dtype) * (1 + 32 * jnp.finfo(sample.dtype).eps)
    needed = jnp.where(total > 0, needed, 1)
    exact = rank_at(jnp.where(is_whole, whole_total, 1).astype(jnp.int32) - 1, level.alpha_digits)
    return (
        jnp.where(is_whole, counts, sample / largest),
        jnp.where(is_whole, exact.astype(sample.dtype), needed),
    )
