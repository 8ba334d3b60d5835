import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_array_equal

import jsoftmin as jsm


def rank(n, alpha):
    return math.ceil((1 - Fraction(alpha)) * (n + 1))


@pytest.mark.parametrize(
    ("n", "alpha", "k"), [(149, 0.18, 123), (9, 0.3, 7), (9, 0.1, 9), (0, 0.5, 1)]
)
def test_rank_rounding(run, n, alpha, k):
    assert jsm.conformal_rank(n, alpha) == k
    assert type(jsm.conformal_rank(n, alpha)) is int
    for typed in (alpha, np.float32(alpha), jnp.float32(alpha), Fraction(str(alpha))):
        assert run(lambda n, typed=typed: jsm.conformal_rank(n, typed), n) == k


def test_rank_is_exact_for_every_percentage_even_when_traced(dtype):
    sizes = np.concatenate([np.arange(300), [2**24 + 1, 10**9 - 1, 2**31 - 2]]).astype(np.int32)
    for percent in range(1, 100):
        expected = np.array([rank(int(n), Fraction(percent, 100)) for n in sizes])
        assert_array_equal(jsm.conformal_rank(sizes, percent / 100), expected)
        for alpha in (dtype(percent / 100), 1 - dtype((100 - percent) / 100)):
            assert_array_equal(jsm.conformal_rank(sizes, alpha), expected)
            assert_array_equal(jax.jit(jsm.conformal_rank)(sizes, alpha), expected)


@pytest.mark.parametrize("alpha", ["3e-7", "0.000125", "0.123456", "0.999", "1/3", "2/7"])
def test_a_traced_rank_is_exact_for_short_decimals_and_else_safe(alpha, dtype):
    sizes = np.concatenate([np.arange(300), [10**7 - 1, 10**9 - 1, 2**31 - 2]]).astype(np.int32)
    found = jax.jit(jsm.conformal_rank)(sizes, dtype(Fraction(alpha)))
    excess = found - np.array([rank(int(n), alpha) for n in sizes])
    assert (excess >= 0).all()
    assert (excess[:300] <= 1).all() if "/" in alpha else not excess.any()


def test_an_array_of_levels(run):
    scores, alphas = np.arange(1.0, 20), np.array([0.5, 0.2, 0.1])
    assert_array_equal(run(jsm.conformal_quantile, scores, alphas), [10, 16, 18])
    assert_array_equal(jax.vmap(jsm.conformal_quantile, (None, 0))(scores, alphas), [10, 16, 18])
    assert_array_equal(jsm.conformal_rank(np.array([9, 19]), alphas), [[5, 10], [8, 16], [9, 18]])
    assert_array_equal(jsm.smooth_quantile(scores, alphas, bandwidth=0), [10, 16, 18])
    assert jsm.conformal_quantile(scores[:9], 1 - 0.9) == 9

    costs, alphas = np.stack([0 * scores, scores / 50], 1), [0.2, 0.1, 0.01]
    expected = [*jsm.threshold(costs, 0.1)[np.array([15, 17])], np.log(2) / 0.1]
    for calibrate in (jsm.calibrate, jsm.calibrate_batches):
        result = calibrate(costs, 0.1, alphas)
        np.testing.assert_allclose(result.inv_temp, expected, 1e-4)
        assert result.is_fallback.tolist() == [False, False, True]


@given(st.integers(0, 2**31 - 2), st.floats(0, 1, exclude_min=True, exclude_max=True))
def test_rank_is_exact_for_any_decimal(n, alpha):
    assert jsm.conformal_rank(jnp.int32(n), alpha) == rank(n, repr(alpha))


def test_rank_off_by_one_and_too_few_scores(run):
    assert run(lambda x: jsm.conformal_quantile(x, 0.1), np.arange(1, 20)) == 18
    assert run(lambda x: jsm.conformal_quantile(x, 0.1), np.arange(1, 9)) == inf
    assert jsm.conformal_quantile([], 0.1) == inf


@given(
    st.lists(st.floats(allow_nan=False, allow_subnormal=False, width=32), min_size=12, max_size=12),
    st.lists(st.booleans(), min_size=12, max_size=12),
    st.integers(1, 99),
)
def test_quantile_is_the_sorted_score(scores, mask, percent):
    kept = [*sorted(x for x, keep in zip(scores, mask, strict=True) if keep), inf]
    hidden = np.where(mask, scores, nan).reshape(3, 4)
    result = jsm.conformal_quantile(hidden, percent / 100, where=np.reshape(mask, (3, 4)))
    assert result == kept[rank(len(kept) - 1, Fraction(percent, 100)) - 1]


def test_quantile_of_many_scores(dtype, rng):
    scores = rng.normal(size=100_003).astype(dtype)
    assert jsm.conformal_quantile(scores, 0.7) == np.sort(scores)[rank(len(scores), "0.7") - 1]


def test_nan_is_never_sorted_away(run):
    assert np.isnan(run(jsm.conformal_quantile, [*range(30), nan], 0.5))


@pytest.mark.parametrize("alpha", [0.0, 1.0, -0.5, nan])
def test_traced_nonsense(alpha):
    assert np.isnan(jax.jit(jsm.conformal_quantile)(jnp.arange(30.0), alpha))
    assert np.isnan(jax.jit(jsm.calibrate)(jnp.ones((30, 2)), 0.1, alpha).inv_temp)
    assert jax.jit(jsm.conformal_rank)(30, alpha) == 31


def test_the_gradient_goes_to_one_selected_score():
    gradient = jax.grad(jsm.conformal_quantile)(jnp.array([5.0, 2, 9, 5, 1]), 0.5)
    assert_array_equal(gradient, [1, 0, 0, 0, 0])
