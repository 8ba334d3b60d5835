import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jsoftmin as jsm

SIZE = 256


def by_sorting(scores, alpha, bandwidth=None):
    """The value and the gradient."""
    n, order = len(scores), np.argsort(scores)
    rank = math.ceil((1 - Fraction(str(alpha))) * (n + 1))
    ordered, gradient = np.append(scores[order].astype(np.float64), np.inf), np.zeros(n)
    if np.isinf(ordered[rank - 1]):
        return ordered[rank - 1], gradient
    to_end = min(rank - 1, n - rank)
    reach = int(min(to_end / 2, to_end**0.8)) if bandwidth is None else round(bandwidth * n)
    reach = min(reach, to_end)
    while np.isinf(window := ordered[rank - 1 - reach : rank + reach]).any():
        reach -= 1
    for score in window:
        gradient += (scores == score) / np.sum(scores == score) / len(window)
    return math.fsum(window) / len(window), gradient


def evaluate(scores, alpha, bandwidth=None):
    """The value and the gradient, padded with masked NaN to one shape."""
    padded = np.append(scores, np.full(SIZE - len(scores), np.nan, scores.dtype))
    value, gradient = jax.value_and_grad(jsm.smooth_quantile)(
        padded, alpha, where=np.arange(SIZE) < len(scores), bandwidth=bandwidth
    )
    assert value.dtype == scores.dtype
    assert not np.asarray(gradient)[len(scores) :].any()
    return value, np.asarray(gradient)[: len(scores)]


def check(scores, alpha, bandwidth=None):
    value, gradient = evaluate(scores, alpha, bandwidth)
    expected, slopes = by_sorting(scores, alpha, bandwidth)
    eps = np.finfo(scores.dtype).eps
    size = np.abs(scores[slopes > 0]).max(initial=0)
    np.testing.assert_allclose(value, expected, rtol=0, atol=4 * eps * size)
    np.testing.assert_allclose(gradient, slopes, rtol=20 * eps)


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("bandwidth", [None, 0, 0.03, 1])
def test_matches_a_sort(dtype, rng, bandwidth):
    normal = rng.normal(size=SIZE)
    samples = [
        normal,
        normal + 1e5,
        np.round(2 * normal),
        np.maximum(normal - 1.25, 0),
        np.where(normal > 1.4, np.inf, normal),
        np.where(normal < -0.1, -np.inf, normal),
        np.where(normal > 0, 0.0, -0.0),
        np.sign(normal) * 3e38,
        *(normal[:n] for n in (0, 1, 8, 9, 19, 32)),
    ]
    for scores in samples:
        for alpha in (0.1, 0.5, 0.93):
            check(scores.astype(dtype), alpha, bandwidth)


@given(
    st.lists(st.integers(-3, 3) | st.sampled_from([np.inf, -np.inf, 0.5, 1e9]), max_size=40),
    st.integers(1, 99),
    st.sampled_from([None, 0.125, 0.5]),
)
def test_matches_a_sort_with_any_ties(scores, percent, bandwidth):
    check(np.array(scores, np.float32), percent / 100, bandwidth)


def test_follows_shift_and_units_and_ignores_outliers(rng):
    scores = rng.exponential(size=SIZE).astype(np.float32)
    value, gradient = evaluate(scores, 0.1)
    assert np.count_nonzero(gradient) == 25
    for scale, shift in [(1e-30, 0), (100, -7), (1e30, 0)]:
        moved, slopes = evaluate(scale * scores + shift, 0.1)
        np.testing.assert_allclose(moved, scale * value + shift, rtol=1e-6)
        np.testing.assert_array_equal(slopes, gradient)
    scores[np.argsort(scores)[-12:]] = 1e30
    assert evaluate(scores, 0.1)[0] == value


def test_no_bandwidth_is_the_conformal_quantile(rng):
    scores = rng.normal(size=SIZE).astype(np.float32)
    assert evaluate(scores, 0.1, 0)[0] == np.sort(scores)[jsm.conformal_rank(SIZE, 0.1) - 1]


def test_derivatives_match_finite_differences(float64, rng):
    base, point, step = rng.normal(size=(64, 3)), rng.normal(size=3), 1e-6 * np.eye(3)

    def f(x):
        return jsm.smooth_quantile(jnp.exp(base @ x), 0.2) ** 2

    def differences(g):
        return np.array([(g(point + h) - g(point - h)) / 2e-6 for h in step])

    gradient = jax.jit(jax.grad(f))
    np.testing.assert_allclose(gradient(point), differences(jax.jit(f)), rtol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(f))(point), gradient(point), rtol=1e-12)
    np.testing.assert_allclose(jax.jit(jax.hessian(f))(point), differences(gradient), rtol=1e-6)


def test_nan_is_never_sorted_away(rng):
    scores = rng.normal(size=SIZE).astype(np.float32)
    traced = jax.jit(lambda alpha, share: jsm.smooth_quantile(scores, alpha, bandwidth=share))
    np.testing.assert_allclose(traced(0.1, 0.03), by_sorting(scores, 0.1, 0.03)[0], rtol=1e-6)
    for arguments in [(1.5, 0.1), (0.1, -0.1), (0.1, 2.0), (0.1, np.nan)]:
        assert np.isnan(traced(*arguments))
    scores[3] = np.nan
    for sample in (scores, scores[:5]):
        value, gradient = evaluate(sample, 0.1)
        assert np.isnan(value)
        assert not gradient.any()


def test_half_precision_and_an_empty_sample():
    result = jsm.smooth_quantile(jnp.arange(99, dtype=jnp.bfloat16).reshape(9, 11), 0.1)
    assert (result.dtype, result) == (jnp.bfloat16, 89)
    assert jsm.smooth_quantile([], 0.1) == np.inf


@pytest.mark.slow_except("explicit", "shard_map")
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "vmap"])
def test_pools_over_devices(rng, how):
    scores = np.sort(np.round(rng.normal(size=SIZE), 1)).astype(np.float32).reshape(2, -1)
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu"))

    def pooled(x):
        return jsm.smooth_quantile(x, 0.5, axis_name="data")

    f = {
        "shard_map": jax.shard_map(pooled, mesh=mesh, in_specs=P("data"), out_specs=P()),
        "vmap": lambda x: jax.vmap(pooled, axis_name="data", out_axes=None)(x),
    }.get(how, lambda x: jsm.smooth_quantile(x, 0.5))
    sharded = jax.device_put(scores, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(f)).lower(sharded).compile()
        value, gradient = compiled(sharded)
    expected, slopes = by_sorting(scores.ravel(), 0.5)
    np.testing.assert_allclose(value, expected, atol=1e-7)
    np.testing.assert_allclose(np.ravel(gradient), slopes, rtol=1e-6)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bandwidth": -0.1}, "bandwidth must be a share of the ranks.*-0.1"),
        ({"bandwidth": 12}, "bandwidth must be a share of the ranks.*12"),
        ({"bandwidth": [0.1]}, "bandwidth must be a scalar"),
        ({"alpha": 90}, "alpha must lie"),
        ({"where": [True] * 3}, "where has shape"),
    ],
)
def test_refuses_nonsense(arguments, message):
    with pytest.raises(ValueError, match=message):
        jsm.smooth_quantile([1.0, 2.0], **{"alpha": 0.1} | arguments)
