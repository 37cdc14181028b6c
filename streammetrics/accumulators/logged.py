"""A binary classifier's decisions as they were really taken, alone or beside its scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.accumulator import Accumulator, shortcut
from ..core.batch import Batch
from ..core.columns import as_column, as_integers, as_numbers, check_lengths, size_of
from ..core.errors import UNUSUAL, InputError
from ..core.figures import THRESHOLD, figures_of
from ..core.inputs import BINARY_LABEL, SCORE, Input
from ..core.report import Report
from ..core.summary import SubState
from ..formulas.intervals import Spread
from .binary import BinaryMetrics, check_same_events
from .binary_report import ranking_notes
from .class_report import DECISIONS

_DECIDED = [name for name, about in BinaryMetrics.FIGURES.items() if about.group == THRESHOLD]
_CURVES = (
    "bins", "calibration_curve", "distribution", "gain_curve", "precision_recall_curve",
    "roc_auc_bounds", "roc_curve", "score_type",
)  # fmt: skip


def _sized(values: Any, field: str) -> Any:
    return as_column(values, field) if size_of(values) is None else values


class BinaryDecisions(Accumulator):
    """The positive class's precision, recall and so on, from hard predictions of two classes.

    `ConfusionMatrix` takes any number of classes, and its metrics average over them.

    >>> m = BinaryDecisions(pos_label="spam")
    >>> m.update_many(["ham", "spam", "spam"], ["spam", "spam", "ham"])
    >>> m.precision(), m.specificity()
    (0.5, 0.0)
    """

    inputs: tuple[Input, ...] = (BINARY_LABEL, Input("y_pred", "prediction", "binary"))
    headline, breakdown = BinaryMetrics.headline, BinaryMetrics.breakdown
    losses = BinaryMetrics.losses
    default_rules: tuple[str, ...] = ("accuracy worsens 0.02",)

    _decisions = SubState[BinaryMetrics]()

    def __init__(self, pos_label: Hashable = None, *, missing: str = "error") -> None:
        decisions = BinaryMetrics(None, pos_label, missing=missing)  # as scores of 0 and 1
        super().__init__(pos_label=decisions.settings["pos_label"], missing=missing)
        self._decisions = decisions
        # Single events use these, and so spare the flush that reading a sub-state makes.
        self._decision_row, self._count_decision = decisions.as_row, decisions.update
        self._flag_of = {decisions.binary_labels.positive: 1.0}

    if TYPE_CHECKING:  # `_borrow` adds the metrics

        def __getattr__(self, name: str) -> Any: ...

    @shortcut
    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        try:
            return self._count_decision(y_true, self._flag_of[y_pred], sample_weight)
        except UNUSUAL:
            pass
        self._update_alone(y_true, y_pred, sample_weight)

    def _update_alone(self, *event: Any, **options: Any) -> None:
        super()._update_alone(*event, **options)
        self._flag_of |= dict.fromkeys(self.label_space, 0.0)

    def as_row(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> tuple[Any, ...] | None:
        actual = self._decision_row(y_true, 0.0, sample_weight)
        decided = self._decision_row(y_pred, 0.0)
        if actual is None or decided is None:
            return None
        is_complete = actual[1] == decided[1]  # the score of an event to skip is NaN
        return actual[0], decided[0] if is_complete else None, actual[2]

    @shortcut
    def update_many(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count a batch, whole or not at all."""
        decisions, flags = self._decisions, as_integers(y_pred)
        with self._lock:
            # With labels 0 and 1, the integers that pass for probabilities are just those two.
            is_plain = sample_weight is None and decisions.binary_labels == (None, 0)
            if is_plain and flags is not None and size_of(y_true) == len(flags):
                try:
                    return decisions.update_many(y_true, np.asarray(flags, np.float64))
                except InputError:  # `check` words it for decisions
                    pass
            self.add(self.check(y_true, y_pred, sample_weight))

    def check(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Batch:
        y_true, y_pred = _sized(y_true, "y_true"), _sized(y_pred, "y_pred")
        check_lengths(y_true=y_true, y_pred=y_pred)
        batch = self._decisions.check(y_true, np.zeros(len(y_pred)), sample_weight)
        return self._with_decisions(batch._replace(columns=batch.columns[:1]), y_pred)

    def _with_decisions(self, batch: Batch, y_pred: Any) -> Batch:
        try:
            decisions, lacking, labels = batch.context.read(
                y_pred, np.zeros(batch.size), "probability", self._missing
            )
        except InputError as error:
            raise InputError("y_pred", *error.args[1:]) from None
        if lacking is not None:
            skipped = lacking if batch.skipped is None else lacking | batch.skipped
            batch = batch._replace(skipped=skipped)
        return batch._replace(columns=(*batch.columns, decisions), context=labels)

    def add(self, batch: Batch) -> None:
        labels, *_, decisions = batch.columns
        with self._lock:
            self._decisions.add(batch._replace(columns=(labels, decisions.astype(np.float64))))

    def effective_counts(self) -> tuple[float, float]:
        return self._decisions.effective_counts()

    def base_rates(self) -> tuple[float, float]:
        return self._decisions.base_rates()

    def spreads(self) -> dict[str, Spread]:
        return {name: x for name, x in self._decisions.spreads().items() if name in _DECIDED}

    def report(self) -> Report:
        state = self.copy()
        return Report(
            state,
            "Binary classification, with decisions as logged",
            state.figures(),
            state.intervals(),
            state._decisions.report().matrix,
            details={"total_weight": state.total_weight},
            notes=state.caveats(),
        )

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        check_same_events(self._decisions, self.score_histogram() or self._decisions)


class LoggedDecisions(BinaryDecisions):
    """`BinaryMetrics` for decisions that no single threshold explains, as when rules overrode it.

    Accuracy, precision and the like judge `y_pred`; losses and ranking metrics judge `y_score`.

    >>> m = LoggedDecisions()
    >>> m.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8], y_pred=[0, 1, 1, 1])
    >>> m.recall(), m.scores.recall(), m.roc_auc()
    (1.0, 0.5, 0.75)
    """

    inputs = (BINARY_LABEL, SCORE, Input("y_pred", "prediction", "binary", keyword=True))
    default_rules = BinaryMetrics.default_rules

    _scores = SubState[BinaryMetrics]()

    def __init__(
        self,
        pos_label: Hashable = None,
        score_type: str = "probability",
        max_bins: int = 16384,
        *,
        missing: str = "error",
        negative_sampling_rate: float = 1.0,
    ) -> None:
        super().__init__(pos_label, missing=missing)
        self._scores = scores = BinaryMetrics(
            None,
            pos_label,
            score_type,
            max_bins,
            missing=missing,
            negative_sampling_rate=negative_sampling_rate,
        )
        self._settings = scores.settings
        del self._settings["threshold"]
        self._score_row, self._count_score = scores.as_row, scores.update

    @property
    def scores(self) -> BinaryMetrics:
        """A snapshot of the scores alone, at the default threshold."""
        return self._scores.copy()

    @shortcut
    def update(  # type: ignore[override]
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, *, y_pred: Any = None
    ) -> None:
        """Count one event."""
        try:
            flag, row = self._flag_of[y_pred], self._score_row(y_true, y_score, sample_weight)
        except UNUSUAL:
            row = None
        if row is None:
            return self._update_alone(y_true, y_score, sample_weight, y_pred=y_pred)
        label, score, weight = row
        with self._lock:  # an event to skip has NaN for its score, and both parts must skip it
            self._count_score(label, score, weight)
            self._count_decision(label, flag if score == score else score, weight)

    def as_row(  # type: ignore[override]
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, *, y_pred: Any = None
    ) -> tuple[Any, ...] | None:
        scored = self._score_row(y_true, y_score, sample_weight)
        decided = self._decision_row(y_pred, 0.0)
        if scored is None or decided is None:
            return None
        label, score, weight = scored
        return label, score if decided[1] == 0.0 else math.nan, decided[0], weight

    def update_many(  # type: ignore[override]
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, y_pred: Any = None
    ) -> None:
        """Count a batch, whole or not at all."""
        Accumulator.update_many(self, y_true, y_score, sample_weight, y_pred=y_pred)

    def check(  # type: ignore[override]
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, y_pred: Any = None
    ) -> Batch:
        scores = as_numbers(y_score, "y_score")
        y_pred = np.full(len(scores), np.nan) if y_pred is None else _sized(y_pred, "y_pred")
        check_lengths(y_score=scores, y_pred=y_pred)
        return self._with_decisions(self._scores.check(y_true, scores, sample_weight), y_pred)

    def add(self, batch: Batch) -> None:
        with self._lock:
            super().add(batch)
            self._scores.add(batch._replace(columns=batch.columns[:2]))

    def score_histogram(self) -> BinaryMetrics:
        return self._scores

    def approximations(self) -> dict[str, Any]:
        return self._scores.approximations()

    def spreads(self) -> dict[str, Spread]:
        with self._lock:
            return self._scores.spreads() | super().spreads()

    def report(self) -> Report:
        report = super().report()
        state: Any = report.state
        report.details["roc_auc_bounds"] = state.roc_auc_bounds()
        report.notes += ranking_notes(state._scores)
        return report


def _borrow(kind: type[Accumulator], part: str, name: str) -> None:
    """Give `kind` the member of that name of the `BinaryMetrics` that it keeps as `part`."""
    member, fetch = getattr(BinaryMetrics, name), attrgetter(f"{part}.{name}")
    if isinstance(member, property):
        return setattr(kind, name, property(lambda self: fetch(self), doc=member.__doc__))

    @functools.wraps(member)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return fetch(self)(*arguments, **options)

    if name in _DECIDED:
        method.figure = member.figure._replace(group=DECISIONS)  # type: ignore[attr-defined]
    setattr(kind, name, method)
    kind.FIGURES = figures_of(kind)


for _name in (*_DECIDED, "fbeta", "confusion_matrix"):
    _borrow(BinaryDecisions, "_decisions", _name)
for _name in (*BinaryMetrics.FIGURES, *_CURVES):
    _borrow(LoggedDecisions, "_decisions" if _name in _DECIDED else "_scores", _name)
