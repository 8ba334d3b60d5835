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
from jsoftmin._base.export import exportable
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.gibbs import relax
from jsoftmin._softmin.partition import Relaxation
from jsoftmin._softmin.prior import check_prior
from jsoftmin.rl._fixed_point import accumulate, distance, iterate
from jsoftmin.rl._mdp import (
    MDP,
    ROW_SLACK,
    check_mdp,
    check_values,
    expect,
    look_ahead,
    with_policy,
)

_UNDISCOUNTED_STEPS = 100_000  # Without a discount, the values may grow for ever.


@exportable
class Solution(NamedTuple):
    """The result of `value_iteration`.

    Attributes:
      values: V, one a state. It is +inf (−inf if maximising) where every policy risks a state
        with no allowed action.
      action_values: Q = c + γ·P·V, likewise infinite for a masked action.
      policy: The Gibbs weights of Q, one row a state.
      residual: The Bellman residual, max |D_λ(Q) − V|.
      num_steps: The number of backups taken.
      converged: Whether the values settled, to within rounding, before `max_steps`. With
        ``discount=1``, `policy` must also be sure to end the episode from every state.
    """

    values: Array
    action_values: Array
    policy: Array
    residual: Array
    num_steps: Array
    converged: Array


def value_iteration(
    mdp: MDP,
    inv_temp: Values,
    *,
    initial_values: Values | None = None,
    max_steps: int | Array | None = None,
    normalize: bool = True,
) -> Solution:
    """Solves V = D_λ(c + γ·P·V), where D_λ is `jsoftmin.softmin` over each state's actions.

    The backup is a γ-contraction for every λ. At γ = 1 the result is the best that a policy can do
    if it must end the episode. Derivatives in λ and in the process are those of the fixed point,
    taken at the values returned, so they store nothing for each step.

    Args:
      mdp: The decision process.
      inv_temp: λ ≥ 0, a scalar or one for each state. At 0 the policy is the prior, and at inf
        this is ordinary value iteration.
      initial_values: Where to start, such as the solution for a nearby λ. The default is 0,
        which also replaces any infinite entry.
      max_steps: Stop after this many backups. By default they go on until rounding stops them, or
        for 100,000 steps at γ = 1, and results that have not `converged` are NaN.
      normalize: If false, the backup is the plain log-sum-exp of maximum-entropy control. It needs
        λ > 0, and a process without a prior.

    Examples:
      >>> from jsoftmin import rl
      >>> mdp = rl.make_mdp([[1.0, 2.0]], [[[1.0], [1.0]]], discount=0.5)
      >>> solution = rl.value_iteration(mdp, float("inf"))
      >>> print(f"{solution.values[0]:.3f}", solution.policy, solution.converged)
      2.000 [[1. 0.]] True
    """
    check_mdp(mdp)
    given = Arguments(mdp.costs, mdp.weights, mdp.where, 1, mdp.maximize)
    rate = given.check_inv_temp(inv_temp)
    if not normalize:
        check_prior(mdp.weights, mdp.costs, 1, mdp.where, normalize)
        checks.require_if_concrete("inv_temp", rate, lambda x: x > 0, "positive if normalize=False")
    start = None if initial_values is None else check_values(mdp, "initial_values", initial_values)
    return _solve(bool(normalize), mdp, rate, start, _check_max_steps(max_steps))


def policy_values(mdp: MDP, policy: Values) -> Array:
    """The expected discounted cost of a policy from each state, (I − γ·P_π)⁻¹·c_π.

    Args:
      mdp: The decision process. Its prior plays no part.
      policy: Of shape (S, A). Like a prior, each row is normalised over the unmasked actions.

    Raises:
      ValueError: If γ = 1 and the policy may never end an episode. Under jit the result is NaN.

    Examples:
      >>> from jsoftmin import rl
      >>> mdp = rl.make_mdp([[1.0, 2.0]], [[[1.0], [1.0]]], discount=0.5)
      >>> print(f"{rl.policy_values(mdp, [[0.5, 0.5]])[0]:.3f}")
      3.000
    """
    check_mdp(mdp)
    values = value_iteration(with_policy(mdp, policy), 0.0).values
    if checks.has_known_nan(values) and mdp.discount == 1:
        raise ValueError(
            "With discount=1, policy must end the episode from every state, soon enough for "
            f"{_UNDISCOUNTED_STEPS} backups to settle. Give terminal states rows of 0, or discount."
        )
    return values


def _check_max_steps(max_steps: int | Array | None) -> Any:
    if max_steps is None:
        return None
    steps = checks.as_real("max_steps", max_steps)
    if steps.ndim or steps.dtype.kind not in "iu":
        raise TypeError(f"max_steps must be one integer or None, got {max_steps!r}.")
    checks.require_if_concrete("max_steps", steps, lambda x: x >= 0, "at least 0")
    return steps if checks.is_traced(steps) else np.int32(min(int(steps), checks.MAX_COUNT))


def _backup(mdp: MDP, inv_temp: Array, values: Array, **options: bool) -> Relaxation:
    actions = look_ahead(mdp, values)
    return relax(actions, actions.per_instance(inv_temp), **options)


@functools.partial(jax.jit, static_argnums=0)
def _solve(
    normalize: bool, mdp: MDP, inv_temp: Array, start: Array | None, max_steps: Array | None
) -> Solution:
    inv_temp = inv_temp if normalize else jnp.where(inv_temp > 0, inv_temp, jnp.nan)
    fixed, rate = lax.stop_gradient((mdp, inv_temp))
    start = jnp.zeros_like(mdp.costs[:, 0]) if start is None else lax.stop_gradient(start)
    start = jnp.where(jnp.isinf(start), 0, start)  # A false dead end could sustain itself.
    usual = jnp.where(fixed.discount < 1, checks.MAX_COUNT, _UNDISCOUNTED_STEPS)
    limit = usual if max_steps is None else max_steps
    values, num_steps, is_settled = iterate(
        lambda v: _backup(fixed, rate, v, normalize=normalize).value[:, 0],
        jnp.where(jnp.isnan(fixed.discount), jnp.nan, start),
        limit,
    )
    as_fixed_point = functools.partial(_as_fixed_point, normalize)
    values = keep_rule(as_fixed_point, mdp, inv_temp, values, jnp.maximum(limit, usual))
    backup = _backup(mdp, inv_temp, values, normalize=normalize, with_weights=True)
    moves = distance(*lax.stop_gradient((backup.value[:, 0], values)))
    residual = jnp.where(jnp.isnan(moves).any(), jnp.nan, moves.max())
    converged = is_settled & _ends_surely(fixed, *lax.stop_gradient((backup.weights, values)))
    found = [values, look_ahead(mdp, values).costs, backup.weights]
    if max_steps is None:  # Whoever sets no limit may not think to look at `converged`.
        found = [x * jnp.where(converged, 1, jnp.nan).astype(x.dtype) for x in found]
    return Solution._make([*found, residual, num_steps, converged])


def _ends_surely(mdp: MDP, policy: Array, values: Array) -> Array:
    """Whether an end is within the policy's reach from every state. A discount is one."""
    is_taken = policy > jnp.finfo(policy.dtype).eps
    may_end = mdp.transitions.sum(-1) < 1 - ROW_SLACK
    is_over = (mdp.discount < 1) | jnp.isinf(values)

    def spread(reaches: Array) -> Array:
        leads_there = is_taken & (may_end | (expect(mdp, reaches) > 0))
        return (is_over | leads_there.any(-1)).astype(reaches.dtype)

    return (iterate(spread, is_over.astype(values.dtype))[0] > 0).all()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_fixed_point(normalize: bool, mdp: MDP, inv_temp: Array, values: Array, limit: Array) -> Any:
    return values


@functools.partial(_as_fixed_point.defjvp, symbolic_zeros=True)
def _as_fixed_point_jvp(normalize: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """dV = (I − γ·P_π)⁻¹·dD, where dD is the change in one backup with V held still."""
    mdp, values = primals[0], keep_rule(functools.partial(_as_fixed_point, normalize), *primals)
    held = functools.partial(_backup, values=values, normalize=normalize, with_weights=True)
    backup, d_backup = partial_jvp(held, primals[:2], tangents[:2])
    is_dead = jnp.isinf(values)
    policy = jnp.where(is_dead[:, None], 0, backup.weights)
    return values, accumulate(
        lambda x: mdp.discount * (policy * expect(mdp, x)).sum(-1),
        jnp.where(is_dead, 0, d_backup.value[:, 0]),
        primals[3],
    )
