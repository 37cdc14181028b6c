"""`LabelJoin`: predictions and labels as two feeds, joined by id."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ..core import codec
from ..core.columns import check_lengths, scalar
from ..core.errors import InputError, Setting, StreamMetricsError
from ..core.layout import Ints
from ..core.report import Report
from . import join_checks as checks
from . import join_rules as rules
from . import join_versions
from .delays import DelaySample
from .join_buffer import ADVANCE, LABEL, MAX_CALLS, PREDICTION, CallBuffer
from .join_clocks import Clocks
from .join_ids import Prints, fingerprints, plain_id
from .join_provisional import build_provisional, sample_delays
from .join_report import join_report
from .join_rules import Ledger
from .join_sink import SinkAdapter, adapt_sink, decode_labels
from .join_store import JoinStore, MemoryStore
from .provisional import Provisional
from .slice_keys import PLAIN_KEYS
from .stored import Columns, as_given, event_times, one_row
from .times import EARLIEST, SECOND, as_datetime, duration, format_duration, instant
from .watermark import NEVER
from .wrapper import ABSENT, MAX_BUFFERED_TIME

MAX_PENDING = 2**29


class LabelJoin:
    """Holds each prediction for `timeout`, then counts it in `sink` with the label that came.

    `on_timeout` says what no label means: "negative", as for clicks, or "unknown", which leaves the
    prediction out. Events are counted at the prediction's time, with its key and weight.
    If the sink has a `version` field, rows that share an id but not a version each get the label.

    A wait ends when the label feed's watermark passes it. `lateness` is the allowed lateness of
    each feed; with None, only `advance` moves the watermark. An id is remembered for `grace` after
    its wait (by default, one more timeout) to tell duplicates and late labels. Past `max_pending`,
    a batch is refused whole. `store` keeps the rows somewhere other than in memory.

    >>> from streammetrics import BinaryMetrics
    >>> join = LabelJoin(BinaryMetrics(), timeout="30m", on_timeout="negative")
    >>> join.add_predictions(["a", "b"], [0.8, 0.1], time=["2025-01-01T09:00"] * 2)
    >>> join.add_label("a", 1, time="2025-01-01T09:05")
    >>> join.advance("2025-01-01T09:30")
    >>> join.sink.roc_auc(), join.counts["matched"], join.counts["timed_out"]
    (1.0, 1, 1)
    """

    def __init__(
        self,
        sink: Any,
        timeout: Any,
        on_timeout: str,
        *,
        lateness: Any = 0,
        grace: Any = None,
        negative_label: Hashable = 0,
        max_pending: int = 50_000_000,
        store: JoinStore | None = None,
    ) -> None:
        self._on_timeout = checks.check_on_timeout(on_timeout)
        self.max_pending = checks.check_max_pending(max_pending, MAX_PENDING)
        self._timeout = checks.check_timeout(timeout)
        self._lateness = None if lateness is None else duration(lateness, Setting("lateness"))
        self._grace = self._timeout if grace is None else duration(grace, Setting("grace"))
        self._clocks = Clocks(self._timeout, self._lateness)
        self._negative_label = scalar(negative_label)
        self._delay_sample = DelaySample(self._timeout, on_timeout)
        self._store: JoinStore = MemoryStore() if store is None else store
        self._adapter, self._ledger = adapt_sink(sink), Ledger()
        self._lock, self._buffer = self._adapter.lock, CallBuffer(self._clocks, self._grace)
        if on_timeout == "negative":
            self._adapter.check_labels([self._negative_label])
            self._ledger.labels = [self._negative_label]

    @property
    def sink(self) -> Any:
        """The state in which events are counted once their wait has ended."""
        return self._adapter.sink

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, without the sink and the store."""
        return {
            "timeout": format_duration(self._timeout),
            "on_timeout": self._on_timeout,
            "lateness": None if self._lateness is None else format_duration(self._lateness),
            "grace": format_duration(self._grace),
            "negative_label": self._negative_label,
            "max_pending": self.max_pending,
        }

    def add_prediction(
        self,
        id: Any,
        y_score: Any,
        sample_weight: Any = None,
        *,
        time: Any,
        observable: bool = True,
        key: Any = ABSENT,
        **keys: Any,
    ) -> None:
        """Hold one prediction until its wait ends.

        With `observable=False` its outcome cannot be seen, and it is not scored. `key` is for
        slices, and `keys` are whatever else the sink takes.
        """
        buffer, adapter = self._buffer, self._adapter
        seconds = time if type(time) is float else instant(time) / SECOND
        text = id if type(id) is str else plain_id(id)
        if (
            buffer.after < seconds  # two comparisons are quicker than a chain
            and seconds < MAX_BUFFERED_TIME
            and text
            and (sample_weight is None and observable is True and not keys)
            and (type(key) in adapter.plain_keys or adapter.is_plain_key(key))
            and (
                (type(y_score) is float and adapter.low < y_score and y_score < adapter.high)
                or adapter.is_plain_score(y_score)
            )
        ):
            values = buffer.values  # extending a list is atomic, so this needs no lock
            values += (PREDICTION, text, y_score, seconds, key)
            if len(values) >= buffer.capacity:
                with self._lock:
                    self._flush()
            return
        keys = keys if key is ABSENT else keys | {"key": key}
        _add_one(
            self.add_predictions,
            [id],
            [y_score],
            None if sample_weight is None else [sample_weight],
            time=time,
            observable=None if observable is True else [observable],
            **{
                name: None if value is None else [one_row(value, name)]
                for name, value in keys.items()
            },
        )

    @contextlib.contextmanager
    def _flushed(self) -> Iterator[None]:
        """Hold the lock, with the buffered calls taken."""
        with self._lock:
            self._flush()
            yield

    def _flush(self) -> None:
        if not self._buffer.values:
            return
        if self._buffer.may_end_waits:
            self.sink.defer(self._flush, None)
        refusal = None
        for calls in self._buffer.drain(self._ledger, self._store):  # type: ignore[arg-type]
            _, prints, scores, times, keys = calls.of_kind(PREDICTION)
            if len(times):
                columns = {"y_score": scores} | ({"key": keys} if self._adapter.takes_key else {})
                stages = np.full(len(times), rules.PENDING, np.uint8)
                versions = self._read_versions(columns)
                self._admit(prints, times, stages, columns, versions, is_ordered=True)
            _, prints, codes, times, _ = calls.of_kind(LABEL)
            if len(times):
                codes, known = codes.astype(np.int32), self._ledger.labels
                self._admit_labels(prints, times, codes, known, is_ordered=True)
            _, _, closes, times, _ = calls.of_kind(ADVANCE)
            ends = (int(each.max(initial=NEVER)) for each in (times, times[closes > 0]))
            try:
                self._advance(*ends)
            except Exception as error:  # what the sink refused stays pending; so must later runs
                refusal = error
        if refusal:
            raise refusal

    def _deferring(self, add: Callable[..., bool], *call: Any) -> bool:
        """Offer the buffer a call that may end waits, so the sink must ask for it when read."""
        with self._lock:
            if is_buffered := add(*call):
                self._adapter.sink.defer(self._flush, self._buffer.due)
            return is_buffered

    def _read_versions(self, columns: Columns) -> join_versions.Versions | None:
        if (field := self._adapter.version_field) is None:
            return None
        return join_versions.read_versions(np.asarray(columns["key"]), self.slice_fields, field)

    def add_label(self, id: Any, y_true: Any, *, time: Any) -> None:
        """Give a prediction its label, stamped with when the outcome happened or became known."""
        at, text, known = instant(time), plain_id(id), self._ledger.labels
        is_plain = text and type(y_true) in PLAIN_KEYS and y_true in known
        if is_plain and self._deferring(self._buffer.add_label, text, known.index(y_true), at):
            return
        _add_one(self.add_labels, [id], [y_true], time=time)

    def add_predictions(
        self,
        ids: Any,
        y_score: Any,
        sample_weight: Any = None,
        *,
        time: Any,
        observable: Any = None,
        **keys: Any,
    ) -> None:
        """Hold a batch of predictions, in any order: all of them, or none."""
        given = {"y_score": y_score, "sample_weight": sample_weight, **keys}
        with self._flushed():
            ledger = self._ledger
            prints = fingerprints(ids, ledger.secret)
            times = event_times(time, len(prints))
            stages = checks.check_observable(observable, len(prints))
            check_lengths(id=prints, time=times, observable=stages)
            if not len(times):
                return
            columns = self._adapter.check_predictions(given, times, ledger.labels)
            checks.check_room(
                "pending predictions", self._count_held(), len(times), self.max_pending
            )
            if versions := self._read_versions(columns):
                join_versions.check_room(ledger, versions)
            ledger.columns = checks.check_layout(columns, ledger.columns)
            self._admit(prints, times, stages, columns, versions)
            self._settle()

    def add_labels(self, ids: Any, y_true: Any, *, time: Any) -> None:
        """Take a batch of labels, in any order: all of them, or none. One may stand for all."""
        with self._flushed():
            ledger = self._ledger
            prints = fingerprints(ids, ledger.secret)
            times = event_times(time, len(prints))
            labels, known = self._adapter.read_labels(y_true, len(prints), ledger.labels)
            check_lengths(id=prints, y_true=labels, time=times)
            self._admit_labels(prints, times, labels, known, is_ordered=False)
            self._settle()

    def advance(self, time: Any, *, close_windows: bool = True) -> None:
        """Say that every label up to and at `time` has been added, and end the waits that are over.

        Pass `close_windows=False` while predictions from before `time - timeout` may still come.
        Windows then close as the prediction feed passes them.
        """
        until = instant(time)
        if not self._deferring(self._buffer.add_advance, until, close_windows):
            with self._flushed():
                self._advance(until, until if close_windows else NEVER)

    def advance_predictions(self, time: Any) -> None:
        """Say that every prediction up to and at `time` has been added.

        Rows that waited only for this feed are dropped. It is needed only with `lateness=None`.
        """
        until = instant(time)
        with self._flushed():
            self._ledger.predictions_advanced = max(self._ledger.predictions_advanced, until)
            self._settle()

    @property
    def counts(self) -> dict[str, int]:
        """What became of every prediction and every label, by the names in docs/label-join.md."""
        with self._flushed():
            counts = dict(self._ledger.counts)
        with_prediction = sum(counts[name] for name in rules.LABEL_OUTCOMES)
        return counts | {"unmatched_labels": counts["labels"] - with_prediction}

    @property
    def nbytes(self) -> int:
        """The memory that the rows take, unless they are in a store of your own."""
        with self._flushed():
            return self._store.nbytes if isinstance(self._store, MemoryStore) else 0

    def coverage(self) -> float:
        """Of the predictions whose wait is over, the share that had a label."""
        counts = self.counts
        ended = counts["matched"] + counts["timed_out"]
        return counts["matched"] / ended if ended else math.nan

    @property
    def clock(self) -> Any:
        """The watermark: the UTC datetime up to which labels are taken to be complete, or None."""
        with self._flushed():
            clock = self._clocks.labels_to(self._ledger)
        return None if clock == NEVER else as_datetime(clock)

    @property
    def label_lag(self) -> float:
        """Seconds by which the label feed is behind the prediction feed."""
        with self._flushed():
            return self._clocks.label_lag(self._ledger) / SECOND

    @property
    def stalled(self) -> bool:
        """True if predictions have gone on for more than a timeout past the last sign of labels."""
        return self.label_lag > self._timeout / SECOND

    def delays(self) -> tuple[np.ndarray, np.ndarray]:
        """How long first labels took, late ones too: counts and edges in seconds, as NumPy's."""
        with self._flushed():
            counts = self._ledger.delays.copy()
        used = np.flatnonzero(counts)
        start, stop = (used[0], used[-1] + 1) if len(used) else (0, 0)
        return counts[start:stop], rules.delay_edges()[start : stop + 1]

    def delay_quantile(self, q: float) -> float:
        """Seconds within which the share `q` of first labels came, at most 3.2% too high."""
        if not 0 <= q <= 1:
            raise StreamMetricsError(f"q is {q!r}; it must be from 0 to 1.")
        counts, edges = self.delays()
        if not len(counts):
            return math.nan
        return float(edges[np.searchsorted(counts.cumsum(), q * counts.sum()) + 1])

    def leaf(self) -> Any:
        """The plain state inside the sink's wrappers."""
        return self.sink.leaf()

    def overall(self) -> Any:
        """The plain state of the sink's events. To be read, and not changed."""
        return self.sink.overall()

    def slices(self) -> dict[Hashable, Any]:
        """A snapshot of each of the sink's slices."""
        return self.sink.slices()

    @property
    def incomplete(self) -> frozenset[Hashable]:
        """The keys of the sink's slices that may lack events."""
        return self.sink.incomplete

    def slice_array(self) -> Any:
        """The sink's slices, as one array."""
        return self.sink.slice_array()

    def match_versions(self) -> list[Any]:
        """The sink's versions, paired on like traffic."""
        return self.sink.match_versions()

    def rollup(self, *columns: str | int) -> Any:
        """The sink's slices, grouped by some columns of their key."""
        return self.sink.rollup(*columns)

    @property
    def slice_fields(self) -> tuple[str, ...]:
        """The names of the columns of the sink's key."""
        return self.sink.slice_fields

    @property
    def version_field(self) -> str | None:
        """The one of `slice_fields` that holds the model's version."""
        return self.sink.version_field

    def recent(self, length: Any) -> Any:
        """A snapshot of the sink's newest events."""
        return self.sink.recent(length)

    def closing_windows(self) -> Any:
        """The sink, if its windows close and do not overlap."""
        return self.sink.closing_windows()

    def event_counts(self) -> dict[str, Any]:
        """The sink's counts of events by outcome, with the join's own under "join"."""
        own = self.counts | {"label_lag_seconds": self.label_lag, "stalled": self.stalled}
        return self.sink.event_counts() | {"join": own}

    def provisional(self) -> Provisional:
        """The final metrics as the labels so far foretell them, pending predictions included."""

        def count(state: Any, codes: np.ndarray, columns: Columns, times: Ints) -> None:
            self._send(adapt_sink(state), codes, columns, times)

        if not isinstance(self._store, MemoryStore):
            raise StreamMetricsError("Provisional metrics need the join's rows to be in memory.")
        with self._flushed():
            rows, clock = self._store.rows()[0], self._clocks.labels_to(self._ledger)
            return build_provisional(self, rows, self._delay_sample, clock, count)

    def report(self, *, provisional: bool = False) -> Report:
        """The sink's report, or that of `provisional`, with the join's counts and warnings."""
        with self._flushed():
            details = {
                "settings": self.settings,
                **self.counts,
                "coverage": self.coverage(),
                "clock": self.clock,
                "label_lag_seconds": self.label_lag,
                "stalled": self.stalled,
            }
            has_versions = self._adapter.version_field is not None
            report = (self.provisional() if provisional else self._adapter).report()
            return join_report(report, details, self.delay_quantile, has_versions)

    def checkpoint(self) -> bytes:
        """Watermarks, counts and the ids' secret: what to save beside your own store and sink."""
        with self._flushed():
            return codec.encode(self._ledger)

    def resume(self, checkpoint: bytes) -> None:
        """Go on from a `checkpoint`. The settings, the store and the sink are as they were then."""
        with self._flushed():
            self._ledger = codec.decode(checkpoint, lambda name: Ledger)
            self._buffer.close()

    def forget_layout(self) -> None:
        """Let new predictions carry other columns. Your store must give them to older ones."""
        with self._flushed():
            self._ledger.columns = []
            self._buffer.close()

    def to_bytes(self) -> bytes:
        """The join with its rows and its sink, for `from_bytes`."""
        with self._flushed():
            return codec.encode(self)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if not isinstance(self._store, MemoryStore):
            raise StreamMetricsError("This join's rows are in your store. Save its checkpoint().")
        with self._flushed():
            fields = {"checkpoint": self.checkpoint(), "rows": self._store.dump()}
            fields["delay_sample"] = self._delay_sample.dump()
            return {"sink": self._adapter.copy_sink(), **self.settings}, fields

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        LabelJoin.__init__(self, **saved[0])
        self._restore(saved[1])

    def _restore(self, fields: dict[str, Any]) -> None:
        self.resume(fields["checkpoint"])
        self._store = store = MemoryStore()
        store.restore(fields["rows"])
        if "delay_sample" in fields:  # version 0.1.0 had none
            self._delay_sample.restore(fields["delay_sample"])
        ledger, ((marks, columns), remembered, parked) = self._ledger, store.rows()
        first_labels = [self._negative_label] if self._on_timeout == "negative" else []
        checks.check_restored(ledger, marks, remembered, parked, first_labels)
        # The sink is asked about them now, as it was when they came, and not a timeout later.
        self._adapter.check_labels(ledger.labels)
        if len(marks.time):
            self._adapter.check_predictions(as_given(columns), marks.time, ledger.labels)
            ledger.columns = checks.check_layout(columns, ledger.columns)

    def __repr__(self) -> str:
        pending = self.counts["pending"]
        return f"<LabelJoin(timeout={format_duration(self._timeout)!r}) with {pending:,} pending>"

    # The steps from admission to release. The caller holds the lock, and times are microseconds.

    def _count_held(self) -> int:
        """The predictions that count towards `max_pending`."""
        return self._ledger.counts["pending"]

    def _find_fresh(self, times: Ints) -> np.ndarray:
        """An old prediction's label, or its first copy, may be among the rows that were dropped."""
        return times > self._ledger.forgotten

    def _admit(
        self,
        prints: np.ndarray,
        times: Ints,
        stages: np.ndarray,
        columns: Columns,
        versions: join_versions.Versions | None,
        is_ordered: bool = False,
    ) -> None:
        """Take predictions that have passed their checks."""
        counts = self._ledger.counts
        fresh = self._find_fresh(times)
        counts["predictions"] += len(times)
        self._clocks.follow_predictions(self._ledger, times, is_ordered)
        ids = prints
        if versions or self._ledger.versions:
            prints = join_versions.admit_versions(self._ledger, ids, times, versions)
        if not fresh.all():
            counts["stale_predictions"] += len(times) - int(fresh.sum())
            ids, prints, times, stages = ids[fresh], prints[fresh], times[fresh], stages[fresh]
            columns = {name: column[fresh] for name, column in columns.items()}
        self._hold(ids, prints, times, stages, columns)

    def _hold(
        self, ids: Prints, prints: Prints, times: Ints, stages: np.ndarray, columns: Columns
    ) -> None:
        """Give a row to each that is new, and any labels that came before it."""
        counts = self._ledger.counts
        columns = {name: np.asarray(column) for name, column in columns.items()}
        is_new = self._store.insert(prints, times, stages, columns)
        new = int(np.count_nonzero(is_new))
        unobservable = int(np.count_nonzero(is_new & (stages == rules.UNOBSERVABLE)))
        counts["duplicate_predictions"] += len(times) - new
        counts["pending"] += new - unobservable
        counts["unobservable"] += unobservable
        counts["remembered"] += unobservable
        self._note_arrivals(is_new, times, stages, columns)
        if self._ledger.versions and counts["labels"] and new:
            self._inherit_labels(ids[is_new], prints[is_new])
        if counts["waiting_labels"] and new:
            self._claim_labels(ids if new == len(ids) else ids[is_new])

    def _admit_labels(
        self, ids: np.ndarray, times: Ints, labels: np.ndarray, known: list[Any], is_ordered: bool
    ) -> None:
        """`labels` are positions in `known`, which becomes the join's list if there is room."""
        prints, shadows = self._route_labels(ids)
        rows, marks = self._store.find(prints)
        alone = np.flatnonzero(rows < 0)
        waiting = self._ledger.counts["waiting_labels"]
        checks.check_room("labels with no prediction", waiting, len(alone), self.max_pending)

        self._ledger.labels = known
        self._ledger.counts["labels"] += len(times)
        self._apply_labels(marks, rows, times, labels)
        self._copy_labels(shadows, times, labels)
        if len(alone):
            self._park(prints[alone], times[alone], labels[alone])
        self._clocks.follow_labels(self._ledger, times, is_ordered)

    def _advance(self, labels_to: int, both_to: int) -> None:
        self._ledger.advanced = max(self._ledger.advanced, labels_to)
        self._ledger.both_advanced = max(self._ledger.both_advanced, both_to)
        self._settle()

    def _note_arrivals(
        self, is_new: np.ndarray, times: Ints, stages: np.ndarray, columns: Columns
    ) -> None:
        """For a subclass: a batch has been stored, and no label has been applied to it yet."""

    def _apply_labels(
        self, marks: rules.Marks, rows: Ints, times: Ints, labels: np.ndarray, is_copy: bool = False
    ) -> None:
        """A label is counted once, however many versions get a copy."""
        ledger = self._ledger
        delays = ledger.delays.copy() if is_copy else ledger.delays
        outcomes = rules.apply_labels(
            marks, rows, times, labels, self._timeout, self._grace, delays
        )
        self._store.save(marks)
        if not is_copy:
            for name, count in zip(rules.LABEL_OUTCOMES, outcomes.tolist(), strict=True):
                ledger.counts[name] += count

    def _route_labels(self, ids: np.ndarray) -> tuple[np.ndarray, join_versions.Siblings | None]:
        if not self._ledger.versions:
            return ids, None
        return join_versions.route_labels(self._ledger, self._store, ids)

    def _copy_labels(
        self, shadows: join_versions.Siblings | None, times: Ints, labels: np.ndarray
    ) -> None:
        if shadows is not None and len(at := shadows.positions):
            rows, marks = self._store.find(shadows.prints)
            self._apply_labels(marks, rows, times[at], labels[at], is_copy=True)

    def _inherit_labels(self, ids: np.ndarray, prints: np.ndarray) -> None:
        """Give new rows the labels that other versions of their ids have had."""
        found = join_versions.find_siblings(self._ledger, self._store, ids)
        if len(labelled := np.flatnonzero(found.label >= 0)):
            rows, marks = self._store.find(prints[found.positions[labelled]])
            times, labels = found.label_time[labelled], found.label[labelled]
            self._apply_labels(marks, rows, times, labels, is_copy=True)

    def _park(self, prints: np.ndarray, times: Ints, labels: np.ndarray) -> None:
        self._store.park(prints, times, labels)
        self._ledger.counts["waiting_labels"] += len(times)

    def _claim_labels(self, prints: np.ndarray) -> None:
        if self._ledger.versions:  # new rows may share an id
            prints = np.unique(prints, axis=0)
        owners, times, labels = self._store.claim(prints)
        if len(owners):
            self._ledger.counts["waiting_labels"] -= len(owners)
            prints, shadows = self._route_labels(prints[owners])
            rows, marks = self._store.find(prints)
            self._apply_labels(marks, rows, times, labels)
            self._copy_labels(shadows, times, labels)

    def _settle(self) -> None:
        """Release what is due, drop what can no longer matter, and advance the sink's watermark."""
        ledger, counts, store = self._ledger, self._ledger.counts, self._store
        self._buffer.close()  # and it stays closed if the sink refuses anything
        labels_to = self._clocks.labels_to(ledger)
        predictions_to = self._clocks.predictions_to(ledger)
        due = labels_to - self._timeout
        if counts["pending"] and labels_to != NEVER:
            for marks, columns in store.due(due):
                self._release(marks, columns)
        # A feed that lags may yet bring the other half of a row, so both must have passed it.
        is_proven = ledger.prediction_clock[0] >= ledger.predictions_proven
        passed = min(labels_to, predictions_to if is_proven else ledger.predictions_advanced)
        self._forget(passed - self._timeout, due)
        if ledger.versions:
            join_versions.forget_versions(ledger, passed - self._timeout - self._grace)
        if (closed := min(due, max(predictions_to, ledger.both_advanced))) >= EARLIEST:
            self._adapter.close_windows(closed + 1)
        # A store of the user's own sees every call as it comes.
        is_plain = ledger.columns and isinstance(store, MemoryStore)
        if is_plain and len(ledger.versions) < join_versions.MAX_VERSIONS:
            may_end_waits = not ledger.versions and self._adapter.may_defer(MAX_CALLS)
            self._buffer.open(ledger, self.max_pending, may_end_waits)

    def _forget(self, passed: int, due: int) -> None:
        """Both feeds are a timeout beyond `passed`, and waits up to `due` have ended."""
        counts, store = self._ledger.counts, self._store
        if counts["waiting_labels"]:
            self._drop("waiting_labels", store.drop_parked, passed)
        if counts["remembered"]:
            self._drop("remembered", store.forget, passed - self._grace)
        if counts["remembered"] > self.max_pending:
            counts["forgotten_early"] += self._drop("remembered", store.forget, due)

    def _drop(self, count: str, drop: Callable[[int], tuple[int, int]], until: int) -> int:
        dropped, newest = drop(until)
        if dropped:
            self._ledger.counts[count] -= dropped
            self._ledger.forgotten = max(self._ledger.forgotten, newest)
        return dropped

    def _send(self, adapter: SinkAdapter, codes: np.ndarray, columns: Columns, times: Ints) -> None:
        labels = np.maximum(codes, 0)  # where timeouts are negatives, that label is first
        if self._on_timeout == "unknown":
            is_matched = codes >= 0
            times, labels = times[is_matched], labels[is_matched]
            columns = {name: column[is_matched] for name, column in columns.items()}
        if len(times):
            adapter.send(decode_labels(labels, self._ledger.labels), columns, times)

    def _release(self, marks: rules.Marks, columns: Columns) -> None:
        self._send(self._adapter, marks.label, columns, marks.time)
        if isinstance(self._store, MemoryStore):
            sample_delays(self._delay_sample, marks, columns)
        counts, size, matched = self._ledger.counts, len(marks.time), int((marks.label >= 0).sum())
        counts["pending"] -= size
        counts["remembered"] += size
        counts["matched"] += matched
        counts["timed_out"] += size - matched


def _add_one(add: Callable[..., None], *columns: Any, **options: Any) -> None:
    """One event as a batch of one, whose errors name no position."""
    try:
        add(*columns, **options)
    except InputError as error:
        raise error.at(None) from None
