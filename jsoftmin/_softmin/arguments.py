"""The arguments that every function of costs takes, checked before any tracing."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin._backend.barriers import as_unknown
from jsoftmin._base import checks
from jsoftmin._base.arrays import along_axis, with_rank
from jsoftmin._base.checks import Axis, Values
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._softmin.offsets import from_best, on_host, would_round
from jsoftmin._softmin.prior import (
    GivenPrior,
    Prior,
    check_prior,
    has_weight,
    name_and_array,
    one_prior,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arguments:
    """The checked arguments that every function of costs takes, still in the user's shapes."""

    costs: Array
    weights: Prior | None
    where: Array | None
    axis: Axis = dataclasses.field(metadata={"static": True})
    maximize: bool = dataclasses.field(metadata={"static": True})

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes of the candidates, in order, counted from the end."""
        return tuple(i - self.costs.ndim for i in checks.axis_tuple(self.axis))

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the costs without `axis`."""
        return self._without_axes(self.costs.shape)

    @property
    def length(self) -> int:
        """The number of candidates, N."""
        return math.prod(self.costs.shape[i] for i in self.axes)

    @property
    def prior_batch_shape(self) -> tuple[int, ...]:
        """The shape of the weights without `axis`."""
        shape = np.shape(name_and_array(self.weights)[1])
        return self._without_axes(shape) if len(shape) > 1 else ()

    def _without_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n for i, n in enumerate(shape, -len(shape)) if i not in self.axes)

    @property
    def _origin(self) -> int:
        """Where the axes are merged: at the last of them, so that adjacent ones need no copy."""
        return max(self.axes, default=-1)

    def varies_by_instance(self, shape: tuple[int, ...]) -> bool:
        """Whether an argument of this batch shape could differ for a new instance."""
        return any(n != 1 for n in shape) or (bool(shape) and shape == self.batch_shape)

    def candidates(self, allows_overflow: bool = False) -> Candidates:
        """Moves `axis` last and converts to the working type. Call it under jit."""
        dtype = checks.working_dtype(self.costs.dtype)
        if self.length == 0:  # One candidate that is never chosen stands in for none.
            none = jnp.sum(self.move_axis(self.costs), -1, dtype, keepdims=True)
            return Candidates(
                none + (-jnp.inf if self.maximize else jnp.inf), None, None, self.maximize
            )
        weights = self.prior()
        where = None if self.where is None else self.move_axis(self.where)
        is_half = self.costs.dtype != dtype
        costs = self.move_axis(as_unknown(self.costs) if is_half else self.costs).astype(dtype)
        static = self.maximize, self._origin, allows_overflow, self.costs.dtype if is_half else None
        return Candidates(costs, weights, where, *static)

    def prior(self) -> Prior | None:
        """The weights of the `candidates`."""
        dtype, rank = checks.working_dtype(self.costs.dtype), self.costs.ndim
        return jax.tree.map(
            lambda x: self.move_axis(along_axis(x, self.axis, rank)).astype(dtype), self.weights
        )

    def move_axis(self, x: Array) -> Array:
        """An array that broadcasts with the costs, with all the candidates on one last axis."""
        x, axes, origin = with_rank(x, self.costs.ndim), self.axes, self._origin
        shape = [self.costs.shape[i] if i in axes else n for i, n in enumerate(x.shape, -x.ndim)]
        x = jnp.moveaxis(
            jnp.broadcast_to(x, shape), axes, range(origin + 1 - len(axes), origin + 1)
        )
        batch = list(self._without_axes(tuple(shape)))
        batch.insert(len(batch) + 1 + origin, self.length)
        return jnp.moveaxis(x.reshape(batch), origin, -1)

    def restore_axis(self, x: Array) -> Array:
        """Undoes `move_axis`."""
        axes, origin = self.axes, self._origin
        x = jnp.moveaxis(x[..., :0] if self.length == 0 else x, -1, origin)
        x = x.reshape(
            *x.shape[:origin], *(self.costs.shape[i] for i in axes), *x.shape[origin:][1:]
        )
        return jnp.moveaxis(x, range(origin + 1 - len(axes), origin + 1), axes)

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
        axes = checks.axis_tuple(self.axis)
        if axis in axes:
            raise ValueError(f"episode_axis={episode_axis} is the axis of the candidates.")
        return axis - sum(axis > i for i in axes)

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
        if type(value) is float and least <= value < 1e38:  # The usual case, and far faster.
            return checks.working_dtype(self.costs.dtype).type(value)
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
    axis: Axis,
    weights: GivenPrior,
    log_weights: Values | None,
    where: Values | None,
    maximize: bool,
    normalize: bool = True,
    keep_level: bool = False,
    is_read_once: bool = False,
) -> Arguments:
    """Checks the arguments that every function of costs takes.

    Unless `keep_level`, the result may differ from the costs by a constant in each instance.
    If it `is_read_once`, NumPy costs stay on the host, from which jit takes them faster.
    """
    as_floats = checks.in_float_type if is_read_once else checks.as_floats
    array = checks.as_real("costs", costs)
    if array.ndim == 0:
        raise ValueError(
            "costs is a single number, with no axis of candidates. Give a vector or more. In a "
            "call, the costs come before inv_temp or tol."
        )
    axis, weights = checks.as_axes(axis, array.shape), one_prior(weights, log_weights)
    mask = checks.check_mask(where, array.shape, "costs")
    if keep_level or not would_round(array):
        array = as_floats("costs", array)
        prior = check_prior(weights, array, axis, mask, normalize)
        return Arguments(array, prior, mask, axis, bool(maximize))

    like: Any = jax.ShapeDtypeStruct(array.shape, checks.float_type(array.dtype))
    prior = check_prior(weights, like, axis, mask, normalize)
    present = True if mask is None else on_host(mask)
    if prior is not None:
        present = present & along_axis(has_weight(on_host(prior)), axis, array.ndim)
    array = from_best(array, axis, present, bool(maximize))
    return Arguments(as_floats("costs", array), prior, mask, axis, bool(maximize))
