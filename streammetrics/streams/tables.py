"""Slices and windows as rows of a report or a data frame."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

from ..core.errors import Setting, StreamMetricsError
from ..core.figures import NotApplicableError
from ..core.report import Report, Table
from ..core.rows import NESTED, LazyRows, Readings, Row, flatten, walk
from .slice_keys import Overflow, key_name
from .state_array import read_states
from .times import as_datetime

MAX_NESTED_ROWS = 10_000  # slices within windows that a report lists; a frame has them all
MAX_COLUMNS = 4  # metrics that people are shown for each row
LOSS_SHARES = ("excess_loss", "avoidable_loss")
_NO_LOSS = "This template has no log loss or error rate to rank slices by."
_BASE_RATE_LOSSES: dict[str, Callable[[Sequence[float]], float]] = {
    "log_loss": lambda rates: -sum(rate * math.log(rate) for rate in rates if rate),
    "error_rate": lambda rates: 1.0 - max(rates),
}
PARTIAL_NOTE = (
    "This selection may lack events: there were more keys than " + Setting("max_slices") + ", "
    f"and some of its events may be in {Overflow.KEY}."
)


def _inner_table(state: Any) -> str | None:
    """The name of the table that a slice or a window has of its own, if it is a wrapper."""
    return None if state.leaf() is state else state.table


def _default_loss(total: Any) -> str | None:
    for name in total.losses:
        with contextlib.suppress(NotApplicableError):
            if name in total.FIGURES and total.figures([name]):
                return name
    return None


def _excess(loss: float, weight: float, total_loss: float, total_weight: float) -> float:
    if not (weight and total_loss > 0.0):
        return 0.0
    return weight / total_weight * (loss / total_loss - 1.0)


def _base_rate_loss(rates: Sequence[float], loss: str) -> float:
    """The loss of a model that knows only these base rates, or 1 if that is unknown."""
    if loss not in _BASE_RATE_LOSSES or not rates:
        return 1.0
    return _BASE_RATE_LOSSES[loss](rates)


def _add_avoidable_losses(rows: list[Row], sums: list[tuple[float, float]]) -> None:
    """`sums` has each slice's loss and its base rates' loss, summed over its events."""
    total, base_total = (math.fsum(each[side] for each in sums) for side in (0, 1))
    for row, (loss, base) in zip(rows, sums, strict=True):
        row["avoidable_loss"] = loss / total - base / base_total if total and base_total else 0.0


def rank_by_avoidable_loss(rows: list[Row]) -> list[tuple[Hashable, float]]:
    if rows and "avoidable_loss" not in rows[0]:
        raise NotApplicableError(_NO_LOSS)
    return sorted(((row["key"], row["avoidable_loss"]) for row in rows), key=lambda pair: -pair[1])


def rank_by_excess_loss(
    total: Any, slices: Iterable[tuple[Hashable, Any]], metric: str | None
) -> list[tuple[Hashable, float]]:
    if (name := metric or _default_loss(total)) is None:
        raise NotApplicableError(_NO_LOSS)

    def measure(state: Any) -> tuple[float, float]:
        return state.figures([name])[name], state.total_weight

    whole = measure(total)
    excesses = [(key, _excess(*measure(state.overall()), *whole)) for key, state in slices]
    return sorted(excesses, key=lambda pair: -pair[1])


def slice_rows(
    total: Any,
    slices: Iterable[tuple[Hashable, Any]],
    incomplete: Container[Hashable],
    intervals: bool,
) -> list[Row]:
    """A row for each key and its snapshot. `total` is a plain state."""
    states = dict(slices)
    readings = read_states((state.overall() for state in states.values()), intervals)
    rows = name_slices(total, states, readings, incomplete)
    for row, state in zip(rows, states.values(), strict=True):
        if table := _inner_table(state):
            row[table] = LazyRows(functools.partial(state.table_rows, intervals))
    return rows


def name_slices(
    total: Any, keys: Iterable[Hashable], readings: Readings, incomplete: Container[Hashable]
) -> list[Row]:
    """The rows of these readings, with their keys, their flags and their shares of the loss."""
    loss = _default_loss(total)
    whole = (total.figures([loss])[loss], total.total_weight) if loss else (math.nan, math.nan)
    rows, sums = [], []
    for key, metrics, weight, rates in zip(keys, *readings, strict=True):
        row: Row = {"key": key, "name": key_name(key), **metrics}
        if loss:
            row["excess_loss"] = _excess(row[loss], weight, *whole)
            means = (row[loss], _base_rate_loss(rates, loss)) if weight else (0.0, 0.0)
            sums.append((weight * means[0], weight * means[1]))
        row["overflow"], row["incomplete"] = key is Overflow.KEY, key in incomplete
        rows.append(row)
    if loss:
        _add_avoidable_losses(rows, sums)
    return rows


def name_window(start: int, end: int, pane_length: int, is_provisional: bool) -> Row:
    precision = "auto" if pane_length % 60_000_000 else "minutes"
    name = as_datetime(start).replace(tzinfo=None).isoformat(" ", precision) + " *" * is_provisional
    return {"start": as_datetime(start), "end": as_datetime(end), "name": name}


def window_rows(
    windows: Iterable[tuple[int, int, Any, dict[str, bool]]],
    pane_length: int,
    intervals: bool,
    limit: int | None,
    is_lazy: bool,
) -> list[Row]:
    """A row for each start, end, state and status, with the state's `limit` largest slices."""
    names, tails = [], []

    def plain_states() -> Iterator[Any]:
        for start, end, state, status in windows:
            names.append(name_window(start, end, pane_length, status["provisional"]))
            tails.append(tail := Row(status))
            if table := _inner_table(state):
                # Sliding windows are not kept for later: together they are many times their panes.
                slices = functools.partial(_slices_of_window, state, intervals, limit)
                tail[table] = LazyRows(slices) if is_lazy else slices()
            yield state.overall()

    metrics = read_states(plain_states(), intervals, is_lazy).rows
    return [name | own | tail for name, own, tail in zip(names, metrics, tails, strict=True)]


def _slices_of_window(window: Any, intervals: bool, limit: int | None) -> list[Row]:
    return window.copy().table_rows(intervals, limit)  # reading unpacks, so the copy takes that


def _columns(report: Report, heading: str) -> dict[str, str]:
    names = [*dict.fromkeys([*report.breakdown, *report.figures])][:MAX_COLUMNS]
    metrics = {name: report.described[name] for name in names}
    headings = {name: metric.heading or metric.title for name, metric in metrics.items()}
    maturity = {"maturity": "Maturity"} if "maturity" in report.details else {}
    return {"name": heading, "count": "Events", **maturity, **headings}


def list_breakdowns(report: Report) -> list[str]:
    """The names of the tables that have metrics for each slice or window."""
    return [name for name in report.tables if name == "windows" or name.startswith("slices")]


def _slice_table(report: Report, title: str, heading: str, rows: list[Row]) -> Table:
    columns = _columns(report, heading)
    if rows and "avoidable_loss" in rows[0]:
        columns["avoidable_loss"] = "Avoidable loss"
    return Table(title, columns, rows)


def add_field_slices(report: Report, rows: list[Row], field: str) -> None:
    """Add the table of one of several fields alone, before `add_slices` adds that of them all."""
    report.tables[f"slices_by_{field}"] = _slice_table(report, f"Slices by {field}", field, rows)


def add_slices(report: Report, rows: list[Row], settings: dict[str, Any]) -> None:
    """Add the table of a `Sliced` with these settings to its total's report."""
    heading = " / ".join(settings["by"] or ["Slice"])
    report.tables["slices"] = _slice_table(report, "Slices", heading, rows)
    report.details |= {name: settings[name] for name in ("by", "max_slices")}
    if rows and rows[-1]["overflow"]:
        report.notes.append(
            "There are more keys than " + Setting("max_slices") + f" ({settings['max_slices']:,}), "
            f"so {rows[-1]['count']:,} events share the slice {Overflow.KEY}. The total is right."
        )
    every = (row for name in list_breakdowns(report) for row in report.tables[name].rows)
    if any(row.get("incomplete") for row in every):
        report.notes.append(f"Slices marked * may have more events in {Overflow.KEY}.")
    report.notes += _bounds_note(rows, "slice")


def _bounds_note(rows: list[Row], part: str) -> Iterator[str]:
    bounds = (row["roc_auc_bounds"] for row in rows if "roc_auc_bounds" in row)
    widest = max((high - low for low, high in bounds if high > low), default=0.0)
    if widest > 0.01:
        yield (
            f"Scores share bins, so a {part}'s AUC may be up to {widest:.3f} from the exact one. "
            f"More bins, or fewer {part}s, narrow this."
        )
    if moved := sum("threshold_used" in row for row in rows):
        yield (
            f"In {moved:,} of the {part}s the threshold falls inside a bin, so their confusion "
            "metrics are those of the bin's nearer edge."
        )


def add_windows(
    report: Report, rows: list[Row], settings: dict[str, Any], counts: dict[str, int], limit: int
) -> None:
    """Add the table of a `Windowed` to its total's report. `counts` are of events in no window."""
    title = f"Windows of {settings['size']}"
    title += f", every {settings['step']}" if settings["step"] != settings["size"] else ""
    report.tables["windows"] = Table(title, _columns(report, "Start (UTC)"), rows)
    lengths = {name: settings[name] for name in ("size", "step", "lateness", "retention")}
    report.details |= {"window": lengths, **counts}
    reasons = {
        "late": f"came after their window had closed (lateness is {settings['lateness']})",
        "set_aside": f"are stamped more than {settings['max_leap']} ahead of the feed",
        "expired": f"are past the retention of {settings['retention']}",
    }
    report.notes += [
        f"In the total but in no window: {counts[name]:,} of the events, which {reason}."
        for name, reason in reasons.items()
        if counts[name]
    ]
    if any(row["provisional"] for row in rows):
        report.notes.append("Windows marked * are provisional: some of their labels may yet come.")
    if "slices" in report.tables and len(report.tables["slices"].rows) > limit:
        report.export_notes.append(f"Each window lists at most its {limit:,} largest slices.")
    report.notes += _bounds_note(rows, "window")


def _place(rows: list[Row], by: tuple[str, ...] | None) -> dict[str, list[Any]]:
    """The columns that say which slice or window each row is of."""
    if "key" not in rows[0]:
        return {name: [row[name] for row in rows] for name in ("start", "end")}
    names = by or ("key",)
    keys = [(None,) * len(names) if row["overflow"] else _fields(row["key"], by) for row in rows]
    return dict(zip(names, map(list, zip(*keys, strict=True)), strict=True))


def _fields(key: Any, by: tuple[str, ...] | None) -> tuple[Any, ...]:
    if by and len(by) > 1:
        return key
    return (key_name(key) if isinstance(key, tuple) and not by else key,)


def _frame_columns(rows: list[Row], by: tuple[str, ...] | None) -> dict[str, list[Any]]:
    """Of each innermost part, with the keys, times and flags of those that hold it."""
    paths = [path for _, path in walk("", rows) if path[-1].keys().isdisjoint(NESTED)]
    if not paths:
        return {}
    *outer, inner = levels = [list(level) for level in zip(*paths, strict=True)]
    place = {name: column for level in levels for name, column in _place(level, by).items()}
    own: dict[str, list[Any]] = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(dict.fromkeys(map(tuple, inner)))):
        if name not in ("key", "name", "start", "end"):
            own |= _split_column(name, [row.get(name) for row in inner])
    if clash := place.keys() & own.keys():
        raise StreamMetricsError(f"The key column {clash.pop()!r} has the name of a metric.")
    for level in outer:
        flags = (name for name, value in level[0].items() if type(value) is bool)
        own |= {name: [row[name] for row in level] for name in flags}
    return place | own


def _split_column(name: str, values: list[Any]) -> dict[str, list[Any]]:
    """A column of pairs or of dicts becomes several."""
    if not isinstance(
        next((each for each in values if each is not None), None), dict | list | tuple
    ):
        return {name: values}
    flat = [{} if value is None else flatten({name: value}) for value in values]
    names = dict.fromkeys(itertools.chain.from_iterable(flat))
    return {each.replace("_bounds_", "_"): [row.get(each) for row in flat] for each in names}


def as_frame(rows: list[Row], by: tuple[str, ...] | None, library: str) -> Any:
    if library not in ("pandas", "polars", "pyarrow"):
        raise StreamMetricsError(f"library is {library!r}, not 'pandas', 'polars' or 'pyarrow'.")
    columns = _frame_columns(rows, by)
    for name in by or ("key",):  # a column has one type
        keys = [key for key in columns.get(name, ()) if key is not None]
        if len(set(map(type, keys))) > 1 or (keys and isinstance(keys[0], str)):
            columns[name] = [None if key is None else key_name(key) for key in columns[name]]
    module = importlib.import_module(library)
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
