"""A join's single calls, held back until there are enough of them to take as batches.

A run of calls is taken as its predictions, then its labels, then its `advance`. That gives what
the calls would have given one by one, provided that no wait ends and no row is dropped in between
that a later call of the run would have noticed. So:

- Every buffered time is within one timeout of a `horizon` that the watermark may not pass, and
  nothing that is in the buffer can be released or dropped.
- A label is buffered only if the watermark has not passed it, so it never misses a wait.
- A run ends before any call whose id has an older row that may have been dropped by then.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..core.columns import as_floats
from ..core.layout import Ints
from ..core.row_buffer import RowBuffer
from .join_clocks import Clocks
from .join_ids import Prints, fingerprints
from .join_rules import Ledger
from .join_store import MemoryStore
from .stored import objects
from .times import SECOND
from .watermark import NEVER
from .wrapper import MAX_BUFFERED_TIME

MAX_CALLS = 32_768
PREDICTION, LABEL, ADVANCE = range(3)
WIDTH = 5  # of a row: the kind of call, an id, a score or a label's code, seconds, and a key
NO_ID = "-"  # for `advance`, whose value says whether it closes windows
_MAX_TIME = int(MAX_BUFFERED_TIME) * SECOND


class Calls(NamedTuple):
    """Buffered calls as columns."""

    kinds: np.ndarray
    prints: Prints
    values: np.ndarray
    times: Ints
    keys: np.ndarray

    def of_kind(self, kind: int) -> Calls:
        rows = np.flatnonzero(self.kinds == kind)
        return Calls._make(column.take(rows, axis=0) for column in self)


class CallBuffer:
    """The calls, and the limits within which more may join them.

    The join itself appends a prediction to `values`, if its time in seconds is past `after`.
    """

    def __init__(self, clocks: Clocks, grace: int) -> None:
        self._clocks, self._grace, self._rows = clocks, grace, RowBuffer(WIDTH)
        self.values, self.capacity = self._rows.values, 0
        self.may_end_waits = False  # whether it holds more than predictions
        self._watermark = NEVER  # the farthest that these calls can take the label feed's
        self.close()

    def close(self) -> None:
        """Buffer nothing until `open`."""
        self.after, self._horizon, self._has_label_clock = MAX_BUFFERED_TIME, NEVER, False

    def open(self, ledger: Ledger, max_pending: int, may_end_waits: bool) -> None:
        """Set the limits from the watermarks, and so that no call can meet `max_pending`."""
        clocks, timeout, counts = self._clocks, self._clocks.timeout, ledger.counts
        # A label feed that is not proven yet may come to count at any moment.
        watermark = max(clocks.labels_to(ledger), clocks.complete_to(ledger.label_clock[0]))
        closable = max(clocks.predictions_to(ledger), ledger.both_advanced)
        closes_windows = clocks.lateness is not None and closable < watermark - timeout
        room = max_pending - counts["pending"]
        if room < 1 or closes_windows or ledger.prediction_clock[0] == NEVER:
            return
        held = max(counts["pending"] + counts["remembered"], counts["waiting_labels"])
        if may_end_waits and held + MAX_CALLS <= max_pending:
            self._horizon = watermark + timeout // 2
            self._has_label_clock = ledger.label_clock[0] != NEVER
        self._watermark, self.capacity = watermark, WIDTH * min(room, MAX_CALLS)
        self.after = max(max(watermark, self._horizon) - timeout + 1, -_MAX_TIME) / SECOND

    def add_label(self, id: str, code: int, time: int) -> bool:
        """Buffer a label, if it is within the limits."""
        if not self._has_label_clock or time <= self._watermark:
            return False
        return self._add(LABEL, id, code, time, self._clocks.complete_to(time))

    def add_advance(self, time: int, close_windows: bool) -> bool:
        return self._add(ADVANCE, NO_ID, bool(close_windows), time, time)

    def _add(self, kind: int, id: str, value: int, time: int, watermark: int) -> bool:
        if watermark >= self._horizon or abs(time) >= _MAX_TIME:
            return False
        if len(self.values) >= self.capacity:
            return False
        self.values += (kind, id, value, time / SECOND, None)
        self.may_end_waits = True
        if watermark > self._watermark:
            self._watermark = watermark
        return True

    @property
    def due(self) -> float:
        """In seconds, the farthest that these calls can advance the sink's windows."""
        return (self._watermark - self._clocks.timeout + 1) / SECOND

    def drain(self, ledger: Ledger, store: MemoryStore) -> Iterator[Calls]:
        """Remove the calls, and return them in runs."""
        kinds, ids, values, seconds, keys = self._rows.drain()
        self.may_end_waits = False
        calls = Calls(
            np.frombuffer(bytes(kinds), np.uint8),
            fingerprints(ids, ledger.secret),
            as_floats(values),
            np.rint(as_floats(seconds) * SECOND).astype(np.int64),
            objects(keys),
        )
        clocks = self._clocks
        newest = max(clocks.predictions_to(ledger), clocks.complete_to(int(calls.times.max())))
        passed = min(self._watermark, newest) - clocks.timeout
        cuts = np.flatnonzero(store.holds_older(calls.prints, passed - self._grace, passed))
        runs = pairwise(sorted({0, *cuts.tolist(), len(kinds)}))
        return (Calls._make(column[start:stop] for column in calls) for start, stop in runs)
