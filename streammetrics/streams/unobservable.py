"""What a report cannot say once some outcomes are unobservable, as those of blocked payments are.

A model blocks its highest scores, so the events that are left lack most of its true positives.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from ..accumulators.binary_report import sampling_notes, threshold_notes
from ..core.figures import RANKING, THRESHOLD
from ..core.report import Report
from ..core.rows import LazyRows, Row
from ..formulas.intervals import Interval
from .tables import list_breakdowns
from .versions import compared_metric, remove_versions

NEGLIGIBLE = 0.05  # unobservable events to each one of the rarer class
_OF_HIDDEN = ("roc_auc_bounds", "best_threshold", "best_f1")


def count_unobservable(state: Any) -> int:
    return state.event_counts().get("join", {}).get("unobservable", 0)


def hidden_metrics(state: Any, unobservable: int) -> list[str]:
    """The metrics of a plain state that this many more events, of unknown class, could overturn."""
    if not unobservable or (classes := state.effective_counts()) is None:
        return []
    # Weights may stand in for the blocked events, if a sample of those was let through.
    is_reweighted = state.total_weight - state.count >= unobservable / 2
    if is_reweighted and state.figures().get("recall", 1.0) > 0.0:
        return []
    if unobservable <= NEGLIGIBLE * min(classes):
        return []
    return [name for name, about in state.FIGURES.items() if about.group in (THRESHOLD, RANKING)]


def hide_metrics(report: Report, unobservable: int, hidden: list[str]) -> None:
    """Make those metrics undefined throughout a report, and say why."""
    if not unobservable:
        return
    note = f"{unobservable:,} predictions are unobservable, like blocked payments, and not scored."
    if hidden:
        hide_in_report(report, hidden)
        note += (
            " They may hold most of the positives, so metrics of ranking and at the threshold are "
            "undefined, and the rest describe only the events that were let through. To measure "
            "them, let a random share of blocked events through, weighted by one over that share."
        )
    report.notes = [note, *report.notes]


def hide_in_report(report: Report, hidden: list[str]) -> None:
    if not hidden:
        return
    # The advice on thresholds rests on those metrics.
    advice: set[str] = set()
    if "best_f1" in report.details:
        advice = {*threshold_notes(report)} - {*sampling_notes(report.state)}
    report.figures = _hide(report.figures, hidden)
    report.details = _hide(report.details, hidden)
    report.intervals = _hide(report.intervals, hidden)
    report.matrix = None
    for name in list_breakdowns(report):
        table = report.tables[name]
        report.tables[name] = table._replace(rows=hide_in_rows(table.rows, hidden))
    report.notes = [each for each in report.notes if each not in advice]
    if "versions" in report.tables and compared_metric(report.state) in hidden:
        remove_versions(report)


def _hide(values: dict[str, Any], hidden: list[str]) -> dict[str, Any]:
    return values | {
        name: _undefined(values[name]) for name in values.keys() & {*hidden, *_OF_HIDDEN}
    }


def _undefined(value: Any) -> Any:
    return Interval((math.nan, math.nan), False) if isinstance(value, tuple) else math.nan


def hide_in_rows(rows: Iterable[Row], hidden: list[str]) -> list[Row]:
    rows = [_hide(row, hidden) for row in rows]
    for row in rows:
        if "intervals" in row:
            row["intervals"] = _hide(row["intervals"], hidden)
        for name in row.keys() & {"slices", "windows"}:
            row[name] = LazyRows(functools.partial(hide_in_rows, row[name], hidden))
    return rows
