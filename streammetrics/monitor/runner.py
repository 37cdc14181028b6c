"""One model at work: its sources, its queue and its own transactions, so that it fails alone."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..alerts import Alert
from ..core.errors import MergeError
from ..io.sources import Source, Status
from . import problems
from .clocks import wall_time
from .config import Model
from .errors import ConflictError, ModelStopped, Unavailable, UnknownNameError
from .inbox import Inbox, Posted, Work
from .pipeline import Pipeline
from .pump import Pump
from .reads import count_kept_parts
from .repair import repair_labels
from .store import Store

log = logging.getLogger("streammetrics")

RETRY_SECONDS = 1.0
FAULT_SHOWN = 30.0  # seconds after a request failed, unless something is stored sooner
TURN_SECONDS = 0.1  # for which one of several models takes events before it commits
SOLE_TURN_SECONDS = 0.4  # and the only one, whose requests wait behind its sources
MIN_TOGETHER, MAX_TOGETHER = 16 << 10, 4 << 20  # bytes of requests that are counted as one batch

Describe = Callable[[Pipeline, list[Pump], str | None], tuple[dict[str, Any], list[Alert]]]


class Runner:
    """`stopped` says why there is no `pipeline`, and `fault` why its commits fail. Each has the
    remedy. `snapshot` is what `describe` made of the pipeline at its last commit.
    """

    def __init__(self, model: Model, store: Store, inbox: Inbox, describe: Describe) -> None:
        self.model, self.queue = model, inbox.add_queue()
        self.pipeline: Pipeline | None = None
        self.pumps: list[Pump] = []
        self.snapshot: dict[str, Any] | None = None
        self.stopped: str | None = None
        self.fault: str | None = None
        self._store, self._inbox, self._describe = store, inbox, describe
        self._is_stale = False  # true while memory may hold what the store does not
        self._is_source_held = False  # true from a source's failed work until that is stored
        self._fault_shown_until = 0.0
        self._together = MIN_TOGETHER  # what the last turn suggests will fit in one

    def open(self, model: Model, has_outbox: bool) -> Pipeline:
        """Take up these settings, in the writer's thread. No pump may be running."""
        with self._store.writing() as db:
            repair_labels(db, model)
            pipeline = Pipeline(db, model, has_outbox, self.pipeline)
            count_kept_parts(pipeline)
            news = pipeline.finish()
            snapshot, found = self._describe(pipeline, [], None)
        self._inbox.drop_read(self.queue)
        self.model, self.pipeline, self.snapshot = model, pipeline, snapshot
        self.stopped = self.fault = None
        self._is_stale = self._is_source_held = False
        self._log_alerts(news + found)
        return pipeline

    def stop(self, model: Model, reason: str) -> None:
        """Take nothing more until `open`, in the writer's thread."""
        log.error("%s", reason)
        self._inbox.drop_read(self.queue)
        self.model, self.stopped = model, reason
        self.pipeline = self.snapshot = self.fault = None

    def report_stop(self, has_outbox: bool) -> None:
        """Raise the alert of a model that cannot commit it itself. No transaction may be open."""
        if reason := self.stopped or self.fault:
            with self._store.writing() as db:
                problems.report_stop(db, self.model.name, reason, has_outbox)

    def start_pumps(self, sources: Mapping[str, Source]) -> None:
        """Read each feed's source from its stored position."""
        if (pipeline := self.pipeline) is not None:
            self.pumps = [
                Pump(source, pipeline, feed, self._inbox, self.queue)
                for feed, source in sources.items()
            ]
            for pump in self.pumps:
                pump.start()

    def stop_pumps(self) -> None:
        for pump in self.pumps:
            pump.stop()

    def close_pumps(self) -> None:
        pumps, self.pumps = self.pumps, []
        for pump in pumps:
            pump.close()

    def commit(self, work: list[Work], on_stored: Callable[[], None]) -> bool:
        """Store as much as fits in a turn. Returns whether there is more to do.

        `on_stored` is called once any work is durable, before its clients hear.
        If this raises, nothing was stored, and `fail` must follow.
        """
        if (pipeline := self.pipeline) is None:
            self._answer(work, [ModelStopped(self.stopped) for _ in work], [])
            return False
        is_stale, self._is_stale = self._is_stale, True
        began, is_shared, results = time.monotonic(), self._inbox.is_shared, []
        with self._store.writing():
            if is_stale:
                pipeline.reload()
            pipeline.begin(wall_time())
            for batch in _batch_posts(work, self._together if is_shared else MAX_TOGETHER):
                results += _take(pipeline, batch)
                limit = TURN_SECONDS if is_shared else SOLE_TURN_SECONDS
                if time.monotonic() - began > limit or (is_shared and pipeline.is_full):
                    break
            news = pipeline.finish()
            done, left = work[: len(results)], work[len(results) :]
            # Before the commit, since a fault after it would repeat the work.
            fault = None if self._is_fault_over(done) else self.fault
            snapshot, found = self._describe(pipeline, self.pumps, fault)
        self._is_stale, self.snapshot = False, snapshot
        if done:
            on_stored()
        if posted := sum(each.size for each in done if each.future):
            fitting = int(posted * min(TURN_SECONDS / (time.monotonic() - began), 2))
            self._together = min(max(fitting, MIN_TOGETHER), MAX_TOGETHER)
        self._clear_fault(done)
        self._log_alerts(news + found)
        self._answer(done, results, left)
        # This is done while clients send their next requests.
        with suppress(Exception):  # compaction meets it again, in a transaction
            pipeline.sum_ahead(is_idle=not (work or pipeline.has_backlog))
        return bool(left) or pipeline.has_backlog

    def fail(self, work: list[Work], refusal: Unavailable) -> None:
        """Refuse the requests. What sources gave keeps its room, which in time pauses them."""
        requests, read = [each for each in work if each.future], [e for e in work if not e.future]
        self._is_source_held |= bool(read)
        for pump in self.pumps if read else ():  # it is waited for, as if its broker were down
            if any(each.pump is pump for each in read):
                pump.pipeline.clocks[pump.feed].status = Status()
        if read or not requests:
            self._inbox.pause(self.queue, RETRY_SECONDS)
        self._answer(requests, [type(refusal)(*refusal.args) for _ in requests], read)

    def note_fault(self, error: Exception, work: list[Work]) -> Unavailable:
        """Show a failure that is this model's, not the store's."""
        fault = (
            f"Counting failed for {self.model.name} with {type(error).__name__}; the log has more. "
            "Its events wait and are tried again. If that goes on, start it afresh with "
            f"DELETE /api/models/{self.model.name}."
        )
        if fault != self.fault:
            log.error("%s", fault, exc_info=error)
        self.fault, self._fault_shown_until = fault, time.monotonic() + FAULT_SHOWN * bool(work)
        return Unavailable(fault)

    def _is_fault_over(self, done: list[Work]) -> bool:
        if self._is_source_held:
            return any(each.pump for each in done)
        return bool(done) or time.monotonic() >= self._fault_shown_until

    def _clear_fault(self, done: list[Work]) -> None:
        is_over = self._is_fault_over(done)
        self._is_source_held &= not is_over
        if self.fault and is_over:
            log.warning("%s counts again.", self.model.name)
            self.fault = None

    def _answer(self, done: list[Work], results: list[Any], left: list[Work]) -> None:
        self._inbox.release(self.queue, done, left)
        for each, result in zip(done, results, strict=True):
            if each.future is None:
                for pump in self.pumps:
                    if pump is each.pump and each.positions:
                        pump.stored = pump.stored | each.positions
            elif isinstance(result, Exception):
                each.future.set_exception(result)
            else:
                each.future.set_result(result)

    def _log_alerts(self, alerts: list[Alert]) -> None:
        for alert in alerts:
            level = logging.WARNING if alert.status == "firing" else logging.INFO
            log.log(level, "[%s] %s: %s", alert.status.upper(), self.model.name, alert.message)


def check_feed(model: Model, feed: str) -> None:
    if feed not in model.feeds:
        feeds = " or ".join(f"feed={name}" for name in model.feeds)
        raise UnknownNameError(f"The model {model.name!r} takes {feeds}.")


def _batch_posts(work: list[Work], max_size: int) -> Iterator[list[Work]]:
    """Posts that follow each other to one feed, with no key twice, go together. No others do."""
    batch: list[Work] = []
    feed, size, keys = None, 0, set[str | None]()
    for each in work:
        to, key = (
            (each.task.feed, each.task.post.key) if isinstance(each.task, Posted) else (None, None)
        )
        if batch and (to is None or to != feed or key in keys or size + each.size > max_size):
            yield batch
            batch, size, keys = [], 0, set()
        batch.append(each)
        feed, size = to, size + each.size
        keys |= {key} - {None}
    if batch:
        yield batch


def _take(pipeline: Pipeline, batch: list[Work]) -> list[Any]:
    """A result for each. A request that is refused gives its error, and has changed nothing."""
    task = batch[0].task
    try:
        if not isinstance(task, Posted):
            return [task(pipeline)]
        check_feed(pipeline.model, task.feed)  # a reload may have come between
    except (ConflictError, MergeError, UnknownNameError) as refusal:
        if batch[0].pump:
            raise
        return [refusal] * len(batch)
    posts = [each.task.post for each in batch if isinstance(each.task, Posted)]
    return [*pipeline.take_posts(task.feed, posts)]
