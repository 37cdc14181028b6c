"""`Comparison`: two models that scored the same events."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator, check_confidence
from ..core.batch import Batch
from ..core.checks import (
    all_within,
    check_probabilities,
    check_scores,
    score_range,
    skipped_events,
)
from ..core.columns import as_numbers, check_lengths
from ..core.errors import Setting, StreamMetricsError
from ..core.figures import NotApplicableError, figure
from ..core.inputs import BINARY_LABEL, Input
from ..core.report import Report, Table
from ..core.row_buffer import RowBuffer
from ..core.state import CHUNK, contiguous
from ..core.summary import SubState, Summary
from ..core.threads import in_parallel, parts_for
from ..formulas import paired
from ..formulas.bins import Floats
from ..formulas.intervals import MIN_OUTCOMES, Interval, Spread, effective, p_value, z_of
from ..formulas.pointwise import correct_downsampling
from .binary import BinaryMetrics, check_same_events
from .binary_report import ranking_notes
from .difference import Difference, difference_bounds
from .joint import JointHistogram
from .miscalibration import gross_miscalibration
from .verdict import Verdict, ranking_sentence, verdict_of

A_MINUS_B, EACH_MODEL = "A minus B", "Each model's ranking"
SHORT, MAX_SHORT_BATCHES = 128, 64  # such batches wait, in at most 160 kB, to be counted together
_ONES = np.ones(CHUNK)


class _PairedSums(Summary):
    """The sums of each event's difference in loss and in hits, as `formulas.paired` lists them."""

    def __init__(self, threshold: float | None, is_logit: bool) -> None:
        self._threshold, self._is_logit = math.inf if threshold is None else threshold, is_logit
        self.values = np.zeros(paired.SUM_COUNT)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def add(
        self, labels: np.ndarray, a: Floats, b: Floats, weights: Floats, squares: Floats
    ) -> None:
        self.values += paired.paired_sums(
            labels, a, b, weights, squares, self._threshold, self._is_logit
        )

    def add_state(self, other: Self) -> None:
        self.values += other.values

    def scale(self, factor: float) -> None:
        self.values *= factor**paired.POWERS

    def dump(self) -> Floats:
        return self.values.copy()

    def restore(self, fields: Any) -> None:
        self.values = np.array(fields, np.float64).reshape(paired.SUM_COUNT)
        if not (self.values[:2] >= 0).all():
            raise ValueError("its paired sums are malformed")


class Comparison(Accumulator):
    """Whether model A is better than model B, from each event's label and both scores.

    Differences are A's metric minus B's, and paired, so luck that both models share cancels out.
    The settings are as in `BinaryMetrics`, and apply to both; `negative_sampling_rate` may also be
    a pair, A's and B's. An event that lacks either score is left out for both.

    >>> c = Comparison()
    >>> c.update_many([0, 0, 1, 1], [0.1, 0.2, 0.7, 0.8], [0.1, 0.4, 0.35, 0.8])
    >>> c.roc_auc_difference().value, c.b.roc_auc()
    (0.25, 0.75)
    >>> print(c.verdict())
    No verdict yet: 4 events hold too few of one class to compare log loss.
    """

    inputs = (BINARY_LABEL, Input("score_a", "score"), Input("score_b", "versus"))
    headline = ("roc_auc_difference", "log_loss_difference", "accuracy_difference")
    default_rules = ("roc_auc_a worsens 0.02", "calibration_ratio worsens 10%", "scores drift 0.1")

    _a = SubState[BinaryMetrics]()
    _b = SubState[BinaryMetrics]()
    _sums = SubState[_PairedSums]()
    _joint = SubState[JointHistogram]()

    def __init__(
        self,
        threshold: float | None = None,
        pos_label: Hashable = None,
        score_type: str = "probability",
        max_bins: int = 16384,
        *,
        missing: str = "error",
        negative_sampling_rate: float | Sequence[float] = 1.0,
    ) -> None:
        shared = threshold, pos_label, score_type, max_bins
        a, b = (
            BinaryMetrics(*shared, missing=missing, negative_sampling_rate=rate)
            for rate in _pair_of_rates(negative_sampling_rate)
        )
        self._rates = tuple(each.settings["negative_sampling_rate"] for each in (a, b))
        differing = {"negative_sampling_rate": self._rates} if len(set(self._rates)) > 1 else {}
        super().__init__(**(a.settings | differing))
        self._a, self._b = a, b
        self._sums = _PairedSums(a.threshold, is_logit=score_type == "logit")
        self._joint = JointHistogram(a.max_bins, is_probability=score_type == "probability")
        self._model, self._row_of = a, a.as_row  # reading a sub-state would flush
        self._short_batches = RowBuffer(3, MAX_SHORT_BATCHES)
        self._range = score_range(score_type)

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(array.nbytes for array in self._short_batches.values[:])

    @property
    def a(self) -> BinaryMetrics:
        """A snapshot of model A alone, with all its metrics and curves."""
        return self._a.copy()

    @property
    def b(self) -> BinaryMetrics:
        """A snapshot of model B alone."""
        return self._b.copy()

    def update(self, y_true: Any, score_a: Any, score_b: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        super().update(y_true, score_a, score_b, sample_weight)

    def as_row(
        self, y_true: Any, score_a: Any, score_b: Any, sample_weight: Any = 1.0
    ) -> tuple[Any, ...] | None:
        a, b = self._row_of(y_true, score_a, sample_weight), self._row_of(y_true, score_b)
        return a and b and (a[0], a[1], b[1], a[2])

    def check(self, y_true: Any, score_a: Any, score_b: Any, sample_weight: Any = None) -> Batch:
        a, b, lacking = as_numbers(score_a, "score_a"), as_numbers(score_b, "score_b"), None
        if len(a) != len(b):
            check_lengths(score_a=a, score_b=b)
        if not (all_within(a, *self._range) and all_within(b, *self._range)):
            check_scores(a, self._model.score_type, "score_a")
            check_scores(b, self._model.score_type, "score_b")
            lacking = skipped_events(self._missing, score_a=np.isnan(a), score_b=np.isnan(b))
        columns, *rest = self._model.check(
            y_true, a if lacking is None else np.where(lacking, np.nan, a), sample_weight
        )
        return Batch((*columns, b), *rest)

    def add(self, batch: Batch) -> None:
        with self._lock:
            is_plain = batch.size <= SHORT and batch.weights is batch.skipped is None
            if not is_plain or batch.context != self._model.binary_labels:
                self._count(batch)
            elif self._short_batches.append([column.copy() for column in batch.columns]):
                self.flush()

    def _flush(self) -> None:
        super()._flush()
        if self._short_batches.values:
            self._count(Batch(tuple(map(np.concatenate, self._short_batches.drain()))))

    def _count(self, batch: Batch) -> None:
        (labels, a, b), *rest = batch
        kept = batch.kept()[0]
        self._a.add(Batch((labels, a), *rest))
        self._b.add(Batch((labels, b), *rest))
        parts = parts_for(kept.size)
        states = [self, *(self.empty() for _ in parts[1:])]  # one for each thread to add to
        shares = [(each._sums, each._joint) for each in states]
        in_parallel(lambda at: self._pair(*shares[at], kept.take(parts[at])), range(len(parts)))
        for sums, joint in shares[1:]:
            self._sums.add_state(sums)
            self._joint.add_state(joint)

    def _pair(self, sums: _PairedSums, joint: JointHistogram, batch: Batch) -> None:
        for start in range(0, batch.size, CHUNK):
            chunk = batch if batch.size <= CHUNK else batch.take(slice(start, start + CHUNK))
            (labels, a, b), weights, *_ = chunk
            labels = contiguous(labels, np.uint8)
            a, b = map(self._correct, (contiguous(a), contiguous(b)), self._rates)
            weights = _ONES[: len(a)] if weights is None else contiguous(weights)
            squares = weights if batch.weights is None else weights * weights
            sums.add(labels, a, b, weights, squares)
            joint.add(labels, a, b, squares)

    def _correct(self, scores: Floats, rate: float) -> Floats:
        """The scores as the model's own state has counted them."""
        if rate == 1.0:
            return scores
        if self._settings["score_type"] == "logit":
            return scores + math.log(rate)
        return correct_downsampling(scores, rate)

    def update_many(
        self, y_true: Any, score_a: Any, score_b: Any, sample_weight: Any = None
    ) -> None:
        """Count a batch, whole or not at all."""
        with self._lock:
            self.add(self.check(y_true, score_a, score_b, sample_weight))

    def _auc_spread(self) -> Spread:
        gap = self._a.roc_auc() - self._b.roc_auc()
        cells, moments = self._joint.read()
        variance = paired.paired_delong(self._a.bins(), self._b.bins(), cells[:, 0], moments, gap)
        bounds = difference_bounds(self._a.roc_auc_bounds(), self._b.roc_auc_bounds())
        return Spread(gap, variance, "plain", self._a.has_thin_class(), bounds=bounds)

    def _loss_spread(self) -> Spread:
        check_probabilities(self._a.score_type)
        gap, variance = paired.mean_difference(self._sums.values, paired.LOSS)
        return Spread(gap, variance, "plain", self._a.has_thin_class())

    def _accuracy_spread(self) -> Spread:
        if self._a.threshold is None:
            raise NotApplicableError("Ranks have no default threshold. Give Comparison one.")
        gap, variance = paired.mean_difference(self._sums.values, paired.HITS)
        # Only the events on which the models disagree say anything.
        weight, squares = self._sums.values[:2].tolist()
        disputed = (
            squares and effective(weight, squares) * self._sums.values[paired.HITS + 2] / squares
        )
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

    @figure("ROC AUC of A", EACH_MODEL, heading="AUC of A")
    def roc_auc_a(self) -> float:
        """Model A's own AUC."""
        return self._a.roc_auc()

    @figure("ROC AUC of B", EACH_MODEL, heading="AUC of B")
    def roc_auc_b(self) -> float:
        """Model B's own AUC."""
        return self._b.roc_auc()

    def verdict(self, confidence: float = 0.95) -> Verdict:
        """Which model has the lower log loss. It stays valid however often you look."""
        with self._lock:
            gap, _, _, thin = self._loss_spread()[:4]
            reach = paired.sequence_reach(self._sums.values, check_confidence(confidence))
            interval = Interval((gap - reach, gap + reach), thin)
            a, b = self._a, self._b
            faults = gross_miscalibration(a), gross_miscalibration(b)
            return verdict_of(interval, a.log_loss(), b.log_loss(), self.count, faults)

    def served_scores(self) -> BinaryMetrics:
        return self._a

    def effective_counts(self) -> tuple[float, float]:
        return self._a.effective_counts()

    def spreads(self) -> dict[str, Spread]:
        with self._lock:
            spreads = {"roc_auc_difference": self._auc_spread()}
            if self._a.score_type != "rank":
                spreads["log_loss_difference"] = self._loss_spread()
            if self._a.threshold is not None:
                spreads["accuracy_difference"] = self._accuracy_spread()
            own = {"roc_auc_a": self._a, "roc_auc_b": self._b}
            return spreads | {name: model.spreads()["roc_auc"] for name, model in own.items()}

    def report(self, names: tuple[str, str] = ("A", "B")) -> Report:
        """Both models' metrics, their differences and the verdict, under the models' `names`."""
        state = self.copy()
        a, b = state.a, state.b
        differences: dict[str, Difference] = {
            name: getattr(state, name)() for name in state.spreads() if name in self.headline
        }
        ours, theirs = a.figures(), b.figures()
        rows = [
            {"figure": name, "title": a.FIGURES[name].title, "a": ours[name], "b": theirs[name]}
            for name in ours
        ]
        sentences, winner, sequence = [], None, None
        if a.score_type != "rank":
            verdict = state.verdict()
            sentences, winner, sequence = (
                verdict.sentences(names),
                verdict.winner,
                verdict.interval,
            )
        sentences.append(ranking_sentence(differences["roc_auc_difference"], names))
        of_whom = "" if names == ("A", "B") else f" of {names[0]} (A) and {names[1]} (B)"
        return Report(
            state,
            type(self).__name__ + of_whom,
            state.figures(),
            {name: difference.interval for name, difference in differences.items()},
            tables={
                "models": Table("Each model", {"title": "", "a": names[0], "b": names[1]}, rows)
            },
            details={
                "total_weight": a.total_weight,
                "names": list(names),
                "verdict": " ".join(sentences),
                "winner": winner,
                "log_loss_sequence_bounds": sequence,
                "p_values": {name: difference.p_value for name, difference in differences.items()},
            },
            notes=list(
                dict.fromkeys((*sentences, *ranking_notes(a), *ranking_notes(b), *state.caveats()))
            ),
        )

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        check_same_events(self._a, self._b)


def name_models(report: Report, names: tuple[str, str]) -> None:
    """Put in the models' names. Slices, windows and joins report their total as A and B."""
    named, unnamed = report.state.report(names), report.state.report().notes
    report.notes = [*named.notes, *(note for note in report.notes if note not in unnamed)]
    report.title = named.title
    report.tables |= named.tables
    report.details |= named.details


def _pair_of_rates(rates: Any) -> Sequence[Any]:
    if not np.ndim(rates):
        return rates, rates
    if len(rates) != 2:
        raise StreamMetricsError(
            Setting("negative_sampling_rate")
            + f" has {len(rates)} values. Give one for both models, or one for each."
        )
    return rates


def _tested(spread: Spread, confidence: float) -> Difference:
    interval = spread.interval(z_of(check_confidence(confidence)))
    p = p_value(spread.value, spread.variance)
    return Difference(spread.value, interval, p).within(spread.bounds)
