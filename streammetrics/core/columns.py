"""Whatever users hold their events in, as NumPy columns."""

from __future__ import annotations

import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np

from .errors import InputError, StreamMetricsError

# The types that kernels read as they are. Other numbers are converted to float64.
KERNEL_TYPES = frozenset(map(np.dtype, "?bBhHiIqQfd"))
FLOAT_TYPES = frozenset(map(np.dtype, ("f4", "f8")))
_INTEGER_TYPES = KERNEL_TYPES - FLOAT_TYPES
_INTEGERS = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
_POLARS_NUMBERS = frozenset((*_INTEGERS, "Float32", "Float64", "Boolean"))
_ARROW_NUMBERS = {f"{name}Array": np.dtype(name.lower()) for name in (*_INTEGERS, "Double")}
_ARROW_NUMBERS |= {"FloatArray": np.dtype("f4"), "HalfFloatArray": np.dtype("f2")}
# Immutable numbers that compare with any float exactly, and with no warning of an overflow.
PLAIN_NUMBERS = frozenset((float, int, bool, np.float64, np.int64, np.int32))
FEW_VALUES = 256  # a dict numbers this many as fast as a kernel starts


def is_missing(value: Any) -> bool:
    """None, NaN, NaT or pandas' NA."""
    if value is None or type(value).__name__ == "NAType":
        return True
    return not hasattr(value, "__len__") and bool(value != value)


def as_hashable(value: Any, field: str, what: str = "a label") -> Hashable:
    """One label. Tensors hash, but are columns."""
    label = scalar(value)
    try:
        hash(label)
        if not hasattr(label, "shape"):
            return label
    except TypeError:
        pass
    raise InputError(field, label, f"not {what}", None, "For many, call update_many.")


def _is_masked(value: Any) -> bool:
    """`item` would give 0 for what a masked array hides."""
    return isinstance(value, np.ndarray) and bool(getattr(value, "mask", False))


def scalar(value: Any) -> Any:
    """A NumPy, Arrow or tensor scalar as the Python value that it holds."""
    if hasattr(value, "as_py"):
        return value.as_py()
    if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:
        return None if _is_masked(value) else value.item()
    return value


def _library(values: Any) -> str:
    """Asked first, since asking a pandas or Polars column for what it lacks takes microseconds."""
    return type(values).__module__.partition(".")[0]


def _holds_objects(values: Any) -> bool:
    """Arrow has no 128-bit integers, and would take objects as addresses, intervals as dicts."""
    dtype = getattr(values, "dtype", None)
    kind = type(getattr(getattr(dtype, "categories", None), "dtype", dtype)).__name__
    return kind in ("Object", "Int128", "UInt128", "IntervalDtype", "PeriodDtype", "SparseDtype")


def as_native(values: Any) -> np.ndarray | None:
    """The values, if their holder can hand them over as a NumPy array just as they are."""
    if type(values) is np.ndarray:
        return values
    library, dtype = _library(values), getattr(values, "dtype", None)
    if library == "pandas" and isinstance(dtype, np.dtype) and dtype.kind in "biufO":
        return values.to_numpy()
    if library == "polars" and type(dtype).__name__ in _POLARS_NUMBERS:
        return None if values.null_count() else values.to_numpy()
    if library == "pyarrow" and type(values).__name__ in _ARROW_NUMBERS:
        return None if values.null_count else _view(values)
    return None


def as_arrow(values: Any) -> Any:
    """One Arrow array, if the column is held in Arrow's layout or a pandas extension type."""
    kind = type(values)
    import_chunks = hasattr(kind, "__arrow_c_stream__")
    if not (import_chunks or hasattr(kind, "__arrow_c_array__")) or hasattr(kind, "columns"):
        return None
    if isinstance(getattr(values, "dtype", None), np.dtype) or _holds_objects(values):
        return None
    import pyarrow as pa

    if not import_chunks:
        return pa.array(values) if not isinstance(values, pa.Array) else values
    chunks = values if isinstance(values, pa.ChunkedArray) else pa.chunked_array(values)
    return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()


def _from_arrow(array: Any) -> np.ndarray:
    """Numbers come with NaN for null. (`to_numpy` would import pandas, and slow the start.)"""
    import pyarrow as pa

    if pa.types.is_dictionary(array.type) and pa.types.is_primitive(array.type.value_type):
        array = array.dictionary_decode()
    is_boolean = pa.types.is_boolean(array.type)
    if not (is_boolean or pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return np.fromiter(array.to_pylist(), dtype=object, count=len(array))
    if not array.null_count:
        return np.from_dlpack(array.cast(pa.uint8())).view(bool) if is_boolean else _view(array)
    numbers = _view(array.cast(pa.float64(), safe=False))
    return np.where(_from_arrow(array.is_valid()), numbers, np.nan)


def _view(array: Any) -> np.ndarray:
    """An Arrow array's numbers, whatever they are under its nulls."""
    dtype = _ARROW_NUMBERS[type(array).__name__]
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def as_array(values: Any, field: str) -> np.ndarray:
    """An array of any shape, with no copy where there need be none."""
    if type(values) is list:
        return _from_list(values, field)
    if (native := as_native(values)) is not None:
        return native
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data)
    if hasattr(type(values), "detach"):  # a tensor; NumPy lacks most of its narrow floats
        tensor = values.detach().cpu()
        tensor = tensor.to_dense() if "sparse" in str(getattr(tensor, "layout", "")) else tensor
        is_narrow = str(tensor.dtype).startswith(("torch.bfloat", "torch.float8"))
        return (tensor.float() if is_narrow else tensor).numpy()
    if (arrow := as_arrow(values)) is not None:
        return _from_arrow(arrow)
    if _library(values) == "polars" and _holds_objects(values):
        return np.fromiter(values.to_list(), dtype=object, count=len(values))
    if hasattr(values, "__array__"):
        return np.asarray(values)
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise InputError(field, values, "not a column", remedy="For one event, call update.")
    return _from_list(list(values), field)


def _from_list(values: list[Any], field: str) -> np.ndarray:
    if values and hasattr(values[0], "detach"):
        values = [as_array(v, field) if hasattr(v, "detach") else v for v in values]
    if len(values) >= FEW_VALUES and type(values[0]) is int:
        with suppress(TypeError, ValueError):  # small labels convert five times as fast as bytes
            return np.frombuffer(bytes(values), np.uint8).astype(np.int64)
    try:
        if not (values and isinstance(values[0], str)):
            array = np.asarray(values)
            if array.dtype.kind not in "US":  # NumPy would turn [1, "a"] into two strings
                return array
    except Exception:  # rows of different lengths, or an object that the checks will name
        pass
    return np.fromiter(values, dtype=object, count=len(values))


def as_column(values: Any, field: str) -> np.ndarray:
    array = as_array(values, field)
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        remedy = "For one event, call update." if not array.ndim else "Pass one column."
        if field == "y_score" and array.shape[1:] == (2,):
            remedy = "Pass the positive class's column, as in y_score[:, 1]."
        raise StreamMetricsError(
            f"{field} has shape {array.shape}, not one value an event. {remedy}"
        )
    return array


def as_number(value: Any, field: str, position: int | None = None) -> float:
    """A float; NaN if the value is missing. Text is not a number, even if it spells one."""
    value = scalar(value)
    try:
        if not isinstance(value, str | bytes):
            return math.nan if is_missing(value) else float(value)
    except (TypeError, ValueError, ArithmeticError, RuntimeError):
        pass
    raise InputError(field, value, "not a number", position)


def as_floats(numbers: list[Any]) -> np.ndarray:
    """The numbers that are in the list now, twice as fast as NumPy converts them."""
    now = numbers[:]
    return np.frombuffer(bytearray(struct.Struct(f"{len(now)}d").pack(*now)))


def as_numbers(values: Any, field: str) -> np.ndarray:
    """A float32 or float64 column, with NaN for what is missing."""
    if type(values) is np.ndarray and values.dtype in FLOAT_TYPES and values.ndim == 1:
        return values
    if type(values) is list and values and type(values[0]) is float:
        try:
            return as_floats(values)
        except struct.error:  # something in it is missing, or no number
            pass
    column = as_column(values, field)
    if column.dtype in FLOAT_TYPES:
        return column
    if column.dtype.kind in "biuf":
        return column.astype(np.float64)
    numbers = (as_number(value, field, position) for position, value in enumerate(column.tolist()))
    return np.fromiter(numbers, np.float64, len(column))


def as_integers(values: Any) -> np.ndarray | None:
    """The column, if it already lies in memory as integers or booleans with none missing."""
    column = as_native(values)
    if column is None and type(values) is not list:
        arrow = as_arrow(values) if hasattr(type(values), "null_count") else None
        kind = str(getattr(values, "dtype", "") if arrow is None else arrow.type)
        if kind.removeprefix("torch.").startswith(("int", "uint", "bool")):
            column = as_array(values if arrow is None else arrow, "values")
    if column is None or column.ndim != 1 or column.dtype not in _INTEGER_TYPES:
        return None
    return column


def _factorize_arrow(array: Any, field: str) -> tuple[np.ndarray, list[Hashable]]:
    try:
        encoded = array if hasattr(array, "dictionary") else array.dictionary_encode()
    except NotImplementedError:  # lists, structs and extension types
        return _factorize_list(array.to_pylist(), field)
    codes = _view(encoded.indices).astype(np.int32, copy=False)
    if encoded.null_count:
        codes = np.where(_from_arrow(encoded.is_valid()), codes, np.int32(-1))
    return codes, encoded.dictionary.to_pylist()


def _factorize_list(items: list[Any], field: str) -> tuple[np.ndarray, list[Hashable]]:
    code_of: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    try:
        try:  # bytes fill faster than an array does
            codes = np.frombuffer(bytes(map(code_of.__getitem__, items)), np.uint8).astype(np.int32)
        except ValueError:
            codes = np.fromiter(map(code_of.__getitem__, items), np.int32, len(items))
    except TypeError as error:
        raise StreamMetricsError(f"{field} must hold hashable values: {error}.") from None
    return codes, [scalar(name) for name in code_of]


def _factorize_array(column: np.ndarray, field: str) -> tuple[np.ndarray, list[Hashable]]:
    """A kernel finds the repeats, so that Python hashes only what is left."""
    repeats = None
    if len(column) >= FEW_VALUES and column.dtype.kind in "biufSUO" and column.itemsize:
        from .numbering import numbered

        repeats = numbered(column, len(column) // 16 if column.dtype == object else len(column))
    if repeats is None:
        return _factorize_list(column.tolist(), field)
    codes, firsts = repeats
    equal_codes, names = _factorize_list(column[firsts].tolist(), field)
    return codes if len(names) == len(firsts) else equal_codes[codes], names


def factorize(values: Any, field: str) -> tuple[np.ndarray, list[Hashable]]:
    """Each event's position in a list of distinct values, or -1 where it is missing.

    The list may hold values that no event has, such as a categorical column's unused categories.
    """
    arrow = as_arrow(values)
    if arrow is not None:
        codes, names = _factorize_arrow(arrow, field)
    elif isinstance(values, list) and values and isinstance(values[0], str | tuple):
        codes, names = _factorize_list(values, field)
    else:
        codes, names = _factorize_array(as_column(values, field), field)
    distinct = list(dict.fromkeys(name for name in names if not is_missing(name)))
    if len(distinct) == len(names):
        return codes, names
    place = {name: code for code, name in enumerate(distinct)}
    recoded = [-1 if is_missing(name) else place[name] for name in names]
    return np.array([*recoded, -1], np.int32)[codes], distinct


def size_of(values: Any) -> int | None:
    """None for what has no length, such as an iterator, which must be read only once."""
    try:
        return len(values)
    except TypeError:
        return None


def check_lengths(**columns: Any) -> None:
    """All the columns that are given have one length."""
    lengths = {field: len(column) for field, column in columns.items() if column is not None}
    if len(set(lengths.values())) > 1:
        told = ", ".join(f"{field} has {length:,}" for field, length in lengths.items())
        raise StreamMetricsError(f"The columns differ in length: {told}.")
