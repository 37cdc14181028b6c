"""How values and a report's heading read, the same in every output."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..accumulators.report import Report
from ..core.figures import THRESHOLD

UNDEFINED = "n/a"
THIN_NOTE = "* This interval rests on too few events to be relied on."


def number(value: float) -> str:
    """Four decimals, or more where a small rate would otherwise show too few digits."""
    if math.isnan(value):
        return UNDEFINED
    size = abs(value)
    if size and not 1e-6 <= size < 1e12:
        return f"{value:.3g}"
    if 0 < size < 0.01:
        return f"{value:.{2 - math.floor(math.log10(size))}f}"
    return f"{value:,.{4 if size < 1000 else 1}f}"


def cell(value: Any) -> str:
    """Any value of a report. Control characters are shown, not obeyed."""
    if value is None:
        return UNDEFINED
    if isinstance(value, bool | np.bool_):
        return str(bool(value))
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float):
        return number(value)
    return printable(value)


def printable(value: Any) -> str:
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def span(ends: tuple[float, float]) -> str:
    """An interval. A star, which `THIN_NOTE` explains, marks a thin one."""
    star = " *" if getattr(ends, "thin", False) else ""
    return "" if math.isnan(ends[0]) else f"{number(ends[0])} to {number(ends[1])}{star}"


def facts(report: Report) -> dict[str, str]:
    """What a reader should know before the figures: the source, and what was counted."""
    state = report.state
    events = f"{state.count:,}"
    weight = report.details.get("total_weight", state.count)
    if weight != state.count:
        events += f", with a total weight of {weight:,.6g}"
    if state.skipped:
        events += f" ({state.skipped:,} more skipped for a missing value)"
    told = {name.capitalize(): printable(value) for name, value in report.source.items()}
    return told | {"Events": events}


def groups(report: Report) -> dict[str, list[str]]:
    """The names of the figures under each heading."""
    threshold = report.state.settings.get("threshold")
    grouped: dict[str, list[str]] = {}
    for name, described in report.described.items():
        heading = described.group
        if heading == THRESHOLD and threshold is not None:
            heading = f"At threshold {threshold:g}"
        grouped.setdefault(heading, []).append(name)
    return grouped
