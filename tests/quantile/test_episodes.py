"""Steps that are correlated within episodes."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jsoftmin as jsm
from tests import geometries, oracle


def coverages(rng, episodes, **options):
    """The true coverage of 2,000 calibration sets, whose steps share most of their variance."""
    scores = rng.normal(0, 0.96, (2000, episodes, 1)) + rng.normal(0, 0.28, (2000, episodes, 10))
    return norm.cdf(jax.vmap(lambda x: jsm.conformal_quantile(x, 0.1, **options))(scores))


def test_confidence_holds_by_episode_and_not_by_step(rng):
    assert np.mean(coverages(rng, 60, confidence=0.95) >= 0.9) < 0.8
    by_episode = coverages(rng, 60, confidence=0.95, episode_axis=0)
    assert np.mean(by_episode >= 0.9) >= 0.95
    assert by_episode.mean() < 0.99


def test_coverage_holds_on_average(rng):
    assert coverages(rng, 12).mean() < 0.89
    assert 0.9 <= coverages(rng, 12, episode_axis=0).mean() <= 0.9 + 2 / 13


@pytest.mark.parametrize(("confidence", "needed"), [(None, 9), (0.95, 29)])
def test_it_needs_as_many_episodes_as_it_would_instances(confidence, needed, rng):
    scores, options = rng.random((7, 30), np.float32), {"confidence": confidence, "episode_axis": 1}
    few, enough = (np.arange(30) < n for n in (needed - 1, needed))
    assert jsm.conformal_quantile(scores, 0.1, where=few, **options) == np.inf
    assert jsm.conformal_quantile(scores, 0.1, where=enough, **options) == scores[:, enough].max()


def test_each_episode_counts_once_whatever_its_length(rng, dtype):
    costs = geometries.mixed(rng, 30 * 8, 4, dtype).reshape(30, 8, 4)
    is_real = np.arange(8) < rng.integers(1, 9, (30, 1))
    roots = oracle.thresholds(costs[is_real], 0.1)
    weights = (is_real / is_real.sum(1, keepdims=True))[is_real]
    expected = min(x for x in roots if weights[roots <= x].sum() >= 0.83 * 31)
    costs = np.where(is_real[..., None], costs, np.inf).transpose(2, 1, 0)
    result = jsm.calibrate(costs, 0.1, 0.17, axis=0, episode_axis=-1)
    assert_allclose(result.inv_temp, expected, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episode_axis": -1}, "axis of the candidates"),
        ({"episode_axis": 3}, "not an axis of costs"),
        ({"episode_axis": 0, "groups": 0, "num_groups": 1}, "cannot be combined"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jsm.calibrate(np.ones((2, 3, 4)), 0.1, **options)
