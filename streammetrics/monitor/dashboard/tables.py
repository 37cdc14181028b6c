"""The dashboard's tables, with every cell already worded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.report import Matrix, Report
from ...render import text
from ...render.sheets import Column, Sheet, confusions, sheet
from ...streams.join_report import format_delay, outcome_rows
from ...streams.tables import list_breakdowns
from ...streams.times import duration, format_duration
from ..config import Model
from ..intake import read_roles
from .scope import Record
from .tiles import is_maturing
from .times import ago, moment

MAX_LETTERS = 10
MAX_CLASSES = 200
MAX_PLAIN_CLASSES = 8
MAX_USUAL = 3  # names of a field
MAX_PARTITIONS = 64
_OUTCOMES = {
    "counted": "Counted",
    "late": "  after their window closed",
    "set_aside": "  stamped too far ahead",
    "skipped": "Skipped for a missing value",
    "rejected": "Rejected",
}


def _table(
    title: str, headings: Sequence[str], rows: Any, names: Sequence[int] = (0,), caption: str = ""
) -> Any:
    """The columns at `names` hold words, and the others numbers."""
    return {"title": title, "headings": headings, "rows": rows, "names": names, "caption": caption}


def _of_sheet(shown: Sheet) -> Any:
    columns: list[Column] = shown.columns
    rows = list(zip(*(column.cells for column in columns), strict=True))
    names = [at for at, column in enumerate(columns) if column.is_name]
    return _table(shown.title, [column.heading for column in columns], rows, names, shown.caption)


def comparisons(report: Report, versions: Sequence[Record]) -> list[Any]:
    """Champion and challenger, and versions, side by side."""
    found = []
    if models := report.tables.get("models"):
        by_name = {row["figure"]: row for row in models.rows}
        shown = [by_name[name] for name in report.state.a.headline if name in by_name]
        shown = shown[: text.MAX_TILES]
        rows = [
            [f"{text.label(models.columns[side])} ({side.upper()})"]
            + [text.cell(row[side]) for row in shown]
            for side in "ab"
        ]
        headings = ["Model", *(row["title"] for row in shown)]
        found.append(_table("Champion and challenger", headings, rows))
    if versions:
        title = report.state.FIGURES[versions[0]["figure"]].title
        rows = [
            [
                f"{text.label(row['name'])} against {text.label(row['against'])}",
                row["outcome"],
                f"{text.number(row['value'])} against {text.number(row['against_value'])}",
                f"{row['count']:,}",
            ]
            for row in versions
        ]
        caption = "Each pair is compared only on the times at which both ran."
        headings = ["Version", "Verdict", title, "Events"]
        found.append(_table("Versions", headings, rows, [0, 1, 2], caption))
    return found


def mistakes(matrix: Matrix) -> Any:
    """None for a matrix that is small enough to read."""
    is_listed = len(matrix.labels) > MAX_PLAIN_CLASSES
    return _of_sheet(confusions(matrix)) if is_listed else None


def details(report: Report) -> list[Any]:
    """All the metrics by group, and tables such as that of the classes."""
    tables = []
    headings = ["Metric", "Value", "Final, 95%" if is_maturing(report) else text.INTERVAL_HEADING]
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
        tables.append(_table(title, headings, rows, [0], caption))
    elsewhere = {*list_breakdowns(report), "versions"}
    others = (x for name, x in report.tables.items() if name not in elsewhere and x.rows)
    return [*tables, *(_of_sheet(sheet(table, MAX_CLASSES)) for table in others)]


def feeds(model: Model, health: Record, service: Record) -> list[Any]:
    """Where events come from, and where each has gone. `health` is the model's own."""
    outcomes = [[title, f"{health[name]:,}"] for name, title in _OUTCOMES.items()]
    rules = ", ".join(health["rules"]) or "none"
    caption = f"Rules: {rules}. The store takes {service['store_bytes'] / 1e6:,.1f} MB."
    headings = ["Feed", "State", "Received", "Last arrival"]
    tables = [
        _table("Sources", headings, list(_sources(health)), [0, 1]),
        _table("Since the start", ["Events", "Count"], outcomes, [0], caption),
    ]
    if model.join and (join := health["join"]):
        rows = [[row["title"], f"{row['count']:,}"] for row in outcome_rows(join)]
        rows += [
            [f"Delay of labels, {name}", format_delay(seconds)]
            for name, seconds in join["delays"].items()
            if seconds is not None
        ]
        caption = (
            f"A prediction waits up to {format_duration(duration(model.join.timeout))} for its "
            "label, and its metrics are provisional until then."
        )
        if (lag := join["label_lag_seconds"]) and lag >= 1:
            caption += f" Labels are {format_delay(lag, '.0f')} behind."
        tables.append(_table("Label join", ["Events", "Count"], rows, [0], caption))
    return tables


def fields(model: Model, health: Record) -> Any:
    """Which field is read for what or, until the first event settles that, may be."""
    rows = []
    for feed in health["feeds"]:
        lead = f"{feed['name']}: " * (len(health["feeds"]) > 1)
        for name, role in read_roles(model, feed["name"], feed["fields"].values()).items():
            usual = [each for group in role.obvious for each in group]
            usual = sorted(usual, key=lambda each: each != role.setting)[:MAX_USUAL]
            field = feed["fields"].get(name) or role.wanted or f"{', '.join(usual)} or the like"
            rows.append([lead + role.setting, text.printable(field)])
    is_settled = all(feed["fields"] for feed in health["feeds"])
    caption = "" if is_settled else "The first events settle which of the usual names is read."
    return _table("Fields that are read", ["Setting", "Field"], rows, [0, 1], caption)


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
    return _table("Newest rejected events", ["When", "Why", "Event"], rows, [0, 1, 2])
