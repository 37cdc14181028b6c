"""Incidents in the form of Alertmanager's API, version 2."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from ..streams.slice_keys import key_name
from ..streams.times import duration, instant
from .clocks import shown, wall_time

RESEND_SECONDS = 60.0
LIFETIME = duration("10m")  # of a firing alert that is not sent again: longer than any backoff


def is_alertmanager(url: str) -> bool:
    return urlsplit(url).path.endswith("/api/v2/alerts")


def format_alert(notice: Mapping[str, Any], dashboard: str) -> dict[str, Any]:
    """Labels are an alert's identity, so they hold only what is fixed when an incident opens."""
    incident, now = notice.get("incident") or {}, wall_time()
    cause = [
        {field: key_name(x) for field, x in each.items()} for each in incident.get("cause", [])
    ]
    places = (", ".join(f"{field}={value}" for field, value in where.items()) for where in cause)
    labels = {
        "alertname": "StreammetricsIncident",
        "model": notice["model"],
        "rule": notice["rule"],
        "slice": " or ".join(places),
        "kind": incident.get("kind", ""),
        "incident": str(incident.get("id", "")),
    }
    for field, value in cause[0].items() if len(cause) == 1 else ():
        labels["slice_" + re.sub(r"\W", "_", field, flags=re.ASCII)] = value
    about = incident or notice
    return {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": {"summary": incident.get("resolution") or about["message"]},
        # Alertmanager goes by the wall clock, which the events' times may be far from.
        "startsAt": shown(min(instant(about["since"]), now)),
        "endsAt": shown(now + LIFETIME if notice["status"] == "firing" else now),
        "generatorURL": dashboard + incident.get("link", ""),
    }
