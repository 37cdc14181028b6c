"""`BinaryMetrics.update`, one generated click at a time, against river's metrics.

Both sides get Python scalars and keep a confusion matrix, the log loss and the AUC. Bound methods
are looked up once. river's F1 shares its confusion matrix, so that it is updated only once.
"""

import pytest
from river import metrics

import streammetrics as sm
from benchmarks.harness import race, versus
from streammetrics.io.generated import click_feed

THRESHOLD = 0.05


def ours(events, read):
    m = sm.BinaryMetrics(THRESHOLD)
    update, f1, log_loss, roc_auc = m.update, m.f1, m.log_loss, m.roc_auc
    for labels, scores in events:
        if read == "f1":
            for y, p in zip(labels, scores, strict=True):
                update(y, p)
                f1(), log_loss()
        else:
            for y, p in zip(labels, scores, strict=True):
                update(y, p)
        if read == "auc":
            roc_auc()
    return f1(), log_loss(), roc_auc()


def theirs(events, read):
    matrix, loss, auc = metrics.ConfusionMatrix(), metrics.LogLoss(), metrics.ROCAUC()
    count, lose, rank = matrix.update, loss.update, auc.update
    f1, log_loss, roc_auc = metrics.F1(cm=matrix).get, loss.get, auc.get
    for labels, scores in events:
        if read == "f1":
            for y, p in zip(labels, scores, strict=True):
                count(y, p >= THRESHOLD), lose(y, p), rank(y, p)
                f1(), log_loss()
        else:
            for y, p in zip(labels, scores, strict=True):
                count(y, p >= THRESHOLD), lose(y, p), rank(y, p)
        if read == "auc":
            roc_auc()
    return f1(), log_loss(), roc_auc()


def compare(path, count, target, read=None, every=1000):
    y, p = click_feed(count)
    y, p = y.astype(bool).tolist(), p.tolist()
    events = [(y[at : at + every], p[at : at + every]) for at in range(0, count, every)]
    seconds, results = race(
        {"ours": lambda: ours(events, read), "river": lambda: theirs(events, read)}, rounds=3
    )
    assert results["ours"] == pytest.approx(results["river"], abs=1e-5)
    return versus(path, count, seconds["ours"], "river", seconds["river"], target)


def run():
    yield compare("`update`, one event", 500_000, 10)
    yield compare("`update`, then F1 and log loss", 200_000, 2, "f1")
    yield compare("`update`, AUC every 1,000 events", 500_000, 5, "auc")
    yield compare("`update`, AUC after every event", 20_000, None, "auc", every=1)
