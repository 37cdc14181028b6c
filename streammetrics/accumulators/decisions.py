"""What every classifier that picks one class shares: the confusion matrix and its metrics."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from ..core.checks import check_choice
from ..core.classes import Classes
from ..core.figures import figure
from ..core.pairs import PairTally
from ..core.report import Matrix, Report
from ..core.summary import SubState
from ..core.tally import SQUARES, WEIGHT, SkipCount
from ..formulas import confusion
from ..formulas.classes import ClassCounts
from ..formulas.intervals import Spread, share_of_events
from .class_metrics import DECISIONS, ClassMetrics
from .class_report import class_report

_NORMALIZED_AXES = {"true": 1, "pred": 0, "all": None}


class DecisionMetrics(ClassMetrics):
    """The classes that have been seen, and a tally of (actual, predicted) pairs."""

    default_rules = ("accuracy worsens 0.02",)

    _cells = SubState[PairTally]()
    _skipped = SubState[SkipCount]()

    def __init__(self, classes: Classes, has_scores: bool, **settings: Any) -> None:
        super().__init__(labels=classes.declared, **settings)
        self._classes = classes
        self._cells = PairTally(classes, keeps_unused=has_scores)  # a class may have only scores
        self._skipped = SkipCount()

    @property
    def skipped(self) -> int:
        return self._skipped.count

    @property
    def is_weighted(self) -> bool:
        """True once any event has come with a weight."""
        return self._cells.is_weighted

    @property
    def total_weight(self) -> float:
        """The sum of the events' weights, which is `count` if none were given."""
        return float(self.support().sum())

    @property
    def labels(self) -> list[Any]:
        """The classes, in the order of every matrix and array: as declared, or else sorted."""
        return self.class_counts().labels

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        with self._lock:
            self._cells.admit_labels(labels)

    def class_counts(self, squared: bool = False) -> ClassCounts:
        """Each class's counts against the rest. `squared` sums squared weights, for intervals."""
        with self._lock:
            return self._cells.class_counts(SQUARES if squared else WEIGHT)

    def _agreement(self, field: int = WEIGHT) -> tuple[float, float]:
        """The sums of the wrong decisions, and of the right ones."""
        with self._lock:
            return self._cells.agreement(field)

    def confusion_matrix(
        self, normalize: str | None = None, *, squared: bool = False
    ) -> np.ndarray:
        """Actual classes down and predicted classes across, in the order of `labels`.

        Whole numbers, or sums of weights once any were given; `squared` sums their squares.
        `normalize` divides by the sums of rows ("true"), of columns ("pred") or of "all".
        """
        check_choice("normalize", normalize, (*_NORMALIZED_AXES, None))
        with self._lock:
            matrix = self._cells.matrix(SQUARES if squared else WEIGHT)
        if normalize is None:
            return matrix
        sums = matrix.sum(axis=_NORMALIZED_AXES[normalize], keepdims=True)
        return matrix / np.where(sums, sums, 1)

    @figure("Accuracy", DECISIONS)
    def accuracy(self) -> float:
        """The share of events that are classed rightly."""
        wrong, right = self._agreement()
        return confusion.accuracy(0.0, 0.0, wrong, right)

    @figure("Error rate", DECISIONS, "lower")
    def error_rate(self) -> float:
        """The share of events that are classed wrongly."""
        wrong, right = self._agreement()
        return confusion.error_rate(0.0, 0.0, wrong, right)

    @figure("Balanced accuracy", DECISIONS)
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that are present."""
        return confusion.mean_of_defined(self.recall(None).tolist())

    @figure("MCC", DECISIONS)
    def mcc(self) -> float:
        """Matthews' correlation coefficient."""
        return confusion.mcc(*self.class_counts().counts)

    @figure("Cohen's kappa", DECISIONS)
    def kappa(self) -> float:
        """Cohen's kappa: the agreement with the labels beyond chance."""
        return confusion.kappa(*self.class_counts().counts)

    def geometric_mean(self) -> float:
        """The geometric mean of the recalls of the classes that are present."""
        recalls = self.recall(None)
        recalls = recalls[~np.isnan(recalls)]
        return confusion.geometric_mean(recalls.tolist()) if len(recalls) else np.nan

    def absent_classes(self) -> list[Any]:
        """The classes that no event belongs to, which some averages leave out."""
        classes = self.class_counts()
        return [classes.labels[place] for place in np.flatnonzero(classes.support == 0)]

    def base_rates(self) -> list[float]:
        support = self.support()
        return (support / (support.sum() or 1.0)).tolist()

    def spreads(self) -> dict[str, Spread]:
        (wrong, right), (wrong_squares, right_squares), count = self._at_one_moment(
            lambda state: (state._agreement(), state._agreement(SQUARES), state.count)
        )
        return {
            "accuracy": share_of_events(right, wrong, right_squares, wrong_squares, count),
            "error_rate": share_of_events(wrong, right, wrong_squares, right_squares, count),
        }

    def report(self) -> Report:
        state = self.copy()
        report = class_report(state, "Classification")
        report.matrix = Matrix(state.labels, state.confusion_matrix())
        return report

    def _dump(self) -> dict[str, Any]:
        fields = super()._dump()
        return fields.pop("cells") | fields  # the format has "classes" beside "cells"

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields | {"cells": fields})
