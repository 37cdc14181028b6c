"""Everything that the dashboard shows of one model, range and slice, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...accumulators.comparison import name_models
from ...core.report import Report, jsonable
from ...render import text
from ...render.curves import models_of
from ...render.specs import Spec, matrix_spec, score_specs
from ...streams.times import duration
from ..engine import Monitor
from ..problems import is_problem
from . import tables
from .thresholds import slider
from .timeline import time_charts
from .verdict import alert_rows, verdict

RANGES = ("15m", "1h", "6h", "1d", "7d", "30d")
ALL_EVENTS = "All events"
MAX_OVERLAID = 2  # slices in trouble that are drawn beside all events
_MIN_WINDOWS = 60  # in the range that the page opens on
_COMPARED = ("roc", "precision-recall", "calibration")


class Choice(NamedTuple):
    """`figure` is that of the one chart that the reader chooses, and `threshold` the slider's."""

    model: str
    start: Any
    end: Any
    slice: Any  # a name, or the values of some slice fields
    figure: str | None
    threshold: float | None


def usual_range(window: Any) -> str:
    """The shortest range that has enough windows to show a trend.

    >>> usual_range("1m"), usual_range("1h")
    ('1h', '7d')
    """
    enough = _MIN_WINDOWS * duration(window)
    return next((each for each in RANGES if duration(each) >= enough), RANGES[-1])


def view(monitor: Monitor, health: Mapping[str, Any], choice: Choice) -> dict[str, Any]:
    model, stretch = monitor.model(choice.model), choice[:3]
    own = next(each for each in health["models"] if each["name"] == model.name)
    alerts = monitor.alerts(*stretch)
    firing = monitor.alerts(model.name, firing=True)  # the verdict is of now, whatever the range
    whole = monitor.report(*stretch)
    report = whole if choice.slice is None else monitor.report(*stretch, choice.slice)
    asked = {report.details["slice"]: choice.slice}
    choice = choice._replace(slice=report.details["slice"])
    found = {
        "model": model.name,
        "description": model.description,
        "models": [{"name": each["name"], "firing": each["firing"]} for each in health["models"]],
        "ranges": RANGES,
        "by": " / ".join(model.by),
        "slice": None if choice.slice is None else text.label(choice.slice),
        "verdict": verdict(model, own, _other_problems(health), firing),
        "firing": alert_rows(firing),
        "resolved": alert_rows([each for each in alerts if each["until"]]),
        "received": own["received"],
        "counted": own["counted"],
        "count": report.state.count,
        "slices": tables.slices(whole, firing),
        "feeds": tables.feeds(model, own, health),
        "dead_letters": tables.dead_letters(monitor.dead_letters(model.name, tables.MAX_LETTERS)),
    }
    if report.state.count:
        shown = [each for each in alerts if choice.slice in (None, each["slice"])]
        shown = [each for each in shown if not is_problem(each)]  # those go by the wall clock
        active = [each for each in shown if each["status"] == "firing"]
        lines = _drawn(choice, active)
        series = {name: monitor.series(*stretch, asked.get(key, key)) for name, key in lines}
        if model.versus and not model.accumulator:
            name_models(report, (next(iter(model.job.scores), "the champion"), model.versus))
        compared = _comparisons(report)
        is_hidden = "hidden_metrics" in report.details  # so no curve or threshold may show them
        found |= {
            "comparisons": compared,
            "notes": [note for note in report.notes if not any(note in each for each in compared)],
            "tiles": _tiles(report, active, choice.slice),
            "timeline": time_charts(report, series, shown, choice.figure),
            "charts": [] if is_hidden else _score_charts(report, whole, choice.threshold),
            "slider": None if is_hidden else slider(report, choice.threshold),
            "tables": tables.details(report),
        }
        if not found["slider"] and report.matrix is not None and report.matrix.labels:
            found["charts"].append(matrix_spec(report.matrix))
    return jsonable(found)


def _comparisons(report: Report) -> list[str]:
    """The verdicts on a champion and its challenger, and on the newest versions."""
    versions = report.tables["versions"].rows if "versions" in report.tables else []
    verdicts = [report.details.get("verdict"), *(row["verdict"] for row in versions[:MAX_OVERLAID])]
    return [each for each in verdicts if each]


def _other_problems(health: Mapping[str, Any]) -> list[str]:
    """Those of the service. A model's own are among its alerts."""
    own = {f"{m['name']}: {said}" for m in health["models"] for said in m["problems"].values()}
    return [each for each in health["problems"] if each not in own]


def _drawn(choice: Choice, alerts: Sequence[Mapping[str, Any]]) -> list[tuple[str, str | None]]:
    """The name and slice of each line: all events, and the chosen slice or those in trouble."""
    troubled = dict.fromkeys(each["slice"] for each in alerts if each["slice"] is not None)
    slices = list(troubled)[:MAX_OVERLAID] if choice.slice is None else [choice.slice]
    return [(ALL_EVENTS, None), *((_legend(each), each) for each in slices)]


def _legend(slice: str) -> str:
    name = text.shortened(text.label(slice), 40)
    return f"{name} (slice)" if name == ALL_EVENTS else name


def _tiles(
    report: Report, firing: Sequence[Mapping[str, Any]], slice: str | None
) -> list[dict[str, Any]]:
    troubled = {each["figure"] for each in firing if each["slice"] == slice}
    tiles = [
        {
            "title": text.metric_title(report, name),
            "value": text.number(report.figures[name]),
            "detail": text.span(report.intervals.get(name, (math.nan, math.nan))),
            "firing": name in troubled,
        }
        for name in report.headline[: text.MAX_TILES] or list(report.figures)[:3]
    ]
    rate = report.figures.get("actual_rate", math.nan)
    events = {"title": "Events", "value": f"{report.state.count:,}", "firing": "count" in troubled}
    return [*tiles, events | {"detail": "" if math.isnan(rate) else f"{100 * rate:.3g}% positive"}]


def _score_charts(report: Report, whole: Report, threshold: float | None) -> list[Spec]:
    """They mark the slider's threshold, and set a slice beside all events."""
    state = report.state
    if state.score_histogram() is None:
        return score_specs(models_of(report))
    is_moved = threshold is not None and state.is_retunable
    specs = score_specs({"": state.with_threshold(threshold) if is_moved else state})
    if report is whole:
        return specs
    states = {ALL_EVENTS: whole.state, _legend(report.details["slice"]): report.state}
    both = {spec["key"]: spec for spec in score_specs(states) if spec["key"] in _COMPARED}
    return [both.get(spec["key"], spec) for spec in specs]
