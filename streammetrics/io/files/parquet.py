"""Parquet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import pyarrow as pa
import pyarrow.parquet

from streammetrics.io.files.batches import ColumnPath, batch_table
from streammetrics.io.files.table import ROWS_PER_CHUNK, FileError, TableReader

_LARGE_CELLS_PER_BATCH = 64


def open_parquet(file: IO[bytes]) -> TableReader:
    """The table in a file that can seek."""
    parquet = _open(file)

    def batches(paths: Sequence[ColumnPath]) -> Iterator[pa.RecordBatch]:
        columns = [".".join(path) for path in paths]
        reader = parquet.iter_batches(ROWS_PER_CHUNK, columns=columns, use_threads=False)
        with ThreadPoolExecutor(1) as pool:  # decodes the next batch while this one is counted
            coming = pool.submit(next, reader, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, reader, None)
                yield batch

    return batch_table(parquet.schema_arrow, batches)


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
