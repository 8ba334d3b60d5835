"""The scores of a batch's instances, and an array that grows to hold them all."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jsoftmin._base import checks
from jsoftmin._calibrate.scores import oriented, refuse_bad_costs
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._threshold.goal import Goal, check_goal
from jsoftmin._threshold.threshold import solve_batch
from jsoftmin.batches._blocks import Batch, Block


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `calibrate` that all batches share, as plain Python values."""

    tol: float | None
    rtol: float | None
    weights: list[float] | None
    maximize: bool
    criterion: str
    normalize: bool

    def check(self, batch: Batch, axis: int = -1) -> tuple[Arguments, Goal]:
        """The checked arguments of a batch that fits in memory."""
        weights = self.weights if batch.weights is None else batch.weights
        tol = self.tol if batch.tol is None else batch.tol
        rtol = self.rtol if batch.rtol is None else batch.rtol
        if isinstance(weights, list):  # `as_real` would look at each entry.
            weights = np.array(weights)
        given = check_arguments(
            batch.costs, axis, weights, batch.where, self.maximize, self.normalize
        )
        return given, check_goal(given, tol, rtol, self.criterion, self.normalize)


class Scores:
    """One array of scores in no order, so that selection can work in place."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.size = array, len(array)

    @property
    def values(self) -> np.ndarray:
        """A view of the scores."""
        return self._array[: self.size]

    def extend(self, values: np.ndarray) -> None:
        """Appends a copy of `values`."""
        size = self.size + len(values)
        if size > len(self._array):
            capacity = max(size, self.size + self.size // 8)
            try:  # A large array's pages are remapped, not copied.
                self._array.resize(capacity)
            except ValueError:  # Something still holds a view.
                self._array = np.pad(self.values, (0, capacity - self.size))
        self._array[self.size : size] = values
        self.size = size

    def kth_smallest(self, rank: int) -> np.floating:
        """The `rank`-th smallest, from 1."""
        self.values.partition(rank - 1)
        return self._array[rank - 1]


def score_whole(settings: Settings, batch: Batch, axis: int) -> Iterator[tuple[np.ndarray, int]]:
    """As `score_blocks`, for a batch that is solved on the devices where it lies."""
    given, goal = settings.check(batch, axis)
    size = math.prod(given.batch_shape)
    yield _collect(given, _solve(given, goal), size), size


def score_blocks(settings: Settings, blocks: Iterable[Block]) -> Iterator[tuple[np.ndarray, int]]:
    """For each block, the scores of the instances that count, and the number of instances read.

    Every result has been waited for by the end, so the caller is then free to reuse its arrays.
    """

    def finish(block: Block, given: Arguments, solved: Any) -> tuple[np.ndarray, int]:
        size = math.prod(block.shape)
        try:
            return _collect(given, solved, size), size
        except ValueError as error:
            raise _renumbered(error, block) from None

    running = None
    for block in blocks:  # Each block is read while the one before is being solved.
        try:
            given, goal = settings.check(block.rows)
        except ValueError as error:
            raise _renumbered(error, block) from None
        previous, running = running, (block, given, _solve(given, goal))
        if previous:
            yield finish(*previous)
    if running:
        yield finish(*running)


def working_type(dtype: np.dtype) -> np.dtype:
    """The type that `calibrate` computes in for costs of this type."""
    return checks.working_dtype(checks.as_floats("costs", np.zeros(0, dtype)).dtype)


@jax.jit
def _solve(given: Arguments, goal: Goal) -> tuple[Array, Array]:
    candidates = given.candidates()
    roots = solve_batch(goal.criterion, candidates, goal.tolerance(candidates))
    return oriented(roots, goal.criterion.limits_above), candidates.counted()


def _collect(given: Arguments, solved: tuple[Array, Array], size: int) -> np.ndarray:
    scores, counted = (np.asarray(x).ravel()[:size] for x in solved)
    if np.isnan(scores).any():
        refuse_bad_costs(given.candidates())
        raise ValueError(f"the threshold of instance {np.isnan(scores).argmax()} is NaN.")
    return scores[counted]


def _renumbered(error: ValueError, block: Block) -> ValueError:
    """Replaces the block's row in a message by the instance's index in its batch."""
    row = r"(?:(?<=instance )|(?<=at index \[))\d+"
    return ValueError(re.sub(row, lambda found: str(block.instance(int(found[0]))), str(error)))
