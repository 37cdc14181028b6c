"""Metrics of hard predictions. Each keeps a `streammetrics.ConfusionMatrix`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from itertools import starmap
from typing import Any, ClassVar

import numpy as np
from river.metrics.base import BinaryMetric, MultiClassMetric

from ...accumulators import confusion as matrices
from ...core.checks import check_beta
from ...core.errors import StreamMetricsError
from ...core.report import Matrix
from ...formulas import confusion
from ...formulas.classes import weighted_mean
from ...render.terminal import matrix_text
from .base import StateMetric
from .live_state import LiveState
from .running import RunningCounts

NO_PREDICTION = "(no prediction)"  # a model that has learnt nothing says None, which is a mistake


class LabelMetric(StateMetric):
    """A metric of hard predictions.

    Given another of these metrics as `cm`, the two share their counts: update only one.
    """

    cm: Any = None  # what a clone is given, since it starts afresh

    def __init__(self, cm: LabelMetric | None = None) -> None:
        if cm is not None and not isinstance(cm, LabelMetric):
            raise StreamMetricsError(
                f"cm is a {type(cm).__module__}.{type(cm).__name__}; it must be the "
                "ConfusionMatrix of streammetrics.integrations.river. To add a state, call merge."
            )
        live = LiveState(matrices.ConfusionMatrix(), RunningCounts) if cm is None else cm._live
        super().__init__(live)

    def update(self, y_true: Any, y_pred: Any, w: float = 1.0) -> None:
        """Count one event."""
        self._live.add(y_true, NO_PREDICTION if y_pred is None else y_pred, w)

    def revert(self, y_true: Any, y_pred: Any, w: float = 1.0) -> None:
        """Take back one event."""
        self._live.remove(y_true, NO_PREDICTION if y_pred is None else y_pred, w)


class _OfOneClass(LabelMetric, BinaryMetric):
    """`pos_val` against all the other labels."""

    _formula: Callable[..., float]

    def __init__(self, cm: LabelMetric | None = None, pos_val: Hashable = True) -> None:
        super().__init__(cm)
        self.pos_val = pos_val

    def _read(self, state: Any) -> float:
        tn, fp, fn, tp = state.of(self.pos_val)
        return self._formula(tn, fp, fn, tp)


class _OfAllClasses(LabelMetric, MultiClassMetric):
    _formula: Callable[..., Any]
    _average: ClassVar[str]

    def _read(self, state: Any) -> float:
        return state.averaged(self._formula, self._average)


class Precision(_OfOneClass):
    """The share of predictions of `pos_val` that are right."""

    _formula = staticmethod(confusion.precision)


class Recall(_OfOneClass):
    """The share of the events of `pos_val` that are found."""

    _formula = staticmethod(confusion.recall)


class Jaccard(_OfOneClass):
    """The hits of `pos_val` over its hits, misses and false alarms."""

    _formula = staticmethod(confusion.jaccard)


class MCC(_OfOneClass):
    """Matthews' correlation coefficient, of `pos_val` against the rest."""

    _formula, _fmt = staticmethod(confusion.mcc), ""


class F1(_OfOneClass):
    """The harmonic mean of precision and recall.

    >>> metric = F1()
    >>> for y_true, y_pred in [(True, True), (True, False), (False, False)]:
    ...     metric.update(y_true, y_pred)
    >>> metric, metric.state.count
    (F1: 66.67%, 3)
    """

    _formula = staticmethod(confusion.fbeta)


class FBeta(_OfOneClass):
    """The F score in which recall matters `beta` times as much as precision."""

    def __init__(
        self, beta: float, cm: LabelMetric | None = None, pos_val: Hashable = True
    ) -> None:
        super().__init__(cm, pos_val)
        self.beta = check_beta(beta)

    def _formula(self, tn: float, fp: float, fn: float, tp: float) -> float:
        return confusion.fbeta(tn, fp, fn, tp, self.beta)


class MacroPrecision(_OfAllClasses):
    """The mean of each class's precision."""

    _formula, _average = staticmethod(confusion.precision), "macro"


class MicroPrecision(MacroPrecision):
    """The precision of all the classes' counts together."""

    _average = "micro"


class WeightedPrecision(MacroPrecision):
    """The mean of each class's precision, weighted by its events."""

    _average = "weighted"


class MacroRecall(_OfAllClasses):
    """The mean of each class's recall."""

    _formula, _average = staticmethod(confusion.recall), "macro"


class MicroRecall(MacroRecall):
    """The recall of all the classes' counts together."""

    _average = "micro"


class WeightedRecall(MacroRecall):
    """The mean of each class's recall, weighted by its events."""

    _average = "weighted"


class MacroJaccard(_OfAllClasses):
    """The mean of each class's Jaccard index."""

    _formula, _average = staticmethod(confusion.jaccard), "macro"


class MicroJaccard(MacroJaccard):
    """The Jaccard index of all the classes' counts together."""

    _average = "micro"


class WeightedJaccard(MacroJaccard):
    """The mean of each class's Jaccard index, weighted by its events."""

    _average = "weighted"


class MacroF1(_OfAllClasses):
    """The mean of each class's F1."""

    _formula, _average = staticmethod(confusion.fbeta), "macro"


class MicroF1(MacroF1):
    """The F1 of all the classes' counts together."""

    _average = "micro"


class WeightedF1(MacroF1):
    """The mean of each class's F1, weighted by its events."""

    _average = "weighted"


class MacroFBeta(_OfAllClasses):
    """The mean of each class's F-beta."""

    _average = "macro"

    def __init__(self, beta: float, cm: LabelMetric | None = None) -> None:
        super().__init__(cm)
        self.beta = check_beta(beta)

    def _formula(self, tn: float, fp: float, fn: float, tp: float) -> float:
        return confusion.fbeta(tn, fp, fn, tp, self.beta)


class MicroFBeta(MacroFBeta):
    """The F-beta of all the classes' counts together."""

    _average = "micro"


class WeightedFBeta(MacroFBeta):
    """The mean of each class's F-beta, weighted by its events."""

    _average = "weighted"


class MultiFBeta(LabelMetric, MultiClassMetric):
    """The mean F score, with a beta and a weight for each class."""

    def __init__(
        self,
        betas: Mapping[Any, float],
        weights: Mapping[Any, float] | None,
        cm: LabelMetric | None = None,
    ) -> None:
        super().__init__(cm)
        self.betas, self.weights = betas, weights

    def _read(self, state: Any) -> float:
        labels = [label for label in state.labels if label != NO_PREDICTION]
        tn, fp, fn, tp = np.reshape([state.of(label) for label in labels], (-1, 4)).T
        betas: Any = np.array([self.betas[label] for label in labels])
        weights = [1.0 if self.weights is None else self.weights[label] for label in labels]
        return weighted_mean(confusion.fbeta(tn, fp, fn, tp, betas), np.array(weights))


class Accuracy(LabelMetric, MultiClassMetric):
    """The share of predictions that are right."""

    def _read(self, state: Any) -> float:
        return state.right and state.right / (state.right + state.wrong)


class BalancedAccuracy(LabelMetric, MultiClassMetric):
    """The mean recall of the classes that are present."""

    def _read(self, state: Any) -> float:
        return confusion.mean_of_defined(starmap(confusion.recall, state.of_each()))


class CohenKappa(LabelMetric, MultiClassMetric):
    """The agreement with the labels beyond chance."""

    def _read(self, state: Any) -> float:
        return confusion.kappa(*np.reshape(state.of_each(), (-1, 4)).T)


class GeometricMean(LabelMetric, MultiClassMetric):
    """The geometric mean of the classes' recalls."""

    def _read(self, state: Any) -> float:
        recalls = list(starmap(confusion.recall, state.of_each()))
        return confusion.geometric_mean(recalls) if recalls else 0.0


class ConfusionMatrix(Accuracy):
    """A matrix in which `metric[actual][predicted]` is a cell. Its value is the accuracy."""

    @property
    def classes(self) -> list[Any]:
        """The classes that have been seen, sorted."""
        return self.state.labels

    def __getitem__(self, actual: Hashable) -> Mapping[Any, float]:
        state = self.state
        if actual not in state.labels:
            return defaultdict(float)
        row = state.confusion_matrix()[state.labels.index(actual)]
        return defaultdict(float, zip(state.labels, row.tolist(), strict=True))

    def __repr__(self) -> str:
        labels = self.state.labels
        return matrix_text(Matrix(labels, self.state.confusion_matrix())) if labels else ""


class ClassificationReport(Accuracy):
    """A metric that prints as scikit-learn's classification report. Its value is the accuracy."""

    def __init__(self, decimals: int = 2, cm: LabelMetric | None = None) -> None:
        super().__init__(cm)
        self.decimals = decimals

    def __repr__(self) -> str:
        return self.state.classification_report(digits=self.decimals + 2)
