"""The rule for instances that are correlated within episodes, where each episode counts once."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsoftmin._backend.elementary import divide, log, log1p, ratio
from jsoftmin._backend.mesh import axis_names, count
from jsoftmin._base.margins import noise
from jsoftmin._quantile.rule import Rule


def episode_weights(counted: Array, rule: Rule, dtype: DTypeLike) -> tuple[Array, Array]:
    """Each instance's share of its episode, and minus the total weight that may be missed.

    The second is positive if there are too few episodes.
    """
    within = tuple(axis for axis in range(counted.ndim) if axis != rule.episode_axis)
    lengths = jnp.sum(counted, within, jnp.int32, keepdims=True)
    number, level = count(lengths > 0, rule.pool.axis_name), rule.level
    n, alpha = number.astype(dtype), level.alpha(dtype) * (1 - noise(dtype))
    if level.risk is None:  # The new episode may be missed entirely.
        allowed = alpha * (n + 1) - 1
    else:
        allowed = n * _largest_miss_rate(n, alpha, level.risk.astype(dtype))
    most = lengths.size * lax.axis_size(axis_names(rule.pool.axis_name))
    needed = jnp.where(level.rank(number, most) > number, 1, -jnp.maximum(allowed, 0))
    return ratio(counted.astype(dtype), lengths.astype(dtype)), needed


def _largest_miss_rate(n: Array, alpha: Array, risk: Array) -> Array:
    """The largest r with exp(−n·KL(r‖α)) ≤ risk, by bisection.

    By Hoeffding's inequality, n independent episodes whose true miss rate exceeds α show a rate of
    r or less with no more than that chance.
    """

    def halve(i: Array, low: Array) -> Array:
        r = low + alpha * 0.5 ** (i + 1).astype(alpha.dtype)
        divergence = r * log1p(divide(r - alpha, alpha))
        divergence += (1 - r) * log1p(divide(alpha - r, 1 - alpha))
        return jnp.where(n * divergence >= -log(risk), r, low)

    return lax.fori_loop(jnp.int32(0), jnp.int32(16), halve, jnp.zeros_like(n * alpha * risk))
