"""One description of what the reader is looking at, from which every card follows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...alerts.explanation import overlaps
from ...core.report import Report
from ...render import text
from ...streams.slice_keys import Overflow, field_key, field_values, key_name
from ...streams.times import as_datetime, duration, instant
from ..config import Model
from ..diagnosis import BASELINE, MIN_BASELINE, MIN_SHOWN
from ..engine import Monitor
from ..errors import UnknownNameError
from ..join_judging import PROVISIONAL
from ..problems import is_problem
from ..queries import POINTS
from ..slice_choice import choose_fields, choose_slice

Record = Mapping[str, Any]
Where = dict[str, str]  # slice fields, and their values as text

ALL_EVENTS = "All events"
_OTHER = str(Overflow.KEY)


class Choice(NamedTuple):
    """What the address asks for. `figure` and `arrival` are of the charts that have a menu."""

    model: str
    start: Any = None
    end: Any = None
    slice: Any = None  # a name, or the values of some slice fields
    figure: str | None = None
    threshold: float | None = None
    recall: float | None = None  # in place of a threshold
    by: Sequence[str] = ()
    incident: int | None = None
    alert: int | None = None  # one of the incident's
    arrival: str | None = None
    provisional: bool = True  # whether a join's pending predictions are estimated, or left out
    is_past: bool = False  # whether the reader chose the end
    is_paused: bool = False


class Stretch(NamedTuple):
    start: Any
    end: Any


class Scope(NamedTuple):
    """A choice, looked up. Charts over time show `range`, and all else is of `covered`.

    They differ when an incident is open: it covers the events that its message is about, and sets
    them against those `before`.
    """

    monitor: Monitor
    model: Model
    choice: Choice
    history: Stretch  # all that is kept
    final: str | None  # where the metrics that wait for no more labels end
    range: Stretch
    covered: Stretch
    where: Where
    by: tuple[str, ...]
    firing: list[Record]  # the incidents that are open now, whatever the range
    incidents: list[Record]  # those of the range
    reports: dict[Any, Report]  # those read so far, which several cards share
    incident: Record | None = None
    alert: Record | None = None
    before: Stretch | None = None

    @property
    def is_provisional(self) -> bool:
        return self.choice.provisional and self.model.join is not None

    def read_report(self, where: Where, stretch: Stretch | None = None) -> Report:
        """Of what is `covered`, unless another stretch is given, and grouped as the slices are."""
        stretch, asked = stretch or self.covered, _as_query(self.model.by, where)
        if (key := (stretch, frozenset(where.items()))) not in self.reports:
            by = () if isinstance(asked, str) or self.by == self.model.by else self.by
            is_pending = self.is_provisional and self._reaches_pending(stretch.end)
            self.reports[key] = self.monitor.report(
                self.model.name, *stretch, asked, by=by, provisional=is_pending
            )
        return self.reports[key]

    def _reaches_pending(self, end: Any) -> bool:
        """The newest final window may have been released only in part."""
        return end is None or self.final is None or instant(end) >= instant(self.final)

    def read_series(self, where: Where, stretch: Stretch | None = None) -> Record:
        asked = self.model.name, *(stretch or self.range), _as_query(self.model.by, where)
        return self.monitor.series(*asked, provisional=self.is_provisional)

    def read_arrivals(self, where: Where) -> Record:
        return self.monitor.arrivals(self.model.name, *self.range, _as_query(self.model.by, where))

    def list_related(self) -> list[Record]:
        """The range's incidents that could touch the chosen events."""
        return [
            each
            for each in self.incidents
            if any(overlaps(self.where, cause) for cause in each["cause"] or [{}])
        ]

    def is_alarming(self, record: Record) -> bool:
        """Whether an alert or an incident of the range makes things red."""
        if self.incident:
            return record.get("incident", record["id"]) == self.incident["id"]
        (start, end), until = self.range, record["until"]
        if self.choice.is_past or self.choice.is_paused:
            edge = start if self.choice.is_past else end
            has_ended = until and edge is not None and instant(until) <= instant(edge)
            return instant(record["since"]) < instant(end) and not has_ended
        return until is None

    def list_alarms(self) -> list[tuple[Where, Record]]:
        """The alerts that make things red, each with the values of its slice."""
        every = (alert for each in self.incidents for alert in each["alerts"])
        alarms = (each for each in every if self.is_alarming(each) and not is_problem(each))
        return [(locate(self.model.by, each), each) for each in alarms]

    def list_causes(self) -> list[Where]:
        alarming = filter(self.is_alarming, self.list_related())
        return [as_text(cause) for each in alarming for cause in each["cause"]]


def as_text(where: Record) -> Where:
    return {field: key_name(value) for field, value in where.items()}


def as_conditions(where: Where) -> list[str]:
    """As the address has them."""
    return [field_key(field, value) for field, value in where.items()]


def name_events(where: Where) -> str:
    return ", ".join(text.label(each) for each in as_conditions(where)) or ALL_EVENTS


def locate(fields: Sequence[str], alert: Record) -> Where:
    """The values of an alert's slice. One from under other slice fields has none."""
    key = alert["key"]
    if alert["overall"] or not fields:
        return {}
    if isinstance(key, list):
        return as_text(field_values(fields, tuple(key))) if len(fields) > 1 else {}
    if len(fields) == 1 or key == _OTHER:
        return dict.fromkeys(fields, str(alert["slice"]))
    return field_values(fields, key)


def find_opener(incident: Record) -> Record:
    """The alert that an incident's message quotes, or else its first."""
    alerts = incident["alerts"]
    return next((each for each in alerts if each["message"] in incident["message"]), alerts[0])


def is_overflow(fields: Sequence[str], where: Where) -> bool:
    """One of several fields may have a value of that name."""
    return bool(where) and where == dict.fromkeys(fields, _OTHER)


def _as_query(fields: Sequence[str], where: Where) -> Any:
    """A slice that has a name is read far sooner by it."""
    if is_overflow(fields, where) or (where and len(fields) == 1):
        return next(iter(where.values()))
    return where or None


def look_up(monitor: Monitor, choice: Choice) -> Scope:
    model, stretch = monitor.model(choice.model), Stretch(choice.start, choice.end)
    firing = monitor.incidents(model.name, firing=True)
    incidents = _list_incidents(monitor, model.name, stretch)
    where = _read_filters(monitor, model, choice)
    about = next(each for each in monitor.models() if each["name"] == model.name)
    history = Stretch(about["start"], about["end"])
    if choice.provisional and (join := about["join"]):
        history = Stretch(
            history.start or join["arrivals_start"], join["arrivals_end"] or history.end
        )
    times = history, about["end"], stretch, stretch
    scope = Scope(monitor, model, choice, *times, where, (), [*firing], incidents, {})
    if choice.incident is not None:
        scope = _open_incident(scope)
    return scope._replace(by=choose_fields(model.by, choice.by, None) or _choose_grouping(scope))


def _list_incidents(monitor: Monitor, model: str, stretch: Stretch) -> list[Record]:
    """Alerts that resolved under version 0.1.0 have no incident, so each stands for one."""
    fields, alerts = monitor.model(model).by, monitor.alerts(model, *stretch)
    return [
        *monitor.incidents(model, *stretch),
        *(
            each | {"id": None, "cause": [locate(fields, each)], "alerts": [each]}
            for each in alerts
            if each["incident"] is None
        ),
    ]


def _read_filters(monitor: Monitor, model: Model, choice: Choice) -> Where:
    if (chosen := choose_slice(model.by, choice.slice)) is None:
        return {}
    if chosen.where:
        return dict(chosen.where)
    if len(model.by) == 1 or chosen.name == _OTHER:
        return dict.fromkeys(model.by, chosen.name)
    values = chosen.name.split(" / ", len(model.by) - 1)
    if " / " in values[-1]:  # only the keys can tell which value has it
        keys = monitor.state(model.name, choice.start, choice.end).slices()
        values = next((key for key in keys if key_name(key) == chosen.name), values)
    return as_text(dict(zip(model.by, values, strict=True)))


def _choose_grouping(scope: Scope) -> tuple[str, ...]:
    """The field of a cause, so that it shows among its peers, or else the next to drill into."""
    blamed = [field for cause in scope.list_causes() for field in cause]
    own = [*scope.where][-1:]
    free = [field for field in (*blamed, *scope.model.by) if field not in scope.where]
    ranked = [*own, *free] if scope.incident else [*free, *own]
    return tuple([field for field in ranked if field in scope.model.by][:1])


def _open_incident(scope: Scope) -> Scope:
    monitor, model, choice = scope.monitor, scope.model.name, scope.choice
    near = _find(choice.incident, [*scope.firing, *scope.incidents])
    if not (incident := near or _find(choice.incident, monitor.incidents(model, limit=-1))):
        raise UnknownNameError(f"{model} has no incident {choice.incident}.")
    alert = _find(choice.alert, incident["alerts"])
    scope = scope._replace(incident=incident, alert=alert)
    first = alert or find_opener(incident)
    if is_problem(first):  # its times are the wall clock's, and not those of any events
        return scope
    step, onset = _find_step(scope, first), instant(incident["since"])
    start, end = onset, instant(first["since"]) + step
    length = max(BASELINE * (end - start), MIN_BASELINE * step)  # as its diagnosis took
    if alert or first["message"] in incident["message"]:
        start, length = _find_first_window(scope, first, step), MIN_SHOWN * step
    onset = min(onset, start)
    baseline = min(max(onset - length, instant(scope.history.start or 0)), onset - step)
    lead, last = onset - MIN_SHOWN * step, choice.end
    if choice.start is not None and instant(choice.start) < onset:
        lead = instant(choice.start)
    if incident["until"] and not choice.is_past:  # or an old one would be a sliver of the charts
        last = as_datetime(max(instant(incident["until"]), end) + (onset - lead) // 2)
    stretch = Stretch(as_datetime(lead), last)
    # A version is set against another at the same time, and not against its own past.
    is_change = not first["rule"].endswith("between versions")
    return scope._replace(
        range=stretch,
        covered=_as_stretch(start, end),
        before=_as_stretch(baseline, onset) if is_change else None,
        incidents=_list_incidents(monitor, model, stretch),
    )


def _as_stretch(start: int, end: int) -> Stretch:
    return Stretch(as_datetime(start), as_datetime(end))


def _find(number: int | None, records: Sequence[Record]) -> Record | None:
    return next((each for each in records if each["id"] == number), None)


def _find_step(scope: Scope, alert: Record) -> int:
    """The length of the windows that an alert's rule judges. A provisional one's are longer."""
    window, since = duration(scope.model.window), instant(alert["since"])
    if not alert["rule"].startswith(PROVISIONAL):
        return window
    return duration(scope.read_series({}, _as_stretch(since, since + window))["step"])


def _find_first_window(scope: Scope, alert: Record, step: int) -> int:
    """Where the events that an alert judged begin. It says only how many they were."""
    start, events = instant(alert["since"]), 0
    if alert["figure"] == "count":
        return start
    stretch = _as_stretch(start - (POINTS - 1) * step, start + step)
    for point in reversed(scope.read_series(locate(scope.model.by, alert), stretch)["points"]):
        start, events = instant(point["start"]), events + point["count"]
        if events >= alert["events"]:
            break
    return start
