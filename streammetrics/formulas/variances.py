"""Sampling variances from the score histogram.

To first order, a metric's error is the weighted mean of what each event contributes to it, so its
variance is the sum of `(weight * contribution)^2` over the squared total weight. The events of one
class in one bin contribute alike, so that sum needs only each bin's squared weights.
"""

from __future__ import annotations

import math

import numpy as np

from .bins import Bins, Floats
from .calibration import entropy, sigmoid
from .confusion import ratio
from .intervals import effective
from .pointwise import EPSILON


def placements(bins: Bins) -> tuple[Floats, Floats]:
    """For each bin's negatives, and its positives: the share of their pairs that are in order."""
    lead = np.minimum(np.maximum(bins.positive_place - bins.negative_place, -0.5), 0.5)
    reversed_share = 0.5 - lead * (bins.low < bins.high)
    negatives, positives = bins.negatives.cumsum(), bins.positives.cumsum()
    return (
        1.0 - (positives - bins.positives * (1.0 - reversed_share)) / positives[-1],
        (negatives - bins.negatives * reversed_share) / negatives[-1],
    )


def variance_of_mean(scatter: float, weight: float, squares: float) -> float:
    """From the sum of `(weight * deviation)^2`, with Bessel's correction. NaN for one event."""
    count = effective(weight, squares)
    if count <= 1.0 + 1e-9:
        return math.nan
    return max(scatter, 0.0) / weight / weight * count / (count - 1.0)


def delong(bins: Bins, auc: float) -> float:
    """The variance of the AUC (DeLong, DeLong and Clarke-Pearson, 1988)."""
    if math.isnan(auc):
        return math.nan
    classes = (bins.negatives, bins.negative_squares), (bins.positives, bins.positive_squares)
    return sum(
        variance_of_mean(_dot(squares, (placed - auc) ** 2), weights.sum(), squares.sum())
        for placed, (weights, squares) in zip(placements(bins), classes, strict=True)
    )


def probabilities_and_losses(scores: Floats, labels: Floats, is_logit: bool) -> tuple[Floats, ...]:
    """Each event's probability of being positive, and its log loss."""
    if is_logit:
        return sigmoid(scores), np.logaddexp(0.0, np.where(labels, -scores, scores))
    likelihoods = np.where(labels, scores, 1.0 - scores)
    return scores, -np.log(np.minimum(np.maximum(likelihoods, EPSILON), 1.0 - EPSILON))


@np.errstate(over="ignore", invalid="ignore")  # the loss of a huge logit has no finite square
def probability_variances(bins: Bins, is_logit: bool, known: dict[str, float]) -> dict[str, float]:
    """The variances of the losses and of calibration. `known` holds the metrics themselves."""
    labels = np.zeros(2 * len(bins.low))
    labels[len(bins.low) :] = 1.0
    squares = np.concatenate((bins.negative_squares, bins.positive_squares))
    scores = np.concatenate(bins.class_means())
    predicted, losses = probabilities_and_losses(scores, labels, is_logit)
    totals = float(bins.mass.sum()), float(squares.sum())

    def variance(contributions: Floats) -> float:
        return variance_of_mean(_dot(squares, contributions**2), *totals)

    rate, excess = known["actual_rate"], losses - known["log_loss"]
    baseline = entropy(rate)
    baseline_slope = math.log((1.0 - rate) / rate) if 0.0 < rate < 1.0 else math.nan
    return {
        "log_loss": variance(excess),
        "brier_score": variance((predicted - labels) ** 2 - known["brier_score"]),
        "normalized_entropy": ratio(
            variance(excess - known["normalized_entropy"] * baseline_slope * (labels - rate)),
            baseline**2,
        ),
        "predicted_rate": variance(predicted - known["predicted_rate"]),
        "calibration_ratio": ratio(
            variance(predicted - known["calibration_ratio"] * labels), rate**2
        ),
    }


def class_loss_variance(classes: list[Bins], loss: float) -> float:
    """Of a multiclass log loss. An event is a positive in the histogram of its own class."""
    scatter = weight = squares = 0.0
    for bins in classes:
        losses = probabilities_and_losses(bins.class_means()[1], np.ones(1), is_logit=False)[1]
        scatter += _dot(bins.positive_squares, (losses - loss) ** 2)
        weight += float(bins.positives.sum())
        squares += float(bins.positive_squares.sum())
    return variance_of_mean(scatter, weight, squares)


def _dot(left: Floats, right: Floats) -> float:
    """Not `@`, which wakes BLAS threads for long vectors."""
    return float((left * right).sum())
