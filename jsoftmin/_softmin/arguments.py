"""The arguments that every function of costs takes, checked before any tracing."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin._base import checks
from jsoftmin._base.arrays import along_axis, with_rank
from jsoftmin._base.checks import Values
from jsoftmin._softmin.candidates import Candidates


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arguments:
    """The checked arguments that every function of costs takes, still in the user's shapes."""

    costs: Array
    weights: Array | None
    where: Array | None
    axis: int = dataclasses.field(metadata={"static": True})
    maximize: bool = dataclasses.field(metadata={"static": True})

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the costs without `axis`."""
        return self.costs.shape[: self.axis] + self.costs.shape[self.axis + 1 :]

    @property
    def length(self) -> int:
        """The number of candidates, N."""
        return self.costs.shape[self.axis]

    @property
    def prior_batch_shape(self) -> tuple[int, ...]:
        """The shape of the weights without `axis`."""
        if self.weights is None or self.weights.ndim <= 1:
            return ()
        axis = self.axis - self.costs.ndim + self.weights.ndim
        return tuple(n for i, n in enumerate(self.weights.shape) if i != axis)

    def varies_by_instance(self, shape: tuple[int, ...]) -> bool:
        """Whether an argument of this batch shape could differ for a new instance."""
        return any(n != 1 for n in shape) or (bool(shape) and shape == self.batch_shape)

    def candidates(self, allows_overflow: bool = False) -> Candidates:
        """Moves `axis` last and converts to the working type. Call it under jit."""
        dtype = checks.working_dtype(self.costs.dtype)
        if self.length == 0:  # One candidate that is never chosen stands in for none.
            none = jnp.sum(jnp.moveaxis(self.costs, self.axis, -1), -1, dtype, keepdims=True)
            return Candidates(
                none + (-jnp.inf if self.maximize else jnp.inf), None, None, self.maximize
            )

        def arrange(x: Array) -> Array:
            x = jnp.moveaxis(with_rank(x, self.costs.ndim), self.axis, -1)
            return x if x.shape[-1] != 1 else jnp.repeat(x, self.length, -1)

        weights = self.weights
        if weights is not None:
            weights = arrange(along_axis(weights, self.axis, self.costs.ndim)).astype(dtype)
        where = None if self.where is None else arrange(self.where)
        origin = self.axis - self.costs.ndim
        costs = arrange(self.costs).astype(dtype)
        return Candidates(costs, weights, where, self.maximize, origin, allows_overflow)

    def restore_axis(self, x: Array) -> Array:
        """An array over the `candidates`, back in the shape of the costs."""
        return jnp.moveaxis(x[..., :0] if self.length == 0 else x, -1, self.axis)

    def check_has_candidates(self) -> "Arguments":
        """Refuses an empty axis, for a caller to which that has no meaning."""
        if self.length == 0:
            raise ValueError(
                f"The shape {self.costs.shape} has no candidates along axis {self.axis}. Give at "
                "least one; it may be masked with `where`."
            )
        return self

    def check_episode_axis(self, episode_axis: int | None) -> int | None:
        """Converts an axis of the costs to one of the batch shape."""
        if episode_axis is None:
            return None
        axis = checks.as_axis("episode_axis", episode_axis, self.costs.shape, "costs")
        if axis == self.axis:
            raise ValueError(f"episode_axis={episode_axis} is the axis of the candidates.")
        return axis - (axis > self.axis)

    def check_inv_temp(self, inv_temp: Values) -> Array:
        """Checks an inverse temperature for these costs."""
        return self.check_per_instance("inv_temp", inv_temp, 0, checks.INV_TEMP_RULE)

    def check_tol(self, tol: Values | None, name: str = "tol") -> Array:
        """Checks a tolerance for these costs."""
        if tol is None:
            raise ValueError("tol is required, got None. Pass the error to allow, in cost units.")
        least = checks.least_tol(self.costs.dtype)
        return self.check_per_instance(name, tol, least, f"positive ({least:.2g} or more)")

    def check_per_instance(self, name: str, value: Values, least: float, rule: str) -> Any:
        array = checks.as_real(name, value)
        if array.ndim:
            checks.check_broadcasts(name, array.shape, self.batch_shape, "the batch shape")
        checks.require_if_concrete(name, array, lambda x: x >= least, rule)
        if isinstance(array, jax.Array):
            return array
        with np.errstate(over="ignore"):  # One type for all Python numbers, hence one trace.
            return array.astype(checks.working_dtype(self.costs.dtype))


def check_arguments(
    costs: Values,
    axis: int,
    weights: Values | None,
    where: Values | None,
    maximize: bool,
    normalize: bool = True,
    keep_level: bool = False,
) -> Arguments:
    """Checks the arguments that every function of costs takes.

    Unless `keep_level`, the result may differ from the costs by a constant in each instance.
    """
    array = checks.as_real("costs", costs)
    if array.ndim == 0:
        raise ValueError(
            "costs is a single number, with no axis of candidates. Give a vector or more. In a "
            "call, the costs come before inv_temp or tol."
        )
    axis = checks.as_axis("axis", axis, array.shape, "costs")
    mask = checks.check_mask(where, array.shape, "costs")
    if keep_level or not _would_round(array):
        array = checks.as_floats("costs", array)
        prior = check_weights(weights, array, axis, mask, normalize)
        return Arguments(array, prior, mask, axis, bool(maximize))

    like: Any = jax.ShapeDtypeStruct(array.shape, checks.float_type(array.dtype))
    prior = check_weights(weights, like, axis, mask, normalize)
    if not (checks.is_traced(prior) or checks.is_traced(mask)):
        present = True if mask is None else np.asarray(mask)
        if prior is not None:
            present = present & (along_axis(np.asarray(prior), axis, array.ndim) > 0)
        array = _from_best(array, axis, present, bool(maximize))
    return Arguments(checks.as_floats("costs", array), prior, mask, axis, bool(maximize))


def _would_round(costs: Any) -> bool:
    if isinstance(costs, jax.Array) or (dtype := checks.float_type(costs.dtype)) == costs.dtype:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        return not np.array_equal(costs.astype(dtype).astype(costs.dtype), costs)


def _from_best(costs: np.ndarray, axis: int, present: Any, maximize: bool) -> np.ndarray:
    """Each cost less its instance's best, so that rounding a large offset loses no gap."""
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


def check_weights(
    weights: Values | None, costs: Array, axis: int, mask: Array | None, normalize: bool
) -> Array | None:
    """Checks a prior, given the shape and type of the costs."""
    if weights is None:
        return None
    if not normalize:
        raise ValueError("normalize=False has no prior, so it takes no weights. Drop one of them.")
    array = checks.as_real("weights", weights)
    if array.ndim == 1:
        checks.check_broadcasts("weights", array.shape, (costs.shape[axis],), "the candidate axis")
    else:
        checks.check_broadcasts("weights", array.shape, costs.shape, "the shape of costs")
    if not (checks.is_traced(array) or checks.is_traced(mask)):
        known = np.asarray(array)
        valid = (known >= 0) & (known < np.inf)
        if mask is not None and not valid.all():
            known = along_axis(known, axis, costs.ndim)
            valid = valid.reshape(known.shape) | ~np.asarray(mask)
        checks.require("weights", known, valid, "finite and non-negative")
        if known.size and not known.any():
            raise ValueError("weights are all 0. Give at least one candidate a positive weight.")
    on_host = not isinstance(array, jax.Array)
    if (
        costs.dtype != np.float64
        and array.dtype.kind == "f"
        and (on_host or array.dtype == np.float64)
    ):
        lined_up = with_rank(along_axis(array, axis, costs.ndim), costs.ndim)
        array = _into_float32_range(lined_up, axis, mask).reshape(array.shape)
    return array if isinstance(array, jax.Array) else checks.as_floats("weights", array)


def _into_float32_range(weights: Any, axis: int, mask: Any) -> Any:
    """Rescales each prior, or likelihoods such as 1e-200 would all round to 0."""
    on_host = isinstance(weights, np.ndarray)
    weights = weights.astype(np.promote_types(weights.dtype, np.float32))
    counts = weights < np.inf
    if mask is not None and not (on_host and checks.is_traced(mask)):
        shared = tuple(i for i, n in enumerate(weights.shape) if n == 1)
        mask = np.asarray(mask) if on_host else mask
        counts = counts & with_rank(mask, weights.ndim).any(shared, keepdims=True)
    largest = weights.max(axis, keepdims=True, initial=0, where=counts)
    if checks.is_traced(largest):
        largest = jax.lax.stop_gradient(largest)
    with np.errstate(over="ignore"):  # Only a masked weight can overflow.
        scaled = weights / (largest + (largest == 0).astype(weights.dtype))
        return scaled.astype(np.float32)
