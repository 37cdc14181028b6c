"""Times as people save them.

A column such as 01/02/2024 has several *readings*. All are given, since the row that tells them
apart may be in another batch.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streammetrics.core.checks import first
from streammetrics.core.columns import as_column, factorize
from streammetrics.core.errors import InputError
from streammetrics.io.columns import values
from streammetrics.streams.times import MISSING, SECOND, instant, instants

Times = NDArray[np.int64]  # microseconds since 1970, UTC
Readings = dict[str | None, Times]  # by the time format that gives them; None if all agree

EPOCH, EXCEL, YEARS = "epoch", "excel", "%Y"
ORDERS = {
    "day-first": ("%d %m %Y", "%d %m %y"),
    "month-first": ("%m %d %Y", "%m %d %y"),
    "year-first": ("%y %m %d",),
}
NAMED_FORMATS = (*ORDERS, EPOCH, EXCEL)
_PLAIN_DAYS = (
    "%Y %m %d", "%Y %m", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%Y %b %d", "%b %Y",
)  # fmt: skip
_EXCEL_1970 = 25_569
_EXCEL_DAYS = (20_000, 80_000)  # 1954 to 2119
_FIRST_REAL_EPOCH = 1e8  # 1973
_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# Click logs often write hours so, and such numbers are epoch seconds too.
_HOURS = {"%Y%m%d%H": (1.9e9, 2.1e9), "%y%m%d%H": (1e7, 1e8)}
_PARTS = (
    r"^(?P<day>.*?)(?:(?:[ T,_:@]|at)+(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:[.,]\d+)?))?(?P<rest>.*))?$"
)
_REST = re.compile(r"(?:([ap])\.?m\.?)?(?:z|utc|gmt)?(?:([-+])(\d\d?):?([0-5]\d)?)?")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_REMEDY = "Describe it with {setting}, such as '%d/%m/%Y %H:%M'."


def readings(column: pa.Array, time_format: str | None = None) -> Readings:
    """Each way in which every row is a time. A missing one is `streams.times.MISSING`.

    >>> list(readings(values.text_array(["1/2/2024"])))
    ['day-first', 'month-first']
    >>> list(readings(values.text_array(["1/2/2024", "1/13/2024 3:04 PM"])))
    ['month-first']
    """
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type) or not len(column):
        return {None: instants(column, missing="skip")}
    if time_format is not None and time_format not in NAMED_FORMATS:
        return {None: _formatted(column, time_format, len(column))}
    if values.is_numeric(column.type):
        return _from_numbers(as_column(column, "time"), time_format)
    text = values.as_text(column, "time")
    found = _cast(text, time_format)
    if found is None:
        text = values.with_nulls(text)
        found = _cast(text, time_format) or _from_text(text, time_format)
    return found


def ambiguity(column: pa.Array, found: Mapping[str | None, np.ndarray]) -> InputError:
    """The error for a column that is left with several readings."""
    one, other, *_ = found.values()
    position = first(one.view(np.int64) != other.view(np.int64)) or 0
    days = (times.view("M8[us]")[position].astype("M8[D]") for times in found.values())
    problem = f"which could be {' or '.join(map(str, days))}, and no other row tells which"
    remedy = f"Set {{setting}} to {' or '.join(map(str, found))}."
    return InputError("time", column[position].as_py(), problem, position, remedy, "time_format")


def conflict(column: pa.Array, earlier: Sequence[str | None]) -> InputError:
    """The error for a column that fits none of the readings that earlier rows left."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    position = 0
    if earlier[0] in ORDERS:
        try:
            readings(column, earlier[0])
        except InputError as error:
            position = error.position or 0
    problem = f"but earlier times were {' or '.join(map(str, earlier))}"
    remedy = "Read such files in runs of their own, and merge the states."
    return InputError("time", column[position].as_py(), problem, position, remedy)


def _cast(text: pa.Array, time_format: str | None) -> Readings | None:
    """ISO text and plain numbers, at Arrow's speed."""
    stamps = (pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC"))
    for kind in (pa.int64(), pa.float64(), *stamps):
        with suppress(pa.ArrowInvalid):
            text[: values.FIRST_ROWS].cast(kind)  # a cast that fails still goes through every row
            return readings(text.cast(kind), time_format)
    return None


def _from_numbers(numbers: np.ndarray, time_format: str | None) -> Readings:
    known = numbers[numbers == numbers] if numbers.dtype.kind == "f" else numbers
    if time_format == EXCEL:
        return {None: _from_excel(numbers)}
    if time_format == EPOCH or not len(known):
        return {None: instants(numbers, missing="skip")}
    low, high = known.min(), known.max()
    for digits, pattern in _COMPACT.items():
        if 1900 <= low / 10 ** (digits - 4) <= high / 10 ** (digits - 4) < 2100:
            with suppress(InputError):
                return {None: _formatted(numbers, pattern)}
    times = instants(numbers, missing="skip")
    for pattern, (least, most) in _HOURS.items():
        if least <= low <= high < most:
            with suppress(InputError):
                return {pattern: _formatted(numbers, pattern), EPOCH: times}
            return {EPOCH: times}
    if low >= _FIRST_REAL_EPOCH:
        return {None: times}
    if _EXCEL_DAYS[0] <= low <= high <= _EXCEL_DAYS[1]:
        return {EXCEL: _from_excel(numbers), EPOCH: times}
    if 1900 <= low <= high < 2100 and not (known % 1).any():
        return {YEARS: _formatted(numbers, YEARS), EPOCH: times}
    return {EPOCH: times}


def _from_excel(days: np.ndarray) -> Times:
    # Excel shows few digits of a day, so 09:00 can be saved as a moment before it.
    return instants(np.rint((days - float(_EXCEL_1970)) * 86_400), missing="skip")


def _formatted(column: pa.Array | np.ndarray, pattern: str, most_failures: int = 1) -> Times:
    """An error marks the rows of up to `most_failures` distinct values."""
    codes, distinct = factorize(column, "time")
    times = np.full(len(distinct) + 1, MISSING)
    failed: list[int] = []
    for code, value in enumerate(distinct):
        text = values.spelling(value)
        if text.lower() not in values.MISSING and len(failed) < most_failures:
            try:
                times[code] = instant(datetime.strptime(text, pattern))
            except (ValueError, re.error):
                failed.append(code)
    if failed:
        wrong = np.isin(codes, failed)
        position, problem = int(wrong.argmax()), f"not a time of the form {pattern!r}"
        value = distinct[codes[position]]
        raise InputError("time", value, problem, position, _REMEDY, "time_format").among(wrong)
    return times[codes]


def _from_text(text: pa.Array, time_format: str | None) -> Readings:
    """Days and zones repeat, so Python reads each only once; Arrow reads the clock times."""
    day, *clock = pc.extract_regex(text, _PARTS).flatten()
    codes, days = factorize(day, "time")
    if all(values.is_number(str(day)) for day in days) and not any(factorize(clock[0], "time")[1]):
        return _from_numbers(values.numbers(text, "time"), time_format)
    since_midnight, is_valid = _clock_times(*clock)
    present = as_column(text.is_valid(), "time")
    found: Readings = {}
    unread = {}
    for order in [time_format] if time_format in ORDERS else ORDERS:
        is_given = order == time_format
        midnights = np.array([*(_midnight(day, order, is_given) for day in days), MISSING])[codes]
        unread[order] = present & ~(is_valid & (midnights != MISSING))
        if not unread[order].any():
            found[order] = np.where(present, midnights + since_midnight, MISSING)
    if not found:
        raise _unreadable(text, list(unread.values()))
    one, *others = found.values()
    if time_format in ORDERS or (others and all(np.array_equal(one, x) for x in others)):
        return {None: one}
    return found


def _unreadable(text: pa.Array, unread: list[NDArray[np.bool_]]) -> InputError:
    wrong = np.logical_and.reduce(unread)
    if (position := first(wrong)) is not None:
        value, problem = text[position].as_py(), "not a time in a known form"
        return InputError("time", value, problem, position, _REMEDY, "time_format").among(wrong)
    position = max(int(rows.argmax()) for rows in unread)
    problem = "but rows above it have day and month the other way round"
    return InputError("time", text[position].as_py(), problem, position)


@lru_cache(1 << 16)
def _midnight(day: str, order: str, is_given: bool) -> int:
    words = re.findall(r"\d+|[a-z]{3,}", _WEEKDAY.sub("", day.lower()))
    spaced = " ".join(word if word.isdigit() else word[:3] for word in words)
    # Unless it is asked for, a short year comes first only in ISO's own layout.
    may_fit = order != "year-first" or is_given or re.fullmatch(r"\d\d-\d\d-\d\d", day)
    compact = ("%Y%m%d",) if len(spaced) == 8 else ()
    for pattern in (*_PLAIN_DAYS, *compact, *(ORDERS[order] if may_fit else ())):
        with suppress(ValueError):
            if not re.search(r"(?i)\d ?[ap]\.?m\b", day):
                return instant(datetime.strptime(spaced, pattern))
    return MISSING


def _clock_times(
    hour: pa.Array, minute: pa.Array, second: pa.Array, rest: pa.Array
) -> tuple[Times, NDArray[np.bool_]]:
    """Microseconds from the day's midnight in UTC, and which rows are possible times."""
    hours, minutes, seconds = (
        np.nan_to_num(values.numbers(pc.utf8_lpad(part, 1, "0"), "time"))
        for part in (hour, minute, pc.replace_substring(second, ",", "."))
    )
    codes, endings = factorize(rest, "time")
    half, offset = np.array([*(_ending(str(rest)) for rest in endings), (-1, 0)]).T[:, codes]
    is_valid = (hours <= np.where(half < 0, 24, 12)) & (minutes < 60) & (seconds < 61)
    hours = np.where(half < 0, hours, hours % 12 + half)
    total = (hours * 60 + minutes - np.nan_to_num(offset)) * 60 + seconds
    return np.floor(total * SECOND + 1e-4).astype(np.int64), is_valid & (offset == offset)


def _ending(rest: str) -> tuple[float, float]:
    """The hours that AM or PM add (-1 for neither), and the zone's minutes (NaN if unknown)."""
    if not (said := _REST.fullmatch("".join(rest.lower().split()))):
        return -1, np.nan
    half, sign, hours, minutes = said.groups()
    offset = int(hours or 0) * 60 + int(minutes or 0)
    return {"a": 0, "p": 12, None: -1}[half], -offset if sign == "-" else offset
