"""A file with an event on each line, such as JSON Lines, decoded as the monitor would.

A nested field is a column with a dotted name, such as `model.score`.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TextIO

import pyarrow as pa

from streammetrics.io.event_formats import FORMATS, JSON, new_decoder
from streammetrics.io.events.decoder import DecodedEvents, Decoder
from streammetrics.io.files.blocks import Block, blocks
from streammetrics.io.files.table import EMPTY, Chunk, FileError, TableReader, place_row

_SCHEMA_SAMPLE_ROWS = 5000
_RECORDS_PER_CHUNK = 1 << 15
_BYTES_PER_CHUNK = 1 << 21

_Rewrite = Callable[[Sequence[str] | None], Iterator[bytes]]


class _Events(NamedTuple):
    data: bytes | list[bytes]
    place: Callable[[int], str]


def open_event_lines(head: bytes, stream: TextIO, format_name: str) -> TableReader:
    """The table whose text is `head` and then `stream`."""
    parts = (_Events(block.data, partial(_place, block)) for block in blocks(head, stream))
    return _open(parts, format_name, FORMATS[format_name].lines_title)


def open_records(records: Iterable[bytes]) -> TableReader:
    """The table of these JSON objects."""

    def parts(remaining: Iterator[bytes]) -> Iterator[_Events]:
        before = 0
        while some := list(islice(remaining, _RECORDS_PER_CHUNK)):
            yield _Events(some, partial(place_row, before))
            before += len(some)

    return _open(parts(iter(records)), JSON, "JSON")


def open_rewritten(rewrite: _Rewrite, title: str) -> TableReader:
    """The table of a binary file, whose reader gives JSON Lines with the fields it is asked for.

    Asked for None, it gives the first few records whole.
    """

    def parts(fields: Sequence[str] | None) -> Iterator[_Events]:
        before, remaining = 0, rewrite(fields)
        while lines := _join_some(remaining):
            yield _Events(lines, partial(place_row, before))
            before += lines.count(b"\n")

    head = next(parts(None), None)
    return EMPTY if head is None else _table(head, parts, JSON, title)


def _join_some(pieces: Iterator[bytes]) -> bytes:
    joined = bytearray()
    while len(joined) < _BYTES_PER_CHUNK and (piece := next(pieces, None)):
        joined += piece
    return bytes(joined)


def _open(parts: Iterator[_Events], format_name: str, title: str) -> TableReader:
    if (head := next(parts, None)) is None:
        return EMPTY
    return _table(head, lambda fields: chain([head], parts), format_name, title)


def _table(
    head: _Events, parts: Callable[[Sequence[str]], Iterable[_Events]], format_name: str, title: str
) -> TableReader:
    decoder = new_decoder(format_name)
    first = _decode(decoder, title, head)
    sample = range(len(first))[:_SCHEMA_SAMPLE_ROWS]
    fields = decoder.field_names([*map(first.raw, sample)])
    if not fields:
        raise FileError("Its first records have no fields.")

    def with_paths(paths: Sequence[str]) -> TableReader:
        names = [*fields, *paths]

        def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
            wanted = [names[i] for i in indices]
            chosen = decoder.select(wanted)
            for events in parts(wanted):
                yield Chunk(partial(_columns, chosen, wanted, title, events), events.place)

        return TableReader(names, chunks, with_paths=with_paths)

    return with_paths(())


def _columns(decoder: Decoder, names: list[str], title: str, events: _Events) -> list[pa.Array]:
    return [*map(_decode(decoder, title, events).batch.column, names)]


def _decode(decoder: Decoder, title: str, events: _Events) -> DecodedEvents:
    decoded = decoder.parse(events.data)
    if decoded.malformed_count:
        fault = decoded.malformed()[0]
        shown = fault.raw.strip()[:80].decode(errors="replace")
        place = events.place(fault.index)
        raise FileError(f"As {title}, {place} cannot be read: {shown!r}. {fault.reason}")
    return decoded


def _place(block: Block, position: int) -> str:
    numbered = enumerate(io.BytesIO(block.data), block.first_line)
    numbers = (number for number, line in numbered if line.strip(b" \t\r\n"))
    return f"line {next(islice(numbers, position, None)):,}"
