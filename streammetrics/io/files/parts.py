"""Columns that lie inside the cells of others, such as `probability.1`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from streammetrics.io.columns import nested
from streammetrics.io.columns.names import ColumnError
from streammetrics.io.files.table import Chunk, FileError, TableReader


def check_parts(has_value: dict[str, bool], files: str) -> None:
    """Call this when `with_parts` has seen every row of the files."""
    try:
        nested.check_reached(has_value)
    except ColumnError as error:
        raise FileError(f"{files}: " + error.message) from None


def with_parts(table: TableReader, wanted: str, has_value: dict[str, bool]) -> TableReader:
    """The table, and after its own columns those in a comma list that reach inside them.

    As rows are parsed, `has_value` learns which of the names lead anywhere.
    """
    if not (parts := nested.find_parts(table.names, [wanted])):
        return table
    width, names = len(table.names), [*table.names, *parts]
    places = [*(nested.Part(index, "") for index in range(width)), *parts.values()]
    if table.with_paths is not None:
        table = table.with_paths([f"{names[column]}.{path}" for column, path in parts.values()])
        places = [nested.Part(index, "") for index in range(len(names))]

    def parse(chunk: Chunk, own: Sequence[int], indices: Sequence[int]) -> list[pa.Array]:
        read = dict(zip(own, chunk.parse(), strict=True))
        columns = [nested.reach(read[places[i].column], places[i].path, names[i]) for i in indices]
        for i, column in zip(indices, columns, strict=True):
            if i >= width:
                nested.note_reached(has_value, names[i], column)
        return columns

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        own = list(dict.fromkeys(places[i].column for i in indices))
        for chunk in table.chunks(own):
            yield replace(chunk, parse=partial(parse, chunk, own, indices))

    return replace(table, names=names, chunks=chunks)
