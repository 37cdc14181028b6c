"""Avro container files. fastavro reads the records, but would unpack a block of any size."""

from __future__ import annotations

import bz2
import io
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import IO, Any

import pyarrow as pa

from streammetrics.io.events.avro_schema import WriterSchema, explain, fastavro
from streammetrics.io.events.decoder import MAX_EVENT_BYTES
from streammetrics.io.events.transcoder import EVERYTHING, Paths, encode_records
from streammetrics.io.files.event_lines import open_rewritten
from streammetrics.io.files.table import FileError, TableReader

MAX_BLOCK_BYTES = 256 << 20
_TOO_LARGE = "A block is damaged, or larger than the limit of 256 MiB. Write it in smaller blocks."
_RECORDS_AT_ONCE = 500  # too few live objects to wake the garbage collector


class _Limited:
    """A file that refuses a length, rather than set that much memory aside."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.left = file, MAX_BLOCK_BYTES

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.left:
            raise FileError(_TOO_LARGE)
        self.left -= size
        if len(data := self._file.read(size)) < size:
            raise EOFError("it ends within a block")
        return data


def _unpack_snappy(data: bytes, limit: int) -> bytes:
    """Its length comes first, as an unsigned varint, and a checksum last."""
    zigzag = fastavro.schemaless_reader(io.BytesIO(data[:5]), "long")
    if (size := 2 * zigzag if zigzag >= 0 else -2 * zigzag - 1) > limit:
        raise FileError(_TOO_LARGE)
    block = pa.decompress(data[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(block).to_bytes(4) != data[-4:]:
        raise FileError("A block's checksum is wrong, so it is damaged.")
    return block


_CODECS: dict[str, Callable[[bytes, int], bytes]] = {
    "null": lambda data, limit: data,
    "deflate": lambda data, limit: zlib.decompressobj(-15).decompress(data, limit),
    "snappy": _unpack_snappy,
    "zstandard": lambda data, limit: pa.CompressedInputStream(pa.BufferReader(data), "zstd").read(
        limit
    ),
    "bzip2": lambda data, limit: bz2.BZ2Decompressor().decompress(data, limit),
    "xz": lambda data, limit: lzma.LZMADecompressor().decompress(data, limit),
}


def open_avro(file: Any) -> TableReader:
    """The table in a buffered file. A field of a nested record is a column with a dotted name."""
    try:
        header = fastavro.schemaless_reader(_Limited(file), fastavro.read.HEADER_SCHEMA)
        schema = WriterSchema(header["meta"].get("avro.schema", b""))
    except ValueError as error:
        raise FileError(f"Its Avro header is damaged: {str(error).rstrip('.')}.") from None
    codec = header["meta"].get("avro.codec", b"null").decode(errors="replace")
    if codec not in _CODECS:
        raise FileError(f"Its codec is {codec[:40]!r}. Use one of: {', '.join(_CODECS)}.")
    if schema.project(EVERYTHING) == "null":
        raise FileError("Its records have no fields.")
    blocks = _read_blocks(file, _CODECS[codec], header["sync"])
    first = next(blocks, (0, b""))

    def rewrite(fields: Sequence[str] | None) -> Iterator[bytes]:
        if fields is None:
            return _rewrite(schema, EVERYTHING, iter([first]))
        return _rewrite(schema, frozenset(fields), chain([first], blocks))

    return open_rewritten(rewrite, "Avro")


def _read_blocks(
    file: Any, unpack: Callable[[bytes, int], bytes], sync: bytes
) -> Iterator[tuple[int, bytes]]:
    """Each block that has records, after their number."""
    while file.peek(1):
        limited = _Limited(file)
        count, data = map(partial(fastavro.schemaless_reader, limited), ("long", "bytes"))
        if limited.read(len(sync)) != sync or count < 0:
            raise FileError("A block does not end with the file's sync marker, so it is damaged.")
        if len(block := unpack(data, MAX_BLOCK_BYTES + 1)) > MAX_BLOCK_BYTES:
            raise FileError(_TOO_LARGE)
        if count or block:
            yield count, block


def _rewrite(
    schema: WriterSchema, paths: Paths, blocks: Iterator[tuple[int, bytes]]
) -> Iterator[bytes]:
    """JSON Lines, a few records at a time."""
    projected, row = fastavro.parse_schema(schema.project(paths)), 0
    for count, block in blocks:
        start, last = 0, row + count
        while row < last:
            # A record has at least MAX_EVENT_BYTES of this to lie in, and cannot claim more.
            window = io.BytesIO(block[start : start + 2 * MAX_EVENT_BYTES])
            while row < last and window.tell() <= MAX_EVENT_BYTES:
                records = _read_some(window, projected, row, min(last, row + _RECORDS_AT_ONCE))
                row += len(records)
                yield encode_records(records)
            start += window.tell()
        if start != len(block):
            raise FileError(f"The block that ends at row {row:,} is damaged: bytes are left over.")


def _read_some(window: io.BytesIO, schema: Any, row: int, last: int) -> list[Any]:
    records: list[Any] = []
    try:
        for _ in range(row, last):
            records.append(fastavro.schemaless_reader(window, schema))
            if window.tell() > MAX_EVENT_BYTES:
                break
    except Exception as error:  # fastavro raises whatever the fault leads to
        place = f"Row {row + len(records) + 1:,}"
        raise FileError(f"{place} is damaged, or longer than 1 MiB: {explain(error)}.") from None
    return records
