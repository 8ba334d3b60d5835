"""Every entry point with every option: it matches a NumPy oracle, or refuses with a reason."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binom

import jsoftmin as jsm
from jsoftmin import online, pairwise
from jsoftmin.batches import Batch
from tests import geometries
from tests.calibrate import sampling

SIZE, TOL, ALPHA, INV_TEMP = 60, 0.05, 0.25, 12.0
_rng = np.random.default_rng(0)
COSTS = geometries.mixed(_rng, SIZE, 4)
LABELS, RATIOS = _rng.integers(2, size=SIZE), _rng.integers(1, 9, SIZE)
SCALE = np.float32(1 + COSTS[:, 0] ** 2)
OPTIONS = {
    "criterion": {"criterion": "regret"},
    "normalize": {"normalize": False},
    "rtol": {"rtol": 0.2},
    "confidence": {"confidence": 0.9},
    "groups": {"groups": LABELS, "num_groups": 2},
    "sample_weight": {"sample_weight": RATIOS},
    "axis_name": {"axis_name": "shards"},
}
POOLING = ["confidence", "groups", "sample_weight", "axis_name"]


class Oracle:
    def __init__(self, option):
        self.option = option
        name = {"criterion": "regret", "normalize": "unnormalized"}.get(option, "error")
        self.spread = sampling.values("regret", COSTS, 0)
        tol = np.minimum(TOL, 0.2 * self.spread) if option == "rtol" else TOL
        low, self.roots = np.zeros(SIZE), np.full(SIZE, 1e4)
        for _ in range(50):
            middle = (low + self.roots) / 2
            met = sampling.meets(name, COSTS, middle, tol)
            low, self.roots = np.where(met, low, middle), np.where(met, middle, self.roots)
        self.values = sampling.values(name, COSTS, INV_TEMP)
        self.is_covered = self.values <= tol
        self.weights = np.atleast_2d(
            {"groups": [LABELS == 0, LABELS == 1], "sample_weight": RATIOS}.get(option, [1] * SIZE)
        )

    def mean(self, x):
        return np.squeeze([np.average(x, weights=w) for w in self.weights])

    def quantile(self, x, coverage=1 - ALPHA, test_weight=1):
        order, found = np.argsort(x), []
        for weights in self.weights:
            needed = coverage * (weights.sum() + test_weight)
            if self.option == "confidence":
                needed = binom.ppf(0.9, SIZE, coverage) + 1
            found.append(x[order][np.cumsum(weights[order]) >= needed - 1e-9][0])
        return np.squeeze(found)


def guarantee(options):
    return options | {"alpha": ALPHA} | ({"test_weight": 1} if "sample_weight" in options else {})


def lazy(f, costs, *arguments, **options):
    return f(lambda row, pick: (row * pick).sum(), costs, np.eye(4), *arguments, **options)


def diagnose(costs, _, options):
    report = jsm.diagnose(costs, INV_TEMP, TOL, **options)
    return report.coverage, report.error_q90, report.error_worst, report.zero_share


def in_batches(costs, _, options):
    options = guarantee(options)
    own = {name: options.pop(name) for name in ("groups", "sample_weight") if name in options}
    parts = np.s_[:7], np.s_[7:]
    batches = [Batch(costs[i], **{name: x[i] for name, x in own.items()}) for i in parts]
    return jsm.calibrate_batches(batches, TOL, **options).inv_temp


def track(costs, _, options):
    step = {name: options.pop(name) for name in ("groups", "sample_weight") if name in options}
    tracker = online.tracker(TOL, ALPHA, scale=INV_TEMP, **options)
    start = tracker.init(4, INV_TEMP)
    covered, state = tracker.update(costs, start, **step)
    return covered, 1 - ALPHA - (state.level - start.level) / 0.02


# A call, what it should give, and the options that it refuses.
TABLE = {
    "calibrate": (
        lambda costs, _, options: jsm.calibrate(costs, TOL, **guarantee(options)).inv_temp,
        lambda oracle: oracle.quantile(oracle.roots),
        [],
    ),
    "calibrate_scaled": (
        lambda costs, s, options: jsm.calibrate_scaled(costs, TOL, scale=s, **guarantee(options))[
            0
        ],
        lambda oracle: oracle.quantile(oracle.roots / SCALE),
        [],
    ),
    "certified_tol": (
        lambda costs, _, options: jsm.certified_tol(costs, INV_TEMP, **guarantee(options)),
        lambda oracle: oracle.quantile(oracle.values),
        ["rtol"],
    ),
    "calibrate_batches": (in_batches, lambda oracle: oracle.quantile(oracle.roots), ["axis_name"]),
    "threshold": (
        lambda costs, _, options: jsm.threshold(costs, TOL, **options),
        lambda oracle: oracle.roots,
        POOLING,
    ),
    "coverage": (
        lambda costs, _, options: jsm.coverage(costs, INV_TEMP, TOL, **options),
        lambda oracle: oracle.mean(oracle.is_covered),
        ["confidence"],
    ),
    "diagnose": (
        diagnose,
        lambda oracle: (
            oracle.mean(oracle.is_covered),
            oracle.quantile(oracle.values, 0.9, 0),
            oracle.quantile(oracle.values, 1, 0),
            oracle.mean(oracle.roots < 1e-9),
        ),
        ["confidence"],
    ),
    "pairwise.calibrate": (
        lambda costs, _, options: lazy(pairwise.calibrate, costs, TOL, **guarantee(options))[0],
        lambda oracle: oracle.quantile(oracle.roots),
        [],
    ),
    "pairwise.threshold": (
        lambda costs, _, options: lazy(pairwise.threshold, costs, TOL, **options),
        lambda oracle: oracle.roots,
        POOLING,
    ),
    "pairwise.coverage": (
        lambda costs, _, options: lazy(pairwise.coverage, costs, INV_TEMP, TOL, **options),
        lambda oracle: oracle.mean(oracle.is_covered),
        ["confidence"],
    ),
    "tracker": (track, lambda oracle: [oracle.mean(oracle.is_covered)] * 2, ["confidence"]),
}


@pytest.mark.slow_except(
    "calibrate", "criterion", "diagnose-groups", "tracker-sample_weight", "calibrate_batches-groups"
)
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", TABLE)
def test_the_whole_table(name, option):
    call, expected, refused = TABLE[name]
    f = functools.partial(call, options=dict(OPTIONS[option]))
    if option in refused:
        with pytest.raises(TypeError, match=rf"takes no {option}: \w+ \w+ \w+"):
            f(COSTS, SCALE)
        return
    arguments = COSTS, SCALE
    if option == "axis_name":
        f = jax.vmap(f, out_axes=None, axis_name="shards")
        arguments = COSTS.reshape(3, -1, 4), SCALE.reshape(3, -1)
    f = f if call is in_batches else jax.jit(f)
    assert_allclose(f(*arguments), expected(Oracle(option)), 2e-4, 2e-4)


def test_a_certified_tolerance_can_be_relative():
    oracle = Oracle(None)
    found = jsm.certified_tol(COSTS, INV_TEMP, ALPHA, relative=True)
    assert_allclose(found, oracle.quantile(oracle.values / oracle.spread), 1e-4)
    assert_allclose(jsm.coverage(COSTS, INV_TEMP, rtol=found), 46 / SIZE, 1e-6)
    assert jsm.certified_tol(COSTS, INV_TEMP, 0.001, relative=True) == np.inf


def test_a_scaled_calibration_looks_up_each_group():
    result = jsm.ScaledCalibration(np.float32([2, 3]), np.float32(20), 0, 0, False, False)
    assert_allclose(result.inv_temp([1, 2, 9], groups=[1, 0, 1]), [3, 4, 20], 1e-5)
    traced = jax.jit(lambda groups: result.inv_temp(1.0, groups))
    assert np.isnan(traced(np.array([-1, 2]))).all()
    with pytest.raises(ValueError, match="each new instance's group"):
        result.inv_temp([1, 2, 9])
