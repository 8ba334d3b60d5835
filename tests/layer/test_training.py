"""The default layer trains k-means on the digits, whatever the units of its costs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import jsoftmin as jsm
from jsoftmin import layer
from tests import oracle

HEADS, STEPS, BATCH, SEEDS = 10, 400, 64, 3
UNITS = (0.01, 1.0, 100.0)
SETTINGS = layer.configure()


def costs_of(heads, targets, unit):
    return unit * ((heads - targets[:, None]) ** 2).sum(-1)


def trainer(reduce):
    @jax.jit
    def train(heads, batches, unit):
        # Adam's eps has the units of a gradient.
        optimizer = optax.adam(optax.cosine_decay_schedule(0.03, STEPS), eps=1e-8 * unit)

        def loss(heads, state, batch):
            values, state = reduce(state, costs_of(heads, batch, unit))
            return values.mean(), state

        def step(carry, batch):
            heads, moments, state = carry
            grads, state = jax.grad(loss, has_aux=True)(heads, state, batch)
            updates, moments = optimizer.update(grads, moments)
            return (optax.apply_updates(heads, updates), moments, state), None

        start = heads, optimizer.init(heads), layer.init(SETTINGS)
        return jax.lax.scan(step, start, batches)[0][::2]

    return train


def test_training_in_any_units(rng):
    soft = trainer(lambda state, costs: layer.apply(SETTINGS, state, costs, training=True))
    hard = trainer(lambda state, costs: (jnp.min(costs, -1), state))
    digits = rng.permutation(np.float32(load_digits().data / 16))
    seen, test = np.split(digits, [1200])
    shares = []
    for _ in range(SEEDS):
        start = rng.normal(0, 0.1, (HEADS, 64)).astype(np.float32)
        batches, losses = rng.choice(seen, (STEPS, BATCH)), []
        for unit in UNITS:
            heads, state = soft(start, batches, unit)
            heads = np.asarray(heads)
            costs = costs_of(heads, test, unit)
            losses.append(costs.min(-1).mean() / unit)
            assert np.sum(np.bincount(costs.argmin(-1)) > len(test) / 100) >= 0.7 * HEADS
            assert np.sort(costs_of(heads, heads, 1), -1)[:, 1].min() > 0.5
        assert_allclose(losses, losses[1], rtol=0.01)
        assert max(losses) < 0.9 * costs_of(hard(start, batches, 1.0)[0], test, 1).min(-1).mean()

        for _ in range(30):  # The unseen digits are the population.
            result, state = layer.calibrate(SETTINGS, state, rng.choice(costs, 256))
            allowed = layer.DEFAULT_RTOL * (costs - costs.min(-1, keepdims=True)).mean(-1)
            shares.append(np.mean(oracle.errors(costs, result.inv_temp) <= allowed))
        found = jsm.coverage(costs, result.inv_temp, rtol=layer.DEFAULT_RTOL)
        assert_allclose(found, shares[-1], atol=1e-3)
    # The guarantee is an average over calibration sets; this allows three standard errors.
    assert 0.9 - 3 * np.std(shares) / len(shares) ** 0.5 <= np.mean(shares) < 0.93
