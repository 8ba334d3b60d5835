"""The terms w·exp(−λρ) of a prior in logarithms, either of whose factors may underflow alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import exp
from jsoftmin._softmin.candidates import Tile


class Tilt(NamedTuple):
    """A tile's terms at one λ, scaled so that the largest of each row is 1. It is differentiable.

    Attributes:
      exponent: `lift` − λδ, or −inf for a candidate that is never chosen.
      log_terms: log(mass) + `exponent`.
      lift: The logarithm of each row's scale.
      partition: The sum of the terms; 1 for an empty instance.
    """

    exponent: Array
    log_terms: Array
    lift: Array
    partition: Array

    @classmethod
    def of(cls, tile: Tile, inv_temp: Array) -> "Tilt":
        """Measures the costs and the prior from those of the largest term.

        From the best cost and the largest weight, each could be hundreds of nats away, and their
        sum would lose as many times its last digit.
        """
        signed, row_max, logs = tile.candidates.signed, tile.layout.max, tile.log_weights
        costs, largest = signed(tile.candidates.costs), jnp.finfo(tile.dtype).max
        costs = tile.if_present(costs, jnp.inf)
        best = lax.stop_gradient(jnp.minimum(signed(tile.best), largest))
        is_hard = inv_temp == jnp.inf

        def fall(costs: Array, level: Array) -> Array:
            """−λ·(costs − level), with its limits."""
            gap = jnp.where((costs == -jnp.inf) & (level == -jnp.inf), 0, costs - level)
            never = (gap == jnp.inf) | (is_hard & (gap > 0))
            rate = jnp.where(is_hard, 0, inv_temp)
            return jnp.where(never, -jnp.inf, -rate * jnp.where(never, 0, gap))

        rough = lax.stop_gradient(tile.log_mass + fall(costs, best))
        near_top = jnp.where(rough >= row_max(rough) - 1, lax.stop_gradient(costs), best)
        pivot = jnp.minimum(row_max(near_top), largest)
        exponent = fall(costs, pivot)
        shift = tile.finite_max(logs + exponent)
        log_terms, lift = (logs - shift) + exponent, tile.finite_max(logs) - shift
        partition = jnp.where(tile.is_empty(), 1, 0) + tile.layout.sum(exp(log_terms))
        return cls(exponent + lift, log_terms, lift - fall(pivot, best), partition)
