"""Incidents as the dashboard lists them, each with the address that opens it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from ...render import text
from ..join_judging import PROVISIONAL
from ..problems import is_problem
from .scope import Record, Scope, as_conditions, find_opener, locate
from .times import format_stretch, moment

MAX_ALERTS = 50  # that an open incident lists


def is_of_feed(incident: Record) -> bool:
    return is_problem(incident["alerts"][0])


def list_incidents(scope: Scope, incidents: Sequence[Record]) -> list[dict[str, Any]]:
    return [_describe(each) | _choose_link(scope, each) for each in incidents]


def list_resolved(scope: Scope) -> list[dict[str, Any]]:
    """A problem with the feed has no slice, so a filter leaves it out."""
    ended = (each for each in scope.list_related() if each["until"])
    return list_incidents(scope, [x for x in ended if not (scope.where and is_of_feed(x))])


def describe_open(scope: Scope) -> dict[str, Any] | None:
    """The incident that the reader has opened, with its alerts."""
    if (incident := scope.incident) is None:
        return None
    [row], alerts = list_incidents(scope, [incident]), incident["alerts"]
    rows = [
        _describe(each) | {"href": _link_alert(scope, each), "chosen": each is scope.alert}
        for each in ([] if is_of_feed(incident) else alerts[:MAX_ALERTS])
    ]
    count = "1 alert" if len(alerts) == 1 else f"{len(alerts):,} alerts"
    is_early = (scope.alert or find_opener(incident))["rule"].startswith(PROVISIONAL)
    return row | {
        "remark": "The metrics below also count the labels that came later." * is_early,
        "alerts": rows,
        "count": count + f", the first {MAX_ALERTS} listed" * (len(alerts) > MAX_ALERTS),
        "chosen": scope.alert and text.printable(scope.alert["message"]),
        "throughout": None
        if is_of_feed(incident)
        else {"start": incident["since"], "end": incident["until"]},
    }


def _describe(record: Record) -> dict[str, Any]:
    """An incident or an alert."""
    status, since, until = _word_status(record), record["since"], record["until"]
    return {
        "id": record["id"],
        "status": status,
        "time": format_stretch(since, until) if until else moment(since),
        "message": text.printable(record["message"]),
        "resolution": text.printable(record["resolution"]) if status == "Recovered" else None,
    }


def _word_status(record: Record) -> str:
    """Only the words of a resolution tell how an alert ended."""
    if record["until"] is None:
        return "Firing"
    last = max(record.get("alerts", [record]), key=lambda each: each["until"] or "")
    said = last["resolution"] or "Withdrawn"
    if said.startswith("Accepted") or said.endswith("was accepted."):
        return "Accepted"
    return "Withdrawn" if said.startswith("Withdrawn") else "Recovered"


def _choose_link(scope: Scope, incident: Record) -> dict[str, Any]:
    first = incident["alerts"][0]
    if is_of_feed(incident):
        is_rejection = first["rule"].startswith("rejected")
        href, words = ("#rejected", "events") if is_rejection else ("#feed", "feed")
        return {"href": href, "action": f"See {words}", "is_of_feed": True}
    href = _link_alert(scope, first) if incident["id"] is None else incident["link"]
    return {"href": href, "action": "Open", "is_of_feed": False}


def _link_alert(scope: Scope, alert: Record) -> str:
    query = {
        "model": scope.model.name,
        "where": as_conditions(locate(scope.model.by, alert)),
        "figure": alert["figure"],
    }
    if alert["incident"] is None:
        query |= {"start": alert["since"], "end": alert["until"] or []}
    else:
        query |= {"incident": alert["incident"], "alert": alert["id"]}
    return f"?{urlencode(query, doseq=True)}"
