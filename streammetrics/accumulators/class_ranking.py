"""Ranking metrics of each class against the rest, and their averages."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

import numpy as np

from ..core.checks import check_choice
from ..core.classes import Classes
from ..core.figures import RANKING, figure
from ..core.row_buffer import RowBuffer
from ..formulas import ranking
from ..formulas.bins import Bins, Floats
from ..formulas.classes import mean_of_present
from .binary import BinaryMetrics
from .class_histograms import sum_histograms
from .class_metrics import ClassMetrics

SHORT_SCORES, MAX_SHORT_BATCHES = 1 << 12, 128


class ClassRanking(ClassMetrics):
    """A histogram for each class against the rest, and the ranking metrics that follow.

    `average` is "macro", "weighted", "micro", or None for an array in the order of `labels`.
    """

    RANKING_AVERAGES: ClassVar[tuple[str, ...]] = ("micro", "macro", "weighted")
    BUFFERED_SCORE_BYTES: ClassVar[int] = 48
    _classes: Classes

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Visiting every histogram for each would make short batches four times as slow.
        self._short_batches = RowBuffer(2, MAX_SHORT_BATCHES)

    @property
    def nbytes(self) -> int:
        scores = len(self._buffer) * len(self._classes.names)
        arrays = self._short_batches.values[:]
        return (
            super().nbytes
            + self.BUFFERED_SCORE_BYTES * scores
            + sum(array.nbytes for array in arrays)
        )

    @property
    def score_columns(self) -> int:
        return len(self._classes.names)

    @abstractmethod
    def _accumulate(self, actual: np.ndarray, scores: np.ndarray) -> None:
        """Count events with no weight, whose scores have a column for each code."""

    def _accumulate_later(self, actual: np.ndarray, scores: np.ndarray) -> None:
        """For at most SHORT_SCORES scores. The caller holds the lock."""
        if self._short_batches.append((actual.copy(), scores.copy())):
            self.flush()

    def _flush_short_batches(self) -> None:
        if self._short_batches.values:
            self._accumulate(*map(np.concatenate, self._short_batches.drain()))

    @abstractmethod
    def _histograms(self) -> Sequence[BinaryMetrics]:
        """Each class against the rest, by code. The caller holds the lock."""

    def one_vs_rest(self, label: Hashable) -> BinaryMetrics:
        """A copy of one class's scores as a binary problem, with every binary metric and curve."""
        with self._lock:
            return sum_histograms(self._histograms()[self._classes.code(label)])

    def class_histograms(self) -> dict[Hashable, BinaryMetrics]:
        with self._lock:
            names = self._classes.names
            return {names[code]: self.one_vs_rest(names[code]) for code in self._classes.order()}

    def _ordered_histograms(self) -> list[BinaryMetrics]:
        histograms = self._histograms()
        return [histograms[code] for code in self._classes.order()]

    def _rank_metrics(
        self, formula: Callable[[Bins], Any], width: int, average: str | None
    ) -> list[Any]:
        """Each of the `width` values that a formula gives, averaged."""
        check_choice("average", average, (*self.RANKING_AVERAGES, None))
        with self._lock:
            states = self._ordered_histograms()
            if average == "micro" and states:
                return np.reshape(formula(sum_histograms(*states).bins()), width).tolist()
            metrics, support = np.empty((width, len(states))), np.empty(len(states))
            for place, state in enumerate(states):
                bins = state.bins()
                metrics[:, place], support[place] = formula(bins), bins.positives.sum()
        if average is None:
            return list(metrics)
        return [mean_of_present(row, support, average) for row in metrics]

    @figure("Macro ROC AUC", RANKING, heading="ROC AUC")
    def roc_auc(self, average: str | None = "macro") -> Any:
        """The AUC of a class against the rest, for each class or averaged over those present."""
        return self._rank_metrics(ranking.roc_auc_with_bounds, 3, average)[0]

    def roc_auc_bounds(self, average: str | None = "macro") -> tuple[Any, Any]:
        """Two values that surely hold the exact AUC, and are equal where it is known exactly."""
        _, low, high = self._rank_metrics(ranking.roc_auc_with_bounds, 3, average)
        return low, high

    def approximations(self) -> dict[str, Any]:
        return {"roc_auc_bounds": self.roc_auc_bounds()}

    @figure("Macro average precision", RANKING, heading="Avg precision")
    def average_precision(self, average: str | None = "macro") -> Any:
        """The average precision of a class against the rest, averaged or for each class."""
        return self._rank_metrics(ranking.average_precision, 1, average)[0]

    def roc_curve(
        self, label: Hashable, drop_intermediate: bool = True
    ) -> tuple[Floats, Floats, Floats]:
        """One class's false-positive rates, true-positive rates and falling thresholds."""
        return self.one_vs_rest(label).roc_curve(drop_intermediate)

    def precision_recall_curve(self, label: Hashable) -> tuple[Floats, Floats, Floats]:
        """One class's precisions, recalls and rising thresholds."""
        return self.one_vs_rest(label).precision_recall_curve()
