"""The final calibration, which carries the guarantee, and what it guarantees."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.mesh import Axes
from jsoftmin._backend.rounding import rounded
from jsoftmin._backend.rows import sample_rows
from jsoftmin._base import checks
from jsoftmin._base.arrays import choose
from jsoftmin._base.checks import Values
from jsoftmin._calibrate.certified_tol import certify
from jsoftmin._calibrate.conclude import Calibration, conclude
from jsoftmin._calibrate.coverage import measure, share_covered
from jsoftmin._calibrate.scores import Scores, or_raise, with_counted
from jsoftmin._quantile.pool import Pool, check_pool
from jsoftmin._quantile.rule import Rule, check_rule
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._threshold.goal import Goal
from jsoftmin.layer._apply import frozen_inv_temp
from jsoftmin.layer._penalties import excess_of, guarded_thresholds, typical_spread
from jsoftmin.layer._running import pooled_axes, with_typical
from jsoftmin.layer._settings import Settings
from jsoftmin.layer._state import (
    UNUSED,
    State,
    certified,
    check_parameter,
    check_state,
    is_certified,
    is_readable,
    stored,
)

_SAMPLE_INSTANCES = 1024  # Enough to tell penalties from real costs.
_ONE_TEMPERATURE = "a layer holds one λ. Use jsoftmin.calibrate for one in each group"


@checks.refuses(groups=_ONE_TEMPERATURE, num_groups=_ONE_TEMPERATURE)
def calibrate(
    settings: Settings,
    state: State,
    costs: Values,
    *,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    confidence: ArrayLike | None = None,
    sample_weight: Values | None = None,
    test_weight: Values | None = None,
) -> tuple[Calibration, State]:
    """Certifies that a new instance is within `tolerance` with chance at least 1 − α.

    The new instance must be exchangeable with these, so they must not have been trained on.

    With `tol` or `rtol`, λ is that of `jsoftmin.calibrate`, or higher if penalties inflate the
    spread. A layer that annealed keeps its λ, and its tolerance becomes `jsoftmin.certified_tol`.
    One that has neither a tolerance nor any training is calibrated for `DEFAULT_RTOL`. Arguments
    not listed below are those of `jsoftmin.calibrate`.

    Args:
      settings: From `configure`.
      state: The layer's state, which may be fresh.
      costs: The held-out instances.
      test_weight: A scalar.

    Returns:
      The `Calibration`, and the certified state.

    Raises:
      ValueError: If a cost is NaN or −inf. Under jit, the result's `inv_temp` is NaN instead, and
        the state is marked as never calibrated until the next call.
    """
    if settings.temperature == "fixed":
        raise ValueError(
            "A fixed temperature cannot be calibrated. Drop inv_temp from the layer's settings, or "
            "measure this one with `coverage`."
        )
    check_state(settings, state)
    if test_weight is not None:
        checks.as_scalar("test_weight", test_weight, "A layer holds one λ, so pass the largest.")
    given = settings.check(costs, weights, log_weights, where)
    options: Any = {"sample_weight": sample_weight, "test_weight": test_weight}
    axes = _pooled_if_mapped(settings, state, given)
    rule = check_rule(given.batch_shape, settings.alpha, confidence, axis_name=axes, **options)
    result, state = _calibrate(settings, state, given, rule, axes)
    or_raise(given, result.inv_temp)
    return result, state


def tolerance(
    settings: Settings,
    state: State,
    costs: Values | None = None,
    *,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
) -> Array:
    """The tolerance of each instance, or with no `costs`, the one that all instances share.

    It follows from `tol` and `rtol` as in `jsoftmin.threshold`. A layer that annealed has the one
    that `calibrate` certified, and until then `DEFAULT_RTOL`.

    Raises:
      ValueError: If there are no `costs` and the tolerance is relative. With a traced state, the
        result may be NaN instead.
    """
    check_state(settings, state, frozen=True)
    if costs is not None:
        return _tolerance(settings, state, settings.check(costs, weights, log_weights, where))
    goal = settings.goal(state.step)
    shared = _or_reported(settings, state, jnp.nan if goal.rtol is not None else goal.tol)
    if checks.has_known_nan(shared):
        raise ValueError(
            "This layer's tolerance is relative to each instance's spread, so pass costs. A layer "
            "has a single tolerance if it is given tol alone, or is annealed and then calibrated."
        )
    return shared


def coverage(
    settings: Settings,
    state: State,
    costs: Values,
    *,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    sample_weight: Values | None = None,
    log_inv_temp: ArrayLike | None = None,
) -> Array:
    """`jsoftmin.coverage` at the layer's λ and its `tolerance`. See `apply` for the arguments."""
    check_state(settings, state, frozen=True)
    check_parameter(settings, log_inv_temp)
    given = settings.check(costs, weights, log_weights, where)
    axes = _pooled_if_mapped(settings, state, given)
    pool = check_pool(given.batch_shape, sample_weight=sample_weight, axis_name=axes)
    return _coverage(settings, state, given, log_inv_temp, pool)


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
    settings, state, given = lax.stop_gradient((settings, state, given))
    goal, candidates = settings.goal(state.step), given.candidates()
    if goal.rtol is not None and candidates.costs.size:
        rows = sample_rows(candidates, candidates.costs.shape, _SAMPLE_INSTANCES, 0, axes)
        state = with_typical(state, typical_spread(excess_of(rows)))
    values = with_counted(candidates, guarded_thresholds(goal, candidates, state.typical_spread))
    result = conclude(Scores(*values, goal.worst_case(given), goal.criterion.limits_above), rule)
    result = result._replace(inv_temp=stored(settings, result.inv_temp))
    tol = unused = jnp.float32(UNUSED)
    if settings.anneals:
        held = certify(given, state.inv_temp, rule, goal.criterion)
        tol = rounded(held.inv_temp, jnp.float32, up=True)
        least = checks.least_tol(tol.dtype)  # The tolerance is 0 if all the costs are equal.
        worst = Goal(jnp.maximum(tol, least), None, goal.criterion).worst_case(given)
        inv_temp = jnp.where(jnp.isnan(tol), jnp.nan, state.inv_temp)
        kept = held._replace(inv_temp=inv_temp, worst_case=worst)
        is_trained = (state.inv_temp > 0) & (state.step > 0)
        result, tol = choose(is_trained, (kept, tol), (result, unused))
    result = result._replace(inv_temp=jnp.where(is_readable(state), result.inv_temp, jnp.nan))
    return result, certified(settings, state, result.inv_temp, tol)


def _or_reported(settings: Settings, state: State, tol: Any) -> Array:
    """The tolerance that `calibrate` found for an annealed λ, or else `tol`."""
    has_one = is_certified(settings, state) & (state.spreads[0] != UNUSED) & settings.anneals
    return jnp.where(has_one, state.spreads[0].astype(jnp.result_type(tol)), tol)


@jax.jit
def _tolerance(settings: Settings, state: State, given: Arguments) -> Array:
    tol = settings.goal(state.step).tolerance(given.candidates())[..., 0]
    return jnp.broadcast_to(_or_reported(settings, state, tol), given.batch_shape)


@jax.jit
def _coverage(
    settings: Settings, state: State, given: Arguments, log_inv_temp: ArrayLike | None, pool: Pool
) -> Array:
    goal = settings.goal(state.step)
    found = frozen_inv_temp(settings, state, given, log_inv_temp, goal)
    tol, value, counted = measure(*lax.stop_gradient((given.candidates(), found, goal)))
    return share_covered(goal.criterion, _or_reported(settings, state, tol), value, counted, pool)
