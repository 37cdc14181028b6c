"""A column of times, reduced to as little as `times.instant` must see. This decides no meaning."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..core.columns import FEW_VALUES, as_arrow, as_column, factorize, scalar
from ..core.layout import Ints
from .time_formats import DAY_AND_CLOCK, parse_clock, parse_number

_MAX_EXACT = 2.0**53  # beyond this, a float64 changes an integer's last digits
_FIRST_ROWS = 16


class TimeColumn(NamedTuple):
    """Row `i` of `source` is the time `values[codes[i]]`, plus `offsets[i]` microseconds.

    `values` are NumPy times, numbers or objects. A code of -1 is a missing time.
    """

    source: Any
    values: np.ndarray
    codes: np.ndarray | None = None
    offsets: Ints | None = None
    is_cast: bool = False  # the values were text

    def expand(self, each: np.ndarray, missing: Any) -> np.ndarray:
        """From something for each of `values` to the same for each row."""
        return each if self.codes is None else np.append(each, missing)[self.codes]

    def value_at(self, row: int) -> Any:
        value = self.source[row]
        return str(value) if isinstance(value, np.datetime64) else scalar(value)


def as_time_column(values: Any, field: str) -> TimeColumn:
    if (array := as_arrow(values)) is not None:
        return _from_arrow(array, field)
    column = as_column(values, field)
    if len(column) > FEW_VALUES and isinstance(column[0], str):
        import pyarrow as pa

        with suppress(pa.ArrowException, TypeError, UnicodeError):
            return _from_arrow(pa.array(column), field)
    is_listed = isinstance(values, list | tuple) and column.dtype.kind == "f"
    if is_listed and (np.abs(column) >= _MAX_EXACT).any():
        column = np.array(values, object).ravel()
    return TimeColumn(column, column)


def cast_text(text: Any) -> TimeColumn | None:
    """Arrow text that is all plain numbers, or all ISO 8601 of one kind, at Arrow's speed."""
    import pyarrow as pa

    known = text.drop_null() if text.null_count else text
    head = known.slice(0, _FIRST_ROWS)
    if len(head) and parse_number(head[0].as_py()) is None:
        kinds = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in ("UTC", None)]
    else:  # Arrow would take 0x10 for an integer
        characters = np.frombuffer(known.buffers()[2] or b"", np.uint8)
        kinds = [pa.int64()] * int(characters.max(initial=0) <= ord("9")) + [pa.float64()]
    for kind in kinds:
        with suppress(pa.ArrowInvalid):
            head.cast(kind)  # a cast that fails still goes through every row
            values = _as_numpy(known.cast(kind))
            if kind != pa.float64() or np.abs(values).max(initial=0) < _MAX_EXACT:
                return TimeColumn(text, values, _codes_around_nulls(text), is_cast=True)
    return None


def _from_arrow(array: Any, field: str) -> TimeColumn:
    import pyarrow as pa

    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    elif pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        return cast_text(array) or _split_clocks(array)
    if pa.types.is_timestamp(array.type) or pa.types.is_integer(array.type):
        known = array.drop_null() if array.null_count else array
        return TimeColumn(array, _as_numpy(known), _codes_around_nulls(array))
    return TimeColumn(array, as_column(array, field))


def _as_numpy(array: Any) -> np.ndarray:
    import pyarrow as pa

    if pa.types.is_timestamp(array.type):
        return as_column(array.view(pa.int64()), "time").view(f"M8[{array.type.unit}]")
    return as_column(array, "time")


def _codes_around_nulls(array: Any) -> np.ndarray | None:
    if not array.null_count:
        return None
    is_valid = as_column(array.is_valid(), "time")
    return np.where(is_valid, np.cumsum(is_valid) - 1, -1)


def _split_clocks(text: Any) -> TimeColumn:
    """Days and minutes repeat, so a row with a clock time becomes its midnight and an offset."""
    import pyarrow as pa
    import pyarrow.compute as pc

    day, clock, second, fraction, suffix = pc.extract_regex(text, DAY_AND_CLOCK).flatten()
    clock_codes, clocks = factorize(clock, "time")
    suffix_codes, suffixes = factorize(suffix, "time")
    rows = np.flatnonzero(clock_codes >= 0)
    pairs = suffix_codes[rows].astype(np.int64) * len(clocks) + clock_codes[rows]
    pair_codes, distinct = factorize(pairs, "time")
    places = (divmod(scalar(pair), len(clocks)) for pair in distinct)
    minutes = np.array([parse_clock(str(clocks[c]), str(suffixes[s])) for s, c in places], float)
    seconds, microseconds = (
        as_column(pc.utf8_rpad(digits.drop_null(), width, "0").cast(pa.int64()), "time")
        for digits, width in ((second, 2), (fraction, 6))
    )
    offsets = np.full(len(text), np.nan)
    offsets[rows] = (60 * minutes[pair_codes] + seconds) * 1e6 + microseconds

    is_split = offsets == offsets
    day_codes, days = factorize(day, "time")
    values = [f"{each} 00:00" for each in days]
    codes = np.where(is_split, day_codes, -1)
    if is_split.sum() < len(text) - text.null_count:
        text_codes, texts = factorize(text, "time")
        codes = np.where(is_split | (text_codes < 0), codes, text_codes + len(values))
        values += map(str, texts)
    is_used = np.bincount(codes + 1, minlength=len(values) + 1)[1:] > 0
    codes = np.append(np.cumsum(is_used) - 1, -1)[codes]
    used = np.array(values, object)[is_used]
    return TimeColumn(text, used, codes, np.where(is_split, offsets, 0).astype(np.int64))
