import functools
import itertools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import geometry
from tests import geometries
from tests.oracle import Instance, exact, floats
from tests.priors import PRIOR, check_gradients, priors

INF, NAN = np.inf, np.nan
N = 6
GIBBS = [
    "entropy",
    "kl_to_prior",
    "effective_sample_size",
    "relative_effective_sample_size",
    "mean_excess",
    "mean_cost",
    "cost_variance",
]


def describe(costs, inv_temp, epsilon=0.5, **options):
    """Every descriptor that gives one value an instance."""
    return {name: getattr(geometry, name)(costs, inv_temp, **options) for name in GIBBS} | {
        "top_two_gap": geometry.top_two_gap(costs, **options),
        "multiplicity": geometry.multiplicity(costs, **options),
        "spread": geometry.spread(costs, **options),
        "near_optimal_count": geometry.near_optimal_count(costs, epsilon, **options),
        "near_optimal_mass": geometry.near_optimal_mass(costs, epsilon, **options),
    }


jitted = jax.jit(describe, static_argnames=("axis", "maximize"))


def expected(costs, inv_temp, weights=None, epsilon=0.5):
    instance = Instance(costs, weights)
    prior = [exact(w) / instance.total for _, w in instance.pairs]
    rows = zip(instance.gibbs(inv_temp), prior, map(exact, costs), strict=True)
    present = [(p, w, c - instance.min) for p, w, c in rows if w > 0]
    chosen = [row for row in present if row[0] > 0]
    finite = [(w, d) for _, w, d in present if d < mp.inf]
    regret = mp.fsum(p * d for p, _, d in chosen)
    values = {
        "entropy": -mp.fsum(p * mp.log(p) for p, _, _ in chosen),
        "kl_to_prior": mp.fsum(p * mp.log(p / w) for p, w, _ in chosen),
        "effective_sample_size": 1 / mp.fsum(p * p for p, _, _ in chosen),
        "relative_effective_sample_size": 1 / mp.fsum(p * p / w for p, w, _ in chosen),
        "mean_excess": regret,
        "mean_cost": instance.min + regret,
        "cost_variance": mp.fsum(p * (d - regret) ** 2 for p, _, d in chosen),
        "top_two_gap": sorted([d for _, _, d in present] + [mp.inf])[1],
        "multiplicity": sum(d == 0 for _, d in finite),
        "spread": mp.fsum(w * d for w, d in finite) / mp.fsum(w for w, _ in finite),
        "near_optimal_count": sum(d <= epsilon for _, d in finite),
        "near_optimal_mass": mp.fsum(w for w, d in finite if d <= epsilon),
    }
    return {name: float(value) for name, value in values.items()}


def assert_accurate(costs, inv_temp, weights, dtype):
    rtol, atol = (3e-5, 1e-30) if dtype is np.float32 else (1e-11, 1e-100)
    got = jax.device_get(jitted(costs, inv_temp, weights=weights))
    for i, row in enumerate(costs):
        for name, value in expected(row, inv_temp, weights).items():
            # A mean of costs of both signs may be near 0.
            floor = rtol * np.abs(row.min()) if name == "mean_cost" else atol
            assert got[name].dtype == dtype
            assert_allclose(got[name][i], value, rtol, floor, err_msg=f"{name}, λ = {inv_temp}")


@pytest.mark.slow_except("float32")
@pytest.mark.optimized
def test_accuracy_from_tiny_to_huge_inv_temp(rng, dtype):
    for weights, offset in itertools.product(priors(rng, dtype), (0, 1e4)):
        costs = geometries.rows(rng, N, dtype, offset)
        for inv_temp in (0, 1e-12, 1e-6, 1e-2, 1, 7, 30, 1e3, 1e6, 1e30, INF):
            assert_accurate(costs, dtype(inv_temp), weights, dtype)


@pytest.mark.slow
@pytest.mark.optimized
def test_accuracy_on_long_rows(rng):
    costs, inv_temps = geometries.rows(rng, 700, np.float32), np.float32([1e-6, 25] * 3)
    wanted = [expected(*row) for row in zip(costs, inv_temps, strict=True)]
    for name in ("entropy", "kl_to_prior"):
        assert_allclose(getattr(geometry, name)(costs, inv_temps), [x[name] for x in wanted], 3e-5)


@pytest.mark.optimized
@pytest.mark.parametrize("length", [N, 70])
def test_a_batch_large_enough_for_the_vector_library(rng, length):
    rows, costs = geometries.with_special_rows(rng, length)
    for inv_temp in np.float32([0, 1e-6, 7, 1e3, INF]):
        got = jax.device_get(jitted(costs, inv_temp))
        for i, row in enumerate(rows):
            for name, value in expected(row, inv_temp).items():
                floor = 3e-5 * np.abs(row.min()) if name == "mean_cost" else 1e-30
                assert_allclose(got[name][i], value, 3e-5, floor, err_msg=f"{name} {inv_temp}")
        for name, values in got.items():
            empty = INF if name in ("mean_cost", "top_two_gap") else 0
            assert_array_equal(values[-3:], [empty, NAN, NAN], err_msg=name)


def test_zero_probability(run):
    assert_allclose(run(geometry.entropy, [0, 0, INF], 1.0), 0.693147, 2e-6)
    assert_allclose(run(geometry.kl_to_prior, [0, 0, INF], 1.0), 0.405465, 2e-6)


ROWS = np.float32([[3, 1, 1.25, 0, 9, 2], [1, 1, 4, 0, INF, 1], [INF, 2, INF, 0, 5, INF]])


def awkward():
    """ROWS with a masked NaN, then an empty, a fully masked and two invalid instances."""
    costs = np.concatenate(
        [ROWS, [[INF] * N, [1] * N, [0, NAN, 1, 1, 1, 1], [0, -INF, 1, 1, 1, 1]]]
    )
    where = np.ones(costs.shape, bool)
    where[:3, 4] = where[4] = False
    costs[:3, 4] = NAN
    return np.float32(costs), where


@pytest.mark.parametrize("inv_temp", [0.0, 1.5, INF])
def test_masks_zero_weights_and_special_instances_when_maximising_along_axis_0(inv_temp):
    costs, where = awkward()
    got = jitted(-costs.T, inv_temp, axis=0, weights=PRIOR, where=where.T, maximize=True)
    got["mean_cost"] = -got["mean_cost"]
    for i in range(3):
        for name, value in expected(ROWS[i], inv_temp, PRIOR * where[i]).items():
            assert_allclose(got[name][i], value, 1e-5, 1e-12, err_msg=name)
    for name, values in got.items():
        empty = INF if name in ("mean_cost", "top_two_gap") else 0
        assert_array_equal(values[3:], [empty, empty, NAN, NAN], err_msg=name)


def test_excess_costs():
    costs, where = awkward()
    got = geometry.excess_costs(-costs.T, axis=0, weights=PRIOR, where=where.T, maximize=True).T
    assert_array_equal(got[:2], [[2, 0, 0.25, INF, INF, 1], [0, 0, 3, INF, INF, 0]])
    assert_array_equal(got[3:], np.repeat([[INF], [INF], [NAN], [NAN]], N, 1))


@pytest.mark.optimized
def test_the_minimum_has_no_excess_under_jit():
    costs = np.float32([1e6 + 1, 2e6, 3e6])
    got = jax.jit(lambda x: (geometry.excess_costs(1.1 * x), geometry.multiplicity(1.1 * x)))(costs)
    assert (got[0][0], got[1]) == (0, 1)


def test_gradients(rng):
    check_gradients(rng, describe, expected, *(x[:5] for x in awkward()))


def test_tied_costs_share_the_gap_gradient_as_the_prior_does():
    gradient = jax.grad(lambda x: geometry.top_two_gap(x, weights=[1, 1, 3, 1]))
    assert_allclose(gradient(jnp.array([0.0, 1, 1, 2])), [-1, 0.25, 0.75, 0], 1e-6)


def test_nothing_sorts():
    def everything(x):
        return describe(x, 1.0), geometry.excess_costs(x)

    program = str(jax.make_jaxpr(everything)(np.ones((N, N), np.float32)))
    assert "reduce_min" in program
    assert "sort[" not in program
    assert "top_k" not in program


def test_half_precision():
    costs = np.zeros(70_000, np.float16)
    assert geometry.multiplicity(costs) == 70_000
    assert geometry.mean_cost(costs[:2], 1).dtype == np.float16


def test_traced_nonsense_spoils_its_own_instance():
    count = jax.jit(geometry.near_optimal_count)(ROWS, np.float32([0.5, -1, NAN]))
    assert_array_equal(count, [1, NAN, NAN])
    divergence = jax.jit(geometry.kl_to_prior)(ROWS, np.float32([-1, 1, NAN]))
    assert_array_equal(np.isnan(divergence), [True, False, True])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: geometry.near_optimal_mass([0, 1], -0.1), ValueError, "epsilon must be at least"),
        (lambda: geometry.near_optimal_count([0, 1], [1, 2]), ValueError, "epsilon has shape"),
        (lambda: geometry.entropy([0, 1], -1), ValueError, "inv_temp must be"),
        (lambda: geometry.log_odds([0, 1], 1, 0, 2), ValueError, "second must index"),
        (lambda: geometry.log_odds([0, 1], 1, 0.5, 1), TypeError, "first must be a static"),
        (lambda: geometry.variational_objective([0, 1], 1, [1, -1]), ValueError, "distribution m"),
        (lambda: geometry.variational_objective([0, 1], 1, [0, 0]), ValueError, "distribution is"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


# Multiples of 1/64, so that shifting and scaling them is exact.
costs = arrays(np.float32, N, elements=st.integers(-320, 320).map(lambda x: x / 64))
weights = arrays(np.float32, N, elements=st.floats(2.0**-10, 8, width=32))
positive = st.floats(-12, 6).map(lambda x: np.float32(2.0**x))


@given(costs, weights, positive, weights)
def test_proposition_5(costs, weights, inv_temp, q):
    objective = functools.partial(geometry.variational_objective, costs, inv_temp, weights=weights)
    instance = Instance(costs, weights)
    least = float(instance.value(inv_temp))
    assert_allclose(objective(np.float32(floats(instance.gibbs(inv_temp)))), least, 1e-5, 1e-5)
    shares, prior = (np.float64(x) / np.float64(x).sum() for x in (q, weights))
    direct = shares @ costs + shares @ np.log(shares / prior) / inv_temp
    assert_allclose(objective(q), direct, 1e-4, 1e-4)
    assert objective(q) >= least - 1e-5


def test_the_objective_at_its_limits():
    costs, where = [[1, 3, INF, 0, NAN]] * 6, [True] * 4 + [False]
    q = [[1, 0, 0, 0, 9], [0, 1, 0, 0, 9], [1, 1, 0, 0, 9], [1, 0, 1, 0, 9], [1, 0, 0, 1, 9]]
    got = geometry.variational_objective(
        -np.float32(costs),
        [1, INF, 0, 1, INF, 1],
        [*q, [0, 0, 0, 0, 9]],
        weights=[1, 1, 2, 0, 1],
        where=where,
        maximize=True,
    )
    assert_allclose(-got, [1 + np.log(4), 3, INF, INF, INF, NAN], 1e-6)
    assert_allclose(geometry.variational_objective([0, 1, 5], 0, [0.7, 0.7, 0.7]), 2, 1e-6)


@given(costs, weights, positive)
def test_the_error_is_regret_plus_divergence(costs, weights, inv_temp):
    regret = geometry.mean_excess(costs, inv_temp, weights=weights)
    divergence = geometry.kl_to_prior(costs, inv_temp, weights=weights)
    assert_allclose(
        regret + divergence / inv_temp, float(Instance(costs, weights).error(inv_temp)), 2e-5, 1e-30
    )


@jax.jit
def kl_slope(costs, inv_temp, weights):
    return jax.grad(geometry.kl_to_prior, 1)(costs, inv_temp, weights=weights)


@given(costs, weights, positive | st.just(np.float32(0)))
def test_divergence_rises_at_inv_temp_times_the_variance(costs, weights, inv_temp):
    variance = expected(costs, inv_temp, weights)["cost_variance"]
    assert_allclose(kl_slope(costs, inv_temp, weights), inv_temp * variance, 2e-4, 1e-30)


def test_the_curvature_of_the_divergence_at_zero_is_the_prior_variance():
    curvature = jax.jit(jax.jacfwd(jax.jacfwd(lambda x: geometry.kl_to_prior([0, 1, 2], x))))
    assert_allclose(curvature(0.0), 2 / 3, 1e-6)


@given(costs, weights, positive)
def test_pairwise_odds(costs, weights, inv_temp):
    p = Instance(costs, weights).gibbs(inv_temp)
    odds = geometry.log_odds(costs, inv_temp, 1, -1, weights=weights)
    assert_allclose(odds, float(mp.log(p[1] / p[-1])), 1e-5, 1e-5)


def test_odds_at_their_limits():
    costs = np.float32([[5, 5, 0], [5, 6, 0], [6, 5, 0], [5, INF, 0], [INF, INF, 0], [5, 6, 0]])
    odds = geometry.log_odds(
        -costs.T, [INF, INF, INF, 0, 1, 2], 0, 1, axis=0, weights=[2, 1, 1], maximize=True
    )
    assert_allclose(odds, [np.log(2), INF, -INF, INF, NAN, np.log(2) + 2], 1e-6)


@given(costs, weights, positive, st.integers(-20, 20), st.integers(-100, 100))
def test_new_loss_units_divide_the_inv_temp(costs, weights, inv_temp, power, shift):
    unit = np.float32(2.0**power)
    converted = jsm.gibbs_weights((costs + shift) * unit, inv_temp / unit, weights=weights)
    assert_allclose(converted, floats(Instance(costs, weights).gibbs(inv_temp)), 2e-5, 1e-7)


@given(costs.map(np.round), weights, st.sampled_from([1e3, INF]))
def test_the_low_temperature_limit_is_the_prior_on_the_ties(costs, weights, inv_temp):
    tied = weights * (costs == costs.min())
    assert_allclose(jsm.gibbs_weights(costs, inv_temp, weights=weights), tied / tied.sum(), 1e-5)
    divergence = geometry.kl_to_prior(costs, inv_temp, weights=weights)
    assert_allclose(divergence, np.log1p((weights - tied).sum() / tied.sum()), 2e-5, 1e-12)


def test_a_prior_can_flip_the_order_of_the_weights_and_raise_the_entropy():
    costs, inv_temps = [[0, 1]] * 3, np.log([1, 9, 81])
    odds = geometry.log_odds(costs, inv_temps, 0, 1, weights=[0.1, 0.9])
    assert_allclose(odds, [-np.log(9), 0, np.log(9)], atol=1e-6)
    assert geometry.entropy(costs, inv_temps, weights=[0.1, 0.9]).argmax() == 1


@given(costs, positive)
def test_under_a_uniform_prior_entropy_and_divergence_sum_to_log_n(costs, inv_temp):
    got = jitted(np.tile(costs, (N, 1)), inv_temp, weights=None)
    assert_allclose(got["entropy"] + got["kl_to_prior"], np.log(N), 1e-6)


def test_large_input_is_tiled_with_the_same_values_and_gradients(rng):
    costs = rng.random((3, 2001, 100), np.float32)
    inv_temp, where = rng.uniform(1, 9, (3, 2001)).astype(np.float32), rng.random(100) < 0.9
    p = np.exp(-inv_temp[..., None] * np.float64(costs)) * where
    p /= p.sum(-1, keepdims=True)
    centred = costs - (p * costs).sum(-1, keepdims=True)
    value, backward = jax.vjp(lambda x: geometry.mean_cost(x, inv_temp, where=where), costs)
    assert_allclose(value, (p * costs).sum(-1), 1e-5)
    expected = p * (1 - inv_temp[..., None] * centred)
    assert_allclose(backward(jnp.ones_like(value))[0], expected, 1e-4, 1e-6)
