"""`Rolling`, one event at a time, against river's `Rolling` over the same three metrics.

Both keep a confusion matrix, log loss and ROC AUC of the last 10,000 generated impressions. river
updates and reverts on every event and reads cheaply, while `Rolling` counts its window when read,
so the second row reads all three figures after every 1,000 events.
"""

import math

from river import metrics, utils

import streammetrics as sm
from streammetrics.io.generated import click_feed

from .harness import race, versus

EVENTS, WINDOW, THRESHOLD = 200_000, 10_000, 0.05


def ours(stretches):
    rolling = sm.Rolling(sm.BinaryMetrics(THRESHOLD), WINDOW)
    for stretch in stretches:
        for label, score in stretch:
            rolling.update(label, score)
        state = rolling.current()
        figures = state.confusion_matrix()[1, 1], state.log_loss(), state.roc_auc()
    return figures


def rivers(stretches):
    matrix, loss, auc = (
        utils.Rolling(kind, window_size=WINDOW)
        for kind in (metrics.ConfusionMatrix, metrics.LogLoss, metrics.ROCAUC)
    )
    for stretch in stretches:
        for label, score in stretch:
            matrix.update(label, score >= THRESHOLD)
            loss.update(label, score)
            auc.update(label, score)
        figures = matrix.true_positives(True), loss.get(), auc.get()
    return figures


def run():
    click, pctr = click_feed(EVENTS)
    events = list(zip(click.astype(bool).tolist(), pctr.tolist(), strict=True))
    for path, every, target in (("", EVENTS, 5), (", read every 1,000", 1000, None)):
        stretches = [events[start : start + every] for start in range(0, EVENTS, every)]
        seconds, results = race(
            {"ours": lambda s=stretches: ours(s), "river": lambda s=stretches: rivers(s)}, rounds=3
        )
        assert all(map(math.isclose, results["ours"], results["river"]))
        path = f"`Rolling`, one event{path}"
        yield versus(path, EVENTS, seconds["ours"], "river", seconds["river"], target)
