"""The prior over candidates, given as weights or as their logarithms, and its checks."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin._base import checks
from jsoftmin._base.arrays import along_axis, with_rank
from jsoftmin._base.checks import Axis, Values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogWeights:
    """A prior held as logarithms, which no type's range limits. It goes wherever weights do."""

    values: Any


Prior: TypeAlias = Array | LogWeights
GivenPrior: TypeAlias = Values | LogWeights | None


def one_prior(weights: GivenPrior, log_weights: Values | None) -> Any:
    """Whichever of the two arguments was given, as a pytree of one real array; else None."""
    if log_weights is None:
        is_ready = weights is None or isinstance(weights, LogWeights)
        return weights if is_ready else checks.as_real("weights", weights)  # type: ignore[arg-type]
    if weights is not None:
        raise ValueError("weights and log_weights are two ways to give one prior. Drop one.")
    return LogWeights(checks.as_real("log_weights", log_weights))


def name_and_array(prior: Any) -> tuple[str, Any]:
    """The argument that a prior stands for, and its array."""
    return ("log_weights", prior.values) if isinstance(prior, LogWeights) else ("weights", prior)


def zero_weight(prior: Any) -> float:
    """The entry that means weight 0."""
    return -np.inf if isinstance(prior, LogWeights) else 0


def has_weight(prior: Any) -> Any:
    """Where a prior is positive."""
    return name_and_array(prior)[1] > zero_weight(prior)


def check_prior(prior: Any, costs: Array, axis: Axis, mask: Any, normalize: bool) -> Prior | None:
    """Checks the result of `one_prior`, given the shape and type of the costs."""
    if prior is None:
        return None
    name, array = name_and_array(prior)
    if not normalize:
        raise ValueError(f"normalize=False has no prior, so it takes no {name}. Drop one of them.")
    lined_up = with_rank(line_up(name, array, axis, costs.shape), costs.ndim)
    is_log, dtype = isinstance(prior, LogWeights), checks.working_dtype(costs.dtype)
    if not checks.is_traced(array):
        known = np.asarray(array)
        if not checks.is_traced(mask):
            _refuse_bad_entries(prior, known, along_axis(known, axis, costs.ndim), mask)
        if not is_log and _would_underflow(known.reshape(lined_up.shape), axis, dtype):
            with np.errstate(divide="ignore", invalid="ignore"):
                logs = LogWeights(np.log(known.astype(np.promote_types(known.dtype, float))))
            return check_prior(logs, costs, axis, mask, normalize)
    is_wider = array.dtype.itemsize > 4 and (is_log or array.dtype.kind == "f")
    may_be_subnormal = not is_log and isinstance(array, np.ndarray) and array.dtype.kind == "f"
    if dtype != np.float64 and (is_wider or may_be_subnormal):
        array = _into_float32(lined_up, axis, mask, is_log).reshape(array.shape)
    array = array if isinstance(array, jax.Array) else checks.as_floats(name, array)
    return LogWeights(array) if is_log else array


def line_up(name: str, array: Any, axis: Axis, shape: tuple[int, ...]) -> Any:
    """A prior's array, in a shape that broadcasts to that of the costs."""
    if array.ndim != 1:
        checks.check_broadcasts(name, array.shape, shape, "the shape of costs")
    elif isinstance(axis, int):
        checks.check_broadcasts(name, array.shape, (shape[axis],), "the candidate axis")
    else:
        raise ValueError(
            f"{name} is 1-D, and axis={axis} does not say which axis it lies along. Give it the "
            f"{len(shape)} axes of costs, with length 1 where it is shared."
        )
    return along_axis(array, axis, len(shape))


def _refuse_bad_entries(prior: Any, known: np.ndarray, lined_up: np.ndarray, mask: Any) -> None:
    name, zero = name_and_array(prior)[0], zero_weight(prior)
    valid = (known >= zero) & (known < np.inf)
    if mask is not None and not valid.all():
        known, valid = lined_up, valid.reshape(lined_up.shape) | ~np.asarray(mask)
    checks.require(name, known, valid, "finite or -inf" if zero else "finite and non-negative")
    if known.size and (known == zero).all():
        raise ValueError(f"{name} are all {zero}. Give at least one candidate a positive weight.")


def _would_underflow(weights: np.ndarray, axis: Axis, dtype: np.dtype) -> bool:
    """Whether some weight's share of its instance's total is too small for the type."""
    counts = (weights > 0) & (weights < np.inf)
    least = np.where(counts, weights, np.inf).min(axis, initial=np.inf)
    with np.errstate(over="ignore"):
        total = np.where(counts, weights, 0).sum(axis, np.promote_types(weights.dtype, float))
    return bool((least < 4 * np.finfo(dtype).tiny * total).any())


def _into_float32(array: Any, axis: Axis, mask: Any, is_log: bool) -> Any:
    """Makes each largest weight 1, or likelihoods such as 1e-200 would all round to 0."""
    on_host = isinstance(array, np.ndarray)
    xp: Any = np if on_host else jnp
    array, counts = array.astype(np.promote_types(array.dtype, np.float32)), array < np.inf
    if on_host and checks.is_traced(mask):
        counts &= not is_log  # The largest may be masked, and subtracting it would lose the others.
    elif mask is not None:
        shared = tuple(i for i, n in enumerate(array.shape) if n == 1)
        counts = counts & with_rank(xp.asarray(mask), array.ndim).any(shared, keepdims=True)
    largest = array.max(axis, keepdims=True, initial=-np.inf, where=counts)
    largest = largest if on_host else jax.lax.stop_gradient(largest)
    with np.errstate(over="ignore"):  # Only a masked weight can overflow, or a logarithm of 0.
        if is_log:
            return (array - xp.where(largest > -np.inf, largest, 0)).astype(np.float32)
        return (array / xp.where(largest > 0, largest, 1)).astype(np.float32)
