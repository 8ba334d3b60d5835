"""Times jsoftmin and its peers in one run, after checking that their answers agree."""

import argparse
import functools
import os
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import jsoftmin as jsm
from benchmarks import (
    criteria,
    fields,
    files,
    functions,
    growth,
    inputs,
    interfaces,
    layer,
    operators,
    pairwise,
    peers,
    timing,
)
from benchmarks.inputs import ALPHA, INV_TEMP, TOL

GRID_LIMIT = 5_100_000  # The grid search takes 600 passes, so it skips larger inputs.


def with_gradient(softmin):
    return jax.value_and_grad(lambda costs, inv_temp: softmin(costs, inv_temp).mean())


def calibrate(costs, tol):
    return jsm.calibrate(costs, tol, ALPHA).inv_temp


@functools.cache
def jobs():
    """For each job: its scalar argument, the functions to jit (ours first), and Numba's."""
    thresholds, loops, partitions = {"bisection": peers.bisection_threshold}, {}, {}
    if peers.is_installed("optimistix"):
        thresholds = {
            "plain optimistix": peers.plain_optimistix_threshold,
            "optimistix": peers.optimistix_threshold,
            **thresholds,
        }
    if peers.is_installed("numba"):
        from benchmarks import numba_peers

        loops["numba"] = numba_peers.newton(numba_peers.library_exp)
        loops["numba, own exp"] = numba_peers.newton(numba_peers.polynomial_exp)
        partitions = {name: numba_peers.then_partition(f) for name, f in loops.items()}
    sorts = {name: peers.then_sort(f) for name, f in thresholds.items()}
    softmins = {"ours": jsm.softmin, "logmeanexp": peers.softmin}
    return {
        "softmin": (INV_TEMP, softmins, {}),
        "gradient": (INV_TEMP, {name: with_gradient(f) for name, f in softmins.items()}, {}),
        "threshold": (TOL, {"ours": jsm.threshold, **thresholds}, loops),
        "calibrate": (TOL, {"ours": calibrate, **sorts, "grid": peers.grid_search}, partitions),
    }


def check_agreement(job, name, ours, theirs, case):
    # Roots near 0 are ill-conditioned and the peers' plain log is noisy there; the grid is coarse.
    upper = np.log(case.length) / TOL
    slack = {"softmin": 1e-5, "gradient": 1e-5 / case.rows}.get(job, 3e-3 * upper)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(b, a, 1e-4, slack, err_msg=f"{job}: {name} on {case}")
        if job in ("threshold", "calibrate") and name != "grid":
            assert np.median(np.abs(a - b)) < 1e-4 * upper, f"{job}: {name} on {case}"


def measure(job, case, costs):
    scalar, jittable, loops = jobs()[job]
    arguments = jax.device_put((costs, np.float32(scalar)))
    jax.clear_caches()
    compiled = {
        name: timing.compile_timed(f, *arguments)
        for name, f in jittable.items()
        if name != "grid" or costs.size <= GRID_LIMIT
    }
    calls = {name: call for name, (call, _, _) in compiled.items()}
    calls |= {name: functools.partial(f, costs, np.float32(scalar)) for name, f in loops.items()}
    ours = calls["ours"]()
    for name in list(calls)[1:]:
        check_agreement(job, name, ours, calls[name](), case)
    calls["read"] = timing.compile_timed(jnp.sum, arguments[0])[0]
    calls["read"]()

    seconds = timing.race(calls)
    time, read = seconds.pop("ours"), seconds.pop("read")
    _, compile_seconds, temporary = compiled["ours"]
    return {
        "input": str(case),
        "ms": 1e3 * time,
        "reads": time / read,
        **{f"vs {name}": theirs / time for name, theirs in seconds.items()},
        "compile s": compile_seconds,
        "temp/input": temporary / costs.nbytes,
    }


def summaries(rows, cases):
    for size, wanted in (("small", False), ("large", True)):
        chosen = [row for row, case in zip(rows, cases, strict=True) if case.is_large == wanted]
        names = dict.fromkeys(name for row in chosen for name in row if name.startswith("vs "))
        for label, summary in (("geometric mean", geometric_mean), ("worst", min)):
            ratios = {name: summary(row[name] for row in chosen if name in row) for name in names}
            if ratios:
                yield {"input": f"**{size}, {label}**", **ratios}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    others = {
        "criteria": criteria.measure,
        "operators": operators.measure,
        "interfaces": interfaces.measure,
        "functions": functions.measure,
        "growth": growth.measure,
        "start": growth.start_up,
        "layer": layer.measure,
        "pairwise": pairwise.measure,
        "fields": fields.measure,
        "files": files.measure,
    }
    names = [*jobs(), *others]
    parser.add_argument("--job", action="append", choices=names, help="default: all but files")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the large inputs' rows")
    options = parser.parse_args()
    cases = [x._replace(rows=x.rows * options.scale) if x.is_large else x for x in inputs.CASES]

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores.")
    print("'vs' is the peer's time over ours; 'reads' is our time over that of jnp.sum.")
    for job in options.job or [name for name in names if name != "files"]:
        if job in others:
            rows = list(others[job]())
        else:
            rows = [measure(job, case, inputs.make(case)) for case in cases]
            rows += list(summaries(rows, cases))
        table = tabulate(rows, "keys", "github", floatfmt=".3g")
        print(f"\n### {job}\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
