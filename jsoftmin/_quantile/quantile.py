"""The one conformal quantile: pooled or by group, marginal or confident, plain or weighted."""

import dataclasses
import functools
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.elementary import divide
from jsoftmin._backend.mesh import AxisName, across
from jsoftmin._backend.selection import kth_among, order_key
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._quantile.episodes import episode_weights
from jsoftmin._quantile.pool import Sample
from jsoftmin._quantile.rank import Level, rank_at
from jsoftmin._quantile.rule import Rule, check_rule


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
    episode_axis: int | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The score of conformal rank: a new exchangeable score is at most this, with chance ≥ 1 − α.

    Arguments not listed below are those of `calibrate`.

    Args:
      scores: The calibration scores. All axes are pooled.
      where: A Boolean mask that broadcasts to `scores`. Masked scores do not count.
      episode_axis: The axis of `scores` that runs over episodes.

    Returns:
      The k-th smallest score; +inf if k > n; NaN if any score is NaN. Its gradient goes to the
      score selected.

    References:
      Vovk, Gammerman and Shafer (2005), *Algorithmic Learning in a Random World*. `calibrate` has
      the sources of the options.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(jsm.conformal_quantile(range(1, 20), 0.1))
      18.0
      >>> print(jsm.conformal_quantile(range(1, 9), 0.1))
      inf
      >>> print(jsm.conformal_quantile([1, 2, 3], 0.25, sample_weight=[6, 1, 1], test_weight=1))
      2.0
    """
    array = checks.as_floats("scores", scores)
    if episode_axis is not None:
        episode_axis = checks.as_axis("episode_axis", episode_axis, array.shape, "scores")
    options = confidence, groups, num_groups, sample_weight, test_weight, axis_name, episode_axis
    rule = check_rule(array.shape, alpha, *options)
    mask = checks.check_mask(where, array.shape, "scores")
    return quantile(array, mask, rule).value.astype(array.dtype)


@jax.jit
def quantile(scores: Array, where: Array | None, rule: Rule) -> Quantile:
    """The conformal quantile of checked arguments, differentiable in the score selected."""
    if rule.level.shape:
        return rule.level.each(
            lambda x: quantile(scores, where, dataclasses.replace(rule, level=x))
        )
    test = rule.test_weight
    if test is not None and test.ndim and rule.pool.groups is None:
        each = lax.map(
            lambda x: quantile(scores, where, dataclasses.replace(rule, test_weight=x)),
            test.ravel(),
        )
        return jax.tree.map(functools.partial(jnp.reshape, shape=test.shape), each)

    scores = scores.astype(checks.working_dtype(scores.dtype))
    counted = jnp.ones_like(scores, bool) if where is None else where | jnp.zeros_like(scores, bool)
    sample = Sample(rule.pool, counted)
    n = sample.size
    invalid = sample.any(counted & jnp.isnan(scores)) | ~rule.level.is_valid | ~sample.is_valid
    if rule.episode_axis is not None:
        weight, needed = episode_weights(counted, rule, scores.dtype)
    elif test is None:
        weight, needed = sample.weight, rule.level.rank(n, scores.size * lax.axis_size(sample.axes))
    else:
        invalid |= ~jnp.all(test >= 0)
        test = lax.stop_gradient(test.astype(scores.dtype))
        weight, needed = _weight_needed(sample, test, rule.level)

    keys, weight = sample.align(order_key(lax.stop_gradient(scores))), sample.align(weight)

    def weight_at_most(key: Array) -> Array:
        if rule.episode_axis is not None:  # Less the total, so that it is exactly 0 at the top.
            return -sample.total(jnp.where(keys > key, weight, 0))
        return sample.total(jnp.where(keys <= sample.lookup(key), weight, 0))

    value = kth_among(keys, weight_at_most, needed, scores.dtype, like=n)
    is_fallback = weight_at_most(jnp.full_like(n, jnp.iinfo(keys.dtype).max, keys.dtype)) < needed
    at_value = sample.lookup(order_key(value))
    chosen = sample.first((keys == at_value) & (weight > 0))
    selected = sample.total(jnp.where(chosen, sample.align(scores), 0))
    value = jnp.where(jnp.isfinite(value), selected, value)
    is_by_rank = test is None and rule.episode_axis is None
    rank = needed if is_by_rank else sample.total((keys <= at_value).astype(jnp.int32))
    rank = jnp.where(is_fallback, n + 1, rank)
    return Quantile(jnp.where(invalid, jnp.nan, value), rank, n, is_fallback)


def _weight_needed(sample: Sample, test: Array, level: Level) -> tuple[Array, Array]:
    """The weights on a safe scale, and (1 − α)·(their sum + test) on that scale, rounded up."""
    dtype, weight = test.dtype, sample.weight.astype(test.dtype)

    def are_multiples(unit: Array) -> Array:
        weight_off, test_off = (jnp.round(divide(x, unit)) * unit != x for x in (weight, test))
        return ~(sample.any(weight_off) | jnp.any(test_off))

    # Whole multiples of one weight, as when all are equal, have an exact rank.
    least = jnp.minimum(
        *(jnp.min(jnp.where(x > 0, x, jnp.inf), initial=jnp.inf) for x in (weight, test))
    )
    least = across(lax.pmin, least, sample.axes)
    unit = jnp.where(are_multiples(least), least, 1)
    counts = jnp.round(divide(weight, unit))
    whole_total = sample.total(sample.align(counts)) + jnp.round(divide(test, unit))
    is_whole = are_multiples(unit) & jnp.all(whole_total < 2**24)

    largest = sample.largest_weight(dtype)
    total = sample.total(sample.align(divide(weight, largest))) + divide(test, largest)
    needed = total * level.coverage(dtype) * (1 + 32 * jnp.finfo(dtype).eps)
    needed = jnp.where(total > 0, needed, 1)
    exact = rank_at(jnp.where(is_whole, whole_total, 1).astype(jnp.int32) - 1, level.alpha_digits)
    return (
        jnp.where(is_whole, counts, divide(weight, largest)),
        jnp.where(is_whole, exact.astype(dtype), needed),
    )
