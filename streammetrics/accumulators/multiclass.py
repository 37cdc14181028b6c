"""`MulticlassMetrics`: every metric of a classifier that gives each class a probability."""

from __future__ import annotations

import itertools
import math
import struct
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ..core.accumulator import shortcut
from ..core.batch import Batch
from ..core.checks import as_weight, as_weights, check_choice, first, skipped_events
from ..core.class_names import infer_classes
from ..core.classes import MAX_CLASSES, Classes, as_label
from ..core.columns import as_array, check_lengths, scalar, size_of
from ..core.errors import UNUSUAL, InputError, Setting, StreamMetricsError, uncounted_error
from ..core.figures import PROBABILITIES, RANKING, NotApplicableError, figure
from ..core.inputs import CLASS_LABEL, Input
from ..core.layout import Ints
from ..core.pairs import RankTally
from ..core.report import Report
from ..core.row_buffer import RowBuffer
from ..core.score_rows import (
    CHUNK_SCORES,
    as_rows,
    buffer_rows,
    check_probabilities,
    column_labels,
    is_frame,
    is_frame_rows,
    parts_of,
    row_getter,
)
from ..core.state import check_max_bins, contiguous
from ..core.summary import SubState
from ..core.tally import PART, PART_BITS, WEIGHT, keys_of
from ..core.threads import EVENTS_PER_THREAD, in_parallel
from ..formulas import ranking
from ..formulas.bins import Floats
from ..formulas.classes import weighted_mean
from ..formulas.confusion import ratio
from ..formulas.intervals import Spread
from ..formulas.pointwise import loss_of
from ..formulas.rows import SLACK, UNRANKED, judge
from ..formulas.variances import class_loss_variance
from .binary import BinaryMetrics
from .class_histograms import OneVsRestHistograms, ProbabilityHistogram, revert_all, sum_histograms
from .class_ranking import SHORT_SCORES, ClassRanking
from .decisions import DecisionMetrics

REPORTED_TOP_K = (1, 2, 3, 5, 10)
MAX_PAIRED_CLASSES = 64
# TOP has the top probability, and whether it was right. OWN has the actual class's, whose binary
# log loss is the multiclass one.
TOP, OWN = range(2)
MAX_OWN_BINS = 1024  # they serve only the variance of the log loss
NO_DECISION = -1
MAX_UNSUMMED = 64  # buffered events whose losses are quicker to add up than to count
_MIN_SUM, _MAX_SUM = (
    1.0 - SLACK + 1e-9,
    1.0 + SLACK - 1e-9,
)  # `check` adds a row up in another order
_HEAD = struct.Struct("3d")
_SIGN_BYTES = slice(7 if sys.byteorder == "little" else 0, None, 8)  # ASCII unless one is negative


class MulticlassMetrics(DecisionMetrics, ClassRanking):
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
    headline = (
        *("roc_auc", "average_precision", "log_loss"),
        *("f1", "accuracy", "balanced_accuracy", "mcc"),
    )
    breakdown = ("log_loss", "roc_auc", "accuracy", "f1")
    losses = ("log_loss",)

    BUFFERED_SCORE_BYTES = 16  # a single event waits as bytes

    __slots__ = ("_buffer", "_columns")  # `update` finds these sooner than other attributes

    _ranks = SubState[RankTally]()
    _summaries = SubState[list[ProbabilityHistogram]]()
    _banks = SubState[OneVsRestHistograms]()  # these names are those of the byte format

    def __init__(
        self,
        labels: Iterable[Hashable] | None = None,
        max_bins: int = 16384,
        *,
        missing: str = "error",
        one_vs_one: bool = False,
    ) -> None:
        classes = Classes(labels, MAX_PAIRED_CLASSES if one_vs_one else MAX_CLASSES)
        max_bins, one_vs_one = check_max_bins(max_bins), bool(one_vs_one)
        super().__init__(
            classes, has_scores=True, missing=missing, max_bins=max_bins, one_vs_one=one_vs_one
        )
        self._ranks = RankTally(classes)
        self._summaries = [
            ProbabilityHistogram(max_bins=bins) for bins in (max_bins, min(max_bins, MAX_OWN_BINS))
        ]
        self._own = self._summaries[OWN]  # to be read without a flush
        self._banks = OneVsRestHistograms(classes, max_bins, one_vs_one)
        self._summed = 0, 0.0, 0.0  # how far `log_loss` has read the buffer, its loss and weight
        self._buffer = RowBuffer(1)
        self._set_columns()

    @property
    def max_bins(self) -> int:
        """The most bins that a histogram keeps."""
        return self._settings["max_bins"]

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        with self._lock:
            super().admit_labels(labels)
            self._follow_classes()

    def _follow_classes(self) -> None:
        if len(self._columns[0]) < len(self._classes.names):
            self._banks.grow()  # this also flushes the short batches, which have the old width
            self._set_columns()

    def _set_columns(self) -> None:
        """What `_packed_row` knows of the classes. It holds no lock, so this is replaced whole."""
        names, code_of = list(self._classes.names), dict(self._classes.code_of)
        is_positional = self._classes.is_declared or names == list(range(len(names)))
        heads = {label: _HEAD.pack(code, NO_DECISION, 1.0) for label, code in code_of.items()}
        layout, zeros = struct.Struct(f"{len(names)}d"), dict.fromkeys(names, 0.0)
        self._columns = heads, row_getter(names), layout.pack, zeros, is_positional
        self._buffer.capacity = buffer_rows(len(names), self.BUFFERED_SCORE_BYTES)

    # Single events

    def _packed_row(
        self, y_true: Any, y_score: Any, sample_weight: Any, y_pred: Any
    ) -> bytes | None:
        """`as_row` as float64: the class's code, the decision's, the weight, and the scores."""
        heads, pick, pack, zeros, is_positional = self._columns
        try:
            scores = y_score if type(y_score) is dict else _as_scores(y_score)
            if type(scores) is dict:
                row: Any = pick(scores if len(scores) == len(zeros) else _fill(scores, zeros))
            elif is_positional:
                row = scores
            else:
                return None
            packed, total = pack(*row), sum(row)
            if type(total) is not float:  # NumPy's numbers round otherwise
                total = sum(memoryview(packed).cast("d"))
            if not (total >= _MIN_SUM and total <= _MAX_SUM and packed[_SIGN_BYTES].isascii()):
                return None
            if y_pred is ... and sample_weight == 1.0:
                return heads[y_true] + packed
            code_of = self._classes.code_of
            decision = NO_DECISION if y_pred is ... else code_of[y_pred]
            if y_true in heads and decision < len(heads):
                return _HEAD.pack(code_of[y_true], decision, as_weight(sample_weight)) + packed
        except UNUSUAL:
            pass
        return None

    def as_row(
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, y_pred: Any = ...
    ) -> tuple[Any, ...] | None:
        if (row := self._packed_row(y_true, y_score, sample_weight, y_pred)) is None:
            return None
        (actual, decision, weight, *scores), names = memoryview(row).cast("d"), self._classes.names
        # Another state may have classes that were not declared in another order.
        given = scores if self._classes.is_declared else dict(zip(names, scores, strict=False))
        predicted = None if decision == NO_DECISION else names[int(decision)]
        return names[int(actual)], given, predicted, weight

    @shortcut
    def update(
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, y_pred: Any = ...
    ) -> None:
        """Count one event. `y_score` is a {label: probability} dict, or a row."""
        row = self._packed_row(y_true, y_score, sample_weight, y_pred)
        if row is None:
            with self._lock:
                return self.add(self._check_scored_event(y_true, y_score, sample_weight, y_pred))
        buffer = self._buffer
        buffer.values.append(row)  # a call to `buffer.append` would add a tenth to the time
        if len(buffer.values) >= buffer.capacity:
            self.flush()

    def _check_scored_event(self, y_true: Any, y_score: Any, weight: Any, y_pred: Any) -> Batch:
        decision = {} if y_pred is ... else {"y_pred": as_label(y_pred, "y_pred")}
        label, scores = as_label(y_true, "y_true"), _as_scores(y_score) or None
        return self._check_event(weight, y_true=label, y_score=scores, **decision)

    def _flush(self) -> None:
        self._flush_short_batches()
        if not self._buffer.values:
            return
        self._summed = 0, 0.0, 0.0
        [rows] = self._buffer.drain()
        if len(sizes := set(map(len, rows))) > 1:  # a class came in between, and had 0 before
            rows = [row.ljust(max(sizes), b"\0") for row in rows]
        events = np.frombuffer(b"".join(rows)).reshape(len(rows), -1)
        actual, decisions, weights = events[:, :3].T
        self._accumulate(
            actual.astype(np.int64),
            events[:, 3:].copy(),
            decisions=None if (decisions == NO_DECISION).all() else decisions.astype(np.int64),
            weights=None if (weights == 1.0).all() else weights.copy(),
        )

    def revert(
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, y_pred: Any = ...
    ) -> None:
        """Take back one event. Counts and bounds hold, but lost resolution does not return."""
        weight = as_weight(sample_weight)
        with self._lock:
            batch = self._check_scored_event(y_true, y_score, weight, y_pred)
            if batch.skipped is not None:
                self._skipped.take_back((y_true, y_score, weight))
            elif not self._take_back(batch, weight):
                raise uncounted_error((y_true, y_score, weight))

    def _take_back(self, batch: Batch, weight: float) -> bool:
        (rows, *columns), (labels, *names) = batch.columns, batch.context
        given = [each[column[0]] for column, each in zip(columns, names, strict=True)]
        if not self._classes.code_of.keys() >= {*labels, *given}:
            return False
        actual, *decision = self._classes.admit_all(given).tolist()
        by_class, *found = self._judge(np.array([actual]), rows, self._classes.admit_all(labels))
        top, highest, own, rank = (column.item() for column in found)
        cell = actual << PART_BITS | (decision[0] if decision else top)
        tallies = ((self._cells, cell), (self._ranks, actual << PART_BITS | rank))
        entries = [
            (self._summaries[TOP], top == actual, highest),
            (self._summaries[OWN], True, own),
            *self._banks.entries(actual, by_class.ravel().tolist()),
        ]
        is_held = all(tally.holds(key, weight) for tally, key in tallies)
        if not (is_held and revert_all(entries, weight)):
            return False
        for tally, key in tallies:
            tally.take_back(key, weight)
        return True

    # Batches

    def update_many(
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, y_pred: Any = None
    ) -> None:
        """Count a batch, whole or not at all.

        `y_score` is a matrix, a data frame, a list of dicts, or a dict of columns.
        """
        with self._lock:
            self.add(self.check(y_true, y_score, sample_weight, y_pred=y_pred))

    def check(
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, y_pred: Any = None
    ) -> Batch:
        labelled = {"y_true": self._classes.factorize(y_true, "y_true")}
        if y_pred is not None:
            labelled["y_pred"] = self._classes.factorize(y_pred, "y_pred")
        codes = {field: column for field, (column, _) in labelled.items()}
        rows, names = as_rows(y_score, "y_score")
        weights = as_weights(sample_weight)
        check_lengths(**codes, y_score=rows, sample_weight=weights)
        known = self._classes.names
        absent = {field: each < 0 for field, (each, seen) in labelled.items() if seen is not known}
        absent["y_score"], skipped = check_probabilities(rows), None
        if any(map(np.count_nonzero, absent.values())):
            skipped = skipped_events(self._missing, **absent)
        actual, actual_names = labelled["y_true"]
        with self._lock:
            labels: Sequence[Hashable] = []
            if len(rows) and (skipped is None or not skipped.all()):
                is_table = is_frame(y_score) or is_frame_rows(y_score)
                if names and not self._classes.is_declared:
                    names = infer_classes(names, [*known, *actual_names])
                labels = column_labels(self._classes, rows.shape[1], names, is_table, "y_score")
                if not self._classes.is_declared and (names is None or is_table):
                    _check_scored(actual, actual_names, labels, skipped)
            self._classes.check_columns(skipped, y_score=(None, labels), **labelled)
        context = (labels, *(names for _, names in labelled.values()))
        return Batch((rows, *codes.values()), weights, skipped, None, context)

    def add(self, batch: Batch) -> None:
        ((rows, *columns), weights, _, _, (labels, *names)), skipped = batch.kept()
        classes = self._classes
        with self._lock:
            if skipped:
                self._skipped.count += skipped
            if not len(rows):
                return
            codes = None if list(labels) == classes.names else classes.admit_all(labels)
            actual, *decisions = map(classes.recode, columns, names)
            self._follow_classes()
            if (
                rows.size <= SHORT_SCORES
                and weights is codes is None
                and not decisions
                and rows.shape[1] == len(classes.names)
            ):
                return self._accumulate_later(actual, rows)
            step = min(CHUNK_SCORES // len(classes.names), EVENTS_PER_THREAD)
            for start in range(0, len(rows), step):
                chunk = slice(start, start + step)
                self._accumulate(
                    actual[chunk],
                    contiguous(rows[chunk], rows.dtype.type),
                    codes,
                    decisions[0][chunk] if decisions else None,
                    None if weights is None else contiguous(weights[chunk]),
                )

    def _accumulate(
        self,
        actual: Ints,
        scores: np.ndarray,
        codes: Ints | None = None,
        decisions: Ints | None = None,
        weights: Floats | None = None,
    ) -> None:
        """Count events, in this state's codes. `codes` has each column's, unless in order."""
        codes = np.arange(scores.shape[1]) if codes is None else codes
        by_class, top, highest, own, ranks = self._judge(actual, scores, codes)
        self._banks.add(actual, by_class, weights)
        summaries, shifted = self._summaries, actual << PART_BITS
        summaries[TOP].add(Batch(((top == actual).view(np.uint8), highest), weights))
        summaries[OWN].add(Batch((np.ones(len(own), np.uint8), own), weights))
        self._ranks.add(shifted | ranks, weights)
        predicted = top if decisions is None else np.where(decisions == NO_DECISION, top, decisions)
        self._cells.add(shifted | predicted, weights)

    def _judge(self, actual: Ints, rows: np.ndarray, codes: Ints) -> tuple[Any, ...]:
        """The scores class by class, then the verdicts of `judge`."""
        order, events = self._classes.order(), len(rows)
        by_class = (np.empty if len(codes) == len(order) else np.zeros)((len(order) + 1, events))
        by_class[-1] = 0.0  # a class still to come
        verdicts = np.empty((4, events))
        spans = [(part.start, part.stop) for part in parts_of(rows)]
        in_parallel(lambda span: judge(rows, codes, actual, order, span, by_class, verdicts), spans)
        top, highest, own, ranks = verdicts
        return by_class, top.astype(np.int64), highest, own, ranks.astype(np.int64)

    # Metrics

    def _histograms(self) -> Sequence[BinaryMetrics]:
        return self._banks.groups[0]

    def top_label(self) -> BinaryMetrics:
        """Each event's highest probability, against whether that class was right."""
        with self._lock:
            return sum_histograms(self._summaries[TOP])

    @figure("Log loss", PROBABILITIES, "lower")
    def log_loss(self) -> float:
        """The mean of minus the logarithm of the actual class's probability, in nats."""
        with self._lock:
            (loss, weight), own = self._sum_buffered_losses(), self._own
            if not weight:
                return own.log_loss()
            if counted := own.total_weight:
                loss += own.log_loss() * counted
            return loss / (counted + weight)

    def _sum_buffered_losses(self) -> tuple[float, float]:
        """A reading after every event must not take each one through every class's histogram."""
        rows = self._buffer.values
        if self._short_batches.values or len(rows) - self._summed[0] > MAX_UNSUMMED:
            self.flush()
        (start, loss, weight), end = self._summed, len(rows)
        for row in rows[start:end]:
            event = memoryview(row).cast("d")
            loss, weight = loss + event[2] * loss_of(event[3 + int(event[0])]), weight + event[2]
        self._summed = end, loss, weight
        return loss, weight

    @figure("Brier score", PROBABILITIES, "lower")
    def brier_score(self, scale_by_half: bool | str = "auto") -> float:
        """The mean squared error of the probabilities, summed over the classes.

        "auto" halves that for two classes, as if the problem were binary.
        """
        check_choice("scale_by_half", scale_by_half, ("auto", True, False))
        with self._lock:
            total = math.fsum(histogram.brier_score() for histogram in self._histograms())
            if scale_by_half == "auto":
                scale_by_half = len(self._classes.names) < 3
            return total / 2 if scale_by_half else total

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
            rows, places = self._ranks.rows(), self._classes.order().argsort()
        actual, ranks = np.divmod(keys_of(rows), PART + 1)
        later_classes = len(places) - 1 - places[actual]
        ranks = np.where(ranks >= UNRANKED, ranks - UNRANKED + later_classes, ranks)
        return ratio(math.fsum(rows[ranks < k, WEIGHT]), math.fsum(rows[:, WEIGHT]))

    @figure("One-against-one ROC AUC", RANKING)
    def one_vs_one_auc(self, average: str = "macro") -> float:
        """Hand and Till's mean AUC over the pairs of classes that are present."""
        if not self._settings["one_vs_one"]:
            raise NotApplicableError(
                "This metric needs "
                + Setting("one_vs_one")
                + ", as in MulticlassMetrics(one_vs_one=True)."
            )
        check_choice("average", average, ("macro", "weighted"))
        aucs, weights = [], []
        with self._lock:
            support, by_actual = self.support(), self._banks.groups[1:]
            present = zip(self._classes.order()[support > 0], support[support > 0], strict=True)
            for (one, weight), (other, other_weight) in itertools.permutations(present, 2):
                bins = sum_histograms(by_actual[one][one], by_actual[other][one]).bins()
                aucs.append(ranking.roc_auc_with_bounds(bins)[0])
                weights.append(1.0 if average == "macro" else weight + other_weight)
        return weighted_mean(np.array(aucs), np.array(weights))

    def spreads(self) -> dict[str, Spread]:
        return self._at_one_moment(MulticlassMetrics._spreads)

    def _spreads(self) -> dict[str, Spread]:
        spreads, loss = super().spreads(), self.log_loss()
        variance = class_loss_variance([each.bins() for each in self._ordered_histograms()], loss)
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


def _fill(scores: dict[Any, Any], zeros: dict[Any, float]) -> dict[Any, Any]:
    """With 0 for each class that is left out. KeyError if it names a new one."""
    if len(filled := zeros | scores) > len(zeros):
        raise KeyError
    return filled


def _as_scores(y_score: Any) -> Any:
    """One event's scores as a dict, a list or a tuple, which is empty if they are missing."""
    if type(y_score) is np.ndarray and y_score.ndim == 1:
        return y_score.tolist()
    if type(y_score) in (list, tuple) and y_score and type(y_score[0]) is float:
        return y_score
    if hasattr(y_score, "to_dict"):  # a row of a pandas frame
        return y_score.to_dict()
    if y_score is None or isinstance(y_score, Mapping):
        return dict(y_score or {})
    is_row = size_of(y_score) is not None and not isinstance(y_score, str | bytes | Set)
    if not is_row or (y_score := as_array(y_score, "y_score")).ndim != 1:
        remedy = "Pass a {label: probability} dict, or a row. For many, call update_many."
        raise InputError("y_score", scalar(y_score), "not one event's scores", None, remedy)
    return y_score.tolist()


def _no_column_error(label: Hashable, columns: Sequence[Any], position: int | None) -> InputError:
    shown = ", ".join(map(repr, columns[:4])) + ", ..." * (len(columns) > 4)
    problem = f"not one of the score columns' classes ({shown})"
    remedy = "Give the class of each column, in order, as {setting}."
    return InputError("y_true", label, problem, position, remedy, "labels")


def _check_scored(
    codes: np.ndarray, names: list[Hashable], columns: Sequence[Any], skipped: np.ndarray | None
) -> None:
    """Columns that only seem to be classes would score every actual class 0, unnoticed."""
    scored = set(columns)
    if not scored.issuperset(names):
        is_unscored = np.array([name not in scored for name in names] + [False])[codes]
        position = first(is_unscored if skipped is None else is_unscored & ~skipped)
        if position is not None:
            raise _no_column_error(names[codes[position]], columns, position)
