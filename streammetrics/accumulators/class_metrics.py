"""The metrics that are found for each class or label, and then averaged."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.checks import as_weight, check_beta, check_choice
from ..core.errors import InputError
from ..core.figures import figure
from ..formulas import confusion
from ..formulas.classes import ClassCounts, averaged
from .class_report import DECISIONS, report_rows, report_text


class ClassMetrics(Accumulator):
    """The metrics at a threshold or of decisions, for each class or averaged.

    `average` is "macro", "micro", "weighted", or None for an array in the order of `labels`.

    With "binary", the metric is that of `pos_label` against the rest.
    """

    AVERAGES: ClassVar[tuple[str, ...]] = ("micro", "macro", "weighted")

    @abstractmethod
    def class_counts(self) -> ClassCounts:
        """A snapshot of each class's counts against the rest."""

    @property
    @abstractmethod
    def is_weighted(self) -> bool:
        """True once any event has come with a weight."""

    def _check_event(self, sample_weight: Any, **event: Any) -> Batch:
        """`check`, for one event."""
        weights = None if (weight := as_weight(sample_weight)) == 1.0 else [weight]
        try:
            return self.check(
                **{name: [each] for name, each in event.items()}, sample_weight=weights
            )
        except InputError as error:
            raise error.at(None) from None

    def _average(
        self, formula: Callable[..., Any], average: str | None, pos_label: Hashable
    ) -> Any:
        check_choice("average", average, (*self.AVERAGES, "binary", None))
        classes = self.class_counts()
        if average is None:
            return formula(*classes.counts)
        if average != "binary":
            return averaged(formula, classes, average)
        if pos_label in classes.labels:
            return float(formula(*classes.counts)[classes.labels.index(pos_label)])
        if len(classes.labels) > 1:
            check_choice("pos_label", pos_label, classes.labels[:20])
        return formula(float(classes.support.sum()), 0.0, 0.0, 0.0)  # it may be still to come

    @figure("Macro precision", DECISIONS)
    def precision(self, average: str | None = "macro", *, pos_label: Hashable = 1) -> Any:
        """The share of a class's predictions that are right, averaged or for each class."""
        return self._average(confusion.precision, average, pos_label)

    @figure("Macro recall", DECISIONS)
    def recall(self, average: str | None = "macro", *, pos_label: Hashable = 1) -> Any:
        """The share of a class's events that are found, averaged or for each class."""
        return self._average(confusion.recall, average, pos_label)

    @figure("Macro F1", DECISIONS, heading="F1")
    def f1(self, average: str | None = "macro", *, pos_label: Hashable = 1) -> Any:
        """The harmonic mean of precision and recall, averaged or for each class."""
        return self._average(confusion.fbeta, average, pos_label)

    def fbeta(self, beta: float, average: str | None = "macro", *, pos_label: Hashable = 1) -> Any:
        """The F score in which recall matters `beta` times as much as precision."""
        formula = functools.partial(confusion.fbeta, beta=check_beta(beta))
        return self._average(formula, average, pos_label)

    @figure("Macro Jaccard", DECISIONS)
    def jaccard(self, average: str | None = "macro", *, pos_label: Hashable = 1) -> Any:
        """A class's hits over its hits, misses and false alarms, averaged or for each class."""
        return self._average(confusion.jaccard, average, pos_label)

    def specificity(self, average: str | None = "macro", *, pos_label: Hashable = 1) -> Any:
        """The share of other events that are not taken for a class, averaged or for each class."""
        return self._average(confusion.specificity, average, pos_label)

    def support(self) -> np.ndarray:
        """The weight of each class's events."""
        return self.class_counts().support

    def multilabel_confusion_matrix(self) -> np.ndarray:
        """The counts [[tn, fp], [fn, tp]] of each class against the rest."""
        return np.stack(self.class_counts().counts, axis=1).reshape(-1, 2, 2)

    def classification_report(
        self, *, target_names: Any = None, digits: int = 2, output_dict: bool = False
    ) -> Any:
        """scikit-learn's report, as text or a dict. As there, an undefined metric shows as 0.

        `target_names` is a list in the order of `labels`, or a mapping from label to name.
        """
        check_choice("digits", digits, range(17))
        state = self.copy()
        classes, averages = report_rows(state, target_names)
        if output_dict:
            if "accuracy" in averages:
                return classes | averages | {"accuracy": averages["accuracy"]["f1-score"]}
            return classes | averages
        return report_text(classes, averages, int(digits), state.is_weighted)
