"""Events that are kept as they were given, to be handed to an accumulator later."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from ..core.columns import as_array, as_arrow, factorize
from ..core.errors import StreamMetricsError
from ..core.score_rows import as_rows, is_frame

Columns = dict[str, np.ndarray]


def objects(values: Any) -> np.ndarray:
    """A column with one value a row, even if the values are themselves rows."""
    return np.fromiter(values, object, len(values))


def named(codes: np.ndarray, names: list[Any]) -> np.ndarray:
    """What `factorize` took apart, as objects that are shared between rows."""
    return objects((*names, None))[codes]


def as_stored(values: Any, field: str, classes: Any = None) -> np.ndarray:
    """An argument of `update_many` as one array, which can be cut by rows and passed in its place.

    An array of numbers is not copied. `classes` are the accumulator's declared labels.
    """
    if field in ("key", "group"):
        return named(*factorize(values, field))
    if is_frame(values) or isinstance(values, Mapping) or hasattr(values, "toarray"):
        rows, names = as_rows(values, field)
        if names is None or (classes and set(classes).isdisjoint(names)):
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
    if not any(isinstance(row, Mapping | Set | list | np.ndarray) for row in rows):
        return factorize(column, "column")
    return [{"set": list(row)} if isinstance(row, Set) else {"row": row} for row in rows]


def unpacked(saved: Any) -> np.ndarray:
    if isinstance(saved, list):
        return objects([set(row["set"]) if "set" in row else row["row"] for row in saved])
    return named(*saved) if isinstance(saved, tuple) else np.asarray(saved)
