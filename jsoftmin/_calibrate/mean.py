"""The one inverse temperature at which the mean of a criterion over a batch meets a tolerance."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import divide, log1p
from jsoftmin._backend.mesh import AxisName, across, gather_vmapped
from jsoftmin._base import checks
from jsoftmin._base.arrays import with_rank
from jsoftmin._base.checks import Axis, Values
from jsoftmin._base.margins import noise, tighten
from jsoftmin._calibrate.scores import or_raise, with_counted
from jsoftmin._criteria._upper_limit import straightened, temperature_search
from jsoftmin._criteria.criterion import Criterion, Search
from jsoftmin._quantile.pool import Pool, Sample, check_pool
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.statistics import spread
from jsoftmin._threshold.goal import Goal, check_goal
from jsoftmin._threshold.implicit import as_root
from jsoftmin._threshold.verify import solve_for


def mean_threshold(
    costs: Values,
    tol: Values,
    *,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
    axis_name: AxisName = None,
) -> Array:
    """The one λ at which the *mean* of a criterion over these instances just meets `tol`.

    With ``"entropy"`` it holds a batch at a target entropy, and with ``"kl"`` it solves MPO's dual.
    It promises nothing about any one instance, or about new ones; `calibrate` does. The errors
    raised, and arguments not listed below, are those of `calibrate`.

    Args:
      tol: The tolerance for the mean, a scalar.

    Returns:
      A scalar on the safe side, which may be 0 or +inf as in `threshold`. Its derivatives are
      implicit, and reach every instance. With no instance it is `Calibration.worst_case`.

    Examples:
      >>> import jsoftmin as jsm
      >>> values = [[0.0, 1.0, 2.0], [0.0, 0.1, 0.2]]
      >>> print(f"{jsm.mean_threshold(values, 0.1, criterion='kl', maximize=True):.4f}")
      0.8349
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, normalize)
    pool = check_pool(given.batch_shape, axis_name=axis_name)
    goal = check_goal(given, tol, None, criterion, normalize)
    checks.as_scalar("tol", goal.tol, "It bounds one mean.")
    return or_raise(given, solve_mean(given, goal, pool))


@jax.jit
def solve_mean(given: Arguments, goal: Goal, pool: Pool) -> Array:
    """`mean_threshold` of checked arguments."""
    # The derivative rule may run after a vmap has ended, when its axis has no name any more.
    candidates, axes = gather_vmapped(given.candidates(), pool.axis_name)
    criterion, pool = goal.criterion, dataclasses.replace(pool, axis_name=axes)
    tol, fixed = goal.tolerance(candidates).reshape(()), lax.stop_gradient(candidates)
    sample = Sample(pool, fixed.counted()[..., 0])

    def mean(candidates: Candidates, inv_temp: Array) -> Array:
        return mean_value(criterion, candidates, inv_temp, pool)[0]

    if criterion.limits_above:
        scale = sample.mean(spread(fixed)[..., 0])
        limit = lax.stop_gradient(tol)
        search = _rising_search(criterion, functools.partial(mean, fixed), limit, scale)
        root = as_root(mean, candidates, tol, divide(1, solve_for(fixed, search)))
    else:
        nats = with_rank(Tile(fixed).log_inverse_least_weight(), fixed.costs.ndim)[..., 0]
        upper = (
            divide(sample.mean(nats), tighten(tol))
            if criterion.is_cost_error
            else jnp.full_like(tol, jnp.finfo(tol.dtype).max)
        )
        root = falling_root(mean, candidates, tol, upper)
    worst = across(lax.pmax, lax.stop_gradient(goal.worst_case(given)), pool.axis_name)
    return jnp.where((sample.size > 0) | jnp.isnan(root), root, worst)


def mean_value(
    criterion: Criterion, candidates: Candidates, inv_temp: Array, pool: Pool | None = None
) -> tuple[Array, Array]:
    """The mean of a criterion at one λ, and the number of instances that count."""
    values = criterion.value(candidates, candidates.per_instance(inv_temp))
    values, counted = with_counted(candidates, values)
    sample = Sample(pool or Pool(), counted)
    return sample.mean(values), sample.size


def falling_root(
    mean: Callable[[Any, Array], Array], operands: Any, tol: Array, upper: Array
) -> Array:
    """The smallest λ with ``mean(operands, λ) ≤ tol``, given an `upper` λ that has it."""
    fixed, limit, upper = lax.stop_gradient((operands, tol, upper))
    root = solve_for(fixed, _falling_search(functools.partial(mean, fixed), limit, upper))
    return as_root(mean, operands, tol, root)


def _falling_search(mean: Callable[[Array], Array], tol: Array, upper: Array) -> Search:
    target, at_zero = tighten(tol), mean(jnp.zeros_like(tol))

    def probe(x: Array) -> tuple[Array, Array]:
        used = divide(mean(x), target)
        # Steer by log(1/E − 1/E(0)), which is nearly linear in log λ, shifted to be 0 at the root.
        return 1 - used, log1p((1 - used) / (used * (1 - target / at_zero)))

    known = jnp.where(at_zero <= tol * (1 - noise(tol.dtype) / 2), 0, -jnp.ones_like(tol))
    return Search(probe, upper, jnp.where(jnp.isnan(at_zero) | ~(tol > 0), jnp.nan, known))


def _rising_search(
    criterion: Criterion, mean: Callable[[Array], Array], tol: Array, scale: Array
) -> Search:
    """For a criterion that gets worse as λ rises."""
    sign = -1 if criterion.is_floor else 1
    target = tighten(tol, is_floor=criterion.is_floor)
    at_zero, at_inf = lax.map(mean, jnp.array([0, jnp.inf], tol.dtype))
    ceiling = sign * (at_inf - at_zero)

    def measure(inv_temp: Array) -> tuple[Array, Array]:
        value = mean(inv_temp)
        return sign * (1 - divide(value, target)), straightened(sign * (value - at_zero), ceiling)

    always_met = criterion.is_met(at_inf * (1 + sign * noise(tol.dtype)), tol)
    budget = sign * (target - at_zero)
    goal = jnp.where(budget > 0, straightened(budget, ceiling), 0)
    scale = jnp.where(jnp.isnan(at_zero + tol), jnp.nan, scale)
    return temperature_search(measure, goal, ceiling, scale, always_met)
