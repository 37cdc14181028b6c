"""`LabelJoin` against a dict and a deque, and `report --labels` against a Polars join.

In batches, both sides get batches of 100,000 generated impressions with 32-character string ids,
and the clicks among them some minutes later, and hand released events to the same `BinaryMetrics`
in batches. The wait holds 10 million predictions; 2 million more push as many out, and the rest are
then released. The peer forgets an id when its wait ends, so the join runs with `grace=0`. The peer
also skips clock checks, early labels and the delay histogram. Each side gets the ids as it likes
them (a list for the peer, Arrow for the join), and the join is also timed on lists. Making batches
is not timed.

Each side is timed once, in a process of its own. Memory is the rise in its peak resident size.

One event at a time, a consumer takes a million impressions in 100 slices and their 1% of clicks, in
order of time, and advances after each poll of 500. The wait holds 300,000. The peer gathers what it
releases, and hands it to the same `Sliced` state 32,768 events at a time.

For files, both sides are whole processes that read 20 million such impressions and their clicks
from Parquet, and give the AUC and log loss overall and by slice. The Polars script scans lazily and
joins on its streaming engine. It takes ids to be unique, where `report` looks for repeats.
"""

import json
import math
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import streammetrics as sm
from streammetrics.io.generated import click_feed

from .bench_report import PEAK_MEMORY, python, report
from .harness import Row, race, versus

PENDING, EVENTS, BATCH = 10_000_000, 12_000_000, 100_000
RATE = 5_000  # impressions a second
DELAY = 5  # batches between an impression and its click
SINGLE_EVENTS, SINGLE_TIMEOUT, POLL = 1_000_000, 60, 500
FILE_ROWS, SITES = 20_000_000, [f"{site}.example.com" for site in range(100)]

POLARS_JOIN = """
import json, sys
import polars as pl
from rapidstats.metrics import roc_auc

clicks = pl.scan_parquet(sys.argv[2]).select("id", clicked="time")
y, p = pl.col("y"), pl.col("pctr")
in_time = pl.col("clicked") - pl.col("time") <= pl.duration(minutes=30)
joined = pl.scan_parquet(sys.argv[1]).join(clicks, on="id", how="left")
frame = joined.select("site", "pctr", y=in_time.fill_null(False)).collect(engine="streaming")
figures = dict(count=pl.len(), log_loss=-pl.when(y).then(p).otherwise(1 - p).log().mean())
total = frame.lazy().select(**figures).collect().row(0, named=True)
positives = y.sum().cast(pl.Float64)
above = p.rank().filter(y).sum() - positives * (positives + 1) / 2
auc = above / (positives * (pl.len() - positives))
sites = frame.lazy().group_by("site").agg(**figures, roc_auc=auc).drop("site").collect()
print(json.dumps([total | {"roc_auc": roc_auc(frame["y"], frame["pctr"])}, *sites.to_dicts()]))
"""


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


class SlicedDictJoin:
    """For single events. The dict has each pending id's label, and the deque has the rest."""

    def __init__(self, sink, timeout):
        self.sink, self.timeout = sink, timeout
        self.held, self.queue = {}, deque()
        self.labels, self.scores, self.keys = bytearray(), [], []

    def add_prediction(self, id, score, *, time, key):
        if id not in self.held:
            self.held[id] = 0
            self.queue.append((time, id, score, key))

    def add_label(self, id, label, *, time):
        if id in self.held:
            self.held[id] = label

    def advance(self, time):
        queue, take, due = self.queue, self.held.pop, time - self.timeout
        labels, scores, keys = self.labels, self.scores, self.keys
        while queue and queue[0][0] <= due:
            _, id, score, key = queue.popleft()
            labels.append(take(id))
            scores.append(score)
            keys.append(key)
        if len(scores) >= 32_768 or not queue:
            self.sink.update_many(np.frombuffer(labels, np.uint8), scores, key=keys)
            self.labels, self.scores, self.keys = bytearray(), [], []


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


def impressions(number):
    """A batch's impressions and clicks, as tables."""
    (ids, pctr, times), (clicked, click, click_times) = batch(number, as_lists=False)
    sites = pa.array(SITES).take(np.random.default_rng(number).zipf(1.3, BATCH) % len(SITES))
    shown = pa.table({"id": ids, "time": times, "pctr": pctr, "site": sites})
    return shown, pa.table({"id": clicked, "time": click_times, "click": click})


def polls(events):
    """Both feeds in order of time, as a consumer gets them. A click has no site."""
    shown, clicks = map(
        pa.concat_tables, zip(*map(impressions, range(events // BATCH)), strict=True)
    )
    sooner = DELAY * BATCH / RATE - SINGLE_TIMEOUT / 3
    rows = [*zip(*shown.to_pydict().values(), strict=True)]
    rows += [
        (id, at - sooner, y, None) for id, at, y in zip(*clicks.to_pydict().values(), strict=True)
    ]
    rows.sort(key=lambda row: row[1])
    return [rows[start : start + POLL] for start in range(0, len(rows), POLL)]


def consume(join, feed):
    for poll in feed:
        for id, at, value, site in poll:
            if site is None:
                join.add_label(id, value, time=at)
            else:
                join.add_prediction(id, value, time=at, key=site)
        join.advance(at - 0.001)
    join.advance(at + SINGLE_TIMEOUT + 1)
    return join.sink.count, join.sink.overall().roc_auc(), join.sink[SITES[1]].log_loss()


def one_at_a_time(events=SINGLE_EVENTS):
    feed = polls(events)
    ours = partial(sm.LabelJoin, on_timeout="negative", grace=0)
    seconds, results = race(
        {
            name: lambda new=new: consume(new(sm.Sliced(sm.BinaryMetrics()), SINGLE_TIMEOUT), feed)
            for name, new in (("ours", ours), ("peer", SlicedDictJoin))
        },
        rounds=3,
    )
    assert results["ours"][0] == events
    assert all(map(partial(math.isclose, rel_tol=1e-6), results["ours"], results["peer"]))
    path = "`LabelJoin`, one event at a time, 100 slices"
    return versus(path, events, seconds["ours"], "a dict and a deque", seconds["peer"], 1)


def write_files(folder, rows):
    paths = [Path(folder, name) for name in ("impressions.parquet", "clicks.parquet")]
    writers = []
    for number in range(rows // BATCH):
        tables = []
        for table in impressions(number):
            times = np.rint(table["time"].to_numpy() * 1e3).astype("m8[ms]")
            tables.append(table.set_column(1, "time", [np.datetime64("2025-01-01") + times]))
        writers = writers or [
            *map(pyarrow.parquet.ParquetWriter, paths, (t.schema for t in tables))
        ]
        for writer, table in zip(writers, tables, strict=True):
            writer.write_table(table)
    for writer in writers:
        writer.close()
    return paths


def of_files(rows=FILE_ROWS):
    with tempfile.TemporaryDirectory() as folder:
        shown, clicks = write_files(folder, rows)
        wait = "--timeout", "30m", "--on-timeout", "negative", "--labels-until", "2025-02-01"
        commands = {
            "ours": report(shown, "--labels", clicks, "--by", "site", *wait),
            "peer": ["-c", POLARS_JOIN, shown, clicks],
        }
        seconds, printed = race({k: partial(python, *v) for k, v in commands.items()}, rounds=1)
        peaks = [float(python("-c", PEAK_MEMORY, sys.executable, *v)) for v in commands.values()]
    ours, theirs = map(json.loads, printed.values())
    sides = (
        sorted(side, key=lambda x: x["log_loss"]) for side in ([ours, *ours["slices"]], theirs)
    )
    for found, expected in zip(*sides, strict=True):
        for name, value in expected.items():
            assert abs(found[name] - value) < (1e-4 if name == "roc_auc" else 1e-9), name
    path = f"`report --labels`, {rows / 1e6:g} million Parquet rows, 100 slices"
    yield versus(path, rows, seconds["ours"], "a Polars join", seconds["peer"], 2)
    yield Row(f"{path}, peak memory", "{:,.0f} MB to Polars' {:,.0f} MB".format(*peaks))


def in_batches():
    seconds, memory, results = {}, {}, {}
    for side in ("arrow", "arrow", "lists", "peer"):  # only a full run compiles every kernel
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


def run():
    yield from in_batches()
    yield one_at_a_time()
    yield from of_files()
