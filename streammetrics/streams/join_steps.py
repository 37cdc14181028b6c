"""The steps that move a join's rows on, from admission to release, and when each is taken."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..core.errors import Setting, StreamMetricsError
from ..core.layout import Ints
from . import join_rules as rules
from .join_sink import Outlet, label_column
from .join_store import JoinStore, MemoryStore
from .stored import Columns
from .times import EARLIEST
from .watermark import FOREVER, MIN_CONFIRMATIONS, NEVER


class JoinFullError(StreamMetricsError):
    """A batch that would take a join past `max_pending`. None of it was taken."""


class JoinSteps:
    """The inside of `LabelJoin`, which sets these up and holds the lock. Times are microseconds."""

    max_pending: int
    _on_timeout: str
    _timeout: int
    _grace: int
    _lateness: int | None
    _leap: int
    _quiet_after: int
    _ledger: rules.Ledger
    _store: JoinStore
    _outlet: Outlet

    def _check_room(self, count: str, to_come: int) -> None:
        if (held := self._ledger.counts[count]) + to_come <= self.max_pending:
            return
        what = "pending predictions" if count == "pending" else "labels with no prediction"
        raise JoinFullError(
            f"The join holds {held:,} {what}, and {to_come:,} more would pass "
            + Setting("max_pending")
            + f" ({self.max_pending:,}), so none were taken. Let the other feed catch up, call "
            "advance, shorten the timeout, or raise " + Setting("max_pending") + "."
        )

    def _check_layout(self, columns: Columns) -> None:
        layout = [
            name + "".join(f" of {width} columns" for width in column.shape[1:])
            for name, column in sorted(columns.items())
            if name != "sample_weight"
        ]
        if self._ledger.columns and layout != self._ledger.columns:
            raise StreamMetricsError(
                f"These predictions have {', '.join(layout)}, but earlier ones had "
                f"{', '.join(self._ledger.columns)}."
            )
        self._ledger.columns = layout

    def _admit(self, prints: np.ndarray, times: Ints, stages: np.ndarray, columns: Columns) -> None:
        """Take predictions that have passed their checks."""
        counts = self._ledger.counts
        counts["predictions"] += len(times)
        self._follow_predictions(times)
        # Its label, or its own first copy, may be among the rows that are no longer kept.
        if not (fresh := times > self._ledger.forgotten).all():
            counts["stale_predictions"] += len(times) - int(fresh.sum())
            prints, times, stages = prints[fresh], times[fresh], stages[fresh]
            columns = {name: column[fresh] for name, column in columns.items()}
        is_new = self._store.insert(prints, times, stages, columns)
        new = int(np.count_nonzero(is_new))
        unobservable = int(np.count_nonzero(is_new & (stages == rules.UNOBSERVABLE)))
        counts["duplicate_predictions"] += len(times) - new
        counts["pending"] += new - unobservable
        counts["unobservable"] += unobservable
        counts["remembered"] += unobservable
        if counts["waiting_labels"] and new:
            self._claim_labels(prints if new == len(prints) else prints[is_new])
        self._settle()

    def _judge(self, marks: rules.Marks, rows: Ints, times: Ints, labels: np.ndarray) -> None:
        ledger = self._ledger
        fates = rules.judge(marks, rows, times, labels, self._timeout, self._grace, ledger.delays)
        self._store.save(marks)
        for name, count in zip(rules.LABEL_FATES, fates.tolist(), strict=True):
            ledger.counts[name] += count

    def _claim_labels(self, prints: np.ndarray) -> None:
        owners, times, labels = self._store.claim(prints)
        if len(owners):
            self._ledger.counts["waiting_labels"] -= len(owners)
            rows, marks = self._store.find(prints[owners])
            self._judge(marks, rows, times, labels)

    def _follow_predictions(self, times: Ints) -> None:
        ledger, oldest = self._ledger, int(times.min())
        ledger.oldest = oldest if ledger.oldest == NEVER else min(ledger.oldest, oldest)
        if is_new := ledger.prediction_clock[0] == NEVER:  # the very first time may be a wild one
            ledger.first_time = min(*ledger.prediction_clock[1:], *times[:2].tolist(), FOREVER)
        ledger.prediction_clock = rules.followed(ledger.prediction_clock, times, self._leap)
        if is_new:
            ledger.predictions_proven = ledger.prediction_clock[0] + self._timeout

    def _follow_labels(self, times: Ints) -> None:
        ledger = self._ledger
        is_first_batch = ledger.label_clock[0] == NEVER and len(times) > MIN_CONFIRMATIONS
        ledger.label_clock = rules.followed(ledger.label_clock, times, self._leap)
        # Labels that start after the first waits have ended say nothing of those waits.
        if is_first_batch and NEVER < ledger.oldest < times.min() - self._timeout - self._leap:
            ledger.labels_proven = ledger.label_clock[0] + self._timeout

    def _complete_to(self, newest: int) -> int:
        """More events may share the newest time, so a feed is complete to just before it."""
        return NEVER if self._lateness is None or newest == NEVER else newest - self._lateness - 1

    def _label_clock(self) -> int:
        ledger = self._ledger
        newest, doubted = ledger.label_clock[0], ledger.label_clock[-1]
        if newest == NEVER and doubted <= ledger.first_time + self._timeout + self._leap:
            newest = doubted  # the only label so far, and the predictions bear it out
        newest = newest if newest >= ledger.labels_proven else NEVER
        return max(self._complete_to(newest), ledger.advanced)

    def _settle(self) -> None:
        """Release what is due, drop what can no longer matter, and move the sink's clock."""
        ledger, counts, store = self._ledger, self._ledger.counts, self._store
        labels_to = self._label_clock()
        predictions_to = self._complete_to(ledger.prediction_clock[0])
        predictions_to = max(predictions_to, ledger.predictions_advanced)
        due = labels_to - self._timeout
        if counts["pending"] and labels_to != NEVER:
            for marks, columns in store.due(due):
                self._release(marks, columns)
        # A feed that lags may yet bring the other half of a row, so both must have passed it.
        is_proven = ledger.prediction_clock[0] >= ledger.predictions_proven
        passed = min(labels_to, predictions_to if is_proven else ledger.predictions_advanced)
        passed -= self._timeout
        if counts["waiting_labels"]:
            self._drop("waiting_labels", store.drop_parked, passed)
        if counts["remembered"]:
            self._drop("remembered", store.forget, passed - self._grace)
        if counts["remembered"] > self.max_pending:
            counts["forgotten_early"] += self._drop("remembered", store.forget, due)
        if (closed := min(due, max(predictions_to, ledger.both_advanced))) >= EARLIEST:
            self._outlet.close_windows(closed + 1)
        # If this feed is the one behind, it moves the windows. A store of the user's own sees all.
        is_ahead = predictions_to >= due or labels_to == NEVER
        may_wait = is_ahead and ledger.columns and isinstance(store, MemoryStore)
        self._quiet_after = due if may_wait else FOREVER

    def _drop(self, count: str, drop: Callable[[int], tuple[int, int]], until: int) -> int:
        dropped, newest = drop(until)
        if dropped:
            self._ledger.counts[count] -= dropped
            self._ledger.forgotten = max(self._ledger.forgotten, newest)
        return dropped

    def _release(self, marks: rules.Marks, columns: Columns) -> None:
        times, is_matched = marks.time, marks.label >= 0
        labels = np.maximum(marks.label, 0)  # where timeouts are negatives, that label is first
        if self._on_timeout == "unknown":
            times, labels = times[is_matched], labels[is_matched]
            columns = {name: column[is_matched] for name, column in columns.items()}
        if len(times):
            self._outlet.send(label_column(labels, self._ledger.labels), columns, times)
        counts, size, matched = self._ledger.counts, len(is_matched), int(is_matched.sum())
        counts["pending"] -= size
        counts["remembered"] += size
        counts["matched"] += matched
        counts["timed_out"] += size - matched
