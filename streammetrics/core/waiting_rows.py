"""Events of several numbers each, which wait as rows of bytes to be counted as a batch.

Extending a bytearray is atomic, so writers need no lock. Only the lock's holder removes.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..formulas.bins import Floats
from ..formulas.pointwise import loss_of
from .columns import as_floats

MAX_UNSUMMED = 64
NO_DECISION = -1
HEAD = 3  # the actual class's code, the decision's, and the weight come before the scores
MAX_LISTED_SCORES = 1 << 16


class WaitingRows:
    """`rows` is full at `most` bytes: enough events to repay bringing the tables into the cache."""

    def __init__(self, width: int) -> None:
        self.rows = bytearray()
        self.most = min(8 * 8192 * width, 1 << 21)
        self._row = struct.Struct(f"{width}d")
        self.pack = self._row.pack

    def drain(self) -> Floats:
        """Remove the events, and return them as a matrix."""
        taken = self.rows[:]
        del self.rows[: len(taken)]
        return np.frombuffer(taken).reshape(-1, self._row.size // 8)


class WaitingScores(WaitingRows):
    """Rows of scores over one set of classes. A new class starts a new object.

    Events with no weight or decision go first to `plain`, which has a flat list of scores for each
    actual class. No other thread runs between looking a class up there and adding an event, so
    emptying `plain` shuts out the writers that still have this object.
    """

    def __init__(self, labels: Sequence[Hashable], is_declared: bool) -> None:
        super().__init__(HEAD + len(labels))
        self.classes = len(labels)
        self.most_listed = MAX_LISTED_SCORES // max(self.classes, 1) + 4 * self.classes
        self.pick: Any = operator.itemgetter(*labels or [None])
        self.zeros = dict.fromkeys(labels, 0.0)
        self.is_positional = is_declared or labels == list(range(len(labels)))
        self.plain: dict[Hashable, list[float]] = {label: [] for label in labels}
        self._lists = list(self.plain.values())
        self._summed, self._loss, self._weight = 0, 0.0, 0.0

    @property
    def nbytes(self) -> int:
        return len(self.rows) + 32 * sum(map(len, self._lists))

    def extend(self, actual: Any, scores: np.ndarray) -> None:
        """Add events with no weight or decision: their classes' codes, and a matrix."""
        events = np.empty((len(scores), HEAD + self.classes))
        events[:, 0], events[:, 1], events[:, 2], events[:, HEAD:] = actual, NO_DECISION, 1, scores
        self.rows += events.data

    def gather(self) -> None:
        """Move the listed events to `rows`."""
        for code, held in enumerate(self._lists):
            if held:
                scores = held[:]
                del held[: len(scores)]
                if len(scores) == self.classes:  # as when each event is followed by a reading
                    self.rows += self.pack(code, NO_DECISION, 1, *scores)
                else:
                    self.extend(code, as_floats(scores).reshape(-1, self.classes))

    def drain(self) -> Floats:
        self._summed, self._loss, self._weight = 0, 0.0, 0.0
        return super().drain()

    def loss_and_weight(self) -> tuple[float, float] | None:
        """The sums of the events that wait, unless so many are new that counting is quicker."""
        self.gather()
        end, row = len(self.rows), self._row
        if end - self._summed > MAX_UNSUMMED * row.size:
            return None
        for start in range(self._summed, end, row.size):
            event = row.unpack_from(self.rows, start)
            self._loss += event[2] * loss_of(event[HEAD + int(event[0])])
            self._weight += event[2]
        self._summed = end
        return self._loss, self._weight

    def as_row(self, scores: Any) -> Any:
        """Scores that are not a dict, if they are plainly in the order of the classes."""
        if not self.is_positional or type(scores) not in (list, tuple, np.ndarray):
            raise TypeError
        return scores.tolist() if type(scores) is np.ndarray else scores
