"""Finds the array of costs in a NumPy file, maps it a window at a time, and never unpickles."""

import contextlib
import dataclasses
import math
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy

_COPY_BYTES = 2**22


@dataclasses.dataclass(frozen=True)
class CostFile:
    """An array in a .npy file or in a `member` of a .npz file, whose data starts at `offset`."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"]
    offset: int

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[], np.ndarray]]:
        """Gives a function that maps the array afresh. Pages stay resident only as long as a map.

        An archive's member is first unpacked to a temporary file, which also checks its CRC.
        """
        with self.path.open("rb") if self.member is None else tempfile.TemporaryFile() as file:
            if self.member is not None:
                _unpack(self.path, self.member, file)

            def mapped() -> np.ndarray:
                with _reading():
                    return np.memmap(file, self.dtype, "r", self.offset, self.shape, self.order)

            yield mapped


def find_costs(path: Path, key: str | None = None) -> CostFile:
    """The real array in a .npy file, or the one called `key` or the only one in a .npz file.

    It reads only the header.

    Raises:
      OSError: If the file cannot be opened.
      ValueError: If it holds no such array.
    """
    with path.open("rb") as file:
        magic = file.read(len(npy.MAGIC_PREFIX))
        if not magic:
            raise ValueError("the file is empty")
        if not magic.startswith((npy.MAGIC_PREFIX, b"PK")):
            raise ValueError("not a .npy or .npz file; save the costs with numpy.save")
        size = file.seek(0, os.SEEK_END)
        found = _in_archive(path, file, key) if magic[:2] == b"PK" else _header(path, file, size)
    if key is not None and found.member is None:
        raise ValueError("--key is for .npz files, and this holds a single unnamed array")
    if found.dtype.kind not in "biuf":
        kind = "complex" if found.dtype.kind == "c" else "non-numeric"
        raise ValueError(f"the array is {kind} (dtype {found.dtype}); costs must be real numbers")
    if 0 in found.shape:
        raise ValueError(f"the array is empty (shape {found.shape})")
    return found


def _in_archive(path: Path, file: IO[bytes], key: str | None) -> CostFile:
    with _reading():
        archive = zipfile.ZipFile(file)
    members = {x.filename.removesuffix(".npy"): x for x in archive.infolist()}
    names = list(members)
    if not names:
        raise ValueError("the archive is empty")
    wanted = names[0] if key is None and len(names) == 1 else key
    if wanted not in members:
        problem = "ambiguous: it holds several arrays" if key is None else f"no array named {key!r}"
        raise ValueError(f"{problem}; choose one of {names} with --key")
    member = members[wanted]
    with _reading():
        stream = archive.open(member)
        magic = stream.read(len(npy.MAGIC_PREFIX))
    if magic != npy.MAGIC_PREFIX:
        raise ValueError(f"not a .npz file: its member {wanted!r} is not an array")
    return dataclasses.replace(_header(path, stream, member.file_size), member=member.filename)


def _header(path: Path, stream: IO[bytes], size: int) -> CostFile:
    """Reads the header of a .npy stream of `size` bytes, and checks it against that size."""
    with _reading():
        stream.seek(0)
        version = npy.read_magic(stream)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"unknown format version {version}")
        # Version 3 differs from 2 only in how it encodes the names of a structured type's fields.
        read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
        needed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
        if min(shape, default=0) < 0 or (held < needed and not dtype.hasobject):
            raise ValueError(f"it has {held:,} bytes of data, and shape {shape} needs {needed:,}")
    if dtype.hasobject:
        raise ValueError("non-numeric: it holds Python objects, which are not loaded")
    if held > needed:
        raise ValueError("data follows the array: the file is damaged or holds several arrays")
    return CostFile(path, None, shape, dtype, "F" if is_fortran else "C", stream.tell())


def _unpack(path: Path, member: str, target: IO[bytes]) -> None:
    def pieces() -> Iterator[bytes]:
        with _reading(), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            while piece := stream.read(_COPY_BYTES):
                yield piece

    try:
        target.writelines(pieces())
        target.flush()
    except OSError as error:
        raise ValueError(
            f"cannot unpack it in {tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a "
            "folder with room, or save the costs as .npy"
        ) from None


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy and zipfile raise a dozen kinds on a damaged file.
        raise ValueError(f"the file is truncated or damaged ({error})") from None
