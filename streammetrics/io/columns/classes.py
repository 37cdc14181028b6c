"""Classes in files: which class a score column stands for, and which a cell names."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streammetrics.core.columns import factorize
from streammetrics.io.columns import values

_SCORE_WORDS = re.compile(
    r"(?:[\W_]*(?:probabilit(?:y|ies)|prob[as]?|pred(?:ict(?:ed|ion)?)?|scores?|conf(?:idence)?"
    r"|softmax|pr?|y)(?![a-z]))+[\W_]*",
    re.IGNORECASE,
)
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
    for before, after in _affixes(columns):
        if all(not affix or _SCORE_WORDS.fullmatch(affix) for affix in (before, after.strip(")]"))):
            return _without(columns, before, after)
    return list(columns)


def aliases(columns: Sequence[str], classes: Sequence[Hashable]) -> dict[Hashable, Hashable]:
    """Labels may spell a class with more or less of its column's name: 1 or class_1."""
    found: dict[Hashable, Hashable] = {}
    for before, after in _affixes(columns):
        found |= zip(_without(columns, before, after), classes, strict=True)
    return found


def _affixes(columns: Sequence[str]) -> list[tuple[str, str]]:
    """What all the names start and end with, cut between words. The longest come first."""
    start, end = _shared_start(columns), _shared_start([name[::-1] for name in columns])[::-1]
    starts = [cut.end() for cut in re.finditer(r"^|[\W_]", start)]
    letters = start.rstrip("0123456789")
    if all(name[len(letters) :].isdecimal() for name in columns):
        starts.append(len(letters))
    ends = [cut.start() for cut in re.finditer(r"[\W_]|$", end)]
    pairs = [(start[:i], end[j:]) for i in sorted(starts, reverse=True) for j in ends]
    return [pair for pair in pairs if len(set(_without(columns, *pair)) - {""}) == len(columns)]


def _shared_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 - these are not paths


def _without(columns: Sequence[str], before: str, after: str) -> list[Hashable]:
    return [parse_class(name.removeprefix(before).removesuffix(after)) for name in columns]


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
