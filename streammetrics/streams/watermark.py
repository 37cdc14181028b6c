"""The watermark: how far a feed has got in event time, whatever its outliers say.

There is one rule, `_support_needed`: to move the watermark, a time needs an eighth of the events
that the feed would have brought on the way there. So a feed that keeps its pace, however slow, is
followed event by event, and a few percent of future timestamps are never enough.

`Watermark` applies the rule to events as they arrive. `watermark_of` applies it to counts of
events, where their order is unknown.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..core.layout import Ints
from ..core.state import contiguous
from ..formulas.jit import kernel, step
from .times import LATEST, MISSING, SECOND

NEVER, FOREVER = -(2**62), 2**62  # before and after every time, with room to add a duration
MAX_LEAP = 12 * 3600 * SECOND
MAX_PANES_AHEAD = 1024  # that are kept for outliers
SUPPORT = 1 / 8
MIN_SUPPORT = 8  # events, for a jump that the feed's pace does not explain
MIN_PACE_EVENTS = 32  # that a pace is measured over, however long they took
MAX_DOUBT = 48 * 3600 * SECOND  # longer than a time zone or a wrong date puts a clock ahead

# The words of a `Watermark`, in their saved order: its time, a later one that has VOTES, the last
# event's, and its own before its last jump. Then the pace, as EVENTS in SPAN. Then counts of
# events: late ones net of others, those on time, and those on time since the jump.
NOW, CANDIDATE, LAST, ORIGIN, SPAN, EVENTS, VOTES, BEHIND, ON_TIME, SINCE_JUMP = range(10)
_WORDS = 10
_MAX_SHORT_FORM = 3  # a time, and up to two that wait for support
_CERTAIN = 2**60  # events: the support of a time that is known to be right


def default_leap(size: int, lateness: int) -> int:
    """Disorder, and two windows, but at least a minute and never most of a day."""
    return lateness + min(max(2 * size, 60 * SECOND), MAX_LEAP)


@step()
def _support_needed(distance: int, events: int, span: int, leap: int) -> float:
    """How many events must bear out a move, if the feed has lately brought `events` in `span`.

    A gap costs no more than that recent stretch, so a feed that resumes is soon followed.
    """
    most = events * SUPPORT
    if distance > leap:
        most = max(most, min(max(events / 2, MIN_SUPPORT / 2), MIN_SUPPORT))
    return min(distance * (events * SUPPORT) / max(span, 1), most)


@step()
def _recent(events: int, span: int, leap: int) -> tuple[int, int]:
    """The same pace over no more than two leaps, so that older events fade."""
    while span > 2 * leap and events > MIN_PACE_EVENTS:
        events, span = events // 2, span // 2
    return events, span


@kernel()
def _observe(words: Ints, times: Ints, pane: int, lateness: int, leap: int) -> np.ndarray:
    late = np.zeros(len(times), np.bool_)
    now, candidate, last, origin, span, events, votes, behind, on_time, since_jump = words
    closed = (now - lateness) // pane * pane
    for row in range(len(times)):
        time = times[row]
        if time == MISSING:
            continue
        events += 1
        if now == NEVER:
            now = time
        # A time that needs support is the candidate, and later events vote for it or against.
        if votes:
            votes += 1 if time >= candidate else -1
        if time > now and not (votes and time >= candidate):
            if _support_needed(time - now, events, span, leap) <= 1:
                events, span = _recent(events, span + time - now, leap)
                now = time
            elif not votes:
                candidate, votes = time, 1
        elif time > now:
            distance = candidate - now
            run = min(time, last) - candidate  # of two events, as either may be an outlier
            has_slowed = votes >= MIN_SUPPORT and run >= min(distance, leap)
            if has_slowed or votes >= _support_needed(distance, events, span, leap):
                if distance > leap and votes >= MIN_SUPPORT / 2:
                    # A jump: the feed starts anew. Jumps in quick succession are undone as one.
                    if origin == FOREVER or since_jump > MIN_PACE_EVENTS:
                        origin = now
                    events, span, since_jump = votes, max(run, 0), votes - 1
                else:
                    events, span = _recent(events, span + distance, leap)
                now, votes = candidate, 0
        if now - lateness >= closed + pane:
            closed = (now - lateness) // pane * pane
        if time < closed:
            # Step back once more events have gone on behind the watermark than ever bore it out.
            behind += 1
            support = since_jump if time >= origin - leap else on_time
            if behind > support or (on_time < MIN_SUPPORT and time < now - span - leap):
                now, origin, span, events, votes, behind = time, FOREVER, 0, behind, 0, 0
                closed = (now - lateness) // pane * pane
        if time < closed:
            late[row] = True
        else:
            behind, on_time, since_jump = max(behind - 1, 0), on_time + 1, since_jump + 1
        last = time
    words[:] = now, candidate, last, origin, span, events, votes, behind, on_time, since_jump
    return late


@kernel()
def _newest_supported(times: Ints, counts: Ints, total: int, leap: int, doubt: int) -> int:
    total = max(total, counts.sum())
    # Outliers are at most an eighth of all events, or three. Among a handful there are none.
    outliers = max(total * SUPPORT, MIN_SUPPORT / 2 - 1) if total > MIN_SUPPORT else 0
    newer = counts.sum() - counts[0]
    now, events, span = times[0], counts[0], 0
    support, needed, run_start, gap = 0, 0.0, 0, 0
    for i in range(1, len(times)):
        distance = times[i] - times[i - 1]
        if not support or distance > leap:
            run_start, gap = times[i], times[i] - now
        support += counts[i]
        needed += _support_needed(distance, events, span, leap)
        has_slowed = times[i] - run_start > max(doubt, gap)
        if newer > outliers or support >= needed or has_slowed:
            if times[i] - now > leap and events > MIN_PACE_EVENTS:  # a busy feed starts anew
                events, span = 0, 0
            elapsed = times[i] - (now if events else run_start)
            events, span = _recent(events + support, span + elapsed, leap)
            now, support, needed = times[i], 0, 0.0
        newer -= counts[i]
    return now


def watermark_of(times: Any, counts: Any, total: int, leap: int, doubt: int = MAX_DOUBT) -> int:
    """The newest of these rising times that is no outlier, given how many events each stands for.

    `total` also counts older events. Without their order, a feed that falls to a trickle looks
    like a steady share of outliers, so it is followed only once it has lasted for `doubt`.

    >>> watermark_of([10, 20, 30, 5000], [100, 100, 100, 3], total=303, leap=60)
    30
    """
    if not len(times):
        return NEVER
    times, counts = (contiguous(np.asarray(each), np.int64) for each in (times, counts))
    return _newest_supported(times, counts, total, leap, doubt)


class Arrivals(NamedTuple):
    """The times of the last few events, which tell a trickle from outliers where counts cannot.

    Outliers are contradicted, since the feed goes on behind them. A feed that has slowed is not.
    """

    times: tuple[int, ...] = ()

    def followed_by(self, times: Ints) -> Arrivals:
        return Arrivals((*self.times, *times[-MIN_SUPPORT:].tolist())[-MIN_SUPPORT:])

    def joined(self, other: Arrivals) -> Arrivals:
        return max(self, other, key=lambda each: (each.oldest, each.times))

    @property
    def oldest(self) -> int:
        return min(self.times) if len(self.times) == MIN_SUPPORT else NEVER

    def watermark_of(
        self, times: Any, counts: Any, total: int, leap: int, doubt: int = MAX_DOUBT
    ) -> int:
        """`watermark_of`, without the wait for a trickle that nothing has contradicted."""
        newest = watermark_of(times, counts, total, leap, doubt)
        if self.oldest <= newest:
            return newest
        last = watermark_of(sorted(self.times), [1] * MIN_SUPPORT, MIN_SUPPORT + 1, leap)
        first = next((time for time in times if newest < time <= last), last)
        # After a gap they may yet be a burst of outliers, until they have lasted as long as it did.
        return last if first - newest <= max(leap, last - first) else newest


def saved_time(time: Any) -> int:
    """A field that must be a time, or a mark that is not set yet, less any length of time."""
    if type(time) is not int or not NEVER - 2 * LATEST <= time <= 2 * LATEST:
        raise ValueError("a time is off the calendar")
    return time


class Watermark:
    """How far a feed has got, from its events in their order. Times and lengths are microseconds.

    A pane closes once the watermark is `lateness` past its end, and its events are late from then
    on. A move of more than `leap` is a jump, which is undone if the feed goes on where it was.
    Batching changes nothing: events are judged one by one.

    >>> watermark = Watermark(pane=10, lateness=5, leap=100)
    >>> watermark.observe(np.array([1, 12, 9, 5000, 16, 9])).tolist(), watermark.closed_until
    ([False, False, False, False, False, True], 10)
    """

    def __init__(self, pane: int, lateness: int, leap: int, dumped: Any = (NEVER,)) -> None:
        self.pane, self.lateness, self.leap = pane, lateness, leap
        self.restore(dumped)

    @property
    def now(self) -> int:
        """The first timestamp may be an outlier, so this is NEVER until the second."""
        words = self._words
        return words.item(NOW) if words.item(ON_TIME) + words.item(BEHIND) > 1 else NEVER

    @property
    def newest(self) -> int:
        """`now`, or the last event's time if that is ahead: nothing has contradicted it yet."""
        return max(self._words.item(NOW), self._words.item(LAST))

    @property
    def resumed_at(self) -> int:
        """The last event's time, if it ends a run that has yet to move the watermark, or NEVER."""
        words = self._words
        is_run = words[VOTES] >= MIN_SUPPORT / 2 and words[LAST] >= words[CANDIDATE]
        return words.item(LAST) if is_run else NEVER

    @property
    def origin(self) -> int | None:
        """Where it was before its last jump, if that may yet be undone."""
        return None if self._words[ORIGIN] == FOREVER else self._words.item(ORIGIN)

    @property
    def support(self) -> int:
        """How many events have come on time."""
        return self._words.item(ON_TIME)

    @property
    def trusted_until(self) -> int:
        """Panes that start after this hold only outliers, so far."""
        return max(self._words.item(NOW) + self.leap, self._words.item(LAST))

    @property
    def closed_until(self) -> int:
        """The end of the newest closed pane. An event before this is late."""
        return self.closed_at(self.now)

    def closed_at(self, now: int) -> int:
        return (now - self.lateness) // self.pane * self.pane

    def observe(self, times: Ints) -> np.ndarray:
        """Follow these events, in their order. True for each that is late."""
        return _observe(
            self._words, contiguous(times, np.int64), self.pane, self.lateness, self.leap
        )

    def observe_unordered(self, times: Ints) -> None:
        """Follow events whose order means nothing."""
        if len(times) > 1:
            times = np.sort(times) if (times[1:] < times[:-1]).any() else times
            newest = watermark_of(times, np.ones_like(times), len(times), self.leap)
            times = times[: times.searchsorted(newest, "right")]
        self.observe(times)

    def follow_run(self) -> None:
        """Jump to such a run, since the feed has fallen silent and so does not go on behind it."""
        if (last := self.resumed_at) > NEVER:
            words = self._words
            words[[ORIGIN, NOW, SPAN]] = words[NOW], words[CANDIDATE], last - words[CANDIDATE]
            words[[EVENTS, SINCE_JUMP, VOTES]] = words[VOTES], words[VOTES], 0

    def advance(self, time: int) -> None:
        """Move on to a time that is known to be right, and so is never undone."""
        words, now = self._words, self.now
        if time > now:
            if now != NEVER and words[EVENTS]:
                words[SPAN] += min(time - now, self.leap)
            words[VOTES] *= words[CANDIDATE] > time
            words[NOW], words[ORIGIN], words[ON_TIME] = time, FOREVER, _CERTAIN

    def dump(self) -> list[int]:
        """`now`, and then the evidence for it, if there is any."""
        words = self._words.tolist()
        if not words[EVENTS]:
            return [self.now]
        return [NEVER, words[NOW]] if self.now == NEVER else words

    def restore(self, dumped: list[int]) -> None:
        """Go on from what `dump` gave, or raise ValueError."""
        if 0 < len(dumped) <= _MAX_SHORT_FORM:
            now, *ahead = map(saved_time, dumped)
            if now == NEVER and ahead:  # a first event
                dumped = [ahead[0], NEVER, ahead[0], FOREVER, 0, 1, 0, 0, 1, 1]
            else:
                marks = now, min(ahead, default=NEVER), max(ahead, default=NEVER), FOREVER
                dumped = [*marks, 0, len(ahead), len(ahead), 0, _CERTAIN * (now != NEVER), 0]
        words = np.array(msgspec.convert(dumped, list[int]), np.int64)
        if len(words) != _WORDS or not 0 <= min(dumped[SPAN:]) <= max(dumped[SPAN:]) < FOREVER:
            raise ValueError("a watermark is malformed")
        for time in dumped[: ORIGIN + (dumped[ORIGIN] != FOREVER)]:
            saved_time(time)
        self._words = words
