"""The threshold Λ of each instance, and its implicit derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._arguments import Arguments, check_arguments
from jsoftmin._autodiff import is_moving, keep_rule, partial_jvp, saturate
from jsoftmin._candidates import Candidates, Tile
from jsoftmin._checks import Values
from jsoftmin._criteria import Criterion
from jsoftmin._goal import Goal, check_goal
from jsoftmin._solver import solve


def threshold(
    costs: Values,
    tol: Values | None = None,
    *,
    rtol: Values | None = None,
    axis: int = -1,
    weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
) -> Array:
    """The smallest inverse temperature Λ at which an instance's error is at most `tol`.

    The result is on the safe side: the exact error there is at most `tol` and, unless Λ = 0, at
    least ``tol * (1 - 1e-4)`` (1e-12 in float64). Derivatives are implicit.

    Args:
      costs: The costs. Each slice along `axis` is one instance.
      tol: The tolerance τ > 0, in the units of the costs. A scalar, or one for each instance.
      rtol: A tolerance relative to each instance's `geometry.spread`. With `tol`, both must hold.
      axis: As in `softmin`.
      weights: As in `softmin`.
      where: As in `softmin`.
      maximize: As in `softmin`.
      criterion: What `tol` limits. ``"error"`` is `relaxation_error`, and ``"regret"`` the
        Gibbs policy's expected excess cost. ``"kl"`` is the divergence from the prior, and
        ``"ess"`` the relative effective sample size, which must be *at least* `tol`. These two
        limit λ from above, so Λ is the largest λ that meets them, and may be +inf.
      normalize: As in `softmin`. The two forms have different thresholds.

    Returns:
      One Λ an instance: 0 if the tolerance is met at λ = 0, NaN for bad input.

    Examples:
      >>> import jsoftmin as jsm
      >>> print(jsm.threshold([[0.0, 1.0], [3.0, 3.0]], 0.1).tolist())  # doctest: +ELLIPSIS
      [6.92..., 0.0]
    """
    given = check_arguments(costs, axis, weights, where, maximize, normalize)
    return _threshold(given, check_goal(given, tol, rtol, criterion, normalize))


def solve_tile(criterion: Criterion, tile: Tile, tol: Array) -> Array:
    """The thresholds of one tile, without derivatives."""
    # With no spread, a criterion is either 0 at every λ or 0 only at λ = inf.
    root = solve(criterion.search(tile, jnp.where(tol > 0, tol, 1)), tile.layout.hasty)
    root = jnp.where((tol == 0) & (root > 0), jnp.inf, root)
    return jnp.where(jnp.isnan(tol), jnp.nan, 1 / root if criterion.limits_above else root)


def solve_batch(criterion: Criterion, candidates: Candidates, tol: Array) -> Array:
    """The thresholds of a batch, with their derivatives."""
    roots = candidates.map(functools.partial(solve_tile, criterion), tol, work="iterates")
    return as_root(criterion, candidates, tol, roots)


def as_root(criterion: Criterion, candidates: Candidates, tol: Array, root: Array) -> Array:
    """`root`, with the derivatives that ``criterion.value(candidates, root) = tol`` implies."""
    return keep_rule(functools.partial(_as_root, criterion), candidates, tol, root)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_root(criterion: Criterion, candidates: Candidates, tol: Array, root: Array) -> Array:
    return root


@functools.partial(_as_root.defjvp, symbolic_zeros=True)
def _as_root_jvp(
    criterion: Criterion, primals: tuple[Candidates, Array, Array], tangents: tuple[Any, Any, Any]
) -> tuple[Array, Array]:
    candidates, root = primals[0], as_root(criterion, *primals)
    d_candidates, d_tol, _ = tangents
    flat = (root == 0) | (root == jnp.inf)
    at = jnp.where(flat, jnp.inf, root)  # At λ = inf every derivative is finite.
    step = lax.stop_gradient(jnp.minimum(at, 1))  # A slope for a unit step overflows at tiny λ.
    _, slope = jax.jvp(lambda x: criterion.value(candidates, x), (at,), (step,))
    _, d_value = partial_jvp(lambda c: criterion.value(c, at), (candidates,), (d_candidates,))
    flat |= (slope == 0) & (step < 2.0**-100)  # Such a root is only a safe floor.
    d_gap = (d_tol if is_moving(d_tol) else 0) - d_value
    return root, d_gap * jnp.where(flat, 0, saturate(step / jnp.where(flat, 1, slope)))


@jax.jit
def _threshold(given: Arguments, goal: Goal) -> Array:
    candidates = given.candidates()
    return solve_batch(goal.criterion, candidates, goal.tolerance(candidates))[..., 0]
