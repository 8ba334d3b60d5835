import functools
import itertools

import jax
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import bounds
from tests import geometries
from tests.oracle import Instance, exact
from tests.priors import PRIOR, check_gradients, priors

INF, NAN = np.inf, np.nan
N = 6
LOWER = ["near_optimal_lower", "gap_lower"]
UPPER = ["worst_case", "near_optimal", "best_near_optimal", "gap_upper", "cost_range", "asymptote"]


def evaluate(costs, inv_temp, epsilon, **options):
    plain = ["worst_case", "best_near_optimal", "cost_range", "asymptote", "asymptote_remainder"]
    lower, upper = bounds.top_two_gap(costs, inv_temp, **options)
    return {name: getattr(bounds, name)(costs, inv_temp, **options) for name in plain} | {
        "near_optimal": bounds.near_optimal(costs, inv_temp, epsilon, **options),
        "near_optimal_lower": bounds.near_optimal_lower(costs, inv_temp, epsilon, **options),
        "gap_lower": lower,
        "gap_upper": upper,
    }


jitted = jax.jit(evaluate, static_argnames=("axis", "maximize"))


def expected(costs, inv_temp, epsilon, weights=None):
    instance, rate, epsilon = Instance(costs, weights), exact(inv_temp), exact(epsilon)
    levels = [(c - instance.min, w) for c, w in instance.groups]

    def mass(limit):
        return mp.fsum(w for d, w in levels if d <= limit and d < mp.inf)

    def two_point(share, rest, level):
        return -mp.log(share + rest * mp.exp(-rate * level)) / rate

    def near(limit):
        return limit - mp.log(mass(limit)) / rate

    best, gap = mass(0), min([d for d, _ in levels if d > 0] + [mp.inf])
    rarest = min(exact(w) for _, w in instance.pairs if w > 0) / instance.total
    values = {
        "worst_case": -mp.log(rarest) / rate,
        "near_optimal": near(epsilon),
        "near_optimal_lower": two_point(mass(epsilon), 1 - mass(epsilon), epsilon),
        "best_near_optimal": min(near(d) for d, _ in levels),
        "gap_lower": two_point(best, 1 - best, gap),
        "gap_upper": two_point(best, mass(gap) - best, gap),
        "cost_range": two_point(best, 1 - best, max(d for d, _ in levels)),
        "asymptote": near(0),
        "asymptote_remainder": (1 - best) / best * mp.exp(-rate * gap) / rate,
    }
    return {name: float(value) for name, value in values.items()}


@pytest.mark.slow_except("float32")
@pytest.mark.optimized
def test_each_formula_is_accurate_and_brackets_the_error(rng, dtype):
    rtol, atol = (2e-5, 1e-30) if dtype is np.float32 else (1e-12, 1e-100)
    for weights, offset in itertools.product(priors(rng, dtype), (0, 1e4)):
        costs = geometries.rows(rng, N, dtype, offset)
        for inv_temp in dtype([1e-12, 1e-6, 1e-2, 1, 7, 30, 1e3, 1e20]):
            got = jax.device_get(jitted(costs, inv_temp, dtype(0.5), weights=weights))
            for i, row in enumerate(costs):
                for name, value in expected(row, inv_temp, 0.5, weights).items():
                    assert got[name].dtype == dtype
                    assert_allclose(got[name][i], value, rtol, atol, err_msg=f"{name} {inv_temp}")
                error = Instance(row, weights).error(inv_temp)
                assert all(exact(got[name][i]) <= error for name in LOWER)
                assert all(exact(got[name][i]) >= error for name in UPPER)


@pytest.mark.optimized
def test_a_batch_large_enough_for_the_vector_library(rng):
    rows, costs = geometries.with_special_rows(rng, 70)
    for inv_temp in np.float32([1e-6, 7, 1e3]):
        got = jax.device_get(jitted(costs, inv_temp, 0.5))
        for i, row in enumerate(rows):
            for name, value in expected(row, inv_temp, 0.5).items():
                assert_allclose(got[name][i], value, 2e-5, 1e-30, err_msg=f"{name} {inv_temp}")
                assert_array_equal(got[name][-3:], [0, NAN, NAN], err_msg=name)


# Coarse steps make ties common.
cost = st.integers(-8, 8).map(float) | st.integers(-640, 640).map(lambda x: x / 64) | st.just(INF)
costs = arrays(np.float32, (N, N), elements=cost, fill=st.nothing())
weights = arrays(np.float32, N, elements=st.floats(2.0**-20, 8, width=32) | st.just(0)).filter(any)
positive = st.floats(-12, 12).map(lambda x: np.float32(2.0**x))
limits = st.sampled_from(np.float32([0, INF]).tolist()).map(np.float32)


@pytest.mark.optimized
@given(costs, weights | st.none(), positive | limits, positive | limits)
def test_the_bounds_bracket_the_computed_error(costs, weights, inv_temp, epsilon):
    got = jax.device_get(jitted(costs, inv_temp, epsilon, weights=weights))
    error = np.asarray(jsm.relaxation_error(costs, inv_temp, weights=weights))
    for name in LOWER:
        assert (got[name] <= error).all(), name
    for name in UPPER:
        assert (error <= got[name]).all(), name
    for name in ("near_optimal", "asymptote", "worst_case"):
        assert (got["best_near_optimal"] <= got[name] * (1 + 1e-6)).all(), name
    assert (got["asymptote"] * (1 - 1e-5) <= error + got["asymptote_remainder"]).all()


@given(costs, weights, positive, st.floats(0, 1.5))
def test_the_inv_temp_bounds_meet_the_tolerance(costs, weights, tol, share):
    least = jsm.threshold(costs, tol, weights=weights)
    for inv_temp in (
        bounds.worst_case_inv_temp(costs, tol, weights=weights),
        bounds.near_optimal_inv_temp(costs, tol, share * tol, weights=weights),
    ):
        assert (jsm.relaxation_error(costs, inv_temp, weights=weights) <= tol).all()
        assert (least <= inv_temp * (1 + 1e-5)).all()


def test_the_inv_temp_bounds_have_their_formulas(dtype):
    costs, weights = dtype([[0, 0.25, 3, -1], [0, 0, 0, -1], [INF, INF, INF, -1]]), [2, 1, 5, 0]
    rtol = 1e-4 if dtype is np.float32 else 1e-12
    worst = bounds.worst_case_inv_temp(costs, [1, 2, 1], weights=weights)
    assert_allclose(worst, [np.log(8), np.log(8) / 2, 0], rtol)
    near = functools.partial(bounds.near_optimal_inv_temp, costs, 1, weights=weights)
    assert_allclose(near(0.5), [np.log(8 / 3) / 0.5, 0, 0], rtol)
    assert_array_equal(near(1), [INF, INF, 0])


def test_proposition_10_as_printed(rng):
    costs = np.float32(rng.normal(size=(N, N)))
    costs[3:, :2] = -5  # Ties, where the printed bounds are looser.
    decay = np.exp(-2.0 * np.diff(np.sort(np.float64(costs)))[:, 0])
    lower, upper = np.log(N / (1 + (N - 1) * decay)) / 2, np.log(N / (1 + decay)) / 2
    got = bounds.top_two_gap(costs, 2)
    assert_allclose(np.array(got)[:, :3], [lower[:3], upper[:3]], 1e-5)
    assert (lower[3:] < got.lower[3:]).all()
    assert (got.upper[3:] <= upper[3:] * (1 + 1e-5)).all()


def test_the_best_epsilon_on_long_rows(rng):
    costs = geometries.mixed(rng, 4, 5000)
    levels = np.sort(np.float64(costs - costs.min(-1, keepdims=True)))
    tried = levels + np.log(5000 / np.arange(1, 5001)) / 20
    assert_allclose(bounds.best_near_optimal(costs, 20), tried.min(-1), 1e-5)
    assert_allclose(bounds.best_epsilon(costs, 20), levels[range(4), tried.argmin(-1)], 1e-6)


AWKWARD = np.float32(
    [
        [3, 1, 1.25, 0, NAN, 2],
        [1, 1, INF, 0, NAN, 4],
        [INF, 2, INF, 0, NAN, INF],
        [1, 1, 1, 0, NAN, 1],
        [INF, INF, INF, 0, NAN, INF],
        [0, NAN, 1, 1, 1, 1],
        [0, -INF, 1, 1, 1, 1],
    ]
)
WHERE = np.arange(N) != 4


def test_masks_zero_weights_and_special_instances_when_maximising_along_axis_0():
    options = {"axis": 0, "weights": PRIOR, "where": WHERE[:, None], "maximize": True}
    got, hard, flat, bad = (jitted(-AWKWARD.T, x, 0.5, **options) for x in (1.5, INF, 0.0, -1.0))
    for i in range(4):
        for name, value in expected(AWKWARD[i, WHERE], 1.5, 0.5, PRIOR[WHERE]).items():
            assert_allclose(got[name][i], value, 1e-5, 1e-12, err_msg=name)
    for name in got:
        for result in (got, hard, flat):
            assert_array_equal(result[name][4:], [0, NAN, NAN], err_msg=name)
        assert_allclose(hard[name][:4], 0.5 if name == "near_optimal" else 0, 1e-5, err_msg=name)
        assert np.isnan(bad[name]).all()
    assert_allclose(flat["best_near_optimal"][:4], [2, INF, INF, 0], 1e-5)
    assert_allclose(flat["gap_lower"][:4], [0.2, 2.1, INF, 0], 1e-5)
    for name, values in jitted(-AWKWARD.T, 1.5, -1.0, **options).items():
        assert np.isnan(values[0]) == name.startswith("near_optimal")


@pytest.mark.slow
def test_gradients(rng):
    def oracle(costs, inv_temp, weights):
        return expected(costs, inv_temp, 0.5, weights)

    check_gradients(rng, functools.partial(evaluate, epsilon=0.5), oracle, AWKWARD[:5], WHERE)


def test_wider_gaps_mean_larger_errors_and_thresholds():
    """The paper says the opposite, which is true of the unnormalised form."""
    costs = np.outer([0.01, 0.1, 1], np.arange(20) > 0)
    assert_allclose(bounds.top_two_gap(costs, 10), [[0.009, 0.092, 0.299]] * 2, atol=1e-3)
    assert_allclose(jsm.threshold(costs, 0.06), [0, 47.4, 49.93], atol=0.05)
    assert_allclose(jsm.threshold(costs, 0.06, normalize=False), [43.2, 20.6, 4.2], atol=0.05)


def test_bad_arguments():
    with pytest.raises(ValueError, match="epsilon must be at least 0"):
        bounds.near_optimal([0, 1], 1, -1)
    with pytest.raises(ValueError, match="tol must be positive"):
        bounds.worst_case_inv_temp([0, 1], 0)
