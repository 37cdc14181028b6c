"""Formats that come as typed batches: Arrow IPC, which is also Feather, and NumPy's .npz.

A field of a struct is a column with a dotted name, such as `model.score`.
"""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streammetrics.io.columns.nested import is_vector
from streammetrics.io.files.table import ROWS_PER_CHUNK, Chunk, FileError, TableReader, place_row

ColumnPath = tuple[str, ...]


def batch_table(
    schema: Iterable[pa.Field], batches: Callable[[Sequence[ColumnPath]], Iterable[pa.RecordBatch]]
) -> TableReader:
    """The table whose rows `batches` gives, with at least the columns that it is asked for."""
    paths = list(_paths(schema))
    names = [".".join(path) for path in paths]

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        if repeated := [names[i] for i in indices if names.count(names[i]) > 1]:
            raise FileError(f"Several columns are called {repeated[0]!r}. Rename one.")
        wanted, rows_before = [paths[i] for i in indices], 0
        for whole in batches(wanted):
            for start in range(0, len(whole), ROWS_PER_CHUNK):
                batch = whole.slice(start, ROWS_PER_CHUNK)
                yield Chunk(partial(_columns, batch, wanted), partial(place_row, rows_before))
                rows_before += len(batch)

    return TableReader(names, chunks)


def top_names(paths: Sequence[ColumnPath]) -> list[str]:
    """The outermost columns that these are in."""
    return list(dict.fromkeys(path[0] for path in paths))


def open_arrow_file(file: IO[bytes]) -> TableReader:
    """The table in a file that can seek."""
    schema = pa.ipc.open_file(file).schema

    def batches(paths: Sequence[ColumnPath]) -> Iterator[pa.RecordBatch]:
        fields = sorted(map(schema.names.index, top_names(paths)))
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields))
        return _validate(map(reader.get_batch, range(reader.num_record_batches)), paths)

    return batch_table(schema, batches)


def open_arrow_stream(file: IO[bytes]) -> TableReader:
    """The table in Arrow's streaming format, in which Hugging Face saves data sets."""
    reader = pa.ipc.open_stream(file)

    def batches(paths: Sequence[ColumnPath]) -> Iterator[pa.RecordBatch]:
        yield from _validate(reader, paths)
        if file.read(1):
            raise FileError("More follows its Arrow stream. Give the files one by one, not joined.")

    return batch_table(reader.schema, batches)


def _validate(
    batches: Iterable[pa.RecordBatch], paths: Sequence[ColumnPath]
) -> Iterator[pa.RecordBatch]:
    """Arrow trusts a file's offsets, so a damaged one would crash the process."""
    for batch in batches:
        batch = batch.select(top_names(paths))
        batch.validate(full=True)
        yield batch


def columns_table(names: Sequence[str], read: Callable[[int], Any]) -> TableReader:
    """The table whose whole columns `read` gives by index, as `as_arrow` takes them."""

    def batches(paths: Sequence[ColumnPath]) -> list[pa.RecordBatch]:
        arrays = {name: as_arrow(read(names.index(name)), name) for name in top_names(paths)}
        if len({*map(len, arrays.values())}) > 1:
            lengths = ", ".join(f"{name!r} has {len(array):,}" for name, array in arrays.items())
            raise FileError(f"Its arrays differ in length: {lengths}.")
        return pa.table(arrays).to_batches()

    return batch_table([pa.field(name, pa.null()) for name in names], batches)


def open_npz(archive: zipfile.ZipFile) -> TableReader:
    """Each array is a column."""
    names = [name.removesuffix(".npy") for name in archive.namelist()]
    return columns_table(names, lambda at: _read_array(archive, names[at]))


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    try:
        with archive.open(f"{name}.npy") as member:
            array = np.atleast_1d(np.lib.format.read_array(member, allow_pickle=False))
        kind = str if array.dtype.kind == "S" else array.dtype.newbyteorder("=")
        return array.astype(kind, copy=False)
    except ValueError as error:
        raise FileError(
            f"The array {name!r} is damaged, or holds Python objects, which are never unpickled. "
            "Save it as numbers, or as text with astype(str)."
        ) from error


def as_arrow(column: Any, name: str) -> pa.Array | pa.ChunkedArray:
    """A list, a series or an array. One with more dimensions has a list in each cell."""
    # A pandas series has a stream too, which would mask every NaN.
    if hasattr(column, "__arrow_c_stream__") and not hasattr(column, "iloc"):
        return pa.chunked_array(column)
    if hasattr(column, "__dlpack__") and not isinstance(column, pa.Array):  # such as a tensor
        column = np.asanyarray(column)
    if isinstance(column, np.ndarray) and column.ndim > 1:
        cells = as_arrow(column.ravel(), name)
        for size in reversed(column.shape[1:]):
            cells = pa.FixedSizeListArray.from_arrays(cells, size)
        return cells
    try:
        # Among text, NaN is a missing value. Among floats it needs no mask.
        is_float = getattr(getattr(column, "dtype", None), "kind", None) == "f"
        return pa.array(column, from_pandas=not is_float)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise FileError(f"{name!r} must be a column of values of one type ({error}).") from error


def _paths(fields: Iterable[pa.Field], above: ColumnPath = ()) -> Iterator[ColumnPath]:
    for field in fields:
        if pa.types.is_struct(field.type) and not is_vector(field.type.names):
            yield from _paths(field.type, (*above, field.name))
        else:
            yield (*above, field.name)


def _columns(batch: pa.RecordBatch, paths: Sequence[ColumnPath]) -> list[pa.Array]:
    columns = (
        pc.struct_field(batch.column(name), inner) if inner else batch.column(name)
        for name, *inner in paths
    )
    return [c if (kind := _without_views(c.type)) == c.type else c.cast(kind) for c in columns]


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Few of Arrow's functions take the views in which Polars and Delta give text."""
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.string() if pa.types.is_string_view(kind) else pa.binary()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = _without_views(kind.value_type)
        return kind if inner == kind.value_type else pa.large_list(inner)
    return kind
