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
from ...streams.join_report import format_delay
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
from .tiles import list_tiles, word_coverage
from .timeline import time_charts
from .times import format_stretch
from .verdict import verdict

RANGES = ("15m", "1h", "6h", "1d", "7d", "30d")
MAX_OVERLAID = 2  # slices that are drawn beside all events
_MIN_WINDOWS = 60  # in the range that the page opens on
_MAX_LEGEND = 26  # characters of a name that fit in a curve's legend on a phone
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
    model, report = scope.model, scope.read_report(scope.where)
    own = next(each for each in health["models"] if each["name"] == model.name)
    history, join, closed = scope.history, own["join"], own["closed_until"]
    if scope.is_provisional and join:
        closed = join["provisional"]["arrivals_judged_until"]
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
        "pause": history.end and _choose_pause(history, closed).replace("+00:00", "Z"),
        "labels": join and _describe_labels(scope, join),
        "filters": _list_filters(scope),
        "verdict": verdict(monitor, own, _other_problems(health), scope.firing),
        "firing": incidents.list_incidents(scope, scope.firing),
        "resolved": incidents.list_resolved(scope),
        "incident": incidents.describe_open(scope),
        "received": own["received"],
        "counted": own["counted"],
        "count": report.state.count,
        "slices": list_slices(scope),
        "feeds": tables.feeds(model, own, health),
        "fields": tables.fields(model, own),
        "dead_letters": tables.dead_letters(monitor.dead_letters(model.name, tables.MAX_LETTERS)),
    }
    # An outage leaves an incident no events to cover, yet its charts show the most.
    has_arrivals = scope.is_provisional and scope.read_arrivals(scope.where)["points"]
    if report.state.count or scope.before or has_arrivals:
        found |= _show_metrics(scope, report)
    return jsonable(found)


def _show_metrics(scope: Scope, report: Report) -> dict[str, Any]:
    model, versions = scope.model, _compare_versions(scope)
    if model.versus and not model.accumulator:
        name_models(report, (next(iter(model.job.scores), "the champion"), model.versus))
    before = scope.before and scope.read_report(scope.where, scope.before)
    lines = {name_events(where): where for where in _choose_lines(scope, versions)}
    series = {name: scope.read_series(where) for name, where in lines.items()}
    arrivals = {name: scope.read_arrivals(where) for name, where in lines.items() if model.join}
    is_dotted = any(point.get("provisional") for point in series[ALL_EVENTS]["points"])
    verdicts = [
        *filter(None, [report.details.get("verdict"), *(row["verdict"] for row in versions)])
    ]
    notes = [note for note in report.notes if not any(note in each for each in verdicts)]
    return _show_scores(scope, report, before) | {
        "covers": word_coverage(scope, report),
        "verdicts": [] if before else verdicts[:MAX_OVERLAID],  # an open incident has the floor
        "comparisons": tables.comparisons(report, versions),
        "notes": notes + _note_coarseness(scope, series[ALL_EVENTS]),
        "tiles": list_tiles(scope, report, before),
        "timeline": time_charts(scope, report, series, arrivals),
        "legend": list(series) if len(series) > 1 or is_dotted else [],
        "is_dotted": is_dotted,
        "tables": tables.details(report),
    }


def _show_scores(scope: Scope, report: Report, before: Report | None) -> dict[str, Any]:
    """No curve or threshold may show a metric that blocked events or pending labels hide."""
    if not report.state.count or scope.monitor.hidden_metrics(scope.model.name):
        return {"charts": [], "slider": None}
    beside = None
    if before and before.state.count:
        beside = {"Before": before.state, "After": report.state}
    elif scope.where:
        name = text.shortened(name_events(scope.where), _MAX_LEGEND)
        beside = {ALL_EVENTS: scope.read_report({}).state, name: report.state}
    threshold = choose_threshold(report, scope.choice.threshold, scope.choice.recall)
    charts = _score_charts(report, beside, threshold)
    if math.isnan(report.details.get("maturity", 1.0)):
        return {"charts": [each for each in charts if each["key"] == "roc"], "slider": None}
    found: dict[str, Any] = {"charts": charts, "slider": slider(report, threshold)}
    if not found["slider"] and report.matrix is not None and report.matrix.labels:
        charts.append(matrix_spec(report.matrix, MAX_WRITTEN))
        found["confusions"] = tables.mistakes(report.matrix)
    return found


def _describe_labels(scope: Scope, join: Record) -> dict[str, Any]:
    """How long a join's labels take, and when its rules judge them."""
    half, most = (join["delays"][share] for share in ("p50", "p90"))
    words = join["provisional"]["message"]
    if half is not None:
        delays = f"within {format_delay(half, '.2g')}, and 90% within {format_delay(most, '.2g')}"
        words = f"Half of the labels come {delays}. {words}"
    return {"words": words, "provisional": scope.is_provisional}


def _name_model(health: Record) -> tuple[str, str]:
    name, problems = health["name"], len(health["problems"])
    return name, name + (
        " (firing)" if health["firing"] > problems else " (problem)" * bool(problems)
    )


def _choose_pause(history: Stretch, closed: str | None) -> str:
    """The newest window may yet grow, so a pause ends where the closed ones do."""
    if closed and instant(history.start) < instant(closed):
        return min(closed, history.end, key=instant)
    return history.end


def _list_filters(scope: Scope) -> list[dict[str, Any]]:
    """Each with the filters that are left without it."""
    where = scope.where
    if is_overflow(scope.model.by, where):
        return [{"title": name_events(where), "where": []}]
    return [
        {
            "title": name_events({field: value}),
            "where": as_conditions({other: x for other, x in where.items() if other != field}),
        }
        for field, value in where.items()
    ]


def _note_coarseness(scope: Scope, series: Record) -> list[str]:
    """Past the retention of windows, a range moves out to the edges of what is left."""
    start, window = scope.range.start, duration(scope.model.window)
    if start is None or scope.range.end is None or not series["points"]:
        return []
    if series["points"][0].get("provisional"):  # whose steps are long for another reason
        return []
    if duration(series["step"]) <= max((instant(scope.range.end) - instant(start)) // 3, window):
        return []
    return [
        f"Windows of {format_duration(window)} are no longer kept for that time, so the range is "
        f"widened to whole steps of {series['step']}."
    ]


def _compare_versions(scope: Scope) -> list[Record]:
    """Pairs, newest first, on final events. A filter on the version would leave only one."""
    model, where = scope.model, dict(scope.where)
    if not model.version or is_overflow(model.by, where):
        return []
    where.pop(model.version, None)
    report = scope.read_report(where)
    if report.details.get("provisional"):
        report = scope.monitor.report(model.name, *scope.covered, where, by=model.version)
    return list(report.tables["versions"].rows) if "versions" in report.tables else []


def _other_problems(health: Record) -> list[str]:
    """Those of the service. A model's own are among its incidents."""
    own = {f"{m['name']}: {said}" for m in health["models"] for said in m["problems"].values()}
    return [each for each in health["problems"] if each not in own]


def _choose_lines(scope: Scope, versions: list[Record]) -> list[Where]:
    """All events, and the chosen ones, or else the causes of trouble, or the newest versions."""
    causes = [each for each in scope.list_causes() if each and each.keys() <= {*scope.model.by}]
    lines = [scope.where] if scope.where else causes[:MAX_OVERLAID]
    for row in versions[:1]:
        pair = [{str(scope.model.version): row[side]} for side in ("name", "against")]
        if all(each in pair for each in lines):
            lines += [each for each in pair if each not in lines]
    return [{}, *lines]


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
