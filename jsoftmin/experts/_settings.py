"""The kinds of loss, each with the range and the rates for which its guarantee holds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin._backend.elementary import log, log_add_exp
from jsoftmin._base import checks
from jsoftmin._base.checks import MAX_COUNT, Axis, Values
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.prior import one_prior
from jsoftmin.experts._rule import LossRule, PredictionRule, State, standing_of
from jsoftmin.experts._standing import Standing

_ROUNDING = 1e-6  # A limit computed in float32 may exceed ours by this share, and is accepted.


def exponential_weights(
    inv_temp: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> LossRule:
    """Exponential weights w ∝ π·exp(−λL) on any losses, +inf included.

    The rule pays the mix loss −log(Σ w·exp(−λℓ))/λ. Its sum over the rounds is the soft-min of L,
    so its regret is at most log(1/π)/λ. For any λ-exp-concave loss, the weighted average of the
    experts' predictions pays no more. For log-likelihoods, with `maximize` and λ = 1, this is the
    Bayesian mixture.

    Args:
      inv_temp: The rate λ ≥ 0. A scalar, or one for each instance.
      axis: The axis of the experts in one round's losses, or a tuple. The rest are batch axes.
      weights: The prior π, non-negative and normalised here. It is 1-D along `axis`, or
        broadcasts to one round's losses. The default is uniform.
      log_weights: log π, in place of `weights`.
      where: A Boolean mask that broadcasts to one round's losses. A masked expert does not exist.
      maximize: The losses are rewards, which mirrors every sign and infinity.

    Examples:
      >>> from jsoftmin import experts
      >>> history, state = experts.exponential_weights(1.0).run([[0.0, float("inf")], [2.0, 1.0]])
      >>> print(history.weights[1], f"{state.learner_loss:.4f}")
      [1. 0.] 2.6931
    """
    return _AnyLoss(_rate(inv_temp), *_experts(weights, log_weights, where), axis, bool(maximize))


def bounded_loss(
    inv_temp: Values,
    *,
    low: Values = 0.0,
    high: Values = 1.0,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> "BoundedLoss":
    """A randomised choice among experts whose losses lie in [low, high], of width B.

    The rule pays the expected loss Σ w·ℓ of `sample`. After n rounds at any rate, its regret is at
    most log(1/π)/λ + λ·n·B²/8; `tuned_inv_temp` minimises that. The other arguments are those of
    `exponential_weights`.

    Examples:
      >>> from jsoftmin import experts
      >>> rule = experts.bounded_loss(experts.tuned_inv_temp(100, 1 / 2))
      >>> _, state = rule.run([[0.0, 1.0]] * 100)
      >>> print(f"{rule.regret(state)[0]:.2f} <= {rule.regret_bound(state)[0]:.2f}")
      3.20 <= 5.89
    """
    low, high, width = _interval(low, high)
    rate = _rate(inv_temp, is_bad=width != width)
    return BoundedLoss(
        rate, *_experts(weights, log_weights, where), axis, bool(maximize), low, high
    )


def tuned_inv_temp(
    horizon: Values, prior_mass: Values, *, low: Values = 0.0, high: Values = 1.0
) -> Array:
    """The rate √(8·log(1/π)/(n·B²)), for which `bounded_loss` has regret B·√(n·log(1/π)/2).

    Args:
      horizon: The number of rounds n.
      prior_mass: The comparator's share π of the prior. The smallest share, which is 1/N for a
        uniform prior, covers every expert.
      low: The smallest loss.
      high: The largest loss. B is their difference.

    Examples:
      >>> from jsoftmin import experts
      >>> print(f"{experts.tuned_inv_temp(1000, 1 / 10):.4f}")
      0.1357
    """
    horizon, mass = _parameter("horizon", horizon), _parameter("prior_mass", prior_mass)
    is_valid = (horizon >= 1) & (horizon < np.inf)
    horizon = _checked("horizon", horizon, is_valid, "finite and 1 or more")
    mass = _checked("prior_mass", mass, (mass > 0) & (mass <= 1), "above 0 and at most 1")
    width = _interval(low, high)[2]
    xp = _namespace(horizon, mass, width)
    return jnp.asarray(xp.sqrt(8 * abs(xp.log(mass)) / horizon) / width)


def squared_loss(
    inv_temp: Values | None = None,
    *,
    low: Values = 0.0,
    high: Values = 1.0,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
) -> PredictionRule:
    """The average prediction under the loss (y − a)², for predictions and outcomes in [low, high].

    The loss is λ-exp-concave there for λ ≤ 1/(2·(high − low)²), so the regret is at most
    log(1/π)/λ. That limit is the default rate. The other arguments are those of
    `exponential_weights`.

    Examples:
      >>> from jsoftmin import experts
      >>> print(experts.squared_loss(low=-1, high=1).inv_temp)
      0.125
    """
    low, high, width = _interval(low, high)
    rate = _rate(inv_temp, 0.5 / width / width, "1/(2·(high − low)²)")
    return _SquaredLoss(rate, *_experts(weights, log_weights, where), axis, False, low, high)


def logistic_loss(
    inv_temp: Values | None = None,
    *,
    max_score: Values,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
) -> PredictionRule:
    """The average score under the loss log(1 + exp(−(2y − 1)·s)), for y in {0, 1}.

    For |s| ≤ `max_score` the loss is λ-exp-concave for λ ≤ exp(−max_score), so the regret is at
    most log(1/π)/λ. That limit is the default rate. The other arguments are those of
    `exponential_weights`.

    Examples:
      >>> from jsoftmin import experts
      >>> rule = experts.logistic_loss(max_score=2)
      >>> loss, _ = rule.update([-2.0, 2.0], 1, rule.init(2))
      >>> print(f"{rule.inv_temp:.4f} {loss:.4f}")
      0.1353 0.6931
    """
    high = _scalar("max_score", max_score)
    high = _checked("max_score", high, (high > 0) & (high < np.inf), "positive and finite")
    rate = _rate(inv_temp, _namespace(high).exp(-high), "exp(−max_score)")
    return _LogisticLoss(rate, *_experts(weights, log_weights, where), axis, False, -high, high)


def log_loss(
    inv_temp: Values = 1.0,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
) -> PredictionRule:
    """The sequential mixture q = Σ w·p under the loss −log q(x).

    Each prediction is a distribution along an extra last axis, and the outcome x is an index into
    it. The regret is at most log(1/π)/λ for λ ≤ 1. At λ = 1, Π q(x) = Σ π·Π p(x) exactly. An
    expert that gives an outcome probability 0 has weight 0 from then on. The other arguments are
    those of `exponential_weights`, which takes log-likelihoods and densities.

    Examples:
      >>> from jsoftmin import experts
      >>> rule, coins = experts.log_loss(), [[0.5, 0.5], [1.0, 0.0]]
      >>> loss, state = rule.update(coins, 1, rule.init(2))
      >>> print(f"{loss:.4f}", rule.predict(coins, state))
      1.3863 [0.5 0.5]
    """
    rate = _rate(inv_temp, 1.0, "the rate of the Bayesian mixture")
    return _LogLoss(rate, *_experts(weights, log_weights, where), axis, False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _AnyLoss(LossRule):
    _pays_mix_loss = True

    def _allows(self, inputs: Any) -> Any:
        return inputs < np.inf if self.maximize else inputs > -np.inf

    def _allowed(self) -> str:
        return f"finite or {'-' if self.maximize else '+'}inf"

    def _own_loss(self, standing: Standing, losses: Array, prediction: Any, outcomes: Any) -> Array:
        return standing.mix_loss(losses, standing.inv_temp)


class _InRange:
    low: Array
    high: Array

    def _allows(self, inputs: Any) -> Any:
        dtype = checks.working_dtype(inputs.dtype)  # float32(0.1) is within high=0.1.
        floats = inputs.astype(dtype)
        allowed = (floats >= self.low.astype(dtype)) & (floats <= self.high.astype(dtype))
        if isinstance(inputs, np.ndarray):  # The conversion to JAX must not blur the range.
            exact = np.where(allowed, inputs, 0).astype(np.float64)
            moved = abs(exact.astype(checks.float_type(inputs.dtype)) - exact)
            allowed &= moved <= 1e-3 * (self.high - self.low)
        return allowed

    def _allowed(self) -> str:
        text = f"in the rule's range [{self.low:g}, {self.high:g}] (clip, or widen the range)"
        if self.high - self.low < 1e-4 * abs(self.high):
            text += ", which float32 is too coarse for (subtract an offset, or enable float64)"
        return text


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BoundedLoss(_InRange, LossRule):
    """The rule that `bounded_loss` makes."""

    low: Array
    high: Array

    def sample(self, key: Array, state: State) -> Array:
        """Draws the expert to follow next, as a flat index; −1 for an empty or invalid instance."""
        return _sample(self, self._check_state(state), state, key)

    def _own_loss(self, standing: Standing, losses: Array, prediction: Any, outcomes: Any) -> Array:
        return standing.average(losses)

    def _overhead(self, count: Array, inv_temp: Array) -> Array:
        width = (self.high - self.low).astype(inv_temp.dtype)
        overhead = jnp.where(count > 0, inv_temp, 0) * width * width * count.astype(width.dtype) / 8
        return jnp.where(count < MAX_COUNT, overhead, jnp.inf)


@jax.jit
def _sample(rule: BoundedLoss, given: Arguments, state: State, key: Array) -> Array:
    logits = standing_of(rule, given, state).gibbs.log_weights()
    choice = jax.random.categorical(key, logits, mode="high")
    return jnp.where((logits > -jnp.inf).any(-1) & ~jnp.isnan(logits).any(-1), choice, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _SquaredLoss(_InRange, PredictionRule):
    low: Array
    high: Array

    def _expert_losses(self, inputs: Array, outcomes: Any) -> Array:
        return jnp.square(inputs - outcomes.astype(inputs.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _LogisticLoss(_InRange, PredictionRule):
    low: Array
    high: Array

    def _allows_outcome(self, outcomes: Any, inputs: Any) -> Any:
        return _is_index(outcomes, 2)

    def _allowed_outcome(self, inputs: Any) -> str:
        return "0 or 1"

    def _expert_losses(self, inputs: Array, outcomes: Any) -> Array:
        return log_add_exp(jnp.where(outcomes.astype(bool), -inputs, inputs), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _LogLoss(PredictionRule):
    _event_rank = 1

    def _allows(self, inputs: Any) -> Any:
        is_half = jnp.issubdtype(inputs.dtype, jnp.floating) and inputs.dtype.itemsize < 4
        inputs = inputs.astype(checks.working_dtype(inputs.dtype))
        mass = _namespace(inputs).where(inputs >= 0, inputs, np.nan).sum(-1)
        return abs(mass - 1) <= (2e-2 if is_half else 1e-4)

    def _allowed(self) -> str:
        return "non-negative and sum to 1 along the last axis (take a softmax of logits)"

    def _quoted(self, inputs: np.ndarray) -> np.ndarray:
        least = inputs.min(-1, initial=0)
        return np.where(least < 0, least, inputs.clip(0).sum(-1))

    def _allows_outcome(self, outcomes: Any, inputs: Any) -> Any:
        return _is_index(outcomes, inputs.shape[-1])

    def _allowed_outcome(self, inputs: Any) -> str:
        return f"a whole number from 0 to {inputs.shape[-1] - 1}"

    def _expert_losses(self, inputs: Array, outcomes: Any) -> Array:
        chance = jnp.take_along_axis(inputs, outcomes.astype(jnp.int32)[None], 0)[0]
        return jnp.where(chance > 0, -log(jnp.where(chance > 0, chance, 1)), jnp.inf)

    def _own_loss(self, standing: Standing, losses: Array, prediction: Any, outcomes: Any) -> Array:
        return standing.mix_loss(losses, jnp.ones_like(standing.inv_temp))


def _is_index(x: Any, length: int) -> Any:
    x = x.astype(checks.working_dtype(x.dtype))
    return (x >= 0) & (x < length) & (x == x.round())


def _namespace(*arrays: Any) -> Any:
    """NumPy if it can serve, which keeps concrete values concrete inside jit."""
    return jnp if any(map(checks.is_traced, arrays)) else np


def _parameter(name: str, value: Values) -> Any:
    array = checks.as_real(name, value)
    return array.astype(float) if checks.is_traced(array) else np.asarray(array, np.float64)


def _scalar(name: str, value: Values) -> Any:
    return _parameter(name, checks.as_scalar(name, value))


def _checked(name: str, value: Any, valid: Any, rule: str) -> Any:
    """`value`, which is refused where it is not valid, or NaN there if that is traced."""
    if checks.is_traced(valid):
        return jnp.where(valid, value, jnp.nan)
    checks.require(name, value, np.asarray(valid), rule)
    return value


def _interval(low: Values, high: Values) -> tuple[Any, Any, Any]:
    """The ends and the width."""
    first, last = _scalar("low", low), _scalar("high", high)
    first = _checked("low", first, abs(first) < np.inf, "finite")
    last = _checked("high", last, (last > first) & (last < np.inf), "finite and above low")
    return first, last, last - first


def _rate(inv_temp: Any, limit: Any = None, formula: str = "", is_bad: Any = False) -> Any:
    """A rate from 0 to `limit`, which is also the default. It is NaN where `is_bad`."""
    if inv_temp is None and limit is not None:
        return _namespace(limit).asarray(limit)
    rate = _parameter("inv_temp", inv_temp)
    rate = _checked("inv_temp", rate, rate >= 0, checks.INV_TEMP_RULE)
    if limit is not None:
        rule = "" if checks.is_traced(limit) else f"at most {limit:.6g}, {formula}"
        valid = rate <= limit * (1 + _ROUNDING)
        rate = _checked("inv_temp", rate, valid, f"{rule}, for the regret bound to hold")
        rate = _namespace(rate, limit).where(rate > limit, limit, rate)
    return _namespace(rate, is_bad).where(is_bad, np.nan, rate)


def _experts(
    weights: Values | None, log_weights: Values | None, where: Values | None
) -> tuple[Any, Any]:
    """The prior and the mask as arrays. They are checked against a state, which gives the shape."""
    mask = None if where is None else checks.as_real("where", where)
    return one_prior(weights, log_weights), mask
