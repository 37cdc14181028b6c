"""Answers from the store, on connections of their own."""

from __future__ import annotations

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import msgspec

from ..core.errors import StreamMetricsError, worded
from ..core.report import Report, jsonable
from ..streams.tables import PARTIAL_NOTE
from ..streams.times import EARLIEST, LATEST, duration, format_duration, instant
from ..streams.unobservable import hidden_metrics, hide_in_rows, hide_metrics
from ..streams.versions import add_versions, split_versions
from ..streams.watermark import FOREVER, NEVER
from .arrivals import Arrivals
from .clocks import shown
from .config import Config, Model
from .errors import ModelStopped, UnknownNameError
from .history import History, Stretch, ceiling, floor
from .incidents import read_incidents
from .metadata import Metadata, read_metadata
from .slice_choice import SliceChoice, choose_fields, choose_slice
from .slice_fields import note_added_fields
from .states import add_up, read_slice, read_state
from .store import Database, Store
from .stored_join import read_counts

POINTS = 150
MAX_POINTS = 2000
MAX_CACHED_BYTES = 128 << 20  # in one cache
MIN_KEPT = 4  # values however large, since one refresh of the dashboard reads several
_ALERT = "id, until, fired, resolved, incident"  # the columns of an alert


class Answer(NamedTuple):
    state: Any
    is_partial: bool  # some of the chosen events may be in the overflow slice instead

    def report(self, choice: SliceChoice | None, fields: Sequence[str]) -> Report:
        """With the slices of only these fields, if any are given."""
        report: Report = (self.state.rollup(*fields) if fields else self.state).report()
        if choice:
            report.details["incomplete"] = self.is_partial
        if self.is_partial and PARTIAL_NOTE not in report.notes:  # a plain state cannot say so
            report.notes.insert(0, PARTIAL_NOTE)
        return report


class Cache:
    """What was last made from some rows. Rows never change, so nothing here goes stale.

    Each commit leaves values that nobody will ask for again. Where the rows are the `version` and
    not in the key, a new value replaces the old. With `count_bytes`, large values fill it sooner.

    >>> cache = Cache(16, lambda value: MAX_CACHED_BYTES // 6)
    >>> made = [cache.get(key, lambda: "kept") for key in range(10)]
    >>> cache.get(4, lambda: "new"), cache.get(3, lambda: "new")
    ('kept', 'new')
    >>> cache.get(4, lambda: "newer", version=2), cache.get(4, lambda: "newest")
    ('newer', 'newest')
    """

    def __init__(self, size: int, count_bytes: Callable[[Any], int] = lambda value: 0) -> None:
        self._size, self._count_bytes, self._lock = size, count_bytes, threading.Lock()
        self._found: OrderedDict[Hashable, tuple[Any, int, Hashable]] = OrderedDict()
        self._nbytes = 0

    def get(self, key: Hashable, make: Callable[[], Any], version: Hashable = None) -> Any:
        with self._lock:
            if key in self._found and self._found[key][2] == version:
                self._found.move_to_end(key)
                return self._found[key][0]
        value = make()
        nbytes = self._count_bytes(value)
        with self._lock:
            self._nbytes += nbytes - self._found.pop(key, (None, 0))[1]
            self._found[key] = value, nbytes, version
            while len(self._found) > (self._size if self._nbytes <= MAX_CACHED_BYTES else MIN_KEPT):
                _, (_, freed, _) = self._found.popitem(last=False)
                self._nbytes -= freed
        return value


class Queries:
    """The reading half of `Monitor`.

    `start` and `end` are times in any form that `Windowed` takes, and move outwards to the edges
    of what is stored; with neither, the answer is for the whole lifetime. `slice` is a slice's
    name as reports show it, its key, or the values of any slice fields, as in `{"country": "uk"}`.
    """

    _store: Store

    def __init__(self, config: Config) -> None:
        self.config = config
        self._histories: dict[str, History] = {}
        self._stopped: dict[str, str] = {}  # why, by model
        self._states, self._points, self._versions = Cache(4), Cache(5000), Cache(4 * POINTS)
        self._reports = Cache(16, lambda report: report.state.nbytes)

    def model(self, name: str | None = None) -> Model:
        """The model of this name, or the only one. It raises `ModelStopped` for one that is."""
        models = {model.name: model for model in self.config.models}
        if name is None and len(models) == 1:
            [name] = models
        if name is None or name not in models:
            lack = "Say which model" if name is None else f"There is no model {name[:80]!r}"
            raise UnknownNameError(f"{lack}. The models are: {', '.join(models)}.")
        if reason := self._stopped.get(name):
            raise ModelStopped(reason)
        return models[name]

    def models(self) -> list[dict[str, Any]]:
        """Each running model's settings and metrics, and the `start` and `end` of its history."""
        with self._store.reading() as db:
            running = [model for model in self.config.models if model.name not in self._stopped]
            return [self._described(db, model) for model in running]

    def _described(self, db: Database, model: Model) -> dict[str, Any]:
        history, join = self._histories[model.name], model.join
        plain = history.plain.empty()
        start, end = history.extent(db, read_metadata(db, history.number).believed)
        return jsonable(
            {
                "name": model.name,
                "kind": type(plain).__name__,
                "settings": plain.settings,
                "by": model.by,
                "version": model.version,
                "max_slices": model.max_slices,
                "time": model.time,
                "window": format_duration(history.window),
                "lateness": format_duration(duration(model.lateness)),
                "retention": msgspec.structs.asdict(model.retention),
                "feeds": list(model.feeds),
                "join": join
                and {
                    "timeout": format_duration(duration(join.timeout)),
                    "on_timeout": join.on_timeout,
                },
                "figures": {name: plain.FIGURES[name]._asdict() for name in plain.figures()},
                "start": shown(start),
                "end": shown(end),
            }
        )

    def _rows(
        self, db: Database, history: History, start: Any, end: Any
    ) -> tuple[tuple[int, ...], int | None, int | None]:
        """The rows that hold a stretch of time, and where it then starts and ends."""
        if start is None and end is None:
            return tuple(history.total_rows(db)), None, None
        metadata = read_metadata(db, history.number)
        first, stop = read_stretch(start, end)
        if first == stop:
            return (), first, stop
        first = floor(first, history.span_at(first, metadata.expired))
        stop = ceiling(stop, history.span_at(stop, metadata.expired))
        first, stop = history.widen(db, first, stop)
        rows = tuple(history.covering(db, first, stop, metadata.answered))
        return rows, None if start is None else first, None if end is None else stop

    def _read_total(
        self, db: Database, history: History, rows: Sequence[int], choice: SliceChoice | None
    ) -> Answer:
        """The total of some rows, or of the chosen events in them."""
        if choice is None:
            blobs = history.blobs(db, rows, "total")
            found = [([read_state(data, history.plain)], False) for data in blobs]
        else:
            blobs = history.blobs(db, rows, "coalesce(slices, total)")
            found = [read_slice(data, history.template, choice) for data in blobs]
        parts = [part for states, _ in found for part in states]
        total = parts[0] if len(parts) == 1 else add_up(history.plain, parts)
        return Answer(total, any(is_partial for _, is_partial in found))

    def _state(
        self, db: Database, history: History, rows: Sequence[int], choice: SliceChoice | None
    ) -> Answer:
        if history.template is history.plain or (choice and not choice.where):
            return self._read_total(db, history, rows, choice)

        def merge(rows: Sequence[int], more: Any = None) -> Any:
            # Each row is filtered first: a value that is too rare for their sum is still in them.
            return history.merged(db, rows, more, choice and dict(choice.where))

        # From one refresh to the next, only the newest few rows differ.
        settled = len(rows) - min(len(rows), 4 + len(rows) % 4)
        older = self._states.get((history, rows[:settled], choice), lambda: merge(rows[:settled]))
        state = merge(rows[settled:], older.copy())
        return Answer(state, state.is_partial)

    def answer(
        self, model: str | None = None, start: Any = None, end: Any = None, slice: Any = None
    ) -> Answer:
        """`state`, and whether it may lack some of the chosen events."""
        history = self._histories[self.model(model).name]
        choice = choose_slice(history.template.slice_fields, slice)
        with self._store.reading() as db:
            return self._state(db, history, self._rows(db, history, start, end)[0], choice)

    def state(
        self, model: str | None = None, start: Any = None, end: Any = None, slice: Any = None
    ) -> Any:
        """The events of a stretch of time: a `Sliced` if the model is, unless a slice is named."""
        return self.answer(model, start, end, slice).state

    def total(
        self, model: str | None = None, start: Any = None, end: Any = None, slice: Any = None
    ) -> Any:
        """`state`, but always a plain accumulator, and quicker for reading no other slice."""
        history = self._histories[self.model(model).name]
        choice = choose_slice(history.template.slice_fields, slice)
        with self._store.reading() as db:
            rows = self._rows(db, history, start, end)[0]
            return self._read_total(db, history, rows, choice).state

    def hidden_metrics(self, model: str | None = None) -> list[str]:
        """The metrics that a join's unobservable predictions leave undefined."""
        with self._store.reading() as db:
            return self._find_hidden(db, self._histories[self.model(model).name])[1]

    def _find_hidden(self, db: Database, history: History) -> tuple[int, list[str]]:
        """The lifetime's unobservable predictions, and the metrics that they leave undefined."""
        if not (unobservable := read_counts(db, history.number).get("unobservable", 0)):
            return 0, []
        total = self._read_total(db, history, history.total_rows(db), None).state
        return unobservable, hidden_metrics(total, unobservable)

    def report(
        self,
        model: str | None = None,
        start: Any = None,
        end: Any = None,
        slice: Any = None,
        *,
        by: str | Sequence[str] = (),
    ) -> Report:
        """The report of `state`, with the model, slice, start and end among its details.

        With `by`, it lists the slices of only those slice fields.
        """
        chosen = self.model(model).name
        history = self._histories[chosen]
        choice = choose_slice(history.template.slice_fields, slice)
        name, fields = (
            choice and choice.name,
            choose_fields(history.template.slice_fields, by, choice),
        )
        with self._store.reading() as db:
            rows, first, stop = self._rows(db, history, start, end)
            is_amended = read_metadata(db, history.number).is_amended

            def make() -> Report:
                report = self._state(db, history, rows, choice).report(choice, fields)
                if history.template.version_field and (choice is None or choice.where):
                    self._compare_versions(db, history, report, (start, end), choice)
                return report

            report = self._reports.get((history, first, stop, choice, fields), make, rows)
            changes = read_metadata(db, history.number).field_changes
            unobservable, hidden = self._find_hidden(db, history)
        report = copy.copy(report)
        about = {"model": chosen, "slice": name, "start": shown(first), "end": shown(stop)}
        report.details, report.source = report.details | about, {"model": chosen}
        report.tables = dict(report.tables)
        hide_metrics(report, unobservable, hidden)
        report.details |= {"hidden_metrics": hidden} if hidden else {}
        # A monitor has its own names for how many bins are kept.
        of_total = "max_bins" if first is stop is None and not is_amended else "window_bins"
        names = {"max_bins": of_total if name is None else "slice_bins"}
        report.notes = [worded(note, names.get) for note in report.notes]
        report.notes += note_added_fields(changes, first)
        return report

    def _compare_versions(
        self,
        db: Database,
        history: History,
        report: Report,
        stretch: Any,
        choice: SliceChoice | None,
    ) -> None:
        """Versions count as concurrent within a step, so steps are as short as the range allows."""
        metadata, field = read_metadata(db, history.number), history.template.version_field
        span, _, _, steps = read_steps(db, history, metadata, stretch[0], stretch[1], POINTS)
        where = choice and dict(choice.where)

        def read(rows: tuple[int, ...]) -> Any:
            return self._versions.get(
                (history, rows, choice),
                lambda: split_versions(history.merged(db, rows, None, where), field),
            )

        add_versions(report, map(read, steps.values()), format_duration(span))

    def series(
        self,
        model: str | None = None,
        start: Any = None,
        end: Any = None,
        slice: Any = None,
        points: int = POINTS,
    ) -> dict[str, Any]:
        """Metrics and intervals for each `step` that has events, in about `points` steps or fewer.

        A point is `closed` once alerts have judged all of it.
        """
        check_points(points)
        chosen = self.model(model).name
        history = self._histories[chosen]
        choice = choose_slice(history.template.slice_fields, slice)
        with self._store.reading() as db:
            metadata = read_metadata(db, history.number)
            hidden = self._find_hidden(db, history)[1]
            span, first, stop, steps = read_steps(db, history, metadata, start, end, points)
            found = {at: self._point(db, history, x, choice, hidden) for at, x in steps.items()}
        notes = [str(PARTIAL_NOTE)] * any(point.get("incomplete") for point in found.values())
        notes += note_added_fields(metadata.field_changes, first) if choice else []
        return as_series(chosen, choice, span, (first, stop), metadata.closed, found, notes)

    def _point(
        self,
        db: Database,
        history: History,
        rows: tuple[int, ...],
        choice: SliceChoice | None,
        hidden: list[str],
    ) -> dict[str, Any]:
        def made() -> dict[str, Any]:
            state, is_partial = self._read_total(db, history, rows, choice)
            counts = {"count": state.count, "skipped": state.skipped}
            counts |= {"incomplete": is_partial} if choice else {}
            point = counts | state.figures() | {"intervals": state.intervals()}
            return jsonable(hide_in_rows([point], hidden)[0] if hidden else point)

        return self._points.get((history, rows, choice, bool(hidden)), made)

    def alerts(
        self,
        model: str | None = None,
        start: Any = None,
        end: Any = None,
        *,
        firing: bool = False,
        limit: int = 200,
    ) -> list[dict[str, Any]]:
        """The alerts that were firing at some time in a stretch: those still firing, then newest.

        Each is as it fired, with its present `status` and, once resolved, `until` and `resolution`.
        """
        chosen = self.model(model).name
        first, stop = read_stretch(start, end)
        query = (
            f"select {_ALERT} from alerts where model = ? and since < ? and "
            "(until is null or until >= ?) order by until is not null, since desc, id desc limit ?"
        )
        values = self._histories[chosen].number, stop, FOREVER if firing else first, limit
        with self._store.reading() as db:
            rows = db.execute(query, values).fetchall()
        return [_describe_alert(chosen, *row) for row in rows]

    def incidents(
        self,
        model: str | None = None,
        start: Any = None,
        end: Any = None,
        *,
        firing: bool = False,
        limit: int = 200,
    ) -> list[dict[str, Any]]:
        """The incidents that were open at some time in a stretch: those still open, then newest.

        Each has its `alerts`, oldest first.
        """
        chosen = self.model(model).name
        first, stop = read_stretch(start, end)
        number, query = (
            self._histories[chosen].number,
            f"select {_ALERT} from alerts where incident = ? order by id",
        )
        with self._store.reading() as db:
            found = read_incidents(db, number, FOREVER if firing else first, stop, limit)
            for each in found:
                rows = db.execute(query, (each["id"],)).fetchall()
                each["alerts"] = [_describe_alert(chosen, *row) for row in rows]
        return found

    def dead_letters(self, model: str | None = None, limit: int = 100) -> list[dict[str, Any]]:
        """The newest events that could not be counted, each with its reason."""
        query = "select * from dead_letters where model = ? order by number desc limit ?"
        with self._store.reading() as db:
            values = self._histories[self.model(model).name].number, limit
            rows = db.execute(query, values).fetchall()
        return [
            {"id": number, "time": shown(time), "feed": feed, "partition": partition}
            | {"reason": reason, "event": event.decode(errors="backslashreplace")}
            for _, number, time, feed, partition, reason, event in rows
        ]


def check_points(points: int) -> None:
    if not 1 <= points <= MAX_POINTS:
        raise StreamMetricsError(f"points is {points}; it must be from 1 to {MAX_POINTS:,}.")


def as_series(
    model: str,
    choice: SliceChoice | None,
    span: int,
    stretch: Stretch,
    closed: int,
    points: dict[int, dict[str, Any]],
    notes: list[str],
) -> dict[str, Any]:
    """`points` are by their start."""
    return {
        "model": model,
        "slice": choice and choice.name,
        "step": format_duration(span),
        "start": shown(stretch[0]),
        "end": shown(stretch[1]),
        "closed_until": shown(closed),
        "points": [
            {"start": shown(at), "end": shown(at + span), "closed": at + span <= closed} | point
            for at, point in points.items()
            if point["count"] or point["skipped"]
        ],
        "notes": notes,
    }


def read_steps(
    db: Database,
    history: History,
    metadata: Metadata,
    start: Any,
    end: Any,
    points: int,
    arrivals: Arrivals | None = None,
) -> tuple[int, int, int, dict[int, tuple[int, ...]]]:
    """A stretch in about `points` steps or fewer: their span, its ends, and each step's rows.

    With `arrivals`, the stretch takes those in too.
    """
    first, stop = read_stretch(start, end)
    until = metadata.believed if end is None else metadata.answered
    oldest, newest = history.extent(db, until)
    if arrivals and (arrived := arrivals.all.extent(db, until))[1] > NEVER:
        oldest, newest = arrived[0] if oldest == NEVER else oldest, max(newest, arrived[1])
    first, stop = max(first, oldest), min(stop, newest)
    finest = max(history.finest(db, first, stop), history.span_at(first, metadata.expired))
    finest = max(finest, (stop - first) // points, arrivals.step if arrivals else 0)
    span = next((span for span in history.spans if span >= finest), history.spans[-1])
    if first < stop:
        first, stop = floor(first, span), ceiling(stop, span)
    steps = sorted(history.steps(db, span, first, stop, until).items())
    return span, first, stop, {at: tuple(sorted(rows)) for at, rows in steps}


def _describe_alert(
    model: str,
    number: int,
    until: int | None,
    fired: bytes,
    resolved: bytes | None,
    incident: int | None,
) -> dict[str, Any]:
    return (
        msgspec.json.decode(fired)
        | {"id": number, "model": model, "status": "resolved" if resolved else "firing"}
        | {"until": shown(until), "incident": incident}
        | {"resolution": resolved and msgspec.json.decode(resolved)["message"]}
    )


def read_stretch(start: Any, end: Any) -> tuple[int, int]:
    first = EARLIEST if start is None else instant(start, "start")
    stop = LATEST if end is None else instant(end, "end")
    if first > stop:
        raise StreamMetricsError(f"start is {start!r}, which is after the end, {end!r}.")
    return first, stop
