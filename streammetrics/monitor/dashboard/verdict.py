"""The dashboard's first line: whether the model is healthy now, since when not, and where."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...render import text
from ...streams.join_report import format_delay
from ...streams.times import SECOND, as_datetime, duration, instant
from ..clocks import wall_time
from ..config import Model

Record = Mapping[str, Any]

MAX_PLACES = 3  # named in the headline
_SILENCE = duration("2m")  # or three windows, if that is longer


def moment(time: str) -> str:
    """To the second, in UTC. Today's date is left out."""
    when = as_datetime(instant(time))
    is_today = when.date() == as_datetime(wall_time()).date()
    return f"{when:%H:%M:%S}" if is_today else when.replace(tzinfo=None).isoformat(" ", "seconds")


def ago(time: str | None) -> str:
    if time is None:
        return "never"
    seconds = round((wall_time() - instant(time)) / SECOND)
    return "just now" if seconds < 2 else f"{format_delay(seconds, '.0f')} ago"


def alert_rows(alerts: Sequence[Record]) -> list[dict[str, Any]]:
    return [
        {
            "id": alert["id"],
            "slice": alert["slice"],
            "place": _place(alert),
            "message": text.printable(alert["message"]),
            "since": moment(alert["since"]),
            "until": alert["until"] and moment(alert["until"]),
        }
        for alert in alerts
    ]


def _place(alert: Record) -> str:
    return "overall" if alert["slice"] is None else text.shortened(text.label(alert["slice"]), 40)


def verdict(
    model: Model, health: Record, problems: Sequence[str], firing: Sequence[Record]
) -> dict[str, Any]:
    """`health` is the model's own. The level is "good" only once rules have judged something."""
    warnings = [*problems, *_warnings(model, health)]
    if firing:
        level, title, detail = "bad", *_trouble(model, health["firing"], firing)
    elif warnings:
        level, title, detail = "warning", "The feed needs attention", "No alert is firing."
    elif not health["counted"]:
        level, title, detail = "idle", "Waiting for events", ""
    elif not health["rules"]:
        level, title, detail = "idle", "No alert rules are set", "Nothing is judging this model."
    elif not health["closed_until"]:
        level, title, detail = "idle", "Nothing judged yet", "Rules wait for a window to close."
    else:
        level, title = "good", "No alerts are firing"
        detail = f"Windows are judged up to {moment(health['closed_until'])} UTC."
    return {"level": level, "title": title, "detail": detail, "warnings": warnings}


def _trouble(model: Model, count: int, firing: Sequence[Record]) -> tuple[str, str]:
    slices = list(dict.fromkeys(_place(each) for each in firing if each["slice"] is not None))
    places = ["overall"] * any(each["slice"] is None for each in firing)
    if slices:
        more = len(slices) - MAX_PLACES
        named = ", ".join(slices[:MAX_PLACES]) + f" and {more:,} more" * (more > 0)
        places.append(f"in {' / '.join(model.by)} {named}")
    first = min((each["since"] for each in firing), key=instant)
    alerts = "1 alert is" if count == 1 else f"{count:,} alerts are"
    return f"{alerts} firing {' and '.join(places)}", f"Since {moment(first)} UTC, {ago(first)}."


def _warnings(model: Model, health: Record) -> Iterator[str]:
    arrivals = [health["feeds"][0]["last_event"], *(s["last_seen"] for s in health["senders"])]
    last = max(filter(None, arrivals), key=instant, default=None)
    if last and wall_time() - instant(last) > max(_SILENCE, 3 * duration(model.window)):
        yield f"The last event arrived {ago(last)}."
    yield from (feed["last_gap"] for feed in health["feeds"] if feed["last_gap"])
