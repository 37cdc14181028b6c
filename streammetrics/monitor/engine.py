"""`Monitor`: the models, the one writer and the store, as a context manager."""

from __future__ import annotations

import logging
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec

from ..core.accumulator import Accumulator
from ..core.errors import StreamMetricsError
from ..io.events import UnavailableError
from ..io.sources import Source, open_source
from . import health, notices, problems, removal
from .amending import Deleted
from .config import Config, ConfigError, Model
from .delta import split_sent
from .errors import DiskFull, ModelChanged, StoreError, Unavailable, UnknownNameError
from .inbox import Inbox, Posted, Queue, Work
from .incidents import restate_open
from .intake import Intake
from .pending_queries import PendingQueries, read_stretch
from .pipeline import Pipeline
from .repeats import Post, Receipt
from .runner import Runner, check_feed
from .states import read_sent
from .store import Database, Store, is_disk_full

log = logging.getLogger("streammetrics")

MAX_SENDER_NAME = 200
MAX_STATE_EVENTS = 2**40  # so that no number of states can overflow a count in practice
# A query gives up the GIL for each kernel and row. Python's own 5 ms to get it back would add up.
CATCH_UP_SECONDS = 2.0  # for which a provisional answer waits for the writer
SWITCH_SECONDS = 0.0005
REOPEN_SECONDS = 30.0  # an attempt may hold up the writer until the Schema Registry times out
FAILURE_SHOWN = 30.0  # seconds, unless something is stored sooner


class Monitor(PendingQueries):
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
        self.preparing: str | None = None  # what the dashboard says, in place of a partial history
        self._inbox = Inbox()
        self._own_queue = self._inbox.add_queue()  # for what is no one model's work
        self._runners: dict[str, Runner] = {}  # replaced, never changed: other threads read it
        self._pipes: dict[str, Source] = {}
        self._store_alarm = problems.StoreAlarm()
        self._failure: tuple[Unavailable, float] | None = None
        self._reloads: dict[str, Any] = {"reloads": 0, "reload_error": None}
        self._changing = threading.Lock()  # one reload or deletion at a time
        self._retries: dict[str, threading.Timer] = {}  # the latest, by model
        self._writer = threading.Thread(target=self._run_writer, name="writer", daemon=True)

    def __enter__(self) -> Self:
        with self._changing, ExitStack() as stack:
            models = self.config.models
            self._store = Store(Path(self.config.state))
            stack.callback(self._store.close)
            sources = [self._make_sources(model) for model in models]
            try:
                for model in models:
                    self._open_model(model, self.config)
            except sqlite3.Error as error:
                raise StoreError(f"{self._store.path} cannot be written: {error}.") from None
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(min(SWITCH_SECONDS, sys.getswitchinterval()))
            self._writer.start()
            stack.callback(self._drain)
            for model, own in zip(models, sources, strict=True):
                self._runners[model.name].start_pumps(own)
            self._closing = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        """Store what has been read or posted, then let go of the sources and the folder."""
        with self._changing:
            self._closing.close()

    def _drain(self) -> None:
        with ExitStack() as stack:
            for runner in self._runners.values():
                stack.callback(runner.close_pumps)
                runner.stop_pumps()
            self._inbox.close()
            self._writer.join()

    # Requests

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
        check_feed(self.model(model), chosen := feed or "events")
        return self.run_task(model, Posted(chosen, Post(body, idempotency_key)), len(body))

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
        leaf = self._histories[self.model(model).name].plain
        if not (0 < len(sender) <= MAX_SENDER_NAME and sender.isprintable()):
            raise StreamMetricsError(f"A sender's name is 1 to {MAX_SENDER_NAME} characters.")
        if not 0 <= sequence < 2**63 - 1:
            raise StreamMetricsError("A sequence is a whole number from 0, of up to 18 digits.")
        sent = read_sent(state, leaf) if isinstance(state, bytes) else state
        parts = [sent, *(split_sent(sent)[1] or {}).values()]
        if sum(part.count + part.skipped for part in parts) > MAX_STATE_EVENTS:
            raise StreamMetricsError("The state claims more events than a sender can count.")
        return self.run_task(
            model,
            lambda pipeline: pipeline.take_state(sender, sequence, sent, last, digest),
            sent.nbytes,
        )

    def delete_events(self, model: str | None, start: Any, end: Any) -> Future[Deleted]:
        """Queue the deletion of a stretch of time, which may then be sent again.

        Its ends move outwards to the edges of windows. The future fails with `ConflictError` if
        only a longer roll-up is left at either end.
        """
        if start is None or end is None:
            raise StreamMetricsError("Give both the start and the end of what is to be deleted.")
        first, stop = stretch = read_stretch(start, end)
        if first == stop:
            raise StreamMetricsError(
                "start and end are the same, so there is nothing between them."
            )
        return self.run_task(model, lambda pipeline: pipeline.delete(stretch))

    def accept_alert(self, alert_id: int) -> Future[None]:
        """Take what a firing alert reports as the new normal: resolve it, and learn afresh."""
        return self._accept("a.id = ?", alert_id) or self._write(lambda db: None)

    def accept_incident(self, incident_id: int) -> Future[None]:
        """`accept_alert` for every firing alert of an incident, in one commit."""
        if (accepted := self._accept("incident = ? and until is null", incident_id)) is None:
            raise UnknownNameError(f"No incident with the id {incident_id} is open.")
        return accepted

    def _accept(self, condition: str, number: int) -> Future[None] | None:
        query = f"select name, fired from alerts a join models m on model = m.id where {condition}"
        with self._store.reading() as db:
            rows = db.execute(query, (number,)).fetchall()
        fired = [msgspec.json.decode(each) for _, each in rows]
        return self.run_task(rows[0][0], lambda pipeline: pipeline.accept(fired)) if rows else None

    def outbox(self, limit: int = 100, url: str | None = None) -> list[dict[str, Any]]:
        """The oldest alerts that a webhook, by default the first, has yet to `mark_sent`."""
        url = url or next(iter(self.config.webhooks), "")
        with self._store.reading() as db:
            return self._store_alarm.unsent(url) or notices.read_unsent(db, url, limit)

    def mark_sent(
        self, sent: Sequence[Mapping[str, Any]], refusal: str | None = None, url: str | None = None
    ) -> None:
        """Pass what `outbox` gave, now that it is delivered, or refused for good for a reason.

        This waits for the commit.
        """
        urls = self.config.webhooks
        url = url or next(iter(urls), "")
        if sent and not self._store_alarm.mark_sent(url, sent):
            last = sent[-1]["id"]
            self._write(lambda db: notices.mark_sent(db, urls, url, last, refusal)).result()

    def list_firing(self, url: str) -> list[dict[str, Any]]:
        """A notice of all that is still firing, for a webhook that needs reminding."""
        with self._store.reading() as db:
            found = [x for model in self.config.models for x in restate_open(db, model.name)]
        return found + self._store_alarm.told.get(url, [])

    def run_task(
        self, model: str | None, task: Callable[[Pipeline], Any] | Posted, size: int = 0
    ) -> Future[Any]:
        """Queue a task for a model's next transaction. The future is done once that is durable."""
        if (runner := self._runners.get(self.model(model).name)) is None:
            raise UnknownNameError("The model has just left the configuration.")
        return self._inbox.ask(runner.queue, task, size)

    def _catch_up(self, model: str | None) -> None:
        """If the writer is busy or failing, the answer is as of the labels that it has counted."""
        if self._has_logged_labels(model):
            with suppress(Unavailable):
                wait([self.run_task(model, Pipeline.count_labels)], CATCH_UP_SECONDS)

    def health(self) -> dict[str, Any]:
        """Whether all is well, and where every event has gone. docs/api.md has the fields."""
        failure, since = self._failure or (None, 0.0)
        failure = failure if time.monotonic() - since < FAILURE_SHOWN else None
        runners = [self._runners.get(model.name) for model in self.config.models]
        with self._store.reading() as db:
            found = health.overall(db, [*filter(None, runners)], failure)
            found["unsent_alerts"] = notices.count_unsent(db, self.config.webhooks)
        found |= self._reloads
        pipelines = [runner.pipeline for runner in runners if runner]
        indexes = sum(each.tables.index_bytes for each in pipelines if each and each.tables)
        return found | {
            "store_bytes": self._store.nbytes + indexes,
            "queued_bytes": self._inbox.nbytes,
        }

    # Changing the models

    def reload(self, config: Config) -> None:
        """Take up another configuration while requests go on. If it is refused, nothing changes.

        A model whose change cannot be honoured is stopped, and `health` gives the remedy.
        """
        with self._changing:
            was = self.config
            for name in ("state", "host", "port"):
                if getattr(config, name) != getattr(was, name):
                    raise ConfigError(f"`{name}` cannot change without a restart.")
            is_all = bool(config.webhooks) != bool(was.webhooks)
            changed = [
                (model, self._make_sources(model))
                for model in config.models
                if is_all or model not in was.models or model.name in self._stopped
            ]
            removed = self._runners.keys() - {model.name for model in config.models}
            for name in removed | {model.name for model, _ in changed}:
                self._quiesce(name)
            for model, _ in changed:
                self._call(partial(self._reopen_model, model, config))
            self.config = config
            for name in removed:
                self._quiesce(name)  # for what was posted meanwhile
                self._call(partial(self._remove_runner, name))
            for model, sources in changed:
                self._start_pumps(model, sources)

    def note_reload(self, error: str | None) -> None:
        """Show in `health` that a reload was tried, and any reason why it was refused."""
        self._reloads = {"reloads": self._reloads["reloads"] + 1, "reload_error": error}

    def delete_model(self, name: str, keep_positions: bool = False) -> int:
        """Forget all that a model has counted and learnt. Returns how many events it had counted.

        One that is in the configuration starts afresh, and reads its sources from their start
        unless `keep_positions`. This waits for the commit; the space is freed afterwards.
        """
        with self._changing:
            model = next((each for each in self.config.models if each.name == name), None)
            forget = partial(removal.forget_model, has_outbox=bool(self.config.webhooks))
            if model is None:
                return self._write(lambda db: forget(db, name, False)).result()
            sources = self._make_sources(model)
            self._quiesce(name)

            def start_afresh() -> int:
                try:
                    with self._store.writing() as db:
                        return forget(db, name, keep_positions)
                finally:  # before any other turn, which would write as the model that is gone
                    self._reopen_model(model, self.config)

            try:
                return self._call(start_afresh)
            finally:
                self._start_pumps(model, sources)

    def _make_sources(self, model: Model) -> dict[str, Source]:
        """By feed. Nothing is read or reached yet. A pipe is kept, for its half-read line."""
        sources = {}
        for name, feed in model.feeds.items():
            Intake(model, name, {})  # a bad setting is refused here, before anything changes
            if feed is not None:
                new = open_source(feed.source, feed.settings, not model.time)
                sources[name] = new if new.durable else self._pipes.setdefault(new.identity, new)
        return sources

    def _quiesce(self, name: str) -> None:
        """Stop a model's sources, and store what they have read: a pipe cannot give it again."""
        if runner := self._runners.get(name):
            runner.stop_pumps()
            self._inbox.ask(runner.queue, lambda pipeline: None).exception()
            runner.close_pumps()

    def _start_pumps(self, model: Model, sources: Mapping[str, Source]) -> None:
        runner = self._runners[model.name]
        try:
            runner.start_pumps(sources)
        except StreamMetricsError as error:
            self._quiesce(model.name)
            reason = f"The model {model.name!r} is stopped. {error} Put that right and reload."
            self._call(lambda: self._stop_model(model, reason))

    def _retry(self, model: Model) -> None:
        """Open a model that waits for its decoder, unless a later attempt has taken over."""
        with self._changing:
            is_due = self._retries[model.name] is threading.current_thread()
            is_waiting = model in self.config.models and model.name in self._stopped
            if is_due and is_waiting and self._writer.is_alive():
                sources = self._make_sources(model)
                self._call(partial(self._reopen_model, model, self.config))
                self._start_pumps(model, sources)

    def _call(self, function: Callable[[], Any]) -> Any:
        """Run a function in the writer's thread, between transactions, and wait for it."""
        return self._inbox.ask(self._own_queue, lambda _: function()).result()

    def _write(self, task: Callable[[Database], Any]) -> Future[Any]:
        """Queue a task that is no one model's, for a transaction of its own."""

        def write(store: Store) -> Any:
            with store.writing() as db:
                return task(db)

        return self._inbox.ask(self._own_queue, write)

    # The writer's thread

    def _open_model(self, model: Model, config: Config) -> None:
        """Only a failure of the store is raised. Any other stops this model alone."""
        if (runner := self._runners.get(model.name)) is None:
            runner = Runner(model, self._store, self._inbox, health.review)
            self._runners = self._runners | {model.name: runner}
        try:
            self._histories[model.name] = runner.open(model, bool(config.webhooks)).history
            self._stopped.pop(model.name, None)
        except sqlite3.OperationalError:
            raise
        except ModelChanged as error:
            self._stop_model(model, str(error))
        except UnavailableError as error:  # for the events of a read that a kill cut short
            self._stop_model(model, f"The model {model.name!r} is stopped for now. {error}")
            self._retries[model.name] = retry = threading.Timer(
                REOPEN_SECONDS, self._retry, [model]
            )
            retry.daemon = True
            retry.start()
        except Exception as error:
            log.exception("The model %s cannot be opened.", model.name)
            self._stop_model(
                model,
                f"The model {model.name!r} is stopped: opening it failed with "
                f"{type(error).__name__}; the log has more. Restore a backup, or start it afresh "
                f"with DELETE /api/models/{model.name}.",
            )

    def _reopen_model(self, model: Model, config: Config) -> None:
        try:
            self._open_model(model, config)
        except sqlite3.OperationalError as error:
            cause = self._note_failure(error)
            self._stop_model(model, f"The model {model.name!r} is stopped. {cause} Then reload.")

    def _stop_model(self, model: Model, reason: str) -> None:
        self._stopped[model.name] = reason
        self._runners[model.name].stop(model, reason)

    def _remove_runner(self, name: str) -> None:
        for work in self._inbox.remove_queue(self._runners[name].queue):
            if work.future:
                work.future.set_exception(UnknownNameError(f"There is no model {name!r} now."))
        self._runners = {other: each for other, each in self._runners.items() if other != name}
        self._stopped.pop(name, None)

    def _run_writer(self) -> None:
        while turn := self._inbox.take():
            queue, began = turn[0], time.monotonic()
            has_more = self._take_turn(*turn)
            del turn  # or the last events would stay in memory until others came
            self._inbox.end_turn(queue, time.monotonic() - began, has_more)

    def _take_turn(self, queue: Queue, work: list[Work]) -> bool:
        """Returns whether the queue wants another turn at once."""
        if queue is self._own_queue:
            self._inbox.release(queue, work, [])
            for each in work:
                self._do_own(each)
            return self._tidy()
        [runner] = (each for each in self._runners.values() if each.queue is queue)
        try:
            return runner.commit(work, self._clear_failure)
        except sqlite3.OperationalError as error:
            runner.fail(work, self._note_failure(error))
        except Exception as error:  # nothing was stored, and the other models must go on
            runner.fail(work, runner.note_fault(error, work))
        return False

    def _do_own(self, work: Work) -> None:
        assert work.future and callable(work.task)
        try:
            work.future.set_result(work.task(self._store))
        except StreamMetricsError as refusal:
            work.future.set_exception(refusal)
        except Exception as error:
            work.future.set_exception(self._note_failure(error))

    def _tidy(self) -> bool:
        """What is done at each tick for the whole service. Returns whether there is more to do."""
        try:
            for runner in self._runners.values():
                runner.report_stop(bool(self.config.webhooks))
            return removal.purge_some(self._store)
        except Exception as error:
            self._note_failure(error)
            return False

    def _clear_failure(self) -> None:
        if self._failure:
            log.warning("The store can be written again.")
            self._failure = None

    def _note_failure(self, error: Exception) -> Unavailable:
        kind, cause = Unavailable, f"Storing failed with {type(error).__name__}; the log has more."
        if is_disk_full(error):
            kind, cause = DiskFull, "The disk is full. Nothing is taken until there is room."
            self._store.free_log()
        if self._failure is None or str(self._failure[0]) != cause:
            log.error(cause, exc_info=None if kind is DiskFull else error)
        self._store_alarm.note_failure(cause)
        self._failure = kind(cause), time.monotonic()
        return kind(cause)
