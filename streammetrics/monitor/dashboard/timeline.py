"""The dashboard's charts over time, with the alerts marked on them."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from ...alerts import Change, Limit
from ...alerts.states import default_rules
from ...core.report import Report, Table
from ...render import text
from ...render.chart import Chart
from ...render.specs import Spec, chart_spec, literal
from ...render.timeline import over_time

Record = Mapping[str, Any]

_MAX_LINES = 9  # that a pointer tells
_ALARM = "#e5484d"  # legible on both themes
_COMPACT = {"showlegend": False, "margin": {"l": 44, "r": 6, "t": 8, "b": 26}}


def time_charts(
    report: Report, series: Mapping[str, Record], alerts: Sequence[Record], figure: str | None
) -> list[Spec]:
    """Two standing metrics, the reader's `figure`, and the volume. `series` are lines by name."""
    first = next(iter(series.values()))
    if not first["points"]:
        return []
    focus = [each["slice"] for each in series.values()].index(report.details["slice"])
    names = _by_prominence(report)
    standing, others = names[:2], names[2:]
    wanted = [figure, *(each["figure"] for each in alerts), *report.state.losses[:1], *others]
    chosen = next((name for name in wanted if name in others), None)
    names = [*standing, *filter(None, [chosen]), "count"]
    charts = []
    for name in names:
        lines = {title: _as_report(report, each, name) for title, each in series.items()}
        spec = chart_spec(_focused(over_time(lines, name), focus))
        # An alert on something with no chart of its own, such as drift, goes on the first.
        own = [a for a in alerts if name == (a["figure"] if a["figure"] in names else names[0])]
        spec["layout"] |= _marks(own, first) | _COMPACT
        spec["layout"]["xaxis"] |= _time_axis(first)
        spec["layout"]["yaxis"]["fixedrange"] = True  # so that a drag chooses a range of time
        volume = f"Events per {first['step']}"
        spec["title"] = volume if name == "count" else text.metric_title(report, name)
        if name == chosen:
            spec["choices"] = {each: text.metric_title(report, each) for each in others}
            spec["chosen"] = chosen
        charts.append(spec | {"caption": "", "legend": list(series) if len(series) > 1 else []})
    return charts


def _by_prominence(report: Report) -> list[str]:
    """The headline's order, unless the default rules watch enough to fill both standing charts."""
    state = report.state
    watched = [rule.figure for rule in default_rules(state) if isinstance(rule, Change | Limit)]
    leading = watched if len(watched) > 1 else state.headline[:1]
    names = dict.fromkeys([*leading, *report.headline[: text.MAX_TILES], *report.figures])
    return [name for name in names if name in report.figures]


def _focused(chart: Chart, focus: int) -> Chart:
    """Only the line that the page is about keeps its band, and it lies on top."""
    others = [line._replace(band=None) for at, line in enumerate(chart.lines) if at != focus]
    return chart._replace(lines=[*others, chart.lines[focus]])


def _time_axis(series: Record) -> Spec:
    ends = [series["start"], series["end"]]
    axis = {"title": {"text": ""}, "range": ends, "hoverformat": "%Y-%m-%d %H:%M:%S UTC"}
    length = datetime.fromisoformat(ends[1]) - datetime.fromisoformat(ends[0])
    if length < timedelta(hours=12):  # Plotly would spend a second line on the date
        axis["tickformat"] = "%H:%M:%S" if length < timedelta(minutes=10) else "%H:%M"
    return axis


def _as_report(report: Report, series: Record, name: str) -> Report:
    """A series as the table of windows that `over_time` draws."""
    points = series["points"]
    if len(points) > 1 and points[-1]["end"] == series["end"] and not points[-1]["closed"]:
        # A step that has only begun would look like a fall in volume, or a leap in a metric.
        is_early = name == "count" or 2 * points[-1]["count"] < points[-2]["count"]
        points = points[:-1] if is_early else points
    rows = [
        point | {edge: datetime.fromisoformat(point[edge]) for edge in ("start", "end")}
        for point in points
    ]
    twin = copy.copy(report)
    twin.tables = {"windows": Table("", {}, rows)}
    return twin


def _marks(alerts: Sequence[Record], series: Record) -> Spec:
    """Shading while any alert fired, and a pointer for each that tells its message on hovering."""
    first, last = (datetime.fromisoformat(series[edge]) for edge in ("start", "end"))
    stretches: list[list[datetime]] = []
    messages: dict[datetime, list[str]] = {}
    for alert in sorted(alerts, key=lambda each: datetime.fromisoformat(each["since"])):
        start = max(datetime.fromisoformat(alert["since"]), first)
        end = datetime.fromisoformat(alert["until"]) if alert["until"] else last
        if stretches and start <= stretches[-1][1]:
            stretches[-1][1] = max(stretches[-1][1], end)
        else:
            stretches.append([start, end])
        lines = textwrap.wrap(text.shortened(alert["message"], 200), 45)
        messages.setdefault(start, []).extend(map(literal, lines))
    shade = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    shade |= {"line": {"width": 0}, "fillcolor": _ALARM, "opacity": 0.12}
    pointer = {"text": "▼", "font": {"color": _ALARM}, "showarrow": False, "borderpad": 0}
    pointer |= {"yref": "paper", "y": 1, "yanchor": "top"}
    return {
        "shapes": [shade | {"x0": start, "x1": end} for start, end in stretches],
        "annotations": [
            pointer | {"x": start, "hovertext": "<br>".join(lines[:_MAX_LINES])}
            for start, lines in messages.items()
        ],
    }
