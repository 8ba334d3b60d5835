"""Soft value iteration and policy evaluation, with implicit derivatives."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._base import checks
from jsoftmin._base.autodiff import keep_rule, partial_jvp
from jsoftmin._base.checks import Values
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.gibbs import relax
from jsoftmin._softmin.partition import Relaxation
from jsoftmin.rl._fixed_point import accumulate, distance, iterate
from jsoftmin.rl._mdp import MDP, check_mdp, check_values, expect, look_ahead, with_policy


class Solution(NamedTuple):
    """The result of `value_iteration`.

    Attributes:
      values: V, one a state. It is +inf (−inf if maximising) where every policy risks a state
        with no allowed action.
      action_values: Q = c + γ·P·V, likewise infinite for a masked action.
      policy: The Gibbs weights of Q, one row a state.
      residual: The Bellman residual, max |D_λ(Q) − V|.
      num_steps: The number of backups taken.
      converged: Whether the values settled, to within rounding, before `max_steps`.
    """

    values: Array
    action_values: Array
    policy: Array
    residual: Array
    num_steps: Array
    converged: Array


jax.export.register_namedtuple_serialization(Solution, serialized_name="jsoftmin.rl.Solution")


def value_iteration(
    mdp: MDP,
    inv_temp: Values,
    *,
    initial_values: Values | None = None,
    max_steps: int | Array | None = None,
) -> Solution:
    """Solves V = D_λ(c + γ·P·V), where D_λ is `jsoftmin.softmin` over each state's actions.

    The backup is a γ-contraction for every λ. Derivatives in λ and in the process are those of
    the fixed point, taken at the values returned, so they store nothing for each step.

    Args:
      mdp: The decision process.
      inv_temp: λ ≥ 0, a scalar or one for each state. At 0 the policy is the prior, and at inf
        this is ordinary value iteration.
      initial_values: Where to start, such as the solution for a nearby λ. The default is 0,
        which also replaces any infinite entry.
      max_steps: Stop after this many backups. By default they go on until rounding stops them.

    Examples:
      >>> from jsoftmin import rl
      >>> mdp = rl.make_mdp([[1.0, 2.0]], [[[1.0], [1.0]]], discount=0.5)
      >>> solution = rl.value_iteration(mdp, float("inf"))
      >>> print(f"{solution.values[0]:.3f}", solution.policy, solution.converged)
      2.000 [[1. 0.]] True
    """
    check_mdp(mdp)
    given = Arguments(mdp.costs, mdp.weights, mdp.where, 1, mdp.maximize)
    start = None if initial_values is None else check_values(mdp, "initial_values", initial_values)
    return _solve(mdp, given.check_inv_temp(inv_temp), start, _check_max_steps(max_steps))


def policy_values(mdp: MDP, policy: Values) -> Array:
    """The expected discounted cost of a policy from each state, (I − γ·P_π)⁻¹·c_π.

    Args:
      mdp: The decision process. Its prior plays no part.
      policy: Of shape (S, A). Like a prior, each row is normalised over the unmasked actions.

    Examples:
      >>> from jsoftmin import rl
      >>> mdp = rl.make_mdp([[1.0, 2.0]], [[[1.0], [1.0]]], discount=0.5)
      >>> print(f"{rl.policy_values(mdp, [[0.5, 0.5]])[0]:.3f}")
      3.000
    """
    check_mdp(mdp)
    return value_iteration(with_policy(mdp, policy), 0.0).values


def _check_max_steps(max_steps: int | Array | None) -> Any:
    if max_steps is None:
        return None
    steps = checks.as_real("max_steps", max_steps)
    if steps.ndim or steps.dtype.kind not in "iu":
        raise TypeError(f"max_steps must be one integer or None, got {max_steps!r}.")
    if checks.is_traced(steps):
        return steps
    checks.require("max_steps", np.asarray(steps), np.asarray(steps) >= 0, "at least 0")
    return np.int32(min(int(steps), 2**31 - 1))


def _backup(mdp: MDP, inv_temp: Array, values: Array, with_weights: bool = False) -> Relaxation:
    actions = look_ahead(mdp, values)
    return relax(actions, actions.per_instance(inv_temp), with_weights=with_weights)


@jax.jit
def _solve(mdp: MDP, inv_temp: Array, start: Array | None, max_steps: Array | None) -> Solution:
    start = jnp.zeros_like(mdp.costs[:, 0]) if start is None else lax.stop_gradient(start)
    start = jnp.where(jnp.isinf(start), 0, start)  # A false dead end could sustain itself.
    frozen = lax.stop_gradient((mdp, inv_temp))
    last = iterate(lambda v: _backup(*frozen, v).value[:, 0], start, frozen[0].discount, max_steps)
    values = keep_rule(_as_fixed_point, mdp, inv_temp, last.point)
    backup = _backup(mdp, inv_temp, values, with_weights=True)
    moves = distance(*lax.stop_gradient((backup.value[:, 0], values)))
    residual = jnp.where(jnp.isnan(moves).any(), jnp.nan, moves.max())
    action_values = look_ahead(mdp, values).costs
    return Solution(
        values, action_values, backup.weights, residual, last.num_steps, last.is_settled
    )


@jax.custom_jvp
def _as_fixed_point(mdp: MDP, inv_temp: Array, values: Array) -> Array:
    return values


@functools.partial(_as_fixed_point.defjvp, symbolic_zeros=True)
def _as_fixed_point_jvp(
    primals: tuple[MDP, Array, Array], tangents: tuple[Any, Any, Any]
) -> tuple[Array, Array]:
    """dV = (I − γ·P_π)⁻¹·dD, where dD is the change in one backup with V held still."""
    mdp, values = primals[0], keep_rule(_as_fixed_point, *primals)
    backup, d_backup = partial_jvp(
        lambda m, x: _backup(m, x, values, with_weights=True), primals[:2], tangents[:2]
    )
    is_dead = jnp.isinf(values)
    policy = jnp.where(is_dead[:, None], 0, backup.weights)
    return values, accumulate(
        lambda x: mdp.discount * (policy * expect(mdp, x)).sum(-1),
        jnp.where(is_dead, 0, d_backup.value[:, 0]),
        lax.stop_gradient(mdp.discount),
    )
