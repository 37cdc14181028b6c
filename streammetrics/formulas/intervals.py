"""How far a metric would move on another sample of the same size, and the interval that follows.

Each number is a float, or an array with an entry for each slice or window.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import Literal, NamedTuple, Self

from .confusion import ratio
from .elementwise import Number, at_least, at_most, exp, sqrt, where

CONFIDENCE = 0.95  # in reports
# Below these counts an interval is marked thin: its coverage was not shown to hold there.
MIN_OUTCOMES = 10  # successes, and failures, of a proportion
MIN_CLASS_COUNT, MIN_WEIGHTED_CLASS_COUNT = 50, 200


class Interval(tuple[float, float]):
    """`(low, high)`. `thin` is True if it rests on too few events to be relied on.

    >>> low, high = interval = Interval((0.2, 0.9), thin=True)
    >>> interval, interval.thin
    ((0.2, 0.9), True)
    """

    thin = False

    def __new__(cls, ends: Iterable[float], thin: bool = False) -> Self:
        interval = tuple.__new__(cls, ends)
        if thin:  # the others need no dict
            interval.thin = True
        return interval

    def holding(self, bounds: tuple[float, float] | None) -> Interval:
        """Widened, if need be, to take in all that a histogram leaves open."""
        return Interval(_widen(self[0], self[1], bounds), self.thin)


def _widen(
    low: Number, high: Number, bounds: tuple[Number, Number] | None
) -> tuple[Number, Number]:
    return (low, high) if bounds is None else (at_most(low, bounds[0]), at_least(high, bounds[1]))


class Spread(NamedTuple):
    """A metric with its sampling variance.

    `scale` is where its error is nearest to symmetric. `trials` is the effective number of events
    behind a metric from 0 to 1, which still bounds it where the variance is zero or unknown.
    Its intervals always hold `bounds`.
    """

    value: float
    variance: float
    scale: Literal["share", "f1", "logit", "log", "plain"]
    thin: bool
    trials: float = 0.0
    bounds: tuple[float, float] | None = None

    def interval(self, z: float) -> Interval:
        """The values within `z` standard errors, on the metric's own scale."""
        return Interval(map(float, self.ends(z)), self.thin)

    def ends(self, z: float) -> tuple[Number, Number]:
        value, reach = self.value, z * sqrt(self.variance)
        if self.scale == "f1":  # F1 is a rising function of Jaccard, which is a proportion
            low, high = wilson(value / (2.0 - value), self.trials, z)
            low, high = 2.0 * low / (1.0 + low), 2.0 * high / (1.0 + high)
        elif self.scale in ("share", "logit"):
            low, high = wilson(value, self.trials, z)
        else:
            low, high = value - reach, value + reach
        if self.scale == "logit":
            is_inside, rest = (value > 0.0) & (value < 1.0) & (reach >= 0.0), 1.0 - value
            factor = _growth(ratio(reach, value * rest))
            low = where(is_inside, ratio(value, value + rest * factor), low)
            high = where(is_inside, ratio(value, value + ratio(rest, factor)), high)
        elif self.scale == "log":
            factor = _growth(ratio(reach, value))
            low = where(value > 0.0, ratio(value, factor), low)
            high = where(value > 0.0, value * factor, high)
        return _widen(low, high, self.bounds)


def _growth(exponent: Number) -> Number:
    return exp(at_most(exponent, 700.0))


def z_of(confidence: float) -> float:
    """How many standard errors on each side hold this share of a normal distribution."""
    return -NormalDist().inv_cdf((1.0 - confidence) / 2.0)


def p_value(gap: float, variance: float) -> float:
    """The probability of a gap at least this wide, either way, if there were none."""
    if variance == 0.0 and not math.isnan(gap):
        return 0.0 if gap else 1.0
    return math.erfc(abs(gap) / math.sqrt(2.0 * variance))


def effective(weight: Number, squares: Number) -> Number:
    """Kish's count: how many events of equal weight would tell as much."""
    return where(squares > 0.0, ratio(weight, squares) * weight, 0.0)


def wilson(share: Number, trials: Number, z: float) -> tuple[Number, Number]:
    """From 0 to 1 if there are no trials, and NaN for a share of NaN."""
    pull = ratio(z * z, trials)
    centre = (share + pull / 2.0) / (1.0 + pull)
    reach = sqrt(pull * (at_least(share * (1.0 - share), 0.0) + pull / 4.0)) / (1.0 + pull)
    is_open = (trials == 0.0) & (share == share)
    return (
        where(is_open | (share <= 0.0), 0.0, at_least(centre - reach, 0.0)),
        where(is_open | (share >= 1.0), 1.0, at_most(centre + reach, 1.0)),
    )


def unevenness(effective_count: Number, count: Number) -> Number:
    """The share of the events that uneven weights cost: 0 if all are equal."""
    return where(count > 0, at_least(1.0 - ratio(effective_count, 1.0 * count), 0.0), 0.0)


def proportion(
    hits: Number, misses: Number, hit_squares: Number, miss_squares: Number, uneven: Number
) -> Spread:
    """`hits / (hits + misses)`, from the weights and the squared weights of the two outcomes."""
    total = hits + misses
    share, rest = ratio(hits, total), ratio(misses, total)
    variance = ratio(at_least(hit_squares * rest**2 + miss_squares * share**2, 0.0), total**2)
    trials = where(
        (share * rest > 0.0) & (variance > 0.0),
        ratio(share * rest, variance),
        effective(total, hit_squares + miss_squares),
    )
    fewest = at_most(effective(hits, hit_squares), effective(misses, miss_squares))
    # A small sample tends to lack the rare large weights, and so to overrate itself. The 6 comes
    # from simulation.
    trials = trials / (1.0 + 6.0 * uneven / at_least(fewest, MIN_OUTCOMES))
    return Spread(share, variance, "share", fewest < MIN_OUTCOMES - 1e-6, trials)


def confusion_spreads(
    counts: tuple[float, ...], squares: tuple[float, ...], uneven: float
) -> dict[str, Spread]:
    """The metrics that are proportions, from tn, fp, fn, tp and their squared weights."""
    (tn, fp, fn, tp), (tn2, fp2, fn2, tp2) = counts, squares
    jaccard = proportion(tp, fp + fn, tp2, fp2 + fn2, uneven)
    slope = 2.0 / (1.0 + jaccard.value) ** 2
    f1 = 2.0 * jaccard.value / (1.0 + jaccard.value)
    return {
        "accuracy": proportion(tn + tp, fp + fn, tn2 + tp2, fp2 + fn2, uneven),
        "error_rate": proportion(fp + fn, tn + tp, fp2 + fn2, tn2 + tp2, uneven),
        "precision": proportion(tp, fp, tp2, fp2, uneven),
        "recall": proportion(tp, fn, tp2, fn2, uneven),
        "specificity": proportion(tn, fp, tn2, fp2, uneven),
        "false_positive_rate": proportion(fp, tn, fp2, tn2, uneven),
        "f1": Spread(f1, jaccard.variance * slope**2, "f1", jaccard.thin, jaccard.trials),
        "jaccard": jaccard,
    }


def is_thin(effective_count: Number, count: Number) -> Number:
    """Whether a class has too few events for a metric that is a mean over them."""
    has_equal_weights = unevenness(effective_count, count) < 0.001
    least = where(has_equal_weights, MIN_CLASS_COUNT, MIN_WEIGHTED_CLASS_COUNT)
    return effective_count < least - 1e-6


def share_of_events(
    hits: float, misses: float, hit_squares: float, miss_squares: float, count: int
) -> Spread:
    """`proportion`, where each of the `count` events is a hit or a miss."""
    uneven = unevenness(effective(hits + misses, hit_squares + miss_squares), count)
    return proportion(*map(float, (hits, misses, hit_squares, miss_squares, uneven)))
