"""Stored state is a promise: add fixtures for a new layout, and never rewrite these."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jsoftmin as jsm
from jsoftmin import bounds, experts, online, rl
from jsoftmin.optax import KeepCalibratedState, keep_calibrated
from tests import oracle

FIXTURES = Path(__file__).parents[1] / "fixtures" / "states"

# Whole-number arithmetic, since a random generator's stream may change between releases.
COSTS = (np.arange(1, 241).reshape(60, 4) ** 3 % 251 / 256).astype(np.float32)
PAST, FUTURE, TOL = COSTS[:30], COSTS[30:], 0.125
SCALE = 1 + PAST[:, 0]
PARAMS = {"head": {"log_inv_temp": np.float32(3)}, "inv_temp": np.float32([5, 7])}
TRACKER, MARTINGALE = online.tracker(TOL), online.martingale(TOL, memory=8)
RULE, FLOOR = experts.bounded_loss(2.0), keep_calibrated()
MOVES = np.float32([[[1, 0], [0, 1]], [[0.5, 0.5], [1, 0]]])


def floored():
    floors = {"head": 2.5, "inv_temp": np.float32([4, np.nan])}
    return FLOOR.update(PARAMS, FLOOR.init(PARAMS), PARAMS, calibrated=floors)[1]


# What each fixture was made by.
MAKERS = {
    "calibration": lambda: jsm.calibrate(PAST, TOL),
    "scaled_calibration": lambda: jsm.calibrate_scaled(PAST, TOL, scale=SCALE),
    "experts": lambda: RULE.run(PAST, RULE.init(4))[1],
    "tracker": lambda: TRACKER.update(PAST, TRACKER.init(4, 8.0))[1],
    "martingale": lambda: MARTINGALE.update(PAST, MARTINGALE.init(jax.random.key(0)))[1],
    "keep_calibrated": floored,
    "solution": lambda: rl.value_iteration(rl.make_mdp(PAST[:2, :2], MOVES, 0.5), 2.0),
}


def by_path(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(keys, simple=True, separator="/"): x for keys, x in leaves}


def restore(name):
    """The fixture in today's type, which must have just its fields, shapes and types."""
    stored = json.loads((FIXTURES / f"{name}.json").read_text("utf-8"))
    arrays = {path: np.array(field["value"], field["dtype"]) for path, field in stored.items()}
    like = jax.eval_shape(MAKERS[name])
    layout = {path: (x.shape, x.dtype) for path, x in by_path(like).items()}
    assert layout == {path: (x.shape, x.dtype) for path, x in arrays.items()}
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[path] for path in layout])


def assert_alike(actual, expected):
    for path, x in by_path(expected).items():
        np.testing.assert_allclose(by_path(actual)[path], x, rtol=1e-4, atol=1e-6, err_msg=path)


def test_every_fixture_has_a_maker():
    assert {path.stem for path in FIXTURES.iterdir()} == set(MAKERS)


def test_calibration():
    result = restore("calibration")
    expected = np.sort(oracle.thresholds(PAST, TOL))[27]
    assert_alike(result, jsm.Calibration(expected, np.log(4) / TOL, 28, 30, False))
    assert np.sum(oracle.errors(PAST, result.inv_temp) <= TOL) == 28


def test_pickled_results():
    results = pickle.loads((FIXTURES.parent / "results-v0.1.pickle").read_bytes())
    assert [*map(type, results)] == [jsm.Calibration, jsm.ScaledCalibration, jsm.Diagnosis]
    assert (results[0].inv_temp, results[1].factor, results[2].num_instances) == (5, 2, 8)


def test_scaled_calibration():
    factor = np.sort(oracle.thresholds(PAST, TOL) / SCALE)[27]
    found = restore("scaled_calibration").inv_temp([0.5, 100.0])
    np.testing.assert_allclose(found, [factor / 2, np.log(4) / TOL], rtol=1e-4)


def test_experts():
    history, state = RULE.run(FUTURE, restore("experts"))
    weights = np.exp(-2 * (np.cumsum(COSTS, 0, float) - COSTS))
    weights /= weights.sum(1, keepdims=True)
    np.testing.assert_allclose(history.weights, weights[30:], rtol=1e-5)
    regret = np.sum(weights * COSTS) - COSTS.sum(0)
    np.testing.assert_allclose(RULE.regret(state), regret, atol=1e-5)
    assert state.num_rounds == 60


def test_tracker():
    stored = restore("tracker")
    covered, state = TRACKER.update(FUTURE, stored)
    assert_alike((covered, state), TRACKER.update(FUTURE, MAKERS["tracker"]()))
    shares = [
        np.mean(oracle.errors(x, t) <= TOL) for x, t in [(PAST, 8), (FUTURE, stored.inv_temp)]
    ]
    np.testing.assert_allclose(state.coverage, np.mean(shares), rtol=1e-5)


def test_martingale():
    _, state = MARTINGALE.update(FUTURE, restore("martingale"))
    assert_alike(state, MARTINGALE.update(FUTURE, MAKERS["martingale"]())[1])
    assert (state.num_instances, state.alarm) == (60, False)
    isolated = np.tile(np.float32([0, 9, 9, 9]), (30, 1))
    assert MARTINGALE.update(isolated, state)[1].alarm


def test_keep_calibrated():
    updates = jax.tree.map(lambda x: -9 * x, PARAMS)
    update = jax.jit(FLOOR.update)
    updates, state = update(updates, restore("keep_calibrated"), PARAMS, calibrated=np.nan)
    expected = {"head": {"log_inv_temp": np.log(2.5)}, "inv_temp": np.array([4, 0])}
    assert_alike(optax.apply_updates(PARAMS, updates), expected)
    assert state.num_rejected == 2


def test_solution():
    solution = restore("solution")
    action_values = PAST[:2, :2] + 0.5 * MOVES @ solution.values
    factors = np.exp(-2 * action_values)
    assert_alike(
        solution[:3],
        (-np.log(factors.mean(1)) / 2, action_values, factors / factors.sum(1, keepdims=True)),
    )


@pytest.mark.parametrize(
    "kind",
    [
        jsm.Calibration,
        jsm.ScaledCalibration,
        jsm.Diagnosis,
        bounds.Interval,
        experts.State,
        experts.History,
        online.TrackerState,
        online.MartingaleState,
        rl.Solution,
        rl.Certificate,
        KeepCalibratedState,
    ],
    ids=lambda kind: kind.__name__,
)
def test_it_crosses_a_serialised_export(kind):
    given = kind(*np.arange(len(kind._fields), dtype=np.float32))
    exported = jax.export.export(jax.jit(lambda x: x))(given)
    result = jax.export.deserialize(exported.serialize()).call(given)
    assert type(result) is kind
    assert result == given
