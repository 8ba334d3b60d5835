"""Derivatives, to second order and in both modes, against differences of the mpmath oracle."""

import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from tests.oracle import Instance, exact, floats

COSTS, WEIGHTS = [0.375, 0.125, 0.875], [0.5, 1.25, 2.0]
FUNCTIONS = {
    "softmin": (jsm.softmin, Instance.value),
    "error": (jsm.relaxation_error, Instance.error),
    "weight": (lambda *x, **k: jsm.gibbs_weights(*x, **k)[0], lambda x, t: x.gibbs(t)[0]),
    "log_weight": (
        lambda *x, **k: jsm.log_gibbs_weights(*x, **k)[2],
        lambda x, t: mp.log(x.gibbs(t)[2]),
    ),
    "threshold": (jsm.threshold, Instance.threshold),
}
MODES = [jax.jacfwd, jax.jacrev]


def differences(f, point):
    """The gradient and Hessian, one-sided so that they exist at λ = 0 and at a zero weight."""
    step, size = mp.mpf(10) ** -20, len(point)

    def at(*moved):
        return f([exact(x) + step * moved.count(i) for i, x in enumerate(point)])

    centre, first = at(), [at(i) for i in range(size)]
    hessian = np.zeros((size, size))
    for i, j in itertools.combinations_with_replacement(range(size), 2):
        hessian[i, j] = hessian[j, i] = (at(i, j) - first[i] - first[j] + centre) / step**2
    return floats([(x - centre) / step for x in first]), hessian


def check(ours, oracle, points, dtype, loosen=1):
    tol = (2e-5 if dtype is np.float32 else 1e-11) * loosen
    derivatives = jax.jit(
        lambda x: ([m(ours)(x) for m in MODES], [m(n(ours))(x) for m in MODES for n in MODES])
    )
    for point in np.array(points, dtype):
        for results, expected in zip(derivatives(point), differences(oracle, point), strict=True):
            for result in results:
                assert_allclose(
                    result, expected, tol, tol * max(abs(expected).max(), 1e-3), err_msg=str(point)
                )


@pytest.mark.slow_except("float32-softmin", "float64-weight")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_in_costs_parameter_and_weights(name, dtype):
    ours, oracle = FUNCTIONS[name]
    parameters = [0.0625, 0.25, 0.4] if name == "threshold" else [0, 1e-5, 0.7, 3, 12]
    points = [[*COSTS, *WEIGHTS, x] for x in parameters]
    if name in ("softmin", "weight"):
        points.append([*COSTS, 0.5, 0, 2, 3])  # A zero weight, below the minimum.
        points.append([1, 1, 2, *WEIGHTS, 3])  # A tie, where these two are smooth.
    check(
        lambda x: ours(x[:3], x[6], weights=x[3:6]),
        lambda x: oracle(Instance(x[:3], x[3:6]), x[6]),
        points,
        dtype,
        loosen=25 if name == "threshold" else 1,  # Its root is moved to the safe side.
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmin", "error", "threshold"])
@pytest.mark.parametrize("normalize", [True, False])
def test_derivatives_with_maximize_a_mask_and_an_infinite_cost(name, normalize, float64):
    ours, oracle = FUNCTIONS[name]
    sign = -1 if name == "softmin" else 1

    def mirrored(x):
        values = jnp.concatenate([-x[:3], jnp.array([-inf, nan])])
        where = np.arange(5) < 4
        return sign * ours(values, x[3], where=where, maximize=True, normalize=normalize)

    check(
        mirrored,
        lambda x: oracle(Instance([*x[:3], inf], normalize=normalize), x[3]),
        [[*COSTS, 0.125], [*COSTS, 2]],
        np.float64,
    )


@pytest.mark.slow_except("softmin", "weight")
@pytest.mark.parametrize("name", ["softmin", "error", "weight", "log_weight"])
def test_no_derivative_is_nan_at_any_extreme(name):
    def f(x):
        return FUNCTIONS[name][0](x[:4], x[8], weights=x[4:8], where=np.arange(4) < 3)

    derivatives = jax.jit(lambda x: [m(f)(x) for m in MODES])
    for costs in ([0, 1, 2], [0, 1, inf], [inf] * 3, [5, 5, 5], [0, 1e38, 1], [-1e30, 0, 1e30]):
        for inv_temp, weights in itertools.product([0, 1, 1e9, 1e38, inf], [[1, 1, 1], [0, 1, 1]]):
            for result in derivatives(np.float32([*costs, nan, *weights, nan, inv_temp])):
                assert not np.isnan(result).any(), (costs, inv_temp, weights)
                assert result[3] == result[7] == 0


@pytest.mark.slow_except("softmin")
@pytest.mark.parametrize(("f", "parameter"), [(jsm.softmin, 1e3), (jsm.threshold, 1e-3)])
def test_a_saturated_derivative_stays_finite_over_a_batch(f, parameter):
    costs = np.tile(np.float32([1, 2, 0]), (70_000, 1))
    gradient = jax.grad(lambda w: f(costs, parameter, weights=w).sum())(jnp.array([5e-6, 5e-6, 0]))
    assert np.isfinite(gradient).all()
    assert gradient[2] < -1e20


def test_the_slope_under_a_lopsided_prior(rng):
    costs, weights = np.float32([0, 1, 1, 1]), rng.random((40, 4), np.float32)
    weights[:, 0] = 10.0 ** rng.uniform(-16, -8, 40)
    slopes = jax.grad(lambda t: jsm.softmin(np.tile(costs, (40, 1)), t, weights=weights).sum())
    expected = floats([Instance(costs, w).slope(0.125) for w in weights])
    assert_allclose(slopes(jnp.full(40, 0.125)), expected, 1e-4)


def test_a_nan_tangent_of_a_masked_cost_goes_nowhere():
    costs, tangent = jnp.array([1, 2, nan]), jnp.array([1, 0, nan])
    _, result = jax.jvp(lambda x: jsm.softmin(x, 1.0, where=~jnp.isnan(x)), (costs,), (tangent,))
    assert_allclose(result, 0.731059, 5e-6)


@pytest.mark.optimized
def test_large_ties_do_not_double_the_gradient(run):
    assert_array_equal(run(jax.grad(jsm.softmin), [1e9, 1e9], 1e3), [0.5, 0.5])


def test_the_minimums_gradient_is_shared_as_the_prior_is():
    costs, weights = np.float32([0, 0, 1]), np.array([1.0, 3, 4])
    gradient = jax.grad(jsm.relaxation_error)(costs, 2.0, weights=weights)
    assert_allclose(gradient, floats(Instance(costs, weights).gibbs(2)) - [0.25, 0.75, 0], 1e-5)


def test_a_tiny_gradient_of_the_error_keeps_its_digits():
    gradient = jax.grad(jsm.relaxation_error)(jnp.array([0.0, 1]), 30.0)
    assert_allclose(gradient, [-np.exp(-30), np.exp(-30)], 1e-5)


@pytest.mark.optimized
@pytest.mark.slow_except("float32-60x200-prior")
@pytest.mark.parametrize("form", ["uniform", "mask", "prior"])
@pytest.mark.parametrize("shape", [(1000, 5), (60, 200)])
def test_slopes_and_weights_of_a_batch_with_absent_costs(shape, form, dtype, rng):
    costs, inv_temp = rng.random(shape).astype(dtype), np.logspace(-5, 3, shape[0], dtype=dtype)
    prior = rng.uniform(0.1, 5, shape[1]).astype(dtype) ** (form == "prior")
    prior[:2] *= form == "uniform"
    options = {"mask": {"where": prior > 0}, "prior": {"weights": prior}}.get(form, {})

    @jax.jit
    def evaluate(costs):
        slopes = jax.grad(lambda t: jsm.softmin(costs, t, **options).sum())(inv_temp)
        weights = (
            f(costs, inv_temp, **options) for f in (jsm.gibbs_weights, jsm.log_gibbs_weights)
        )
        return slopes, *weights

    picked = slice(None, None, shape[0] // 20)
    instances = list(
        zip((Instance(x, prior) for x in costs[picked]), inv_temp[picked], strict=True)
    )
    slopes = floats([x.slope(t) for x, t in instances])
    weights = floats([x.gibbs(t) for x, t in instances])
    tol = 2e-5 if dtype is np.float32 else 1e-11
    for hidden in (-1e30, inf, -inf, nan):
        found = [x[picked] for x in evaluate(np.where(prior > 0, costs, dtype(hidden)))]
        assert_allclose(found[0], slopes, tol)
        assert_allclose([found[1], np.exp(found[2])], [weights] * 2, tol, tol * 1e-6)


@pytest.mark.slow_except("float32-log_weight")
@pytest.mark.parametrize("name", ["softmin", "weight", "log_weight"])
def test_derivatives_without_a_prior(name, dtype):
    ours, oracle = FUNCTIONS[name]
    check(
        lambda x: ours(jnp.append(x[:3], nan), x[3], where=np.arange(4) < 3),
        lambda x: oracle(Instance(x[:3]), x[3]),
        [*([*COSTS, x] for x in (0, 1e-5, 0.7, 12)), [1, 1, 2, 3]],
        dtype,
    )


@pytest.mark.parametrize("f", [jsm.gibbs_weights, jsm.log_gibbs_weights])
def test_a_nan_reaches_every_gradient_of_its_instance_but_a_masked_cost(f):
    slopes = jax.jit(jax.grad(lambda *x: f(*x, where=np.arange(3) < 2)[0], (0, 1)))
    for inv_temp in 1.0, inf:
        by_costs, by_inv_temp = slopes(np.float32([0, nan, 1]), inv_temp)
        assert_array_equal([*by_costs, by_inv_temp], [nan, nan, 0, nan])
