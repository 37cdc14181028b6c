"""Locks that a fork waits for, so that a child inherits no state that is locked or half updated."""

from __future__ import annotations

import logging
import os
import threading
from _thread import RLock
from collections.abc import Iterator
from time import monotonic
from weakref import ref

from numba.core.compiler_lock import global_compiler_lock

MAX_WAIT = 60.0  # seconds that a fork waits in all, which allows for compiling a kernel
_TURN = 0.05  # seconds that it waits for one lock while it holds others

_locks: set[ref[RLock]] = set()
_forget = _locks.discard
_creating = RLock()
_fork = threading.local()


def new_lock() -> RLock:
    """A reentrant lock, which is free in the child of a fork unless the forking thread held it."""
    lock = RLock()
    with _creating:
        _locks.add(ref(lock, _forget))
    return lock


def _every_lock() -> Iterator[RLock]:
    yield _creating  # once this is held, the list is complete
    yield from filter(None, (each() for each in _locks.copy()))


def _hold_all() -> None:
    """Threads take locks in orders of their own, so give way to a busy one, and take it first."""
    held: list[RLock] = []
    busy: list[RLock] = []
    _fork.held, deadline = held, monotonic() + MAX_WAIT
    while stuck := _hold(iter(busy), held) or _hold(_every_lock(), held):
        _release_all()
        busy = [stuck, *(lock for lock in busy if lock is not stuck)]
        if monotonic() > deadline:  # its holder may be waiting for this very fork
            logging.getLogger("streammetrics").warning(
                "A thread has kept a state locked for %g s. The forked child must not use it.",
                MAX_WAIT,
            )
            return
    global_compiler_lock.acquire()  # last, since a compiling thread waits for no state
    held.append(global_compiler_lock)


def _hold(locks: Iterator[RLock], held: list[RLock]) -> RLock | None:
    """Take these locks, up to the first that stays busy, which is returned."""
    for lock in locks:
        if not lock.acquire(timeout=_TURN):
            return lock
        held.append(lock)
    return None


def _release_all() -> None:
    while _fork.held:
        _fork.held.pop().release()


# Hooks that are registered later run sooner. That of logging takes a lock that an update may need
# to finish, so it is imported first.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)
