"""Parquet. A field of a struct is a column with a dotted name, such as `model.score`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from streammetrics.io.files.table import ROWS_PER_CHUNK, Chunk, FileError, TableReader

_LARGE_CELLS_PER_BATCH = 64

_Path = tuple[str, ...]


def open_parquet(file: IO[bytes]) -> TableReader:
    """The table in a file that can seek."""
    parquet = _open(file)
    paths = list(_paths(parquet.schema_arrow))
    names = [".".join(path) for path in paths]

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        wanted = [paths[i] for i in indices]
        columns = [names[i] for i in indices]
        if repeated := [name for name in columns if names.count(name) > 1]:
            raise FileError(f"Several columns are called {repeated[0]!r}. Rename one.")
        rows_before = 0
        for batch in parquet.iter_batches(ROWS_PER_CHUNK, columns=columns, use_threads=False):
            yield Chunk(partial(_columns, batch, wanted), partial(_place, rows_before))
            rows_before += len(batch)

    return TableReader(names, chunks)


def binary_cells(file: IO[bytes], name: str) -> Iterator[bytes]:
    """The values of a column of bytes, which may be large."""
    parquet = _open(file)
    kinds = [field.type for field in parquet.schema_arrow if field.name == name]
    if kinds not in ([pa.binary()], [pa.large_binary()], [pa.binary_view()]):
        raise FileError(f"It has no column {name!r} of states. For events, run report, not merge.")
    for batch in parquet.iter_batches(_LARGE_CELLS_PER_BATCH, columns=[name]):
        yield from filter(None, batch.column(0).to_pylist())


def _open(file: IO[bytes]) -> pyarrow.parquet.ParquetFile:
    # Reading through a small buffer keeps memory flat, however large the row groups are.
    return pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)


def _paths(fields: Iterable[pa.Field], above: _Path = ()) -> Iterator[_Path]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _paths(field.type, (*above, field.name))
        else:
            yield (*above, field.name)


def _columns(batch: pa.RecordBatch, paths: Sequence[_Path]) -> list[pa.Array]:
    return [
        pc.struct_field(batch.column(name), inner) if inner else batch.column(name)
        for name, *inner in paths
    ]


def _place(rows_before: int, position: int) -> str:
    return f"row {rows_before + position + 1:,}"
