"""The headline metrics, and the line that says which events they cover."""

from __future__ import annotations

import math
from typing import Any

from ...core.report import Report
from ...render import text
from ...streams.times import duration, format_duration, instant
from .scope import Record, Scope, find_opener, name_events
from .times import format_stretch

MAX_PAIRED = 3  # tiles of metrics, where each has a before and an after


def is_maturing(report: Report) -> bool:
    """Then an interval is for the final value of these same events, and so is far narrower."""
    return bool(report.details.get("maturity", 1.0) != 1.0)


def word_coverage(scope: Scope, report: Report) -> str:
    stretch = format_stretch(report.details["start"], report.details["end"])
    if scope.before:
        stretch = f"before: {format_stretch(*scope.before)} · after: {stretch}"
    parts = [name_events(scope.where), stretch]
    if is_maturing(report):
        maturity = report.details["maturity"]
        known = "maturity unknown" if math.isnan(maturity) else f"{min(maturity, 0.99):.0%} mature"
        parts.append(f"provisional, {known}")
    return " · ".join(parts)


def list_tiles(scope: Scope, report: Report, before: Report | None) -> list[dict[str, Any]]:
    """Each has a reading or, with an incident open, one from before and one from after."""
    alarms = {each["figure"]: each for where, each in scope.list_alarms() if where == scope.where}
    names = report.headline[: text.MAX_TILES] or list(report.figures)[:MAX_PAIRED]
    if scope.incident and before:
        own = scope.alert or find_opener(scope.incident)
        alarms[blamed := own["figure"]] = own
        names = [*dict.fromkeys([blamed] * (blamed in report.figures) + names)][:MAX_PAIRED]
    sides = [before, report] if before else [report]
    tiles = [
        {
            "title": text.metric_title(report, name),
            "firing": name in alarms,
            "alarm": name in alarms and not before and _word_alarm(alarms[name]),
            "readings": [_read(side, name) for side in sides],
        }
        for name in names
    ]
    return [*tiles, _count_events(scope, sides) | {"firing": "count" in alarms}]


def _read(report: Report, name: str) -> tuple[str, str]:
    interval = text.span(report.intervals.get(name, (math.nan, math.nan)))
    lead = "final " if interval and is_maturing(report) else ""
    return text.number(report.figures.get(name, math.nan)), lead + interval


def _word_alarm(alert: Record) -> str:
    """A long range dilutes a fault, so the tile also has the value that raised the alert."""
    return f"Alerted at {text.cell(alert['value'])}"


def _count_events(scope: Scope, sides: list[Report]) -> dict[str, Any]:
    """Before and after differ in length, so only their rates compare."""
    if len(sides) == 1:
        rate = sides[0].figures.get("actual_rate", math.nan)
        share = "" if math.isnan(rate) else f"{100 * rate:.3g}% positive"
        return {"title": "Events", "readings": [(f"{sides[0].state.count:,}", share)]}
    window, readings = duration(scope.model.window), []
    for side in sides:
        count, length = (
            side.state.count,
            instant(side.details["end"]) - instant(side.details["start"]),
        )
        readings.append((f"{count * window / length:,.0f}", f"{count:,} in all"))
    return {"title": f"Events per {format_duration(window)}", "readings": readings}
