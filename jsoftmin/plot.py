"""Plots of a calibration. Each function draws on the Axes `ax`, or on a new one, and returns it.

They need matplotlib, and cannot be traced. They take `axis`, a prior, `where` and `maximize`
as `jsoftmin.softmin` does. Instances with no finite candidate are left out.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from jsoftmin import baselines, bounds, geometry
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._calibrate.calibrate import calibrate
from jsoftmin._calibrate.conclude import Calibration
from jsoftmin._calibrate.coverage import coverage
from jsoftmin._quantile.rank import check_alpha
from jsoftmin._softmin.landscape import Options, check_options
from jsoftmin._softmin.operators import relaxation_error, softmin
from jsoftmin._threshold.threshold import threshold

try:
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError(
        'Plots need matplotlib. Install it, from the source tree, with: pip install ".[plot]"',
        name="matplotlib",
    ) from error

__all__ = [
    "calibration_curve",
    "coverage_by_group",
    "error_curve",
    "threshold_against_gap",
    "threshold_distribution",
]

_TARGET: dict[str, Any] = {"color": "0.25", "linestyle": "--", "linewidth": 1}
_CALIBRATED: dict[str, Any] = {"color": "C3", "linewidth": 1.5}
_WORST_CASE: dict[str, Any] = {"color": "0.5", "linestyle": ":", "linewidth": 1.5}
_POINTS = 200


def calibration_curve(
    costs: Values,
    tol: float,
    alpha: float = 0.1,
    *,
    inv_temps: Values | None = None,
    ax: Axes | None = None,
    **options: Unpack[Options],
) -> Axes:
    """The conformal quantile of the error against λ (Definition 6), which meets `tol` at λ*.

    Args:
      costs: The calibration instances.
      tol: The tolerance τ, a scalar.
      alpha: The miscoverage level.
      inv_temps: The λ at which to draw the curve. By default they run past the worst case, and the
        view ends at 4τ.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> costs = [[0.0, gap / 50] for gap in range(1, 20)]
      >>> ax = calibration_curve(costs, 0.1, ax=Figure().subplots())
      >>> ax.get_legend_handles_labels()[1]
      ['90% quantile', 'tolerance τ = 0.1', 'calibrated λ* = 5.74', 'worst case λ = 6.93']
    """
    check_options(costs, options)
    result = calibrate(costs, _scalar("tol", tol), alpha, **options)
    if result.is_fallback:
        raise ValueError(
            f"costs has {result.num_instances} instances, too few for a finite quantile at "
            f"alpha={alpha}. Give more, or raise alpha."
        )
    if inv_temps is None:
        marks = [float(x) for x in (result.inv_temp, result.worst_case) if 0 < x < np.inf]
        points = np.linspace(0, 1.25 * max(marks, default=1 / tol), _POINTS)
    else:
        points = _check_inv_temps(inv_temps)
    curve = np.asarray(baselines.calibration_curve(costs, points, alpha, **options))
    ax = _axes(ax)
    ax.plot(points, curve, linewidth=2, label=f"{_percent(1 - alpha)} quantile")
    _mark_tolerance(ax, tol)
    _mark_calibration(ax, result)
    ax.set_xmargin(0)
    ax.set_ylim(0, 4 * tol if inv_temps is None and curve[0] > 4 * tol else None)
    return _finish(ax, "relaxation error")


def error_curve(
    costs: Values,
    inv_temps: Values,
    *,
    tol: float | None = None,
    ax: Axes | None = None,
    **options: Unpack[Options],
) -> Axes:
    """One instance's error against λ, with the bounds of `jsoftmin.bounds`, on log scales.

    Args:
      costs: A single instance.
      inv_temps: The λ at which to draw the curves.
      tol: A tolerance to mark.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> ax = error_curve([0.0, 0.1, 1.0], np.geomspace(1, 100), ax=Figure().subplots())
      >>> print(f"{ax.lines[0].get_ydata()[-1]:.4f}")
      0.0110
    """
    counted = _counted(costs, options)
    if counted.size != 1:
        raise ValueError(f"costs must be one instance, got a batch of {counted.shape}. Pick one.")
    points = _check_inv_temps(inv_temps)
    tol = None if tol is None else _scalar("tol", tol)

    def curve(function: Any) -> np.ndarray:
        values = [function(costs, inv_temp, **options) for inv_temp in points]
        return np.reshape(values, (len(points), -1)).T

    (error,) = curve(relaxation_error)
    ax = _axes(ax)
    ax.plot(points, error, linewidth=2, label="error", zorder=3)
    ax.fill_between(points, *curve(bounds.top_two_gap), alpha=0.15, label="top-two gap bounds")
    ax.plot(points, *curve(bounds.best_near_optimal), "C1-.", label="best near-optimal bound")
    ax.plot(points, *curve(bounds.worst_case), label="worst-case bound", **_WORST_CASE)
    if tol is not None:
        _mark_tolerance(ax, tol)
    ax.set(xscale="log", yscale="log" if (error > 0).any() else "linear")
    return _finish(ax, "relaxation error")


def threshold_distribution(
    costs: Values,
    tol: Values,
    alpha: float = 0.1,
    *,
    ax: Axes | None = None,
    **options: Unpack[Options],
) -> Axes:
    """The distribution function of the thresholds Λ (Definition 5), which passes 1 − α at λ*.

    Its height at λ is the coverage of λ on these instances. The arguments are those of `calibrate`.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> ax = threshold_distribution([[0.0, 0.1], [0.0, 1.0]], 0.1, ax=Figure().subplots())
      >>> print(ax.lines[0].get_ydata())
      [0.  0.5 1. ]
    """
    counted = _counted(costs, options)
    thresholds = np.asarray(threshold(costs, tol, **options))[counted]
    result = calibrate(costs, tol, alpha, **options)
    ax = _axes(ax)
    ax.ecdf(thresholds, linewidth=2.5, label="thresholds Λ", zorder=3)
    _mark_target(ax, alpha)
    _mark_calibration(ax, result)
    ax.set_ylim(0, 1.03)
    return _finish(ax, "share of instances with Λ ≤ λ")


def threshold_against_gap(
    costs: Values,
    tol: Values,
    *,
    groups: Values | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
    **options: Unpack[Options],
) -> Axes:
    """Each instance's threshold Λ against its top-two gap. An infinite gap is not drawn.

    Args:
      costs: The instances.
      tol: As in `threshold`.
      groups: An integer label for each instance, which sets its colour.
      names: The name of group 0, of group 1, and so on.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> ax = threshold_against_gap([[0.0, 1.0]], 0.1, ax=Figure().subplots())
      >>> print(*(f"{x:.2f}" for x in ax.collections[0].get_offsets()[0]))
      1.00 6.92
    """
    counted = _counted(costs, options)
    members = [(None, counted)] if groups is None else list(_members(groups, names, counted))
    thresholds = np.asarray(threshold(costs, tol, **options))
    gaps = np.asarray(geometry.top_two_gap(costs, **options))
    ax = _axes(ax)
    for name, member in members:
        ax.scatter(gaps[member], thresholds[member], 10, alpha=0.6, linewidths=0, label=name)
    if groups is not None:
        ax.legend(loc="lower right", fontsize="small", markerscale=2)
    ax.set(xlabel="top-two gap", ylabel="threshold Λ")
    return ax


def coverage_by_group(
    costs: Values,
    inv_temp: Values | Mapping[str, Values],
    tol: Values,
    alpha: float = 0.1,
    *,
    groups: Values,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
    **options: Unpack[Options],
) -> Axes:
    """The coverage within each group, which the marginal guarantee (Theorem 3) does not promise.

    Args:
      costs: The test instances.
      inv_temp: As in `coverage`, or a mapping from the names of methods to their temperatures.
      tol: As in `coverage`.
      alpha: The miscoverage level, for the line at 1 − α.
      groups: An integer label for each instance.
      names: The name of group 0, of group 1, and so on.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> costs = [[0.0, 0.1], [0.0, 1.0], [0.0, 0.1]]
      >>> ax = coverage_by_group(costs, 2.0, 0.1, groups=[0, 0, 1], ax=Figure().subplots())
      >>> [float(bar.get_height()) for bar in ax.patches]
      [0.5, 1.0]
    """
    check_alpha(alpha)
    members = list(_members(groups, names, _counted(costs, options)))
    methods: Mapping[Any, Any] = inv_temp if isinstance(inv_temp, Mapping) else {None: inv_temp}
    if not methods:
        raise ValueError("inv_temp is an empty mapping. Give at least one method's temperature.")
    labels = sum(i * member for i, (_, member) in enumerate(members))
    shares = [
        np.asarray(coverage(costs, x, tol, groups=labels, num_groups=len(members), **options))
        for x in methods.values()
    ]
    ax = _axes(ax)
    places, width = np.arange(len(members)), 0.85 / len(methods)
    for i, (method, heights) in enumerate(zip(methods, shares, strict=True)):
        bars = ax.bar(places + (i - (len(methods) - 1) / 2) * width, heights, width, label=method)
        ax.bar_label(bars, fmt="%.2f", fontsize="x-small", padding=2, rotation=90 * (width < 0.3))
    _mark_target(ax, alpha)
    ax.set_xticks(places, [name for name, _ in members])
    headroom = 0.1 * math.ceil((len(methods) + 1) / 3)
    ax.set(ylabel="coverage", yticks=np.linspace(0, 1, 6), ylim=(0, 1.2 + headroom))
    ax.legend(loc="upper center", ncols=3, fontsize="small", columnspacing=1, handlelength=1.2)
    return ax


def _counted(costs: Values, options: Options) -> np.ndarray:
    """Which instances have a finite candidate. A plot would drop a NaN in silence."""
    check_options(costs, options)
    best = np.asarray(softmin(costs, np.inf, **options), float)
    checks.require("costs", best, ~np.isnan(best), "free of NaN, or masked there with `where`")
    if not np.isfinite(best).any():
        raise ValueError("costs has no instance with a finite candidate, so nothing can be drawn.")
    return np.isfinite(best)


def _members(
    groups: Values, names: Sequence[str] | None, counted: np.ndarray
) -> Iterator[tuple[Any, np.ndarray]]:
    """The name of each group that occurs, and the mask of its instances."""
    labels = np.asarray(checks.as_integers("groups", groups, "Name them with `names`.", "biu"))
    checks.check_broadcasts("groups", labels.shape, counted.shape, "the batch shape")
    labels = np.broadcast_to(labels, counted.shape)
    if names is not None:
        named = ~counted | ((labels >= 0) & (labels < len(names)))
        checks.require("groups", labels, named, f"indices into the {len(names)} names")
    for label in map(int, np.unique(labels[counted])):
        yield f"group {label}" if names is None else names[label], counted & (labels == label)


def _scalar(name: str, value: Values) -> float:
    array = np.asarray(checks.as_scalar(name, value, "It is drawn as one line."), float)
    checks.require(name, array, (array > 0) & (array < np.inf), "positive and finite")
    return float(array)


def _check_inv_temps(inv_temps: Values) -> np.ndarray:
    points = np.asarray(checks.as_real("inv_temps", inv_temps), float)
    if points.ndim != 1 or not points.size:
        raise ValueError(f"inv_temps must be 1-D and not empty, got shape {points.shape}.")
    checks.require("inv_temps", points, (points >= 0) & (points < np.inf), "finite and at least 0")
    return np.sort(points)


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _percent(share: float) -> str:
    return f"{100 * float(share):g}%"


def _mark_tolerance(ax: Axes, tol: float) -> None:
    ax.axhline(tol, label=f"tolerance τ = {tol:g}", **_TARGET)


def _mark_target(ax: Axes, alpha: float) -> None:
    ax.axhline(1 - float(alpha), label=f"target {_percent(1 - alpha)}", **_TARGET)


def _mark_calibration(ax: Axes, result: Calibration) -> None:
    for name, value, style in (
        ("calibrated λ*", float(result.inv_temp), _CALIBRATED),
        ("worst case λ", float(result.worst_case), _WORST_CASE),
    ):
        if value < np.inf:
            ax.axvline(value, label=f"{name} = {value:.3g}", **style)


def _finish(ax: Axes, ylabel: str) -> Axes:
    ax.set(xlabel="inverse temperature λ", ylabel=ylabel)
    ax.legend(loc="best", fontsize="small", framealpha=0.95)
    return ax
