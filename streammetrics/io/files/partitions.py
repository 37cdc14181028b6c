"""Spark, Hive and pandas move a partition's column out of its files, into folders: `site=a/`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from streammetrics.io.columns.arrays import text_array
from streammetrics.io.columns.names import has_column
from streammetrics.io.files.table import Chunk, Source, TableReader

_NULL = "__HIVE_DEFAULT_PARTITION__"


def with_partitions(table: TableReader, path: Source, wanted: Collection[str]) -> TableReader:
    """The table, and after its own columns the `wanted` ones that only its folders hold."""
    above = Path(path).parent.parts if isinstance(path, str) and "=" in path else ()
    folders = (name.partition("=") for name in above if "=" in name)
    constants = {
        name: "" if value == _NULL else unquote(value)
        for name, _, value in folders
        if has_column(list(wanted), name) and not has_column(table.names, name)
    }
    if not constants:
        return table
    width = len(table.names)
    cells = dict(enumerate(constants.values(), width))

    def parse(chunk: Chunk, own: Sequence[int], indices: Sequence[int]) -> list[pa.Array]:
        read = dict(zip(own, chunk.parse(), strict=True))
        size = len(read[own[0]])
        return [
            read[i] if i < width else pa.repeat(text_array([cells[i]])[0], size) for i in indices
        ]

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        own = [i for i in indices if i < width] or [0]
        for chunk in table.chunks(own):
            yield replace(chunk, parse=partial(parse, chunk, own, indices))

    return replace(table, names=[*table.names, *constants], chunks=chunks)
