"""Sampling variances from the score histogram.

To first order, a metric's error is the weighted mean of what each event contributes to it, so its
variance is the sum of `(weight * contribution)^2` over the squared total weight. The events of one
class in one bin contribute alike, so that sum needs only each bin's squared weights.
"""

from __future__ import annotations

import math

import numpy as np

from .bins import Bins, Floats, score_at, sum_of
from .calibration import sigmoid
from .elementwise import Number
from .jit import jitable, kernel
from .pointwise import EPSILON

OF_PROBABILITIES = (
    *("log_loss", "brier_score", "normalized_entropy"),
    *("predicted_rate", "calibration_ratio"),
)


def placements(bins: Bins) -> tuple[Floats, Floats]:
    """For each bin's negatives, and its positives: the share of their pairs that are in order."""
    return _place(*bins[:6])


@kernel(interpretable=True)
def _place(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    negative_place: Floats,
    positive_place: Floats,
) -> tuple[Floats, Floats]:
    of_negatives, of_positives = np.empty(len(low)), np.empty(len(low))
    negatives_through = positives_through = 0.0
    for at in range(len(low)):
        lead = min(max(positive_place[at] - negative_place[at], -0.5), 0.5)
        reversed_share = 0.5 - lead * (low[at] < high[at])
        negatives_through += negatives[at]
        positives_through += positives[at]
        of_negatives[at] = positives_through - positives[at] * (1.0 - reversed_share)
        of_positives[at] = negatives_through - negatives[at] * reversed_share
    for at in range(len(low)):
        of_negatives[at] = 1.0 - of_negatives[at] / positives_through
        of_positives[at] /= negatives_through
    return of_negatives, of_positives


@jitable()
def variance_of_mean(scatter: float, weight: float, squares: float) -> float:
    """From the sum of `(weight * deviation)^2`, with Bessel's correction. NaN for one event."""
    count = weight / squares * weight if squares > 0.0 else 0.0  # Kish's
    if count <= 1.0 + 1e-9:
        return math.nan
    return max(scatter, 0.0) / weight / weight * count / (count - 1.0)


def delong(bins: Bins, auc: float) -> float:
    """The variance of the AUC (DeLong, DeLong and Clarke-Pearson, 1988)."""
    if math.isnan(auc):
        return math.nan
    of_negatives, of_positives = placements(bins)
    return _class_variance(
        of_negatives, auc, bins.negatives, bins.negative_squares
    ) + _class_variance(of_positives, auc, bins.positives, bins.positive_squares)


@kernel(interpretable=True)
def _class_variance(placed: Floats, auc: float, weights: Floats, squares: Floats) -> float:
    scatter = 0.0
    for at in range(len(placed)):
        scatter += squares[at] * (placed[at] - auc) ** 2
    return variance_of_mean(scatter, sum_of(weights), sum_of(squares))


@jitable()
def probabilities_and_losses(scores: Number, labels: Number, is_logit: bool) -> tuple[Number, ...]:
    """Each event's probability of being positive, and its log loss."""
    if is_logit:
        return sigmoid(scores), np.logaddexp(0.0, (1.0 - 2.0 * labels) * scores)
    likelihoods = labels * scores + (1.0 - labels) * (1.0 - scores)
    return scores, -np.log(np.minimum(np.maximum(likelihoods, EPSILON), 1.0 - EPSILON))


@kernel(interpretable=True)
def probability_variances(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    negative_place: Floats,
    positive_place: Floats,
    negative_squares: Floats,
    positive_squares: Floats,
    is_logit: bool,
    known: Floats,
) -> tuple[float, ...]:
    """Those of `OF_PROBABILITIES`. `known` holds these metrics, the actual rate and its entropy."""
    loss, brier, normalized, mean, bias = known[0], known[1], known[2], known[3], known[4]
    rate, baseline = known[5], known[6]
    baseline_slope = math.log((1.0 - rate) / rate) if 0.0 < rate < 1.0 else math.nan
    of_loss = of_brier = of_normalized = of_mean = of_bias = 0.0
    for label in (0.0, 1.0):
        places = positive_place if label else negative_place
        class_squares = positive_squares if label else negative_squares
        for at in range(len(low)):
            own = class_squares[at]
            if own:
                score = score_at(low[at], high[at], places[at])
                predicted, own_loss = probabilities_and_losses(score, label, is_logit)
                excess = own_loss - loss
                of_loss += own * excess**2
                of_brier += own * ((predicted - label) ** 2 - brier) ** 2
                of_normalized += own * (excess - normalized * baseline_slope * (label - rate)) ** 2
                of_mean += own * (predicted - mean) ** 2
                of_bias += own * (predicted - bias * label) ** 2
    weight = sum_of(negatives) + sum_of(positives)
    squares = sum_of(negative_squares) + sum_of(positive_squares)
    return (
        variance_of_mean(of_loss, weight, squares),
        variance_of_mean(of_brier, weight, squares),
        variance_of_mean(of_normalized, weight, squares) / baseline**2 if baseline**2 else math.nan,
        variance_of_mean(of_mean, weight, squares),
        variance_of_mean(of_bias, weight, squares) / rate**2 if rate**2 else math.nan,
    )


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
