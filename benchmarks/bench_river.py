"""Each river drop-in's `update` against that of the river metric which it replaces.

Both take the same generated events one at a time, by keyword as `progressive_val_score` passes
them, with probabilities as dicts. The time includes one `get` at the end, so buffered work counts.
Metrics of hard predictions share one `update`, so three stand for them all. The last rows call
`get` after every event, as model selection does.
"""

import math
from functools import partial

import numpy as np
from river import metrics, utils

from streammetrics.integrations import river as drop_ins
from streammetrics.io.generated import click_feed

from .harness import race, versus

EVENTS = 100_000
WINDOW = 1000


def binary_events():
    clicks, scores = click_feed(EVENTS, rate=0.2)
    clicks, scores = clicks.astype(bool).tolist(), scores.tolist()
    hard = [(y, p >= 0.5) for y, p in zip(clicks, scores, strict=True)]
    return hard, [(y, {False: 1 - p, True: p}) for y, p in zip(clicks, scores, strict=True)]


def class_events(classes):
    random = np.random.default_rng(0)
    rows = random.dirichlet(np.ones(classes), EVENTS)
    actual = (rows.cumsum(axis=1)[:, :-1] < random.random((EVENTS, 1))).sum(axis=1)
    names = [f"class {number}" for number in range(classes)]
    hard = [(names[y], names[top]) for y, top in zip(actual, rows.argmax(axis=1), strict=True)]
    scores = [dict(zip(names, row, strict=True)) for row in rows.tolist()]
    return hard, [(names[y], row) for y, row in zip(actual, scores, strict=True)]


def feed(make, events):
    metric = make()
    update = metric.update
    for y_true, y_pred in events:
        update(y_true=y_true, y_pred=y_pred)
    return metric.get()


def feed_and_read(make, events):
    metric = make()
    for y_true, y_pred in events:
        metric.update(y_true=y_true, y_pred=y_pred)
        value = metric.get()
    return value


def compared(path, name, events, window=None, work=feed, target=1):
    contenders = {}
    for side, module in (("ours", drop_ins), ("river", metrics)):
        kind = getattr(module, name)
        make = partial(utils.Rolling, kind, window_size=window) if window else kind
        contenders[side] = partial(work, make, events)
    seconds, values = race(contenders, rounds=3)
    assert math.isclose(values["ours"], values["river"], abs_tol=1e-5), (path, values)
    return versus(path, len(events), seconds["ours"], "river", seconds["river"], target)


def run():
    (decisions, scores), (classes, rows) = binary_events(), class_events(7)
    cases = {
        "F1": decisions,
        "Accuracy": classes,
        "MacroF1": classes,
        "LogLoss": scores,
        "ROCAUC": scores,
        "CrossEntropy": rows,
    }
    for name, events in cases.items():
        yield compared(f"river drop-in: `{name}`", name, events)
    for name in ("F1", "LogLoss", "ROCAUC", "CrossEntropy"):
        path = f"river drop-in: `Rolling({name})`, last {WINDOW:,}"
        yield compared(path, name, cases[name], WINDOW, target=None)
    for name, events in cases.items():
        path = f"river drop-in: `{name}`, read after every event"
        yield compared(path, name, events[:30_000], work=feed_and_read, target=None)
