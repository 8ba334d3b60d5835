"""A table of results beside the published ones, as text or CSV."""

import collections
import csv
import dataclasses
import os
import statistics
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import numpy as np

from jsoftmin.experiments._published import Published

# One run's scores for one row: (the row's name, the rule, the value in each column).
Measurement: TypeAlias = tuple[str | int, str, dict[str, float]]


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """One of the paper's tables, computed again. Its repr sets ours under the published rows.

    Attributes:
      title: What it shows.
      label: The column that names a row, such as ``"method"``.
      formats: The columns that the repr shows, with their format specifications.
      rows: A dict for each name and ``rule``, ``"grid"`` or ``"exact"``. For each score ``x`` it
        holds the mean over runs, and ``x_sd``. A grid row also holds ``paper_x`` and
        ``paper_x_sd`` where the paper gives them.
    """

    title: str
    label: str
    formats: dict[str, str]
    rows: list[dict[str, Any]]

    def row(self, name: str | int, rule: str) -> dict[str, Any]:
        """The row of this name, under the rule ``"grid"`` or ``"exact"``."""
        rows = {(row[self.label], row["rule"]): row for row in self.rows}
        if (name, rule) not in rows:
            raise ValueError(f"No row has name and rule {(name, rule)}. Pick one of {list(rows)}.")
        return rows[name, rule]

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes every column, with all its digits."""
        columns = dict.fromkeys(column for row in self.rows for column in row)
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(columns))
            writer.writeheader()
            writer.writerows(self.rows)

    def __repr__(self) -> str:
        from tabulate import tabulate

        lines = []
        for row in self.rows:
            if row["rule"] == "grid":
                lines.append([row[self.label], "paper", *self._published(row)])
            lines.append(["", row["rule"], *self._ours(row)])
        headers = [self.label, "rule", *self.formats]
        return f"{self.title}\n{tabulate(lines, headers, disable_numparse=True)}"

    def _ours(self, row: dict[str, Any]) -> Iterable[str]:
        for column, spec in self.formats.items():
            yield _cell(format(row[column], spec), format(row[f"{column}_sd"], spec))

    def _published(self, row: dict[str, Any]) -> Iterable[str]:
        for column in self.formats:
            values = (
                row[name] for name in (f"paper_{column}", f"paper_{column}_sd") if name in row
            )
            yield _cell(*(np.format_float_positional(x, trim="0") for x in values))


def _cell(mean: str = "", sd: str = "0") -> str:
    return f"{mean} ({sd})" if float(sd) else mean


def summarize(
    title: str,
    label: str,
    formats: dict[str, str],
    measurements: Iterable[Measurement],
    published: Published,
) -> Table:
    """Measures in float64, averages each row's runs, and adds the published values."""
    runs = collections.defaultdict(list)
    with jax.enable_x64():
        for name, rule, scores in measurements:
            runs[name, rule].append(scores)
    rows = []
    for (name, rule), results in runs.items():
        row: dict[str, Any] = {"rule": rule, label: name}
        for column in results[0]:
            values = [float(scores[column]) for scores in results]
            row |= {column: statistics.mean(values), f"{column}_sd": statistics.stdev(values)}
        for column, cell in published[name].items() if rule == "grid" else ():
            if isinstance(cell, tuple):
                row[f"paper_{column}"], row[f"paper_{column}_sd"] = cell
            else:
                row[f"paper_{column}"] = cell
        rows.append(row)
    return Table(title, label, formats, rows)
