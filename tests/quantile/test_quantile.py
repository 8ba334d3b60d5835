"""Confidence, groups and sample weights: each against its definition, and by simulation."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jsoftmin as jsm
from tests import geometries

GOALS = {"error": 0.05, "regret": 0.02, "kl": 0.3, "ess": 0.5}


def confident_rank(n, alpha, confidence):
    return stats.binom.ppf(confidence, n, 1 - alpha) + 1


def weighted_quantile(scores, weights, test_weight, alpha):
    needed = (1 - Fraction(str(alpha))) * (sum(map(Fraction, weights)) + Fraction(test_weight))
    pairs = list(zip(scores, map(Fraction, weights), strict=True))
    enough = [x for x in scores if sum(w for s, w in pairs if s <= x) >= needed > 0]
    return min(enough, default=inf)


@pytest.mark.optimized
def test_the_confident_rank():
    assert [jsm.conformal_rank(n, 0.1, confidence=0.95) for n in (28, 29, 100, 800)] == [
        29,
        29,
        96,
        735,
    ]
    small, large = np.arange(500), np.array([10**4, 10**6 + 3, 2**24 + 1, 2 * 10**9])
    for alpha in (0.001, 0.1, 0.5, 0.97):
        for confidence in (0.3, 0.951, 1 - 1e-9):
            for sizes in (small, large):
                excess = jsm.conformal_rank(sizes, alpha, confidence=confidence)
                excess = np.asarray(excess) - confident_rank(sizes, alpha, confidence)
                assert ((excess >= 0) & (excess <= 1 + (sizes > 1e9))).all()
                assert sizes is large or excess.mean() < 0.01


@pytest.mark.optimized
def test_the_planner():
    assert jsm.required_instances(0.18) == 5
    assert jsm.required_instances(0.01, 0.99) == np.ceil(np.log(0.01) / np.log(0.99))
    n = jsm.required_instances(0.1, 0.95, slack=0.01)
    assert confident_rank(n, 0.1, 0.95) / (n + 1) <= 0.91
    assert_allclose(n, 0.09 * (1.645 / 0.01) ** 2, 0.15)


def test_the_weighted_quantile(run):
    def quantile(test_weight):
        return jsm.conformal_quantile(
            [1, 2, 3, 4], 0.25, sample_weight=[6, 1, 1, 1], test_weight=test_weight
        )

    assert run(quantile, 1) == 3
    assert run(quantile, 10) == inf
    assert_array_equal(run(quantile, [[0, 1, 3, 10]]), [[2, 3, 4, inf]])


@pytest.mark.parametrize("weight", [1.0, 0.1, 1e-200, 3e200])
def test_equal_weights_give_the_unweighted_rule(weight):
    scores = np.arange(1.0, 150)
    for n, alpha in [(149, 0.18), (9, 0.3), (9, 0.1), (8, 0.1), (19, 0.1)]:
        options = {
            "where": scores <= n,
            "sample_weight": np.full(149, weight),
            "test_weight": weight,
        }
        expected = jsm.conformal_quantile(scores, alpha, where=scores <= n)
        assert jsm.conformal_quantile(scores, alpha, **options) == expected


@pytest.mark.parametrize("num_groups", [3, 11])
@given(st.integers(0, 2**32 - 1), st.sampled_from([0.1, 0.25, 0.5, 0.8]), st.booleans())
def test_weighted_groups_match_the_definition(num_groups, seed, alpha, whole):
    rng = np.random.default_rng(seed)
    scores, groups = rng.integers(-9, 9, (6, 8)), rng.integers(num_groups - 1, size=(6, 8))
    weights = rng.integers(0, 4, (6, 8)) if whole else rng.random((6, 8), np.float32)
    test, where = rng.integers(1, 3, num_groups), rng.random((6, 8)) < 0.9
    options = {"groups": groups, "num_groups": num_groups, "where": where}
    members = [where & (groups == g) for g in range(num_groups)]
    assert_array_equal(
        jsm.conformal_quantile(
            scores, alpha, **options, sample_weight=np.float32(weights), test_weight=test
        ),
        [
            weighted_quantile(scores[m], weights[m].tolist(), int(t), alpha)
            for m, t in zip(members, test, strict=True)
        ],
    )
    assert_array_equal(
        jsm.conformal_quantile(scores, alpha, **options),
        [weighted_quantile(scores[m], [1] * m.sum(), 1, alpha) for m in members],
    )


@pytest.mark.slow_except("error", "ess")
@pytest.mark.parametrize("criterion", GOALS)
def test_each_group_is_calibrated_alone(criterion, rng):
    costs, groups = (
        geometries.mixed(rng, 120, 6),
        rng.permutation(np.repeat([0, 1, 3], [70, 45, 5])),
    )
    options = {"criterion": criterion, "confidence": 0.8, "weights": np.arange(1, 7)}
    where = rng.random(costs.shape) < 0.9
    result = jsm.calibrate(
        costs, GOALS[criterion], groups=groups, num_groups=4, where=where, **options
    )
    assert_array_equal(result.is_fallback, [False, False, True, True])
    for g in range(4):
        alone = jsm.calibrate(
            costs, GOALS[criterion], where=where & (groups == g)[:, None], **options
        )
        assert_allclose(result.inv_temp[g], alone.inv_temp, 1e-5)
        assert (result.rank[g], result.num_instances[g]) == (alone.rank, alone.num_instances)


@pytest.mark.slow
def test_the_gradient_of_a_group_goes_to_its_selected_instance(rng):
    costs, groups = geometries.mixed(rng, 60, 6), np.arange(60) % 3
    gradient = jax.grad(lambda x: jsm.calibrate(x, 0.05, groups=groups, num_groups=3).inv_temp[1])
    expected = jax.grad(lambda x: jsm.calibrate(x[1::3], 0.05).inv_temp)(costs)
    assert_allclose(gradient(costs), expected, 1e-3, 1e-4)


def simulate(rng, criterion, calibrate, trials=3000, n=40):
    """Instances of scale exp(x). Returns λ* for each trial, and a test of coverage."""
    x = rng.random((trials, n))

    def draw(x):
        return np.float32(rng.random((*x.shape, 6)) * np.exp(x)[..., None] * 0.2)

    def roots(x):
        return np.asarray(jsm.threshold(draw(x), GOALS[criterion], criterion=criterion))

    options = {"tol": GOALS[criterion], "alpha": 0.2, "criterion": criterion}
    inv_temp = np.asarray(jax.vmap(lambda c, x: calibrate(c, x, options).inv_temp)(draw(x), x))
    sign = -1 if criterion in ("kl", "ess") else 1
    return sign * inv_temp, lambda x: sign * roots(x)


@pytest.mark.slow_except("error")
@pytest.mark.parametrize("criterion", GOALS)
def test_confidence_by_simulation(criterion, rng):
    chosen, scores = simulate(rng, criterion, lambda c, _, o: jsm.calibrate(c, confidence=0.9, **o))
    population = np.sort(scores(rng.random((3000, 40))).ravel())
    held = np.mean(np.searchsorted(population, chosen, "right") / len(population) >= 0.8)
    assert_allclose(held, stats.binom.cdf(confident_rank(40, 0.2, 0.9) - 1, 40, 0.8), atol=0.02)
    assert held >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["regret", "kl"])
def test_groups_under_covariate_shift_by_simulation(criterion, rng):
    # The test scale has density 2x, or 2(1 − x) where small scales are the hard ones.
    flip = (lambda x: 1 - x) if criterion == "regret" else (lambda x: x)
    test_x = flip(np.sqrt(rng.random((3000, 40))))

    def calibrate(costs, x, options):
        weights = {"sample_weight": 2 * flip(x), "test_weight": 2.0}
        return jsm.calibrate(costs, groups=jnp.arange(200) % 2, num_groups=2, **weights, **options)

    chosen, scores = simulate(rng, criterion, calibrate, n=200)
    covered = np.mean(scores(test_x)[..., None] <= chosen[:, None], (0, 1))
    assert ((covered >= 0.797) & (covered <= 0.825)).all()


def test_traced_nonsense_is_nan():
    scores, labels = jnp.arange(30.0), jnp.zeros(30, int)
    quantile = jax.jit(jsm.conformal_quantile, static_argnames="num_groups")
    assert np.isnan(quantile(scores, 0.1, confidence=1.0))
    assert np.isnan(quantile(scores, 0.1, groups=labels.at[3].set(2), num_groups=2)).all()
    for sample, test in ((-1.0, 1.0), (nan, 1.0), (1.0, -1.0)):
        assert np.isnan(quantile(scores, 0.1, sample_weight=sample, test_weight=test))
    assert quantile(scores, 0.1, confidence=0.95) == 29


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": 1}, "under-covers"),
        ({"sample_weight": 1, "test_weight": 1, "confidence": 0.9}, "cannot be combined"),
        ({"sample_weight": [1, -1, 1], "test_weight": 1}, "sample_weight must be.*-1"),
        ({"groups": [0, 1, 2]}, "go together"),
        ({"groups": [0, 1, 2], "num_groups": 2}, "groups must be from 0.*got 2"),
        ({"confidence": 95}, "confidence must lie.*95"),
        ({"criterion": "ess", "rtol": 0.1}, "takes no rtol"),
        ({"criterion": "ess", "tol": 20}, "tol must be at most 1.*20"),
        ({"rtol": 0}, "rtol must be positive"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jsm.calibrate(np.ones((3, 2)), **{"tol": 0.1, **options})
