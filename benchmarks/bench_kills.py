"""Exactly once: a monitor process is killed with SIGKILL 50 times on each durable source.

Generated clicks, with malformed lines among them, keep arriving while it dies and starts again.
In the end its counts, confusion matrix, AUC and average precision, and each slice's count and rate,
must equal bit for bit those of `streammetrics report` on the same events. Kafka is librdkafka's
mock broker, unless STREAMMETRICS_TEST_KAFKA names a real one. SIGKILL does not test a power cut.
"""

import contextlib
import tempfile
from pathlib import Path

from benchmarks.harness import Row
from tests.monitor.feeds import Clicks
from tests.monitor.kills import reported, survive
from tests.servers import kafka_cluster, redis_server

KILLS = 50
SOURCES = {
    "file": ("a growing file", contextlib.nullcontext),
    "http": ("HTTP with idempotency keys", contextlib.nullcontext),
    "kafka": ("Kafka", kafka_cluster),
    "redis": ("Redis Streams", redis_server),
    "join": ("two files and a label join", contextlib.nullcontext),
}


def run():
    clicks = Clicks.generate(150_000, seconds=3 * 3600)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "clicks.jsonl")).write_bytes(clicks.lines())
        expected = reported(path)
    for seed, (source, (title, server)) in enumerate(SOURCES.items()):
        with tempfile.TemporaryDirectory() as folder, server() as broker:
            found, seen = survive(source, folder, clicks, KILLS, broker, seed)
        verdict = "equal to" if found == expected else "**unlike**"
        measured = f"{verdict} `report` on {found['count']:,} events"
        measured += f" (killed at {len(set(seen))} different counts)"
        is_met = found == expected and len(set(seen)) >= KILLS // 5  # or it mostly died idle
        yield Row(f"{KILLS} kills, {title}", measured, "equal", is_met)
