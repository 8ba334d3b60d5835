"""Priors, and a check of the gradients under one, for the descriptors and the bounds."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose


def priors(rng, dtype):
    """A steep prior and, in float32, the uniform one too."""
    steep = np.exp(4 * rng.normal(size=len(PRIOR))).astype(dtype)
    return [steep, None] if dtype is np.float32 else [steep]


PRIOR = np.float32([1, 2, 3, 0, 5, 4])


def check_gradients(rng, f, oracle, costs, where):
    """Finite at every λ, 0 at the costs that do not count, and right for the first instance."""

    def total(costs, inv_temp, weights, cotangents):
        values = f(costs, inv_temp, weights=weights, where=where)
        return sum(jnp.where(jnp.isinf(x), 0, x * cotangents[k]).sum() for k, x in values.items())

    gradient = jax.jit(jax.grad(total, (0, 1, 2)))
    counts = np.isfinite(costs) & (PRIOR > 0)
    at = np.float64(costs[0, counts[0]]), 1.5, np.float64(PRIOR[counts[0]])
    direction = rng.normal(size=len(at[0])), 0.7, rng.normal(size=len(at[0]))
    after, before = (
        oracle(*(x + step * d for x, d in zip(at, direction, strict=True)))
        for step in (1e-6, -1e-6)
    )
    ones, first = np.ones(len(costs), np.float32), np.eye(len(costs), dtype=np.float32)[0]
    for inv_temp in np.float32([0, 1.5, 1e4, np.inf]):
        gradients = gradient(costs, inv_temp, PRIOR, dict.fromkeys(after, ones))
        assert all(np.isfinite(x).all() for x in gradients), inv_temp
        assert not np.asarray(gradients[0])[~counts].any()
    for name in after:
        cotangents = {key: first * (key == name) for key in after}
        by_cost, by_rate, by_weight = jax.device_get(
            gradient(costs, np.float32(1.5), PRIOR, cotangents)
        )
        slope = by_cost[0, counts[0]] @ direction[0] + by_weight[counts[0]] @ direction[2]
        wanted = (after[name] - before[name]) / 2e-6
        assert_allclose(slope + by_rate * direction[1], wanted, 1e-4, 1e-6, err_msg=name)
