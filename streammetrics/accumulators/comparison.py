"""`Comparison`: two models that scored the same events."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator, check_confidence
from ..core.batch import Batch
from ..core.checks import (
    MAX_WEIGHT,
    all_within,
    as_weight,
    check_scores,
    score_range,
    skipped_events,
)
from ..core.columns import as_number, as_numbers, check_lengths
from ..core.errors import UNUSUAL, InputError
from ..core.figures import NotApplicableError, figure
from ..core.inputs import BINARY_LABEL, Input
from ..core.report import Report
from ..core.state import CHUNK, contiguous
from ..core.waiting_rows import WaitingRows
from ..formulas import paired
from ..formulas.intervals import MIN_OUTCOMES, Interval, Spread, effective, p_value, z_of
from .binary import BinaryMetrics
from .binary_spreads import has_thin_class
from .comparison_report import Verdict, comparison_report, verdict_of
from .difference import Difference, auc_difference_bounds
from .joint import Joint, cells_of_events

A_MINUS_B = "A minus B"
SHORT = 4096  # pairing takes a pass over the joint histogram, so a batch of no more events waits


class Comparison(Accumulator):
    """Whether model A is better than model B, from each event's label and both scores.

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

    inputs = (BINARY_LABEL, Input("score_a", "score"), Input("score_b", "versus"))
    headline = ("roc_auc_difference", "log_loss_difference", "accuracy_difference")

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
        self._waiting = WaitingRows(4)  # label, a, b and weight, not yet in the last two
        self._range = score_range(score_type)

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
        low, high = self._range
        with self._lock:
            try:
                label = self._a._number_of(y_true)
                event = self._waiting.pack(label, score_a, score_b, sample_weight)
                is_plain = low <= score_a <= high and low <= score_b <= high
                is_plain = is_plain and 0.0 <= sample_weight <= MAX_WEIGHT
            except UNUSUAL:
                is_plain = False
            if not is_plain:
                return self._update_carefully(y_true, score_a, score_b, sample_weight)
            self._a.update(y_true, score_a, sample_weight)
            self._b.update(y_true, score_b, sample_weight)
            self._wait(event)

    def _update_carefully(self, y_true: Any, score_a: Any, score_b: Any, weight: Any) -> None:
        """An event with a new label, a missing value, an unusual type, or a fault."""
        label, a, weight = self._check_one(y_true, score_a, weight, "score_a")
        other, b, _ = self._check_one(y_true, score_b, weight, "score_b")
        is_whole = label is not None and other is not None
        self._a.update(y_true, a if is_whole else None, weight)
        self._b.update(y_true, b if is_whole else None, weight)
        if is_whole:
            self._wait(self._waiting.pack(self._a._number_of(label), a, b, weight))

    def _wait(self, events: bytes) -> None:
        self._waiting.rows += events
        if len(self._waiting.rows) >= self._waiting.most:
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
        (a, b), lacking = scores.values(), None
        if not (all_within(a, *self._range) and all_within(b, *self._range)):
            for field, column in scores.items():
                check_scores(column, self._a.score_type, field)
            lacking = skipped_events(self._a._missing, score_a=np.isnan(a), score_b=np.isnan(b))
        batch = self._a.check(
            y_true, a if lacking is None else np.where(lacking, np.nan, a), sample_weight
        )
        return batch._replace(columns=(*batch.columns, b))

    def add(self, batch: Batch) -> None:
        (labels, a, b), *rest = batch
        kept = batch.kept()[0]
        with self._lock:
            self._a.add(Batch((labels, a), *rest))
            self._b.add(Batch((labels, b), *rest))
            for start in range(0, kept.size, CHUNK):
                columns, weights, *_ = kept.take(slice(start, start + CHUNK))
                columns += (np.ones(len(columns[0])) if weights is None else weights,)
                if kept.size <= SHORT:
                    self._wait(np.array(columns, np.float64).tobytes("F"))
                else:
                    self._pair(*columns)

    def update_many(
        self, y_true: Any, score_a: Any, score_b: Any, sample_weight: Any = None
    ) -> None:
        """Count a batch, whole or not at all."""
        super().update_many(y_true, score_a, score_b, sample_weight)

    def _pair(self, *columns: np.ndarray) -> None:
        labels, (a, b, weights) = contiguous(columns[0], np.uint8), map(contiguous, columns[1:])
        score_type, squares = self._a.score_type, weights * weights
        threshold = math.inf if self._a.threshold is None else self._a.threshold
        self._sums += paired.paired_sums(
            labels, a, b, weights, squares, threshold, score_type == "logit"
        )
        events = Joint(*cells_of_events(labels, a, b, squares, score_type == "probability"))
        self._joint = self._joint.joined(events, self._a.max_bins)

    def _flush(self) -> None:
        if self._waiting.rows:
            self._pair(*self._waiting.drain().T)

    def scale(self, factor: float) -> None:
        factor = as_weight(factor)
        with self._lock:
            self._flush()
            self._a.scale(factor)
            self._b.scale(factor)
            self._sums *= factor**paired.POWERS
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
        return Spread(gap, variance, "plain", disputed < 2 * MIN_OUTCOMES)

    @figure("ROC AUC", A_MINUS_B, None, "AUC, A - B")
    def roc_auc_difference(self, confidence: float = 0.95) -> Difference:
        """A's AUC minus B's, with DeLong's paired test: above zero, A ranks better."""
        with self._lock:
            return _tested(self._auc_spread(), confidence)

    @figure("Log loss", A_MINUS_B, None, "Log loss, A - B")
    def log_loss_difference(self, confidence: float = 0.95) -> Difference:
        """A's log loss minus B's: below zero, A is better. For many looks, use `verdict`."""
        with self._lock:
            return _tested(self._loss_spread(), confidence)

    @figure("Accuracy", A_MINUS_B, None, "Accuracy, A - B")
    def accuracy_difference(self, confidence: float = 0.95) -> Difference:
        """A's accuracy minus B's: above zero, A is right more often."""
        with self._lock:
            return _tested(self._accuracy_spread(), confidence)

    def verdict(self, confidence: float = 0.95) -> Verdict:
        """Which model has the lower log loss. It stays valid however often you look."""
        with self._lock:
            gap, _, _, thin = self._loss_spread()[:4]
            reach = paired.sequence_reach(self._sums, check_confidence(confidence))
            interval = Interval((gap - reach, gap + reach), thin)
            return verdict_of(interval, self._a.log_loss(), self._b.log_loss(), self.count)

    @property
    def label_space(self) -> list[Hashable]:
        return self._a.label_space

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        labels = list(labels)
        self._a.admit_labels(labels)
        self._b.admit_labels(labels)

    def effective_counts(self) -> tuple[float, float]:
        return self._a.effective_counts()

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

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        self._a.check_merge(other._a)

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
        self._a._check_twin(self._b)
        self._sums = np.array(fields["sums"], np.float64).reshape(paired.SUM_COUNT)
        cells, moments, shift = fields["joint"]
        if not 0 <= shift < 64:
            raise ValueError("its joint histogram is malformed")
        cells = np.array(cells, np.int64).reshape(-1, 3)
        cells[:, 0] &= 1  # with more labels than two, no shift would make the cells fit
        moments = np.array(moments, np.float64).reshape(len(cells), paired.MOMENTS)
        never_negative = moments[:, [paired.SQUARES, paired.VARIANCE_A, paired.VARIANCE_B]]
        if not ((never_negative >= 0).all() and (self._sums[:2] >= 0).all()):
            raise ValueError("its paired sums are malformed")
        self._joint = Joint(cells, moments, int(shift))


def _tested(spread: Spread, confidence: float) -> Difference:
    interval = spread.interval(z_of(check_confidence(confidence)))
    chance = p_value(spread.value, spread.variance)
    return Difference(spread.value, interval, chance).within(spread.bounds)
