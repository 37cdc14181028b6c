"""Everything that the dashboard shows of one `Scope`, as plain data."""

from __future__ import annotations

import math
from typing import Any

from ...accumulators.comparison import name_models
from ...core.report import Report, jsonable
from ...render import text
from ...render.curves import models_of
from ...render.heat import MAX_WRITTEN
from ...render.specs import Spec, matrix_spec, score_specs
from ...streams.times import duration, format_duration, instant
from ..engine import Monitor
from . import incidents, tables
from .scope import (
    ALL_EVENTS,
    Choice,
    Record,
    Scope,
    Stretch,
    Where,
    as_conditions,
    is_overflow,
    look_up,
    name_events,
)
from .slices import list_slices
from .thresholds import choose_threshold, slider
from .timeline import time_charts
from .times import format_stretch, moment
from .verdict import verdict

RANGES = ("15m", "1h", "6h", "1d", "7d", "30d")
MAX_OVERLAID = 2  # slices that are drawn beside all events
_MIN_WINDOWS = 60  # in the range that the page opens on
_COMPARED = ("roc", "precision-recall", "calibration", "distribution")


def usual_range(window: Any) -> str:
    """The shortest range that has enough windows to show a trend.

    >>> usual_range("1m"), usual_range("1h")
    ('1h', '7d')
    """
    enough = _MIN_WINDOWS * duration(window)
    return next((each for each in RANGES if duration(each) >= enough), RANGES[-1])


def view(monitor: Monitor, health: Record, choice: Choice) -> dict[str, Any]:
    scope = look_up(monitor, choice)
    model, report = scope.model, _read_report(monitor, scope, scope.where)
    own = next(each for each in health["models"] if each["name"] == model.name)
    history = scope.history
    found = {
        "model": model.name,
        "description": model.description,
        "models": [_name_model(each) for each in health["models"]],
        "ranges": RANGES,
        "range": {
            "start": scope.range.start or history.start,
            "end": scope.range.end or history.end,
        },
        "stretch": format_stretch(*scope.range),
        "history": history.start and format_stretch(*history),
        "pause": _choose_pause(history, own["closed_until"]),
        "filters": _list_filters(scope),
        "verdict": verdict(monitor, own, _other_problems(health), scope.firing),
        "firing": incidents.list_incidents(scope, scope.firing),
        "resolved": incidents.list_resolved(scope),
        "incident": incidents.describe_open(scope),
        "received": own["received"],
        "counted": own["counted"],
        "count": report.state.count,
        "slices": list_slices(monitor, scope),
        "feeds": tables.feeds(model, own, health),
        "fields": tables.fields(model, own),
        "dead_letters": tables.dead_letters(monitor.dead_letters(model.name, tables.MAX_LETTERS)),
    }
    # An outage leaves an incident no events to cover, yet its charts show the most.
    if report.state.count or scope.before:
        found |= _show_metrics(monitor, scope, report)
    return jsonable(found)


def _read_report(monitor: Monitor, scope: Scope, where: Where) -> Report:
    """Grouped as the slices are, so that both are one reading where they can be."""
    asked, model = scope.ask(where), scope.model
    by = () if isinstance(asked, str) or scope.by == model.by else scope.by
    report = monitor.report(model.name, *scope.covered, asked, by=by)
    if model.versus and not model.accumulator:
        name_models(report, (next(iter(model.job.scores), "the champion"), model.versus))
    return report


def _show_metrics(monitor: Monitor, scope: Scope, report: Report) -> dict[str, Any]:
    name, choice = scope.model.name, scope.choice
    whole = _read_report(monitor, scope, {}) if scope.where and scope.model.version else report
    before = scope.before and monitor.total(name, *scope.before, scope.ask(scope.where))
    beside = None
    if before is not None and before.count:
        beside = {"Before": before, "After": report.state}
    elif scope.where:
        beside = {
            ALL_EVENTS: monitor.total(name, *scope.covered),
            _legend(scope.where): report.state,
        }
    series = {
        _legend(where): monitor.series(name, *scope.range, scope.ask(where))
        for where in _choose_lines(scope, whole)
    }
    threshold = choose_threshold(report, choice.threshold, choice.recall)
    is_hidden = "hidden_metrics" in report.details  # so no curve or threshold may show them
    is_drawn = report.state.count and not is_hidden
    verdicts = _list_verdicts(report, whole)
    found: dict[str, Any] = {
        "covers": _word_coverage(scope, report),
        "verdicts": verdicts[:MAX_OVERLAID],
        "comparisons": tables.comparisons(report, whole),
        "notes": [note for note in report.notes if not any(note in each for each in verdicts)]
        + _note_coarseness(scope, next(iter(series.values()))),
        "tiles": _tiles(scope, report, before),
        "timeline": time_charts(scope, report, series),
        "legend": list(series) if len(series) > 1 else [],
        "charts": _score_charts(report, beside, threshold) if is_drawn else [],
        "slider": slider(report, threshold) if is_drawn else None,
        "tables": tables.details(report),
    }
    if not found["slider"] and report.matrix is not None and report.matrix.labels:
        found["charts"].append(matrix_spec(report.matrix, MAX_WRITTEN))
        found["confusions"] = tables.mistakes(report.matrix)
    return found


def _name_model(health: Record) -> tuple[str, str]:
    name, problems = health["name"], len(health["problems"])
    return name, name + (
        " (firing)" if health["firing"] > problems else " (problem)" * bool(problems)
    )


def _choose_pause(history: Stretch, closed: str | None) -> str | None:
    """The newest window may yet grow, so a pause ends where the closed ones do."""
    if history.end and closed and instant(history.start) < instant(closed):
        return min(closed, history.end, key=instant)
    return history.end


def _list_filters(scope: Scope) -> list[dict[str, Any]]:
    """Each with the filters that are left without it."""
    where = scope.where
    if is_overflow(where):
        return [{"title": name_events(where), "where": []}]
    return [
        {
            "title": name_events({field: value}),
            "where": as_conditions({other: x for other, x in where.items() if other != field}),
        }
        for field, value in where.items()
    ]


def _word_coverage(scope: Scope, report: Report) -> str:
    stretch = format_stretch(report.details["start"], report.details["end"])
    if scope.before:
        stretch = f"before: {format_stretch(*scope.before)} · after: {stretch}"
    return f"{name_events(scope.where)} · {stretch}"


def _note_coarseness(scope: Scope, series: Record) -> list[str]:
    """Past the retention of windows, a range moves out to the edges of what is left."""
    start, window = scope.range.start, duration(scope.model.window)
    if start is None or not series["points"] or scope.range.end is None:
        return []
    if duration(series["step"]) <= max((instant(scope.range.end) - instant(start)) // 3, window):
        return []
    return [
        f"Windows of {format_duration(window)} are no longer kept for that time, so the range is "
        f"widened to whole steps of {series['step']}."
    ]


def _list_verdicts(report: Report, whole: Report) -> list[str]:
    """On a champion and its challenger, and on versions, newest first."""
    versions = whole.tables["versions"].rows if "versions" in whole.tables else []
    verdicts = [report.details.get("verdict"), *(row["verdict"] for row in versions)]
    return [each for each in verdicts if each]


def _other_problems(health: Record) -> list[str]:
    """Those of the service. A model's own are among its incidents."""
    own = {f"{m['name']}: {said}" for m in health["models"] for said in m["problems"].values()}
    return [each for each in health["problems"] if each not in own]


def _choose_lines(scope: Scope, whole: Report) -> list[Where]:
    """All events, and the chosen ones, or else the causes of trouble, or the newest versions."""
    causes = [each for each in scope.list_causes() if each and each.keys() <= {*scope.model.by}]
    lines = [scope.where] if scope.where else causes[:MAX_OVERLAID]
    if (field := scope.model.version) and "versions" in whole.tables:
        for row in whole.tables["versions"].rows[:1]:
            pair = [{field: row[side]} for side in ("name", "against")]
            if all(each in pair for each in lines):
                lines += [each for each in pair if each not in lines]
    return [{}, *lines]


def _legend(where: Where) -> str:
    return text.shortened(name_events(where), 60)


def _tiles(scope: Scope, report: Report, before: Any) -> list[dict[str, Any]]:
    """Each has a reading, or with an incident open, one from before and one from after."""
    alarms = {each["figure"]: each for where, each in scope.list_alarms() if where == scope.where}
    red = set(alarms)
    names = report.headline[: text.MAX_TILES] or list(report.figures)[:3]
    sides = [(report.figures, report.intervals, report.state.count)]
    if scope.incident and before is not None:
        sides.insert(0, (before.figures(), before.intervals(), before.count))
        blamed = (scope.alert or scope.incident["alerts"][0])["figure"]
        red.add(blamed)
        names = [*dict.fromkeys([blamed] * (blamed in report.figures) + names)][:3]
    hidden = report.details.get("hidden_metrics", ())
    tiles = [
        {
            "title": text.metric_title(report, name),
            "firing": name in red,
            "alarm": name in alarms and not scope.before and _word_alarm(alarms[name]),
            "readings": [
                (text.number(values[name]), text.span(intervals.get(name, (math.nan, math.nan))))
                for values, intervals, _ in sides
            ],
        }
        for name in names
        if name not in hidden
    ]
    if scope.before:  # the two differ in length, so only their rates compare
        window = duration(scope.model.window)
        lengths = (instant(end) - instant(start) for start, end in (scope.before, scope.covered))
        title = f"Events per {format_duration(window)}"
        readings = [
            (f"{count * window / length:,.0f}", f"{count:,} in all")
            for (*_, count), length in zip(sides, lengths, strict=True)
        ]
    else:
        rate = report.figures.get("actual_rate", math.nan)
        share = "" if math.isnan(rate) else f"{100 * rate:.3g}% positive"
        title, readings = "Events", [(f"{report.state.count:,}", share)]
    return [*tiles, {"title": title, "firing": "count" in red, "readings": readings}]


def _word_alarm(alert: Record) -> str:
    """A long range dilutes a fault, so the tile also has the value that raised the alert."""
    value = math.nan if alert["value"] is None else alert["value"]
    return f"Alert: {text.number(value)} at {moment(alert['since'])}"


def _score_charts(report: Report, beside: Record | None, threshold: float | None) -> list[Spec]:
    """They mark the slider's threshold. `beside` has other events, and then the report's own."""
    state = report.state
    if state.score_histogram() is None:
        return score_specs(models_of(report))
    is_moved = threshold is not None and state.is_retunable
    specs = score_specs({"": state.with_threshold(threshold) if is_moved else state})
    both = {spec["key"]: spec for spec in score_specs(beside)} if beside else {}
    for at, own in enumerate(specs):
        if own["key"] in _COMPARED and (spec := both.get(own["key"])):
            dots = [x | {"meta": {"colour": 1}} for x in own["data"] if x["mode"] == "markers"]
            specs[at] = spec | {"data": [*spec["data"], *dots]}
    return specs
