"""The file that holds a partial calibration: a .npz of a JSON header and the scores."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np

FORMAT, VERSION = "jsoftmin.PartialCalibration", 1


def write(path: Path, header: dict[str, Any], scores: np.ndarray) -> None:
    """Replaces `path` in one step, so that a crash leaves either the old file or the new."""
    text = json.dumps({"format": FORMAT, "version": VERSION, **header})
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, header=np.bytes_(text.encode()), scores=scores)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], np.ndarray]:
    """The header and the scores. Nothing is unpickled."""
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(archive["header"].item())
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if (version := header["version"]) == VERSION:
                return header, archive["scores"]
        except MemoryError:
            raise
        except Exception as error:  # NumPy and zipfile raise a dozen kinds on a damaged file.
            raise damaged(path, error) from None
    raise ValueError(
        f"{str(path)!r} has format version {version}, and this jsoftmin reads version {VERSION}. "
        "Upgrade jsoftmin."
    )


def damaged(path: Path, cause: object) -> ValueError:
    """The error for a file that `write` did not leave so."""
    return ValueError(f"{str(path)!r} is damaged, or not a saved PartialCalibration ({cause}).")
