"""Parquet."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.parquet

from streammetrics.io.formats.table import ROWS_PER_CHUNK, Chunk, Table


def open_parquet(file: IO[bytes]) -> Table:
    """The table in a file that can seek."""
    # Reading through a small buffer keeps memory flat, however large the row groups are.
    parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    names = parquet.schema_arrow.names

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        wanted = [names[i] for i in indices]
        rows_before = 0
        for batch in parquet.iter_batches(ROWS_PER_CHUNK, columns=wanted, use_threads=False):
            yield Chunk(partial(_columns, batch, wanted), partial(_place, rows_before))
            rows_before += len(batch)

    return Table(names, chunks)


def _columns(batch: pa.RecordBatch, names: Sequence[str]) -> list[pa.Array]:
    return [batch.column(name) for name in names]


def _place(rows_before: int, position: int) -> str:
    return f"row {rows_before + position + 1:,}"
