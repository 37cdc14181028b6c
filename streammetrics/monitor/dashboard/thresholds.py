"""The stops of the threshold slider, each with its confusion matrix, so that it moves at once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...accumulators.binary_report import typed_threshold
from ...core.report import Report
from ...formulas import ranking
from ...formulas.bins import Bins
from ...render import text
from ...render.chart import from_axis, score_axis, to_axis
from ...render.sheets import row_shares
from ...render.thresholds import AT_THRESHOLD, tunable_scores
from .tiles import is_maturing

STOPS = 150
_SHOWN = [AT_THRESHOLD[name] for name in ("precision", "recall", "f1", "false_positive_rate")]


def choose_threshold(report: Report, threshold: float | None, recall: float | None) -> float | None:
    """The one that was asked for, or the highest that has this recall."""
    state = tunable_scores(report.state)
    if recall is None or state is None or not state.bins().positives.any():
        return threshold
    found = state.threshold_at_recall(recall)
    return float(typed_threshold(state, found)) if math.isfinite(found) else threshold


def slider(report: Report, asked: float | None) -> dict[str, Any] | None:
    """None, unless the state has a threshold to move. Its own and `asked` are stops."""
    if (state := tunable_scores(report.state)) is None:
        return None
    bins, own = state.bins(), state.threshold
    if not len(bins.low):
        return None
    given = [each for each in (own, asked) if each is not None and math.isfinite(each)]
    stops, is_estimate = [], is_maturing(report)
    for threshold in sorted({*_round_scores(bins, state.score_type), *given}):
        if threshold == own:  # counted exactly, and not from bins
            used, counts = state.threshold_used, state.confusion_matrix().ravel().tolist()
        else:
            used, counts, _ = ranking.confusion_at(bins, threshold)
        # Estimates of labels to come are not whole, but tenths of an event tell nobody anything.
        cells = text.amounts(np.round(counts) if is_estimate else counts)
        stops.append(
            {
                "threshold": threshold,
                "used": None if used == threshold else f"{used:.6g}",
                "cells": cells,
                "shares": row_shares(np.reshape(counts, (2, 2))).ravel().round(2),
                "figures": [text.number(each.formula(*counts)) for each in _SHOWN],
            }
        )
    labels = report.matrix.labels if report.matrix else ["negative", "positive"]
    return {
        "own": own,
        "caption": "A score at or above the threshold is positive."
        + " Counts include the labels that are expected." * is_estimate,
        "chosen": given[-1] if given else stops[len(stops) // 2]["threshold"],
        "stops": stops,
        "labels": [text.shortened(text.label(label), 22) for label in labels],
        "figures": [each.title for each in _SHOWN],
    }


def _round_scores(bins: Bins, score_type: str) -> list[float]:
    """Evenly along the axis that the charts use, in no more digits than tell them apart."""
    scale = score_axis("", bins, score_type).scale
    places = to_axis(np.r_[bins.low, bins.high[-1]], scale)
    places = places[np.isfinite(places)]
    if not len(places):
        return []
    shares = np.linspace(0, 1, STOPS)
    scores = from_axis((1 - shares) * places.min() + shares * places.max(), scale)
    gaps = np.abs(np.gradient(scores)).tolist()
    return [
        round(score, -math.floor(math.log10(gap))) if 0 < gap < math.inf else score
        for score, gap in zip(scores.tolist(), gaps, strict=True)
    ]
