"""Accuracy and the safe side on a GPU's schedule, which a CPU runs here.

Rows of 5 are written out by columns. Longer ones take merged sums and one pass for each step.
"""

import jax
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose
from scipy.special import softmax

import jsoftmin as jsm
from jsoftmin import geometry
from jsoftmin._backend import accelerator
from tests import geometries, oracle
from tests.backend import emulation
from tests.calibrate.test_pruning import check_populations

pytestmark = pytest.mark.optimized


@pytest.fixture(autouse=True)
def _as_accelerator():
    with emulation.as_accelerator():
        yield


@pytest.mark.slow_except("float32-300-True")
@pytest.mark.parametrize(("length", "normalize"), [(5, True), (300, True), (300, False)])
def test_the_error_is_accurate(length, normalize, dtype, rng):
    costs = np.concatenate([geometries.rows(rng, length, dtype, x) for x in (0, 3e4)])
    costs[:2] = np.sort(costs[:2])[:, ::-1]  # Every merge then finds a new minimum.
    costs[6:9, 1] = inf
    instances = [oracle.Instance(x, normalize=normalize) for x in costs]
    for inv_temp in np.array([0, 1e-35, 1e-6, 0.03, 1, 40, 1e8, inf], dtype):
        expected = oracle.floats([x.error(inv_temp) for x in instances])
        found = jsm.relaxation_error(costs, inv_temp, normalize=normalize)
        limit = 1e-5 if dtype is np.float32 else 1e-13
        assert_allclose(found, expected, limit, 1e3 * np.finfo(dtype).tiny, err_msg=str(inv_temp))


@pytest.mark.slow_except("mask")
@pytest.mark.parametrize("option", ["mask", "prior"])
def test_special_rows_and_their_gradients_are_as_on_a_cpu(option, rng):
    costs, where = rng.random((7, 31), np.float32), rng.random((7, 31)) < 0.8
    where[:, :3], where[1], where[2, 1:] = True, False, False
    costs[3], costs[4, 0], costs[5, :2], costs[6, 2] = inf, nan, -inf, inf
    options = {"where": where} if option == "mask" else {"weights": where * rng.random(31)}

    def results():
        f = jax.jit(jax.value_and_grad(lambda x, t, i: jsm.mellowmax(-x, t, **options)[i], (0, 1)))
        return [f(costs, np.full(7, t, np.float32), i) for t in (0, 2, inf) for i in range(7)]

    found = results()
    with emulation.as_cpu():
        expected = results()
    jax.tree.map(lambda x, y: assert_allclose(x, y, 1e-5, 1e-7), found, expected)


@pytest.mark.slow_except("float32-error-40")
@pytest.mark.parametrize(
    ("criterion", "length"),
    [("error", 5), *((x, 40) for x in ("error", "plain", "regret", "kl", "ess", "entropy"))],
)
def test_fixed_steps_are_on_the_safe_side(criterion, length, dtype, rng, monkeypatch):
    """With nothing to finish the stragglers, which are then negative."""
    monkeypatch.setattr(accelerator, "_STEPS_IF_CHEAP", accelerator._STEPS)
    monkeypatch.setattr(accelerator, "_finish", lambda kernel, rows, results, *_: results)
    costs = np.concatenate([geometries.rows(rng, length, dtype, x) for x in (0, 5, 3e4)])[1:]
    costs[6:9, 1] = inf
    options = {"normalize": False} if criterion == "plain" else {"criterion": criterion}
    window, finished = 1e-4 if dtype is np.float32 else 1e-12, 0
    for tol in np.array([0.06, 0.3, 0.8], dtype):
        for row, root in zip(costs, np.asarray(jsm.threshold(costs, tol, **options)), strict=True):
            instance = oracle.Instance(row, normalize=criterion != "plain")
            if 0 < root < inf:
                is_error = criterion in ("error", "plain")
                used = (
                    instance.error(root) if is_error else oracle.measure(criterion, instance, root)
                )
                used = (used / oracle.exact(tol)) ** (-1 if criterion in ("ess", "entropy") else 1)
                assert 1 - window <= used <= 1, (tol, row)
                finished += 1
    assert finished >= (20 if dtype is np.float32 else 3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(30, 26), (701, 26)])
def test_stragglers_are_finished(shape, rng, small_tiles, monkeypatch):
    monkeypatch.setattr(accelerator, "_STEPS", 2)
    monkeypatch.setattr(accelerator, "_STEPS_IF_CHEAP", 2)
    costs = geometries.mixed(rng, *shape)
    assert_allclose(jsm.threshold(costs, 0.1), oracle.thresholds(costs, 0.1), 1e-3, 1e-3)


def test_a_gradient_that_leaves_a_reduction_unused_compiles(rng):
    costs, slope = (
        rng.random((4, 30), np.float32),
        jax.grad(lambda x: geometry.entropy(x, 2.0).sum()),
    )
    p = softmax(-2 * np.float64(costs), -1)
    expected = 2 * p * (np.log(p) - (p * np.log(p)).sum(-1, keepdims=True))
    assert_allclose(jax.jit(slope)(costs), expected, 1e-4, 1e-7)


@pytest.mark.slow
def test_skipping_rows_gives_the_order_statistic(rng, small_tiles):
    check_populations((1301, 26), np.float32, rng)


def test_a_soft_minimum_is_one_reduction_and_asks_the_host_nothing():
    costs = jax.ShapeDtypeStruct((1000, 300), np.float32)
    with emulation.as_cpu():
        text = jax.export.export(jax.jit(jsm.softmin), platforms=["cuda"])(costs, 1.0).mlir_module()
    assert text.count("stablehlo.reduce(") == 1
    assert "stablehlo.while" not in text
