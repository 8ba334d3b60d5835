"""The final calibration, which carries the guarantee, and what it guarantees."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.mesh import count
from jsoftmin._backend.selection import kth_smallest
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._calibrate.conclude import Calibration
from jsoftmin._calibrate.coverage import coverage as share_covered
from jsoftmin._calibrate.scores import or_raise
from jsoftmin._quantile.quantile import quantile
from jsoftmin._quantile.rule import Rule, check_rule
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._threshold.goal import certain_inv_temp
from jsoftmin.layer._apply import frozen_inv_temp
from jsoftmin.layer._pool import Axes, lots, pooled_axes
from jsoftmin.layer._settings import Settings
from jsoftmin.layer._spread import (
    FLAT,
    FLOOR,
    Spreads,
    at_least_one_positive,
    thresholds,
    tolerances,
)
from jsoftmin.layer._state import (
    CERTIFIED,
    UNCALIBRATED,
    State,
    check_parameter,
    check_state,
    is_usable,
    stored,
)

# The typical spread is measured on one held-out instance in this many, up to this number.
_SPLIT_ONE_IN, _SPLIT_MOST = 4, 64


def calibrate(
    settings: Settings,
    state: State,
    costs: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    confidence: ArrayLike | None = None,
) -> tuple[Calibration, State]:
    """Sets the λ whose error on a new instance is within `tolerance` with chance at least 1 − α.

    The new instance must be exchangeable with these, so they must not have been trained on. Nothing
    is taken from training: a quarter of the instances, 64 at most, give the typical spread, and the
    others are ranked (Theorem 3). λ is also at least the quantile of them all, in case they are
    sorted. Flat instances that every λ covers are left out.

    Args:
      settings: From `configure`.
      state: The layer's state, which may be fresh.
      costs: The held-out instances.
      weights: As in `softmin`.
      where: As in `softmin`.
      confidence: As in `jsoftmin.calibrate`.

    Returns:
      The `Calibration`, whose `worst_case` is finite, and the certified state.

    Raises:
      ValueError: If a cost is NaN or −inf, or no instance has any spread. Under jit, the result's
        `inv_temp` is NaN instead, and the state is marked as never calibrated.
    """
    if settings.temperature == "fixed":
        raise ValueError(
            "A fixed temperature cannot be calibrated. Drop inv_temp from the layer's settings, or "
            "measure this one with `coverage`."
        )
    check_state(settings, state)
    given = settings.check(costs, weights, where)
    axes = _pooled_if_mapped(settings, state, given)
    rule = check_rule(given.batch_shape, settings.alpha, confidence, axis_name=axes)
    result, state = _calibrate(settings, state, given, rule, axes)
    if not checks.is_traced(or_raise(given, result.inv_temp)) and np.isnan(result.inv_temp):
        raise ValueError(
            f"costs, of shape {given.costs.shape}, has no instance with two different costs, so it "
            "says nothing about the temperature. Calibrate on the costs of the trained model."
        )
    return result, state


def tolerance(
    settings: Settings,
    state: State,
    costs: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
) -> Array:
    """The error that the layer allows on each instance.

    It is `rtol` times the instance's spread s, or `tol`, as in `jsoftmin.threshold`, but for these
    guards, where m is the state's typical spread:

    - Sentinels, huge costs far above all cheaper ones, count as +inf in s.
    - s is at least m/10. For a flat instance, with s < m/100, it is m.
    - `rtol` is at most 1/2, and `tol` on its own at most m/2.

    A fixed or learned layer that has no typical spread takes it from these costs.
    """
    check_state(settings, state, frozen=True)
    given = settings.check(costs, weights, where)
    return _tolerance(settings, state, given, _pooled_if_mapped(settings, state, given))


def coverage(
    settings: Settings,
    state: State,
    costs: Values,
    *,
    weights: Values | None = None,
    where: Values | None = None,
    log_inv_temp: ArrayLike | None = None,
) -> Array:
    """The share of instances whose error outside training is within their `tolerance`.

    The arguments are those of `apply`. Empty and bad instances count as in `jsoftmin.coverage`.
    """
    check_state(settings, state, frozen=True)
    check_parameter(settings, log_inv_temp)
    given = settings.check(costs, weights, where)
    axes = _pooled_if_mapped(settings, state, given)
    return _coverage(settings, state, given, log_inv_temp, axes)


def _pooled_if_mapped(settings: Settings, state: State, given: Arguments) -> Axes:
    """A layer that trains under a named axis is often calibrated outside it."""

    def is_bound(name: object) -> bool:
        try:
            return bool(lax.axis_size(name))
        except NameError:
            return False

    if isinstance(settings.axis_name, tuple):
        return tuple(filter(is_bound, settings.axis_name))
    return pooled_axes(settings, state, given)


@functools.partial(jax.jit, static_argnums=4)
def _calibrate(
    settings: Settings, state: State, given: Arguments, rule: Rule, axes: Axes
) -> tuple[Calibration, State]:
    settings, given = lax.stop_gradient((settings, given))
    candidates = given.candidates()
    spreads = Spreads.of(candidates)

    # The split must not favour any of the instances that could be ranked.
    eligible = candidates.map(lambda tile: ~tile.is_empty() & (tile.mean_excess() > 0))
    lot = jnp.where(eligible, lots(eligible, axes), jnp.inf)
    number = jnp.clip(count(eligible, axes) // _SPLIT_ONE_IN, 1, _SPLIT_MOST)
    apart = eligible & (lot <= kth_smallest(lot, number, axes))
    typical = stored(spreads._replace(size=jnp.where(apart, spreads.size, 0)).typical(axes))
    typical = jnp.where(typical > 0, typical, 1)  # They may have only one finite cost each.

    typical = typical.astype(spreads.size.dtype)
    size = spreads.beside(typical)
    scores = thresholds(settings, candidates, size, typical)
    ranked = eligible & ((size > FLAT * typical) | (scores > 0))
    # The split is by position, so from sorted data it could take just the hardest instances.
    split, whole = (
        quantile(scores, x | jnp.isnan(scores), rule) for x in (ranked & ~apart, ranked)
    )
    found = jax.tree.map(functools.partial(jnp.where, whole.value > split.value), whole, split)
    value = at_least_one_positive(found.value, jnp.where(ranked, scores, 0), axes)

    tightest = tolerances(settings, FLOOR * typical, typical)
    worst = _worst_case(given, tightest, axes)
    inv_temp = stored(jnp.where(count(eligible, axes) > 0, jnp.minimum(value, worst), jnp.nan))
    succeeded = inv_temp > 0
    state = state._replace(
        status=jnp.where(succeeded, CERTIFIED, UNCALIBRATED).astype(jnp.int32),
        inv_temp=jnp.where(succeeded, inv_temp, 0),
        typical_spread=jnp.where(succeeded, stored(typical), 0),
    )
    return Calibration(inv_temp, stored(worst), *found[1:]), state


def _worst_case(given: Arguments, tol: Array, axes: Axes) -> Array:
    """The λ that meets `tol` on any instance. No weight that counts is below the least float."""
    for_any_prior = -math.log(jnp.finfo(tol.dtype).tiny) / tol
    if axes and given.weights is not None:
        return for_any_prior
    return jnp.minimum(certain_inv_temp(given, tol), for_any_prior)


@functools.partial(jax.jit, static_argnums=3)
def _tolerance(settings: Settings, state: State, given: Arguments, axes: Axes) -> Array:
    candidates = given.candidates()
    spreads, typical = Spreads.of(candidates), state.typical_spread
    if settings.temperature in ("fixed", "learned"):
        typical = jnp.where(typical > 0, typical, stored(lax.stop_gradient(spreads.typical(axes))))
    tol = tolerances(settings, spreads.beside(typical), typical)[..., 0]
    return jnp.where(is_usable(settings, state), tol, jnp.nan)


@functools.partial(jax.jit, static_argnums=4)
def _coverage(
    settings: Settings, state: State, given: Arguments, log_inv_temp: ArrayLike | None, axes: Axes
) -> Array:
    return share_covered(
        given.costs,
        frozen_inv_temp(settings, state, given, log_inv_temp),
        _tolerance(settings, state, given, axes),
        axis=given.axis,
        weights=given.weights,
        where=given.where,
        maximize=given.maximize,
        axis_name=axes,
    )
