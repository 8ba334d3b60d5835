"""Generators for the cost vectors of the paper's experiments."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin._base import checks

REGIMES = {
    1: ("sharp", "moderate", "flat"),
    2: ("isolated", "few-near", "many-near"),
    3: ("safe-dominant", "ambiguous-risk", "flat"),
}
"""`REGIMES[i]` names the regimes of Experiment i, in the order of its mixture."""
RISKY = np.array([False, True, True, False, False, False])

# For each regime, groups of (how many candidates, least excess, greatest excess).
_EXPERIMENT1 = (
    ((1, 0.0, 0.0), (1, 0.0, 0.02), (18, 1.0, 3.0)),
    ((1, 0.0, 0.0), (4, 0.0, 0.06), (15, 0.5, 2.0)),
    ((1, 0.0, 0.0), (10, 0.0, 0.12), (9, 0.2, 1.0)),
)
_EXPERIMENT2 = (
    ((1, 0.0, 0.0), (1, 0.35, 0.55), (6, 0.90, 1.60), (12, 1.80, 3.20)),
    ((1, 0.0, 0.0), (4, 0.01, 0.04), (6, 0.20, 0.55), (9, 0.65, 1.40)),
    ((1, 0.0, 0.0), (10, 0.00, 0.02), (6, 0.03, 0.10), (3, 0.10, 0.35)),
)
# For each regime, groups of (how many actions, mean true value, its standard deviation).
_EXPERIMENT3 = (
    ((1, 1.10, 0.10), (2, 0.90, 0.06), (3, 0.40, 0.08)),
    ((1, 1.00, 0.03), (1, 1.05, 0.03), (1, 1.01, 0.03), (3, 0.55, 0.08)),
    ((1, 1.00, 0.03), (1, 0.99, 0.03), (1, 0.98, 0.03), (1, 0.95, 0.03), (2, 0.55, 0.06)),
)

# The paper states none of these. They were fitted to its tables.
_EXPERIMENT2_NOISE = 0.0085
_SAFE_NOISE, _RISKY_NOISE, _RISKY_BIAS = 0.04, 0.16, 0.12
_FAILURE_ABOVE_ONE, _FAILURE_OTHERWISE, _FAILURE_REWARD = 0.46, 0.30, -1.51


class Population(NamedTuple):
    """A sample of instances.

    Attributes:
      costs: One instance a row.
      regime: The index of each instance's geometry in the mixture.
    """

    costs: Array
    regime: Array


class Bandit(NamedTuple):
    """A sample of one-step decisions, one a row. Action 0 is safe, and 1 and 2 are risky.

    Attributes:
      costs: Minus the estimated action values, which is all that a policy sees.
      regime: The index of each instance's geometry in the mixture.
      true_values: The nominal action values Q*.
      rewards: What each action would pay if it were taken.
      adverse: Whether each action would fail.
    """

    costs: Array
    regime: Array
    true_values: Array
    rewards: Array
    adverse: Array


def experiment1(
    key: Array, size: int, mixture: Sequence[float] = (1 / 3, 1 / 3, 1 / 3)
) -> Population:
    """Instances of 20 candidates from the paper's Experiment 1 (section 6.1).

    The paper states neither the number of candidates nor the mixture, and gives no figures from
    which to fit them.

    Args:
      key: A JAX random key.
      size: The number of instances.
      mixture: The shares of the sharp, moderate and flat regimes.

    Examples:
      >>> experiment1(jax.random.key(0), 5).costs.shape
      (5, 20)
    """
    return _population(key, *_check(mixture, size), _EXPERIMENT1, 0.0)


def experiment2(key: Array, size: int, mixture: Sequence[float] = (0.34, 0.33, 0.33)) -> Population:
    """Instances of 20 candidates from the paper's Experiment 2 (section 6.2).

    The paper leaves out the number of intermediate candidates (6) and the size of the perturbation
    (0.0085). Both were fitted to its tables. The arguments are those of `experiment1`, for the
    isolated, few-near and many-near regimes.

    Examples:
      >>> print(experiment2(jax.random.key(0), 5, (0, 0, 1)).regime)
      [2 2 2 2 2]
    """
    return _population(key, *_check(mixture, size), _EXPERIMENT2, _EXPERIMENT2_NOISE)


def experiment3(key: Array, size: int, mixture: Sequence[float] = (0.35, 0.40, 0.25)) -> Bandit:
    """Decisions among 6 actions from the paper's Experiment 3 (section 6.3).

    The paper leaves out the noise of the estimates and the model of failure. Both were fitted to
    its Table 5, so `rewards` and `adverse` are one of several models that match it. The arguments
    are those of `experiment1`, for the safe-dominant, ambiguous-risk and flat regimes.

    Examples:
      >>> experiment3(jax.random.key(0), 5).rewards.shape
      (5, 6)
    """
    return _bandit(key, *_check(mixture, size))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _population(key: Array, mixture: Array, size: int, regimes: tuple, noise: float) -> Population:
    keys = jax.random.split(key, 4)
    regime, low, high = _draw_regimes(keys[0], mixture, size, regimes)
    costs = jax.random.uniform(keys[1], low.shape, minval=low, maxval=high)
    costs += noise * jax.random.normal(keys[2], low.shape)
    return Population(costs + 0.5 * jax.random.normal(keys[3], (size, 1)), regime)


@functools.partial(jax.jit, static_argnums=2)
def _bandit(key: Array, mixture: Array, size: int) -> Bandit:
    keys = jax.random.split(key, 4)
    regime, mean, sd = _draw_regimes(keys[0], mixture, size, _EXPERIMENT3)
    values = mean + sd * jax.random.normal(keys[1], mean.shape)
    noise, risky = jax.random.normal(keys[2], mean.shape), RISKY[None]
    estimates = values + jnp.where(risky, _RISKY_BIAS + _RISKY_NOISE * noise, _SAFE_NOISE * noise)
    chance = jnp.where(values > 1, _FAILURE_ABOVE_ONE, _FAILURE_OTHERWISE)
    adverse = risky & jax.random.bernoulli(keys[3], chance)
    return Bandit(-estimates, regime, values, jnp.where(adverse, _FAILURE_REWARD, values), adverse)


def _draw_regimes(
    key: Array, mixture: Array, size: int, regimes: tuple
) -> tuple[Array, Array, Array]:
    """Each instance's regime, and the two parameters of each of its candidates."""
    regime = jax.random.choice(key, len(regimes), (size,), p=mixture)
    pairs = np.array([[pair for n, *pair in groups for _ in range(n)] for groups in regimes])
    valid = jnp.all((mixture >= 0) & jnp.isfinite(mixture)) & jnp.any(mixture > 0)
    first, second = jnp.moveaxis(jnp.where(valid, pairs, jnp.nan)[regime], -1, 0)
    return regime, first, second


def _check(mixture: Sequence[float], size: int) -> tuple[Array, int]:
    shares = checks.as_real("mixture", mixture)
    if shares.shape != (3,):
        raise ValueError(f"mixture must hold one share for each of 3 regimes, got {mixture}.")
    rule = "finite and at least 0"
    checks.require_if_concrete("mixture", shares, lambda x: (x >= 0) & (x < np.inf), rule)
    if not (checks.is_traced(shares) or np.any(shares)):
        raise ValueError("mixture is all 0. Give at least one regime a positive share.")
    return jnp.asarray(shares, float), checks.static_integer("size", size, 0)
