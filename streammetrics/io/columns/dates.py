"""A column of times in a file or a feed. `streams.times` says what each value means.

A value such as 01/02/2024 has several *readings*, and only a whole file can choose among them.
All are given, since the row that tells them apart may be in another batch.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from streammetrics.core.checks import first
from streammetrics.core.columns import factorize
from streammetrics.core.errors import InputError
from streammetrics.core.layout import Ints
from streammetrics.io.columns import values
from streammetrics.streams.time_columns import TimeColumn, as_time_column, cast_text
from streammetrics.streams.time_formats import (
    AUTO,
    EPOCH,
    EXCEL,
    NAMED_FORMATS,
    ORDERS,
    parse_number,
    parse_text,
)
from streammetrics.streams.times import SECOND, parse_column

Readings = dict[str | None, Ints]  # by the time format that gives them; None if all agree

_FIRST_LIKELY_SECOND = 1e8  # 1973
_HOURS = (1.9e9, 2.1e9)  # as click logs write them; in seconds, these are 2030 to 2036
# What else a column of seconds may be, if all of it is in the range and fits the format.
ALTERNATIVES = {
    "%Y": (1900, 2100, "years"),
    EXCEL: (20_000, 80_000, "Excel dates"),  # 1954 to 2119
    "%y%m%d%H": (1e7, 1e8, "hours (YYMMDDHH)"),
    "%Y%m%d%H": (*_HOURS, "hours (YYYYMMDDHH)"),
}


def parse_times(column: pa.Array | pa.ChunkedArray, time_format: str | None = None) -> Ints:
    """Microseconds since 1970, or `times.MISSING`. No row bears on what another means.

    >>> from streammetrics.io.columns.arrays import text_array
    >>> parse_times(text_array(["1.5", "19700102", "2 Jan 1970 00:01"])).tolist()
    [1500000, 86400000000, 86460000000]
    """
    return parse_column(_prepare(column, time_format), "time", "skip", time_format or AUTO)


def readings(column: pa.Array | pa.ChunkedArray, time_format: str | None = None) -> Readings:
    """Each way in which every row is a time.

    >>> from streammetrics.io.columns.arrays import text_array
    >>> list(readings(text_array(["1/2/2024"])))
    ['day-first', 'month-first']
    >>> list(readings(text_array(["1/2/2024", "1/13/2024 3:04 PM"])))
    ['month-first']
    """
    if time_format is not None:
        return {None: parse_times(column, time_format)}
    prepared = _prepare(column, None)
    if prepared.values.dtype != object:
        return _number_readings(prepared, prepared.values)
    texts = [str(value).strip() for value in prepared.values]
    numbers = [parse_number(text) for text in texts]
    orders = [
        parse_text(text).keys() - {None} if number is None else ()
        for text, number in zip(texts, numbers, strict=True)
    ]
    if any(orders):
        return _order_readings(prepared, orders)
    return _number_readings(prepared, np.array(numbers, float))


def ambiguity(column: pa.Array | pa.ChunkedArray, found: Readings) -> InputError:
    """The error for a column that is left with several readings."""
    one, other, *_ = found.values()
    position = first(one.view(np.int64) != other.view(np.int64)) or 0
    days = (times.view("M8[us]")[position].astype("M8[D]") for times in found.values())
    problem = f"which could be {' or '.join(map(str, days))}, and no other row tells which"
    remedy = f"Set {{setting}} to {' or '.join(map(str, found))}."
    return InputError("time", column[position].as_py(), problem, position, remedy, "time_format")


def conflict(column: pa.Array | pa.ChunkedArray, earlier: Sequence[str | None]) -> InputError:
    """The error for a column that fits none of the readings that earlier rows left."""
    position = 0
    if earlier[0] in ORDERS:
        try:
            parse_times(column, earlier[0])
        except InputError as error:
            position = error.position or 0
    problem = f"but earlier times were {' or '.join(map(str, earlier))}"
    remedy = "Read such files in runs of their own, and merge the states."
    return InputError("time", column[position].as_py(), problem, position, remedy)


def _prepare(column: pa.Array | pa.ChunkedArray, time_format: str | None) -> TimeColumn:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if values.is_numeric(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return as_time_column(column, "time")
    text = values.as_text(column, "time")
    if time_format not in (None, *NAMED_FORMATS):  # a pattern must see each value as it is written
        codes, cells = factorize(values.with_nulls(text), "time")
        return TimeColumn(text, np.array([*map(values.spelling, cells)], object), codes)
    return cast_text(text) or as_time_column(values.with_nulls(text), "time")


def _order_readings(column: TimeColumn, orders: Sequence[Collection[str | None]]) -> Readings:
    """`orders` are those that each value allows, or none where it is no matter."""
    misfits = {
        order: np.array([bool(own) and order not in own for own in orders]) for order in ORDERS
    }
    found: Readings = {
        order: parse_column(column, "time", "skip", order)
        for order, misfit in misfits.items()
        if not misfit.any()
    }
    if not found:
        position = max(int(column.expand(misfit, False).argmax()) for misfit in misfits.values())
        problem = "but rows above it have day and month the other way round"
        raise InputError("time", column.value_at(position), problem, position)
    one, *others = found.values()
    return {None: one} if others and all(np.array_equal(one, x) for x in others) else found


def _number_readings(column: TimeColumn, numbers: np.ndarray) -> Readings:
    """Only the numbers that were read as seconds, and of an unlikely year, are in doubt."""
    times = parse_column(column, "time", "skip", AUTO)
    if numbers.dtype.kind == "M" or not len(numbers):
        return {None: times}
    low, high = numbers.min(), numbers.max()
    if low >= _FIRST_LIKELY_SECOND and (high < _HOURS[0] or low >= _HOURS[1]):
        return {None: times}
    numbers = column.expand(numbers.astype(np.float64), np.nan)
    is_unlikely = (numbers < _FIRST_LIKELY_SECOND) | (numbers >= _HOURS[0]) & (numbers < _HOURS[1])
    rows = np.flatnonzero(is_unlikely & (np.abs(times / SECOND - numbers) < 1))
    if not len(rows):
        return {None: times}
    low, high = numbers[rows].min(), numbers[rows].max()
    for name, (least, limit, _) in ALTERNATIVES.items():
        if least <= low <= high < limit:
            with suppress(InputError):
                other = times.copy()
                other[rows] = parse_column(
                    as_time_column(numbers[rows], "time"), "time", "skip", name
                )
                return {name: other, EPOCH: times}
    return {EPOCH: times}
