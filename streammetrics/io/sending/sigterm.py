"""Last work for a process that SIGTERM is about to end."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

_PAUSE = 1.0  # seconds that the main thread stands still. It may hold a lock that the work needs
_fork = threading.local()


def run_before_sigterm(work: Callable[[], None]) -> None:
    """Do nothing if the program handles or ignores SIGTERM, or this is not its main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return

    def finish() -> None:
        try:
            work()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def handle(*_: Any) -> None:
        if signal.getsignal(signal.SIGTERM) is not handle:  # a later handler calls the one before
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        thread = threading.Thread(target=finish, name="streammetrics_sigterm", daemon=False)
        try:
            thread.start()
        except RuntimeError:  # Python is shutting down, or has no thread to spare
            signal.raise_signal(signal.SIGTERM)
        else:
            thread.join(_PAUSE)

    signal.signal(signal.SIGTERM, handle)


def _defer_sigterm() -> None:
    """Python forgets a handled signal that reaches a child in its first moments."""
    _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _restore_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_defer_sigterm, after_in_parent=_restore_mask, after_in_child=_restore_mask
    )
