import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from tests import geometries
from tests.oracle import Instance, assert_safe

root_and_gradients = jax.value_and_grad(jsm.threshold, (0, 1))


@pytest.mark.slow_except("float32-7-uniform", "float32-1000-weighted", "float64-7-unnormalized")
@pytest.mark.optimized
@pytest.mark.parametrize("form", ["uniform", "weighted", "unnormalized"])
@pytest.mark.parametrize("length", [1, 2, 7, 1000, 50_000])
def test_the_root_is_on_the_safe_side(length, form, dtype, rng):
    costs = np.concatenate([geometries.rows(rng, length, dtype, x) for x in (0, 3e4)])
    costs[6:9, 1:2] = inf
    weights = rng.choice([1e-9, 0.3, 1, 5], length).astype(dtype) if form == "weighted" else None
    options = {"weights": weights, "normalize": form != "unnormalized"}
    instances = [Instance(row, **options) for row in costs]
    means = np.array([float(Instance(row, weights).error(0)) for row in costs])
    means = np.where((means > 0) & (means < inf), means, 1)
    near_zero = [means * (1 - gap) for gap in (1e-2, 1e-4, 1e-6, 1e-9, 1e-13, 0, -1e-7, -1e-3)]
    for tols in [*(np.full(len(costs), x) for x in (1e-25, 1e-7, 1e-3, 0.1, 2, 1e9)), *near_zero]:
        tols = tols.astype(dtype)
        roots = np.asarray(jsm.threshold(costs, tols, **options))
        assert (jsm.relaxation_error(costs, roots, **options) <= tols).all()
        for instance, root, tol in zip(instances, roots, tols, strict=True):
            assert_safe(instance, root, tol, dtype)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_extreme_units(unit, normalize, rng):
    costs, tol = geometries.rows(rng, 7, np.float32) * np.float32(unit), np.float32(0.05 * unit)
    for row, root in zip(costs, jsm.threshold(costs, tol, normalize=normalize), strict=True):
        assert_safe(Instance(row, normalize=normalize), root, tol, np.float32)


@pytest.mark.parametrize("normalize", [True, False])
def test_a_huge_finite_cost_acts_like_an_infinite_one(normalize):
    roots = jsm.threshold([[0, 0.1, x, x] for x in (1e9, 3e38, inf)], 0.05, normalize=normalize)
    assert_allclose(
        roots, float(Instance([0, 0.1, inf, inf], None, normalize).threshold(0.05)), 1e-4
    )


def test_unnormalized_roots_that_nearly_underflow_stay_safe():
    costs = np.float32([0] + [np.finfo(np.float32).max] * 24)
    for tol in (0.613, 1e-3):
        assert (
            Instance(costs, normalize=False).error(jsm.threshold(costs, tol, normalize=False))
            <= tol
        )


def test_one_row_without_a_root(run):
    costs = [[0.0, 1], [3, 3]]
    assert_allclose(run(jsm.threshold, costs, 0.1), [6.921614, 0], 3e-5)
    gradient = run(jax.grad(lambda x, tol: jsm.threshold(x, tol).sum()), costs, 0.1)
    assert_allclose(gradient, [[-0.068875, 0.068875], [0, 0]], 2e-4)


@pytest.mark.parametrize(
    ("costs", "root"),
    [([0.0, 100], 6.931472), ([0.0, 1, 1, 1], 13.862915), ([0.0, 0, 0, 1], 2.642259)],
)
def test_known_roots(run, costs, root):
    assert root <= run(jsm.threshold, costs, 0.1) <= root * (1 + 1e-4)


def test_a_root_near_zero(run, float64):
    assert_allclose(run(jsm.threshold, [0.0, 1], 0.499), 0.008000, 1e-5)
    # As Λ falls to 0, ∂Λ/∂τ tends to −2/Var.
    assert_allclose(run(jax.grad(jsm.threshold, 1), [0.0, 1], 0.5 - 1e-9), -8, 1e-6)


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize(
    ("costs", "tol"), [([0, 1], 0.5), ([7, 8, 9], 1), ([0, 0.2], 0.1), ([0, 1], 9), ([0, inf], inf)]
)
def test_a_tolerance_met_at_zero(run, costs, tol, dtype):
    root, gradients = run(root_and_gradients, dtype(costs), dtype(tol))
    assert_array_equal([root, *gradients[0], gradients[1]], 0)


@pytest.mark.optimized
def test_a_mean_that_only_rounds_to_the_tolerance_does_not_meet_it():
    assert jsm.threshold([-(2.0**-30), 1], 0.5) > 0


def test_a_traced_tolerance_of_zero_is_nan():
    assert np.isnan(jax.jit(jsm.threshold)(jnp.array([[0.0, 1], [1, 1]]), 0.0)).all()


def test_gradient_identities(rng, float64):
    costs, weights, tol = rng.random(9), rng.random(9), 0.07
    root, (d_costs, d_tol, d_weights) = jax.value_and_grad(
        lambda x, t, w: jsm.threshold(x, t, weights=w), (0, 1, 2)
    )(costs, tol, weights)
    assert_allclose([d_costs.sum(), (weights * d_weights).sum()], 0, atol=1e-10)
    assert_allclose((costs * d_costs).sum() + tol * d_tol, -root, 1e-10)
