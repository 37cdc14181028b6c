"""Problems: alerts about the monitor's own sight, which fire and resolve with their symptoms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from ..alerts import Alert
from ..alerts.metrics import LABEL_FREE
from ..streams.times import as_datetime, duration, instant
from . import notices, store
from .clocks import wall_time
from .config import Model
from .incidents import PROBLEM_FIGURES
from .store import Database
from .symptoms import STOPPED, Health, Observer, Symptom, pace

FIGURE = "monitor"  # of a problem's alert, whose `rule` is its symptom's name
STORE_CALM = duration("1m")  # without a failure, after which the store's problem resolves
CALM_PACES = 10  # for which a problem that came back so soon must stay away before it resolves
LABELLED = "labelled "  # begins the title of a rule on the volume of labelled events
_KEY = "problems"  # in the table `saved`
_STORE = "failing store"
_WITHOUT_LABELS = (FIGURE, "psi", "skipped_share", *LABEL_FREE)
_BOTH_FEEDS = "Labels or predictions are missing: check both feeds. "
_LABELS_FIRST = "Labels may be missing: first check that every producer of labels is delivering. "


class _Memory(msgspec.Struct):
    observer: Observer = msgspec.field(default_factory=Observer)
    resolved: dict[str, int] = {}  # when each lately resolved, or was last seen if it came back


class StoreAlarm:
    """Tells the webhooks of the one problem that the store cannot hold: its own failure."""

    def __init__(self) -> None:
        self._failure: tuple[str, int] | None = None  # the newest one's cause and time
        self.told: dict[str, list[dict[str, Any]]] = {}  # by URL: the alert, while it fires

    def note_failure(self, cause: str) -> None:
        self._failure = cause, wall_time()

    def unsent(self, url: str) -> list[dict[str, Any]]:
        if self._failure is None:
            return []
        (cause, time), now = self._failure, wall_time()
        is_failing = now - time < STORE_CALM
        told = next(iter(self.told.get(url, ())), None)
        if is_failing == bool(told):
            return []
        alert = _resolve(told, "has ended", now) if told else _alert(Symptom(_STORE, cause), time)
        return [{"id": None, "model": "(all models)"} | notices.described(alert)]

    def mark_sent(self, url: str, sent: Sequence[Mapping[str, Any]]) -> bool:
        """Returns whether these were what `unsent` gave."""
        if is_own := bool(sent) and sent[0]["id"] is None:
            self.told[url] = [dict(each) for each in sent if each["status"] == "firing"]
        return is_own


def is_problem(alert: Mapping[str, Any]) -> bool:
    """Whether a stored alert is about the monitor, and not about the model."""
    return alert["figure"] in PROBLEM_FIGURES


def firing(db: Database, model: int) -> list[dict[str, Any]]:
    """The problems of a model, oldest first."""
    # Only overall alerts are read: thousands may be firing in slices.
    query = (
        "select json_group_array(json(cast(fired as text))) from alerts indexed by alerts_firing "
        "where model = ? and until is null and identity like '%, True, None)'"
    )
    alerts = filter(is_problem, msgspec.json.decode(store.one(db, query, model)))
    return sorted(alerts, key=lambda alert: instant(alert["since"]))


def review(db: Database, number: int, model: Model, health: Health) -> list[Alert]:
    """Fire and resolve a model's problems by its health. The caller publishes the result."""
    now, calm = wall_time(), CALM_PACES * pace(model)
    saved = store.load(db, number, _KEY)
    memory = _decode(saved)
    health = {**health, "misread": partial(health["misread"], db)}
    symptoms = {each.name: each for each in memory.observer.examine(model, health, now)}
    active, news = _active(db, number), []
    for name, symptom in symptoms.items():
        if not symptom.is_mild:
            news += _fire(db, number, symptom, active.get(name), now)
        if name in memory.resolved and (name in active or not symptom.is_mild):
            memory.resolved[name] = now
    memory.resolved = {name: at for name, at in memory.resolved.items() if abs(now - at) < calm}
    for name in sorted(active.keys() - symptoms.keys() - memory.resolved.keys()):
        memory.resolved[name] = now
        news.append(_resolve(active[name], "has ended", now))
    if (changed := msgspec.json.encode(memory)) != saved:
        store.save(db, number, _KEY, changed)
    return news


def read_misreading(db: Database, number: int) -> str | None:
    """How the events may be misread, as `review` last found."""
    return _decode(store.load(db, number, _KEY)).observer.misread[2]


def report_stop(db: Database, name: str, reason: str, has_outbox: bool) -> None:
    """Say that a model does not run, and publish that. Its next `review` resolves this."""
    db.execute("insert or ignore into models (name) values (?)", (name,))
    number = store.one(db, "select id from models where name = ?", name)
    if STOPPED in _decode(store.load(db, number, _KEY)).observer.accepted:
        return
    stop = Symptom(STOPPED, reason)
    news = _fire(db, number, stop, _active(db, number).get(STOPPED), wall_time())
    notices.publish(db, number, news, has_outbox)


def accept(db: Database, number: int, fired: Mapping[str, Any]) -> list[Alert]:
    """Resolve a problem, which then stays quiet until it has ended or grown."""
    if fired["figure"] != FIGURE or _active(db, number).get(fired["rule"]) != fired:
        return []
    memory = _decode(store.load(db, number, _KEY))
    memory.observer.accepted[fired["rule"]] = fired["value"]
    memory.resolved.pop(fired["rule"], None)
    store.save(db, number, _KEY, msgspec.json.encode(memory))
    return [_resolve(fired, "was accepted", wall_time())]


def point_at_labels(
    db: Database, number: int, model: Model, news: Sequence[Alert], active: Sequence[Alert]
) -> list[Alert]:
    """A join's new alerts, of which those that a lack of labels would explain say that first."""
    if model.join is None or not news:
        return list(news)
    is_unknown = model.join.on_timeout == "unknown"
    has_problem = any("labels" in each["rule"] for each in firing(db, number))
    drifted = {(each.overall, each.key) for each in active if each.figure == "psi"}
    # Too few positives for scores that have not moved is what absent labels look like.
    short = {
        (each.overall, each.key)
        for each in active
        if each.figure == "calibration_ratio" and each.value > each.expected and not is_unknown
    } - drifted

    def lead(alert: Alert) -> str:
        if alert.status != "firing" or alert.figure in _WITHOUT_LABELS:
            return ""
        if alert.figure == "label_lag":
            return "Check the producers of labels. "
        if alert.figure == "count":
            return _BOTH_FEEDS * alert.rule.startswith(LABELLED)
        is_suspect = has_problem or (alert.overall, alert.key) in short
        return _LABELS_FIRST * is_suspect

    return [replace(alert, message=lead(alert) + alert.message) for alert in news]


def find_advice(alert: Alert) -> str:
    """What `point_at_labels` put before the message of an alert about the model or its traffic."""
    return next((x for x in (_LABELS_FIRST, _BOTH_FEEDS) if alert.message.startswith(x)), "")


def _decode(saved: bytes | None) -> _Memory:
    return _Memory() if saved is None else msgspec.json.decode(saved, type=_Memory)


def _active(db: Database, number: int) -> dict[str, dict[str, Any]]:
    return {each["rule"]: each for each in firing(db, number) if each["figure"] == FIGURE}


def _fire(
    db: Database, number: int, symptom: Symptom, active: Mapping[str, Any] | None, now: int
) -> list[Alert]:
    """One that is firing already is only brought up to date, which tells nobody."""
    alert = _alert(symptom, instant(active["since"]) if active else now)
    if active and (active["message"], active["value"]) != (alert.message, alert.value):
        notices.revise_alert(db, number, alert)
    return [] if active else [alert]


def _alert(symptom: Symptom, since: int) -> Alert:
    name, message, value, limit, events, _ = symptom
    time = as_datetime(since)
    return Alert("firing", name, FIGURE, True, None, value, limit, events, message, time, time)


def _resolve(fired: Mapping[str, Any], outcome: str, now: int) -> Alert:
    name, times = fired["rule"], (as_datetime(now), as_datetime(instant(fired["since"])))
    message = f"The problem '{name}' {outcome}."
    return Alert("resolved", name, FIGURE, True, None, 0.0, fired["expected"], 0, message, *times)
