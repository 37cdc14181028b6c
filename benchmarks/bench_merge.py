"""Merging 1,000 serialised states, against a KLL sketch for each class from Apache DataSketches.

Each shard has 100,000 generated clicks, so its state is full. Both sides go from bytes to one
merged state; reading the AUC is not timed. The errors are against the exact AUC of all the events.

The peer gets the smallest `k`, doubling from 1,024, whose error is no worse than ours. If even the
largest `k` that it takes is worse, it gets that one. As KLL is random, its error is the root mean
square of several trials, each on the first 100 shards. It holds float32, its faster type. A second
row, with no target, gives it the smallest `k` that is within 1e-5, the error that we promise.

The last rows are the sizes and times behind the sizing model in docs/scaling.md.
"""

import numpy as np
from datasketches import kll_floats_sketch

import streammetrics as sm
from benchmarks.harness import Row, race
from streammetrics.integrations.shards import merged
from streammetrics.io.generated import click_feed

SHARDS, SHARDS_FOR_SIZING, EVENTS, TRIALS = 1000, 100, 100_000, 3
SIZES = [1024, 2048, 4096, 8192, 16384, 32768, 65535]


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
    our_error = abs(merged(ours[:SHARDS_FOR_SIZING]).roc_auc() - exact_auc(few))
    errors = sketch_errors(few)
    for path, allowed, target in (("the same error", our_error, 2), ("1e-5", 1e-5, None)):
        k = next((k for k in SIZES if errors[k] <= allowed), SIZES[-1])
        theirs = [saved_sketches(shard, k) for shard in shards]
        seconds, totals = race(
            {"ours": lambda: merged(ours), "kll": lambda s=theirs, k=k: merged_sketches(s, k)}, 2
        )
        assert totals["ours"].count == sum(each.n for each in totals["kll"]) == SHARDS * EVENTS
        off = abs(totals["ours"].roc_auc() - exact), abs(auc_of_sketches(totals["kll"]) - exact)
        assert max(off) < 1e-3
        moved = sum(map(len, ours)), sum(len(data) for pair in theirs for data in pair)
        ratio = seconds["kll"] / seconds["ours"]
        yield Row(
            f"merging {SHARDS:,} full states; KLL sized for {path}",
            f"**{ratio:.1f}x** KLL at k={k:,} ({seconds['ours']:.2f} s to {seconds['kll']:.2f} s; "
            f"{moved[0] / 1e6:.0f} MB to {moved[1] / 1e6:.0f} MB; "
            f"AUC error {off[0]:.0e} to {off[1]:.0e})",
            f"{target}x" if target else "",
            ratio >= target if target else None,
        )
        if k == SIZES[-1] and errors[k] > 1e-5:
            break  # the second row would be the first again


def sizing():
    """What one of 1,000 senders has after five seconds of 10 million events a second."""
    click, pctr = click_feed(50_000)
    for bins, slices in ((16384, 0), (2048, 0), (2048, 100)):
        state, own = sm.BinaryMetrics(max_bins=bins), {}
        if slices:
            state, own = sm.Sliced(state, slice_bins=256), {"key": np.arange(len(click)) % slices}
        state.update_many(click, pctr, **own)
        saved = [state.to_bytes()] * 100
        seconds, _ = race({"merge": lambda saved=saved: merged(saved)}, 3)
        yield Row(
            f"a state of 50,000 events, {bins:,} bins" + f", {slices} slices" * bool(slices),
            f"{len(saved[0]) / 1e3:.0f} kB; {seconds['merge'] * 10:.2f} ms to read and merge",
        )


def run():
    yield from against_sketches()
    yield from sizing()
