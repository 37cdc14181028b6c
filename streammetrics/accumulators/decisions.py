"""What every classifier that picks one class shares: the confusion matrix and its figures."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.checks import as_weight, check_choice, check_missing_policy, missing_error
from ..core.classes import MAX_CLASSES, Classes
from ..core.codec import saved_count
from ..core.errors import InputError, MergeError, uncounted_error
from ..core.figures import figure
from ..core.layout import Ints
from ..core.pairs import PairTally, recoded
from ..core.report import Matrix, Report
from ..core.tally import SQUARES, WEIGHT, packed_rows, unpacked_rows
from ..formulas import confusion
from ..formulas.bins import Floats
from ..formulas.classes import ClassCounts
from ..formulas.intervals import Spread, share_of_events
from .class_figures import DECISIONS, ClassMetrics
from .class_report import class_report

_NORMALIZED_AXES = {"true": 1, "pred": 0, "all": None}


class Decisions(Accumulator, ClassMetrics):
    """The classes that have been met, and a tally of (actual, predicted) pairs."""

    headline = (
        "roc_auc",
        "average_precision",
        "log_loss",
        "f1",
        "accuracy",
        "balanced_accuracy",
        "mcc",
    )
    breakdown = ("log_loss", "roc_auc", "accuracy", "f1", "error_rate", "balanced_accuracy")
    losses = ("log_loss", "error_rate")
    default_rules = ("accuracy worsens 0.02",)

    _shows_unmet = False  # so a class that was not declared goes with its last event

    def __init__(
        self, labels: Iterable[Hashable] | None, missing: str, most: int = MAX_CLASSES
    ) -> None:
        super().__init__()
        self._classes = Classes(labels, most)
        self._missing = check_missing_policy(missing)
        self._cells = PairTally()
        self._skipped = 0

    @abstractmethod
    def _flush(self) -> None:
        """Count the single events that wait. The caller holds the lock."""

    @property
    def settings(self) -> dict[str, Any]:
        return {"labels": self._classes.declared, "missing": self._missing}

    @property
    def count(self) -> int:
        with self._lock:
            self._flush()
            return self._cells.count

    @property
    def skipped(self) -> int:
        return self._skipped

    @property
    def is_weighted(self) -> bool:
        """True once any event has come with a weight."""
        with self._lock:
            self._flush()
            return self._cells.is_weighted

    @property
    def total_weight(self) -> float:
        """The sum of the events' weights, which is `count` if none were given."""
        return float(self.support().sum())

    @property
    def labels(self) -> list[Any]:
        """The classes, in the order of every matrix and array: as declared, or else sorted."""
        return self.class_counts().labels

    @property
    def label_space(self) -> list[Hashable]:
        return [] if self._classes.is_declared else list(self._classes.names)

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        labels = list(labels)
        with self._lock:
            try:
                self._classes.check(y_true=labels)
            except InputError as error:
                raise error.at(labels.index(error.value)) from None
            self._admit_all(labels)

    def _places(self, labels: list[Any]) -> Ints:
        """Each code's place among the labels."""
        place = np.zeros(len(self._classes.names), np.int64)
        place[self._admit_all(labels)] = np.arange(len(labels))
        return place

    def _labelled_rows(self) -> tuple[list[Any], Floats]:
        """The labels, and the tally's rows in terms of places among them."""
        place = self._places(labels := self.labels)
        return labels, recoded(self._cells.rows(), place, place)

    def class_counts(self, squared: bool = False) -> ClassCounts:
        """Each class's counts against the rest. `squared` sums squared weights, for intervals."""
        with self._lock:
            self._flush()
            order, names = self._classes.order(), self._classes.names
            lines = self._cells.one_vs_rest(order, SQUARES if squared else WEIGHT)
        if self._classes.is_declared:
            lines[4] = 1.0
        elif not self._shows_unmet and np.count_nonzero(lines[4]) < len(order):
            lines, order = lines[:, lines[4] > 0], order[lines[4] > 0]
        return ClassCounts([names[code] for code in order.tolist()], *lines)

    def _agreement(self, field: int = WEIGHT) -> tuple[float, float]:
        """The sums of the wrong decisions, and of the right ones."""
        with self._lock:
            self._flush()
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
            place = self._places(labels := self.labels)
            matrix = self._cells.matrix(place, len(labels), SQUARES if squared else WEIGHT)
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

    def _skips(self, **is_absent: bool) -> bool:
        """Whether to skip one event, which is refused instead if that is the policy."""
        field = next((field for field in is_absent if is_absent[field]), None)
        if field is not None and self._missing == "error":
            raise missing_error(field, None)
        return field is not None

    def _unskip(self, event: tuple[Any, ...]) -> None:
        if not self._skipped:
            raise uncounted_error(event)
        self._skipped -= 1

    def scale(self, factor: float) -> None:
        with self._lock:
            self._flush()
            self._cells.scale(as_weight(factor))

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        try:
            self._classes.check(label=other.labels)
        except InputError as error:
            raise MergeError(error.message_at("A class of the other state")) from None

    def _admit_all(self, labels: list[Any]) -> Ints:
        return np.array([self._classes.admit(label) for label in labels], np.int64)

    def _merge(self, other: Self) -> None:
        labels, rows = other._labelled_rows()
        own = self._admit_all(labels)
        self._cells.add_rows(recoded(rows, own, own), other._cells.is_weighted)
        self._skipped += other._skipped

    def _dump(self) -> dict[str, Any]:
        labels, rows = self._labelled_rows()
        cells = packed_rows(rows, self._cells.is_weighted)
        return {"classes": labels, "cells": cells, "skipped": self._skipped}

    def _restore(self, fields: dict[str, Any]) -> None:
        if self._classes.declared not in (None, fields["classes"]):
            raise ValueError("its classes are not its labels")
        self._classes.check(label=fields["classes"])
        own = self._admit_all(fields["classes"])
        rows, is_weighted = unpacked_rows(fields["cells"])
        self._cells.add_rows(recoded(rows, own, own), is_weighted)
        self._skipped = saved_count(fields["skipped"])
