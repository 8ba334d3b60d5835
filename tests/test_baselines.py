import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import baselines
from tests import geometries, oracle

INF, NAN = np.inf, np.nan
SIZE, N, TOL = 59, 6, 0.0625
RANK = 54
GRID = np.arange(0.5, 32, 0.25)
GROUPS = np.arange(SIZE) % 2
WORST = np.log(N) / TOL


def first_on_grid(meets):
    return min((x for x in GRID if meets(x)), default=INF)


def quantile(costs, inv_temp, rank=RANK):
    return np.sort(oracle.errors(costs, inv_temp))[rank - 1]


def rules(costs, tol, grid=GRID, groups=GROUPS, **options):
    fixed = functools.partial(baselines.global_fixed, groups=groups, num_groups=2, **options)
    return {
        "mean_risk": baselines.mean_risk(costs, tol, **options),
        "mean_risk_grid": baselines.mean_risk(costs, tol, grid=grid, **options),
        "global_fixed": fixed(costs, tol),
        "global_fixed_grid": fixed(costs, tol, grid=grid),
        "grid_conformal": baselines.grid_conformal(costs, tol, grid=grid, **options),
        "curve": baselines.calibration_curve(costs, grid, **options),
    }


jitted = jax.jit(rules, static_argnames=("axis", "maximize"))


@pytest.mark.slow_except("float32")
def test_each_rule_against_its_definition(rng, dtype):
    costs = geometries.mixed(rng, SIZE, N, dtype)
    grid = rng.permutation(GRID)
    got = (rules if dtype is np.float32 else jitted)(costs, TOL, grid)
    rtol = 1e-4 if dtype is np.float32 else 1e-12
    assert all(x.dtype == dtype for x in got.values())
    assert TOL * (1 - rtol) <= oracle.errors(costs, got["mean_risk"]).mean() <= TOL
    assert got["mean_risk_grid"] == first_on_grid(lambda x: oracle.errors(costs, x).mean() <= TOL)
    assert got["grid_conformal"] == first_on_grid(lambda x: quantile(costs, x) <= TOL)
    groups = [(costs[GROUPS == 0], 28), (costs[GROUPS == 1], 27)]
    roots = [np.sort(oracle.thresholds(rows, TOL))[k - 1] for rows, k in groups]
    assert np.mean(roots) <= got["global_fixed"] <= np.mean(roots) * (1 + rtol)
    assert got["global_fixed_grid"] == np.mean([GRID[np.searchsorted(GRID, x)] for x in roots])
    assert_allclose(got["curve"], [quantile(costs, x) for x in grid], rtol / 10)
    assert WORST <= baselines.worst_case(costs, TOL) <= WORST * (1 + rtol)


@given(st.integers(0, 2**16), st.floats(0.03, 2), st.integers(1, 99))
def test_lemmas_2_and_3(seed, tol, percent):
    costs, alpha = geometries.mixed(np.random.default_rng(seed), SIZE, N), percent / 100
    curve = np.asarray(baselines.calibration_curve(costs, GRID, alpha))
    assert (np.diff(curve) <= 0).all()
    searched = baselines.grid_conformal(costs, tol, alpha, grid=GRID)
    assert searched == min(GRID[curve <= tol], default=INF)
    order_statistic = float(jsm.calibrate(costs, tol, alpha).inv_temp)
    assert searched == first_on_grid(lambda x: x >= order_statistic)


@given(st.integers(0, 2**16), st.floats(-8, 0.5), st.booleans())
def test_the_exact_mean_risk_is_on_the_safe_side(seed, log_share, isolated):
    draw = geometries.isolated if isolated else geometries.mixed
    costs = draw(np.random.default_rng(seed), SIZE, N)
    at_zero = np.mean(np.float64(costs) - costs.min(-1, keepdims=True))
    tol = np.float32(at_zero * np.exp(log_share))
    inv_temp = baselines.mean_risk(costs, tol)
    if inv_temp == 0:
        assert at_zero <= tol
    else:
        assert at_zero >= tol * (1 - 1e-4)
        assert tol * (1 - 1e-4) <= oracle.errors(costs, inv_temp).mean() <= tol
    assert jsm.relaxation_error(costs, inv_temp).mean() <= tol


def test_the_mean_risk_of_many_instances(rng):
    costs = geometries.isolated(rng, 300_000, 3)
    assert TOL * (1 - 1e-4) <= oracle.errors(costs, baselines.mean_risk(costs, TOL)).mean() <= TOL


def test_a_grid_that_stops_short_gives_infinity(rng):
    got = rules(geometries.isolated(rng, SIZE, N), TOL, GRID / 100)
    assert got["mean_risk_grid"] == got["global_fixed_grid"] == got["grid_conformal"] == INF


def test_too_few_instances_fall_back_to_the_worst_case(rng):
    costs = geometries.mixed(rng, SIZE, N)
    costs[8:] = INF
    got, rounded = rules(costs, TOL), GRID[np.searchsorted(GRID, WORST)]
    assert got["grid_conformal"] == got["global_fixed_grid"] == rounded
    assert_allclose(got["global_fixed"], WORST, 1e-4)
    assert_allclose(got["curve"], np.log(N) / GRID, 1e-4)
    assert_allclose(oracle.errors(costs[:8], got["mean_risk"]).mean(), TOL, 1e-4)
    got = rules(np.full_like(costs, INF), TOL)
    assert_allclose([got["mean_risk"], got["mean_risk_grid"]], [WORST, rounded], 1e-4)


def test_weights_masks_and_padding_when_maximising_along_axis_0(rng):
    costs = geometries.mixed(rng, SIZE, N)
    costs[:, 1] = costs[:, 0]
    # Weight 2 stands for the repeated candidate. A zero weight, a NaN and an instance are padding.
    padded = np.pad(costs[:, 1:], ((0, 1), (0, 2)), constant_values=-9)
    where = np.ones(padded.shape, bool)
    where[:, -1] = where[-1] = False
    padded[~where] = NAN
    got = jitted(
        -padded.T.reshape(-1, 6, 10),
        np.full(10, TOL),
        groups=np.append(GROUPS, 0).reshape(6, 10),
        axis=0,
        weights=np.array([2, 1, 1, 1, 1, 0, 1]),
        where=where.T.reshape(-1, 6, 10),
        maximize=True,
    )
    for name, value in rules(costs, TOL).items():
        assert_allclose(got[name], value, 1e-5, err_msg=name)


def test_the_worst_case_reads_only_a_shared_prior():
    costs = np.zeros((2, 3))
    assert_allclose(baselines.worst_case(costs, 0.5, weights=[1, 0, 7]), 2 * np.log(8), 1e-4)
    assert baselines.worst_case(costs, 0.5, weights=[[1, 2, 3], [3, 2, 1]]) == INF


@pytest.mark.slow
def test_implicit_derivatives_match_differences(rng, float64):
    def f(costs, tol):
        got = rules(costs, tol)
        values = jnp.stack([got["mean_risk"], got["global_fixed"], got["curve"][9]])
        return values, values

    costs, direction = geometries.mixed(rng, SIZE, N, np.float64), rng.normal(size=(SIZE, N))
    jacobian, step = jax.jit(jax.jacrev(f, (0, 1), has_aux=True)), 1e-7
    (by_cost, by_tol), _ = jacobian(costs, TOL)
    after, before = (jacobian(costs + x * direction, TOL + x)[1] for x in (step, -step))
    assert_allclose((by_cost * direction).sum((1, 2)) + by_tol, (after - before) / (2 * step), 1e-5)


def test_the_curve_needs_no_memory_for_each_grid_value():
    def scratch(size):
        gradient = jax.value_and_grad(lambda *x: baselines.calibration_curve(*x).sum())
        shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((200, 16), (size,))]
        return jax.jit(gradient).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert scratch(4000) < 4000 * 200  # Under one byte for each grid value and instance.


def test_bad_costs_raise_and_traced_nonsense_gives_nan(rng):
    costs = geometries.mixed(rng, SIZE, N)
    spoiled = costs.copy()
    spoiled[7, 2] = NAN
    for call in (
        lambda: baselines.mean_risk(spoiled, TOL),
        lambda: baselines.grid_conformal(spoiled, TOL, grid=GRID),
        lambda: baselines.global_fixed(spoiled, TOL, groups=GROUPS, num_groups=2),
        lambda: baselines.calibration_curve(spoiled, GRID),
    ):
        with pytest.raises(ValueError, match="instance 7, candidate 2"):
            call()

    def nans(*arguments):
        return {name for name, x in jitted(*arguments).items() if np.isnan(x).all()}

    everything = set(rules(costs, TOL))
    assert nans(costs, TOL, GRID, GROUPS) == set()
    assert nans(spoiled, TOL, GRID, GROUPS) == everything
    assert nans(costs, -TOL, GRID, GROUPS) == everything - {"curve"}
    assert nans(costs, TOL, -GRID, GROUPS) == everything - {"mean_risk", "global_fixed"}
    assert nans(costs, TOL, GRID, GROUPS + 1) == {"global_fixed", "global_fixed_grid"}


def test_the_curve_at_its_limits(rng):
    costs = geometries.mixed(rng, SIZE, N)
    curve = baselines.calibration_curve(costs, np.resize([0, INF], len(GRID)))
    assert_allclose(curve[0], np.sort(costs.mean(-1) - costs.min(-1))[RANK - 1], 1e-5)
    assert_array_equal(curve[1], 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"grid": []}, ValueError, "grid must be a 1-D array"),
        ({"grid": [[1, 2]]}, ValueError, "grid must be a 1-D array"),
        ({"grid": [1, -2]}, ValueError, "grid must be at least 0"),
        ({"groups": [0, 2]}, ValueError, "groups must be from 0"),
        ({"groups": [0.0, 1.0]}, TypeError, "groups must hold integers"),
        ({"groups": [0, 1, 1]}, ValueError, "groups has shape"),
        ({"num_groups": 0}, ValueError, "num_groups must be at least 1"),
        ({"num_groups": 2.0}, TypeError, "num_groups must be a static"),
        ({"alpha": 90}, ValueError, "alpha must lie"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        baselines.global_fixed(np.eye(2), TOL, **{"groups": [0, 1], "num_groups": 2} | options)
