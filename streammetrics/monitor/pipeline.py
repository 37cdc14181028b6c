"""One model in the writer's transaction: events go in, and states, clocks and alerts come out."""

from __future__ import annotations

import functools
import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import streammetrics as sm

from ..alerts import Alert
from ..core.layout import Ints
from ..io.events import BodyError
from ..streams.join import LabelJoin
from ..streams.join_rules import MAX_LEAP
from ..streams.times import EARLIEST, duration
from ..streams.watermark import MAX_PANES_AHEAD, NEVER, default_leap
from . import notices, problems, repeats, store
from .amending import Deleted, Rebuilder, check_deletion, open_backfill
from .arrivals import ArrivalCounter, open_arrivals
from .clocks import POSTS, SENDERS, FeedClock, wall_time
from .config import Model
from .delta import MAX_TURN_WINDOWS, Delta
from .errors import ConflictError
from .history import LIFETIME, UNPLACED, History, Stretch, floor
from .intake import Intake, Outcome, Parsed
from .join_judging import STALLED, new_judges
from .judging import Judge, Place, start_timer
from .metadata import read_metadata, register, write_metadata
from .migration import migrate_join
from .pending import JoinTables, StoredRows
from .repeats import Post, Receipt
from .stored_join import StoredJoin

SILENT_WINDOWS = 3  # that a silent feed closes: its last, and enough to show a fall in volume
MAX_ERRORS = 10  # in a receipt
MAX_REASON = 500  # characters, in the health
_MAX_SAMPLE = 4096  # times that stand for a sender's events
_MAX_LATE_ROWS = 64  # that may wait for a roll-up


def _moment(time: int) -> np.datetime64:
    return np.datetime64(time, "us")


def _sample_times(parts: Mapping[int, Any]) -> Ints:
    """The starts of these windows, each repeated in proportion to its events."""
    ends = np.cumsum([0, *(part.count for part in parts.values())])
    size = min(ends[-1], _MAX_SAMPLE)
    ranks = (np.arange(size) + 0.5) * (ends[-1] / max(size, 1))
    return np.array([*parts], np.int64)[ends[1:].searchsorted(ranks)]


class Pipeline:
    """`begin`, any number of `take` calls, then `finish`. After a rollback, `reload`."""

    def __init__(
        self, db: store.Database, model: Model, has_outbox: bool, previous: Pipeline | None
    ) -> None:
        """`previous` is the pipeline that this one replaces, if any."""
        self.model, self.number = model, register(db, model)
        self.history = History(model, self.number)
        self._db, self._has_outbox = db, has_outbox
        self._window, self._lateness = self.history.window, duration(model.lateness)
        self._timeout = duration(model.join.timeout) if model.join else 0
        leap = max(default_leap(self._window, self._lateness), min(self._timeout, MAX_LEAP))
        self.clocks = {
            name: FeedClock(
                self._window, self._lateness, leap, duration(model.idle), feed is not None
            )
            for name, feed in model.feeds.items()
        }
        self._main = next(iter(self.clocks))
        self.has_backlog = False  # true if `finish` left work, and wants another commit at once
        self.reload()
        self.tables: JoinTables | None = self._open_tables(previous) if model.join else None
        feeds = self.metadata.feeds
        self.intakes = {name: Intake(model, name, feeds[name].fields) for name in self.clocks}
        self.begin(wall_time())
        notices.adopt_alerts(db, self.number, self.judges[-1].new_diagnoser())
        for judge in self.judges:
            judge.retune(self.metadata.has_new_slices)
        if self.metadata.has_new_slices and self.join is not None:
            self.join.forget_layout()
        self.metadata.has_new_slices = False
        self._take_reference()

    def _open_tables(self, previous: Pipeline | None) -> JoinTables:
        if previous and previous.number == self.number and previous.tables:
            return previous.tables  # whose indexes take time to make
        tables = JoinTables.open(self._db, self.number)
        rows = StoredRows(tables, self.metadata, self._window)
        migrate_join(self._db, self.number, self.metadata, rows)
        return tables

    def _take_reference(self) -> None:
        """Rules that had another reference start afresh, since all they learnt rests on it."""
        model, metadata = self.model, self.metadata
        digest = hashlib.sha256(model.baseline).hexdigest() if model.baseline else ""
        for judge in self.judges:
            if metadata.reference not in ("", digest):
                judge.restart()
            if digest and (digest != metadata.reference or judge.is_new):
                judge.set_reference(sm.from_bytes(model.baseline, model.job.kinds))
        metadata.reference = digest

    def reload(self) -> None:
        """Go back to what the store holds."""
        self.metadata = metadata = read_metadata(self._db, self.number)
        for name, clock in self.clocks.items():
            clock.dumps = metadata.feeds[name].clocks
        place = Place(self._db, self.model, self.number, metadata)
        self.arrivals = open_arrivals(self.model, self.number, metadata)
        self.judges = (
            new_judges(place, self.history, self.arrivals)
            if self.arrivals
            else [Judge(place, self.history, self.model.alerts)]
        )
        self._checkpoint = store.load(self._db, self.number, "join")
        self._rolled, self._late_rows = NEVER, 0
        self.history.recent.clear()
        self._rebuilder = Rebuilder(self._db, self.model, self.history, metadata)

    def begin(self, wall: int) -> None:
        self._wall = wall
        if self.tables:
            self.tables.free_space()
        self._news: list[Alert] = []
        self._newest_start = NEVER
        self._letters: list[tuple[int, str, str, str, bytes]] = []
        self._drop_counts()

    def _drop_counts(self) -> None:
        for name in ("_delta", "join"):
            vars(self).pop(name, None)
        arrivals = self.arrivals
        self._counter = ArrivalCounter(self._db, arrivals, self.metadata) if arrivals else None

    @functools.cached_property
    def _delta(self) -> Delta:
        return Delta(self.model, self.history.template, self.metadata.labels, self._spill)

    @functools.cached_property
    def join(self) -> StoredJoin | None:
        if self.tables is None or self._counter is None:
            return None
        join = StoredJoin(
            self._delta, self.model, self._rebuilder, self._counter, self.tables, self._wall
        )
        join.start(self._checkpoint)
        return join

    def take_events(
        self, feed: str, partitions: Sequence[str], parsed: Parsed, cuts: Sequence[int] = ()
    ) -> Receipt:
        """`cuts` are the places among the events where each partition after the first begins."""
        outcome = self.intakes[feed].count(parsed, self.join or self._delta, self._wall)
        return self._note(feed, partitions, parsed, outcome, cuts)

    def _note(
        self,
        feed: str,
        partitions: Sequence[str],
        parsed: Parsed,
        outcome: Outcome,
        cuts: Sequence[int] = (),
    ) -> Receipt:
        intake, counts = self.intakes[feed], self.metadata.feeds[feed]
        times, rejected, letters, refused, skipped, skip_reasons = outcome
        taken = [row - bisect_left(refused, row) for row in parsed.events.rows_before(cuts)]
        for partition, own in zip(partitions, np.split(times, taken), strict=True):
            if self.model.is_timed:
                self.clocks[feed].observe(partition, own, self._wall)
            elif len(own):
                self.clocks[feed].advance(partition, self._wall)
        if len(times):
            is_first = counts.received == counts.rejected
            counts.unseen = intake.unseen(parsed, None if is_first else counts.unseen)
        if len(times) or rejected:
            counts.note(len(times) + rejected, rejected, self._wall)
            counts.fields = intake.fields
        self._letters += [
            (self._wall, feed, partitions[bisect_right(cuts, place)], reason, event)
            for place, reason, event in letters
        ]
        del self._letters[: -notices.MAX_DEAD_LETTERS]
        counts.skipped += skipped
        counts.last_skip = " ".join(skip_reasons) or counts.last_skip
        counts.last_rejection = letters[-1][1][:MAX_REASON] if letters else counts.last_rejection
        errors = [*skip_reasons, *(reason for _, reason, _ in letters[:MAX_ERRORS])]
        return Receipt(len(times) - skipped, rejected, errors=errors[:MAX_ERRORS], skipped=skipped)

    def take_posts(self, feed: str, posts: Sequence[Post]) -> list[Receipt | Exception]:
        """An answer for each request. No two may have the same key."""
        place = self._db, self.number, feed
        answers: dict[int, Receipt | Exception] = {}
        bodies: dict[int, bytes] = {}
        for turn, post in enumerate(posts):
            try:
                if post.key is not None and (earlier := repeats.earlier_receipt(*place, post)):
                    self.metadata.feeds[feed].repeated_requests += 1
                    answers[turn] = earlier
                else:
                    bodies[turn] = post.body
            except ConflictError as refusal:
                answers[turn] = refusal
        counted = self._count_bodies(feed, [*bodies.values()])
        for turn, (answer, times) in zip(bodies, counted, strict=True):
            answers[turn] = answer
            if posts[turn].key is not None and isinstance(answer, Receipt):
                repeats.keep_receipt(*place, posts[turn], answer, times, self._wall)
        return [answers[turn] for turn in range(len(posts))]

    def _count_bodies(self, feed: str, bodies: list[bytes]) -> Iterator[tuple[Any, Any]]:
        """For each, its receipt and the times of its events, or else a BodyError and None."""
        intake, state = self.intakes[feed], self.join or self._delta
        if pooled := intake.count_short(bodies, state, self._wall):
            self._note(feed, [POSTS], pooled.parsed, pooled.outcome)
            for start, end in pairwise(accumulate(pooled.sizes, initial=0)):
                yield Receipt(end - start, errors=[]), pooled.outcome.times[start:end]
            return
        found = intake.parse_bodies(bodies)
        parsed = [each for each in found if isinstance(each, Parsed)]
        outcomes = iter(intake.count_together(parsed, state, self._wall))
        for each in found:
            if isinstance(each, BodyError):
                yield each, None
            else:
                yield self._note(feed, [POSTS], each, outcome := next(outcomes)), outcome.times

    def take_state(
        self, sender: str, sequence: int, state: Any, last: bool = False, digest: str = ""
    ) -> Receipt:
        """Raises MergeError or ConflictError, and then has changed nothing."""
        seen = repeats.sequences_of(self._db, self.number, sender)
        is_new = seen.add(sequence, digest)
        if is_new:
            self._prepare_for_state()
            parts = self._delta.add_sent(state, self._wall)
            if self._counter:  # a rebuild from the join's rows would lose these events
                self._counter.add_sent(state, self._wall)
                self._rebuilder.exclude_until(max(parts, default=NEVER) + self._window)
                self._flush()
            self.clocks[self._main].observe(SENDERS, _sample_times(parts), self._wall)
            self.metadata.from_states += state.count + state.skipped
        errors = [f"The sender {sender!r} skipped events for a missing value. Check its inputs."]
        if is_new and state.skipped:
            counts = self.metadata.feeds[self._main]
            counts.skipped, counts.last_skip = counts.skipped + state.skipped, errors[0]
        self.metadata.states += 1
        self.metadata.repeated_states += not is_new
        events = state.count * is_new
        repeats.keep_sender(self._db, self.number, sender, seen, events, self._wall, last)
        return Receipt(state.count, 0, not is_new, errors if state.skipped else (), state.skipped)

    def _prepare_for_state(self) -> None:
        """A sender's total may have events that its windows lack, so it needs a running total."""
        if self.model.join:
            self._flush()
            while self.join and self.metadata.stale:
                self.join.rebuild()
            self._rebuilder.seal_total()

    def delete(self, asked: Stretch) -> Deleted:
        """Forget a stretch, so that it can be sent again, or raise ConflictError."""
        self._flush()
        start, end = stretch = check_deletion(self._db, self.history, self.metadata, asked)
        events = self._rebuilder.rewrite(stretch)
        self._rebuilder.seal_total()
        self.metadata.deleted += events
        open_backfill(self.metadata, (start, min(end, self.metadata.closed)), self._wall)
        pending, labels = self.join.delete(stretch) if self.join else (0, 0)
        if self.arrivals:
            self.arrivals.delete(self._db, stretch)
        reach = start - self._timeout, end + self._timeout  # of their labels
        receipts = repeats.forget_receipts(self._db, self.number, *reach, self.join is not None)
        self._rolled = NEVER
        return Deleted.of(asked, stretch, events, pending, labels, receipts)

    def _flush(self) -> None:
        """Store what has been taken so far, so that the history is whole."""
        if self.join:
            self.join.claim()
        for start, state in self._fresh_windows().items():
            self.history.add(self._db, self._window, start, state)
        self._save_join()
        self.count_labels()
        self._drop_counts()

    def count_labels(self) -> None:
        """Bring a join's provisional metrics up to date."""
        if self.join:
            self.join.count_labels(all_now=True, early_now=True)

    def finish(self) -> list[Alert]:
        """Write all that has changed. Returns the alerts that fired or resolved."""
        db, metadata, history = self._db, self.metadata, self.history
        has_rewound, self.has_backlog = self._rewind(), False
        arrived = self._reached(self._main, self._lateness + SILENT_WINDOWS * self._window)
        closable, leading = self._closable(arrived)
        fresh = self._fresh_windows()
        believed = max(self.clocks[self._main].trusted_until, metadata.closed)
        metadata.ever_believed = max(metadata.answered, believed)
        may_be_ahead = has_rewound or metadata.ahead or self._newest_start > believed
        if not (self._judge_pending(arrived) and self.judges[-1].close(closable, fresh)):
            self.has_backlog = True
        for start, state in fresh.items():
            history.add(db, self._window, start, state)
        if may_be_ahead:
            metadata.lost_ahead += history.drop_farthest(db, metadata.answered, MAX_PANES_AHEAD)
            metadata.ahead = history.events_after(db, believed)
        metadata.believed = believed
        self._finish_join()
        if leading > self._rolled or self._late_rows > _MAX_LATE_ROWS:
            self._tidy(max(leading, self._rolled))
        if not self.has_backlog:
            metadata.backfills = [each for each in metadata.backfills if each[2] > self._wall]
        self._write_news(self.judges[-1])
        metadata.rule_error = next(filter(None, (judge.error for judge in self.judges)), None)
        if self._letters:
            notices.keep_dead_letters(db, self.number, metadata, self._letters)
        write_metadata(db, self.number, metadata)
        return self._news

    def sum_ahead(self, is_idle: bool) -> None:
        """`History.sum_ahead`, for each of the model's series."""
        more = self.arrivals.of_predictions + self.arrivals.of_labels if self.arrivals else []
        for history in (self.history, *more):
            history.sum_ahead(is_idle)

    def _judge_pending(self, arrived: int) -> bool:
        """Judge a join's predictions that still wait. False if some are left.

        A judge waits for those before it, so as to know what they have told.
        """
        if not (self.arrivals and self.join):
            return True
        (first, *early, _), own, is_done = self.judges, self.arrivals.metadata, True
        aged = min(arrived, self._labels_reached() - own.age)
        ends = floor(arrived, self._window), floor(aged, own.step)
        is_due = ends[1] > own.judged
        needs_delays = is_due and any(judge.rules for judge in early[1:])
        self.join.count_labels(all_now=needs_delays, early_now=is_due)
        for judge in (first, *early):
            is_done = is_done and judge.close(ends[judge is not first], {})
            self._write_news(judge)
        return is_done

    def _rewind(self) -> bool:
        """Reopen the windows that a jump closed, if the watermark or the host's clock is back."""
        for clock in self.clocks.values():
            clock.forget_future(self._wall)
        metadata, newest = self.metadata, self.clocks[self._main].newest
        newest = newest if self.model.is_timed else max(newest, self._wall)
        ahead = [x for x in self.judges if newest < x.closed - SILENT_WINDOWS * x.history.window]
        if newest <= EARLIEST or not ahead:
            return False
        for judge in ahead:
            judge.rewind(floor(newest - self._lateness, judge.history.window))
        metadata.expired = min(metadata.expired, metadata.closed)
        self._rolled = NEVER
        return True

    def _reached(self, feed: str, most_drift: int = 0) -> int:
        """The time before which all of a feed's events should have come."""
        clock = self.clocks[feed]
        if not self.model.is_timed and SENDERS not in clock.dumps:
            return floor(self._wall, self._window)
        return clock.reached(self._wall, most_drift) - self._lateness

    def _closable(self, closable: int) -> tuple[int, int]:
        """Where windows may close, and where they may be rolled up, which waits for nobody."""
        leading = self.clocks[self._main].newest - self._lateness
        if self.join and self.arrivals:
            labels, own = self._labels_reached(), self.arrivals.metadata
            own.labels_until = max(own.labels_until, labels + self._lateness * self.model.is_timed)
            own.unobservable = self.join.counts["unobservable"]
            own.newest = self.clocks[self._main].newest
            if (predictions := self._reached(self._main)) > EARLIEST:
                self.join.advance_predictions(_moment(predictions - 1))
            if labels > EARLIEST:
                self.join.advance(_moment(labels - 1), close_windows=False)
            released = min(labels - self._timeout, self.join.release())
            closable, leading = min(closable, released), min(leading, released)
        return floor(closable, self._window), floor(max(leading, closable), self._window)

    def _labels_reached(self) -> int:
        """Silence never ends a wait while predictions flow: the label feed may have stalled."""
        if self.model.is_timed:
            self.clocks["labels"].follow_runs(self._wall)
            return self._reached("labels")
        predicted, labelled = (self.metadata.feeds[feed].heard for feed in self.clocks)
        is_over = self._wall - predicted > self._timeout and predicted - labelled <= self._timeout
        return max(labelled, floor(self._wall, self._window) if is_over else NEVER)

    def _fresh_windows(self) -> dict[int, Any]:
        """Add this transaction's events to the lifetime, and return them by window."""
        metadata = self.metadata
        if "_delta" not in vars(self):
            return {}
        if not ((delta := self._delta).count or delta.skipped):
            return self._placed(delta.by_start())  # a sender's windows may follow their total
        metadata.counted += delta.count
        metadata.skipped += delta.skipped
        metadata.labels = delta.labels
        if not metadata.is_total_open:
            self.history.add(self._db, LIFETIME, 0, delta.lifetime)
        if delta.timeless is not None:
            self.history.add(self._db, UNPLACED, 0, delta.timeless)
        return self._placed(delta.by_start())

    def _spill(self, fresh: dict[int, Any]) -> None:
        for start, state in self._placed(fresh).items():
            self.history.add(self._db, self._window, start, state)

    def _placed(self, fresh: dict[int, Any]) -> dict[int, Any]:
        metadata, self._newest_start = self.metadata, max([self._newest_start, *fresh])
        metadata.late += sum(
            state.count
            for start, state in fresh.items()
            if start < metadata.closed
            and not any(first <= start < end for first, end, _ in metadata.backfills)
        )
        self._late_rows += sum(start < self._rolled for start in fresh)
        return fresh

    def _tidy(self, until: int) -> None:
        if not self.history.roll(self._db, until, start_timer()):
            self.has_backlog = True
            return
        if self.metadata.closed >= until or not self.has_backlog:
            self._rolled, self._late_rows = until, 0
        self.metadata.expired = max(self.metadata.expired, min(self.metadata.closed, until))
        cuts = [time for each in self.metadata.backfills for time in each[:2]]
        # A window that awaits its rebuild must not expire.
        self.history.expire(self._db, min([self.metadata.expired, *self.metadata.stale]), cuts)

    def _finish_join(self) -> None:
        if not (self.join and self.arrivals):
            return
        self.arrivals.drop_final(self._db, self.metadata.closed)
        self._late_rows += self.join.rebuild()
        self.has_backlog |= self.join.forget_old()
        own = self.arrivals.metadata
        if own.accepted_lag and self.join.label_lag <= own.accepted_lag:
            own.accepted_lag = 0.0
        if self._may_judge_stall(self.join) and not own.accepted_lag:
            final, now = self.judges[-1], _moment(self.clocks[self._main].newest)
            if news := final.alerts.observe_join(now, self.join):
                final.tell(news)
        self._save_join()

    def _save_join(self) -> None:
        if self.join and (checkpoint := self.join.checkpoint()) != self._checkpoint:
            store.save(self._db, self.number, "join", checkpoint)
            self._checkpoint = checkpoint

    def _may_judge_stall(self, join: LabelJoin) -> bool:
        """While a backlog is being read or posted, one feed is ahead of the other by chance."""
        predictions, labels = self.clocks.values()
        is_read = labels.is_caught_up or labels.status.error is not None
        is_live = self._wall - predictions.newest < self._lateness + self._window
        is_telling = is_read and (is_live or labels.is_silent(self._wall))
        return predictions.newest > EARLIEST and (is_telling or not join.stalled)

    def _write_news(self, judge: Judge) -> None:
        judge.save()
        if news := judge.news:
            active = [alert for each in self.judges for alert in each.alerts.active]
            news = problems.point_at_labels(self._db, self.number, self.model, news, active)
            self._publish(news, judge)
            self._news, judge.news = self._news + news, []

    def _publish(self, alerts: list[Alert], judge: Judge) -> None:
        self.metadata.dropped_alerts += notices.publish(
            self._db, self.number, alerts, self._has_outbox, judge.new_diagnoser()
        )

    def review(self, health: Mapping[str, Any]) -> list[Alert]:
        """After `finish`, fire and resolve problems by this model's health. Returns the changes."""
        if news := problems.review(self._db, self.number, self.model, health):
            self._publish(news, self.judges[-1])
            write_metadata(self._db, self.number, self.metadata)
        return news

    def accept(self, fired: Sequence[Mapping[str, Any]]) -> None:
        """Take what some firing alerts report as the new normal."""
        for each in fired:
            self.judges[-1].news += problems.accept(self._db, self.number, each)
            if self.arrivals and each["figure"] == "label_lag":
                self.arrivals.metadata.accepted_lag = each["expected"]
        for judge in self.judges:
            judge.accept(fired)

    @property
    def db(self) -> store.Database:
        return self._db

    @property
    def is_full(self) -> bool:
        """Whether what has been taken is enough for one turn to store."""
        windows = len(self._delta.by_start()) if "_delta" in vars(self) else 0
        return windows + (self._counter.windows if self._counter else 0) >= MAX_TURN_WINDOWS

    @property
    def has_judged(self) -> bool:
        """Whether the rules have seen a window. The first to close may be before any event."""
        return self.judges[-1].alerts.last_window is not None

    @property
    def rules(self) -> list[str]:
        """A join's stall is told even where there are no rules."""
        titles = [rule.title for judge in self.judges for rule in judge.rules]
        return [title for title in titles if title != STALLED]
