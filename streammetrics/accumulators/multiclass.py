"""`MulticlassMetrics`: every figure of a classifier that gives each class a probability."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from ..core import layout as at
from ..core.checks import check_choice
from ..core.errors import StreamMetricsError
from ..core.figures import PROBABILITIES, RANKING, NotApplicableError, figure
from ..core.histogram import fit_to_budget
from ..core.inputs import CLASS_LABEL, Input
from ..core.layout import State
from ..core.report import Report
from ..core.tally import PART, WEIGHT, keys_of
from ..formulas import ranking
from ..formulas.bins import Floats
from ..formulas.classes import weighted_mean
from ..formulas.confusion import ratio
from ..formulas.intervals import Spread
from ..formulas.rows import UNRANKED
from ..formulas.variances import class_loss_variance
from .binary import BinaryMetrics
from .class_ranking import ClassRanking, bins_of
from .class_scores import OWN, TOP, ClassScores

REPORTED_TOP_K = (1, 2, 3, 5, 10)


class MulticlassMetrics(ClassScores, ClassRanking):
    """All that `ConfusionMatrix` gives, and the losses, calibration and ranking of the scores.

    An event's scores are a {label: probability} dict, or a row in the order of `labels`; without
    `labels`, a row's classes are 0, 1, 2 and so on. A class that appears late had probability 0
    before. The decision is the most probable class, unless it is passed as `y_pred`.
    `one_vs_one=True` also keeps what `one_vs_one_auc` needs.

    >>> m = MulticlassMetrics(["dog", "cat"])
    >>> m.update_many(["dog", "cat"], [[0.9, 0.1], [0.6, 0.4]])
    >>> m.update("cat", {"cat": 0.8, "dog": 0.2})
    >>> round(m.accuracy(), 2), round(m.log_loss(), 2), m.roc_auc()
    (0.67, 0.41, 1.0)
    """

    inputs = (
        CLASS_LABEL,
        Input("y_score", "score", "row"),
        Input("y_pred", "prediction", "class", keyword=True, optional=True),
    )

    def __init__(
        self,
        labels: Iterable[Hashable] | None = None,
        max_bins: int = 16384,
        *,
        missing: str = "error",
        one_vs_one: bool = False,
    ) -> None:
        super().__init__(labels, max_bins, missing, one_vs_one)

    def _class_states(self) -> list[State]:
        self._flush()
        states = self._bank.states = [fit_to_budget(state) for state in self._bank.states]
        return [states[code] for code in self._classes.order()]

    def one_vs_rest(self, label: Hashable) -> BinaryMetrics:
        """A copy of one class's scores as a binary problem, with every binary figure and curve."""
        with self._lock:
            self._flush()
            return _as_binary(self._bank.states[self._classes.code(label)])

    def top_label(self) -> BinaryMetrics:
        """Each event's highest probability, against whether that class was right."""
        with self._lock:
            self._flush()
            return _as_binary(self._summaries[TOP])

    def _mean(self, total: float, waiting_weight: float = 0.0) -> float:
        own = self._summaries[OWN]
        return ratio(max(float(total), 0.0), own.item(at.FN) + own.item(at.TP) + waiting_weight)

    @figure("Log loss", PROBABILITIES, "lower")
    def log_loss(self) -> float:
        """The mean of minus the logarithm of the actual class's probability, in nats."""
        with self._lock:
            # A reading after every event must not take each one through every class's histogram.
            if (waiting := self._waiting.loss_and_weight()) is None:
                self._flush()
            loss, weight = waiting or (0.0, 0.0)
            return self._mean(self._summaries[OWN].item(at.LOSS) + loss, weight)

    @figure("Brier score", PROBABILITIES, "lower")
    def brier_score(self, scale_by_half: bool | str = "auto") -> float:
        """The mean squared error of the probabilities, summed over the classes.

        "auto" halves that for two classes, as if the problem were binary.
        """
        check_choice("scale_by_half", scale_by_half, ("auto", True, False))
        with self._lock:
            self._flush()
            if scale_by_half == "auto":
                scale_by_half = len(self._classes.names) < 3
            total = math.fsum(state[at.SQUARED_ERROR] for state in self._bank.states)
            return self._mean(total / 2 if scale_by_half else total)

    @figure("Top-label calibration error", PROBABILITIES, "lower")
    def expected_calibration_error(self, n_bins: int = 10, strategy: str = "quantile") -> float:
        """The mean gap between the top probability and how often its class is right."""
        return self.top_label().expected_calibration_error(n_bins, strategy)

    def calibration_curve(
        self, n_bins: int = 10, strategy: str = "quantile"
    ) -> tuple[Floats, Floats]:
        """For each group of events, how often the top class is right, and its mean probability."""
        return self.top_label().calibration_curve(n_bins, strategy)

    @figure("Top-2 accuracy", RANKING)
    def top_k_accuracy(self, k: int = 2) -> float:
        """The share of events whose class is among the `k` most probable."""
        if not isinstance(k, int | np.integer) or k < 1:
            raise StreamMetricsError(f"k is {k!r}; it must be a whole number from 1.")
        with self._lock:
            self._flush()
            rows, places = self._ranks.rows(), self._classes.order().argsort()
        actual, ranks = np.divmod(keys_of(rows), PART + 1)
        later_classes = len(places) - 1 - places[actual]
        ranks = np.where(ranks >= UNRANKED, ranks - UNRANKED + later_classes, ranks)
        return ratio(math.fsum(rows[ranks < k, WEIGHT]), math.fsum(rows[:, WEIGHT]))

    @figure("One-against-one ROC AUC", RANKING)
    def one_vs_one_auc(self, average: str = "macro") -> float:
        """Hand and Till's mean AUC over the pairs of classes that are present."""
        if not self._one_vs_one:
            raise NotApplicableError("This figure needs MulticlassMetrics(one_vs_one=True).")
        check_choice("average", average, ("macro", "weighted"))
        aucs, weights = [], []
        with self._lock:
            support = self.support()
            present = zip(self._classes.order()[support > 0], support[support > 0], strict=True)
            for (one, weight), (other, other_weight) in itertools.permutations(present, 2):
                bins = bins_of(self._pairs[one].states[one], self._pairs[other].states[one])
                aucs.append(ranking.roc_auc_with_bounds(bins)[0])
                weights.append(1.0 if average == "macro" else weight + other_weight)
        return weighted_mean(np.array(aucs), np.array(weights))

    def class_histograms(self) -> dict[Hashable, BinaryMetrics]:
        with self._lock:
            return {label: self.one_vs_rest(label) for label in self.labels}

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        with self._lock:
            super().admit_labels(labels)
            self._follow_classes()

    def spreads(self) -> dict[str, Spread]:
        return self._at_one_moment(MulticlassMetrics._spreads)

    def _spreads(self) -> dict[str, Spread]:
        spreads, loss = super().spreads(), self.log_loss()
        variance = class_loss_variance([bins_of(state) for state in self._class_states()], loss)
        # Most of the loss comes from the mistakes, so it is as thin as they are few.
        return spreads | {"log_loss": Spread(loss, variance, "log", spreads["accuracy"].thin)}

    def approximations(self) -> dict[str, Any]:
        return {"roc_auc_bounds": self.roc_auc_bounds()}

    def report(self) -> Report:
        report = super().report()
        state: Any = report.state
        ks = [k for k in REPORTED_TOP_K if k < len(state._classes.names)]
        report.details["top_k_accuracies"] = {k: state.top_k_accuracy(k) for k in ks}
        return report


def _as_binary(state: State) -> BinaryMetrics:
    return BinaryMetrics().with_state(state.copy())
