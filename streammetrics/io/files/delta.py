"""A Delta table, as of its newest version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from streammetrics.core.errors import import_extra
from streammetrics.io.files.batches import ColumnPath, batch_table, top_names
from streammetrics.io.files.object_store import Url
from streammetrics.io.files.table import FileError, TableReader

# With one partition, the scan reads no further ahead than it is asked to.
_SESSION = {"datafusion.execution.target_partitions": 1, "datafusion.execution.batch_size": 1 << 16}


def open_delta(path: str) -> TableReader:
    """Its live rows, with the columns that it is partitioned by."""
    deltalake = import_extra("deltalake", "delta")

    @contextmanager
    def refusing() -> Iterator[None]:
        try:
            yield
        except (deltalake.exceptions.DeltaError, pa.ArrowException, OSError) as error:
            text = path.store.without_secrets(str(error)) if isinstance(path, Url) else str(error)
            cause = text.strip().partition("\n")[0].rstrip(".")
            raise FileError(f"It cannot be read as a Delta table: {cause}.") from None

    with refusing():
        place, options = path.store.delta_arguments(path) if isinstance(path, Url) else (path, None)
        table = deltalake.DeltaTable(place, storage_options=options)
        schema = pa.schema(table.schema().to_arrow())

    def batches(paths: Sequence[ColumnPath]) -> Iterator[pa.RecordBatch]:
        # Unlike the table's files or its PyArrow dataset, a scan applies deletion vectors and
        # column mapping.
        with refusing():
            scan = table.scan(top_names(paths), session_config=_SESSION)
            yield from pa.RecordBatchReader.from_stream(scan)

    return batch_table(schema, batches)
