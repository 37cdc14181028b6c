"""Notes for the report of a binary classifier, on what would mislead a reader."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.errors import Setting
from ..core.report import Report
from .miscalibration import gross_miscalibration
from .ranking import RankingMetrics

WIDE_BOUNDS = 0.001


def sampling_notes(state: Any) -> Iterator[str]:
    is_corrected = state.settings["negative_sampling_rate"] < 1.0
    if is_corrected and (fault := gross_miscalibration(state)) and fault.cause:
        yield f"The model {fault.extent}. " + fault.cause


def threshold_notes(report: Report) -> Iterator[str]:
    state, best, best_f1 = report.state, report.details["best_threshold"], report.details["best_f1"]
    if not state.total_weight:
        return
    yield from sampling_notes(state)  # first, since a wrong rate moves scores past the threshold
    advice = (
        ""
        if math.isnan(best)
        else f" F1 is best, {best_f1:.4f}, at {typed_threshold(state, best)}."
    )
    if state.threshold is None:
        yield f"Ranks have no default threshold, so there are no confusion metrics.{advice}"
        return
    unflagged, flagged = state.confusion_matrix().sum(axis=0)
    if not (flagged and unflagged):
        which, predicted = ("Every", "positive") if flagged else ("No", "negative")
        yield (
            f"{which} score reaches the threshold of {state.threshold:g}, "
            f"so every event is predicted {predicted}.{advice}"
        )
    if state.threshold_is_approximate:
        yield (
            f"The threshold of {state.threshold!r} falls inside a bin, so the confusion metrics "
            f"are those of {state.threshold_used!r}."
        )


def typed_threshold(state: RankingMetrics, threshold: float) -> str:
    """The shortest decimal that flags the same events, so that a reader can type it back in."""
    highs = state.bins().high
    below = highs[highs < threshold].max(initial=-math.inf)
    for digits in range(3, 17):
        step = 10.0 ** (math.floor(math.log10(max(abs(threshold), 1e-290))) - digits + 1)
        text = f"{math.floor(threshold / step) * step:.{digits}g}"
        if below < float(text) <= threshold:
            return text
    return repr(threshold)


def ranking_notes(state: RankingMetrics) -> Iterator[str]:
    bins = state.bins()
    if not len(bins.low):
        yield "No events with a label and a weight above 0 were counted, so no metric is defined."
        return
    for name, weights in (("positive", bins.positives), ("negative", bins.negatives)):
        if not weights.any():
            yield f"There are no {name} events, so metrics that need both classes are undefined."
    if np.array_equal(bins.low, bins.high) and np.isin(bins.low, (0.0, 1.0)).all():
        yield (
            "Every score is 0 or 1. These may be hard predictions, or the label and score "
            "columns may be swapped; ranking and probability metrics say little here."
        )
    low, high = state.roc_auc_bounds()
    if high - low > WIDE_BOUNDS:
        yield (
            f"Many scores share a bin: the exact AUC is only known to lie in {low:.4f} to "
            f"{high:.4f}. More bins (" + Setting("max_bins") + ") narrow this."
        )
