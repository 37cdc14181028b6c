"""Taking in timed events: their panes, the clock and retention. Windows are in the subclass."""

from __future__ import annotations

import copy
import heapq
import math
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.codec import saved_count
from ..core.columns import check_lengths
from ..core.errors import Setting, StreamMetricsError
from ..core.layout import Ints
from .grouping import add_runs, runs
from .stored import event_times
from .times import LATEST, MAX_SECONDS, MISSING, duration, format_duration, instant
from .watermark import (
    FOREVER,
    MIN_CONFIRMATIONS,
    NEVER,
    Watermark,
    default_leap,
    saved_clock,
    saved_time,
)
from .wrapper import ABSENT, FIELDS, TIME, Wrapper, check_part, with_times

MAX_PANES = 1_000_000
MAX_PANES_IN_WINDOW = 100_000
MAX_PANES_AHEAD = 1024  # of events that are set aside
BUSY_PANES = 3  # kept ready for events; the others rest
PANES_AT_ONCE = 16
_COUNTS, _OPTIONAL = ("_late", "_lost_ahead"), ("_settled", "_handed")
_MARKS = (*_COUNTS, "_reach", "_horizon", "_dropped", *_OPTIONAL)


class TimedEvents(Wrapper):
    """A state for each pane, and the marks that say which panes are open, shown and kept."""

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
        self._size = duration(size, Setting("size"))
        self._step = self._size if step is None else duration(step, Setting("step"))
        self._lateness = None if lateness is None else duration(lateness, Setting("lateness"))
        self._retention = None if retention is None else duration(retention, Setting("retention"))
        self._pane = math.gcd(self._size, self._step)
        self._check_lengths()
        leap = default_leap(self._size, self._lateness or 0)
        leap = leap if max_leap is None else duration(max_leap, Setting("max_leap"))
        self._clock = Watermark(self._pane, self._lateness or 0, leap)
        self._panes: dict[int, Any] = {}  # by their start over their length
        self._late = self._lost_ahead = 0
        self._reach = NEVER  # the newest time vouched for by `advance` or by a merged state
        self._settled: int | None = None  # how far a join has released its events
        self._horizon = NEVER  # where retention starts
        self._dropped = NEVER  # before this, panes are gone; after it, they wait for `pop_closed`
        self._handed: int | None = None  # the end of the last window that `pop_closed` covered
        self._looked_at = 0  # how much of the waiting list is known to close nothing
        self._busy: list[int] = []  # the panes that took events last
        self._plain_seconds = MAX_SECONDS
        if isinstance(self._total, Wrapper):
            self._plain_keys = self._total._plain_keys
        self._fit((self._retention or 0) // self._pane)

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
            "max_leap": self._clock.leap,
        }
        spellings = {
            name: None if us is None else format_duration(us) for name, us in lengths.items()
        }
        return {"template": self._template, **spellings, "window_bins": self._fixed_bins}

    @property
    def _has_clock(self) -> bool:
        """Windows close by their own events, or by a join."""
        return self._lateness is not None or self._settled is not None

    @property
    def _keeps_few(self) -> bool:
        """Retention alone bounds the panes, since none waits for `pop_closed`."""
        return not self._has_clock and 0 < (self._retention or 0) < MAX_PANES * self._pane

    def _find_binary(self) -> Any:
        return self._total._binary if isinstance(self._total, Wrapper) else super()._find_binary()

    def _read_key(self, key: Any) -> Hashable:
        is_sliced = isinstance(self._total, Wrapper)
        return self._total._read_key(key) if is_sliced else super()._read_key(key)

    def _read_time(self, time: Any) -> int:
        if time is ABSENT:
            raise self._absent()
        time = instant(time, "time", self._missing)
        if len(self._panes) >= MAX_PANES:
            self._check_room(np.array([time]))
        return time

    def _check_room(self, times: np.ndarray) -> None:
        room = MAX_PANES - len(self._panes)
        if len(times) > room and not self._keeps_few and len(times := times[times != MISSING]):
            if (times.max() - times.min()) // self._pane + 2 <= room:
                return
            panes = {pane for pane, _ in runs(times, self._pane)} - self._panes.keys()
            if len(panes) > max(room, 0):
                raise StreamMetricsError(
                    f"These times need more than {MAX_PANES:,} windows, one each "
                    f"{format_duration(self._pane)}. Use a larger size or step, or a retention."
                )

    def _tag(self, batch: Batch, own: Any) -> Batch:
        times = event_times(own, batch.size, self._missing)
        check_lengths(y_true=batch.columns[0], time=times)
        self._check_room(times)
        return with_times(batch, times)

    def _tag_waiting(self, batch: Batch, keys: list[Hashable], times: Ints) -> Batch:
        self._looked_at = 0
        if isinstance(self._total, Wrapper):
            batch = self._total._tag_waiting(batch, keys, times)
        return batch._replace(columns=(*batch.columns, times))

    def _untag(self, batch: Batch, waiting: list[Any]) -> Batch:
        waiting[TIME::FIELDS] = batch.columns[-1].tolist()
        batch = Batch(batch.columns[:-1], context=batch.context)
        return self._total._untag(batch, waiting) if isinstance(self._total, Wrapper) else batch

    def _add(self, batch: Batch) -> None:
        times = batch.columns[-1]
        batch = batch._replace(columns=batch.columns[:-1])
        self._total.add(batch)
        is_placed = times >= self._dropped
        if self._lateness is not None and (late := self._judge(times)).any():
            self._late += _events_in(batch.take(late))
            is_placed &= ~late
        if not is_placed.all():
            batch, times = batch.take(is_placed), times[is_placed]
        found = list(runs(times, self._pane))
        if self._keeps_few and len(found) > PANES_AT_ONCE:
            # The newest panes settle the horizon, so those behind it need never be made.
            self._place(batch, found[-PANES_AT_ONCE:])
            first = self._dropped // self._pane
            found = [(pane, rows) for pane, rows in found[:-PANES_AT_ONCE] if pane >= first]
        self._place(batch, found)

    def _place(self, batch: Batch, found: list[tuple[int, Any]]) -> None:
        has_new = self._open([pane for pane, _ in found])
        # Panes rest a few at a time, so that a long batch never has them all unpacked.
        for start in range(0, len(found), PANES_AT_ONCE):
            some = found[start : start + PANES_AT_ONCE]
            add_runs(batch, [(self._panes[pane], rows) for pane, rows in some])
            for pane, _ in some:
                self._was_busy(pane)
        if has_new:
            self._limit_ahead()
        self._expire()

    def _update_now(self, own: Any, event: tuple[Any, ...], options: dict[str, Any]) -> None:
        time = self._read_time(own)
        if time == MISSING:
            columns = {name: [value] for name, value in options.items()}
            return self.update_many(*([value] for value in event), **columns, time=None)
        self._total.update(*event, **options)
        if self._lateness is not None and self._judge(np.array([time]))[0]:
            alone = self._template.empty()  # which tells whether the event is one to skip
            alone.update(*event, **options)
            self._late += alone.count
        elif time >= self._dropped:
            is_new = self._open([time // self._pane])
            state = self._panes[time // self._pane]
            state.update(*event, **options)
            if is_new:
                self._limit_ahead()
            if self._retention and (self._lateness is not None or state.count <= MIN_CONFIRMATIONS):
                self._expire()

    def _judge(self, times: np.ndarray) -> np.ndarray:
        """With a lateness: move the clock, if events move it. True for each event that is late."""
        if self._settled is None:
            return self._clock.observe(times)
        return (times < self._clock.closed_until) & (times != MISSING)

    def _open(self, panes: list[int]) -> bool:
        """True if any of these panes is new."""
        if new := [pane for pane in panes if pane not in self._panes]:
            if self._retention is None:
                self._fit(len(self._panes) + len(new))
            self._panes.update((pane, self._new_part()) for pane in new)
            self._plain_seconds = MAX_SECONDS if len(self._panes) < MAX_PANES else 0.0
        return bool(new)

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

    def _newest_vouched_for(self) -> int | None:
        """Without a clock: the start of a newest pane with a few events or a near neighbour."""
        newest = heapq.nlargest(MIN_CONFIRMATIONS + 1, self._panes)
        for pane, earlier in zip(newest[:MIN_CONFIRMATIONS], [*newest[1:], NEVER], strict=False):
            is_near = (pane - earlier - 1) * self._pane <= self._clock.leap
            if is_near or self._panes[pane].count >= MIN_CONFIRMATIONS:
                return pane * self._pane
        return None

    def _limit_ahead(self) -> None:
        """Drop the farthest of too many panes that are set aside."""
        if self._lateness is not None and len(self._panes) > MAX_PANES_AHEAD:
            last = self._believed_until() // self._pane
            for pane in sorted(pane for pane in self._panes if pane > last)[MAX_PANES_AHEAD:]:
                self._lost_ahead += self._panes.pop(pane).count

    def _expire(self) -> None:
        if self._retention is None:
            return
        if self._has_clock:
            oldest_open = self._clock.closed_until + self._pane - self._size
            horizon = min(self._clock.now - self._retention, oldest_open)
        else:
            if (newest := self._newest_vouched_for()) is None:  # a sparse feed
                newest = min(heapq.nlargest(MIN_CONFIRMATIONS, self._panes), default=0) * self._pane
                newest = newest if len(self._panes) >= MIN_CONFIRMATIONS else NEVER
            horizon = max(newest, self._reach) - self._retention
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
        if self._has_clock:
            self._clock.advance(moment)
        self._expire()

    def follow_clock(self) -> None:
        """Let only `advance` move the clock, with windows provisional until it passes them.

        `LabelJoin` calls this, since it knows when a window's last event has been released.
        """
        with self._lock:
            self._flush()
            if self._settled is None:
                self._settled = self._clock.now

    def _keep_step_with(self, other: Self) -> None:
        """Start a new slice's windows where `advance` has brought the total's."""
        if other._settled is not None:
            self.follow_clock()
        if other._reach != NEVER:
            self._move_to(other._reach)

    @property
    def nbytes(self) -> int:
        """The memory that the counts and the histograms take."""
        with self._lock:
            self._flush()
            return sum(getattr(each, "nbytes", 0) for each in (self._total, *self._panes.values()))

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
        self._expire()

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
            mark, read = fields[name[1:]], saved_count if name in _COUNTS else saved_time
            setattr(self, name, None if mark is None and name in _OPTIONAL else read(mark))
        self._clock.restore(saved_clock(fields["clock"]))
        self._fit(0 if self._retention else len(fields["panes"]))
        # Each pane is made only once its fields are at hand, so that few bytes claim little memory.
        for pane, dumped in fields["panes"]:
            if not self._open([saved_time(pane)]) or abs(pane * self._pane) > 2 * LATEST:
                raise ValueError("a window is there twice, or off the calendar")
            self._panes[pane]._restore(dumped)
            check_part(self._panes[pane], self._total)
            self._was_busy(pane)

    def _retune(self, threshold: float) -> None:
        self._panes = {pane: each.with_threshold(threshold) for pane, each in self._panes.items()}


def _events_in(batch: Batch) -> int:
    kept = batch.kept()[0]
    return kept.size if kept.trials is None else int(kept.trials.sum())
