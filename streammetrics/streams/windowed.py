"""`Windowed`: tumbling and sliding windows of event time, beside the lifetime total."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.codec import saved_count
from ..core.errors import Setting, StreamMetricsError
from ..core.inputs import TIME
from ..core.report import Report
from . import tables
from .grouping import add_runs, count_events, for_each, runs
from .panes import joined, slide, window_starts
from .partitioned import Partitioned
from .state_array import ObjectArray
from .times import LATEST, MISSING, SECOND, as_datetime, duration, format_duration, instant
from .versions import add_versions
from .watermark import (
    FOREVER,
    MAX_PANES_AHEAD,
    MIN_SUPPORT,
    NEVER,
    Arrivals,
    Watermark,
    default_leap,
    saved_time,
)
from .wrapper import TIME_FIELD

MAX_PANES = 1_000_000
MAX_PANES_IN_WINDOW = 100_000
ACTIVE_PANES = 3  # kept ready for events; the others are compacted
PANES_AT_ONCE = 16
_COUNTS, _OPTIONAL = ("_late", "_lost_ahead"), ("_settled", "_handed")
_MARKS = (*_COUNTS, "_reach", "_horizon", "_dropped", *_OPTIONAL)


class Windowed(Partitioned):
    """The template's metrics for each window of event time.

    Windows are `size` long, half open, and aligned to the epoch in UTC; with a `step`, one starts
    that often. With an allowed `lateness`, a window closes once the watermark is that far past
    its end. Events that come after that count as `late` and reach only the total. Outliers do
    not move the watermark, and those more than `max_leap` ahead are set aside. With no lateness,
    order does not matter, and only a `LabelJoin` closes windows. Windows older than `retention` are
    dropped. Windows get fewer bins as they multiply, and more where their scores crowd.
    `window_bins` fixes the number; with `strict_bins=False`, crowded windows still exceed it.

    >>> from streammetrics import BinaryMetrics
    >>> w = Windowed(BinaryMetrics(), size="1h")
    >>> w.update_many([0, 1], [0.1, 0.8], time=["2025-01-01T09:10", "2025-01-01T09:50"])
    >>> w.update(1, 0.3, time="2025-01-01T10:05")
    >>> [(start.hour, state.accuracy()) for start, state in w.windows()]
    [(9, 1.0), (10, 0.0)]
    """

    BIN_BUDGET, table = 1 << 22, "windows"
    _parts: ObjectArray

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
        strict_bins: bool = True,
    ) -> None:
        super().__init__(template, TIME, window_bins, strict_bins)
        self.has_windows = True
        self._size = duration(size, Setting("size"))
        self._step = self._size if step is None else duration(step, Setting("step"))
        self._lateness = None if lateness is None else duration(lateness, Setting("lateness"))
        self._retention = None if retention is None else duration(retention, Setting("retention"))
        self._pane = math.gcd(self._size, self._step)
        self._check_lengths()
        leap = default_leap(self._size, self._lateness or 0)
        leap = leap if max_leap is None else duration(max_leap, Setting("max_leap"))
        self._arrivals = Arrivals()
        self._watermark = Watermark(self._pane, self._lateness or 0, leap)
        self._parts = ObjectArray({})
        self._late = self._lost_ahead = 0
        self._reach = NEVER  # the newest time confirmed by `advance` or by a merged state
        self._settled: int | None = None  # how far a join has released its events
        self._horizon = NEVER  # where retention starts
        self._dropped = NEVER  # before this, panes are gone; after it, they wait for `pop_closed`
        self._handed: int | None = None  # the end of the last window that `pop_closed` covered
        self._scanned = 0  # how much of the buffer is known to close nothing
        self._active: list[int] = []  # the panes that took events last
        self._fit_budget((self._retention or 0) // self._pane)

    def _check_lengths(self) -> None:
        size, step = format_duration(self._size), format_duration(self._step)
        if not 0 < self._step <= self._size:
            raise StreamMetricsError(
                Setting("size")
                + f" is {size} and "
                + Setting("step")
                + f" is {step}; both must be above 0, and step at most size."
            )
        if self._size // self._pane > MAX_PANES_IN_WINDOW:
            raise StreamMetricsError(
                f"A size of {size} with a step of {step} cuts a window into more than "
                f"{MAX_PANES_IN_WINDOW:,} panes. Use a longer step that divides the size."
            )
        if self._retention is not None and self._retention < self._size:
            raise StreamMetricsError(
                Setting("retention") + f" is {format_duration(self._retention)}, less than one "
                f"window of {size}. "
                'It is a length of time, such as "7d".'
            )

    @property
    def settings(self) -> dict[str, Any]:
        lengths = {
            "size": self._size,
            "step": self._step,
            "lateness": self._lateness,
            "retention": self._retention,
            "max_leap": self._watermark.leap,
        }
        spellings = {
            name: None if us is None else format_duration(us) for name, us in lengths.items()
        }
        bins = {"window_bins": self._fixed_bins, "strict_bins": self._strict_bins}
        return {"template": self._template, **spellings, **bins}

    @property
    def _has_clock(self) -> bool:
        """Windows close by their own events, or by a join."""
        return self._lateness is not None or self._settled is not None

    @property
    def _is_bounded_by_retention(self) -> bool:
        """Retention alone bounds the panes, since none waits for `pop_closed`."""
        return not self._has_clock and 0 < (self._retention or 0) < MAX_PANES * self._pane

    @property
    def _panes(self) -> dict[int, Any]:
        """By their start over their length. Copies share them, so they are only to be read."""
        return self._parts.states

    @property
    def recency(self) -> str:
        return type(self).__name__

    # Taking events

    @property
    def room(self) -> float:
        """Each event may open a pane."""
        return min(
            super().room,
            math.inf if self._is_bounded_by_retention else MAX_PANES - len(self._panes),
        )

    def _check(self, *arguments: Any) -> Batch:
        with self._lock:
            batch = super()._check(*arguments)
            self._check_room(batch.columns[-1])
            return batch

    def _check_room(self, times: np.ndarray) -> None:
        room = MAX_PANES - len(self._panes)
        if (
            len(times) > room
            and not self._is_bounded_by_retention
            and len(times := times[times != MISSING])
        ):
            if (times.max() - times.min()) // self._pane + 2 <= room:
                return
            panes = {pane for pane, _ in runs(times, self._pane)} - self._panes.keys()
            if len(panes) > max(room, 0):
                raise StreamMetricsError(
                    f"These times need more than {MAX_PANES:,} windows, one each "
                    f"{format_duration(self._pane)}. Use a larger size or step, or a retention."
                )

    def _drain(self) -> list[list[Any]]:
        self._scanned = 0
        return super()._drain()

    def _route(self, batch: Batch, times: Any) -> None:
        self._arrivals = self._arrivals.followed_by(times)
        late = None if self._lateness is None else self._find_late(times)
        is_placed = times >= self._dropped
        if late is not None and late.any():
            self._late += count_events(batch, late)
            is_placed &= ~late
        if not is_placed.all():
            batch, times = batch.take(is_placed), times[is_placed]
        found = list(runs(times, self._pane))
        if self._is_bounded_by_retention and len(found) > PANES_AT_ONCE:
            # Settle the horizon first, so that the panes behind it need never be made.
            self._expire({pane: count_events(batch, rows) for pane, rows in found})
            found = [(pane, rows) for pane, rows in found if pane >= self._dropped // self._pane]
        self._place(batch, found)

    def _place(self, batch: Batch, found: list[tuple[int, Any]]) -> None:
        has_new = self._open_panes([pane for pane, _ in found])
        for some in _few_at_a_time(found):
            add_runs(batch, [(self._parts.own(pane), rows) for pane, rows in some])
            for pane, _ in some:
                self._mark_active(pane, is_fed=True)
        if has_new:
            self._limit_ahead()
        self._expire()

    def _find_late(self, times: np.ndarray) -> np.ndarray:
        """With a lateness: move the watermark, if events move it. True for each late event."""
        closed, origin = self._watermark.closed_until, self._watermark.origin
        is_behind = (times < closed) & (times != MISSING)
        if self._settled is not None:
            return is_behind
        late = self._watermark.observe(times)
        if (reopened := is_behind & ~late).any():
            # It has stepped back. The pane that a jump closed stays closed: it may be handed over.
            first = times[reopened].min() if origin is None else origin + self._pane
            self._reopen(int(first) // self._pane * self._pane)
        return late

    def _reopen(self, start: int) -> None:
        self._horizon, self._dropped = min(self._horizon, start), min(self._dropped, start)
        if self._handed is not None:
            self._handed = min(self._handed, start)

    def _open_panes(self, panes: list[int]) -> bool:
        """True if any of these panes is new."""
        if new := [pane for pane in panes if pane not in self._panes]:
            if self._retention is None:
                self._fit_budget(len(self._panes) + len(new))
            self._panes.update((pane, self._new_part()) for pane in new)
        return bool(new)

    def _mark_active(self, pane: int, is_fed: bool = False) -> None:
        if pane not in self._active:
            idle, self._active = (
                self._active[ACTIVE_PANES - 1 :],
                [pane, *self._active[: ACTIVE_PANES - 1]],
            )
            if idle and self._is_nested and idle[0] in self._panes:
                self._panes[idle[0]].compact(self._n_parts, is_fed)

    # The watermark and retention

    def _trusted_until(self) -> int:
        if self._lateness is None or self._settled is not None:
            return FOREVER
        return max(self._watermark.trusted_until, self._reach)

    def _newest_supported(
        self, total: int, arriving: dict[int, int], arrivals: Arrivals | None = None
    ) -> int:
        """By the counts of the panes and of `arriving` events: the start of the feed's newest."""
        counts = Counter({pane: state.count for pane, state in self._panes.items()})
        counts.update(arriving)
        panes = sorted(counts)
        starts = [pane * self._pane for pane in panes]
        leap = max(self._watermark.leap, self._pane)
        arrivals = arrivals or self._arrivals
        newest = arrivals.watermark_of(starts, [counts[pane] for pane in panes], total, leap)
        return newest - newest % self._pane

    def _is_trickle(self) -> bool:
        """Whether only the last arrivals vouch for the newest panes."""
        total = self._total.count
        return self._newest_supported(total, {}) != self._newest_supported(total, {}, Arrivals())

    def _limit_ahead(self) -> None:
        """Drop the farthest of too many panes that are set aside."""
        if self._lateness is not None and len(self._panes) > MAX_PANES_AHEAD:
            last = self._trusted_until() // self._pane
            for pane in sorted(pane for pane in self._panes if pane > last)[MAX_PANES_AHEAD:]:
                self._lost_ahead += self._panes.pop(pane).count

    def _expire(self, arriving: dict[int, int] | None = None) -> None:
        if self._retention is None:
            return
        if self._has_clock:
            oldest_open = self._watermark.closed_until + self._pane - self._size
            horizon = min(self._watermark.now - self._retention, oldest_open)
        else:
            horizon, total = self._reach - self._retention, self._total.count
            panes = [*self._panes, *(arriving or ())]
            may_move = panes and max(panes) > (self._horizon + self._retention) // self._pane
            # Dropping cannot be undone, so even among a handful of events, outliers are doubted.
            if may_move and (len(panes) > 1 or total > MIN_SUPPORT):
                newest = self._newest_supported(max(total, MIN_SUPPORT + 1), arriving or {})
                horizon = max(horizon, newest - self._retention)
        previous, self._horizon = self._horizon, max(self._horizon, horizon - horizon % self._pane)
        if not self._has_clock:
            self._drop(self._horizon)
        elif self._handed is None:  # a first `pop_closed` may follow this very update
            self._drop(previous)
        else:
            self._drop(min(self._horizon, self._handed + self._pane - self._size))

    def _drop(self, before: int) -> None:
        if before > self._dropped:
            self._dropped = before
            self._parts.fill(self._panes_within(before, FOREVER))

    def _panes_within(self, start: int, end: int) -> dict[int, Any]:
        """The panes that overlap a stretch of time."""
        first, stop = start // self._pane, -(-end // self._pane)
        return {pane: state for pane, state in self._panes.items() if first <= pane < stop}

    def _visible_panes(self) -> dict[int, Any]:
        self.flush()
        return self._panes_within(self._horizon, self._trusted_until() + 1)

    def advance(self, time: Any) -> None:
        """Move the watermark to `time` with no event: a heartbeat, or the end of a feed."""
        moment = instant(time)
        with self._lock:
            self.flush()
            self._move_to(moment)

    def _move_to(self, moment: int) -> None:
        self._reach = max(self._reach, moment)
        if self._settled is not None:
            self._settled = max(self._settled, moment)
        if self._has_clock:
            self._watermark.advance(moment)
        self._expire()

    def follow_clock(self) -> None:
        """Let only `advance` move the watermark. Windows are provisional until it passes them.

        `LabelJoin` calls this, since it knows when a window's last event has been released.
        """
        with self._lock:
            self.flush()
            if self._settled is None:
                self._settled = self._watermark.now

    def start_from(self, other: Self) -> None:
        """Start a new slice's windows where `advance` has brought those of the total, `other`."""
        if other._settled is not None:
            self.follow_clock()
        if other._reach != NEVER:
            self._move_to(other._reach)

    # Reading

    @property
    def closed_until(self) -> datetime | None:
        """The time by which a window must end to be closed, or None if none can be yet."""
        with self._lock:
            self.flush()
            return (
                None if self._watermark.now == NEVER else as_datetime(self._watermark.closed_until)
            )

    @property
    def late(self) -> int:
        """How many events came after their window had closed. They are in the total."""
        with self._lock:
            self.flush()
            return self._late

    @property
    def set_aside(self) -> int:
        """How many events are stamped too far ahead of the feed. They are in the total."""
        with self._lock:
            self.flush()
            last = self._trusted_until() // self._pane
            ahead = (state.count for pane, state in self._panes.items() if pane > last)
            return self._lost_ahead + sum(ahead)

    @property
    def expired(self) -> int:
        """How many events belong to windows past retention. They are in the total."""
        with self._lock:
            shown = sum(state.count for state in self._visible_panes().values())
            # A rolling total holds fewer events than its windows do.
            return max(self._total.count - self._late - self.set_aside - shown, 0)

    def _windows(self, panes: dict[int, Any], first: int, last: int) -> Iterator[tuple[int, Any]]:
        """The windows of these panes that start from the time `first` to the time `last`."""
        length = self._size // self._pane
        starts = window_starts(sorted(panes), length, self._step // self._pane)
        wanted = (start for start in starts if first <= start * self._pane <= last)
        return ((start * self._pane, state) for start, state in slide(panes, wanted, length))

    def _all_windows(self) -> Iterator[tuple[int, Any]]:
        return self._windows(self._visible_panes(), self._horizon, FOREVER)

    def windows(self) -> list[tuple[datetime, Any]]:
        """The start and a snapshot of each window that has events, oldest first, open or closed."""
        with self._lock:
            return [(as_datetime(start), state) for start, state in self._all_windows()]

    def panes(self) -> list[tuple[datetime, Any]]:
        """The start and a snapshot of each piece that windows are made of; no two overlap."""
        with self._lock:
            panes = sorted(self._visible_panes().items())
            return [(as_datetime(pane * self._pane), state.copy()) for pane, state in panes]

    def pop_closed(self) -> list[tuple[datetime, Any]]:
        """The windows that have closed since the last call. `windows` still lists them."""
        with self._lock:
            if not self._has_clock or not self._may_have_closed():
                return []
            self.flush()
            handed, closed = self._handed or 0, self._watermark.closed_until
            first = max(self._dropped, NEVER if self._handed is None else handed - self._size + 1)
            found = self._windows(self._panes_within(first, closed), first, closed - self._size)
            windows = [(as_datetime(start), state) for start, state in found]
            self._handed = closed if self._handed is None else max(handed, closed)
            self._expire()
            return windows

    def _may_have_closed(self) -> bool:
        """Spares a caller who asks after every event the cost of a batch for each."""
        values, width = self._buffer.values, self._buffer.width
        times = values[self._scanned + TIME_FIELD :: width]
        self._scanned += width * len(times)
        times += self._deferred.values()
        moments = [self._watermark.newest, *(round(time * SECOND) for time in times)]
        closed = self._watermark.closed_at(max(moments))
        return closed != self._handed or min(moments) < closed  # a late event may undo a jump

    def between(self, start: Any, end: Any) -> Any:
        """One state for the events from `start` up to `end`, both moved outwards to whole steps."""
        first, stop = instant(start, "start"), instant(end, "end")
        if first > stop:
            raise StreamMetricsError(f"start is {start!r}, which is after the end, {end!r}.")
        with self._lock:
            self.flush()
            return self._between(first, stop) if first < stop else self._template.empty()

    def last(self, length: Any) -> Any:
        """One state for the newest `length` of event time, in whole steps, the current one too."""
        length = duration(length, "length")
        with self._lock:
            starts = [pane * self._pane for pane in self._visible_panes()]
            # The pane in progress may hold too few events so far to support its own time.
            newest = self._newest_supported(self._total.count, {}) + self._pane
            starts = [
                start for start in starts if start <= max(newest, self._reach, self._watermark.now)
            ]
            # A join's watermark stands just past the last moment that it has released.
            reached = max(self._reach, self._watermark.now) - (self._settled is not None)
            end = -(-reached // self._pane) * self._pane
            end = max([end, *(start + self._pane for start in starts)])
            return self._between(end - length, end)

    def recent(self, length: Any) -> Any:
        retention = self.settings["retention"] or length
        return self.last(min(length, retention, key=duration))

    def event_counts(self) -> dict[str, Any]:
        with self._lock:
            return super().event_counts() | {"late": self.late, "set_aside": self.set_aside}

    def match_versions(self) -> list[Any]:
        with self._lock:
            self.flush()
            panes = sorted(self._visible_panes().items())
            return [window for _, pane in panes for window in pane.match_versions()]

    def closing_windows(self) -> Self | None:
        return self if self._has_clock and self._step == self._size else None

    def _between(self, start: int, end: int) -> Any:
        if start < self._horizon and self.expired:
            raise StreamMetricsError(
                f"Windows before {as_datetime(self._horizon).isoformat()} are past retention. "
                "Ask for a later time, or use total() for the whole lifetime."
            )
        panes = self._panes_within(start, min(end, self._trusted_until() + 1))
        return joined(panes[pane] for pane in sorted(panes)) or self._template.empty()

    def _status(self, end: int) -> dict[str, bool]:
        """What a report says of the window that ends at this time."""
        is_waiting = self._settled is not None and end + self._watermark.lateness > self._settled
        return {"closed": end <= self._watermark.closed_until, "provisional": is_waiting}

    def table_rows(self, intervals: bool = True, limit: int | None = None) -> list[tables.Row]:
        """A row for each window of a snapshot, oldest first, with its `limit` largest slices."""
        is_tumbling = self._size == self._pane
        panes = (
            (pane * self._pane, state) for pane, state in sorted(self._visible_panes().items())
        )
        windows = (
            (start, start + self._size, state, self._status(start + self._size))
            for start, state in (panes if is_tumbling else self._all_windows())
        )
        return tables.window_rows(windows, self._pane, intervals, limit, is_lazy=is_tumbling)

    def report(self) -> Report:
        """The total's report, with a row for each window in `tables["windows"]`."""
        state = self.copy()
        report: Report = state._total.report()
        windows = len(state._visible_panes()) + self._size // self._step - 1
        limit = max(tables.MAX_NESTED_ROWS // max(windows, 1), 1)
        counts = {"late": state.late, "set_aside": state.set_aside, "expired": state.expired}
        tables.add_windows(report, state.table_rows(limit=limit), self.settings, counts, limit)
        if self.version_field:
            add_versions(report, state.match_versions(), format_duration(self._pane))
        return report

    def to_frame(self, library: str = "pandas") -> Any:
        """A row for each window, or each slice of one, for "pandas", "polars" or "pyarrow"."""
        rows = self.copy().table_rows(intervals=False)
        return tables.as_frame(rows, self.slice_fields or None, library)

    # The total and the panes apart, as the monitor stores them and as senders send them

    @property
    def pane_length(self) -> int:
        """In microseconds, as are the starts of the panes below."""
        return self._pane

    def split(self) -> tuple[Any, dict[int, Any]]:
        """The total, and every pane by its start, oldest first. These are not copies."""
        with self._lock:
            self.flush()
            panes = sorted(self._parts.own_all().items())
            return self._total, {pane * self._pane: state for pane, state in panes}

    def add_split(self, total: Any, panes: dict[int, Any]) -> None:
        """Add what another's `split` gave, or some of it. The caller has checked that it merges."""
        with self._lock:
            self.flush()
            self._total.add_state(total)
            self._add_panes([(start // self._pane, state) for start, state in panes.items()])

    def remove_panes(self, starts: Iterable[int]) -> None:
        """Forget these panes. Their events stay in the total."""
        with self._lock:
            for start in starts:
                del self._panes[start // self._pane]

    # Merging and serializing

    def _add_panes(self, panes: list[tuple[int, Any]]) -> None:
        found: dict[int, list[Any]] = {}
        for pane, state in panes:
            found.setdefault(pane, []).append(state)
        self._open_panes(list(found))

        def add_to(pane: int) -> None:
            for state in found[pane]:
                self._parts.own(pane).add_state(state)

        for some in _few_at_a_time(list(found)):
            for_each(add_to, some, sum(state.count for pane in some for state in found[pane]))
            for pane in some:
                self._mark_active(pane)

    def _merge_parts(self, other: Self) -> None:
        """The watermark, and what `pop_closed` has handed over, stay this state's own."""
        self._arrivals = self._arrivals.joined(other._arrivals)
        self._late += other._late
        self._lost_ahead += other._lost_ahead
        self._reach = max(self._reach, other._reach, other._watermark.newest)
        settled = [each for each in (self._settled, other._settled) if each is not None]
        self._settled = min(settled, default=None)
        # A window that either side has dropped would be only part of the truth.
        self._horizon = max(self._horizon, other._horizon)
        self._drop(other._dropped)
        self._add_panes(list(other._panes_within(self._dropped, FOREVER).items()))
        self._expire()

    def copy(self) -> Self:
        with self._lock:
            twin = super().copy()
            twin._watermark = copy.deepcopy(self._watermark)
            return twin

    def _dump(self) -> dict[str, Any]:
        fields = super()._dump() | {name[1:]: getattr(self, name) for name in _MARKS}
        if self._handed is None:
            fields["dropped"] = self._horizon
        if self._is_trickle():  # only then, so that the order of events otherwise leaves no trace
            fields["arrivals"] = list(self._arrivals.times)
        panes = sorted(self._panes_within(fields["dropped"], FOREVER).items())
        return fields | {
            "clock": self._watermark.dump(),
            "panes": [[pane, state.dump()] for pane, state in panes],
        }

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        for name in _MARKS:
            mark, read = fields[name[1:]], saved_count if name in _COUNTS else saved_time
            setattr(self, name, None if mark is None and name in _OPTIONAL else read(mark))
        self._watermark.restore(fields["clock"])
        self._arrivals = Arrivals(tuple(map(saved_time, fields.get("arrivals", ()))))
        self._fit_budget(0 if self._retention else len(fields["panes"]))
        # Each pane is made only once its fields are at hand, so that few bytes claim little memory.
        for pane, dumped in fields["panes"]:
            if saved_time(pane) in self._panes or abs(pane * self._pane) > 2 * LATEST:
                raise ValueError("a window is there twice, or off the calendar")
            self._panes[pane] = self._restore_part(dumped)
            self._mark_active(pane)


def _few_at_a_time(panes: list[Any]) -> Iterator[list[Any]]:
    """Each few are compacted before the next, so that the panes are never all unpacked."""
    return (panes[start : start + PANES_AT_ONCE] for start in range(0, len(panes), PANES_AT_ONCE))
