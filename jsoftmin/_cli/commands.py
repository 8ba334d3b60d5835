"""The commands, their options and their reports."""

import argparse
import json
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import jax
import numpy as np

import jsoftmin as jsm
from jsoftmin._cli.files import add_files, naming
from jsoftmin._criteria import CRITERIA
from jsoftmin._quantile.rank import check_level
from jsoftmin.batches import PartialCalibration

# The library's advice, in the words of the command line.
_AS_OPTIONS = {
    "max_candidates ": "--max-candidates ",
    "enable float64": "pass --float64",
    "Mask it with `where`, or give": "Give",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs one command. Bad input ends it with one line and a non-zero status."""
    parser = argparse.ArgumentParser(prog="jsoftmin", description=jsm.__doc__)
    parser.add_argument("--version", action="version", version=jsm.__version__)
    commands = parser.add_subparsers(required=True)

    demo = commands.add_parser("demo", help="calibrate on a built-in population")
    demo.set_defaults(run=_demo)

    calibrate = commands.add_parser("calibrate", help="calibrate on the costs in files")
    calibrate.set_defaults(run=_calibrate)
    calibrate.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help=".npy or .npz, one instance a row"
    )
    calibrate.add_argument("--tol", type=float, help="the error to allow")
    calibrate.add_argument("--rtol", type=float, help="the same, relative to each row's spread")
    calibrate.add_argument("--criterion", default="error", choices=list(CRITERIA))
    calibrate.add_argument(
        "--confidence",
        type=float,
        help="that these files give the coverage, if their rows are independent",
    )
    calibrate.add_argument("--alpha", type=float, default=0.1, help="miscoverage (default: 0.1)")
    calibrate.add_argument("--key", help="which array of a .npz file to use")
    calibrate.add_argument("--axis", type=int, default=-1, help="candidate axis (default: -1)")
    calibrate.add_argument(
        "--max-candidates", type=int, metavar="N", help="let files differ in width, up to N"
    )
    calibrate.add_argument("--maximize", action="store_true", help="the values are rewards")
    calibrate.add_argument(
        "--float64", action="store_true", help="a slightly softer inv_temp, for use in float64 only"
    )
    calibrate.add_argument("--json", action="store_true", help="print one JSON object")

    reproduce = commands.add_parser("reproduce", help="compute the paper's tables and figures")
    reproduce.set_defaults(run=_reproduce)
    reproduce.add_argument("--out", type=Path, required=True, metavar="DIR", help="where to write")
    reproduce.add_argument("--no-figures", action="store_true", help="tables only: no matplotlib")

    options = parser.parse_args(argv)
    try:
        print(options.run(options))
    except (ImportError, MemoryError, OSError, OverflowError, ValueError) as error:
        cause = str(error) or "out of memory"
        for advice, option in _AS_OPTIONS.items():
            cause = cause.replace(advice, option)
        parser.exit(1, " ".join(f"jsoftmin: {cause}".splitlines()) + "\n")
    except KeyboardInterrupt:
        parser.exit(130)


def _demo(_: argparse.Namespace) -> str:
    from jsoftmin import experiments

    tol, alpha, size, held_out = 0.06, 0.1, 4_000, 50_000
    costs = experiments.experiment2(jax.random.key(0), size + held_out, (0.05, 0.10, 0.85)).costs
    result = jsm.calibrate(costs[:size], tol, alpha)
    covered = jsm.coverage(costs[size:], result.inv_temp, tol)
    return (
        f"Instances of {costs.shape[1]} candidates, most with many near the minimum.\n"
        f"{_report(result, tol, alpha)}\n"
        f"held-out coverage    {covered:.3f} on {held_out:,} new instances"
    )


def _calibrate(options: argparse.Namespace) -> str:
    if options.tol is None and options.rtol is None:
        raise ValueError("give the error to allow, with --tol or --rtol")
    check_level(options.alpha, options.confidence)
    names = ("tol", "rtol", "alpha", "criterion", "confidence")
    goal = {name: getattr(options, name) for name in names}
    # Float32's margin is the wider one, so its result is safe in both types.
    dtype = np.float64 if options.float64 else np.float32
    with jax.enable_x64(options.float64):
        partial = PartialCalibration(
            options.tol,
            rtol=options.rtol,
            maximize=options.maximize,
            criterion=options.criterion,
            max_candidates=options.max_candidates,
        )
        add_files(partial, options.files, options.key, options.axis, dtype)
        result = partial.finish(options.alpha, confidence=options.confidence)
        if not options.json:
            return _report(result, **goal)
        fields = {name: value.item() for name, value in result._asdict().items()}
        fields["dtype"] = dtype.__name__
    # JSON has no infinity.
    return json.dumps({name: "inf" if x == np.inf else x for name, x in (fields | goal).items()})


def _reproduce(options: argparse.Namespace) -> str:
    from jsoftmin import experiments

    with naming(options.out):
        tables = experiments.reproduce(options.out, figures=not options.no_figures)
    written = "table1.csv to table5.csv"
    if not options.no_figures:
        written += " and figure1.png to figure3.png"
    legend = (
        "paper: as published. grid: ours, by the paper's grid search. exact: ours, with no grid.\n"
        "Rounding inv_temp up to the grid is what lifts the conformal coverage from 0.9 to 1.\n"
        "The grids and noise levels, which the paper omits, were fitted to these same tables."
    )
    return "\n\n".join([*map(str, tables.values()), legend, f"Wrote {written} in {options.out}"])


def _report(
    result: jsm.Calibration,
    tol: float | None,
    alpha: float,
    rtol: float | None = None,
    criterion: str = "error",
    confidence: float | None = None,
) -> str:
    limits = [f"{x}{unit}" for x, unit in ((tol, ""), (rtol, " x spread")) if x is not None]
    target = f"{criterion} {'>=' if CRITERIA[criterion].is_floor else '<='} {' and '.join(limits)}"
    target += f" with probability {1 - Decimal(str(alpha))}"
    if confidence is not None:
        target += f", at confidence {confidence}"
    source = f"rank {result.rank:,} of {result.num_instances:,} instances"
    if result.is_fallback:
        source = f"the worst case: too few instances ({result.num_instances:,})"
    if result.is_fallback and result.rank <= result.num_instances:
        source = "the target is out of reach: too many instances meet it at no inv_temp above 0"
    types = "float64 only" if result.inv_temp.dtype == np.float64 else "float32 and float64"
    # All the digits, since a temperature rounded down would lose the guarantee.
    return (
        f"target               {target}\n"
        f"calibrated inv_temp  {result.inv_temp!s} ({source})\n"
        f"worst-case inv_temp  {result.worst_case!s}\n"
        f"safe in              {types}"
    )
