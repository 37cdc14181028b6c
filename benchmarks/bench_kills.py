"""Exactly once: a monitor process is killed with SIGKILL 100 times in each case.

Generated clicks, with malformed lines among them, keep arriving while it dies and starts again.
In the end its counts, confusion matrix, AUC and average precision, and each slice's count and rate,
must equal bit for bit those of `streammetrics report` on the same events. Kafka is librdkafka's
mock broker, unless STREAMMETRICS_TEST_KAFKA names a real one. SIGKILL does not test a power cut.
After an amendment, the AUC must be within its bounds, and average precision is not compared.
A reload adds or removes a slice field, a rule and another model. For another number of kills in
each case, run `python -m benchmarks.bench_kills N`.
"""

import contextlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Row
from tests.monitor.feeds import Clicks
from tests.monitor.kills import agrees, reported, survive
from tests.servers import kafka_cluster, redis_server

KILLS = 100  # in each case
AT_ONCE = 3  # cases, since each spends most of its time waiting
CASES = [
    ("a growing file", "file", contextlib.nullcontext, ()),
    ("HTTP with idempotency keys", "http", contextlib.nullcontext, ()),
    ("Kafka", "kafka", kafka_cluster, ()),
    ("Redis Streams", "redis", redis_server, ()),
    ("two files and a label join", "join", contextlib.nullcontext, ()),
    ("HTTP, during reloads", "http", contextlib.nullcontext, ["reload"]),
    ("a label join, during reloads", "join", contextlib.nullcontext, ["reload"]),
    ("a file, while its model is deleted", "file", contextlib.nullcontext, ["delete"]),
    ("HTTP, while stretches are deleted", "deletions", contextlib.nullcontext, ()),
    ("a label join with late labels", "late labels", contextlib.nullcontext, ()),
]


def run(kills=KILLS):
    clicks = Clicks.generate(150_000, seconds=3 * 3600)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "clicks.jsonl")).write_bytes(clicks.lines())
        expected = reported(path)

    def run_case(seed, case):
        (title, source, server, changes), began = case, time.perf_counter()
        with tempfile.TemporaryDirectory() as folder, server() as broker:
            found, seen = survive(source, folder, clicks, kills, broker, seed, changes)
        print(f"{title}: {time.perf_counter() - began:.1f} s", file=sys.stderr)
        is_equal, counts = agrees(found, expected, source), len(set(seen))
        measured = (
            f"{'equal to' if is_equal else '**unlike**'} `report` on {found['count']:,} events"
        )
        measured += f" (killed at {counts} different counts)"
        was_busy = counts >= kills // 5  # or it mostly died idle
        return Row(f"{kills} kills, {title}", measured, "equal", is_equal and was_busy)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        yield from pool.map(run_case, range(len(CASES)), CASES)


if __name__ == "__main__":
    for row in run(int(sys.argv[1])):
        print(row, flush=True)
