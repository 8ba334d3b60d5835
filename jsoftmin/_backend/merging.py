"""The minimum and the sums of exp(−λδ) in one read, where δ is a cost less that minimum.

Each part of a row keeps its sums relative to its own minimum. When two parts merge, the one with
the higher minimum is shifted down by the gap between them.
"""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import exp, expm1
from jsoftmin._base.arrays import horner, reduce_jointly


class Sums(NamedTuple):
    """What the soft-min of a row is made of.

    Attributes:
      least: The minimum.
      inv_temp: λ, which a merge can see only as one of its operands.
      partition: Σ mass·exp(−λδ).
      small: The same less its value at λ = 0, Σ mass·expm1(−λδ); or, if the soft-min is not
        normalised, less one minimiser's term.
      excess: Σ mass·δ, times `scale`. It is right only where λδ is negligible.
    """

    least: Array
    inv_temp: Array
    partition: Array
    small: Array
    excess: Array


def merged_sums(
    axis: int, costs: Array, mass: Array | None, inv_temp: Array, normalize: bool, scale: float
) -> Sums:
    """The `Sums` of each row, with `axis` kept. A candidate of no mass must have a cost of +inf."""
    zero = jnp.zeros_like(costs)
    mass = zero + (1 if mass is None else mass)
    leaves = Sums(costs, zero + inv_temp, mass, zero, zero)
    nothing = Sums(*(jnp.asarray(x, costs.dtype) for x in (jnp.inf, 0, 0, 0, 0)))
    found = reduce_jointly(
        leaves, nothing, functools.partial(_merge, normalize, scale), axis % costs.ndim
    )
    return Sums(*(jnp.expand_dims(x, axis) for x in found))


def _merge(normalize: bool, scale: float, a: Sums, b: Sums) -> Sums:
    is_b_lower, inv_temp = b.least < a.least, jnp.maximum(a.inv_temp, b.inv_temp)
    low, high = (
        Sums(*(jnp.where(is_b_lower, x, y) for x, y in zip(*pair, strict=True)))
        for pair in ((b, a), (a, b))
    )
    is_tied = a.least == b.least
    gap = jnp.where(is_tied, 0, high.least - low.least)
    exponent = jnp.where(is_tied | (gap == jnp.inf), -gap, -inv_temp * gap)
    decay = exp(exponent)
    if normalize:
        small = a.small + b.small + _expm1(exponent, decay) * high.partition
    else:
        small = low.small + decay * high.partition
    shift = jnp.where(high.partition == 0, 0, gap * scale * high.partition)
    partition = low.partition + decay * high.partition
    return Sums(low.least, inv_temp, partition, small, a.excess + b.excess + shift)


def _expm1(u: Array, decay: Array) -> Array:
    """exp(u) − 1 for u ≤ 0. The pass stays bound by memory only if it takes a single exp."""
    if u.dtype != jnp.float32:
        return expm1(u)
    series = horner([1 / math.factorial(k) for k in range(1, 8)], u)
    return jnp.where(u > -0.4, u * series, decay - 1)
