"""`LabelJoin` against a join written with a dict and a deque, with 10 million predictions pending.

Both sides get batches of 100,000 generated impressions with 32-character string ids, and the clicks
among them some minutes later, and hand released events to the same `BinaryMetrics` in batches. The
wait holds 10 million predictions; 2 million more push as many out, and the rest are then released.
The peer forgets an id when its wait ends, so the join runs with `grace=0`. The peer also skips
clock checks, early labels and the delay histogram. Each side gets the ids as it likes them (a list
for the peer, Arrow for the join), and the join is also timed on lists. Making batches is not timed.

Each side runs once, in a process of its own. Memory is the rise in its peak resident size.
"""

import math
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa

import streammetrics as sm
from streammetrics.io.generated import click_feed

from .harness import Row, versus

PENDING, EVENTS, BATCH = 10_000_000, 12_000_000, 100_000
RATE = 5_000  # impressions a second
DELAY = 5  # batches between an impression and its click


class DictJoin:
    def __init__(self, sink, timeout):
        self.sink, self.timeout = sink, timeout
        self.scores, self.clicked, self.queue = {}, set(), deque()

    def add_predictions(self, ids, scores, time):
        held, enqueue = self.scores, self.queue.append
        for id, score, at in zip(ids, scores.tolist(), time.tolist(), strict=True):
            if id not in held:
                held[id] = score
                enqueue((at, id))

    def add_prediction(self, id, score, time):
        if id not in self.scores:
            self.scores[id] = score
            self.queue.append((time, id))

    def add_labels(self, ids, labels, time):
        self.clicked.update(id for id in ids if id in self.scores)

    def advance(self, time):
        queue, take, clicked = self.queue, self.scores.pop, self.clicked
        labels, scores, due = bytearray(), [], time - self.timeout
        while queue and queue[0][0] <= due:
            id = queue.popleft()[1]
            scores.append(take(id))
            if id in clicked:
                clicked.remove(id)
                labels.append(1)
            else:
                labels.append(0)
        self.sink.update_many(np.frombuffer(labels, np.uint8), np.array(scores))


def batch(number, as_lists):
    digits = np.random.default_rng(number).bytes(16 * BATCH).hex().encode()
    ends = np.arange(BATCH + 1, dtype=np.int32) * 32
    ids = pa.Array.from_buffers(pa.string(), BATCH, [None, *map(pa.py_buffer, (ends, digits))])
    click, pctr = click_feed(BATCH, seed=number)
    times = (number * BATCH + np.arange(BATCH)) / RATE
    clicked = ids.filter(pa.array(click.view(bool)))
    click_times = times[click == 1] + DELAY * BATCH / RATE
    if as_lists:
        ids, clicked = ids.to_pylist(), clicked.to_pylist()
    return (ids, pctr, times), (clicked, click[click == 1], click_times)


def drive(side, events, pending):
    timeout = pending / RATE + 0.5 / RATE  # no deadline falls exactly on a batch's edge
    if side == "peer":
        join = DictJoin(sm.BinaryMetrics(), timeout)
    else:
        join = sm.LabelJoin(sm.BinaryMetrics(), timeout, "negative", grace=0)
    seconds, coming, batches = 0.0, deque(), events // BATCH
    for number in range(batches + pending // BATCH + 1):
        if number < batches:
            (ids, scores, times), clicks = batch(number, as_lists=side != "arrow")
            coming.append(clicks)
        start = time.perf_counter()
        if number < batches:
            join.add_predictions(ids, scores, time=times)
        if number >= DELAY and coming:
            clicked, labels, click_times = coming.popleft()
            join.add_labels(clicked, labels, time=click_times)
        join.advance((number + 1) * BATCH / RATE)
        seconds += time.perf_counter() - start
    return seconds, (join.sink.count, join.sink.roc_auc(), join.sink.log_loss())


def memory_now(field):
    """Bytes, from Linux's account of this process."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


def measure(side):
    drive(side, 2 * BATCH, DELAY * BATCH)  # loads the kernels
    before = memory_now("VmRSS")
    seconds, result = drive(side, EVENTS, PENDING)
    return seconds, memory_now("VmHWM") - before, result


def run():
    seconds, memory, results = {}, {}, {}
    for side in ("arrow", "lists", "peer"):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds[side], memory[side], results[side] = pool.submit(measure, side).result()
    for result in results.values():
        assert result[0] == EVENTS
        assert all(map(math.isclose, result, results["peer"]))
    peer = "a dict and a deque"
    for side, given in (("arrow", "an Arrow column"), ("lists", "a list")):
        path = f"`LabelJoin`, string ids in {given}, 10 million pending"
        yield versus(path, EVENTS, seconds[side], peer, seconds["peer"], 2)
    ours, theirs = memory["arrow"] / PENDING, memory["peer"] / PENDING
    measured = f"**{ours / theirs:.2f}** of {peer} ({ours:.0f} to {theirs:.0f} bytes a prediction)"
    yield Row("`LabelJoin`, peak memory, 10 million pending", measured, "1/3", ours <= theirs / 3)
