"""The partial result: one threshold an instance, with the settings that give it its meaning."""

import dataclasses
import math
import os
import threading
import uuid
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jsoftmin._backend.mesh import is_on_one_cpu
from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._calibrate.conclude import Calibration, conclude, from_quantile
from jsoftmin._calibrate.scores import Scores, oriented
from jsoftmin._quantile.pool import check_pool
from jsoftmin._quantile.quantile import Quantile
from jsoftmin._quantile.rank import check_count, conformal_rank
from jsoftmin._quantile.rule import Rule, check_rule
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._threshold.goal import Goal
from jsoftmin.batches import _storage
from jsoftmin.batches._blocks import Batch, as_batch, split_shape
from jsoftmin.batches._scores import (
    Kept,
    Settings,
    joined,
    kth_threshold,
    solve_blocks,
    solve_whole,
    working_type,
)

_DEVICE_SHAPES = 4  # Batches of this many shapes are solved where they lie; others, in blocks.
_LOCK = threading.RLock()  # Held only while results are joined or read, never while solving.

REFUSED = {
    "axis_name": "it runs on the host, outside any mapped axis. Merge partial results instead",
    "groups": "they come with each batch, as Batch(costs, groups=...)",
    "sample_weight": "it comes with each batch, as Batch(costs, sample_weight=...)",
}


class PartialCalibration:
    """The thresholds of the instances seen so far. It changes in place, and is not a pytree.

    The arguments are those of `calibrate_batches`. A batch that raises leaves no trace, and
    several threads may add at once.

    Examples:
      >>> from jsoftmin.batches import PartialCalibration
      >>> here, there = PartialCalibration(tol=0.1), PartialCalibration(tol=0.1)
      >>> here.add([[0.0, gap / 50] for gap in range(1, 8)])
      >>> there.add([[0.0, gap / 50] for gap in range(8, 20)])
      >>> here.merge(there)
      >>> print(f"{here.finish(alpha=0.1).inv_temp:.2f} from {here.num_instances}")
      5.74 from 19
    """

    @checks.refuses(**REFUSED)
    def __init__(
        self,
        tol: float | None = None,
        *,
        rtol: float | None = None,
        weights: Values | None = None,
        log_weights: Values | None = None,
        maximize: bool = False,
        criterion: str = "error",
        normalize: bool = True,
        num_groups: int | None = None,
        max_candidates: int | None = None,
    ) -> None:
        tol, rtol = _shared("tol", tol, 0), _shared("rtol", rtol, 0)
        prior, logs = _shared("weights", weights, 1), _shared("log_weights", log_weights, 1)
        groups = _optional_count("num_groups", num_groups)
        self._settings = Settings(
            tol, rtol, prior, bool(maximize), criterion, bool(normalize), groups, logs
        )
        self._pads = max_candidates is not None
        self._width = _optional_count("max_candidates", max_candidates)
        self._parts: list[Kept] = []
        self._size = 0
        self._varies = False  # Whether any batch came with its own prior or tolerance.
        self._sources: set[str] = set()  # Two results that share one of these share instances.
        self._device_shapes: set[tuple[int, ...]] = set()
        width = self._width or len(prior or logs or [0])
        self._settings.check(Batch(np.zeros(width), tol=1 if tol is rtol is None else None))

    @property
    def num_instances(self) -> int:
        """n so far, which leaves out instances with no finite candidate."""
        return self._size

    def add(
        self,
        batch: Values | Batch,
        *,
        axis: Axis = -1,
        on_read: Callable[[int], object] | None = None,
    ) -> None:
        """Solves a batch, and keeps no reference to it.

        Args:
          batch: An array of costs, or a `Batch`. It may be empty, or larger than memory.
          axis: As in `softmin`.
          on_read: Called with the number of instances after each block, as for a progress bar.

        Raises:
          ValueError: If a cost is NaN or −inf, if the working type or the number of candidates
            differs from that of earlier batches, or if there would be too many instances.
        """
        batch = as_batch(batch)
        shape = tuple(batch.costs.shape)
        if shape == (0,):
            return
        batch_shape, length = split_shape(shape, axis)
        check_count(self.num_instances + math.prod(batch_shape))
        check_pool(batch_shape, batch.groups, self._settings.num_groups, batch.sample_weight)
        width, dtype = self._width or length, working_type(batch.costs.dtype)
        extras = batch.groups, batch.sample_weight
        none = Kept(
            np.zeros(0, dtype), *(x if x is None else np.zeros(0, np.int32) for x in extras)
        )
        self._check_like(none, length)

        if length == width and self._stays_on_device(batch.costs):
            results = solve_whole(self._settings, batch, axis)
        else:
            results = solve_blocks(self._settings, batch, axis, width)
        parts = []
        for part, read in results:
            parts.append(part)
            if on_read:
                on_read(read)
        with _LOCK:
            self._check_like(none, length)  # Another thread may have added the first batch.
            varies = any(x is not None for x in (batch.prior, batch.tol, batch.rtol))
            self._take(parts or [none], width, varies)
            if self._size and not self._sources:
                self._sources.add(uuid.uuid4().hex)

    def extend(
        self, batches: Iterable[Values | Batch], *, axis: Axis = -1, progress: bool = True
    ) -> None:
        """Adds each batch. If one is bad, the error gives its position and those before it stay.

        The arguments are those of `calibrate_batches`.
        """
        add_each(self.add, batches, axis, progress)

    def merge(self, other: "PartialCalibration") -> None:
        """Takes in the instances of `other`, which stays as it is.

        Raises:
          ValueError: If the settings differ, or if the two share instances because one is a copy
            of the other or has already been merged into it.
        """
        if not isinstance(other, PartialCalibration):
            raise TypeError(f"other must be a PartialCalibration, got {type(other).__name__}.")
        if self._settings.masks_infinite_costs != other._settings.masks_infinite_costs:
            raise ValueError(
                "Cannot merge: one result comes from a file of format 1, where 'kl' and 'ess' left "
                "out infinite costs. Add the other's batches to that one, or compute it again."
            )
        with _LOCK:
            theirs = other._meaning()
            differences = [
                name if "weights" in name else f"{name} ({value!r} here, {theirs[name]!r} there)"
                for name, value in self._meaning().items()
                if theirs.get(name, value) != value
            ]
            if differences:
                raise ValueError(
                    f"Cannot merge results that differ in {' and '.join(differences)}."
                )
            if self._sources & other._sources:
                raise ValueError("These results share instances, which merging would count twice.")
            if other._parts:
                self._take(other._parts, other._width, other._varies)
            self._sources |= other._sources

    def finish(
        self,
        alpha: ArrayLike | Fraction = 0.1,
        *,
        confidence: ArrayLike | None = None,
        test_weight: Values | None = None,
    ) -> Calibration:
        """What `calibrate` gives on all the instances so far. More may be added afterwards.

        Raises:
          ValueError: If no batch was added, or if the thresholds are float64 and JAX is not.
        """
        with _LOCK:
            parts, n, varies = list(self._parts), self._size, self._varies
        rank = conformal_rank(n, alpha, confidence=confidence)
        if not parts or self._width is None:
            raise ValueError(
                "There are no batches to calibrate on. A generator can be read only once."
            )
        dtype = parts[0].thresholds.dtype
        if working_type(dtype) != dtype:
            raise ValueError(
                "These thresholds were computed in float64, and would not be safe in float32. "
                "Call finish under jax.enable_x64()."
            )
        # The worst case depends on the shapes, the shared prior and the tolerance, not the costs.
        like = Batch(np.zeros((1, self._width), dtype), tol=np.ones(1) if varies else None)
        given, goal = self._settings.check(like)
        if isinstance(rank, int) and all(x is None for x in (*parts[0][1:], test_weight)):
            above = goal.criterion.limits_above
            value = kth_threshold(parts, n + 1 - rank if above else rank)
            found: Any = oriented(value, above), np.int32(rank), np.int32(n), np.bool_(rank > n)
            return _from_quantile(given, goal, Quantile(*found))
        roots, groups, weight = joined(parts)
        rule = check_rule(
            (n,), alpha, confidence, groups, self._settings.num_groups, weight, test_weight
        )
        return _conclude(given, goal, roots, rule)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file at exactly `path`, atomically and without pickle."""
        with _LOCK:
            header = {
                "settings": dataclasses.asdict(self._settings),
                "num_candidates": self._width,
                "pads": self._pads,
                "dtype": self._meaning().get("dtype"),
                "varies": self._varies,
                "sources": sorted(self._sources),
            }
            arrays = joined(self._parts)._asdict() if self._parts else {}
        _storage.write(Path(path), header, {name: x for name, x in arrays.items() if x is not None})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote.

        Raises:
          ValueError: If the file is damaged, of another kind, or of a later format version.
        """
        header, arrays = _storage.read(Path(path))
        with _storage.refusing_damage(Path(path)):
            masks = header["settings"].pop("masks_infinite_costs")
            self = cls(**header["settings"], max_candidates=header["num_candidates"])
            self._settings = dataclasses.replace(self._settings, masks_infinite_costs=masks)
            self._pads, self._sources = bool(header["pads"]), set(header["sources"])
            if header["dtype"] is not None:
                dtype = checks.working_dtype(np.dtype(header["dtype"]))
                roots = arrays.pop("thresholds").astype(dtype, casting="equiv", copy=False)
                if roots.ndim != 1 or not roots.min(initial=0) >= 0:
                    raise ValueError("its thresholds are not a list of non-negative numbers")
                self._take([Kept(roots, **arrays)], self._width, bool(header["varies"]))
        return self

    def __repr__(self) -> str:
        shown = {"num_instances": self.num_instances, **self._meaning()}
        shown |= {name: np.array(x) for name, x in shown.items() if isinstance(x, list)}
        fields = ", ".join(f"{name}={x!r}" for name, x in shown.items() if x is not None)
        return f"PartialCalibration({fields})"

    def _take(self, parts: list[Kept], width: int | None, varies: bool) -> None:
        size = self._size + sum(len(part.thresholds) for part in parts)
        check_count(size)
        self._parts += parts
        self._size, self._width, self._varies = size, width, self._varies or varies

    def _check_like(self, part: Kept, length: int) -> None:
        """Refuses a batch that does not go with the earlier ones."""
        width, first = self._width or length, self._parts[0] if self._parts else part
        if length > width or (length < width and not self._pads):
            expected = "max_candidates is" if self._pads else "earlier ones have"
            raise ValueError(
                f"these instances have {length} candidates, and {expected} {width}. If that is "
                "intended, set max_candidates to the most that any instance will have."
            )
        if part.thresholds.dtype != first.thresholds.dtype:
            raise ValueError(
                f"these costs are computed in {part.thresholds.dtype}, and earlier ones were in "
                f"{first.thresholds.dtype}. Cast them all to the type that you will deploy in."
            )
        if (part.sample_weight is None) != (first.sample_weight is None):
            raise ValueError("only some batches have a sample_weight. Give it with all, or none.")

    def _meaning(self) -> dict[str, Any]:
        """What two results must agree on. The first batch settles some of it."""
        meaning = vars(self._settings) | ({"num_candidates": self._width} if self._width else {})
        for first in self._parts[:1]:
            meaning["dtype"] = first.thresholds.dtype.name
            meaning["has_sample_weight"] = first.sample_weight is not None
        return meaning

    def _stays_on_device(self, costs: Any) -> bool:
        """Whether to spare a sharded batch, or one on an accelerator, the trip through the host."""
        if not isinstance(costs, jax.Array) or costs.size == 0 or is_on_one_cpu(costs):
            return False
        if len(self._device_shapes) < _DEVICE_SHAPES:
            self._device_shapes.add(costs.shape)
        return costs.shape in self._device_shapes


def add_each(add: Callable[..., None], batches: Any, axis: Axis, progress: bool) -> None:
    """Calls an `add` on each batch, under a progress bar. An error gives the batch's position."""
    if isinstance(batches, str | bytes | os.PathLike):
        raise TypeError(
            f"batches must be an iterable of arrays, got the path {batches!r}. Open it with "
            "numpy.load(path, mmap_mode='r')."
        )
    if isinstance(batches, Batch) or hasattr(batches, "shape"):
        batches = [batches]
    total = _count_ahead(batches, axis)
    check_count(total)
    with progress_bar(total, progress) as bar:
        for position, batch in enumerate(batches):
            try:
                add(batch, axis=axis, on_read=bar.update)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                named = kind(f"batch {position}: {error}")
                raise named.with_traceback(error.__traceback__) from None


def progress_bar(total: int | None, wanted: bool) -> Any:
    """A count of instances on standard error, if that is a terminal."""
    from tqdm import tqdm

    disable = None if wanted else True
    return tqdm(total=total, unit=" instances", unit_scale=True, leave=False, disable=disable)


@jax.jit
def _from_quantile(given: Arguments, goal: Goal, found: Quantile) -> Calibration:
    return from_quantile(found, goal.worst_case(given), goal.criterion.limits_above)


@jax.jit
def _conclude(given: Arguments, goal: Goal, roots: Array, rule: Rule) -> Calibration:
    counted = jnp.ones_like(roots, bool)
    return conclude(
        Scores(roots, counted, goal.worst_case(given), goal.criterion.limits_above), rule
    )


def _count_ahead(batches: Iterable[Any], axis: Axis) -> int | None:
    """The number of instances, if their shapes tell it without any being read."""
    if not isinstance(batches, list | tuple):
        return None
    try:
        shapes = [(x.costs if isinstance(x, Batch) else x).shape for x in batches]
        return sum(
            math.prod(np.delete(shape, checks.axis_tuple(axis)).tolist()) for shape in shapes
        )
    except (AttributeError, IndexError, TypeError):
        return None


def _optional_count(name: str, value: int | None) -> int | None:
    return None if value is None else checks.static_integer(name, value, 1)


def _shared(name: str, value: Values | None, ndim: int) -> Any:
    """An argument that all instances share, as a float or a list."""
    if value is None:
        return None
    array = checks.as_real(name, value)
    if checks.is_traced(array):
        raise TypeError(f"{name} must be concrete. Under jit, vmap or grad, use jsm.calibrate.")
    if array.ndim != ndim:
        raise ValueError(
            f"{name} must be {'1-D' if ndim else 'a scalar'}, got shape {array.shape}. Give values "
            f"that differ by instance with their batch, as Batch(costs, {name}=...)."
        )
    return np.asarray(array, np.float64).tolist()
