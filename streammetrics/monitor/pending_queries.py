"""Answers about a joined model that take in the predictions whose wait has not ended."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from ..alerts.metrics import read_label_free
from ..core.errors import StreamMetricsError
from ..core.report import Report, jsonable
from ..streams.delays import DelayCurve
from ..streams.projection import align_slices
from ..streams.provisional import Pending, Provisional
from ..streams.slice_keys import key_name
from ..streams.tables import PARTIAL_NOTE
from ..streams.unobservable import hide_in_rows, hide_metrics
from ..streams.watermark import NEVER
from .arrivals import Arrivals, open_arrivals
from .clocks import shown
from .config import Config, Model
from .history import UNPLACED, History, Stretch, ceiling, floor
from .metadata import Metadata, read_metadata
from .queries import (
    POINTS,
    Answer,
    Cache,
    Queries,
    as_series,
    check_points,
    read_steps,
    read_stretch,
)
from .slice_choice import SliceChoice, choose_fields, choose_slice, select_events
from .store import Database

_GAP_NOTE = (
    "Pending predictions are left out where not all were counted on arrival: from before an "
    "upgrade, and beside a deleted stretch."
)
Read = Callable[[History, Sequence[int]], Answer]


class PendingQueries(Queries):
    """With `provisional`, a model that has no join gives its usual answer."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._arrivals, self._totals = Cache(64), Cache(2000, lambda answer: answer.state.nbytes)

    def _open(self, db: Database, name: str | None) -> tuple[Arrivals, Metadata]:
        """A model's series, whose own `metadata` may be out of date, and its metadata."""
        model = self.model(name)
        if model.join is None:
            raise StreamMetricsError(
                f"The model {model.name!r} has no join, so its events are counted as they arrive. "
                "Ask for its series."
            )
        history = self._histories[model.name]
        metadata = read_metadata(db, history.number)
        make = functools.partial(open_arrivals, model, history.number, metadata)
        return self._arrivals.get(history, make), metadata

    def _catch_up(self, model: str | None) -> None:
        """For a subclass with a writer: have the logged labels counted."""

    def _has_logged_labels(self, model: str | None) -> bool:
        with self._store.reading() as db:
            return bool(_own(self._open(db, model)[1]).logged)

    def _described(self, db: Database, model: Model) -> dict[str, Any]:
        found = super()._described(db, model)
        if model.join:
            arrivals, metadata = self._open(db, model.name)
            start, end = arrivals.all.extent(db, metadata.believed)
            found["join"] |= {"arrivals_start": shown(start), "arrivals_end": shown(end)}
        return found

    def _total(
        self, db: Database, choice: SliceChoice | None, history: History, rows: Sequence[int]
    ) -> Any:
        key = history, tuple(sorted(rows)), choice
        return self._totals.get(key, lambda: self._read_total(db, history, rows, choice))

    def arrived(
        self, model: str | None = None, start: Any = None, end: Any = None, slice: Any = None
    ) -> Any:
        """`state`, of a joined model's predictions as they arrived. Its labels mean nothing."""
        with self._store.reading() as db:
            arrivals, metadata = self._open(db, model)
            history = arrivals.all
            choice = choose_slice(history.template.slice_fields, slice)
            first, stop = history.widen(db, *read_stretch(start, end))
            rows = tuple(history.covering(db, first, stop, metadata.answered))
            return self._state(db, history, rows, choice).state

    def arrivals(
        self,
        model: str | None = None,
        start: Any = None,
        end: Any = None,
        slice: Any = None,
        points: int = POINTS,
    ) -> dict[str, Any]:
        """`series`, of what needs no labels, up to a joined model's newest predictions."""
        check_points(points)
        with self._store.reading() as db:
            arrivals, metadata = self._open(db, model)
            history, closed = arrivals.all, _own(metadata).closed
            choice = choose_slice(history.template.slice_fields, slice)
            metadata = msgspec.structs.replace(metadata, expired=closed)
            span, first, stop, steps = read_steps(db, history, metadata, start, end, points)
            read = {at: self._label_free_point(db, history, x, choice) for at, x in steps.items()}
        found = {at: point for at, (point, _) in read.items()}
        notes = [str(PARTIAL_NOTE)] * any(is_partial for _, is_partial in read.values())
        name = arrivals.model.name
        return as_series(name, choice, span, (first, stop), closed, found, notes)

    def _label_free_point(
        self, db: Database, history: History, rows: Sequence[int], choice: SliceChoice | None
    ) -> tuple[dict[str, Any], bool]:
        """The point, and whether it may lack some of the chosen events."""

        def make() -> tuple[dict[str, Any], bool]:
            state, is_partial = self._read_total(db, history, rows, choice)
            return jsonable(read_label_free(state)), is_partial

        return self._points.get((history, tuple(sorted(rows)), choice), make)

    def _read_curve(
        self, db: Database, arrivals: Arrivals, metadata: Metadata, choice: SliceChoice | None
    ) -> DelayCurve:
        curve = arrivals.read_curve(db, _own(metadata))
        if choice is None:
            return curve
        if choice.where:
            return curve.where(arrivals.all.template.slice_fields, dict(choice.where))
        return curve.of_slices([key for key in curve.keys if key_name(key) == choice.name])

    def _read_pending(
        self,
        db: Database,
        arrivals: Arrivals,
        metadata: Metadata,
        stretch: Stretch,
        choice: SliceChoice | None,
        read: Read,
    ) -> tuple[dict[Pending, bool], list[str]]:
        """The steps that are not final, whether each may lack events, and any note on gaps."""
        own, step, found = _own(metadata), arrivals.step, {}
        first, stop = max(stretch[0], own.final), stretch[1]
        histories = arrivals.awaited, arrivals.labelled, arrivals.retracted
        steps = [each.steps(db, step, first, stop, metadata.answered) for each in histories]
        for at in steps[0]:
            if any(start <= at < end for start, end in own.gaps):
                continue
            rows = [(x, each.get(at, [])) for x, each in zip(histories, steps, strict=True)]
            states, lacks = zip(*(read(*each) for each in rows), strict=True)
            if choice and any(lacks) and arrivals.join.on_timeout == "negative":
                whole = align_slices(Pending(0, 0, *(x.merged(db, each) for x, each in rows)))
                is_sliced = states[0].leaf() is not states[0]
                states = tuple(select_events(x, choice, is_sliced) for x in whole[2:])
            start = max(at, own.oldest)
            end = own.newest + 1 if start <= own.newest < at + step else at + step
            found[Pending(start, end, *states)] = any(lacks)
        return found, [_GAP_NOTE] * any(start < stop and first < end for start, end in own.gaps)

    def series(
        self,
        model: str | None = None,
        start: Any = None,
        end: Any = None,
        slice: Any = None,
        points: int = POINTS,
        *,
        provisional: bool = False,
    ) -> dict[str, Any]:
        """With `provisional`, it goes on to the newest predictions, and points have a maturity."""
        if not (provisional and self.model(model).join):
            return super().series(model, start, end, slice, points)
        check_points(points)
        self._catch_up(model)
        with self._store.reading() as db:
            arrivals, metadata = self._open(db, model)
            history, own = self._histories[arrivals.model.name], _own(metadata)
            choice = choose_slice(history.template.slice_fields, slice)
            span, first, stop, _ = read_steps(db, history, metadata, start, end, points, arrivals)
            read = functools.partial(self._total, db, choice)
            pending, notes = self._read_pending(db, arrivals, metadata, (first, stop), choice, read)
            curve = self._read_curve(db, arrivals, metadata, choice)
            hidden, found = self._find_hidden(db, history)[1], {}
            finals = history.steps(db, span, first, stop, metadata.answered)
            for at in sorted(finals.keys() | {floor(each.start, span) for each in pending}):
                rows = finals.get(at, [])
                if at + span <= own.final:
                    point = self._point(db, history, tuple(sorted(rows)), choice, hidden)
                    found[at] = point | {"provisional": False, "maturity": 1.0}
                elif parts := [each for each in pending if floor(each.start, span) == at]:
                    final, lacks = read(history, history.covering(db, at, own.final, own.final))
                    row = Provisional(final, parts, curve).row()
                    row |= {"incomplete": lacks or any(map(pending.get, parts))} if choice else {}
                    found[at] = jsonable(hide_in_rows([row], hidden)[0])
        notes += [str(PARTIAL_NOTE)] * any(point.get("incomplete") for point in found.values())
        notes += [curve.doubt] if pending and curve.doubt else []
        name = arrivals.model.name
        series = as_series(name, choice, span, (first, stop), metadata.closed, found, notes)
        return series | {"provisional": True}

    def provisional(
        self, model: str | None = None, start: Any = None, end: Any = None, slice: Any = None
    ) -> Provisional:
        """`total`, of a joined model, with estimates for the predictions that still wait."""
        return self._estimate(model, start, end, slice, is_sliced=False)[0].state

    def _estimate(
        self, model: str | None, start: Any, end: Any, slice: Any, is_sliced: bool
    ) -> tuple[Answer, Stretch, list[str]]:
        self._catch_up(model)
        with self._store.reading() as db:
            arrivals, metadata = self._open(db, model)
            history, final = self._histories[arrivals.model.name], _own(metadata).final
            choice = choose_slice(history.template.slice_fields, slice)
            first, stop = read_stretch(start, end)
            if first < stop:
                first, stop = history.widen(db, first, stop)
                first = floor(first, arrivals.step) if first > final else first
                stop = ceiling(stop, arrivals.step) if stop > final else stop

            def read(history: History, rows: Sequence[int]) -> Answer:
                if is_sliced and (choice is None or choice.where):
                    state = history.merged(db, rows, None, choice and dict(choice.where))
                    return Answer(state, bool(choice) and state.is_partial)
                return self._total(db, choice, history, rows)

            rows = history.covering(db, first, min(stop, final), metadata.answered)
            rows += [row for row, _ in history.rows(db, UNPLACED, 0, 1)] if start is None else []
            pending, notes = self._read_pending(db, arrivals, metadata, (first, stop), choice, read)
            curve = self._read_curve(db, arrivals, metadata, choice)
            ended, lacks = read(history, rows)
            found = Answer(Provisional(ended, pending, curve), lacks or any(pending.values()))
            return found, (first, stop), notes

    def report(
        self,
        model: str | None = None,
        start: Any = None,
        end: Any = None,
        slice: Any = None,
        *,
        by: str | Sequence[str] = (),
        provisional: bool = False,
    ) -> Report:
        """With `provisional`, it estimates the final metrics of predictions that still wait."""
        if not (provisional and self.model(model).join):
            return super().report(model, start, end, slice, by=by)
        history = self._histories[name := self.model(model).name]
        choice = choose_slice(history.template.slice_fields, slice)
        fields = choose_fields(history.template.slice_fields, by, choice)
        found, (first, stop), notes = self._estimate(model, start, end, slice, is_sliced=True)
        report = found.report(choice, fields)
        with self._store.reading() as db:
            unobservable, hidden = self._find_hidden(db, history)
        hide_metrics(report, unobservable, hidden)
        report.details |= {"model": name, "slice": choice and choice.name}
        report.details |= {"start": shown(NEVER if start is None else first)}
        report.details |= {"end": shown(NEVER if end is None else stop)}
        report.source, report.notes = {"model": name}, report.notes + notes
        return report


def _own(metadata: Metadata) -> Any:
    return metadata.arrivals
