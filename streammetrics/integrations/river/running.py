"""Metrics that follow a state from one reading to the next, for those who read after every event.

Each starts from a state, and takes the events that come (sign 1) and go (sign -1). `follow` returns
False for an event that it cannot take, and the next reading starts again from the state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ...accumulators.binary import BinaryMetrics
from ...accumulators.confusion import ConfusionMatrix
from ...core.errors import InputError
from ...formulas.confusion import ratio
from ...formulas.pointwise import loss_of

MAX_FOLLOWED = 2048  # events between fresh starts, which bounds memory and rounding error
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

    def follow(self, label: Hashable, prediction: Hashable, weight: Any, sign: float) -> bool:
        try:
            actual, predicted = self._rows[label], self._rows[prediction]
        except (KeyError, TypeError):  # a new class, or one held in an array
            return False
        if self._is_weighted or weight != 1.0:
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
        if label not in self._rows:
            return self.wrong + self.right, 0.0, 0.0, 0.0
        tn, fp, fn, tp = self._rows[label]
        return tn + self._new, fp, fn, tp

    def of_each(self) -> list[Counts]:
        return [(tn + self._new, fp, fn, tp) for tn, fp, fn, tp in self._rows.values()]

    def averaged(self, formula: Callable[..., float], average: str) -> float:
        """`formulas.classes.averaged`, without the cost of arrays, for a formula that omits tn."""
        if average == "micro":
            return formula(0.0, self.wrong, self.wrong, self.right)
        total = weights = 0.0
        for _, fp, fn, tp in self._rows.values():
            metric, weight = formula(0.0, fp, fn, tp), 1.0 if average == "macro" else fn + tp
            weights += weight
            if metric == metric:
                total += weight * metric
        return ratio(total, weights)


class RunningLoss:
    """The log loss of probabilities."""

    def __init__(self, state: BinaryMetrics) -> None:
        self._loss, self._weight = state.log_loss(), state.total_weight
        self._total = self._loss * self._weight if self._weight else 0.0
        self._left = 0 if state.is_weighted else MAX_FOLLOWED

    def follow(self, label: bool, score: Any, weight: Any, sign: float) -> bool:
        self._total += sign * loss_of(float(score) if label else 1.0 - float(score))
        self._weight += sign
        self._loss = self._total / self._weight if self._weight else math.nan
        self._left -= 1
        return self._left > 0 and self._loss > 0.0 and weight == 1.0

    def log_loss(self) -> float:
        return self._loss


class RunningState:
    """For any metric: a window's state, moved along for a while instead of being built anew."""

    def __init__(self, state: Any) -> None:
        self.state, self._left = state.copy(), MAX_FOLLOWED

    def follow(self, label: Any, prediction: Any, weight: Any, sign: float) -> bool:
        self._left -= 1
        try:
            (self.state.update if sign > 0.0 else self.state.revert)(label, prediction, weight)
        except InputError:  # it was adopted under the score of a neighbour in its bin
            return False
        return self._left > 0
