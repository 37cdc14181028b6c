"""How times read on the dashboard: in UTC, to the second, and without today's date."""

from __future__ import annotations

from typing import Any

from ...streams.join_report import format_delay
from ...streams.times import SECOND, as_datetime, instant
from ..clocks import wall_time


def moment(time: Any) -> str:
    when = as_datetime(instant(time))
    is_today = when.date() == as_datetime(wall_time()).date()
    return f"{when:%H:%M:%S}" if is_today else when.replace(tzinfo=None).isoformat(" ", "seconds")


def ago(time: str | None) -> str:
    if time is None:
        return "never"
    seconds = round((wall_time() - instant(time)) / SECOND)
    return "just now" if seconds < 2 else f"{format_delay(seconds, '.0f')} ago"


def format_stretch(start: Any, end: Any) -> str:
    """
    >>> format_stretch("2025-01-01T09:00Z", "2025-01-01T09:30Z")
    '2025-01-01 09:00 to 09:30'
    >>> format_stretch("2025-01-01T23:50:10Z", "2025-01-02T00:10Z")
    '2025-01-01 23:50:10 to 2025-01-02 00:10:00'
    """
    times = [as_datetime(instant(time)) for time in (start, end) if time is not None]
    if not times:
        return "all time"
    exactness = "seconds" if any(time.second for time in times) else "minutes"
    clocks = [time.time().isoformat(exactness) for time in times]
    days = [as_datetime(wall_time()).date(), *(time.date() for time in times)]
    words = [
        clock if day == before else f"{day} {clock}"
        for clock, before, day in zip(clocks, days, days[1:], strict=False)
    ]
    lead = "up to " if start is None else "from " if end is None else ""
    return lead + " to ".join(words)
