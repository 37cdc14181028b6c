"""One file of a log, live or rotated, and the marks by which it is known again."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from streammetrics.io.sources.archives import SUFFIXES, Archive, ArchiveError
from streammetrics.io.sources.lines import READ_BYTES, Lines

_SAMPLE_BYTES = 1024


class FileCheckpoint(msgspec.Struct, frozen=True):
    """How far a file was read. It finds the file again, also once renamed, copied or packed."""

    offset: int
    inode: int
    head: str  # a digest of the first line
    tail: str  # a digest of the bytes before `offset`


class LogFile:
    """An open file, read in whole lines from `offset`. A damaged archive ends at the damage."""

    def __init__(
        self,
        path: Path,
        is_complete: Callable[[bytes], bool],
        on_damage: Callable[[LogFile, str], None],
    ) -> None:
        self.path = path
        self._is_complete, self._on_damage = is_complete, on_damage
        self.compressed = path.suffix in SUFFIXES
        self._file = path.open("rb", buffering=0)
        self._archive = Archive(path, self._file) if self.compressed else None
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
        if not self.starts_like(mark) or _digest(self._before(mark.offset)) != mark.tail:
            return False
        self._move(mark.offset)
        return True

    def find(self, mark: FileCheckpoint) -> bool:
        """As `resume`, also in a copy where lines before the mark were edited or removed."""
        if self.resume(mark):
            return True
        if mark.offset < _SAMPLE_BYTES:
            return False  # too little to know it by
        found = []
        for start in range(0, self.stat().st_size, READ_BYTES):
            block = self._bytes(start, READ_BYTES + _SAMPLE_BYTES)
            end = _SAMPLE_BYTES - 1
            while end := block.find(b"\n", end) + 1:
                if _digest(block[end - _SAMPLE_BYTES : end]) == mark.tail:
                    found.append(start + end)
            if found and found[-1] >= mark.offset:
                break
        if found:
            self._move(min(found, key=lambda offset: abs(offset - mark.offset)))
        return bool(found)

    def skip_shared_lines(self, other: LogFile) -> bool:
        """Move past the first lines, where `other` has so many the same that it is no chance."""
        start = shared = 0
        while ours := self._bytes(start, READ_BYTES):
            same = _common_start(ours, other._bytes(start, READ_BYTES))
            shared = start + same.rfind(b"\n") + 1 if b"\n" in same else shared
            if same != ours:
                break
            start += len(ours)
        if shared >= _SAMPLE_BYTES:
            self._move(shared)
        return shared >= _SAMPLE_BYTES

    def skip_to_end(self) -> None:
        end = 0 if self.compressed else self.stat().st_size
        while self.compressed and (block := self._bytes(end, READ_BYTES)):
            end += len(block)
        self._move(end)

    def _move(self, offset: int) -> None:
        self.rewind()
        self.offset, self._head = offset, self._bytes(0, min(offset, _SAMPLE_BYTES))
        self._tail = self._last_read = self._before(offset)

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
        if self._archive is None:
            self._file.seek(offset)
            return self._file.read(size)
        try:
            return self._archive.read(offset, size)
        except ArchiveError as error:
            self._on_damage(self, str(error))
            return b""


def _common_start(one: bytes, other: bytes) -> bytes:
    size = min(len(one), len(other))
    differs = np.frombuffer(one, np.uint8, size) != np.frombuffer(other, np.uint8, size)
    return one[: differs.argmax() if differs.any() else size]


def _last(earlier: bytes, data: bytes, end: int) -> bytes:
    return (earlier + data[max(0, end - _SAMPLE_BYTES) : end])[-_SAMPLE_BYTES:]


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _first_line_digest(head: bytes) -> str:
    return _digest(head.lstrip().partition(b"\n")[0].strip())
