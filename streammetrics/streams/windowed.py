"""`Windowed`: tumbling and sliding windows of event time, beside the lifetime total."""

from __future__ import annotations

import copy
import heapq
import math
from collections.abc import Hashable, Iterator
from datetime import datetime
from typing import Any, Self

import numpy as np

from ..accumulators.report import Report
from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.columns import check_lengths
from ..core.errors import StreamMetricsError
from ..core.layout import Ints
from . import tables
from .clock import FOREVER, NEVER, WITNESSES, EventClock, default_leap
from .grouping import runs
from .panes import joined, slide, window_starts
from .slice_keys import is_one_value
from .times import MISSING, MOST_SECONDS, as_datetime, duration, instant, instants, spelt
from .wrapper import ABSENT, FIELDS, Wrapper

MOST_PANES = 1_000_000
MOST_PANES_IN_WINDOW = 100_000
MOST_PANES_AHEAD = 1024  # of events that are set aside
BUSY_PANES = 3  # kept ready for events; the others rest
_MARKS = ("_late", "_lost_ahead", "_reach", "_settled", "_horizon", "_dropped", "_handed")


class Windowed(Wrapper):
    """The template's figures for each window of event time.

    Windows are `size` long, half open, and aligned to the epoch in UTC; with a `step`, one starts
    that often. With a `lateness`, a window closes once the feed is that far past its end, and
    events that come after that count as `late` and reach only the total. A lone event more than
    `max_leap` ahead of the feed is set aside. With no lateness, nothing closes and order does not
    matter. Windows older than `retention` are dropped. Windows get fewer bins as they multiply,
    unless `window_bins` fixes the number.

    >>> from streammetrics import BinaryMetrics
    >>> w = Windowed(BinaryMetrics(), size="1h")
    >>> w.update_many([0, 1], [0.1, 0.8], time=["2025-01-01T09:10", "2025-01-01T09:50"])
    >>> w.update(1, 0.3, time="2025-01-01T10:05")
    >>> [(start.hour, state.accuracy()) for start, state in w.windows()]
    [(9, 1.0), (10, 0.0)]
    """

    OWN, BUDGET = "time", 1 << 22

    def __init__(
        self,
        template: Accumulator,
        size: Any = "1h",
        step: Any = None,
        lateness: Any = None,
        retention: Any = None,
        *,
        max_leap: Any = None,
        window_bins: int | None = None,
    ) -> None:
        super().__init__(template, window_bins)
        self._size = duration(size, "size")
        self._step = self._size if step is None else duration(step, "step")
        self._lateness = None if lateness is None else duration(lateness, "lateness")
        self._retention = None if retention is None else duration(retention, "retention")
        self._pane = math.gcd(self._size, self._step)
        self._check_lengths()
        leap = default_leap(self._size, self._lateness or 0)
        leap = leap if max_leap is None else duration(max_leap, "max_leap")
        self._clock = EventClock(self._pane, self._lateness or 0, leap)
        self._panes: dict[int, Any] = {}  # by their start over their length
        self._late = self._lost_ahead = 0
        self._reach = NEVER  # the newest time vouched for by `advance` or by a merged state
        self._settled: int | None = None  # how far a join has released its events
        self._horizon = NEVER  # where retention starts
        self._dropped = NEVER  # before this, panes are gone; after it, they wait for `pop_closed`
        self._handed: int | None = None  # the end of the last window that `pop_closed` covered
        self._looked_at = 0  # how much of the waiting list is known to close nothing
        self._busy: list[int] = []  # the panes that took events last
        self._plain_seconds = MOST_SECONDS
        if isinstance(self._total, Wrapper):
            self._plain_keys = self._total._plain_keys
        self._fit((self._retention or 0) // self._pane)

    def _check_lengths(self) -> None:
        size, step = spelt(self._size), spelt(self._step)
        if not 0 < self._step <= self._size:
            raise StreamMetricsError(
                f"size is {size} and step is {step}; both must be above 0, and step at most size."
            )
        if self._size // self._pane > MOST_PANES_IN_WINDOW:
            raise StreamMetricsError(
                f"A size of {size} with a step of {step} cuts a window into more than "
                f"{MOST_PANES_IN_WINDOW:,} panes. Use a longer step that divides the size."
            )
        if self._retention is not None and self._retention < self._size:
            raise StreamMetricsError(
                f"retention is {spelt(self._retention)}, less than one window of {size}. "
                'It is a length of time, such as "7d".'
            )

    @property
    def settings(self) -> dict[str, Any]:
        lengths = {
            "size": self._size,
            "step": self._step,
            "lateness": self._lateness,
            "retention": self._retention,
            "max_leap": self._clock.leap,
        }
        spellings = {name: None if us is None else spelt(us) for name, us in lengths.items()}
        return {"template": self._template, **spellings, "window_bins": self._fixed_bins}

    def _find_binary(self) -> Any:
        return self._total._binary if isinstance(self._total, Wrapper) else super()._find_binary()

    def _read_key(self, key: Any) -> Hashable:
        return (self._total if isinstance(self._total, Wrapper) else super())._read_key(key)

    def _read_time(self, time: Any) -> int:
        if time is ABSENT:
            raise self._absent()
        time = instant(time, "time", self._missing)
        if len(self._panes) >= MOST_PANES:
            self._check_room(np.array([time]))
        return time

    def _check_room(self, times: np.ndarray) -> None:
        room = MOST_PANES - len(self._panes)
        if len(times) > room and len(times := times[times != MISSING]):
            if (times.max() - times.min()) // self._pane + 2 <= room:
                return
            panes = {pane for pane, _ in runs(times // self._pane)} - self._panes.keys()
            if len(panes) > max(room, 0):
                raise StreamMetricsError(
                    f"These times need more than {MOST_PANES:,} windows, one each "
                    f"{spelt(self._pane)}. Use a larger size or step, or set a retention."
                )

    def _tag(self, batch: Batch, own: Any) -> Batch:
        if is_one_value(own):
            times = np.full(batch.size, instant(own, "time", self._missing))
        else:
            times = instants(own, "time", self._missing)
        check_lengths(y_true=batch.columns[0], time=times)
        self._check_room(times)
        if self._missing == "skip" and (absent := times == MISSING).any():
            skipped = absent if batch.skipped is None else absent | batch.skipped
            batch = batch._replace(skipped=skipped)
        return batch._replace(columns=(*batch.columns, times))

    def _tag_waiting(self, batch: Batch, keys: list[Hashable], times: Ints) -> Batch:
        self._looked_at = 0
        if isinstance(self._total, Wrapper):
            batch = self._total._tag_waiting(batch, keys, times)
        return batch._replace(columns=(*batch.columns, times))

    def _add(self, batch: Batch) -> None:
        times = batch.columns[-1]
        batch = batch._replace(columns=batch.columns[:-1])
        self._total.add(batch)
        late = self._judge(times)
        if late.any():
            self._late += _events_in(batch.take(late))
        unplaced = late | (times < self._dropped)
        if unplaced.any():
            batch, times = batch.take(~unplaced), times[~unplaced]
        found = list(runs(times // self._pane))
        self._open([pane for pane, _ in found])
        for pane, rows in found:
            self._panes[pane].add(batch.take(rows))
            self._was_busy(pane)
        self._tidy()

    def _update_now(self, own: Any, event: tuple[Any, ...], options: dict[str, Any]) -> None:
        time = self._read_time(own)
        if time == MISSING:
            columns = {name: [value] for name, value in options.items()}
            return self.update_many(*([value] for value in event), **columns, time=None)
        before = self._total.count if self._lateness is not None else 0
        self._total.update(*event, **options)
        if self._lateness is not None and self._judge(np.array([time]))[0]:
            self._late += self._total.count - before
        elif time >= self._dropped:
            is_new = time // self._pane not in self._panes
            self._open([time // self._pane])
            self._panes[time // self._pane].update(*event, **options)
            if is_new or self._retention is not None:
                self._tidy()

    def _judge(self, times: np.ndarray) -> np.ndarray:
        """Move the clock, if events move it. True for each event that is late."""
        if self._lateness is None:
            return np.zeros(len(times), bool)
        if self._settled is None:
            return self._clock.observe(times)
        return (times < self._clock.closed_until) & (times != MISSING)

    def _open(self, panes: list[int]) -> None:
        if new := [pane for pane in panes if pane not in self._panes]:
            if self._retention is None:
                self._fit(len(self._panes) + len(new))
            self._panes.update((pane, self._new_part()) for pane in new)
            self._plain_seconds = MOST_SECONDS if len(self._panes) < MOST_PANES else 0.0

    def _was_busy(self, pane: int) -> None:
        if pane not in self._busy:
            idle, self._busy = self._busy[BUSY_PANES - 1 :], [pane, *self._busy[: BUSY_PANES - 1]]
            if idle and isinstance(state := self._panes.get(idle[0]), Wrapper):
                state._rest()

    def _thin_parts(self) -> None:
        for state in self._panes.values():
            self._thin(state)

    def _believed_until(self) -> int:
        if self._lateness is None or self._settled is not None:
            return FOREVER
        return max(self._clock.believed_until, self._reach)

    def _newest_crowded_pane(self) -> int:
        """Without a clock, retention counts back from here, so a wild time cannot empty it."""
        newest = heapq.nlargest(WITNESSES, self._panes)
        for pane, earlier in zip(newest, [*newest[1:], NEVER], strict=False):
            is_near = (pane - earlier - 1) * self._pane <= self._clock.leap
            if is_near or self._panes[pane].count >= WITNESSES:
                return pane * self._pane
        return newest[-1] * self._pane if len(newest) == WITNESSES else NEVER

    def _tidy(self) -> None:
        """Drop what is past retention, and the farthest of too many panes that are set aside."""
        if self._lateness is not None and len(self._panes) > MOST_PANES_AHEAD:
            last = self._believed_until() // self._pane
            for pane in sorted(pane for pane in self._panes if pane > last)[MOST_PANES_AHEAD:]:
                self._lost_ahead += self._panes.pop(pane).count
        if self._retention is None:
            return
        if self._lateness is not None:
            oldest_open = self._clock.closed_until + self._pane - self._size
            horizon = min(self._clock.now - self._retention, oldest_open)
        elif self._settled is not None:
            horizon = self._settled - self._retention
        else:
            horizon = max(self._newest_crowded_pane(), self._reach) - self._retention
        previous, self._horizon = self._horizon, max(self._horizon, horizon - horizon % self._pane)
        if self._lateness is None:
            self._drop(self._horizon)
        elif self._handed is None:  # a first `pop_closed` may follow this very update
            self._drop(previous)
        else:
            self._drop(min(self._horizon, self._handed + self._pane - self._size))

    def _drop(self, before: int) -> None:
        if before > self._dropped:
            self._dropped = before
            self._panes = self._within(before, FOREVER)

    def _within(self, start: int, end: int) -> dict[int, Any]:
        """The panes that overlap a stretch of time."""
        first, stop = start // self._pane, -(-end // self._pane)
        return {pane: state for pane, state in self._panes.items() if first <= pane < stop}

    def _shown(self) -> dict[int, Any]:
        self._flush()
        return self._within(self._horizon, self._believed_until() + 1)

    def advance(self, time: Any) -> None:
        """Move the clock to `time` with no event: a heartbeat, or the end of a feed."""
        moment = instant(time)
        with self._lock:
            self._flush()
            self._move_to(moment)

    def _move_to(self, moment: int) -> None:
        self._reach = max(self._reach, moment)
        if self._settled is not None:
            self._settled = max(self._settled, moment)
        if self._lateness is not None:
            self._clock.advance(moment)
        self._tidy()

    def follow_clock(self) -> None:
        """From now on only `advance` moves the clock, and windows are provisional until it passes.

        `LabelJoin` calls this, since it knows when a window's last event has been released.
        """
        with self._lock:
            self._flush()
            if self._settled is None:
                self._settled = self._clock.now

    def _keep_step_with(self, other: Windowed) -> None:
        """Start a new slice's windows where `advance` has brought the total's."""
        if other._settled is not None:
            self.follow_clock()
        if other._reach != NEVER:
            self._move_to(other._reach)

    @property
    def closed_until(self) -> datetime | None:
        """Windows that end by this time are closed. None if none can be yet."""
        with self._lock:
            self._flush()
            return None if self._clock.now == NEVER else as_datetime(self._clock.closed_until)

    @property
    def late(self) -> int:
        """How many events came after their window had closed. They are in the total."""
        with self._lock:
            self._flush()
            return self._late

    @property
    def set_aside(self) -> int:
        """How many events are stamped too far ahead of the feed. They are in the total."""
        with self._lock:
            self._flush()
            last = self._believed_until() // self._pane
            ahead = (state.count for pane, state in self._panes.items() if pane > last)
            return self._lost_ahead + sum(ahead)

    @property
    def expired(self) -> int:
        """How many events belong to windows past retention. They are in the total."""
        with self._lock:
            shown = sum(state.count for state in self._shown().values())
            return self._total.count - self._late - self.set_aside - shown

    @property
    def nbytes(self) -> int:
        """The memory that the counts and the histograms take."""
        with self._lock:
            self._flush()
            return sum(getattr(each, "nbytes", 0) for each in (self._total, *self._panes.values()))

    def _windows(self, panes: dict[int, Any], first: int, last: int) -> Iterator[tuple[int, Any]]:
        """The windows of these panes that start from the time `first` to the time `last`."""
        length = self._size // self._pane
        starts = window_starts(sorted(panes), length, self._step // self._pane)
        wanted = (start for start in starts if first <= start * self._pane <= last)
        return ((start * self._pane, state) for start, state in slide(panes, wanted, length))

    def _all_windows(self) -> Iterator[tuple[int, Any]]:
        return self._windows(self._shown(), self._horizon, FOREVER)

    def windows(self) -> list[tuple[datetime, Any]]:
        """The start and a snapshot of each window that has events, oldest first, open or closed."""
        with self._lock:
            return [(as_datetime(start), state) for start, state in self._all_windows()]

    def panes(self) -> list[tuple[datetime, Any]]:
        """The same for the pieces that windows are made of, which hold each event only once."""
        with self._lock:
            panes = sorted(self._shown().items())
            return [(as_datetime(pane * self._pane), state.copy()) for pane, state in panes]

    def pop_closed(self) -> list[tuple[datetime, Any]]:
        """The windows that have closed since the last call. `windows` still lists them."""
        with self._lock:
            if self._lateness is None or not self._may_have_closed():
                return []
            self._flush()
            handed, closed = self._handed or 0, self._clock.closed_until
            first = max(self._dropped, NEVER if self._handed is None else handed - self._size + 1)
            found = self._windows(self._within(first, closed), first, closed - self._size)
            windows = [(as_datetime(start), state) for start, state in found]
            self._handed = closed
            self._tidy()
            return windows

    def _may_have_closed(self) -> bool:
        """Spares a caller who asks after every event the cost of a batch for each."""
        times = self._waiting[self._looked_at + FIELDS - 1 :: FIELDS]
        self._looked_at += FIELDS * len(times)
        return self._clock.closed_at(round(max(self._clock.dump() + times))) != self._handed

    def between(self, start: Any, end: Any) -> Any:
        """One state for the events from `start` up to `end`, both moved outwards to whole steps."""
        first, stop = instant(start, "start"), instant(end, "end")
        if first > stop:
            raise StreamMetricsError(f"start is {start!r}, which is after the end, {end!r}.")
        with self._lock:
            self._flush()
            return self._between(first, stop) if first < stop else self._template.empty()

    def last(self, length: Any) -> Any:
        """One state for the newest `length` of event time, in whole steps, the current one too."""
        length = duration(length, "length")
        with self._lock:
            end = -(-max(self._reach, self._clock.now) // self._pane)
            end = max([end, *(pane + 1 for pane in self._shown())]) * self._pane
            return self._between(end - length, end)

    def _between(self, start: int, end: int) -> Any:
        if start < self._horizon and self.expired:
            raise StreamMetricsError(
                f"Windows before {as_datetime(self._horizon).isoformat()} are past retention. "
                "Ask for a later time, or use total() for the whole lifetime."
            )
        panes = self._within(start, min(end, self._believed_until() + 1))
        return joined(panes[pane] for pane in sorted(panes)) or self._template.empty()

    def _status(self, end: int) -> dict[str, bool]:
        """What a report says of the window that ends at this time."""
        is_waiting = self._settled is not None and end + self._clock.lateness > self._settled
        return {"closed": end <= self._clock.closed_until, "provisional": is_waiting}

    def report(self) -> Report:
        """The total's report, with a row for each window in `tables["windows"]`."""
        with self._lock:
            return tables.windowed_report(self)

    def to_frame(self, library: str = "pandas") -> Any:
        """A row for each window, or each slice of one, for "pandas", "polars" or "pyarrow"."""
        with self._lock:
            rows = tables.window_rows(self, intervals=False)
        return tables.as_frame(rows, self._template.settings.get("by"), library)

    def scale(self, factor: float) -> None:
        with self._lock:
            self._flush()
            for state in (self._total, *self._panes.values()):
                state.scale(factor)

    def _merge(self, other: Self) -> None:
        """The clock, and what `pop_closed` has handed over, stay this state's own."""
        super()._merge(other)
        self._late += other._late
        self._lost_ahead += other._lost_ahead
        self._reach = max(self._reach, other._reach, other._clock.now, *other._clock.suspects)
        settled = [each for each in (self._settled, other._settled) if each is not None]
        self._settled = min(settled, default=None)
        # A window that either side has dropped would be only part of the truth.
        self._horizon = max(self._horizon, other._horizon)
        self._drop(other._dropped)
        theirs = other._within(self._dropped, FOREVER)
        self._open(list(theirs))
        for pane, state in theirs.items():
            self._panes[pane]._merge(state)
            self._was_busy(pane)
        self._tidy()

    def copy(self) -> Self:
        with self._lock:
            twin = super().copy()
            twin._clock = copy.deepcopy(self._clock)
            twin._panes = {pane: state.copy() for pane, state in self._panes.items()}
            twin._thin_parts()
            return twin

    def _dump(self) -> dict[str, Any]:
        fields = super()._dump() | {name[1:]: getattr(self, name) for name in _MARKS}
        if self._handed is None:
            fields["dropped"] = self._horizon
        panes = sorted(self._within(fields["dropped"], FOREVER).items())
        return fields | {
            "clock": self._clock.dump(),
            "panes": [[pane, state.__getstate__()[1]] for pane, state in panes],
        }

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        for name in _MARKS:
            mark = fields[name[1:]]
            setattr(self, name, None if mark is None and name in _OPTIONAL else int(mark))
        self._clock.restore(fields["clock"])
        self._open([int(pane) for pane, _ in fields["panes"]])
        for pane, dumped in fields["panes"]:
            self._panes[pane]._restore(dumped)
            self._was_busy(pane)


_OPTIONAL = ("_settled", "_handed")


def _events_in(batch: Batch) -> int:
    kept = batch.kept()[0]
    return kept.size if kept.trials is None else int(kept.trials.sum())
