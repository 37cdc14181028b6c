"""Whole lines, from bytes that arrive in any pieces."""

from __future__ import annotations

from streammetrics.io.events import MAX_EVENT_BYTES

READ_BYTES = 4 << 20


class Lines:
    """Holds back a half-written line, in bounded memory.

    The middle of an endless line is dropped. What is left is still too long for the parser.

    >>> lines = Lines()
    >>> lines.add(b"one\\ntw"), lines.held, lines.add(b"o\\n")
    (b'one\\n', 2, b'two\\n')
    """

    def __init__(self) -> None:
        self.partial = b""
        self.held = 0  # bytes taken since the last whole line, the dropped ones too

    def add(self, data: bytes) -> bytes:
        """The lines that `data` completes."""
        cut = data.rfind(b"\n") + 1
        whole = b"".join((self.flush(), memoryview(data)[:cut])) if cut else b""
        self.partial += data[cut : cut + MAX_EVENT_BYTES + 1 - len(self.partial)]
        self.held += len(data) - cut
        return whole

    def flush(self) -> bytes:
        """The last line, which will get no newline."""
        partial, self.partial, self.held = self.partial, b"", 0
        return partial
