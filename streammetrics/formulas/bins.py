"""The score histogram as formulas see it, and what follows from the scores alone."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]


class Bins(NamedTuple):
    """Occupied bins by rising score. A bin whose `low` is its `high` holds one score.

    A `place` says where a class's mean score lies in its bin: 0 at `low`, 1 at `high`.
    `squares` are sums of squared weights, which equal the counts where there are no weights.
    """

    low: Floats
    high: Floats
    negatives: Floats
    positives: Floats
    negative_place: Floats
    positive_place: Floats
    negative_squares: Floats
    positive_squares: Floats

    @property
    def guessed(self) -> float:
        """The share of positive-negative pairs whose bins may be in the wrong order."""
        return 0.0

    @property
    def mass(self) -> Floats:
        return self.negatives + self.positives

    def class_means(self) -> tuple[Floats, Floats]:
        """The mean score of each bin's negatives, and of its positives."""
        width = self.high - self.low
        return self.low + self.negative_place * width, self.low + self.positive_place * width

    def means(self) -> Floats:
        places = self.negatives * self.negative_place + self.positives * self.positive_place
        return self.low + places / self.mass * (self.high - self.low)


def quantiles(bins: Bins, shares: ArrayLike) -> Floats:
    """As `numpy.quantile`: its default method for counts, and "inverted_cdf" for weights."""
    shares = np.asarray(shares, dtype=np.float64)
    mass = bins.mass
    if not len(mass):
        return np.full(shares.shape, np.nan)
    through = mass.cumsum()
    before = through - mass
    if (mass == bins.negative_squares + bins.positive_squares).all():
        # Each bin's first and last event have a known rank; the others lie evenly between.
        ranks, scores = np.empty(2 * len(mass)), np.empty(2 * len(mass))
        ranks[::2], ranks[1::2] = before, through - 1
        scores[::2], scores[1::2] = bins.low, bins.high
        return np.interp(shares * (through[-1] - 1), ranks, scores)
    wanted = shares * through[-1]
    at = np.searchsorted(through, wanted)
    depth = np.clip((wanted - before[at]) / mass[at], 0, 1)
    return bins.low[at] + depth * (bins.high[at] - bins.low[at])
