"""The threshold Λ of each instance."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jsoftmin._backend.elementary import divide
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._criteria.criterion import Criterion
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._threshold.goal import Goal, check_goal
from jsoftmin._threshold.implicit import as_root
from jsoftmin._threshold.verify import solve_for

PER_INSTANCE = dict.fromkeys(
    ["confidence", "groups", "sample_weight", "axis_name"],
    "it solves each instance alone, and pools none. Use calibrate",
)


@checks.refuses(**PER_INSTANCE)
def threshold(
    costs: Values,
    tol: Values | None = None,
    *,
    rtol: Values | None = None,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
) -> Array:
    """The smallest inverse temperature Λ at which an instance's error is at most `tol`.

    The result is on the safe side: the exact error there is at most `tol` and, unless Λ = 0, at
    least ``tol * (1 - 1e-4)`` (1e-12 in float64). Derivatives are implicit. Arguments not listed
    below are those of `softmin`.

    Args:
      costs: The costs. Each slice along `axis` is one instance.
      tol: The tolerance τ > 0, in the units of the costs. A scalar, or one for each instance.
      rtol: A tolerance relative to each instance's `geometry.spread`. With `tol`, both must hold.
      criterion: What `tol` limits. ``"error"`` is `relaxation_error`, and ``"regret"`` the
        Gibbs policy's expected excess cost. ``"kl"`` is the divergence from the prior.
        ``"ess"``, the relative effective sample size, and ``"entropy"``, in nats, must be *at
        least* `tol`. The last three limit λ from above, so Λ is the largest λ that meets them: +inf
        if all do, and 0 if no positive one does.
      normalize: As in `softmin`. The two forms have different thresholds.

    Returns:
      One Λ an instance: 0 if the tolerance is met at λ = 0, NaN for bad input.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(jsm.threshold([[0.0, 1.0], [3.0, 3.0]], 0.1).tolist())  # doctest: +ELLIPSIS
      [6.92..., 0.0]
    """
    given = check_arguments(costs, axis, weights, log_weights, where, maximize, normalize)
    return _threshold(given, check_goal(given, tol, rtol, criterion, normalize))


def solve_tile(criterion: Criterion, tile: Tile, tol: Array) -> Array:
    """The roots of one tile: its thresholds, or their reciprocals for an upper limit."""
    # With no spread, a criterion is either 0 at every λ or 0 only at λ = inf.
    search = criterion.search(tile, jnp.where(tol > 0, tol, 1))
    root = solve_for(tile.candidates, search, tile.layout)
    root = jnp.where((tol == 0) & (root > 0), jnp.inf, root)
    return jnp.where(jnp.isnan(tol), jnp.nan, root)


def solve_batch(criterion: Criterion, candidates: Candidates, tol: Array) -> Array:
    """The thresholds of a batch, with their derivatives."""
    kernel = functools.partial(solve_tile, criterion)
    roots = candidates.map(kernel, tol, loops=True, steps_vary=criterion.steps_vary)
    roots = divide(1, roots) if criterion.limits_above else roots
    return as_root(criterion.value, candidates, tol, roots)


@jax.jit
def _threshold(given: Arguments, goal: Goal) -> Array:
    candidates = given.candidates()
    return solve_batch(goal.criterion, candidates, goal.tolerance(candidates))[..., 0]
