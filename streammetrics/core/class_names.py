"""Which class a score column stands for, by its name."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from .errors import Setting, StreamMetricsError

Parse = Callable[[str], Hashable]  # from what is left of a column's name to a class

_SCORE_WORDS = re.compile(
    r"(?:[\W_]*(?:probabilit(?:y|ies)|prob[as]?|pred(?:ict(?:ed|ion)?)?|scores?|conf(?:idence)?"
    r"|softmax|pr?|y)(?![a-z]))+[\W_]*",
    re.IGNORECASE,
)


def classes_of(columns: Sequence[str], parse: Parse = str) -> list[Hashable]:
    """The classes that score columns are named after.

    >>> classes_of(["p0", "p1"]), classes_of(["VF", "F"]), classes_of(["P(cat)", "P(cow)"])
    (['0', '1'], ['VF', 'F'], ['cat', 'cow'])
    """
    for before, after in _affixes(columns, parse):
        if all(not affix or _SCORE_WORDS.fullmatch(affix) for affix in (before, after.strip(")]"))):
            return _without(columns, before, after, parse)
    return list(columns)


def spellings(columns: Sequence[str], parse: Parse = str) -> list[list[Hashable]]:
    """The columns' names with more or less of what they share cut off. The shortest come first."""
    return [_without(columns, *affixes, parse) for affixes in _affixes(columns, parse)]


def match_columns(columns: list[Any], classes: Collection[Hashable], field: str) -> Any:
    """The class of each of a table's columns, or None if their names say nothing of the classes.

    >>> match_columns(["prob_dog", "prob_cat"], ["cat", "dog"], "y_score")
    ['dog', 'cat']
    """
    if not set(classes).isdisjoint(columns):
        return columns
    if not all(isinstance(name, str) for name in columns):
        return None
    known = {spell(each): each for spell in (_fold, str) for each in classes}
    cuts = spellings(columns)
    for names in cuts:
        found = [known.get(str(name), known.get(_fold(name))) for name in names]
        if None not in found and len(set(found)) == len(found):
            return found
    for column, *names in zip(columns, *cuts, strict=True):
        if any(_fold(word) in known for word in (*names, *re.split(r"[\W_]+", column))):
            raise StreamMetricsError(
                f"The column {column!r:.100} of {field} is named after one of the "
                + Setting("`labels`")
                + ", but its columns do not each name another. Rename them, or pass an array "
                "whose columns are in the labels' order."
            )
    return None


def infer_classes(columns: list[Any], seen: Collection[Hashable]) -> list[Any]:
    """The class of each column, where no classes were declared and only some have been `seen`."""
    if not (set(seen).isdisjoint(columns) and all(isinstance(name, str) for name in columns)):
        return columns
    names = classes_of(columns)
    kinds = set(map(type, seen))
    if kinds in ({int}, {float}, {bool}) and all(_fold(name).isdecimal() for name in names):
        (kind,) = kinds
        names = [kind(int(_fold(name))) for name in names]
    return columns if set(seen).isdisjoint(names) or len(set(names)) < len(names) else names


def _fold(name: Hashable) -> str:
    """One spelling for "Cat" and "cat", and for True, 1 and "1.0"."""
    text = re.sub(r"(?<=\d)\.0+$", "", str(name).strip().casefold())
    return {"true": "1", "false": "0"}.get(text, text)


def _affixes(columns: Sequence[str], parse: Parse) -> list[tuple[str, str]]:
    """What all the names start and end with, cut between words. The longest come first."""
    start, end = _shared_start(columns), _shared_start([name[::-1] for name in columns])[::-1]
    starts = [cut.end() for cut in re.finditer(r"^|[\W_]", start)]
    letters = start.rstrip("0123456789")
    if all(name[len(letters) :].isdecimal() for name in columns):
        starts.append(len(letters))
    ends = [cut.start() for cut in re.finditer(r"[\W_]|$", end)]
    pairs = [(start[:i], end[j:]) for i in sorted(starts, reverse=True) for j in ends]
    return [
        pair for pair in pairs if len(set(_without(columns, *pair, parse)) - {""}) == len(columns)
    ]


def _shared_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071 - these are not paths


def _without(columns: Sequence[str], before: str, after: str, parse: Parse) -> list[Hashable]:
    return [parse(name.removeprefix(before).removesuffix(after)) for name in columns]
