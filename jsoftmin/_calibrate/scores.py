"""What every source of instances yields: scores, which of them count, and a worst case."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.mesh import AxisName, axis_names
from jsoftmin._base import checks
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._threshold.goal import Goal
from jsoftmin._threshold.threshold import solve_batch


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """What each instance needs: its threshold, or any other number that has a safe side.

    Attributes:
      values: One for each instance; NaN for bad input.
      counted: Which instances count. The others are padding.
      worst_case: The scalar that is safe for any instance.
      lower_is_safer: Whether an instance is covered below its value, rather than above.
    """

    values: Array
    counted: Array
    worst_case: Array
    lower_is_safer: bool = dataclasses.field(default=False, metadata={"static": True})

    def worst_across(self, axis_name: AxisName) -> Array:
        """The `shared_worst_case` of these scores."""
        return shared_worst_case(self.worst_case, self.lower_is_safer, axis_name)


@jax.jit
def threshold_scores(given: Arguments, goal: Goal) -> Scores:
    """The thresholds of an array of costs, with their derivatives."""
    found = thresholds_and_counted(given.candidates(), goal)
    return Scores(*found, goal.worst_case(given), goal.criterion.limits_above)


def thresholds_and_counted(candidates: Candidates, goal: Goal) -> tuple[Array, Array]:
    """The first two fields of `Scores`, for a source that comes in blocks."""
    roots = solve_batch(goal.criterion, candidates, goal.tolerance(candidates))
    return with_counted(candidates, roots)


def with_counted(candidates: Candidates, values: Array) -> tuple[Array, Array]:
    """Row values in the batch shape, and which count. A bad one does, so that its NaN shows."""
    return values[..., 0], (candidates.counted() | jnp.isnan(values))[..., 0]


def oriented(x: Any, lower_is_safer: bool) -> Any:
    """Converts to and from the orientation in which more is always safer."""
    return 0 - x if lower_is_safer else x


def shared_worst_case(worst: Array, lower_is_safer: bool, axis_name: AxisName) -> Array:
    """The worst case of every shard. If their tolerances or priors differ, a new one's may too."""
    axes, fixed = axis_names(axis_name), lax.stop_gradient(worst)
    if not axes:
        return worst
    first = lax.psum(jnp.where(lax.axis_index(axes) == 0, worst, 0), axes)
    differ = lax.pmin(fixed, axes) < lax.pmax(fixed, axes)
    return jnp.where(differ, 0 if lower_is_safer else jnp.inf, first)


def or_raise(given: Arguments, result: Array) -> Array:
    """`result`, unless it is known to hold a NaN that a bad cost explains."""
    if checks.has_known_nan(result):
        refuse_bad_costs(given.candidates())
    return result


def describe_cost(value: Any, instance: tuple[int, ...], candidate: int) -> str:
    """Where a cost lies in an array, for an error message."""
    name = instance if len(instance) > 1 else sum(instance)
    return f"costs has {value} in instance {name}, candidate {candidate}"


def refuse_bad_costs(candidates: Candidates, describe: Callable[..., str] = describe_cost) -> None:
    """Raises if a concrete cost is NaN or −inf. `describe` says where it came from."""
    bad = Tile(candidates).if_present(~(candidates.signed(candidates.costs) > -jnp.inf), False)
    if checks.is_traced(bad) or not bad.any():
        return
    index = tuple(int(i) for i in np.unravel_index(np.asarray(bad).argmax(), bad.shape))
    raise ValueError(
        f"{describe(np.asarray(candidates.costs)[index], index[:-1], index[-1])}. Mask it with "
        f"`where`, or give {candidates.signed(np.inf)} to a candidate that must never be chosen."
    )
