"""Results at the ends of the floating-point range."""

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose

import jsoftmin as jsm
from tests.oracle import Instance, errors, exact, measure

LARGEST = np.finfo(np.float32).max


def test_a_subnormal_inv_temp_counts_as_zero():
    costs = np.tile(np.float32([[1] * 39 + [inf], [inf] * 40, range(40)]), (50, 1))
    inv_temp, where = np.full(150, 1e-42, np.float32), np.ones(40, bool)
    values, _ = jax.vjp(lambda x: jsm.softmin(x, inv_temp, where=where), costs)
    assert_allclose(values, np.tile([inf, inf, 19.5], 50), 1e-6)


@pytest.mark.slow
def test_calibration_whose_pilot_has_too_many_infinite_thresholds(rng):
    costs = rng.random((16_384, 16), np.float32)
    costs[:1600, 1:] = inf  # With no spread, these meet `rtol` only at λ = inf.
    finite = costs[1600:]
    tols = 0.1 * (finite - finite.min(-1, keepdims=True)).mean(-1)
    for _ in range(8):
        result = jsm.calibrate(rng.permutation(costs), rtol=0.1)
        assert abs(np.sum(errors(finite, result.inv_temp) <= tols) - result.rank) <= 1


@pytest.mark.optimized
@pytest.mark.parametrize(("criterion", "tol"), [("kl", 0.01), ("regret", 1e36)])
def test_the_safe_side_with_the_largest_gap(criterion, tol):
    costs = np.float32([[0, LARGEST], [0, LARGEST / 2]])
    for row, root in zip(costs, jsm.threshold(costs, tol, criterion=criterion), strict=True):
        assert measure(criterion, Instance(row), root) <= tol


@pytest.mark.optimized
def test_the_safe_side_with_the_largest_tolerance():
    root = jsm.threshold(np.float32([0, inf]), LARGEST / 2)
    assert Instance([0, inf]).error(root) <= exact(LARGEST / 2)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(("decades", "outlier"), [((-280, -200), 2), ((-3, -1), 1e300)])
def test_the_safe_side_of_a_regret_far_below_its_mean(decades, outlier, float64, rng):
    costs, tols = rng.uniform(-1, 1, (100, 6)), 10 ** rng.uniform(*decades, 100)
    costs[:, 0] = outlier
    roots = np.asarray(jsm.threshold(costs, tols, criterion="regret"))
    used = [
        measure("regret", Instance(x), r) / t for x, r, t in zip(costs, roots, tols, strict=True)
    ]
    assert max(used) <= 1
    assert_allclose(np.float64(used), 1, 1e-12)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("penalty", [1e20, 1e30, 1e35, 1e37, LARGEST])
def test_regret_beside_a_huge_penalty(penalty):
    def solve(costs):
        return jsm.threshold(costs, 0.1, criterion="regret")

    costs = np.float32([0, 0.01, penalty])
    root, gradient = jax.value_and_grad(solve)(costs)
    assert measure("regret", Instance(costs), root) <= 0.1
    assert root < 1e-18
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(("criterion", "tol"), [("regret", 0.1), ("ess", 1e-10)])
def test_a_tiny_prior_on_the_minimiser_leaves_the_gradient_finite(criterion, tol):
    def solve(gap):
        costs, weights = gap * np.float32([0, 1]), np.float32([1e-22, 1])
        return jsm.threshold(costs, tol, weights=weights, criterion=criterion)

    root, slope = jax.jit(jax.value_and_grad(solve))(1.0)
    # The sample size depends on λ·gap alone. The regret is gap/(1 + 1e-22·exp(λ·gap)).
    assert_allclose(slope, 1 / (1 - tol) - root if criterion == "regret" else -root, 1e-3)


def test_the_safe_side_where_the_residual_underflows(float64, rng):
    costs, weights = rng.random(32) * 1e-288, np.where(np.arange(32) == 20, 1, 5e-18)
    rtol = 1 - 2e-14
    root = jsm.threshold(costs, rtol=rtol, weights=weights)
    with mp.workdps(700):
        instance = Instance(costs, weights)
        assert instance.error(root) <= instance.error(0) * exact(rtol)
