"""Whether a monitor's memory and store level off, over 100 million events and a simulated month.

Generated clicks go as JSON Lines through the whole engine, in this process: 20 slices, windows of
five minutes, the default alerts, and a commit for every simulated hour. After each day, the
monitor answers a dashboard's queries. The default retention of hours is 60 days, which a month
would not reach, so here windows are kept for 2 days and hours for 7. Days are kept as by default:
their rows are the growth that remains. Memory is the process's resident set, as Linux gives it,
and the store is all its files. Each figure is the highest of a week. The cache of a series' points
fills only after 35 days of these queries, and memory rises until then.

A second month has thin traffic, and 20 models in one monitor, each sliced by three fields. One
has a join with a timeout of six hours, and hourly windows. The others have daily windows and keep
100 slices, and in all of them a campaign is replaced every third day. Hours are kept for 3 days.
Rows of a day or longer are kept for two years, so the store's size is given with and without them.
Query times are CPU time, and the median of a week. On so few events, a month fills neither the
slices and their bins nor the daily rules' baselines, so the lifetime totals, the time to report
them and the rules' checkpoints are still rising towards their limits. A third run shows what
happens once those are reached: the same traffic for 16 weeks, with 100 slices of few bins.
"""

import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.harness import Row, rate
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from tests.monitor.feeds import START, Clicks, monitor_of

DAYS, EVENTS_AN_HOUR = 30, 139_000
HOUR, DAY = 3600, 86_400


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def by_week(name, days, unit, summarize=max, slack=None):
    """The last four weeks' figures, of which the last may be `slack` above the one before."""
    weeks = [summarize(days[end - 7 : end]) for end in range(len(days) - 21, len(days) + 1, 7)]
    measured = ", ".join(f"{each:.{0 if each >= 100 else 1}f}" for each in weeks) + f" {unit}"
    if slack is None:
        return Row(f"{name}, week by week", measured)
    is_level = weeks[-1] <= (1 + slack) * weeks[-2]
    return Row(f"{name}, week by week", measured, f"last week within {slack:.0%}", is_level)


def soak_one_model():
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
    yield by_week("memory", np.divide(memory, 1e6), "MB", slack=0.05)
    yield by_week("store", np.divide(store, 1e6), "MB", slack=0.05)


def generate_day(day, size):
    """Events with three slice fields, as dicts."""
    clicks = Clicks.generate(size, DAY, day * DAY, 6, day, day * size)
    sites, devices = np.random.default_rng([day, 1]).integers((5, 3), size=(size, 2)).T
    columns = {"id": clicks.id, "ts": clicks.time, "score": clicks.score, "label": clicks.label}
    columns |= {"campaign": clicks.campaign + day // 3, "site": sites, "device": devices}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def post_joined(monitor, events):
    """Six hours of predictions at a time, and then their labels. A tenth never have one."""
    for quarter in np.array_split(np.array(events), 4):
        labels = [{name: x[name] for name in ("id", "ts", "label")} for x in quarter]
        predictions = [{name: x[name] for name in x if name != "label"} for x in quarter]
        labels = [x | {"ts": x["ts"] + 60_000} for x in labels if x["id"] % 10]
        for feed, sent in (("predictions", predictions), ("labels", labels)):
            monitor.submit(msgspec.json.encode(sent), "joined", feed).result()


def measure_store(folder):
    """The bytes in use, and those of them that are in rows of a day or longer."""
    with closing(sqlite3.connect(Path(folder, "monitor.sqlite"))) as db:
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        [[used]] = db.execute(f"select (page_count - freelist_count) * page_size from {pages}")
        size = "total(length(total)) + total(length(slices))"
        [[days]] = db.execute(f"select {size} from states where span >= ?", [DAY * 10**6])
    return used, days


def time_queries(monitor, day):
    since, began = START + day * DAY, time.thread_time()
    for name in ("joined", "m0"):
        monitor.report(name), monitor.report(name, since), monitor.series(name, since)
    monitor.provisional("joined", since), monitor.arrivals("joined", since), monitor.health()
    return time.thread_time() - began


def soak_many_models(name, models, length, joined_a_day=4000, others_a_day=300, **limits):
    shared = {"time": "ts", "by": ["campaign", "site", "device"]} | limits
    shared |= {"retention": {"windows": "2d", "hours": "3d"}}
    join = {"id": "id", "timeout": "6h", "on_timeout": "unknown"}
    daily = shared | {"window": "1d", "max_slices": 100}
    others = [Model.of(name=f"m{i}", **daily) for i in range(models - 1)]
    models = Model.of(name="joined", window="1h", join=join, **shared), *others
    memory, store, queries = [], [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        Monitor(Config(state=folder, models=models)) as monitor,
    ):
        for day in range(length):
            post_joined(monitor, generate_day(day, joined_a_day))
            body = msgspec.json.encode(generate_day(day, others_a_day))
            for stored in [monitor.submit(body, model.name) for model in others]:
                stored.result()
            queries.append(time_queries(monitor, day))
            memory.append(resident())
            store.append(measure_store(folder))
        assert all(monitor.total(model.name).count == length * others_a_day for model in others)
        final = monitor.total("joined", START, START + (length - 1) * DAY)
        assert final.count == (length - 1) * joined_a_day * 9 // 10
    used, days = np.transpose(store) / 1e6
    yield by_week(f"{name}: memory", np.divide(memory, 1e6), "MB", slack=0.05)
    yield by_week("their store", used, "MB")
    yield by_week("their store without days' rows", used - days, "MB", slack=0.05)
    yield by_week("their nine queries", np.multiply(queries, 1e3), "ms", np.median, slack=0.05)


def run():
    yield from soak_one_model()
    yield from soak_many_models("20 models and a join", 20, DAYS)
    limits = {"max_slices": 100, "max_bins": 1024, "window_bins": 256, "slice_bins": 16}
    yield from soak_many_models("3 models at their limits, to day 112", 3, 112, **limits)
