"""Times and durations, however they are given, as whole microseconds. Times count from 1970 UTC."""

from __future__ import annotations

import contextlib
import math
import re
from bisect import bisect_right
from datetime import UTC, date, datetime, timedelta
from typing import Any

import numpy as np

from ..core.checks import first, missing_error
from ..core.columns import FEW_VALUES, as_array, as_arrow, as_column, factorize, is_missing, scalar
from ..core.errors import InputError, StreamMetricsError
from ..core.layout import Ints

SECOND = 1_000_000
MISSING = -(2**63)  # NumPy's NaT
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
EARLIEST = (datetime.min - _NAIVE_EPOCH) // _MICROSECOND
LATEST = (datetime.max - _NAIVE_EPOCH) // _MICROSECOND
_FIRST, _LAST = np.datetime64(EARLIEST, "us"), np.datetime64(LATEST, "us")
_OFF_THE_CALENDAR = "outside the years 1 to 9999"

# An epoch number's size tells its unit: seconds reach the year 2286, and the finer units run from
# 1973 to about then. Sizes in the gaps between are refused. Scales are nanoseconds to the unit.
MAX_SECONDS = 1e10
_EDGES = (MAX_SECONDS, 1e11, 1e13, 1e14, 1e16, 1e17, 9.2e18)
_SCALES = (10**9, 0, 10**6, 0, 10**3, 0, 1, 0)

_UNITS = {
    "w wk week": 604_800 * SECOND,
    "d day": 86_400 * SECOND,
    "h hr hour": 3600 * SECOND,
    "m min minute": 60 * SECOND,
    "s sec second": SECOND,
    "ms millisecond": 1000,
    "us microsecond": 1,
}
_UNIT_OF = {name: length for names, length in _UNITS.items() for name in names.split()}
_UNIT_OF |= {f"{name}s": length for name, length in _UNIT_OF.items() if len(name) > 2}
_TERM = r"(\d{1,20}(?:\.\d+)?) *([a-zA-Z]+) *"
_NUMBER = re.compile(r"-?\d{1,20}(\.\d*)?")


def duration(value: Any, name: str = "The duration") -> int:
    """Microseconds in "90s", "1h30m", "7 days", a timedelta or a number of seconds.

    >>> duration("1m") == duration(60) == 60_000_000
    True
    """
    length = math.nan
    if isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] in ("M", "Y"):
        value = repr(value)
    elif isinstance(value, np.timedelta64):
        value = value.astype("m8[us]").item()
    value = scalar(value)
    if isinstance(value, timedelta):
        length = value // _MICROSECOND
    elif isinstance(value, int | float) and not isinstance(value, bool):
        length = value * SECOND
    elif isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        length = float(value) * SECOND
    elif isinstance(value, str) and re.fullmatch(f"(?:{_TERM})+", value.strip()):
        length = sum(
            (float(number) if "." in number else int(number))
            * (math.nan if unit == "M" else _UNIT_OF.get(unit.lower(), math.nan))  # M: months?
            for number, unit in re.findall(_TERM, value)
        )
    if not 0 <= length <= LATEST:
        raise StreamMetricsError(
            f'{name} is {value!r:.80}, not a length of time. Write it like "30s", "5m", "1h30m", '
            '"7d" or "2w", or pass a timedelta or seconds. Months and years have no fixed length.'
        )
    return round(length)


def format_duration(microseconds: int) -> str:
    """A duration in the largest unit that divides it, which `duration` reads back.

    >>> format_duration(duration("1h30m"))
    '90m'
    """
    units = ("d", "h", "m", "s", "ms", "us") if microseconds else ("s",)
    unit = next(unit for unit in units if not microseconds % _UNIT_OF[unit])
    return f"{microseconds // _UNIT_OF[unit]}{unit}"


def as_datetime(microseconds: int) -> datetime:
    """In UTC. The edge of a window that lies beyond the calendar moves to the calendar's end."""
    return EPOCH + timedelta(microseconds=min(max(int(microseconds), EARLIEST), LATEST))


def _unit_error(field: str, number: float, position: int | None) -> InputError:
    problem = "not clearly seconds, milliseconds, microseconds or nanoseconds since 1970"
    return InputError(field, number, problem, position, "Pass a datetime or ISO text instead.")


def _from_text(text: str, field: str, position: int | None) -> datetime | float | None:
    text = text.strip()
    if _NUMBER.fullmatch(text) and not (len(text) == 8 and text.isdigit()):  # 20250131 is a date
        return float(text) if "." in text else int(text)
    try:
        return datetime.fromisoformat(text.upper().removesuffix("UTC").rstrip()) if text else None
    except ValueError:
        remedy = "Write it like 2025-01-31T09:30:00Z, which leaves no doubt about day and month."
        raise InputError(field, text, "not an ISO 8601 time", position, remedy) from None


def _from_datetime(time: datetime, field: str, position: int | None) -> int:
    since = (time - (_NAIVE_EPOCH if time.utcoffset() is None else EPOCH)) // _MICROSECOND
    if not EARLIEST <= since <= LATEST:  # its zone has carried it over the end
        raise InputError(field, time.isoformat(), _OFF_THE_CALENDAR, position)
    return since


def _is_off_the_calendar(times: Any) -> Any:
    """For NumPy times. In a unit coarser than microseconds, they could wrap on conversion."""
    if np.datetime_data(times.dtype)[0] in ("ns", "ps", "fs", "as"):  # which span only centuries
        return np.zeros(times.shape, bool)
    return (times < _FIRST.astype(times.dtype)) | (times > _LAST.astype(times.dtype))


def instant(
    value: Any, field: str = "time", missing: str = "error", position: int | None = None
) -> int:
    """One time: a datetime, a date, ISO text, a NumPy or Arrow time, or an epoch number.

    A time with no zone is UTC. With `missing="skip"`, a missing time is MISSING, not an error.

    >>> instant("2025-01-01T09:00+09:00") == instant(1735689600) == instant(1735689600_000)
    True
    """
    kind = type(value)
    if (kind is float or kind is int) and -MAX_SECONDS < value < MAX_SECONDS:
        return round(value * SECOND)
    if kind is datetime:
        return _from_datetime(value, field, position)
    if isinstance(value, str):
        value = _from_text(value, field, position)
    elif kind is np.datetime64:
        if _is_off_the_calendar(value):
            raise InputError(field, str(value), _OFF_THE_CALENDAR, position)
        value = value.astype("M8[us]").item()
    else:
        value = scalar(value)
    if isinstance(value, date) and not isinstance(value, datetime):
        value = datetime(value.year, value.month, value.day)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (
        is_number
        or isinstance(value, datetime)
        or value is None
        or type(value).__name__ == "NAType"
    ):
        remedy = "Pass a datetime, ISO text, or seconds since 1970."
        raise InputError(field, value, "not a time", position, remedy)
    if is_missing(value):
        if missing == "error":
            raise missing_error(field, position)
        return MISSING
    if not is_number:
        return _from_datetime(value, field, position)
    if not (scale := _SCALES[bisect_right(_EDGES, abs(value))]):
        raise _unit_error(field, value, position)
    return round(value * (scale // 1000)) if scale > 1 else int(value) // 1000


def _from_numbers(numbers: np.ndarray, field: str) -> Ints:
    is_float = numbers.dtype.kind == "f"
    numbers = numbers.astype(np.float64) if is_float and numbers.itemsize < 8 else numbers
    low, high = float(numbers.min()), float(numbers.max())
    band = bisect_right(_EDGES, max(-low, high))
    is_one_unit = low == low and _SCALES[band]
    if is_one_unit and band and low < _EDGES[band - 1]:
        is_one_unit = low < 0 and np.abs(numbers).min() >= _EDGES[band - 1]
    if is_one_unit and _SCALES[band] == 1:
        return numbers.astype(np.int64, copy=False) // 1000
    if is_one_unit:
        if is_float:
            return np.rint(numbers * (_SCALES[band] // 1000)).astype(np.int64)
        return numbers.astype(np.int64, copy=False) * (_SCALES[band] // 1000)
    bands = np.searchsorted(_EDGES, np.abs(numbers, dtype=np.float64), "right")
    known = numbers == numbers
    if (position := first((np.take(_SCALES, bands) == 0) & known)) is not None:
        raise _unit_error(field, numbers[position].item(), position)
    times = np.full(len(numbers), MISSING)
    for band in range(0, len(_SCALES), 2):
        if (rows := (bands == band) & known).any():
            times[rows] = _from_numbers(numbers[rows], field)
    return times


def _from_arrow(array: Any) -> np.ndarray | None:
    """Arrow's times, and ISO text that is all with a zone or all without, at Arrow's speed."""
    import pyarrow as pa

    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    elif "string" in str(array.type) and not pa.types.is_dictionary(array.type):
        for zone in ("UTC", None):
            with contextlib.suppress(pa.ArrowException):
                array[:64].cast(pa.timestamp("us", zone))  # a cast that fails is slow in each row
                return _from_arrow(array.cast(pa.timestamp("us", zone)))
    if not pa.types.is_timestamp(array.type):
        return None
    ticks = array.cast(pa.int64())
    ticks = ticks.fill_null(MISSING) if ticks.null_count else ticks
    return as_array(ticks, "time").view(f"M8[{array.type.unit}]")


def _through_arrow(column: np.ndarray) -> np.ndarray:
    """ISO text as NumPy times. Any other column comes back as it is."""
    import pyarrow as pa

    with contextlib.suppress(pa.ArrowException, TypeError, UnicodeError):
        if isinstance(column[0], str) and (times := _from_arrow(pa.array(column))) is not None:
            return times
    return column


def _from_objects(values: Any, field: str) -> Ints:
    codes, distinct = factorize(values, field)
    times = np.full(len(distinct) + 1, MISSING)
    for code, value in enumerate(distinct):
        try:
            times[code] = instant(value, field, "skip")
        except InputError as error:
            if (position := first(codes == code)) is not None:
                raise error.at(position) from None
    return times[codes]


def instants(values: Any, field: str = "time", missing: str = "error") -> Ints:
    """`instant`, for a column. The result may share memory with the column.

    >>> instants(["1970-01-01T00:00:01Z", "1970-01-01 00:00:02"]).tolist()
    [1000000, 2000000]
    """
    arrow = as_arrow(values)
    column = None if arrow is None else _from_arrow(arrow)
    if column is None:
        column = as_column(values, field)
        if arrow is None and len(column) > FEW_VALUES and column.dtype.kind in "OU":
            column = _through_arrow(column)
    if not len(column):
        return np.empty(0, np.int64)
    if column.dtype.kind == "M":
        if column.dtype != _LAST.dtype and (at := first(_is_off_the_calendar(column))) is not None:
            raise InputError(field, str(column[at]), _OFF_THE_CALENDAR, at)
        times = column.astype("M8[us]", copy=False).view(np.int64)
    elif column.dtype.kind in "iuf":
        times = _from_numbers(column, field)
    else:
        times = _from_objects(column, field)
    if times.min() < EARLIEST or times.max() > LATEST:
        absent = times == MISSING
        if (position := first(~absent & ((times < EARLIEST) | (times > LATEST)))) is not None:
            raise InputError(field, str(column[position]), _OFF_THE_CALENDAR, position)
        if missing == "error":
            raise missing_error(field, first(absent))
    return times
