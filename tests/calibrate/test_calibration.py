import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy import inf, nan
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances

import jsoftmin as jsm
from jsoftmin import experiments
from tests import geometries, oracle


def test_calibration_against_an_independent_solver(dtype, rng):
    costs = geometries.mixed(rng, 149, 6, dtype)
    result = jsm.calibrate(costs, 0.1, 0.18)
    expected = np.sort(oracle.thresholds(costs, 0.1))[122]
    assert expected <= result.inv_temp <= expected * (1 + 1e3 * np.finfo(dtype).eps)
    assert (result.rank, result.num_instances, result.is_fallback) == (123, 149, False)
    assert_allclose(result.worst_case, np.log(6) / 0.1, 200 * np.finfo(dtype).eps)
    assert_allclose(jsm.coverage(costs, result.inv_temp, 0.1), 123 / 149, 1e-6)


def test_the_result_is_a_pytree_with_a_readable_repr():
    result = jsm.calibrate(np.zeros((9, 1)), 0.1)
    assert len(jax.tree.leaves(result)) == 5
    assert repr(result) == (
        "Calibration(inv_temp=0.0, worst_case=0.0, rank=9, num_instances=9, is_fallback=False)"
    )


@pytest.mark.slow_except("eager", "jit-8")
@pytest.mark.parametrize("size", [0, 1, 8])
def test_too_few_instances_give_the_worst_case(run, size, rng):
    def calibrate(costs, where):
        return jsm.calibrate(costs, 0.1, where=where)

    result = run(calibrate, rng.random((size, 5)) * 0.01, np.arange(5) < 2)
    assert result.is_fallback
    assert result.inv_temp == result.worst_case
    assert 1 < result.inv_temp / (np.log(5) / 0.1) < 1 + 1e-4


@pytest.mark.slow_except("float32")
@pytest.mark.optimized
def test_the_worst_case_holds_for_any_costs(dtype):
    for length in (2, 3, 20, 1000):
        costs = np.where(np.arange(length) == 0, 0, inf).astype(dtype)
        for tol in (0.003, 0.06, 0.1, 7.0):
            worst = jsm.calibrate(costs, tol).worst_case
            assert oracle.Instance(costs).error(worst) <= tol
            assert jsm.coverage(costs, worst, tol) == 1


def test_the_worst_case_with_a_prior():
    costs = np.zeros((4, 4))
    for weights, axis in (([1, 0, 3, 4], -1), ([[1, 0, 3, 4]], 1), ([[1], [0], [3], [4]], 0)):
        worst = jsm.calibrate(costs, 0.5, weights=weights, axis=axis).inv_temp
        assert_allclose(worst, np.log(8) / 0.5, 1e-4)
    assert jsm.calibrate(costs, 0.5, weights=np.ones((4, 4))).inv_temp == inf
    assert jsm.calibrate(costs[:1], 0.5, weights=np.ones((1, 4))).inv_temp == inf
    assert jsm.calibrate(costs, np.full(4, 0.5)).inv_temp == inf


def test_padding_changes_nothing(run, rng):
    costs = geometries.mixed(rng, 30, 4)
    padded = np.full((2, 25, 6), nan, np.float32)
    padded[:, :15, :4], padded[:, 20:] = costs.reshape(2, 15, 4), inf
    result = run(lambda x: jsm.calibrate(x, 0.1, where=~jnp.isnan(x)), padded)
    assert result.num_instances == 30
    assert_allclose(result.inv_temp, jsm.calibrate(costs, 0.1).inv_temp, 1e-5)
    covered = run(lambda x: jsm.coverage(x, 3.0, 0.1, where=~jnp.isnan(x)), padded)
    assert_allclose(covered, np.mean(oracle.errors(costs, 3.0) <= 0.1), 1e-6)


@pytest.mark.slow_except("30x4")
@pytest.mark.parametrize("bad", [nan, -inf])
@pytest.mark.parametrize("shape", [(5, 4), (30, 4), (20_000, 20)])
def test_a_bad_instance_is_never_sorted_away(bad, shape, rng):
    costs = rng.random(shape, np.float32)
    costs[3, 2] = costs[4, 0] = bad
    with pytest.raises(ValueError, match=f"{bad} in instance 3, candidate 2"):
        jsm.calibrate(costs, 0.1)
    assert np.isnan(jax.jit(jsm.calibrate)(costs, 0.1).inv_temp)
    assert np.isnan(jsm.coverage(costs, 1.0, 0.1))


def test_a_traced_bad_tolerance_is_nan(rng):
    for size in (3, 30):
        assert np.isnan(jax.jit(jsm.calibrate)(rng.random((size, 4)), -1.0).inv_temp)
    assert np.isnan(jax.jit(jsm.coverage)(rng.random((3, 4)), 1.0, 0.0))


@pytest.mark.slow
def test_derivatives_to_second_order(float64, rng):
    def inv_temp(costs, tol, weights):
        return jsm.calibrate(costs, tol, 0.3, weights=weights).inv_temp

    point = (rng.random((12, 4)), 0.1, rng.uniform(1, 2, 4))
    check_grads(jax.jit(inv_temp), point, order=2, eps=1e-6)


@pytest.mark.slow_except("40x5")
@pytest.mark.parametrize("shape", [(40, 5), (15_000, 20)])
@pytest.mark.parametrize("population", [geometries.mixed, geometries.isolated])
def test_the_gradient_is_that_of_the_selected_threshold(population, shape, rng):
    costs = population(rng, *shape)
    gradients = jax.value_and_grad(lambda x, tol: jsm.calibrate(x, tol).inv_temp, (0, 1))
    value, (d_costs, d_tol) = gradients(costs, 0.1)
    (row,) = np.flatnonzero(np.any(d_costs, axis=1))
    expected, (d_row, expected_d_tol) = jax.value_and_grad(jsm.threshold, (0, 1))(costs[row], 0.1)
    assert_allclose([value, d_tol], [expected, expected_d_tol], 1e-5)
    assert_allclose(d_costs[row], d_row, 1e-4)


@pytest.mark.slow
def test_the_gradient_of_a_padded_batch_at_the_worst_case():
    costs = np.full((40_001, 7), inf, np.float32)
    costs[:21] = np.arange(7) > 0
    gradient = jax.value_and_grad(lambda t: jsm.calibrate(costs, t, where=costs > -1).inv_temp)
    for tol in np.linspace(1e-3, 2e-3, 10):
        inv_temp, d_tol = gradient(tol)
        assert_allclose(d_tol, -inv_temp / tol, 1e-4)


def test_the_worst_case_allows_for_a_weight_that_a_mask_revives():
    options = {"weights": jnp.array([1e10, 1e-30, 1]), "where": np.arange(3) > 0}
    result = jsm.calibrate([[0, 0, 1]] * 20, 0.01, **options)
    assert_allclose(result.inv_temp, np.log(1e30) / 0.01, 1e-4)


def test_the_fallback_has_the_worst_cases_gradient():
    d_costs, d_tol = jax.grad(lambda *x: jsm.calibrate(*x).inv_temp, (0, 1))(jnp.eye(3), 0.5)
    assert not d_costs.any()
    assert_allclose(d_tol, -np.log(3) / 0.25, 1e-4)


@pytest.mark.slow_except("float32-True")
@pytest.mark.parametrize("normalize", [True, False])
def test_coverage_by_simulation(normalize, dtype, rng):
    trials, n = 20_000, 19
    costs = rng.exponential(size=(trials, n + 1, 5)).astype(dtype)
    calibrate = jax.vmap(lambda x: jsm.calibrate(x, 0.1, 0.1, normalize=normalize).inv_temp)
    inv_temp = np.float64(calibrate(costs[:, :n]))
    errors = oracle.errors(costs[:, n], inv_temp[:, None])
    errors = errors if normalize else np.log(5) / inv_temp - errors
    covered = np.mean(errors <= 0.1)
    assert covered > 0.9 - 3.5 * np.sqrt(0.09 / trials)
    assert covered < 0.91 or (normalize and dtype is np.float32)  # Ties at the worst case.


@pytest.mark.slow
@pytest.mark.optimized
def test_rounding_does_not_cost_the_papers_benchmark_its_coverage(dtype):
    costs = np.asarray(experiments.experiment2(jax.random.key(1), 60_000).costs)
    splits = costs[:40_000].reshape(50, 800, 20)
    inv_temps = jax.vmap(lambda x: jsm.calibrate(x, 0.06).inv_temp)(splits)
    exact = np.mean([oracle.errors(costs[40_000:], x) <= 0.06 for x in inv_temps])
    computed = np.mean([jsm.coverage(costs[40_000:], x, 0.06) for x in inv_temps])
    assert_allclose([exact, computed], 1.0 if dtype is np.float32 else 0.9, atol=0.01)


def test_held_out_coverage_on_digits(rng):
    images = rng.permutation(load_digits().data / 16)
    costs = pairwise_distances(images[100:], images[:100]).astype(np.float32)
    covered = []
    for _ in range(300):
        shuffled = rng.permutation(costs)
        result = jsm.calibrate(shuffled[:499], tol=1.0)
        covered.append(np.mean(oracle.errors(shuffled[499:], result.inv_temp) <= 1.0))
    assert_allclose(np.mean(covered), 0.9, atol=0.004)
    assert result.inv_temp < result.worst_case
