"""The core functions in one form, for the tests of transformations."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsoftmin as jsm

FUNCTIONS = {
    "softmin": jsm.softmin,
    "weights": lambda x, t, **k: (jsm.gibbs_weights(x, t, **k) * x).sum(-1),
    "error": jsm.relaxation_error,
    "threshold": jsm.threshold,
    "calibrate": lambda x, t, **k: jsm.calibrate(x, t, **k).inv_temp,
}
every_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


def with_gradient(f):
    return jax.value_and_grad(lambda x, t: f(x, t).sum(), (0, 1))


def assert_close(a, b):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert_allclose(x, y, 1e-4, 1e-5 * np.abs(y).max())
