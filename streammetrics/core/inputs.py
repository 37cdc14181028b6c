"""How an accumulator says which values an event has, and the checks that follow from that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .batch import Batch
from .checks import as_weights, first, skipped_events
from .columns import as_column, as_numbers, check_lengths, factorize
from .errors import InputError

WEIGHT = "sample_weight"


class Input(NamedTuple):
    """One argument of `update`, and the `role` of the option that chooses its column.

    `type` says how a file's cells are read: as a "number", one of two labels ("binary"), any
    "class", a "row" of numbers from several columns, a "key" or a "time". A `keyword` input is
    passed by name, and follows `sample_weight`.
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
        if kind == "number":
            columns[name] = column = as_numbers(given[name], name).astype(np.float64, copy=False)
            if (position := first(infinite := np.isinf(column))) is not None:
                raise InputError(name, column.item(position), "not finite", position).among(
                    infinite
                )
            absent[name] = np.isnan(column)
        else:
            columns[name] = as_column(given[name], name)
            absent[name] = factorize(columns[name], name)[0] < 0
    weights = as_weights(given.get(WEIGHT))
    check_lengths(**columns, sample_weight=weights)
    return Batch(tuple(columns.values()), weights, skipped_events(missing, **absent))
