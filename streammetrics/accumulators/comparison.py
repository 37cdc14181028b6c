"""`Comparison`: two models that scored the same events."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator, check_confidence
from ..core.batch import Batch
from ..core.checks import check_scores, skipped_events
from ..core.columns import as_number, as_numbers, check_lengths
from ..core.errors import InputError
from ..core.figures import NotApplicableError, figure
from ..core.state import CHUNK, plain
from ..formulas import paired
from ..formulas.intervals import LEAST_OUTCOMES, Interval, Spread, effective, p_value, z_of
from .binary import BinaryMetrics
from .binary_spreads import has_thin_class
from .comparison_report import Verdict, comparison_report, verdict_of
from .difference import Difference, auc_difference_bounds
from .joint import Joint, cells_of_events
from .report import Report
from .scored import MOST_WAITING

A_MINUS_B = "A minus B"


class Comparison(Accumulator):
    """Is model A better than model B? Give each event's label and both scores.

    Differences are A's figure minus B's, and paired, so luck that both models share cancels out.
    The settings are as in `BinaryMetrics`, and apply to both. An event that lacks either score is
    left out for both.

    >>> c = Comparison()
    >>> c.update_many([0, 0, 1, 1], [0.1, 0.2, 0.7, 0.8], [0.1, 0.4, 0.35, 0.8])
    >>> c.roc_auc_difference().value, c.b.roc_auc()
    (0.25, 0.75)
    >>> print(c.verdict())
    No verdict yet: 4 events hold too few of one class to compare log loss.
    """

    def __init__(
        self,
        threshold: float | None = None,
        pos_label: Hashable = None,
        score_type: str = "probability",
        max_bins: int = 16384,
        *,
        missing: str = "error",
    ) -> None:
        super().__init__()
        self._a = BinaryMetrics(threshold, pos_label, score_type, max_bins, missing=missing)
        self._b = self._a.empty()
        self._joint = Joint()
        self._sums = np.zeros(paired.SUM_COUNT)
        self._waiting: list[tuple[bool, float, float, float]] = []  # not yet in the last two

    @property
    def settings(self) -> dict[str, Any]:
        settings = self._a.settings
        del settings["negative_sampling_rate"]
        return settings

    @property
    def count(self) -> int:
        return self._a.count

    @property
    def skipped(self) -> int:
        return self._a.skipped

    @property
    def a(self) -> BinaryMetrics:
        """A snapshot of model A alone, with all its figures and curves."""
        return self._a.copy()

    @property
    def b(self) -> BinaryMetrics:
        """A snapshot of model B alone."""
        return self._b.copy()

    def update(self, y_true: Any, score_a: Any, score_b: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        with self._lock:
            label, a, weight = self._check_one(y_true, score_a, sample_weight, "score_a")
            other, b, _ = self._check_one(y_true, score_b, sample_weight, "score_b")
            is_whole = label is not None and other is not None
            self._a.update(y_true, a if is_whole else None, weight)
            self._b.update(y_true, b if is_whole else None, weight)
            if is_whole:
                self._waiting.append((label == self._a._labels.positive, a, b, weight))
                if len(self._waiting) >= MOST_WAITING:
                    self._flush()

    def _check_one(self, y_true: Any, score: Any, weight: Any, field: str) -> tuple[Any, ...]:
        try:
            return self._a._check_one(y_true, as_number(score, field), weight)[:3]
        except InputError as error:
            if error.field != "y_score":
                raise
            raise InputError(field, *error.args[1:]) from None

    def check(self, y_true: Any, score_a: Any, score_b: Any, sample_weight: Any = None) -> Batch:
        scores = {"score_a": score_a, "score_b": score_b}
        scores = {field: as_numbers(values, field) for field, values in scores.items()}
        check_lengths(**scores)
        for field, column in scores.items():
            check_scores(column, self._a.score_type, field)
        absent = {field: np.isnan(column) for field, column in scores.items()}
        lacking = skipped_events(self._a._missing, **absent)
        a, b = scores.values()
        batch = self._a.check(
            y_true, a if lacking is None else np.where(lacking, np.nan, a), sample_weight
        )
        return batch._replace(columns=(*batch.columns, b))

    def add(self, batch: Batch) -> None:
        labels, a, b = batch.columns
        with self._lock:
            self._a.add(batch._replace(columns=(labels, a)))
            self._b.add(batch._replace(columns=(labels, b)))
            kept = batch.kept()[0]
            for start in range(0, kept.size, CHUNK):
                part = kept.take(slice(start, start + CHUNK))
                self._pair(
                    *part.columns, np.ones(part.size) if part.weights is None else part.weights
                )

    def update_many(
        self, y_true: Any, score_a: Any, score_b: Any, sample_weight: Any = None
    ) -> None:
        """Count a batch, whole or not at all."""
        super().update_many(y_true, score_a, score_b, sample_weight)

    def _pair(self, *columns: np.ndarray) -> None:
        labels, (a, b, weights) = plain(columns[0], np.uint8), map(plain, columns[1:])
        score_type, squares = self._a.score_type, weights * weights
        threshold = math.inf if self._a.threshold is None else self._a.threshold
        self._sums += paired.paired_sums(
            labels, a, b, weights, squares, threshold, score_type == "logit"
        )
        events = Joint(*cells_of_events(labels, a, b, squares, score_type == "probability"))
        self._joint = self._joint.joined(events, self._a.max_bins)

    def _flush(self) -> None:
        if self._waiting:
            self._pair(*np.array(self._waiting, np.float64).T)
            self._waiting.clear()

    def scale(self, factor: float) -> None:
        with self._lock:
            self._flush()
            self._a.scale(factor)
            self._b.scale(factor)
            self._sums *= float(factor) ** paired.POWERS
            self._joint = self._joint.scaled(factor)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            self._a.limit_bins(max_bins)
            self._b.limit_bins(max_bins)
            self._joint = self._joint.joined(Joint(), self._a.max_bins)

    def _auc_spread(self) -> Spread:
        self._flush()
        gap = self._a.roc_auc() - self._b.roc_auc()
        cells, moments, _ = self._joint
        variance = paired.paired_delong(self._a.bins(), self._b.bins(), cells[:, 0], moments, gap)
        bounds = auc_difference_bounds(self._a, self._b)
        return Spread(gap, variance, "plain", has_thin_class(self._a), bounds=bounds)

    def _loss_spread(self) -> Spread:
        self._a._need_probabilities()
        self._flush()
        gap, variance = paired.mean_difference(self._sums, paired.LOSS)
        return Spread(gap, variance, "plain", has_thin_class(self._a))

    def _accuracy_spread(self) -> Spread:
        if self._a.threshold is None:
            raise NotApplicableError("Ranks have no default threshold. Give Comparison one.")
        self._flush()
        gap, variance = paired.mean_difference(self._sums, paired.HITS)
        # Only the events on which the models disagree say anything.
        weight, squares = self._sums[:2].tolist()
        disputed = squares and effective(weight, squares) * self._sums[paired.HITS + 2] / squares
        return Spread(gap, variance, "plain", disputed < 2 * LEAST_OUTCOMES)

    @figure("ROC AUC", A_MINUS_B, None)
    def roc_auc_difference(self, confidence: float = 0.95) -> Difference:
        """DeLong's paired test. Above zero, A ranks better."""
        with self._lock:
            return _tested(self._auc_spread(), confidence)

    @figure("Log loss", A_MINUS_B, None)
    def log_loss_difference(self, confidence: float = 0.95) -> Difference:
        """Below zero, A is better. To look more than once, use `verdict`."""
        with self._lock:
            return _tested(self._loss_spread(), confidence)

    @figure("Accuracy", A_MINUS_B, None)
    def accuracy_difference(self, confidence: float = 0.95) -> Difference:
        """Above zero, A is right more often."""
        with self._lock:
            return _tested(self._accuracy_spread(), confidence)

    def verdict(self, confidence: float = 0.95) -> Verdict:
        """Which model has the lower log loss. It stays valid however often you look."""
        with self._lock:
            gap, _, _, thin = self._loss_spread()[:4]
            reach = paired.sequence_reach(self._sums, check_confidence(confidence))
            interval = Interval((gap - reach, gap + reach), thin)
            return verdict_of(interval, self._a.log_loss(), self._b.log_loss(), self.count)

    def spreads(self) -> dict[str, Spread]:
        with self._lock:
            spreads = {"roc_auc_difference": self._auc_spread()}
            if self._a.score_type != "rank":
                spreads["log_loss_difference"] = self._loss_spread()
            if self._a.threshold is not None:
                spreads["accuracy_difference"] = self._accuracy_spread()
            return spreads

    def report(self, names: tuple[str, str] = ("A", "B")) -> Report:
        """Both models' figures, their differences and the verdict, under the models' `names`."""
        return comparison_report(self.copy(), names)

    def _check_merge(self, other: Any) -> None:
        super()._check_merge(other)
        self._a._check_merge(other._a)

    def _merge(self, other: Self) -> None:
        other._flush()
        self._a.merge(other._a)
        self._b.merge(other._b)
        self._sums += other._sums
        self._joint = self._joint.joined(other._joint, self._a.max_bins)

    def _dump(self) -> dict[str, Any]:
        self._flush()
        return {
            "a": self._a.__getstate__()[1],
            "b": self._b.__getstate__()[1],
            "sums": self._sums.copy(),
            "joint": tuple(self._joint.in_order()),
        }

    def _restore(self, fields: dict[str, Any]) -> None:
        self._a._restore(fields["a"])
        self._b._restore(fields["b"])
        self._sums = np.array(fields["sums"], np.float64).reshape(paired.SUM_COUNT)
        cells, moments, shift = fields["joint"]
        if not 0 <= shift < 64:
            raise ValueError("its joint histogram is malformed")
        cells = np.array(cells, np.int64).reshape(-1, 3)
        cells[:, 0] &= 1  # with more labels than two, no shift would make the cells fit
        moments = np.array(moments, np.float64).reshape(len(cells), paired.MOMENTS)
        self._joint = Joint(cells, moments, int(shift))


def _tested(spread: Spread, confidence: float) -> Difference:
    interval = spread.interval(z_of(check_confidence(confidence)))
    chance = p_value(spread.value, spread.variance)
    return Difference(spread.value, interval, chance).within(spread.bounds)
