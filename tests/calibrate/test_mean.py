import functools

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy import inf, nan
from numpy.testing import assert_allclose

import jsoftmin as jsm
from tests import geometries, oracle
from tests.calibrate import sampling

TOLS = {
    "error": [1e-3, 0.1],
    "regret": [1e-3, 0.1],
    "kl": [0.05, 0.3, 1.3],
    "ess": [0.27, 0.6, 0.95],
    "entropy": [1e-3, 0.3, 1.3],
}


def exact_mean(criterion, costs, inv_temp):
    instances = map(oracle.Instance, costs)
    if criterion == "error":
        return sum(x.error(inv_temp) for x in instances) / len(costs)
    return sum(oracle.measure(criterion, x, inv_temp) for x in instances) / len(costs)


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("criterion", TOLS)
def test_the_mean_is_on_the_safe_side(criterion, dtype, rng):
    costs = geometries.mixed(rng, 20, 4, dtype)
    costs[0, 0], costs[1, 1] = inf, 1e9
    values, layout = sampling.padded(costs)
    solve = jax.jit(functools.partial(jsm.mean_threshold, criterion=criterion, **layout))
    for tol in np.array(TOLS[criterion], dtype):
        used = exact_mean(criterion, costs, solve(values, tol)) / oracle.exact(tol)
        used = 1 / used if criterion in sampling.FLOORS else used
        assert 1 - (1e-4 if dtype is np.float32 else 1e-12) <= used <= 1, tol

    limits_above = criterion not in ("error", "regret")
    assert_allclose(solve(values - inf, tol), 0 if limits_above else np.log(5) / tol, 1e-4)
    assert solve(np.where(values == values, 1, values), tol) == (inf if limits_above else 0)
    assert np.isnan(solve(values, -tol))
    values[0, 0] = nan
    assert np.isnan(solve(values, tol))


def test_an_entropy_out_of_reach():
    assert jsm.mean_threshold([[0.0, 1.0, inf], [0.0, 2.0, inf]], 0.7, criterion="entropy") == 0


@pytest.mark.slow_except("entropy")
@pytest.mark.parametrize(("criterion", "mapped"), [("error", "vmap"), ("entropy", "shard_map")])
def test_derivatives_pool_a_mapped_axis(criterion, mapped, float64, rng):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    def solve(costs, tol):
        each = functools.partial(jsm.mean_threshold, criterion=criterion, axis_name="i")
        if mapped == "vmap":
            return jax.vmap(each, (0, None), None, "i")(costs, tol)
        specs = {"in_specs": (jax.P("i"), jax.P()), "out_specs": jax.P()}
        return jax.shard_map(each, mesh=mesh, **specs)(costs, tol)

    costs, solve = rng.random((2, 3, 4)), jax.jit(solve)
    assert_allclose(float(exact_mean(criterion, costs.reshape(6, 4), solve(costs, 0.1))), 0.1)
    check_grads(solve, (costs, 0.1), order=1, modes=["rev"], eps=1e-6)


def test_bad_arguments():
    with pytest.raises(ValueError, match="tol must be a scalar"):
        jsm.mean_threshold(np.eye(2), [0.1, 0.2])
    with pytest.raises(ValueError, match="nan in instance 1"):
        jsm.mean_threshold([[0.0, 1.0, inf], [0.0, nan, inf]], 0.7, criterion="entropy")
