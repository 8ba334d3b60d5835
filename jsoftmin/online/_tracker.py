"""A temperature that holds its long-run coverage on any stream."""

import dataclasses
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.elementary import divide, exp, log
from jsoftmin._backend.mesh import AxisName, axis_names, by_label
from jsoftmin._base import checks
from jsoftmin._base.arrays import choose, is_positive_and_finite, with_rank
from jsoftmin._base.checks import Axis, Values
from jsoftmin._base.export import exportable
from jsoftmin._base.margins import noise
from jsoftmin._base.sums import Sum, total
from jsoftmin._calibrate.scores import Scores
from jsoftmin._quantile.pool import Pool, Sample, check_pool
from jsoftmin.online._stream import (
    Stream,
    check_between,
    check_state,
    check_stream,
    increment,
)


@exportable
class TrackerState(NamedTuple):
    """All that a tracker remembers. Each field is a scalar, or has one entry a group.

    Attributes:
      inv_temp: The λ to use at the next step.
      level: θ, which is never clipped. From 1 up, `inv_temp` is `worst_case`.
      level_residual: What rounding left out of `level`.
      scale: The typical threshold s; 0 or +inf until a finite, positive one is seen.
      worst_case: The certain λ: the largest that any step has had.
      covered: The sum of each step's share of covered instances.
      covered_residual: What rounding left out of `covered`.
      num_steps: The steps that counted, an int32 that stops at its largest value.
      num_rejected: The steps left out for traced bad input.
    """

    inv_temp: Array
    level: Array
    level_residual: Array
    scale: Array
    worst_case: Array
    covered: Array
    covered_residual: Array
    num_steps: Array
    num_rejected: Array

    @property
    def coverage(self) -> Array:
        """The mean coverage of the steps so far; NaN before the first."""
        covered = jnp.asarray(self.covered)
        return divide(covered, jnp.asarray(self.num_steps, covered.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Tracker:
    """The result of `tracker`. It is a pytree, so it may be an argument of jit."""

    stream: Stream
    alpha: Any
    step_size: Any
    scale: Any
    num_groups: int | None = dataclasses.field(default=None, metadata={"static": True})
    axis_name: AxisName = dataclasses.field(default=None, metadata={"static": True})

    @property
    def _shape(self) -> tuple[int, ...]:
        return () if self.num_groups is None else (self.num_groups,)

    def init(
        self,
        like: Values,
        inv_temp: ArrayLike | None = None,
        *,
        weights: Values | None = None,
        log_weights: Values | None = None,
    ) -> TrackerState:
        """The state before the first step.

        Args:
          like: The number of candidates, or an array in the shape and type of one step's costs.
            If the number varies, give the largest.
          inv_temp: The first λ, such as `calibrate`'s. The default and limit is the worst case.
          weights: If `update` will get a prior for each step, any one of them.
          log_weights: Likewise.
        """
        array = checks.as_example(like, "candidates")
        stream = dataclasses.replace(self.stream, axis=-1) if array.ndim == 1 else self.stream
        worst = stream.worst_case(array, weights, log_weights)
        if inv_temp is None:
            return _init(self, worst, worst)
        start = checks.as_real("inv_temp", inv_temp)
        if start.shape != self._shape:
            checks.as_scalar("inv_temp", start, "Give one for each group, or use jax.vmap.")
        checks.require_if_concrete("inv_temp", start, lambda x: x >= 0, checks.INV_TEMP_RULE)
        return _init(self, worst, start)

    def update(
        self,
        costs: Values,
        state: TrackerState,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        log_weights: Values | None = None,
        groups: Values | None = None,
        sample_weight: Values | None = None,
    ) -> tuple[Array, TrackerState]:
        """Scores `state.inv_temp` on one step's instances, and moves it. Nothing is differentiated.

        Args:
          costs: One instance or a batch. Instances with no finite candidate are left out.
          state: The state whose `inv_temp` was used on these costs.
          where: As in `softmin`.
          weights: This step's prior, if it changes. The worst case is then +inf.
          log_weights: Likewise.
          groups: Each instance's group, from 0, if the tracker has `num_groups`.
          sample_weight: Each instance's weight in this step's share, and so in the guarantee.

        Returns:
          The share of the instances that were covered, and the next state. The share is NaN, and
          the step does not count, if there is no instance or if traced input is bad. Bad input
          adds 1 to `num_rejected`.

        Raises:
          ValueError: If a concrete cost is NaN or −inf.
        """
        state = check_state(state, TrackerState, self._shape)
        scores = self.stream.read(costs, where, weights, log_weights)
        options = groups, self.num_groups, sample_weight, self.axis_name
        return _update(self, scores, state, check_pool(scores.values.shape, *options))

    def bound(self, num_steps: ArrayLike) -> Array:
        """(1 + η)/(η·T): how far the mean coverage of any T steps in a row can fall below 1 − α.

        It is as far as it can rise above, too, unless some thresholds are 0 (or +inf, for an
        upper limit), which no λ fails to cover. Under an upper limit, the bound leaves out the
        misses at λ = 0: instances that no λ covers.

        Examples:
          >>> print(f"{tracker(0.1).bound(10_000):.4f}")
          0.0051
        """
        steps = checks.checked_floats("num_steps", num_steps, lambda x: x >= 0, "at least 0")
        rate = jnp.asarray(self.step_size, steps.dtype)
        return divide(1 + rate, rate * steps)


@checks.refuses(
    confidence="its bound holds with certainty, on every stream",
    groups="they belong to one step. Pass num_groups here, and groups to update",
    sample_weight="it belongs to one step. Pass it to update",
)
def tracker(
    tol: Values | None = None,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    rtol: Values | None = None,
    criterion: str = "error",
    normalize: bool = True,
    step_size: ArrayLike = 0.02,
    scale: ArrayLike | None = None,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    maximize: bool = False,
    num_groups: int | None = None,
    axis_name: AxisName = None,
) -> Tracker:
    """Tracks a λ whose long-run coverage is 1 − α, with no assumption on the stream.

    A level θ moves by η·(miss − α) a step, where a step with θ < 0 counts as a miss. With u the
    level clipped to [0, 1] and B the worst case, which may be +inf,

        1/λ = 1/B + (1 − u)/(u·s),   or   λ = s·(1 − u)/u   if λ is limited from above.

    θ falls above 1, where λ is certain, and rises below 0. So it stays within a range of 1 + η,
    which gives `Tracker.bound` whatever the scale s does.

    Arguments not listed below are those of `threshold`. `axis` is that of one step's costs, and a
    prior holds for the whole stream.

    Args:
      alpha: The long-run miscoverage, a scalar in (0, 1).
      step_size: η, in (0, 1). It has no units. A smaller one gives a steadier, slower λ.
      scale: A fixed s. With s = B the rule is linear, λ = u·B. By default s is the geometric mean
        of about the last 1/η steps' thresholds.
      num_groups: Track one λ for each group. A group's steps are those that hold an instance of it.
      axis_name: As in `calibrate`, for `Tracker.update`.

    References:
      Gibbs and Candès (2021), *Adaptive conformal inference under distribution shift*.

    Examples:
      >>> rule = tracker(tol=0.1)
      >>> print(f"{rule.init(2).inv_temp:.2f}")
      6.93
    """
    rate = float(alpha) if isinstance(alpha, Fraction) else alpha
    return Tracker(
        check_stream(tol, rtol, weights, log_weights, criterion, normalize, axis, maximize),
        check_between("alpha", rate, 0, 1, "strictly between 0 and 1 (0.1 for 90% coverage)"),
        check_between("step_size", step_size, 0, 1, "strictly between 0 and 1 (it has no units)"),
        None if scale is None else check_between("scale", scale, 0, np.inf, "positive and finite"),
        None if num_groups is None else checks.static_integer("num_groups", num_groups, 1),
        axis_names(axis_name) or None,
    )


def _inv_temp(level: Array, scale: Array, worst: Array, limits_above: bool) -> Array:
    """The λ of a level."""
    odds = (1 - level) / level
    if limits_above:
        return jnp.where(level >= 1, 0, jnp.where(level <= 0, jnp.inf, scale * odds))
    inside = jnp.minimum(1 / (1 / worst + odds / scale), worst)
    return jnp.where(level >= 1, worst, jnp.where(level <= 0, 0, inside))


def _level(inv_temp: Array, scale: Array, worst: Array, limits_above: bool) -> Array:
    """The inverse of `_inv_temp`."""
    if limits_above:
        odds, is_laxest = inv_temp / scale, inv_temp == jnp.inf
    else:
        odds, is_laxest = scale / inv_temp - scale / worst, inv_temp == 0
    return jnp.where(inv_temp == worst, 1, jnp.where(is_laxest, 0, 1 / (1 + jnp.maximum(odds, 0))))


def _is_bad(rule: Tracker) -> Array:
    return jnp.isnan(rule.alpha + rule.step_size + (0 if rule.scale is None else rule.scale))


@jax.jit
def _init(rule: Tracker, worst: Array, start: Array) -> TrackerState:
    above = rule.stream.limits_above
    worst = jnp.broadcast_to(worst, rule._shape)
    start = jnp.broadcast_to(lax.stop_gradient(start).astype(worst.dtype), rule._shape)
    start = jnp.where((start >= 0) & ~jnp.isnan(worst) & ~_is_bad(rule), start, jnp.nan)
    start = start if above else jnp.minimum(start, worst)
    if rule.scale is None:
        scale = jnp.where(
            is_positive_and_finite(start) & (start != worst), start, jnp.inf if above else 0
        )
    else:
        scale = jnp.full_like(worst, rule.scale)
    zero, none = jnp.zeros_like(start), jnp.zeros_like(start, jnp.int32)
    level = _level(start, scale, worst, above)
    return TrackerState(start, level, zero, scale, worst, zero, zero, none, none)


def _update_scale(
    scale: Array, thresholds: Array, counted: Array, pool: Pool, rate: Array
) -> Array:
    """Moves the scale towards the geometric mean of the finite, positive thresholds."""
    sample = Sample(pool, counted & is_positive_and_finite(thresholds))
    target = sample.mean(log(jnp.where(sample.counted, thresholds, 1)))
    moved = jnp.where(
        is_positive_and_finite(scale), (1 - rate) * log(scale) + rate * target, target
    )
    return jnp.where(sample.total(sample.align(sample.weight)) > 0, exp(moved), scale)


@jax.jit
def _update(
    rule: Tracker, scores: Scores, state: TrackerState, pool: Pool
) -> tuple[Array, TrackerState]:
    state = lax.stop_gradient(state)
    dtype, above = state.level.dtype, rule.stream.limits_above
    alpha, rate = jnp.asarray(rule.alpha, dtype), jnp.asarray(rule.step_size, dtype)
    thresholds = scores.values.astype(dtype)
    worst = scores.worst_across(pool.axis_name).astype(dtype)
    used = state.inv_temp
    if pool.groups is not None:
        used = by_label(used, with_rank(pool.groups, thresholds.ndim))
    if above:
        covers = (used <= thresholds) & (thresholds > 0)  # A threshold of 0 is met by no λ.
    else:
        # Two programs may round the worst case differently. A miss there would raise θ for ever.
        slack = max(noise(dtype), noise(scores.values.dtype))
        covers = (used >= thresholds) | (used >= worst * (1 - slack))
    sample = Sample(pool, scores.counted)
    share = sample.share(covers, dtype)
    # If every λ covers the instances, or none does, real misses alone would move θ without limit.
    miss = jnp.where(state.level < 0, 1, sample.share(~covers, dtype))
    miss = jnp.where(above & (state.level >= 1), 0, miss)

    level = total(Sum(state.level, state.level_residual), (rate * (miss - alpha))[None])
    covered = total(Sum(state.covered, state.covered_residual), share[None])
    scale = state.scale
    if rule.scale is None:
        scale = _update_scale(scale, thresholds, scores.counted, pool, rate)
    worst = jnp.maximum(state.worst_case, worst)
    moved = TrackerState(
        _inv_temp(level.value, scale, worst, above),
        *level,
        scale,
        worst,
        *covered,
        increment(state.num_steps, ~jnp.isnan(share)),
        state.num_rejected,
    )
    bad = sample.any(jnp.isnan(thresholds)) | ~sample.is_valid | _is_bad(rule)
    bad |= jnp.isnan(worst + state.inv_temp)
    state = choose(~jnp.isnan(share) & ~bad, moved, state)
    state = state._replace(num_rejected=increment(state.num_rejected, bad))
    return jnp.where(bad, jnp.nan, share), state
