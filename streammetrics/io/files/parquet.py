"""Parquet."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from streammetrics.io.files.batches import ColumnPath, batch_table
from streammetrics.io.files.table import ROWS_PER_CHUNK, FileError, TableReader

_LARGE_CELLS_PER_BATCH = 64
_BYTES_AHEAD, _MAX_AHEAD = 1 << 25, 16


def open_parquet(file: IO[bytes]) -> TableReader:
    """The table in a file that can seek."""
    parquet = _open(file)

    def with_categories(names: Sequence[str]) -> TableReader:
        coded = _find_coded(parquet.metadata, names)
        return _table(_open(file, metadata=parquet.metadata, read_dictionary=coded))

    return replace(_table(parquet), with_categories=with_categories)


def _table(parquet: pyarrow.parquet.ParquetFile) -> TableReader:
    def batches(paths: Sequence[ColumnPath]) -> Iterator[pa.RecordBatch]:
        columns = [".".join(path) for path in paths]
        return _read_ahead(parquet.iter_batches(ROWS_PER_CHUNK, columns=columns, use_threads=False))

    return replace(batch_table(parquet.schema_arrow, batches), rows=parquet.metadata.num_rows)


def _find_coded(metadata: pyarrow.parquet.FileMetaData, names: Sequence[str]) -> list[int]:
    """The text columns among these that are stored as codes into short dictionaries."""
    groups = [*map(metadata.row_group, range(metadata.num_row_groups))]
    return [
        at
        for at, column in enumerate(map(metadata.schema.column, range(metadata.num_columns)))
        if column.path in names
        and column.logical_type.type == "STRING"
        # Text that is spelt out takes four bytes for its length alone.
        and all(group.column(at).total_uncompressed_size < 4 * group.num_rows for group in groups)
    ]


def _read_ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A thread decodes the next batches while these are counted."""
    with ThreadPoolExecutor(1) as pool:
        coming = deque([pool.submit(next, batches, None)])
        while (batch := coming.popleft().result()) is not None:
            wanted = min(_BYTES_AHEAD // (batch.get_total_buffer_size() + 1) + 1, _MAX_AHEAD)
            coming.extend(pool.submit(next, batches, None) for _ in range(wanted - len(coming)))
            yield batch


def binary_cells(file: IO[bytes], name: str) -> Iterator[bytes]:
    """The values of a column of bytes, which may be large."""
    parquet = _open(file)
    kinds = [field.type for field in parquet.schema_arrow if field.name == name]
    if kinds not in ([pa.binary()], [pa.large_binary()], [pa.binary_view()]):
        raise FileError(f"It has no column {name!r} of states. For events, run report, not merge.")
    for batch in parquet.iter_batches(_LARGE_CELLS_PER_BATCH, columns=[name]):
        yield from filter(None, batch.column(0).to_pylist())


def _open(file: IO[bytes], **options: Any) -> pyarrow.parquet.ParquetFile:
    # Reading through a small buffer keeps memory flat, however large the row groups are.
    return pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20, **options)
