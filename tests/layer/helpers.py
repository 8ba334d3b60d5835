"""What the tests of the layer and of its framework modules share."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import entr, softmax

import jsoftmin as jsm
from jsoftmin import layer
from tests import oracle

# One shape serves nearly all tests, which saves compiling. No step subsamples it.
ROWS, LENGTH, RTOL = 64, 8, 0.2
DEFAULT, RELATIVE = layer.configure(), layer.configure(rtol=RTOL)
FIRST_SHARE, LAST_SHARE = 1 / (1 + np.exp(-6)), 1 / (1 + np.exp(4.5))


def draw(seed=0, rows=ROWS, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=(rows, LENGTH)).astype(dtype)


def train(costs, chosen=DEFAULT, state=None, **options):
    state = layer.init(chosen) if state is None else state
    return layer.apply(chosen, state, costs, training=True, **options)


def running(costs, chosen=DEFAULT, state=None, **options):
    return float(train(costs, chosen, state, **options)[1].inv_temp)


def after(steps, costs, chosen=DEFAULT, state=None):
    """The state after some steps on one batch."""
    for _ in range(steps):
        state = train(costs, chosen, state)[1]
    return state


def certify(costs, chosen=DEFAULT, state=None, **options):
    return layer.calibrate(chosen, layer.init(chosen) if state is None else state, costs, **options)


def spreads(costs):
    return (costs - costs.min(-1, keepdims=True).astype(np.float64)).mean(-1)


def exact_quantile(costs, rtol=RTOL):
    size = spreads(costs)
    scores = oracle.thresholds(costs / size[:, None], rtol) / size
    return np.sort(scores)[jsm.conformal_rank(len(costs), 0.1) - 1]


def mean_entropy(costs, inv_temp):
    return entr(softmax(-float(inv_temp) * costs.astype(np.float64), -1)).sum(-1).mean()


def at_entropy(costs, nats):
    return np.exp(brentq(lambda x: mean_entropy(costs, np.exp(x)) - nats, -30, 30))


def assert_same(state, expected, rtol=2e-5):
    for name, a, b in zip(state._fields, state, expected, strict=True):
        assert_allclose(a, b, rtol=rtol, err_msg=name)
