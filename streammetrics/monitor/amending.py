"""Amending history: what may be deleted or backfilled, and rebuilding a join's windows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from ..core.layout import Ints
from ..streams.times import duration, format_duration
from ..streams.watermark import FOREVER, NEVER
from .blocks import Place
from .clocks import shown
from .config import Model
from .delta import Delta
from .errors import ConflictError
from .history import UNPLACED, History, Stretch, ceiling, floor
from .metadata import Metadata
from .store import Database

MIN_AMENDABLE = duration("2h")
MAX_ROWS = 1 << 15  # that a commit replays
_ROWS_PER_REWRITE = 256  # that could be replayed in the time that a rewrite takes

# Counts up to so many of a join's events, between a place and a time, at a start in a state.
# It returns how many rows it read, and the place of the last.
Replay = Callable[[Delta, int, Place, int, int], tuple[int, Place]]


class Deleted(msgspec.Struct, frozen=True):
    """What a deletion removed, from `start` to `end`. `notes` say if that was widened."""

    start: str | None
    end: str | None
    events: int
    pending_predictions: int
    waiting_labels: int
    idempotency_keys: int
    notes: list[str]

    @classmethod
    def of(cls, asked: Stretch, stretch: Stretch, *counts: int) -> Deleted:
        events, pending, labels, keys = counts
        notes = ["The range was widened to whole windows."] * (asked != stretch)
        return cls(shown(stretch[0]), shown(stretch[1]), events, pending, labels, keys, notes)


def check_deletion(db: Database, history: History, metadata: Metadata, asked: Stretch) -> Stretch:
    """The whole windows that a stretch touches, or ConflictError if they cannot go alone."""
    start, end = stretch = floor(asked[0], history.window), ceiling(asked[1], history.window)
    if (widened := history.widen(db, start, end)) != stretch:
        longest = max(history.finest(db, time, time + 1) for time in (start, end - 1))
        raise ConflictError(
            f"Only roll-ups of {format_duration(longest)} are left there, and they cannot be cut. "
            f"Nothing was deleted. The range can be widened to start={shown(widened[0])} and "
            f"end={shown(widened[1])}."
        )
    oldest = history.horizon(history.spans[-1], metadata.expired)
    if start < oldest and history.count(db, [row for row, _ in history.rows(db, UNPLACED, 0, 1)]):
        raise ConflictError(
            f"Events before {shown(oldest)} are past their retention, and only the total has "
            "them. Nothing was deleted. Start there, or delete the whole model."
        )
    if not history.is_amendable(db):
        raise ConflictError(
            "The total has events that no window has, from a sender's state or expired by version "
            "0.1.0, so it cannot be made anew. Nothing was deleted. The whole model can be."
        )
    return stretch


def merge_stretches(stretches: Iterable[Stretch]) -> list[Stretch]:
    merged: list[Stretch] = []
    for start, end in sorted(stretches):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        elif start < end:
            merged.append((start, end))
    return merged


def locate(stretches: Sequence[Stretch], times: Ints) -> Ints:
    """Which of these rising, disjoint stretches each time is in, or -1."""
    edges = np.array(stretches, np.int64).ravel().searchsorted(times, "right")
    return np.where(edges % 2, edges // 2, -1)


def backfills(metadata: Metadata) -> list[Stretch]:
    return [(start, end) for start, end, _ in metadata.backfills]


def open_backfill(metadata: Metadata, stretch: Stretch, wall: int) -> None:
    """Expect old events in a stretch for a while, and in any backfill that it overlaps."""
    (start, end), others = stretch, []
    if start < end:
        for first, stop, until in metadata.backfills:
            if first <= end and start <= stop:
                start, end = min(start, first), max(end, stop)
            else:
                others.append((first, stop, until))
        metadata.backfills = sorted([*others, (start, end, wall + MIN_AMENDABLE)])


@dataclass
class _Rebuild:
    """A stretch that is being counted again. A large one takes several commits."""

    stretch: Stretch
    place: Place
    state: Delta
    is_outdated: bool = False  # a label has changed among the rows that it has read


class Rebuilder:
    """Rewrites history and keeps the metadata in step. After a rollback, make a new one.

    A join's stale windows are in the metadata, so a rebuild that a kill cuts short starts again.
    """

    def __init__(self, db: Database, model: Model, history: History, metadata: Metadata) -> None:
        self.db, self.history, self.metadata = db, history, metadata
        self._model = model
        self._current: _Rebuild | None = None

    def rewrite(self, stretch: Stretch, state: Any = None) -> int:
        """Returns how many events the stretch had."""
        metadata, self._current = self.metadata, None
        metadata.is_amended = metadata.is_total_open = True
        metadata.stale = [at for at in metadata.stale if not stretch[0] <= at < stretch[1]]
        return self.history.rewrite(self.db, stretch, state)

    def seal_total(self) -> None:
        if self.metadata.is_total_open:
            self.history.seal_total(self.db)
            self.metadata.is_total_open = False

    def exclude_until(self, time: int) -> None:
        """Never rebuild the windows before a time."""
        self.metadata.amendable_from = max(self.metadata.amendable_from or NEVER, time)
        self.metadata.backfills = []

    def kept(self, since: int = NEVER) -> list[Stretch]:
        """Where a join keeps its rows: in backfills, and in recent time from `since` on."""
        recent = max(self.metadata.kept_from, since), FOREVER
        return merge_stretches([*backfills(self.metadata), recent])

    def _units(self, times: Ints) -> tuple[Ints, Ints]:
        """The start and end of the shortest stretch that can be rewritten around each time."""
        window = self.history.window
        summaries = self.history.summaries(self.db, int(times.min()), int(times.max()) + 1)
        which, starts = locate(summaries, times), times - times % window
        first, stop = np.array([*summaries, (0, 0)], np.int64)[which].T
        return np.where(which < 0, starts, first), np.where(which < 0, starts + window, stop)

    def find_amendable(self, times: Ints) -> np.ndarray:
        """True for each time around which the join still has every event."""
        metadata, history = self.metadata, self.history
        kept, (starts, ends) = self.kept(metadata.amendable_from or NEVER), self._units(times)
        which = locate(kept, starts)
        is_placed = starts >= history.horizon(history.spans[-1], metadata.expired)
        return (which >= 0) & (which == locate(kept, ends - 1)) & is_placed

    def mark_stale(self, times: Ints) -> None:
        """Note that the labels of these released predictions have changed."""
        starts = np.unique(times - times % self.history.window).tolist()
        self.metadata.stale = [*dict.fromkeys([*self.metadata.stale, *starts])]
        if self._current and self._has_read(self._current, times):
            self._current.is_outdated = True

    def note_released(self, times: Ints) -> None:
        """A rebuild that has passed these predictions would lose them, so it starts again."""
        if self._current and self._has_read(self._current, times):
            self._current = None

    @staticmethod
    def _has_read(rebuild: _Rebuild, times: Ints) -> bool:
        return bool(((rebuild.stretch[0] <= times) & (times <= rebuild.place[0])).any())

    def rebuild(self, replay: Replay) -> int:
        """Go on with the stale windows, for a bounded time. Returns how many were rewritten."""
        metadata, left, done = self.metadata, MAX_ROWS, 0
        while metadata.stale and left > 0:
            self._current = current = self._current or self._begin(metadata.stale[0])
            start, end = current.stretch
            read, current.place = replay(current.state, start, current.place, end, left)
            if read == left:
                break
            state = current.state.by_start().get(start)
            metadata.counted += current.state.count - self.rewrite(current.stretch, state)
            metadata.stale += [start] * current.is_outdated
            left, done = left - read - _ROWS_PER_REWRITE, done + 1
        return done

    def _begin(self, window: int) -> _Rebuild:
        start, end = self.history.widen(self.db, window, window + 1)
        # Every event goes in at the start, so there is one window and nothing to spill.
        state = Delta(self._model, self.history.template, self.metadata.labels, lambda _: None)
        return _Rebuild((start, end), (start, -1), state)
