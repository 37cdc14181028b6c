"""Times and durations, however they are given, as whole microseconds. Times count from 1970 UTC.

`instant` alone says what a value means. Columns take shortcuts only where they give its answer.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Any, TypeGuard

import numpy as np

from ..core.checks import first, missing_error
from ..core.columns import factorize, scalar
from ..core.errors import InputError, StreamMetricsError
from ..core.layout import Ints
from . import time_formats as formats
from .time_columns import TimeColumn, as_time_column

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
_EXCEL_1970 = 25_569.0
_MAX_FAULTS_MARKED = 10_000
_WRITE_ISO = "Write it in ISO 8601, as 2025-01-31T09:30:00Z: day and month are then in no doubt."
_PASS_DATETIME = "Pass a datetime or ISO text instead."
_GIVE_PATTERN = "Describe it with {setting}, such as '%d/%m/%Y %H:%M'."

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
    elif isinstance(value, str):
        length = _parse_duration(value)
    if not 0 <= length <= LATEST:
        raise StreamMetricsError(
            name + f' is {value!r:.80}, not a length of time. Write it like "30s", "5m", "1h30m", '
            '"7d" or "2w", or pass a timedelta or seconds. Months and years have no fixed length.'
        )
    return round(length)


@lru_cache(256)  # a monitor reads its settings at each commit
def _parse_duration(text: str) -> float:
    if _NUMBER.fullmatch(text.strip()):
        return float(text) * SECOND
    if not re.fullmatch(f"(?:{_TERM})+", text.strip()):
        return math.nan
    return sum(
        (float(number) if "." in number else int(number))
        * (math.nan if unit == "M" else _UNIT_OF.get(unit.lower(), math.nan))  # M: months?
        for number, unit in re.findall(_TERM, text)
    )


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


class _Unreadable(Exception):
    """A problem, with a remedy for callers that have no `time_format` and one for the others."""


def _from_text(text: str, time_format: str | None) -> datetime | float | None:
    if not (text := text.strip()):
        return None
    if ":" not in text and (number := formats.parse_number(text)) is not None:
        return number
    candidates = formats.parse_text(text, time_format)
    if not candidates:
        raise _Unreadable("not a time in a known form", _WRITE_ISO, _GIVE_PATTERN)
    time, *others = candidates.values()
    if others and any(other != time for other in others):
        days = " or ".join(str(each.date()) for each in candidates.values())
        orders = " or ".join(map(str, candidates))
        raise _Unreadable(f"which could be {days}", _WRITE_ISO, f"Set {{setting}} to {orders}.")
    return time


def _from_pattern(value: str | float, pattern: str) -> datetime:
    try:
        return datetime.strptime(value if isinstance(value, str) else _digits(value), pattern)
    except (ValueError, re.error):
        raise _Unreadable(f"not a time of the form {pattern!r}", "", _GIVE_PATTERN) from None


def _digits(number: float) -> str:
    return str(number).removesuffix(".0")


def _compact_ranges(time_format: str | None) -> tuple[tuple[float, float], ...]:
    """Where numbers are dates. A program's own may be seconds from any origin, so not 20250131."""
    return () if time_format == formats.EPOCH else formats.COMPACT_RANGES[time_format is None :]


def _from_number(number: float, time_format: str | None) -> int:
    if time_format == formats.EXCEL and abs(number) < MAX_SECONDS:
        return int(_excel_seconds(number)) * SECOND
    is_compact = any(start <= number < end for start, end in _compact_ranges(time_format))
    try:
        time = formats.parse_compact(number) if is_compact else None
    except ValueError:
        problem = "which is shaped like the date 20250131, but is no date"
        remedy = "If it counts from 1970, set {setting} to epoch."
        raise _Unreadable(problem, _PASS_DATETIME, remedy) from None
    if time is not None:
        return _from_datetime(time)
    if not (scale := _SCALES[bisect_right(_EDGES, abs(number))]):
        problem = "not clearly seconds, milliseconds, microseconds or nanoseconds since 1970"
        raise _Unreadable(problem, _PASS_DATETIME, _GIVE_PATTERN)
    return round(number * (scale // 1000)) if scale > 1 else int(number) // 1000


def _excel_seconds(days: Any) -> Any:
    # Excel shows few digits of a day, so 09:00 can be saved as a moment before it.
    return np.rint((days - _EXCEL_1970) * 86_400)


def _from_datetime(time: datetime) -> int:
    return (time - (_NAIVE_EPOCH if time.utcoffset() is None else EPOCH)) // _MICROSECOND


def _is_off_the_calendar(times: Any) -> Any:
    """For NumPy times. In a unit coarser than microseconds, they could wrap on conversion."""
    if np.datetime_data(times.dtype)[0] in ("ns", "ps", "fs", "as"):  # which span only centuries
        return np.zeros(times.shape, bool)
    return (times < _FIRST.astype(times.dtype)) | (times > _LAST.astype(times.dtype))


def _is_pattern(time_format: str | None) -> TypeGuard[str]:
    return time_format is not None and "%" in time_format


def _from_value(value: Any, time_format: str | None) -> int:
    if type(value) is int and time_format is None:  # milliseconds, as single events often have
        return _from_number(value, None)
    if type(value) is np.datetime64:
        if _is_off_the_calendar(value):
            raise _Unreadable(_OFF_THE_CALENDAR, "", "")
        value = value.astype("M8[us]").item()
    elif not isinstance(value, str):
        value = scalar(value)
    if isinstance(value, str):
        parse = _from_pattern if _is_pattern(time_format) else _from_text
        value, time_format = parse(value, time_format or ""), time_format or formats.AUTO
    if isinstance(value, datetime):
        return _from_datetime(value) if value == value else MISSING
    if isinstance(value, date):
        return _from_datetime(datetime(value.year, value.month, value.day))
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        if _is_pattern(time_format):
            return _from_datetime(_from_pattern(value, time_format))
        return _from_number(value, time_format)
    if value is None or isinstance(value, float) or type(value).__name__ == "NAType":
        return MISSING
    raise _Unreadable("not a time", "Pass a datetime, ISO text, or seconds since 1970.", "")


def instant(
    value: Any,
    field: str = "time",
    missing: str = "error",
    position: int | None = None,
    time_format: str | None = None,
) -> int:
    """One time: a datetime, a date, text, a NumPy or Arrow time, or a number.

    A time with no zone is UTC. With `missing="skip"`, a missing time is MISSING, not an error.

    >>> instant("2025-01-01T09:00+09:00") == instant(1735689600_000) == instant("20250101")
    True
    """
    kind = type(value)
    if (
        (kind is float or kind is int)
        and -MAX_SECONDS < value < MAX_SECONDS
        and time_format is None
    ):
        return round(value * SECOND)
    try:
        time = _from_datetime(value) if kind is datetime else _from_value(value, time_format)
        if EARLIEST <= time <= LATEST:
            return time
        if time != MISSING:
            raise _Unreadable(_OFF_THE_CALENDAR, "", "")
    except _Unreadable as fault:
        problem, *remedies = fault.args
        shown = str(value) if kind in (np.datetime64, datetime) else scalar(value)
        remedy = remedies[time_format is not None]
        raise InputError(field, shown, problem, position, remedy, "time_format") from None
    if missing == "error":
        raise missing_error(field, position)
    return MISSING


def instants(values: Any, field: str = "time", missing: str = "error") -> Ints:
    """`instant`, for a column. The result may share memory with the column.

    >>> instants(["1970-01-01T00:00:01Z", "1970-01-01 00:00:02"]).tolist()
    [1000000, 2000000]
    """
    return parse_column(as_time_column(values, field), field, missing, None)


def parse_column(column: TimeColumn, field: str, missing: str, time_format: str | None) -> Ints:
    """`instants`, for a column that may be read in several formats. A pattern needs uncut text."""
    reading = time_format or (formats.AUTO if column.is_cast else None)
    times, is_left = _convert_plain(column.values, reading)
    if is_left is not None and is_left.any():
        times[is_left] = _convert_each(column, is_left, field, time_format)
    times = column.expand(times, MISSING)
    if column.offsets is not None:
        times += column.offsets
    if len(times) and (times.min() < EARLIEST or times.max() > LATEST):
        absent = times == MISSING
        if (
            position := first(wrong := ~absent & ((times < EARLIEST) | (times > LATEST)))
        ) is not None:
            value = column.value_at(position)
            raise InputError(field, value, _OFF_THE_CALENDAR, position).among(wrong)
        if missing == "error":
            raise missing_error(field, first(absent))
    return times


def _convert_plain(values: np.ndarray, time_format: str | None) -> tuple[Ints, np.ndarray | None]:
    """The times that NumPy can work out, and a mask of any values that are left for `instant`."""
    if values.dtype.kind == "M":
        is_left = None if values.dtype == _LAST.dtype else _is_off_the_calendar(values)
        return values.astype("M8[us]", copy=False).view(np.int64), is_left
    if values.dtype.kind not in "iuf" or _is_pattern(time_format) or not len(values):
        return np.full(len(values), MISSING), np.ones(len(values), bool)
    numbers = values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values
    if time_format == formats.EXCEL:
        is_left = ~(np.abs(numbers) < 1e7)  # days that reach past the calendar, but do not overflow
        return _excel_seconds(np.where(is_left, 0, numbers)).astype(np.int64) * SECOND, is_left
    low, high = float(numbers.min()), float(numbers.max())
    ranges = _compact_ranges(time_format)
    compact = [(start, end) for start, end in ranges if not (high < start or low >= end)]
    band = bisect_right(_EDGES, max(-low, high))
    if low == low and _SCALES[band] and not compact and (not band or low >= _EDGES[band - 1]):
        return _scale(numbers, _SCALES[band]), None
    scales = np.take(_SCALES, np.searchsorted(_EDGES, np.abs(numbers, dtype=np.float64), "right"))
    for start, end in compact:
        scales[(numbers >= start) & (numbers < end) & (numbers == np.floor(numbers))] = 0
    times = np.full(len(numbers), MISSING)
    for scale in _SCALES[::2]:
        rows = scales == scale
        times[rows] = _scale(numbers[rows], scale)
    return times, scales == 0


def _scale(numbers: np.ndarray, nanoseconds: int) -> Ints:
    if nanoseconds == 1:
        return numbers.astype(np.int64, copy=False) // 1000
    if numbers.dtype.kind == "f":
        return np.rint(numbers * (nanoseconds // 1000)).astype(np.int64)
    return numbers.astype(np.int64, copy=False) * (nanoseconds // 1000)


def _convert_each(
    column: TimeColumn, chosen: np.ndarray, field: str, time_format: str | None
) -> Ints:
    """`instant` of each distinct value. An error marks the other rows with its problem too."""
    values = column.values if chosen.all() else column.values[chosen]
    if values.dtype.kind == "M":  # only those that are off the calendar are left
        return np.full(len(values), LATEST + 1)
    codes, distinct = factorize(values, field)
    times = np.full(len(distinct) + 1, MISSING)
    faults: dict[int, InputError] = {}
    for code, value in enumerate(distinct):
        try:
            times[code] = instant(
                str(value) if column.is_cast else value, field, "skip", None, time_format
            )
        except InputError as error:
            faults[code] = error.at(None)  # a copy, which holds no traceback
            if time_format is None or len(faults) == _MAX_FAULTS_MARKED:
                break
    if not faults:
        return times[codes]
    code_of_value = np.full(len(chosen), -1)
    code_of_value[chosen] = codes
    code_of_row = column.expand(code_of_value, -1)
    position = int(np.isin(code_of_row, list(faults)).argmax())
    fault = faults[code_of_row[position]].at(position)
    fault.value = column.value_at(position)
    alike = [code for code, other in faults.items() if other.problem == fault.problem]
    raise fault.among(np.isin(code_of_row, alike))
