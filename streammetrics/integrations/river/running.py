"""Figures that follow a state from one reading to the next, for those who read after every event.

Each starts from a state, and takes the events that come and go without weights. `follow` returns
False for an event that it cannot take, and the next reading starts again from the state.
"""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ...accumulators.binary import BinaryMetrics
from ...accumulators.binary_report import WIDE_BOUNDS
from ...accumulators.confusion import ConfusionMatrix
from ...formulas.confusion import ratio
from ...formulas.pointwise import EPSILON
from ...formulas.ranking import roc_auc_with_bounds

MOST_FOLLOWED = 2048  # events between fresh starts, which bounds memory and rounding error
Counts = tuple[float, float, float, float]  # tn, fp, fn, tp


class RunningCounts:
    """Each class's counts against the rest."""

    def __init__(self, state: ConfusionMatrix) -> None:
        classes = state.class_counts()
        self._is_weighted = state.is_weighted
        self._rows = dict(
            zip(classes.labels, np.column_stack(classes.counts).tolist(), strict=True)
        )
        self.wrong, self.right = classes.pooled[2:]
        # An event is a true negative of nearly every class, so those are counted once, here.
        self._new = 0.0

    def follow(self, label: Hashable, prediction: Hashable, sign: float) -> bool:
        try:
            actual, predicted = self._rows[label], self._rows[prediction]
        except (KeyError, TypeError):  # a new class, or one held in an array
            return False
        if self._is_weighted:
            return False
        self._new += sign
        actual[0] -= sign
        if actual is predicted:
            actual[3] += sign
            self.right += sign
        else:
            actual[2] += sign
            predicted[1] += sign
            predicted[0] -= sign
            self.wrong += sign
        return sign > 0.0 or (any(actual[1:]) and any(predicted[1:]))  # or else a class has gone

    @property
    def labels(self) -> list[Any]:
        return list(self._rows)

    def of(self, label: Hashable) -> Counts:
        tn, fp, fn, tp = self._rows.get(label) or (
            self.wrong + self.right - self._new,
            0.0,
            0.0,
            0.0,
        )
        return tn + self._new, fp, fn, tp

    def of_each(self) -> list[Counts]:
        return [(tn + self._new, fp, fn, tp) for tn, fp, fn, tp in self._rows.values()]

    def averaged(self, formula: Callable[..., float], average: str) -> float:
        """`formulas.classes.averaged`, without the cost of arrays, for a formula that omits tn."""
        if average == "micro":
            return formula(0.0, self.wrong, self.wrong, self.right)
        total = weights = 0.0
        for _, fp, fn, tp in self._rows.values():
            figure, weight = formula(0.0, fp, fn, tp), 1.0 if average == "macro" else fn + tp
            weights += weight
            if figure == figure:
                total += weight * figure
        return ratio(total, weights)


class RunningLoss:
    """The log loss of probabilities."""

    def __init__(self, state: BinaryMetrics) -> None:
        self._loss, self._weight = state.log_loss(), state.total_weight
        self._total = self._loss * self._weight if self._weight else 0.0
        self._left = 0 if state.is_weighted else MOST_FOLLOWED

    def follow(self, label: bool, score: Any, sign: float) -> bool:
        likelihood = float(score) if label else 1.0 - float(score)
        self._total -= sign * math.log(min(max(likelihood, EPSILON), 1.0 - EPSILON))
        self._weight += sign
        self._loss = self._total / self._weight if self._weight else math.nan
        self._left -= 1
        return self._left > 0 and self._loss > 0.0

    def log_loss(self) -> float:
        return self._loss


class _Scores:
    """One class's scores: the bins that it started from, and those that have come and gone."""

    def __init__(self, counts: np.ndarray) -> None:
        self._below = array("d", np.concatenate(([0.0], counts.cumsum())).tobytes())
        self.count = self._below[-1]
        self.came: list[float] = []
        self.went: list[float] = []

    def below(self, score: float, place: int, depth: float) -> float:
        """How many are below a score that lies `depth` of the way through a bin. Ties are half."""
        count = self._below[place]
        if depth:
            count += depth * (self._below[place + 1] - count)
        twice = bisect_left(self.came, score) + bisect_right(self.came, score)
        if self.went:
            twice -= bisect_left(self.went, score) + bisect_right(self.went, score)
        return count + 0.5 * twice


class RunningAUC:
    """Exact if the state is. Otherwise a bin's scores are taken to be evenly spread."""

    def __init__(self, state: BinaryMetrics) -> None:
        bins = state.bins()
        self._auc, low, high = roc_auc_with_bounds(bins)
        self._left = 0 if state.is_weighted or high - low > WIDE_BOUNDS else MOST_FOLLOWED
        if self._left:
            self._low, self._high = array("d", bins.low.tobytes()), array("d", bins.high.tobytes())
            self._negatives, self._positives = _Scores(bins.negatives), _Scores(bins.positives)
            pairs = self._negatives.count * self._positives.count
            self._in_order = round(2.0 * self._auc * pairs) / 2.0 if pairs else 0.0

    def follow(self, label: bool, score: Any, sign: float) -> bool:
        if not self._left:
            return False
        self._left -= 1
        score = float(score)
        place, depth = bisect_left(self._high, score), 0.0
        if place < len(self._low) and (low := self._low[place]) <= score:
            width = self._high[place] - low
            depth = (score - low) / width if 0.0 < width < math.inf else 0.5
        negatives, positives = self._negatives, self._positives
        if label:
            own, won = positives, negatives.below(score, place, depth)
        else:
            own, won = negatives, positives.count - positives.below(score, place, depth)
        insort(own.came if sign > 0.0 else own.went, score)
        own.count += sign
        self._in_order += sign * won
        pairs = negatives.count * positives.count
        self._auc = self._in_order / pairs if pairs else math.nan
        return not (self._auc < 0.0 or self._auc > 1.0)

    def roc_auc(self) -> float:
        return self._auc
