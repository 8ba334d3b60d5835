"""Measures 64-bit NumPy costs from each instance's best, so that rounding loses no gap."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin._backend.barriers import as_unknown
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis


def on_host(tree: Any) -> Any:
    """The tree with its concrete arrays in NumPy, whose operations no outer jit traces."""
    return jax.tree.map(lambda x: x if checks.is_traced(x) else np.asarray(x), tree)


def would_round(costs: Any) -> bool:
    """Whether this is a NumPy array that JAX's float type cannot hold exactly."""
    if isinstance(costs, jax.Array) or (dtype := checks.float_type(costs.dtype)) == costs.dtype:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        parts = costs.flat[:8], costs  # The first few nearly always settle it.
        return any((x.astype(dtype).astype(x.dtype) != x).any() for x in parts)


def from_best(costs: np.ndarray, axis: Axis, present: Any, maximize: bool) -> Any:
    """Each cost less the best of those `present` along `axis`."""
    if checks.is_traced(present):
        return _in_two_parts(costs, present, lambda x: x.min(axis, keepdims=True), maximize)
    is_float = costs.dtype.kind not in "iu"
    low, high = (
        (-np.inf, np.inf) if is_float else (np.iinfo(costs.dtype).min, np.iinfo(costs.dtype).max)
    )
    extreme: Any = np.maximum if maximize else np.minimum
    best = extreme.reduce(
        costs, axis, keepdims=True, where=present, initial=low if maximize else high
    )
    if is_float:
        with np.errstate(over="ignore"):
            return costs - np.where(np.isfinite(best), best, 0)
    # A difference may wrap round as a signed integer, but is right as an unsigned one.
    distance = (np.maximum(costs, best) - np.minimum(costs, best)).astype(
        f"u{costs.dtype.itemsize}"
    )
    return np.where(costs < best, -1.0, 1.0) * distance


def from_segment_best(ids: Any, count: int, costs: Any, present: Any, maximize: bool) -> Any:
    """`from_best` for the segments of the first axis. The ids are below `count`."""
    if checks.is_traced(ids) or checks.is_traced(present):
        return _in_two_parts(
            costs, present, lambda x: jax.ops.segment_min(x, ids, count)[ids], maximize
        )
    costs = costs if costs.dtype.kind == "f" else costs.astype(np.longdouble)
    extreme, worst = (np.maximum, -np.inf) if maximize else (np.minimum, np.inf)
    finite = np.where(present & np.isfinite(costs), costs, worst)
    best = np.full((count, *finite.shape[1:]), worst, finite.dtype)
    extreme.at(best, ids, finite)
    return costs - np.where(np.isfinite(best), best, 0)[ids]


def _in_two_parts(
    costs: np.ndarray, present: Any, least: Callable[[Array], Array], maximize: bool
) -> Array:
    """If the best is known only at run time, each cost travels as the sum of two floats."""
    rounded = checks.in_float_type("costs", costs)
    with np.errstate(invalid="ignore"):
        rest = np.where(np.isfinite(rounded), costs.astype(np.longdouble) - rounded, 0)
    rounded, rest = as_unknown((rounded, rest.astype(rounded.dtype)))
    sign = -1 if maximize else 1
    best = sign * least(jnp.where(present & jnp.isfinite(rounded), sign * rounded, jnp.inf))
    return (rounded - jnp.where(jnp.isfinite(best), best, 0)) + rest
