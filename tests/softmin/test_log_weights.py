"""Priors given as logarithms, or too wide for the type."""

import inspect

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import baselines, batches, bounds, experts, geometry, layer, online, pairwise, rl
from tests.oracle import Instance, exact, floats, measure

ROWS, N = 24, 6


def wide(rng, dtype):
    """Costs, and priors of 1 to 3,000 nats that pull against them, with an offset on some."""
    nats = np.repeat([1, 30, 300, 3000], ROWS // 4)[:, None]
    costs = rng.random((ROWS, N))
    logs = nats * (costs + 0.02 * rng.normal(size=costs.shape)) - 1e4 * (
        rng.random((ROWS, 1)) < 0.5
    )
    costs[::3, 0], costs[1::6, 1], logs[1::4, 2], logs[2::6, 3] = (
        inf,
        costs[1::6].min(1),
        -inf,
        -1e4,
    )
    logs[::6, 0] = 2e4  # Its cost is infinite, so the others compete far below the largest weight.
    return costs.astype(dtype), logs.astype(dtype), nats[:, 0]


def instance(costs, logs):
    return Instance(costs, np.array([mp.exp(exact(x)) for x in logs]))


def test_a_prior_beyond_float32():
    assert_allclose(jsm.mellowmax([0, 200], 1.0, weights=np.exp([0, -120])), 80, 1e-6)
    assert_allclose(jsm.mellowmax([0, 200], 1.0, log_weights=[0, -120]), 80, 1e-6)
    assert_allclose(jsm.mellowmax([0, 1080], 1.0, log_weights=[1e9, 1e9 - 1000]), 80, 1e-6)
    assert jsm.mellowmax([0, 200], inf, log_weights=[0, -1e30]) == 200
    assert jsm.mellowmax([0, 200], inf, log_weights=[0, -inf]) == 0
    assert jsm.mellowmax([0, -inf], 0.0, log_weights=[0, -500]) == -inf
    assert jsm.mellowmax([0, inf], 1.0, log_weights=[0, -500]) == inf


@jax.jit
def operators(costs, inv_temp, logs):
    def error(*x):
        return jsm.relaxation_error(x[0], x[1], log_weights=x[2])

    found, backward = jax.vjp(error, costs, inv_temp, logs)
    log_p = jsm.log_gibbs_weights(costs, inv_temp, log_weights=logs)
    p = jsm.gibbs_weights(costs, inv_temp, log_weights=logs)
    return found, p, log_p, *backward(jnp.ones_like(found))


@pytest.mark.slow_except("float32")
@pytest.mark.optimized
def test_the_operators_and_their_derivatives(dtype, rng):
    costs, logs, nats = wide(rng, dtype)
    instances, eps = list(map(instance, costs, logs)), np.finfo(dtype).eps
    for factor in [0, 1e-7, 0.1, 0.9, 1, 1.2, 1e4, inf]:
        rates = (factor * nats).astype(dtype)
        results = jax.device_get(operators(costs, rates, logs))
        assert all(np.isfinite(x).all() for x in results[3:])
        for one, rate, spread, *found in zip(instances, rates, nats, *results, strict=True):
            error, p, log_p, by_cost, by_rate, by_log = found
            tiny, loose = np.finfo(dtype).tiny ** 0.9, eps * (160 + 2 * spread)
            assert_allclose(error, float(one.error(rate)), 80 * eps, tiny)
            gibbs = one.gibbs(rate)
            assert_allclose(p, floats(gibbs), loose, 1e-6 * loose)
            assert_allclose(log_p, floats([mp.log(x) for x in gibbs]), loose, loose)
            share = floats(one.gibbs(inf))
            assert_allclose(by_cost, floats(gibbs) - share, loose, loose)
            if 0 < rate < inf:
                prior = [w / one.total for _, w in one.pairs]
                slopes = [(w - x) / exact(rate) for w, x in zip(prior, gibbs, strict=True)]
                assert_allclose(by_log, floats(slopes), loose, loose / max(rate, 1))
                assert_allclose(by_rate, float(one.slope(rate)), 800 * eps + loose, eps**2)


TOLS = {
    "error": [1e-5, 0.01, 0.3],
    "regret": [1e-12, 1e-3, 0.2],
    "kl": [1e-4, 0.5, 40],
    "ess": [1e-20, 0.1, 0.5, 0.99],
}


@pytest.mark.slow_except("float32-ess")
@pytest.mark.optimized
@pytest.mark.parametrize("criterion", TOLS)
def test_thresholds_are_safe_and_tight(criterion, dtype, rng):
    costs, logs, _ = wide(rng, dtype)
    options, is_upper = {"log_weights": logs, "criterion": criterion}, criterion in ("kl", "ess")
    window, instances = 800 * np.finfo(dtype).eps, list(map(instance, costs, logs))

    def used(one, rate, tol):
        value = one.error(rate) if criterion == "error" else measure(criterion, one, rate)
        return (exact(tol) / value if criterion == "ess" else value / exact(tol)) - 1e-100

    for tol in np.array(TOLS[criterion], dtype):
        roots, met = np.asarray(jsm.threshold(costs, tol, **options)), 0
        for one, root in zip(instances, roots, strict=True):
            met += used(one, root, tol) <= 1
            assert used(one, root, tol) <= 1 or (is_upper and root == 0), (tol, root)
            if root != (
                inf if is_upper else 0
            ):  # Tight in the criterion, or in λ where it is steep.
                beyond = max(root, 1e-30) * (1 + (window if is_upper else -window) / 8)
                assert used(one, beyond, tol) >= 1 - window, (tol, root)
        assert round(float(jsm.coverage(costs, roots, tol, **options)) * ROWS) == met


def test_the_derivatives_of_a_threshold(float64, rng):
    costs, logs, _ = wide(rng, np.float64)
    moves = rng.normal(size=(2, ROWS, N))

    def roots(costs, logs):
        return jsm.threshold(costs, 0.2, log_weights=logs, criterion="ess")

    found, backward = jax.vjp(roots, costs, logs)
    after, before = (roots(costs + x * moves[0] / 1e3, logs + x * moves[1]) for x in (1e-6, -1e-6))
    by_cost, by_log = backward(np.ones(ROWS))
    smooth = np.isfinite(found) & (np.arange(ROWS) % 6 != 1)  # Those rows have a tie.
    slopes = np.sum(by_cost * moves[0] / 1e3 + by_log * moves[1], 1)
    assert np.isfinite(slopes).all()
    assert_allclose(slopes[smooth], (after - before)[smooth] / 2e-6, 1e-4, 1e-5)


COSTS, LOGS = np.float32([[0, 200, 201], [0, 50, 400]]), np.float32([-201, 0, -1])
TOTAL = np.log(1 + np.exp(-1))


def test_the_worst_case_counts_every_weight():
    result = jsm.calibrate(COSTS, 0.1, log_weights=LOGS)
    assert result.is_fallback
    assert_allclose(result.inv_temp, (201 + TOTAL) / 0.1, 2e-5)
    assert_allclose(baselines.worst_case(COSTS, 0.1, weights=np.exp(np.float64(LOGS))), result[0])


@pytest.mark.slow
def test_geometry_and_bounds():
    one, options = instance(COSTS[0], LOGS), {"log_weights": LOGS}
    for function, criterion in [
        (geometry.mean_excess, "regret"),
        (geometry.kl_to_prior, "kl"),
        (geometry.relative_effective_sample_size, "ess"),
    ]:
        for rate in (0.4, 0.5, 1, inf):
            wanted = float(measure(criterion, one, rate))
            assert_allclose(function(COSTS[0], rate, **options), wanted, 1e-4, 1e-37)
    error, p = float(one.error(1)), floats(one.gibbs(1))
    assert_allclose(geometry.log_odds(COSTS[0], 1.0, 0, 1, **options), -1)
    assert_allclose(geometry.variational_objective(COSTS[0], 1.0, p, **options), error, 1e-5)
    assert_allclose(bounds.asymptote(COSTS[0], 1.0, **options), 201 + TOTAL, 1e-5)
    assert_allclose(bounds.asymptote_remainder(COSTS[0], 1.0, **options), np.e + 1, 1e-4)
    assert bounds.best_epsilon(COSTS[0], 1.0, **options) == 200
    lower, upper = bounds.top_two_gap(COSTS[0], 1.0, **options)
    assert error - 0.3 < lower <= error <= upper < error + 0.3


@pytest.mark.slow
def test_each_topic_keeps_a_tiny_weight(tmp_path):
    options, instances = {"log_weights": LOGS}, [instance(x, LOGS) for x in COSTS]
    values, worst = floats([x.value(1) for x in instances]), (201 + TOTAL) / 0.1
    fixed = layer.configure(inv_temp=1.0)
    found, _ = layer.apply(fixed, layer.init(fixed), COSTS, training=False, **options)
    assert_allclose(found, values, 1e-5)
    found = jsm.pairwise_softmin(lambda row, j: row[j], COSTS, np.arange(3), 1.0, **options)
    assert_allclose(found, values, 1e-5)
    mdp = rl.make_mdp(COSTS, np.zeros((2, 3, 2)), 0.5, **options)
    assert_allclose(rl.value_iteration(mdp, 1.0).values, values, 1e-5)
    rule = experts.exponential_weights(1.0, **options)
    history, state = rule.run(COSTS[:1])
    assert_allclose([history.losses[0], state.learner_loss], values[0], 1e-5)
    assert_allclose(rule.regret_bound(state), TOTAL - LOGS, 1e-5)
    assert_allclose(online.tracker(0.1, **options).init(3).inv_temp, worst, 2e-5)

    partial = batches.PartialCalibration(0.1, log_weights=[*LOGS, -inf], max_candidates=4)
    partial.add(COSTS)
    partial.save(tmp_path / "saved")
    partial = batches.PartialCalibration.load(tmp_path / "saved")
    assert_allclose(partial.finish().inv_temp, worst, 2e-5)
    partial.add(batches.Batch(COSTS[0], log_weights=[-300, 0, 0]))
    assert_allclose(partial.finish(0.25).inv_temp, (300 + np.log(2)) / 0.1, 2e-5)


def test_whatever_takes_weights_takes_their_logarithms():
    owners = [jsm, baselines, batches, experts, layer, online, pairwise, rl]
    found = [getattr(owner, name) for owner in owners for name in owner.__all__]
    found += [online.Tracker.init, online.Tracker.update, online.Martingale.update]
    found = [x for x in found if callable(x) and x not in (experts.History, rl.MDP)]
    names = [inspect.signature(x).parameters for x in found]
    assert sum("weights" in x for x in names) > 40
    assert all(("weights" in x) == ("log_weights" in x) for x in names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log_weights": [0, 0], "weights": [1, 1]}, "Drop one"),
        ({"log_weights": [0, inf]}, r"log_weights must be finite or -inf, got inf at index \[1\]"),
        ({"log_weights": [0, nan]}, "log_weights must be finite or -inf"),
        ({"log_weights": [-inf, -inf]}, "log_weights are all -inf"),
        ({"log_weights": [0, 0, 0]}, "log_weights has shape"),
        ({"log_weights": [0, 0], "normalize": False}, "takes no log_weights"),
        ({"log_weights": [0, 0], "criterion": "entropy"}, "takes no weights"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        jsm.threshold([0.0, 1.0], 0.1, **options)


@pytest.mark.optimized  # It shares a program with the test of the operators.
def test_a_bad_traced_logarithm_spoils_its_own_instance(rng):
    costs, logs, nats = wide(rng, np.float32)
    logs[0, 0], logs[1, 4], logs[2] = nan, inf, -inf
    error, p, *_ = operators(costs, np.float32(nats), logs)
    assert_array_equal(np.isnan(error), np.arange(ROWS) < 2)
    assert_array_equal(np.isnan(p).all(1), np.arange(ROWS) < 2)
    assert error[2] == p[2].sum() == 0
