"""How far a metric would move on another sample of the same size, and the interval that follows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import Literal, NamedTuple, Self

from .confusion import ratio

# Below these counts an interval is marked thin: its coverage was not shown to hold there.
MIN_OUTCOMES = 10  # successes, and failures, of a proportion
MIN_CLASS_COUNT, MIN_WEIGHTED_CLASS_COUNT = 50, 200


class Interval(tuple[float, float]):
    """`(low, high)`. `thin` is True if it rests on too few events to be relied on.

    >>> low, high = interval = Interval((0.2, 0.9), thin=True)
    >>> interval, interval.thin
    ((0.2, 0.9), True)
    """

    thin: bool

    def __new__(cls, ends: Iterable[float], thin: bool = False) -> Self:
        interval = super().__new__(cls, ends)
        interval.thin = bool(thin)
        return interval

    def holding(self, bounds: tuple[float, float] | None) -> Interval:
        """Widened, if need be, to take in all that a histogram leaves open."""
        if bounds is None or math.isnan(self[0]):
            return self
        return Interval((min(self[0], bounds[0]), max(self[1], bounds[1])), self.thin)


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
        value, reach = self.value, z * math.sqrt(self.variance)
        if math.isnan(value):
            ends = math.nan, math.nan
        elif self.scale == "f1":  # F1 is a rising function of Jaccard, which is a proportion
            low, high = wilson(value / (2.0 - value), self.trials, z)
            ends = 2.0 * low / (1.0 + low), 2.0 * high / (1.0 + high)
        elif self.scale == "logit" and 0.0 < value < 1.0 and reach >= 0.0:
            factor = _growth(reach / (value * (1.0 - value)))
            ends = value / (value + (1.0 - value) * factor), value / (value + (1 - value) / factor)
        elif self.scale in ("share", "logit"):
            ends = wilson(value, self.trials, z)
        elif self.scale == "log" and value > 0.0:
            ends = value / _growth(reach / value), value * _growth(reach / value)
        else:
            ends = value - reach, value + reach
        return Interval(map(float, ends), self.thin).holding(self.bounds)


def _growth(exponent: float) -> float:
    return math.exp(min(exponent, 700.0))


def z_of(confidence: float) -> float:
    """How many standard errors on each side hold this share of a normal distribution."""
    return -NormalDist().inv_cdf((1.0 - confidence) / 2.0)


def p_value(gap: float, variance: float) -> float:
    """The probability of a gap at least this wide, either way, if there were none."""
    if variance == 0.0 and not math.isnan(gap):
        return 0.0 if gap else 1.0
    return math.erfc(abs(gap) / math.sqrt(2.0 * variance))


def effective(weight: float, squares: float) -> float:
    """Kish's count: how many events of equal weight would tell as much."""
    return weight / squares * weight if squares > 0.0 else 0.0


def wilson(share: float, trials: float, z: float) -> tuple[float, float]:
    if not trials:
        return 0.0, 1.0
    pull = z * z / trials
    centre = (share + pull / 2.0) / (1.0 + pull)
    reach = math.sqrt(pull * (max(share * (1.0 - share), 0.0) + pull / 4.0)) / (1.0 + pull)
    return (
        max(centre - reach, 0.0) if share > 0.0 else 0.0,
        min(centre + reach, 1.0) if share < 1.0 else 1.0,
    )


def unevenness(effective_count: float, count: float) -> float:
    """The share of the events that uneven weights cost: 0 if all are equal."""
    return max(1.0 - effective_count / count, 0.0) if count else 0.0


def proportion(
    hits: float, misses: float, hit_squares: float, miss_squares: float, uneven: float
) -> Spread:
    """`hits / (hits + misses)`, from the weights and the squared weights of the two outcomes."""
    total = float(hits + misses)
    share, rest = ratio(float(hits), total), ratio(float(misses), total)
    variance = ratio(float(max(hit_squares * rest**2 + miss_squares * share**2, 0.0)), total**2)
    if share * rest > 0.0 and variance > 0.0:
        trials = share * rest / variance
    else:
        trials = effective(total, hit_squares + miss_squares)
    fewest = min(effective(hits, hit_squares), effective(misses, miss_squares))
    # A small sample tends to lack the rare large weights, and so to overrate itself. The 6 comes
    # from simulation.
    trials /= 1.0 + 6.0 * uneven / max(fewest, MIN_OUTCOMES)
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


def is_thin(effective_count: float, count: float) -> bool:
    """Whether a class has too few events for a metric that is a mean over them."""
    has_equal_weights = unevenness(effective_count, count) < 0.001
    least = MIN_CLASS_COUNT if has_equal_weights else MIN_WEIGHTED_CLASS_COUNT
    return effective_count < least - 1e-6


def share_of_events(
    hits: float, misses: float, hit_squares: float, miss_squares: float, count: int
) -> Spread:
    """`proportion`, where each of the `count` events is a hit or a miss."""
    uneven = unevenness(effective(hits + misses, hit_squares + miss_squares), count)
    return proportion(hits, misses, hit_squares, miss_squares, uneven)
