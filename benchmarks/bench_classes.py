"""Confusion matrices and multiclass figures, against river, torchmetrics, torcheval, scikit-learn.

The events are generated: softmax scores of normal logits, with labels drawn from them. Every timing
includes the checks on our side and reading the result. torchmetrics runs with its validation off.
torcheval takes the faster of its two strategies, at its default of 100 thresholds a class.
"""

import numpy as np
import pandas as pd
import polars as pl

import streammetrics as sm

from .harness import race, versus


def generated(events, classes):
    rng = np.random.default_rng(0)
    scores = np.exp(3 * rng.standard_normal((events, classes), np.float32))
    scores /= scores.sum(axis=1, keepdims=True)
    actual = (scores.cumsum(axis=1)[:, :-1] < rng.random((events, 1))).sum(axis=1)
    return actual, scores


def decisions(events, classes):
    rng = np.random.default_rng(0)
    actual = rng.integers(0, classes, events)
    return actual, np.where(rng.random(events) < 0.8, actual, rng.integers(0, classes, events))


def our_matrix(actual, predicted):
    m = sm.ConfusionMatrix()
    m.update_many(actual, predicted)
    return m.confusion_matrix()


def single_events(classes, events=300_000):
    from river import metrics

    names = [f"class {code}" for code in range(classes)]
    actual, scores = generated(events, classes)
    labels = [names[code] for code in actual]
    tops = [names[code] for code in scores.argmax(axis=1)]
    rows = [dict(zip(names, row, strict=True)) for row in scores.tolist()]

    def hard(m):
        for label, top in zip(labels, tops, strict=True):
            m.update(label, top)
        return m

    seconds, results = race(
        {
            "ours": lambda: np.trace(hard(sm.ConfusionMatrix()).confusion_matrix()),
            "river": lambda: hard(metrics.ConfusionMatrix()).total_true_positives,
        }
    )
    assert results["ours"] == results["river"]
    path = f"one event, {classes} classes"
    yield versus(f"{path}: matrix", events, seconds["ours"], "river", seconds["river"], 3)

    def ours():
        m = sm.MulticlassMetrics()
        for label, row in zip(labels, rows, strict=True):
            m.update(label, row)
        return m.accuracy(), m.log_loss(), m.roc_auc()

    def theirs():
        matrix, loss = metrics.ConfusionMatrix(), metrics.CrossEntropy()
        for label, row in zip(labels, rows, strict=True):
            matrix.update(label, max(row, key=row.get))
            loss.update(label, row)
        return matrix.total_true_positives / events, loss.get()

    seconds, results = race({"ours": ours, "river": theirs}, rounds=4)
    assert np.allclose(results["ours"][:2], results["river"])
    path = f"{path}: matrix, log loss and (ours only) AUC"
    yield versus(path, events, seconds["ours"], "river", seconds["river"], 3)


def integer_labels(classes, events=10_000_000):
    import torch
    from torchmetrics.classification import MulticlassConfusionMatrix

    actual, predicted = decisions(events, classes)

    def theirs():
        m = MulticlassConfusionMatrix(classes, validate_args=False)
        m.update(torch.from_numpy(predicted), torch.from_numpy(actual))
        return m.compute().numpy()

    seconds, results = race({"ours": lambda: our_matrix(actual, predicted), "peer": theirs})
    assert np.array_equal(results["ours"], results["peer"])
    path = f"matrix of integer labels, {classes:,} classes"
    return versus(path, events, seconds["ours"], "torchmetrics", seconds["peer"], 2)


def string_labels(container, hold, events=300_000):
    from sklearn.metrics import confusion_matrix

    names = np.array([f"class {code}" for code in range(20)])
    columns = [hold(names[codes]) for codes in decisions(events, len(names))]
    seconds, results = race(
        {"ours": lambda: our_matrix(*columns), "peer": lambda: confusion_matrix(*columns)}, rounds=2
    )
    assert np.array_equal(results["ours"], results["peer"])
    path = f"matrix of string labels, {container}"
    return versus(path, events, seconds["ours"], "scikit-learn", seconds["peer"], 10)


def class_scores(events=1_000_000, classes=20):
    import torch
    from torcheval.metrics import MulticlassBinnedPrecisionRecallCurve

    actual, scores = generated(events, classes)

    def ours():
        m = sm.MulticlassMetrics()
        m.update_many(actual, scores)
        return [m.precision_recall_curve(label) for label in m.labels]

    def theirs():
        m = MulticlassBinnedPrecisionRecallCurve(num_classes=classes, optimization="memory")
        m.update(torch.from_numpy(scores), torch.from_numpy(actual))
        return m.compute()

    seconds, results = race({"ours": ours, "peer": theirs}, rounds=3)
    _, recalls, thresholds = results["peer"]
    for (_, recall, cuts), wanted in zip(results["ours"], recalls, strict=True):
        assert np.allclose(np.interp(thresholds, cuts, recall[:-1]), wanted[:-1], atol=0.01)
    path = f"{classes} classes with scores"
    return versus(path, events, seconds["ours"], "torcheval", seconds["peer"], 4)


def run():
    yield from single_events(3)
    yield from single_events(10)
    yield integer_labels(10)
    yield integer_labels(1000)
    yield string_labels("NumPy", np.asarray)
    yield string_labels("list", np.ndarray.tolist)
    yield string_labels("pandas", pd.Series)
    yield string_labels("Polars", pl.Series)
    yield class_scores()
