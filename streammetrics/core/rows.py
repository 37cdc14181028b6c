"""The nested rows of a report's tables as flat ones, for CSV and data frames."""

from __future__ import annotations

import functools
from collections import UserDict, UserList
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

Row = dict[str, Any]

NESTED = ("slices", "windows")  # the fields of a row that hold more rows


class LazyRows(UserList[Row]):
    """Rows that are worked out when first read, since most views of a report omit them."""

    def __init__(self, rows: Callable[[], list[Row]] | list[Row]) -> None:
        self._rows = rows

    @functools.cached_property
    def data(self) -> list[Row]:  # type: ignore[override]
        if callable(self._rows):
            self._rows = self._rows()  # which lets go of the states
        return self._rows


class LazyRow(UserDict[str, Any]):
    """The same for one row."""

    def __init__(self, row: Callable[[], Row] | Row) -> None:
        self._row = row

    # Not `cached_property`: in Python 3.11 its lock could deadlock with that of `LazyRows`.
    @property
    def data(self) -> Row:
        if callable(row := self._row):
            self._row = row = row()
        return row

    @data.setter
    def data(self, row: Row) -> None:
        self._row = row

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)

    def __copy__(self) -> Any:
        return self.data.copy()

    copy = __copy__


class Readings(NamedTuple):
    """For each of some plain states: its counts and metrics, its total weight, its base rates."""

    rows: list[Row]
    weights: list[float]
    base_rates: Sequence[Sequence[float]]


def rows_of(columns: Mapping[str, Iterable[Any]]) -> list[Row]:
    return list(map(dict, map(zip, repeat(columns), zip(*columns.values(), strict=True))))


def walk(
    part: str, rows: Iterable[Row], outer: tuple[Row, ...] = ()
) -> Iterator[tuple[str, tuple[Row, ...]]]:
    """Each row, and then those within it: where it is, and the rows that lead to it, itself last.

    >>> [(part, len(path)) for part, path in walk("windows", [{"slices": [{}]}])]
    [('windows', 1), ('windows/slices', 2)]
    """
    for row in rows:
        path = (*outer, row)
        yield part, path
        for name in NESTED:
            if name in row:
                yield from walk(f"{part}/{name}", row[name], path)


def flatten(row: Mapping[str, Any], prefix: str = "") -> Row:
    """A row's own values, with a column for each item of a dict and each end of an interval.

    >>> flatten({"count": 2, "intervals": {"f1": (0.1, 0.9)}, "slices": []})
    {'count': 2, 'intervals_f1_low': 0.1, 'intervals_f1_high': 0.9}
    """
    flat: Row = {}
    for key, value in row.items():
        name = prefix + key
        if isinstance(value, dict | UserDict):
            flat |= flatten(value, f"{name}_")
        elif isinstance(value, list | tuple) and (key.endswith("bounds") or prefix == "intervals_"):
            flat[f"{name}_low"], flat[f"{name}_high"] = value
        elif name not in NESTED:
            flat[name] = value
    return flat
