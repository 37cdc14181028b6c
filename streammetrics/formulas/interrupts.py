"""Holding Ctrl-C back while a kernel is compiled, loaded or interpreted.

That takes seconds, in the middle of an update whose events have left their buffer, or have reached
only some parts of the state. So the interrupt waits until the state's outermost method returns.
"""

from __future__ import annotations

import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

_LAYERS = ("formulas", "core", "accumulators", "streams", "alerts", "integrations.river")
_PREFIXES = tuple(f"streammetrics.{layer}." for layer in _LAYERS)


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """It does nothing in another thread, or in a program that handles Ctrl-C itself."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or handler not in (signal.default_int_handler, _interrupt):
        yield
        return
    if handler is _interrupt:  # one is held already, and tracing would slow the compiler
        sys.settrace(None)
    else:
        signal.signal(signal.SIGINT, _hold)
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, signal.default_int_handler) is _interrupt:
            signal.signal(signal.SIGINT, _interrupt)
            _interrupt_on_return()


def _hold(*_: object) -> None:
    signal.signal(signal.SIGINT, _interrupt)
    print("Stopping after this update. Ctrl-C again stops now, and may spoil it.", file=sys.stderr)


def _interrupt(*_: object) -> NoReturn:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(None)
    raise KeyboardInterrupt


def _interrupt_on_return() -> None:
    """A debugger's hook on one frame, since a check in every method would slow every update."""

    def trace(frame: FrameType, event: str, value: Any) -> Any:
        return _interrupt() if event == "return" else trace

    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    *_, outermost = (x for x in frames if x.f_globals.get("__name__", "").startswith(_PREFIXES))
    outermost.f_trace = trace
    sys.settrace(lambda *_: None)
