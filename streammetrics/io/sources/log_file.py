"""One file of a log, live or rotated, and the marks by which it is known again."""

from __future__ import annotations

import gzip
import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from streammetrics.io.sources.lines import READ_BYTES, Lines

_SAMPLE_BYTES = 1024


class FileCheckpoint(msgspec.Struct, frozen=True):
    """How far a file was read. It finds the file again, also once renamed, copied or gzipped."""

    offset: int
    inode: int
    head: str  # a digest of the first line
    tail: str  # a digest of the bytes before `offset`


class LogFile:
    """An open file, read in whole lines from `offset`. A damaged archive ends at the damage."""

    def __init__(
        self, path: Path, is_complete: Callable[[bytes], bool], on_damage: Callable[[Path], None]
    ) -> None:
        self.path = path
        self._is_complete, self._on_damage = is_complete, on_damage
        self.compressed = path.suffix == ".gz"
        self._file = gzip.open(path) if self.compressed else path.open("rb", buffering=0)  # noqa: SIM115
        self.inode = self.stat().st_ino
        self.rewind()

    def close(self) -> None:
        self._file.close()

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def rewind(self) -> None:
        self.offset = 0
        self.at_end = False
        self._lines = Lines()
        self._head = self._tail = self._last_read = b""

    def mark(self) -> FileCheckpoint:
        return FileCheckpoint(
            self.offset, self.inode, _first_line_digest(self._head), _digest(self._tail)
        )

    def starts_like(self, mark: FileCheckpoint) -> bool:
        return _first_line_digest(self._bytes(0, _SAMPLE_BYTES)) == mark.head

    def resume(self, mark: FileCheckpoint) -> bool:
        """Move to `mark`, if this file holds what was read up to it."""
        if not self.starts_like(mark) or _digest(tail := self._before(mark.offset)) != mark.tail:
            return False
        self.rewind()
        self.offset, self._head = mark.offset, self._bytes(0, min(mark.offset, _SAMPLE_BYTES))
        self._tail = self._last_read = tail
        return True

    def skip_to_end(self) -> None:
        end = 0 if self.compressed else self.stat().st_size
        while self.compressed and (block := self._bytes(end, READ_BYTES)):
            end += len(block)
        head, tail = self._bytes(0, _SAMPLE_BYTES), self._before(end)
        self.resume(FileCheckpoint(end, self.inode, _first_line_digest(head), _digest(tail)))

    def has_more(self) -> bool:
        return bool(
            self._bytes(self.offset, READ_BYTES)
        )  # as much as `read` asks: damage fails both

    def unread_bytes(self) -> int:
        return 0 if self.compressed else max(0, self.stat().st_size - self.offset)

    def read(self) -> bytes | None:
        """The next whole lines, or None if the file no longer holds what was read from it."""
        start = self.offset + self._lines.held
        data = self._bytes(start, READ_BYTES)
        # Checked after the read, so that a truncation at any moment before it is seen.
        if not self.compressed and self._before(start) != self._last_read:
            return None
        self.at_end = len(data) < READ_BYTES
        self._head += data[: max(0, _SAMPLE_BYTES - start)] if start == len(self._head) else b""
        events = self._lines.add(data)
        if events:
            cut = len(data) - self._lines.held
            self.offset = start + cut
            self._tail = _last(self._last_read, data, cut)
        self._last_read = _last(self._last_read, data, len(data))
        if self.at_end and self._is_complete(self._lines.partial):
            events += self.last_line()
        return events

    def last_line(self) -> bytes:
        """Take the line that has no newline."""
        self.offset += self._lines.held
        self._tail = self._last_read
        return self._lines.flush()

    def _before(self, offset: int) -> bytes:
        size = min(offset, _SAMPLE_BYTES)
        return self._bytes(offset - size, size)

    def _bytes(self, offset: int, size: int) -> bytes:
        try:
            self._file.seek(offset)
            return self._file.read(size)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            self._on_damage(self.path)
            return b""


def _last(earlier: bytes, data: bytes, end: int) -> bytes:
    return (earlier + data[max(0, end - _SAMPLE_BYTES) : end])[-_SAMPLE_BYTES:]


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _first_line_digest(head: bytes) -> str:
    return _digest(head.lstrip().partition(b"\n")[0].strip())
