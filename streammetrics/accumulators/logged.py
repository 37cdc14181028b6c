"""`LoggedDecisions`: a binary classifier's scores, beside the decisions that were really taken."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.columns import as_numbers, check_lengths
from ..core.errors import InputError
from ..core.figures import THRESHOLD
from ..formulas.intervals import Spread
from .binary import BinaryMetrics
from .binary_report import ranking_notes
from .report import Report

_DECIDED = [name for name, about in BinaryMetrics.FIGURES.items() if about.group == THRESHOLD]
_CURVES = (
    "bins", "calibration_curve", "distribution", "precision_recall_curve", "roc_auc_bounds",
    "gain_curve", "roc_curve", "score_type", "total_weight",
)  # fmt: skip


class LoggedDecisions(Accumulator):
    """`BinaryMetrics` for decisions that no single threshold explains, as when rules overrode it.

    Accuracy, precision and their kin judge `y_pred`; losses and ranking figures judge `y_score`.

    >>> m = LoggedDecisions()
    >>> m.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8], y_pred=[0, 1, 1, 1])
    >>> m.recall(), m.scores.recall(), m.roc_auc()
    (1.0, 0.5, 0.75)
    """

    def __init__(
        self,
        pos_label: Hashable = None,
        score_type: str = "probability",
        max_bins: int = 16384,
        *,
        missing: str = "error",
        negative_sampling_rate: float = 1.0,
    ) -> None:
        super().__init__()
        self._scores = BinaryMetrics(
            None,
            pos_label,
            score_type,
            max_bins,
            missing=missing,
            negative_sampling_rate=negative_sampling_rate,
        )
        self._decisions = BinaryMetrics(None, pos_label, missing=missing)  # as scores of 0 and 1

    def __getattr__(self, name: str) -> Any:
        if name in _DECIDED or name == "confusion_matrix":
            return getattr(self._decisions, name)
        if name in self.FIGURES or name in _CURVES:
            return getattr(self._scores, name)
        raise AttributeError(f"A LoggedDecisions has no {name!r}.")

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self._scores.settings.items() if name != "threshold"}

    @property
    def count(self) -> int:
        return self._scores.count

    @property
    def skipped(self) -> int:
        return self._scores.skipped

    @property
    def scores(self) -> BinaryMetrics:
        """A snapshot of the scores alone, at the default threshold."""
        return self._scores.copy()

    def update(
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, *, y_pred: Any = None
    ) -> None:
        """Count one event."""
        try:
            self.update_many([y_true], [y_score], [sample_weight], y_pred=[y_pred])
        except InputError as error:
            raise error.at(None) from None

    def check(
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, y_pred: Any = None
    ) -> Batch:
        scores = as_numbers(y_score, "y_score")
        y_pred = np.full(len(scores), np.nan) if y_pred is None else y_pred
        check_lengths(y_score=scores, y_pred=y_pred)
        batch = self._scores.check(y_true, scores, sample_weight)
        try:
            decisions, lacking, labels = batch.context.read(
                y_pred, np.zeros(batch.size), "probability", self.settings["missing"]
            )
        except InputError as error:
            raise InputError("y_pred", *error.args[1:]) from None
        if lacking is not None:
            skipped = lacking if batch.skipped is None else lacking | batch.skipped
            batch = batch._replace(skipped=skipped)
        return batch._replace(columns=(*batch.columns, decisions), context=labels)

    def add(self, batch: Batch) -> None:
        labels, scores, decisions = batch.columns
        with self._lock:
            self._scores.add(batch._replace(columns=(labels, scores)))
            self._decisions.add(batch._replace(columns=(labels, decisions.astype(np.float64))))

    def scale(self, factor: float) -> None:
        with self._lock:
            self._scores.scale(factor)
            self._decisions.scale(factor)

    def limit_bins(self, max_bins: int) -> None:
        self._scores.limit_bins(max_bins)

    def spreads(self) -> dict[str, Spread]:
        with self._lock:
            decided = self._decisions.spreads()
            return self._scores.spreads() | {n: decided[n] for n in _DECIDED if n in decided}

    def report(self) -> Report:
        state = self.copy()
        return Report(
            state,
            "Binary classification, with decisions as logged",
            state.figures(),
            state.intervals(),
            state._decisions.report().matrix,
            details={"total_weight": state.total_weight, "roc_auc_bounds": state.roc_auc_bounds()},
            notes=list(ranking_notes(state._scores)),
        )

    def _check_merge(self, other: Any) -> None:
        super()._check_merge(other)
        self._scores._check_merge(other._scores)

    def _merge(self, other: Self) -> None:
        self._scores.merge(other._scores)
        self._decisions.merge(other._decisions)

    def _dump(self) -> dict[str, Any]:
        return {"scores": self._scores._dump(), "decisions": self._decisions._dump()}

    def _restore(self, fields: dict[str, Any]) -> None:
        self._scores._restore(fields["scores"])
        self._decisions._restore(fields["decisions"])


LoggedDecisions.FIGURES = {
    name: about._replace(group="Decisions") if name in _DECIDED else about
    for name, about in BinaryMetrics.FIGURES.items()
}
