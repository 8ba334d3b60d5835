"""The layer with no tolerance."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import layer
from tests import oracle
from tests.layer.helpers import (
    DEFAULT,
    FIRST_SHARE,
    LAST_SHARE,
    LENGTH,
    ROWS,
    RTOL,
    after,
    assert_same,
    at_entropy,
    certify,
    draw,
    exact_quantile,
    mean_entropy,
    running,
    spreads,
    train,
)

SHORT, NATS = layer.configure(anneal_steps=20), np.log(LENGTH)


@pytest.mark.slow_except("float32")
def test_the_first_step_is_nearly_uniform(dtype):
    costs = draw(dtype=dtype)
    with jax.numpy_dtype_promotion("strict" if dtype == np.float64 else "standard"):
        values, state = train(costs)
    assert_allclose(state.inv_temp, at_entropy(costs, FIRST_SHARE * NATS), rtol=5e-3)
    assert_allclose(values, costs.min(-1) + oracle.errors(costs, state.inv_temp), atol=1e-5)
    assert values.dtype == dtype
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, layer.init(DEFAULT))


def test_it_cools_steadily_over_anneal_steps_and_then_stays():
    chosen, state, found = layer.configure(anneal_steps=300), None, []
    for _ in range(400):
        state = train(draw(), chosen, state)[1]
        found.append(float(state.inv_temp))
    assert (np.diff(found[:300]) > 0).all()
    halfway = 1 / (1 + np.exp(-0.75))  # In log(1 + step/10), at step 46. λ lags a little.
    assert halfway < mean_entropy(draw(), found[46]) / NATS < halfway + 0.15
    assert_allclose(found[-1], at_entropy(draw(), LAST_SHARE * NATS), rtol=1e-3)
    assert_allclose(found[300], found[-1], rtol=0.2)


@pytest.mark.parametrize("factor", [1e-6, 1e-2, 1e2, 1e6])
def test_it_follows_a_jump_in_scale_within_15_steps(factor):
    before = after(60, draw(), SHORT)
    state = after(15, np.float32(factor) * draw(), SHORT, before)
    assert 0.5 < state.inv_temp * factor / before.inv_temp < 2


def test_ties_and_flat_instances_leave_it_finite(rng):
    twins = np.repeat(draw()[:, ::2], 2, -1)
    expected = at_entropy(twins, np.log(2) + LAST_SHARE * np.log(4))
    assert_allclose(after(80, twins, SHORT).inv_temp, expected, rtol=0.01)
    is_flat = rng.random(ROWS) < 0.6
    found = after(80, np.where(is_flat[:, None], 1, draw()), SHORT).inv_temp
    assert_allclose(found, at_entropy(draw()[~is_flat], LAST_SHARE * NATS), rtol=0.05)


def test_equal_heads_wait_for_some_spread():
    equal = np.repeat(draw()[:, :1], LENGTH, -1)
    values, state = train(equal)
    assert_array_equal(values, equal[:, 0])
    assert_same(state, layer.init(DEFAULT))


def test_bad_and_empty_instances_are_left_out():
    costs, state = draw(), train(draw(1))[1]
    costs[:5, 2], costs[5:10, 5], costs[10:20] = np.nan, -np.inf, np.inf
    values, found = train(costs)
    assert np.isnan(values[:5]).all()
    assert np.isfinite(values[20:]).all()
    assert_allclose(found.inv_temp, at_entropy(costs[20:], FIRST_SHARE * NATS), rtol=5e-3)
    assert_same(train(costs * np.nan, state=state)[1], state)
    assert_same(train(costs[:0], state=state)[1], state)


@pytest.mark.parametrize("output", ["weights", pytest.param("log_weights", marks=pytest.mark.slow)])
def test_under_weights_it_settles_and_then_only_averts_collapse(output):
    chosen = layer.configure(output=output)
    soft = after(48, draw(), chosen)
    assert_allclose(soft.inv_temp, at_entropy(draw(), 0.92 * NATS), rtol=1e-3)
    state = after(10, draw(), chosen, soft)
    assert 0.05 < mean_entropy(draw(), state.inv_temp) / NATS < 0.15
    operator = jsm.gibbs_weights if output == "weights" else jsm.log_gibbs_weights
    assert_allclose(train(draw(), chosen, state)[0], operator(draw(), state.inv_temp), rtol=1e-5)
    for factor in 1e-3, 3:
        assert after(5, np.float32(factor) * draw(), chosen, state).inv_temp == state.inv_temp
    found = after(60, 1000 * draw(), chosen, state).inv_temp
    assert_allclose(found, at_entropy(1000 * draw(), 0.01 * NATS), rtol=0.01)


@pytest.mark.slow
def test_a_prior_a_mask_an_axis_and_maximize(rng):
    prior, mask = np.float32([0, 1, 2, 3, 4, 5, 6, 7]), np.arange(LENGTH) != 3
    chosen = layer.configure(output="weights", axis=0, maximize=True)
    values = np.where(mask, -draw(), np.nan).T.astype(np.float16)
    weights, state = train(values, chosen, weights=prior, where=mask[:, None])
    present = -values.T[:, mask & (prior > 0)]
    assert_allclose(state.inv_temp, at_entropy(present, 0.92 * np.log(6)), rtol=1e-3)
    terms = prior * np.exp(float(state.inv_temp) * np.nan_to_num(values.T.astype(float))) * mask
    assert weights.dtype == np.float16
    assert_allclose(weights.T, terms / terms.sum(-1, keepdims=True), atol=1e-3)


def test_the_gradient_is_the_gibbs_weights():
    found = jax.jit(jax.grad(lambda x: train(x)[0].sum()))(draw())
    terms = np.exp(-running(draw()) * draw().astype(float))
    assert_allclose(found, terms / terms.sum(-1, keepdims=True), atol=1e-5)


def test_calibrate_keeps_the_temperature_and_reports_its_tolerance():
    trained, held_out, test = after(12, draw(), SHORT), draw(1), draw(2)
    errors = oracle.errors(test, trained.inv_temp)
    assert layer.coverage(SHORT, trained, test) == np.mean(errors <= RTOL * spreads(test))
    with pytest.raises(ValueError, match="relative to each instance's spread"):
        layer.tolerance(SHORT, trained)

    result, state = certify(held_out, SHORT, trained)
    tol, rank = layer.tolerance(SHORT, state), jsm.conformal_rank(ROWS, 0.1)
    assert result.inv_temp == state.inv_temp == trained.inv_temp
    assert (result.rank, result.num_instances) == (rank, ROWS)
    assert 1 <= tol / np.sort(oracle.errors(held_out, state.inv_temp))[rank - 1] < 1 + 1e-4
    assert_allclose(result.worst_case, NATS / tol, rtol=1e-4)
    assert_array_equal(layer.tolerance(SHORT, state, test), np.full(ROWS, tol))
    assert layer.coverage(SHORT, state, test) == np.mean(errors <= tol)
    assert layer.kind(SHORT, state) == "certified"
    assert layer.kind(SHORT, train(draw(), SHORT, state)[1]) == "running"


def test_a_fresh_layer_is_calibrated_for_the_default_rtol_every_time():
    result, state = certify(draw())
    assert_allclose(result.inv_temp, exact_quantile(draw(), layer.DEFAULT_RTOL), rtol=1e-4)
    assert layer.kind(DEFAULT, state) == "certified"
    assert_allclose(layer.tolerance(DEFAULT, state, draw(1)), RTOL * spreads(draw(1)), rtol=1e-5)
    # This λ came from held-out costs, so it must not be kept and certified on them.
    assert_allclose(certify(3 * draw(), state=state)[0].inv_temp, result.inv_temp / 3, rtol=1e-4)


@pytest.mark.slow
def test_under_weights_a_long_window_does_not_slow_the_sharpening():
    chosen = layer.configure(output="weights", anneal_steps=2, window=4096)
    assert 0.05 < mean_entropy(draw(), after(11, draw(), chosen).inv_temp) / NATS < 0.15


def test_under_weights_one_odd_batch_does_little():
    chosen = layer.configure(output="weights", anneal_steps=2)
    state = after(11, draw(), chosen)
    assert 0.7 < running(1e6 * draw(), chosen, state) / state.inv_temp <= 1
