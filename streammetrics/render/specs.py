"""Charts as plain, JSON-able Plotly data, which assets/charts.js colours and draws.

A specification has a "key", a "title", a "caption", a "size", and Plotly's "data" and "layout".
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.figures import NotApplicableError
from ..core.report import Matrix, Report, jsonable
from . import curves, text
from .chart import Axis, Chart, Line, decades, to_axis
from .heat import DARK_FROM, MAX_CLASSES, MAX_WRITTEN, heat
from .timeline import MAX_MARKED, time_charts

Spec = dict[str, Any]

_DASHES = ("solid", "dash", "dot", "dashdot")
_MAX_FILLED = 3  # histograms; more would hide one another
_MAX_TICK = 22  # characters of a class's name on an axis
_MODES = {"points": "lines+markers", "dot": "markers"}
_SHAPES = {"steps": "vh", "bars": "hv"}
# Plotly reads tags in any label, MathJax reads $...$, and templates read %{...}.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "%": "&#37;"})


def score_specs(states: Mapping[str, Any]) -> list[Spec]:
    """Every chart that these states' scores allow, with the states overlaid by name."""
    specs = []
    for make in (
        curves.roc,
        curves.precision_recall,
        curves.calibration,
        curves.distribution,
        curves.by_threshold,
    ):
        with suppress(NotApplicableError):
            chart = make(states)
            if any(line.colour is not None and np.isfinite(line.y).any() for line in chart.lines):
                specs.append(chart_spec(chart))
    return specs


def time_specs(reports: Mapping[str, Report]) -> list[Spec]:
    """The metrics of these reports' windows against time, overlaid by name."""
    return [chart_spec(chart) for chart in time_charts(reports)]


def chart_spec(chart: Chart) -> Spec:
    is_timed = chart.x.scale == "time"
    is_crowded = sum(line.colour is not None for line in chart.lines) > 6
    place = {"y": 0, "yref": "container"} if is_crowded else {"y": 1.01}
    legend = {"orientation": "h", "x": 0, "yanchor": "bottom", "tracegroupgap": 0} | place
    layout: Spec = {
        "xaxis": _axis(chart.x, [line.x for line in chart.lines]),
        "yaxis": _axis(chart.y, [line.y for line in chart.lines]),
        "showlegend": len(chart.lines) > 1 or not is_timed,
        "legend": legend,
        "hovermode": "x unified" if is_timed else "closest",
    }
    if is_timed:
        layout["yaxis"]["title"] = {"text": ""}  # the chart's own title names the metric
    if chart.key != "windows-count":
        layout["yaxis"]["exponentformat"] = "none"  # or 0.0002 would be 200µ
    data = [trace for line in chart.lines for trace in _traces(line, chart)]
    size = "short" if is_timed else "large" if is_crowded else "usual"
    return _spec(chart.key, chart.title, chart.caption, size, data, layout)


def matrix_spec(matrix: Matrix, limit: int = MAX_CLASSES) -> Spec:
    names, shares, cells, caption = heat(matrix, limit)
    size = len(names)
    told = [
        [
            f"Actual: {literal(actual)}<br>Predicted: {literal(predicted)}<br>"
            f"{cells[row][column]} ({shares[row, column]:.1%} of the class)"
            for column, predicted in enumerate(names)
        ]
        for row, actual in enumerate(names)
    ]
    data: list[Spec] = [
        {
            "type": "heatmap",
            "z": shares,
            "zmin": 0,
            "zmax": 1,
            "text": told,
            "hoverinfo": "text",
            "showscale": False,
            "xgap": 2,
            "ygap": 2,
        }
    ]
    if size <= MAX_WRITTEN:
        written = (shares > 0) | (size <= 6)
        room = {  # in characters, by which charts.js sizes the text
            "across": size * (max(len(cell) for row in cells for cell in row) + 0.5),
            "names": min(max(map(len, names)), _MAX_TICK),
        }
        for is_dark in (False, True):
            rows, columns = np.nonzero(written & ((shares >= DARK_FROM) == is_dark))
            data.append(
                {
                    "mode": "text",
                    "x": columns,
                    "y": rows,
                    "text": [cells[row][column] for row, column in zip(rows, columns, strict=True)],
                    "hoverinfo": "skip",
                    "meta": {"onDark": is_dark, **room},
                }
            )
    # Cells sit at numbered places, or Plotly would take some names for numbers or dates.
    axis = {
        "tickvals": list(range(size)),
        "ticktext": [literal(text.shortened(name, _MAX_TICK)) for name in names],
        "showgrid": False,
        "showline": False,
        "ticks": "",
        "ticklabelstandoff": 4,
    }
    layout = {
        "xaxis": axis | {"title": {"text": "Predicted"}, "range": [-0.5, size - 0.5]},
        "yaxis": axis | {"title": {"text": "Actual"}, "range": [size - 0.5, -0.5]},
        "showlegend": False,
    }
    return _spec(
        "matrix", "Confusion matrix", caption, "usual" if size <= 8 else "tall", data, layout
    )


def _spec(key: str, title: str, caption: str, size: str, data: list[Spec], layout: Spec) -> Spec:
    told = {"key": key, "title": title, "caption": caption, "size": size}
    return jsonable(told | {"data": data, "layout": layout})


def literal(words: str) -> str:
    """Words that Plotly shows as they are."""
    return text.printable(words).translate(_ESCAPES)


def _axis(axis: Axis, columns: list[Any]) -> Spec:
    """Plotly has no logit axis, so that one is linear underneath."""
    kind = {"time": "date", "log": "log"}.get(axis.scale, "linear")
    spec: Spec = {"title": {"text": literal(axis.title)}, "type": kind}
    if axis.limits:
        spec["range"] = axis.limits
    if axis.scale in ("log", "logit"):
        scores, names = decades(axis.scale, columns)
        spec["tickvals"] = to_axis(scores, "logit") if axis.scale == "logit" else scores
        spec["ticktext"] = names
    return spec


def _traces(line: Line, chart: Chart) -> list[Spec]:
    x, y, is_guide = line.x, line.y, line.colour is None
    common: Spec = {"meta": {"colour": line.colour}, "legendgroup": line.name}
    trace = common | {
        "name": literal(line.name),
        "mode": _MODES.get(line.shape, "lines"),
        "line": {
            "dash": _DASHES[line.dash % len(_DASHES)],
            "width": 1.2 if is_guide else 1.8,
            "shape": _SHAPES.get(line.shape, "linear"),
        },
        "marker": {"size": 10 if line.shape == "dot" else 5 if len(y) <= MAX_MARKED else 3},
    }
    if line.shape == "bars":
        y = np.r_[y, y[-1]]
        trace["fill"] = "tozeroy" if len(chart.lines) <= _MAX_FILLED else "none"
    if chart.x.scale == "time":
        x = [moment.replace(tzinfo=None) for moment in x]
        told = text.column(y.tolist()) if chart.key != "windows-count" else text.amounts(y)
        if line.band:
            ends = zip(told, *(side.tolist() for side in line.band), strict=True)
            told = [value + f" ({text.span((a, b))})" * (a <= b) for value, a, b in ends]
        trace |= {"text": told, "hovertemplate": "%{text}"}
    elif is_guide:
        trace |= {"hoverinfo": "name", "showlegend": False}
    else:
        columns = {chart.x.title: x, chart.y.title or "Value": y, "Threshold ": line.thresholds}
        given = {title.strip(): values for title, values in columns.items() if values is not None}
        parts = [f"{title}: %{{customdata[{at}]:.5~g}}" for at, title in enumerate(given)]
        trace["customdata"] = np.column_stack(list(given.values()))
        trace["hovertemplate"] = "<br>".join(("%{fullData.name}", *parts)) + "<extra></extra>"
    if chart.x.scale == "logit":
        x = to_axis(x, "logit")
    band = [common | _band(x, *line.band)] if line.band else []
    return [*band, trace | {"x": x, "y": y}]


def _band(x: list[Any], low: np.ndarray, high: np.ndarray) -> Spec:
    """One closed shape for each unbroken run of intervals."""
    known = np.flatnonzero(np.isfinite(low) & np.isfinite(high))
    outline: list[tuple[Any, Any]] = []
    for run in np.split(known, np.flatnonzero(np.diff(known) > 1) + 1):
        outline += [(x[at], low[at]) for at in run] + [(x[at], high[at]) for at in run[::-1]]
        outline.append((None, None))
    return {
        "x": [point[0] for point in outline],
        "y": [point[1] for point in outline],
        "mode": "lines",
        "line": {"width": 0},
        "fill": "toself",
        "hoverinfo": "skip",
        "showlegend": False,
    }
