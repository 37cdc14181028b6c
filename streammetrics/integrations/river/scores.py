"""Metrics of scores. Each keeps a `streammetrics.BinaryMetrics` or `MulticlassMetrics`."""

from __future__ import annotations

from collections.abc import Hashable
from numbers import Integral
from typing import Any, ClassVar, Self

from river.base import AnomalyDetector, AnomalyFilter, Estimator
from river.base.estimator import unwrap_estimator
from river.metrics.base import BinaryMetric, MultiClassMetric

from ...accumulators.binary import BinaryMetrics
from ...accumulators.multiclass import MulticlassMetrics
from ...core.accumulator import Accumulator
from ...core.checks import check_choice
from ...core.errors import MergeError
from .base import StateMetric
from .live_state import LiveState
from .running import RunningLoss


class _OfOneScore(StateMetric, BinaryMetric):
    """The score is a number, or the probability of `pos_val` in a dict."""

    requires_labels = False
    decimals: int | None = None
    _running: ClassVar[type | None] = None

    def __init__(self, pos_val: Hashable, max_bins: int, score_type: str | None) -> None:
        self.pos_val, self.max_bins = pos_val, max_bins
        self._start(score_type or "probability")
        self._is_typed = score_type is not None

    def _start(self, score_type: str) -> None:
        state = BinaryMetrics(None, None, score_type, self.max_bins)
        super().__init__(LiveState(state, self._running))

    def _settle_type(self, score_type: str) -> None:
        if not self.state.count:
            self._start(score_type)
        self._is_typed = True

    def update(self, y_true: Any, y_pred: Any, w: float = 1.0) -> None:
        """Count one event."""
        if isinstance(y_pred, dict):
            y_pred = y_pred.get(self.pos_val, 0.0)
        elif not self._is_typed:  # a bare number, such as an anomaly score, may be any number
            self._settle_type("rank")
        if self.decimals is not None:
            y_pred = round(float(y_pred), self.decimals)
        self._live.add(y_true == self.pos_val, y_pred, w)

    def revert(self, y_true: Any, y_pred: Any, w: float = 1.0) -> None:
        """Take back one event."""
        if isinstance(y_pred, dict):
            y_pred = y_pred.get(self.pos_val, 0.0)
        if self.decimals is not None:
            y_pred = round(float(y_pred), self.decimals)
        self._live.remove(y_true == self.pos_val, y_pred, w)

    def merge(self, other: Any) -> Self:
        if isinstance(other, _OfOneScore) and other.pos_val != self.pos_val:
            raise MergeError(
                f"The metrics differ in pos_val: {self.pos_val!r} and {other.pos_val!r}."
            )
        state = getattr(other, "state", other)
        if isinstance(state, Accumulator) and state.inputs == BinaryMetrics.inputs:
            if not state.count:
                return self  # a metric with no events has no score type yet
            if not self._is_typed:
                self._settle_type(state.settings.get("score_type", "probability"))
        return super().merge(state)


class ROCAUC(_OfOneScore):
    """The area under the ROC curve, of probabilities or of any scores, in bounded memory.

    Unless `score_type` says otherwise, dicts hold probabilities and bare numbers are ranks.
    river's `n_thresholds` is accepted and has no effect: the area is not taken from a grid.

    >>> metric = ROCAUC()
    >>> for y_true, y_pred in [(0, 0.1), (0, 0.4), (1, 0.35), (1, 0.8)]:
    ...     metric.update(y_true, y_pred)
    >>> metric
    ROCAUC: 75.00%
    """

    def __init__(
        self,
        n_thresholds: int | None = None,
        pos_val: Hashable = True,
        *,
        decimals: int | None = None,
        max_bins: int = 16384,
        score_type: str | None = None,
    ) -> None:
        if not isinstance(n_thresholds, Integral | None):
            raise TypeError(f"n_thresholds is {n_thresholds!r}. Give a label as pos_val=.")
        super().__init__(pos_val, max_bins, score_type)
        self.n_thresholds, self.decimals, self.score_type = n_thresholds, decimals, score_type

    def works_with(self, model: Estimator) -> bool:
        is_detector = isinstance(unwrap_estimator(model), AnomalyDetector)
        return super().works_with(model) or is_detector or isinstance(model, AnomalyFilter)

    def _read(self, state: Any) -> float:
        return state.roc_auc()


class AveragePrecision(ROCAUC):
    """The area under the precision-recall curve, summed in steps as scikit-learn does."""

    def _read(self, state: Any) -> float:
        return state.average_precision()


class LogLoss(_OfOneScore):
    """The binary log loss, in nats."""

    _fmt, bigger_is_better, _running = "", False, RunningLoss

    def __init__(self, *, pos_val: Hashable = True, max_bins: int = 16384) -> None:
        super().__init__(pos_val, max_bins, "probability")

    def _read(self, state: Any) -> float:
        return state.log_loss()


class CrossEntropy(StateMetric, MultiClassMetric):
    """The multiclass log loss, in nats.

    That needs only the probability of the actual class, so the state is a `BinaryMetrics` in which
    every event is a positive with that score. `MultiClassROCAUC` keeps every class's metrics.
    """

    _fmt, bigger_is_better, requires_labels = "", False, False

    def __init__(self) -> None:
        super().__init__(LiveState(BinaryMetrics(max_bins=1024), RunningLoss))

    def update(self, y_true: Any, y_pred: Any, w: float = 1.0) -> None:
        """Count one event."""
        own = y_pred.get(y_true, 0.0)
        if own or _is_prediction(y_pred):
            self._live.add(True, own, w)

    def revert(self, y_true: Any, y_pred: Any, w: float = 1.0) -> None:
        """Take back one event."""
        own = y_pred.get(y_true, 0.0)
        if own or _is_prediction(y_pred):
            self._live.remove(True, own, w)

    def _read(self, state: Any) -> float:
        return state.log_loss()


class MultiClassROCAUC(StateMetric, MultiClassMetric):
    """The "macro", "weighted" or "micro" average of each class's AUC against the rest.

    >>> metric = MultiClassROCAUC()
    >>> metric.update("cat", {"cat": 0.7, "dog": 0.3})
    >>> metric.update("dog", {"cat": 0.2, "dog": 0.5, "eel": 0.3})
    >>> metric
    MultiClassROCAUC: 100.00%
    """

    requires_labels = False

    def __init__(self, average: str = "macro", *, max_bins: int = 16384) -> None:
        check_choice("average", average, MulticlassMetrics.RANKING_AVERAGES)
        super().__init__(LiveState(MulticlassMetrics(max_bins=max_bins)))
        self.average, self.max_bins = average, max_bins

    def update(self, y_true: Any, y_pred: Any, w: float = 1.0) -> None:
        """Count one event."""
        if _is_prediction(y_pred):
            self._live.add(y_true, y_pred, w)

    def revert(self, y_true: Any, y_pred: Any, w: float = 1.0) -> None:
        """Take back one event."""
        if _is_prediction(y_pred):
            self._live.remove(y_true, y_pred, w)

    def _read(self, state: Any) -> float:
        return state.roc_auc(self.average)


def _is_prediction(scores: dict[Any, float]) -> bool:
    """A model that has learnt nothing gives no class a probability."""
    return any(scores.values())
