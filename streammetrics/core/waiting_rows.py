"""Single events with a score for each class, which wait to be counted as a batch."""

from __future__ import annotations

import operator
import struct
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from ..formulas.bins import Floats
from .layout import Ints
from .state import plain

MOST_WAITING_SCORES = 1 << 15
Events = tuple[Ints, Floats, Ints | None, Floats | None]  # actual, rows, decisions, weights


def _taken(held: list[Any]) -> list[Any]:
    values = held[:]
    del held[: len(values)]
    return values


def _as_matrix(values: list[Any], width: int) -> Floats:
    numbers = bytearray(struct.Struct(f"{len(values)}d").pack(*values))  # NumPy converts slower
    return np.frombuffer(numbers).reshape(-1, width)


class WaitingRows:
    """Flat lists of rows over one set of classes. A new class starts a new object.

    `plain` has a list for each actual class. The one list in `others` takes events with a weight or
    a decision: the actual class's code, the decision's or -1, the weight, and then the row.
    No other thread runs between looking a list up and extending it, so writers need no lock.
    """

    def __init__(self, labels: Sequence[Hashable], is_declared: bool) -> None:
        self.width = len(labels)
        self.most = MOST_WAITING_SCORES // max(self.width, 1) + 4 * self.width
        self.pick: Any = operator.itemgetter(*labels or [None])
        self.zeros = dict.fromkeys(labels, 0.0)
        self._is_positional = is_declared or labels == list(range(self.width))
        self.plain: dict[Hashable, list[Any]] = {label: [] for label in labels}
        self.others: dict[None, list[Any]] = {None: []}
        self._lists = [*self.plain.values(), self.others[None]]

    @property
    def nbytes(self) -> int:
        return 32 * sum(map(len, self._lists))

    def as_row(self, scores: Any) -> Any:
        """Scores that are not a dict, if they are plainly in the order of the classes."""
        if not self._is_positional or type(scores) not in (list, tuple, np.ndarray):
            raise TypeError
        return scores.tolist() if type(scores) is np.ndarray else scores

    def closed(self) -> Self:
        """From here on, a writer that still has this object finds no list."""
        self.plain.clear()
        self.others.clear()
        return self

    def drain(self) -> Iterator[Events]:
        """Remove the events. The caller holds the state's lock."""
        if not any(self._lists):
            return
        values, codes, sizes = [], [], []
        for code, held in enumerate(self._lists[:-1]):
            if held:
                values += (some := _taken(held))
                codes.append(code)
                sizes.append(len(some) // self.width)
        if values:
            yield np.repeat(codes, sizes), _as_matrix(values, self.width), None, None
        if self._lists[-1]:
            events = _as_matrix(_taken(self._lists[-1]), 3 + self.width)
            actual, decisions = events[:, :2].T.astype(np.int64, order="C")
            weights = plain(events[:, 2]) if (events[:, 2] != 1.0).any() else None
            yield actual, plain(events[:, 3:]), decisions, weights
