"""The dashboard's charts over time, with the alerts marked on them."""

from __future__ import annotations

import copy
import textwrap
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from ...alerts import Change, Limit
from ...alerts.states import default_rules
from ...core.report import Report, Table
from ...render import text
from ...render.chart import Chart, Line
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
_DOTTED = 2
_ON_ARRIVAL = {
    "median_score": "Median score",
    "high_score": "Score, 95th percentile",
    "low_score": "Score, 5th percentile",
    "predicted_rate": "Mean score",
    "flag_rate": "Flag rate",
    "skipped_share": "Share with a missing value",
}
_SIGNS = {"psi": "median_score"}  # what shows an alert that has no chart of its own


class _Panel(NamedTuple):
    name: str  # of the value in each point
    title: str
    lines: Mapping[str, Record]
    menu: dict[str, Any] | None = None


def time_charts(
    scope: Scope, report: Report, series: Mapping[str, Record], arrivals: Mapping[str, Record]
) -> list[Spec]:
    """Two standing metrics, the reader's, and the volume or what else is known on arrival.

    `series` are the lines, by name. Only a join has `arrivals`.
    """
    first = next(iter((arrivals if scope.is_provisional else series).values()))
    if not first["points"]:
        return []
    blamed = [alert["figure"] for _, alert in scope.list_alarms()]
    names = _by_prominence(report)
    panels = [_Panel(name, text.metric_title(report, name), series) for name in names]
    wanted = [scope.choice.figure, *blamed, *report.state.losses[:1]]
    panels[2:] = _choose_panel("figure", panels[2:], wanted)
    if arrivals:
        wanted = [scope.choice.arrival, *(_SIGNS.get(name, name) for name in blamed)]
        panels += _choose_panel("arrival", _list_arrival_panels(series, arrivals), wanted)
    else:
        panels.append(_Panel("count", f"Events per {first['step']}", series))
    names = [panel.name for panel in panels]
    incidents = [each for each in scope.list_related() if not is_of_feed(each)]
    specs = []
    for panel in panels:
        spec = _draw(report, panel, focus=1 if scope.where else 0)
        spec["layout"] |= _marks([x for x in incidents if panel.name in _place(x, names)], first)
        spec["layout"]["xaxis"] |= _time_axis(first)
        specs.append(spec)
    return specs


def _list_arrival_panels(
    series: Mapping[str, Record], arrivals: Mapping[str, Record]
) -> list[_Panel]:
    first = next(iter(arrivals.values()))
    titles = {"count": f"Predictions per {first['step']}", **_ON_ARRIVAL}
    known = {"count", *(name for point in first["points"] for name in point)}
    panels = [_Panel(name, title, arrivals) for name, title in titles.items() if name in known]
    is_provisional = next(iter(series.values())).get("provisional", False)
    return panels + [_Panel("maturity", "Maturity", series)] * is_provisional


def _choose_panel(key: str, panels: list[_Panel], wanted: Sequence[str | None]) -> list[_Panel]:
    """The first of those wanted, with a menu of them all that sets `key` in the address."""
    by_name = {panel.name: panel for panel in panels}
    options = [(panel.name, panel.title) for panel in panels]
    return [
        by_name[name]._replace(menu={"key": key, "options": options, "chosen": name})
        for name in (*wanted, *by_name)
        if name in by_name
    ][:1]


def _draw(report: Report, panel: _Panel, focus: int) -> Spec:
    rows = {name: _read_rows(each, panel.name) for name, each in panel.lines.items()}
    twins = {name: copy.copy(report) for name in rows}
    for name, twin in twins.items():
        twin.tables = {"windows": Table("", {}, rows[name])}
    chart = _with_limits(_focused(over_time(twins, panel.name, titles=[panel.title]), focus))
    pending = [row["start"] for each in rows.values() for row in each if row.get("provisional")]
    lines = [part for line in chart.lines for part in _split(line, min(pending, default=None))]
    spec = chart_spec(chart._replace(lines=lines))
    size = 3.5 if len(chart.lines[0].x) > _FEW else 6
    for trace in spec["data"]:
        symbol = "circle-open" if trace["line"].get("dash") == "dot" else "circle"
        trace |= {"marker": {"size": size, "symbol": symbol}, "cliponaxis": False}
    spec["layout"] |= _COMPACT
    spec["layout"]["yaxis"]["fixedrange"] = True  # so that a drag chooses a range of time
    is_blank = not any(np.isfinite(line.y).any() for line in lines)
    return spec | {"caption": _UNDEFINED * is_blank, "config": _CONFIG, "menu": panel.menu}


def _split(line: Line, pending: datetime | None) -> list[Line]:
    """Solid while it is final, and dotted from the first provisional step."""
    if pending is None:
        return [line]
    cut = bisect_left(line.x, pending)

    def take(part: slice, **looks: Any) -> Line:
        band = line.band and (line.band[0][part], line.band[1][part])
        return line._replace(x=line.x[part], y=line.y[part], band=band, **looks)

    dotted = take(slice(max(cut - 1, 0), None), name=f"{line.name} (provisional)", dash=_DOTTED)
    return [each for each in (take(slice(cut)), dotted) if len(each.x)]


def _place(incident: Record, names: Sequence[str]) -> set[str]:
    """The charts that mark it. One on something with no chart, such as drift, is on the first."""
    figures = (alert["figure"] for alert in incident["alerts"])
    return {_SIGNS.get(name, name) for name in figures} & {*names} or {names[0]}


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


def _read_rows(series: Record, name: str) -> list[dict[str, Any]]:
    """A series as the table of windows that `over_time` draws."""
    points = series["points"]
    if len(points) > 1 and points[-1]["end"] == series["end"] and not points[-1]["closed"]:
        # A step that has only begun would look like a fall in volume, or a leap in a metric.
        is_early = name == "count" or 2 * points[-1]["count"] < points[-2]["count"]
        points = points[:-1] if is_early else points
    return [
        point | {edge: datetime.fromisoformat(point[edge]) for edge in ("start", "end")}
        for point in points
    ]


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
