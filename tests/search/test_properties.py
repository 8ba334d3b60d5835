"""The paper's invariances, monotonicity and bounds, on generated input."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import jsoftmin as jsm
from tests.oracle import Instance, assert_safe, floats

N = 6
# Multiples of 1/64, so that shifting and scaling them is exact.
costs = arrays(np.float32, N, elements=st.integers(-640, 640).map(lambda x: x / 64))
weights = arrays(np.float32, N, elements=st.floats(2.0**-10, 8, width=32))
positive = st.floats(-12, 12).map(lambda x: np.float32(2.0**x))
inv_temps = positive | st.sampled_from([0.0, np.inf])
SLACK = 1 + 1e-5


@given(costs, weights, inv_temps, st.integers(-(2**16), 2**16))
def test_translation(costs, weights, inv_temp, shift):
    for f in (jsm.relaxation_error, jsm.gibbs_weights):
        assert_allclose(
            f(costs + shift, inv_temp, weights=weights), f(costs, inv_temp, weights=weights)
        )
    shifted = jsm.softmin(costs + shift, inv_temp, weights=weights)
    assert_allclose(shifted, jsm.softmin(costs, inv_temp, weights=weights) + shift, 1e-6, 1e-5)


@given(costs, weights, inv_temps, st.permutations(range(N)))
def test_permutation(costs, weights, inv_temp, order):
    permuted = jsm.relaxation_error(costs[order], inv_temp, weights=weights[order])
    assert_allclose(permuted, jsm.relaxation_error(costs, inv_temp, weights=weights), 1e-5)


@given(costs, positive, st.integers(-20, 20).map(lambda x: np.float32(2.0**x)))
def test_change_of_units(costs, x, unit):
    assert_allclose(jsm.softmin(costs * unit, x / unit) / unit, jsm.softmin(costs, x), 1e-6)
    assert_allclose(jsm.threshold(costs * unit, x * unit) * unit, jsm.threshold(costs, x), 1e-6)


@given(costs, weights, positive, positive)
def test_error_and_threshold_never_rise(costs, weights, a, b):
    for f in (jsm.relaxation_error, jsm.threshold):
        assert f(costs, max(a, b), weights=weights) <= f(costs, min(a, b), weights=weights) * SLACK


@given(costs, costs, inv_temps)
def test_the_error_grows_with_every_excess(costs, extra, inv_temp):
    raised = costs + np.abs(extra) * (costs > costs.min())
    assert jsm.relaxation_error(costs, inv_temp) <= jsm.relaxation_error(raised, inv_temp) * SLACK


@given(costs, positive)
def test_the_two_forms_bracket_the_minimum(costs, inv_temp):
    assert (
        jsm.softmin(costs, inv_temp, normalize=False) <= costs.min() <= jsm.softmin(costs, inv_temp)
    )
    errors = [jsm.relaxation_error(costs, inv_temp, normalize=x) for x in (True, False)]
    assert_allclose(sum(errors), np.log(N) / inv_temp, 1e-5)


wild = st.floats(-(2.0**40), 2.0**40, width=32).map(lambda x: x * (abs(x) > 1e-12))


@given(
    arrays(np.float32, N, elements=wild | st.just(np.inf)),
    arrays(np.float32, N, elements=wild.map(abs)),
    arrays(bool, N),
    st.floats(-30, 30).map(lambda x: np.float32(2.0**x)),
)
def test_anything_agrees_with_mpmath(costs, weights, where, x):
    costs[0], weights[0], where[0] = min(costs[0], 1), weights[0] or 1, True
    instance, options = Instance(costs, weights * where), {"weights": weights, "where": where}
    assert_allclose(
        jsm.relaxation_error(costs, x, **options), float(instance.error(x)), 1e-5, 1e-34
    )
    assert_allclose(jsm.gibbs_weights(costs, x, **options), floats(instance.gibbs(x)), 2e-5, 1e-11)
    assert_safe(instance, jsm.threshold(costs, x, **options), x, np.float32)
