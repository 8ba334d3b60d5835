"""Exponential weights against their definitions in NumPy, and against adversaries."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from jsoftmin import experts

T, N = 50, 3
PRIOR = np.array([0.5, 0.125, 0.375])
RULES = {
    "any": functools.partial(experts.exponential_weights, 0.75),
    "bounded": functools.partial(experts.bounded_loss, 0.75, low=-1, high=2),
    "squared": functools.partial(experts.squared_loss, low=-1, high=2),
    "logistic": functools.partial(experts.logistic_loss, max_score=2),
    "log": experts.log_loss,
    "tempered_log": functools.partial(experts.log_loss, 0.5),
}
RATES = dict(zip(RULES, [0.75, 0.75, 1 / 18, math.exp(-2), 1, 0.5], strict=True))


def game(kind, rng, dtype=np.float32):
    if kind.endswith("log"):
        return rng.dirichlet([1, 1], (T, N)).astype(dtype), rng.integers(0, 2, T)
    inputs = rng.uniform(-1, 2, (T, N)).astype(dtype)
    if kind == "squared":
        return inputs, rng.uniform(-1, 2, T).astype(dtype)
    return (inputs, rng.integers(0, 2, T)) if kind == "logistic" else (inputs,)


def loss_of(kind, action, outcome):
    if kind == "squared":
        return (outcome - action) ** 2
    if kind == "logistic":
        return np.log(1 + np.exp(-(2 * outcome - 1) * action))
    return -np.log(action[..., outcome]) if kind.endswith("log") else action


def oracle(kind, inputs, outcomes=None, rate=None, prior=PRIOR):
    """The weights, predictions and losses of each round, and the experts' total losses."""
    rate, totals, rounds = rate or RATES[kind], np.zeros(len(prior)), []
    for t, advice in enumerate(inputs.astype(np.float64)):
        outcome = None if outcomes is None else outcomes[t].item()
        weights = prior * np.exp(-rate * totals) / (prior @ np.exp(-rate * totals))
        loss = loss_of(kind, weights @ advice, outcome)
        if kind == "any":
            loss = -np.log(weights @ np.exp(-rate * advice)) / rate
        rounds.append((weights, weights @ advice, loss))
        totals = totals + loss_of(kind, advice, outcome)
    return *map(np.array, zip(*rounds, strict=True)), totals


@jax.jit
def scan(rule, state, *sequences):
    return lax.scan(lambda state, x: rule.update(*x, state)[::-1], state, sequences)[::-1]


def test_no_two_kinds_of_rule_can_share_a_compiled_program():
    kinds = ["any", "bounded", "squared", "logistic", "log"]
    trees = [jax.tree.structure(RULES[kind]()) for kind in kinds]
    assert [trees.count(tree) for tree in trees] == [1] * len(kinds)


@pytest.mark.slow_except("float32-any", "float32-squared", "float32-logistic", "float32-log")
@pytest.mark.parametrize("kind", RULES)
def test_a_sequence_follows_the_definition(kind, dtype, rng):
    data, rule = game(kind, rng, dtype), RULES[kind](weights=dtype(8 * PRIOR))
    weights, predictions, losses, totals = oracle(kind, *data)
    close = functools.partial(assert_allclose, rtol=(tol := 100 * np.finfo(dtype).eps), atol=tol)
    history, state = rule.run(*data)
    close(history.weights, weights)
    close(history.losses, losses)
    if len(data) == 2:
        close(history.predictions, predictions)
    close(state.expert_loss, totals)
    close(rule.regret(state), losses.sum() - totals)
    rate = RATES[kind]
    overhead = rate * T * 3**2 / 8 * (kind == "bounded")
    close(rule.regret_bound(state), -np.log(PRIOR) / rate + overhead)
    close(rule.loss_bound(state), -np.log(PRIOR @ np.exp(-rate * totals)) / rate + overhead)
    assert {x.dtype for x in jax.tree.leaves((history, state[1:]))} == {np.dtype(dtype)}


@pytest.mark.slow_except("squared")
@pytest.mark.parametrize("kind", ["any", "squared", "log"])
def test_rounds_and_sequences_continue_each_other(kind, rng):
    first, second, rule = game(kind, rng), game(kind, rng), RULES[kind](weights=PRIOR)
    weights, predictions, losses, totals = oracle(
        kind, *map(np.concatenate, zip(first, second, strict=True))
    )
    paid, state = scan(rule, rule.init(N), *first)
    assert_allclose(paid, losses[:T], 1e-5, 1e-6)
    assert_allclose(rule.weights(state), weights[T], 2e-5)
    if kind != "any":
        assert_allclose(rule.predict(second[0][0], state), predictions[T], 1e-5)
    history, state = rule.run(*second, jax.tree.map(np.asarray, state))
    assert_allclose(history.losses, losses[T:], 1e-5, 1e-6)
    assert_allclose(rule.regret(state), losses.sum() - totals, 1e-5, 1e-5)
    assert state.num_rounds == 2 * T


@pytest.mark.slow
@pytest.mark.optimized
def test_a_million_float32_rounds_lose_no_accuracy(rng):
    # The same losses in another order keep the race close, so the weights show every error.
    blocks = np.broadcast_to(rng.random((10**5, 10, 1), np.float32), (10**5, 10, N))
    raw = rng.permuted(blocks, axis=1).reshape(-1, N)
    scale, rule = np.float32(0.9), experts.bounded_loss(1.0)

    @jax.jit
    def both_forms(raw):  # The product tempts FMA, and the constant state the simplifier.
        def step(state, x):
            return rule.update(x * scale, state)[1], rule.weights(state)

        history, state = rule.run(raw * scale)
        return (state, history.weights), lax.scan(step, rule.init(N), raw)

    losses = (raw * scale).astype(np.float64)
    totals = np.cumsum(losses, 0)
    behind = np.cumsum(losses - losses[:, :1], 0) - (losses - losses[:, :1])
    expected = np.exp(-behind) / np.exp(-behind).sum(-1, keepdims=True)
    regret = (expected * (losses - losses[:, :1])).sum() + totals[-1, 0] - totals[-1]
    for state, weights in both_forms(raw):
        assert_allclose(weights, expected, 1e-5)
        assert_allclose(rule.regret(state), regret, 1e-6)
        assert_allclose(np.float64(state[1:3]).sum(0), totals[-1], 1e-10)


@pytest.mark.optimized
def test_constant_losses_are_not_folded_away():
    rule, losses = experts.bounded_loss(1.0), np.float32([0.1, 0.7, 1e-6])
    start = rule.init(N)._replace(expert_loss=jnp.full(N, 1e6))

    @jax.jit
    def constant():
        state = rule.update(losses, start)[1]
        return lax.fori_loop(1, 1000, lambda _, state: rule.update(losses, state)[1], state)

    state = constant()
    added = np.float64(state.expert_loss) - 1e6 + state.expert_residual
    assert_allclose(added, 1000 * np.float64(losses), 1e-4)


@pytest.mark.parametrize(
    ("rule", "moves", "share"),
    [
        (experts.bounded_loss(experts.tuned_inv_temp(400, 1 / 2)), None, 0.45),
        (experts.squared_loss(), [[0, 1], [1, 0], [0.1, 0.2], [0.8, 0.9], [0.1, 0]], 0.3),
        (experts.logistic_loss(max_score=1), [[-1, 1], [1, -1], [0.8, 1], [-1, -0.8]], 0.3),
        (experts.log_loss(), [[[0.9, 0.1], [0.5, 0.5]], [[0.3, 0.7], [0.2, 0.8]]], 0.99),
    ],
    ids=["bounded", "squared", "logistic", "log"],
)
def test_an_adaptive_adversary_nears_the_bound_and_never_passes_it(rule, moves, share):
    options = [np.eye(2, dtype=np.float32)]
    if moves is not None:
        options = [np.repeat(np.float32(moves), 2, 0), np.tile([0, 1], len(moves))]

    def step(state, _):  # Tries every move, and plays the one that leaves the most regret.
        after = jax.vmap(lambda *move: rule.update(*move, state)[1])(*options)
        regret = jax.vmap(rule.regret)(after).max(-1)
        state = jax.tree.map(lambda x: x[regret.argmax()], after)
        return state, (rule.regret(state), rule.regret_bound(state))

    _, (regret, bound) = lax.scan(step, rule.init(2), length=400)
    assert (regret <= bound).all()
    assert regret[-1].max() >= share * bound[-1, 0]


@pytest.mark.parametrize("kind", ["bounded", "squared", "logistic", "tempered_log"])
@given(
    inputs=arrays(np.float32, (T, N), elements=st.sampled_from([0, 0.125, 0.5, 0.875, 1])),
    outcomes=arrays(np.int32, T, elements=st.integers(0, 1)),
    prior=arrays(np.float32, N, elements=st.floats(2.0**-10, 1, width=32)),
)
def test_the_guarantees_hold_on_any_sequence(kind, inputs, outcomes, prior):
    data = {
        "bounded": (3 * inputs - 1,),
        "squared": (3 * inputs - 1, np.float32(3 * outcomes - 1)),
        "logistic": (4 * inputs - 2, outcomes),
        "tempered_log": (np.stack([inputs, 1 - inputs], -1), outcomes),
    }[kind]
    rule = RULES[kind](weights=prior)
    _, state = rule.run(*data)
    assert state.learner_loss <= rule.loss_bound(state)
    assert (rule.regret(state) <= rule.regret_bound(state)).all()


@pytest.mark.optimized
@pytest.mark.slow_except("log")
@pytest.mark.parametrize("kind", ["any", "swinging", "log"])
def test_a_bound_met_with_equality_holds_as_computed(kind, rng):
    shape, rule = (2000, 100, N), RULES["log" if kind == "log" else "any"](weights=PRIOR)
    data = (rng.random(shape, np.float32) + np.float32([0, 0.1, 0.1]),)
    if kind == "swinging":  # The lead changes hands by millions, and the totals end near 0.
        swings = rng.integers(-(2**20), 2**20, (999, *shape[1:]))
        data = (np.float32(np.concatenate([swings, -swings, 99 * data[0][:2]])),)
    if kind == "log":
        data = np.float32(rng.dirichlet([3, 3], shape)), rng.integers(0, 2, shape[:2])
    exact = -np.log(PRIOR) / rule.inv_temp
    for _, state in rule.run(*data), scan(rule, rule.init(np.zeros(shape[1:])), *data):
        regret, bound = np.asarray(rule.regret(state)), np.asarray(rule.regret_bound(state))
        assert (regret <= bound).all()
        assert (state.learner_loss <= rule.loss_bound(state)).all()
        assert np.median((regret - exact).max(-1)) > -1e-4
        assert_allclose(bound, np.broadcast_to(exact, bound.shape), 1e-4)


def test_a_change_of_rule_that_breaks_the_bound_shows():
    losses, rule = np.tile(np.float32([0, 1, 1]), (T, 1)), RULES["any"](weights=PRIOR)
    _, state = rule.run(losses, experts.exponential_weights(0, weights=PRIOR).run(losses)[1])
    assert_allclose(rule.regret(state)[0], T / 2, 1e-5)
    assert_allclose(rule.regret_bound(state)[0], math.log(2) / 0.75, 1e-6)


@pytest.mark.parametrize("offset", [1.7e9, 2**32])
def test_losses_keep_the_digits_that_float32_lacks(offset, rng):
    small, rule = rng.integers(0, 3, (T, N)), RULES["any"](weights=PRIOR)
    weights, _, losses, totals = oracle("any", small)
    history, state = rule.run(small[:-1] + offset)
    assert_allclose(history.weights, weights[:-1], 1e-3)
    _, state = rule.update(small[-1] + offset, state)
    assert_allclose(rule.regret(state), losses.sum() - totals, atol=1e-3)


def test_a_whole_number_beyond_int32_does_not_wrap_round():
    loss, _ = once(experts.squared_loss(high=2**33), [0, 0], 2**32 + 5)
    assert_allclose(loss, 2.0**64, 1e-6)


def test_the_tuned_rate_minimises_the_bound():
    state = experts.bounded_loss(1.0).init(N)._replace(num_rounds=jnp.int32(T))

    def bound(rate):
        return experts.bounded_loss(rate, high=3, weights=PRIOR).regret_bound(state)[1]

    value, slope = jax.value_and_grad(bound)(experts.tuned_inv_temp(T, PRIOR[1], high=3))
    assert_allclose(value, 3 * math.sqrt(T * math.log(8) / 2), 1e-6)
    assert abs(slope) < 1e-4


def test_probability_zero_rules_an_expert_out(rng):
    rule, (chances, outcomes) = experts.log_loss(weights=PRIOR), game("log", rng)
    outcomes[:] = 0
    chances[3, 0] = chances[20, 2] = chances[30, 0] = [0, 1]
    history, state = rule.run(chances, outcomes)
    assert_array_equal(history.weights[21:], np.tile([0, 1, 0], (T - 21, 1)))
    evidence = PRIOR @ np.float64(chances[..., 0]).prod(0)
    assert_allclose(state.learner_loss, -np.log(evidence), 1e-6)
    assert_allclose(rule.regret(state), [-inf, math.log(8), -inf], 1e-5)
    slope = jax.jit(jax.grad(lambda x: rule.run(x, outcomes)[1].learner_loss))(chances)
    assert_allclose(slope[:, 1, 0], -1 / chances[:, 1, 0], 1e-4)
    assert np.isfinite(slope).all()

    chances[40, 1] = [0, 1]
    history, state = rule.run(chances, outcomes)
    assert np.isfinite(history.losses[:40]).all()
    assert (history.losses[40:] == inf).all()
    assert not history.weights[41:].any()
    assert state.learner_loss == rule.loss_bound(state) == inf


@pytest.mark.parametrize("rate", [1, 0.5])
def test_an_expert_whose_weight_underflowed_can_still_save_the_mixture(rate):
    chances = np.tile(np.float32([[1, 0], [1e-3, 1 - 1e-3], [0, 1]]), (T, 1, 1))
    outcomes = np.int32(np.arange(T) == T - 1)
    history, _ = experts.log_loss(rate, weights=PRIOR).run(chances, outcomes)
    assert history.weights[-1, 1] == 0
    expected = math.log(4) + rate * (T - 1) * math.log(1e3) - math.log(1 - 1e-3)
    assert_allclose(history.losses[-1], expected, 1e-6)


def test_the_limits_of_the_rate(rng):
    (losses,) = game("any", rng)
    history, state = experts.exponential_weights(0, weights=PRIOR).run(losses)
    assert_allclose(history.losses, losses @ PRIOR, 1e-5, 1e-6)
    rule = experts.exponential_weights(inf, weights=PRIOR)
    history, state = rule.run(losses)
    assert_array_equal(history.weights[1:], np.eye(N)[np.cumsum(losses, 0)[:-1].argmin(-1)])
    assert_allclose(state.learner_loss, losses.sum(0).min(), 1e-5)
    assert not rule.regret_bound(state).any()
    alone = experts.bounded_loss(experts.tuned_inv_temp(T, 1), weights=[0, 2.0, 0])
    assert_array_equal(alone.regret_bound(state), [inf, 0, inf])
    assert (RULES["bounded"](weights=PRIOR).regret_bound(state) < inf).all()
    full = state._replace(num_rounds=jnp.int32(2**31 - 5))
    rule = RULES["bounded"](weights=PRIOR)
    assert (rule.regret_bound(rule.run(losses, full)[1]) == inf).all()


def test_absent_experts_reach_nothing(rng):
    kind = "squared"
    inputs, *outcomes = game(kind, rng)
    padded = np.concatenate([inputs, np.full_like(inputs[:, :2], nan)], 1)
    rule = RULES[kind](weights=[*PRIOR, 0, 1], where=[True] * 4 + [False])
    _, _, losses, totals = oracle(kind, inputs, *outcomes)

    regret = rule.regret(rule.run(padded, *outcomes)[1])
    assert_allclose(regret, [*(losses.sum() - totals), -inf, -inf], 1e-5, 1e-5)
    slope = jax.jit(jax.grad(lambda x: rule.run(x, *outcomes)[1].learner_loss))(padded)
    assert np.isfinite(slope).all()
    assert not slope[:, N:].any()


@pytest.mark.parametrize("kind", ["any", "bounded"])
def test_maximize_mirrors_the_losses(kind, rng):
    (losses,) = game(kind, rng)
    mirror = experts.bounded_loss(0.75, low=-2, high=1, weights=PRIOR, maximize=True)
    if kind == "any":
        losses[7, 0], mirror = inf, RULES[kind](weights=PRIOR, maximize=True)
    rule = RULES[kind](weights=PRIOR)
    (history, state), (mirrored, rewards) = rule.run(losses), mirror.run(-losses)
    assert_allclose(mirrored.losses, -history.losses, 1e-5, 1e-6)
    assert_allclose(mirror.regret(rewards), rule.regret(state), 1e-5)
    assert_allclose(mirror.loss_bound(rewards), -rule.loss_bound(state), 1e-6)


def test_a_batch_with_its_own_axis_rates_priors_and_masks(rng):
    games, outcomes = [game("log", rng)[0] for _ in range(4)], rng.integers(0, 2, T)
    rates, priors = [1, 0.5, 0.25, 1], rng.dirichlet([1] * N, 4)
    rule = experts.log_loss(rates, axis=0, weights=priors.T, where=np.arange(4) < 3)
    history, state = rule.run(np.stack(games, 2), outcomes)
    for i in range(3):
        expected = oracle("log", games[i], outcomes, rates[i], priors[i])
        actual = history.weights[..., i], history.predictions[:, i], history.losses[:, i]
        for x, y in zip((*actual, state.expert_loss[:, i]), expected, strict=True):
            assert_allclose(x, y, 2e-5)
    assert not history.weights[..., 3].any()
    assert state.learner_loss[3] == inf


def test_half_precision_is_summed_in_float32():
    ones = jnp.ones((4000, 2), jnp.bfloat16)
    history, state = experts.squared_loss().run(ones, np.zeros(4000))
    assert_array_equal(state.expert_loss, [4000, 4000])
    assert (history.predictions.dtype, history.losses.dtype) == (jnp.bfloat16, jnp.float32)


def test_sampling_follows_the_weights():
    rule = experts.bounded_loss(2.0, weights=PRIOR, where=(np.arange(4000) > 0)[:, None])
    state = rule.init(np.zeros((4000, N)))
    state = state._replace(expert_loss=state.expert_loss + np.float32([1, 0, inf]))
    draws = rule.sample(jax.random.key(0), state)
    expected = PRIOR * np.exp([-2, 0, -inf])
    assert draws[0] == -1
    assert_allclose(np.bincount(draws[1:], minlength=N) / 3999, expected / expected.sum(), 0.06)


@pytest.mark.slow_except("run")
@pytest.mark.parametrize("form", ["run", "scan"])
def test_derivatives_match_differences(form, float64, rng):
    inputs, outcomes = game("squared", rng, np.float64)
    inputs, turn = 0.9 * inputs, rng.normal(size=(T, N))

    def moved(x):
        return inputs + x * turn, 0.03 + 0.01 * x, PRIOR + x * np.array([0.1, 0.2, -0.3])

    def ours(x):
        advice, rate, prior = moved(x)
        rule = RULES["squared"](rate, weights=prior)
        if form == "run":
            return rule.run(advice, outcomes)[1].learner_loss
        return scan(rule, rule.init(N), advice, outcomes)[1].learner_loss

    def theirs(x):
        advice, rate, prior = moved(x)
        return oracle("squared", advice, outcomes, rate, prior)[2].sum()

    slope, curvature = jax.jit(lambda x: jax.jvp(jax.grad(ours), (x,), (1.0,)))(0.0)
    below, centre, above = map(theirs, (-1e-4, 0, 1e-4))
    assert_allclose(slope, (above - below) / 2e-4, 1e-6)
    assert_allclose(curvature, (above - 2 * centre + below) / 1e-8, 1e-5)


def test_traced_nonsense_is_nan_for_that_instance_alone():
    @jax.jit
    @jax.vmap
    def play(rate, high, prediction, outcome):
        rule = experts.squared_loss(rate, high=high)
        loss, state = rule.update(jnp.stack([0.0, prediction]), outcome, rule.init(2))
        return loss, rule.weights(state)[0], rule.regret(state)[0], rule.regret_bound(state)[0]

    cases = np.tile(np.float32([0.5, 1, 1, 1]), (8, 1))
    cases[range(1, 8), [0, 0, 1, 1, 2, 2, 3]] = [0.51, -1, 2, 0, 1.01, nan, -0.01]
    for result in play(*cases.T):
        assert_array_equal(np.isnan(result), np.arange(8) > 0)
    assert np.isnan(jax.jit(lambda x: experts.bounded_loss(1, high=x).inv_temp)(-1.0))
    assert np.isnan(jax.jit(lambda x: experts.logistic_loss(max_score=x).inv_temp)(-1.0))
    assert np.isnan(jax.jit(experts.tuned_inv_temp)(10, 2.0))


@pytest.mark.parametrize(("kind", "argument", "value"), [("bounded", 0, 3), ("log", 1, 2)])
def test_a_bad_traced_round_spoils_only_what_follows(kind, argument, value, rng):
    data = game(kind, rng)
    data[argument][10] = value
    history, _ = jax.jit(RULES[kind](weights=PRIOR).run)(*data)
    assert_array_equal(np.isnan(history.losses), np.arange(T) >= 10)
    assert_array_equal(np.isnan(history.weights[:, 0]), np.arange(T) > 10)


def test_the_ends_of_a_range_survive_rounding():
    assert experts.logistic_loss(jnp.exp(-0.3), max_score=0.3).inv_temp <= math.exp(-0.3)
    rule = experts.bounded_loss(1.0, high=0.1, weights=PRIOR)
    assert_allclose(rule.run(np.full((T, N), 0.1, np.float32))[1].learner_loss, 5, 1e-6)


def once(rule, *arguments):
    return rule.update(*arguments, rule.init(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: experts.squared_loss(0.51), "inv_temp must be at most 0.5, .* got 0.51"),
        (lambda: experts.squared_loss(0.5, low=-1), "inv_temp must be at most 0.125"),
        (lambda: experts.logistic_loss(0.37, max_score=1), "inv_temp must be at most 0.367879"),
        (lambda: experts.log_loss(1.01), "inv_temp must be at most 1"),
        (lambda: experts.exponential_weights(-1), "inv_temp must be at least 0"),
        (lambda: experts.bounded_loss(nan), "inv_temp must be at least 0"),
        (lambda: experts.bounded_loss(1, high=0), "high must be finite and above low"),
        (lambda: experts.bounded_loss(1, low=-inf), "low must be finite"),
        (lambda: experts.squared_loss(high=[1, 2]), "high must be a scalar"),
        (lambda: experts.logistic_loss(max_score=inf), "max_score must be positive and finite"),
        (lambda: experts.tuned_inv_temp(0, 0.5), "horizon must be"),
        (lambda: experts.tuned_inv_temp(10, 4), "prior_mass must be"),
        (lambda: experts.log_loss().init(0), "like must be"),
        (lambda: experts.log_loss(weights=[1, -1]).init(2), "weights must be"),
        (lambda: experts.log_loss([1, 1]).init(2), "inv_temp has shape"),
        (lambda: once(experts.bounded_loss(1), [0, 1.5]), r"losses .* got 1.5 at index \[1\]"),
        (lambda: once(experts.bounded_loss(1), [0, 1, 1]), "losses has shape"),
        (lambda: once(experts.exponential_weights(1), [0, -inf]), r"finite or \+inf"),
        (lambda: once(experts.squared_loss(), [0, nan], 1), "predictions must be in"),
        (lambda: once(experts.squared_loss(), [0, 1], 2), "outcome must be in"),
        (lambda: once(experts.logistic_loss(max_score=1), [0, 2], 1), r"range \[-1, 1\]"),
        (lambda: once(experts.logistic_loss(max_score=1), [0, 1], -1), "outcome must be 0 or 1"),
        (lambda: once(experts.log_loss(), [[1, 0], [1, 1]], 0), "sum to 1 .* got 2"),
        (lambda: once(experts.log_loss(), [[1, 0], [2, -1]], 0), "non-negative .* got -1"),
        (lambda: once(experts.log_loss(), np.eye(2), 2), "from 0 to 1, got 2"),
        (lambda: once(experts.log_loss(), np.eye(2), 0.5), "whole number"),
        (lambda: once(experts.squared_loss(low=1e9, high=1e9 + 9), [1e9] * 2, 1e9 + 1), "coarse"),
        (lambda: once(experts.bounded_loss(1, low=1e9, high=1e9 + 9), [1e9, 1e9 + 1]), "coarse"),
        (lambda: experts.bounded_loss(1).run([0, 1]), "too few axes"),
        (lambda: experts.squared_loss().run([[0, 1]], [0, 1]), "outcomes has shape"),
    ],
)
def test_concrete_nonsense_is_refused(call, message):
    for f in (call, jax.jit(call)):
        with pytest.raises(ValueError, match=message):
            f()


def test_a_mask_is_not_lost():
    masked = np.ma.masked_equal([[0.0, 1.0]], 1)
    for arguments in (list(masked), [0.0]), ([[0.0, 1.0]], masked[:, 1]):
        with pytest.raises(TypeError, match="masked array"):
            experts.squared_loss().run(*arguments)


def test_swapped_arguments_are_refused():
    rule = experts.bounded_loss(1)
    with pytest.raises(TypeError, match="state must be"):
        rule.weights(np.zeros(2))
