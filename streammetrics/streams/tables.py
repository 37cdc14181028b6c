"""Slices and windows as rows of a report or a data frame."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import math
from collections import UserList
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..core.errors import Setting, StreamMetricsError
from ..core.figures import NotApplicableError
from ..core.report import Report, Table
from .slice_keys import Overflow, key_name
from .times import as_datetime
from .wrapper import Wrapper

if TYPE_CHECKING:
    from .sliced import Sliced
    from .windowed import Windowed

Row = dict[str, Any]

MAX_NESTED_ROWS = 10_000  # slices within windows that a report lists; a frame has them all
LOSSES = ("log_loss", "error_rate")
# People are shown the first few of these that the template gives.
SHOWN = {
    "actual_rate": "Actual",
    "calibration_ratio": "Pred/actual",
    "log_loss": "Log loss",
    "grouped_auc": "Grouped AUC",
    "roc_auc": "ROC AUC",
    "accuracy": "Accuracy",
    "f1": "F1",
    "average_precision": "Avg precision",
    "roc_auc_difference": "AUC, A - B",
    "log_loss_difference": "Log loss, A - B",
    "accuracy_difference": "Accuracy, A - B",
}
MAX_SHOWN = 4


class LazyRows(UserList[Row]):
    """Rows within a row, worked out when first read, since most views of a report omit them."""

    def __init__(self, rows: Callable[[], list[Row]] | list[Row]) -> None:
        self._rows = rows

    @functools.cached_property
    def data(self) -> list[Row]:  # type: ignore[override]
        return self._rows() if callable(self._rows) else self._rows


def _plain(state: Any) -> Any:
    """The accumulator that has the figures of a wrapper's events."""
    while isinstance(state, Wrapper):
        state._flush()
        state = state._total
    return _plain(state.current()) if hasattr(state, "current") else state


def _figures_row(state: Any, intervals: bool) -> Row:
    state = _plain(state)
    row = {"count": state.count, "skipped": state.skipped, **state.figures()}
    if hasattr(state, "roc_auc_bounds"):
        row["roc_auc_bounds"] = state.roc_auc_bounds()
    if getattr(state, "threshold_is_approximate", False):
        row["threshold_used"] = state.threshold_used
    if intervals:
        row["intervals"] = state.intervals()
    return row


def _weight(state: Any) -> float:
    return getattr(state, "total_weight", state.count)


def _default_loss(total: Any) -> str | None:
    for name in LOSSES:
        with contextlib.suppress(NotApplicableError):
            if name in total.FIGURES and total.figures([name]):
                return name
    return None


def _excess(loss: float, weight: float, total_loss: float, total_weight: float) -> float:
    if not (weight and total_loss > 0.0):
        return 0.0
    return weight / total_weight * (loss / total_loss - 1.0)


def ranked_by_excess_loss(
    total: Any, slices: Iterable[tuple[Hashable, Any]], figure: str | None
) -> list[tuple[Hashable, float]]:
    total = _plain(total)
    if (name := figure or _default_loss(total)) is None:
        raise NotApplicableError("This template has no log loss or error rate to rank slices by.")

    def measured(state: Any) -> tuple[float, float]:
        return state.figures([name])[name], _weight(state)

    whole = measured(total)
    excesses = [(key, _excess(*measured(_plain(state)), *whole)) for key, state in slices]
    return sorted(excesses, key=lambda pair: -pair[1])


def slice_rows(sliced: Sliced, intervals: bool = True, most: int | None = None) -> list[Row]:
    """The largest slices first. `sliced` is a snapshot."""
    total = _plain(sliced)
    loss = _default_loss(total)
    whole = (total.figures([loss])[loss], _weight(total)) if loss else (math.nan, math.nan)
    rows = []
    for key, state in sliced._snapshots(sliced.keys()[:most]):
        is_incomplete = key in sliced._incomplete
        row: Row = {"key": key, "name": key_name(key) + " *" * is_incomplete}
        row |= _figures_row(state, intervals)
        if loss:
            row["excess_loss"] = _excess(row[loss], _weight(_plain(state)), *whole)
        row |= {"overflow": key is Overflow.KEY, "incomplete": is_incomplete}
        if isinstance(state, Wrapper):
            row["windows"] = LazyRows(functools.partial(window_rows, state, intervals))  # type: ignore[arg-type]
        rows.append(row)
    return rows


def window_rows(windowed: Windowed, intervals: bool = True, most: int | None = None) -> list[Row]:
    """Oldest first, each with its `most` largest slices. `windowed` is a snapshot."""
    rows, is_tumbling = [], windowed._size == windowed._pane
    panes = ((pane * windowed._pane, state) for pane, state in sorted(windowed._shown().items()))
    for start, state in panes if is_tumbling else windowed._all_windows():
        end = start + windowed._size
        status = windowed._status(end)
        opening = as_datetime(start).replace(tzinfo=None)
        precision = "auto" if windowed._pane % 60_000_000 else "minutes"
        name = opening.isoformat(" ", precision) + " *" * status["provisional"]
        row = {"start": as_datetime(start), "end": as_datetime(end), "name": name}
        row |= _figures_row(state, intervals) | status
        if isinstance(state, Wrapper):
            # Sliding windows are not kept for later: together they are many times their panes.
            slices = functools.partial(_slices_of_window, state, intervals, most)
            row["slices"] = LazyRows(slices) if is_tumbling else slices()
        rows.append(row)
    return rows


def _slices_of_window(window: Any, intervals: bool, most: int | None) -> list[Row]:
    return slice_rows(window.copy(), intervals, most)  # reading unpacks, so the copy takes that


def _columns(report: Report, heading: str) -> dict[str, str]:
    names = [name for name in SHOWN if name in report.figures]
    names += [name for name in report.figures if name not in SHOWN]
    figures = {name: SHOWN.get(name, report.described[name].title) for name in names[:MAX_SHOWN]}
    return {"name": heading, "count": "Events", **figures}


def sliced_report(sliced: Sliced) -> Report:
    """`sliced` is a snapshot."""
    report, rows = sliced._total.report(), slice_rows(sliced)
    columns = _columns(report, " / ".join(sliced._by or ["Slice"]))
    if rows and "excess_loss" in rows[0]:
        columns["excess_loss"] = "Excess loss"
    report.tables["slices"] = Table("Slices", columns, rows)
    report.details |= {"by": sliced._by, "max_slices": sliced._max_slices}
    report.notes += _slice_notes(sliced, rows)
    return report


def _slice_notes(sliced: Sliced, rows: list[Row]) -> Iterator[str]:
    if rows and rows[-1]["overflow"]:
        yield (
            "There are more keys than " + Setting("max_slices") + f" ({sliced._max_slices:,}), so "
            f"{rows[-1]['count']:,} events share the slice {Overflow.KEY}. The total is right."
        )
    if sliced._incomplete:
        yield f"Slices marked * may have more events in {Overflow.KEY}."
    yield from _bounds_note(rows, "slice")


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
            "figures are those of the bin's nearer edge."
        )


def windowed_report(windowed: Windowed) -> Report:
    """`windowed` is a snapshot."""
    report = windowed._total.report()
    count = len(windowed._shown()) + windowed._size // windowed._step - 1
    most = max(MAX_NESTED_ROWS // max(count, 1), 1)
    rows = window_rows(windowed, most=most)
    settings = windowed.settings
    title = f"Windows of {settings['size']}"
    title += f", every {settings['step']}" if settings["step"] != settings["size"] else ""
    report.tables["windows"] = Table(title, _columns(report, "Start (UTC)"), rows)
    counts = {"late": windowed.late, "set_aside": windowed.set_aside, "expired": windowed.expired}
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
    if isinstance(windowed._total, Wrapper) and len(windowed._total) > most:  # type: ignore[arg-type]
        report.notes.append(f"Each window lists at most its {most:,} largest slices.")
    report.notes += _bounds_note(rows, "window")
    return report


def _flat(rows: list[Row], by: tuple[str, ...] | None) -> Iterator[Row]:
    """One row for each innermost part, with the keys and times that lead to it."""
    for row in rows:
        place: Row = {name: row[name] for name in ("start", "end") if name in row}
        if "key" in row:
            key, names = row["key"], by or ("key",)
            if len(names) == 1:
                key = (key_name(key) if isinstance(key, tuple) and not by else key,)
            place = dict(zip(names, [None] * len(names) if row["overflow"] else key, strict=True))
        flags = {name: value for name, value in row.items() if isinstance(value, bool)}
        if (inner := row.get("slices", row.get("windows"))) is not None:
            yield from (place | each | flags for each in _flat(inner, by))
            continue
        rest = {name: row[name] for name in row if name not in ("key", "name", "start", "end")}
        if bounds := rest.pop("roc_auc_bounds", None):
            rest |= {"roc_auc_low": bounds[0], "roc_auc_high": bounds[1]}
        if clash := place.keys() & rest.keys():
            raise StreamMetricsError(f"The key column {clash.pop()!r} has the name of a figure.")
        yield place | rest


def as_frame(rows: list[Row], by: tuple[str, ...] | None, library: str) -> Any:
    if library not in ("pandas", "polars", "pyarrow"):
        raise StreamMetricsError(f"library is {library!r}, not 'pandas', 'polars' or 'pyarrow'.")
    flat = list(_flat(rows, by))
    names = dict.fromkeys(itertools.chain.from_iterable(flat))
    columns = {name: [row.get(name) for row in flat] for name in names}
    for name in by or ("key",):  # a column has one type
        keys = [key for key in columns.get(name, ()) if key is not None]
        if len(set(map(type, keys))) > 1 or (keys and isinstance(keys[0], str)):
            columns[name] = [None if key is None else key_name(key) for key in columns[name]]
    module = importlib.import_module(library)
    return module.table(columns) if library == "pyarrow" else module.DataFrame(columns)
