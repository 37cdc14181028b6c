"""The dashboard's first line: whether the model is healthy now, since when not, and where."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...render import text
from ...streams.join_report import format_delay
from ...streams.times import SECOND, as_datetime, instant
from ..clocks import wall_time
from ..config import Model
from ..problems import is_problem

Record = Mapping[str, Any]

MAX_PLACES = 3  # named in the headline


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
    """`health` is the model's own, and `problems` are the service's.

    The level is "good" only once rules have judged something, and while nothing hinders them.
    """
    blind = [each for each in firing if is_problem(each)]
    if of_model := [each for each in firing if not is_problem(each)]:
        level, title, detail = "bad", *_trouble(model, health["firing"] - len(blind), of_model)
    elif blind:
        level, title, detail = "warning", "The monitor cannot see all events", _since(blind)
    elif problems:
        level, title, detail = "warning", "The monitor needs attention", "No alert is firing."
    elif not health["counted"]:
        level, title, detail = "idle", "Waiting for events", ""
    elif not health["rules"]:
        level, title, detail = "idle", "No alert rules are set", "Nothing is judging this model."
    elif not health["has_judged"]:
        level, title, detail = "idle", "Nothing judged yet", "Rules wait for a window to close."
    else:
        level, title = "good", "No alerts are firing"
        detail = f"Windows are judged up to {moment(health['closed_until'])} UTC."
    return {"level": level, "title": title, "detail": detail, "warnings": list(problems)}


def _trouble(model: Model, count: int, firing: Sequence[Record]) -> tuple[str, str]:
    slices = list(dict.fromkeys(_place(each) for each in firing if each["slice"] is not None))
    places = ["overall"] * any(each["slice"] is None for each in firing)
    if slices:
        more = len(slices) - MAX_PLACES
        named = ", ".join(slices[:MAX_PLACES]) + f" and {more:,} more" * (more > 0)
        # With several fields, a slice's name may be FIELD=VALUE, which needs no heading.
        places.append(f"in {model.by[0]} {named}" if len(model.by) == 1 else f"in {named}")
    alerts = "1 alert is" if count == 1 else f"{count:,} alerts are"
    return f"{alerts} firing {' and '.join(places)}", _since(firing)


def _since(firing: Sequence[Record]) -> str:
    first = min((each["since"] for each in firing), key=instant)
    return f"Since {moment(first)} UTC, {ago(first)}."
