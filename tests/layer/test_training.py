"""The layer in whole training runs, on tasks of the benchmark."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsoftmin as jsm
from benchmarks import layer_tasks
from benchmarks.layer_trials import over_seeds, trial
from jsoftmin import layer

pytestmark = pytest.mark.slow


def loss_with(settings, task):
    reduce = functools.partial(layer.apply, settings, training=True)
    inv_temp = functools.partial(layer.inv_temp, settings)
    return over_seeds(functools.partial(trial, task, reduce, inv_temp, layer.init(settings)))()


def test_heads_that_start_far_away_come_into_use(rng):
    task = layer_tasks.blobs_from_afar(rng)
    hard = loss_with(layer.configure(inv_temp=np.inf), task)
    assert loss_with(layer.configure(), task) < hard / 5


def test_spare_heads_do_not_merge(rng):
    task = layer_tasks.spare_heads(rng)
    hard = loss_with(layer.configure(inv_temp=np.inf), task)
    assert loss_with(layer.configure(), task) < 1.1 * hard


@pytest.mark.parametrize(("noise", "scale"), [(0.7, 0.04), (2.0, 1.0)])
def test_a_contrastive_loss_does_not_run_away_from_any_start(noise, scale, rng):
    task = layer_tasks.contrastive(rng, noise)
    scaled = task._replace(init=lambda key: jax.tree.map(lambda x: scale * x, task.init(key)))

    def fixed(state, costs):
        return jsm.log_gibbs_weights(costs, 1.0), state

    expected = over_seeds(functools.partial(trial, task, fixed, lambda _: 1.0, None))()
    assert_allclose(loss_with(layer.configure(output="log_weights"), scaled), expected, rtol=0.15)
