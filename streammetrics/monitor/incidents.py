"""Incidents: the alerts of one cause, of which people are told once, and once more at the end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlencode

import msgspec

from ..alerts import Alert
from ..alerts.explanation import Where, describe_where, is_within, overlaps
from ..streams.times import instant
from .clocks import shown
from .store import Database, one

Record = dict[str, Any]  # an alert or an incident as JSON

MODEL, MIX, TRAFFIC, MONITOR = "model", "mix", "traffic", "monitor"  # the kinds of incident
PROBLEM_FIGURES = ("monitor", "label_lag")  # of the alerts that are about the monitor's sight
MAX_DIAGNOSES = 4  # of slices' alerts in one window: each scans the history, in the writer
IS_ACCEPTED = "json_extract(cast(resolved as text), '$.message') like 'Accepted:%'"  # of an alert
_SILENCES = ("silent events", "silent predictions")


class Fired(NamedTuple):
    id: int
    alert: Alert
    record: Record


class Diagnosis(msgspec.Struct):
    """What is wrong, where and since when. `view` has the dashboard's parameters that show it."""

    kind: str
    cause: list[Where]
    since: int
    message: str
    metrics: dict[str, dict[str, float | None]] = {}
    view: list[tuple[str, str]] = []
    is_change: bool = False  # whether the history shows a time before it


class Diagnoser(Protocol):
    def locate(self, alert: Alert) -> Where:
        """The field values of an alert's own slice."""

    def has_moved(self, alert: Alert) -> bool:
        """Whether an alert's slice got worse, and was not simply bad from its first event."""

    def explain(self, alert: Alert, kind: str, known: Sequence[Where]) -> Diagnosis | None:
        """The cause of an alert, if the history shows one besides those that are known."""

    def restate(self, alerts: Sequence[Alert], kind: str) -> Diagnosis:
        """What alerts say of themselves, the first above all."""


class _Incident(msgspec.Struct):
    diagnosis: Diagnosis
    first_id: int
    first: Record  # the alert that opened it, as it last was
    figures: set[str] = set()  # of all its alerts
    resolution: str | None = None


def kind_of(alert: Alert) -> str:
    if alert.figure in ("count", "skipped_share") or alert.rule in _SILENCES:
        return TRAFFIC
    return MONITOR if alert.figure in PROBLEM_FIGURES else MODEL


class Incidents:
    """The open incidents of one model, in the writer's transaction.

    `notices` gathers what people must be told: an incident's first alert, with the incident.
    """

    def __init__(self, db: Database, model: int, diagnoser: Diagnoser | None) -> None:
        self._db, self._model, self._diagnoser = db, model, diagnoser
        query = "select id, body from incidents where model = ? and until is null order by id"
        self._open = {number: _decode(body) for number, body in db.execute(query, (model,))}
        self.notices: list[Record] = []

    def assign(self, news: Sequence[Fired]) -> None:
        """Put each of one window's new alerts in an open incident, or in a new one."""
        unexplained, mixes, diagnoses = [], [], itertools.count()
        for fired in sorted(news, key=_causes_first):
            alert, kind = fired.alert, kind_of(fired.alert)
            if alert.figure in PROBLEM_FIGURES or self._diagnoser is None:
                self._place(fired, Diagnosis(kind, [], instant(alert.since), alert.message))
            elif (holder := self._find_holder(alert)) is not None:
                self._join(holder, fired)
            elif (alert.overall or next(diagnoses) < MAX_DIAGNOSES) and (
                found := self._diagnoser.explain(alert, kind, self._list_causes(kind))
            ):
                if found.kind == MIX:  # which a new, bad slice may yet account for
                    mixes.append((fired, found))
                else:
                    self._place(fired, found)
            else:
                unexplained.append(fired)
        for kind in (TRAFFIC, MODEL):
            self._place_unexplained([x for x in unexplained if kind_of(x.alert) == kind], kind)
        for fired, found in mixes:
            self._place(fired, found)

    def _of_kind(self, *kinds: str) -> dict[int, Diagnosis]:
        every = ((number, each.diagnosis) for number, each in self._open.items())
        return {number: diagnosis for number, diagnosis in every if diagnosis.kind in kinds}

    def _list_causes(self, kind: str) -> list[Where]:
        return [where for each in self._of_kind(kind).values() for where in each.cause]

    def _locate(self, alert: Alert) -> Where:
        return self._diagnoser.locate(alert) if self._diagnoser else {}

    def _find_holder(self, alert: Alert) -> int | None:
        """An incident that names the alert's slice, or has seen its metric move everywhere."""
        where = self._locate(alert)
        for number, diagnosis in self._of_kind(kind_of(alert)).items():
            is_everywhere = not diagnosis.cause and alert.figure in self._open[number].figures
            if is_everywhere or any(is_within(where, cause) for cause in diagnosis.cause):
                return number
        return None

    def _find_overlapping(self, alert: Alert, kind: str) -> list[int]:
        where, every = self._locate(alert), self._of_kind(kind).items()
        return [n for n, each in every if any(overlaps(where, x) for x in each.cause or [{}])]

    def _find_accountable(self, alert: Alert, kind: str) -> list[int]:
        """A change elsewhere cannot account for a slice that has always been bad."""
        found = self._find_overlapping(alert, kind)
        standing = [number for number in found if not self._open[number].diagnosis.is_change]
        if (
            found == standing
            or alert.overall
            or (self._diagnoser and self._diagnoser.has_moved(alert))
        ):
            return found
        return standing

    def _place(self, fired: Fired, found: Diagnosis) -> None:
        if found.kind == MONITOR:
            same = []
        elif found.kind == MIX:  # which follows from a fall in traffic, or from a new, bad slice
            same = [*self._of_kind(TRAFFIC, MIX), *self._find_overlapping(fired.alert, MODEL)]
        else:
            same = [n for n, each in self._of_kind(found.kind).items() if each.cause == found.cause]
        self._join(same[0] if same else self._begin(fired, found), fired)

    def _place_unexplained(self, news: list[Fired], kind: str) -> None:
        """Each joins an incident that may account for it. Those that are left make one."""
        left = []
        for fired in sorted(news, key=lambda x: (not x.alert.overall, len(self._locate(x.alert)))):
            if found := self._find_accountable(fired.alert, kind):
                self._join(found[-1], fired)
            else:
                left.append(fired)
        if left and self._diagnoser:
            number = self._begin(left[0], self._diagnoser.restate([x.alert for x in left], kind))
            for fired in left:
                self._join(number, fired)

    def _begin(self, first: Fired, diagnosis: Diagnosis) -> int:
        incident = _Incident(diagnosis, first.id, first.record)
        values = self._model, diagnosis.since, msgspec.json.encode(incident)
        added = self._db.execute("insert into incidents values (null, ?, ?, null, ?)", values)
        number = added.lastrowid or 0
        self._open[number] = incident
        self._tell(number, incident, None)
        return number

    def _join(self, number: int, fired: Fired) -> None:
        self._db.execute("update alerts set incident = ? where id = ?", (number, fired.id))
        if fired.alert.figure not in self._open[number].figures:
            self._open[number].figures.add(fired.alert.figure)
            self._save(number, None)

    def note(self, number: int, record: Record) -> None:
        """Take the news of an alert that has resolved, or that says something else now."""
        for key, incident in self._open.items():
            if incident.first_id == number:
                if record["status"] == "firing":
                    incident.diagnosis.message = record["message"]
                incident.first = record
                self._save(key, None)

    def close_quiet(self, time: int) -> None:
        """Resolve the incidents of which no alert is firing."""
        firing = "select 1 from alerts where incident = ? and until is null limit 1"
        for number, incident in list(self._open.items()):
            if not one(self._db, firing, number):
                places = " or ".join(map(describe_where, incident.diagnosis.cause[:3]))
                lead = f"No alert is firing where {places}. " if places else ""
                self._close(number, time, lead + incident.first["message"])

    def withdraw(self, time: int, reason: str) -> None:
        """Resolve every incident, though its alerts have not."""
        for number, incident in list(self._open.items()):
            incident.first |= {"message": reason, "time": shown(time)}
            self._close(number, time, reason)

    def _close(self, number: int, time: int, resolution: str) -> None:
        incident = self._open[number]
        incident.resolution, until = resolution, max(time, incident.diagnosis.since)
        self._save(number, until)
        self._tell(number, self._open.pop(number), until)

    def _save(self, number: int, until: int | None) -> None:
        values = until, msgspec.json.encode(self._open[number]), number
        self._db.execute("update incidents set until = ?, body = ? where id = ?", values)

    def _tell(self, number: int, incident: _Incident, until: int | None) -> None:
        name = one(self._db, "select name from models where id = ?", self._model)
        self.notices.append(_to_notice(number, name, incident, until))


def _causes_first(fired: Fired) -> tuple[bool, bool, int]:
    """A fall in traffic moves the mix, and a fault in one slice moves the whole."""
    return kind_of(fired.alert) != TRAFFIC, fired.alert.overall, -fired.alert.events


def _decode(body: bytes) -> _Incident:
    return msgspec.json.decode(body, type=_Incident)


def _describe(number: int, model: str, incident: _Incident, until: int | None) -> Record:
    diagnosis = incident.diagnosis
    return {
        "id": number,
        "model": model,
        "status": "firing" if until is None else "resolved",
        "kind": diagnosis.kind,
        "since": shown(diagnosis.since),
        "until": shown(until),
        "message": diagnosis.message,
        "resolution": incident.resolution,
        "cause": diagnosis.cause,
        "metrics": diagnosis.metrics,
        "link": "?" + urlencode([("model", model), ("incident", number), *diagnosis.view]),
    }


def _to_notice(number: int, model: str, incident: _Incident, until: int | None) -> Record:
    told = _describe(number, model, incident, until)
    return incident.first | {"status": told["status"], "incident": told}


def read_incidents(db: Database, model: int, start: int, end: int, limit: int) -> list[Record]:
    """Those that were open at some time in a stretch: the ones still open, then the newest."""
    query = (
        "select id, until, body from incidents where model = ? and since < ? and "
        "(until is null or until >= ?) order by until is not null, since desc, id desc limit ?"
    )
    name = one(db, "select name from models where id = ?", model)
    rows = db.execute(query, (model, end, start, limit)).fetchall()
    return [_describe(number, name, _decode(body), until) for number, until, body in rows]


def restate_open(db: Database, model: str) -> list[Record]:
    """A notice of each of a model's open incidents, as when it opened."""
    query = (
        "select i.id, body from incidents i join models m on model = m.id "
        "where name = ? and until is null"
    )
    found = ((number, _decode(body)) for number, body in db.execute(query, (model,)).fetchall())
    return [{"model": model} | _to_notice(number, model, each, None) for number, each in found]


class Accepted(NamedTuple):
    """An incident that ended by being accepted, in the window that starts at `until`."""

    diagnosis: Diagnosis
    until: int
    figures: set[str]  # of its alerts


def read_accepted(db: Database, model: int) -> list[Accepted]:
    """The newest few."""
    query = (
        "select body, until from incidents i where model = ? and exists (select 1 from alerts "
        f"where incident = i.id and until >= i.until and {IS_ACCEPTED}) order by id desc limit ?"
    )
    rows = db.execute(query, (model, MAX_DIAGNOSES))
    found = ((_decode(body), until) for body, until in rows)
    return [Accepted(each.diagnosis, until, each.figures) for each, until in found]


def forget_empty(db: Database, model: int) -> None:
    """Delete the incidents whose alerts have all been deleted."""
    lack = "not exists (select 1 from alerts where incident = incidents.id)"
    db.execute(f"delete from incidents where model = ? and {lack}", (model,))
