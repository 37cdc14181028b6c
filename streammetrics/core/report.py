"""`Report`: a state's metrics as of one moment, in a shape that every output can show."""

from __future__ import annotations

from collections import UserDict, UserList
from dataclasses import dataclass, field
from math import isfinite, nan
from typing import Any, NamedTuple

import numpy as np

from ..formulas.intervals import Interval
from .figures import Figure

SCHEMA_VERSION = 1


class Matrix(NamedTuple):
    """A confusion matrix: actual classes down, predicted classes across."""

    labels: list[Any]
    counts: np.ndarray


class Table(NamedTuple):
    """One row for each class, slice or window.

    JSON gets the rows whole. People are shown `columns`, which maps a row's keys to headings.
    """

    title: str
    columns: dict[str, str]
    rows: list[dict[str, Any]]


@dataclass(repr=False)
class Report:
    """A state's metrics as of one moment, which print as a table or convert to plain data.

    `state` is a snapshot of the events as a whole, which plots draw from. `details` holds what
    else belongs at the top level of the JSON, and `source` says where the events came from.
    """

    state: Any
    title: str
    figures: dict[str, float]
    intervals: dict[str, Interval] = field(default_factory=dict)
    matrix: Matrix | None = None
    tables: dict[str, Table] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    source: dict[str, str] = field(default_factory=dict)
    export_notes: list[str] = field(default_factory=list)  # on rows that only JSON and CSV have

    @property
    def described(self) -> dict[str, Figure]:
        """The title, group and better direction of each metric."""
        return {name: self.state.FIGURES[name] for name in self.figures}

    @property
    def headline(self) -> list[str]:
        """The metrics to show first, of those that are defined."""
        names = self.state.headline or self.figures
        return [name for name in names if isfinite(self.figures.get(name, nan))]

    @property
    def breakdown(self) -> list[str]:
        """The metrics to show for each slice or window, the most telling first."""
        names = self.state.breakdown or self.state.headline or self.figures
        return [name for name in names if name in self.figures]

    @property
    def thin(self) -> list[str]:
        """The metrics whose interval rests on too few events."""
        return [name for name, ends in self.intervals.items() if ends.thin and ends[0] <= ends[1]]

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types, with None for what is undefined or does not apply."""
        matrix = self.matrix and {
            "labels": self.matrix.labels,
            "confusion_matrix": self.matrix.counts,
        }
        return jsonable(
            {
                "schema_version": SCHEMA_VERSION,
                "kind": type(self.state).__name__,
                "settings": self.state.settings,
                "count": self.state.count,
                "skipped": self.state.skipped,
                **dict.fromkeys(self.state.FIGURES),
                **self.figures,
                **(matrix or {}),
                **self.details,
                "intervals": self.intervals,
                "thin": self.thin,
                "slices": [],
                "windows": [],
                **{name: table.rows for name, table in self.tables.items()},
                "notes": [*self.notes, *self.export_notes],
                "source": self.source,
            }
        )

    def __repr__(self) -> str:
        from ..render.terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from ..render.markup import notebook_html

        return notebook_html(self)

    def to_html(self) -> str:
        """One interactive page with the report's charts, which needs no network to open."""
        from ..render.page import to_html

        return to_html(self)


def jsonable(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if isfinite(value) else None
    if isinstance(value, str):
        return str.__str__(value)  # of exactly that type
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, dict):  # finite floats are most of a report, and are spared a call
        return {
            str(key): item if type(item) is float and isfinite(item) else jsonable(item)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [x if type(x) is float and isfinite(x) else jsonable(x) for x in value]
    if isinstance(value, np.ndarray | np.generic):
        return jsonable(value.tolist())
    if isinstance(value, UserDict | UserList):
        return jsonable(value.data)
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
