import subprocess
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jsoftmin import relaxation_error, rl

S, A, K = 6, 4, 3


class Exact:
    """Policy iteration with dense linear solves, in float64, for finite costs."""

    def __init__(self, costs, transitions, discount, next_states=None, weights=1.0, where=True):
        self.costs = np.where(where, costs, 0).astype(np.float64)
        self.chance = np.where(np.expand_dims(where, -1), transitions, 0).astype(np.float64)
        if next_states is not None:
            self.chance = np.einsum("sak,sakt->sat", self.chance, np.eye(len(costs))[next_states])
        prior = np.where(where, weights, 0) * np.ones_like(self.costs)
        self.prior, self.discount = prior / prior.sum(-1, keepdims=True), float(discount)

    def resolvent(self, policy):
        moves = np.einsum("sa,sat->st", policy, self.chance)
        return np.linalg.inv(np.eye(len(moves)) - self.discount * moves)

    def evaluate(self, policy):
        policy = np.asarray(policy, np.float64)
        policy = policy / policy.sum(-1, keepdims=True)
        return self.resolvent(policy) @ (policy * self.costs).sum(-1)

    def solve(self, inv_temp=np.inf):
        policy, values = self.prior, self.evaluate(self.prior)
        for _ in range(100 if inv_temp else 0):
            q = self.costs + self.discount * self.chance @ values
            q = np.where(self.prior > 0, q, np.inf)
            soft = q.min(-1)
            if inv_temp == np.inf:
                policy = np.eye(q.shape[1])[q.argmin(-1)]
            else:
                terms = self.prior * np.exp(-inv_temp * (q - soft[:, None]))
                soft = soft - np.log(terms.sum(-1)) / inv_temp
                policy = terms / terms.sum(-1, keepdims=True)
            step = self.resolvent(policy) @ (soft - values)
            values = values + step
            if np.abs(step).max() < 1e-11:
                break
        return values, policy


def problem(seed, dtype, discount=0.9):
    """A sparse process with a prior, zero weights, a mask that hides NaN, and maybe endings."""
    rng = np.random.default_rng(seed)
    where = (rng.random((S, A)) < 0.8) | (np.arange(A) == 0)
    weights = rng.uniform(0.1, 1, (S, A)) * ((rng.random((S, A)) < 0.8) | (np.arange(A) == 0))
    chance = rng.dirichlet(np.ones(K), (S, A)) * (rng.uniform(0.5, 1, (S, A, 1)) ** (seed % 2))
    return {
        "costs": np.where(where, rng.normal(size=(S, A)), np.nan).astype(dtype),
        "transitions": np.where(where[..., None], chance, np.nan).astype(dtype),
        "discount": dtype(discount),
        "next_states": rng.integers(S, size=(S, A, K)),
        "weights": np.where(where, weights, np.nan).astype(dtype),
        "where": where,
    }


def assert_close(actual, expected, dtype):
    tol = 1e-4 if dtype == np.float32 else 1e-10
    np.testing.assert_allclose(actual, expected, rtol=tol, atol=tol)


def assert_certified(mdp, exact, values, policy):
    best, sign = exact.solve()[0], -1 if mdp.maximize else 1
    bound = rl.certificate(mdp, values, policy)
    assert np.abs(sign * np.asarray(values) - best).max() <= bound.value_error + 1e-11 < np.inf
    assert (exact.evaluate(policy) - best).max() <= bound.regret + 1e-11 < np.inf
    return bound


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("inv_temp", [0.0, 0.3, 5.0, 1e4, np.inf])
@pytest.mark.parametrize("seed", [0, 1])
def test_values_and_policy_are_exact(dtype, seed, inv_temp):
    arguments = problem(seed, dtype)
    mdp, exact = rl.make_mdp(**arguments), Exact(**arguments)
    solution = rl.value_iteration(mdp, inv_temp)
    values, policy = exact.solve(inv_temp)
    assert solution.converged
    assert solution.values.dtype == solution.policy.dtype == dtype
    assert_close(solution.values, values, dtype)
    assert_close(solution.policy, policy, dtype)
    assert_close(rl.policy_values(mdp, 3 * solution.policy), exact.evaluate(policy), dtype)

    bound = assert_certified(mdp, exact, solution.values, solution.policy)
    errors = relaxation_error(
        solution.action_values, inv_temp, weights=mdp.weights, where=mdp.where
    )
    assert max(bound) <= errors.max() / (1 - 0.9) + 1e4 * np.finfo(dtype).eps


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@given(
    seed=st.integers(0, 10_000),
    inv_temp=st.sampled_from([0.0, 0.1, 3.0, 100.0, np.inf]),
    discount=st.sampled_from([0.0, 0.5, 0.99]),
    steps=st.sampled_from([0, 1, 3, 30, 10_000]),
    offset=st.sampled_from([0.0, -30.0, 1e3]),
)
def test_the_certificate_holds_converged_or_not(precision, seed, inv_temp, discount, steps, offset):
    with jax.enable_x64(precision is np.float64):
        arguments = problem(seed, precision, discount)
        arguments["costs"] += precision(offset)
        mdp = rl.make_mdp(**arguments)
        solution = rl.value_iteration(mdp, inv_temp, max_steps=steps)
        assert solution.num_steps <= steps
        assert_certified(mdp, Exact(**arguments), solution.values, solution.policy)


def test_an_unconverged_solve_says_so_and_can_be_resumed():
    mdp = rl.make_mdp(**problem(0, np.float32))
    early = rl.value_iteration(mdp, np.inf, max_steps=3)
    later = rl.value_iteration(mdp, np.inf, max_steps=4)
    assert not early.converged
    assert early.residual == pytest.approx(np.abs(later.values - early.values).max(), rel=1e-5)
    cold = rl.value_iteration(mdp, np.inf)
    warm = rl.value_iteration(mdp, np.inf, initial_values=cold.values)
    assert warm.converged
    assert warm.num_steps < cold.num_steps / 10


def test_each_state_settles_on_its_own_scale():
    chance = np.zeros((3, 3, 3))
    chance[0, 0, 1] = chance[1, :, 1] = chance[0, 2, 2] = 1
    mdp = rl.make_mdp([[1, 10, 1], [1, 1, 1], [1e15] * 3], chance, 0.99)
    for start in None, [1e15] * 3:
        solution = rl.value_iteration(mdp, np.inf, initial_values=start)
        assert solution.converged
        np.testing.assert_allclose(solution.values, [10, 100, 1e15], 1e-4)
        np.testing.assert_array_equal(solution.policy[0], [0, 1, 0])
    np.testing.assert_allclose(rl.policy_values(mdp, np.eye(3)[[0] * 3]), [100, 100, 1e15], 1e-4)

    # The two large values circle in their last digits, long before the small one has settled.
    costs = np.repeat([[1.1e15], [-1.3e15], [1.0]], 3, 1)
    mdp = rl.make_mdp(costs, np.eye(3)[[[1] * 3, [0] * 3, [2] * 3]], 0.99)
    exact = np.linalg.solve(np.eye(3) - 0.99 * np.eye(3)[[1, 0, 2]], costs[:, 0])
    np.testing.assert_allclose(rl.value_iteration(mdp, np.inf).values, exact, 1e-4)


def stay_or_leave(stay, leave=-2.0):
    return rl.make_mdp([[stay, leave]], [[[1.0], [0.0]]], 1.0, maximize=True)


def test_an_undiscounted_unnormalised_value_and_its_derivatives(dtype):
    def value(stay, inv_temp):
        return rl.value_iteration(stay_or_leave(stay), inv_temp, normalize=False).values[0]

    found, slopes = jax.jit(jax.value_and_grad(value, (0, 1)))(dtype(-1), dtype(1))
    stays = 1 / (np.e - 1)  # V = −2 − log(1 − exp(λ·stay))/λ.
    expected = -2 - np.log(1 - 1 / np.e), stays, np.log(1 - 1 / np.e) - stays
    assert_close((found, *slopes), expected, dtype)
    assert f"{found:.4f}" == "-1.5413"


@pytest.mark.parametrize("inv_temp", [0.0, 2.0, np.inf])
def test_undiscounted_episodes_are_exact(dtype, inv_temp):
    arguments = problem(1, dtype, 1.0)
    solution = rl.value_iteration(rl.make_mdp(**arguments), inv_temp)
    assert solution.converged
    assert_close(solution.values, Exact(**arguments).solve(inv_temp)[0], dtype)


def test_the_unnormalised_backup_adds_an_entropy_bonus():
    arguments = problem(0, np.float32) | {"weights": None}
    solution = rl.value_iteration(rl.make_mdp(**arguments), 2.0, normalize=False)
    bonus = np.log(arguments["where"].sum(-1, keepdims=True)) / 2
    exact = Exact(**arguments | {"costs": arguments["costs"] - bonus, "weights": 1.0})
    assert_close(solution.values, exact.solve(2.0)[0], np.float32)


@pytest.mark.parametrize(
    ("stay", "leave", "inv_temp"),
    [(1.0, -2.0, np.inf), (0.0, -2.0, np.inf), (0.0, -2.0, 1.0), (-1.0, -np.inf, 1.0)],
    ids=["gainful", "free", "entropy", "trapped"],
)
def test_a_loop_without_end_is_reported(stay, leave, inv_temp):
    mdp = stay_or_leave(stay, leave)
    solution = rl.value_iteration(mdp, inv_temp, normalize=False)
    assert not solution.converged
    assert np.isnan(solution.values).all()
    limited = rl.value_iteration(mdp, inv_temp, normalize=False, max_steps=10)
    assert not limited.converged
    assert np.isfinite(limited.values).all()


def test_undiscounted_policies_must_end_and_have_no_certificate():
    mdp = stay_or_leave(-1.0)
    assert_close(rl.policy_values(mdp, [[0.75, 0.25]]), [-5], np.float32)
    with pytest.raises(ValueError, match="must end the episode"):
        rl.policy_values(mdp, [[1.0, 0.0]])
    with pytest.raises(ValueError, match="below 1 for a certificate"):
        rl.certificate(mdp, [-2.0], [[0.0, 1.0]])
    assert min(jax.jit(rl.certificate)(stay_or_leave(0.0), np.zeros(1), np.eye(2)[:1])) == np.inf


@pytest.mark.slow_except("float32")
def test_the_policys_own_occupancy_would_certify_a_falsehood(dtype):
    """The start leads to A, whose soft value hides its free action, or to the mediocre B."""
    arguments = {
        "costs": np.array([[0, 0, 0, 0], [0, 100, 100, 100], [0.5] * 4], dtype),
        "transitions": np.eye(3, dtype=dtype)[[[1, 1, 2, 2], [1] * 4, [2] * 4]],
        "discount": 0.99,
    }
    mdp, exact = rl.make_mdp(**arguments), Exact(**arguments)
    solution = rl.value_iteration(mdp, 1.0)
    errors = np.asarray(relaxation_error(solution.action_values, 1.0))
    regret = rl.policy_values(mdp, solution.policy)[0]
    assert regret == pytest.approx(49.5, rel=1e-4)
    assert exact.resolvent(np.asarray(solution.policy))[0] @ errors < 1
    assert exact.resolvent(exact.solve()[1])[0] @ errors > regret
    bound = assert_certified(mdp, exact, solution.values, solution.policy)
    assert bound.value_error == pytest.approx(100 * np.log(4), rel=1e-3)


def test_the_certificate_is_sharp_on_one_state_at_any_offset(float64):
    mdp = rl.make_mdp([[0.0, 1.0]], [[[1.0], [1.0]]], 0.9)
    for value in -7.0, 0.0, 4.0:
        bound = rl.certificate(mdp, [value], [[0.75, 0.25]])
        np.testing.assert_allclose(bound, [abs(value), 2.5], atol=1e-11)


def gymnasium_oracle(table, discount, where):
    costs = np.zeros((len(table), len(table[0])))
    chance = np.zeros((*costs.shape, len(table)))
    for state, action in np.ndindex(costs.shape):
        for probability, successor, reward, ends in table[state][action]:
            costs[state, action] -= probability * reward
            chance[state, action, successor] += probability * (not ends)
    return Exact(costs, chance, discount, where=where)


@pytest.mark.slow_except("CliffWalking")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("Taxi-v4", np.float32),
        ("CliffWalking-v1", np.float32),
        ("CliffWalkingSlippery-v1", np.float64),
    ],
    indirect=["dtype"],
)
def test_gymnasium_against_exact_dynamic_programming(dtype, name):
    env = gymnasium.make(name).unwrapped
    where = np.array([env.action_mask(s) for s in env.P]) > 0 if name == "Taxi-v4" else None
    mdp = rl.from_gymnasium(env.P, 0.99, where=where)
    exact = gymnasium_oracle(env.P, 0.99, True if where is None else where)
    hard, soft = rl.value_iteration(mdp, np.inf), rl.value_iteration(mdp, 2.0)
    assert_close(hard.values, -exact.solve()[0], dtype)
    assert_close(soft.values, -exact.solve(2.0)[0], dtype)
    assert_close(rl.policy_values(mdp, soft.policy), -exact.evaluate(soft.policy), dtype)
    assert_certified(mdp, exact, soft.values, soft.policy)
    assert max(rl.certificate(mdp, hard.values, hard.policy)) < 3e5 * np.finfo(dtype).eps
    if name == "CliffWalking-v1":  # The shortest safe path takes 13 steps.
        assert_close(hard.values[36], -(1 - 0.99**13) / 0.01, dtype)


def test_dense_rewards_mirror_sparse_costs_at_full_precision():
    arguments = problem(1, np.float32)
    exact = Exact(**arguments)
    arguments |= {"costs": -arguments["costs"], "transitions": exact.chance, "next_states": None}
    mdp = rl.make_mdp(**arguments, maximize=True)
    solution = rl.value_iteration(mdp, np.full(S, 2.0))
    assert_close(solution.values, -exact.solve(2.0)[0], np.float32)

    def everything(inv_temp):
        solution = rl.value_iteration(mdp, inv_temp)
        return solution.values.sum() + rl.certificate(mdp, solution.values, solution.policy).regret

    lines = jax.jit(jax.value_and_grad(everything)).lower(2.0).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.slow_except("float32")
def test_derivatives_match_differences_of_the_oracle(dtype, rng):
    fixed = problem(1, dtype)
    fixed["weights"] += dtype(0.1)
    point = {name: fixed.pop(name) for name in ("costs", "transitions", "discount", "weights")}
    point["inv_temp"] = dtype(1.5)
    direction = {name: rng.normal(size=np.shape(x)) / 20 for name, x in point.items()}

    def loss(point):
        mdp = rl.make_mdp(**{k: x for k, x in point.items() if k != "inv_temp"}, **fixed)
        solution = rl.value_iteration(mdp, point["inv_temp"])
        return solution.values[0] + solution.policy[1, 0]

    def exact(step):
        moved = {name: x + step * direction[name] for name, x in point.items()}
        inv_temp = moved.pop("inv_temp")
        values, policy = Exact(**moved, **fixed).solve(inv_temp)
        return values[0] + policy[1, 0]

    gradient = jax.jit(jax.grad(loss))(point)
    slope = sum(np.sum(gradient[name] * direction[name].astype(dtype)) for name in point)
    expected = (exact(1e-4) - exact(-1e-4)) / 2e-4
    assert slope == pytest.approx(expected, rel=1e-3 if dtype == np.float32 else 1e-7)
    assert not np.asarray(gradient["costs"])[~fixed["where"]].any()


@pytest.mark.slow
def test_second_derivative(float64):
    arguments = problem(0, np.float64)
    mdp, exact = rl.make_mdp(**arguments), Exact(**arguments)
    curvature = jax.jit(jax.hessian(lambda x: rl.value_iteration(mdp, x).values[0]))(1.5)
    low, middle, high = (exact.solve(1.5 + step)[0][0] for step in (-1e-3, 0, 1e-3))
    assert curvature == pytest.approx((low - 2 * middle + high) / 1e-6, rel=1e-5)


def test_memory_grows_with_neither_the_steps_nor_the_square_of_the_states():
    def total(costs, transitions, next_states):
        mdp = rl.make_mdp(costs, transitions, 0.999, next_states=next_states)
        return rl.value_iteration(mdp, 1.0, max_steps=10_000).values.sum()

    states = 100_000
    shapes = [((states, A), "float32"), ((states, A, K), "float32"), ((states, A, K), "int32")]
    lowered = jax.jit(jax.grad(total)).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 100 * states * A * K


def test_dead_ends_are_infinite_and_avoided():
    """State 2 forbids every action, state 1 can only risk it, and state 0 can stay away."""
    costs = jnp.array([[1.0, 0.0], [0.0, 0.0], [np.inf, np.inf]])
    chance = np.array([[[1, 0, 0], [0, 1, 0]], [[0.5, 0, 0.5]] * 2, [[0, 0, 1]] * 2])
    mdp = rl.make_mdp(costs, chance, 0.5)
    solution = rl.value_iteration(mdp, 1.0, initial_values=[np.inf, 0, 0])
    assert solution.converged
    assert_close(solution.values, [2 + 2 * np.log(2), np.inf, np.inf], np.float32)
    np.testing.assert_array_equal(solution.policy, [[1, 0], [0, 0], [0, 0]])
    bound = rl.certificate(mdp, solution.values, solution.policy)
    assert_close(bound, [2 * np.log(2), 0], np.float32)
    for wrong in [np.inf] * 3, [2, 0, np.inf]:
        assert min(rl.certificate(mdp, wrong, solution.policy)) == np.inf
    assert rl.certificate(mdp, solution.values, np.ones((3, 2))).regret == np.inf
    gradient = jax.grad(lambda c: rl.value_iteration(rl.make_mdp(c, chance, 0.5), 1.0).values[0])
    assert_close(jax.jit(gradient)(costs), [[2, 0], [0, 0], [0, 0]], np.float32)


def test_traced_nonsense_spoils_its_own_process_alone():
    fixed = problem(0, np.float32)
    good = {name: fixed.pop(name) for name in ("costs", "transitions", "discount", "next_states")}
    good |= {"weights": fixed.pop("weights"), "inv_temp": np.ones(S, np.float32)}
    faults = [("costs", np.nan), ("costs", -np.inf), ("transitions", -0.1), ("transitions", 1.5)]
    faults += [("discount", 1.5), ("next_states", S), ("weights", -1), ("inv_temp", -1)]
    batch = {name: np.stack([x] * (len(faults) + 1)) for name, x in good.items()}
    for row, (name, value) in enumerate(faults, 1):
        batch[name][(row, *[0] * good[name].ndim)] = value

    def solve(arguments):
        inv_temp = arguments.pop("inv_temp")
        mdp = rl.make_mdp(**arguments, **fixed)
        solution = rl.value_iteration(mdp, inv_temp)
        return solution, rl.certificate(mdp, solution.values, solution.policy)

    solution, bound = jax.jit(jax.vmap(solve))(batch)
    assert solution.converged.tolist() == [True] + [False] * len(faults)
    for result in solution.values, solution.policy, solution.residual, *bound:
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1:]).all()


def test_half_precision_rows_that_round_past_one_still_contract():
    thirds = jnp.full((3, 1, 3), 1 / 3, jnp.bfloat16)
    solution = rl.value_iteration(rl.make_mdp(jnp.ones((3, 1), jnp.bfloat16), thirds, 0.999), 1.0)
    assert solution.values.dtype == np.float32
    np.testing.assert_allclose(solution.values, 1000, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"costs": [0.0, 1.0]}, "costs must have shape"),
        ({"costs": [[0.0, np.nan]]}, r"costs must be finite or \+inf.*nan at index \[0, 1\]"),
        ({"transitions": [[1.0, 1.0]]}, r"transitions has shape \(1, 2\)"),
        ({"transitions": [[[1.0], [-1.0]]]}, "transitions must be non-negative"),
        ({"transitions": [[[1.0], [1.5]]]}, "at most 1, got 1.5"),
        ({"discount": 1.5}, "discount must be from 0 to 1, got 1.5"),
        ({"costs": [[1.7e9, 1.7e9 + 1]]}, "differences float32 would change"),
        ({"costs": [[2**32, 2**32 + 1]]}, "differences float32 would change"),
        ({"costs": np.ma.masked_equal([[0.0, 9]], 9)}, "masked array"),
        ({"discount": [0.5]}, "discount must be a scalar"),
        ({"next_states": [[[0], [1]]]}, "next_states must be from 0 to 0"),
        ({"next_states": [[[0], [2**32]]]}, "next_states must be from 0 to 0"),
        ({"next_states": [[0, 0]]}, "transitions and next_states have shapes"),
        ({"next_states": [[[0.0], [0.0]]]}, "next_states must hold integers"),
        ({"weights": [1, -1]}, "weights must be"),
    ],
)
def test_a_bad_process_is_refused(change, message):
    good = {"costs": [[0.0, 1.0]], "transitions": [[[1.0], [1.0]]], "discount": 0.5}
    with pytest.raises((ValueError, TypeError), match=message):
        rl.make_mdp(**good | change)


def with_prior(mdp):
    return rl.make_mdp(mdp.costs, mdp.transitions, mdp.discount, weights=[1, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mdp: rl.value_iteration(mdp.costs, 1.0), "mdp must be an MDP"),
        (lambda mdp: rl.value_iteration(mdp, -1.0), "inv_temp must be"),
        (lambda mdp: rl.value_iteration(mdp, 0.0, normalize=False), "inv_temp must be positive"),
        (lambda mdp: rl.value_iteration(with_prior(mdp), 1.0, normalize=False), "no weights"),
        (lambda mdp: rl.value_iteration(mdp, 1.0, max_steps=-1), "max_steps must be at least 0"),
        (lambda mdp: rl.value_iteration(mdp, 1.0, max_steps=1.5), "max_steps must be one integer"),
        (lambda mdp: rl.value_iteration(mdp, 1.0, initial_values=[0, 0]), "initial_values has"),
        (lambda mdp: rl.certificate(mdp, [np.nan], [[1, 1]]), "values must be finite"),
        (lambda mdp: rl.policy_values(mdp, [0]), "policy has shape"),
        (lambda mdp: rl.policy_values(mdp, [[1, -1]]), "policy must be finite and non-negative"),
        (lambda mdp: rl.from_gymnasium(object(), 0.5), "env.unwrapped.P"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(rl.make_mdp([[0.0, 1.0]], [[[1.0], [1.0]]], 0.5))


def test_gymnasium_is_not_imported():
    code = "import sys, jsoftmin.rl; sys.exit('gymnasium' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_penalties_and_masked_costs_may_be_rounded(rng):
    costs, is_edge = rng.random((30, 30)), np.eye(30, dtype=bool) | (rng.random((30, 30)) < 0.1)
    moves = np.broadcast_to(np.eye(30), (30, 30, 30))
    expected = rl.value_iteration(rl.make_mdp(np.where(is_edge, costs, np.inf), moves, 0.5), 9.0)
    found = rl.value_iteration(rl.make_mdp(costs + 1e9 * ~is_edge, moves, 0.5), 9.0)
    np.testing.assert_allclose(found.values, expected.values, 1e-5)
    assert rl.make_mdp(costs - 1e9 * ~is_edge, moves, 0.5, where=is_edge).costs.shape == (30, 30)
