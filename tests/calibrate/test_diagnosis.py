import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsoftmin as jsm
from tests import geometries
from tests.calibrate import sampling
from tests.calibrate.sampling import N


def expected(name, costs, inv_temp, tol, worst):
    sign = -1 if name == "ess" else 1
    ordered = sign * np.sort(sign * sampling.values(name, costs, inv_temp))
    return jsm.Diagnosis(
        sampling.meets(name, costs, inv_temp, tol).mean(),
        *ordered[[99, 179, 197, 199]],
        np.mean(inv_temp) / worst if worst else np.inf,
        sampling.meets(name, costs, 0, tol).mean() if worst else 0,
        sampling.values("ess", costs, inv_temp).mean(),
        200,
    )


@pytest.mark.slow_except("float32")
def test_every_field_with_padding_and_bad_input(rng, dtype):
    costs = geometries.mixed(rng, 200, N, dtype)
    values, layout = sampling.padded(costs)
    diagnose = jax.jit(functools.partial(jsm.diagnose, **layout))
    report = diagnose(values, 6.0, 0.1)
    assert 0 < report.zero_share < report.coverage < 1
    assert all(x.dtype == dtype for x in report[:-1])
    rtol = 1e-4 if dtype is np.float32 else 1e-12
    assert_allclose(report, expected("error", costs, 6.0, 0.1, np.log(N + 1) / 0.1), rtol)
    empty = diagnose(np.full_like(values, -np.inf), 6.0, 0.1)
    assert empty.num_instances == 0
    spoiled = values.copy()
    spoiled[0, 0] = np.nan
    for bad in (empty, diagnose(spoiled, 6.0, 0.1), diagnose(values, -6.0, 0.1)):
        assert np.isnan(bad[:-1]).all()


@pytest.mark.slow_except("ess")
@pytest.mark.parametrize("name", ["regret", "ess"])
def test_other_criteria_with_a_temperature_for_each_instance(rng, name):
    costs, inv_temps = geometries.mixed(rng, 200, N), rng.uniform(1, 9, 200)
    if name == "ess":
        options, tol, worst = {"tol": 0.7}, 0.7, 0
    else:
        options, tol, worst = {"rtol": 0.4}, 0.4 * sampling.values(name, costs, 0), np.inf
    report = jax.jit(functools.partial(jsm.diagnose, criterion=name, **options))(costs, inv_temps)
    assert_allclose(report, expected(name, costs, inv_temps, tol, worst), 1e-4)


def test_the_repr_is_short_for_scalars_batches_and_shapes():
    report = jsm.Diagnosis(*np.full(8, 2 / 3, np.float32), np.int32(12345))
    assert "\n  coverage=0.667,\n" in repr(report)
    assert "num_instances=12345," in repr(report)
    assert "coverage=[0.667 0.667]," in repr(jax.tree.map(lambda x: np.stack([x, x]), report))
    assert "coverage=()," in repr(jax.tree.map(np.shape, report))
