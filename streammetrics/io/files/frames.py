"""Data frames and query results as tables. Each is asked only for the columns that are needed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

import pyarrow as pa

from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.files.batches import ColumnPath, batch_table, columns_table, top_names
from streammetrics.io.files.table import ROWS_PER_CHUNK, TableReader

# Otherwise a scan runs hundreds of megabytes ahead of its reader.
_IN_STEP = {"use_threads": False, "batch_readahead": 0, "fragment_readahead": 0}


def open_frame(data: Any) -> TableReader:
    """The table in a data frame, in a dict of columns, or in anything with an Arrow C stream."""
    library = type(data).__module__.partition(".")[0]
    if library in ("pyspark", "dask"):
        module = f"streammetrics.integrations.{library.removeprefix('py')}"
        raise StreamMetricsError(f"This would bring every row here. Use evaluate from {module}.")
    for (module, name), open_kind in _KINDS.items():
        # No object can come from a library that was never imported.
        if isinstance(data, getattr(sys.modules.get(module), name, ())):
            return open_kind(data)
    if isinstance(data, Mapping):
        return columns_table([str(name) for name in data], list(data.values()).__getitem__)
    try:
        reader = pa.RecordBatchReader.from_stream(data)
    except (TypeError, pa.ArrowInvalid):
        raise StreamMetricsError(
            f"The data is a {type(data).__name__}. Give a data frame, an Arrow table, a DuckDB "
            'relation, paths, or named columns such as {"label": y, "score": p}.'
        ) from None
    return batch_table(reader.schema, lambda paths: reader)


def _open_pandas(frame: Any) -> TableReader:
    """A named index, as times often are, follows the columns."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    width = len(frame.columns)

    def read(at: int) -> Any:
        level = levels[at - width] if at >= width else None
        column = frame.iloc[:, at] if level is None else frame.index.get_level_values(level)
        values = getattr(column.dtype, "categories", column)
        # Arrow has no such types, and `pd.cut` and `to_period` are common ways to make slices.
        is_range = values.dtype.name.startswith(("interval", "period"))
        return column.astype("string") if is_range else column

    return columns_table([str(name) for name in (*frame.columns, *levels)], read)


def _open_polars(frame: Any) -> TableReader:
    import polars

    def to_arrow(part: Any) -> pa.Table:
        is_wide = polars.Int128 in part.dtypes  # Arrow has no such type
        return (part.cast({polars.Int128: polars.String}) if is_wide else part).to_arrow()

    def batches(paths: Sequence[ColumnPath]) -> Iterator[pa.RecordBatch]:
        indices = _indices([*schema], paths)
        parts: Any
        if isinstance(frame, polars.LazyFrame):
            parts = frame.select(polars.nth(indices)).collect_batches(chunk_size=ROWS_PER_CHUNK)
        else:
            parts = [polars.DataFrame([*map(frame.to_series, indices)])]
        for part in parts:
            yield from to_arrow(part).to_batches()

    def describe(name: str, kind: Any) -> pa.Field:
        if kind != polars.Struct:  # only its fields matter here
            return pa.field(name, pa.null())
        return to_arrow(polars.DataFrame(schema={name: kind})).field(0)

    schema = frame.collect_schema()
    return batch_table([*starmap(describe, schema.items())], batches)


def _open_duckdb(relation: Any) -> TableReader:
    def batches(paths: Sequence[ColumnPath]) -> pa.RecordBatchReader:
        columns = ", ".join(f"#{at + 1}" for at in _indices(relation.columns, paths))
        return pa.RecordBatchReader.from_stream(relation.project(columns))

    return batch_table(pa.table(relation.limit(0)).schema, batches)


def _open_dataset(dataset: Any) -> TableReader:
    def batches(paths: Sequence[ColumnPath]) -> Iterator[pa.RecordBatch]:
        return dataset.to_batches(columns=top_names(paths), batch_size=ROWS_PER_CHUNK, **_IN_STEP)

    return batch_table(dataset.schema, batches)


def _indices(names: Sequence[str], paths: Sequence[ColumnPath]) -> list[int]:
    """In a query, a name could be taken for a pattern or an expression."""
    return [names.index(name) for name in top_names(paths)]


# The Arrow C stream of these would convert or compute every column, or they have none.
_KINDS: dict[tuple[str, str], Callable[[Any], TableReader]] = {
    ("pandas", "DataFrame"): _open_pandas,
    ("polars", "DataFrame"): _open_polars,
    ("polars", "LazyFrame"): _open_polars,
    ("duckdb", "DuckDBPyRelation"): _open_duckdb,
    ("pyarrow.dataset", "Dataset"): _open_dataset,
}
