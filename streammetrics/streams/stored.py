"""Events that are kept as they were given, to be handed to an accumulator later."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from ..core.accumulator import Accumulator
from ..core.class_names import match_columns
from ..core.columns import as_array, as_arrow, as_numbers, factorize, scalar
from ..core.errors import StreamMetricsError
from ..core.inputs import KEY, WEIGHT
from ..core.layout import Ints
from ..core.score_rows import as_rows, is_frame
from ..core.state import contiguous
from .slice_keys import NumberedKeys, coded_keys, is_one_value
from .times import instant, instants

Columns = dict[str, np.ndarray]


def objects(values: Any) -> np.ndarray:
    """A column with one value a row, even if the values are themselves rows."""
    return np.fromiter(values, object, len(values))


def named(codes: np.ndarray, names: list[Any]) -> np.ndarray:
    """What `factorize` took apart, as objects that are shared between rows."""
    return objects((*names, None))[codes]


class KeyColumn(NumberedKeys):
    """Slice keys that can be cut by rows with no object for each. `np.asarray` gives those."""

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __getitem__(self, rows: np.ndarray) -> KeyColumn:
        return KeyColumn((self.coded[0][rows], self.coded[1]))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return named(self.coded[0], list(self.coded[1]))


def event_times(time: Any, size: int, missing: str = "error") -> Ints:
    """A column of times, or one time for all of `size` events."""
    if is_one_value(time):
        return np.full(size, instant(time, missing=missing))
    return contiguous(instants(time, missing=missing), np.int64)


def one_row(value: Any, field: str = "") -> Any:
    """One event's argument as an entry of a column, safe from the caller's later changes."""
    if hasattr(value, "to_dict"):  # a row of a pandas frame
        return value.to_dict()
    if getattr(value, "ndim", 0):
        value = value.tolist()
    elif not isinstance(value, np.datetime64):
        value = copy.copy(scalar(value))
    return tuple(value) if field == "key" and isinstance(value, list) else value


def as_given(columns: Columns) -> dict[str, Any]:
    """Stored columns as arguments. Only a list can say that tuples are the rows of a key."""
    return {name: column.tolist() if name == "key" else column for name, column in columns.items()}


def store_column(values: Any, name: str, size: int, state: Accumulator | None) -> np.ndarray:
    """`read_column`, as an array."""
    column = read_column(values, name, size, state)
    return np.asarray(column) if name == KEY.name else column


def read_column(values: Any, name: str, size: int, state: Accumulator | None) -> Any:
    """An argument of a state's `update_many` for `size` events, as a column to be cut by rows.

    An array of numbers is not copied. With no state, only the column's name is known.
    """
    if name == KEY.name:
        return KeyColumn(coded_keys(values, size, (state and state.slice_fields) or None))
    kind = next((each.type for each in (state.inputs if state else ()) if each.name == name), None)
    if kind == "key":
        return named(*factorize(values, name))
    if kind == "number" or name == WEIGHT:
        return as_numbers(values, name)
    return _store_objects(values, name, state and state.leaf().settings.get("labels"))


def _store_objects(values: Any, field: str, classes: Any) -> np.ndarray:
    if is_frame(values) or isinstance(values, Mapping) or hasattr(values, "toarray"):
        rows, names = as_rows(values, field)
        if names and classes:
            names = match_columns(names, classes, field)
        if names is None:
            return rows
        return objects([dict(zip(names, row, strict=True)) for row in rows.tolist()])
    arrow = as_arrow(values)
    if arrow is not None and "string" in str(arrow.type) and "list" not in str(arrow.type):
        return named(*factorize(arrow, field))
    array = as_array(values, field)
    if array.dtype.kind in "biuf":
        return array
    try:
        return named(*factorize(array, field))
    except StreamMetricsError:  # dicts, sets or lists, which the caller may go on to change
        return objects([copy.copy(row) for row in array.tolist()])


def packed(column: np.ndarray) -> Any:
    """A stored column in the types that the byte format has."""
    if column.dtype != object:
        return column.astype(np.float32) if column.dtype == np.float16 else column.copy()
    rows = column.tolist()
    if not any(
        issubclass(kind, Mapping | Set | list | np.ndarray) for kind in set(map(type, rows))
    ):
        return factorize(column, "column")
    return [{"set": list(row)} if isinstance(row, Set) else {"row": row} for row in rows]


def unpacked(saved: Any) -> np.ndarray:
    if isinstance(saved, list):
        return objects([set(row["set"]) if "set" in row else row["row"] for row in saved])
    if isinstance(saved, tuple):
        codes, names = saved
        return named(codes.reshape(len(codes)), list(dict.fromkeys(names)))
    if saved.size < len(saved):  # rows of no width would cost no bytes
        raise ValueError("a column is malformed")
    return saved
