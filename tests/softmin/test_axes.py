"""A tuple of axes gives what one axis gives once NumPy has merged them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsoftmin as jsm
from jsoftmin import baselines, experts, geometry, layer, online
from tests import oracle

SHAPE = (2, 3, 4, 5)
RNG = np.random.default_rng(0)
COSTS, WEIGHTS = RNG.random(SHAPE, np.float32), RNG.random((3, 1, 5), np.float32)
WHERE = np.arange(20).reshape(4, 5) % 7 != 0


def merged(x, axis):
    x = np.moveaxis(np.broadcast_to(x, SHAPE), axis, range(-len(axis), 0))
    return x.reshape(*x.shape[: x.ndim - len(axis)], -1)


@pytest.mark.slow_except("1x2", "3x0")
@pytest.mark.parametrize("axis", [(1, 2), (3, 0), (-1,), (0, 1, 2, 3), ()])
def test_the_operators(axis):
    rates = 1 + COSTS.max(axis)
    mass = np.broadcast_to(WEIGHTS * WHERE, SHAPE)
    terms = mass * np.exp(-np.expand_dims(rates, axis) * COSTS)
    with np.errstate(invalid="ignore"):
        p = np.nan_to_num(terms / terms.sum(axis, keepdims=True))
        value = np.nan_to_num(-np.log(terms.sum(axis) / mass.sum(axis)) / rates, nan=np.inf)
    options = {"axis": axis, "weights": WEIGHTS, "where": WHERE}
    found = jsm.softmin(COSTS, rates, keepdims=True, **options)
    assert_allclose(found, np.expand_dims(value, axis), 1e-5, 1e-6, strict=True)
    assert_allclose(jsm.gibbs_weights(COSTS, rates, **options), p, 1e-5, strict=True)


def test_an_empty_axis_among_several():
    costs = np.zeros((2, 3, 0), np.float32)
    assert jsm.softmin(costs, 1.0, axis=(0, 2)).tolist() == [np.inf] * 3
    assert jsm.gibbs_weights(costs, 1.0, axis=(0, 2)).shape == costs.shape


def test_adjacent_axes_are_not_copied():
    def planned(costs, axis):
        program = jax.jit(lambda x: jsm.softmin(x, 1.0, axis=axis))
        compiled = program.lower(jax.ShapeDtypeStruct(costs, np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert planned((64, 30, 40, 128), (1, 2)) < 64 * 30 * 40 * 128


@pytest.mark.slow
def test_each_topic():
    axis, flat = (1, 3), merged(COSTS, (1, 3))
    roots, values = np.sort(oracle.thresholds(flat.reshape(8, 15), 0.1)), oracle.errors(flat, 2.0)
    values += flat.min(-1)
    found = jsm.calibrate(COSTS, 0.1, 0.45, axis=axis, episode_axis=2)
    assert_allclose(found.inv_temp, roots[5], 1e-4)  # 0.55 of 4 + 1 episodes is 5.5 instances.
    found = jsm.calibrate_batches([COSTS], 0.1, 0.4, axis=axis)
    assert_allclose(found[:2], [roots[5], np.log(15) / 0.1], 1e-4)
    worst = baselines.worst_case(COSTS, 0.1, axis=axis, weights=WEIGHTS[:, :, :1])
    assert_allclose(worst, np.log(5 * WEIGHTS[:, 0, 0].sum() / WEIGHTS[:, 0, 0].min()) / 0.1, 1e-4)
    odds = geometry.log_odds(COSTS, 1.0, 2, 7, axis=axis)
    assert_allclose(odds, flat[..., 7] - flat[..., 2], 1e-5)
    fixed = layer.configure(inv_temp=2.0, axis=axis)
    assert_allclose(layer.apply(fixed, layer.init(fixed), COSTS, training=False)[0], values, 1e-5)
    rule = experts.exponential_weights(1.0, axis=axis)
    _, state = rule.run(np.stack([COSTS, COSTS]))
    assert_allclose(rule.regret(state), 2 * (np.expand_dims(values, axis) - COSTS), 1e-5, 1e-6)
    assert_allclose(online.tracker(0.1, axis=axis).init(COSTS).inv_temp, np.log(15) / 0.1, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": (1, -3)}, "repeats an axis"),
        ({"axis": (1, 4)}, "axis=4 is not an axis"),
        ({"axis": (2, 3), "weights": np.ones(5)}, "weights is 1-D"),
        ({"axis": (2, 3), "log_weights": np.ones(20)}, "log_weights is 1-D"),
        ({"axis": (2, 3), "episode_axis": -2}, "is the axis of the candidates"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jsm.calibrate(COSTS, 0.1, **options)
