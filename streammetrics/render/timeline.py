"""Charts of a report's windows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.report import Report
from ..formulas.bins import Floats
from . import text
from .chart import Axis, Chart, Line

MAX_MARKED = 60  # more windows than this are a line without points
_TIME = Axis("Window start (UTC)", "time")
_RATES = ("actual_rate", "predicted_rate")


def over_time(reports: Mapping[str, Report], *names: str, titles: Sequence[str] = ()) -> Chart:
    """Metrics, or "count", for each window, with a band where there are intervals."""
    lines = []
    titles = titles or [_title(next(iter(reports.values())), name) for name in names]
    for model, (model_name, report) in enumerate(reports.items()):
        rows = _with_gaps(report.tables["windows"].rows)
        for position, (name, title) in enumerate(zip(names, titles, strict=True)):
            ends = [row.get("intervals", {}).get(name) or (None, None) for row in rows]
            low, high = _floats(ends).reshape(-1, 2).T
            values = _floats([row.get(name) for row in rows])
            lines.append(
                Line(
                    ": ".join(filter(None, (model_name, title if len(names) > 1 else ""))) or title,
                    [row["start"] for row in rows],
                    values,
                    colour=model * len(names) + position,
                    shape="points" if len(rows) <= MAX_MARKED or _has_loner(values) else "line",
                    band=(low, high) if np.isfinite(low).any() else None,
                )
            )
    title = "Actual and predicted rate" if names == _RATES else ", ".join(titles)
    caption = "The band is the 95% interval." if any(line.band for line in lines) else ""
    y = Axis(titles[0] if len(names) == 1 else "")
    if names == ("count",):
        y = y._replace(limits=(0, 1.05 * max(np.nanmax(line.y, initial=1) for line in lines)))
    elif caption:
        y = y._replace(limits=_limits(lines))
    return Chart("-".join(("windows", *names)), title, _TIME, y, lines, caption)


def time_charts(reports: Mapping[str, Report]) -> list[Chart]:
    """A chart for the volume and for each metric that the table of windows shows."""
    tables = [report.tables.get("windows") for report in reports.values()]
    if not all(table and table.rows for table in tables):
        return []
    first = next(iter(reports.values()))
    shown = [(name,) for name in first.tables["windows"].columns if name in first.figures]
    groups: list[tuple[str, ...]] = [names for names in shown if names[0] not in _RATES]
    if all(name in first.figures for name in _RATES):
        groups.append(_RATES)
    charts = [over_time(reports, *names) for names in (*groups, ("count",))]
    return [chart for chart in charts if any(np.isfinite(line.y).any() for line in chart.lines)]


def _title(report: Report, name: str) -> str:
    return "Events" if name == "count" else text.metric_title(report, name)


def _floats(values: list[Any]) -> Floats:
    return np.array(values, np.float64)


def _limits(lines: list[Line]) -> tuple[float, float] | None:
    """Every value and most of the bands. The band of one thin window would flatten the rest."""
    shown = [line.y[np.isfinite(line.y)] for line in lines]
    for ends in (ends for line in lines for ends in line.band or ()):
        if np.isfinite(ends).any():
            shown.append(np.quantile(ends[np.isfinite(ends)], (0.05, 0.95), method="nearest"))
    values = np.concatenate(shown)
    room = 0.08 * np.ptp(values)
    return (values.min() - room, values.max() + room) if room else None


def _has_loner(values: Floats) -> bool:
    """A line would not show a value between two gaps."""
    known = np.r_[False, np.isfinite(values), False]
    return bool((known[1:-1] & ~known[:-2] & ~known[2:]).any())


def _with_gaps(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Empty rows where no events came, so that no line is drawn across an outage."""
    spaced = rows[:1]
    for row in rows[1:]:
        if row["start"] > spaced[-1]["end"]:
            last = max(row["start"] - (row["end"] - row["start"]), spaced[-1]["end"])
            spaced += [{"start": at, "count": 0} for at in sorted({spaced[-1]["end"], last})]
        spaced.append(row)
    return spaced
