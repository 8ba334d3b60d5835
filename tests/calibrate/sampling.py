"""Float64 criteria of many instances at once, and repeated calibration on fresh samples."""

import jax
import numpy as np

from tests import oracle

CRITERIA = ["error", "unnormalized", "regret", "kl", "ess", "entropy"]
FLOORS = ["ess", "entropy"]
SIZE, N = 19, 4


def options(name):
    return {"normalize": False} if name == "unnormalized" else {"criterion": name}


def values(name, costs, inv_temp):
    """The criterion under a uniform prior. `inv_temp` broadcasts to the batch."""
    excess = np.float64(costs) - costs.min(-1, keepdims=True)
    inv_temp = np.maximum(np.float64(inv_temp), 1e-100)[..., None]
    if name == "error":
        return oracle.errors(excess, inv_temp)
    terms = np.exp(-np.minimum(inv_temp, 1e100) * excess)
    p = terms / terms.sum(-1, keepdims=True)
    return {
        "unnormalized": np.log(terms.sum(-1)) / inv_temp[..., 0],
        "regret": (p * excess).sum(-1),
        "kl": (p * np.log(np.maximum(p * excess.shape[-1], 1e-300))).sum(-1),
        "ess": 1 / (excess.shape[-1] * (p * p).sum(-1)),
        "entropy": -(p * np.log(np.maximum(p, 1e-300))).sum(-1),
    }[name]


def meets(name, costs, inv_temp, tol):
    value = values(name, costs, inv_temp)
    return value >= tol if name in FLOORS else value <= tol


def trials(rng, dtype, count=4000):
    """Calibration sets, each with a new instance last, and every instance's size."""
    sizes = np.exp(rng.uniform(-2, 0, (count, SIZE + 1)))
    costs = rng.exponential(size=(count, SIZE + 1, N)) * sizes[..., None]
    return costs.astype(dtype), sizes.astype(dtype)


def each(f, *arguments):
    return jax.tree.map(np.asarray, jax.jit(jax.vmap(f))(*arguments))


def padded(costs):
    """The same instances to maximise along axis 0, with a masked NaN and an empty instance."""
    values = np.pad(-costs, ((0, 1), (0, 1)), constant_values=np.nan).T
    return values, {"axis": 0, "where": ~np.isnan(values), "maximize": True}
