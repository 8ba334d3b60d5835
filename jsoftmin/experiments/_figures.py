"""Figures 1 to 3 of the paper, panel for panel. Matplotlib is loaded when one is drawn."""

from __future__ import annotations

import importlib
import string
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jsoftmin import geometry
from jsoftmin._calibrate.calibrate import calibrate
from jsoftmin._softmin.operators import gibbs_weights, relaxation_error
from jsoftmin.experiments import _protocol, _tables
from jsoftmin.experiments._populations import REGIMES, experiment1, experiment2, experiment3
from jsoftmin.experiments._protocol import ALPHA, TOL, draw, select
from jsoftmin.experiments._table import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_EXPERIMENT1_TOL = 0.1
_RULE_COLORS = {"grid": "0.7", "exact": "C0"}


def figure1() -> Figure:
    """Figure 1: how the geometry of the costs sets the error, in Experiment 1."""
    figure, (a, b, c, d) = _panels(
        "Figure 1. Geometry and the relaxation error",
        "ab;cd",
        "Error of a typical instance",
        "Sorted excess costs: median and 5–95%",
        "Gibbs weights at λ*, instances of (a)",
        "Test error at λ*",
    )
    with jax.enable_x64():
        samples, names = draw(experiment1, 0), REGIMES[1]
        costs, regime = samples.test
        inv_temp = float(calibrate(samples.calibration.costs, _EXPERIMENT1_TOL, ALPHA).inv_temp)
        errors = np.asarray(relaxation_error(costs, inv_temp))
        excess = np.sort(geometry.excess_costs(costs))
        inv_temps, ranks = np.geomspace(0.5, 120, 100), np.arange(1, costs.shape[1] + 1)
        for index, name in enumerate(names):
            members = np.flatnonzero(regime == index)
            typical = excess[members[np.argsort(errors[members])[len(members) // 2]]]
            curve = relaxation_error(np.tile(typical, (len(inv_temps), 1)), inv_temps)
            a.loglog(inv_temps, curve, linewidth=2, label=name)
            low, median, high = np.quantile(excess[members], [0.05, 0.5, 0.95], axis=0)
            b.plot(ranks, median, marker=".", label=name)
            b.fill_between(ranks, low, high, alpha=0.2)
            c.bar(ranks + 0.28 * (index - 1), gibbs_weights(typical, inv_temp), 0.28, label=name)
    _boxes(d, names, [errors[regime == index] for index in range(len(names))])
    for ax in a, d:
        _level(ax, _EXPERIMENT1_TOL, f"tolerance τ = {_EXPERIMENT1_TOL}")
    a.axvline(inv_temp, color="C3", label=f"calibrated λ* = {inv_temp:.3g}")
    a.set(xlabel="inverse temperature λ", ylabel="relaxation error")
    b.set(xlabel="candidate, by rank", ylabel="excess cost", xticks=[1, 5, 10, 15, 20])
    c.set(xlabel="candidate, by rank", ylabel="Gibbs weight", xticks=[1, 5, 10, 15, 20])
    for ax in a, b, c, d:
        ax.legend(fontsize="small")
    return figure


def figure2() -> Figure:
    """Figure 2: the conformal rule against the baselines, in one run of Experiment 2."""
    from jsoftmin import plot

    figure, (a, b, c, d, e, f) = _panels(
        "Figure 2. Calibration on Experiment 2 (exact rule unless marked)",
        "abc;def",
        "Calibration curve",
        "Selected inverse temperature",
        "Test error",
        "Test coverage by regime",
        "Threshold against gap",
        "Distribution of thresholds",
    )
    methods, names = _protocol.EXPERIMENT2_METHODS, REGIMES[2]
    with jax.enable_x64():
        samples = draw(experiment2, 0)
        calibration, test = samples.calibration, samples.test
        selected = {
            rule: [select(method, samples, grid) for method in methods]
            for rule, grid in _protocol.rules(_protocol.experiment2_grid()).items()
        }
        exact = dict(zip(methods, selected["exact"], strict=True))
        plot.calibration_curve(calibration.costs, TOL, ALPHA, ax=a)
        _bars(b, methods, selected, "inverse temperature λ", ".2f")
        _boxes(c, methods, [np.asarray(relaxation_error(test.costs, x)) for x in exact.values()])
        plot.coverage_by_group(test.costs, exact, TOL, ALPHA, groups=test.regime, names=names, ax=d)
        plot.threshold_against_gap(
            calibration.costs, TOL, groups=calibration.regime, names=names, ax=e
        )
        plot.threshold_distribution(calibration.costs, TOL, ALPHA, ax=f)
    _level(c, TOL, f"tolerance τ = {TOL}")
    c.legend(fontsize="small")
    return figure


def figure3(table: Table | None = None) -> Figure:
    """Figure 3: calibration and decisions in the bandit of Experiment 3.

    Args:
      table: The result of `table5`, to save computing it again.
    """
    from jsoftmin import plot

    figure, (a, b, *rest) = _panels(
        "Figure 3. The bandit of Experiment 3 (bars: mean and sd of 25 runs)",
        "aaabbb;cccddd;eeffgg",
        "Calibration curve, exact rule",
        "Threshold against gap",
        "Coverage",
        "Upper tail of the error",
        "Ambiguous risk: coverage",
        "Ambiguous risk: return (fitted)",
        "Ambiguous risk: adverse rate (fitted)",
    )
    table = _tables.table5() if table is None else table
    with jax.enable_x64():
        sample = draw(experiment3, 0).calibration
        plot.calibration_curve(sample.costs, TOL, ALPHA, ax=a)
        plot.threshold_against_gap(sample.costs, TOL, groups=sample.regime, names=REGIMES[3], ax=b)
    target, methods = (1 - ALPHA, f"target {1 - ALPHA:.0%}"), _protocol.EXPERIMENT3_METHODS
    scores = (
        ("coverage", "coverage", ".2f", target),
        ("q95_error", "95% quantile of the error", ".4f", (TOL, f"tolerance τ = {TOL}")),
        ("ambiguous_coverage", "coverage", ".2f", target),
        ("ambiguous_mean_return", "mean return", ".3f", None),
        ("ambiguous_adverse_rate", "adverse rate", ".3f", None),
    )
    for ax, (column, label, spec, level) in zip(rest, scores, strict=True):
        means, sds = (
            {rule: [table.row(method, rule)[name] for method in methods] for rule in _RULE_COLORS}
            for name in (column, f"{column}_sd")
        )
        if level:
            _level(ax, *level)
        _bars(ax, methods, means, label, spec, sds)
    return figure


def _panels(title: str, layout: str, *titles: str) -> tuple[Figure, list[Axes]]:
    importlib.import_module("jsoftmin.plot")  # Its ImportError says how to install matplotlib.
    from matplotlib.figure import Figure

    rows = layout.split(";")
    size = 4.6 * max(len(set(row)) for row in rows), 3.9 * len(rows)
    figure = Figure(size, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    panels = figure.subplot_mosaic(layout)
    for letter, text in zip(string.ascii_lowercase, titles, strict=False):
        panels[letter].set_title(f"({letter}) {text}", loc="left")
    return figure, list(panels.values())


def _level(ax: Axes, value: float, label: str) -> None:
    ax.axhline(value, color="0.25", linestyle="--", linewidth=1, label=label)


def _name_places(ax: Axes, names: Sequence[str]) -> None:
    slant: dict[str, Any] = {"rotation": 25, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(names)), names, **(slant if len(names) > 3 else {}))


def _boxes(ax: Axes, names: Sequence[str], errors: Sequence[np.ndarray]) -> None:
    ax.boxplot(
        errors,
        positions=range(len(names)),
        whis=(0, 100),
        patch_artist=True,
        boxprops={"facecolor": "0.88"},
        medianprops={"color": "black"},
    )
    _name_places(ax, names)
    ax.set_ylabel("relaxation error (whiskers: range)")
    ax.set_ylim(0, 1.2 * max(map(np.max, errors)))


def _bars(
    ax: Axes,
    methods: Sequence[str],
    heights: dict[str, list[float]],
    label: str,
    spec: str,
    sds: dict[str, list[float]] | None = None,
) -> None:
    """A bar for each method under each rule."""
    for shift, (rule, color) in zip((-0.2, 0.2), _RULE_COLORS.items(), strict=True):
        places, spread = np.arange(len(methods)) + shift, sds[rule] if sds else None
        bars = ax.bar(places, heights[rule], 0.4, yerr=spread, color=color, label=f"{rule} rule")
        ax.bar_label(bars, fmt=f"%{spec}", fontsize="x-small", padding=3, rotation=90)
    _name_places(ax, methods)
    ax.set_ylabel(label)
    # Room for the labels and the legend, and below zero only if a bar points that way.
    low, high = (ax.dataLim.y0 if min(map(min, heights.values())) < 0 else 0), ax.dataLim.y1
    ax.set_ylim(1.6 * low, high + 0.45 * (high - low))
    if label == "coverage":
        ax.set_yticks(np.linspace(0, 1, 6))
    ax.legend(loc="upper center", ncols=3, fontsize="small", columnspacing=1, handlelength=1.2)
