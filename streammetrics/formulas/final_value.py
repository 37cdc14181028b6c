"""How far a provisional metric may be from its final value, once the missing labels have come.

A positive is seen with a probability `m`, its maturity, and so stands for `1 / m` positives
(Horvitz and Thompson, 1952). Over which labels happen to be early, the variance of that is
`(1 - m) / m^2`. A metric's variance is the sum of those, each times the square of what one more
positive at that score would do to the metric.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .bins import Bins, Floats
from .calibration import entropy
from .confusion import ratio
from .intervals import confusion_spreads
from .variances import placements, probabilities_and_losses


class Positives(NamedTuple):
    """The positives that are expected in the end, by score, in no order."""

    scores: Floats
    flagged: Floats  # the share at or above the threshold
    weights: Floats
    squares: Floats  # the variance of `weights` from one sample of events to another
    variances: Floats  # and from its final value, for these very events


def confusion_slopes(counts: tuple[float, ...], flagged: Floats) -> dict[str, Floats]:
    """What a unit of weight that turns positive does to each proportion, by finite differences."""
    tn, fp, fn, tp = counts
    step = 1e-6 * (fn + tp)
    moves = counts, (tn - step, fp, fn + step, tp), (tn, fp - step, fn, tp + step)
    now, below, above = (confusion_spreads(each, counts, 0.0) for each in moves)
    return {
        name: (below[name].value * (1.0 - flagged) + above[name].value * flagged - at.value) / step
        for name, at in now.items()
    }


def probability_slopes(
    scores: Floats, is_logit: bool, known: dict[str, float], weight: float
) -> dict[str, Floats]:
    """The same for the losses. `known` holds the metrics, and `weight` is that of all events."""
    (predicted, before), (_, after) = (
        probabilities_and_losses(scores, np.full(1, label), is_logit) for label in (0.0, 1.0)
    )
    rate = known["actual_rate"]
    baseline_slope = math.log((1.0 - rate) / rate) if 0.0 < rate < 1.0 else math.nan
    excess = after - before - known["normalized_entropy"] * baseline_slope
    return {
        "log_loss": (after - before) / weight,
        "brier_score": (1.0 - 2.0 * predicted) / weight,
        "normalized_entropy": excess * ratio(1.0, weight * entropy(rate)),
        "predicted_rate": np.zeros(len(scores)),
    }


def auc_slopes(bins: Bins, auc: float, scores: Floats) -> Floats:
    """The same for the AUC: the weight joins the positives, and leaves the negatives."""
    at = np.maximum(np.searchsorted(bins.low, scores, "right") - 1, 0)
    as_negative, as_positive = (placed[at] - auc for placed in placements(bins))
    return as_positive / bins.positives.sum() - as_negative / bins.negatives.sum()


def unseen_range(mean: float, variance: float, unit: float, z: float) -> tuple[float, float]:
    """The weight of the positives to come, in whole events that weigh `unit` each.

    Like any count it is skewed, and its square root is nearly normal.
    """
    if not mean > 0.0:
        return 0.0, 0.0
    root, reach = math.sqrt(mean), z * math.sqrt(max(variance, 0.0) / mean) / 2.0
    low, high = max(root - reach, 0.0) ** 2, (root + reach) ** 2
    return round(low / unit) * unit, round(high / unit) * unit
