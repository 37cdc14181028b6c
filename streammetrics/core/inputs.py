"""How an accumulator says which values an event has, and the checks that follow from that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import compress, groupby
from typing import Any, Literal, NamedTuple

import numpy as np

from .batch import Batch
from .checks import MAX_WEIGHT, all_within, as_weights, first, skipped_events
from .columns import (
    PLAIN_NUMBERS,
    as_array,
    as_column,
    as_hashable,
    as_number,
    as_numbers,
    check_lengths,
    factorize,
    scalar,
)
from .errors import InputError, StreamMetricsError
from .state import contiguous

WEIGHT = "sample_weight"
MAX_NUMBER = 1e100  # squares and products of inputs must not overflow


class Input(NamedTuple):
    """One argument of `update`, and the `role` of the option that chooses its column.

    `type` says how a file's cells are read: as a "number", one of two labels ("binary"), any
    "class", a "row" of numbers from several columns, a "key" or a "time". A `keyword` input is
    passed by name, and follows `sample_weight`. An event leaves out an `optional` input by omitting
    it, or by None in its position; None passed for a keyword input is a missing value.
    """

    name: str
    role: Literal["label", "score", "versus", "prediction", "group", "by", "time"]
    type: Literal["number", "binary", "class", "row", "key", "time"] = "number"
    keyword: bool = False
    optional: bool = False


BINARY_LABEL, CLASS_LABEL = Input("y_true", "label", "binary"), Input("y_true", "label", "class")
SCORE = Input("y_score", "score")
KEY, TIME = Input("key", "by", "key", keyword=True), Input("time", "time", "time", keyword=True)


def positional_names(inputs: Sequence[Input]) -> tuple[str, ...]:
    """The arguments that may be passed by position, in their order."""
    return (*(each.name for each in inputs if not each.keyword), WEIGHT)


def bind(inputs: Sequence[Input], values: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. A wrong call raises TypeError, as it does for any function."""
    names = positional_names(inputs)
    given = dict(zip(names, values, strict=False))
    if len(values) > len(names) or not given.keys().isdisjoint(named):
        raise TypeError(f"Too many values: an event has {', '.join(names)}.")
    given |= named
    if unknown := given.keys() - {WEIGHT, *(each.name for each in inputs)}:
        raise TypeError(f"This state takes no {min(unknown)}=.")
    for each in inputs:
        if not each.optional and each.name not in given:
            raise TypeError(f"This state needs {each.name}= with every event.")
    return given


def check_inputs(inputs: Sequence[Input], given: dict[str, Any], missing: str) -> Batch:
    """A batch with a column for each input. Numbers become float64, and must be finite."""
    columns, absent = {}, {}
    for name, _, kind, _, is_optional in inputs:
        if is_optional and given.get(name) is None:
            continue
        if kind in ("number", "row"):
            columns[name], absent[name] = _check_numbers(given[name], name, kind)
        else:
            columns[name] = as_column(given[name], name)
            absent[name] = factorize(columns[name], name)[0] < 0
    weights = as_weights(given.get(WEIGHT))
    check_lengths(**columns, sample_weight=weights)
    return Batch(tuple(columns.values()), weights, skipped_events(missing, **absent))


def _check_numbers(values: Any, name: str, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, in a matrix for a "row", and which events lack any."""
    if kind == "number":
        numbers = as_numbers(values, name)
    elif (matrix := as_array(values, name)).ndim == 2:
        numbers = np.column_stack([as_numbers(column, name) for column in matrix.T])
    else:
        raise StreamMetricsError(f"{name} has shape {matrix.shape}, not one row for each event.")
    numbers = numbers.astype(np.float64, copy=False)
    if all_within(contiguous(numbers.ravel()), -MAX_NUMBER, MAX_NUMBER):
        return numbers, np.zeros(len(numbers), bool)
    rows = numbers.reshape(len(numbers), -1)
    too_large: Any = abs(rows) > MAX_NUMBER
    if (position := first(wrong := too_large.any(axis=1))) is not None:
        value = rows[position][too_large[position]].item(0)
        problem = "not finite" if math.isinf(value) else f"beyond the limit of ±{MAX_NUMBER:g}"
        raise InputError(name, value, problem, position).among(wrong)
    return numbers, np.isnan(rows).any(axis=1)


def row_of(inputs: Sequence[Input], given: dict[str, Any], missing: str) -> tuple[Any, ...] | None:
    """One event's values and weight, if `check_inputs` is sure to pass them."""
    row = []
    for name, _, kind, is_keyword, is_optional in inputs:
        value: Any = given.get(name)
        if type(value) is np.float32:
            value = float(value)
        if value is None and is_optional and not (is_keyword and name in given):
            is_valid = True
        elif kind == "number" and type(value) in PLAIN_NUMBERS:
            is_valid = -MAX_NUMBER <= value <= MAX_NUMBER or (value != value and missing == "skip")
        else:
            is_name = type(value) is str or (type(value) in (int, bool) and abs(value) < 2**63)
            is_valid = is_name and kind in ("binary", "class", "key")
        if not is_valid:
            return None
        row.append(value)
    weight = given.get(WEIGHT, 1.0)
    is_valid = type(weight) in PLAIN_NUMBERS and 0.0 <= weight <= MAX_WEIGHT
    return (*row, float(weight)) if is_valid else None


def as_batch_of_one(inputs: Sequence[Input], given: dict[str, Any]) -> dict[str, Any]:
    """One event's arguments as those of `update_many`. A column in place of a value is refused."""
    batch: dict[str, Any] = {name: [scalar(value)] for name, value in given.items()}
    for name, _, kind, is_keyword, is_optional in inputs:
        if name not in given:
            continue
        if given[name] is None and is_optional and not is_keyword:
            batch[name] = None
        elif kind == "number":
            batch[name] = [as_number(given[name], name)]
        elif kind in ("binary", "class"):
            as_hashable(given[name], name)
    return batch


def as_arguments(inputs: Sequence[Input], columns: list[list[Any]]) -> Iterator[dict[str, Any]]:
    """Buffered rows, as the arguments of `check` for one batch or several in turn.

    A batch has an optional input for all its events or for none, so a change starts a new one.
    """
    names = (*(each.name for each in inputs), WEIGHT)
    given = dict(zip(names, columns, strict=True))
    gappy = [each.name for each in inputs if each.optional and None in given[each.name]]
    if not gappy:
        yield _without_unit_weights(given)
        return
    start = 0
    for lacks, run in groupby(zip(*([v is None for v in given[n]] for n in gappy), strict=True)):
        end = start + len(list(run))
        batch = {name: values[start:end] for name, values in given.items()}
        yield _without_unit_weights(batch) | dict.fromkeys(compress(gappy, lacks))
        start = end


def _without_unit_weights(given: dict[str, Any]) -> dict[str, Any]:
    if given[WEIGHT].count(1.0) == len(given[WEIGHT]):
        del given[WEIGHT]
    return given
