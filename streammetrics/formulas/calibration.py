"""Metrics of how well probabilities match outcomes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .bins import Bins, Floats, quantiles
from .confusion import ratio


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0.0, -logits))


def as_probabilities(bins: Bins) -> Bins:
    """Bins of logits, with their edges as probabilities."""
    return bins._replace(low=sigmoid(bins.low), high=sigmoid(bins.high))


def entropy(rate: float) -> float:
    """The log loss of always predicting the actual rate."""
    if rate in (0.0, 1.0):
        return 0.0
    return -rate * math.log(rate) - (1.0 - rate) * math.log1p(-rate)


class Calibration(NamedTuple):
    """The groups of a calibration curve that hold events, by rising probability."""

    actual: Floats
    predicted: Floats
    mass: Floats


def calibration(bins: Bins, groups: int, equal_mass: bool) -> Calibration:
    edges = np.arange(1, groups) * (1.0 / groups)
    if equal_mass:
        edges = quantiles(bins, edges)
    means, weights = bins.means(), bins.mass
    group = edges.searchsorted(means)
    mass = np.asarray(np.bincount(group, weights), np.float64)
    held = mass > 0
    positives = np.bincount(group, bins.positives)[held]
    predicted = np.bincount(group, weights * means)[held]
    return Calibration(positives / mass[held], predicted / mass[held], mass[held])


def expected_calibration_error(curve: Calibration) -> float:
    gaps = curve.mass * np.abs(curve.actual - curve.predicted)
    return ratio(float(gaps.sum()), float(curve.mass.sum()))
