"""`Windowed`: tumbling and sliding windows of event time, beside the lifetime total."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ..core.errors import StreamMetricsError
from ..core.report import Report
from . import tables
from .panes import joined, slide, window_starts
from .timed import TimedEvents
from .times import as_datetime, duration, instant
from .watermark import FOREVER, MAX_LEAP, NEVER
from .wrapper import FIELDS, TIME

BUSY_FEED = 100  # after this many events, a lone one far ahead is wild rather than the newest


class Windowed(TimedEvents):
    """The template's figures for each window of event time.

    Windows are `size` long, half open, and aligned to the epoch in UTC; with a `step`, one starts
    that often. With a `lateness`, a window closes once the feed is that far past its end, and
    events that come after that count as `late` and reach only the total. A lone event more than
    `max_leap` ahead of the feed is set aside. With no lateness, order does not matter, and only a
    `LabelJoin` closes windows. Windows older than `retention` are dropped. Windows get fewer bins
    as they multiply, unless `window_bins` fixes the number.

    >>> from streammetrics import BinaryMetrics
    >>> w = Windowed(BinaryMetrics(), size="1h")
    >>> w.update_many([0, 1], [0.1, 0.8], time=["2025-01-01T09:10", "2025-01-01T09:50"])
    >>> w.update(1, 0.3, time="2025-01-01T10:05")
    >>> [(start.hour, state.accuracy()) for start, state in w.windows()]
    [(9, 1.0), (10, 0.0)]
    """

    @property
    def closed_until(self) -> datetime | None:
        """The time by which a window must end to be closed, or None if none can be yet."""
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
            # A rolling total holds fewer events than its windows do.
            return max(self._total.count - self._late - self.set_aside - shown, 0)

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
        """The start and a snapshot of each piece that windows are made of; no two overlap."""
        with self._lock:
            panes = sorted(self._shown().items())
            return [(as_datetime(pane * self._pane), state.copy()) for pane, state in panes]

    def pop_closed(self) -> list[tuple[datetime, Any]]:
        """The windows that have closed since the last call. `windows` still lists them."""
        with self._lock:
            if not self._has_clock or not self._may_have_closed():
                return []
            self._flush()
            handed, closed = self._handed or 0, self._clock.closed_until
            first = max(self._dropped, NEVER if self._handed is None else handed - self._size + 1)
            found = self._windows(self._within(first, closed), first, closed - self._size)
            windows = [(as_datetime(start), state) for start, state in found]
            self._handed = closed
            self._expire()
            return windows

    def _may_have_closed(self) -> bool:
        """Spares a caller who asks after every event the cost of a batch for each."""
        times = self._waiting[self._looked_at + TIME :: FIELDS]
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
            starts = [pane * self._pane for pane in self._shown()]
            is_busy = self._total.count >= BUSY_FEED
            if is_busy and (vouched := self._newest_vouched_for()) is not None:
                starts = [start for start in starts if start <= vouched + MAX_LEAP]
            # A join's clock stands just past the last moment that it has released.
            reached = max(self._reach, self._clock.now) - (self._settled is not None)
            end = -(-reached // self._pane) * self._pane
            end = max([end, *(start + self._pane for start in starts)])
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
        return tables.windowed_report(self.copy())

    def to_frame(self, library: str = "pandas") -> Any:
        """A row for each window, or each slice of one, for "pandas", "polars" or "pyarrow"."""
        rows = tables.window_rows(self.copy(), intervals=False)
        return tables.as_frame(rows, self._template.settings.get("by"), library)
