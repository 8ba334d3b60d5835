"""What the tests of the layer and of its framework modules share."""

import functools

import jax
import numpy as np
from numpy.testing import assert_allclose

import jsoftmin as jsm
from jsoftmin import layer
from tests import oracle

DEFAULT, RTOL = layer.configure(), layer.DEFAULT_RTOL
ROWS, LENGTH = 256, 8
LARGEST = np.finfo(np.float32).max
# For programs that run once or twice, which take far longer to optimise than to run.
QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False
quick_jit = functools.partial(jax.jit, compiler_options=QUICK)


def draw(seed=0, rows=ROWS, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=(rows, LENGTH)).astype(dtype)


def train(costs, chosen=DEFAULT, state=None, **options):
    state = layer.init(chosen) if state is None else state
    return layer.apply(chosen, state, costs, training=True, **options)


def running(costs, chosen=DEFAULT, **options):
    return float(train(costs, chosen, **options)[1].inv_temp)


def certify(costs, chosen=DEFAULT, **options):
    return layer.calibrate(chosen, layer.init(chosen), costs, **options)


def both(costs, chosen=DEFAULT):
    return np.array([running(costs, chosen), certify(costs, chosen)[0].inv_temp])


def spreads(costs):
    return (costs - costs.min(-1, keepdims=True).astype(np.float64)).mean(-1)


def exact_quantile(costs, rtol=RTOL):
    size = spreads(costs)
    scores = oracle.thresholds(costs / size[:, None], rtol) / size
    return np.sort(scores)[jsm.conformal_rank(len(costs), 0.1) - 1]


def assert_same(state, expected):
    for name, a, b in zip(state._fields, state, expected, strict=True):
        assert_allclose(a, b, rtol=2e-5, err_msg=name)
