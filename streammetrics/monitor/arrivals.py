"""What a joined model knows before its waits end: its predictions, and their labels so far.

Each is a series of states at the predictions' times, kept as any other history and in the same
transaction. They only ever add.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, cast

import numpy as np

from ..core.layout import Ints
from ..core.score_rows import as_rows
from ..io.spec import JoinSpec
from ..streams.delays import DelayCurve, DelaySample
from ..streams.join_rules import Marks
from ..streams.join_sink import SinkAdapter, adapt_sink, decode_labels
from ..streams.stored import Columns
from ..streams.times import EARLIEST, duration
from ..streams.watermark import MAX_PANES_AHEAD, NEVER
from .amending import merge_stretches
from .config import Model
from .delta import Delta, WindowsDelta
from .history import History, Stretch, ceiling, floor, list_spans
from .label_log import LabelLog, load_fields, save_fields
from .label_pace import note_delays
from .metadata import ArrivalsMetadata, Metadata
from .store import Database, number_series

STEPS_TO_TIMEOUT = 50  # or more, unless windows are longer
AGES_TO_TIMEOUT = 10
_DELAYS = "delays"  # in the table `saved`
_MARKS = " before", " after", " time", " delay"  # logged columns, which no input can be named


def open_arrivals(model: Model, number: int, metadata: Metadata) -> Arrivals | None:
    if model.join is None:
        return None
    metadata.arrivals = metadata.arrivals or _start(model, duration(model.join.timeout), metadata)
    return Arrivals(model, number, metadata.arrivals)


def _start(model: Model, timeout: int, metadata: Metadata) -> ArrivalsMetadata:
    """The predictions that a store from version 0.1.0 already has were not counted on arrival."""
    spans = list_spans(duration(model.window))
    step = max((s for s in spans if s * STEPS_TO_TIMEOUT <= timeout), default=spans[0])
    newest = max((dump[0] for dump in metadata.feeds["predictions"].clocks.values()), default=NEVER)
    gaps = [(NEVER, ceiling(newest + 1, step))] if newest > NEVER else []
    return ArrivalsMetadata(step, timeout // AGES_TO_TIMEOUT, gaps=gaps)


class Arrivals:
    """The series of one model. Those of labels are in steps, since one batch spans the timeout.

    `all` has every prediction with a placeholder for its label, and `awaited` those that are
    observable. `labelled` has them with the labels that have come, and `retracted` with those that
    were then corrected. `early` has the ones labelled within the early age; once a step is judged,
    the state that the rules saw takes their place.
    """

    def __init__(self, model: Model, number: int, metadata: ArrivalsMetadata) -> None:
        self.join = cast(JoinSpec, model.join)
        self.number, self.metadata, step = number, metadata, metadata.step
        self.model, self.step, self.timeout = model, step, duration(self.join.timeout)
        numbers = iter(number_series(number))
        self.all, observable = (
            History(model, next(numbers), spared=(step, self.timeout)) for _ in range(2)
        )
        self.awaited = observable if self.join.observable else self.all
        self.labelled, self.retracted, self.early = (
            History(model, next(numbers), step) for _ in range(3)
        )
        self.of_predictions = [*dict.fromkeys([self.all, self.awaited])]
        self.of_labels = [self.labelled, self.retracted, self.early]

    def read_sample(self, db: Database) -> DelaySample:
        sample = DelaySample(self.timeout, str(self.join.on_timeout))
        if fields := load_fields(db, self.number, _DELAYS):
            sample.restore(fields)
        return sample

    def read_curve(self, db: Database, metadata: ArrivalsMetadata) -> DelayCurve:
        return self.read_sample(db).as_of(metadata.counted_until)

    def delete(self, db: Database, stretch: Stretch) -> None:
        """A step cannot be cut, so one that loses only some predictions has no estimates."""
        metadata, step, cut = self.metadata, self.step, stretch
        for history in self.of_predictions:
            history.rewrite(db, cut := history.widen(db, *stretch))
        start, end = floor(cut[0], step), ceiling(cut[1], step)
        for history in self.of_labels:
            history.rewrite(db, history.widen(db, start, end))
        whole = ceiling(stretch[0], step), floor(stretch[1], step)
        metadata.gaps = merge_stretches([*metadata.gaps, (start, whole[0]), (whole[1], end)])
        metadata.timings = {at: x for at, x in metadata.timings.items() if not start <= at < end}

    def drop_final(self, db: Database, closed: int) -> None:
        """Forget the labels of the steps whose windows are all final."""
        metadata = self.metadata
        if (until := floor(closed, self.step)) > max(metadata.final, EARLIEST):
            for history in (self.labelled, self.retracted):
                history.rewrite(db, (EARLIEST, until))
            metadata.gaps = [gap for gap in metadata.gaps if gap[1] > until]
        metadata.final = max(until, NEVER)


class ArrivalCounter:
    """Counts what one transaction brings. Labels are positions in the join's list of them."""

    def __init__(self, db: Database, arrivals: Arrivals, metadata: Metadata) -> None:
        self._db, self._arrivals, self._metadata = db, arrivals, metadata
        self._own = arrivals.metadata
        self._deltas: dict[History, Delta] = {}
        self._adapters: dict[History, SinkAdapter] = {}
        self._log = LabelLog(db, arrivals.number, metadata, "labels", self._own.logged)
        self._early_log = LabelLog(db, arrivals.number, metadata, "early", self._own.logged_early)
        self._has_negatives = arrivals.join.on_timeout == "negative"

    def _open(self, history: History) -> Delta:
        if history not in self._deltas:
            spill, labels = functools.partial(self._store, history), self._metadata.labels
            self._deltas[history] = delta = WindowsDelta(
                self._arrivals.model, history.template, labels, spill, history.window
            )
            self._adapters[history] = adapt_sink(delta)
        return self._deltas[history]

    def _send(
        self, history: History, rows: np.ndarray, labels: np.ndarray, times: Ints, columns: Columns
    ) -> None:
        if not rows.any():
            return
        if not rows.all():
            labels, times = labels[rows], times[rows]
            columns = {name: column[rows] for name, column in columns.items()}
        self._open(history)
        self._adapters[history].send(labels, columns, times)

    def add_predictions(
        self,
        is_new: np.ndarray,
        is_awaited: np.ndarray,
        times: Ints,
        columns: Columns,
        known: list[Hashable],
    ) -> None:
        arrivals, own, oldest = self._arrivals, self._own, int(times.min())
        own.oldest = oldest if own.oldest == NEVER else min(own.oldest, oldest)
        labels = self._fill_labels(columns["y_score"], known)
        self._send(arrivals.all, is_new, labels, times, columns)
        if arrivals.awaited is not arrivals.all:
            self._send(arrivals.awaited, is_new & is_awaited, labels, times, columns)

    def _fill_labels(self, scores: np.ndarray, known: list[Hashable]) -> np.ndarray:
        """The label that a timeout gives, or else one that the state is sure to take."""
        leaf = self._arrivals.all.plain
        [label] = (leaf.settings.get("labels") or [leaf.settings.get("pos_label")])[:1]
        types = [each.type for each in leaf.inputs[:2]]
        if self._has_negatives:
            label = known[0]
        elif label is None and types == ["class", "class"]:
            return scores
        elif label is None and "row" in types:
            label = (as_rows(scores, "y_score")[1] or [1])[0]
        return decode_labels(np.zeros(1, np.intp), [1 if label is None else label]).repeat(
            len(scores)
        )

    def add_sent(self, state: Any, wall: int) -> None:
        for history in self._arrivals.of_predictions:
            self._open(history).add_sent(state, wall)

    def find_news(self, times: Ints, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """True for each prediction whose change of label matters to the provisional metrics."""
        if self._has_negatives:
            is_changed = np.maximum(before, 0) != np.maximum(after, 0)
        else:  # no state can take a label back there, so a correction waits until it is final
            is_changed = (before < 0) & (after >= 0)
        return is_changed & (times >= self._own.final)

    def add_labels(self, before: np.ndarray, marks: Marks, columns: Columns) -> None:
        """For the predictions that `find_news` chose, which had the labels `before`."""
        own, delays = self._own, marks.label_time - marks.time
        values: list[np.ndarray] = [before, marks.label, marks.time, delays]
        rows = columns | dict(zip(_MARKS, values, strict=True))
        self._log.append(rows, np.ones(len(before), bool))
        is_early = (before < self._has_negatives) & (delays <= own.age) & (marks.time >= own.judged)
        self._early_log.append(rows, is_early)

    def count_labels(self, known: list[Hashable], is_needed: bool) -> None:
        """Bring `labelled`, `retracted` and the delays up to date, if that is needed or due."""
        arrivals, own, least = self._arrivals, self._own, int(self._has_negatives)
        is_due = self._log.is_full or own.labels_until > own.counted_until + arrivals.timeout // 2
        is_due |= own.age_checked == NEVER < own.final  # the first waits have just ended
        if own.logged and (is_needed or is_due):
            sample = arrivals.read_sample(self._db)
            for columns in self._log.drain():
                before, after, times, delays = map(columns.pop, _MARKS)
                for history, codes in ((arrivals.labelled, after), (arrivals.retracted, before)):
                    labels = decode_labels(np.maximum(codes, 0), known)
                    rows = (codes >= least) & (times >= own.final)
                    self._send(history, rows, labels, times, columns)
                first = {name: column[before < least] for name, column in columns.items()}
                times, delays = times[before < least], delays[before < least]
                sample.add(times, times + delays, first["y_score"], first.get("key"))
            save_fields(self._db, arrivals.number, _DELAYS, sample.dump())
        own.counted_until = own.counted_until if own.logged else own.labels_until

    def count_early_labels(self, known: list[Hashable], is_needed: bool) -> None:
        """The same, for `early`."""
        own = self._own
        for columns in self._early_log.drain() if is_needed or self._early_log.is_full else ():
            _, after, times, delays = map(columns.pop, _MARKS)
            rows = times >= own.judged
            self._send(self._arrivals.early, rows, decode_labels(after, known), times, columns)
            starts = times[rows] - times[rows] % own.step
            note_delays(own.timings, starts, delays[rows] / max(own.age, 1))

    @property
    def windows(self) -> int:
        """How many windows of predictions are to be stored."""
        delta = self._deltas.get(self._arrivals.all)
        return 0 if delta is None else len(delta.by_start())

    def _store(self, history: History, fresh: dict[int, Any]) -> None:
        for start, state in fresh.items():
            history.add(self._db, history.window, start, state)
        if max(fresh, default=NEVER) > (trusted := self._metadata.answered):
            history.drop_farthest(self._db, trusted, MAX_PANES_AHEAD)

    def store(self) -> None:
        for history, delta in self._deltas.items():
            self._store(history, delta.by_start())
        self._deltas.clear()
