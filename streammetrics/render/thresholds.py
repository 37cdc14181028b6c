"""Thresholds to choose from, each the best for some aim, with the figures that it would give."""

from __future__ import annotations

from ..accumulators.binary import BinaryMetrics
from ..accumulators.binary_report import typed_threshold
from ..core.report import Report, Table
from ..formulas import confusion, ranking

_RECALLS = (0.5, 0.8, 0.95)
_FALSE_POSITIVE_RATES = (0.1, 0.01)
_FIGURES = {
    "Precision": confusion.precision,
    "Recall": confusion.recall,
    "FP rate": confusion.false_positive_rate,
    "F1": confusion.fbeta,
}


def tables(report: Report) -> list[Table]:
    """What people are shown: any thresholds to choose from, then the report's own tables."""
    shown = [_thresholds(report.state)] if isinstance(report.state, BinaryMetrics) else []
    return [table for table in (*shown, *report.tables.values()) if table.rows]


def _thresholds(state: BinaryMetrics) -> Table:
    bins, aims = state.bins(), {}
    if len(bins.low) > 2 and bins.positives.any() and bins.negatives.any():  # else little choice
        aims["Best F1"] = state.best_threshold()
        aims |= {f"Recall >= {r:.0%}": state.threshold_at_recall(r) for r in _RECALLS}
        aims |= {f"FP rate <= {r:.0%}": state.threshold_at_fpr(r) for r in _FALSE_POSITIVE_RATES}
    rows = []
    for aim, threshold in aims.items():
        if threshold <= bins.high[-1]:  # otherwise only flagging nothing meets the aim
            _, fp, _, tp = counts = ranking.confusion_at(bins, threshold)[1]
            row = {
                "Aim": aim,
                "Threshold": typed_threshold(state, threshold),
                "Flagged": (fp + tp) / sum(counts),
            }
            rows.append(row | {name: float(figure(*counts)) for name, figure in _FIGURES.items()})
    return Table("Thresholds to choose from", {name: name for row in rows for name in row}, rows)
