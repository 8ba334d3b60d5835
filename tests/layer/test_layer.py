"""Tolerances, kinds of temperature, the state, and bad input."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import layer
from tests import oracle
from tests.layer.helpers import (
    DEFAULT,
    LENGTH,
    RELATIVE,
    ROWS,
    RTOL,
    after,
    assert_same,
    certify,
    draw,
    exact_quantile,
    running,
    spreads,
    train,
)

slow = pytest.mark.slow


@pytest.mark.slow_except("float32")
def test_the_first_step_uses_the_batch_quantile(dtype):
    costs = draw(dtype=dtype)
    with jax.numpy_dtype_promotion("strict" if dtype == np.float64 else "standard"):
        values, state = train(costs, RELATIVE)
        result, final = certify(costs, RELATIVE, state)
    assert 1 <= state.inv_temp / exact_quantile(costs) < 1 + 1e-4
    assert_allclose(result.inv_temp, state.inv_temp, rtol=1e-6)
    assert_allclose(values, costs.min(-1) + oracle.errors(costs, state.inv_temp), atol=1e-6)
    for found in state, final:
        assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, layer.init(DEFAULT))


@pytest.mark.parametrize(
    "goal",
    [
        {"rtol": 0.5},
        {"rtol": 0.9},
        {"rtol": 50.0},
        pytest.param({"tol": 1.0}, marks=slow),
        pytest.param({"tol": 0.2, "rtol": 0.2, "criterion": "regret"}, marks=slow),
        pytest.param({"tol": 0.1, "normalize": False}, marks=slow),
        pytest.param({"tol": 0.5, "criterion": "kl"}, marks=slow),
        pytest.param({"tol": 9.0, "criterion": "kl"}, marks=slow),
        pytest.param({"tol": 0.5, "criterion": "ess"}, marks=slow),
        {"tol": 1.0, "criterion": "entropy"},
    ],
    ids=str,
)
def test_a_tolerance_means_what_it_does_in_calibrate(goal):
    chosen, expected = layer.configure(**goal), jsm.calibrate(draw(), **goal)
    result, state = certify(draw(), chosen)
    assert_allclose(np.float32(result), np.float32(expected), rtol=1e-5)
    values, trained = train(draw(), chosen)
    assert_allclose(trained.inv_temp, expected.inv_temp, rtol=1e-5)
    soft = jsm.softmin(draw(), trained.inv_temp, normalize=chosen.normalize)
    assert_allclose(values, soft, atol=1e-6)
    assert layer.kind(chosen, state) == "certified"
    assert layer.coverage(chosen, state, draw(1)) == jsm.coverage(draw(1), state.inv_temp, **goal)


@slow
@pytest.mark.parametrize("annealed", [False, True])
@pytest.mark.parametrize("name", ["confidence", "sample_weight"])
def test_the_options_of_calibrate(name, annealed, rng):
    shift = {"sample_weight": rng.uniform(1, 3, ROWS), "test_weight": 3.0}
    options = {"confidence": 0.9} if name == "confidence" else shift
    options["weights"] = np.arange(1.0, 9)
    if annealed:
        state = certify(draw(1), state=train(draw())[1], **options)[1]
        expected = jsm.certified_tol(draw(1), state.inv_temp, **options)
        assert_allclose(layer.tolerance(DEFAULT, state), expected, rtol=1e-6)
    else:
        expected = jsm.calibrate(draw(1), rtol=RTOL, **options)
        assert_allclose(np.float32(certify(draw(1), RELATIVE, **options)[0]), expected, rtol=1e-5)


def test_too_few_instances():
    costs = draw()
    costs[5:] = np.inf
    result, state = certify(costs, RELATIVE)
    assert result.is_fallback
    assert_array_equal(layer.apply(RELATIVE, state, draw(), training=False)[0], draw().min(-1))
    size = spreads(costs[:5])
    largest = np.max(oracle.thresholds(costs[:5] / size[:, None], RTOL) / size)
    assert_allclose(running(costs, RELATIVE), largest, rtol=1e-4)


def test_the_window_holds_the_latest_good_instances():
    costs, state = draw(rows=8 * ROWS) * np.linspace(1, 9, 8 * ROWS, dtype="f")[:, None], None
    costs[::8, 2], costs[1::8] = np.nan, np.inf
    for batch in np.split(costs, 8):
        state = train(batch, RELATIVE, state)[1]
    good = costs[np.isfinite(costs).all(-1)][::-1].reshape(8, -1, LENGTH)[:, ::-1]
    assert_allclose(state.inv_temp, exact_quantile(good.reshape(-1, LENGTH)[:256]), rtol=1e-4)


@slow
def test_a_large_batch_is_subsampled_fairly():
    costs = draw(rows=4096)
    costs[::2] *= 3
    for ordered in costs, costs[np.argsort(spreads(costs))]:
        state, found = None, []
        for _ in range(20):
            state = train(ordered, RELATIVE, state)[1]
            found.append(float(state.inv_temp))
        assert len(set(found)) > 10
        assert_allclose(np.mean(found), exact_quantile(costs), rtol=0.04)


@slow
def test_a_tolerance_may_be_a_schedule():
    chosen = layer.configure(rtol=optax.linear_schedule(0.6, 0.2, 4), window=ROWS)
    for steps, rtol in (1, 0.6), (3, 0.4), (9, 0.2):
        state = after(steps, draw(), chosen)
        assert_allclose(state.inv_temp, exact_quantile(draw(), rtol), rtol=1e-4)
    result, state = certify(draw(1), chosen, after(2, draw(), chosen))
    assert_allclose(result.inv_temp, exact_quantile(draw(1), 0.4), rtol=1e-4)
    kinds = [layer.kind(x, state) for x in (chosen, layer.configure(rtol=0.4), RELATIVE)]
    assert kinds == ["certified", "certified", "unverified"]
    negative = layer.configure(rtol=optax.linear_schedule(0.6, -0.1, 1))
    assert np.isnan(train(draw(), negative, after(1, draw(), negative))[0]).all()


def test_the_kinds_follow_the_life_of_a_layer():
    state = layer.init(RELATIVE)
    assert layer.kind(RELATIVE, state) == "uncalibrated"
    assert np.isnan(layer.inv_temp(RELATIVE, state))
    result, state = certify(draw(), RELATIVE, train(100 * draw(), RELATIVE)[1])
    assert result.inv_temp == certify(draw(), RELATIVE)[0].inv_temp  # Nothing stale plays a part.
    values, frozen = layer.apply(RELATIVE, state, 3 * draw(), training=False)
    assert layer.kind(RELATIVE, frozen) == "certified"
    assert_allclose(values, jsm.softmin(3 * draw(), result.inv_temp), atol=1e-6)
    assert layer.kind(RELATIVE, train(draw(), RELATIVE, state)[1]) == "running"


def test_a_certificate_is_only_for_its_own_settings():
    state = certify(draw(), RELATIVE)[1]
    changes = [
        {"rtol": 0.01},
        {"rtol": 0.1999},
        {"rtol": None},
        {"rtol": None, "tol": RTOL},
        {"tol": 5.0},
        {"alpha": 0.05},
        {"criterion": "regret"},
        {"normalize": False},
        {"maximize": True},
        {"axis": 0},
    ]
    for change in changes:
        assert layer.kind(layer.configure(**{"rtol": RTOL} | change), state) == "unverified"
    assert layer.kind(layer.configure(rtol=RTOL, output="weights"), state) == "certified"


def test_a_window_of_format_1_carries_on():
    used = np.arange(256) < 200
    old = layer.init(RELATIVE)._replace(
        version=jnp.int32(1),
        status=jnp.int32(1),
        spreads=jnp.where(used, 1, jnp.float32(0)),
        thresholds=jnp.where(used, 1000, jnp.float32(0)),
    )
    costs = draw()
    costs[1:] = np.inf
    state = train(costs, RELATIVE, old)[1]
    assert (state.version, state.inv_temp, np.sum(state.thresholds >= 0)) == (2, 1000, 201)


def test_eval_refuses_a_state_that_it_cannot_trust():
    def evaluate(state):
        return layer.apply(DEFAULT, state, draw(), training=False)[0]

    newer = train(draw())[1]._replace(version=jnp.int32(3))
    for state, message in (layer.init(DEFAULT), "never calibrated"), (newer, "version 3"):
        with pytest.raises(ValueError, match=message):
            evaluate(state)
        assert np.isnan(jax.jit(evaluate)(state)).all()


@pytest.mark.parametrize("chosen", [pytest.param(DEFAULT, marks=slow), RELATIVE])
def test_a_bad_held_out_cost_certifies_nothing(chosen):
    costs, state = draw(), train(draw(), chosen)[1]
    costs[0, 2] = np.nan
    with pytest.raises(ValueError, match="nan in instance 0, candidate 2"):
        certify(costs, chosen, state)
    result, failed = jax.jit(layer.calibrate)(chosen, state, costs)
    assert np.isnan(result.inv_temp)
    assert layer.kind(chosen, failed) == "uncalibrated"
    assert_same(certify(draw(), chosen, failed)[1], certify(draw(), chosen, state)[1])


def test_a_tolerance_out_of_reach_is_not_certified():
    chosen = layer.configure(criterion="entropy", tol=np.log(LENGTH) + 0.1)
    result, state = certify(draw(), chosen)
    assert (result.is_fallback, layer.kind(chosen, state)) == (True, "unverified")


def test_a_schedule_that_ends_at_zero_ends_at_the_minimum():
    chosen = layer.configure(rtol=optax.linear_schedule(0.2, 0, 1), window=ROWS)
    values, _ = train(draw(), chosen, after(1, draw(), chosen))
    assert_array_equal(values, draw().min(-1))
    overshoots = layer.configure(rtol=lambda step: 0.2 - 0.20000002 * step, window=ROWS)
    assert_array_equal(train(draw(), overshoots, after(1, draw(), overshoots))[0], values)


def test_alpha_is_the_decimal_that_was_meant():
    assert layer.configure(alpha=1 - 0.9, window=9).window == 9
    state = certify(draw(), RELATIVE)[1]
    assert layer.kind(layer.configure(rtol=RTOL, alpha=1 - 0.9), state) == "certified"


@pytest.mark.parametrize("kind", [np.float64, np.int64])
def test_a_large_offset_loses_no_gap(kind):
    gaps = np.round(100 * draw())
    costs = gaps.astype(kind) + 2**40
    for chosen in DEFAULT, RELATIVE:
        values, state = train(costs, chosen)
        assert_allclose(state.inv_temp, running(gaps, chosen), rtol=1e-4)
        assert_allclose(values, 2.0**40, rtol=1e-6)
    result, state = certify(costs, RELATIVE)
    assert_allclose(result.inv_temp, exact_quantile(gaps), rtol=1e-4)
    assert layer.coverage(RELATIVE, state, costs) == jsm.coverage(gaps, state.inv_temp, rtol=RTOL)


def test_a_fixed_temperature():
    chosen, costs = layer.configure(inv_temp=2.0), draw()
    values, state = layer.apply(chosen, layer.init(chosen), costs, training=False)
    assert_allclose(values, costs.min(-1) + oracle.errors(costs, 2.0), atol=1e-6)
    assert layer.kind(chosen, state) == "fixed"
    expected = np.mean(oracle.errors(costs, 2.0) <= RTOL * spreads(costs))
    assert_allclose(layer.coverage(chosen, state, costs), expected)
    with pytest.raises(ValueError, match="cannot be calibrated"):
        certify(costs, chosen)


@slow
def test_per_instance_temperatures_meet_each_tolerance():
    chosen, costs = layer.configure(temperature="per-instance"), draw()
    costs[:, -1] = 5e4
    expected = costs.min(-1) + RTOL * spreads(costs[:, :-1])
    values, state = train(costs, chosen)
    assert_allclose(values, expected, atol=1e-4)
    assert_allclose(layer.apply(chosen, state, costs, training=False)[0], expected, atol=1e-4)
    assert layer.kind(chosen, state) == "per-instance"


@slow
def test_a_learned_temperature():
    chosen, costs = layer.configure(temperature="learned", inv_temp=2.0), draw()
    start = layer.init_log_inv_temp(chosen)

    def loss(log_inv_temp):
        values, state = train(costs, chosen, log_inv_temp=log_inv_temp)
        return values.sum(), state

    slope, state = jax.jit(jax.grad(loss, has_aux=True))(start)
    higher, lower = (oracle.errors(costs, 2 * np.exp(x)).sum() for x in (1e-5, -1e-5))
    assert_allclose(slope, (higher - lower) / 2e-5, rtol=1e-4)
    assert_allclose(state.inv_temp, exact_quantile(costs), rtol=1e-4)
    assert (layer.kind(chosen, state), layer.inv_temp(chosen, state, start)) == ("learned", 2)
    state = certify(costs, chosen)[1]
    assert layer.inv_temp(chosen, state, start) == state.inv_temp > 2
    assert_allclose(layer.inv_temp(chosen, state, 5.0), np.exp(5), rtol=1e-6)
    capped = layer.configure(temperature="learned", criterion="entropy", tol=1.0)
    state = certify(costs, capped)[1]
    assert layer.inv_temp(capped, state, 5.0) == state.inv_temp < np.exp(5)


@slow
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"gradient": "implicit"}, 1),
        ({"gradient": "smooth"}, 7),
        ({"gradient": "implicit", "criterion": "kl", "tol": 0.5}, 1),
    ],
)
def test_gradients_through_the_temperature_are_exact(options, rows, float64):
    chosen, costs = layer.configure(alpha=0.11, **options), draw(dtype=np.float64)
    costs[0, 0], direction = np.nan, draw(1, dtype=np.float64)
    both_ways = jax.jit(jax.value_and_grad(lambda x: train(x, chosen)[0][1]))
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
        ({"anneal_steps": 0}, ValueError, "anneal_steps must be at least 1"),
        ({"anneal_steps": 9, "rtol": 0.1}, ValueError, "anneal_steps goes with no tol"),
        ({"anneal_steps": 9, "gradient": "smooth"}, ValueError, "anneal_steps goes with no tol"),
        ({"criterion": "kl"}, ValueError, "needs tol"),
        ({"criterion": "kl", "tol": 1, "rtol": 1}, ValueError, "takes no rtol"),
        ({"criterion": "ess", "tol": 2}, ValueError, "tol must be at most 1"),
        ({"tol": lambda step: -1.0}, ValueError, "tol must be positive"),
        ({"tol": lambda step: 1.0, "inv_temp": 1}, ValueError, "must be a number"),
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
        ({"axis": (0, 1.0)}, TypeError, "axis must be a static integer"),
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
    with pytest.raises(TypeError, match="masked array"):
        train(np.ma.masked_less(draw(), 0))
    with pytest.raises(ValueError, match="takes no weights"):
        train(draw(), layer.configure(criterion="entropy", tol=1), weights=np.ones(LENGTH))
    with pytest.raises(TypeError, match="takes no groups: a layer holds one"):
        certify(draw(), groups=np.zeros(ROWS, int))
    with pytest.raises(ValueError, match="test_weight must be a scalar"):
        certify(draw(), sample_weight=np.ones(ROWS), test_weight=[1, 2])


@pytest.mark.parametrize(("module", "extra"), [("nnx", "flax"), ("equinox", "equinox")])
def test_a_missing_framework_names_its_extra(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"jsoftmin.{module}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install \"\.\[{extra}\]\""):
        importlib.import_module(f"jsoftmin.{module}")
