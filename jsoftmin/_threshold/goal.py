"""A criterion with its tolerances, and the λ that meets them whatever the costs."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin._backend.elementary import divide
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._criteria import get_criterion
from jsoftmin._criteria._lower_limit import worst_case_inv_temp
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.prior import has_weight, name_and_array
from jsoftmin._softmin.statistics import spread


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Goal:
    """What a temperature must achieve: `tol`, `rtol` or both."""

    tol: Array | None
    rtol: Array | None
    criterion: Criterion = dataclasses.field(metadata={"static": True})

    def tolerance(self, candidates: Candidates) -> Array:
        """Each instance's tolerance: NaN for nonsense, and 0 only for `rtol` with no spread."""
        limits = []
        if self.tol is not None:
            tol = candidates.per_instance(self.tol)
            limits.append(jnp.where((tol > 0) & (tol <= self.criterion.largest_tol), tol, jnp.nan))
        if self.rtol is not None:
            rtol, size = candidates.per_instance(self.rtol), spread(candidates)
            tol = jnp.maximum(rtol * size, checks.least_tol(size.dtype))
            limits.append(jnp.where(rtol > 0, jnp.where(size == 0, 0, tol), jnp.nan))
        return functools.reduce(jnp.minimum, limits)

    def worst_case(self, given: Arguments) -> Array:
        """The λ that meets the goal on any future instance."""
        dtype = checks.working_dtype(given.costs.dtype)
        if self.criterion.limits_above:
            return jnp.zeros((), dtype)
        if self.tol is None or self.rtol is not None or not self.criterion.is_cost_error:
            return jnp.array(jnp.inf, dtype)
        return certain_inv_temp(given, self.tol)


def check_goal(
    given: Arguments, tol: Values | None, rtol: Values | None, criterion: str, normalize: bool
) -> Goal:
    """Checks the arguments that say what to achieve."""
    chosen = get_criterion(criterion, normalize, given.weights is not None)
    if rtol is not None and not chosen.is_cost_error:
        raise ValueError(
            f"criterion={criterion!r} has no cost units, so it takes no rtol. Pass tol alone."
        )
    absolute = given.check_tol(tol) if tol is not None or rtol is None else None
    if absolute is not None and chosen.largest_tol < np.inf:
        rule = f"at most {chosen.largest_tol:g} for criterion={criterion!r}, a share of the prior"
        checks.require_if_concrete("tol", absolute, lambda x: x <= chosen.largest_tol, rule)
    return Goal(absolute, None if rtol is None else given.check_tol(rtol, "rtol"), chosen)


def certain_inv_temp(given: Arguments, tol: Array) -> Array:
    """The λ that holds for any future instance, whatever its costs and mask."""
    dtype = checks.working_dtype(given.costs.dtype)
    weights, length = (None, 1) if given.length == 0 else (given.prior(), given.length)
    if given.varies_by_instance(tol.shape) or given.varies_by_instance(given.prior_batch_shape):
        return jnp.array(jnp.inf, dtype)
    weights = jax.tree.map(jnp.ravel, weights)
    valid = (
        None if weights is None else has_weight(weights) & (name_and_array(weights)[1] < jnp.inf)
    )
    tile = Tile(Candidates(jnp.zeros(length, dtype), weights, valid, False))
    tol = tol.reshape(()).astype(dtype)
    worst = worst_case_inv_temp(tile, tol)
    if valid is not None:  # A weight too small to count here may count once others are masked.
        dropped = jnp.any(valid & (tile.log_mass == -jnp.inf))
        worst = jnp.where(dropped, divide(-math.log(jnp.finfo(dtype).tiny), tol), worst)
    return jnp.where(tol > 0, worst.reshape(()), jnp.nan)
