"""`BinaryMetrics.update_many` on generated clicks: int64 labels, float64 scores.

Each contender starts empty, takes the batches, and gives its figures. NumPy and DuckDB count 4,096
uniform bins, the log loss and the confusion matrix, with no input checks; NumPy works in chunks
that fit the cache. torcheval and torchmetrics compute a binned AUC alone, with validation off.
rapidstats and scikit-learn compute the exact AUC alone, and only from one whole array. Only NumPy
and the row that says so are held to one thread.
"""

import os
from unittest import mock

import duckdb
import numpy as np
import pyarrow as pa
import rapidstats.metrics
import torch
from sklearn.metrics import roc_auc_score
from torcheval.metrics import BinaryBinnedPrecisionRecallCurve
from torchmetrics.classification import BinaryAUROC

import streammetrics as sm
from benchmarks.harness import race, versus
from streammetrics.io.generated import click_feed

BINS, CHUNK, THRESHOLD, EPSILON = 4096, 1 << 15, 0.05, np.finfo(float).eps


def auc_of(negatives, positives):
    in_order = positives * (np.cumsum(negatives) - negatives / 2)
    return in_order.sum() / positives.sum() / negatives.sum()


def ours(batches):
    m = sm.BinaryMetrics(THRESHOLD)
    for y, p in batches:
        m.update_many(y, p)
    return m.roc_auc(), m.log_loss(), m.confusion_matrix()[1, 1]


def ours_on_one_thread(batches):
    with mock.patch.dict(os.environ, STREAMMETRICS_THREADS="1"):
        return ours(batches)


def with_numpy(batches):
    counts, loss, flagged, hits = np.zeros(2 * BINS, np.int64), 0.0, 0, 0
    for labels, scores in batches:
        for start in range(0, len(labels), CHUNK):
            y, p = labels[start : start + CHUNK], scores[start : start + CHUNK]
            cells = (p * (BINS - 1)).astype(np.intp) * 2 + y
            if len(y) < BINS:  # bincount would fill and add a whole histogram for a few events
                np.add.at(counts, cells, 1)
            else:
                counts += np.bincount(cells, minlength=2 * BINS)
            positive, above = y == 1, p >= THRESHOLD
            loss -= np.log(np.maximum(np.where(positive, p, 1 - p), EPSILON)).sum()
            flagged += np.count_nonzero(above)
            hits += np.count_nonzero(above & positive)
    return auc_of(counts[0::2], counts[1::2]), loss / counts.sum(), hits


def with_duckdb(batches):
    [(y, p)] = batches
    bins = (
        duckdb.from_arrow(pa.table({"y": y, "p": p}))
        .aggregate(
            f"""floor(p * {BINS - 1})::int as bin, count(*) as n, sum(y)::bigint as positives,
            -sum(ln(greatest(if(y = 1, p, 1 - p), {EPSILON}))) as loss,
            sum((p >= {THRESHOLD})::int)::bigint as flagged,
            sum(y * (p >= {THRESHOLD})::int)::bigint as hits""",
            "bin",
        )
        .order("bin")
        .fetchnumpy()
    )
    auc = auc_of(bins["n"] - bins["positives"], bins["positives"])
    return auc, bins["loss"].sum() / len(y), bins["hits"].sum()


def with_torcheval(batches):
    curve = BinaryBinnedPrecisionRecallCurve(threshold=BINS)
    for y, p in batches:
        curve.update(torch.from_numpy(p), torch.from_numpy(y))
    fp, tp = (-np.diff(count.double().numpy(), append=0) for count in (curve.num_fp, curve.num_tp))
    return (auc_of(fp, tp),)


def with_torchmetrics(batches):
    auc = BinaryAUROC(thresholds=200, validate_args=False)  # its time grows with the thresholds
    for y, p in batches:
        auc.update(torch.from_numpy(p), torch.from_numpy(y))
    return (float(auc.compute()),)


STREAMING = {"NumPy": with_numpy, "torcheval": with_torcheval, "torchmetrics": with_torchmetrics}
WHOLE = {
    "DuckDB": with_duckdb,
    "rapidstats": lambda batches: (rapidstats.metrics.roc_auc(*batches[0]),),
    "scikit-learn": lambda batches: (roc_auc_score(*batches[0]),),
}


def timed(contenders, events, size, rounds):
    y, p = click_feed(events)
    y = y.astype(np.int64)
    batches = [(y[at : at + size], p[at : at + size]) for at in range(0, events, size)]
    seconds, results = race(
        {name: lambda run=run: run(batches) for name, run in ({"ours": ours} | contenders).items()},
        rounds,
    )
    for name, (auc, *others) in results.items():
        assert abs(auc - results["ours"][0]) < (0.02 if name == "torchmetrics" else 1e-4), name
        assert np.allclose(others, results["ours"][1 : 1 + len(others)], rtol=1e-9), name
    return seconds.pop("ours"), seconds


def run():
    n = 10_000_000
    time, others = timed({"one": ours_on_one_thread, "NumPy": with_numpy}, n, n, rounds=15)
    yield versus("10 million events, one thread", n, others["one"], "NumPy", others["NumPy"], 2)
    yield versus("10 million events, all cores", n, time, "NumPy", others["NumPy"], 5)
    for size, events, target in ((32, 160_000, 5), (1000, 2_000_000, 2.5)):
        time, others = timed(STREAMING, events, size, rounds=3)
        peer = min(others, key=others.get)
        yield versus(f"batches of {size:,}", events, time, peer, others[peer], target)
    time, others = timed(WHOLE | STREAMING, n, n, rounds=1)
    for peer in sorted(others.keys() - {"NumPy"}, key=others.get):
        yield versus("10 million events, all cores", n, time, peer, others[peer])
