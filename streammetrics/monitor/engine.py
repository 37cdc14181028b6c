"""`Monitor`: the sources, the one writer and the store, as a context manager."""

from __future__ import annotations

import logging
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from ..alerts import Alert
from ..core.accumulator import Accumulator
from ..core.errors import StreamMetricsError
from ..io.sources import Status, open_source
from . import health
from .clocks import wall_time
from .config import Config
from .delta import split_sent
from .errors import DiskFull, StoreError, Unavailable, UnknownNameError
from .inbox import Inbox, Posted, Pump, Work, results_of
from .pipeline import Pipeline
from .queries import Queries
from .repair import repair_labels
from .repeats import Post, Receipt
from .states import read_sent
from .store import Store, is_disk_full, one

log = logging.getLogger("streammetrics")

MAX_SENDER_NAME = 200
MAX_STATE_EVENTS = 2**40  # so that no number of states can overflow a count in practice
RETRY_SECONDS = 1.0
# A query gives up the GIL for each kernel and row. Python's own 5 ms to get it back would add up.
SWITCH_SECONDS = 0.0005
FAILURE_SHOWN = 30.0  # seconds, unless something is stored sooner


class Monitor(Queries):
    """Counts events exactly once and answers for any stretch of time. It has no HTTP of its own.

    Every method is safe on any thread. `model` may be left out where there is only one.

    >>> import tempfile
    >>> events = b'{"label": 1, "score": 0.9}\\n{"label": 0, "score": 0.2}\\n{"label": 0, "sco'
    >>> with tempfile.TemporaryDirectory() as folder, Monitor(Config(state=folder)) as monitor:
    ...     receipt = monitor.submit(events).result()
    ...     receipt.accepted, receipt.rejected, monitor.state().roc_auc()
    (2, 1, 1.0)
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._inbox = Inbox()
        self._pipelines: dict[str, Pipeline] = {}
        self._pumps: list[Pump] = []
        self._snapshots: dict[str, dict[str, Any]] = {}
        self._problems = health.ProblemLog()
        self._is_stale = False  # true while memory may hold what the store does not
        self._failure: tuple[Unavailable, float] | None = None
        self._apart: dict[Pump, list[Work]] = {}  # sources' work that failed, in its order
        self._next_try = 0.0
        self._writer = threading.Thread(target=self._write, name="writer", daemon=True)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._store = Store(Path(self.config.state), any(m.join for m in self.config.models))
            stack.callback(self._store.close)
            try:
                self._open_models()
            except sqlite3.Error as error:
                raise StoreError(f"{self._store.path} cannot be written: {error}.") from None
            for pipeline in self._pipelines.values():
                for name, feed in pipeline.model.feeds.items():
                    if feed is not None:
                        source = open_source(feed.source, feed.settings, not pipeline.model.time)
                        self._pumps.append(Pump(source, pipeline, name, self._inbox))
                        stack.callback(self._pumps[-1].close)
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(min(SWITCH_SECONDS, sys.getswitchinterval()))
            self._writer.start()
            stack.callback(self._writer.join)
            stack.callback(self._inbox.close)
            for pump in self._pumps:
                stack.callback(pump.stop)
                pump.start()
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        """Store what has been read or posted, then let go of the sources and the folder."""
        self._closing.close()

    def _open_models(self) -> None:
        with self._store.writing() as db:
            for model in self.config.models:
                repair_labels(db, model)
                pipeline = Pipeline(db, model, has_outbox=self.config.webhook is not None)
                self._pipelines[model.name] = pipeline
                self._histories[model.name] = pipeline.history
            news = {name: each.finish() for name, each in self._pipelines.items()}
        self._publish(news, self._snapshot())

    def submit(
        self,
        body: bytes,
        model: str | None = None,
        feed: str | None = None,
        idempotency_key: str | None = None,
    ) -> Future[Receipt]:
        """Queue JSON Lines or a JSON array. The future is done once the events are durable.

        `feed` is "predictions" or "labels" for a model with a join. This raises `UnknownNameError`
        or `Overloaded`. The future may fail with `BodyError` or `ConflictError`, or with
        `Unavailable` or its subclass `DiskFull`.
        """
        pipeline = self._pipelines[self.model(model).name]
        if (chosen := feed or "events") not in pipeline.intakes:
            feeds = " or ".join(f"feed={name}" for name in pipeline.intakes)
            raise UnknownNameError(f"The model {pipeline.model.name!r} takes {feeds}.")
        return self._ask(Posted(pipeline, chosen, Post(body, idempotency_key)), len(body))

    def submit_state(
        self,
        model: str | None,
        sender: str,
        sequence: int,
        state: Accumulator | bytes,
        last: bool = False,
        digest: str = "",
    ) -> Future[Receipt]:
        """Queue a state of events that were counted elsewhere. Each sequence number counts once.

        It is like the model's `template()`, and then goes in the current window, or it is a
        `Windowed` of such states. It is not copied. Bytes of another kind raise `StateError`.
        The future fails with `MergeError` for unlike settings, and otherwise as `submit`'s.
        `last` says that the sender is stopping, so that it is not shown as silent. With a `digest`
        of its batch, a repeat fails with `ConflictError` unless it is of the sender's newest batch.
        """
        pipeline = self._pipelines[self.model(model).name]
        if not (0 < len(sender) <= MAX_SENDER_NAME and sender.isprintable()):
            raise StreamMetricsError(f"A sender's name is 1 to {MAX_SENDER_NAME} characters.")
        if not 0 <= sequence < 2**63 - 1:
            raise StreamMetricsError("A sequence is a whole number from 0, of up to 18 digits.")
        sent = read_sent(state, pipeline.history.plain) if isinstance(state, bytes) else state
        parts = [sent, *(split_sent(sent)[1] or {}).values()]
        if sum(part.count + part.skipped for part in parts) > MAX_STATE_EVENTS:
            raise StreamMetricsError("The state claims more events than a sender can count.")
        return self._ask(
            lambda: pipeline.take_state(sender, sequence, sent, last, digest), sent.nbytes
        )

    def accept_alert(self, alert_id: int) -> Future[None]:
        """Take what a firing alert reports as the new normal: resolve it, and learn afresh."""

        def accept() -> None:
            query = "select fired from alerts where id = ? and model = ?"
            for pipeline in self._pipelines.values():
                if fired := one(self._store.writer, query, alert_id, pipeline.number):
                    pipeline.accept(msgspec.json.decode(fired))

        return self._ask(accept)

    def mark_sent(self, notices: Sequence[Mapping[str, Any]]) -> None:
        """Remove what `outbox` gave, now that it has been delivered. This waits for the commit."""
        ids = [(notice["id"],) for notice in notices]
        query = "delete from outbox where id = ?"
        self._ask(lambda: self._store.writer.executemany(query, ids).rowcount).result()

    def health(self) -> dict[str, Any]:
        """Whether all is well, and where every event has gone. docs/monitor.md has the fields."""
        failure, since = self._failure or (None, 0.0)
        failure = failure if time.monotonic() - since < FAILURE_SHOWN else None
        with self._store.reading() as db:
            found = health.overall(db, self._snapshots, self._pumps, failure)
        return found | {"store_bytes": self._store.nbytes, "queued_bytes": self._inbox.nbytes}

    def _ask(self, task: Callable[[], Any] | Posted, size: int = 0) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # a client that leaves cannot take its events back
        self._inbox.put(Work(task, size, future))
        return future

    def _write(self) -> None:
        unstored: list[Work] = []
        is_last = False
        while not is_last:
            is_last = self._inbox.is_closed
            work, unstored = self._not_behind(unstored + self._inbox.take()), []
            try:
                self._commit(work)
            except Exception as error:  # nothing was stored, and the monitor must go on
                self._fail(error, work)
                unstored = [each for each in work if each.pump]
                work = [each for each in work if not each.pump]
                if unstored and not isinstance(error, sqlite3.Error):
                    self._set_apart(unstored)
                    unstored = []
                else:
                    time.sleep(0 if is_last or work else RETRY_SECONDS)
            self._inbox.release(work)
            del work  # or the last events would stay in memory until others came
            if is_last or time.monotonic() >= self._next_try:
                self._try_apart()
            for history in self._histories.values():  # while clients send their next requests
                with suppress(Exception):  # compaction meets it again, in a transaction
                    history.sum_ahead()

    def _set_apart(self, work: list[Work]) -> None:
        """One of these sources may be at fault, so each is tried in a transaction of its own."""
        self._apart |= {each.pump: [] for each in work if each.pump}
        self._not_behind(work)
        self._next_try = 0.0

    def _not_behind(self, work: list[Work]) -> list[Work]:
        """Queue a source's work behind any of its own that is set apart, and return the rest."""
        rest: list[Work] = []
        for each in work:
            (self._apart.get(each.pump, rest) if each.pump else rest).append(each)
        return rest

    def _try_apart(self) -> None:
        """What still fails keeps its room in the inbox, which in time pauses its source."""
        for pump, work in [*self._apart.items()]:
            self._hold_clocks()
            try:
                self._commit(work)
            except sqlite3.Error as error:
                self._fail(error, work)
            except Exception as error:
                fault = f"Counting failed with {type(error).__name__}; the log has more."
                if fault != pump.fault:
                    log.exception("The events of %s cannot be counted.", pump.source.name)
                    self._failure = None  # the fault is this feed's, not the store's
                pump.fault = fault
            else:
                pump.fault = None
                self._inbox.release(self._apart.pop(pump))
            self._next_try = time.monotonic() + RETRY_SECONDS
        self._hold_clocks()

    def _hold_clocks(self) -> None:
        """A feed that is set apart is waited for, as one whose broker is down."""
        for pump in self._apart:
            pump.pipeline.clocks[pump.feed].status = Status()

    def _commit(self, work: list[Work]) -> None:
        pipelines, is_stale = self._pipelines, self._is_stale
        self._is_stale = True
        with self._store.writing():
            wall = wall_time()
            for pipeline in pipelines.values():
                if is_stale:
                    pipeline.reload()
                pipeline.begin(wall)
            results = list(results_of(work))
            news = {name: pipeline.finish() for name, pipeline in pipelines.items()}
            snapshots = self._snapshot()  # a fault after the commit would have the work done twice
        self._is_stale = False
        if work and self._failure:
            log.warning("The store can be written again.")
            self._failure = None
        self._publish(news, snapshots)
        self._inbox.count_clients(work)
        for each, result in zip(work, results, strict=True):
            if each.pump is not None and each.positions:
                each.pump.stored = each.pump.stored | each.positions
            elif each.future is not None and isinstance(result, Exception):
                each.future.set_exception(result)
            elif each.future is not None:
                each.future.set_result(result)

    def _snapshot(self) -> dict[str, dict[str, Any]]:
        return {name: health.snapshot(each) for name, each in self._pipelines.items()}

    def _publish(self, news: Mapping[str, list[Alert]], snapshots: dict[str, Any]) -> None:
        self._snapshots = snapshots
        self._problems.note(snapshots)
        for name, alerts in news.items():
            for alert in alerts:
                level = logging.WARNING if alert.status == "firing" else logging.INFO
                log.log(level, "[%s] %s: %s", alert.status.upper(), name, alert.message)

    def _fail(self, error: Exception, work: list[Work]) -> None:
        kind, cause = Unavailable, f"Storing failed with {type(error).__name__}; the log has more."
        if is_disk_full(error):
            kind, cause = DiskFull, "The disk is full. Nothing is taken until there is room."
            self._store.free_log()
        if self._failure is None or str(self._failure[0]) != cause:
            log.error(cause, exc_info=None if kind is DiskFull else error)
        self._failure = kind(cause), time.monotonic()
        for each in work:
            if each.future is not None and not each.future.done():
                each.future.set_exception(kind(cause))
