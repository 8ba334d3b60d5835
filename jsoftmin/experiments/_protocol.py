"""One run of an experiment: its samples, the temperature that a method selects, and its scores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jsoftmin import baselines
from jsoftmin._calibrate.calibrate import calibrate
from jsoftmin._calibrate.coverage import coverage
from jsoftmin._softmin.operators import gibbs_weights, relaxation_error
from jsoftmin.experiments._populations import REGIMES, RISKY

TOL, ALPHA = 0.06, 0.1
CALIBRATION_SIZE, TEST_SIZE, ORACLE_SIZE = 800, 6_000, 15_000
FIXED_INV_TEMP, GREEDY_INV_TEMP = 12.0, 1e6
EXPERIMENT2_METHODS = ("ProposedConf", "GlobalFixed", "MeanRisk", "WorstCase", "OracleCal")
EXPERIMENT3_METHODS = (
    "ProposedConf",
    "FixedSoftmax",
    "MeanRisk",
    "WorstCase",
    "OracleCal",
    "Greedy",
)
EXPERIMENT3_GRID = np.linspace(1, 120, 500)


def experiment2_grid(num_candidates: int = 20) -> np.ndarray:
    """The paper's "adaptively enlarged" grid, as fitted: 1 to 75 for 20 candidates."""
    return np.linspace(1, math.ceil(1.5 * math.log(num_candidates) / TOL), 600)


def rules(grid: np.ndarray) -> dict[str, np.ndarray | None]:
    """The `grid` argument of each rule."""
    return {"grid": grid, "exact": None}


class Samples(NamedTuple):
    """Three independent samples of one population, as NumPy arrays."""

    calibration: Any
    test: Any
    oracle: Any


def draw(generator: Callable[..., Any], run: int, *mixture: tuple[float, ...]) -> Samples:
    """The samples of a numbered run. They are cut from one draw, which compiles once."""
    ends = np.cumsum([0, CALIBRATION_SIZE, TEST_SIZE, ORACLE_SIZE])
    sample = jax.device_get(generator(jax.random.key(run), ends[-1], *mixture))
    parts = map(slice, ends, ends[1:])
    return Samples(*(sample._make(x[part] for x in sample) for part in parts))


def conformal(costs: Any, grid: np.ndarray | None) -> Any:
    """The conformal temperature: on `grid`, or exact if there is none."""
    if grid is None:
        return calibrate(costs, TOL, ALPHA).inv_temp
    return baselines.grid_conformal(costs, TOL, ALPHA, grid=grid)


def select(method: str, samples: Samples, grid: np.ndarray | None) -> float:
    """The inverse temperature that one of the paper's methods selects."""
    costs, regime = samples.calibration.costs, samples.calibration.regime
    methods: dict[str, Callable[[], Any]] = {
        "ProposedConf": lambda: conformal(costs, grid),
        "OracleCal": lambda: conformal(samples.oracle.costs, grid),
        "GlobalFixed": lambda: baselines.global_fixed(
            costs, TOL, ALPHA, groups=regime, num_groups=3, grid=grid
        ),
        "MeanRisk": lambda: baselines.mean_risk(costs, TOL, grid=grid),
        "WorstCase": lambda: baselines.worst_case(costs, TOL),
        "FixedSoftmax": lambda: FIXED_INV_TEMP,
        "Greedy": lambda: GREEDY_INV_TEMP,
    }
    return float(methods[method]())


def operator_scores(costs: Any, inv_temp: float) -> dict[str, float]:
    """How near the soft-min stays to the minimum on a test sample."""
    errors = np.asarray(relaxation_error(costs, inv_temp))
    return {
        "inv_temp": inv_temp,
        "coverage": float(coverage(costs, inv_temp, TOL)),
        "mean_error": errors.mean(),
        "q95_error": np.quantile(errors, 0.95),
    }


def decision_scores(test: Any, inv_temp: float, run: int) -> dict[str, float]:
    """How the Gibbs policy fares on a bandit. Within a run, all methods draw the same numbers."""
    policy = np.asarray(gibbs_weights(test.costs, inv_temp))
    rows = np.arange(len(policy))
    uniform = np.random.default_rng(run).random((len(policy), 1))
    action = (policy.cumsum(-1)[:, :-1] <= uniform).sum(-1)
    rewards, adverse = test.rewards[rows, action], test.adverse[rows, action]
    ambiguous = test.regime == REGIMES[3].index("ambiguous-risk")
    return {
        "mean_return": rewards.mean(),
        "adverse_rate": adverse.mean(),
        "best_action_probability": policy[rows, test.true_values.argmax(-1)].mean(),
        "risky_rate": RISKY[action].mean(),
        "ambiguous_coverage": float(coverage(test.costs, inv_temp, TOL, where=ambiguous[:, None])),
        "ambiguous_mean_return": rewards[ambiguous].mean(),
        "ambiguous_adverse_rate": adverse[ambiguous].mean(),
    }
