"""`MultilabelMetrics`: events that have any number of labels at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ..core.batch import Batch
from ..core.checks import (
    all_within,
    as_weight,
    as_weights,
    first,
    outside,
    score_error,
    score_range,
    skipped_events,
)
from ..core.classes import Classes
from ..core.columns import FLOAT_TYPES, KERNEL_TYPES, as_array, check_lengths
from ..core.errors import UNUSUAL, InputError, Setting, StreamMetricsError, uncounted_error
from ..core.figures import PROBABILITIES, figure
from ..core.inputs import Input
from ..core.layout import Ints
from ..core.report import Report
from ..core.score_rows import (
    CHUNK_SCORES,
    as_rows,
    buffer_rows,
    column_labels,
    is_frame,
    plain_rows,
    row_getter,
)
from ..core.state import CHUNK, check_max_bins, contiguous
from ..core.summary import SubState
from ..core.tally import PART, PART_BITS, SQUARES, WEIGHT, SkipCount, Tally, keys_of
from ..formulas import confusion
from ..formulas.bins import Floats
from ..formulas.classes import ClassCounts, weighted_mean
from ..formulas.intervals import Spread, share_of_events
from .binary import BinaryMetrics
from .class_histograms import add_to_each, bins_each, revert_all
from .class_metrics import DECISIONS
from .class_ranking import SHORT_SCORES, ClassRanking
from .class_report import class_report

_TRUTHS, _ROWS = frozenset((0, 1)), (list, tuple)


class MultilabelMetrics(ClassRanking):
    """A binary problem for each label, and the metrics of whole events.

    An event's labels are a set, a {label: 0 or 1} dict, or a row of 0s and 1s in the order of
    `labels`. Its scores come in the same forms, so hard predictions are scores of 0 and 1. The
    other settings are as in `BinaryMetrics`. `average="samples"` averages over the events.

    >>> m = MultilabelMetrics(["news", "sport"])
    >>> m.update({"news"}, {"news": 0.9, "sport": 0.7})
    >>> m.update_many([[1, 1]], [[0.8, 0.6]])
    >>> m.hamming_loss(), m.subset_accuracy(), m.precision(average="samples")
    (0.25, 0.5, 0.75)
    """

    inputs = (Input("y_true", "label", "row"), Input("y_score", "score", "row"))
    headline = ("roc_auc", "average_precision", "log_loss", "f1")
    breakdown = ("log_loss", "roc_auc", "f1", "average_precision")
    losses = ("log_loss",)

    AVERAGES = ("micro", "macro", "weighted", "samples")

    _parts = SubState[list[BinaryMetrics]]()
    _outcomes = SubState[Tally]()  # events by their numbers of false, missed and found labels
    _skipped = SubState[SkipCount]()

    def __init__(
        self,
        labels: Iterable[Hashable],
        threshold: float | None = None,
        score_type: str = "probability",
        max_bins: int = 16384,
        *,
        missing: str = "error",
    ) -> None:
        self._classes = Classes([] if labels is None else labels)
        max_bins = check_max_bins(max_bins)
        bins = bins_each(max_bins, len(self._classes.names))
        like = BinaryMetrics(threshold, None, score_type, bins, missing=missing)
        if like.threshold is None:
            raise StreamMetricsError(
                "Ranks have no default " + Setting("threshold") + ". Give one."
            )
        super().__init__(
            labels=self.labels,
            threshold=like.threshold,
            score_type=score_type,
            max_bins=max_bins,
            missing=missing,
        )
        self._threshold, self._score_type = like.threshold, score_type
        self._parts = [like.empty() for _ in self._classes.names]
        self._outcomes, self._skipped = Tally(), SkipCount()
        self._range, self._width = score_range(score_type), len(self._classes.names)
        self._pick = row_getter(self._classes.names)
        self._buffer.capacity = self._buffer.width * buffer_rows(
            self._width, self.BUFFERED_SCORE_BYTES
        )

    @property
    def labels(self) -> list[Any]:
        """The labels, in the order of every row and array."""
        return list(self._classes.names)

    @property
    def skipped(self) -> int:
        return self._skipped.count

    @property
    def is_weighted(self) -> bool:
        """True once any event has come with a weight."""
        return self._outcomes.is_weighted

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        """Its labels are all declared, and the parts' own are 0 and 1."""
        self._classes.check(y_true=labels)

    # Single events

    def _in_label_order(self, item: Any, field: str, position: int | None = None) -> Any:
        """A dict or a collection of labels as a row. Any other row stays as it is."""
        if type(item) is np.ndarray and item.dtype.kind in "biuf":
            return item.tolist()
        if type(item) is list and item and not isinstance(item[0], str):
            return item
        if type(item) is dict and len(item) == self._width:
            try:
                return self._pick(item)
            except KeyError:
                pass
        if hasattr(item, "toarray"):  # a row of a sparse matrix
            return item.toarray().ravel().tolist()
        if hasattr(item, "to_dict") and hasattr(item, "keys"):  # a row of a pandas frame
            if self._classes.code_of.keys().isdisjoint(item.keys()):
                return item.tolist()
            item = item.to_dict()  # its columns may be in any order
        is_names = isinstance(item, list | tuple) and all(isinstance(name, str) for name in item)
        if not (is_names or isinstance(item, Set | Mapping)):
            return item
        is_partial = not isinstance(item, Mapping) or len(item) < self._width
        if is_partial and field == "y_score" and self._score_type != "probability":
            raise InputError(field, item, f"but every label needs a {self._score_type}", position)
        values = item if isinstance(item, Mapping) else dict.fromkeys(item, 1.0)
        if not self._classes.code_of.keys() >= values.keys():
            label = next(label for label in values if label not in self._classes.code_of)
            raise InputError(
                field, label, "not a label", position, "Add it to {setting}.", "labels"
            )
        return [values.get(label, 0.0) for label in self._classes.names]

    def as_row(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> tuple[Any, ...] | None:
        low, high = self._range
        try:
            truths = self._in_label_order(y_true, "y_true")
            scores = self._in_label_order(y_score, "y_score")
            if not (type(truths) in _ROWS and type(scores) in _ROWS):
                return None
            if type(total := sum(scores)) not in (float, int):  # a tensor can change
                scores = [*map(float, scores)]
            rising = sorted(scores)  # quicker than min and max
            is_valid = (
                len(truths) == len(scores) == self._width
                and _TRUTHS.issuperset(truths)
                and low <= rising[0]
                and rising[-1] <= high
                and not math.isnan(total)
            )
            return (tuple(truths), tuple(scores), as_weight(sample_weight)) if is_valid else None
        except UNUSUAL:
            return None

    def update(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        row = self.as_row(y_true, y_score, sample_weight)
        if row is None:
            self.add(self._check_event(sample_weight, y_true=y_true, y_score=y_score))
        elif self._buffer.append(row):
            self.flush()

    def _flush(self) -> None:
        super()._flush()
        self._flush_short_batches()

    def revert(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> None:
        """Take back one event. Counts and bounds hold, but lost resolution does not return."""
        weight = as_weight(sample_weight)
        batch = self._check_event(weight, y_true=y_true, y_score=y_score)
        with self._lock:
            if batch.skipped is not None:
                return self._skipped.take_back((y_true, y_score, weight))
            key = self._by_label(*batch.columns)[2].item()
            labels, scores = (column[0].tolist() for column in batch.columns)
            entries = list(zip(self._parts, labels, scores, strict=True))
            if not (self._outcomes.holds(key, weight) and revert_all(entries, weight)):
                raise uncounted_error((y_true, y_score, weight))
            self._outcomes.take_back(key, weight)

    # Batches

    def update_many(self, y_true: Any, y_score: Any, sample_weight: Any = None) -> None:
        """Count a batch, whole or not at all: matrices, data frames, or lists of sets or dicts."""
        self.add(self.check(y_true, y_score, sample_weight))

    def _as_matrix(self, values: Any, field: str) -> np.ndarray:
        is_matrix = type(values) is np.ndarray and values.shape[1:] == (self._width,)
        if is_matrix and values.dtype in (KERNEL_TYPES if field == "y_true" else FLOAT_TYPES):
            return values
        if type(values) is list and values and type(values[0]) is tuple:  # as `as_row` gives them
            plain = plain_rows(values, field)
            if plain is not None and plain[0].shape[1] == self._width:
                return plain[0]
        if not (is_frame(values) or isinstance(values, Mapping) or hasattr(values, "toarray")):
            values = values if isinstance(values, list) else as_array(values, field)
            if isinstance(values, list) or (values.ndim == 1 and values.dtype == object):
                values = [self._in_label_order(item, field, at) for at, item in enumerate(values)]
        rows, names = as_rows(values, field)
        if names == []:  # no event has a row
            return np.full((len(rows), self._width), np.nan)
        labels = column_labels(self._classes, rows.shape[1], names, is_frame(values), field)
        if labels == self._classes.names:
            return rows
        column_of = {label: column for column, label in enumerate(labels)}
        if unmatched := column_of.keys() ^ self._classes.code_of.keys():
            label = unmatched.pop()
            raise InputError(field, label, "not both a column and one of the labels")
        return rows[:, [column_of[label] for label in self._classes.names]]

    def check(self, y_true: Any, y_score: Any, sample_weight: Any = None) -> Batch:
        truths, scores = self._as_matrix(y_true, "y_true"), self._as_matrix(y_score, "y_score")
        weights = as_weights(sample_weight)
        check_lengths(y_true=truths, y_score=scores, sample_weight=weights)
        is_present = truths == 1
        if np.count_nonzero(truths) == np.count_nonzero(is_present) and all_within(
            scores.ravel(), *self._range
        ):
            return Batch((is_present, scores), weights)
        no_truth, no_score = np.isnan(truths), np.isnan(scores)
        if (cell := first(~(is_present | (truths == 0) | no_truth))) is not None:
            remedy = "Pass a row of 0s and 1s, or a set of labels."
            position = cell // self._width
            raise InputError("y_true", float(truths.flat[cell]), "not 0 or 1", position, remedy)
        if (cell := first(outside(scores, *self._range) & ~no_score)) is not None:
            raise score_error("y_score", float(scores.flat[cell]), cell // self._width)
        skipped = skipped_events(self._missing, y_true=no_truth.any(1), y_score=no_score.any(1))
        return Batch((is_present, scores), weights, skipped)

    def _by_label(self, is_present: np.ndarray, scores: np.ndarray) -> tuple[Any, Floats, Ints]:
        """The truths and scores with a row for each label, and each event's key in the tally."""
        is_present, scores = contiguous(is_present.T, bool), contiguous(scores.T)
        is_flagged = scores >= self._threshold
        false, missed, found = (
            np.add.reduce(each, axis=0, dtype=np.uint16).astype(np.int64)
            for each in (is_flagged > is_present, is_flagged < is_present, is_flagged & is_present)
        )
        return is_present, scores, (false << PART_BITS | missed) << PART_BITS | found

    def add(self, batch: Batch) -> None:
        ((is_present, scores), weights, *_), skipped = batch.kept()
        with self._lock:
            if skipped:
                self._skipped.count += skipped
            if weights is None and scores.size <= SHORT_SCORES:
                self._accumulate_later(is_present, scores)
            else:
                self._accumulate(is_present, scores, weights)

    def _accumulate(
        self, actual: np.ndarray, scores: np.ndarray, weights: Floats | None = None
    ) -> None:
        step = min(CHUNK_SCORES // self._width, CHUNK)
        for start in range(0, len(scores), step):
            chunk = slice(start, start + step)
            some = None if weights is None else contiguous(weights[chunk])
            labels, by_label, keys = self._by_label(actual[chunk], scores[chunk])
            self._outcomes.add(keys, some)
            add_to_each(self._parts, labels, by_label, some)

    # Metrics

    def _histograms(self) -> Sequence[BinaryMetrics]:
        return self._parts

    def class_counts(self) -> ClassCounts:
        """A snapshot of each label's confusion counts."""
        with self._lock:
            counts = np.array([part.confusion_counts() for part in self._parts]).T
        tn, fp, fn, tp = counts
        return ClassCounts(self.labels, tn, fp, fn, tp, np.ones(len(tn), bool))

    def _event_counts(self) -> tuple[tuple[Floats, ...], Floats]:
        """tn, fp, fn and tp over the labels of each kind of event, and that kind's weight."""
        with self._lock:
            rows = self._outcomes.rows()
        rows = rows[keys_of(rows).argsort()]
        fp, fn, tp = (1.0 * (keys_of(rows) >> part * PART_BITS & PART) for part in (2, 1, 0))
        return (self._width - fp - fn - tp, fp, fn, tp), rows[:, WEIGHT]

    def _average(
        self, formula: Callable[..., Any], average: str | None, pos_label: Hashable
    ) -> Any:
        if average != "samples":
            return super()._average(formula, average, pos_label)
        counts, weights = self._event_counts()
        return weighted_mean(formula(*counts), weights)

    @figure("Subset accuracy", DECISIONS)
    def subset_accuracy(self) -> float:
        """The share of events with every label right."""
        return self._average(lambda tn, fp, fn, tp: 1.0 * (fp + fn == 0), "samples", None)

    @figure("Hamming loss", DECISIONS, "lower")
    def hamming_loss(self) -> float:
        """The share of all decisions that are wrong."""
        return confusion.error_rate(*self.class_counts().pooled)

    @figure("Log loss", PROBABILITIES, "lower")
    def log_loss(self) -> float:
        """The mean of the labels' binary log losses."""
        with self._lock:
            return confusion.mean_of_defined(part.log_loss() for part in self._parts)

    @figure("Brier score", PROBABILITIES, "lower")
    def brier_score(self) -> float:
        """The mean of the labels' Brier scores."""
        with self._lock:
            return confusion.mean_of_defined(part.brier_score() for part in self._parts)

    def spreads(self) -> dict[str, Spread]:
        with self._lock:
            count, rows = self.count, self._outcomes.rows()
        is_right = keys_of(rows) <= PART  # no label is false or missed
        right, wrong = rows[is_right].sum(axis=0), rows[~is_right].sum(axis=0)
        sums = right[WEIGHT], wrong[WEIGHT], right[SQUARES], wrong[SQUARES]
        return {"subset_accuracy": share_of_events(*sums, count)}

    def approximations(self) -> dict[str, Any]:
        return {"roc_auc_bounds": self.roc_auc_bounds()}

    def report(self) -> Report:
        return class_report(self.copy(), "Multilabel classification", "Label")
