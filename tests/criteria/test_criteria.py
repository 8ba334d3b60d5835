"""The criteria other than the error, and relative tolerances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import geometry
from tests import geometries
from tests.oracle import Instance, exact, measure

TOLS = {
    "regret": [1e-20, 1e-4, 0.05, 0.4, 3],
    "kl": [1e-6, 1e-3, 0.01, 0.3, 0.69, 4, 30],
    "ess": [1e-4, 0.03, 0.5, 0.9, 0.9999, 1],
    "entropy": [1e-25, 1e-4, 0.07, 0.6, 1.1, 1.94, 5],
}
every_criterion = pytest.mark.parametrize("criterion", TOLS)


@pytest.mark.slow_except("float32-7")
@pytest.mark.optimized
@every_criterion
@pytest.mark.parametrize(("length", "weighted"), [(2, False), (7, True), (3000, False)])
def test_the_root_is_on_the_safe_side(criterion, length, weighted, dtype, rng):
    weighted &= criterion != "entropy"
    costs = np.concatenate([geometries.rows(rng, length, dtype, x) for x in (0, 3e4)])
    costs[6:9, 1] = inf
    weights = rng.choice([1e-6, 0.3, 1, 5], length).astype(dtype) if weighted else None
    instances, options = [Instance(x, weights) for x in costs], {"weights": weights}
    window = 1e-4 if dtype is np.float32 else 1e-12
    for tol in np.array(TOLS[criterion], dtype):
        roots = np.asarray(jsm.threshold(costs, tol, criterion=criterion, **options))
        met = 0
        for instance, root in zip(instances, roots, strict=True):
            used = measure(criterion, instance, root) / exact(tol)
            used = 1 / max(used, 1e-90) if criterion in ("ess", "entropy") else used
            met += used - 1 <= 1e-100
            assert used - 1 <= 1e-100 or (root == 0 and criterion != "regret"), (tol, root)
            assert root == (0 if criterion == "regret" else inf) or used >= 1 - window, (tol, root)
        covered = jsm.coverage(costs, roots, tol, criterion=criterion, **options)
        assert round(float(covered) * len(costs)) == met, tol


@pytest.mark.slow_except("ess")
@pytest.mark.parametrize(
    ("criterion", "shape"), [("regret", (4400, 5)), ("ess", (4400, 5)), ("entropy", (600, 70))]
)
def test_rows_solved_apart_agree_with_the_rest(criterion, shape, rng, small_tiles):
    costs = geometries.mixed(rng, *shape)
    tol = rng.uniform(0.25, 0.6, len(costs)) / (1 + 9 * (criterion == "regret"))
    halves = [jsm.threshold(costs[i::2], tol[i::2], criterion=criterion) for i in (0, 1)]
    roots = jsm.threshold(costs, tol, criterion=criterion)
    assert jsm.coverage(costs, roots, tol, criterion=criterion) == 1
    assert_allclose(roots, np.stack(halves, 1).ravel(), 1e-3, 1e-3)


@pytest.mark.slow_except("ess")
@every_criterion
def test_derivatives_to_second_order(criterion, float64, rng):
    def root(costs, tol, weights):
        padded = jnp.concatenate([-costs, jnp.array([-inf, nan])])
        weights = None if criterion == "entropy" else weights
        options = {"weights": weights, "where": np.arange(5) < 4, "maximize": True}
        return jsm.threshold(padded, tol, criterion=criterion, **options)

    tol = {"regret": 0.1, "kl": 0.6, "ess": 0.5, "entropy": 0.6}[criterion]
    point = np.array([0.3, 0.1, 0.9]), tol, rng.uniform(1, 2, 5)
    assert 0 < root(*point) < inf
    check_grads(jax.jit(root), point, order=1, eps=1e-6)
    check_grads(jax.jit(jax.grad(root, 1)), point, order=1, modes=["fwd"], eps=1e-6)


@pytest.mark.slow_except("regret", "ess")
@pytest.mark.parametrize(
    ("criterion", "tol", "expected"),
    [
        ("regret", 0.5, [0, 0, 0]),
        ("kl", 0.7, [inf, inf, 0]),
        ("ess", 0.5, [inf, inf, 0]),
        ("entropy", 0.7, [0, 0, 0]),
    ],
)
def test_edges(criterion, tol, expected):
    costs = jnp.array([[0, 1], [2, 2], [inf, inf], [nan, 1], [-inf, 1]])
    roots, pullback = jax.vjp(jax.jit(lambda x: jsm.threshold(x, tol, criterion=criterion)), costs)
    assert_array_equal(roots, [*expected, nan, nan])
    assert_array_equal(pullback(jnp.ones(5))[0][:3], 0)
    assert np.isnan(jsm.coverage(costs, 1, tol, criterion=criterion))


@pytest.mark.slow_except("ess")
@pytest.mark.parametrize(("criterion", "tol"), [("kl", 0.5), ("ess", 0.5), ("entropy", 1.0)])
def test_upper_limits_turn_the_rank_round(criterion, tol, rng):
    costs = geometries.mixed(rng, 30, 6)
    roots = np.sort(jsm.threshold(costs, tol, criterion=criterion))
    result = jsm.calibrate(costs, tol, criterion=criterion)
    assert_allclose(result.inv_temp, roots[31 - 28 - 1], 1e-6)
    assert_allclose(jsm.coverage(costs, result.inv_temp, tol, criterion=criterion), 28 / 30)
    few = jsm.calibrate(costs, tol, 0.01, criterion=criterion)
    assert (few.inv_temp, few.worst_case, few.is_fallback) == (0, 0, True)
    assert jsm.calibrate(np.ones_like(costs), tol, criterion=criterion).inv_temp == inf


@pytest.mark.parametrize(("criterion", "tol"), [("kl", 0.9), ("ess", 0.3), ("entropy", 0.5)])
def test_an_infinite_cost_is_the_limit_of_a_huge_one(criterion, tol):
    costs = np.float32([[0, 1, inf, inf], [0, 1, 1e30, 1e30]])
    roots = jsm.threshold(costs, tol, criterion=criterion)
    assert_allclose(roots[0], roots[1], 1e-4)
    described = {
        "kl": geometry.kl_to_prior,
        "ess": geometry.relative_effective_sample_size,
        "entropy": geometry.entropy,
    }
    assert_allclose(described[criterion](costs, roots), tol, 1e-4)


def test_dead_particles_count_against_the_sample_size():
    log_weights = np.tile([0, -1, -2, -3, -inf, -inf], (9, 1))
    options = {"criterion": "ess", "maximize": True}
    assert_allclose(jsm.calibrate(log_weights, 0.5, **options).inv_temp, 0.5435, 2e-4)
    hopeless = jsm.calibrate(log_weights, 0.7, **options)
    assert (hopeless.inv_temp, hopeless.is_fallback) == (0, True)
    assert jsm.coverage(log_weights, 0.0, 0.7, **options) == 0


def test_entropy_refuses_a_prior():
    for f in (jsm.threshold, jsm.certified_tol, jsm.mean_threshold):
        with pytest.raises(ValueError, match="takes no weights"):
            f([0.0, 1.0], 0.5, criterion="entropy", weights=[1, 2])


@pytest.mark.slow_except("error")
@pytest.mark.parametrize("criterion", ["error", "regret"])
def test_rtol_is_tol_times_the_spread(criterion, rng):
    costs = geometries.mixed(rng, 30, 6)
    costs[::3, 0] = inf
    spread = np.array([np.mean(x[x < inf] - x.min(), dtype=float) for x in costs])
    assert_allclose(geometry.spread(costs), spread, 1e-6)
    root = lambda tol, **k: jsm.threshold(costs, tol, criterion=criterion, **k)  # noqa: E731
    assert_allclose(root(None, rtol=0.2), root(0.2 * spread), 1e-5)
    assert_allclose(root(0.01, rtol=0.2), root(np.minimum(0.2 * spread, 0.01)), 1e-5)
    results = [jsm.calibrate(costs * x, rtol=0.2, criterion=criterion) for x in (1, 1024)]
    assert_allclose(results[0].inv_temp, results[1].inv_temp * 1024, 1e-6)
    assert results[0].worst_case == inf
    assert_allclose(
        jsm.coverage(costs, results[0].inv_temp, rtol=0.2, criterion=criterion), 28 / 30
    )


def test_rtol_with_no_spread():
    costs = np.float32([[1, 1, 1], [1, 1, inf], [1, inf, inf]])
    assert_array_equal(jsm.threshold(costs, rtol=0.1), [0, inf, inf])
    assert_array_equal(jsm.threshold(costs, rtol=0.1, normalize=False), [inf, inf, 0])
    assert_array_equal(jsm.threshold(costs, rtol=0.1, criterion="regret"), 0)
    assert_array_equal(jax.grad(lambda x: jsm.threshold(x, rtol=0.1).sum())(costs), 0)


@pytest.mark.slow
def test_rtol_when_most_rows_are_never_solved(rng):
    costs = geometries.mixed(rng, 14_003, 20)
    costs[:700], costs[700:1000], costs[:700, 0] = inf, 1, 1
    roots = np.sort(jsm.threshold(costs, rtol=0.2))
    for alpha in (0.01, 0.1, 0.99):
        expected = roots[jsm.conformal_rank(len(roots), alpha) - 1]
        assert_allclose(jsm.calibrate(costs, rtol=0.2, alpha=alpha).inv_temp, expected, 2e-6)


def test_the_derivative_follows_the_spread(float64):
    point = np.array([0.3, 0.1, 0.9]), 0.2
    check_grads(jax.jit(lambda x, rtol: jsm.threshold(x, rtol=rtol)), point, order=1, eps=1e-6)
