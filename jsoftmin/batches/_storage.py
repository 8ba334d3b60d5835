"""The file that holds a partial calibration: a .npz of a JSON header and some arrays."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jsoftmin._calibrate.scores import oriented

FORMAT, VERSION = "jsoftmin.PartialCalibration", 2


def write(path: Path, header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Replaces `path` in one step, so that a crash leaves either the old file or the new."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **header})
    target = path.resolve()  # A link stays a link.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            np.savez(file, header=np.bytes_(text.encode()), **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the arrays, in today's format. Nothing is unpickled."""
    with path.open("rb") as file, refusing_damage(path):
        archive: Any = np.lib.npyio.NpzFile(file, allow_pickle=False)
        if archive.zip.testzip():  # NumPy checks the sum only of what it reads to the end.
            raise ValueError("it fails its CRC checksum")
        arrays = dict(archive)
        header = json.loads(arrays.pop("header").item())
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        if header["version"] == 1:
            is_negated = header["settings"].get("criterion") in ("kl", "ess")
            header["settings"]["masks_infinite_costs"] = is_negated
            return header, {"thresholds": oriented(arrays["scores"], is_negated)}
        if header["version"] == VERSION:
            return header, arrays
    raise ValueError(
        f"{str(path)!r} has format version {header['version']}, and this jsoftmin reads up to "
        f"version {VERSION}. Upgrade jsoftmin."
    )


@contextlib.contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Gives one error for all the ways in which a file can differ from what `write` left."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # NumPy and zipfile raise a dozen kinds.
        message = f"{str(path)!r} is damaged, or not a saved PartialCalibration ({error})."
        raise ValueError(message) from None
