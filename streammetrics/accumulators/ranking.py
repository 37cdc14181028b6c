"""The metrics that need only a score histogram."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from ..core.checks import MAX_WEIGHT, as_within, check_beta
from ..core.figures import RANKING, figure
from ..formulas import confusion, ranking
from ..formulas.bins import Bins, Floats, quantiles

TOP_SHARE = 0.1


class RankingMetrics:
    """The metrics and curves of how well scores order the two classes.

    Exact while each bin holds one score. Past that, thresholds are the bins' lowest scores.
    """

    @abstractmethod
    def bins(self) -> Bins:
        """The histogram of the events that have a label."""

    @abstractmethod
    def _roc_auc(self) -> float: ...

    def distribution(self) -> Bins:
        """The histogram of every score."""
        return self.bins()

    @figure("ROC AUC", RANKING)
    def roc_auc(self) -> float:
        """The probability that a positive outscores a negative, with ties as half."""
        return self._roc_auc()

    def roc_auc_bounds(self) -> tuple[float, float]:
        """Two values that surely hold the exact AUC, and are equal where it is known exactly."""
        return ranking.roc_auc_with_bounds(self.bins())[1:]

    @figure("Average precision", RANKING, heading="Avg precision")
    def average_precision(self) -> float:
        """The mean of the precisions at which the positives are found."""
        return ranking.average_precision(self.bins())

    @figure("KS statistic", RANKING)
    def ks(self) -> float:
        """The widest gap between the two classes' score distributions."""
        return ranking.ks(self.bins())

    def roc_curve(self, drop_intermediate: bool = True) -> tuple[Floats, Floats, Floats]:
        """False-positive rates, true-positive rates and falling thresholds."""
        return ranking.roc_curve(self.bins(), drop_intermediate)

    def precision_recall_curve(self) -> tuple[Floats, Floats, Floats]:
        """Precisions, recalls and rising thresholds. The last point, (1, 0), has no threshold."""
        return ranking.precision_recall_curve(self.bins())

    def gain_curve(self) -> tuple[Floats, Floats, Floats]:
        """Shares of events flagged, shares of positives found, and falling thresholds."""
        return ranking.gain_curve(self.bins())

    def lift_curve(self) -> tuple[Floats, Floats, Floats]:
        """Shares of events flagged, lifts, and falling thresholds."""
        flagged, found, thresholds = (column[1:] for column in self.gain_curve())
        return flagged, found / flagged, thresholds

    def gain(self, share: float = TOP_SHARE) -> float:
        """The share of positives found among the top `share` of scores."""
        return ranking.gain(self.bins(), float(as_within("share", share, 1)))

    @figure("Lift in the top 10%", RANKING)
    def lift(self, share: float = TOP_SHARE) -> float:
        """The rate of positives among the top `share` of scores, over the rate among all."""
        return confusion.ratio(self.gain(share), float(share))

    def quantile(self, q: Any) -> Any:
        """The score below which a share `q` of events lie, for one share or several."""
        shares = [as_within("q", share, 1) for share in np.asarray(q, object).flat]
        scores = quantiles(self.distribution(), shares)
        return scores.reshape(np.shape(q)) if np.ndim(q) else scores.item()

    def best_threshold(
        self, *, beta: float = 1.0, fp_cost: float | None = None, fn_cost: float | None = None
    ) -> float:
        """The threshold with the best F-beta or, given a cost, the least total cost.

        A cost that is left out is 1. Infinity means that flagging nothing is cheapest. Costs are
        for each unit of weight. For a flat fee against a lost amount, weigh each positive by its
        amount and each negative by 1, and give the fee as `fp_cost`.
        """
        points = ranking.sweep(self.bins())
        if fp_cost is None and fn_cost is None:
            merits = confusion.fbeta(*points.counts, check_beta(beta))
            return _best(points.thresholds, merits, points.tp[-1])
        cost = points.fp * as_within("fp_cost", 1 if fp_cost is None else fp_cost, MAX_WEIGHT)
        cost += points.fn * as_within("fn_cost", 1 if fn_cost is None else fn_cost, MAX_WEIGHT)
        return _best(points.thresholds, -cost, len(cost) > 1)

    def threshold_at_recall(self, recall: float) -> float:
        """The threshold with the best precision of those that reach this recall."""
        return self._at_recall(recall)[0]

    def precision_at_recall(self, recall: float) -> float:
        """The best precision of any threshold that reaches this recall."""
        return self._at_recall(recall)[1]

    def threshold_at_fpr(self, fpr: float) -> float:
        """The threshold with the best recall of those within this false-positive rate."""
        return self._at_fpr(fpr)[0]

    def recall_at_fpr(self, fpr: float) -> float:
        """The best recall of any threshold within this false-positive rate."""
        return self._at_fpr(fpr)[1]

    def _at_recall(self, recall: float) -> tuple[float, float]:
        recall = as_within("recall", recall, 1)
        points = ranking.sweep(self.bins())
        allowed = confusion.recall(*points.counts) >= recall
        return _best_allowed(points.thresholds, confusion.precision(*points.counts), allowed)

    def _at_fpr(self, fpr: float) -> tuple[float, float]:
        fpr = as_within("fpr", fpr, 1)
        points = ranking.sweep(self.bins())
        allowed = confusion.false_positive_rate(*points.counts) <= fpr
        return _best_allowed(points.thresholds, confusion.recall(*points.counts), allowed)


def _best(thresholds: Floats, merits: Floats, is_defined: Any) -> float:
    """The highest threshold of those with the greatest merit."""
    return float(thresholds[np.nanargmax(merits)]) if is_defined else math.nan


def _best_allowed(thresholds: Floats, merits: Floats, allowed: np.ndarray) -> tuple[float, float]:
    merits = np.where(allowed, merits, np.nan)
    if np.isnan(merits).all():
        return math.nan, math.nan
    return _best(thresholds, merits, True), float(np.nanmax(merits))
