"""What the monitor's label join costs as its pending predictions grow to 30 million.

Impressions have ids of 32 characters and one of 20 campaigns, and are posted 100,000 at a time. The
timeout is 90 days, so none is released. After each post come the clicks of 1,000 impressions from
anywhere among those that are pending. Times are the writer's, with parsing and commits. Memory is
the process's own, without the files that the system caches for it, and is measured only on Linux.
"""

import re
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, rate
from benchmarks.impressions import START, Impressions
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor

POST, CLICKS = 100_000, 1000
JOIN = {"timeout": "90d", "on_timeout": "negative", "positives_only": True}


def memory():
    status = Path("/proc/self/status")
    return (
        int(re.search(r"RssAnon:\s*(\d+)", status.read_text())[1]) * 1024 if status.exists() else 0
    )


def timed(start):
    began = time.perf_counter()
    start().result()
    return time.perf_counter() - began


def fill(monitor, posts):
    """For each post: its seconds with its clicks', and then the bytes on disk and in memory."""
    random, clicked = np.random.default_rng(0), []
    for post in range(posts):
        feed = Impressions(POST, post * POST, per_minute=POST)
        clicked.append(feed.take(random.choice(POST, CLICKS * 8, replace=False)))
        counts = random.multinomial(CLICKS, np.full(post + 1, 1 / (post + 1)))
        bodies = {
            "predictions": feed.lines(),
            "labels": b"".join(
                each.take(random.integers(CLICKS * 8, size=count)).labels(60_000)
                for each, count in zip(clicked, counts, strict=True)
                if count
            ),
        }
        seconds = [
            timed(lambda each=each: monitor.submit(each[1], feed=each[0]))
            for each in bodies.items()
        ]
        held = sum(column.nbytes for column in vars(clicked[0]).values()) * len(clicked)
        yield sum(seconds), monitor.health()["store_bytes"], memory() - held


def run(count=30_000_000):
    with tempfile.TemporaryDirectory() as folder:
        config = Config(state=folder, models=(Model.of(by="campaign", time="time", join=JOIN),))
        with Monitor(config) as monitor:
            seconds, disk, resident = np.array([*fill(monitor, count // POST)]).T
            assert monitor.health()["models"][0]["join"]["pending"] == count
        first, last = seconds[5:25].mean(), seconds[-20:].mean()
        shown = f"{rate(POST, first)} around 1M pending, {rate(POST, last)} at {count // 10**6}M"
        yield Row("posts with their clicks", shown, "within 1.5x", last < 1.5 * first)
        slowest = seconds[5:].max()
        yield Row("the slowest post", f"{slowest:.2f} s", "1 s", slowest < 1)
        each = disk[-1] / count
        yield Row("disk, with the index", f"{each:.1f} bytes a prediction", "60", each < 60)
        growth = (np.median(resident[-20:]) - np.median(resident[5:25])) / 2**20
        yield Row("memory gained from 1M pending", f"{growth:.0f} MiB", "100 MiB", growth < 100)

        began = time.perf_counter()
        with Monitor(config) as monitor:
            yield Row(
                "starting again, which makes the index", f"{time.perf_counter() - began:.1f} s"
            )
            took = timed(lambda: monitor.delete_events(None, START, START + 86_400))
            yield Row("deleting them all", f"{took:.2f} s", "1 s", took < 1)
            began = time.perf_counter()
            while (left := monitor.health()["store_bytes"] / disk[-1]) > 0.05:
                assert time.perf_counter() - began < 60
                time.sleep(0.2)
            yield Row("space given back", f"{1 - left:.0%} in {time.perf_counter() - began:.0f} s")
