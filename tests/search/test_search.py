"""A seeded search over shapes, types, priors, masks, extreme values and stacked transformations.

A seed draws one program for every function, criterion and mode of differentiation, and puts many
instances through each. For a longer search, give a range of seeds:
``JSOFTMIN_SEEDS=0:10 pytest tests/search/test_search.py --optimize``.
"""

import math
import os

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

from tests.oracle import Instance, floats, measure
from tests.search import programs
from tests.search.programs import CRITERIA, GOALS, KINDS, OPERATORS, WEIGHTS, Program
from tests.search.reference import Long, Rows, Slopes, Sum, total

SEEDS = range(*map(int, os.environ.get("JSOFTMIN_SEEDS", "0:1").split(":")))
UPPER_LIMITS, FLOORS = ["kl", "ess", "entropy"], ["ess", "entropy"]
ACCURACY = {
    np.float32: {"error": 1e-5, "weights": 2e-5, "slope": 1e-4, "window": 1e-4},
    np.float64: {"error": 1e-13, "weights": 1e-11, "slope": 1e-11, "window": 1e-12},
}


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.slow_except(
    "softmin-vjp",
    "mellowmax-jvp",
    "relaxation_error-jvp",
    "gibbs_weights-vjp",
    "log_gibbs_weights-jvp",
    "softmin_gradient-vjp",
    "threshold-vjp",
    "calibrate-error-vjp",
    "coverage-regret",
)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("name", "criterion", "mode"), KINDS)
def test_every_function_criterion_and_mode(name, criterion, mode, seed):
    search(name, criterion, mode, seed, programs.SMALL)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", OPERATORS + WEIGHTS + GOALS)
def test_every_function_on_many_tiles(name, seed):
    kinds = [kind for kind in KINDS if kind[0] == name]
    search(*programs.pick(generator(name, seed), *kinds), seed, programs.LARGE)


def generator(*labels):
    """It depends on the labels alone, so a new case leaves the others as they were."""
    return np.random.default_rng(list(" ".join(map(str, labels)).encode()))


def search(name, criterion, mode, seed, sizes):
    rng = generator(name, criterion, mode, seed)
    program = Program.draw(rng, name, criterion, mode, sizes)
    if np.finfo(Long).eps > np.finfo(program.working).eps / 1000:
        pytest.skip("This platform's long double is too short to judge float64.")
    run = program.compiled()
    for i in range(8 if math.prod(program.batch) * program.length < 10**5 else 3):
        Trial(program, run, rng, is_wild=i % 2 == 1).check()


@pytest.mark.parametrize("criterion", CRITERIA[1:])
def test_the_reference_agrees_with_mpmath(criterion, rng):
    costs, weights = rng.normal(size=(12, 5)), 10 ** rng.uniform(-9, 0, (12, 5))
    costs[::3, 1], weights[::4, 2], costs[::2, 3] = inf, 0, costs[::2, 0]
    weights = (weights > 0) * 1.0 if criterion == "entropy" else weights
    inv_temp = np.logspace(-8, 2, 12)
    rows = Rows(costs, weights, inv_temp[:, None], np.finfo(float))
    pairs = list(zip(map(Instance, costs, weights), inv_temp, strict=True))
    for found, f in [
        (rows.error(), Instance.error),
        (rows.p, Instance.gibbs),
        (rows.slopes("error").parameter.value, Instance.slope),
        (rows.measure(criterion), lambda *x: measure(criterion, *x)),
    ]:
        assert_allclose(np.float64(found.squeeze()), floats([f(*x) for x in pairs]), 1e-12)


class Trial:
    """One call of a program, and what its documentation promises of the result."""

    def __init__(self, program, run, rng, is_wild):
        self.program, self.info = program, np.finfo(program.working)
        self.accuracy = ACCURACY[program.working]
        self.criterion = program.options.get("criterion", "error")
        pools, indices = programs.draw_input(rng, program, is_wild)
        self.arguments = {x: pools[x][indices[x]] for x in pools}

        def sparse(shape, dtype):
            return (rng.integers(-8, 9, shape) / 8 * (rng.random(shape) < 0.7)).astype(dtype)

        # A direction repeats with its instance, and moves a weight in proportion to its size.
        direction = None
        if program.mode == "jvp":
            moved = programs.pick(rng, *program.moving)
            steps = {
                x: sparse(pools[x].shape, pools[x].dtype) * (x == moved) for x in program.moving
            }
            if "weights" in steps:
                steps["weights"] *= np.nan_to_num(pools["weights"], neginf=0)
            direction = {x: steps[x][indices[x]] for x in steps}
            pools |= {f"d_{x}": steps[x] for x in steps}
            indices |= {f"d_{x}": indices[x] for x in steps}
        elif program.mode == "vjp":
            *batch, width = program.result_shape
            is_own = tuple(batch) == indices["costs"].shape
            indices["d"] = indices["costs"] if is_own else rng.integers(2, size=batch)
            pools["d"] = sparse((len(pools["costs"]), width), program.working)
            direction = pools["d"][indices["d"]]
        self.result, self.derivative = run(self.arguments, direction)
        chex.assert_shape(self.result, program.result_shape)
        if program.name in ("threshold", "calibrate"):
            roots, indices["inv_temp"] = np.unique(self.result[..., 0], return_inverse=True)
            pools["inv_temp"] = roots[:, None]

        key = np.zeros(program.batch, np.int64)
        for name, index in indices.items():
            key = key * 31 + index if index is indices["costs"] else key * len(pools[name]) + index
        _, first, self.which = np.unique(key, return_index=True, return_inverse=True)
        self.given = {
            x: pools[x][np.broadcast_to(indices[x], program.batch).ravel()[first]].astype(Long)
            for x in pools
        }
        self._read_instances()

    def _read_instances(self):
        given, program = self.given, self.program
        where = given.get("where", np.ones_like(given["costs"])) > 0
        self.weights = np.where(where, given.get("weights", 1), 0)
        costs = program.sign * given["costs"]
        bad = ~(self.weights >= 0) | ((self.weights > 0) & ~(costs > -inf))
        self.is_bad = bad.any(-1, keepdims=True)
        for name in {"tol", "rtol"} & set(given):
            self.is_bad |= ~(given[name] > 0)
        if program.name not in ("threshold", "calibrate"):
            self.is_bad |= ~(given["inv_temp"] >= 0)
        inv_temp = np.where(given["inv_temp"] < self.info.tiny, 0, given["inv_temp"])
        normalize = program.options.get("normalize", True)
        self.rows = rows = Rows(costs, self.weights, inv_temp, self.info, normalize)
        self.flat = rows.finite_only(0 * np.nan_to_num(inv_temp))
        relative = np.where(self.flat.regret > 0, 128 * self.info.tiny, 0)
        relative = np.maximum(given.get("rtol", inf) * self.flat.regret, relative)
        self.tol = np.fmin(given.get("tol", inf), relative)
        # Derivatives hold squares of these, so their accuracy is asked only well inside the range.
        sizes = np.concatenate([rows.excess, inv_temp, rows.prior, self.weights], -1)
        extreme = (sizes > 0) & (sizes < inf) & (abs(np.log(sizes)) > np.log(self.info.max) / 3.5)
        self.is_extreme = extreme.any(-1, keepdims=True)

    def check(self):
        name = self.program.name
        kind = "operator" if name in OPERATORS else "weights" if name in WEIGHTS else name
        getattr(self, f"check_{kind}")()

    def require(self, what, holds, **shown):
        if not holds.all():
            at = np.unravel_index(np.argmin(holds), holds.shape)
            row = self.which[at[:-1]]
            instance = {x: np.float64(v[row]) for x, v in self.given.items()}
            shown = {x: np.broadcast_to(v, holds.shape)[at] for x, v in shown.items()}
            with np.printoptions(precision=7, threshold=13, linewidth=200):
                pytest.fail(
                    f"{what} at {[*map(int, at)]} and {np.sum(~holds) - 1} more: {shown}\n"
                    f"{instance}\n{self.program}",
                    pytrace=False,
                )

    def everywhere(self, x):
        return np.broadcast_to(x, (len(self.is_bad), x.shape[-1]))[self.which]

    def compare(self, what, found, expected, slack):
        """Within `slack` before the result is rounded to its type. A NaN slack allows anything."""
        info, found = jnp.finfo(found.dtype), found.astype(np.float64)
        slack = slack + float(info.eps) * np.nan_to_num(abs(expected), posinf=0) + float(info.tiny)
        overflows = (found * np.sign(expected) == inf) & (abs(expected) + slack > float(info.max))
        holds = (abs(found - expected) <= slack) | (found == expected) | overflows
        holds |= np.isnan(slack) | (np.isnan(found) & np.isnan(expected))
        self.require(what, holds, found=found, expected=expected, slack=slack)

    def compare_value(self, expected, slack):
        expected, slack = np.where(self.is_bad, nan, expected), np.nan_to_num(slack, posinf=0)
        self.compare("The value", self.result, self.everywhere(expected), self.everywhere(slack))

    def compare_derivative(self, name, expected, rtol=None):
        """Compares the tangent, or the gradient in one argument, summed where that is shared."""
        found = self.derivative if name is None else self.derivative[name]
        slack = (rtol or self.accuracy["slope"]) * expected.size + self.info.tiny**0.5
        slack = np.where(self.is_extreme | ~np.isfinite(expected.value + slack), inf, slack)
        value = np.where(slack == inf, 0, expected.value)
        overflows = self.is_extreme & (total(expected.size) > self.info.max * 2.0**-24)
        is_open = self.is_bad | overflows
        parts = [self.everywhere(x) for x in (value, np.where(is_open, nan, slack))]
        shared = tuple(i for i, n in enumerate(found.shape) if n == 1)
        self.compare(
            f"The derivative in {name}", found, *(x.sum(shared, keepdims=True) for x in parts)
        )

    def check_slopes(self, slopes, rtol=None):
        """For one value an instance."""
        for name, slope in slopes.items():
            is_flat = self.rows.is_empty
            if name in ("costs", "weights"):
                is_flat = is_flat | (self.weights == 0)
            slopes[name] = Sum(*(np.where(is_flat, 0, x) for x in slope))
        slopes["costs"] = slopes["costs"].times(self.program.sign)
        slopes["weights"] = self.by_weights(slopes["weights"])
        if self.program.mode == "jvp":
            tangent = Sum(0, 0)
            for name in self.program.moving:
                step = self.given[f"d_{name}"]
                term = Sum(*(np.where(step == 0, 0, x) for x in slopes[name].times(step)))
                tangent = tangent.plus(term.summed())
            self.compare_derivative(None, tangent, rtol)
        elif self.program.mode == "vjp":
            for name in self.program.moving:
                self.compare_derivative(name, slopes[name].times(self.given["d"]), rtol)

    def by_weights(self, by_logarithms):
        """A zero weight's derivative is left open. A masked one's is 0."""
        is_masked = self.given.get("where", 1) == 0
        return Sum(*(np.where(is_masked, 0, x) for x in by_logarithms.times(1 / self.weights)))

    def check_operator(self):
        rows, sign = self.rows, self.program.sign
        error, slopes = rows.error(), rows.slopes("error")
        self.is_extreme |= error == inf
        slack = self.accuracy["error"] * error + self.info.tiny * self.program.length
        if not rows.normalize:
            slack += 10 * self.info.tiny * self.program.length / rows.inv_temp
        if self.program.name == "relaxation_error":
            self.compare_value(error, slack)
        else:
            side = 1 if rows.normalize else -1
            slack += self.info.eps * abs(rows.best)
            self.compare_value(sign * (rows.best + side * error), slack)
            slopes = Slopes(Sum(rows.p, rows.p_size), *(x.times(side) for x in slopes[1:]))
            slopes = Slopes(*(x.times(sign) for x in slopes))
        self.check_slopes(dict(zip(("costs", "weights", "inv_temp"), slopes, strict=True)))

    def check_weights(self):
        rows, given, rtol = self.rows, self.given, self.accuracy["weights"]
        is_log, p = self.program.name == "log_gibbs_weights", Sum(rows.p, rows.p_size)
        if is_log:
            log_p = np.where(rows.finite, rows.log_density + np.log(rows.prior), -inf)
            self.compare_value(log_p, rtol * (1 + abs(log_p)))
        else:
            if self.program.name == "softmin_gradient":  # A bad instance's masked entries stay 0.
                self.result = np.where(self.everywhere(self.is_bad), nan, self.result).astype(
                    self.result.dtype
                )
            self.compare_value(rows.p, rtol * np.where(rows.p > 1e-6, rows.p, 3 * rows.p_size))

        # Each argument moves the scores log(w) − λδ, of which p is the softmax.
        rate = np.where(rows.inv_temp == inf, nan, rows.inv_temp) * self.program.sign
        factors = {"costs": -rate, "inv_temp": -rows.excess, "weights": 1 / self.weights}
        if self.program.mode == "jvp":
            tangent = Sum(0, 0)
            for name in self.program.moving:
                step = np.where(rows.finite, factors[name] * given[f"d_{name}"], 0)
                term = rows.centred(step)
                if is_log or name != "costs":
                    term = term.plus(Sum(0, abs(step) + total((p.size + rows.share) * abs(step))))
                tangent = tangent.plus(term)
            kept = Sum(1, 1) if is_log else p
            tangent = Sum(
                *(np.where(rows.finite, a * b, 0) for a, b in zip(tangent, kept, strict=True))
            )
            self.compare_derivative(None, tangent)
        elif self.program.mode == "vjp":
            d = given["d"] * (log_p > -inf if is_log else rows.finite)  # −inf has no derivative.
            if is_log:
                loose = exact = Sum.of(d).plus(
                    Sum(-p.value * total(d), (p.size + rows.share) * total(abs(d)))
                )
            else:
                exact = Sum(*(a * b for a, b in zip(p, rows.centred(d), strict=True)))
                loose = exact.plus(Sum(0, p.size * (abs(d) + total(p.size * abs(d)))))
            slopes = {
                "costs": exact.times(-rate),
                "inv_temp": loose.times(-rows.excess).summed(),
                "weights": self.by_weights(loose),
            }
            for name in self.program.moving:
                self.compare_derivative(name, slopes[name])

    def used(self):
        """The share of its tolerance that each instance uses, and by how much that may exceed 1."""
        value = self.rows.measure(self.criterion)
        value = np.where(value < self.info.tiny, 0, value)
        used = (
            self.tol / value
            if self.criterion in FLOORS
            else np.where(value == 0, 0, value / self.tol)
        )
        doubt = 100 * np.finfo(Long).eps
        if self.criterion == "regret":  # A term that underflows counts as 0.
            lost = (self.rows.terms < self.info.tiny) | (
                self.rows.excess > self.info.max * self.tol
            )
            doubt += total(self.rows.p * self.rows.excess * lost) / self.tol
        return used, np.nan_to_num(doubt)

    def is_safe(self, used, doubt):
        """An upper limit that no λ meets has the threshold 0."""
        return (used <= 1 + doubt) | ((self.rows.inv_temp == 0) & (self.criterion in UPPER_LIMITS))

    def is_loose(self, used):
        """Whether λ is needlessly far to the safe side, in a range where that can be helped."""
        rows = self.rows
        is_free = rows.inv_temp == (inf if self.criterion in UPPER_LIMITS else 0)
        is_free |= (self.tol == 0) | (self.tol > self.info.max / 8)
        is_free |= rows.inv_temp < 4 * self.info.tiny
        if "rtol" in self.given:  # A spread that underflows counts as 0.
            is_free |= self.flat.regret < self.info.tiny * self.program.length
        if self.criterion == "regret":
            is_free |= rows.inv_temp * self.tol < -33 * np.log(self.info.tiny) * self.info.tiny
        if not rows.normalize:
            is_free |= rows.inv_temp * self.tol < 10 * self.info.tiny * self.program.length
        return (used < 1 - self.accuracy["window"]) & ~is_free

    def check_threshold(self):
        rows, (used, doubt) = self.rows, self.used()
        holds = np.where(
            rows.is_empty, rows.inv_temp == 0, self.is_safe(used, doubt) & ~self.is_loose(used)
        )
        holds = np.where(self.is_bad, np.isnan(rows.inv_temp), holds)
        self.require("The threshold", self.everywhere(holds), used=self.everywhere(used))
        self.check_root_slopes()

    def check_root_slopes(self):
        if not self.program.mode:
            return
        rows, flat, given = self.rows, self.flat, self.given
        by_costs, by_weights, by_rate = rows.slopes(self.criterion)
        if self.criterion in UPPER_LIMITS:  # The minimiser's is minus the sum of the others.
            by_costs = by_costs.plus(Sum(0, rows.is_tied * total(by_costs.size)))
        is_relative = self.tol < given.get("tol", inf)
        rtol, spread = given.get("rtol", 0) * is_relative, flat.slopes("regret")
        slopes = {
            "costs": by_costs.times(-1).plus(spread.costs.times(rtol)),
            "weights": by_weights.times(-1).plus(spread.log_weights.times(rtol)),
            "tol": Sum.of(1.0 * ~is_relative),
            "rtol": Sum.of(flat.regret * is_relative),
        }
        is_flat = (rows.inv_temp == 0) | (rows.inv_temp == inf)
        both = given.get("tol", nan) / (given.get("rtol", nan) * flat.regret)
        self.is_extreme |= abs(both - 1) < 1e-4
        # The criterion's slope in λ holds 1/Λ², which may overflow on the way to a result of 0.
        if self.criterion != "error":
            self.is_bad |= (rows.inv_temp > 0) & (rows.inv_temp**2 < 1e6 * self.info.tiny)
        if (self.criterion, self.program.mode) == ("regret", "vjp"):  # A limit in the manual.
            on_the_way = np.exp(-rows.log_partition) / abs(by_rate.value)
            self.is_bad |= ~is_flat & (on_the_way > self.info.max / 256)
        for name, slope in slopes.items():
            size = slope.size * by_rate.size / by_rate.value**2
            slopes[name] = Sum(
                *(np.where(is_flat, 0, x) for x in (slope.value / by_rate.value, size))
            )
        self.check_slopes(slopes, 3 * self.accuracy["slope"])

    def pooled(self, x):
        return self.everywhere(x).sum(self.program.pooled, keepdims=True)

    def check_calibrate(self):
        counted, (used, doubt) = ~self.rows.is_empty, self.used()
        n = self.pooled(counted)
        rank = -(-9 * (n + 1) // 10)
        met, loose = (
            self.pooled(counted & x) for x in (self.is_safe(used, doubt), self.is_loose(used))
        )
        holds = np.where(rank > n, met == n, (met >= rank) & (loose < rank))
        holds = np.where(self.pooled(self.is_bad) > 0, np.isnan(self.result), holds)
        self.require("The calibration", holds, met=met, loose=loose, rank=rank, found=self.result)
        if self.program.mode == "vjp" and self.derivative["costs"].shape[:-1] == self.program.batch:
            moves = (self.derivative["costs"] != 0).any(-1, keepdims=True)
            few = moves.sum(self.program.pooled, keepdims=True) <= 1
            self.require("The gradient's one instance", few | np.isnan(self.result))
            is_root = self.everywhere(abs(used - 1) <= self.accuracy["window"])
            self.require("The gradient's instance", ~moves | is_root | np.isnan(self.result))

    def check_coverage(self):
        counted, (used, _) = ~self.rows.is_empty, self.used()
        n, doubt = self.pooled(counted), self.accuracy["window"]
        low, high = (self.pooled(counted & (used <= 1 + x)) / n for x in (-doubt, doubt))
        expected = np.where(self.pooled(self.is_bad) > 0, nan, (low + high) / 2)
        self.compare("The coverage", self.result, expected, np.nan_to_num(high - low) / 2 + 1e-7)
