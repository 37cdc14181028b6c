"""Spreading a long batch over the cores. Kernels release the GIL, so threads are enough."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import pairwise
from threading import Thread
from typing import TypeVar

import numba

Part = TypeVar("Part")
Result = TypeVar("Result")

EVENTS_PER_THREAD = 1 << 19  # fewer do not repay starting a thread and merging its histogram


def thread_count() -> int:
    """STREAMMETRICS_THREADS, or else the cores that this process may use."""
    return max(int(os.environ.get("STREAMMETRICS_THREADS") or numba.config.NUMBA_NUM_THREADS), 1)


def parts_for(events: int, cost: int = 1) -> list[slice]:
    """A run of events for each thread. One takes as long as `cost` plain events of one state."""
    threads = events * cost // EVENTS_PER_THREAD
    return [slice(0, events)] if threads < 2 else even_parts(events, min(thread_count(), threads))


def even_parts(size: int, parts: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise(size * part // parts for part in range(parts + 1))]


def in_parallel(work: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    if len(parts) == 1:
        return [work(parts[0])]
    outcomes, threads = [Future[Result]() for _ in parts], []

    def run(place: int) -> None:
        try:
            outcomes[place].set_result(work(parts[place]))
        except BaseException as error:
            outcomes[place].set_exception(error)

    # Not a pool: its threads would trouble a later fork, and it stops when the main thread ends.
    for place in range(1, len(parts)):
        try:
            (thread := Thread(target=run, args=[place])).start()
            threads.append(thread)
        except RuntimeError:  # Python is exiting, or the system has no more threads
            run(place)
    run(0)
    for thread in threads:
        thread.join()
    return [each.result() for each in outcomes]
