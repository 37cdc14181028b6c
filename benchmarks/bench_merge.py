"""Merging 1,000 serialised states, against a KLL sketch for each class from Apache DataSketches.

Each shard has 100,000 generated clicks, so its state is full. Both sides go from bytes to one
merged state; reading the AUC is not timed. The errors are against the exact AUC of all the events.

The peer gets the smallest `k` of `SIZES` whose error is no worse than ours. If even the
largest `k` that it takes is worse, it gets that one. As KLL is random, its error is the root mean
square of several trials, each on the first 100 shards. It holds float32, its faster type.

The other rows are behind the sizing model in docs/scaling.md. The monitor's time includes its
durable commit, but not HTTP.
"""

import itertools
import math
import tempfile
import time
from pathlib import Path

import numpy as np
from datasketches import kll_floats_sketch

import streammetrics as sm
from benchmarks.harness import Row, race, versus
from streammetrics.integrations.shards import merge_states
from streammetrics.io.generated import click_feed
from streammetrics.io.sending import link
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor

SHARDS, SHARDS_FOR_SIZING, EVENTS, TRIALS = 1000, 100, 100_000, 3
SIZES = [1024, 4096, 16384, 65535]


def saved_state(click, pctr):
    state = sm.BinaryMetrics()
    state.update_many(click, pctr)
    return state.to_bytes()


def by_class(click, pctr):
    return [pctr[click == label].astype(np.float32) for label in (0, 1)]


def saved_sketches(classes, k):
    sketches = kll_floats_sketch(k), kll_floats_sketch(k)
    for sketch, scores in zip(sketches, classes, strict=True):
        sketch.update(scores)
    return [sketch.serialize() for sketch in sketches]


def merged_sketches(saved, k):
    totals = kll_floats_sketch(k), kll_floats_sketch(k)
    for pair in saved:
        for total, data in zip(totals, pair, strict=True):
            total.merge(kll_floats_sketch.deserialize(data))
    return totals


def auc_of_sketches(sketches):
    (low, low_weights), (high, high_weights) = (np.array(sorted(each)).T for each in sketches)
    below = np.concatenate(([0], np.cumsum(low_weights)))
    beaten = sum(below[np.searchsorted(low, high, side)] for side in ("left", "right")) / 2
    return beaten @ high_weights / (below[-1] * high_weights.sum())


def exact_auc(shards):
    negatives, positives = (np.sort(np.concatenate(each)) for each in zip(*shards, strict=True))
    beaten = sum(np.searchsorted(negatives, positives, side) for side in ("left", "right")) / 2
    return beaten.mean() / len(negatives)


def sketch_errors(shards):
    exact = exact_auc(shards)

    def error(k):
        return auc_of_sketches(merged_sketches([saved_sketches(s, k) for s in shards], k)) - exact

    return {k: np.sqrt(np.mean([error(k) ** 2 for _ in range(TRIALS)])) for k in SIZES}


def against_sketches():
    shards, ours = [], []
    for seed in range(SHARDS):
        events = click_feed(EVENTS, seed)
        shards.append(by_class(*events))
        ours.append(saved_state(*events))
    exact, few = exact_auc(shards), shards[:SHARDS_FOR_SIZING]
    our_error = abs(merge_states(ours[:SHARDS_FOR_SIZING]).roc_auc() - exact_auc(few))
    errors = sketch_errors(few)
    k = next((k for k in SIZES if errors[k] <= our_error), SIZES[-1])
    theirs = [saved_sketches(shard, k) for shard in shards]
    seconds, totals = race(
        {"ours": lambda: merge_states(ours), "kll": lambda: merged_sketches(theirs, k)}, 3
    )
    assert totals["ours"].count == sum(each.n for each in totals["kll"]) == SHARDS * EVENTS
    off = abs(totals["ours"].roc_auc() - exact), abs(auc_of_sketches(totals["kll"]) - exact)
    assert max(off) < 1e-3
    moved = sum(map(len, ours)), sum(len(data) for pair in theirs for data in pair)
    ratio = seconds["kll"] / seconds["ours"]
    measured = (
        f"**{ratio:.1f}x** KLL at k={k:,} ({seconds['ours']:.2f} s to {seconds['kll']:.2f} s; "
        f"{moved[0] / 1e6:.0f} MB to {moved[1] / 1e6:.0f} MB; "
        f"AUC error {off[0]:.0e} to {off[1]:.0e})"
    )
    return Row(f"merging {SHARDS:,} full states", measured, "2x", ratio >= 2)


def sizing(slices, senders, interval):
    """What each of 1,000 senders has after an interval of 10 million events a second."""
    events = 10_000 * interval
    by = "campaign" if slices else None
    state = link.sender_template(None, by, "1m")
    keys = {"key": np.arange(events) % slices} if slices else {}
    state.update_many(*click_feed(events), time=time.time(), **keys)
    [saved], sequences = link.messages(state), itertools.count()

    def store():
        sequence = next(sequences)
        for start in range(0, senders, 5):  # five requests at a time
            names = map(str, range(start, start + 5))
            for stored in [monitor.submit_state(None, name, sequence, saved) for name in names]:
                assert stored.result().accepted == events

    with (
        tempfile.TemporaryDirectory() as folder,
        Monitor(Config(state=Path(folder), models=(Model.of(by=by),))) as monitor,
    ):
        seconds, _ = race({"store": store}, 2)
    return Row(
        f"a sender's state of {events:,} events, {slices or 'no'} slices",
        f"{len(saved) / 1e3:.0f} kB; {seconds['store'] / senders * 1e3:.1f} ms to merge and store",
    )


def reporting():
    """With the background counting included. A reporter has windows, so its like is `Windowed`."""
    events = list(zip(*(column.tolist() for column in click_feed(200_000)), strict=True))
    reporter = sm.Reporter("http://127.0.0.1", interval="1d")

    def report():
        for click, pctr in events:
            reporter.update(click, pctr)
        return reporter._backlog.take()[0]

    def update():
        state, now = sm.Windowed(sm.BinaryMetrics(), "1m"), time.time
        for click, pctr in events:
            state.update(click, pctr, time=now())
        return state.count

    def update_plain():
        state = sm.BinaryMetrics()
        for click, pctr in events:
            state.update(click, pctr)
        return state.count

    reporter._attend_at = math.inf  # so that it starts no thread, and sends nothing at exit
    seconds, counts = race({"report": report, "Windowed": update, "BinaryMetrics": update_plain})
    assert set(counts.values()) == {len(events)}
    ours = seconds.pop("report")
    for kind, theirs in seconds.items():
        yield versus("Reporter.update", len(events), ours, f"our {kind}.update", theirs)


def run():
    yield against_sketches()
    yield sizing(0, 200, interval=5)
    yield sizing(100, 50, interval=5)
    yield sizing(100, 50, interval=60)
    yield from reporting()
