"""The kinds of compression that files and rotated logs may have."""

from __future__ import annotations

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import pyarrow as pa


class Compression(NamedTuple):
    suffixes: tuple[str, ...]
    magic: bytes  # the first bytes of such a file
    open: Callable[[IO[bytes]], Any]


COMPRESSIONS = (
    Compression((".gz",), b"\x1f\x8b", gzip.open),
    Compression((".bz2",), b"BZh", bz2.open),
    Compression((".xz", ".lzma"), b"\xfd7zXZ", lzma.open),
    Compression(
        (".zst",), b"\x28\xb5\x2f\xfd", lambda file: pa.CompressedInputStream(file, "zstd")
    ),
    Compression((".lz4",), b"\x04\x22\x4d\x18", lambda file: pa.CompressedInputStream(file, "lz4")),
)
CORRUPTION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)
