"""`MultilabelMetrics`: events that have any number of labels at once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..core.figures import PROBABILITIES, figure
from ..core.inputs import Input
from ..core.report import Report
from ..core.tally import (
    PART,
    PART_BITS,
    SQUARES,
    WEIGHT,
    keys_of,
)
from ..formulas import confusion
from ..formulas.bins import Floats
from ..formulas.classes import ClassCounts, weighted_mean
from ..formulas.intervals import Spread, share_of_events
from .binary import BinaryMetrics
from .class_figures import DECISIONS, ClassMetrics
from .class_ranking import ClassRanking
from .class_report import class_report
from .label_scores import LabelScores


class MultilabelMetrics(LabelScores, ClassMetrics, ClassRanking):
    """A binary problem for each label, and the figures of whole events.

    An event's labels are a set, a {label: 0 or 1} dict, or a row of 0s and 1s in the order of
    `labels`. Its scores come in the same forms, so hard predictions are scores of 0 and 1. The
    other settings are as in `BinaryMetrics`. `average="samples"` averages over the events.

    >>> m = MultilabelMetrics(["news", "sport"])
    >>> m.update({"news"}, {"news": 0.9, "sport": 0.7})
    >>> m.update_many([[1, 1]], [[0.8, 0.6]])
    >>> m.hamming_loss(), m.subset_accuracy(), m.precision(average="samples")
    (0.25, 0.5, 0.75)
    """

    inputs = (Input("y_true", "label", "row"), Input("y_score", "score", "row"))
    headline = ("roc_auc", "average_precision", "log_loss", "f1")
    breakdown = ("log_loss", "roc_auc", "f1", "average_precision")
    losses = ("log_loss",)

    AVERAGES = ("micro", "macro", "weighted", "samples")

    def class_counts(self) -> ClassCounts:
        """A snapshot of each label's confusion counts."""
        with self._lock:
            self._flush()
            counts = np.array([part._counts() for part in self._parts]).T
        tn, fp, fn, tp = counts
        return ClassCounts(self.labels, tn, fp, fn, tp, np.ones(len(tn), bool))

    def _event_counts(self) -> tuple[tuple[Floats, ...], Floats]:
        """tn, fp, fn and tp over the labels of each kind of event, and that kind's weight."""
        with self._lock:
            self._flush()
            rows = self._outcomes.rows()
        rows = rows[keys_of(rows).argsort()]
        fp, fn, tp = (1.0 * (keys_of(rows) >> part * PART_BITS & PART) for part in (2, 1, 0))
        return (len(self._parts) - fp - fn - tp, fp, fn, tp), rows[:, WEIGHT]

    def _averaged(
        self, formula: Callable[..., Any], average: str | None, pos_label: Hashable
    ) -> Any:
        if average != "samples":
            return super()._averaged(formula, average, pos_label)
        counts, weights = self._event_counts()
        return weighted_mean(formula(*counts), weights)

    @figure("Subset accuracy", DECISIONS)
    def subset_accuracy(self) -> float:
        """The share of events with every label right."""
        return self._averaged(lambda tn, fp, fn, tp: 1.0 * (fp + fn == 0), "samples", None)

    @figure("Hamming loss", DECISIONS, "lower")
    def hamming_loss(self) -> float:
        """The share of all decisions that are wrong."""
        return confusion.error_rate(*self.class_counts().pooled)

    @figure("Log loss", PROBABILITIES, "lower")
    def log_loss(self) -> float:
        """The mean of the labels' binary log losses."""
        with self._lock:
            self._flush()
            return confusion.mean_of_defined(part.log_loss() for part in self._parts)

    @figure("Brier score", PROBABILITIES, "lower")
    def brier_score(self) -> float:
        """The mean of the labels' Brier scores."""
        with self._lock:
            self._flush()
            return confusion.mean_of_defined(part.brier_score() for part in self._parts)

    def one_vs_rest(self, label: Hashable) -> BinaryMetrics:
        """A copy of one label's binary problem, with every binary figure and curve."""
        with self._lock:
            self._flush()
            return self._parts[self._classes.code(label)].copy()

    def class_histograms(self) -> dict[Hashable, BinaryMetrics]:
        with self._lock:
            return {label: self.one_vs_rest(label) for label in self.labels}

    def spreads(self) -> dict[str, Spread]:
        with self._lock:
            count, rows = self.count, self._outcomes.rows()
        is_right = keys_of(rows) <= PART  # no label is false or missed
        right, wrong = rows[is_right].sum(axis=0), rows[~is_right].sum(axis=0)
        sums = right[WEIGHT], wrong[WEIGHT], right[SQUARES], wrong[SQUARES]
        return {"subset_accuracy": share_of_events(*sums, count)}

    def approximations(self) -> dict[str, Any]:
        return {"roc_auc_bounds": self.roc_auc_bounds()}

    def report(self) -> Report:
        return class_report(self.copy(), "Multilabel classification", "Label")
