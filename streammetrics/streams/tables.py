"""Slices and windows as rows of a report or a data frame."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
from collections import UserList
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

from ..core.errors import Setting, StreamMetricsError
from ..core.figures import NotApplicableError
from ..core.report import Report, Table
from ..core.rows import NESTED, Row, flatten, walk
from .slice_keys import Overflow, key_name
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


class LazyRows(UserList[Row]):
    """Rows within a row, worked out when first read, since most views of a report omit them."""

    def __init__(self, rows: Callable[[], list[Row]] | list[Row]) -> None:
        self._rows = rows

    @functools.cached_property
    def data(self) -> list[Row]:  # type: ignore[override]
        return self._rows() if callable(self._rows) else self._rows


def _metrics_row(state: Any, intervals: bool) -> Row:
    """`state` is a plain one."""
    row = {"count": state.count, "skipped": state.skipped, **state.figures()}
    row |= state.approximations()
    if intervals:
        row["intervals"] = state.intervals()
    return row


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


def _base_rate_loss(state: Any, loss: str) -> float:
    """The loss of a model that knows only these events' base rates, or 1 if that is unknown."""
    if loss not in _BASE_RATE_LOSSES or not (rates := state.base_rates()):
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
    loss = _default_loss(total)
    whole = (total.figures([loss])[loss], total.total_weight) if loss else (math.nan, math.nan)
    rows, sums = [], []
    for key, state in slices:
        row: Row = {"key": key, "name": key_name(key)}
        row |= _metrics_row(overall := state.overall(), intervals)
        if loss:
            row["excess_loss"] = _excess(row[loss], weight := overall.total_weight, *whole)
            means = (row[loss], _base_rate_loss(overall, loss)) if weight else (0.0, 0.0)
            sums.append((weight * means[0], weight * means[1]))
        row |= {"overflow": key is Overflow.KEY, "incomplete": key in incomplete}
        if table := _inner_table(state):
            row[table] = LazyRows(functools.partial(state.table_rows, intervals))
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
    rows = []
    for start, end, state, status in windows:
        row = name_window(start, end, pane_length, status["provisional"])
        row |= _metrics_row(state.overall(), intervals) | status
        if table := _inner_table(state):
            # Sliding windows are not kept for later: together they are many times their panes.
            slices = functools.partial(_slices_of_window, state, intervals, limit)
            row[table] = LazyRows(slices) if is_lazy else slices()
        rows.append(row)
    return rows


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
        report.notes.append(f"Each window lists at most its {limit:,} largest slices.")
    report.notes += _bounds_note(rows, "window")


def _place(row: Row, by: tuple[str, ...] | None) -> Row:
    """The columns that say which slice or window a row is of."""
    if "key" not in row:
        return {"start": row["start"], "end": row["end"]}
    key, names = row["key"], by or ("key",)
    if len(names) == 1:
        key = (key_name(key) if isinstance(key, tuple) and not by else key,)
    return dict(zip(names, [None] * len(names) if row["overflow"] else key, strict=True))


def _frame_rows(rows: list[Row], by: tuple[str, ...] | None) -> Iterator[Row]:
    """One row for each innermost part, with the keys, times and flags of those that hold it."""
    for _, path in walk("", rows):
        *outer, row = path
        if not row.keys().isdisjoint(NESTED):
            continue
        place = {name: value for each in path for name, value in _place(each, by).items()}
        own = {
            name.replace("_bounds_", "_"): value
            for name, value in flatten(row).items()
            if name not in ("key", "name", "start", "end")
        }
        if clash := place.keys() & own.keys():
            raise StreamMetricsError(f"The key column {clash.pop()!r} has the name of a metric.")
        flags = {name: flag for each in outer for name, flag in each.items() if type(flag) is bool}
        yield place | own | flags


def as_frame(rows: list[Row], by: tuple[str, ...] | None, library: str) -> Any:
    if library not in ("pandas", "polars", "pyarrow"):
        raise StreamMetricsError(f"library is {library!r}, not 'pandas', 'polars' or 'pyarrow'.")
    flat = list(_frame_rows(rows, by))
    names = dict.fromkeys(itertools.chain.from_iterable(flat))
    columns = {name: [row.get(name) for row in flat] for name in names}
    for name in by or ("key",):  # a column has one type
        keys = [key for key in columns.get(name, ()) if key is not None]
        if len(set(map(type, keys))) > 1 or (keys and isinstance(keys[0], str)):
            columns[name] = [None if key is None else key_name(key) for key in columns[name]]
    module = importlib.import_module(library)
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
