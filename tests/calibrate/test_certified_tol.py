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

INF = np.inf


@pytest.mark.slow_except("error", "ess")
@pytest.mark.parametrize("name", sampling.CRITERIA)
def test_it_is_the_value_of_conformal_rank_and_covers_no_more_than_it_must(rng, name):
    costs, _ = sampling.trials(rng, np.float32)
    certify = functools.partial(jsm.certified_tol, inv_temp=5.0, **sampling.options(name))
    tols, sign = sampling.each(certify, costs[:, :-1]), -1 if name in sampling.FLOORS else 1
    exact = np.sort(sign * sampling.values(name, costs[:, :-1], 5.0))[:, 17]
    assert (exact <= sign * tols).all()
    assert_allclose(sign * tols, exact, 2e-5)
    assert 0.885 <= sampling.meets(name, costs[:, -1], 5.0, tols).mean() <= 0.915


@given(st.integers(0, 2**16), st.floats(0.01, 0.2), st.booleans())
def test_it_undoes_calibration_and_isolated_minima_stay_covered(seed, tol, isolated):
    draw = geometries.isolated if isolated else geometries.mixed
    costs = draw(np.random.default_rng(seed), SIZE, N)
    inv_temp = jsm.calibrate(costs, tol).inv_temp
    certified = float(jsm.certified_tol(costs, inv_temp))
    assert certified <= tol
    assert inv_temp == 0 or certified >= tol * (1 - 1e-4)
    assert sampling.meets("error", costs, inv_temp, certified).sum() >= 18


@pytest.mark.slow_except("float32")
def test_the_guarantees_pass_through_and_padding_is_left_out(rng, dtype):
    costs = geometries.mixed(rng, SIZE, N, dtype)
    errors, labels = oracle.errors(costs, 3.0), np.arange(SIZE + 1) % 2
    values, layout = sampling.padded(costs)
    certify = functools.partial(jsm.certified_tol, inv_temp=3.0, alpha=0.25, **layout)
    weight = np.where(labels == 0, 3, 1)

    def both(values):
        return (
            certify(values, confidence=0.9, groups=labels, num_groups=3),
            certify(values, sample_weight=weight, test_weight=[1, 99]),
        )

    grouped, shifted = jax.jit(both)(values)
    worst, rtol = np.log(N + 1) / 3, 1e-4 if dtype is np.float32 else 1e-13
    assert grouped.dtype == dtype
    assert_allclose(grouped, [errors[::2].max(), errors[1::2].max(), worst], rtol)
    assert_allclose(shifted, [np.sort(np.repeat(errors, weight[:-1]))[29], worst], rtol)


@pytest.mark.slow_except("ess")
@pytest.mark.parametrize(
    ("criterion", "shared", "unknown_prior", "unknown_inv_temp"),
    [
        ("regret", [INF, np.log(8) / 2, 0], [INF, INF, 0], INF),
        ("kl", [np.log(8)] * 3, [INF] * 3, np.log(8)),
        ("ess", [1 / 8] * 3, [0] * 3, 1 / 8),
    ],
)
def test_too_few_instances_give_what_holds_for_any_costs(
    criterion, shared, unknown_prior, unknown_inv_temp
):
    prior = np.array([1.0, 7.0])

    def three(x):
        certify = functools.partial(jsm.certified_tol, np.eye(2), criterion=criterion)
        varying = certify(x, weights=np.stack([prior, prior]))
        return certify(x, weights=prior), varying, certify([x, x], weights=prior)

    got = sampling.each(three, np.array([0, 2, INF, -1]))
    assert_allclose(np.array(got)[:, :3], [shared, unknown_prior, [unknown_inv_temp] * 3], 1e-4)
    assert np.isnan(np.array(got)[:, 3]).all()


def test_the_derivatives_are_the_selected_instances(rng):
    costs = geometries.mixed(rng, SIZE, N)
    by_cost, by_inv_temp = jax.jit(jax.grad(jsm.certified_tol, (0, 1)))(costs, 3.0)
    row = np.argsort(oracle.errors(costs, 3.0))[17]
    instance, expected = oracle.Instance(costs[row]), np.zeros_like(costs)
    expected[row] = oracle.floats(instance.gibbs(3.0)) - (costs[row] == costs[row].min())
    assert_allclose(by_cost, expected, 1e-4)
    assert_allclose(by_inv_temp, float(instance.slope(3.0)), 1e-4)


def test_a_bad_cost_is_named(rng):
    costs = geometries.mixed(rng, SIZE, N)
    costs[3] = INF, np.nan, INF, INF
    with pytest.raises(ValueError, match="instance 3, candidate 1"):
        jsm.certified_tol(costs, 1.0)
