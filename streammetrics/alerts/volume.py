"""How many events one slice's next window should bring."""

from __future__ import annotations

import math
from typing import NamedTuple

import msgspec

from .series import DAY, HISTORY_BLOCKS, Count, upper_tail

WEEK = 7 * DAY
UNKNOWN = -1
MIN_WINDOWS = 6


class Volume(NamedTuple):
    """The events of one window."""

    events: int
    expected: int

    @property
    def lost(self) -> int:
        return self.expected - self.events


def p_value_of_fall(
    count: int, expected: int, dispersion: float = 1.0, degrees_of_freedom: float = math.inf
) -> float:
    """The root of a count has a variance of 1/4 at any size, and `expected` is a count too."""
    return upper_tail(
        (math.sqrt(expected) - math.sqrt(count)) / math.sqrt(dispersion / 2.0), degrees_of_freedom
    )


class VolumeHistory(msgspec.Struct, array_like=True):
    """`week` holds the smallest window of each of the last 168 hours, at `hour % 168`."""

    last: list[Count] = []
    week: list[int] = msgspec.field(default_factory=lambda: [UNKNOWN] * WEEK)
    hour: int | None = None
    lowest: int = 0
    windows: Count = 0
    dispersion: float = 1.0

    def __post_init__(self) -> None:
        if len(self.week) != WEEK or len(self.last) > self.windows:
            raise ValueError("a history of volume is malformed")

    def expected(self, hour: int) -> int:
        """The median of three windows, or less if this hour was quiet a day or a week ago."""
        if self.windows < MIN_WINDOWS or not self.last:
            return 0
        expected = sorted(self.last)[len(self.last) // 2]
        for seen in self.week[(hour - DAY) % WEEK], self.week[hour % WEEK]:
            if UNKNOWN < seen < expected:
                expected = seen
        return expected

    def p_value(self, count: int, expected: int) -> float:
        degrees_of_freedom = min(self.windows, 2 * HISTORY_BLOCKS) / 2.0
        return p_value_of_fall(count, expected, max(self.dispersion, 1.0), degrees_of_freedom)

    def enter(self, hour: int) -> None:
        """File away the hour that has ended."""
        if self.hour is not None:
            self.week[self.hour % WEEK] = self.lowest
            for skipped in range(max(self.hour + 1, hour - WEEK), hour):
                self.week[skipped % WEEK] = UNKNOWN
        self.hour, self.lowest = hour, UNKNOWN

    def learn(self, count: int, is_frozen: bool) -> None:
        """A fall that is being reported still enters `week`: if it comes daily, it is normal."""
        if count < self.lowest or self.lowest == UNKNOWN:
            self.lowest = count
        if is_frozen:
            return
        last = self.last
        self.windows += 1
        if len(last) >= 2:  # a second difference is blind to the slope of a daily cycle
            bend = math.sqrt(count) - 2.0 * math.sqrt(last[-1]) + math.sqrt(last[-2])
            seen = bend * bend / 1.5
            if self.windows > MIN_WINDOWS:
                seen = min(seen, 16.0 * max(self.dispersion, 1.0))
            self.dispersion += (seen - self.dispersion) / min(self.windows - 2, HISTORY_BLOCKS)
        last.append(count)
        del last[:-3]
