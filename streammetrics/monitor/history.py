"""A model's states through time: appended as deltas, compacted, rolled up and expired.

Rows never change, so a commit costs what it adds, and a reader may cache by row number.
An amendment replaces rows: see `History.rewrite`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from ..streams.times import duration
from ..streams.watermark import FOREVER, NEVER
from .config import Model
from .states import add_up, compress_state, decompress_state, fit_window, read_state
from .store import Database, numbers, one

LIFETIME = 0  # the span of the rows that hold every event, unless the total is open
UNPLACED = -1  # and of those that hold the events which no window or roll-up does
_SPANS = [duration(span) for span in ("10s", "1m", "10m", "1h", "6h", "1d", "7d", "28d")]
_HOUR, _DAY = duration("1h"), duration("1d")
_MAX_RECENT, _MAX_RECENT_BYTES = 32, 1 << 20
_MAX_DELTA_BYTES = 8 << 20  # larger ones may be recent, since those of one place become one
_RUN = 9  # rows of like size that are worth compacting
_MAX_IDLE_COMMITS = 2 * _RUN  # a recent state that waits longer is cheap to decode again
_ROWS = "select id, start from states where model = ? and span = ? and start >= ? and start < ?"

Stretch = tuple[int, int]  # a start, and an end that is not included


def floor(time: int, span: int) -> int:
    return time - time % span


def ceiling(time: int, span: int) -> int:
    return -floor(-time, span)


def list_spans(window: int) -> list[int]:
    spans = [window]
    for span in _SPANS:
        if span > spans[-1] and not span % spans[-1]:
            spans.append(span)
    return spans


class _Recent(NamedTuple):
    """The sum of some rows. `place` is their span and start, if later ones may be added to it."""

    rows: list[int]
    state: Any
    place: tuple[int, int] | None
    commit: int


class History:
    """`spans` rise from the window's, each a multiple of the last, so any range is a few rows.

    `window` takes the place of the model's. `spared` is a span from which rows are kept longer
    than the retention says, and by how much.
    """

    def __init__(
        self, model: Model, number: int, window: int = 0, spared: tuple[int, int] = (0, 0)
    ) -> None:
        self.number, self.template = number, model.template()
        self.plain = self.template.leaf()
        self.window = window or duration(model.window)
        self.spans = list_spans(self.window)
        self._model, self._spared = model, spared
        self.recent: dict[int, _Recent] = {}  # by first row; it spares the writer decoding them
        self._commits = 0

    def _tier(self, span: int) -> tuple[int, int]:
        """How long rows of this span are kept, and the span of the next tier, by which they go."""
        kept = self._model.retention
        tiers = (_HOUR, kept.windows), (_DAY, kept.hours), (FOREVER, kept.days)
        below, length = next(tier for tier in tiers if span < tier[0])
        more = self._spared[1] if span >= self._spared[0] else 0
        return duration(length) + more, next((s for s in self.spans if s >= below), self.spans[-1])

    def horizon(self, span: int, now: int) -> int:
        """From when rows of this span are kept."""
        length, unit = self._tier(span)
        return floor(now - length, unit)

    def span_at(self, time: int, now: int) -> int:
        """The shortest span that retention keeps for a time."""
        kept = (span for span in self.spans if self.horizon(span, now) <= time)
        return next(kept, self.spans[-1])

    def blobs(self, db: Database, rows: Sequence[int], column: str) -> Iterator[bytes]:
        for row in sorted(rows):
            yield decompress_state(one(db, f"select {column} from states where id = ?", row))

    def merged(self, db: Database, rows: Sequence[int], more: Any = None, where: Any = None) -> Any:
        """These rows added up, in `more` if that is given. `where` has values of slice fields."""
        blobs = self.blobs(db, rows, "coalesce(slices, total)")
        states = (read_state(data, self.template) for data in blobs)
        if where:
            states = (state.where(where) for state in states)
        if more is None:
            return add_up(self.template, states)
        for state in states:
            more.add_state(state)
        return more

    def _take_merged(self, db: Database, rows: Sequence[int], more: Any = None) -> Any:
        """`merged`, for the writer."""
        left = set(rows)
        for row in sorted(rows):
            if (known := self.recent.pop(row, None)) and left.issuperset(known.rows):
                left.difference_update(known.rows)
                if more is None:
                    more = known.state
                else:
                    more.add_state(known.state)
            elif row in left:
                more = self.merged(db, [row], more)
        return self.template.empty() if more is None else more

    def sum_ahead(self, is_idle: bool) -> None:
        """Do in memory, between commits, the merging that compaction will need.

        An idle model has time to decode its states again, and so keeps none.
        """
        recent, self.recent = self.recent, {}  # so that a failure leaves no half-made sum
        self._commits += 1
        sums: dict[Any, _Recent] = {}
        for row, each in recent.items():
            if is_idle or each.commit < self._commits - _MAX_IDLE_COMMITS:
                continue
            if (first := sums.setdefault(each.place or row, each)) is not each:
                first.state.add_state(each.state)
                first.rows.extend(each.rows)
        self.recent = {each.rows[0]: each for each in sums.values()}

    def add(self, db: Database, span: int, start: int, state: Any) -> None:
        self._insert(db, span, start, state, is_delta=span <= self.window)
        self._compact(db, span, start, rolled=False)

    def _insert(
        self,
        db: Database,
        span: int,
        start: int,
        state: Any,
        rolled: int = 0,
        is_delta: bool = False,
    ) -> None:
        if span != LIFETIME:  # a total's budget is not stored with it
            fit_window(state, self._model)
        # The total is kept apart as well, so that most queries never read the slices.
        slices = None if self.template is self.plain else state.to_bytes()
        total = state.overall().to_bytes()
        size = len(slices or total)
        slices = slices and compress_state(slices)
        row = self.number, span, start, rolled, state.count, size, total, slices
        added = db.execute("insert into states values (null, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        if added.lastrowid and size <= (_MAX_DELTA_BYTES if is_delta else _MAX_RECENT_BYTES):
            place = (span, start) if is_delta else None
            self.recent[added.lastrowid] = _Recent([added.lastrowid], state, place, self._commits)
            if len(self.recent) > _MAX_RECENT:
                del self.recent[next(iter(self.recent))]

    def _delete(self, db: Database, rows: Sequence[int]) -> None:
        db.execute("delete from states where id in (select value from json_each(?))", (str(rows),))

    def _compact(self, db: Database, span: int, start: int, rolled: bool) -> None:
        """Merge the newest rows once several are of like size: a large one is seldom rewritten."""
        query = "select * from states where model = ? and span = ? and start = ? and rolled = ?"
        run, total = list[int](), 0
        found = numbers(db, "id, size", query, self.number, span, start, rolled)
        for row, size in sorted(zip(*found, strict=True), reverse=True):
            if run and size > 4 * total:
                break
            run.append(row)
            total += size
        if len(run) >= _RUN:
            state = self._take_merged(db, run)
            self._delete(db, run)
            self._insert(db, span, start, state, rolled)

    def rows(
        self, db: Database, span: int, start: int, end: int, unrolled: bool = False
    ) -> list[tuple[int, int]]:
        """The number and start of each row of one span that starts in a stretch of time."""
        query = _ROWS + " and rolled = 0" * unrolled
        found = (
            numbers(db, "id, start", query, self.number, span, start, end) if start < end else []
        )
        return [*zip(*found, strict=True)]

    def windows(
        self, db: Database, start: int, end: int, fresh: dict[int, Any]
    ) -> Iterator[tuple[int, Any]]:
        """Each window of a stretch that has closed, stored as one row with its `fresh` part."""
        query = "select * from states where model = ? and span = ? and start >= ? and start < ?"
        stored: dict[int, tuple[list[int], list[int]]] = {}
        found = numbers(db, "id, start, rolled", query, self.number, self.window, start, end)
        for row, at, is_rolled in zip(*found, strict=True):
            stored.setdefault(at, ([], []))[is_rolled].append(row)
        for at in sorted(stored.keys() | {at for at in fresh if start <= at < end}):
            unrolled, rolled = stored.get(at, ([], []))
            is_changed = at in fresh or len(unrolled) > 1
            state = self._take_merged(db, unrolled, fresh.pop(at, None))
            if is_changed:
                self._delete(db, unrolled)
                self._insert(db, self.window, at, state)
            yield at, self.merged(db, rolled, state.copy()) if rolled else state

    def roll(self, db: Database, until: int, must_stop: Callable[[], bool]) -> bool:
        """Add rows to the next longer span, once that span is over. False if some are left."""
        for span, longer in pairwise(self.spans):
            rows = self.rows(db, span, NEVER, floor(until, longer), unrolled=True)
            placed = sorted((floor(at, longer), row, at) for row, at in rows)
            for start, group in groupby(placed, itemgetter(0)):
                _, members, starts = zip(*group, strict=True)
                has_rolled = bool(self.rows(db, longer, start, start + 1))
                self.add(db, longer, start, self._take_merged(db, members))
                db.execute(
                    "update states set rolled = 1 where id in (select value from json_each(?))",
                    (str(list(members)),),
                )
                for each in set(starts) if has_rolled else ():
                    self._compact(db, span, each, rolled=True)
                if must_stop():
                    return False
        return True

    def expire(self, db: Database, now: int, cuts: Sequence[int]) -> None:
        """Drop what is past its retention, except what is needed to cut the history at `cuts`."""
        for span in self.spans[:-1]:
            unit = self._tier(span)[1]
            spared = [floor(time, unit) for time in cuts if time % unit]
            db.execute(
                "delete from states where model = ?1 and span = ?2 and start < ?3 and rolled and "
                "start - (start % ?4 + ?4) % ?4 not in (select value from json_each(?5))",
                (self.number, span, self.horizon(span, now), unit, str(spared)),
            )
        self._unplace(db, self.rows(db, self.spans[-1], NEVER, self.horizon(self.spans[-1], now)))

    def _unplace(self, db: Database, placed: list[tuple[int, int]]) -> None:
        if rows := [row for row, _ in placed]:
            self.add(db, UNPLACED, 0, self._take_merged(db, rows))
            self._delete(db, rows)

    def events_after(self, db: Database, time: int) -> int:
        query = "select sum(count) from states where model = ? and span = ? and start > ?"
        return one(db, query, self.number, self.window, time) or 0

    def drop_farthest(self, db: Database, after: int, limit: int) -> int:
        """Keep only so many windows after a time. Returns how many events the others held."""
        later = "from states where model = ? and span = ? and start > ?"
        query = f"select distinct start {later} order by start limit 1 offset ?"
        last = one(db, query, self.number, self.window, after, limit - 1)
        if last is None:
            return 0
        lost = self.events_after(db, last)
        self._unplace(db, self.rows(db, self.window, last + 1, FOREVER))
        return lost

    def summaries(self, db: Database, start: int, end: int) -> list[Stretch]:
        """The roll-ups that touch a stretch and cannot be cut, since shorter rows have expired.

        The rows tell this, not the settings: retention may have been shorter once.
        """
        query = (
            "select start from states a where model = ?1 and span = ?2 and start >= ?4 "
            "and start < ?5 group by start having sum(count) is not ("
            "select sum(count) from states where model = ?1 and span = ?3 and rolled "
            "and start >= a.start and start < a.start + ?2)"
        )
        found: list[Stretch] = []
        for span, longer in pairwise(self.spans):
            values = self.number, longer, span, floor(start, longer), end
            own = set(numbers(db, "start", query, *values)[0])
            found = [each for each in found if floor(each[0], longer) not in own]
            found += [(at, at + longer) for at in own]
        return sorted(found)

    def finest(self, db: Database, start: int, end: int) -> int:
        """The shortest span into which all of a stretch can be cut."""
        summaries = self.summaries(db, start, end)
        return max((stop - first for first, stop in summaries), default=self.window)

    def widen(self, db: Database, start: int, end: int) -> Stretch:
        """A stretch with its ends moved outwards to where the rows can be cut."""
        first, last = (self.finest(db, time, time + 1) for time in (start, end - 1))
        return floor(start, first), ceiling(end, last)

    def gaps(self, db: Database, start: int, end: int) -> list[Stretch]:
        """The parts of a stretch that have no events."""
        used = self.summaries(db, start, end)
        windows = self.rows(db, self.window, floor(start, self.window), end)
        used += [(at, at + self.window) for _, at in windows]
        found = []
        for first, stop in [*sorted(used), (end, end)]:
            found += [(start, first)] * (start < first)
            start = max(start, stop)
        return found

    def count(self, db: Database, rows: Sequence[int]) -> int:
        query = "select sum(count) from states where id in (select value from json_each(?))"
        return one(db, query, str(list(rows))) or 0

    def _parts(self, db: Database) -> list[int]:
        """Rows other than the lifetime's that hold each event once: those not rolled up."""
        unrolled = "states indexed by states_unrolled where rolled = 0"
        query = f"select id from {unrolled} and model = ? and span != ?"
        return sorted(*numbers(db, "id", query, self.number, LIFETIME))

    def _running_total(self, db: Database) -> list[int]:
        return sorted(row for row, _ in self.rows(db, LIFETIME, 0, 1))

    def total_rows(self, db: Database) -> list[int]:
        """The rows that add up to the lifetime total.

        States cannot be subtracted, so a rewrite opens the total: it drops the running total, and
        the roll-ups stand in for it until `seal_total`.
        """
        return self._running_total(db) or self._parts(db)

    def is_amendable(self, db: Database) -> bool:
        """Whether the roll-ups can stand in for the total. A sender's may lack some events."""
        running = self._running_total(db)
        return not running or self.count(db, running) == self.count(db, self._parts(db))

    def seal_total(self, db: Database) -> None:
        """Start a running total again."""
        if not self._running_total(db):
            self.add(db, LIFETIME, 0, self.merged(db, self._parts(db)))

    def rewrite(self, db: Database, stretch: Stretch, state: Any = None) -> int:
        """Replace a stretch's events, in every span and the total. Returns how many it had.

        The stretch is as `widen` gives it, and one span long if a `state` takes its place. The
        history must be amendable. A roll-up that overlaps the stretch is dropped, and its other
        parts count on their own until `roll` comes to them again.
        """
        start, end = stretch
        had = self.count(db, self.covering(db, start, end, FOREVER))
        within = "model = ? and span = ? and start >= ? and start < ?"
        db.execute(f"delete from states where {within}", (self.number, LIFETIME, 0, 1))
        for span, longer in zip(self.spans, [*self.spans[1:], self.spans[-1]], strict=True):
            overlapping = self.number, span, floor(start, span), end
            db.execute(f"delete from states where {within}", overlapping)
            beside = self.number, span, floor(start, longer), ceiling(end, longer)
            db.execute(f"update states set rolled = 0 where {within} and rolled", beside)
        self.recent.clear()
        if state is not None:
            self._insert(db, end - start, start, state)
        return had

    def extent(self, db: Database, trusted_until: int) -> tuple[int, int]:
        """Where the history starts and ends, as closely as its rows tell. NEVER if it has none."""
        rows = "from states where model = ? and span = ? and start <= ?"
        start = end = reach = newest = NEVER
        for span in reversed(self.spans):
            first = one(db, f"select min(start) {rows}", self.number, span, trusted_until)
            if first is not None:
                last = one(db, f"select max(start) {rows}", self.number, span, trusted_until)
                # A shorter span knows better, unless it has expired there.
                if start == NEVER or first < reach:
                    start, reach = first, first + span
                if last >= newest:
                    newest, end = last, last + span
        return start, end

    def covering(self, db: Database, start: int, end: int, trusted_until: int) -> list[int]:
        """The fewest rows that hold each event of a stretch once."""
        end, found = min(end, ceiling(trusted_until + 1, self.window)), []
        inner = FOREVER, FOREVER  # what longer spans have covered
        for span in reversed(self.spans):
            first, stop = ceiling(start, span), floor(end, span)
            if first < stop:
                found += self.rows(db, span, first, min(inner[0], stop))
                found += self.rows(db, span, *inner, unrolled=True)
                found += self.rows(db, span, inner[1], stop)
                inner = first, stop
        return sorted(row for row, _ in found)

    def steps(
        self, db: Database, span: int, start: int, end: int, trusted_until: int
    ) -> dict[int, list[int]]:
        """The rows of each step of one span, by its start."""
        found: dict[int, list[int]] = {}
        for each in self.spans[: self.spans.index(span) + 1]:
            for row, at in self.rows(db, each, start, min(end, trusted_until + 1), each != span):
                found.setdefault(floor(at, span), []).append(row)
        return found
