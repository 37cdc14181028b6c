"""What waits for the writer, and the threads that bring it from the sources."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..core.errors import MergeError
from ..io.sources import Piece, Source, Status
from .errors import ConflictError, Overloaded, Unavailable
from .pipeline import Pipeline
from .repeats import Post

log = logging.getLogger("streammetrics")

MAX_POSTED = 128 << 20  # bytes of requests, waiting or being stored
MAX_READ = 48 << 20  # the same for each source
OVERHEAD = 16 << 10  # what anything weighs besides its bytes, which bounds their number too
LINGER = 0.25  # seconds for which a source's events wait for more, since commits have a fixed cost
GATHER = 0.008  # and for which requests wait for the clients that were just answered
TICK = 0.5  # seconds between looks at the clocks, when nothing arrives
REOPEN = 5  # seconds before a source that failed is opened again


class Posted(NamedTuple):
    pipeline: Pipeline
    feed: str
    post: Post


@dataclass
class Work:
    """Something to do in a transaction. A request has a `future`; a source's work has a `pump`."""

    task: Callable[[], Any] | Posted
    size: int = 0
    future: Future[Any] | None = None
    pump: Pump | None = None
    positions: dict[str, Any] = field(default_factory=dict)


def results_of(work: list[Work]) -> Iterator[Any]:
    """Do the work in order. A request that is refused gives its error, and has changed nothing."""
    together: list[Posted] = []
    keys: set[str | None] = set()
    for each in [*work, None]:
        task = None if each is None else each.task
        if together and not (
            isinstance(task, Posted) and task[:2] == together[0][:2] and task.post.key not in keys
        ):
            pipeline, feed, _ = together[0]
            yield from pipeline.take_posts(feed, [posted.post for posted in together])
            together, keys = [], set()
        if isinstance(task, Posted):
            together.append(task)
            keys |= {task.post.key} - {None}
        elif each is not None and task is not None:
            try:
                yield task()
            except (ConflictError, MergeError) as refusal:
                if each.pump:
                    raise
                yield refusal


def _requests(work: list[Work]) -> int:
    return sum(each.future is not None for each in work)


class Inbox:
    """A queue that is bounded for each source, and for all requests together: the backpressure."""

    def __init__(self) -> None:
        self.is_closed = False
        self._changed = threading.Condition()
        self._waiting: list[Work] = []
        self._held: Counter[Pump | None] = Counter()
        self._is_urgent = False
        self._clients = 0  # requests that were in progress at the last commit

    @property
    def nbytes(self) -> int:
        with self._changed:
            return sum(self._held.values())

    def put(self, work: Work) -> None:
        with self._changed:
            if self.is_closed:
                raise Unavailable("The monitor is not running.")
            held = self._held[work.pump]
            if work.future and held and held + work.size > MAX_POSTED:
                raise Overloaded("Events are arriving faster than they can be stored.")
            self._waiting.append(work)
            self._held[work.pump] += work.size + OVERHEAD
            # Half is stored while the other half is read.
            read = sum(each.size for each in self._waiting) if work.pump else 0
            self._is_urgent |= work.future is not None or read >= MAX_READ // 2
            self._changed.notify_all()

    def has_room(self, pump: Pump, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._held[pump] < MAX_READ, timeout)

    def take(self) -> list[Work]:
        """All that waits, as soon as it is worth a commit. It keeps its room until `release`."""
        with self._changed:
            if self._changed.wait_for(lambda: self._waiting or self.is_closed, TICK):
                self._changed.wait_for(lambda: self._is_urgent or self.is_closed, LINGER)
                self._changed.wait_for(lambda: _requests(self._waiting) >= self._clients, GATHER)
            taken, self._waiting, self._is_urgent = self._waiting, [], False
            return taken

    def count_clients(self, stored: list[Work]) -> None:
        """Call this before they are answered, or one that is quick to return would count twice."""
        with self._changed:
            self._clients = _requests(stored) + _requests(self._waiting)

    def release(self, done: list[Work]) -> None:
        with self._changed:
            for work in done:
                self._held[work.pump] -= work.size + OVERHEAD
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()


class Pump:
    """Polls one source while the inbox has room, on its own thread. Another parses meanwhile."""

    def __init__(self, source: Source, pipeline: Pipeline, feed: str, inbox: Inbox) -> None:
        self.source, self.pipeline, self.feed = source, pipeline, feed
        self.stored: dict[str, Any] = {}  # the writer replaces it after each commit
        self.fault: str | None = None  # why the writer cannot count what was read
        self._inbox, self._stopping = inbox, threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"{feed} source", daemon=True)
        self._parser = ThreadPoolExecutor(1, f"{feed} parser")
        self._parsing: Future[None] | None = None
        self._error: str | None = None
        self._read = dict(pipeline.metadata.feeds[feed].positions.get(source.identity, {}))

    def start(self) -> None:
        self._open()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        self._parser.shutdown()

    def close(self) -> None:
        if self.stored and not self._error:
            self.source.committed(self.stored)
        self.source.close()

    def status(self) -> Status:
        status = self.source.status()
        if self._error:
            return replace(status, connected=False, error=self._error)
        return replace(status, error=fault) if (fault := self.fault) else status

    def _open(self) -> None:
        self.source.open(dict(self._read), self.pipeline.intakes[self.feed].decoder)

    def _run(self) -> None:
        told, known = self.stored, Status()
        while not self._stopping.is_set():
            try:
                if self._error:
                    known = Status()
                    self._await_parser()
                    self.source.close()
                    self._open()
                    self._error = None
                if (stored := self.stored) is not told:
                    self.source.committed(told := stored)
                if self._inbox.has_room(self, 0.1):
                    known = self._poll(known)
            except Exception as error:  # a source must not fall silent, whatever went wrong
                log.exception("Reading %s failed. Trying again.", self.source.name)
                self._error = f"Reading failed with {type(error).__name__}; the log has more."
                self._stopping.wait(REOPEN)

    def _log_change(self, known: Status, status: Status) -> None:
        if status.error and (not known.error or status.denied != known.denied):
            log.warning("%s: %s", self.source.name, status.error)
        elif known.error and not status.error:
            log.info("%s can be read again.", self.source.name)
        if status.blocked and not known.blocked:
            log.warning("%s: %s", self.source.name, status.blocked)

    def _poll(self, known: Status) -> Status:
        pieces, status = self.source.poll(0.1), self.source.status()
        self._await_parser()  # if it failed, these pieces must not pass the ones that it dropped
        if status.ended and not pieces:
            time.sleep(0.1)
        if not pieces and status == known:
            return known
        self._log_change(known, status)
        self._parsing = self._parser.submit(self._enqueue, pieces, status)
        return status

    def _await_parser(self) -> None:
        parsing, self._parsing = self._parsing, None
        if parsing:
            parsing.result()

    def _enqueue(self, pieces: list[Piece], status: Status) -> None:
        pipeline, feed = self.pipeline, self.feed
        parse = pipeline.intakes[feed].parse
        batches = [(names, cuts, parse(raw, at)) for names, cuts, raw, at in _join_pieces(pieces)]
        gaps = [gap for piece in pieces for gap in piece.gaps]
        for gap in gaps:
            log.warning("%s", gap.description)
        positions = {piece.partition: piece.position for piece in pieces}

        def apply() -> None:
            metadata = pipeline.metadata.feeds[feed]
            for partitions, cuts, parsed in batches:
                pipeline.take_events(feed, partitions, parsed, cuts)
            for gap in gaps:
                metadata.lost += gap.lost
                metadata.gaps, metadata.last_gap = metadata.gaps + 1, gap.description
            metadata.positions.setdefault(self.source.identity, {}).update(positions)
            # The status travels with the events, or a partition would look idle before they count.
            pipeline.clocks[feed].status = status

        size = sum(parsed.events.nbytes for *_, parsed in batches)
        self._inbox.put(Work(apply, size, pump=self, positions=positions))
        self._read |= positions


def _join_pieces(pieces: list[Piece]) -> Iterator[tuple[list[str], list[int], Any, list[int]]]:
    """Partitions, cuts, events and timestamps. Lists are joined, since a batch has a fixed cost."""
    names, starts, joined, timestamps = [], [], list[bytes](), list[int]()
    for piece in pieces:
        if isinstance(piece.events, bytes):
            yield [piece.partition], [], piece.events, []
        else:
            names.append(piece.partition)
            starts.append(len(joined))
            joined += piece.events
            timestamps += piece.timestamps
    if joined:
        yield names, starts[1:], joined, timestamps
