"""The difference between two metrics, and `compare`, for states of different events."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ..core.accumulator import Accumulator, check_confidence
from ..core.errors import StreamMetricsError
from ..formulas.intervals import Interval, Spread, p_value, z_of

_UNKNOWN = Spread(math.nan, math.nan, "plain", thin=True)


@dataclass(frozen=True)
class Difference:
    """A metric of a, minus that of b. `p_value` is two-sided, and meant for a single look."""

    value: float
    interval: Interval
    p_value: float

    @property
    def is_clear(self) -> bool:
        """True if the interval leaves out zero, and rests on enough events."""
        return (self.interval[0] > 0.0 or self.interval[1] < 0.0) and not self.interval.thin

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "n/a"
        if math.isnan(self.p_value):
            return f"{self.value:+.4g}"
        low, high = self.interval
        thin = ", too few events" if self.interval.thin else ""
        return f"{self.value:+.4g} ({low:+.4g} to {high:+.4g}, p = {self.p_value:.2g}{thin})"

    def within(self, bounds: tuple[float, float] | None) -> Difference:
        """This difference, claiming no more than is known: that its value lies in `bounds`."""
        if bounds is None or math.isnan(self.p_value):
            return self
        p = 1.0 if bounds[0] <= 0.0 <= bounds[1] else self.p_value
        return Difference(self.value, self.interval.holding(bounds), p)


def difference_bounds(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    """The bounds of a minus b, from the bounds of each."""
    return a[0] - b[1], a[1] - b[0]


class Differences(dict[str, Difference]):
    """A `Difference` for each metric. Prints one to a line."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:<{width}}  {difference}" for name, difference in self.items())


def overall_snapshot(state: Any) -> Accumulator:
    """A copy of the plain state of all the events, from inside any join, slices and windows."""
    try:
        overall = state.overall
    except AttributeError:
        raise StreamMetricsError(
            f"A {type(state).__name__} is not a streammetrics state."
        ) from None
    return overall().copy()


def compare(a: Accumulator, b: Accumulator, confidence: float = 0.95) -> Differences:
    """Each metric of `a` minus that of `b`, where the two counted different events.

    That fits the arms of an experiment, or this week and last. For two models on the same events,
    `Comparison` is far sharper. A metric that has no interval gets only its `value`.

    >>> import streammetrics as sm
    >>> a, b = sm.BinaryMetrics(), sm.BinaryMetrics()
    >>> a.update_counts([100, 400], [500, 500], [0.2, 0.8])
    >>> b.update_counts([150, 350], [500, 500], [0.2, 0.8])
    >>> print(compare(a, b)["accuracy"])
    +0.1 (+0.06214 to +0.1375, p = 2.3e-07)
    """
    z = z_of(check_confidence(confidence))
    a, b = overall_snapshot(a), overall_snapshot(b)
    ours, theirs, our_spreads, their_spreads = a.figures(), b.figures(), a.spreads(), b.spreads()
    differences = Differences()
    for name in (name for name in ours if name in theirs):
        spreads = our_spreads.get(name, _UNKNOWN), their_spreads.get(name, _UNKNOWN)
        differences[name] = unpaired_difference(ours[name] - theirs[name], *spreads, z)
    if not differences:
        kinds = f"A {type(a).__name__} and a {type(b).__name__}"
        raise StreamMetricsError(f"{kinds} have no metric in common.")
    our_bounds, their_bounds = a.approximations(), b.approximations()
    for name, difference in differences.items():
        if (key := f"{name}_bounds") in our_bounds and key in their_bounds:
            differences[name] = difference.within(
                difference_bounds(our_bounds[key], their_bounds[key])
            )
    return differences


def unpaired_difference(gap: float, a: Spread, b: Spread, z: float) -> Difference:
    """Newcombe's way, which keeps the lopsidedness of the two intervals."""
    (low_a, high_a), (low_b, high_b) = a.interval(z), b.interval(z)
    down = math.hypot(a.value - low_a, high_b - b.value)
    up = math.hypot(high_a - a.value, b.value - low_b)
    error = (down if gap > 0.0 else up) / z
    ends = Interval((gap - down, gap + up), a.thin or b.thin)
    return Difference(gap, ends, p_value(gap, error * error))
