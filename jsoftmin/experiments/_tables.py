"""Tables 1 to 5 of the paper, each under its grid rule and under the exact rule."""

import functools
import timeit
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jsoftmin._softmin.operators import gibbs_weights
from jsoftmin.experiments import _protocol, _published
from jsoftmin.experiments._populations import experiment2, experiment3
from jsoftmin.experiments._protocol import conformal, draw, operator_scores, rules, select
from jsoftmin.experiments._table import Measurement, Table, summarize

_FORMATS = {"inv_temp": ".3f", "coverage": ".4f", "mean_error": ".5f", "q95_error": ".5f"}
_EXPERIMENT2_RULES = rules(_protocol.experiment2_grid())
_EXPERIMENT2_RUNS, _TIMING_RUNS, _EXPERIMENT3_RUNS = 10, 5, 25
_MIXTURES = {
    "nominal": (0.34, 0.33, 0.33),
    "isolated": (1.0, 0.0, 0.0),
    "few-near": (0.0, 1.0, 0.0),
    "many-near": (0.0, 0.0, 1.0),
}
_EXTREME_MIXTURES = (0.85, 0.10, 0.05), (0.05, 0.10, 0.85)
_SHIFTS = (
    ("nominal", "nominal"),
    ("isolated", "many-near"),
    ("many-near", "isolated"),
    ("isolated", "few-near"),
    ("many-near", "nominal"),
)
_TIMED_LENGTHS, _TIMED_DECISIONS = (10, 20, 50, 100, 200), 100_000


def table1() -> Table:
    """Table 1: coverage and error of five methods on Experiment 2, over 10 runs in float64."""
    title = "Table 1. Methods on Experiment 2: mean (sd) of 10 runs; the paper has one"
    return summarize(title, "method", _FORMATS, _methods(), _published.TABLE1)


def table2() -> Table:
    """Table 2: the conformal rule on three mixtures of Experiment 2, over 10 runs in float64."""
    title = "Table 2. Mixtures of isolated/few-near/many-near: mean (sd) of 10 runs"
    return summarize(title, "mixture", _FORMATS, _mixtures(), _published.TABLE2)


def table3() -> Table:
    """Table 3: the conformal rule under a shift of population, over 10 runs in float64."""
    title = "Table 3. Shift, calibration -> test: mean (sd) of 10 runs; the paper has one"
    return summarize(title, "scenario", _FORMATS, _shifts(), _published.TABLE3)


def table4() -> Table:
    """Table 4: seconds to calibrate and microseconds a decision, here, over 5 runs in float64.

    The costs are uniform on [0, 1), since the paper does not say what it timed. Compilation is
    left out.
    """
    title = "Table 4. Time on this machine (the paper's is MATLAB's): mean (sd) of 5 runs"
    formats = {"calibration_s": ".5f", "online_us": ".3f", "fixed_online_us": ".3f"}
    return summarize(title, "num_candidates", formats, _timings(), _published.TABLE4)


def table5() -> Table:
    """Table 5: six methods on the bandit of Experiment 3, over 25 runs in float64.

    The rows also hold the scores of Figure 3. Returns and adverse rates are fitted, not
    reproduced: see `experiment3`.
    """
    title = "Table 5. Experiment 3: mean (sd) of 25 runs; returns and adverse rates are fitted"
    formats = {name: _FORMATS[name] for name in ("inv_temp", "coverage", "q95_error")}
    formats |= {"mean_return": ".3f", "adverse_rate": ".3f"}
    return summarize(title, "method", formats, _decisions(), _published.TABLE5)


def _methods() -> Iterator[Measurement]:
    for run in range(_EXPERIMENT2_RUNS):
        samples = draw(experiment2, run)
        for method in _protocol.EXPERIMENT2_METHODS:
            for rule, grid in _EXPERIMENT2_RULES.items():
                inv_temp = select(method, samples, grid)
                yield method, rule, operator_scores(samples.test.costs, inv_temp)


def _mixtures() -> Iterator[Measurement]:
    for mixture in _MIXTURES["nominal"], *_EXTREME_MIXTURES:
        yield from _transfer("/".join(f"{share:.2f}" for share in mixture), mixture, mixture)


def _shifts() -> Iterator[Measurement]:
    for source, target in _SHIFTS:
        yield from _transfer(f"{source} -> {target}", _MIXTURES[source], _MIXTURES[target])


def _transfer(
    name: str, source: tuple[float, ...], target: tuple[float, ...]
) -> Iterator[Measurement]:
    """Calibrates on one mixture and tests on another."""
    for run in range(_EXPERIMENT2_RUNS):
        samples = draw(experiment2, run, source)
        test = (samples if target == source else draw(experiment2, run, target)).test
        for rule, grid in _EXPERIMENT2_RULES.items():
            yield name, rule, operator_scores(test.costs, select("ProposedConf", samples, grid))


def _timings() -> Iterator[Measurement]:
    for length in _TIMED_LENGTHS:
        sample = np.random.default_rng(length).random((_TIMED_DECISIONS, length))
        costs, decisions = jax.device_put((sample[: _protocol.CALIBRATION_SIZE], sample))
        decide = functools.partial(gibbs_weights, decisions)
        decide(_protocol.FIXED_INV_TEMP).block_until_ready()
        to_us = 1e6 / _TIMED_DECISIONS
        for rule, grid in rules(_protocol.experiment2_grid(length)).items():
            inv_temp = float(conformal(costs, grid))
            for _ in range(_TIMING_RUNS):
                times = {
                    "calibration_s": _seconds(conformal, costs, grid),
                    "online_us": _seconds(decide, inv_temp) * to_us,
                    "fixed_online_us": _seconds(decide, _protocol.FIXED_INV_TEMP) * to_us,
                }
                yield length, rule, times


def _seconds(function: Callable[..., jax.Array], *arguments: object) -> float:
    return timeit.timeit(lambda: function(*arguments).block_until_ready(), number=1)


def _decisions() -> Iterator[Measurement]:
    for run in range(_EXPERIMENT3_RUNS):
        samples = draw(experiment3, run)
        for method in _protocol.EXPERIMENT3_METHODS:
            for rule, grid in rules(_protocol.EXPERIMENT3_GRID).items():
                inv_temp = select(method, samples, grid)
                scores = operator_scores(samples.test.costs, inv_temp)
                yield method, rule, scores | _protocol.decision_scores(samples.test, inv_temp, run)
