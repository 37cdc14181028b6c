"""`Provisional`: the final metrics, estimated while some predictions still wait for labels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from ..core.accumulator import check_confidence
from ..core.errors import StreamMetricsError
from ..core.figures import NotApplicableError
from ..core.report import Report
from ..core.rows import Row
from ..formulas.intervals import Interval, Spread
from . import tables
from .delays import DelayCurve
from .matching import as_slice_array
from .projection import Pending, Projection, align_slices, count_so_far, project
from .slice_keys import Overflow
from .times import as_datetime
from .unobservable import hide_in_report

__all__ = ["Pending", "Provisional", "count_so_far"]

MAX_SUMMED_SLICES = 100


class Provisional:
    """A snapshot of `final` events and `pending` ones together, which reads as a state does.

    Its metrics are estimates of what they will be once every wait has ended, and its intervals are
    for those final values. `LabelJoin.provisional` makes one. `windows` has the start, the end and
    the `Provisional` of each window of `sink`, if that is a `Windowed`.
    """

    def __init__(
        self,
        final: Any,
        pending: Iterable[Pending],
        curve: DelayCurve,
        windows: Sequence[tuple[int, int, Provisional]] = (),
        sink: Any = None,
        join_counts: dict[str, Any] | None = None,
    ) -> None:
        self._final, self._curve, self._windows, self._sink = final, curve, windows, sink
        pending = map(align_slices, pending) if curve.on_timeout == "negative" else pending
        self._pending = sorted(pending, key=lambda part: -part.start)
        self._join_counts = {"join": join_counts} if join_counts else {}

    @functools.cached_property
    def _projection(self) -> Projection:
        plain = [part.map(lambda state: state.overall()) for part in self._pending]
        return project(self._final.overall(), plain, self._curve, self._project_slices())

    def _project_slices(self) -> list[Projection]:
        """Where slices differ in their delays, a change in their mix would mislead one curve."""
        curve = self._curve
        if not (self._pending and self._is_sliced and curve.slices_differ):
            return []
        if len(curve.keys) > MAX_SUMMED_SLICES:
            return []
        found = []
        for part in self.slices().values():
            if part.hidden and not part._curve.has_enough:  # a new slice, or a small one
                part = Provisional(part._final, part._pending, curve)
            if part.hidden:
                return []
            if part._projection.positives is not None:
                found.append(part._projection)
        return found

    def overall(self) -> Any:
        """A plain state of the events as they are expected to end. To be read, and not changed.

        Each positive so far is weighted up for those to come. So its own intervals are those of a
        sample of that few positives, which is what a test of significance needs.
        """
        return self._projection.state

    @property
    def maturity(self) -> float:
        """The share of the positives, or of the labels, that should have come. NaN if unknown."""
        return self._projection.maturity

    @property
    def is_final(self) -> bool:
        """Whether every wait has ended."""
        return not self._pending

    @property
    def hidden(self) -> list[str]:
        """The metrics that cannot be estimated yet, and are NaN. `notes` says why."""
        return self._projection.hidden

    def notes(self) -> list[str]:
        """What the metrics rest on, and what is not known."""
        return self._projection.notes if self._pending else []

    @property
    def count(self) -> int:
        """How many events the metrics describe."""
        return self.overall().count

    @property
    def skipped(self) -> int:
        """How many events were skipped for a missing value."""
        return self.overall().skipped

    def event_counts(self) -> dict[str, Any]:
        """What became of the events, by outcome, and the metrics that are `hidden`."""
        return self.overall().event_counts() | self._join_counts | {"hidden": self.hidden}

    def leaf(self) -> Any:
        """The plain state inside any wrappers, to ask what it declares."""
        return self._final.leaf()

    @property
    def slice_fields(self) -> tuple[str, ...]:
        """The names of the key's columns."""
        return self._final.slice_fields

    @property
    def version_field(self) -> str | None:
        """The one of `slice_fields` that holds the model's version."""
        return self._final.version_field

    def match_versions(self) -> list[Any]:
        """Versions are compared on final events alone."""
        return self._final.match_versions()

    def figures(self, names: Iterable[str] | None = None) -> dict[str, float]:
        """The estimated final values of the named metrics, or of all."""
        found = self.overall().figures(names)
        return found | dict.fromkeys(found.keys() & self.hidden, math.nan)

    def spreads(self) -> dict[str, Spread]:
        """The sampling variances of `overall`, less those of hidden metrics."""
        found = self.overall().spreads()
        return {name: spread for name, spread in found.items() if name not in self.hidden}

    def intervals(self, confidence: float = 0.95) -> dict[str, Interval]:
        """Where each metric's final value should lie. They narrow to nothing as labels come."""
        return self._projection.intervals(check_confidence(confidence))

    def interval(self, name: str, confidence: float = 0.95) -> Interval:
        """One of `intervals`."""
        if name not in (found := self.intervals(confidence)):
            known = f" These have one: {', '.join(found)}." * bool(found)
            raise NotApplicableError(f"There is no interval for the final {name!r}.{known}")
        return found[name]

    # Slices and windows, each with the delays of its own events

    def _map(self, function: Callable[[Any], Any], curve: DelayCurve) -> Provisional:
        windows = [(start, end, each._map(function, curve)) for start, end, each in self._windows]
        pending = [part.map(function) for part in self._pending]
        return Provisional(function(self._final), pending, curve, windows, self._sink)

    def _split(
        self, split: Callable[[Any], dict[Any, Any]], keys_of: Any
    ) -> dict[Any, Provisional]:
        blank = self.leaf().empty()
        finals, pending = split(self._final), dict[Any, list[Pending]]()
        for start, end, *states in (part.map(split) for part in self._pending):
            for key in {key: None for slices in states for key in slices or ()}:
                own = ((slices or {}).get(key) for slices in states)
                pending.setdefault(key, []).append(Pending(start, end, *own))
        every = [*{**finals, **pending}]
        found = {
            key: Provisional(
                finals.get(key, blank),
                pending.get(key, ()),
                self._curve.of_slices(keys_of(key, every)) if key in pending else self._curve,
            )
            for key in every
        }
        return dict(sorted(found.items(), key=lambda at: (at[0] is Overflow.KEY, -at[1].count)))

    def slices(self) -> dict[Hashable, Provisional]:
        """Each slice, by key and largest first."""
        return dict(self._slices)

    @functools.cached_property
    def _slices(self) -> dict[Hashable, Provisional]:
        def keys_of(key: Hashable, every: list[Hashable]) -> list[Hashable]:
            return list(set(self._curve.keys) - set(every)) if key is Overflow.KEY else [key]

        return self._split(lambda state: state.slices(), keys_of)

    @property
    def incomplete(self) -> frozenset[Hashable]:
        """The keys of `slices` that may lack events, since keys overflowed."""
        if self.is_partial:
            return frozenset(self._slices)
        overflowing = [state for state in self._list_sliced() if Overflow.KEY in state]
        keys = (key for key in self._slices if key is not Overflow.KEY)
        return frozenset(key for key in keys if any(x.may_lack(key) for x in overflowing))

    @property
    def is_partial(self) -> bool:
        """Whether the `where` that gave this may have left events in the overflow slice."""
        return any(state.is_partial for state in self._list_sliced())

    def _list_sliced(self) -> list[Any]:
        """The states whose events are counted, if they have slices."""
        is_negative = self._curve.on_timeout == "negative"
        parts = (part.arrivals if is_negative else part.labelled for part in self._pending)
        return [x for x in (self._final, *parts) if x is not None] if self._is_sliced else []

    def slice_array(self) -> Any:
        """The slices as they are expected to end, as one array."""
        parts = {key: part.overall() for key, part in self._slices.items()}
        return as_slice_array(parts, self.overall())

    def __getitem__(self, key: Hashable) -> Provisional:
        """One slice."""
        return self._slices[key]

    def where(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Provisional:
        """Only the events with these values of the slice fields."""
        if not (wanted := {**(values or {}), **more}):
            return self
        self._final.empty().where(wanted)  # which refuses a field that it lacks
        curve = self._curve.where(self.slice_fields, wanted)
        return self._map(lambda state: state.where(wanted), curve)

    def rollup(self, *columns: str | int) -> Provisional:
        """The same events sliced by only some of the key's columns."""
        self._final.empty().rollup(*columns)  # which refuses a column that it lacks
        places = [self.slice_fields.index(c) if isinstance(c, str) else c for c in columns]

        def shorten(key: Hashable) -> Hashable:
            parts = dict(enumerate(_as_tuple(key)))
            return tuple(map(parts.get, places)) if len(places) > 1 else parts.get(places[0])

        return self._map(lambda state: state.rollup(*columns), self._curve.rekeyed(shorten))

    def windows(self) -> list[tuple[Any, Provisional]]:
        """The start and the `Provisional` of each window that has events, oldest first."""
        if not self._windows and self.count:
            raise StreamMetricsError("There are no windows. Wrap the join's sink in Windowed.")
        return [(as_datetime(start), window) for start, _, window in self._windows]

    # The report

    def _shown_intervals(self) -> dict[str, Interval]:
        """Once no label is to come, they are those of a final report."""
        return (self.overall() if self.maturity == 1.0 else self).intervals()

    def row(self, intervals: bool = True) -> Row:
        """The metrics as a row of a table or a point of a series."""
        row: Row = {"count": self.count, "skipped": self.skipped, **self.figures()}
        row |= self.overall().approximations()
        if intervals:
            row["intervals"] = self._shown_intervals()
        return row | {"provisional": not self.is_final, "maturity": self.maturity}

    def table_rows(self, intervals: bool = True, limit: int | None = None) -> list[Row]:
        """A row for each of the `limit` largest slices."""
        slices = list(self.slices().items())[:limit]
        plain = [(key, each.overall()) for key, each in slices]
        rows = tables.slice_rows(self.overall(), plain, self.incomplete, intervals=False)
        rows = [row | each.row(intervals) for row, (_, each) in zip(rows, slices, strict=True)]
        if any(each.hidden for _, each in slices):  # a share of the loss needs every slice's
            rows = [{k: v for k, v in row.items() if k not in tables.LOSS_SHARES} for row in rows]
        return rows

    def _window_rows(self, limit: int) -> list[Row]:
        rows, pane = [], self._sink.pane_length
        for start, end, window in self._windows:
            row = tables.name_window(start, end, pane, not window.is_final) | window.row()
            row["closed"] = window.is_final
            if self._is_sliced:
                row["slices"] = tables.LazyRows(functools.partial(window.table_rows, limit=limit))
            rows.append(row)
        return rows

    @property
    def _is_sliced(self) -> bool:
        return self._final.leaf() is not self._final and self._final.table == "slices"

    def report(self) -> Report:
        """The report of a state, marked as provisional, with each slice's and window's maturity."""
        report: Report = self.overall().report()
        report.title += " (provisional)"
        hide_in_report(report, self.hidden)
        if self.hidden:  # its advice takes the positives so far for all of them
            report.notes = []
        report.intervals = self._shown_intervals()
        report.details |= {"provisional": True, "maturity": self.maturity}
        if math.isclose(report.details.get("total_weight", -1.0), self.count):
            report.details["total_weight"] = float(self.count)  # less the error of moving weights
        if self._is_sliced:
            unwindowed = Provisional(self._final, self._pending, self._curve)
            for field in self.slice_fields if len(self.slice_fields) > 1 else ():
                tables.add_field_slices(report, unwindowed.rollup(field).table_rows(), field)
            tables.add_slices(report, self.table_rows(), self._final.settings)
        if self._windows:
            limit, sink = max(tables.MAX_NESTED_ROWS // len(self._windows), 1), self._sink
            counts = {"late": sink.late, "set_aside": sink.set_aside, "expired": sink.expired}
            tables.add_windows(report, self._window_rows(limit), sink.settings, counts, limit)
        parts = [row for name in tables.list_breakdowns(report) for row in report.tables[name].rows]
        notes = [tables.PARTIAL_NOTE] * self.is_partial + self.notes()
        if not math.isnan(self.maturity) and any(math.isnan(row["maturity"]) for row in parts):
            notes.append(
                "A slice or window with no maturity is too young to estimate, has had too few "
                "labels to tell how long they take, or gets them at another pace than before."
            )
        report.notes = [*notes, *report.notes]
        return report

    def __repr__(self) -> str:
        return f"<Provisional of {self.count:,} events, maturity {self.maturity:.0%}>"


def _as_tuple(key: Hashable) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)
