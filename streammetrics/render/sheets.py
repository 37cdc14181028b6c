"""Choosing what a reader sees of a long table or a large matrix, and wording its cells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.report import Matrix, Table
from . import text

MAX_CONFUSIONS = 15
_SIZES = ("count", "support", "weight", "total_weight")
_NAMES = ("key", "label", "start", "end")


class Column(NamedTuple):
    heading: str
    cells: list[str]
    is_name: bool = False
    intervals: Sequence[Any] = ()


class Sheet(NamedTuple):
    """A table as it is shown. `caption` says what was left out."""

    title: str
    columns: list[Column]
    caption: str = ""


def sheet(table: Table, max_rows: int, intervals: bool = True) -> Sheet:
    """Of too many rows, windows keep the latest, and others the largest."""
    rows, caption = table.rows, ""
    if len(rows) > max_rows:
        size = next((key for key in _SIZES if key in rows[0]), None)
        if "start" in rows[0]:
            which, rows = "latest", rows[-max_rows:]
        elif size:
            which, rows = "largest", sorted(rows, key=lambda row: -row[size])[:max_rows]
        else:
            which, rows = "first", rows[:max_rows]
        caption = f"The {which} {max_rows:,} of {len(table.rows):,}. JSON and CSV have them all."
    rows = [row | {"name": row["name"] + " *"} if row.get("incomplete") else row for row in rows]
    columns = [
        _column(key, text.printable(heading), [row.get(key) for row in rows])._replace(
            intervals=[row.get("intervals", {}).get(key) for row in rows] if intervals else ()
        )
        for key, heading in table.columns.items()
    ]
    return Sheet(text.printable(table.title), columns, caption)


def _column(key: str, heading: str, values: list[Any]) -> Column:
    if key in _NAMES or any(isinstance(value, str) for value in values):
        return Column(heading, [text.label(value) for value in values], is_name=True)
    if key == "maturity":  # rounded down, so that only a whole is 100%
        cells = [text.UNDEFINED if math.isnan(v) else f"{math.floor(100 * v)}%" for v in values]
        return Column(heading, cells)
    is_size = key in _SIZES and None not in values
    return Column(heading, text.amounts(values) if is_size else text.column(values))


def confusions(matrix: Matrix) -> Sheet:
    """The commonest mistakes, which say more than a matrix too large to read."""
    mistakes = matrix.counts.copy()
    np.fill_diagonal(mistakes, 0)
    actual, predicted = np.nonzero(mistakes)
    worst = np.argsort(-mistakes[actual, predicted], kind="stable")[:MAX_CONFUSIONS]
    caption = (
        f"{len(actual):,} pairs of the {len(mistakes):,} classes were confused. "
        "JSON has the whole matrix."
    )
    actual, predicted = actual[worst], predicted[worst]
    counts = mistakes[actual, predicted]
    shares = counts / matrix.counts.sum(axis=1)[actual]
    columns = [
        _column("label", "Actual", [matrix.labels[at] for at in actual]),
        _column("label", "Predicted", [matrix.labels[at] for at in predicted]),
        _column("count", "Events", counts.tolist()),
        _column("share", "Share of class", shares.tolist()),
    ]
    return Sheet("Commonest confusions", columns, caption)


def matrix_cells(counts: np.ndarray) -> list[list[str]]:
    cells, size = text.amounts(counts), len(counts)
    return [cells[row * size : (row + 1) * size] for row in range(size)]


def row_shares(counts: np.ndarray) -> np.ndarray:
    """Each cell as a share of its actual class, so that a rare class shows as well as any."""
    totals = counts.sum(axis=1, keepdims=True)
    return counts / np.where(totals > 0, totals, 1)
