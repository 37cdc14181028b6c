"""The dashboard's first line: whether the model is healthy now, since when not, and where."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...alerts.states import class_counts
from ...formulas.intervals import MIN_CLASS_COUNT
from ...render import text
from ...streams.times import instant
from ..engine import Monitor
from .incidents import is_of_feed
from .scope import Record, as_text, name_events
from .times import ago, moment

MAX_PLACES = 2  # named in the headline


def verdict(
    monitor: Monitor, health: Record, problems: Sequence[str], firing: Sequence[Record]
) -> dict[str, Any]:
    """`health` is the model's own, `problems` are the service's, and `firing` are incidents.

    The level is "good" only once rules have judged something, and while nothing hinders them.
    """
    early = health["join"]["provisional"] if health["join"] else {}
    if of_model := [each for each in firing if not is_of_feed(each)]:
        level, title, detail = "bad", _name_trouble(of_model), _since(of_model)
        title += ", and the feed has a problem" * (len(of_model) < len(firing))
    elif firing:
        level, title, detail = "warning", "The monitor cannot see all events", _since(firing)
    elif problems:
        level, title, detail = "warning", "The monitor needs attention", "No alert is firing."
    elif early.get("status", "judging") != "judging" and health["received"]:
        level, title, detail = "idle", "Labels are not judged yet", early["message"]
    elif early.get("judged_until") and health["received"]:
        level, title = "good", "No alerts are firing"
        arrived, labelled = moment(early["arrivals_judged_until"]), moment(early["judged_until"])
        detail = f"Arrivals are judged up to {arrived} UTC, and early labels up to {labelled}."
    elif not health["counted"]:
        level, title, detail = "idle", "Waiting for events", ""
    elif not health["rules"]:
        level, title, detail = "idle", "No alert rules are set", "Nothing is judging this model."
    elif not health["has_judged"]:
        level, title, detail = "idle", "Nothing judged yet", "Rules wait for a window to close."
    elif min(class_counts(monitor.total(health["name"]))) < MIN_CLASS_COUNT:
        level, title, detail = "idle", "Nothing judged yet", "Rules wait for more events."
    else:
        level, title = "good", "No alerts are firing"
        detail = f"Windows are judged up to {moment(health['closed_until'])} UTC."
    return {"level": level, "title": title, "detail": detail, "warnings": list(problems)}


def _name_trouble(firing: Sequence[Record]) -> str:
    causes = (name_events(as_text(cause)) for each in firing for cause in each["cause"])
    names = [text.shortened(name, 60) for name in dict.fromkeys(causes)]
    places = ["overall"] * any(not each["cause"] for each in firing)
    if names:
        more = len(names) - MAX_PLACES
        places.append(f"in {'; '.join(names[:MAX_PLACES])}" + f" and {more:,} more" * (more > 0))
    count = "1 incident is" if len(firing) == 1 else f"{len(firing):,} incidents are"
    return f"{count} firing {' and '.join(places)}"


def _since(firing: Sequence[Record]) -> str:
    first = min((each["since"] for each in firing), key=instant)
    return f"Since {moment(first)} UTC, {ago(first)}."
