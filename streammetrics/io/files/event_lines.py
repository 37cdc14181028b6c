"""A file with an event on each line, such as JSON Lines, decoded as the monitor would.

A nested field is a column with a dotted name, such as `model.score`.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TextIO

import pyarrow as pa

from streammetrics.io.event_formats import FORMATS, new_decoder
from streammetrics.io.events.decoder import DecodedEvents, Decoder
from streammetrics.io.files.blocks import Block, blocks
from streammetrics.io.files.table import Chunk, FileError, TableReader

_SCHEMA_SAMPLE_ROWS = 5000


def open_event_lines(head: bytes, stream: TextIO, format_name: str) -> TableReader:
    """The table whose text is `head` and then `stream`."""
    decoder, title = new_decoder(format_name), FORMATS[format_name].lines_title
    first = _decode(decoder, title, Block(head, 1))
    sample = range(len(first))[:_SCHEMA_SAMPLE_ROWS]
    names = decoder.field_names([*map(first.raw, sample)])
    if not names:
        raise FileError("Its first records have no fields.")

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        chosen = decoder.select([names[i] for i in indices])
        for block in blocks(head, stream):
            yield Chunk(partial(_columns, chosen, title, block), partial(_place, block))

    return TableReader(names, chunks)


def _columns(decoder: Decoder, title: str, block: Block) -> list[pa.Array]:
    return _decode(decoder, title, block).batch.columns


def _decode(decoder: Decoder, title: str, block: Block) -> DecodedEvents:
    events = decoder.parse(block.data)
    if events.malformed_count:
        fault = events.malformed()[0]
        shown = fault.raw.strip()[:80].decode(errors="replace")
        place = _place(block, fault.index)
        raise FileError(f"As {title}, {place} cannot be read: {shown!r}. {fault.reason}")
    return events


def _place(block: Block, position: int) -> str:
    numbered = enumerate(io.BytesIO(block.data), block.first_line)
    numbers = (number for number, line in numbered if line.strip(b" \t\r\n"))
    return f"line {next(islice(numbers, position, None)):,}"
