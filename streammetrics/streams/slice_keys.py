"""Slice keys, of one column or several, as integer codes and the keys that they stand for."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.columns import (
    as_column,
    as_integers,
    check_lengths,
    factorize,
    is_missing,
    scalar,
)
from ..core.errors import InputError, MergeError, Setting, StreamMetricsError
from .grouping import number_pairs

PLAIN_KEYS: frozenset[type] = frozenset((str, int, bool, type(None)))
Coded = tuple[np.ndarray, Sequence[Hashable]]  # a code of -1 is a missing key


@dataclass
class NumberedKeys:
    """A key column that has been read already, which `coded_keys` takes as it is."""

    coded: Coded

    def __len__(self) -> int:
        return len(self.coded[0])


class Overflow(enum.Enum):
    """The key of the slice that takes every key past `max_slices`. It equals no key of a user's."""

    KEY = "(other)"

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__


def key_name(key: Hashable) -> str:
    """A key as people read it."""
    if type(key) is str and key.isascii():
        return key
    if isinstance(key, tuple):
        return " / ".join(map(key_name, key))
    return "(missing)" if key is None else str(key).encode(errors="backslashreplace").decode()


def matches(value: Hashable, wanted: Any) -> bool:
    """Text also matches the value that is shown as it, such as 7 for "7", or True for "true"."""
    if value == wanted or type(wanted) is not str:
        return bool(value == wanted)
    return key_name(value) == (wanted.title() if type(value) is bool else wanted)


def check_fields(names: Iterable[str], fields: Sequence[str]) -> None:
    for name in names:
        if name not in fields:
            known = f"These are: {', '.join(fields)}." if fields else "There are none."
            raise StreamMetricsError(f"{str(name)[:80]!r} is not a slice field. {known}")


def field_key(field: str, value: Hashable) -> str:
    """The key of one field's value, whatever the other fields are. Other keys are then tuples."""
    return f"{field}={key_name(value)}"


def field_values(fields: Sequence[str], key: Hashable) -> dict[str, Any]:
    """What a slice's key, a `field_key` or a pair of those says of these fields.

    >>> field_values(["site", "app"], ("uk", "news")), field_values(["site", "app"], "app=news")
    ({'site': 'uk', 'app': 'news'}, {'app': 'news'})
    """
    if key is Overflow.KEY or not fields:
        return {}
    if len(fields) == 1:
        return {fields[0]: key}
    if isinstance(key, tuple):
        if len(key) == len(fields):
            return dict(zip(fields, key, strict=True))
        return {field: x for part in key for field, x in field_values(fields, part).items()}
    named = (field for field in fields if str(key).startswith(f"{field}="))
    field = max(named, key=len, default=None)
    return {} if field is None else {field: str(key).removeprefix(f"{field}=")}


def is_one_value(value: Any) -> bool:
    """False for a column, a table or a tuple."""
    if isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0:
        return True
    return not (hasattr(value, "__iter__") or hasattr(value, "columns"))


def _as_dates(times: Any) -> Any:
    """NumPy times in a unit that reads as dates or datetimes. Finer ones would read as integers."""
    return times if times.dtype == "M8[D]" else times.astype("M8[us]")


def _part(value: Any) -> Hashable:
    if type(value) in PLAIN_KEYS:
        return value
    value = scalar(_as_dates(value) if isinstance(value, np.datetime64) else value)
    try:
        hash(value)
    except TypeError:
        remedy = "Use text, numbers, dates or a tuple of them."
        raise InputError("key", value, "not a slice key", remedy=remedy) from None
    return None if is_missing(value) else value


def _pick_columns(columns: Any, names: Sequence[str], by: tuple[str, ...] | None) -> list[Any]:
    if absent := [name for name in by or () if name not in names]:
        raise StreamMetricsError(f"key has no {absent[0]!r}; it has {list(names)}.")
    return [columns[name] for name in by or names]


def one_key(key: Any, by: tuple[str, ...] | None) -> Hashable:
    """Python values, with None for a missing one, and a tuple only for several columns."""
    if type(key) in PLAIN_KEYS and len(by or ()) < 2:
        return key
    if (
        type(key) is tuple
        and len(key) == len(by or ()) > 1
        and PLAIN_KEYS.issuperset(map(type, key))
    ):
        return key
    if isinstance(key, Mapping):
        key = _pick_columns(key, list(key), by)
    parts = tuple(map(_part, key)) if isinstance(key, tuple | list) else (_part(key),)
    if by and len(parts) != len(by):
        raise InputError("key", key, f"not one value for each of {', '.join(by)}")
    return parts[0] if len(parts) == 1 else parts


def keys_at(names: Sequence[Hashable], codes: np.ndarray) -> list[Hashable]:
    if isinstance(names, range):  # whole numbers that are their own codes
        return codes.tolist()
    if len(codes) < max(len(names), 64):
        return [names[code] if code >= 0 else None for code in codes.tolist()]
    return np.fromiter((*names, None), object, len(names) + 1).take(codes).tolist()


def numbered_keys(keys: list[Hashable]) -> NumberedKeys:
    """For keys that `one_key` has read."""
    column = keys if isinstance(keys[0], str | tuple) else np.fromiter(keys, object)
    return NumberedKeys(factorize(column, "key"))


def _normalise(codes: np.ndarray, keys: Sequence[Any], by: tuple[str, ...] | None) -> Coded:
    """Keys that were given whole, such as tuples, may be equal once their parts are read."""
    code_of: dict[Hashable, int] = {}
    recoded = [code_of.setdefault(one_key(key, by), len(code_of)) for key in keys]
    return np.array([*recoded, code_of.get(None, -1)], np.int32)[codes], list(code_of)


def _coded_column(values: Any) -> Coded:
    if (integers := as_integers(values)) is not None:
        values = integers
    if isinstance(getattr(values, "dtype", None), np.dtype):
        values = as_column(values, "key")
        if values.dtype.kind == "M":
            values = _as_dates(values)
        elif values.dtype.kind in "iu" and len(values):
            # Small whole numbers are their own codes. As unsigned, a negative one is not small.
            highest = int(values.view(f"u{values.itemsize}").max())
            if highest <= min(len(values) + 4096, np.iinfo(values.dtype).max, 2**31 - 2):
                return values, range(highest + 1)
    elif isinstance(values, list | tuple) and values and not isinstance(values[0], str):
        has_dates = np.datetime64 in set(map(type, values))
        values = list(map(_part, values)) if has_dates else values
    return factorize(values, "key")


def _columns_of(key: Any, size: int, by: tuple[str, ...] | None) -> list[Any] | None:
    """The columns of a key, or None if it is given row by row."""
    if isinstance(key, Mapping):
        return _pick_columns(key, list(key), by)
    if hasattr(key, "columns"):
        return _pick_columns(key, list(getattr(key, "column_names", key.columns)), by)
    if isinstance(key, np.ndarray) and key.ndim == 2:
        return list(key.T)
    if not isinstance(key, tuple | list) or not key:
        return [key] if not by or len(by) == 1 else None
    if is_one_value(key[0]):
        return [key] if not by or len(by) == 1 else None
    if isinstance(key, list) and isinstance(key[0], tuple | Mapping):
        return None
    if isinstance(key, list) and isinstance(key[0], list) and len(key) == size:
        if len(key[0]) == size > 1:
            raise StreamMetricsError(
                f"key is {size} lists of {size} values, which could be rows or columns. "
                "Pass a tuple of columns, or a list of tuples."
            )
        return None
    return list(key)


def _combine(columns: list[Coded]) -> Coded:
    codes, size = columns[0][0], len(columns[0][1])
    for more, names in columns[1:]:
        codes, rows = number_pairs(codes, size, more, len(names))
        size = len(rows)
    parts = (keys_at(names, own[rows]) for own, names in columns)
    return codes, list(zip(*parts, strict=True))


def coded_keys(key: Any, size: int, by: tuple[str, ...] | None) -> Coded:
    """The keys of a batch of `size` events. One key alone stands for all of them."""
    if isinstance(key, NumberedKeys):
        return key.coded
    is_one_tuple = isinstance(key, tuple) and by and len(by) > 1 and all(map(is_one_value, key))
    if is_one_value(key) or is_one_tuple:
        return np.zeros(size, np.int32), [one_key(key, by)]
    columns = _columns_of(key, size, by)
    if columns is None:
        try:
            coded: list[Coded] = [_normalise(*factorize(key := list(key), "key"), by)]
        except StreamMetricsError:  # rows as lists or dicts
            coded = [_normalise(np.arange(len(key)), key, by)]
    elif not columns or (by and len(by) != len(columns) and size):
        raise StreamMetricsError(
            f"key has {len(columns)} columns, but " + Setting("by") + f" is {by!r}."
        )
    else:
        coded = [
            coded_keys(column, size, None) if is_one_value(column) else _coded_column(column)
            for column in columns
        ]
        if not isinstance(names := coded[0][1], range) and tuple in set(map(type, names)):
            coded[0] = _normalise(*coded[0], None)
    for codes, _ in coded:
        check_lengths(**{"the batch": range(size)}, key=codes)
    codes, names = coded[0] if len(coded) == 1 else _combine(coded)
    # Kernels are compiled for these two types only.
    return np.ascontiguousarray(codes, np.int64 if codes.dtype == np.int64 else np.int32), names


def field_rollups(state: Any) -> dict[str, Any]:
    """With several fields, and slices that can merge, the state's `rollup` by each field alone."""
    fields = state.slice_fields
    try:
        return {field: state.rollup(field) for field in fields} if len(fields) > 1 else {}
    except MergeError:  # as where each slice has its own last events
        return {}
