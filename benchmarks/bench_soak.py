"""Whether a monitor's memory and store level off, over 100 million events and a simulated month.

Generated clicks go as JSON Lines through the whole engine, in this process: 20 slices, windows of
five minutes, the default alerts, and a commit for every simulated hour. After each day, the
monitor answers a dashboard's queries. The default retention of hours is 60 days, which a month
would not reach, so here windows are kept for 2 days and hours for 7. Days are kept as by default:
their rows are the growth that remains. Memory is the process's resident set, as Linux gives it,
and the store is all its files. Each figure is the highest of a week.
"""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, rate
from tests.monitor.feeds import START, Clicks, monitor_of

DAYS, EVENTS_AN_HOUR = 30, 139_000
HOUR, DAY = 3600, 86_400


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run():
    memory, store, positives, began = [], [], 0, time.perf_counter()
    settings = {"window": "5m", "retention": {"windows": "2d", "hours": "7d"}}
    with tempfile.TemporaryDirectory() as folder, monitor_of(folder, **settings) as monitor:
        stored = monitor.submit(b"")
        for hour in range(24 * DAYS):
            clicks = Clicks.generate(EVENTS_AN_HOUR, HOUR, hour * HOUR, 20, hour, rate=0.02)
            body, positives = clicks.lines(), positives + clicks.label.sum()
            stored.result()
            stored = monitor.submit(body)
            if hour % 24 == 23:
                stored.result()
                since = START + (hour - 23) * HOUR
                monitor.report(), monitor.report(start=since), monitor.series(start=since)
                memory.append(resident())
                store.append(monitor.health()["store_bytes"])
        events, seconds = 24 * DAYS * EVENTS_AN_HOUR, time.perf_counter() - began
        for state in (monitor.total(), monitor.total(start=START, end=START + DAYS * DAY)):
            assert (state.count, state.confusion_matrix()[1].sum()) == (events, positives)
    yield Row(f"{events:,} events over {DAYS} days, with generating them", rate(events, seconds))
    for name, sizes in (("memory", memory), ("store", store)):
        weeks = [max(sizes[end - 7 : end]) / 1e6 for end in (9, 16, 23, 30)]
        measured = ", ".join(f"{size:.0f}" for size in weeks) + " MB"
        is_level = weeks[-1] <= 1.05 * weeks[-2]
        yield Row(f"{name}, week by week", measured, "last week within 5%", is_level)
