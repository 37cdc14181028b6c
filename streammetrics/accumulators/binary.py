"""`BinaryMetrics`: every figure of a binary classifier."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from ..core import layout as at
from ..core.accumulator import overrides
from ..core.checks import check_beta, check_choice
from ..core.columns import as_number
from ..core.errors import Setting, StreamMetricsError
from ..core.figures import PROBABILITIES, THRESHOLD, NotApplicableError, figure
from ..core.inputs import BINARY_LABEL, SCORE
from ..core.layout import State
from ..core.report import Report
from ..core.state import new_state
from ..formulas import calibration, confusion, ranking
from ..formulas.bins import Floats
from ..formulas.confusion import ratio
from ..formulas.intervals import Spread
from .binary_report import binary_report
from .binary_spreads import binary_spreads, effective_classes
from .ranking import RankingMetrics
from .scored_batches import ScoredBatches

DEFAULT_THRESHOLDS = {"probability": 0.5, "logit": 0.0}
MAX_CALIBRATION_BINS = 1_000_000
_LOSS, _SQUARED_ERROR, _PREDICTED = range(4, 7)  # among the sums, after the confusion counts
_STATE_METHODS = (
    *("check", "check_counts", "as_row", "add", "update", "update_many", "update_counts"),
    *("merge", "check_merge", "add_state", "_merge", "copy", "scale", "limit_bins"),
    *("with_threshold", "dump", "_dump", "restore", "_restore", "__getstate__", "__setstate__"),
)


class BinaryMetrics(ScoredBatches, RankingMetrics):
    """Confusion counts, losses, calibration and ranking figures of a stream of scored events.

    A score at or above `threshold` is a positive prediction; it defaults to 0.5 for probabilities
    and 0 for logits. `score_type` is "probability", "logit" or "rank" (any real score). Labels
    other than 0/1, False/True and -1/+1 need `pos_label`. Ranking figures are exact up to
    `max_bins` distinct scores. `missing="skip"` counts events that lack a label or a score instead
    of refusing them. If the model trained on only a share of the negatives, give that share as
    `negative_sampling_rate`, and each score is corrected on its way in.

    >>> m = BinaryMetrics()
    >>> m.update_many([0, 0, 1], [0.1, 0.4, 0.35])
    >>> m.update(1, 0.8)
    >>> m.roc_auc(), m.recall()
    (0.75, 0.5)
    """

    inputs = (BINARY_LABEL, SCORE)
    headline = (
        *("roc_auc", "average_precision", "log_loss", "calibration_ratio"),
        *("f1", "accuracy", "balanced_accuracy", "mcc"),
    )
    breakdown = (
        *("actual_rate", "calibration_ratio", "log_loss", "roc_auc"),
        *("accuracy", "f1", "average_precision"),
    )
    losses = ("log_loss", "error_rate")
    default_rules = ("roc_auc worsens 0.02", "calibration_ratio worsens 10%", "scores drift 0.1")
    is_retunable = is_kernel_state = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls._SUB_STATES or overrides(cls, BinaryMetrics, *_STATE_METHODS):
            cls.is_kernel_state = False

    def __init__(
        self,
        threshold: float | None = None,
        pos_label: Hashable = None,
        score_type: str = "probability",
        max_bins: int = 16384,
        *,
        missing: str = "error",
        negative_sampling_rate: float = 1.0,
    ) -> None:
        if threshold is None:
            threshold = DEFAULT_THRESHOLDS.get(score_type)
        else:
            threshold = _check_threshold(threshold, score_type)
        rate = as_number(negative_sampling_rate, "negative_sampling_rate")
        if not 0.0 < rate <= 1.0 or (score_type == "rank" and rate != 1.0):
            raise StreamMetricsError(
                Setting("negative_sampling_rate")
                + f" is {rate!r}; it must be above 0 and at most 1, "
                "and it corrects only probabilities and logits."
            )
        super().__init__(new_state(max_bins, score_type, threshold, rate), pos_label, missing)
        self._threshold = self._threshold_used = threshold

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "threshold": self._threshold,
            "pos_label": self._labels.pos_label,
            "score_type": self._score_type,
            "max_bins": self.max_bins,
            "missing": self._missing,
            "negative_sampling_rate": self._state.item(at.SAMPLING_RATE),
        }

    @property
    def threshold(self) -> float | None:
        """The score from which an event is flagged as positive, or None for ranks without one."""
        return self._threshold

    @property
    def threshold_used(self) -> float | None:
        """Where the confusion counts were really cut: `threshold`, unless it is approximate."""
        return self._threshold_used

    @property
    def threshold_is_approximate(self) -> bool:
        """True if `with_threshold` had to move the cut to the edge of a bin."""
        return self._threshold_used != self._threshold

    def with_threshold(self, threshold: float) -> Self:
        """A copy at another threshold, from the histogram.

        A threshold inside a bin of several scores moves to that bin's nearer edge. The counts are
        exact for `threshold_used`.

        >>> m = BinaryMetrics()
        >>> m.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
        >>> m.with_threshold(0.35).recall()
        1.0
        """
        twin = self.copy()
        threshold = _check_threshold(threshold, self._score_type)
        if threshold != self._threshold:
            twin._threshold = twin._state[at.THRESHOLD] = threshold
            twin._threshold_used, counts, squares = ranking.confusion_at(twin.bins(), threshold)
            for start, sums in ((at.TN, counts), (at.CONFUSION_SQUARES, squares)):
                twin._state[start : start + 4] = sums
                twin._state[start + at.SUM_COUNT :][:4] = 0.0
        return twin

    def with_state(self, state: State, *, is_retuned: bool = False) -> Self:
        twin = super().with_state(state)
        if is_retuned and self._threshold is not None:
            twin._threshold_used = ranking.confusion_at(twin.bins(), self._threshold)[0]
        return twin

    def confusion_counts(self) -> tuple[float, ...]:
        """The weights tn, fp, fn and tp."""
        if self._threshold is None:
            raise NotApplicableError("Ranks have no default threshold. Call with_threshold first.")
        tn, fp, fn, tp, _, _, _ = self._sums()  # quicker than a slice
        return tn, fp, fn, tp

    _counts = confusion_counts

    def confusion_matrix(self) -> np.ndarray:
        """The counts [[tn, fp], [fn, tp]], or sums of weights once any were given."""
        with self._lock:
            matrix = np.array(self.confusion_counts()).reshape(2, 2)
            return matrix if self.is_weighted else matrix.astype(np.int64)

    @figure("Accuracy", THRESHOLD)
    def accuracy(self) -> float:
        """The share of events that are classed rightly."""
        return confusion.accuracy(*self.confusion_counts())

    @figure("Error rate", THRESHOLD, "lower")
    def error_rate(self) -> float:
        """The share of events that are classed wrongly."""
        return confusion.error_rate(*self.confusion_counts())

    @figure("Precision", THRESHOLD)
    def precision(self) -> float:
        """The share of flagged events that are positive."""
        return confusion.precision(*self.confusion_counts())

    @figure("Recall", THRESHOLD)
    def recall(self) -> float:
        """The share of positives that are flagged."""
        return confusion.recall(*self.confusion_counts())

    @figure("Specificity", THRESHOLD)
    def specificity(self) -> float:
        """The share of negatives that are not flagged."""
        return confusion.specificity(*self.confusion_counts())

    @figure("False-positive rate", THRESHOLD, "lower")
    def false_positive_rate(self) -> float:
        """The share of negatives that are flagged."""
        return confusion.false_positive_rate(*self.confusion_counts())

    @figure("F1", THRESHOLD)
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        sums = self.confusion_counts() if self._threshold is None else self._sums()  # spares a call
        return confusion.fbeta(sums[0], sums[1], sums[2], sums[3])

    def fbeta(self, beta: float) -> float:
        """The F score in which recall matters `beta` times as much as precision."""
        tn, fp, fn, tp = self.confusion_counts()
        return confusion.fbeta(tn, fp, fn, tp, check_beta(beta))

    def _recalls(self) -> tuple[float, float]:
        counts = self.confusion_counts()
        return confusion.specificity(*counts), confusion.recall(*counts)

    @figure("Balanced accuracy", THRESHOLD)
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that are present."""
        return confusion.mean_of_defined(self._recalls())

    @figure("MCC", THRESHOLD)
    def mcc(self) -> float:
        """Matthews' correlation coefficient."""
        return confusion.mcc(*self.confusion_counts())

    @figure("Cohen's kappa", THRESHOLD)
    def kappa(self) -> float:
        """Cohen's kappa: the agreement with the labels beyond chance."""
        return confusion.kappa(*self.confusion_counts())

    @figure("Jaccard", THRESHOLD)
    def jaccard(self) -> float:
        """The share of true positives among the events that are positive or flagged."""
        return confusion.jaccard(*self.confusion_counts())

    @figure("Geometric mean", THRESHOLD)
    def geometric_mean(self) -> float:
        """The geometric mean of recall and specificity."""
        return confusion.geometric_mean(self._recalls())

    def _need_probabilities(self) -> None:
        if self._score_type == "rank":
            raise NotApplicableError(
                "Ranks have no loss or calibration. These need "
                + Setting("score_type")
                + " probability or logit."
            )

    def _mean(self, place: int) -> float:
        if self._score_type == "rank":
            self._need_probabilities()
        sums = self._sums()
        total = sums[place]  # reverts can leave it a rounding error below zero
        weight = sums[0] + sums[1] + sums[2] + sums[3]
        return (total if total > 0.0 else 0.0) / weight if weight else math.nan

    @figure("Log loss", PROBABILITIES, "lower")
    def log_loss(self) -> float:
        """The mean of minus the logarithm of the actual label's probability, in nats."""
        return self._mean(_LOSS)

    @figure("Brier score", PROBABILITIES, "lower")
    def brier_score(self) -> float:
        """The mean squared error of the probabilities."""
        return self._mean(_SQUARED_ERROR)

    @figure("Normalized entropy", PROBABILITIES, "lower")
    def normalized_entropy(self) -> float:
        """Log loss over that of always predicting the actual rate. Below 1, the model helps."""
        loss, rate = self._at_one_moment(lambda m: (m.log_loss(), m.actual_rate()))
        return ratio(loss, calibration.entropy(rate))

    @property
    def total_weight(self) -> float:
        """The sum of the events' weights, which is `count` if none were given."""
        return math.fsum(self._sums()[:4])

    @figure("Actual rate", PROBABILITIES, None, "Actual")
    def actual_rate(self) -> float:
        """The share of events that are positive."""
        tn, fp, fn, tp = self._sums()[:4]
        return ratio(fn + tp, (tn + fp) + (fn + tp))

    @figure("Predicted rate", PROBABILITIES, None)
    def predicted_rate(self) -> float:
        """The mean probability."""
        return self._mean(_PREDICTED)

    @figure("Predicted / actual", PROBABILITIES, None, "Pred/actual")
    def calibration_ratio(self) -> float:
        """The predicted rate over the actual one: above 1, too many positives are predicted."""
        return self._at_one_moment(lambda m: ratio(m.predicted_rate(), m.actual_rate()))

    def calibration_table(
        self, n_bins: int = 10, strategy: str = "quantile"
    ) -> calibration.Calibration:
        """The actual rate, mean probability and weight of each group of events.

        Groups have equal mass ("quantile") or equal width ("uniform").
        """
        self._need_probabilities()
        check_choice("strategy", strategy, ("quantile", "uniform"))
        if not isinstance(n_bins, int | np.integer) or not 1 <= n_bins <= MAX_CALIBRATION_BINS:
            raise StreamMetricsError(
                f"n_bins must be from 1 to {MAX_CALIBRATION_BINS:,}, and a whole number."
            )
        bins = self.bins()
        if self._score_type == "logit":
            bins = calibration.as_probabilities(bins)
        return calibration.calibration(bins, n_bins, equal_mass=strategy == "quantile")

    def calibration_curve(
        self, n_bins: int = 10, strategy: str = "quantile"
    ) -> tuple[Floats, Floats]:
        """The actual rate and the mean probability of each group of events."""
        return self.calibration_table(n_bins, strategy)[:2]

    @figure("Calibration error (ECE)", PROBABILITIES, "lower")
    def expected_calibration_error(self, n_bins: int = 10, strategy: str = "quantile") -> float:
        """The mean gap between the two sides of the calibration curve."""
        return calibration.expected_calibration_error(self.calibration_table(n_bins, strategy))

    def score_histogram(self) -> Self:
        return self

    def effective_counts(self) -> tuple[float, float]:
        return effective_classes(self)

    def approximations(self) -> dict[str, Any]:
        moved = {"threshold_used": self._threshold_used} if self.threshold_is_approximate else {}
        return {"roc_auc_bounds": self.roc_auc_bounds(), **moved}

    def spreads(self) -> dict[str, Spread]:
        return self._at_one_moment(binary_spreads)

    def report(self) -> Report:
        return binary_report(self.copy())

    def copy(self) -> Self:
        with self._lock:
            twin = super().copy()
            twin._threshold_used = self._threshold_used
            return twin

    def _merge(self, other: Self) -> None:
        super()._merge(other)
        if other.threshold_is_approximate:  # of two moved cuts, own up to the farther
            cuts: Any = (self._threshold_used, other._threshold_used)
            self._threshold_used = max(sorted(cuts), key=lambda cut: abs(cut - self._threshold))

    def _dump(self) -> dict[str, Any]:
        return super()._dump() | {"threshold_used": self._threshold_used}

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        if self._threshold is not None:
            self._threshold_used = float(fields["threshold_used"])


def _check_threshold(threshold: Any, score_type: str) -> float:
    """Infinity is allowed, since curves start there."""
    number = as_number(threshold, "threshold")
    if math.isnan(number):
        raise StreamMetricsError(Setting("threshold") + " is NaN; it must be a number.")
    if score_type == "probability" and not (0.0 <= number <= 1.0 or number == math.inf):
        raise StreamMetricsError(
            Setting("threshold") + f" is {number!r}, but probabilities lie in 0 to 1."
        )
    return number
