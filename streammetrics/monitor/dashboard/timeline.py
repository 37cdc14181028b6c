"""The dashboard's charts over time, with the alerts marked on them."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import numpy as np

from ...alerts import Change, Limit
from ...alerts.states import default_rules
from ...core.report import Report, Table
from ...render import text
from ...render.chart import Chart
from ...render.specs import Spec, chart_spec, literal
from ...render.timeline import over_time
from .incidents import is_of_feed
from .scope import Record, Scope

_MAX_LINES = 9  # that a pointer tells
_FEW = 12  # points, which are drawn larger
_ALARM = "#e5484d"  # legible on both themes
_COMPACT = {"showlegend": False, "margin": {"l": 44, "r": 6, "t": 8, "b": 36}}
_CONFIG = {"displayModeBar": False, "doubleClick": False, "showTips": False}  # the page resets them
_UNDEFINED = "It is undefined in every step."


def time_charts(scope: Scope, report: Report, series: Mapping[str, Record]) -> list[Spec]:
    """Two standing metrics, the reader's, and the volume. `series` are the lines, by name."""
    first = next(iter(series.values()))
    if not first["points"]:
        return []
    incidents = [each for each in scope.list_related() if not is_of_feed(each)]
    blamed = [alert["figure"] for _, alert in scope.list_alarms()]
    names = _by_prominence(report)
    standing, others = names[:2], names[2:]
    wanted = [scope.choice.figure, *blamed, *report.state.losses[:1], *others]
    chosen = next((name for name in wanted if name in others), None)
    names = [*standing, *filter(None, [chosen]), "count"]
    charts = []
    for name in names:
        lines = {title: _as_report(report, each, name) for title, each in series.items()}
        chart = _focused(over_time(lines, name), 1 if scope.where else 0)
        spec = chart_spec(_with_limits(chart))
        spec["layout"] |= _marks([x for x in incidents if name in _place(x, names)], first)
        spec["layout"] |= _COMPACT
        for trace in spec["data"]:
            trace |= {"marker": {"size": 3.5 if len(trace["x"]) > _FEW else 6}, "cliponaxis": False}
        spec["layout"]["xaxis"] |= _time_axis(first)
        spec["layout"]["yaxis"]["fixedrange"] = True  # so that a drag chooses a range of time
        volume = f"Events per {first['step']}"
        spec["title"] = volume if name == "count" else text.metric_title(report, name)
        if name == chosen:
            spec["choices"] = {each: text.metric_title(report, each) for each in others}
            spec["chosen"] = chosen
        is_blank = not any(np.isfinite(line.y).any() for line in chart.lines)
        charts.append(spec | {"caption": _UNDEFINED * is_blank, "config": _CONFIG})
    return charts


def _place(incident: Record, names: Sequence[str]) -> set[str]:
    """The charts that mark it. One on something with no chart, such as drift, is on the first."""
    return {alert["figure"] for alert in incident["alerts"]} & {*names} or {names[0]}


def _with_limits(chart: Chart) -> Chart:
    """With no values, or only one, Plotly would draw an axis far past what a metric can be."""
    values = np.concatenate([line.y for line in chart.lines])
    values = values[np.isfinite(values)]
    if chart.y.limits or (len(values) and np.ptp(values)):
        return chart
    ends = [*values[:1], 0.0, 1.0]
    low, high = min(ends), max(ends)
    return chart._replace(y=chart.y._replace(limits=(1.05 * low, 1.05 * high)))


def _by_prominence(report: Report) -> list[str]:
    """The headline's order, unless the default rules watch enough to fill both standing charts."""
    state = report.state
    watched = [rule.figure for rule in default_rules(state) if isinstance(rule, Change | Limit)]
    leading = watched if len(watched) > 1 else state.headline[:1]
    names = dict.fromkeys([*leading, *report.headline[: text.MAX_TILES], *report.figures])
    return [name for name in names if name in report.figures]


def _focused(chart: Chart, focus: int) -> Chart:
    """Only the line that the page is about keeps its band, and it lies on top."""
    own = chart.lines[focus]
    others = [line._replace(band=None) for line in chart.lines if line is not own]
    return chart._replace(lines=[*others, own])


def _time_axis(series: Record) -> Spec:
    ends = [series["start"], series["end"]]
    axis: Spec = {"title": {"text": ""}, "range": ends, "hoverformat": "%Y-%m-%d %H:%M:%S UTC"}
    axis |= {"tickangle": 0, "nticks": 5, "automargin": False}
    start, end = map(datetime.fromisoformat, ends)
    if start.date() == (end - timedelta.resolution).date():  # Plotly would add a line for the date
        axis["tickformat"] = "%H:%M:%S" if end - start < timedelta(minutes=4) else "%H:%M"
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


def _marks(incidents: Sequence[Record], series: Record) -> Spec:
    """Shading while any was open, and a pointer for each that tells its message on hovering."""
    first, last = (datetime.fromisoformat(series[edge]) for edge in ("start", "end"))
    stretches: list[list[datetime]] = []
    messages: dict[datetime, list[str]] = {}
    for incident in sorted(incidents, key=lambda each: datetime.fromisoformat(each["since"])):
        start = max(datetime.fromisoformat(incident["since"]), first)
        end = datetime.fromisoformat(incident["until"]) if incident["until"] else last
        if stretches and start <= stretches[-1][1]:
            stretches[-1][1] = max(stretches[-1][1], end)
        else:
            stretches.append([start, end])
        lines = textwrap.wrap(text.shortened(incident["message"], 200), 32)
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
