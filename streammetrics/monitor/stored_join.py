"""`StoredJoin`: a label join in the store, whose released events can still be amended."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from ..core import codec
from ..core.columns import factorize
from ..core.errors import InputError
from ..core.layout import Ints
from ..streams.join import MAX_PENDING, LabelJoin
from ..streams.join_rules import AMENDABLE, PENDING, RELEASED, UNOBSERVABLE, Ledger, Marks
from ..streams.join_sink import adapt_sink
from ..streams.stored import Columns
from ..streams.times import duration
from ..streams.watermark import FOREVER, NEVER
from .amending import MIN_AMENDABLE, Rebuilder, backfills, locate, merge_stretches, open_backfill
from .arrivals import ArrivalCounter
from .blocks import Place
from .clocks import shown
from .config import Model
from .delta import Delta
from .history import Stretch, ceiling, floor
from .pending import JoinTables, StoredRows
from .store import Database, load

_ENDED = AMENDABLE, RELEASED, UNOBSERVABLE
_MAX_UNCLAIMED = 1 << 17  # predictions


class StoredJoin(LabelJoin):
    """It lasts for one transaction. It cannot know of partitions, so only `advance` moves it.

    Rows are kept for the grace, and then dropped a whole window at a time. A label that changes
    one of them makes its window stale, and the window is counted again from its rows.
    """

    def __init__(
        self,
        sink: Delta,
        model: Model,
        rebuilder: Rebuilder,
        counter: ArrivalCounter,
        tables: JoinTables,
        wall: int,
    ) -> None:
        settings: Any = model.join
        self._rebuilder, self._counter, self._wall = rebuilder, counter, wall
        self._db, self._history = rebuilder.db, rebuilder.history
        self._metadata = rebuilder.metadata
        self._rows = StoredRows(tables, self._metadata, self._history.window)
        grace = settings.grace
        if grace is None and model.is_timed and duration(settings.timeout) < MIN_AMENDABLE:
            grace = np.timedelta64(MIN_AMENDABLE, "us")
        super().__init__(
            sink,
            settings.timeout,
            settings.on_timeout,
            lateness=None,
            grace=grace,
            negative_label=settings.negative_label,
            max_pending=MAX_PENDING,
            store=self._rows,  # type: ignore[arg-type]  # it forgets by stretches: see `forget_old`
        )
        self._passed = self._due = NEVER
        self._unclaimed: list[np.ndarray] = []
        self._is_amendable = self._history.is_amendable(self._db)
        self._predicts_classes = [each.type for each in sink.leaf().inputs[:2]] == ["class"] * 2

    def start(self, checkpoint: bytes | None) -> None:
        metadata, history = self._metadata, self._history
        if checkpoint is not None:
            self.resume(checkpoint)
        if metadata.amendable_from is None:  # version 0.1.0 kept no scores after their release
            metadata.amendable_from = history.extent(self._db, FOREVER)[1]
            metadata.kept_from = self._ledger.forgotten + 1
        if self._predicts_classes:
            self._reserve(self._ledger.labels)

    def _find_expected(self, times: Ints) -> np.ndarray:
        """True for each time whose rows are kept. Where the history is empty, a backfill opens."""
        metadata, history = self._metadata, self._history
        is_expected = times >= metadata.kept_from
        if len(old := times[~is_expected]):
            stretches, longest = backfills(metadata), history.spans[-1]
            if len(unknown := old[locate(stretches, old) < 0]):
                oldest = history.horizon(longest, metadata.expired)
                start = max(floor(int(unknown.min()), longest), oldest)
                end = min(ceiling(int(unknown.max()) + 1, longest), metadata.kept_from)
                stretches = merge_stretches([*stretches, *history.gaps(self._db, start, end)])
            which = locate(stretches, old)
            for each in np.unique(which[which >= 0]).tolist():
                open_backfill(metadata, stretches[each], self._wall)
            is_expected[~is_expected] = which >= 0
        return is_expected

    def _find_fresh(self, times: Ints) -> np.ndarray:
        if (is_expected := self._find_expected(times)).all():
            return is_expected
        position = int(is_expected.argmin())
        time, history = int(times[position]), self._history
        oldest = history.horizon(history.spans[-1], self._metadata.expired)
        if time < oldest:
            problem, remedy = "older than any history is kept", "Raise the retention of days."
        else:
            problem = "in a stretch that has been counted, and whose ids are no longer kept"
            remedy = "To send it again, first delete that stretch with DELETE /api/events."
        error = InputError("time", shown(time), problem, position, remedy)
        raise error.among(~is_expected & ((times < oldest) == (time < oldest)))

    def _park(self, prints: np.ndarray, times: Ints, labels: np.ndarray) -> None:
        self._find_expected(times)
        kept = self._rebuilder.kept()
        # If any of the timeout before a label has been dropped, so may its prediction have been.
        which = locate(kept, times)
        is_expired = (which < 0) | (which != locate(kept, times - self._timeout))
        self._metadata.expired_labels += int(is_expired.sum())
        is_overdue = ~is_expired & (times < self._metadata.overdue_before)
        is_overdue &= locate(backfills(self._metadata), times) < 0
        self._metadata.overdue_labels += int(is_overdue.sum())
        may_match = locate(self._label_reach(), times) >= 0
        super()._park(prints[may_match], times[may_match], labels[may_match])

    def _label_reach(self) -> list[Stretch]:
        """The times of the labels that a prediction which is still welcome may have."""
        kept = self._rebuilder.kept()
        return merge_stretches((start - self._timeout, end + self._timeout) for start, end in kept)

    def _claim_labels(self, prints: np.ndarray) -> None:
        """Several batches claim together, since their labels are in the same blocks."""
        self._unclaimed.append(prints)
        if sum(map(len, self._unclaimed)) >= _MAX_UNCLAIMED:
            self.claim()

    def claim(self) -> None:
        """Give the predictions that have been taken the labels that waited for them."""
        if unclaimed := self._unclaimed:
            self._unclaimed = []
            super()._claim_labels(np.concatenate(unclaimed))

    def add_labels(self, ids: Any, y_true: Any, *, time: Any) -> None:
        self.claim()  # those came first
        super().add_labels(ids, y_true, time=time)
        if self._predicts_classes:
            self._reserve(self._ledger.labels)

    def _note_arrivals(
        self, is_new: np.ndarray, times: Ints, stages: np.ndarray, columns: Columns
    ) -> None:
        if is_new.any():
            if self._predicts_classes:
                codes, names = factorize(columns["y_score"], "y_pred")
                self._reserve(names[code] for code in np.unique(codes[codes >= 0]))
            known = self._ledger.labels
            self._counter.add_predictions(is_new, stages == PENDING, times, columns, known)

    def _reserve(self, classes: Iterable[Hashable]) -> None:
        """The sink then refuses one class too many as it arrives, and not once it is due."""
        self.sink.admit_labels([*classes])
        self._metadata.labels = self.sink.labels

    def _note_labels(self, marks: Marks, before: np.ndarray) -> None:
        if len(rows := np.flatnonzero(self._counter.find_news(marks.time, before, marks.label))):
            changed = Marks._make(column[rows] for column in marks)
            self._counter.add_labels(before[rows], changed, self._rows.columns_of(rows))

    def count_labels(self, all_now: bool, early_now: bool) -> None:
        """Store the arrivals, and count the logged labels that are needed now or are due."""
        self._counter.count_labels(self._ledger.labels, all_now)
        self._counter.count_early_labels(self._ledger.labels, all_now or early_now)
        self._counter.store()

    def _apply_labels(
        self, marks: Marks, rows: Ints, times: Ints, labels: np.ndarray, is_copy: bool = False
    ) -> None:
        released = np.flatnonzero(marks.stage == AMENDABLE)
        if len(released):
            is_amendable = self._rebuilder.find_amendable(marks.time[released]) & self._is_amendable
            marks.stage[released[~is_amendable]] = RELEASED
        before = marks.label.copy()
        super()._apply_labels(marks, rows, times, labels, is_copy)
        self._note_labels(marks, before)
        before, after = before[released], marks.label[released]
        if (is_changed := (after != before) & (after >= 0)).any():
            first_labels = int((is_changed & (before < 0)).sum())
            self._ledger.counts["matched"] += first_labels
            self._ledger.counts["timed_out"] -= first_labels
            self._metadata.amended_labels += int(is_changed.sum())
            self._rebuilder.mark_stale(marks.time[released[is_changed]])

    def _release(self, marks: Marks, columns: Columns) -> None:
        super()._release(marks, columns)
        self._rebuilder.note_released(marks.time)

    def _forget(self, passed: int, due: int) -> None:
        """Rows go only in `forget_old`, once their events are in the history."""
        self._passed, self._due = passed, due

    def _settle(self) -> None:
        """Only `release` does this, once a commit, since it has a fixed cost."""

    def release(self) -> int:
        """Release some of what is due. Returns the time of the oldest prediction that is left."""
        self.claim()
        super()._settle()
        return self._rows.oldest_pending()

    def rebuild(self) -> int:
        """Count some stale windows again. What has been released must be in the history."""
        return self._rebuilder.rebuild(self._replay)

    def _replay(
        self, state: Delta, start: int, after: Place, end: int, limit: int
    ) -> tuple[int, Place]:
        marks, columns, place = self._rows.released(after, end, limit)
        self._send(adapt_sink(state), marks.label, columns, np.full(len(marks.time), start))
        self._reserve(state.labels)
        return len(marks.time), place

    def forget_old(self) -> bool:
        """Drop some rows that are past their grace. Returns whether any work is left undone."""
        metadata, counts, rows = self._metadata, self._ledger.counts, self._rows
        if self._passed >= metadata.overdue_before:  # they stay, but must be reported now
            metadata.overdue_labels += rows.count_labels(
                (metadata.overdue_before, self._passed + 1)
            )
            metadata.overdue_before = self._passed + 1
        pending = rows.oldest_pending()
        until = min(self._passed - self._grace + 1, pending, *metadata.stale)
        unit = self._history.span_at(0, self._grace)
        metadata.kept_from = max(metadata.kept_from, floor(until, unit))
        for stretch in _outside(self._rebuilder.kept()):
            counts["remembered"] -= sum(rows.drop(stage, stretch) for stage in _ENDED)
        for stretch in _outside(self._label_reach()):
            counts["waiting_labels"] -= rows.drop_labels(stretch)
        return pending <= self._due or bool(metadata.stale)

    def delete(self, stretch: Stretch) -> tuple[int, int]:
        """Drop every row of a stretch. Returns how many predictions and labels were waiting."""
        counts, rows = self._ledger.counts, self._rows
        pending = rows.drop(PENDING, stretch, is_bounded=False)
        labels = rows.drop_labels(stretch, is_bounded=False)
        ended = {stage: rows.drop(stage, stretch, is_bounded=False) for stage in _ENDED}
        counts["remembered"] -= sum(ended.values())
        counts["unobservable"] -= ended[UNOBSERVABLE]
        counts["predictions"] -= pending + ended[UNOBSERVABLE]
        counts["pending"] -= pending
        counts["waiting_labels"] -= labels
        return pending, labels


def read_counts(db: Database, model: int) -> dict[str, int]:
    """The counts of a model's join as last stored, if it has one."""
    saved = load(db, model, "join")
    return {} if saved is None else codec.decode(saved, lambda name: Ledger).counts


def _outside(stretches: list[Stretch]) -> list[Stretch]:
    """The time before the first of some rising stretches, and between them."""
    ends = [NEVER, *(end for _, end in stretches)]
    return [(end, start) for end, (start, _) in zip(ends, stretches, strict=False) if end < start]
