"""Finding in a model's history when an alert's trouble began, and what explains it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ..alerts import Alert, Alerts, Change
from ..alerts.contrast import Measure, measure_moves
from ..alerts.explanation import (
    Explanation,
    Finding,
    Where,
    as_measure,
    explain,
    is_within,
    list_metrics,
    overlaps,
)
from ..core.report import jsonable
from ..streams.matching import Pair
from ..streams.slice_keys import field_values, key_name
from ..streams.times import as_datetime, instant
from .clocks import shown
from .history import History, floor
from .incidents import MIX, MODEL, Accepted, Diagnosis, kind_of, read_accepted
from .metadata import Metadata
from .problems import find_advice
from .states import add_up, read_state
from .store import Database

log = logging.getLogger("streammetrics")

MAX_REACH = 4  # the onset is sought among this many times the events that raised the alert
BASELINE, MIN_BASELINE = 4, 8  # the baseline's length: in those of the trouble, and in windows
MANY_SLICES = 1000  # in a window, past which the baseline is half as long: the writer is waiting
VOLUME_BASELINE = 3  # windows; few, because volume has daily cycles
CLEAR = 2.0  # standard errors of a move
WORSE_STILL = 3.0  # and of one since an accept, which a late alert has been picked out for
MAX_NAMED = 20  # slices in the cause of alerts that nothing explains
MIN_SHOWN = 30  # windows before the onset, in the dashboard's view


class HistoryDiagnoser:
    """For one transaction, since it keeps the rows that it has read."""

    def __init__(
        self, db: Database, model: int, history: History, metadata: Metadata, alerts: Alerts
    ) -> None:
        self._db, self._model, self._history, self._metadata = db, model, history, metadata
        self._alerts = alerts
        self._measures = {rule.title: as_measure(rule) for rule in alerts.rules}
        self._fields, self._window = history.template.slice_fields, history.window
        self._read_row = functools.lru_cache(128)(self._decode_row)
        self._select_row = functools.lru_cache(1024)(self._select_from_row)

    @functools.cached_property
    def _accepted_since(self) -> list[int]:
        found = (each.diagnosis for each in read_accepted(self._db, self._model))
        return [each.since for each in found if each.kind == MODEL]

    def locate(self, alert: Alert) -> Where:
        is_stale = isinstance(alert.key, tuple) and len(self._fields) == 1
        values = {} if alert.overall or is_stale else field_values(self._fields, alert.key)
        return {field: None if x == key_name(None) else jsonable(x) for field, x in values.items()}

    def has_moved(self, alert: Alert) -> bool:
        if (measure := self._measures.get(alert.rule)) is None or alert.figure == "count":
            return measure is not None
        own, end = self.locate(alert), instant(alert.since) + self._window
        return self._score(measure, own, *self._find_onset(alert, measure, own, end), end) > CLEAR

    def is_echo(self, alert: Alert, accepted: Accepted) -> bool:
        """Whether an alert was only slow to see what has been accepted, as a small slice's is."""
        told, until = accepted.diagnosis, accepted.until + self._window
        own, end = self.locate(alert), instant(alert.since) + self._window
        measure, cause = self._measures.get(alert.rule), told.cause or [{}]
        if measure is None or kind_of(alert) != MODEL or told.kind != MODEL or end <= told.since:
            return False
        is_current = all(each.keys() <= {*self._fields} for each in cause)
        if not (is_current and any(overlaps(own, each) for each in cause)):
            return False
        if end > until and (
            self._sum(own, until, end).count > MAX_REACH * alert.events
            or self._score(measure, own, told.since, until, end) > WORSE_STILL
        ):
            return False
        length = max(BASELINE * (until - told.since), MIN_BASELINE * self._window)
        start = self._round(told.since - length, length // 4)
        moves = (self._score(measure, x, start, told.since, until) > CLEAR for x in cause)
        if alert.figure not in accepted.figures and not any(moves):  # a new slice has no past
            return False  # this metric had no part in it
        is_inside = any(is_within(own, each) for each in cause)
        return is_inside or not self._outlasts(told.cause, measure, own, start, told.since, end)

    def restate(self, alerts: Sequence[Alert], kind: str) -> Diagnosis:
        first, cause = alerts[0], list[Where]()
        for alert in alerts:
            where = self.locate(alert) or dict.fromkeys(self._fields, key_name(alert.key))
            if not (first.overall or any(is_within(where, each) for each in cause)):
                cause.append(where)
        more = f" Alerts are firing in {len(cause) - 1:,} more slices." * (len(cause) > 1)
        since = instant(first.since)
        metrics = {first.figure: {"before": first.expected, "after": first.value}}
        view = self._choose_view(first, cause, since)
        message = f"{first.message}{more} {_describe_onset(since)}"
        return Diagnosis(kind, cause[:MAX_NAMED], since, message, jsonable(metrics), view)

    def explain(self, alert: Alert, kind: str, known: Sequence[Where]) -> Diagnosis | None:
        try:
            return self._explain(alert, kind, known)
        except Exception:  # such as a user's own metric that fails; the alert must still go out
            log.exception("The cause of this alert could not be sought: %s", alert)
            return None

    def _explain(self, alert: Alert, kind: str, known: Sequence[Where]) -> Diagnosis | None:
        if (measure := self._measures.get(alert.rule)) is None:
            return None
        own, end = self.locate(alert), instant(alert.since) + self._window
        start, onset = self._find_onset(alert, measure, own, end)
        if known and not self._outlasts(known, measure, own, start, onset, end):
            return None
        explanation = self._compare(measure, own, known, start, onset, end)
        finding = _choose_finding(explanation, own)
        if finding and explanation.verdict == "fault" and finding.where != own:
            # The cause's own events date it better, and a better date sharpens the cause.
            better = self._find_onset(alert, measure, finding.where, end, reach=onset)
            if better[1] != onset:
                again = self._compare(measure, own, known, *better, end)
                if sharper := _choose_finding(again, own):
                    explanation, finding, onset = again, sharper, better[1]
        if finding is None:
            return None
        if explanation.verdict == "mix":
            kind, cause, moves, message = MIX, [], explanation.overall, explanation.message
        else:
            findings = [each for each in explanation.findings if each.where or each is finding]
            findings = findings if alert.overall and finding.where else [finding]
            cause, moves = [each.where for each in findings if each.where], finding.moves
            message = " ".join(each.message for each in findings)
        is_said = kind != MIX and cause == ([own] if own else []) and (alert.overall or own)
        message = alert.message if is_said else find_advice(alert) + message
        view = self._choose_view(alert, cause, onset)
        message, metrics = f"{message} {_describe_onset(onset)}", jsonable(list_metrics(moves))
        return Diagnosis(kind, jsonable(cause), onset, message, metrics, view, is_change=True)

    def _outlasts(self, known: Sequence[Where], measure: Measure, own: Where, *times: int) -> bool:
        """Whether an alert's own slices have moved, apart from the known causes.

        Most later alerts are of a known cause, which this shows far sooner than a scan.
        """
        if not any(overlaps(own, each) for each in known):
            return True
        named = [x for x in self._fields if any(x in where for where in (own, *known))]
        sides = [self._add_slices(own, *stretch).rollup(*named) for stretch in pairwise(times)]
        found = explain(*sides, measure, known=known, suspect=own, **self._relate(measure, *times))
        return found.verdict == "fault" and _choose_finding(found, own) is not None

    def _compare(
        self, measure: Measure, own: Where, known: Sequence[Where], *times: int
    ) -> Explanation:
        sides = [self._add_slices({}, *stretch) for stretch in pairwise(times)]
        return explain(*sides, measure, known=known, suspect=own, **self._relate(measure, *times))

    def _relate(self, measure: Measure, start: int, onset: int, end: int) -> dict[str, float]:
        """What `explain` must know of the stretches before and after an onset."""
        after, before = (end - onset) / self._window, max(onset - start, 1) / self._window
        found = {"duration_ratio": after / before}
        if isinstance(measure, Change):
            noise = self._alerts.estimate_overdispersion(measure.figure, after, before)
            found["overdispersion"] = noise
        return found

    def _find_onset(
        self, alert: Alert, measure: Measure, where: Where, end: int, reach: int | None = None
    ) -> tuple[int, int]:
        """Where the baseline starts, and the time from which these slices differ most from it.

        That time is sought at doubling distances from the end, and then by halving the steps. It
        is at most a few times as far back as `reach` or, without that, as the alert looked.
        """
        oldest = self._history.extent(self._db, end)[0]
        if alert.figure == "count":
            onset = end - self._window
            return max(onset - VOLUME_BASELINE * self._window, oldest), onset

        # A change that was accepted is the normal, and must not be found again.
        oldest = max([oldest, *(x for x in self._accepted_since if x < end - self._window)])
        latest = map(self._read_row, self._list_rows(end - self._window, end))
        is_wide = bool(self._fields) and any(len(state) > MANY_SLICES for state in latest)

        def begin(onset: int) -> int:
            length = max(BASELINE * (end - onset), MIN_BASELINE * self._window) // (1 + is_wide)
            return max(self._round(onset - length, length // 4), floor(oldest, self._window))

        @functools.cache
        def score(onset: int, start: int) -> float:
            return self._score(measure, where, start, onset, end)

        times, length = [end - self._window], 2 * self._window
        while (time := self._round(end - length, length // 4)) > oldest:
            if reach is None and self._sum(where, times[-1], end).count > MAX_REACH * alert.events:
                break
            if reach is not None and end - time > MAX_REACH * (end - reach):
                break
            times.append(time)
            scores = [score(each, begin(each)) for each in times]
            if scores[-1] < max(scores) - 2 * CLEAR:  # healthy windows are diluting it
                break
            length *= 2
        onset = max(times, key=lambda time: score(time, begin(time)))
        start, step = begin(onset), (end - onset) // 2
        while step >= self._window:
            near = {onset, self._round(onset - step, step), self._round(onset + step, step)}
            onset = max(sorted(near), key=lambda t: score(t, start) if start < t < end else -1e9)
            step //= 2
        return start, onset

    def _score(self, measure: Measure, where: Where, start: int, onset: int, end: int) -> float:
        pair = Pair(self._sum(where, start, onset), self._sum(where, onset, end))
        return measure_moves(pair, [measure], 1.0)[0].score

    def _round(self, time: int, precision: int) -> int:
        """Down to the edge of a roll-up, so that a stretch is few rows, all of them still kept."""
        fitting = [span for span in self._history.spans if span <= precision]
        kept = self._history.span_at(time, self._metadata.expired)
        return floor(time, max([kept, *fitting]))

    def _list_rows(self, start: int, end: int) -> list[int]:
        return self._history.covering(self._db, start, end, end)

    def _decode_row(self, row: int) -> Any:
        [data] = self._history.blobs(self._db, [row], "coalesce(slices, total)")
        return read_state(data, self._history.template)

    def _select_from_row(self, row: int, where: tuple[tuple[str, Any], ...]) -> Any:
        return self._read_row(row).where(dict(where)) if where else self._read_row(row)

    def _add_slices(self, where: Where, start: int, end: int) -> Any:
        parts = (self._select_row(row, tuple(where.items())) for row in self._list_rows(start, end))
        return add_up(self._history.template, parts)

    def _sum(self, where: Where, start: int, end: int) -> Any:
        rows, plain = self._list_rows(start, end), self._history.plain
        if not where:
            return add_totals(self._db, self._history, rows)
        return add_up(
            plain, (self._select_row(row, tuple(where.items())).overall() for row in rows)
        )

    def _choose_view(self, alert: Alert, cause: list[Where], since: int) -> list[tuple[str, str]]:
        lead = max(instant(alert.since) - since, MIN_SHOWN * self._window)
        view = [("start", str(shown(since - lead)))]
        if len(cause) == 1 and len(cause[0]) == len(self._fields) == 1:
            view.append(("slice", key_name(tuple(cause[0].values()))))
        elif len(cause) == 1:
            view += [("where", f"{field}={key_name(value)}") for field, value in cause[0].items()]
        return view + [("figure", alert.figure)] * (alert.figure in self._history.plain.FIGURES)


def add_totals(db: Database, history: History, rows: Sequence[int]) -> Any:
    """The plain state of some rows, without reading their slices."""
    totals = history.blobs(db, rows, "total")
    return add_up(history.plain, (read_state(total, history.plain) for total in totals))


def _choose_finding(explanation: Explanation, own: Where) -> Finding | None:
    """The clearest that shares slices with an alert. The mix cannot move one slice's metric."""
    if explanation.verdict == "mix":
        return None if own else explanation.findings[0]
    return next((each for each in explanation.findings if overlaps(each.where, own)), None)


def _describe_onset(since: int) -> str:
    return f"It began at about {as_datetime(since):%Y-%m-%d %H:%M:%S} UTC."
