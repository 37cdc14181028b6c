"""Events from standard input, one on each line."""

from __future__ import annotations

import os
import select

from streammetrics.io.events import Decoder
from streammetrics.io.sources.base import Piece, Positions, Status
from streammetrics.io.sources.lines import READ_BYTES, Lines

_PARTITION = "input"


class StdinSource:
    """Reads a pipe until it closes. What was read cannot be read again, so it has no position."""

    name = identity = "standard input"
    durable = False

    def __init__(self, descriptor: int = 0) -> None:
        self._descriptor = descriptor
        self._lines = Lines()
        self._status = Status()

    def open(self, positions: Positions, decoder: Decoder) -> Positions:
        return {}

    def poll(self, timeout: float) -> list[Piece]:
        ended, error = self._status.ended, self._status.error
        parts: list[bytes] = []
        size = 0
        try:
            while size < READ_BYTES and self._is_ready(0 if parts else timeout, ended):
                parts.append(os.read(self._descriptor, READ_BYTES - size))
                size += len(parts[-1])
                ended = not parts[-1]
        except OSError as failure:
            ended, error = True, f"Cannot read standard input: {failure.strerror}."
        events = self._lines.add(b"".join(parts)) + (self._lines.flush() if ended else b"")
        # A pipe holds little, so an empty one proves an idle writer only after a wait.
        caught_up = {_PARTITION: ended or not size}
        self._status = Status(error is None, error, caught_up, ended=ended)
        return [Piece(_PARTITION, events, None)] if events else []

    def committed(self, positions: Positions) -> None:
        pass

    def status(self) -> Status:
        return self._status

    def close(self) -> None:
        pass

    def _is_ready(self, timeout: float, ended: bool) -> bool:
        return bool(select.select([] if ended else [self._descriptor], [], [], timeout)[0])
