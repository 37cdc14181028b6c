"""Making and joining columns without `pa.array`, which imports pandas where it is installed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def text_array(texts: Sequence[str | None]) -> pa.Array:
    """Python strings as an Arrow array."""
    encoded = [text.encode(errors="replace") if text else b"" for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    validity = None
    if None in texts:
        validity = mask(np.array([text is not None for text in texts])).buffers()[1]
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def mask(rows: NDArray[np.bool_]) -> pa.Array:
    bits = pa.py_buffer(np.packbits(rows, bitorder="little"))
    return pa.Array.from_buffers(pa.bool_(), len(rows), [None, bits])


# These take a NumPy or Arrow array, or dicts and tuples of them.


def types_of(columns: Any) -> Any:
    """What must be equal for `concatenate` to change no value."""
    if isinstance(columns, dict):
        return {name: types_of(column) for name, column in columns.items()}
    if isinstance(columns, tuple):
        return [*map(types_of, columns)]
    if isinstance(columns, np.ndarray):
        return columns.dtype.str, columns.shape[1:]
    return str(columns.type)


def nbytes_of(columns: Any) -> int:
    if isinstance(columns, dict | tuple):
        return sum(map(nbytes_of, columns.values() if isinstance(columns, dict) else columns))
    return columns.nbytes


def concatenate(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, dict):
        return {name: concatenate([part[name] for part in parts]) for name in first}
    if isinstance(first, tuple):
        return tuple(map(concatenate, zip(*parts, strict=True)))
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    return pa.concat_arrays([*map(_without_null_category, parts)])


def _without_null_category(column: pa.Array) -> pa.Array:
    """Arrow unites dictionaries only if none holds a null."""
    if not (pa.types.is_dictionary(column.type) and column.dictionary.null_count):
        return column
    return column.dictionary.dictionary_encode().take(column.indices)
