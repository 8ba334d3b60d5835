"""The promises hold with the errors of a TPU's exp, log and division. No TPU is needed."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin._backend.elementary import divide, exp, expm1, log, log1p
from tests import geometries, oracle
from tests.backend.simulated_tpu import simulate
from tests.oracle import Instance, floats

TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
EDGES = np.float32([0, TINY, 1.5 * TINY, 2**-24, 1 - 2**-24, 1, 3, HUGE / 2, HUGE, inf, nan])
EDGES = np.concatenate([EDGES, -EDGES])
TOLS = {
    "error": [1e-20, 1e-4, 0.05, 0.4],
    "unnormalized": [1e-20, 1e-4, 0.05, 3],
    "regret": [1e-20, 1e-4, 0.05, 0.4],
    "kl": [1e-6, 0.01, 0.3, 2],
    "ess": [0.03, 0.5, 0.9, 0.9999],
    "entropy": [1e-25, 0.07, 1.1, 3],
}


def any_floats(rng, size):
    """Normal numbers of either sign, with exponents spread evenly over the type's range."""
    bits = rng.integers(2**23, 255 * 2**23, size, np.int32)
    return bits.view(np.float32) * rng.choice(np.float32([-1, 1]), size)


def assert_within(found, exact, last_places):
    with np.errstate(over="ignore"):
        nearest = exact.astype(np.float32)
    is_normal = (np.abs(exact) >= TINY) & np.isfinite(nearest)
    assert_array_equal(found[~is_normal], np.where(np.abs(exact) < TINY, 0, nearest)[~is_normal])
    last_place = np.ldexp(1.0, np.frexp(exact[is_normal])[1] - 24)
    assert np.max(np.abs(found[is_normal] - exact[is_normal]) / last_place) <= last_places


def test_logarithms(rng):
    near = np.float32(rng.uniform(-1, 3, 50_000))
    x = np.concatenate([EDGES, any_floats(rng, 50_000), near, 1 + near * 2**-12])
    with np.errstate(all="ignore"):
        expected = np.log(np.float64(x)), np.log1p(np.float64(x))
    for found in simulate(lambda x: (log(x), log1p(x)), x):
        assert_within(found[0], expected[0], 2)
        assert_within(found[1], expected[1], 3)


def test_division(rng):
    whole = np.float32(rng.integers(1, 2**12, (2, 50_000)))  # These quotients must be exact.
    x = np.concatenate([EDGES.repeat(len(EDGES)), any_floats(rng, 100_000), whole.prod(0)])
    y = np.concatenate([np.tile(EDGES, len(EDGES)), any_floats(rng, 100_000), whole[0]])
    with np.errstate(all="ignore"):
        expected = np.float64(x) / y
    for found in simulate(divide, x, y):
        assert_within(found, expected, 0.7)
        assert_array_equal(found[-50_000:], whole[1])


def test_second_derivatives_are_accurate_too(rng):
    def derivative(exp, expm1, log, log1p, divide):
        def f(x, y):
            return (divide(log(x) + expm1(x), log1p(exp(y))) + divide(1, x)).sum()

        return jax.grad(lambda x, y: jax.jvp(f, (x, y), (x, y))[1], (0, 1))

    x, y = np.float32(rng.uniform(2, 3, (5, 1))), np.float32(rng.uniform(-3, -2, 4))
    plain = derivative(jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.divide)
    with jax.enable_x64():
        expected = jax.jit(plain)(np.float64(x), np.float64(y))
    for found in simulate(derivative(exp, expm1, log, log1p, divide), x, y):
        jax.tree.map(lambda a, b: assert_allclose(a, b, 2e-6), found, expected)


def test_exp_exports_inside_a_reducer_for_several_platforms(rng):
    def merge(a, b):
        top = jnp.maximum(a[0], b[0])
        return top, a[1] * exp(a[0] - top) + b[1] * exp(b[0] - top)

    def log_sum_exp(x):
        top, total = jax.lax.reduce((x, jnp.ones_like(x)), (-HUGE, np.float32(0)), merge, (1,))
        return top + log(total)

    x = rng.random((3, 5), np.float32)
    any_matrix = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, n"), x.dtype)
    exported = jax.export.export(jax.jit(log_sum_exp), platforms=("tpu", "cpu", "cuda"))(any_matrix)
    assert_allclose(exported.call(x), np.logaddexp.reduce(np.float64(x), 1), 1e-6)


@pytest.mark.slow_except("error")
@pytest.mark.parametrize("name", TOLS)
def test_thresholds_are_on_the_safe_side(name, rng):
    costs = np.tile(geometries.rows(rng, 26, np.float32), (len(TOLS[name]), 1))
    costs[::5, 1] = inf
    tols, normalize = np.float32(TOLS[name]).repeat(6), name != "unnormalized"
    weights = np.float32(rng.choice([1e-6, 0.3, 1, 5], 26))
    weights = None if name in ("unnormalized", "entropy") else weights
    criterion = name if normalize else "error"
    instances = [Instance(x, weights, normalize) for x in costs]

    def solve(costs, tols, weights):
        options = {"criterion": criterion, "weights": weights, "normalize": normalize}
        roots = jsm.threshold(costs, tols, **options)
        return roots, jsm.coverage(costs, roots, tols, **options)

    def used(instance, root, tol):
        if criterion == "error":
            return instance.error(root) / oracle.exact(tol)
        share = oracle.measure(name, instance, root) / oracle.exact(tol)
        return 1 / max(share, 1e-90) if name in ("ess", "entropy") else share

    is_upper = name in ("kl", "ess", "entropy")
    for roots, covered in simulate(solve, costs, tols, weights):
        shares = floats(list(map(used, instances, roots, tols)))
        assert np.all((shares <= 1) | (is_upper & (roots == 0)))
        assert np.all((shares >= 1 - 1e-4) | (roots == (inf if is_upper else 0)))
        assert round(covered * len(costs)) == np.sum(shares <= 1)


@pytest.mark.slow_except("tpu")
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_masked_calibration_covers(platform, rng):
    """Isolated minima pass or fail together. A GPU's program shows what the faults would do."""
    tol, length = np.float32(0.01), 26
    costs = np.tile(np.float32(rng.uniform(1, 3, length)), (40, 1))
    costs[:, 0] = 0
    counts = np.array([2, 3, 7, 17, length])

    def calibrate(costs, count, tol):
        return jsm.calibrate(costs, tol, where=jnp.arange(length) < count).inv_temp

    found = simulate(jax.vmap(calibrate, (None, 0, None)), costs, counts, tol, platform=platform)
    errors = np.array(
        [
            [oracle.errors(costs[0, :n], x) for n, x in zip(counts, row, strict=True)]
            for row in found
        ]
    )
    assert np.all((errors <= tol) & (errors >= tol * (1 - 1e-4))) == (platform == "tpu")
    assert np.any(errors > tol) == (platform == "cuda")


@pytest.mark.slow_except("26-weighted")
@pytest.mark.parametrize(
    ("length", "form"), [(13, "uniform"), (26, "weighted"), (26, "unnormalized")]
)
def test_the_accuracy_table(length, form, rng):
    inv_temps = np.float32([1e-12, 1e-3, 0.05, 0.3, 1, 4, 30, 1e8]).repeat(6)
    costs = np.tile(geometries.rows(rng, length, np.float32), (8, 1))
    weights = np.float32(rng.choice([1e-6, 0.3, 1, 5], length)) if form == "weighted" else None
    normalize = form != "unnormalized"

    def evaluate(costs, inv_temps, weights):
        options = {"weights": weights, "normalize": normalize}
        slope = jax.grad(lambda x: jsm.softmin(costs, x, **options).sum())(inv_temps)
        error = jsm.relaxation_error(costs, inv_temps, **options)
        return error, jsm.gibbs_weights(costs, inv_temps, weights=weights), slope

    pairs = [(Instance(x, weights, normalize), t) for x, t in zip(costs, inv_temps, strict=True)]
    expected = [
        floats([f(*pair) for pair in pairs])
        for f in (Instance.error, Instance.gibbs, Instance.slope)
    ]
    for error, gibbs, slope in simulate(evaluate, costs, inv_temps, weights):
        assert_allclose(error, expected[0], 1e-5, 1e4 * TINY)
        assert_allclose(gibbs, expected[1], 2e-5, 2e-12)
        assert_allclose(slope, expected[2], 1e-4, 1e4 * TINY)


@pytest.mark.slow
def test_ranks_with_a_confidence():
    """The rank changes where the risk passes the binomial tail, so try just either side of it."""
    n, alpha, misses = 200, Fraction(1, 10), np.arange(12, 18)
    tails = floats(
        [mp.betainc(n - k, k + 1, 0, mp.mpf(9) / 10, regularized=True) for k in misses.tolist()]
    )
    confidences = np.float32(1 - np.concatenate([tails * (1 - 1e-5), tails * (1 + 1e-4)]))

    def rank(scores, confidence):
        return jsm.conformal_quantile(scores, alpha, confidence=confidence)

    scores = np.arange(1, n + 1, dtype=np.float32)
    for found in simulate(jax.vmap(rank, (None, 0)), scores, confidences):
        assert_array_equal(found, np.concatenate([n - misses + 1, n - misses]))


@pytest.mark.slow
def test_a_weighted_quantile_and_its_coverage_are_exact_for_equal_weights():
    def quantile(scores, weight):
        options = {"sample_weight": jnp.full(len(scores), weight)}
        costs = jnp.stack([0 * scores, scores], -1)
        return (
            jsm.conformal_quantile(scores, 0.1, test_weight=weight, **options),
            jsm.coverage(costs, 0.0, 7.6, **options),
        )

    scores = np.arange(1, 21, dtype=np.float32)
    for value, covered in simulate(quantile, scores, np.float32(0.37)):
        assert (value, covered) == (19, 0.75)
