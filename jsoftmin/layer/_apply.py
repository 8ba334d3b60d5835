"""The layer's forward pass."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._base.checks import Values
from jsoftmin._quantile.quantile import conformal_quantile
from jsoftmin._quantile.smooth import smooth_quantile
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._softmin.operators import gibbs_weights, softmin
from jsoftmin.layer._pool import Axes, pooled_axes
from jsoftmin.layer._running import update
from jsoftmin.layer._settings import Settings
from jsoftmin.layer._spread import FLAT, Spreads, thresholds
from jsoftmin.layer._state import (
    VERSION,
    State,
    check_parameter,
    check_state,
    inv_temp,
    is_usable,
)


def apply(
    settings: Settings,
    state: State,
    costs: Values,
    *,
    training: bool,
    weights: Values | None = None,
    where: Values | None = None,
    log_inv_temp: ArrayLike | None = None,
) -> tuple[Array, State]:
    """The soft-min, or the Gibbs weights, at the layer's temperature.

    Args:
      settings: From `configure`.
      state: From `init`, or from the last call.
      costs: The costs. Each slice along the settings' `axis` is one instance.
      training: If true, the batch updates the temperature before it is used, and any certification
        ends. Empty and invalid instances are left out of the update. If false, the state is frozen.
      weights: As in `softmin`.
      where: As in `softmin`.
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
    given = settings.check(costs, weights, where)
    if not training or settings.temperature == "fixed":
        return _evaluate(settings, state, given, log_inv_temp), state
    return _train(settings, state, given, log_inv_temp, pooled_axes(settings, state, given))


def frozen_inv_temp(
    settings: Settings, state: State, given: Arguments, log_inv_temp: ArrayLike | None
) -> Array:
    """The λ of each instance outside training; NaN if the layer has none."""
    found = _current(settings, state, given, log_inv_temp)
    return jnp.where(is_usable(settings, state), found, jnp.nan)


@jax.jit
def _evaluate(
    settings: Settings, state: State, given: Arguments, log_inv_temp: ArrayLike | None
) -> Array:
    return _output(settings, given, frozen_inv_temp(settings, state, given, log_inv_temp))


@functools.partial(jax.jit, static_argnums=4)
def _train(
    settings: Settings, state: State, given: Arguments, log_inv_temp: ArrayLike | None, axes: Axes
) -> tuple[Array, State]:
    state = update(settings, state, given.candidates(), axes)
    found = _current(settings, state, given, log_inv_temp)
    if settings.temperature == "calibrated" and settings.gradient != "stop":
        found = _of_batch(settings, given.candidates(), axes, found)
    return _output(settings, given, jnp.where(state.version == VERSION, found, jnp.nan)), state


def _current(
    settings: Settings, state: State, given: Arguments, log_inv_temp: ArrayLike | None
) -> Array:
    if settings.temperature != "per-instance":
        return inv_temp(settings, state, log_inv_temp)
    candidates, typical = given.candidates(), lax.stop_gradient(state.typical_spread)
    if settings.gradient == "stop":
        settings, candidates = lax.stop_gradient((settings, candidates))
    size = Spreads.of(candidates).beside(typical)
    return thresholds(settings, candidates, size, typical)[..., 0]


def _of_batch(settings: Settings, candidates: Candidates, axes: Axes, running: Array) -> Array:
    """The batch's own quantile of thresholds, differentiable throughout; or else `running`."""
    # An invalid instance is cut off both ways, or its NaN would reach every instance's gradient.
    valid = candidates.map(lambda tile: ~tile.is_invalid(tile.sum(tile.excess)))
    where = valid | jnp.zeros_like(candidates.costs, bool)
    where = where if candidates.where is None else where & candidates.where
    candidates = dataclasses.replace(candidates, where=where)

    spreads = Spreads.of(candidates)
    typical = spreads.typical(axes)
    size = spreads.beside(typical)
    scores = thresholds(settings, candidates, size, typical)
    quantile = smooth_quantile if settings.gradient == "smooth" else conformal_quantile
    own = quantile(scores, settings.alpha, where=size > FLAT * typical, axis_name=axes)
    return jnp.where(valid & (own > 0) & (own < jnp.inf), own, running.astype(own.dtype))[..., 0]


def _output(settings: Settings, given: Arguments, inv_temp: Array) -> Array:
    operator = softmin if settings.output == "value" else gibbs_weights
    return operator(
        given.costs,
        inv_temp,
        axis=given.axis,
        weights=given.weights,
        where=given.where,
        maximize=given.maximize,
    )
