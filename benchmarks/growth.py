"""Time and temporary memory at the usual size and at ten times that; and the time to start."""

import subprocess
import sys

import jax
import numpy as np

import jsoftmin as jsm
from benchmarks import inputs, timing
from benchmarks.inputs import INV_TEMP, TOL, Case

CASES = [Case("mixed", 700_001, 20), Case("mixed", 14_009, 1000)]
FUNCTIONS = {
    "softmin": (jsm.softmin, INV_TEMP),
    "threshold": (jsm.threshold, TOL),
    "calibrate": (jsm.calibrate, TOL),
}


def measure():
    for case in CASES:
        data = [jax.device_put(inputs.make(case._replace(rows=case.rows * k))) for k in (1, 10)]
        for name, (f, scalar) in FUNCTIONS.items():
            usual, tenfold = (timing.compile_timed(f, x, np.float32(scalar)) for x in data)
            jax.block_until_ready((usual[0](), tenfold[0]()))
            seconds = timing.race({1: usual[0], 10: tenfold[0]})
            yield {
                "function": name,
                "input": str(case),
                "ms": 1e3 * seconds[1],
                "ms at 10×": 1e3 * seconds[10],
                "temp MB": usual[2] / 1e6,
                "temp MB at 10×": tenfold[2] / 1e6,
            }


def start_up():
    commands = {
        "import jax": ["-c", "import jax"],
        "import jsoftmin": ["-c", "import jsoftmin"],
        "jsoftmin demo": ["-m", "jsoftmin", "demo"],
    }
    calls = {
        name: lambda x=x: subprocess.check_output([sys.executable, *x])
        for name, x in commands.items()
    }
    return [{"command": name, "s": time} for name, time in timing.race(calls).items()]
