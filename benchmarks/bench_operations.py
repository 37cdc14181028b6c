"""Every operation of every accumulator, through each interface, against the fastest fair peer.

A row without a target stands for several cases and shows the worst;
`python -m benchmarks.bench_operations [WORD]` lists each. The events are generated. A peer may keep
less than we do, and checks no input:

- Single events go to river's metrics. Scores without labels go to DataSketches' KLL sketch.
- Batches go to NumPy: `bincount` in cache-sized chunks on 4,096 uniform bins, with the log loss
  and the confusion counts. Text labels are compared, or grouped, by the library that holds them.
- Curves, merges and bytes are those of torcheval's binned state with as many thresholds as we have
  bins. Reports are set against scikit-learn's text and AUC, from stored events; it draws no page.
"""

import copy
import gc
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple

import datasketches
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import torch
from river import metrics as river
from scipy.special import expit, logit
from sklearn import metrics as sk
from torcheval import metrics as torcheval

import streammetrics as sm
from benchmarks.bench_classes import decisions, generated
from benchmarks.harness import Row, race, versus
from streammetrics.io.generated import click_feed

FEW, TINY, HUGE = 30_000, 32, 2_000_000
BINS, CHUNK, CLASSES = 4096, 1 << 15, 10
HOLDERS = {"NumPy": np.asarray, "lists": np.ndarray.tolist}
HOLDERS |= {"pandas": pd.Series, "Polars": pl.Series, "Arrow": pa.array}
SCALARS = {"Python scalars": np.ndarray.tolist, "NumPy scalars": list}
NAMES = np.array([f"class {code}" for code in range(CLASSES)])
TARGETS = {
    "a + b (MulticlassMetrics, 30,000 events)": 1,
    "ConfusionMatrix, one huge batch, integers (weighted)": 2,
    f"ConfusionMatrix, batches of {TINY}, integers (weighted)": 2,
    "Comparison, one huge batch, two scores": 2,
    f"Comparison, batches of {TINY}, two scores": 2,
}


class Case(NamedTuple):
    """Both sides return the same figure, within `tolerance`. `calls` counts events or calls."""

    row: str
    variant: str
    calls: int
    ours: Callable
    peer: str
    theirs: Callable
    tolerance: float = 1e-3


def fed(make, method, calls, read, every=False):
    state = make()
    feed = getattr(state, method)
    if every:
        for call in calls:
            feed(*call)
            read(state)
    else:
        for call in calls:
            feed(*call)
    return read(state)


def filled(make, *columns):
    return fed(make, "update_many", [columns], lambda state: state)


class RiverScores:
    def __init__(self):
        self.matrix, self.loss, self.auc = river.ConfusionMatrix(), river.LogLoss(), river.ROCAUC()
        self.roc_auc, self.log_loss = self.auc.get, self.loss.get

    def update(self, y, p, w=1.0, y_pred=None):
        self.matrix.update(y, p >= 0.5 if y_pred is None else y_pred, w)
        self.loss.update(y, p, w)
        self.auc.update(y, p, w)

    def revert(self, y, p):
        self.matrix.revert(y, p >= 0.5), self.loss.revert(y, p), self.auc.revert(y, p)


class RiverClasses:
    def __init__(self):
        self.matrix, self.loss = river.ConfusionMatrix(), river.CrossEntropy()
        self.log_loss = self.loss.get

    def update(self, y, p, w=1.0):
        self.matrix.update(y, max(p, key=p.get), w)
        self.loss.update(y, p, w)


class NumPyScores:
    """One or more columns of binary problems."""

    def __init__(self, pos_label=1, score_type="probability", columns=1):
        self.pos_label, self.is_logit = pos_label, score_type == "logit"
        self.counts, self.sums = np.zeros(columns * 2 * BINS), np.zeros(3)
        self.starts = 2 * BINS * np.arange(columns) if columns > 1 else None

    def update_many(self, labels, scores, weights=None):
        if isinstance(labels, pa.Array) and self.pos_label != 1:
            labels = pc.equal(labels, self.pos_label)
        elif self.pos_label != 1:
            labels = (
                np.array(labels, object) if type(labels) is list else labels
            ) == self.pos_label
        labels, scores = np.asarray(labels), np.asarray(scores)
        for start in range(0, len(labels), step := CHUNK * 2 * BINS // len(self.counts)):
            y, p = labels[start : start + step], scores[start : start + step]
            w = None if weights is None else weights[start : start + step]
            p = expit(p) if self.is_logit else p
            cells = (p * (BINS - 1)).astype(np.intp) * 2 + y
            cells = cells if self.starts is None else (cells + self.starts).ravel()
            if len(cells) < BINS:
                np.add.at(self.counts, cells, 1.0 if w is None else w)
            else:
                self.counts += np.bincount(cells, w, len(self.counts))
            positive, above = y == 1, p >= 0.5
            losses = np.log(np.maximum(np.where(positive, p, 1 - p), 2e-16))
            terms = losses, above, above & positive
            if w is None:
                self.sums += losses.sum(), *map(np.count_nonzero, terms[1:])
            else:
                self.sums += [np.einsum("i,i", w, term) for term in terms]

    def log_loss(self):
        return -self.sums[0] / self.counts.sum()

    def roc_auc(self):
        negatives, positives = self.counts.reshape(-1, BINS, 2).T
        in_order = positives * (negatives.cumsum(axis=0) - negatives / 2)
        return np.mean(in_order.sum(axis=0) / positives.sum(axis=0) / negatives.sum(axis=0))


class NumPyClasses(NumPyScores):
    def __init__(self):
        super().__init__(columns=CLASSES)
        self.matrix = Counts()

    def update_many(self, labels, rows):
        rows = np.asarray(rows)
        self.matrix.update_many(labels, rows.argmax(axis=1))
        super().update_many(np.asarray(labels)[:, None] == np.arange(CLASSES), rows)


class Counts:
    """A confusion matrix of integers that are known to be small, or of text."""

    def __init__(self):
        self.cells, self.pairs = np.zeros(CLASSES * CLASSES), Counter()

    def update_many(self, actual, predicted, weights=None):
        if not isinstance(actual, pa.StringArray) and not isinstance(next(iter(actual)), str):
            cells = np.asarray(actual) * CLASSES + np.asarray(predicted)
            self.cells += np.bincount(cells, weights, CLASSES * CLASSES)
        elif isinstance(actual, list):
            self.pairs.update(zip(actual, predicted, strict=True))
        else:
            groups = pl.DataFrame({"y": actual, "p": predicted}).group_by("y", "p").len()
            self.pairs.update({(y, p): count for y, p, count in groups.rows()})

    def accuracy(self):
        right = self.cells[:: CLASSES + 1].sum() + sum(self.pairs[name, name] for name in NAMES)
        return right / (self.cells.sum() + self.pairs.total())


class Both:
    """A peer for each of two models."""

    def __init__(self, make):
        self.a, self.b = make(), make()

    def update(self, y, a, b):
        self.a.update(y, a), self.b.update(y, b)

    def update_many(self, y, a, b):
        self.a.update_many(y, a), self.b.update_many(y, b)


def auc(state):
    return state.roc_auc()


def accuracy(state):
    return state.accuracy()


def auc_gap(state):
    return state.a.roc_auc() - state.b.roc_auc()


def log_loss(state):
    return state.log_loss()


def get(metric):
    return metric.get()


def clicks(events):
    y, p = click_feed(events, rate=0.2)
    return y.astype(np.int64), p


def second_model(p):
    return p ** np.random.default_rng(1).uniform(0.7, 1.3, len(p))


def weights_for(events):
    return np.random.default_rng(2).exponential(size=events)


def tags(events):
    scores = np.random.default_rng(3).random((events, CLASSES))
    return np.random.default_rng(4).random(scores.shape) < scores, scores


def by_name(rows):
    return [dict(zip(NAMES.tolist(), row, strict=True)) for row in rows.tolist()]


def single_events():
    def case(row, variant, columns, ours, theirs, every=False, their_columns=None, peer="river"):
        events, their_events = (
            list(zip(*c, strict=True)) for c in (columns, their_columns or columns)
        )
        run = partial(fed, ours[0], "update", events, ours[1], every)
        run_peer = partial(fed, theirs[0], "update", their_events, theirs[1], every)
        return Case(
            row, variant, len(events), run, peer, run_peer, 0.02 if peer != "river" else 1e-3
        )

    (y, p), w = clicks(FEW), weights_for(FEW)
    actual, predicted = decisions(FEW, CLASSES)
    scores = (sm.BinaryMetrics, auc), (RiverScores, auc)
    hard = river.ConfusionMatrix, lambda m: m.total_true_positives / m.total_weight
    median = (
        (sm.ScoreHistogram, lambda h: h.quantile(0.5)),
        (datasketches.kll_doubles_sketch, lambda sketch: sketch.get_quantile(0.5)),
    )
    for held, hold in SCALARS.items():
        ys, ps, ws, flags = map(hold, (y, p, w, (p > 0.3).astype(int)))
        yield case("BinaryMetrics.update", held, (ys, ps), *scores)
        yield case("BinaryMetrics.update", f"{held}, float32", (ys, hold(p.astype("f4"))), *scores)
        yield case("BinaryMetrics.update, weighted", held, (ys, ps, ws), *scores)
        row = "ScoreHistogram.update"
        yield case(row, held, ([None] * FEW, ps), *median, False, (ps,), "KLL")
        both = (sm.Comparison, auc_gap), (partial(Both, RiverScores), auc_gap)
        yield case("Comparison.update", held, (ys, ps, hold(second_model(p))), *both)
        yield case(
            "BinaryDecisions.update", held, (ys, flags), (sm.BinaryDecisions, accuracy), hard
        )
        logged = list(zip(ys, ps, [1.0] * FEW, flags, strict=True))

        def feed_logged(make, events=logged):
            state = make()
            for y, p, _, flag in events:
                state.update(y, p, y_pred=flag)
            return state.roc_auc()

        sides = partial(feed_logged, sm.LoggedDecisions), "river", partial(feed_logged, RiverScores)
        yield Case("LoggedDecisions.update", held, FEW, *sides)
        matrix, pairs = (sm.ConfusionMatrix, accuracy), (hold(actual), hold(predicted))
        yield case("ConfusionMatrix.update", held, pairs, matrix, hard)
        yield case("ConfusionMatrix.update, weighted", held, (*pairs, ws), matrix, hard)
    ys, ps, ws = y.tolist(), p.tolist(), w.tolist()

    def reverted(make):
        state = fed(make, "update", zip(ys, ps, strict=True), lambda state: state)
        return fed(lambda: state, "revert", zip(ys[::2], ps[::2], strict=True), log_loss)

    sides = partial(reverted, sm.BinaryMetrics), "river", partial(reverted, RiverScores)
    yield Case("BinaryMetrics.update, then revert of half", "", FEW, *sides)
    labels, rows = generated(FEW, CLASSES)
    labels, dicts = NAMES[labels].tolist(), by_name(rows)
    classes = (partial(sm.MulticlassMetrics, NAMES), log_loss), (RiverClasses, log_loss)
    for variant, given in (("dicts", dicts), ("lists", rows.tolist()), ("NumPy rows", list(rows))):
        yield case(
            "MulticlassMetrics.update", variant, (labels, given), *classes, False, (labels, dicts)
        )
    yield case("MulticlassMetrics.update", "weighted", (labels, dicts, ws), *classes)
    present, rows = tags(FEW // 4)
    ours = partial(sm.MultilabelMetrics, NAMES), lambda m: m.f1("micro")
    theirs = lambda: river.multioutput.MicroAverage(river.F1()), get
    for variant, hold in (("dicts", by_name), ("lists", np.ndarray.tolist), ("NumPy rows", list)):
        flagged = by_name(present), by_name(rows >= 0.5)
        given = hold(present), hold(rows)
        yield case("MultilabelMetrics.update", variant, given, ours, theirs, False, flagged)

    row, some = "read after every event", slice(FEW // 4)
    yield case(f"BinaryMetrics, AUC {row}", "", (ys, ps), *scores, True)
    losses = (sm.BinaryMetrics, log_loss), (RiverScores, log_loss)
    yield case(f"BinaryMetrics, log loss {row}", "", (ys, ps), *losses, True)
    yield case(f"BinaryMetrics, log loss {row}", "weighted", (ys, ps, ws), *losses, True)
    pairs = NAMES[actual[some]].tolist(), NAMES[predicted[some]].tolist()
    for name, peer in (("accuracy", river.Accuracy), ("f1", river.MacroF1)):
        ours = sm.ConfusionMatrix, getattr(sm.ConfusionMatrix, name)
        yield case(f"ConfusionMatrix, {name} {row}", "", pairs, ours, (peer, get), True)
    yield case(f"MulticlassMetrics, log loss {row}", "", (labels, dicts), *classes, True)


def batches(size):
    events = min(HUGE, 500 * size)

    def case(row, variant, columns, ours, theirs, read, peer="NumPy", hold=np.asarray):
        count = len(columns[0])
        calls = [[hold(c[at : at + size]) for c in columns] for at in range(0, count, size)]
        runs = [partial(fed, make, "update_many", calls, read) for make in (ours, theirs)]
        row = row.replace(",", f", batches of {size}," if size == TINY else ", one huge batch,", 1)
        return Case(row, variant, count, runs[0], peer, runs[1])

    (y, p), w = clicks(events), weights_for(events)
    actual, predicted = decisions(events, CLASSES)
    spam, order = np.where(y, "spam", "ham"), p.argsort()
    scores, matrix = (sm.BinaryMetrics, NumPyScores, auc), (sm.ConfusionMatrix, Counts, accuracy)
    named = partial(sm.BinaryMetrics, pos_label="spam"), partial(NumPyScores, "spam"), auc
    for held, hold in HOLDERS.items():
        some = slice(events // 8 if held == "lists" and size > TINY else None)
        yield case("BinaryMetrics, any container", held, (y[some], p[some]), *scores, hold=hold)
        pairs = actual[some], predicted[some]
        yield case("ConfusionMatrix, integers", held, pairs, *matrix, hold=hold)
        some = slice(events // 4 if size > TINY else None)
        yield case("BinaryMetrics, text labels", held, (spam[some], p[some]), *named, hold=hold)
        pairs = NAMES[actual[some]], NAMES[predicted[some]]
        peer = "Counter" if held == "lists" else "Polars"
        yield case("ConfusionMatrix, text", held, pairs, *matrix, peer, hold)
    shapes = {
        "float32": (y, p.astype("f4")),
        "weighted": (y, p, w),
        "sorted": (y[order], p[order]),
        "constant": (y, np.full(events, 0.2)),
        "all distinct and even": (y, np.random.default_rng(5).random(events)),
        "strided": (np.repeat(y, 2)[::2], np.repeat(p, 2)[::2]),
    }
    for shape, columns in shapes.items():
        yield case("BinaryMetrics, any shape", shape, columns, *scores)
    logits = (partial(make, score_type="logit") for make in scores[:2])
    yield case("BinaryMetrics, any shape", "logits", (y, logit(p)), *logits, auc)
    yield case("BinaryMetrics, any shape", "ScoreHistogram", (y, p), sm.ScoreHistogram, *scores[1:])
    yield case("ConfusionMatrix, integers", "weighted", (actual, predicted, w), *matrix)
    flags = y, (p > 0.3).astype(int)
    yield case(
        "ConfusionMatrix, integers", "BinaryDecisions", flags, sm.BinaryDecisions, *matrix[1:]
    )
    both = sm.Comparison, partial(Both, NumPyScores), auc_gap
    yield case("Comparison, two scores", "", (y, p, second_model(p)), *both)
    events = min(events, HUGE // CLASSES)
    labels, rows = generated(events, CLASSES)
    classes = sm.MulticlassMetrics, NumPyClasses, auc
    for variant, given in (("float32", rows), ("by column", np.asfortranarray(rows, "f8"))):
        yield case("MulticlassMetrics, 10 classes", variant, (labels, given), *classes)
    multilabel = partial(sm.MultilabelMetrics, NAMES), partial(NumPyScores, columns=CLASSES), auc
    yield case("MultilabelMetrics, 10 labels", "", tags(events), *multilabel)


def subjects(events):
    """Each accumulator, and the columns that fill it."""
    y, p = clicks(events)
    return {
        "BinaryMetrics": (sm.BinaryMetrics, y, p),
        "ScoreHistogram": (sm.ScoreHistogram, y, p),
        "Comparison": (sm.Comparison, y, p, second_model(p)),
        "BinaryDecisions": (sm.BinaryDecisions, y, p > 0.3),
        "ConfusionMatrix": (sm.ConfusionMatrix, *decisions(events, CLASSES)),
        "MulticlassMetrics": (sm.MulticlassMetrics, *generated(events, CLASSES)),
        "MultilabelMetrics": (partial(sm.MultilabelMetrics, NAMES), *tags(events)),
    }


def torch_twin(name, y, *predictions):
    """torcheval's states of the same events."""
    bins = 16384
    make = {
        "BinaryDecisions": torcheval.BinaryConfusionMatrix,
        "ConfusionMatrix": partial(torcheval.MulticlassConfusionMatrix, CLASSES),
        "MulticlassMetrics": partial(
            torcheval.MulticlassBinnedPrecisionRecallCurve,
            num_classes=CLASSES, threshold=bins, optimization="memory",
        ),
        "MultilabelMetrics": partial(
            torcheval.MultilabelBinnedPrecisionRecallCurve,
            num_labels=CLASSES, threshold=bins, optimization="memory",
        ),
    }.get(name, partial(torcheval.BinaryBinnedPrecisionRecallCurve, threshold=bins))  # fmt: skip
    return [make().update(torch.tensor(p), torch.tensor(y).long()) for p in predictions]


def scikit_report(y, *predictions):
    for p in predictions:
        is_scores = p.dtype.kind == "f"
        flagged = p.argmax(axis=1) if p.ndim > y.ndim else p >= 0.5 if is_scores else p
        sk.classification_report(y, flagged, zero_division=0)
        if is_scores:
            sk.roc_auc_score(y, p, multi_class="ovr")
    return len(y)


def whole_states(events):
    for name, (make, *columns) in subjects(events).items():
        yield from operations(name, filled(make, *columns), columns)


def operations(name, state, columns):
    twins, events = torch_twin(name, *columns), len(columns[0])

    def case(row, ours, peer, theirs):
        return Case(row, f"{name}, {events:,} events", 1, ours, peer, theirs)

    def their_sum():
        return [copy.deepcopy(twin).merge_state([twin]) for twin in twins] and 2 * events

    def their_bytes():
        return pickle.loads(pickle.dumps(twins)) and events

    yield case("a + b", lambda: (state + state).count, "torcheval", their_sum)
    row = "to_bytes and from_bytes"
    yield case(row, lambda: sm.from_bytes(state.to_bytes()).count, "torcheval", their_bytes)
    theirs = partial(scikit_report, *columns)
    for form, show in {
        "a dict": sm.Report.to_dict,
        "text": str,
        "a page": sm.Report.to_html,
    }.items():
        ours = partial(lambda show: show(state.report()) and state.count, show)
        yield case(f"report as {form}", ours, "scikit-learn", theirs)
    if name == "BinaryMetrics":  # both give the precision of flagging every event
        curves = state.precision_recall_curve, twins[0].compute
        ours, theirs = (partial(lambda curve: float(curve()[0][0]), curve) for curve in curves)
        yield case("precision_recall_curve", ours, "torcheval", theirs)


def growth():
    """Filling each accumulator and reporting on it, with ten times the events."""
    sizes, factors = (subjects(HUGE // 20), subjects(HUGE // 2)), {}
    for name in sizes[0]:
        runs = {n: lambda job=size[name]: filled(*job).report() for n, size in enumerate(sizes)}
        seconds, reports = race(runs, rounds=2)
        assert reports[1].state.count == 10 * reports[0].state.count
        factors[name] = seconds[1] / seconds[0]
    worst = max(factors, key=factors.get)
    measured = (
        f"**{factors[worst]:.1f}x** the time ({worst}; the least is {min(factors.values()):.1f}x)"
    )
    return Row("ten times the events", measured, "at most 12x", factors[worst] <= 12)


def ranked(word=""):
    """The row and the result of each case whose name holds the word, worst first."""
    results = []
    groups = single_events(), batches(TINY), batches(HUGE), whole_states(100), whole_states(FEW)
    for case in chain(*groups):
        path = f"{case.row} ({case.variant})" if case.variant else case.row
        if word in path:
            gc.freeze()  # or the collection before each run would go through all the events
            seconds, values = race({"ours": case.ours, "peer": case.theirs}, rounds=2)
            assert abs(values["ours"] - values["peer"]) <= case.tolerance, (path, values)
            target = TARGETS.get(path)
            result = versus(path, case.calls, seconds["ours"], case.peer, seconds["peer"], target)
            results.append((seconds["peer"] / seconds["ours"], case.row, result))
    gc.unfreeze()
    return [result[1:] for result in sorted(results, key=lambda result: result[0])]


def run():
    worst = {}
    for row, result in ranked():
        worst.setdefault(result.path if result.target else row, result)
    yield from worst.values()
    yield growth()


if __name__ == "__main__":
    for _, result in ranked(*sys.argv[1:]):
        print(result)
