"""JSON Lines. A nested field is a column with a dotted name, such as `model.score`."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from streammetrics.io.formats.blocks import Block, blocks
from streammetrics.io.formats.table import Chunk, FileError, Table
from streammetrics.io.values import text_array

_RECORDS_THAT_NAME_COLUMNS = 5000
_RECORDS_THAT_SHOW_TYPES = 100
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}

_Path = tuple[str, ...]


def open_json_lines(head: str, stream: TextIO) -> Table:
    """The table whose text is `head` and then `stream`."""
    first = islice(_records(Block(head.encode(), 1)), _RECORDS_THAT_NAME_COLUMNS)
    paths = list(dict.fromkeys(path for record in first for path in _paths(record)))

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        wanted = [paths[i] for i in indices]
        for block in blocks(head, stream):
            yield Chunk(partial(_parse, block, wanted), partial(_place, block))

    if not paths:
        raise FileError("Its first records have no fields.")
    return Table([".".join(path) for path in paths], chunks)


def _lines(block: Block) -> Iterator[tuple[int, bytes]]:
    numbered = enumerate(io.BytesIO(block.data), block.first_line)
    return ((number, line) for number, line in numbered if line.strip())


def _place(block: Block, position: int) -> str:
    number, _ = next(islice(_lines(block), position, None))
    return f"line {number:,}"


def _records(block: Block) -> Iterator[dict[str, Any]]:
    for number, line in _lines(block):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            shown = line.strip()[:80].decode(errors="replace")
            advice = " Pipe a JSON array through: jq -c '.[]'" if shown[:1] == "[" else ""
            raise FileError(
                f"Line {number:,} is not one whole JSON object, as JSON Lines needs: {shown!r}."
                + advice
            )
        yield record


def _paths(record: dict[str, Any], above: _Path = ()) -> Iterator[_Path]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _paths(value, (*above, key))
        else:
            yield (*above, key)


def _value(record: Any, path: _Path) -> Any:
    return reduce(lambda node, key: node.get(key) if isinstance(node, dict) else None, path, record)


def _parse(block: Block, paths: Sequence[_Path]) -> list[pa.Array | pa.ChunkedArray]:
    sample = list(islice(_records(block), _RECORDS_THAT_SHOW_TYPES))
    types = {path: _arrow_type([_value(record, path) for record in sample]) for path in paths}
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block.data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block.data) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(_fields(types)), unexpected_field_behavior="ignore"
            ),
        )
    except pa.ArrowInvalid:
        # Arrow wants one type in a column. Text can hold any mix, and is cleaned as CSV is.
        rows = [[_value(record, path) for path in paths] for record in _records(block)]
        return [
            text_array(["" if row[i] is None else str(row[i]) for row in rows])
            for i in range(len(paths))
        ]
    return [reduce(_child, path[1:], table[path[0]]) for path in paths]


def _child(column: pa.ChunkedArray, key: str) -> pa.ChunkedArray:
    return pc.struct_field(column, [key])


def _arrow_type(sample: Sequence[Any]) -> pa.DataType:
    kinds = {type(value) for value in sample} & _ARROW_TYPES.keys()
    return _ARROW_TYPES[kinds.pop()] if len(kinds) == 1 else pa.float64()


def _fields(types: dict[_Path, pa.DataType]) -> list[pa.Field]:
    fields = []
    for key in dict.fromkeys(path[0] for path in types):
        below = {path[1:]: kind for path, kind in types.items() if path[0] == key}
        fields.append(pa.field(key, below[()] if () in below else pa.struct(_fields(below))))
    return fields
