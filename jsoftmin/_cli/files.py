"""Adds .npy and .npz files to a partial calibration, a window at a time and without unpickling."""

import contextlib
import math
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from jsoftmin._quantile.rank import check_count
from jsoftmin.batches import PartialCalibration
from jsoftmin.batches._blocks import split_shape
from jsoftmin.batches._partial import progress_bar
from jsoftmin.batches._scores import working_type

_BFLOAT16_ON_DISK = np.dtype("V2")  # What `jnp.save` writes.


def add_files(
    partial: PartialCalibration, paths: Sequence[Path], key: str | None, axis: int, dtype: type
) -> None:
    """Checks every header, then reads the costs, for computing in `dtype`."""
    members, shapes = {}, {}
    seen: dict[object, str] = {}
    for path in paths:
        with naming(path):
            members[path], shape = _find_costs(path, key)
            status = path.stat()
            identity = (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
            if identity in seen:
                raise ValueError(
                    f"the same file as {seen[identity]!r}; its instances would count twice"
                )
            seen[identity], shapes[path] = str(path), split_shape(shape, axis)
    total = sum(math.prod(batch_shape) for batch_shape, _ in shapes.values())
    check_count(total)
    if all(length == 1 for _, length in shapes.values()):
        raise ValueError(
            f"axis {axis} has length 1 (shape {shape}), so there is nothing to choose between; "
            "give the axis of the candidates with --axis"
        )
    for path, (_, length) in shapes.items():
        with naming(path):  # A file of the wrong width is refused before any is read.
            partial.add(np.zeros((0, length), dtype))

    with progress_bar(total, True) as bar:
        for path, member in members.items():
            with naming(path), _unpacked(path, member) as plain:
                costs: Any = _Mapped(plain, dtype)
                partial.add(costs, axis=axis, on_read=bar.update)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the path before the message of an error that bad input causes."""
    try:
        yield
    except (OSError, OverflowError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ValueError(f"{str(path)!r}: {cause}") from None


class _Mapped:
    """A .npy file that is mapped afresh for each slice, so that its pages do not stay resident."""

    def __init__(self, path: Path, dtype: type) -> None:
        array = npy.open_memmap(path, "r")
        self.path, self.shape, self.strides = path, array.shape, array.strides
        self.dtype: np.dtype = np.dtype(dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        costs = np.asarray(npy.open_memmap(self.path, "r"))[index]
        costs = costs.view(jnp.bfloat16) if costs.dtype == _BFLOAT16_ON_DISK else costs
        # Wider costs are left to the library, which subtracts each row's best before it rounds.
        return costs if working_type(costs.dtype) == self.dtype else costs.astype(self.dtype)


def _find_costs(path: Path, key: str | None) -> tuple[str | None, tuple[int, ...]]:
    """Which member of an archive holds the costs, or None for a .npy file; and their shape."""
    with path.open("rb") as file:
        magic = file.read(len(npy.MAGIC_PREFIX))
        if magic == npy.MAGIC_PREFIX:
            if key is not None:
                raise ValueError("--key is for .npz files, and this holds a single unnamed array")
            return None, _checked_shape(file, path.stat().st_size)
        if not magic.startswith(b"PK"):
            problem = "not a .npy or .npz file" if magic else "the file is empty"
            raise ValueError(f"{problem}; save the costs with numpy.save")
        with _reading():
            archive = zipfile.ZipFile(file)
        names = [x.removesuffix(".npy") for x in archive.namelist() if x.endswith(".npy")]
        if not names:
            raise ValueError("not a .npz file of arrays, or the archive is empty")
        wanted = names[0] if key is None and len(names) == 1 else key
        if wanted not in names:
            problem = (
                "ambiguous: it holds several arrays" if key is None else f"no array named {key!r}"
            )
            raise ValueError(f"{problem}; choose one of {names} with --key")
        member = archive.getinfo(f"{wanted}.npy")
        with _reading():
            stream = archive.open(member)
        return member.filename, _checked_shape(stream, member.file_size)


def _checked_shape(stream: Any, size: int) -> tuple[int, ...]:
    """Reads the header of a .npy stream, and checks it against the stream's size in bytes."""
    with _reading():
        stream.seek(0)
        version = npy.read_magic(stream)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"unknown format version {version}")
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
    if dtype.kind not in "biuf" and dtype != _BFLOAT16_ON_DISK:
        kind = {"c": "complex", "O": "of Python objects"}.get(dtype.kind, "non-numeric")
        raise ValueError(f"the array is {kind} (dtype {dtype}); costs must be real numbers")
    needed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if held != needed or min(shape, default=0) < 0:
        cause = "truncated or damaged" if held < needed else "damaged, or holds several arrays"
        raise ValueError(f"the file is {cause}: shape {shape} needs {needed:,} bytes, not {held:,}")
    if 0 in shape:
        raise ValueError(f"the array is empty (shape {shape})")
    return shape


@contextlib.contextmanager
def _unpacked(path: Path, member: str | None) -> Iterator[Path]:
    """The .npy file itself, or a temporary copy of an archive's member, whose CRC is checked."""
    if member is None:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            with _reading(), zipfile.ZipFile(path) as archive:
                plain = archive.extract(member, folder)
        except OSError as error:
            advice = "set TMPDIR to a folder with room, or save the costs as .npy"
            raise ValueError(f"cannot unpack it in {folder} ({error.strerror}); {advice}") from None
        yield Path(plain)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # NumPy and zipfile raise a dozen kinds on a damaged file.
        raise ValueError(f"the file is truncated or damaged ({error})") from None
