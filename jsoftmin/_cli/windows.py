"""Adds files of costs to a partial calibration, each as one batch that is read in windows."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jsoftmin._cli.files import find_costs
from jsoftmin._quantile.rank import check_count
from jsoftmin.batches import Batch, PartialCalibration
from jsoftmin.batches._blocks import split_shape
from jsoftmin.batches._partial import progress_bar
from jsoftmin.batches._scores import working_type

# One map is used for a stretch of this many bytes, or for this many strips that lie far apart.
_MAP_BYTES, _STRIPS = 2**26, 32


def add_files(
    partial: PartialCalibration, paths: Sequence[Path], key: str | None, axis: int
) -> None:
    """Checks every header, then reads the costs in the widest working type that any file has."""
    files, lengths, total = [], [], 0
    seen: dict[object, Path] = {}
    for path in paths:
        with naming(path):
            files.append(find_costs(path, key))
            status = path.stat()
            identity = (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
            if identity in seen:
                raise ValueError(
                    f"the same file as {str(seen[identity])!r}; its instances would count twice"
                )
            seen[identity] = path
            batch_shape, length = split_shape(files[-1].shape, axis)
            lengths.append(length)
            total += math.prod(batch_shape)
    check_count(total)
    dtype = np.result_type(*{working_type(file.dtype) for file in files})
    for path, length in zip(paths, lengths, strict=True):
        with naming(path):  # A file of the wrong width is refused before any is read.
            partial.add(np.zeros((0, length), dtype))

    with progress_bar(total, True) as bar:
        for file in files:
            with naming(file.path), file.open() as mapped:
                costs = _Windows(mapped, dtype)
                partial.add(Batch(costs), axis=axis, on_read=bar.update)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the path before the message of an error that bad input causes."""
    try:
        yield
    except (OSError, OverflowError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ValueError(f"{str(path)!r}: {cause}") from None


class _Windows:
    """An array whose slices each have a map of their own, and span the candidate axis."""

    def __init__(self, mapped: Callable[[], np.ndarray], dtype: np.dtype) -> None:
        array = mapped()
        self.shape, self.strides, self.dtype = array.shape, array.strides, dtype
        self._mapped = mapped

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        costs = self._read(index)
        return costs if working_type(costs.dtype) == self.dtype else costs.astype(self.dtype)

    def _read(self, index: tuple[slice, ...]) -> np.ndarray:
        window = np.asarray(self._mapped())[index]
        slowest = int(np.argmax(np.multiply(self.strides, np.greater(self.shape, 1))))
        step = max(_STRIPS, _MAP_BYTES // self.strides[slowest])
        if window.shape[slowest] <= step:
            return window
        # The kernel may map megabytes round each page touched, so scattered strips share few maps.
        copy = np.empty_like(window)
        for start in range(0, window.shape[slowest], step):
            part = (slice(None),) * slowest + (slice(start, start + step),)
            copy[part] = self._mapped()[index][part]
        return copy
