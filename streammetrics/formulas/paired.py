"""The variance of a difference between two models that scored the same events."""

from __future__ import annotations

import math

import numpy as np

from .bins import Bins, Floats
from .intervals import effective
from .jit import kernel
from .pointwise import clipped, inlined, log, probability_and_loss_of_logit
from .variances import placements, variance_of_mean

# The columns of a joint histogram's moments.
MOMENTS = 6
SQUARES, MEAN_A, MEAN_B, VARIANCE_A, VARIANCE_B, COVARIANCE = range(MOMENTS)

# The running sums, with w a weight and d one event's difference. After w and w^2, each of LOSS
# and HITS starts three: w d, w^2 d and w^2 d^2. STAKES is explained in `paired_sums`.
LOSS, HITS, STAKES, SUM_COUNT = 2, 5, 8, 9
POWERS = np.array((1, 2, 1, 2, 2, 1, 2, 2, 2))  # of the weight, in each sum

# The confidence sequence is tightest at about ten times this many events, and loosens slowly.
_MIXTURE_EVENTS = 1000.0


@inlined
def _loss_gaps(a: float, b: float, is_logit: bool) -> tuple[float, float]:
    """A's loss minus B's, if the event is a negative and if it is a positive."""
    if is_logit:
        of_a, of_b = (
            probability_and_loss_of_logit(a, False),
            probability_and_loss_of_logit(b, False),
        )
        if_negative = of_a[1] - of_b[1]
        of_a, of_b = probability_and_loss_of_logit(a, True), probability_and_loss_of_logit(b, True)
        return if_negative, of_a[1] - of_b[1]
    return log(clipped(1.0 - b) / clipped(1.0 - a)), log(clipped(b) / clipped(a))


@kernel(fastmath={"reassoc", "contract"})
def paired_sums(
    labels: np.ndarray,
    a: Floats,
    b: Floats,
    weights: Floats,
    squares: Floats,
    threshold: float,
    is_logit: bool,
) -> tuple[float, ...]:
    total = total_squares = loss = loss_1 = loss_2 = hits = hits_1 = hits_2 = stakes = 0.0
    for i in range(len(labels)):
        positive = labels[i] != 0
        if_negative, if_positive = _loss_gaps(a[i], b[i], is_logit)
        gap = if_positive if positive else if_negative
        if a[i] == b[i]:  # fused arithmetic may round two equal losses apart
            gap = 0.0
        lead = (1.0 if a[i] >= threshold else 0.0) - (1.0 if b[i] >= threshold else 0.0)
        lead = lead if positive else -lead
        total += weights[i]
        total_squares += squares[i]
        loss += weights[i] * gap
        loss_1 += squares[i] * gap
        loss_2 += squares[i] * gap * gap
        hits += weights[i] * lead
        hits_1 += squares[i] * lead
        hits_2 += squares[i] * lead * lead
        # The gap's variance if the odds were such that neither model is better. Unlike the
        # observed one, it foresees the rare large loss of an overconfident model.
        stakes += squares[i] * abs(if_negative * if_positive)
    return total, total_squares, loss, loss_1, loss_2, hits, hits_1, hits_2, stakes


def mean_difference(sums: Floats, start: int) -> tuple[float, float]:
    """The mean of the differences whose sums begin at `start`, and its variance."""
    weight, squares = sums[:2].tolist()
    total, first, second = sums[start : start + 3].tolist()
    if not weight:
        return math.nan, math.nan
    mean = total / weight
    scatter = second - 2.0 * mean * first + mean * mean * squares
    return mean, variance_of_mean(scatter, weight, squares)


def sequence_reach(sums: Floats, confidence: float) -> float:
    """How far the mean loss difference may be from the truth, at every look at once."""
    weight, squares = sums[:2].tolist()
    variance = mean_difference(sums, LOSS)[1]
    if math.isnan(variance):
        return math.inf
    variance = max(variance, float(sums[STAKES]) / weight / weight)
    return math.sqrt(variance) * sequence_z(effective(weight, squares), confidence)


def sequence_z(events: float, confidence: float) -> float:
    """How many standard errors hold an estimate from this many events, at every look at once.

    This is Robbins' normal-mixture boundary, with an estimated variance.
    """
    progress = events / _MIXTURE_EVENTS
    surprise = math.log1p(progress) - 2.0 * math.log1p(-confidence)
    return math.sqrt((1.0 + 1.0 / progress) * surprise)


def paired_delong(a: Bins, b: Bins, labels: np.ndarray, moments: Floats, gap: float) -> float:
    """The variance of `gap`, the difference of two AUCs, from the cells of a joint histogram."""
    if math.isnan(gap):
        return math.nan
    variance = 0.0
    classes = (a.negatives, a.negative_squares), (a.positives, a.positive_squares)
    for label, (weights, squares) in enumerate(classes):
        cells = moments[labels == label].T
        deviation_a, deviation_b = np.sqrt(cells[VARIANCE_A]), np.sqrt(cells[VARIANCE_B])
        mean_a, swing_a = _placed(a, label, cells[MEAN_A], deviation_a)
        mean_b, swing_b = _placed(b, label, cells[MEAN_B], deviation_b)
        both = deviation_a * deviation_b
        correlation = np.clip(cells[COVARIANCE] / np.where(both > 0.0, both, np.inf), -1.0, 1.0)
        # Without the spread inside cells, two models that nearly agree would seem to have none.
        inside = (swing_a - swing_b) ** 2 + 2.0 * (1.0 - correlation) * swing_a * swing_b
        scatter = np.sum(cells[SQUARES] * ((mean_a - mean_b - gap) ** 2 + inside))
        variance += variance_of_mean(float(scatter), float(weights.sum()), float(squares.sum()))
    return variance


def _placed(bins: Bins, label: int, means: Floats, deviations: Floats) -> tuple[Floats, Floats]:
    """The mean placement of each cell's events, and how far one deviation of score moves it."""
    scores, placed = bins.class_means()[label], placements(bins)[label]
    below, above = (np.interp(means + side * deviations, scores, placed) for side in (-1.0, 1.0))
    return (above + below) / 2.0, (above - below) / 2.0
