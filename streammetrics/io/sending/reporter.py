"""`Reporter`: count events in a model server's own process, and send only states to a monitor."""

from __future__ import annotations

import logging
import multiprocessing.util
import os
import random
import secrets
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from time import monotonic, sleep
from time import time as now
from typing import Any, Self

import numpy as np

from streammetrics.core.columns import as_array
from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.core.inputs import WEIGHT, bind
from streammetrics.io.sending import link, resolution
from streammetrics.io.sending.backlog import Backlog
from streammetrics.io.sending.sigterm import run_before_sigterm
from streammetrics.streams.slice_keys import is_one_value
from streammetrics.streams.stored import one_row
from streammetrics.streams.times import SECOND, duration
from streammetrics.streams.wrapper import ABSENT, positional

log = logging.getLogger("streammetrics")

MAX_BUFFERED = 1_000_000  # events; past this the caller counts them itself, so that none is lost
_COUNT_EVERY = 0.25
_UNCHANGING = frozenset((str, int, bool, float, tuple, type(None), *np.sctypeDict.values()))


class Reporter:
    """Records events without waiting or raising, and sends their state every `interval`.

    `template`, `by` and `window` must be as the monitor has them for `model`. `token` defaults to
    $STREAMMETRICS_TOKEN. Any thread or coroutine may call `update`, and a forked process becomes a
    sender of its own. While the monitor is down, events merge into one state of about `max_bytes`.
    It flushes at exit, and at a SIGTERM that the program does not handle itself::

        reporter = Reporter("http://monitor:8000", BinaryMetrics(threshold=0.05), by="campaign")
        reporter.update(clicked, pctr, key=campaign)
    """

    def __init__(
        self,
        url: str,
        template: Any = None,
        *,
        model: str | None = None,
        token: str | None = None,
        by: str | Sequence[str] | None = None,
        window: Any = "1m",
        max_slices: int = resolution.MAX_SLICES,
        window_bins: int = resolution.WINDOW_BINS,
        slice_bins: int = resolution.SLICE_BINS,
        interval: Any = "5s",
        name: str | None = None,
        max_bytes: int = 64 << 20,
    ) -> None:
        self._link = link.Link(url, model, token)
        self._template = link.sender_template(
            template, by, window, max_slices, window_bins, slice_bins
        )
        self._inputs = self._template.leaf().inputs
        self._takes_pairs = [each.keyword for each in self._inputs] == [False, False]
        self._interval = duration(interval, "interval") / SECOND
        self._name, self._max_bytes = name or socket.gethostname(), max_bytes
        if not self._interval:
            raise StreamMetricsError(
                Setting("interval") + ' is 0; it must be a length of time, such as "5s".'
            )
        if len(self._name) > 150 or not self._name.isprintable():
            raise StreamMetricsError(Setting("name") + " must be one line of up to 150 characters.")
        self._reset()
        _reporters.add(self)
        run_before_sigterm(_close_all)

    def _reset(self) -> None:
        """Become a new sender, which holds no events and has no threads."""
        self._suffix = secrets.token_hex(6)
        self.error: str | None = None  # why the last try to send failed
        self._backlog = Backlog(self._template, self._max_bytes)
        self._buffer = self._backlog.buffer
        self._buffer.capacity = 0  # so the first event starts the threads, at no cost to the others
        self._stopping: threading.Event | None = None
        self._starting, self._sending = threading.Lock(), threading.Lock()
        self._outbox: deque[bytes] = deque()  # may have been counted, so it never changes
        self._sequence = self._in_outbox = self._sent = self._refused = 0

    @property
    def sender(self) -> str:
        """Its name at the monitor. Workers differ even if forked with no hooks, as by uWSGI."""
        return f"{self._name}-{os.getpid()}-{self._suffix}"

    def update(
        self,
        first: Any = ABSENT,
        second: Any = ABSENT,
        /,
        *rest: Any,
        key: Any = None,
        time: Any = None,
        **options: Any,
    ) -> None:
        """Record an event, with the template's arguments, as of now unless it has a `time`.

        It is checked later: see `stats`.
        """
        if time is None:
            time = now()
        try:
            if type(key) not in _UNCHANGING:
                key = one_row(key, "key")
            is_pair = self._takes_pairs and not rest and not options
            if is_pair and type(first) in _UNCHANGING and type(second) in _UNCHANGING:
                row = (key, time, first, second, 1.0)
            else:
                given = self._bind(positional(first, second, rest), options)
                row = (key, time, *[v if type(v) in _UNCHANGING else one_row(v) for v in given])
        except Exception as error:
            return self._backlog.reject(error)
        values = self._buffer.values  # `append`, inlined
        values += row
        if len(values) >= self._buffer.capacity:
            self._attend()

    def update_many(self, *columns: Any, key: Any = None, time: Any = None, **options: Any) -> None:
        """`update`, for columns. A single value stands for every event."""
        size = 1
        try:
            given = self._bind(columns, options)
            size = min(len(values) for values in given if not is_one_value(values))
            if isinstance(key, Mapping):
                key = tuple(key[name] for name in self._backlog.by)
            listed = (
                _as_list(values, size) for values in (now() if time is None else time, *given)
            )
            rows = list(chain.from_iterable(zip(_keys(key, size), *listed, strict=True)))
        except Exception as error:
            return self._backlog.reject(error, size)
        if self._buffer.append(rows):
            self._attend()

    def _bind(self, values: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
        """The template's inputs in their order, and then the weight."""
        given = bind(self._inputs, values, options)
        return [*(given.get(each.name) for each in self._inputs), given.get(WEIGHT, 1.0)]

    @property
    def stats(self) -> dict[str, int]:
        """Where the events are. Each is `sent`, `unsent`, `rejected` here, or `refused` there.

        `unwindowed` ones will reach only the monitor's total, as their windows did not fit.
        """
        with self._backlog.lock:
            return {
                "sent": self._sent,
                "unsent": self._backlog.size + self._in_outbox,
                "rejected": self._backlog.rejected,
                "refused": self._refused,
                "unwindowed": self._backlog.unwindowed,
            }

    def start(self) -> Self:
        """Start reporting before the first event, so that the monitor lists an idle replica."""
        run_before_sigterm(_close_all)  # a server may have reset the handlers in its worker
        with self._starting:
            if self._stopping is None:
                self._stopping = threading.Event()
                self._buffer.capacity = MAX_BUFFERED * self._buffer.width
                # This runs at exit, even in a worker of `multiprocessing`, which skips `atexit`.
                self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=0)
                for work in (self._keep_counting, self._keep_sending):
                    name = f"streammetrics{work.__name__}"
                    threading.Thread(None, work, name, [self._stopping], daemon=True).start()
        return self

    def flush(self, timeout: float = 5.0) -> bool:
        """Send all that has been recorded, trying for `timeout` seconds. True if it was stored."""
        return self._flush(timeout, last=False)

    def close(self, timeout: float = 5.0) -> bool:
        """`flush`, stop the threads, and tell the monitor that the silence to come is no fault."""
        with self._starting:
            stopping, self._stopping, self._buffer.capacity = self._stopping, None, 0
        if stopping is not None:
            stopping.set()
            self._at_exit.cancel()
        elif not self.stats["unsent"]:
            return True
        is_stored = self._flush(timeout, last=True)
        if unsent := self.stats["unsent"]:
            log.warning("%s events have not reached the monitor. %s", unsent, self.error or "")
        return is_stored

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *error: object) -> None:
        self.close()

    def _attend(self) -> None:
        if self._stopping is None:
            _quietly(self.start)
        if len(self._buffer) >= MAX_BUFFERED:
            _quietly(self._backlog.count)

    def _keep_counting(self, stopping: threading.Event) -> None:
        while not stopping.wait(_COUNT_EVERY):
            _quietly(self._backlog.count)

    def _keep_sending(self, stopping: threading.Event) -> None:
        wait = self._interval
        while not stopping.wait(wait * random.uniform(0.8, 1.0)):  # replicas drift apart
            with self._sending:
                is_through = stopping.is_set() or _quietly(lambda: self._send(link.TIMEOUT))
            wait = self._interval if is_through else max(min(2 * wait, link.MAX_WAIT), wait)

    def _flush(self, timeout: float, last: bool) -> bool:
        self._backlog.count()  # off the clock, since a first run waits here for the compiler
        deadline, refused = monotonic() + timeout, self._refused
        if not self._sending.acquire(timeout=timeout):
            return False
        try:
            while not self._send(max(deadline - monotonic(), 1.0), last):
                if monotonic() + _COUNT_EVERY > deadline:
                    return False
                sleep(_COUNT_EVERY)
            return self._refused == refused
        finally:
            self._sending.release()

    def _send(self, timeout: float, last: bool = False) -> bool:
        """What is left of the last state, and then a new one. With no events, that is a heartbeat.

        False if the monitor could not be reached. The caller holds `_sending`.
        """
        if self._outbox and not self._send_outbox(timeout, last=False):
            return False
        with self._backlog.lock:
            self._in_outbox, saved = self._backlog.take()
            self._outbox.extend(saved)
        return self._send_outbox(timeout, last)

    def _send_outbox(self, timeout: float, last: bool) -> bool:
        try:
            while self._outbox:
                is_last = last and len(self._outbox) == 1
                self._link.send(self.sender, self._sequence, self._outbox[0], timeout, is_last)
                self._backlog.is_stuck = False
                self._outbox.popleft()
                self._sequence += 1
        except link.UnreachableError as error:
            self._note(str(error))
            self._backlog.is_stuck = True
            return False
        except link.RefusedError as error:
            self._note(str(error))
            self._backlog.is_stuck = False
            self._outbox.clear()
            self._sequence += 1
            with self._backlog.lock:
                self._refused, self._in_outbox = self._refused + self._in_outbox, 0
            return True
        with self._backlog.lock:
            self._sent, self._in_outbox, self.error = self._sent + self._in_outbox, 0, None
        return True

    def _note(self, error: str) -> None:
        if error != self.error:
            log.warning("%s", error)
        self.error = error


def _keys(key: Any, size: int) -> Iterable[Any]:
    """A tuple has a column, or one value, for each name in `by`."""
    if isinstance(key, tuple):
        return zip(*(_as_list(part, size) for part in key), strict=True)
    return _as_list(key, size)


def _as_list(values: Any, size: int) -> Iterable[Any]:
    if is_one_value(values):
        return repeat(values, size)
    if isinstance(values, list | tuple):
        return [row if type(row) in _UNCHANGING else one_row(row) for row in values]
    if hasattr(values, "columns"):  # a pandas frame, whose names say what its columns are
        return values.to_dict("records")
    array = as_array(values, "column")
    return (array.astype("M8[us]") if array.dtype.kind == "M" else array).tolist()


def _quietly(work: Callable[[], Any]) -> Any:
    """No fault of ours may end a thread or reach the serving path."""
    try:
        return work()
    except Exception:
        log.exception("The reporter failed, and will try again.")


_reporters: weakref.WeakSet[Reporter] = weakref.WeakSet()


def _close_all() -> None:
    for reporter in list(_reporters):
        _quietly(reporter.close)


def _reset_all() -> None:
    for reporter in _reporters:
        reporter._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
