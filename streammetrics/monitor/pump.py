"""The threads that bring a source's events to the inbox."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from ..io.events import UnavailableError
from ..io.sources import Piece, Positions, Source, Status
from .inbox import Inbox, Queue, Work
from .intake import Parsed
from .pipeline import Pipeline
from .reads import Read, drop_part, keep_parts, split_read

log = logging.getLogger("streammetrics")

REOPEN = 5  # seconds before a source that failed is opened again
RETRY = 1  # seconds before a decoder that was unavailable is tried again


class Pump:
    """Polls one source while the inbox has room, on its own thread. Another parses meanwhile."""

    def __init__(
        self, source: Source, pipeline: Pipeline, feed: str, inbox: Inbox, queue: Queue
    ) -> None:
        self.source, self.pipeline, self.feed = source, pipeline, feed
        self.stored: dict[str, Any] = {}  # the writer replaces it after each commit
        self._inbox, self._queue, self._stopping = inbox, queue, threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"{feed} source", daemon=True)
        self._parser = ThreadPoolExecutor(1, f"{feed} parser")
        self._parsing: Future[None] | None = None
        self._error: str | None = None
        self._outage: UnavailableError | None = None  # the decoder's
        self._read = dict(pipeline.metadata.feeds[feed].positions.get(source.identity, {}))

    def start(self) -> None:
        """Not in the writer's thread. Where reading begins is stored first, to outlast a kill."""
        if positions := self._open():
            self._read |= positions
            # If this fails, the positions come again with the first poll.
            self._inbox.ask(self._queue, partial(self._keep_positions, positions)).exception()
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
        if outage := self._outage:
            return Status(False, str(outage), lag_unit=status.lag_unit, denied=outage.denied)
        return replace(status, connected=False, error=self._error) if self._error else status

    def _open(self) -> Positions:
        return self.source.open(dict(self._read), self.pipeline.intakes[self.feed].decoder)

    def _keep_positions(self, positions: Positions, pipeline: Pipeline) -> None:
        stored = pipeline.metadata.feeds[self.feed].positions
        stored.setdefault(self.source.identity, {}).update(positions)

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
                if self._inbox.has_room(self._queue, self, 0.1):
                    known = self._poll(known)
            except UnavailableError:  # stopped while waiting, with the position before those events
                return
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
        feed, reads = self.feed, [*_join_pieces(pieces)]
        parsed, parts = self._parse(reads), reads
        if self._inbox.is_shared:
            split = map(partial(split_read, self.pipeline, feed), reads, parsed)
            parts = [part for each in split for part in each]
        gaps = [gap for piece in pieces for gap in piece.gaps]
        for gap in gaps:
            log.warning("%s", gap.description)
        positions = {piece.partition: piece.position for piece in pieces}
        is_split = len(parts) > len(reads)
        parsed = self._parse(parts) if is_split else parsed
        # The status travels with the events, or a partition would look idle before they count.
        behind = replace(status, caught_up=dict.fromkeys(status.caught_up, False), ended=False)

        def apply(pipeline: Pipeline) -> None:
            metadata = pipeline.metadata.feeds[feed]
            if is_split:
                keep_parts(pipeline, feed, parts)
            else:
                for read, own in zip(reads, parsed, strict=True):
                    pipeline.take_events(feed, read.partitions, own, read.cuts)
            for gap in gaps:
                metadata.lost += gap.lost
                metadata.gaps, metadata.last_gap = metadata.gaps + 1, gap.description
            self._keep_positions(positions, pipeline)
            pipeline.clocks[feed].status = behind if is_split else status

        def take_part(part: Read, own: Parsed, pipeline: Pipeline) -> None:
            pipeline.take_events(feed, part.partitions, own, part.cuts)
            drop_part(pipeline, feed)
            pipeline.clocks[feed].status = status if part is parts[-1] else behind

        size = sum(each.events.nbytes for each in parsed)
        self._inbox.put(self._queue, Work(apply, size, pump=self, positions=positions))
        for part, own in zip(parts, parsed, strict=True) if is_split else ():
            task = partial(take_part, part, own)
            self._inbox.put(self._queue, Work(task, own.events.nbytes, pump=self))
        self._read |= positions

    def _parse(self, reads: list[Read]) -> list[Parsed]:
        """While the decoder is unavailable this waits, and so the source is not polled."""
        parse = self.pipeline.intakes[self.feed].parse
        while True:
            try:
                parsed = [parse(read.events, read.timestamps) for read in reads]
            except UnavailableError as outage:
                if not self._outage:
                    log.warning("%s: %s", self.source.name, outage)
                    self._inbox.put(self._queue, Work(self._hold_windows, 0, pump=self))
                self._outage = outage
                if self._stopping.wait(RETRY):
                    raise
            else:
                if self._outage:
                    log.info("%s can be read again.", self.source.name)
                self._outage = None
                return parsed

    def _hold_windows(self, pipeline: Pipeline) -> None:
        """If the feed looked idle, windows would close before the events that wait."""
        clock = pipeline.clocks[self.feed]
        clock.status = Status(caught_up=dict.fromkeys(clock.status.caught_up, False))


def _join_pieces(pieces: list[Piece]) -> Iterator[Read]:
    """Lists are joined, since a batch has a fixed cost."""
    names, starts, joined, timestamps = [], [], list[bytes](), list[int]()
    for piece in pieces:
        if isinstance(piece.events, bytes):
            yield Read([piece.partition], [], piece.events, [])
        else:
            names.append(piece.partition)
            starts.append(len(joined))
            joined += piece.events
            timestamps += piece.timestamps
    if joined:
        yield Read(names, starts[1:], joined, timestamps)
