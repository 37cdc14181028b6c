"""A score for each class, however users hold them, as one matrix."""

from __future__ import annotations

import itertools
import operator
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..formulas.bins import Floats
from ..formulas.rows import mark_doubtful, sums_to_one
from .checks import first
from .class_names import match_columns
from .classes import MAX_CLASSES, Classes
from .columns import FLOAT_TYPES, as_array, as_arrow, as_number, as_numbers, check_lengths
from .errors import UNUSUAL, InputError, StreamMetricsError
from .threads import in_parallel, parts_for

CHUNK_SCORES = 1 << 23  # a batch is transposed this many scores at a time


def buffer_rows(classes: int, score_bytes: int) -> int:
    """Enough single events to repay bringing the histograms into the cache, in a few megabytes."""
    return 64 + (3 << 20) // (score_bytes * max(classes, 16))


def row_getter(labels: Sequence[Hashable]) -> Callable[[Any], tuple[Any, ...]]:
    """A function that takes these labels' values from a dict, as a tuple however few they are."""
    if len(labels) > 1:
        return operator.itemgetter(*labels)
    return lambda values: tuple(values[label] for label in labels)


def as_rows(values: Any, field: str) -> tuple[np.ndarray, list[Hashable] | None]:
    """A float matrix with a row for each event, and its columns' labels if they have any.

    What is missing is NaN. In rows that are dicts, a label that is left out has 0.
    """
    if is_frame_rows(values):
        values = [_by_name(row) for row in values]
    if type(values) is np.ndarray and values.ndim == 2:
        _check_width(values.shape[1], field)
        return _as_floats(values, field), None
    if type(values) is list and (plain := plain_rows(values, field)) is not None:
        return plain
    if is_frame(values):
        names = list(getattr(values, "column_names", None) or values.columns)
        if len(set(names)) < len(names):
            raise StreamMetricsError(f"{field} has two columns of one name.")
        values = {name: values[name] for name in names}
    if isinstance(values, Mapping):
        columns = {f"{field}[{name!r}]": column for name, column in values.items()}
        columns = {name: as_numbers(column, name) for name, column in columns.items()}
        check_lengths(**columns)
        return np.column_stack(list(columns.values()) or [np.empty((0, 0))]), list(values)
    if hasattr(values, "toarray"):  # SciPy's sparse matrices
        _check_width(values.shape[-1], field)
        values = values.toarray()
    rows = _even_lists(as_arrow(values))
    rows = as_array(values, field) if rows is None else rows
    if rows.ndim == 1 and (rows.dtype == object or not len(rows)):
        return _from_objects(rows.tolist(), field)
    if rows.ndim != 2:
        raise StreamMetricsError(
            f"{field} has shape {rows.shape}, not a row for each event and a column for each "
            "class. For one event, call update."
        )
    _check_width(rows.shape[1], field)
    return _as_floats(rows, field), None


def _by_name(row: Any) -> Any:
    is_named = hasattr(row, "to_dict") and list(row.keys()) != list(range(len(row)))
    return row.to_dict() if is_named else row


def plain_rows(items: list[Any], field: str) -> tuple[np.ndarray, list[Hashable] | None] | None:
    """`as_rows` with no Python step for each number, if the items are all dicts or all rows."""
    kinds, names = set(map(type, items)), None
    if not (kinds == {dict} or kinds <= {list, tuple}) or not (items and all(items)):
        return None
    if kinds == {dict}:
        names = list(dict.fromkeys(itertools.chain.from_iterable(items)))
    _check_width(width := len(names or items[0]), field)
    rows: Iterable[Any] = items
    if names is not None:
        if min(map(len, items)) < width:
            rows = map(dict.fromkeys(names, 0.0).__or__, items)
        rows = map(row_getter(names), rows)
    try:
        return pack_rows(rows, width), names
    except UNUSUAL:  # a row of another width, or a value that is missing or no number
        return None


def pack_rows(rows: Iterable[Sequence[Any]], width: int) -> Floats:
    """Rows of numbers as a matrix, three times as fast as NumPy converts them."""
    packed = bytearray().join(itertools.starmap(struct.Struct(f"{width}d").pack, rows))
    return np.frombuffer(packed).reshape(-1, width)


def _check_width(classes: int, field: str) -> None:
    if classes > MAX_CLASSES:
        raise StreamMetricsError(f"{field} has more than {MAX_CLASSES:,} classes, the limit.")


def is_frame(values: Any) -> bool:
    return hasattr(values, "columns")


def is_frame_rows(values: Any) -> bool:
    """Whether this is a list of a pandas frame's rows, whose names may be in any order."""
    return type(values) is list and len(values) > 0 and hasattr(values[0], "to_dict")


def _even_lists(arrow: Any) -> np.ndarray | None:
    """An Arrow column of lists of one length, without a Python object for each."""
    if not hasattr(arrow, "value_lengths") or arrow.null_count or hasattr(arrow, "keys"):
        return None
    lengths = as_array(arrow.value_lengths(), "lengths")
    if not len(lengths) or lengths.min() != lengths.max():
        return None
    return as_array(arrow.flatten(), "values").reshape(len(lengths), lengths[0])


def _as_floats(rows: np.ndarray, field: str) -> np.ndarray:
    if rows.dtype.kind in "biuf":
        return np.ascontiguousarray(rows, rows.dtype if rows.dtype in FLOAT_TYPES else np.float64)
    numbers = [
        [as_number(value, field, position) for value in row]
        for position, row in enumerate(rows.tolist())
    ]
    return np.array(numbers, np.float64).reshape(rows.shape)


def _from_objects(items: list[Any], field: str) -> tuple[np.ndarray, list[Hashable] | None]:
    """Rows that are dicts, or lists of which some are missing."""
    given = [position for position, item in enumerate(items) if hasattr(item, "__len__")]
    for position in set(range(len(items))).difference(given):
        if not np.isnan(as_number(items[position], field, position)):
            raise InputError(field, items[position], "not a row with a value a class", position)
    names = None
    if all(isinstance(items[position], Mapping) for position in given):
        given = [position for position in given if items[position]]
        names = list(dict.fromkeys(itertools.chain.from_iterable(items[at] for at in given)))
        _check_width(len(names), field)
    width = len(items[given[0]]) if names is None else len(names)
    rows = np.full((len(items), max(width, 1)), np.nan, object)
    for position in given:
        item = items[position]
        if names is not None:
            item = [item.get(name, 0.0) for name in names]
        elif isinstance(item, Mapping | str | set) or len(item) != width:
            raise InputError(field, item, f"not a row of {width} values", position)
        rows[position] = item
    plain = as_array(rows.tolist(), field) if items else np.empty(rows.shape)
    return _as_floats(plain, field), names


def column_labels(
    classes: Classes, width: int, names: list[Hashable] | None, is_table: bool, field: str
) -> Sequence[Hashable]:
    """The class of each column: its name, or else the label or the number of its position."""
    if names is not None:
        if not (is_table and classes.is_declared):
            return names
        if (matched := match_columns(names, classes.names, field)) is not None:
            return matched
    if classes.is_declared and width != len(classes.names):
        raise StreamMetricsError(
            f"{field} has {width:,} values an event, but there are {len(classes.names):,} labels."
        )
    return classes.names if classes.is_declared else range(width)


def parts_of(rows: np.ndarray) -> list[slice]:
    """A run of rows for each thread that their scores are worth."""
    width = max(rows.shape[1], 1)
    return [slice(part.start // width, part.stop // width) for part in parts_for(len(rows) * width)]


def check_probabilities(rows: np.ndarray) -> np.ndarray:
    """Refuse a row that is not probabilities. Returns which rows have a missing value."""
    doubtful = np.empty(len(rows), bool)
    in_parallel(lambda part: mark_doubtful(rows[part], doubtful[part]), parts_of(rows))
    (positions,) = doubtful.nonzero()
    for start in range(0, len(positions), 1024):
        some = positions[start : start + 1024]
        suspects = rows[some].astype(np.float64)
        is_outside = (suspects < 0) | (suspects > 1.05)
        doubtful[some] = np.isnan(suspects).any(axis=1)
        is_off = ~doubtful[some] & ~sums_to_one(np.clip(suspects, 0, 2))
        if (at := first(is_outside.any(axis=1) | is_off)) is None:
            continue
        position = int(some[at])
        if is_outside[at].any():
            value, remedy = float(suspects[at][is_outside[at]][0]), "For logits, take the softmax."
            raise InputError("y_score", value, "outside 0 to 1", position, remedy)
        problem = f"which sums to {suspects[at].sum():.6g}, not 1"
        remedy = "Give every class's probability. Independent labels need MultilabelMetrics."
        raise InputError("y_score", suspects[at].tolist(), problem, position, remedy)
    return doubtful
