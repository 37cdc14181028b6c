"""JSON Lines, read as the monitor reads events. Every column comes as text.

A nested field is a column with a dotted name, such as `model.score`.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TextIO

import pyarrow as pa

from streammetrics.io.events import EventParser, Events
from streammetrics.io.files.blocks import Block, blocks
from streammetrics.io.files.table import Chunk, FileError, Table

_RECORDS_THAT_NAME_COLUMNS = 5000


def open_json_lines(head: bytes, stream: TextIO) -> Table:
    """The table whose text is `head` and then `stream`."""
    first = _events(EventParser([]), Block(head, 1))
    names = first.field_names(_RECORDS_THAT_NAME_COLUMNS)
    if not names:
        raise FileError("Its first records have no fields.")

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        parser = EventParser([names[i] for i in indices])
        for block in blocks(head, stream):
            yield Chunk(partial(_parse, parser, block), partial(_place, block))

    return Table(names, chunks)


def _parse(parser: EventParser, block: Block) -> list[pa.Array]:
    return _events(parser, block).batch.columns


def _events(parser: EventParser, block: Block) -> Events:
    events = parser.parse(block.data)
    if events.malformed_count:
        fault = events.malformed()[0]
        shown = fault.raw.strip()[:80].decode(errors="replace")
        advice = " Pipe a JSON array through: jq -c '.[]'" if shown[:1] == "[" else ""
        place = _place(block, fault.index)
        raise FileError(f"As JSON Lines, {place} cannot be read: {shown!r}. {fault.reason}{advice}")
    return events


def _place(block: Block, position: int) -> str:
    numbered = enumerate(io.BytesIO(block.data), block.first_line)
    filled = (number for number, line in numbered if line.strip(b" \t\r\n"))
    return f"line {next(islice(filled, position, None)):,}"
