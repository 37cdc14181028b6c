"""Which rows count: the conditions of `where`, such as "split=test" and "label!=-100"."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streammetrics.core.columns import factorize
from streammetrics.core.errors import StreamMetricsError
from streammetrics.core.names import normalize_name
from streammetrics.io.columns import keys, names, values
from streammetrics.io.columns.arrays import text_array

_CONDITION = re.compile(r"([^=]*[^=!<>])(!=|==?)([^=].*|)", re.DOTALL)
_CODE = re.compile(r"0\d+|.*,\d{3}")  # 007 is not 7, and 1,000 is not 1


class Condition(NamedTuple):
    """A column must hold one of `values`, or with `excludes`, none of them."""

    column: str
    excludes: bool
    values: frozenset[Hashable]


def parse_conditions(where: Sequence[str]) -> dict[str, Condition]:
    """Conditions by field. Those that give one column several values allow any of them.

    >>> parse_conditions(["label != -100.0"])
    {'where[0]': Condition(column='label', excludes=True, values=frozenset({-100}))}
    """
    found: dict[tuple[str, bool], set[Hashable]] = {}
    for text in where:
        if not (parts := _CONDITION.fullmatch(text.strip())):
            raise StreamMetricsError(
                names.marked("where") + f" is {text!r}. Write FIELD=VALUE or FIELD!=VALUE."
            )
        value = keys.ids(text_array([parts[3]]))[0].as_py()
        found.setdefault((parts[1].strip(), parts[2] == "!="), set()).add(_comparable(value))
    return {
        f"where[{i}]": Condition(column, excludes, frozenset(allowed))
        for i, ((column, excludes), allowed) in enumerate(found.items())
    }


def rows_meeting(
    conditions: Mapping[str, Condition], columns: Mapping[str, Any]
) -> NDArray[np.bool_]:
    """A mask of the rows that meet all the conditions, of which there is at least one."""
    masks = []
    for field, condition in conditions.items():
        codes, cells = factorize(keys.keys(columns[field], field), field)
        is_listed = [_comparable(cell) in condition.values for cell in (*cells, None)]
        masks.append(np.array(is_listed)[codes] != condition.excludes)
    return np.logical_and.reduce(masks)


def find_lookalikes(
    conditions: Mapping[str, Condition], columns: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Cells that differ from a condition's value only in case or punctuation, each with it."""
    for field, condition in conditions.items():
        if words := {normalize_name(x): x for x in condition.values if isinstance(x, str)}:
            for cell in keys.keys(columns[field], field).dictionary.drop_null().to_pylist():
                if cell not in condition.values and (word := words.get(normalize_name(cell))):
                    yield cell, word


def _comparable(key: Any) -> Hashable:
    if key is None or _CODE.fullmatch(key):
        return key
    return None if (value := values.parse_label(key)) == "" else value
