"""One description of what the reader is looking at, from which every card follows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...alerts.explanation import overlaps
from ...render import text
from ...streams.slice_keys import Overflow, field_key, key_name
from ...streams.times import as_datetime, duration, instant
from ..config import Model
from ..diagnosis import BASELINE, MIN_BASELINE, MIN_SHOWN
from ..engine import Monitor
from ..errors import UnknownNameError
from ..problems import is_problem
from ..queries import POINTS
from ..slice_choice import choose_fields, choose_slice

Record = Mapping[str, Any]
Where = dict[str, str]  # slice fields, and their values as text

ALL_EVENTS = "All events"
_OTHER = str(Overflow.KEY)


class Choice(NamedTuple):
    """What the address asks for. `figure` is that of the one chart that the reader chooses."""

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

    model: Model
    choice: Choice
    history: Stretch  # all that is kept
    range: Stretch
    covered: Stretch
    where: Where
    by: tuple[str, ...]
    firing: list[Record]  # the incidents that are open now, whatever the range
    incidents: list[Record]  # those of the range
    incident: Record | None = None
    alert: Record | None = None
    before: Stretch | None = None

    def ask(self, where: Where) -> Any:
        return _as_query(self.model.by, where)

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
        return as_text(dict(zip(fields, key, strict=True))) if len(key) == len(fields) else {}
    if len(fields) == 1 or key == _OTHER:
        return dict.fromkeys(fields, str(alert["slice"]))
    field, _, value = alert["slice"].partition("=")
    return {field: value} if field in fields else {}


def is_overflow(where: Where) -> bool:
    return set(where.values()) == {_OTHER}


def _as_query(fields: Sequence[str], where: Where) -> Any:
    """A slice that has a name is read far sooner by it."""
    if is_overflow(where) or (where and len(fields) == 1):
        return next(iter(where.values()))
    return where or None


def look_up(monitor: Monitor, choice: Choice) -> Scope:
    model, stretch = monitor.model(choice.model), Stretch(choice.start, choice.end)
    firing = monitor.incidents(model.name, firing=True)
    incidents = _list_incidents(monitor, model.name, stretch)
    where = _read_filters(monitor, model, choice)
    about = next(each for each in monitor.models() if each["name"] == model.name)
    history = Stretch(about["start"], about["end"])
    scope = Scope(model, choice, history, stretch, stretch, where, (), [*firing], incidents)
    if choice.incident is not None:
        scope = _open_incident(monitor, scope)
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


def _open_incident(monitor: Monitor, scope: Scope) -> Scope:
    model, choice, window = scope.model.name, scope.choice, duration(scope.model.window)
    near = _find(choice.incident, [*scope.firing, *scope.incidents])
    if not (incident := near or _find(choice.incident, monitor.incidents(model, limit=-1))):
        raise UnknownNameError(f"{model} has no incident {choice.incident}.")
    alert = _find(choice.alert, incident["alerts"])
    scope = scope._replace(incident=incident, alert=alert)
    first = alert or incident["alerts"][0]
    if is_problem(first):  # its times are the wall clock's, and not those of any events
        return scope
    start, end = instant(incident["since"]), instant(first["since"]) + window
    is_alerts_own = alert or incident["message"].startswith(first["message"])
    if is_alerts_own:
        start = _find_first_window(monitor, scope.model, first)
    since = min(instant(incident["since"]), start)
    lead = since - MIN_SHOWN * window
    if choice.start is not None and instant(choice.start) < since:
        lead = instant(choice.start)
    baseline = (
        lead if is_alerts_own else since - max(BASELINE * (end - since), MIN_BASELINE * window)
    )
    baseline = min(max(baseline, instant(scope.history.start or 0)), since - window)
    last = choice.end
    if incident["until"] and not choice.is_past:  # or an old one would be a sliver of the charts
        last = as_datetime(max(instant(incident["until"]), end) + (since - lead) // 2)
    stretch = Stretch(as_datetime(lead), last)
    # A version is set against another at the same time, and not against its own past.
    is_change = not first["rule"].endswith("between versions")
    return scope._replace(
        range=stretch,
        covered=Stretch(as_datetime(start), as_datetime(end)),
        before=Stretch(as_datetime(baseline), as_datetime(since)) if is_change else None,
        incidents=_list_incidents(monitor, model, stretch),
    )


def _find(number: int | None, records: Sequence[Record]) -> Record | None:
    return next((each for each in records if each["id"] == number), None)


def _find_first_window(monitor: Monitor, model: Model, alert: Record) -> int:
    """Where the events that an alert judged begin. It says only how many they were."""
    start, asked = instant(alert["since"]), _as_query(model.by, locate(model.by, alert))
    window, events = duration(model.window), 0
    stretch = as_datetime(start - (POINTS - 1) * window), as_datetime(start + window)
    points = (
        [] if alert["figure"] == "count" else monitor.series(model.name, *stretch, asked)["points"]
    )
    for point in reversed(points):
        start, events = instant(point["start"]), events + point["count"]
        if events >= alert["events"]:
            break
    return start
