"""The slowest POST to a quiet model, while another model of the same monitor works off a backlog.

One event is posted every 20 ms, without HTTP, and each is timed until it is durable.
"""

import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from tests.monitor.feeds import Clicks

EVENT = b'{"label": 1, "score": 0.9}'
JOIN = {"timeout": "1h", "on_timeout": "negative"}


def slowest_post(folder, count, start=lambda monitor: None, **settings):
    busy = Model.of(name="busy", time="ts", by="campaign", idle="0.1s", **settings)
    config, slowest = Config(state=tempfile.mkdtemp(dir=folder), models=(busy, Model())), 0
    with Monitor(config) as monitor:
        start(monitor)
        is_done = False
        while not is_done:
            is_done = monitor.health()["models"][0]["counted"] >= count
            began = time.perf_counter()
            monitor.submit(EVENT, "default").result()
            slowest = max(slowest, time.perf_counter() - began)
            time.sleep(0.02)
    return slowest


def from_file(folder, clicks, count=None, **settings):
    (path := Path(folder, "events.jsonl")).write_bytes(clicks.lines())
    return slowest_post(folder, count or len(clicks), source=str(path), **settings)


def from_posts(folder, clicks):
    def flood(monitor):
        for start in range(0, len(clicks), 5000):
            monitor.submit(clicks[start : start + 5000].lines(), "busy")

    return slowest_post(folder, len(clicks), flood)


def from_join(folder, clicks):
    later = Clicks.generate(2000, 60, start=10**4, first_id=10**9)
    (path := Path(folder, "labels.jsonl")).write_bytes(later.lines())
    return from_file(folder, clicks, len(clicks) * 0.8, join=JOIN | {"source": str(path)})


def run(count=1_000_000):
    dense = Clicks.generate(count, 600, campaigns=20)
    sparse = Clicks.generate(count // 10, 86_400, campaigns=200)
    with tempfile.TemporaryDirectory() as folder:
        from_join(folder, dense[:: count // 5000])  # loads the kernels
        for title, measure in {
            "a large file": lambda: from_file(folder, dense),
            "a flood of posts": lambda: from_posts(folder, dense),
            "a day of windows to judge and roll up": lambda: from_file(folder, sparse),
            "a join that releases its predictions": lambda: from_join(folder, dense),
        }.items():
            seconds = measure()
            yield Row(f"slowest POST beside {title}", f"{seconds:.2f} s", "under 1 s", seconds < 1)
