"""The columns that a job names beyond a file's header, such as `probability.1`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from streammetrics.io.columns import nested
from streammetrics.io.columns.names import ColumnError, has_column
from streammetrics.io.files.partitions import with_partitions
from streammetrics.io.files.table import Chunk, FileError, Source, TableReader
from streammetrics.io.job import Role

_KEYS = ("by", "where")


def check_parts(has_value: dict[str, bool], files: str) -> None:
    """Call this when `with_named_columns` has seen every row of the files."""
    try:
        nested.check_reached(has_value)
    except ColumnError as error:
        raise FileError(f"{files}: " + error.message) from None


def with_named_columns(
    table: TableReader, path: Source, roles: Collection[Role], has_value: dict[str, bool]
) -> TableReader:
    """The table, and after its own columns those that lie in its cells or in its folders' names.

    As rows are parsed, `has_value` learns which of the dotted names lead anywhere.
    """
    named = [name for role in roles for name in (role.wanted or "").split(",") if name]
    keys = [
        name for role in roles if role.setting in _KEYS for name in (role.wanted or "").split(",")
    ]
    if table.with_categories and any(keys):
        table = table.with_categories([name for name in table.names if has_column(keys, name)])
    return with_partitions(_with_parts(table, ",".join(named), has_value), path, named)


def _with_parts(table: TableReader, wanted: str, has_value: dict[str, bool]) -> TableReader:
    parts = nested.Parts(table.names, [wanted])
    if not parts.added:
        return table
    if table.with_paths is not None:
        table = table.with_paths([f"{table.names[at]}.{path}" for at, path in parts.added.values()])
        parts.places = [nested.Part(index, "") for index in range(len(parts.names))]

    def parse(chunk: Chunk, own: Sequence[int], indices: Sequence[int]) -> list[pa.Array]:
        columns = dict(zip(own, chunk.parse(), strict=True))
        return [parts.read(index, columns, has_value) for index in indices]

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        own = list(dict.fromkeys(parts.places[i].column for i in indices))
        for chunk in table.chunks(own):
            yield replace(chunk, parse=partial(parse, chunk, own, indices))

    return replace(table, names=parts.names, chunks=chunks)
