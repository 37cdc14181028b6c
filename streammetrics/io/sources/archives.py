"""Rotated logs that have been compressed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import IO, Any

from streammetrics.io.compression import COMPRESSIONS, CORRUPTION_ERRORS
from streammetrics.io.sources.lines import READ_BYTES

_DECOMPRESSORS = {suffix: each.open for each in COMPRESSIONS for suffix in each.suffixes}
# Those that cannot be read are known too, so that their events are not passed over in silence.
SUFFIXES = (*_DECOMPRESSORS, ".zip", ".7z", ".Z", ".br", ".lz", ".lzo")


class ArchiveError(Exception):
    """Says what is wrong with an archive, as the rest of a sentence about it."""


def strip_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix in SUFFIXES else name


class Archive:
    """A compressed file's content. Reading on is quick, and going back starts again."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._suffix, self._file = path.suffix, file
        self._stream: Any = None
        self._offset = 0

    def read(self, offset: int, size: int) -> bytes:
        if self._suffix not in _DECOMPRESSORS:
            raise ArchiveError("cannot be read. Compress logs with gzip, bzip2, xz, zstd or lz4")
        try:
            if self._stream is None or offset < self._offset:
                self._start()
            while self._offset < offset and self._read_on(min(offset - self._offset, READ_BYTES)):
                pass
            return self._read_on(size)
        except (OSError, *CORRUPTION_ERRORS) as error:
            self._stream = None
            if getattr(error, "errno", None):
                raise  # the disk's fault, which may pass
            raise ArchiveError("is damaged") from None

    def _start(self) -> None:
        # Arrow closes the file that it is given, so each stream has its own on the one descriptor.
        own = open(self._file.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
        own.seek(0)
        self._stream, self._offset = _DECOMPRESSORS[self._suffix](own), 0

    def _read_on(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._offset += len(data)
        return data
