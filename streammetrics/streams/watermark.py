"""`Watermark`: how far a feed has got, which events are late, and which times to disbelieve."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.layout import Ints
from ..core.state import contiguous
from ..formulas.jit import kernel
from .times import LATEST, MISSING, SECOND

NEVER, FOREVER = -(2**62), 2**62  # before and after every time, with room to add a duration
MIN_CONFIRMATIONS = 3  # events in a row that make a leap believable
MAX_LEAP = 12 * 3600 * SECOND
NOW, SUSPECTS, FIRST_SUSPECT = range(3)  # the words of a clock; suspects are in rising order


def default_leap(size: int, lateness: int) -> int:
    """Disorder, and two windows, but at least a minute and never most of a day."""
    return lateness + min(max(2 * size, 60 * SECOND), MAX_LEAP)


@kernel()
def _observe(words: Ints, times: Ints, pane: int, lateness: int, leap: int) -> np.ndarray:
    late = np.zeros(len(times), np.bool_)
    now, count, suspects = words[NOW], words[SUSPECTS], words[FIRST_SUSPECT:]
    closed = (now - lateness) // pane * pane
    for row in range(len(times)):
        time = times[row]
        if time == MISSING:
            continue
        if time > now + leap:
            place = count
            while place and suspects[place - 1] > time:
                suspects[place] = suspects[place - 1]
                place -= 1
            suspects[place] = time
            count += 1
            # Even a first event may be wild, so a new clock waits for a second.
            if count >= (2 if now == NEVER else MIN_CONFIRMATIONS):
                now = suspects[0]
                while count and suspects[0] <= now + leap:
                    now, count = suspects[0], count - 1
                    for place in range(count):
                        suspects[place] = suspects[place + 1]
        elif time >= closed:  # the feed goes on where it was, so the suspects were wild
            now, count = max(now, time), 0
        if now - lateness >= closed + pane:
            closed = (now - lateness) // pane * pane
        late[row] = time < closed
    words[NOW], words[SUSPECTS] = now, count
    return late


def saved_time(time: Any) -> int:
    """A field that must be a time, or a mark that is not set yet, less any length of time."""
    if type(time) is not int or not NEVER - 2 * LATEST <= time <= 2 * LATEST:
        raise ValueError("a time is off the calendar")
    return time


def saved_clock(dumped: Any) -> list[int]:
    """A field that must be what `EventClock.dump` gives."""
    if not 0 < len(dumped) <= MIN_CONFIRMATIONS:
        raise ValueError("a clock is malformed")
    return [*map(saved_time, dumped)]


class Watermark:
    """The newest believable event time of a feed. All times and lengths are microseconds.

    A pane closes once the clock is `lateness` past its end, and its events are late from then on.
    An event more than `leap` ahead does not move the clock, unless three come in a row. Batching
    changes nothing: events are judged one by one.

    >>> clock = Watermark(pane=10, lateness=5, leap=100)
    >>> clock.observe(np.array([1, 12, 9, 5000, 16, 9])).tolist(), clock.closed_until
    ([False, False, False, False, False, True], 10)
    """

    def __init__(self, pane: int, lateness: int, leap: int) -> None:
        self.pane, self.lateness, self.leap = pane, lateness, leap
        self._words = np.zeros(FIRST_SUSPECT + MIN_CONFIRMATIONS, np.int64)
        self._words[NOW] = NEVER

    @property
    def now(self) -> int:
        """NEVER until it has started."""
        return self._words.item(NOW)

    @property
    def suspects(self) -> list[int]:
        """The times of the latest events, if they leapt ahead and nothing has contradicted them."""
        return self._words[FIRST_SUSPECT:][: self._words[SUSPECTS]].tolist()

    @property
    def closed_until(self) -> int:
        """The end of the newest closed pane. An event before this is late."""
        return self.closed_at(self.now)

    def closed_at(self, now: int) -> int:
        return (now - self.lateness) // self.pane * self.pane

    @property
    def believed_until(self) -> int:
        """Panes that start after this hold only wild events, so far."""
        return max([self.now + self.leap, *self.suspects])

    def observe(self, times: Ints) -> np.ndarray:
        """Move on through these events, in their order. True for each that is late."""
        return _observe(
            self._words, contiguous(times, np.int64), self.pane, self.lateness, self.leap
        )

    def advance(self, time: int) -> None:
        """Move on to a time that is known to be right. The clock never goes back."""
        if time > self.now:
            self.restore([time, *(later for later in self.suspects if later > time + self.leap)])

    def dump(self) -> list[int]:
        return [self.now, *self.suspects]

    def restore(self, dumped: list[int]) -> None:
        now, *suspects = dumped
        self._words[: FIRST_SUSPECT + len(suspects)] = now, len(suspects), *sorted(suspects)
