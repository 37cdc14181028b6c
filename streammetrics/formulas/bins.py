"""The score histogram as formulas see it, and what follows from the scores alone."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .jit import jitable, kernel, step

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
        low, high = self.low, self.high
        return score_at(low, high, self.negative_place), score_at(low, high, self.positive_place)

    def means(self) -> Floats:
        return mean_score(*self[:6])


@jitable()
def score_at(low: Any, high: Any, place: Any) -> Any:
    return low + place * (high - low)


@jitable()
def mean_score(
    low: Any, high: Any, negatives: Any, positives: Any, negative_place: Any, positive_place: Any
) -> Any:
    """Of one bin, or of each."""
    places = negatives * negative_place + positives * positive_place
    return score_at(low, high, places / (negatives + positives))


@step(fastmath={"reassoc"})
def sum_of(values: Floats) -> float:
    """Free to add in any order, it uses vectors, which is quicker and also rounds less."""
    total = np.float64(0.0)  # when interpreted, a Python zero would raise as a divisor
    for at in range(len(values)):
        total += values[at]
    return total


def quantiles(bins: Bins, shares: ArrayLike) -> Floats:
    """As `numpy.quantile`: its default method for counts, and "inverted_cdf" for weights."""
    shares = np.asarray(shares, dtype=np.float64)
    return find_quantiles(*bins[:4], *bins[6:], shares.flatten()).reshape(shares.shape)


@kernel(interpretable=True)
def find_quantiles(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    negative_squares: Floats,
    positive_squares: Floats,
    shares: Floats,
) -> Floats:
    scores, through = np.empty(len(shares)), np.empty(len(low))
    total, is_counts, at, last = 0.0, True, 0, len(low) - 1
    for each in range(len(low)):
        mass = negatives[each] + positives[each]
        through[each] = total = total + mass
        is_counts &= mass == negative_squares[each] + positive_squares[each]
    for each in range(len(shares)):
        if last < 0:
            scores[each] = np.nan
            continue
        wanted = shares[each] * (total - 1.0 if is_counts else total)
        while at and through[at - 1] >= wanted:
            at -= 1
        while at < last and (through[at] <= wanted if is_counts else through[at] < wanted):
            at += 1
        mass = negatives[at] + positives[at]
        depth = wanted - (through[at] - mass)
        if not is_counts:
            scores[each] = score_at(low[at], high[at], min(max(depth / mass, 0.0), 1.0))
        # Each bin's first and last event have a known rank; the others lie evenly between.
        elif depth < mass - 1.0:
            scores[each] = (high[at] - low[at]) / (mass - 1.0) * depth + low[at]
        elif depth > mass - 1.0 and at < last:
            scores[each] = (low[at + 1] - high[at]) * (wanted - (through[at] - 1.0)) + high[at]
        else:
            scores[each] = high[at]
    return scores
