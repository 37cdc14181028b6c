"""The ways in which a time is written. Each function judges one value, by itself."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache

# AUTO is an unset `time_format`. None is for a caller that has no such setting to suggest.
AUTO, EPOCH, EXCEL = "auto", "epoch", "excel"
DAY_FIRST, MONTH_FIRST, YEAR_FIRST = ORDERS = ("day-first", "month-first", "year-first")
NAMED_FORMATS = (*ORDERS, EPOCH, EXCEL)

# 20250131, 202501310930 and 20250131093000: the years 1900 to 2099, in 8, 12 and 14 digits.
COMPACT_RANGES = tuple((19e6 * scale, 21e6 * scale) for scale in (1, 10**4, 10**6))

# Both Python and Arrow read this pattern.
DAY_AND_CLOCK = (
    r"^(?P<day>.*?)[ Tt,_:@](?P<clock>\d\d?:\d\d)"
    r"(?::(?P<second>[0-5]\d|60)(?:[.,](?P<fraction>\d{1,6})\d*)?)?(?P<suffix>.*)$"
)
_DAY_AND_CLOCK = re.compile(DAY_AND_CLOCK, re.ASCII)
_SUFFIX = re.compile(r"(?:([ap])\.?m\.?)?(?:z|utc|gmt)?(?:([-+])(2[0-3]|[01]?\d):?([0-5]\d)?)?")
_MAX_LENGTH = 100

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# One comma before three digits could be either mark, so it is neither.
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,.'\s\N{RIGHT SINGLE QUOTATION MARK}])\d{3}(\1\d{3})+")
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+,\d+([eE][-+]?\d+)?")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_FILLERS = ("st", "nd", "rd", "th", "of", "de", "at", "t", "z")
# From a date's words (Y: four digits, n: one or two, b: a month's name) to the part that each is.
_LAYOUTS: dict[str, dict[str | None, str]] = {
    "Ynn": {None: "ymd"},
    "Ybn": {None: "ymd"},
    "Yn": {None: "ym"},
    "bY": {None: "my"},
    "nbY": {None: "dmy"},
    "nbn": {None: "dmy"},
    "bnY": {None: "mdy"},
    "bnn": {None: "mdy"},
    "nnY": {DAY_FIRST: "dmy", MONTH_FIRST: "mdy"},
    "nnn": {DAY_FIRST: "dmy", MONTH_FIRST: "mdy", YEAR_FIRST: "ymd"},
}

Candidates = dict[str | None, datetime]  # by the order that gives each; None if order is no matter


def parse_number(text: str) -> int | float | None:
    """The number that text spells, if it is one.

    >>> [parse_number(text) for text in ("1,655,391,840", "44728,375", "44,728", "1.2.2024")]
    [1655391840, 44728.375, None, None]
    """
    if len(text) > _MAX_LENGTH:
        return None
    if not _NUMBER.fullmatch(text):
        if grouped := _GROUPED.fullmatch(text):
            return int(text.replace(grouped[1], ""))
        if not _DECIMAL_COMMA.fullmatch(text):
            return None
    return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))


def parse_compact(number: float) -> datetime | None:
    """The date in a number such as 20250131, or None for a number of another shape.

    A date that does not exist raises ValueError, so that no stream is part dates and part seconds.
    Day 00 is no attempt at one, which keeps whole hours from an origin of one's own as seconds.
    """
    if number % 1:
        return None
    digits = str(int(number)).ljust(14, "0")
    return None if digits[6:8] == "00" else datetime.fromisoformat(f"{digits[:8]}T{digits[8:]}")


def parse_text(text: str, order: str | None = None) -> Candidates:
    """Each time that text could be. With an `order`, there is at most one.

    >>> list(parse_text("1/2/2024")), list(parse_text("1/13/2024 3:04 PM"))
    (['day-first', 'month-first'], ['month-first'])
    """
    try:
        return {None: datetime.fromisoformat(text.upper().removesuffix("UTC").rstrip())}
    except ValueError:
        return _parse_day_and_clock(text, order)


def _parse_day_and_clock(text: str, order: str | None) -> Candidates:
    if not (parts := _DAY_AND_CLOCK.match(text)):
        return _parse_day(text, order) if len(text) <= _MAX_LENGTH else {}
    day, clock, second, fraction, suffix = parts.groups("0")
    if (minutes := parse_clock(clock, suffix)) is None or len(day) > _MAX_LENGTH:
        return {}
    offset = timedelta(0, 60 * minutes + int(second), int(fraction.ljust(6, "0")))
    with suppress(OverflowError):
        return {name: midnight + offset for name, midnight in _parse_day(day, order).items()}
    return {}


def parse_clock(clock: str, suffix: str) -> int | None:
    """Minutes from the day's midnight in UTC, for "3:04" and any AM, PM or zone after it."""
    if not (found := _SUFFIX.fullmatch("".join(suffix.lower().split()))):
        return None
    half, sign, zone_hours, zone_minutes = found.groups()
    hour, minute = map(int, clock.split(":"))
    if hour > (12 if half else 24) or minute > 59:
        return None
    if half:
        hour = hour % 12 + 12 * (half == "p")
    zone = 60 * int(zone_hours or 0) + int(zone_minutes or 0)
    return 60 * hour + minute + (zone if sign == "-" else -zone)


@lru_cache(1 << 12)
def _parse_day(text: str, order: str | None) -> Candidates:
    text = text.strip().rstrip(" ,")
    with suppress(ValueError):
        return {None: datetime.combine(date.fromisoformat(text), datetime.min.time())}
    words = re.findall(r"\d+|[a-z]+", _WEEKDAY.sub("", text.lower()))
    words = [word for word in words if word not in _FILLERS]
    candidates = {}
    for name, parts in _LAYOUTS.get("".join(map(_shape, words)), {}).items():
        if order in ORDERS:
            may_fit = name in (None, order)
        else:  # unless it is asked for, a short year comes first only in ISO's own layout
            may_fit = name != YEAR_FIRST or bool(re.fullmatch(r"\d\d-\d\d-\d\d", text))
        if may_fit and (midnight := _midnight(dict(zip(parts, words, strict=True)))):
            candidates[name] = midnight
    return candidates


def _shape(word: str) -> str:
    if word.isdecimal():
        return {1: "n", 2: "n", 4: "Y"}.get(len(word), "?")
    return "b" if word[:3] in _MONTHS else "?"


def _midnight(words: dict[str, str]) -> datetime | None:
    year, month = int(words["y"]), words["m"]
    if len(words["y"]) == 1:
        return None
    if len(words["y"]) == 2:
        year += 2000 if year < 69 else 1900  # as strptime does
    number = int(month) if month.isdecimal() else _MONTHS.index(month[:3]) + 1
    try:
        return datetime(year, number, int(words.get("d", 1)))
    except ValueError:
        return None
