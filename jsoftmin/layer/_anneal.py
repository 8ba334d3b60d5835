"""The default temperature: it holds the Gibbs weights at a falling share of their entropy range.

Entropy has no units and no offset, and it corrects itself: heads that merge raise λ, which parts
them. The constants come from the tuning tasks of ``benchmarks.layer_trials``.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import logit

from jsoftmin._backend.elementary import exp, log, log1p
from jsoftmin._base.arrays import choose, is_positive_and_finite
from jsoftmin._calibrate.mean import mean_value, solve_mean
from jsoftmin._criteria.entropy import ENTROPY
from jsoftmin._quantile.pool import Pool, Sample
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._threshold.goal import Goal
from jsoftmin.layer._penalties import JUMP
from jsoftmin.layer._settings import Settings
from jsoftmin.layer._state import RUNNING, UNCALIBRATED, State

# The share's log-odds fall from the first to the last, linearly in log(1 + step/_EARLY_STEPS).
_FIRST_LOG_ODDS, _LAST_LOG_ODDS, _EARLY_STEPS = 6.0, -4.5, 10.0

# A loss on the weights rescales the costs to get the sharpness it wants, and a λ that kept
# following would chase it without end. So λ goes through three stages:
# 1. Nearly uniform weights make the model enlarge its costs, so their scale comes to be set by the
#    optimiser's steps, and not by the initialisation.
_SOFT_SHARE, _SOFT_PROGRESS = 0.92, 0.4
# 2. λ rises, for a model that cannot rescale, in too few steps for one that can to undo its growth.
_SHARP_SHARE, _SHARPENING_STEPS, _SHARPENING_MEMORY = 0.08, 10, 0.8
# 3. λ is settled, and falls only to avert collapse.
_COLLAPSED_SHARE, _SETTLED_FALL = 0.01, 4.0

# The share's log-odds fall by 1 to 2 for each unit of log λ. Near the target, one step along that
# slope does as well as the solver, since the result is averaged over batches anyway.
_SLOPE, _NEAR = 1.5, 3.0

_LONGEST_LAG = math.log(30)  # However the scale jumps, λ stays within this of the batch's own.


def anneal(settings: Settings, state: State, excess: Array, typical: Array) -> State:
    """Moves λ towards the one that meets the schedule on this matrix of excess costs."""
    step = state.step.astype(jnp.float32)
    length = jnp.asarray(settings.anneal_steps, jnp.float32)
    span = log1p(length / _EARLY_STEPS)
    if settings.output == "value":
        progress = jnp.minimum(log1p(step / _EARLY_STEPS) / span, 1)
        share = jax.nn.sigmoid(_FIRST_LOG_ODDS + (_LAST_LOG_ODDS - _FIRST_LOG_ODDS) * progress)
        is_sharpening = is_settled = jnp.bool_(False)
    else:
        since_soft = step - _EARLY_STEPS * (exp(_SOFT_PROGRESS * span) - 1)
        is_settled = since_soft >= _SHARPENING_STEPS
        is_sharpening = (since_soft >= 0) & ~is_settled
        share = jnp.select(
            [is_settled, is_sharpening], [_COLLAPSED_SHARE, _SHARP_SHARE], _SOFT_SHARE
        )
    has_past = (state.status != UNCALIBRATED) & is_positive_and_finite(state.inv_temp)
    real = jnp.where(excess <= JUMP * typical, excess, jnp.inf)
    wanted, n = _at_share(real, share, jnp.where(has_past, state.inv_temp, 0))

    # A moving average of log λ, in which the past weighs as much as a window of instances.
    past = jnp.where(has_past, state.inv_temp, wanted)
    memory = jnp.minimum(settings.window / (settings.window + n), step / (step + 1))
    memory = jnp.where(is_sharpening, _SHARPENING_MEMORY, memory)
    lag = jnp.clip(memory * log(past / wanted), -_LONGEST_LAG, _LONGEST_LAG)
    # Once settled, λ cannot rise again, so one odd batch must not lower it far.
    settled = past * jnp.clip(wanted / past, 1 / _SETTLED_FALL, 1) ** (1 - memory)
    found = jnp.where(is_settled, settled, wanted * exp(lag))

    moved = state._replace(
        status=jnp.full_like(state.status, RUNNING), inv_temp=found, step=state.step + 1
    )
    # With no spread λ changes no weight, so the schedule waits for some.
    accepted = (n > 0) & is_positive_and_finite(found)
    return choose(accepted, moved, state)


def _at_share(excess: Array, share: Array, guess: Array) -> tuple[Array, Array]:
    """The λ whose mean entropy is this share of the way up its range, and how many have a range."""
    ties, finite = (jnp.sum(x, -1, excess.dtype) for x in (excess == 0, excess < jnp.inf))
    has_range = finite > ties
    sample = Sample(Pool(), has_range)
    least, most = sample.mean(log(ties)), sample.mean(log(finite))
    given = Arguments(jnp.where(has_range[:, None], excess, jnp.inf), None, None, 1, False)
    share, guess = share.astype(excess.dtype), guess.astype(excess.dtype)

    entropy, _ = mean_value(ENTROPY, given.candidates(), guess)
    miss = logit((entropy - least) / (most - least)) - logit(share)
    goal = Goal(least + share * (most - least), None, ENTROPY)
    root = lax.cond(
        (guess > 0) & (jnp.abs(miss) < _NEAR),
        lambda: guess * exp(miss / _SLOPE),
        lambda: solve_mean(given, goal, Pool()),
    )
    return root.astype(jnp.float32), sample.size.astype(jnp.float32)
