"""What waits for the writer, in a queue for each model, and whose turn is next."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import Overloaded, Unavailable
from .repeats import Post

MAX_POSTED = 128 << 20  # bytes of one model's requests, waiting or being stored
MAX_READ = 48 << 20  # the same for each source
OVERHEAD = 16 << 10  # what anything weighs besides its bytes, which bounds their number too
LINGER = 0.25  # seconds for which a source's events wait for more, since commits have a fixed cost
GATHER = 0.008  # and for which requests wait for the clients that were just answered
CLIENTS_A_GATHER, MAX_GATHERS = 24, 3  # many clients take longer to return, and get longer
TICK = 0.5  # seconds between looks at the clocks, when nothing arrives
HEAD_START = 0.1  # seconds of the writer's time that a quiet queue may use before busy ones


class Posted(NamedTuple):
    feed: str
    post: Post


@dataclass
class Work:
    """Something to do in a transaction. A request has a `future`; a source's work has a `pump`."""

    task: Callable[[Any], Any] | Posted
    size: int = 0
    future: Future[Any] | None = None
    pump: Hashable = None
    positions: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Queue:
    """One model's work, in order. Only the `Inbox` changes it. Times are `time.monotonic`."""

    waiting: list[Work] = field(default_factory=list)
    held: Counter[Hashable] = field(default_factory=Counter)  # bytes, by pump; None for requests
    requests: int = 0  # among `waiting`
    clients: int = 0  # requests that were in progress at the last commit
    due: float = 0.0
    paused_until: float = 0.0  # only requests are taken before then
    served: float = 0.0  # seconds of the writer's time


class Inbox:
    """Queues that are bounded for each source and for each model's requests: the backpressure.

    Of those that are due, the one that has had least of the writer's time goes first.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: list[Queue] = []
        self._is_closed = False
        self._served = 0.0  # by the busiest queue, when its last turn began

    @property
    def nbytes(self) -> int:
        with self._changed:
            return sum(queue.held.total() for queue in self._queues)

    @property
    def is_shared(self) -> bool:
        """Whether several models take turns. One queue is the monitor's own."""
        return len(self._queues) > 2

    def add_queue(self) -> Queue:
        with self._changed:
            self._queues.append(queue := Queue())
            return queue

    def remove_queue(self, queue: Queue) -> list[Work]:
        """Returns what was waiting in it."""
        with self._changed:
            self._queues.remove(queue)
            return queue.waiting

    def put(self, queue: Queue, work: Work) -> None:
        with self._changed:
            if self._is_closed or queue not in self._queues:
                raise Unavailable("The monitor is not running.")
            held, now = queue.held[work.pump], time.monotonic()
            if work.future and work.size and held and held + work.size > MAX_POSTED:
                raise Overloaded("Events are arriving faster than they can be stored.")
            queue.waiting.append(work)
            queue.held[work.pump] += work.size + OVERHEAD
            if work.future:
                queue.requests += 1
                gathers = min(max(queue.clients / CLIENTS_A_GATHER, 1), MAX_GATHERS)
                due = now + gathers * GATHER * (queue.requests < queue.clients)
            else:  # half is stored while the other half is read
                is_full = sum(each.size for each in queue.waiting) >= MAX_READ // 2
                due = max(now + LINGER * (not is_full), queue.paused_until)
            if due < queue.due:  # waking the writer for each request would cost more than it does
                queue.due = due
                self._changed.notify_all()

    def ask(self, queue: Queue, task: Callable[[Any], Any] | Posted, size: int = 0) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # a client that leaves cannot take its events back
        self.put(queue, Work(task, size, future))
        return future

    def has_room(self, queue: Queue, pump: Hashable, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: queue.held[pump] < MAX_READ, timeout)

    def take(self) -> tuple[Queue, list[Work]] | None:
        """The next turn, or None once all is done after `close`. Work keeps its room for now."""
        with self._changed:
            while not (ready := self._find_ready(now := time.monotonic())):
                if self._is_closed:
                    return None
                self._changed.wait(min(queue.due for queue in self._queues) - now)
            for queue in ready:
                queue.served = max(queue.served, self._served - HEAD_START)
            queue = min(ready, key=lambda queue: queue.served)
            self._served = max(self._served, queue.served)
            work, queue.waiting, queue.requests = queue.waiting, [], 0
            queue.due = now + TICK
            if now < queue.paused_until:
                queue.waiting = [each for each in work if not each.future]
                work = [each for each in work if each.future]
            return queue, work

    def _find_ready(self, now: float) -> list[Queue]:
        if self._is_closed:
            return [q for q in self._queues if q.requests or (q.waiting and q.paused_until <= now)]
        return [queue for queue in self._queues if queue.due <= now]

    def release(self, queue: Queue, done: list[Work], left: list[Work]) -> None:
        """Free the room of what is `done`, and put what is `left` back at the front.

        Call this before clients are answered, or one that is quick to return would count twice.
        """
        with self._changed:
            for work in done:
                queue.held[work.pump] -= work.size + OVERHEAD
            queue.waiting[:0] = left
            queue.requests += sum(each.future is not None for each in left)
            queue.clients = queue.requests + sum(each.future is not None for each in done)
            self._changed.notify_all()

    def pause(self, queue: Queue, seconds: float) -> None:
        """Take only requests from a queue for a while: once closing, for good."""
        with self._changed:
            queue.paused_until = float("inf") if self._is_closed else time.monotonic() + seconds

    def end_turn(self, queue: Queue, seconds: float, has_more: bool) -> None:
        with self._changed:
            queue.served += seconds
            if has_more:
                queue.due = 0.0
            if not queue.requests:
                queue.due = max(queue.due, queue.paused_until)

    def drop_read(self, queue: Queue) -> None:
        """Forget what stopped pumps had read. Their successors read it again."""
        with self._changed:
            queue.waiting = [each for each in queue.waiting if each.future]
            queue.held = Counter({None: queue.held[None]})
            queue.due = queue.paused_until = 0.0

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
