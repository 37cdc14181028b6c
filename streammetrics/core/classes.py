"""The classes of a problem that has any number of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from itertools import islice
from typing import Any

import numpy as np

from ..formulas.jit import kernel
from .checks import check_choice
from .columns import as_hashable, as_integers, factorize, is_missing, size_of
from .errors import UNUSUAL, InputError, Setting, StreamMetricsError
from .layout import Ints
from .state import contiguous
from .tally import PART_BITS

MAX_CLASSES = 4096
MAX_LISTED = 4096  # a longer list is quicker to number first


@kernel()
def _append_codes(code_of: Ints, labels: Ints, keys: Ints) -> bool:
    """Shift each label's code into its key. False if one has none."""
    for i in range(len(labels)):
        label = np.uint64(labels[i])
        if label >= np.uint64(len(code_of)) or code_of[label] < 0:
            return False
        keys[i] = keys[i] << PART_BITS | code_of[label]
    return True


def as_label(value: Any, field: str) -> Hashable:
    """The value as a label, or None if it is missing."""
    label = as_hashable(value, field)
    if isinstance(label, float) and label.is_integer():  # as in a column of integers with a gap
        return int(label)
    return None if is_missing(label) else label


def in_order(labels: Iterable[Any]) -> list[Any]:
    """Sorted. Labels that do not compare go by type, with numbers first."""

    def by_type(label: Any) -> tuple[str, Any]:
        if isinstance(label, int | float):
            return "", label
        return type(label).__name__, label if isinstance(label, str) else repr(label)

    labels = sorted(labels, key=by_type)
    try:
        return sorted(labels)
    except TypeError:
        return labels


class Classes:
    """Labels, numbered as they were seen. A code never changes, so it may wait in a buffer."""

    def __init__(self, declared: Iterable[Hashable] | None, max_classes: int = MAX_CLASSES) -> None:
        self.names: list[Any] = []
        self.code_of: dict[Any, int] = {}
        self.label_of: dict[Any, Hashable] = {}  # the plain label that a NumPy scalar equals
        self.max_classes = max_classes
        self.is_declared = declared is not None
        self._by_text: dict[str, Hashable] = {}
        self._order = self._code_of_integer = np.empty(0, np.int64)
        if declared is None:
            return
        if isinstance(declared, str | bytes | Set) or not isinstance(declared, Iterable):
            raise StreamMetricsError(
                Setting("labels") + f" is {declared!r}; it must be a list, in order."
            )
        labels = [as_label(label, "labels") for label in islice(declared, max_classes + 1)]
        if not 1 <= len(labels) <= max_classes:
            size = size_of(declared) or len(labels)
            raise StreamMetricsError(
                Setting("labels") + f" has {size:,} entries, not 1 to {max_classes:,}."
            )
        for position, label in enumerate(labels):
            if label is None or label in self.code_of or str(label) in self._by_text:
                problem = "a missing value" if label is None else "there twice"
                raise InputError("labels", label, problem, position)
            self.admit(label)

    @property
    def declared(self) -> list[Hashable] | None:
        return list(self.names) if self.is_declared else None

    def order(self) -> Ints:
        """The codes in the order in which classes are shown: as declared, or else sorted."""
        if len(self._order) != len(self.names):
            shown = self.names if self.is_declared else in_order(self.names)
            self._order = np.array([self.code_of[label] for label in shown], np.int64)
        return self._order

    def admit(self, label: Hashable) -> int:
        """The label's code, which is new if the label is."""
        if label not in self.code_of:
            label = self._by_text[str(label)] = as_label(label, "label")
            self.names.append(label)
            self.code_of[label] = len(self.names) - 1
            self.label_of[label] = label
            if isinstance(label, int) and 0 <= label < MAX_CLASSES:
                if label >= len(codes := self._code_of_integer):
                    self._code_of_integer = np.append(codes, np.full(label + 1, -1))
                self._code_of_integer[int(label)] = self.code_of[label]
        return self.code_of[label]

    def admit_all(self, labels: Iterable[Hashable]) -> Ints:
        return np.array([self.admit(label) for label in labels], np.int64)

    def code(self, label: Hashable) -> int:
        """The code of a class that a caller asks about."""
        if not isinstance(label, Hashable) or label not in self.code_of:
            check_choice("label", label, self.names[:20])
        return self.code_of[label]

    def keys(self, *columns: Any) -> Ints | None:
        """Each event's codes side by side. None unless all are known, and small integers or few."""
        try:
            keys = np.zeros(len(columns[0]), np.int64)
            for column in columns:
                if len(column) != len(keys):
                    return None
                if (integers := as_integers(column)) is not None:
                    if not _append_codes(
                        self._code_of_integer, contiguous(integers, np.int64), keys
                    ):
                        return None
                elif type(column) is list and len(keys) <= MAX_LISTED:
                    codes = np.fromiter(map(self.code_of.__getitem__, column), np.int64, len(keys))
                    keys = keys << PART_BITS | codes
                else:
                    return None
        except UNUSUAL:
            return None
        return keys

    def check(self, **fields: Iterable[Hashable]) -> None:
        """Refuse the labels of these fields if they cannot all be admitted."""
        new: dict[Hashable, None] = {}
        by_text: dict[str, Hashable] = {}
        for field, labels in fields.items():
            for label in labels:
                if label in self.code_of or label in new:
                    continue
                text = str(label := as_label(label, field))
                if label is None:
                    raise InputError(field, label, "not a class")
                if text in self._by_text or text in by_text:
                    twin = self._by_text.get(text, by_text.get(text))
                    remedy = "Give the labels and the predictions one type."
                    raise InputError(field, label, f"but {twin!r} is also a class", None, remedy)
                if self.is_declared:
                    shown = ", ".join(map(repr, self.names[:8])) + ", ..." * (len(self.names) > 8)
                    problem = f"not one of the classes ({shown})"
                    raise InputError(field, label, problem, None, "Add it to {setting}.", "labels")
                if len(self.names) + len(new) >= self.max_classes:
                    problem = f"one more than the limit of {self.max_classes:,} classes"
                    raise InputError(field, label, problem, None, "Is it an id or a score?")
                new[label], by_text[text] = None, label

    def factorize(self, values: Any, field: str) -> tuple[np.ndarray, list[Hashable]]:
        """`columns.factorize`, which refuses a long column of ids from its first events.

        Labels that are all known come as codes into `names` itself, and need no further check.
        """
        if (known := self.keys(values)) is not None:
            return known, self.names
        sample = 4 * MAX_CLASSES
        is_long = (size_of(values) or 0) > 16 * sample
        if is_long and hasattr(values, "__getitem__") and not isinstance(values, Mapping | deque):
            codes, names = factorize(values[:sample], field)
            if len(names) > self.max_classes:
                self.check_columns(codes < 0, **{field: (codes, names)})
        return factorize(values, field)

    def check_columns(
        self, skipped: np.ndarray | None, **columns: tuple[np.ndarray | None, Sequence[Hashable]]
    ) -> None:
        """`check`, for factorized columns. A column without codes brings all its labels."""
        try:
            new = {field: names for field, (_, names) in columns.items() if names is not self.names}
            return self.check(**new)
        except InputError:
            pass  # but the label may be one that no counted event has
        firsts: dict[str, dict[Hashable, int | None]] = {}
        for field, (codes, names) in columns.items():
            if codes is None:
                firsts[field] = dict.fromkeys(names)
                continue
            rows = np.arange(len(codes)) if skipped is None else np.flatnonzero(~skipped)
            first = np.full(len(names), len(codes))
            np.minimum.at(first, codes[rows], rows)
            seen = np.argsort(first)[
                : min(np.count_nonzero(first < len(codes)), self.max_classes + 1)
            ]
            firsts[field] = {names[code]: int(first[code]) for code in seen}
        try:
            self.check(**firsts)
        except InputError as error:
            raise error.at(firsts[error.field].get(error.value)) from None

    def recode(self, codes: np.ndarray, names: Sequence[Hashable]) -> Ints:
        """Positions in `names` as codes of these classes. Admits the labels that occur."""
        if names is self.names:
            return codes
        own = np.zeros(len(names), np.int64)
        (seen,) = np.bincount(codes).nonzero()
        own[seen] = [self.admit(names[code]) for code in seen.tolist()]
        return own[codes]
