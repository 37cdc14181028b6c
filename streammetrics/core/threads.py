"""Spreading a long batch over the cores. Kernels release the GIL, so threads are enough."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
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
    # A pool for each call leaves no threads behind to trouble a later fork.
    with ThreadPoolExecutor(len(parts) - 1) as pool:
        others = [pool.submit(work, part) for part in parts[1:]]
        return [work(parts[0]), *(other.result() for other in others)]
