import functools
import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import layer
from tests import oracle
from tests.layer.helpers import (
    DEFAULT,
    LARGEST,
    LENGTH,
    ROWS,
    RTOL,
    assert_same,
    both,
    certify,
    draw,
    exact_quantile,
    quick_jit,
    running,
    spreads,
    train,
)


@quick_jit
def one_by_one(state, costs):
    """The state after each row, taken as a batch of one."""
    return jax.lax.scan(lambda state, row: (train(row, state=state)[1],) * 2, state, costs)[1]


def test_the_first_step_uses_the_batch_quantile(dtype):
    costs = draw(dtype=dtype)
    with jax.numpy_dtype_promotion("strict" if dtype == np.float64 else "standard"):
        values, state = train(costs)
    assert_allclose(state.inv_temp, exact_quantile(costs), rtol=1e-4)
    assert_allclose(values, costs.min(-1) + oracle.errors(costs, state.inv_temp), atol=1e-6)
    assert values.dtype == dtype
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, layer.init(DEFAULT))


def test_an_absolute_tolerance():
    costs = draw()
    expected = np.sort(oracle.thresholds(costs, 0.3))[jsm.conformal_rank(ROWS, 0.1) - 1]
    assert_allclose(running(costs, layer.configure(tol=0.3)), expected, rtol=1e-4)


def test_weights_with_a_prior_a_mask_an_axis_and_maximize(rng):
    costs, prior, mask = draw(), rng.uniform(0.5, 1, LENGTH), rng.random((ROWS, LENGTH)) < 0.9
    chosen = layer.configure(output="weights", axis=0, maximize=True)
    values = np.where(mask, -costs, np.nan).T.astype(np.float16)
    options = {"weights": prior, "where": mask.T}
    weights, state = train(values, chosen, **options)
    options |= {"axis": 0, "maximize": True}
    assert_allclose(state.inv_temp, jsm.calibrate(values, rtol=RTOL, **options).inv_temp, rtol=1e-4)
    terms = prior * np.exp(float(state.inv_temp) * np.nan_to_num(values.T.astype(float))) * mask
    assert weights.dtype == np.float16
    assert_allclose(weights.T, terms / terms.sum(-1, keepdims=True), atol=1e-3)


def test_the_kinds_follow_the_life_of_a_layer():
    costs, state = draw(), layer.init(DEFAULT)
    assert layer.kind(DEFAULT, state) == "uncalibrated"
    assert np.isnan(layer.inv_temp(DEFAULT, state))
    result, state = layer.calibrate(DEFAULT, train(100 * costs)[1], costs)
    assert result.inv_temp == certify(costs)[0].inv_temp  # Nothing stale plays a part.
    values, frozen = layer.apply(DEFAULT, state, 3 * costs, training=False)
    assert layer.kind(DEFAULT, frozen) == "certified"
    assert_allclose(values, jsm.softmin(3 * costs, result.inv_temp), atol=1e-6)
    assert layer.kind(DEFAULT, train(costs, state=state)[1]) == "running"


def test_eval_refuses_a_state_that_it_cannot_trust():
    def evaluate(state):
        return layer.apply(DEFAULT, state, draw(), training=False)[0]

    newer = train(draw())[1]._replace(version=jnp.int32(2))
    for state, message in (layer.init(DEFAULT), "never calibrated"), (newer, "version 2"):
        with pytest.raises(ValueError, match=message):
            evaluate(state)
        assert np.isnan(jax.jit(evaluate)(state)).all()


@settings(max_examples=10)
@given(st.floats(-8, 8), st.integers(0, 100), st.booleans())
def test_units_do_not_matter(exponent, seed, from_zero):
    costs = draw(seed)
    costs -= from_zero * costs.min(-1, keepdims=True)
    unit = np.float32(10**exponent)
    assert_allclose(both(unit * costs) * unit, both(costs), rtol=0.01)


def one_candidate(rng):
    return np.broadcast_to(np.arange(LENGTH) == 3, (ROWS, LENGTH))


def most_candidates(rng):
    return rng.random((ROWS, LENGTH)) < 0.75


def all_but_one_candidate(rng):
    return (rng.random((ROWS, 1)) < 0.75) & (np.arange(LENGTH) > 0)


def nearly_everywhere(rng):
    return (rng.random((ROWS, 1)) < 0.9) & (np.arange(LENGTH) > 0)


def whole_rows(rng):
    return (rng.random((ROWS, 1)) < 0.6) & np.ones(LENGTH, bool)


@pytest.mark.parametrize("unit", [0.01, 1, 100])
@pytest.mark.parametrize(
    "place", [one_candidate, most_candidates, all_but_one_candidate, nearly_everywhere, whole_rows]
)
def test_a_sentinel_is_as_good_as_infinity(place, unit, rng):
    costs, mask = unit * draw(), place(rng)
    expected = both(np.where(mask, np.inf, costs))
    for sentinel in np.float32([1e6, 1e9, 1e30, LARGEST]):
        for written in np.where(mask, sentinel, costs), costs + sentinel * mask:
            assert_allclose(np.log(both(written) / expected), 0, atol=np.log(1.4))


@pytest.mark.parametrize("place", [most_candidates, nearly_everywhere])
@pytest.mark.parametrize(
    ("offset", "unit", "sentinel"),
    [(0, 100, 1e4), (0, 0.01, 9984), (1e5, 100, 999_999), (-1e6, 100, 1e10), (1e5, 1, 2**31 - 1)],
)
def test_a_typed_sentinel_needs_little_gap(offset, unit, sentinel, place, rng):
    costs, mask = offset + unit * draw(), place(rng)
    written, expected = (both(np.where(mask, np.float32(x), costs)) for x in (sentinel, np.inf))
    assert_allclose(written, expected, rtol=1e-4)


def test_beside_a_cost_of_zero_the_other_instances_decide(rng):
    costs, mask = draw() - draw().min(-1, keepdims=True), rng.random((ROWS, 1)) < 0.75
    written, expected = (both(np.where(mask & (costs > 0), x, costs)) for x in (1e9, np.inf))
    assert_allclose(written, expected, rtol=1e-4)
    assert_allclose(both(np.sign(costs) * 1e9) * 1e9, both(np.sign(costs)), rtol=1e-4)


def test_a_sentinel_hardly_moves_the_temperature(rng):
    costs = draw()
    for unit, sentinel in (1, 1e9), (0.01, 1e4), (1, 65504), (1, 7e6):
        written = np.where(one_candidate(rng), np.float32(sentinel), unit * costs)
        assert_allclose(both(written) * unit, both(costs), rtol=0.25)


@pytest.mark.parametrize("unit", [0.01, 1, 100, 3e4])
def test_ordinary_gaps_are_not_sentinels(unit, rng):
    twins = np.repeat(draw()[:, ::2], 2, -1) + 1e-6 * draw(1)
    two_modes = np.where(np.arange(LENGTH) < 4, 0.0, 10.0) + 0.2 * draw()[:, :1] + 0.05 * draw(1)
    heavy = rng.pareto(1.5, (ROWS, LENGTH))
    for costs in twins, twins - twins.min(-1, keepdims=True), two_modes**2, heavy:
        costs = np.float32(unit * costs)
        assert_allclose(running(costs), exact_quantile(costs), rtol=0.02)


@pytest.mark.parametrize("share", [0.15, 0.3, 0.6])
@pytest.mark.parametrize("flatness", [0, 1e-6, 1e-3])
def test_flat_instances_do_not_harden_it(share, flatness, rng):
    costs = np.where(rng.random((ROWS, 1)) < share, 1 + flatness * draw(), draw())
    assert_allclose(both(costs), both(draw()), rtol=0.25)
    assert_allclose(both(np.where(one_candidate(rng), 1e9, costs)), both(draw()), rtol=0.3)


def test_nor_do_they_in_large_units_or_in_a_small_sample(rng):
    for seed in range(20):
        costs = 1e5 * np.where(rng.random((ROWS, 1)) < 0.3, 1e-6 * draw(seed), 3 + draw(seed))
        costs[40:] = np.inf
        assert_allclose(np.log(1e5 * both(costs) / running(draw())), 0, atol=np.log(5))


def test_small_spreads_are_floored(rng):
    costs = np.where(rng.random((ROWS, 1)) < 0.3, 0.02 * draw(), draw())
    assert (both(costs) < 10 * both(draw())).all()
    assert exact_quantile(costs) > 30 * running(draw())


@pytest.mark.parametrize("loose", [{"tol": 1e3}, {"rtol": 1.0}, {"rtol": 50.0}])
def test_no_tolerance_gives_zero(loose):
    costs = draw()
    assert running(costs, layer.configure(**loose)) > 1 / np.median(spreads(costs))


def test_nor_does_a_large_alpha():
    chosen = layer.configure(tol=1e3, alpha=0.95)
    found = quick_jit(lambda x: (train(x, chosen)[1], certify(x, chosen)[0]))(draw() ** 3)
    assert all(x.inv_temp > 0 for x in found)


def test_equal_heads_wait_for_some_spread():
    equal = np.repeat(draw()[:, :1], LENGTH, -1)
    values, state = train(equal)
    assert_array_equal(values, equal[:, 0])
    assert layer.kind(DEFAULT, state) == "uncalibrated"
    assert train(draw(), state=state)[1].inv_temp == running(draw())
    with pytest.raises(ValueError, match="no instance with two different costs"):
        certify(equal)


def test_bad_and_empty_rows_are_left_out():
    costs, state = draw(), train(draw(1))[1]
    costs[:20, 2], costs[20:30, 5], costs[30:60] = np.nan, -np.inf, np.inf
    values, after = train(costs)
    assert np.isnan(values[:30]).all()
    assert np.isfinite(values[60:]).all()
    assert_allclose(after.inv_temp, exact_quantile(costs[60:]), rtol=1e-4)
    assert_same(train(costs * np.nan, state=state)[1], state)
    assert_same(train(costs[:0], state=state)[1], state)
    with pytest.raises(ValueError, match="nan in instance 0, candidate 2"):
        certify(costs)
    result, failed = quick_jit(functools.partial(layer.calibrate, DEFAULT))(state, costs)
    assert np.isnan(result.inv_temp)
    assert layer.kind(DEFAULT, failed) == "uncalibrated"


def test_batches_of_one_give_the_same_quantile():
    costs = draw()
    inv_temps = one_by_one(layer.init(DEFAULT), costs).inv_temp
    assert_allclose(inv_temps[-1], exact_quantile(costs), rtol=1e-4)
    assert_allclose(np.log(inv_temps / inv_temps[-1]), 0, atol=np.log(3))


@pytest.mark.parametrize("factor", [1e-3, 100])
def test_it_follows_a_change_of_scale(factor):
    state, scaled = train(draw())[1], np.float32(factor) * draw(1)
    inv_temps = one_by_one(state, scaled).inv_temp
    assert_allclose(np.log(inv_temps[16:] * factor / state.inv_temp), 0, atol=np.log(3))
    assert_allclose(train(scaled, state=state)[1].inv_temp, exact_quantile(scaled), rtol=1e-4)


def test_a_large_batch_is_subsampled_fairly():
    costs = draw(rows=16 * ROWS)
    costs[::2] *= 3
    step = quick_jit(lambda state, costs: train(costs, state=state)[1])
    for ordered in costs, costs[np.argsort(spreads(costs))]:
        state, found = layer.init(DEFAULT), []
        for _ in range(20):
            state = step(state, ordered)
            found.append(float(state.inv_temp))
        assert len(set(found)) > 10
        assert_allclose(np.mean(found), exact_quantile(costs), rtol=0.04)


def test_the_guarantee_holds_with_flat_rows_sentinels_and_few_instances(rng):
    def population(seed):
        costs = draw(seed) * np.exp(draw(seed + 1000)[:, :1])
        costs[rng.random(ROWS) < 0.2] *= 1e-4
        return np.where(rng.random(costs.shape) < 0.1, np.float32(1e9), costs)

    shares = []
    for seed in range(150):
        held_out, test = population(seed), population(seed + 500)
        held_out[52:] = np.inf
        result, state = certify(held_out)
        met = oracle.errors(test, result.inv_temp) <= layer.tolerance(DEFAULT, state, test)
        assert_allclose(layer.coverage(DEFAULT, state, test), met.mean(), atol=1.1 / ROWS)
        shares.append(met.mean())
    assert 0.9 <= np.mean(shares) < 0.95


def test_rtol_keeps_its_meaning_on_ordinary_costs():
    test, results = draw(1000, 4096), [certify(draw(seed)) for seed in range(40)]
    allowed = RTOL * spreads(test)
    shares = [np.mean(oracle.errors(test, x.inv_temp) <= allowed) for x, _ in results]
    assert_allclose(np.mean(shares), 0.9, atol=0.015)
    assert_allclose(layer.tolerance(DEFAULT, results[0][1], test[:ROWS]), allowed[:ROWS], rtol=1e-5)
    assert {int(x.num_instances) for x, _ in results} == {ROWS - 64, ROWS}


@pytest.mark.parametrize("rows", [25, 51, ROWS])
def test_sorted_held_out_costs_lose_no_coverage(rows):
    costs = draw(rows=rows)
    order = np.argsort(oracle.thresholds(costs / spreads(costs)[:, None], RTOL) / spreads(costs))
    for ordered in costs[order], costs[order[::-1]]:
        padded = np.pad(ordered, ((0, ROWS - rows), (0, 0)), constant_values=np.inf)
        assert certify(padded)[0].inv_temp >= exact_quantile(costs) * (1 - 1e-4)


@pytest.mark.parametrize("has_priors", [False, True])
def test_too_few_instances_fall_back_to_a_finite_certain_temperature(has_priors, rng):
    costs, prior = draw(), rng.uniform(1e-3, 1, (ROWS, LENGTH)) if has_priors else None
    costs[5:] = np.inf
    result, state = certify(costs, weights=prior)
    assert result.is_fallback
    assert result.inv_temp == result.worst_case < np.inf
    isolated = np.logspace(-4, 2, ROWS, dtype=np.float32)[:, None] * (np.arange(LENGTH) > 0)
    isolated[:, 2:] = np.inf
    assert layer.coverage(DEFAULT, state, isolated, weights=prior) == 1


def test_a_fixed_temperature():
    chosen, costs = layer.configure(inv_temp=2.0), draw()
    values, state = layer.apply(chosen, layer.init(chosen), costs, training=False)
    assert_allclose(values, costs.min(-1) + oracle.errors(costs, 2.0), atol=1e-6)
    assert layer.kind(chosen, state) == "fixed"
    expected = np.mean(oracle.errors(costs, 2.0) <= RTOL * spreads(costs))
    assert_allclose(layer.coverage(chosen, state, costs), expected)
    with pytest.raises(ValueError, match="cannot be calibrated"):
        certify(costs, chosen)


def test_per_instance_temperatures_meet_each_tolerance():
    chosen, costs = layer.configure(temperature="per-instance"), draw()
    values, state = quick_jit(train)(costs, chosen)
    assert_allclose(values, costs.min(-1) + RTOL * spreads(costs), atol=1e-4)
    assert layer.kind(chosen, state) == "per-instance"


def test_a_learned_temperature():
    chosen, costs = layer.configure(temperature="learned", inv_temp=2.0), draw()
    start = layer.init_log_inv_temp(chosen)

    def loss(log_inv_temp):
        values, state = train(costs, chosen, log_inv_temp=log_inv_temp)
        return values.sum(), state

    slope, state = quick_jit(jax.grad(loss, has_aux=True))(start)
    higher, lower = (oracle.errors(costs, 2 * np.exp(x)).sum() for x in (1e-5, -1e-5))
    assert_allclose(slope, (higher - lower) / 2e-5, rtol=1e-4)
    assert_allclose(state.inv_temp, exact_quantile(costs), rtol=1e-4)
    assert (layer.kind(chosen, state), layer.inv_temp(chosen, state, start)) == ("learned", 2)
    state = certify(costs)[1]
    assert layer.inv_temp(chosen, state, start) == state.inv_temp > 2
    assert_allclose(layer.inv_temp(chosen, state, 5.0), np.exp(5), rtol=1e-6)


def test_the_default_gradient_is_the_gibbs_weights():
    costs = draw()
    found = quick_jit(jax.grad(lambda x: train(x)[0].sum()))(costs)
    terms = np.exp(-running(costs) * costs.astype(float))
    assert_allclose(found, terms / terms.sum(-1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(("gradient", "rows"), [("implicit", 1), ("smooth", 25)])
def test_gradients_through_the_temperature_are_exact(gradient, rows, float64):
    chosen, costs = layer.configure(gradient=gradient), draw(dtype=np.float64)
    costs[0, 0], direction = np.nan, draw(1, dtype=np.float64)
    both_ways = quick_jit(jax.value_and_grad(lambda x: train(x, chosen)[0][1]))
    found = np.asarray(both_ways(costs)[1])[1:]
    higher, lower = (both_ways(costs + x * direction)[0] for x in (1e-6, -1e-6))
    assert_allclose(np.sum(found * direction[1:]), (higher - lower) / 2e-6, rtol=1e-6)
    assert np.sum(np.abs(found[1:]).sum(-1) > 1e-12) == rows
    costs[5:] = np.inf  # Too few for the rank.
    assert not np.any(both_ways(costs)[1][2:])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rtol": 0}, ValueError, "rtol must be positive, got 0"),
        ({"tol": [1, 2]}, ValueError, "tol must be a scalar"),
        ({"alpha": 1}, ValueError, "alpha must lie"),
        ({"inv_temp": -1}, ValueError, "inv_temp must be at least 0"),
        ({"temperature": "fixed"}, ValueError, "needs inv_temp"),
        ({"temperature": "calibrated", "inv_temp": 1}, ValueError, "finds its own"),
        ({"temperature": "learned", "inv_temp": 0}, ValueError, "positive and finite"),
        ({"temperature": 2.0}, ValueError, "inv_temp=1/temperature"),
        ({"temperature": "hot"}, ValueError, "temperature must be one of"),
        ({"temperature": "learned", "gradient": "smooth"}, ValueError, "gradient must be one of"),
        ({"output": "logits"}, ValueError, "output must be one of"),
        ({"window": 8}, ValueError, "window must be at least 9"),
        ({"axis": (0, 1)}, TypeError, "axis must be one static integer"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        layer.configure(**options)


def test_bad_calls():
    with pytest.raises(TypeError, match=r"State\(\*\*restored\)"):
        train(draw(), state=layer.init(DEFAULT)._asdict())
    with pytest.raises(TypeError, match="cast to bfloat16"):
        train(draw(), state=layer.init(DEFAULT)._replace(inv_temp=jnp.ones((), jnp.bfloat16)))
    with pytest.raises(ValueError, match="window=9"):
        train(draw(), layer.configure(window=9), layer.init(DEFAULT))
    with pytest.raises(ValueError, match="log_inv_temp goes with"):
        train(draw(), log_inv_temp=0.0)
    with pytest.raises(ValueError, match="not an axis of an enclosing"):
        train(draw(), layer.configure(axis_name="batch"))


@pytest.mark.parametrize(("module", "extra"), [("nnx", "flax"), ("equinox", "equinox")])
def test_a_missing_framework_names_its_extra(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"jsoftmin.{module}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install \"\.\[{extra}\]\""):
        importlib.import_module(f"jsoftmin.{module}")
