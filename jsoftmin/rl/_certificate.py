"""Bounds on the distance from the optimum, from one look-ahead at the solved values."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.elementary import divide
from jsoftmin._base.checks import Values, require_if_concrete
from jsoftmin._base.export import exportable
from jsoftmin._base.margins import noise
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import relax
from jsoftmin.rl._fixed_point import iterate
from jsoftmin.rl._mdp import MDP, check_mdp, check_values, expect, look_ahead, with_policy


@exportable
class Certificate(NamedTuple):
    """Upper bounds that hold at every state whose optimal value V* is finite.

    Attributes:
      value_error: On |V − V*|.
      regret: On how much worse than V* the policy's own value is.
    """

    value_error: Array
    regret: Array


def certificate(mdp: MDP, values: Values, policy: Values) -> Certificate:
    """Bounds the error of `values` and the regret of `policy`, without knowing the optimum.

    With Q = c + γ·P·V, let h = V − min Q and let G be the policy's mean excess over min Q. Then

        |V − V*| ≤ max |h|/(1 − γ),        V^π − V* ≤ (max h + max (G − h))/(1 − γ),

    for any V and π, converged or not. If episodes can end, a negative maximum counts for less.
    In soft value iteration h is the relaxation error E of Q plus the Bellman residual, and
    G ≤ E, so at convergence both bounds are at most max E/(1 − γ).

    The maximum runs over all states. An average over the states that the policy visits bounds
    nothing, since a soft policy avoids the states where its error is large.

    Args:
      mdp: The decision process. V* is the optimum over its unmasked actions of positive weight.
      values: V, one a state.
      policy: π, as in `policy_values`.

    Returns:
      A `Certificate`, which allows for rounding and has no derivatives. It is +inf unless
      `values` is infinite at exactly the states where V* is.

    Raises:
      ValueError: If γ = 1. A traced γ of 1 gives +inf.

    Examples:
      >>> from jsoftmin import rl
      >>> mdp = rl.make_mdp([[1.0, 2.0]], [[[1.0], [1.0]]], discount=0.5)
      >>> bound = rl.certificate(mdp, [5.0], [[0.5, 0.5]])
      >>> print(f"{bound.value_error:.3f} {bound.regret:.3f}")
      3.000 1.000
    """
    check_mdp(mdp)
    rule = "below 1 for a certificate, since nothing else bounds the length of the best episodes"
    require_if_concrete("discount", mdp.discount, lambda x: x != 1, rule)
    return _certify(mdp, check_values(mdp, "values", values), with_policy(mdp, policy).weights)


@jax.jit
def _certify(mdp: MDP, values: Array, policy: Array) -> Certificate:
    mdp, values, policy = lax.stop_gradient((mdp, values, policy))
    actions, is_dead = look_ahead(mdp, values), _dead_ends(mdp)
    finite = jnp.where(jnp.isinf(values), 0, values)
    advantage = actions.signed(actions.costs - finite[:, None])

    # A sum of n terms is off by at most n half-epsilons of their sizes, in any order.
    num_terms = (mdp.transitions != 0).sum(-1).astype(values.dtype)
    rounding = (num_terms / 2 + 4) * jnp.finfo(values.dtype).eps
    size = jnp.abs(mdp.costs) + expect(mdp, jnp.abs(finite)) + jnp.abs(finite)[:, None]
    slack = jnp.where(jnp.isfinite(advantage), rounding * size, 0)
    low, high = (Candidates(advantage + x, mdp.weights, mdp.where, False) for x in (-slack, slack))
    followed = relax(dataclasses.replace(high, weights=policy), jnp.zeros_like(values[:, None]))

    survival = mdp.discount * mdp.transitions.sum(-1)
    longest = divide(1, jnp.maximum(1 - (survival * (1 + rounding)).max(), 0))
    shortest = divide(1, 1 - jnp.where(jnp.isfinite(advantage), survival * (1 - rounding), 1).min())

    def lifetime(per_step: Array) -> Array:
        """The most that any policy can gather of a cost for each state."""
        most = jnp.where(is_dead, -jnp.inf, per_step[:, 0]).max()
        return most * jnp.where(most > 0, longest, shortest)

    above, below = lifetime(-Tile(low).best), lifetime(Tile(high).best)
    regret = above + lifetime(followed.value + noise(values.dtype) * followed.error)
    is_bad = (
        jnp.isnan(followed.value).any()
        | jnp.isnan(Tile(low).total).any()
        | jnp.isnan(mdp.discount)
        | ~(actions.signed(values) > -jnp.inf).all()
    )

    def finish(bound: Array) -> Array:
        bound = jnp.where(is_dead.all(), 0, jnp.maximum(bound, 0))
        bound = jnp.where((jnp.isinf(values) == is_dead).all() & (mdp.discount < 1), bound, jnp.inf)
        return jnp.where(is_bad, jnp.nan, bound)

    return Certificate(finish(jnp.maximum(above, below)), finish(regret))


def _dead_ends(mdp: MDP) -> Array:
    """Where V* is infinite. The values cannot tell: inf on a closed loop has no residual."""

    def spread(marks: Array) -> Array:
        is_dead = Tile(look_ahead(mdp, marks)).is_empty()[:, 0]
        return jnp.where(is_dead, -jnp.inf if mdp.maximize else jnp.inf, marks)

    return jnp.isinf(iterate(spread, jnp.zeros_like(mdp.costs[:, 0]))[0])
