"""How far a feed of several partitions has got, in event time."""

from __future__ import annotations

import time

from ..core.layout import Ints
from ..io.sources import Status
from ..streams.times import SECOND, as_datetime
from ..streams.watermark import NEVER, Watermark

POSTS, SENDERS = "http", "senders"  # the partitions of posted events, and of posted states
MIN_ESTABLISHED = 100  # events on time, after which much older ones that are posted are a backfill

MAX_CLOCK_STEP, JUMP_DOUBTED_FOR = SECOND, 300 * SECOND


class HostClock:
    """The system's time, except that a jump is followed only once it has lasted.

    Until then the time runs on by the monotonic clock, which tells a jump from a wait.
    """

    def __init__(self) -> None:
        self._agreed = NEVER, 0  # when the two clocks last agreed, and the offset between them

    def read(self) -> int:
        steady = time.monotonic_ns() // 1000
        offset = time.time_ns() // 1000 - steady
        since, trusted = self._agreed
        if abs(offset - trusted) > MAX_CLOCK_STEP and steady - since < JUMP_DOUBTED_FOR:
            return steady + trusted
        self._agreed = steady, offset
        return steady + offset


wall_time = HostClock().read


def shown(time: int | None) -> str | None:
    """ISO text, or None for a time that has not come."""
    return None if time is None or time < NEVER // 2 else as_datetime(time).isoformat()


class FeedClock:
    """One `Watermark` for each partition, kept in `dumps`. The slowest one that matters decides.

    A partition stops mattering when it has nothing to read and has been silent for `idle`. One
    that is behind, or whose source is down, is waited for however long that takes.

    `POSTS` and `SENDERS` each stand for many clients. After an outage they come back one by one,
    each with its backlog, so the first to do so moves the watermark only once `idle` has passed.
    """

    def __init__(self, pane: int, lateness: int, leap: int, idle: int, has_source: bool) -> None:
        self.dumps: dict[str, list[int]] = {}
        self.status = Status() if has_source else Status(connected=True)
        self._lengths = pane, lateness, leap
        self._leap, self._idle, self.started = leap, idle, wall_time()
        self._heard: dict[str, int] = {}
        self._held: dict[str, tuple[int, int]] = {}  # at what time, and until when

    def _watermark(self, partition: str) -> Watermark:
        return Watermark(*self._lengths, self.dumps.get(partition, [NEVER]))

    def observe(self, partition: str, times: Ints, wall: int) -> None:
        """Times ahead of the host's clock are outliers, however many there are."""
        if len(times) and times.max() > wall + self._leap:
            times = times[times <= wall + self._leap]
        watermark = self._watermark(partition)
        if partition in (POSTS, SENDERS) and len(times) and watermark.support >= MIN_ESTABLISHED:
            # A backfill may outnumber the feed. Only a jump that the host's clock does not bear
            # out may still be undone.
            is_sure = watermark.origin is None or watermark.now >= wall - self._leap
            oldest = (watermark.now if is_sure else watermark.origin or 0) - self._leap
            times = times[times >= oldest] if times.min() < oldest else times
        if len(times):
            silence = wall - self._heard.get(partition, NEVER)
            if watermark.now > NEVER and silence >= self._idle and partition in (POSTS, SENDERS):
                self._held[partition] = watermark.now, wall + self._idle
            if partition == SENDERS:  # a state does not keep the order of its events
                watermark.observe_unordered(times)
            else:
                watermark.observe(times)
            self.dumps[partition], self._heard[partition] = watermark.dump(), wall

    def advance(self, partition: str, wall: int) -> None:
        """Note events that have no time but that of their arrival."""
        self.dumps[partition], self._heard[partition] = [wall], wall

    def follow_runs(self, wall: int) -> None:
        """Follow each idle partition to its last few events, though they came after a gap."""
        for partition, (_, is_idle) in self.partitions(wall).items():
            if is_idle and (watermark := self._watermark(partition)).resumed_at > NEVER:
                watermark.follow_run()
                self.dumps[partition] = watermark.dump()

    def forget_future(self, wall: int) -> None:
        """Drop the watermarks that were set while the host's clock was wrong."""
        for partition, dump in [*self.dumps.items()]:
            if dump[0] > wall + self._leap:
                del self.dumps[partition]
                self._held.pop(partition, None)

    @property
    def newest(self) -> int:
        return max((dump[0] for dump in self.dumps.values()), default=NEVER)

    @property
    def is_caught_up(self) -> bool:
        status = self.status
        return status.ended or (status.connected and all(status.caught_up.values()))

    @property
    def trusted_until(self) -> int:
        return max((self._watermark(name).trusted_until for name in self.dumps), default=NEVER)

    def _silence(self, wall: int) -> int:
        return wall - max(self._heard.values(), default=self.started)

    def is_silent(self, wall: int) -> bool:
        return self._silence(wall) >= self._idle

    def partitions(self, wall: int) -> dict[str, tuple[int, bool]]:
        """Each partition's watermark, and whether it is idle."""
        caught_up, found = self.status.caught_up, {}
        for name in {**caught_up, **self.dumps}:
            is_silent = wall - self._heard.get(name, self.started) >= self._idle
            is_over = self.status.ended and name in caught_up
            is_idle = is_over or (is_silent and caught_up.get(name, True))
            held, until = self._held.get(name, (NEVER, NEVER))
            found[name] = held if wall < until else self.dumps.get(name, [NEVER])[0], is_idle
        return found

    def reached(self, wall: int, most_drift: int = 0) -> int:
        """The time that the feed has reached, or NEVER.

        When all is silent, that runs on with the wall clock for up to `most_drift`.
        """
        if not (self.status.connected or self.status.ended):
            return NEVER
        partitions = self.partitions(wall).values()
        if waited_for := [now for now, is_idle in partitions if not is_idle]:
            return min(waited_for)
        return NEVER if self.newest == NEVER else self.newest + min(self._silence(wall), most_drift)
