import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from tests import geometries, oracle
from tests.calibrate import sampling
from tests.calibrate.sampling import SIZE, N

TOL = 0.0625


def deploy(costs, scale, **options):
    """Calibrates on all but the last instance, and gives every instance's λ."""
    return jsm.calibrate_scaled(costs[:-1], scale=scale[:-1], **options).inv_temp(scale)


@pytest.mark.slow_except("ess")
@pytest.mark.parametrize(
    ("name", "tol"), [("unnormalized", TOL), ("regret", TOL), ("kl", 0.2), ("ess", 0.7)]
)
def test_even_a_poor_scale_covers_and_no_more_than_it_must(rng, name, tol):
    costs, _ = sampling.trials(rng, np.float32)
    scales = rng.uniform(0.8, 1.25, costs.shape[:2])
    options = {"tol": tol, **sampling.options(name)}
    inv_temps = sampling.each(lambda *x: deploy(*x, **options), costs, scales)
    covered = sampling.meets(name, costs, inv_temps, tol)
    assert covered[:, :-1].sum(-1).min() >= 18
    assert 0.885 <= covered[:, -1].mean() <= 0.915


@pytest.mark.slow_except("float32")
def test_a_good_scale_lowers_the_temperature_needed_for_a_relative_tolerance(rng, dtype):
    costs, sizes = sampling.trials(rng, dtype)
    tol = 0.2 * sampling.values("error", costs, 0)
    scales = np.stack([1 / sizes, np.ones_like(sizes)])
    inv_temps = sampling.each(lambda s: jax.vmap(lambda *x: deploy(*x, rtol=0.2))(costs, s), scales)
    assert inv_temps.dtype == dtype
    for x in inv_temps:
        assert 0.885 <= sampling.meets("error", costs, x, tol)[:, -1].mean() <= 0.915
    assert np.median(inv_temps[0]) < 0.8 * np.median(inv_temps[1])


@pytest.mark.slow
@pytest.mark.optimized
@given(st.integers(0, 2**16), st.sampled_from([0.5, 5.0, 85.0]), st.integers(0, SIZE))
def test_rounding_is_safe_and_the_worst_case_caps(seed, width, n):
    rng = np.random.default_rng(seed)
    costs, scale = geometries.mixed(rng, SIZE, N), np.exp(rng.uniform(-width, width, SIZE))
    roots = np.asarray(jsm.threshold(costs, TOL))
    costs[n:] = np.inf
    result = jsm.calibrate_scaled(costs, TOL, scale=scale)
    inv_temps, rank = np.asarray(result.inv_temp(scale)), jsm.conformal_rank(n, 0.1)
    assert (result.rank, result.num_instances, result.is_fallback) == (rank, n, n < 9)
    assert (inv_temps >= roots)[:n].sum() >= min(rank, n)
    if width < 85:
        factor = np.append(np.sort((roots / scale)[:n]), np.inf)[rank - 1]
        assert_allclose(inv_temps, np.minimum(factor * scale, np.log(N) / TOL), 2e-5)


@pytest.mark.slow_except("error")
@pytest.mark.parametrize("name", ["error", "kl"])
def test_a_ratio_that_overflows_or_underflows_stays_safe(rng, name):
    sizes = np.float32([1e-6, 1e6])[:, None, None]
    costs, scales = geometries.mixed(rng, SIZE + 1, N) * sizes, np.float32([[1e-36], [1e36]])
    tols = np.float32(0.01 * (sizes[:, 0, 0] if name == "error" else np.ones(2)))
    inv_temps = sampling.each(
        lambda c, s, tol: deploy(c, s, tol=tol, criterion=name), costs, scales.repeat(20, 1), tols
    )
    assert sampling.meets(name, costs, inv_temps, tols[:, None])[:, :-1].sum(-1).min() >= 18


def test_confidence_and_sample_weights_choose_the_rank(rng):
    costs, scale = geometries.mixed(rng, SIZE, N), rng.uniform(1, 2, SIZE + 1)
    ratios, weight = oracle.thresholds(costs, TOL) / scale[:-1], 1 + np.arange(SIZE + 1) % 3
    values, layout = sampling.padded(costs)

    def both(values, scale):
        return [
            jsm.calibrate_scaled(values, TOL, 0.25, scale=scale, **layout, **options)
            for options in ({"confidence": 0.95}, {"sample_weight": weight, "test_weight": [3, 99]})
        ]

    scale[-1] = 0  # That of the empty instance.
    confident, shifted = jax.jit(both)(values, scale)
    assert_allclose(confident.factor, np.sort(ratios)[17], 1e-4)
    factor = np.sort(np.repeat(ratios, weight[:-1]))[29]
    assert_allclose(shifted.inv_temp([0.5, 0.5]), [factor / 2, np.log(N + 1) / TOL], 1e-4)
    with pytest.raises(ValueError, match=r"test_weight .* one scale for each"):
        shifted.inv_temp([1, 2, 3])
    scale[0] = 0
    assert all(np.isnan(x.inv_temp(1)).all() for x in jax.jit(both)(values, scale))


def test_a_budget_falls_back_to_zero_and_is_infinite_if_out_of_reach():
    def one(tol, alpha, scale):
        result = jsm.calibrate_scaled(np.eye(2), tol, alpha, scale=[1, 2], criterion="kl")
        return result.inv_temp(scale)

    got = sampling.each(one, *np.array([[0.1, 0.1, 3], [9, 0.4, 3], [0.1, 0.4, -3]]).T)
    assert_array_equal(got, [0, np.inf, np.nan])


def test_derivatives_match_differences(rng, float64):
    point = geometries.mixed(rng, SIZE, N, np.float64), rng.uniform(1, 2, SIZE), TOL, 0.5
    direction = [rng.normal(size=np.shape(x)) for x in point]

    def along(t):
        costs, scale, tol, new = (x + t * d for x, d in zip(point, direction, strict=True))
        return jsm.calibrate_scaled(costs, tol, scale=scale).inv_temp(new)

    both, step = jax.jit(jax.value_and_grad(along)), 1e-7
    assert_allclose(both(0.0)[1], (both(step)[0] - both(-step)[0]) / (2 * step), 1e-6)


@pytest.mark.parametrize("scale", [0, [1, -1], np.inf, np.nan, 1e-60, [1, 2, 3]])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(ValueError, match=r"scale (must be positive|has shape)"):
        jsm.calibrate_scaled(np.eye(2), TOL, scale=scale)
