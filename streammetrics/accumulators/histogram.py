"""`ScoreHistogram`: the ranking state alone."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator, shortcut
from ..core.batch import Batch
from ..core.columns import as_numbers
from ..core.figures import figure
from ..core.histogram import fit_to_budget, merged, read_bins
from ..core.inputs import BINARY_LABEL, SCORE
from ..core.report import Report, Table
from ..core.summary import SubState
from ..formulas.bins import Bins
from ..formulas.intervals import Spread
from .binary import BinaryMetrics
from .binary_report import ranking_notes
from .ranking import RankingMetrics

SCORES = "Scores"
REPORTED_QUANTILES = (0.0, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 1.0)


class _UnlabelledScores(BinaryMetrics):
    """Scores with no label, kept as negatives. That label is nobody else's business."""

    @property
    def label_space(self) -> list[Hashable]:
        return []

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        pass


class ScoreHistogram(RankingMetrics, Accumulator):
    """The distribution of scores, and the ranking metrics of those that come with a label.

    Leave `y_true` out for scores whose outcome is not known. The settings are as in
    `BinaryMetrics`, which is the one to use when labels are at hand.

    >>> h = ScoreHistogram()
    >>> h.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> h.update(y_score=0.9)
    >>> h.count, h.roc_auc(), h.quantile(0.5)
    (5, 0.75, 0.4)
    """

    inputs = (BINARY_LABEL._replace(optional=True), SCORE)
    headline = ("roc_auc", "average_precision", "low_score", "median_score", "high_score")
    default_rules = ("roc_auc worsens 0.02", "scores drift 0.1")

    _labelled = SubState[BinaryMetrics]()
    _unlabelled = SubState[BinaryMetrics]()

    def __init__(
        self,
        max_bins: int = 16384,
        *,
        pos_label: Hashable = None,
        score_type: str = "probability",
        missing: str = "error",
    ) -> None:
        labelled = BinaryMetrics(None, pos_label, score_type, max_bins, missing=missing)
        unlabelled = _UnlabelledScores(None, None, score_type, max_bins, missing=missing)
        names = "max_bins", "pos_label", "score_type", "missing"
        super().__init__(**{name: labelled.settings[name] for name in names})
        self._labelled, self._unlabelled = labelled, unlabelled
        # Single events use these, and so spare the flush that reading a sub-state makes.
        self._labelled_row, self._count_labelled = labelled.as_row, labelled.update
        self._unlabelled_row, self._count_unlabelled = unlabelled.as_row, unlabelled.update

    @property
    def score_type(self) -> str:
        """What the scores are: "probability", "logit" or "rank"."""
        return self._labelled.score_type

    @property
    def count(self) -> int:
        with self._lock:
            return self._labelled.count + self._unlabelled.count

    @property
    def unlabelled(self) -> int:
        """How many of the events came without a label."""
        return self._unlabelled.count

    @property
    def skipped(self) -> int:
        return self._labelled.skipped + self._unlabelled.skipped

    @property
    def total_weight(self) -> float:
        with self._lock:
            return self._labelled.total_weight + self._unlabelled.total_weight

    @shortcut
    def update(self, y_true: Any = None, y_score: Any = None, sample_weight: Any = 1.0) -> None:
        """Count one score."""
        if y_true is None:
            self._count_unlabelled(0, y_score, sample_weight)
        else:
            self._count_labelled(y_true, y_score, sample_weight)

    def as_row(
        self, y_true: Any = None, y_score: Any = None, sample_weight: Any = 1.0
    ) -> tuple[Any, ...] | None:
        if y_true is not None:
            return self._labelled_row(y_true, y_score, sample_weight)
        row = self._unlabelled_row(1, y_score, sample_weight)  # the one label that it always knows
        return row and (None, row[1], row[2])

    @shortcut
    def update_many(
        self, y_true: Any = None, y_score: Any = None, sample_weight: Any = None
    ) -> None:
        """Count a batch of scores, whole or not at all."""
        with self._lock:
            if y_true is not None:
                return self._labelled.update_many(y_true, y_score, sample_weight)
            scores = as_numbers(y_score, "y_score")
            self._unlabelled.update_many(np.zeros(len(scores), np.uint8), scores, sample_weight)

    def revert(self, y_true: Any = None, y_score: Any = None, sample_weight: Any = 1.0) -> None:
        """Take back one score."""
        with self._lock:
            if y_true is None:
                self._unlabelled.revert(0, y_score, sample_weight)
            else:
                self._labelled.revert(y_true, y_score, sample_weight)

    def check(self, y_true: Any = None, y_score: Any = None, sample_weight: Any = None) -> Batch:
        if y_true is not None:
            return self._labelled.check(y_true, y_score, sample_weight)
        scores = as_numbers(y_score, "y_score")
        batch = self._unlabelled.check(np.zeros(len(scores), np.uint8), scores, sample_weight)
        return batch._replace(context=None)

    def check_counts(self, positives: Any, trials: Any, y_score: Any) -> Batch:
        return self._labelled.check_counts(positives, trials, y_score)

    def add(self, batch: Batch) -> None:
        with self._lock:
            (self._unlabelled if batch.context is None else self._labelled).add(batch)

    def update_counts(self, positives: Any, trials: Any, y_score: Any) -> None:
        """Count `positives` out of `trials` events at each score."""
        with self._lock:
            self.add(self.check_counts(positives, trials, y_score))

    def bins(self) -> Bins:
        return self._labelled.bins()

    def _roc_auc(self) -> float:
        return self._labelled.roc_auc()

    def distribution(self) -> Bins:
        """The histogram of every score. Those without a label are among its `negatives`."""
        with self._lock:
            both = merged(*(m.copy().kernel_state() for m in (self._labelled, self._unlabelled)))
        return read_bins(fit_to_budget(both))

    def score_histogram(self) -> Self:
        return self

    def effective_counts(self) -> tuple[float, float] | None:
        return None if self.unlabelled else self._labelled.effective_counts()

    def approximations(self) -> dict[str, Any]:
        return self._labelled.approximations()

    def spreads(self) -> dict[str, Spread]:
        return {"roc_auc": self._labelled.spreads()["roc_auc"]}

    @figure("5th percentile", SCORES, None)
    def low_score(self) -> float:
        """The 5th percentile of the scores."""
        return self.quantile(0.05)

    @figure("Median", SCORES, None)
    def median_score(self) -> float:
        """The median of the scores."""
        return self.quantile(0.5)

    @figure("95th percentile", SCORES, None)
    def high_score(self) -> float:
        """The 95th percentile of the scores."""
        return self.quantile(0.95)

    def report(self) -> Report:
        state = self.copy()
        has_labels = state.count > state.unlabelled
        names = [name for name, each in self.FIGURES.items() if has_labels or each.group == SCORES]
        scores = state.quantile(REPORTED_QUANTILES)
        rows = [{"q": q, "score": at} for q, at in zip(REPORTED_QUANTILES, scores, strict=True)]
        return Report(
            state,
            "Scores",
            state.figures(names),
            state.intervals() if has_labels else {},
            tables={"quantiles": Table("Quantiles", {"q": "Share", "score": "Score"}, rows)},
            details={"unlabelled": state.unlabelled, "roc_auc_bounds": state.roc_auc_bounds()},
            notes=[*(ranking_notes(state) if has_labels else ()), *state.caveats()],
        )
