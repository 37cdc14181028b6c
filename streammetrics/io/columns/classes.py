"""Classes in files: which class a score column stands for, and which a cell names."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streammetrics.core import class_names
from streammetrics.core.columns import factorize
from streammetrics.io.columns import values

_BITS = {"no": 0, "yes": 1}


def parse_class(text: str) -> Hashable:
    """As `values.parse_label`, but yes and no stay words, since they may be two among many."""
    text = values.spelling(text)
    return text.lower() if text.lower() in _BITS else values.parse_label(text)


def classes_of(columns: Sequence[str]) -> list[Hashable]:
    """The classes that score columns are named after.

    >>> classes_of(["p0", "p1"]), classes_of(["VF", "F"]), classes_of(["P(cat)", "P(cow)"])
    ([0, 1], ['VF', 'F'], ['cat', 'cow'])
    """
    return class_names.classes_of(columns, parse_class)


def aliases(columns: Sequence[str], classes: Sequence[Hashable]) -> dict[Hashable, Hashable]:
    """Labels may spell a class with more or less of its column's name: 1 or class_1."""
    found: dict[Hashable, Hashable] = {}
    for names in class_names.spellings(columns, parse_class):
        found |= zip(names, classes, strict=True)
    return found


def class_columns(
    columns: Mapping[str, pa.Array],
    classes: Sequence[Hashable] = (),
    other_names: Mapping[Hashable, Hashable] | None = None,
) -> dict[str, Any]:
    """The labels and predictions, with one spelling for each class and None for a missing one."""
    known = {**(other_names or {}), **{name: name for name in classes}}
    known = {bit: known[word] for word, bit in _BITS.items() if word in known} | known
    known = {word: known[bit] for word, bit in _BITS.items() if bit in known} | known
    known = {name.casefold(): c for name, c in known.items() if isinstance(name, str)} | known
    read: dict[str, tuple[np.ndarray, list[Hashable]]] = {}
    for field, column in columns.items():
        if not values.is_numeric(column.type):
            column = values.as_text(column, field)
        codes, cells = factorize(column, field)
        read[field] = codes, [_class_in(cell, known) for cell in cells]
    # A model says 1 and 0 where the data that it learnt from said yes and no.
    sides = [set(names) - {None} for _, names in read.values()]
    if not classes and any(side and side <= _BITS.keys() for side in sides):
        words: dict[Hashable, Hashable] = {bit: word for word, bit in _BITS.items()}
        for (_, names), side in zip(read.values(), sides, strict=True):
            if side <= words.keys():
                names[:] = map(words.get, names)
    return {field: _column(codes, names) for field, (codes, names) in read.items()}


def softmax(logits: np.ndarray) -> np.ndarray:
    """Each row's probabilities. A row with a missing value stays missing."""
    logits = logits.clip(-1e300, 1e300)  # infinity less itself would pass for a missing value
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _class_in(cell: Any, known: Mapping[Hashable, Hashable]) -> Hashable:
    label = parse_class(str(cell))
    for name in (label, str(label).casefold()):
        if name in known:
            return known[name]
    # "None" is a common class, and shows in the report if it is not one.
    return None if str(label).lower() in values.MISSING - {"none"} else label


def _column(codes: np.ndarray, names: list[Hashable]) -> np.ndarray:
    if all(type(name) is int for name in names) and codes.min(initial=0) >= 0:
        return np.array(names, np.int64).take(codes)
    return np.array([*names, None], object).take(codes)
