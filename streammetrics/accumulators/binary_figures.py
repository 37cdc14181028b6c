"""The metrics of two classes at a threshold and of probabilities, and their spreads."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.checks import check_beta, check_choice, check_probabilities
from ..core.errors import StreamMetricsError
from ..core.figures import PROBABILITIES, THRESHOLD, NotApplicableError, figure
from ..formulas import calibration, confusion, ranking
from ..formulas.bins import Bins, Floats
from ..formulas.confusion import ratio
from ..formulas.crowding import binning_error
from ..formulas.elementwise import Number, at_least, at_most, where
from ..formulas.intervals import (
    Spread,
    confusion_spreads,
    effective,
    is_thin,
    proportion,
    unevenness,
)
from ..formulas.variances import OF_PROBABILITIES, delong, probability_variances

MAX_CALIBRATION_BINS = 1_000_000
_LOSS, _SQUARED_ERROR, _PREDICTED = range(4, 7)  # among the sums, after the confusion counts


class BinaryFigures:
    """The sums are floats in `BinaryMetrics`, and arrays in `BinaryColumns`."""

    _score_type: str
    _threshold: float | None
    bins: Callable[[], Bins]
    _at_one_moment: Callable[..., Any]

    @abstractmethod
    def _sums(self) -> tuple[Number, ...]:
        """tn, fp, fn, tp, then the sums of log loss, squared error and probability."""

    @abstractmethod
    def _squares(self) -> tuple[Number, ...]:
        """The squared weights of tn, fp, fn and tp, as of the last `_sums`."""

    @abstractmethod
    def class_counts(self) -> tuple[Number, Number]: ...

    # Metrics at the threshold

    def confusion_counts(self) -> tuple[float, ...]:
        """The weights tn, fp, fn and tp."""
        if self._threshold is None:
            raise NotApplicableError("Ranks have no default threshold. Call with_threshold first.")
        tn, fp, fn, tp, _, _, _ = self._sums()  # quicker than a slice
        return tn, fp, fn, tp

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
        tn, fp, fn, tp = self.confusion_counts()
        return confusion.mcc(tn, fp, fn, tp, is_binary=True)

    @figure("Cohen's kappa", THRESHOLD)
    def kappa(self) -> float:
        """Cohen's kappa: the agreement with the labels beyond chance."""
        tn, fp, fn, tp = self.confusion_counts()
        return confusion.kappa(tn, fp, fn, tp, is_binary=True)

    @figure("Jaccard", THRESHOLD)
    def jaccard(self) -> float:
        """The share of true positives among the events that are positive or flagged."""
        return confusion.jaccard(*self.confusion_counts())

    @figure("Geometric mean", THRESHOLD)
    def geometric_mean(self) -> float:
        """The geometric mean of recall and specificity."""
        return confusion.geometric_mean(self._recalls())

    # Metrics of probabilities

    def _mean(self, place: int) -> float:
        if self._score_type == "rank":
            check_probabilities(self._score_type)
        sums = self._sums()
        total = sums[place]  # reverts can leave it a rounding error below zero
        weight = sums[0] + sums[1] + sums[2] + sums[3]
        if type(weight) is float and weight and total > 0.0:  # spares two calls
            return total / weight
        return ratio(at_least(total, 0.0), weight)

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
        self, n_bins: int = calibration.GROUPS, strategy: str = "quantile"
    ) -> calibration.Calibration:
        """The actual rate, mean probability and weight of each group of events.

        Groups have equal mass ("quantile") or equal width ("uniform").
        """
        return calibration.calibration(*self._to_calibrate(n_bins, strategy))

    def _to_calibrate(self, n_bins: int, strategy: str) -> tuple[Bins, int, bool]:
        check_probabilities(self._score_type)
        check_choice("strategy", strategy, ("quantile", "uniform"))
        if not isinstance(n_bins, int | np.integer) or not 1 <= n_bins <= MAX_CALIBRATION_BINS:
            raise StreamMetricsError(
                f"n_bins must be from 1 to {MAX_CALIBRATION_BINS:,}, and a whole number."
            )
        return self._of_probabilities(self.bins()), int(n_bins), strategy == "quantile"

    def _of_probabilities(self, bins: Bins) -> Bins:
        return calibration.as_probabilities(bins) if self._score_type == "logit" else bins

    def calibration_curve(
        self, n_bins: int = calibration.GROUPS, strategy: str = "quantile"
    ) -> tuple[Floats, Floats]:
        """The actual rate and the mean probability of each group of events."""
        return self.calibration_table(n_bins, strategy)[:2]

    @figure("Calibration error (ECE)", PROBABILITIES, "lower")
    def expected_calibration_error(
        self, n_bins: int = calibration.GROUPS, strategy: str = "quantile"
    ) -> float:
        """The mean gap between the two sides of the calibration curve."""
        return calibration.expected_calibration_error(*self._to_calibrate(n_bins, strategy))

    # Uncertainty

    def effective_counts(self) -> tuple[float, float]:
        tn, fp, fn, tp = self._sums()[:4]
        tn2, fp2, fn2, tp2 = self._squares()
        return effective(tn + fp, tn2 + fp2), effective(fn + tp, fn2 + tp2)

    def base_rates(self) -> tuple[float, float]:
        return (rate := self.actual_rate()), 1.0 - rate

    def has_thin_class(self) -> bool:
        """Whether either class has too few events for the intervals to be relied on."""
        negatives, positives = map(is_thin, self.effective_counts(), self.class_counts())
        return negatives | positives

    def _known(self) -> list[Number]:
        """What `probability_variances` needs to know."""
        if self._score_type == "rank":
            return []
        known = [getattr(self, name)() for name in (*OF_PROBABILITIES, "actual_rate")]
        return [*known, calibration.entropy(known[-1])]

    def _read_errors(self, bins: Bins, known: Any) -> tuple[float, ...]:
        """One state's AUC, its bounds, binning error and variance, then `probability_variances`."""
        auc, low, high = ranking.roc_auc_with_bounds(bins)
        errors = auc, low, high, binning_error(bins) if high > low else 0.0, delong(bins, auc)
        if self._score_type == "rank":
            return errors
        is_logit = self._score_type == "logit"
        return errors + probability_variances(*bins, is_logit, np.asarray(known, np.float64))

    def _spreads_from(self, errors: Any, known: list[Number]) -> dict[str, Spread]:
        tn, fp, fn, tp = counts = self._sums()[:4]
        tn2, fp2, fn2, tp2 = squares = self._squares()
        thin, classes = self.has_thin_class(), self.effective_counts()
        uneven = at_least(*map(unevenness, classes, self.class_counts()))
        auc, low, high, error, auc_variance, *variances = errors
        spreads = {} if self._threshold is None else confusion_spreads(counts, squares, uneven)
        for name, value, variance in zip(OF_PROBABILITIES, known, variances, strict=False):
            is_share = name in ("predicted_rate", "brier_score")
            spreads[name] = Spread(value, variance, "logit" if is_share else "log", thin)
        spreads["actual_rate"] = proportion(fn + tp, tn + fp, fn2 + tp2, tn2 + fp2, uneven)
        bounds: Any = None
        if np.count_nonzero(error):
            error = where(error > 0.0, error, math.nan)
            bounds = at_least(auc - error, low), at_most(auc + error, high)
        spreads["roc_auc"] = Spread(auc, auc_variance, "logit", thin, at_most(*classes), bounds)
        return spreads
