"""A finite Markov decision process: its checks, and one step of look-ahead."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.elementary import divide
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.prior import Prior

ROW_SLACK = 1e-5  # A row of transitions that sums to within this of 1 may be 1 but for rounding.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MDP:
    """A checked decision process, as a pytree. Build it with `make_mdp` or `from_gymnasium`.

    The attributes are the arguments of `make_mdp`, in the working type. `weights` holds the prior
    in either form, and can be passed as `weights` to any function.
    """

    costs: Array
    transitions: Array
    discount: Array
    next_states: Array | None
    weights: Prior | None
    where: Array | None
    maximize: bool = dataclasses.field(metadata={"static": True})


def make_mdp(
    costs: Values,
    transitions: Values,
    discount: Values,
    *,
    next_states: Values | None = None,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> MDP:
    """A decision process with S states and A actions.

    Args:
      costs: The expected cost of each action, of shape (S, A). +inf forbids an action.
      transitions: The chance of each next state, of shape (S, A, S), or (S, A, K) with
        `next_states`. Whatever a row lacks of 1 is the chance that the episode ends.
      discount: γ, a scalar in [0, 1]. It may be 1 only if episodes end.
      next_states: The state that each entry of `transitions` leads to. States may repeat, and an
        entry of probability 0 may hold any integer.
      weights: The prior over actions, of shape (A,) or (S, A), as in `jsoftmin.softmin`.
      log_weights: Its logarithm, in place of `weights`.
      where: The actions that exist. The costs and transitions of the others may be anything.
      maximize: Read `costs` as rewards, so that the backup is the mellowmax.

    Returns:
      An `MDP`, in float32 for half-precision costs. If traced input is bad, whatever is computed
      from it is NaN.

    Examples:
      >>> from jsoftmin import rl
      >>> cycle = rl.make_mdp([[1], [4]], [[[1]], [[1]]], 0.5, next_states=[[[1]], [[0]]])
      >>> print(f"{rl.value_iteration(cycle, 1.0).values[0]:.3f}")
      4.000
    """
    exact = checks.as_real("costs", costs)
    costs = checks.as_floats("costs", exact)
    if costs.ndim != 2 or 0 in costs.shape:
        raise ValueError(
            f"costs must have shape (states, actions), with one of each or more, got {costs.shape}."
            " Use jax.vmap for a batch of processes."
        )
    given = check_arguments(costs, -1, weights, log_weights, where, maximize, keep_level=True)
    if isinstance(exact, np.ndarray) and not checks.is_traced(given.where):
        # Rounding matters only near each state's best cost, and not among its penalties.
        signed = (-1.0 if maximize else 1.0) * exact.astype(np.float64)
        signed = signed if given.where is None else np.where(given.where, signed, np.inf)
        best = np.sort(signed)[:, :2]
        checks.refuse_narrowing("costs", best[abs(best) / 2 <= abs(best[:, :1])], costs.dtype)
    transitions = checks.as_floats("transitions", transitions)
    successors = _check_shapes(costs.shape, transitions.shape, next_states)
    gamma = checks.as_floats("discount", checks.as_scalar("discount", discount))
    mdp, findings = _assemble(given, transitions, gamma, successors)
    rules = [
        ("costs", f"finite or {'-' if maximize else '+'}inf, unless masked with `where`"),
        ("transitions", "non-negative, unless masked with `where`"),
        ("transitions summed over next states", "at most 1"),
        ("next_states", f"from 0 to {len(costs) - 1} wherever the probability is not 0"),
        ("discount", "from 0 to 1"),
    ]
    for (name, rule), (values, valid) in zip(rules, findings, strict=True):
        if not checks.is_traced(valid):
            checks.require(name, np.asarray(values), np.asarray(valid), rule)
    return mdp


def from_gymnasium(
    table: Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]],
    discount: Values,
    *,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
) -> MDP:
    """A sparse, maximising `MDP` from the table ``env.unwrapped.P`` of a toy-text environment.

    ``table[state][action]`` lists (probability, next state, reward, terminated). The other
    arguments are those of `make_mdp`.

    Examples:
      >>> from jsoftmin import rl
      >>> table = {0: {0: [(0.5, 0, 0.0, False), (0.5, 0, 3.0, True)]}}
      >>> print(f"{rl.value_iteration(rl.from_gymnasium(table, 0.5), 1.0).values[0]:.3f}")
      2.000
    """
    try:
        rows = [[table[s][a] for a in range(len(table[s]))] for s in range(len(table))]
        width = max(len(outcomes) for row in rows for outcomes in row)
        padded = [[[*x, *[(0, 0, 0, True)] * (width - len(x))] for x in row] for row in rows]
        chance, successor, reward, ends = np.moveaxis(np.array(padded, np.float64), -1, 0)
    except (TypeError, LookupError, ValueError) as error:
        raise ValueError(
            "table must list (probability, next state, reward, terminated) for every state and "
            f"action, got a {type(table).__name__} that does not. Pass env.unwrapped.P."
        ) from error
    return make_mdp(
        (chance * np.where(chance == 0, 0, reward)).sum(-1),
        np.where(ends, 0, chance),
        discount,
        next_states=successor.astype(int),
        weights=weights,
        log_weights=log_weights,
        where=where,
        maximize=True,
    )


def _check_shapes(
    shape: tuple[int, ...], transitions: tuple[int, ...], next_states: Values | None
) -> Any:
    if next_states is None:
        if transitions != (*shape, shape[0]):
            raise ValueError(
                f"transitions has shape {transitions}, but costs of shape {shape} need "
                f"{(*shape, shape[0])}. For the sparse form, pass next_states too."
            )
        return None
    successors = checks.as_integers("next_states", next_states, "Convert it.")
    if successors.shape != transitions or transitions[:-1] != shape or 0 in transitions:
        raise ValueError(
            f"transitions and next_states have shapes {transitions} and {successors.shape}. "
            f"Give both the shape ({shape[0]}, {shape[1]}, K), for up to K outcomes of an action."
        )
    if isinstance(successors, np.ndarray):  # Or a huge index could wrap round to a valid one.
        successors = successors.astype(np.int64).clip(-(2**31), 2**31 - 1)
    return successors


@jax.jit
def _assemble(
    given: Arguments, transitions: Array, discount: Array, next_states: Array | None
) -> tuple[MDP, list[tuple[Array, Array]]]:
    """The process, and each quantity that has a rule with where it keeps to it."""
    actions = given.candidates()
    costs, dtype = actions.costs, actions.costs.dtype
    slack = max(float(jnp.finfo(transitions.dtype).eps), ROW_SLACK)
    transitions, discount = transitions.astype(dtype), discount.astype(dtype)
    if actions.where is not None:
        transitions = jnp.where(actions.where[..., None], transitions, 0)
    total = lax.stop_gradient(transitions).sum(-1)
    index = jnp.zeros((), int) if next_states is None else next_states.astype(int)
    in_range = (index >= 0) & (index < len(costs))
    findings = [
        (costs, Tile(actions).if_present(actions.signed(costs) > -jnp.inf, True)),
        (transitions, transitions >= 0),
        (total, total <= 1 + slack),
        (index, in_range if next_states is None else in_range | (transitions == 0)),
        (discount, (discount >= 0) & (discount <= 1)),
    ]
    findings = lax.stop_gradient(findings)
    is_valid = jnp.stack([valid.all() for _, valid in findings]).all()
    mdp = MDP(
        costs,
        # A row rounded past 1 might not contract.
        divide(transitions, jnp.maximum(total, 1)[..., None]),
        discount * jnp.where(is_valid, 1, jnp.nan),
        None if next_states is None else jnp.where(in_range, index, 0),
        actions.weights,
        actions.where,
        given.maximize,
    )
    return mdp, findings


def check_mdp(mdp: MDP) -> None:
    """Refuses anything but one `MDP`."""
    if not isinstance(mdp, MDP):
        raise TypeError(f"mdp must be an MDP, got {type(mdp).__name__}. Build it with make_mdp.")
    if mdp.costs.ndim != 2:
        raise ValueError(f"mdp is a batch, with costs of shape {mdp.costs.shape}. Use jax.vmap.")


def check_values(mdp: MDP, name: str, values: Values) -> Array:
    """Checks one value for each state."""
    array = checks.as_floats(name, values).astype(mdp.costs.dtype)
    if array.shape != mdp.costs.shape[:1]:
        raise ValueError(f"{name} has shape {array.shape}. Give one a state, {len(mdp.costs)}.")
    sign, rule = (-1, "finite or -inf") if mdp.maximize else (1, "finite or +inf")
    checks.require_if_concrete(name, array, lambda x: sign * x > -np.inf, rule)
    return array


def with_policy(mdp: MDP, policy: Values) -> MDP:
    """The process with `policy` as its prior, whose backup at λ = 0 is that policy's."""
    array = checks.as_floats("policy", policy).astype(mdp.costs.dtype)
    if array.shape != mdp.costs.shape:
        raise ValueError(
            f"policy has shape {array.shape}. Give a probability for each state and action, "
            f"{mdp.costs.shape}; jax.nn.one_hot converts a deterministic policy."
        )
    if not (checks.is_traced(array) or checks.is_traced(mdp.where)):
        known = np.asarray(array)
        valid = (known >= 0) & (known < np.inf)
        valid |= False if mdp.where is None else ~np.asarray(mdp.where)
        checks.require("policy", known, valid, "finite and non-negative")
    return dataclasses.replace(mdp, weights=array)


def expect(mdp: MDP, values: Array) -> Array:
    """Σ P(s′ | s, a)·values[s′], for finite values."""
    if mdp.next_states is None:
        return jnp.matmul(mdp.transitions, values, precision=lax.Precision.HIGHEST)
    return (mdp.transitions * values[mdp.next_states]).sum(-1)


def look_ahead(mdp: MDP, values: Array) -> Candidates:
    """Q = c + γ·P·V, with the prior and the mask. An action that risks a dead end is forbidden."""
    forbidden = -jnp.inf if mdp.maximize else jnp.inf
    is_dead = values == forbidden
    # 0·inf is NaN, so the dead ends go through the same pass as an indicator.
    parts = jnp.stack([jnp.where(is_dead, 0, values), is_dead.astype(values.dtype)])
    future, risk = jax.vmap(lambda x: expect(mdp, x))(parts)
    action_values = jnp.where(mdp.discount * risk > 0, forbidden, mdp.costs + mdp.discount * future)
    if mdp.where is not None:
        action_values = jnp.where(mdp.where, action_values, forbidden)
    return Candidates(action_values, mdp.weights, mdp.where, mdp.maximize)
