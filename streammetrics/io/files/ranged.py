"""A file over a source for which each read is a slow request."""

from __future__ import annotations

import errno
import io
from collections.abc import Callable

MIN_FETCH, MAX_READ_AHEAD = 1 << 16, 1 << 23
_GROWTH = 4


class RangedFile(io.BufferedIOBase):
    """It reads ahead ever further until a seek, so text takes few requests, and Parquet few bytes.

    `fetch` takes a position and a size.

    >>> file = RangedFile(lambda start, size: b"label,score"[start : start + size], 11)
    >>> file.read(5), file.seek(-5, io.SEEK_END), file.read(), file.fetches
    (b'label', 6, b'score', 1)
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._block, self._block_start = b"", 0
        self._position = self._ahead = self.fetches = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "It is damaged or cut short")
        if position != self._position:
            self._position, self._ahead = position, 0
        return position

    def peek(self, size: int = 0) -> bytes:
        return self._get(max(size, io.DEFAULT_BUFFER_SIZE))

    def read(self, size: int | None = -1) -> bytes:
        data = self._get(self._size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def read1(self, size: int = -1) -> bytes:
        return self.read(MIN_FETCH if size < 0 else size)

    def _get(self, size: int) -> bytes:
        size, offset = min(size, self._size - self._position), self._position - self._block_start
        held = self._block[offset : offset + size] if offset >= 0 and size > 0 else b""
        if len(held) >= size:
            return held
        start, lacking = self._position + len(held), size - len(held)
        wanted = min(max(lacking, self._ahead, MIN_FETCH), self._size - start)
        if len(block := self._fetch(start, wanted)) != wanted:
            raise OSError(errno.EIO, "The store sent less of it than was asked for")
        self._block, self._block_start = held + block, self._position
        self._ahead = min(max(self._ahead * _GROWTH, MIN_FETCH), MAX_READ_AHEAD)
        self.fetches += 1
        return self._block[:size]
