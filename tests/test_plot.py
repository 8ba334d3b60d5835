import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.image import imread
from numpy.testing import assert_allclose

from jsoftmin import plot
from tests import oracle

COSTS = np.random.default_rng(0).random((39, 5)).astype(np.float32)
GROUPS = np.arange(39) % 2 * 2
TOL, RANK = 0.1, 36
THRESHOLDS = oracle.thresholds(COSTS, TOL)
PLOTS = {
    "calibration_curve": lambda costs, **more: plot.calibration_curve(costs, TOL, **more),
    "threshold_distribution": lambda costs, **more: plot.threshold_distribution(costs, TOL, **more),
    "threshold_against_gap": lambda costs, **more: plot.threshold_against_gap(costs, TOL, **more),
    "coverage_by_group": lambda costs, **more: plot.coverage_by_group(
        costs, 9.0, TOL, groups=np.arange(39) % 2, **more
    ),
}


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def windowless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture(params=["plain", "disguised"])
def given(request):
    """COSTS, or the same as rewards along axis 0, with padding that must not be drawn."""
    if request.param == "plain":
        return COSTS, GROUPS, {}
    rewards = np.pad(-COSTS, [(0, 1), (0, 2)], constant_values=np.nan).T
    rewards[5, :39] = 7
    weights = np.array([3, 3, 3, 3, 3, 0, 0])
    options = {"axis": 0, "maximize": True, "where": ~np.isnan(rewards), "weights": weights}
    return rewards, np.append(GROUPS, 1), options


def line(ax, label):
    (found,) = [x for x in ax.lines if x.get_label().startswith(label)]
    return np.array(found.get_data(), float)


def test_calibration_curve(ax, given):
    costs, _, options = given
    assert plot.calibration_curve(costs, TOL, ax=ax, **options) is ax
    x, y = line(ax, "90% quantile")[:, 1:]
    assert_allclose(y, [np.sort(oracle.errors(COSTS, at))[RANK - 1] for at in x], 1e-4)
    assert_allclose(line(ax, "calibrated")[0], np.sort(THRESHOLDS)[RANK - 1], 1e-4)
    assert_allclose(line(ax, "worst case")[0], np.log(5) / TOL, 1e-4)
    assert_allclose(line(ax, "tolerance")[1], TOL)
    assert ax.get_xlim()[1] > np.log(5) / TOL


def test_calibration_curve_at_chosen_points(ax):
    plot.calibration_curve(COSTS, TOL, 0.25, inv_temps=[8, 2], ax=ax)
    expected = [np.sort(oracle.errors(COSTS, at))[29] for at in (2, 8)]
    assert_allclose(line(ax, "75% quantile"), [[2, 8], expected], 1e-5)


def test_no_line_for_an_infinite_worst_case(ax):
    plot.calibration_curve(COSTS, TOL, weights=np.ones_like(COSTS), ax=ax)
    assert not any("worst" in x.get_label() for x in ax.lines)
    assert np.sort(THRESHOLDS)[RANK - 1] < ax.get_xlim()[1] < np.inf


@pytest.mark.slow_except("float32")
def test_error_curve(ax, dtype):
    values, weights, points = COSTS[0].astype(dtype), [1, 2, 3, 4, 5], np.geomspace(0.1, 99, 9)
    assert plot.error_curve(-values, points, tol=TOL, weights=weights, maximize=True, ax=ax) is ax
    errors = oracle.floats([oracle.Instance(values, weights).error(at) for at in points])
    assert_allclose(line(ax, "error"), [points, errors], 1e-5)
    best, worst = line(ax, "best near-optimal")[1], line(ax, "worst-case")[1]
    assert np.all((errors <= best) & (best <= worst * (1 + 1e-5)))
    band = ax.collections[0].get_paths()[0].vertices
    for at, error in zip(points, errors, strict=True):
        edges = band[band[:, 0] == at, 1]
        assert edges.min() <= error <= edges.max()


def test_an_error_of_zero_can_be_drawn(ax):
    plot.error_curve(np.ones(5), [1, 2], ax=ax).figure.draw_without_rendering()
    assert ax.get_ylim()[0] <= 0


def test_threshold_distribution(ax, given):
    costs, _, options = given
    assert plot.threshold_distribution(costs, TOL, ax=ax, **options) is ax
    expected = [np.sort(THRESHOLDS), np.arange(1, 40) / 39]
    assert_allclose(line(ax, "thresholds")[:, 1:], expected, 1e-3)
    assert_allclose(line(ax, "target")[1], 0.9)


def test_threshold_against_gap(ax, given):
    costs, groups, options = given
    assert (
        plot.threshold_against_gap(costs, TOL, groups=groups, names="abc", ax=ax, **options) is ax
    )
    points = np.stack([np.diff(np.sort(COSTS))[:, 0], THRESHOLDS], -1)
    assert [x.get_label() for x in ax.collections] == ["a", "c"]
    for group, dots in zip([0, 2], ax.collections, strict=True):
        assert_allclose(dots.get_offsets(), points[group == GROUPS], 1e-3)


def test_coverage_by_group(ax, given):
    costs, groups, options = given
    methods = {"low": 9.0, "high": 14.0}
    assert plot.coverage_by_group(costs, methods, TOL, groups=groups, ax=ax, **options) is ax
    assert [x.get_text() for x in ax.get_xticklabels()] == ["group 0", "group 2"]
    for (name, at), bars in zip(methods.items(), ax.containers, strict=True):
        assert bars.get_label() == name
        expected = [np.mean(THRESHOLDS[group == GROUPS] <= at) for group in (0, 2)]
        assert_allclose(bars.datavalues, expected, 1e-6)


@pytest.mark.parametrize("name", PLOTS)
def test_a_new_axes_by_default(windowless, name):
    ax = PLOTS[name](COSTS)
    ax.figure.draw_without_rendering()
    assert ax.has_data()
    assert ax.get_ylabel()


@pytest.mark.parametrize("name", PLOTS)
def test_a_nan_is_not_dropped_in_silence(ax, name):
    costs = COSTS.copy()
    costs[7, 2] = np.nan
    with pytest.raises(ValueError, match=r"costs .*(instance 7|index \[7\])"):
        PLOTS[name](costs, ax=ax)
    assert not ax.has_data()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.calibration_curve(COSTS, TOL, 0.01), "39 instances, too few"),
        (lambda: plot.calibration_curve(COSTS, np.full(39, TOL)), "tol .* scalar"),
        (lambda: plot.calibration_curve(COSTS, 0), "tol must be positive"),
        (lambda: plot.calibration_curve(COSTS, TOL, inv_temps=[[1]]), "inv_temps must be 1-D"),
        (lambda: plot.error_curve(COSTS[0], [1, -1]), "inv_temps must be finite and at least 0"),
        (lambda: plot.error_curve(COSTS, [1]), "one instance"),
        (lambda: plot.threshold_distribution(COSTS + np.inf, TOL), "no instance"),
        (lambda: plot.threshold_against_gap(COSTS, TOL, groups=[0, 1]), "groups has shape"),
        (lambda: plot.threshold_against_gap(COSTS, TOL, groups=GROUPS / 2), "must hold integers"),
        (lambda: plot.threshold_against_gap(COSTS, TOL, groups=GROUPS, names="ab"), "2 names"),
        (lambda: plot.coverage_by_group(COSTS, {}, TOL, groups=GROUPS), "empty mapping"),
        (lambda: plot.coverage_by_group(COSTS, 1, TOL, 90, groups=GROUPS), "alpha must"),
    ],
)
def test_bad_arguments_open_no_figure(windowless, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not pyplot.get_fignums()


@pytest.mark.slow
def test_the_documented_figure(windowless, tmp_path, monkeypatch):
    docs = Path(__file__).parents[1] / "docs"
    blocks = re.findall(r"```python\n(.*?)```", (docs / "reproduction.md").read_text("utf-8"), re.S)
    (code,) = [block for block in blocks if "calibration.png" in block]
    (tmp_path / "docs" / "images").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    made, kept = imread("docs/images/calibration.png"), imread(docs / "images" / "calibration.png")
    assert made.shape == kept.shape
