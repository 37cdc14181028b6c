"""How values and a report's heading read, the same in every output."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np

from ..core.figures import THRESHOLD
from ..core.report import Report

MAX_TILES = 5
UNDEFINED = "n/a"
INTERVAL_HEADING = "95% interval"
THIN_NOTE = "* This interval rests on too few events to be relied on."


def number(value: float) -> str:
    """Four decimals, or more where a small rate would otherwise show too few digits."""
    if math.isnan(value):
        return UNDEFINED
    if value and not 1e-6 <= abs(value) < 1e12:
        return f"{value:.3g}"
    return f"{value:,.{_decimals(abs(value))}f}"


def _decimals(size: float) -> int:
    if 0 < size < 0.01:
        return 2 - math.floor(math.log10(size))
    return 4 if size < 1000 else 1


def amounts(values: Any) -> list[str]:
    """Counts or sums of weights, all with the same decimals. Only zero reads as zero."""
    sums = np.asarray(values).ravel()
    if sums.dtype.kind in "iu":
        return [f"{count:,}" for count in sums.tolist()]
    is_whole = np.array_equal(sums, np.round(sums))
    decimals = 0 if is_whole else min(max(4 - math.floor(math.log10(sums.max())), 1), 6)
    return [
        f"{weight:,.{decimals}f}"
        if not weight or 10.0**-decimals <= weight < 1e15
        else f"{weight:.3g}"
        for weight in sums.tolist()
    ]


def column(values: Sequence[Any]) -> list[str]:
    """The cells of one column, with their decimal points in line."""
    sizes = [abs(value) for value in values if isinstance(value, float) and _is_plain(value)]
    decimals = _decimals(float(np.median(sizes))) if sizes else 4
    least = 10.0 ** (1 - decimals)  # anything smaller would show fewer than two digits
    return [
        f"{value:,.{decimals}f}"
        if isinstance(value, float) and (not value or least <= abs(value) < 1e12)
        else cell(value)
        for value in values
    ]


def _is_plain(value: float) -> bool:
    return 1e-6 <= abs(value) < 1e12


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
    if isinstance(value, tuple) and len(value) == 2 and all(isinstance(v, float) for v in value):
        return span(value)
    return label(value)


def label(value: Any) -> str:
    """The name of a class, a slice or a window. A number here is a name, so it stays as it is."""
    if value is None:
        return "(missing)"
    if isinstance(value, tuple):
        return ", ".join(map(label, value))
    if isinstance(value, datetime):
        exactness = "auto" if value.second or value.microsecond else "minutes"
        return value.replace(tzinfo=None).isoformat(" ", exactness)
    return printable(value) or "(empty)"


def printable(value: Any) -> str:
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if _is_harmless(char) else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _is_harmless(char: str) -> bool:
    """Japanese has a space of its own, and Persian and emoji need the joiners."""
    return char.isprintable() or char in "\u200c\u200d" or unicodedata.category(char) == "Zs"


def shortened(text: str, limit: int) -> str:
    """Long names often differ only at their end, so the middle goes."""
    if len(text) <= limit:
        return text
    tail = (limit - 1) // 2
    return f"{text[: limit - 1 - tail]}…{text[-tail:]}"


def span(ends: tuple[float, float]) -> str:
    """An interval. A star, which `THIN_NOTE` explains, marks a thin one."""
    star = " *" if getattr(ends, "thin", False) else ""
    return "" if math.isnan(ends[0]) else f"{number(ends[0])} to {number(ends[1])}{star}"


def facts(report: Report) -> dict[str, str]:
    """What a reader should know before the metrics: the source, and what was counted."""
    state = report.state
    events = f"{state.count:,}"
    weight = report.details.get("total_weight", state.count)
    if weight != state.count:
        events += f", with a total weight of {amounts([weight])[0]}"
    if state.skipped:
        events += f" ({state.skipped:,} more skipped for a missing value)"
    told = {printable(name).capitalize(): printable(value) for name, value in report.source.items()}
    return told | {"Events": events}


def metric_title(report: Report, name: str) -> str:
    """A comparison's differences must not pass for a model's own metrics."""
    title, compared = report.state.FIGURES[name].title, report.details.get("names")
    is_difference = compared and name.endswith("_difference")
    return f"{title}, {' minus '.join(map(label, compared or ()))}" if is_difference else title


def groups(report: Report) -> dict[str, list[str]]:
    """The names of the metrics under each heading."""
    threshold = report.state.settings.get("threshold")
    grouped: dict[str, list[str]] = {}
    for name, described in report.described.items():
        heading = described.group
        if heading == THRESHOLD and threshold is not None:
            heading = f"At threshold {threshold:g}"
        grouped.setdefault(heading, []).append(name)
    return grouped
