"""`jsoftmin calibrate` on a file of 0.4 GB and one of 4 GB: time and peak resident memory."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks.inputs import ALPHA, TOL, Case

PIECE = Case("mixed", 250_007, 20)
PIECES = (20, 200)
SAMPLE = 1000  # Rows from each piece on which the answer is checked.

# Linux starts a child's peak at its parent's, so the command is run by a small process.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _write(path, pieces):
    """Writes the file a piece at a time, and returns a sample of its rows."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (pieces * PIECE.rows, PIECE.length)}
    sample = []
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for seed in range(pieces):
            costs = inputs.make(PIECE, seed)
            costs.astype("<f4", copy=False).tofile(file)
            sample.append(costs[:SAMPLE].astype(np.float64))
    return np.concatenate(sample)


def _run(path):
    """The command's result, its seconds with start-up, and its peak resident bytes."""
    command = [sys.executable, "-m", "jsoftmin", "calibrate", path, "--json"]
    command += ["--tol", str(TOL), "--alpha", str(ALPHA)]
    output = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command], text=True)
    result, usage = output.splitlines()
    seconds, peak = map(float, usage.split())
    return json.loads(result), seconds, peak * (1 if sys.platform == "darwin" else 1024)


def _coverage(costs, inv_temp):
    excess = costs - costs.min(-1, keepdims=True)
    return np.mean(-np.log(np.exp(-inv_temp * excess).mean(-1)) / inv_temp <= TOL)


def measure():
    for pieces in PIECES:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "costs.npy")
            sample = _write(path, pieces)
            size = path.stat().st_size
            result, seconds, peak = _run(path)
        covered = _coverage(sample, result["inv_temp"])
        assert result["num_instances"] == pieces * PIECE.rows, result
        assert abs(covered - (1 - ALPHA)) < 5 * np.sqrt(ALPHA / len(sample)), (covered, result)
        yield {
            "input": str(PIECE._replace(rows=pieces * PIECE.rows)),
            "file GB": size / 1e9,
            "s": seconds,
            "MB/s": size / 1e6 / seconds,
            "peak RSS MB": peak / 1e6,
            "sample coverage": covered,
        }
