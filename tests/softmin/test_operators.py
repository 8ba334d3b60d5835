import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from tests import geometries, oracle
from tests.oracle import Instance, floats

INV_TEMPS = [0, 1e-30, 1e-12, 1e-6, 1e-3, 0.05, 0.3, 1, 4, 30, 1e3, 1e8, 1e25, inf]
OPERATORS = [jsm.softmin, jsm.gibbs_weights, jsm.log_gibbs_weights, jsm.relaxation_error]


def value_and_grads(costs, inv_temp, **options):
    return jax.value_and_grad(jsm.softmin, (0, 1))(costs, inv_temp, **options)


@pytest.mark.slow_except("float32-25-uniform", "float32-3000-weighted", "float64-24-unnormalized")
@pytest.mark.optimized
@pytest.mark.parametrize("form", ["uniform", "weighted", "unnormalized"])
@pytest.mark.parametrize("length", [1, 2, 24, 25, 3000, 50_000])
def test_accuracy_against_mpmath(length, form, dtype, rng):
    error_tol, weight_tol, slope_tol = (
        (1e-5, 2e-5, 1e-4) if dtype is np.float32 else (1e-13, 1e-11, 1e-11)
    )
    costs = np.concatenate([geometries.rows(rng, length, dtype, x) for x in (0, -3e4)])
    weights = rng.choice([1e-6, 0.3, 1, 5], length).astype(dtype) if form == "weighted" else None
    normalize = form != "unnormalized"
    instances = [Instance(row, weights, normalize) for row in costs]
    options = {"weights": weights, "normalize": normalize}
    tiny = np.finfo(dtype).tiny * 1e4

    @jax.jit
    def evaluate(costs, inv_temp):
        value = lambda x: jsm.softmin(costs, x, **options)  # noqa: E731
        return (
            value(inv_temp),
            jsm.relaxation_error(costs, inv_temp, **options),
            jax.jvp(value, (inv_temp,), (jnp.ones_like(inv_temp),))[1],
            jsm.gibbs_weights(costs, inv_temp, weights=weights),
        )

    for inv_temp in np.array(INV_TEMPS, dtype):
        value, error, slope, gibbs = evaluate(costs, inv_temp)
        expected = floats([x.error(inv_temp) for x in instances])
        assert_allclose(error, expected, error_tol, max(tiny, 1e-100), err_msg=f"λ={inv_temp}")
        scale = np.abs(costs.min(-1)) + np.where(np.isfinite(expected), expected, 0) + 1e-30
        assert_allclose(
            value / scale, floats([x.value(inv_temp) for x in instances]) / scale, 0, error_tol
        )
        if inv_temp < inf and (normalize or inv_temp > 1e-15):
            expected = floats([x.slope(inv_temp) for x in instances])
            assert_allclose(slope, expected, slope_tol, max(tiny, 1e-70), err_msg=f"λ={inv_temp}")
        if normalize and (length <= 1000 or inv_temp in (1, 30)):
            expected = floats([x.gibbs(inv_temp) for x in instances])
            assert_allclose(gibbs, expected, weight_tol, weight_tol * 1e-7)


@pytest.mark.slow_except("3x30000-True")
@pytest.mark.optimized
@pytest.mark.parametrize("shape", [(1, 5000), (1, 30_000), (3, 30_000), (1, 50_000), (400, 3000)])
@pytest.mark.parametrize("shared", [True, False])
def test_long_sums_do_not_drift(shape, shared, rng):
    costs = rng.choice([0, 0.1, 0.7], shape).astype(np.float32)
    weights = rng.choice([0.3, 1, 5], shape[shared:]).astype(np.float32)
    prior = np.float64(weights) / np.float64(weights).sum(-1, keepdims=True)
    assert_allclose(jsm.relaxation_error(costs, 0), np.float64(costs).mean(-1), 1e-6)
    for inv_temp in (0.25, 0.9, 1.1, 4.0):
        expected = -np.log((prior * np.exp(-inv_temp * np.float64(costs))).sum(-1)) / inv_temp
        assert_allclose(jsm.relaxation_error(costs, inv_temp, weights=weights), expected, 4e-6)


@pytest.mark.slow_except("300x1000")
@pytest.mark.optimized
@pytest.mark.parametrize("shape", [(100, 32), (4, 1000), (300, 1000)])
def test_equal_terms_near_the_switch_to_log1p(shape):
    gaps = np.float32(np.linspace(0.1, 0.3, shape[0]))[:, None]
    costs = np.where(np.arange(shape[1]) == 0, 0, gaps)
    assert_allclose(jsm.relaxation_error(costs, 1.0), oracle.errors(costs, 1.0), 5e-6)


@pytest.mark.slow
@pytest.mark.optimized
def test_accuracy_with_fifty_thousand_distinct_costs(dtype, rng):
    costs = rng.normal(size=50_000).astype(dtype)
    for inv_temp in (2.0**-10, 2.0):
        expected = float(Instance(costs).error(inv_temp))
        assert_allclose(jsm.relaxation_error(costs, inv_temp), expected, 80 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("inv_temp", "value"), [(1e-6, 0.9999997), (0.0, 1.0)])
def test_small_inverse_temperature(run, inv_temp, value):
    result, (d_costs, d_inv_temp) = run(value_and_grads, [0.0, 1, 2], inv_temp)
    assert_allclose(result, value, 2e-7)
    assert_allclose(d_inv_temp, -1 / 3, 1e-6)
    assert_allclose(d_costs, 1 / 3, 3e-6)


@pytest.mark.slow_except("jit-3-1.1", "jit-50x300-1.1")
@pytest.mark.optimized
@pytest.mark.parametrize("factor", [1.0, 1.1])
@pytest.mark.parametrize("shape", [(3,), (3000, 3), (50, 300), (1, 6000), (3, 600_000)])
def test_a_fused_producer_does_not_overflow(run, factor, shape, rng):
    costs = np.array([1e6, 2e6, 3e6]) if shape == (3,) else rng.uniform(2e6, 3e6, shape)
    costs[..., 0] = 1e6 + rng.random(shape[:-1]) * 1e5 * (shape != (3,))
    first = np.broadcast_to(np.arange(shape[-1]) == 0, shape)

    value = run(lambda x, t: jsm.softmin(factor * x, t), costs, 12345.6)
    assert_allclose(value, factor * costs[..., 0], 1e-6)
    error = run(lambda x, t: jsm.relaxation_error(factor * x, t), costs, 12345.6)
    assert_allclose(error, np.log(shape[-1]) / 12345.6, 1e-6)
    assert_array_equal(run(lambda x, t: jsm.gibbs_weights(factor * x, t), costs, 12345.6), first)
    gradient = run(jax.grad(lambda x, t: jsm.softmin(factor * x, t).sum()), costs, 12345.6)
    assert_allclose(gradient, factor * first, 1e-6)
    root = run(lambda x, t: jsm.threshold(factor * x, t), costs, 1e-3)
    assert_allclose(root, np.log(shape[-1]) / 1e-3, 1e-4)


@pytest.mark.parametrize("hidden", [nan, inf, -inf, -1e38])
def test_a_masked_cost_may_be_anything(run, hidden):
    value, (d_costs, d_inv_temp) = run(
        lambda x, t, m: value_and_grads(x, t, where=m), [1, 2, hidden], 1.0, [True, True, False]
    )
    assert_allclose(
        [value, *d_costs, d_inv_temp], [1.379885, 0.731059, 0.268941, 0, -0.110944], 5e-6
    )


def test_an_infinite_cost_keeps_its_prior_mass(run):
    value, (d_costs, d_inv_temp) = run(value_and_grads, [0, 1, inf], 2.0)
    assert_allclose([value, d_inv_temp], [0.485842, -0.183320], 5e-6)
    assert_allclose(d_costs, [0.880797, 0.119203, 0], 5e-6)
    masked = run(lambda x: jsm.softmin(x, 2.0, where=jnp.isfinite(x)), [0, 1, inf])
    assert_allclose(masked, 0.283110, 5e-6)


def test_an_infinite_cost_at_zero_inverse_temperature(run):
    value, (d_costs, d_inv_temp) = run(
        lambda x, t, w: value_and_grads(x, t, weights=w), [0, 1, inf], 0.0, [1.0, 3, 4]
    )
    assert (value, d_inv_temp) == (inf, 0)
    assert_allclose(d_costs, [0.25, 0.75, 0], 1e-6)


def test_the_hard_limit_shares_ties_as_the_prior_does(run):
    value, (d_costs, d_inv_temp) = run(
        lambda x, t, w: value_and_grads(x, t, weights=w), [5.0, 5, 6], inf, [1.0, 3, 4]
    )
    assert (value, d_inv_temp) == (5, 0)
    assert_allclose(d_costs, [0.25, 0.75, 0], 1e-6)


def test_the_limits_hold_at_the_ends_of_the_range(dtype):
    info = np.finfo(dtype)
    costs = np.array([0, info.max, info.max, info.max], dtype)
    assert_allclose(jsm.gibbs_weights(costs, 0), 0.25, 1e-6)
    assert_allclose(jsm.softmin(costs, 0), 0.75 * info.max, 1e-6)
    assert_array_equal(jsm.gibbs_weights(np.array([0, info.tiny], dtype), inf), [1, 0])
    assert_allclose(jsm.softmin(dtype([0, 1]), 1, weights=dtype([info.max] * 2)), 0.379885, 5e-6)


def everything(x, t, m, w):
    options = {"where": m, "weights": w}
    gradients = jax.grad(lambda x, t, w: jsm.softmin(x, t, where=m, weights=w), (0, 1, 2))
    zeros = (
        jsm.gibbs_weights(x, t, **options),
        jsm.relaxation_error(x, t, **options),
        jax.value_and_grad(jsm.threshold, (0, 1))(x, 0.1, **options),
        gradients(x, t, w),
    )
    return jsm.softmin(x, t, **options), jsm.log_gibbs_weights(x, t, **options), zeros


@pytest.mark.parametrize("inv_temp", [0.0, 1.0, inf])
@pytest.mark.parametrize(
    ("costs", "where", "weights"),
    [([inf, inf], True, [1.0, 1]), ([1, nan], False, [1.0, 1]), ([1, inf], True, [0.0, 1])],
)
def test_an_empty_instance(run, costs, where, weights, inv_temp):
    value, log_weights, zeros = run(everything, costs, inv_temp, where, weights)
    assert value == inf
    assert_array_equal(log_weights, -inf)
    assert not any(np.any(x) for x in jax.tree.leaves(zeros))


def test_a_zero_weight_keeps_its_one_sided_derivative(run):
    gradient = jax.value_and_grad(lambda w, x, t: jsm.softmin(x, t, weights=w))
    value, d_weights = run(gradient, [0.5, 0.5, 0], [1.0, 2, 0], 1.0)
    assert_allclose([value, *d_weights], [1.379885, -0.462117, 0.462117, -2.974446], 5e-6)
    for cost in (inf, -inf, nan):
        value, d_weights = run(gradient, [0.5, 0.5, 0], [1, 2, cost], 1.0)
        assert_allclose([value, *d_weights], [1.379885, -0.462117, 0.462117, 0], 5e-6)
    for inv_temp in (1e3, inf):
        _, d_weights = run(gradient, [0.5, 0.5, 0], [1.0, 2, 0], inv_temp)
        assert np.isfinite(d_weights).all()
        assert d_weights[2] < -1e30


@pytest.mark.slow_except("6x3", "3000x5-softmin", "60x200-threshold")
@pytest.mark.parametrize("operator", [*OPERATORS, jsm.threshold])
@pytest.mark.parametrize("shape", [(6, 3), (3000, 5), (60, 200)])
def test_bad_input_is_nan_for_its_instance_alone(operator, shape, rng):
    clean = rng.random(shape, np.float32)
    costs, parameter = clean.copy(), np.full(shape[0], 0.1, np.float32)
    costs[0, 1], costs[1, -1], parameter[2], parameter[3] = nan, -inf, -1, nan
    costs[4], costs[4, 0] = inf, nan
    if (
        operator is not jsm.threshold
    ):  # The operators have a limit at −inf, unless a NaN is beside it.
        costs[1, 0] = nan
    result = jax.jit(operator)(costs, parameter)
    assert np.isnan(result[:5]).all()
    assert_allclose(result[5:], operator(clean, 0.1)[5:], 1e-4)
    if operator is jsm.softmin:
        gradient = jax.jit(jax.grad(lambda x, t: operator(x, t).sum()))(costs, parameter)
        assert np.isnan(gradient[:5]).all()
        assert np.isfinite(gradient[5:]).all()


@pytest.mark.parametrize("operator", [*OPERATORS, jsm.threshold])
def test_a_traced_bad_weight_is_nan_for_its_instance_alone(operator):
    weights = jnp.array([[1, -1], [1, nan], [1, inf], [1, 2]])
    result = jax.jit(lambda w: operator(jnp.array([[0.0, 1]] * 4), 0.1, weights=w))(weights)
    assert np.isnan(result[:3]).all()
    assert np.isfinite(result[3]).all()


@pytest.mark.slow_except("eager-bfloat16")
@pytest.mark.parametrize("half", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_computed_in_float32(run, half, rng):
    assert run(jsm.softmin, jnp.zeros(70_000, half), 1.0) == 0
    costs = jnp.asarray(rng.random((20, 300)), half)
    for operator in (jsm.softmin, jsm.gibbs_weights, jsm.log_gibbs_weights):
        expected = operator(costs.astype(jnp.float32), 1e5).astype(half)
        chex.assert_trees_all_equal(run(operator, costs, 1e5), expected, strict=True)
    for operator in (jsm.relaxation_error, jsm.threshold, lambda *x: jsm.calibrate(*x).inv_temp):
        result = run(operator, costs, 0.01)
        assert result.dtype == jnp.float32
        assert_allclose(result, operator(costs.astype(jnp.float32), 0.01), 1e-6)


@pytest.mark.parametrize(
    "costs", [[0, 1], (False, True), np.array([0, 1], ">f4"), np.uint8([0, 1]), jnp.arange(2)]
)
def test_integers_and_lists_become_floats(costs):
    value = jsm.softmin(costs, 1)
    assert value.dtype == jnp.float32
    assert_allclose(value, 0.379885, 5e-6)


def test_unnormalized_edges(run):
    plain = lambda x, t: value_and_grads(x, t, normalize=False)  # noqa: E731
    assert_allclose(run(plain, [1.0, 2], 3.0)[0], -np.logaddexp(-3, -6) / 3, 1e-6)
    value, (d_costs, d_inv_temp) = run(plain, [1.0, 2], 0.0)
    assert (value, *d_costs, d_inv_temp) == (-inf, 0.5, 0.5, 0)
    assert run(plain, [4.0], 0.0)[0] == 4
    masked = jsm.softmin([1, 2, nan], 3, where=[True, True, False], normalize=False)
    assert_allclose(masked, -np.logaddexp(-3, -6) / 3, 1e-6)


def test_log_weights_outlast_the_weights():
    log_weights = jsm.log_gibbs_weights([0, 1, inf, 0], 500, weights=[1, 2, 1, 0])
    assert_allclose(log_weights, [0, np.log(2) - 500, -inf, -inf], 1e-6)


@pytest.mark.slow_except("0", "1-softmin")
@pytest.mark.parametrize("operator", [*OPERATORS, jsm.threshold])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis_with_a_prior_a_mask_and_a_value_for_each_instance(operator, axis, rng):
    costs, where = rng.random((3, 3, 3), np.float32), rng.random((3, 3, 3)) < 0.8
    weights, parameter = np.float32([1, 2, 5]), rng.uniform(0.05, 0.1, (3, 3))
    result = operator(
        *(np.moveaxis(costs, -1, axis), parameter),
        axis=axis,
        weights=weights,
        where=np.moveaxis(where, -1, axis),
    )
    result = np.moveaxis(result, axis, -1) if result.ndim == 3 else result
    for i in np.ndindex(3, 3):
        expected = operator(costs[i], parameter[i], weights=weights * where[i] + 0, where=where[i])
        assert_allclose(result[i], expected, 2e-5)


def test_keepdims():
    chex.assert_shape(jsm.softmin(np.ones((2, 3, 4)), 1, axis=1, keepdims=True), (2, 1, 4))
    chex.assert_shape(jsm.mellowmax(np.ones((2, 3)), 1, axis=0, keepdims=True), (1, 3))


@pytest.mark.parametrize("operator", [*OPERATORS, jsm.threshold])
def test_an_empty_batch(operator):
    assert operator(np.ones((0, 5)), 1.0).size == 0


@pytest.mark.slow_except("4x5")
@pytest.mark.parametrize("operator", [*OPERATORS, jsm.threshold])
@pytest.mark.parametrize("shape", [(4, 5), (50, 300)])
def test_maximize_mirrors_every_sign(operator, shape, rng):
    costs = rng.random(shape, np.float32)
    costs[0, 0], costs[1], costs[2, 0] = inf, inf, -inf
    sign = -1 if operator is jsm.softmin else 1
    assert_allclose(sign * operator(-costs, 0.1, maximize=True), operator(costs, 0.1), 1e-5)
    assert_allclose(jsm.mellowmax(-costs, 0.1), -jsm.softmin(costs, 0.1), 1e-6)


@pytest.mark.optimized
@pytest.mark.slow_except("3x4-False", "3x4-True", "60x200-False")
@pytest.mark.parametrize("has_prior", [False, True])
@pytest.mark.parametrize("shape", [(3, 4), (3000, 5), (60, 200)])
def test_an_overflowed_logit_gives_the_limit(shape, has_prior, rng):
    logits, prior = rng.random(shape, np.float32), np.ones(shape[1], np.float32)
    logits[0, 1], logits[1, :2], logits[1, 2] = inf, inf, -inf
    prior[0] += 2 * has_prior
    options = {"maximize": True, "weights": prior if has_prior else None}

    @jax.jit
    def everything(x, t):
        error, slope = jax.jvp(lambda t: jsm.relaxation_error(x, t, **options), (t,), (1.0,))
        value, backward = jax.vjp(lambda x: jsm.softmin(x, t, **options), x)
        weights = (f(x, t, **options) for f in (jsm.gibbs_weights, jsm.log_gibbs_weights))
        return value, error, slope, *backward(jnp.ones_like(value)), *weights

    value, error, slope, gradient, weights, log_weights = everything(logits, 2.0)
    tied = prior * (logits[:2] == inf)
    assert_array_equal(value[:2], inf)
    assert_allclose(error[:2], np.log(prior.sum() / tied.sum(-1)) / 2, 1e-5)
    assert_allclose(slope[:2], -error[:2] / 2, 1e-4)
    expected = np.concatenate([tied, prior * np.exp(2 * logits[2:])])
    for found in (gradient, weights, np.exp(log_weights)):
        assert_allclose(found, expected / expected.sum(-1, keepdims=True), 2e-5)
    assert_array_equal(everything(logits, 0.0)[0][:2], inf)


def test_an_overflowed_logit_without_the_mean():
    assert jsm.mellowmax([0.5, inf, 2], 1.0, normalize=False) == inf
    assert np.isnan(jsm.coverage([0.5, inf, 2], 1.0, 0.1, maximize=True))


def test_an_empty_axis_has_no_finite_candidate():
    costs = jnp.zeros((0, 3))
    options = {"axis": 0, "weights": np.zeros(0), "where": costs > 0}
    assert_array_equal(jsm.softmin(costs, 1.0, **options), [inf] * 3)
    assert_array_equal(jsm.mellowmax(costs, 1.0, axis=0, normalize=False), [-inf] * 3)
    assert jsm.gibbs_weights(costs, 1.0, **options).shape == (0, 3)
    assert jax.grad(lambda x: jsm.softmin(x, 1.0, axis=0).sum())(costs).shape == (0, 3)
    result = jsm.calibrate(costs, 0.1, **options)
    assert (result.num_instances, result.is_fallback) == (0, True)
