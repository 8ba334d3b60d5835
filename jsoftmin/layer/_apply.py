"""The layer's forward pass."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.mesh import Axes
from jsoftmin._base.arrays import is_positive_and_finite
from jsoftmin._base.checks import Values, as_floats
from jsoftmin._calibrate.scores import oriented
from jsoftmin._quantile.quantile import conformal_quantile
from jsoftmin._quantile.smooth import smooth_quantile
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._softmin.operators import gibbs_weights, log_gibbs_weights, softmin
from jsoftmin._threshold.goal import Goal
from jsoftmin.layer._penalties import guarded_thresholds
from jsoftmin.layer._running import pooled_axes, update
from jsoftmin.layer._settings import Settings
from jsoftmin.layer._state import (
    RUNNING,
    UNCALIBRATED,
    State,
    check_parameter,
    check_state,
    inv_temp,
    is_readable,
)


def apply(
    settings: Settings,
    state: State,
    costs: Values,
    *,
    training: bool,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    log_inv_temp: ArrayLike | None = None,
) -> tuple[Array, State]:
    """The soft-min, or the Gibbs weights or their logarithms, at the layer's temperature.

    The prior and the mask are those of `softmin`.

    Args:
      settings: From `configure`.
      state: From `init`, or from the last call.
      costs: The costs. Each slice along the settings' `axis` is one instance.
      training: If true, the batch updates the temperature before it is used, and any certification
        ends. Empty and invalid instances are left out of the update. If false, the state is frozen.
      log_inv_temp: The parameter of a learned temperature, which starts at `init_log_inv_temp`.

    Returns:
      The output, and the new state.

    Raises:
      ValueError: If it is not training and was never calibrated. With a traced state, the output
        is NaN instead.

    Examples:
      >>> from jsoftmin import layer
      >>> settings = layer.configure(rtol=0.1)
      >>> value, state = layer.apply(settings, layer.init(settings), [0.0, 20.0], training=True)
      >>> print(f"{value:.3f}")
      1.000
    """
    check_state(settings, state, frozen=not training)
    check_parameter(settings, log_inv_temp)
    given = level = settings.check(costs, weights, log_weights, where)
    if settings.output == "value":  # `given` may have lost the costs' level, to keep their gaps.
        level = dataclasses.replace(given, costs=as_floats("costs", costs))
    if not training or settings.temperature == "fixed":
        return _evaluate(settings, state, given, level, log_inv_temp), state
    return _train(settings, state, given, level, log_inv_temp, pooled_axes(settings, state, given))


def frozen_inv_temp(
    settings: Settings, state: State, given: Arguments, log_inv_temp: ArrayLike | None, goal: Goal
) -> Array:
    """The λ of each instance; NaN if the layer has none."""
    found = inv_temp(settings, state, log_inv_temp)
    if settings.temperature == "per-instance":
        moving = goal, given.candidates()
        moving = lax.stop_gradient(moving) if settings.gradient == "stop" else moving
        own = guarded_thresholds(*moving, lax.stop_gradient(state.typical_spread))[..., 0]
        found = jnp.where(jnp.isnan(found), jnp.nan, own)
    return jnp.where(is_readable(state), found, jnp.nan)


@jax.jit
def _evaluate(settings: Settings, state: State, given: Arguments, level: Any, learned: Any) -> Any:
    found = frozen_inv_temp(settings, state, given, learned, settings.goal(state.step))
    return _output(settings, level, found)


@functools.partial(jax.jit, static_argnums=5)
def _train(
    settings: Settings, state: State, given: Arguments, level: Any, learned: Any, axes: Axes
) -> tuple[Array, State]:
    goal, candidates = settings.goal(state.step), given.candidates()
    state = update(settings, state, candidates, axes)
    # Costs that say nothing about λ have the same weights at any λ, so 1 will do.
    stand_in = jnp.where(state.status == UNCALIBRATED, 1, state.inv_temp)
    usable = state._replace(status=jnp.maximum(state.status, RUNNING), inv_temp=stand_in)
    found = frozen_inv_temp(settings, usable, given, learned, goal)
    if settings.temperature == "calibrated" and settings.gradient != "stop":
        own = _of_batch(settings, goal, candidates, state.typical_spread, axes)
        found = jnp.where(is_positive_and_finite(own) & (found >= 0), own, found.astype(own.dtype))
    for number in jax.tree.leaves((goal, settings.anneal_steps)):
        found = jnp.where(number > 0, found, jnp.nan)  # A traced or scheduled one may be bad.
    return _output(settings, level, found), state


def _of_batch(
    settings: Settings, goal: Goal, candidates: Candidates, typical: Array, axes: Axes
) -> Array:
    """The batch's own quantile of thresholds, differentiable throughout; NaN at a bad instance."""
    # An invalid instance is cut off both ways, or its NaN would reach every instance's gradient.
    valid = candidates.map(lambda tile: ~tile.is_invalid(tile.sum(tile.excess)))
    candidates = candidates.only(valid | jnp.zeros_like(candidates.costs, bool))

    flip = goal.criterion.limits_above
    scores = oriented(guarded_thresholds(goal, candidates, typical), flip)
    quantile = smooth_quantile if settings.gradient == "smooth" else conformal_quantile
    own = quantile(scores, settings.alpha, where=candidates.counted(), axis_name=axes)
    return jnp.where(valid, oriented(own, flip), jnp.nan)[..., 0]


def _output(settings: Settings, given: Arguments, inv_temp: Array) -> Array:
    options: Any = vars(given) | {"inv_temp": inv_temp}
    if settings.output == "value":
        return softmin(**options, normalize=settings.normalize)
    return (gibbs_weights if settings.output == "weights" else log_gibbs_weights)(**options)
