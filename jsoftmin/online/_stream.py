"""What the tracker and the martingale share: one step's costs, reduced to thresholds."""

import dataclasses
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._base import checks
from jsoftmin._base.checks import MAX_COUNT, Axis, Values
from jsoftmin._calibrate.scores import Scores, or_raise, threshold_scores
from jsoftmin._criteria import get_criterion
from jsoftmin._quantile.rank import check_count
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.prior import one_prior
from jsoftmin._threshold.goal import Goal, check_goal

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """The arguments of `threshold` that stay the same from step to step."""

    tol: Any
    rtol: Any
    weights: Any
    criterion: str = dataclasses.field(metadata={"static": True})
    normalize: bool = dataclasses.field(metadata={"static": True})
    axis: Axis = dataclasses.field(metadata={"static": True})
    maximize: bool = dataclasses.field(metadata={"static": True})

    @property
    def limits_above(self) -> bool:
        """Whether a λ must be at most the threshold, and not at least."""
        return get_criterion(self.criterion, self.normalize).limits_above

    def worst_case(self, like: Values, weights: Any, log_weights: Any) -> Array:
        """The certain λ for costs in the shape and type of `like`."""
        prior = one_prior(weights, log_weights)
        return _worst_case(*self._check(like, None, prior), prior is not None)

    def read(self, costs: Values, where: Values | None, weights: Any, log_weights: Any) -> Scores:
        """Solves one step's instances. A concrete bad cost raises."""
        prior = one_prior(weights, log_weights)
        given, goal = self._check(costs, where, prior)
        scores = _read(given, goal, prior is not None)
        or_raise(given, scores.values)
        return scores

    def _check(self, costs: Values, where: Values | None, weights: Any) -> tuple[Arguments, Goal]:
        if weights is not None and self.weights is not None:
            raise ValueError(
                "weights was given both for the whole stream and for this step. Drop one of them."
            )
        prior = self.weights if weights is None else weights
        given = check_arguments(costs, self.axis, prior, None, where, self.maximize, self.normalize)
        check_count(math.prod(given.batch_shape))
        return given, check_goal(given, self.tol, self.rtol, self.criterion, self.normalize)


def check_stream(
    tol: Values | None,
    rtol: Values | None,
    weights: Values | None,
    log_weights: Values | None,
    criterion: str,
    normalize: bool,
    axis: Axis,
    maximize: bool,
) -> Stream:
    """Checks what can be checked without costs."""
    prior = one_prior(weights, log_weights)
    get_criterion(criterion, normalize, prior is not None)
    tol = None if tol is None else checks.as_real("tol", tol)
    rtol = None if rtol is None else checks.as_real("rtol", rtol)
    return Stream(tol, rtol, prior, criterion, bool(normalize), axis, bool(maximize))


def check_between(name: str, value: Any, low: float, high: float, rule: str) -> Any:
    """A scalar strictly between `low` and `high`; NaN if it is traced and is not."""
    array = checks.as_scalar(name, value)
    checks.require_if_concrete(name, array, lambda x: (x > low) & (x < high), rule)
    if checks.is_traced(array):
        return lax.stop_gradient(jnp.where((array > low) & (array < high), array, jnp.nan))
    return np.asarray(array, np.float64)


def check_state(state: Any, kind: type[T], expected: tuple[int, ...] = ()) -> T:
    """Refuses anything but the state of one stream, or of one for each group."""
    if not isinstance(state, kind):
        raise TypeError(
            f"state must be a {kind.__name__}, got {type(state).__name__}. "
            "The order is update(costs, state)."
        )
    shape = np.shape(state.num_rejected)  # type: ignore[attr-defined]
    if shape != expected:
        raise ValueError(
            f"state holds streams of shape {shape}, not {expected}. Use jax.vmap to update several."
        )
    return state


def increment(counter: Array, condition: Array) -> Array:
    """Adds 1 if the condition holds, and stops at the largest int32."""
    return counter + (condition & (counter < MAX_COUNT)).astype(counter.dtype)


@jax.jit
def _read(given: Arguments, goal: Goal, prior_varies: Array) -> Scores:
    scores = threshold_scores(*lax.stop_gradient((given, goal)))
    return dataclasses.replace(scores, worst_case=_worst_case(given, goal, prior_varies))


@jax.jit
def _worst_case(given: Arguments, goal: Goal, prior_varies: Array) -> Array:
    worst = lax.stop_gradient(goal.worst_case(given))
    if goal.criterion.limits_above:
        return worst
    return jnp.where(prior_varies & ~jnp.isnan(worst), jnp.inf, worst)
