"""Solves a batch on the device, and keeps the thresholds of its instances on the host."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jsoftmin._base import checks
from jsoftmin._base.checks import Axis
from jsoftmin._calibrate.scores import describe_cost, refuse_bad_costs, thresholds_and_counted
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._threshold.goal import Goal, check_goal
from jsoftmin.batches._blocks import Batch, blocks


class Kept(NamedTuple):
    """What some instances leave behind: 1-D arrays, of which the last two may be None."""

    thresholds: np.ndarray
    groups: Any = None
    sample_weight: Any = None


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `calibrate` that all batches share, as plain Python values.

    Attributes:
      masks_infinite_costs: True only for ``"kl"`` and ``"ess"`` in a file of format 1, whose
        thresholds left out the candidates of cost +inf.
    """

    tol: float | None
    rtol: float | None
    weights: list[float] | None
    maximize: bool
    criterion: str
    normalize: bool
    num_groups: int | None
    log_weights: list[float] | None = None
    masks_infinite_costs: bool = False

    def check(self, batch: Batch, axis: Axis = -1) -> tuple[Arguments, Goal]:
        """The checked arguments of a batch that fits in memory."""
        source = self if batch.prior is None else batch
        prior = source.weights, source.log_weights
        tol = self.tol if batch.tol is None else batch.tol
        rtol = self.rtol if batch.rtol is None else batch.rtol
        given = check_arguments(
            batch.costs, axis, *prior, batch.where, self.maximize, self.normalize
        )
        return given, check_goal(given, tol, rtol, self.criterion, self.normalize)


def solve_whole(settings: Settings, batch: Batch, axis: Axis) -> Iterator[tuple[Kept, int]]:
    """As `solve_blocks`, for a batch that is solved on the devices where it lies."""
    given, goal = settings.check(batch, axis)
    roots, counted = map(np.asarray, _solve(given, goal, settings.masks_infinite_costs))
    yield _keep(batch, given, roots, counted, describe_cost), roots.size


def solve_blocks(
    settings: Settings, batch: Batch, axis: Axis, width: int
) -> Iterator[tuple[Kept, int]]:
    """For each block, what its instances leave behind and how many were read.

    Every result has been waited for by the end, so the caller is then free to reuse its arrays.
    """

    def start(window: tuple[slice, ...], rows: Batch) -> Callable[[], tuple[Kept, int]]:
        try:
            given, goal = settings.check(rows)
        except ValueError:  # Checking the whole batch gives the same error, with the right index.
            like = jax.ShapeDtypeStruct(batch.costs.shape, working_type(batch.costs.dtype))
            jax.eval_shape(lambda costs: settings.check(batch._replace(costs=costs), axis), like)
            raise
        solved = _solve(given, goal, settings.masks_infinite_costs)
        corner, shape = [x.start for x in window], [x.stop - x.start for x in window]

        def describe(value: Any, row: tuple[int], candidate: int) -> str:
            instance = np.add(corner, np.unravel_index(row[0], shape)).astype(int)
            return describe_cost(value, tuple(instance.tolist()), candidate)

        def wait() -> tuple[Kept, int]:
            roots, counted = map(np.asarray, solved)
            is_real = np.arange(len(roots)) < math.prod(shape)
            return _keep(rows, given, roots, counted & is_real, describe), math.prod(shape)

        return wait

    # Each block is read while the one before is being solved.
    started = itertools.chain(itertools.starmap(start, blocks(batch, axis, width)), [None])
    return (wait() for wait, _ in itertools.pairwise(started) if wait)


def kth_threshold(parts: Sequence[Kept], rank: int) -> np.floating:
    """The `rank`-th smallest, from 1, with no copy. Non-negative floats sort as their bits do."""
    dtype = parts[0].thresholds.dtype
    keys = [part.thresholds.view(f"i{dtype.itemsize}") for part in parts]
    patterns = range(np.array(np.inf, dtype).view(keys[0].dtype).item())
    found = bisect.bisect_left(
        patterns, rank, key=lambda x: sum(int(np.count_nonzero(k <= x)) for k in keys)
    )
    return keys[0].dtype.type(found).view(dtype)


def joined(parts: Sequence[Kept]) -> Kept:
    """All the parts as one."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


def working_type(dtype: np.dtype) -> np.dtype:
    """The type that `calibrate` computes in for costs of this type."""
    return checks.working_dtype(checks.float_type(dtype))


@functools.partial(jax.jit, static_argnums=2)
def _solve(given: Arguments, goal: Goal, masks_infinite_costs: bool) -> tuple[Array, Array]:
    candidates = given.candidates()
    candidates = candidates.finite_only() if masks_infinite_costs else candidates
    return thresholds_and_counted(candidates, goal)


def _keep(batch: Batch, given: Arguments, roots: np.ndarray, counted: Any, describe: Any) -> Kept:
    if np.isnan(roots).any():  # It would else be ranked as if it were a number.
        refuse_bad_costs(given.candidates(), describe)
        raise ValueError("a threshold is NaN. Check the tolerances and the weights.")

    def kept(x: Any, dtype: type) -> Any:
        return None if x is None else np.broadcast_to(x, roots.shape)[counted].astype(dtype)

    return Kept(roots[counted], kept(batch.groups, np.int32), kept(batch.sample_weight, np.float64))
