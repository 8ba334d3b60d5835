"""Writes every table and figure of the paper to a directory."""

import errno
import importlib
import os
import tempfile
from pathlib import Path

from jsoftmin.experiments import _figures, _tables
from jsoftmin.experiments._table import Table


def reproduce(
    out: str | os.PathLike[str], *, figures: bool = True, progress: bool = True
) -> dict[str, Table]:
    """Writes table1.csv to table5.csv, and figure1.png to figure3.png.

    It works in float64, whatever JAX's setting. All but Table 4, which is timed, is seeded.

    Args:
      out: The directory, which is made if need be. Files of these names are replaced.
      figures: Whether to draw the figures, which needs matplotlib.
      progress: Whether to show a progress bar on standard error, if that is a terminal.

    Returns:
      The tables, under the names ``"table1"`` to ``"table5"``.

    Raises:
      ImportError: At once, if the figures are wanted and matplotlib is missing.
      OSError: At once, if nothing can be written in `out`.
    """
    from tqdm import tqdm

    if figures:
        importlib.import_module("jsoftmin.plot")
    out = _writable_directory(Path(out))
    tables: dict[str, Table] = {}
    names = [f"table{i}" for i in range(1, 6)] + [f"figure{i}" for i in (1, 2, 3) if figures]
    hidden = None if progress else True  # None hides the bar unless stderr is a terminal.
    for name in tqdm(names, "reproduce", leave=False, unit="step", disable=hidden):
        if name.startswith("table"):
            tables[name] = getattr(_tables, name)()
            tables[name].write_csv(out / f"{name}.csv")
        else:
            arguments = [tables["table5"]] if name == "figure3" else []
            getattr(_figures, name)(*arguments).savefig(out / f"{name}.png", dpi=120)
    return tables


def _writable_directory(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(path))
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path):
        return path
