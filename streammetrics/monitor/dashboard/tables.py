"""The dashboard's tables, with every cell already worded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...core.report import Report
from ...render import text
from ...render.sheets import Column, Sheet, sheet
from ...streams.join_report import format_delay, outcome_rows
from ...streams.slice_keys import key_name
from ...streams.times import duration, format_duration
from ..config import Model
from .verdict import ago, moment

Record = Mapping[str, Any]

MAX_LETTERS = 10
MAX_CLASSES = 200
MAX_PARTITIONS = 64
_OUTCOMES = {
    "counted": "Counted",
    "late": "  after their window closed",
    "set_aside": "  stamped too far ahead",
    "skipped": "Skipped for a missing value",
    "rejected": "Rejected",
}


def _table(
    title: str, headings: Sequence[str], rows: Any, names: int = 1, caption: str = ""
) -> Any:
    """The first `names` columns hold words, and the others numbers."""
    return {"title": title, "headings": headings, "rows": rows, "names": names, "caption": caption}


def _of_sheet(shown: Sheet) -> Any:
    columns: list[Column] = shown.columns
    rows = list(zip(*(column.cells for column in columns), strict=True))
    names = sum(column.is_name for column in columns)
    return _table(shown.title, [column.heading for column in columns], rows, names, shown.caption)


def slices(report: Report, firing: Sequence[Record]) -> dict[str, Any] | None:
    """Every slice, with the values that the page sorts by beside their wording."""
    if (table := report.tables.get("slices")) is None or not table.rows:
        return None
    troubled, columns = {alert["slice"] for alert in firing}, sheet(table, len(table.rows)).columns
    rows = [
        {
            "slice": key_name(row["key"]),
            "firing": key_name(row["key"]) in troubled,
            "values": [row[key] for key in table.columns],
            "cells": [column.cells[at] for column in columns],
            "intervals": [
                text.span(column.intervals[at]) if column.intervals[at] else ""
                for column in columns
            ],
        }
        for at, row in enumerate(table.rows)
    ]
    return {"keys": list(table.columns), "headings": [c.heading for c in columns], "rows": rows}


def details(report: Report) -> list[Any]:
    """All the metrics by group, and tables such as that of the classes."""
    tables = []
    for title, names in text.groups(report).items():
        rows = [
            [
                report.described[name].title,
                text.cell(report.figures[name]),
                text.span(report.intervals.get(name, (math.nan, math.nan))),
            ]
            for name in names
        ]
        caption = "" if set(report.thin).isdisjoint(names) else text.THIN_NOTE
        tables.append(_table(title, ["Metric", "Value", text.INTERVAL_HEADING], rows, 1, caption))
    others = (table for name, table in report.tables.items() if name != "slices" and table.rows)
    return [*tables, *(_of_sheet(sheet(table, MAX_CLASSES)) for table in others)]


def feeds(model: Model, health: Record, service: Record) -> list[Any]:
    """Where events come from, and where each has gone. `health` is the model's own."""
    outcomes = [[title, f"{health[name]:,}"] for name, title in _OUTCOMES.items()]
    rules = ", ".join(health["rules"]) or "none"
    caption = f"Rules: {rules}. The store takes {service['store_bytes'] / 1e6:,.1f} MB."
    headings = ["Feed", "State", "Received", "Last arrival"]
    tables = [
        _table("Sources", headings, list(_sources(health)), 2),
        _table("Since the start", ["Events", "Count"], outcomes, 1, caption),
    ]
    if model.join and (join := health["join"]):
        rows = [[row["title"], f"{row['count']:,}"] for row in outcome_rows(join)]
        caption = (
            f"A prediction waits up to {format_duration(duration(model.join.timeout))} for its "
            "label, and is "
            "in no metric until then."
        )
        if (lag := join["label_lag_seconds"]) and lag >= 1:
            caption += f" Labels are {format_delay(lag, '.0f')} behind."
        tables.append(_table("Label join", ["Events", "Count"], rows, 1, caption))
    return tables


def _sources(health: Record) -> Iterator[list[str]]:
    for feed in health["feeds"]:
        name = f"{feed['name']}, from {text.printable(feed['source'] or 'HTTP')}"
        yield [name, _state(feed), f"{feed['received']:,}", ago(feed["last_event"])]
        if feed["lost"]:
            yield ["  deleted before they were read", "", f"{feed['lost']:,}", ""]
        partitions = feed["partitions"] if len(feed["partitions"]) > 1 else []
        for each in partitions[:MAX_PARTITIONS]:
            reached = each["event_time"] and f"at {moment(each['event_time'])}"
            state = "idle" if each["idle"] else reached or "waiting"
            yield [f"  partition {text.printable(each['name'])}", state, "", ""]
    for each in health["senders"]:
        state = "silent" if each["silent"] else "stopped" if each["stopped"] else "sending"
        yield [f"states, from {each['name']}", state, f"{each['events']:,}", ago(each["last_seen"])]


def _state(feed: Record) -> str:
    if feed["error"]:
        return "failing"
    if feed["ended"]:
        return "ended"
    if not feed["connected"]:
        return "connecting"
    if feed["lag"]:
        return f"{feed['lag']:,} {feed['lag_unit']} behind"
    return "caught up" if feed["source"] else "listening"


def dead_letters(letters: Sequence[Record]) -> Any:
    rows = [
        [moment(each["time"]), each["reason"], text.shortened(text.printable(each["event"]), 200)]
        for each in letters
    ]
    caption = "GET /api/dead-letters has more."
    return _table("Newest rejected events", ["When", "Why", "Event"], rows, 3, caption)
