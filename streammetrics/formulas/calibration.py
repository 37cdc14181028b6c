"""Metrics of how well probabilities match outcomes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .bins import Bins, Floats, find_quantiles, mean_score, sum_of
from .elementwise import Number, where
from .jit import jitable, kernel

GROUPS = 10


@jitable()
def sigmoid(logits: Number) -> Number:
    return np.exp(-np.logaddexp(0.0, -logits))


def as_probabilities(bins: Bins) -> Bins:
    """Bins of logits, with their edges as probabilities."""
    return bins._replace(low=sigmoid(bins.low), high=sigmoid(bins.high))


def entropy(rate: Number) -> Number:
    """The log loss of always predicting the actual rate."""
    is_sure = (rate == 0.0) | (rate == 1.0)
    rate = where(is_sure, 0.5, rate)
    library: Any = np if type(rate) is np.ndarray else math
    return where(is_sure, 0.0, -rate * library.log(rate) - (1.0 - rate) * library.log1p(-rate))


class Calibration(NamedTuple):
    """The groups of a calibration curve that hold events, by rising probability."""

    actual: Floats
    predicted: Floats
    mass: Floats


def calibration(bins: Bins, groups: int, equal_mass: bool) -> Calibration:
    return Calibration(*_calibrate(*bins, groups, equal_mass)[0])


def expected_calibration_error(bins: Bins, groups: int = GROUPS, equal_mass: bool = True) -> float:
    return _calibrate(*bins, groups, equal_mass)[1]


@kernel(interpretable=True)
def _calibrate(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    negative_place: Floats,
    positive_place: Floats,
    negative_squares: Floats,
    positive_squares: Floats,
    groups: int,
    equal_mass: bool,
) -> tuple[Floats, float]:
    """The columns of `Calibration`, and the mean gap between its two sides."""
    edges = np.empty(groups - 1)
    for edge in range(groups - 1):
        edges[edge] = (edge + 1) * (1.0 / groups)
    if equal_mass:
        edges = find_quantiles(
            low, high, negatives, positives, negative_squares, positive_squares, edges
        )
    sums, group = np.zeros((3, groups)), 0
    for at in range(len(low)):
        mass = negatives[at] + positives[at]
        mean = mean_score(
            low[at], high[at], negatives[at], positives[at], negative_place[at], positive_place[at]
        )
        while group < groups - 1 and edges[group] < mean:
            group += 1
        sums[0, group] += positives[at]
        sums[1, group] += mass * mean
        sums[2, group] += mass
    held, gaps = 0, 0.0
    for each in range(groups):
        weight = sums[2, each]
        if weight > 0.0:
            sums[0, held] = sums[0, each] / weight
            sums[1, held] = sums[1, each] / weight
            sums[2, held] = weight
            gaps += weight * abs(sums[0, held] - sums[1, held])
            held += 1
    return sums[:, :held], gaps / sum_of(sums[2, :held])
