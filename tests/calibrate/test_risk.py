import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jsoftmin as jsm
from tests import geometries, oracle
from tests.calibrate import sampling
from tests.calibrate.sampling import SIZE, N

TOL = 0.0625


def padded_mean(name, costs, inv_temp, nats=None):
    """The mean of the sample's values and the envelope."""
    inv_temp = np.float64(inv_temp)
    total = sampling.values(name, costs, inv_temp[..., None]).sum(-1)
    return (total + (nats or np.log(N)) / inv_temp) / (costs.shape[-2] + 1)


@pytest.mark.slow_except("float32-error")
@pytest.mark.parametrize("name", ["error", "unnormalized", "regret"])
def test_the_expected_value_is_within_tol_and_short_by_no_more_than_the_envelope(rng, dtype, name):
    costs, _ = sampling.trials(rng, dtype, 1000)
    calibrate = functools.partial(jsm.calibrate_risk, tol=TOL, **sampling.options(name))
    inv_temps = sampling.each(calibrate, costs[:, :-1])
    assert inv_temps.dtype == dtype
    used = padded_mean(name, costs[:, :-1], inv_temps) / TOL
    assert 1 - (1e-4 if dtype is np.float32 else 1e-12) <= used.min() <= used.max() <= 1
    fresh = sampling.trials(rng, dtype, 10_000)[0].reshape(1000, -1, N)
    risk = sampling.values(name, fresh, inv_temps[:, None]).mean()
    assert TOL - np.mean(np.log(N) / inv_temps) / (SIZE + 1) <= risk <= TOL


@given(st.integers(0, 2**16), st.floats(-8, 3), st.integers(0, SIZE), st.booleans())
def test_any_sample_size_lies_between_the_envelopes_own_roots(seed, log_tol, n, isolated):
    draw = geometries.isolated if isolated else geometries.mixed
    costs, tol = draw(np.random.default_rng(seed), SIZE, N), np.float32(np.exp(log_tol))
    costs[n:] = np.inf
    inv_temp, worst = float(jsm.calibrate_risk(costs, tol)), np.log(N) / tol
    assert worst / (n + 1) <= inv_temp <= worst * (1 + 2e-5)
    assert tol * (1 - 1e-4) <= padded_mean("error", costs[:n], inv_temp) <= tol


def test_a_prior_masks_and_derivatives(rng, float64):
    costs = geometries.mixed(rng, SIZE, N, np.float64)
    values, layout = sampling.padded(costs)
    point = values, TOL, np.array([2.0, 3, 4, 5, 1])
    direction = rng.normal(size=values.shape), 0.3, rng.normal(size=N + 1)

    def along(t):
        values, tol, weights = (x + t * d for x, d in zip(point, direction, strict=True))
        return jsm.calibrate_risk(values, tol, weights=weights, **layout)

    both, step = jax.jit(jax.value_and_grad(along)), 1e-6
    inv_temp, slope = both(0.0)
    assert_allclose(slope, (both(step)[0] - both(-step)[0]) / (2 * step), 1e-6)
    total = sum(float(oracle.Instance(row, point[2][:N]).error(inv_temp)) for row in costs)
    assert_allclose((total + np.log(15) / inv_temp) / (SIZE + 1), TOL, 1e-12)


def test_bad_costs_raise_and_traced_nonsense_gives_nan(rng):
    costs = geometries.mixed(rng, SIZE, N)
    spoiled = costs.copy()
    spoiled[3, 1] = np.nan
    with pytest.raises(ValueError, match="instance 3, candidate 1"):
        jsm.calibrate_risk(spoiled, TOL)
    traced = jax.jit(jsm.calibrate_risk)
    assert np.isnan([traced(spoiled, TOL), traced(costs, 0.0), traced(costs, -1.0)]).all()
    assert traced(costs, np.inf) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "kl"}, "no envelope"),
        ({"criterion": "ess"}, "no envelope"),
        ({"weights": np.ones((2, 2))}, "weights vary by instance"),
        ({"tol": [0.1, 0.2]}, "tol must be a scalar"),
    ],
)
def test_what_has_no_guarantee_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jsm.calibrate_risk(np.eye(2), **{"tol": TOL} | options)
