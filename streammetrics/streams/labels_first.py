"""`LabelsFirstJoin`: for feeds that have ended, such as files, where labels can be read first."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np

from ..core.layout import Ints
from .join import LabelJoin
from .join_ids import IdSet, Prints
from .join_report import FOREVER
from .join_rules import NO_LABEL, PENDING, Marks
from .join_sink import adapt_sink
from .join_store import MemoryStore
from .stored import Columns
from .watermark import NEVER


class LabelsFirstJoin(LabelJoin):
    """Add every label, `advance` with `close_windows=False`, and then add predictions in any order.

    A prediction whose wait is over is counted as it comes, and only its id is kept, to tell
    repeats. Most need no row at all, since they have no label.
    """

    _store: MemoryStore

    def __init__(self, sink: Any, timeout: Any, on_timeout: str, **settings: Any) -> None:
        # With no end to the grace, a label counts as late however late it is.
        super().__init__(sink, timeout, on_timeout, lateness=None, grace=FOREVER, **settings)
        self._seen = IdSet(self.max_pending)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The saved form of a join has no place for ids without rows."""
        with self._flushed():
            twin = object.__new__(type(self))
            adapter = adapt_sink(self._adapter.copy_sink())
            memo |= {id(self._adapter): adapter, id(self._lock): adapter.lock}
            vars(twin).update(copy.deepcopy(vars(self), memo))
            return twin

    def expect(self, predictions: int) -> None:
        """Say about how many predictions there are in all."""
        self._seen.expected = predictions

    def _count_held(self) -> int:
        return self._ledger.counts["pending"] + self._ledger.counts["remembered"]

    def _hold(
        self, ids: Prints, prints: Prints, times: Ints, stages: np.ndarray, columns: Columns
    ) -> None:
        if self._ledger.versions:  # a row's label may be needed for another version's
            return super()._hold(ids, prints, times, stages, columns)
        is_new = self._seen.add(prints)
        self._ledger.counts["duplicate_predictions"] += len(times) - int(np.count_nonzero(is_new))
        needs_row = self._store.has_parked(prints) | (stages != PENDING)
        needs_row |= times > self._ledger.advanced - self._timeout

        rows = np.flatnonzero(is_new & ~needs_row)
        unlabelled = np.full(len(rows), NO_LABEL, np.int32), np.full(len(rows), NEVER)
        self._ledger.counts["pending"] += len(rows)
        self._release(Marks(times[rows], stages[rows], *unlabelled), _take(columns, rows))

        rows = np.flatnonzero(is_new & needs_row)
        super()._hold(ids[rows], prints[rows], times[rows], stages[rows], _take(columns, rows))

    def _forget(self, passed: int, due: int) -> None:
        if not self._ledger.versions:  # their ids are remembered apart
            self._store.forget(due)


def _take(columns: Columns, rows: Ints) -> Columns:
    return {name: column[rows] for name, column in columns.items()}
