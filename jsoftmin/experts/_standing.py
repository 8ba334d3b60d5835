"""The weights that the cumulative losses give, and what a round is worth under them."""

import dataclasses
import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide
from jsoftmin._base.arrays import with_rank
from jsoftmin._base.sums import Sum, from_leader
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import Gibbs, relax


def present(experts: Candidates) -> Array:
    """Which experts are unmasked and have weight."""
    return Tile(experts).if_present(jnp.ones_like(experts.costs, bool), False)


class Standing:
    """The experts before a round, or before each of many. They lie along the last axis.

    Attributes:
      candidates: The cumulative losses less the `leader`, with their prior, mask and sign.
      leader: The best cumulative loss, as a constant; None for many rounds.
      inv_temp: λ, in the rank of the losses.
      worst: The infinite loss.
    """

    def __init__(self, experts: Candidates, inv_temp: Array, leader: Any, behind: Array) -> None:
        experts = dataclasses.replace(experts, costs=behind)
        self.candidates = jax.tree.map(lambda x: with_rank(x, behind.ndim), experts)
        self.leader, self.tile = leader, Tile(self.candidates)
        self.inv_temp = self.candidates.per_instance(inv_temp)
        self.worst = experts.signed(jnp.asarray(jnp.inf, self.tile.dtype))

    @classmethod
    def of(cls, experts: Candidates, losses: Sum, inv_temp: Array) -> "Standing":
        """The standing that these cumulative losses give."""
        return cls(experts, inv_temp, *from_leader(losses, present(experts), experts.maximize))

    @cached_property
    def gibbs(self) -> Gibbs:
        """The Gibbs distribution of the losses."""
        return Gibbs(self.candidates, self.inv_temp)

    @property
    def weights(self) -> Array:
        """w ∝ π·exp(−λL)."""
        return self.gibbs.result.weights

    def softmin(self) -> tuple[Array, Array]:
        """−log(Σ π·exp(−λL))/λ as a large and a small term, whose sum would lose digits."""
        return self.leader[..., 0], self.gibbs.result.value[..., 0]

    def average(self, x: Array) -> Array:
        """Σ w·x, for finite x."""
        weights = with_rank(self.weights, x.ndim)
        # The weights sum to 1 only within rounding, a bias that would add up over the rounds.
        first = jnp.sum(weights * x, -1, keepdims=True)
        return first[..., 0] + jnp.sum(weights * (x - first), -1)

    def mix_loss(self, losses: Array, rate: Array) -> Array:
        """−log(Σ w·exp(−rate·ℓ))/rate, for a rate that is infinite only if λ is."""
        # If the leaders fail, the mixture rests on experts whose weights have underflowed. Such a
        # weight is raised to a floor and its loss by as much, which leaves the term as it was.
        gibbs, floor = self.gibbs, math.sqrt(jnp.finfo(losses.dtype).tiny)
        raised = self.tile.if_present((self.weights < floor) & gibbs.finite & (rate > 0), False)
        log_weights = gibbs.log_weights()
        soft = raised & (log_weights > -jnp.inf)
        shift = divide(jnp.where(soft, math.log(floor) - log_weights, 0), jnp.where(soft, rate, 1))
        shift = jnp.where(raised & ~soft, gibbs.excess, shift)
        shifted = dataclasses.replace(
            self.candidates,
            costs=losses + self.candidates.signed(shift),
            weights=jnp.where(raised, floor, self.weights),
        )
        return relax(shifted, rate).value[..., 0]

    def or_nan(self, x: Array) -> Array:
        """`x`, and NaN where the losses so far, the prior or the rate make no sense."""
        return jnp.where(jnp.isnan(self.gibbs.result.best), jnp.nan, x)
