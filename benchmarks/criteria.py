"""Each criterion's `threshold`, as a multiple of that of "error"; and one solve in a loop."""

import functools

import jax

import jsoftmin as jsm
from benchmarks import inputs, timing
from benchmarks.inputs import TOL, Case

CASES = [
    Case("mixed", 800_003, 5),
    Case("paper", 200_003, 20),
    Case("mixed", 30_011, 137),
    Case("crowded", 4001, 1000),
    Case("isolated", 13_001, 300),
]
GOALS = {
    "error": {"tol": TOL},
    "rtol": {"rtol": 0.1},
    "regret": {"tol": TOL, "criterion": "regret"},
    "kl": {"tol": 0.5, "criterion": "kl"},
    "ess": {"tol": 0.5, "criterion": "ess"},
    "entropy": {"tol": 1.0, "criterion": "entropy"},
}
STEPS = 200


def _race(wrap, costs):
    solvers = {name: wrap(functools.partial(jsm.threshold, **x)) for name, x in GOALS.items()}
    calls = {name: functools.partial(jax.jit(f), costs) for name, f in solvers.items()}
    jax.block_until_ready([call() for call in calls.values()])
    return timing.race(calls)


def _row(name, seconds, solves=1):
    error = seconds.pop("error")
    ratios = {goal: time / error for goal, time in seconds.items()}
    return {"input": name, "error ms": 1e3 * error / solves, **ratios}


def measure():
    for case in CASES:
        yield _row(str(case), _race(lambda f: f, jax.device_put(inputs.make(case))))
    rollouts = jax.device_put(inputs.make(Case("mixed", STEPS, 1000)))
    seconds = _race(lambda f: functools.partial(jax.lax.map, f), rollouts)
    yield _row("1x1000 inside scan", seconds, STEPS)
