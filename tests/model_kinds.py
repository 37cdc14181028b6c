"""Every kind of model, with events from one that is healthy or has gone wrong."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

import streammetrics as sm
from examples.regression import RegressionMetrics

CLASSES = ["a", "b", "c"]


class Kind(NamedTuple):
    """`events(rng, n, is_faulty)` gives the keyword arguments of `update_many`.

    `defaults` are the titles of its own default rules. `rule` finds the fault, if they do not.
    """

    cls: type
    events: Callable
    defaults: tuple[str, ...]
    rule: str | None = None
    settings: dict = {}  # noqa: RUF012

    def new(self):
        return self.cls(**self.settings)

    def counted(self, rng, n, is_faulty=False):
        state = self.new()
        state.update_many(**self.events(rng, n, is_faulty))
        return state


def scored(rng, n, is_faulty):
    scores = expit(rng.normal(-1, 1.5, n)).round(2).clip(0.01, 0.99)
    labels = (rng.random(n) < scores).astype(int)
    return {"y_true": labels, "y_score": rng.permutation(scores) if is_faulty else scores}


def logged(rng, n, is_faulty):
    events = scored(rng, n, is_faulty)
    return events | {"y_pred": (events["y_score"] + rng.normal(0, 0.1, n) > 0.5).astype(int)}


def two_decisions(rng, n, is_faulty):
    return {name: x for name, x in logged(rng, n, is_faulty).items() if name != "y_score"}


def two_models(rng, n, is_faulty):
    labels, scores = scored(rng, n, False).values()
    blurred = (scores + rng.normal(0, 0.05, n)).round(2).clip(0.01, 0.99)
    first = rng.permutation(scores) if is_faulty else scores
    return {"y_true": labels, "score_a": first, "score_b": blurred}


def grouped(rng, n, is_faulty):
    return scored(rng, n, is_faulty) | {"group": rng.integers(20, size=n)}


def class_scores(rng, n, is_faulty):
    scores = softmax(rng.integers(4, size=(n, 3)), axis=1)
    actual = (rng.random((n, 1)) > scores.cumsum(axis=1)[:, :2]).sum(axis=1)
    labels = np.array(CLASSES)[actual]
    return {"y_true": labels, "y_score": rng.permutation(scores) if is_faulty else scores}


def decided(rng, n, is_faulty):
    labels, scores = class_scores(rng, n, is_faulty).values()
    return {"y_true": labels, "y_pred": np.array(CLASSES)[scores.argmax(axis=1)]}


def tagged(rng, n, is_faulty):
    events = scored(rng, 3 * n, is_faulty)
    return {name: column.reshape(n, 3) for name, column in events.items()}


def amounts(rng, n, is_faulty):
    actual = rng.normal(100, 20, n).round(3)
    return {"y_true": actual, "y_pred": (actual + rng.normal(0, 5 + 3 * is_faulty, n)).round(3)}


OF_SCORES = ("roc_auc worsens", "calibration_ratio worsens", "scores drift")
OF_RANKS, OF_DECISIONS = OF_SCORES[::2], ("accuracy worsens",)
BUILT_IN = {
    "binary": Kind(sm.BinaryMetrics, scored, OF_SCORES),
    "ranks": Kind(sm.BinaryMetrics, scored, OF_RANKS, settings={"score_type": "rank"}),
    "histogram": Kind(sm.ScoreHistogram, scored, OF_RANKS),
    "logged": Kind(sm.LoggedDecisions, logged, OF_SCORES),
    "decisions": Kind(sm.BinaryDecisions, two_decisions, OF_DECISIONS),
    "confusion": Kind(sm.ConfusionMatrix, decided, OF_DECISIONS),
    "multiclass": Kind(sm.MulticlassMetrics, class_scores, OF_DECISIONS, None, {"labels": CLASSES}),
    "multilabel": Kind(sm.MultilabelMetrics, tagged, (), "f1 worsens", {"labels": CLASSES}),
    "comparison": Kind(
        sm.Comparison,
        two_models,
        ("roc_auc_a worsens", "calibration_ratio worsens", "scores drift"),
        "roc_auc_difference falls 0.02",
    ),
    "grouped": Kind(sm.GroupedAUC, grouped, (), "grouped_auc worsens"),
}
SUBCLASSES = {
    f"own {name}": kind._replace(
        cls=type(f"Own{kind.cls.__name__}", (kind.cls,), {"__module__": __name__})
    )
    for name, kind in BUILT_IN.items()
    if name != "ranks"
}
globals().update({kind.cls.__name__: kind.cls for kind in SUBCLASSES.values()})  # to be imported
REGRESSION = Kind(RegressionMetrics, amounts, ("mae worsens",))
KINDS = BUILT_IN | SUBCLASSES | {"regression": REGRESSION}
