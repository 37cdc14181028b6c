"""Ranking figures of each class against the rest, and their averages."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import numpy as np

from ..core.checks import check_choice
from ..core.figures import RANKING, figure
from ..core.histogram import fit_to_budget, merged, read_bins
from ..core.layout import State
from ..core.state import emptied
from ..formulas import ranking
from ..formulas.bins import Bins, Floats
from ..formulas.classes import mean_of_present
from .binary import BinaryMetrics


def bins_of(*states: State) -> Bins:
    """The histogram of all the events of these states."""
    total = emptied(states[0])
    for state in states:
        total = merged(total, state)
    return Bins(*read_bins(fit_to_budget(total)))


class ClassRanking:
    """The ranking figures of each class against the rest.

    `average` is "macro", "weighted", "micro", or None for an array in the order of `labels`.
    """

    RANKING_AVERAGES: ClassVar[tuple[str, ...]] = ("micro", "macro", "weighted")
    _lock: Any

    @abstractmethod
    def _class_states(self) -> list[State]:
        """The fitted kernel states in the order of `labels`. The caller holds the lock."""

    @abstractmethod
    def one_vs_rest(self, label: Hashable) -> BinaryMetrics:
        """A copy of one class's scores as a binary problem, with every binary figure and curve."""

    def _ranked(self, formula: Callable[[Bins], Any], width: int, average: str | None) -> list[Any]:
        """Each of the `width` values that a formula gives, averaged."""
        check_choice("average", average, (*self.RANKING_AVERAGES, None))
        with self._lock:
            states = self._class_states()
            if average == "micro" and states:
                return np.reshape(formula(bins_of(*states)), width).tolist()
            figures, support = np.empty((width, len(states))), np.empty(len(states))
            for place, state in enumerate(states):
                bins = Bins(*read_bins(state))
                figures[:, place], support[place] = formula(bins), bins.positives.sum()
        if average is None:
            return list(figures)
        return [mean_of_present(row, support, average) for row in figures]

    @figure("Macro ROC AUC", RANKING, heading="ROC AUC")
    def roc_auc(self, average: str | None = "macro") -> Any:
        """The AUC of a class against the rest, for each class or averaged over those present."""
        return self._ranked(ranking.roc_auc_with_bounds, 3, average)[0]

    def roc_auc_bounds(self, average: str | None = "macro") -> tuple[Any, Any]:
        """Two values that surely hold the exact AUC, and are equal where it is known exactly."""
        _, low, high = self._ranked(ranking.roc_auc_with_bounds, 3, average)
        return low, high

    @figure("Macro average precision", RANKING, heading="Avg precision")
    def average_precision(self, average: str | None = "macro") -> Any:
        """The average precision of a class against the rest, averaged or for each class."""
        return self._ranked(ranking.average_precision, 1, average)[0]

    def roc_curve(
        self, label: Hashable, drop_intermediate: bool = True
    ) -> tuple[Floats, Floats, Floats]:
        """One class's false-positive rates, true-positive rates and falling thresholds."""
        return self.one_vs_rest(label).roc_curve(drop_intermediate)

    def precision_recall_curve(self, label: Hashable) -> tuple[Floats, Floats, Floats]:
        """One class's precisions, recalls and rising thresholds."""
        return self.one_vs_rest(label).precision_recall_curve()
