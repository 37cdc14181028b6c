"""The metrics at any threshold of a histogram, and some thresholds to choose from."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..accumulators.binary_report import typed_threshold
from ..core.accumulator import Accumulator
from ..core.report import Report, Table
from ..formulas import confusion, ranking


class ThresholdMetric(NamedTuple):
    title: str
    formula: Callable[..., Any]  # of the four confusion counts
    heading: str = ""  # of a column, where the title is too long


AT_THRESHOLD = {
    "precision": ThresholdMetric("Precision", confusion.precision),
    "recall": ThresholdMetric("Recall", confusion.recall),
    "f1": ThresholdMetric("F1", confusion.fbeta),
    "accuracy": ThresholdMetric("Accuracy", confusion.accuracy),
    "specificity": ThresholdMetric("Specificity", confusion.specificity),
    "false_positive_rate": ThresholdMetric(
        "False-positive rate", confusion.false_positive_rate, "FP rate"
    ),
    "jaccard": ThresholdMetric("Jaccard", confusion.jaccard),
}
_COLUMNS = [AT_THRESHOLD[name] for name in ("precision", "recall", "false_positive_rate", "f1")]
_RECALLS = (0.5, 0.8, 0.95)
_FALSE_POSITIVE_RATES = (0.1, 0.01)


def tunable_scores(state: Accumulator) -> Any:
    """The state's histogram if its decisions are a threshold on those scores, or else None."""
    return state.score_histogram() if state.is_retunable else None


def lacks_positives(report: Report) -> bool:
    """Whether a provisional report's state lacks an unknown number of its positives."""
    return "provisional" in report.details and math.isnan(report.figures.get("actual_rate", 0.0))


def tables(report: Report) -> list[Table]:
    """What people are shown: any thresholds to choose from, then the report's own tables."""
    scores = tunable_scores(report.state)
    shown = [] if scores is None or lacks_positives(report) else [_thresholds(scores)]
    return [table for table in (*shown, *report.tables.values()) if table.rows]


def _thresholds(state: Any) -> Table:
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
            for title, formula, heading in _COLUMNS:
                row[heading or title] = float(formula(*counts))
            rows.append(row)
    return Table("Thresholds to choose from", {name: name for row in rows for name in row}, rows)
