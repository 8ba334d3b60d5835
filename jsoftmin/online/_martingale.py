"""A conformal test martingale: evidence that a stream's thresholds are not exchangeable."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsoftmin._backend.elementary import divide, exp, log, log1p, log_add_exp
from jsoftmin._backend.mesh import gathered
from jsoftmin._base import checks
from jsoftmin._base.arrays import choose
from jsoftmin._base.checks import Axis, Values
from jsoftmin._base.export import exportable
from jsoftmin._calibrate.scores import Scores
from jsoftmin.online._stream import (
    Stream,
    check_between,
    check_state,
    check_stream,
    increment,
)

_POWERS = (0.1, 0.25, 0.5, 0.75, 0.9)  # The ε of the bets ε·p^(ε − 1), on each of the two tails.
_PATIENCE = 100  # The capital not yet staked after t instances is 1/(1 + log(1 + t/_PATIENCE)).
_EPOCH = checks.MAX_COUNT - 1  # Ranks restart after this many, so that n + 1 fits in an int32.
_GENERATOR = "threefry2x32"


@exportable
class MartingaleState(NamedTuple):
    """All that a martingale remembers.

    Attributes:
      alarm: Whether the martingale has ever reached 1/`false_alarm`.
      log_martingale: The logarithm of its present value.
      log_stakes: The logarithm of each bet's capital.
      landmarks: The first `memory` thresholds of this epoch.
      tiebreaks: The random number that orders each landmark among its equals.
      ranks: Each landmark's rank among all the instances of this epoch.
      num_instances: The instances of this epoch.
      num_epochs: The finished epochs, of 2³¹ − 2 instances each.
      num_rejected: The steps left out for traced bad input.
      seed: The data of the random key, as plain integers.
    """

    alarm: Array
    log_martingale: Array
    log_stakes: Array
    landmarks: Array
    tiebreaks: Array
    ranks: Array
    num_instances: Array
    num_epochs: Array
    num_rejected: Array
    seed: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Martingale:
    """The result of `martingale`. It is a pytree, so it may be an argument of jit."""

    stream: Stream
    false_alarm: Any
    memory: int = dataclasses.field(metadata={"static": True})

    def init(self, key: Array) -> MartingaleState:
        """The state before the first instance. Pass any calibration set to `update` first.

        Args:
          key: A JAX random key that did not generate the data.
        """
        return MartingaleState(
            jnp.zeros((), bool),
            jnp.zeros((), float),
            jnp.full((2, len(_POWERS)), -jnp.inf, float),
            jnp.zeros(self.memory, float),
            jnp.zeros(self.memory, jnp.uint32),
            jnp.zeros(self.memory, jnp.int32),
            num_instances=jnp.zeros((), jnp.int32),
            num_epochs=jnp.zeros((), jnp.int32),
            num_rejected=jnp.zeros((), jnp.int32),
            seed=jax.random.bits(key, (2,), jnp.uint32),
        )

    def update(
        self,
        costs: Values,
        state: MartingaleState,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        log_weights: Values | None = None,
    ) -> tuple[Array, MartingaleState]:
        """Bets on each of one step's instances, in a random order.

        Args:
          costs: One instance or a batch. Instances with no finite candidate are left out.
          state: The state after the last step.
          where: As in `softmin`.
          weights: This step's prior, if it changes.
          log_weights: Likewise.

        Returns:
          The logarithm of the martingale, and the next state, whose `alarm` is the verdict. If
          traced input is bad, the logarithm is NaN and the step only adds 1 to `num_rejected`.

        Raises:
          ValueError: If a concrete cost is NaN or −inf.
        """
        state = check_state(state, MartingaleState)
        scores = self.stream.read(costs, where, weights, log_weights)
        return _update(self.false_alarm, scores, state)


def martingale(
    tol: Values | None = None,
    false_alarm: ArrayLike = 0.01,
    *,
    rtol: Values | None = None,
    criterion: str = "error",
    normalize: bool = True,
    memory: int = 256,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    maximize: bool = False,
) -> Martingale:
    """Raises an alarm when the thresholds drift, upwards or downwards.

    While the instances are exchangeable, their randomised conformal p-values are independent and
    uniform. Each instance t starts a bet with a share w(t) of the capital, so that

        M(n) = Σ_{t ≤ n} w(t)·mean_f Π_{t ≤ i ≤ n} f(p_i) + Σ_{t > n} w(t)

    is a martingale, for f(p) = ε·p^(ε − 1) and its mirror image. By Ville's inequality, the chance
    that it *ever* reaches 1/`false_alarm` is at most `false_alarm`. As w(t) ≈ 1/(t·log²t), a calm
    stretch of t instances costs only about log t nats of evidence.

    Arguments not listed below are those of `threshold`. `axis` is that of one step's costs, and a
    prior holds for the whole stream.

    Args:
      false_alarm: The chance of any alarm on an endless exchangeable stream, in (0, 1).
      memory: How many thresholds to keep. The state, and the time for an instance, are
        proportional to it. The rate holds at any size; p-values resolve about 1/`memory`.

    References:
      Vovk, Nouretdinov and Gammerman (2003), *Testing exchangeability on-line*.

    Examples:
      >>> test = martingale(tol=0.1)
      >>> _, state = test.update([[0.0, 0.3]] * 200, test.init(jax.random.key(0)))
      >>> print(state.alarm)
      False
      >>> _, state = test.update([[0.0, 1.0]] * 20, state)
      >>> print(state.alarm)
      True
    """
    return Martingale(
        check_stream(tol, rtol, weights, log_weights, criterion, normalize, axis, maximize),
        check_between("false_alarm", false_alarm, 0, 1, "strictly between 0 and 1"),
        checks.static_integer("memory", memory, 1),
    )


def _rank(
    state: MartingaleState, score: Array, tiebreak: Array, uniform: Array
) -> tuple[Array, MartingaleState]:
    """The p-values of both tails, and the state with the score counted.

    Among n earlier scores, a new one falls in each of the n + 1 gaps with equal chance. The ranks
    of the landmarks on either side of it say which gaps are possible, and `uniform` picks a point
    in them. So the p-value is exactly uniform, though only the landmarks are stored.
    """
    dtype, full = state.landmarks.dtype, state.num_instances == _EPOCH
    n = jnp.where(full, 0, state.num_instances)
    slots = jnp.arange(len(state.ranks), dtype=jnp.int32)
    larger = jnp.where(
        state.landmarks == score, state.tiebreaks > tiebreak, state.landmarks > score
    )
    low = jnp.max(jnp.where((slots < n) & ~larger, state.ranks, 0))
    high = jnp.min(jnp.where((slots < n) & larger, state.ranks, n + 1))
    beyond, within = jnp.stack([low, n + 1 - high]).astype(dtype), (high - low).astype(dtype)
    p_values = divide(beyond + within * jnp.stack([uniform, 1 - uniform]), (n + 1).astype(dtype))
    return p_values, state._replace(
        landmarks=jnp.where(slots == n, score, state.landmarks),
        tiebreaks=jnp.where(slots == n, tiebreak, state.tiebreaks),
        ranks=jnp.where(slots == n, low + 1, state.ranks + larger.astype(jnp.int32)),
        num_instances=n + 1,
        num_epochs=increment(state.num_epochs, full),
    )


def _bet(state: MartingaleState, p_values: Array, log_limit: Array) -> MartingaleState:
    """Stakes the newest instance's share of the capital, and settles every bet."""
    dtype = p_values.dtype
    earlier = state.num_epochs.astype(dtype) * _EPOCH + (state.num_instances - 1).astype(dtype)
    before, growth = 1 + log1p(earlier / _PATIENCE), log1p(divide(1, earlier + _PATIENCE))
    after = before + growth
    # 1/before − 1/after would cancel.
    stake = divide(growth, before * after * state.log_stakes.size)
    powers = np.array([_POWERS], dtype)
    payoff = np.log(powers) + (powers - 1) * log(p_values)[:, None]
    log_stakes = log_add_exp(state.log_stakes, log(stake)) + payoff
    largest = log_stakes.max()
    log_martingale = log_add_exp(largest + log(exp(log_stakes - largest).sum()), -log(after))
    alarm = state.alarm | (log_martingale >= log_limit)
    return state._replace(alarm=alarm, log_martingale=log_martingale, log_stakes=log_stakes)


@jax.jit
def _update(
    false_alarm: Array, batch: Scores, state: MartingaleState
) -> tuple[Array, MartingaleState]:
    dtype, size = state.landmarks.dtype, batch.values.size
    log_limit = -log(false_alarm).astype(dtype)
    key = jax.random.wrap_key_data(state.seed, impl=_GENERATOR)
    bits = jax.random.bits(key, (4 * size + 2,), jnp.uint32)
    order, tiebreaks, *draws = bits[2:].reshape(4, size)
    # Midpoints of a grid: neither tail's p-value is 0, and a convex bet's mean is at most 1.
    uniform, jitter = (((x >> 9).astype(dtype) + 0.5) * 2.0**-23 for x in draws)
    # Programs for different batch shapes may round one threshold differently. Without the jitter,
    # a stream of repeated instances would seem to drift when the shape changes.
    width = 4 * math.sqrt(jnp.finfo(batch.values.dtype).eps)
    scores = gathered(batch.values).astype(dtype) * (1 - width * jitter)
    _, scores, counted = lax.sort((order, scores, gathered(batch.counted)), num_keys=1)

    def observe(state: MartingaleState, row: tuple[Array, ...]) -> tuple[MartingaleState, None]:
        p_values, ranked = _rank(state, *row[1:])
        return choose(row[0], _bet(ranked, p_values, log_limit), state), None

    bad = jnp.any(jnp.isnan(batch.values)) | jnp.isnan(log_limit)
    # This also makes the carry depend on the data, so that its type is right inside shard_map.
    state = choose(bad, state, state._replace(seed=bits[:2]))
    state, _ = lax.scan(observe, state, (counted & ~bad, scores, tiebreaks, uniform))
    state = state._replace(num_rejected=increment(state.num_rejected, bad))
    return jnp.where(bad, jnp.nan, state.log_martingale), state
