"""`BinaryMetrics`: every metric of a binary classifier."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any, Self

import numpy as np

from ..core import layout as at
from ..core import running_auc
from ..core.accumulate import SHORT, accumulate, accumulate_if_valid, accumulate_one, take_back
from ..core.accumulator import Accumulator, overrides, shortcut
from ..core.batch import Batch
from ..core.checks import (
    MAX_WEIGHT,
    as_weight,
    as_weights,
    check_counts,
    check_scores,
    check_threshold,
    missing_error,
    score_error,
    score_range,
    skipped_events,
)
from ..core.columns import (
    FLOAT_TYPES,
    PLAIN_NUMBERS,
    as_floats,
    as_hashable,
    as_native,
    as_number,
    as_numbers,
    check_lengths,
    is_missing,
    scalar,
    size_of,
)
from ..core.errors import UNUSUAL, InputError, Setting, StreamMetricsError, uncounted_error
from ..core.histogram import fit_to_budget, merged, read_bins, scaled
from ..core.inputs import BINARY_LABEL, SCORE
from ..core.labels import BinaryLabels
from ..core.layout import State
from ..core.packing import packed, unpacked
from ..core.report import Matrix, Report
from ..core.row_buffer import MAX_ROWS
from ..core.state import (
    BIN_LIMIT,
    LONG,
    NO_WEIGHTS,
    add_events,
    add_long,
    check_max_bins,
    contiguous,
    emptied,
    lower_limits,
    new_state,
)
from ..formulas import ranking
from ..formulas.bins import Bins, Floats
from ..formulas.intervals import (
    Spread,
)
from ..formulas.jit import EntryPoint
from .binary_columns import BinaryColumns
from .binary_figures import BinaryFigures
from .binary_report import ranking_notes, threshold_notes
from .ranking import RankingMetrics

DEFAULT_THRESHOLDS = {"probability": 0.5, "logit": 0.0}
MAX_RUNNING_GAP = 32  # events between readings of the AUC, up to which it is kept running

_NUMBERS, _PLAIN_LABELS = PLAIN_NUMBERS | {np.float32}, (bool, int, str)
_ARRAY, _LABEL_TYPES = np.ndarray, frozenset(map(np.dtype, "?bBiqfd"))
_BOTH_LABELS = np.array((0, 1), np.uint8)
_OPEN_RANGE = {"probability": (-5e-324, math.nextafter(1.0, 2.0))}
_SUMS: Any = struct.Struct(f"{8 * at.TN}x7d").unpack_from
_SQUARES: Any = struct.Struct(f"{8 * at.CONFUSION_SQUARES}x4d").unpack_from
# Kernels cannot stand in for a subclass that overrides any of these.
_STATE_METHODS = (
    *("check", "check_counts", "as_row", "add", "update", "update_many", "update_counts"),
    *("merge", "check_merge", "add_state", "_merge", "copy", "scale"),
    *("limit_bins", "budget_bins"),
    *("with_threshold", "dump", "_dump", "restore", "_restore", "__getstate__", "__setstate__"),
)


_accumulate_one = EntryPoint(accumulate_one, np.empty(1), 0, 0.0)
_update_auc = EntryPoint(running_auc.update_auc, np.empty(1), np.empty((2, 2)), 0, 0.0, 0)


class BinaryMetrics(BinaryFigures, Accumulator, RankingMetrics):
    """Confusion counts, losses, calibration and ranking metrics of a stream of scored events.

    A score at or above `threshold` is a positive prediction; it defaults to 0.5 for probabilities
    and 0 for logits. `score_type` is "probability", "logit" or "rank" (any real score). Labels
    other than 0/1, False/True and -1/+1 need `pos_label`. Ranking metrics are exact up to
    `max_bins` distinct scores. `missing="skip"` counts events that lack a label or a score instead
    of refusing them. If the model trained on only a share of the negatives, give that share as
    `negative_sampling_rate`, and each score is corrected on its way in.

    >>> m = BinaryMetrics()
    >>> m.update_many([0, 0, 1], [0.1, 0.4, 0.35])
    >>> m.update(1, 0.8)
    >>> m.roc_auc(), m.recall()
    (0.75, 0.5)
    """

    inputs = (BINARY_LABEL, SCORE)
    headline = (
        *("roc_auc", "average_precision", "log_loss", "calibration_ratio"),
        *("f1", "accuracy", "balanced_accuracy", "mcc"),
    )
    breakdown = (
        *("actual_rate", "calibration_ratio", "log_loss", "roc_auc"),
        *("accuracy", "f1", "average_precision"),
    )
    losses = ("log_loss", "error_rate")
    default_rules = ("roc_auc worsens 0.02", "calibration_ratio worsens 10%", "scores drift 0.1")
    is_retunable = is_kernel_state = reads_in_bulk = True
    _HAS_OWN_CONSTRUCTOR = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.reads_in_bulk = False  # it may have metrics of its own
        cls._HAS_OWN_CONSTRUCTOR = overrides(cls, BinaryMetrics, "__new__", "__init__", "empty")
        if cls._SUB_STATES or overrides(cls, BinaryMetrics, *_STATE_METHODS):
            cls.is_kernel_state = False

    def __init__(
        self,
        threshold: float | None = None,
        pos_label: Hashable = None,
        score_type: str = "probability",
        max_bins: int = 16384,
        *,
        missing: str = "error",
        negative_sampling_rate: float = 1.0,
    ) -> None:
        if threshold is None:
            threshold = DEFAULT_THRESHOLDS.get(score_type)
        else:
            threshold = check_threshold(threshold, score_type)
        rate = as_number(negative_sampling_rate, "negative_sampling_rate")
        if not 0.0 < rate <= 1.0 or (score_type == "rank" and rate != 1.0):
            raise StreamMetricsError(
                Setting("negative_sampling_rate")
                + f" is {rate!r}; it must be above 0 and at most 1, "
                "and it corrects only probabilities and logits."
            )
        labels = BinaryLabels(as_hashable(pos_label, "pos_label"))
        state = new_state(max_bins, score_type, threshold, rate)
        self._start(state, score_type, threshold, missing, labels)

    def _start(
        self, state: State, score_type: str, threshold: Any, missing: str, labels: BinaryLabels
    ) -> None:
        super().__init__(missing=missing)
        self._state = state
        self._score_type, self._threshold, self._threshold_used = score_type, threshold, threshold
        self._below, self._above = _OPEN_RANGE.get(score_type, (-math.inf, math.inf))
        # Appending is atomic, so `update` needs no lock. Only the lock's holder removes.
        self._negatives: list[float] = []
        self._positives: list[float] = []
        self._weighted: list[float] = []  # label, score, weight, label, ...
        # What the last reading found. Whoever changes the state sets these two to None.
        self._recent_sums: tuple[float, ...] | None = None
        self._auc_cache: Floats | None = None
        self._auc, self._count_at_auc = math.nan, 0
        self._set_labels(labels)

    # What the state is

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "threshold": self._threshold,
            "pos_label": self._labels.pos_label,
            "score_type": self._score_type,
            "max_bins": self.max_bins,
            "missing": self._missing,
            "negative_sampling_rate": self._state.item(at.SAMPLING_RATE),
        }

    @property
    def score_type(self) -> str:
        """What the scores are: "probability", "logit" or "rank"."""
        return self._score_type

    @property
    def max_bins(self) -> int:
        """The most bins that a histogram keeps."""
        return self._field(at.MAX_BINS)

    @property
    def threshold(self) -> float | None:
        """The score from which an event is flagged as positive, or None for ranks without one."""
        return self._threshold

    @property
    def threshold_used(self) -> float | None:
        """Where the confusion counts were really cut: `threshold`, unless it is approximate."""
        return self._threshold_used

    @property
    def threshold_is_approximate(self) -> bool:
        """True if `with_threshold` had to move the cut to the edge of a bin."""
        return self._threshold_used != self._threshold

    @property
    def count(self) -> int:
        with self._lock:
            self._sums()
            return self._field(at.NEGATIVE_COUNT) + self._field(at.POSITIVE_COUNT)

    @property
    def skipped(self) -> int:
        self._flush_deferred()
        return self._field(at.SKIPPED)

    @property
    def total_weight(self) -> float:
        """The sum of the events' weights, which is `count` if none were given."""
        return math.fsum(self._sums()[:4])

    @property
    def is_weighted(self) -> bool:
        """True once any event has come with a weight."""
        with self._lock:
            return bool(self._weighted) or self._field(at.ROW_WIDTH) == at.WEIGHTED_ROW

    @property
    def nbytes(self) -> int:
        """The memory that the counts and the histogram take."""
        buffer = len(self._negatives) + len(self._positives) + len(self._weighted)
        auc_cache = 0 if (held := self._auc_cache) is None else held.nbytes
        return super().nbytes + self._state.nbytes + 32 * buffer + auc_cache

    @property
    def binary_labels(self) -> BinaryLabels:
        """The positive label, and the negative one once it has been seen."""
        return self._labels

    @property
    def label_space(self) -> list[Hashable]:
        self._flush_deferred()
        return [] if self._labels.negative is None else [self._labels.negative]

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        with self._lock:
            known = self._labels
            for position, label in enumerate(labels):
                known = known.admitting(label, position)
            self._set_labels(known)

    def _set_labels(self, labels: BinaryLabels) -> None:
        self._labels = labels
        self._buffer_of = {labels.positive: self._positives}
        if labels.negative is not None:
            self._buffer_of[labels.negative] = self._negatives
        self._label_of = {label: label for label in self._buffer_of}
        self._limits = labels.limits(self._score_type)

    def _field(self, field: int) -> int:
        return int(self._state.view(np.int64)[field])

    # Taking single events, which are buffered by label

    @shortcut
    def update(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        try:
            if (
                isinstance(y_score, float)
                and sample_weight == 1.0
                and self._below < y_score  # two comparisons are quicker than a chain
                and y_score < self._above
            ):
                buffer = self._buffer_of[y_true]
                buffer.append(y_score)
                if len(buffer) >= MAX_ROWS:
                    self._flush()
                return
        except UNUSUAL:
            pass
        self._update_any(y_true, y_score, sample_weight)

    def _update_any(self, y_true: Any, y_score: Any, sample_weight: Any) -> None:
        """An event with a weight, or with numbers of another type than float."""
        if type(y_score) in _NUMBERS and type(sample_weight) in _NUMBERS:
            try:
                buffer = self._buffer_of[y_true]
                score, weight = float(y_score), float(sample_weight)
            except UNUSUAL:
                pass
            else:
                if self._below < score < self._above and 0.0 <= weight <= MAX_WEIGHT:
                    if weight == 1.0:
                        buffer.append(score)
                    else:
                        event = (buffer is self._positives, score, weight)
                        buffer = self._weighted
                        buffer.extend(event)
                    if len(buffer) >= MAX_ROWS:
                        self._flush()
                    return
        self._update_checked(y_true, y_score, sample_weight)

    def _update_checked(self, y_true: Any, y_score: Any, sample_weight: Any) -> None:
        """An event with a new label, a missing value, an unusual type, or a fault."""
        with self._lock:
            label, score, weight, labels = self._check_one(y_true, y_score, sample_weight)
            self._set_labels(labels)
            if label is None:
                self._state.view(np.int64)[at.SKIPPED] += 1
            else:
                self._update_any(label, score, weight)

    def _check_one(
        self, y_true: Any, y_score: Any, sample_weight: Any
    ) -> tuple[Hashable, float, float, BinaryLabels]:
        """The label (None if the event is to be skipped), score and weight; the labels after it."""
        is_plain = type(y_score) is type(sample_weight) is float and type(y_true) in _PLAIN_LABELS
        if is_plain and y_true in self._buffer_of and self._below < y_score < self._above:
            return y_true, y_score, as_weight(sample_weight), self._labels
        score, label = as_number(y_score, "y_score"), as_hashable(y_true, "y_true")
        weight = as_weight(sample_weight)
        low, high = score_range(self._score_type)
        if score < low or score > high:
            raise score_error("y_score", score, None)
        labels = self._labels if is_missing(label) else self._labels.admitting(label)
        if is_missing(label) or math.isnan(score):
            if self._missing == "error":
                raise missing_error("y_true" if is_missing(label) else "y_score", None)
            label = None
        return label, score, weight, labels

    def as_row(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> tuple[Any, ...] | None:
        try:
            if (
                isinstance(y_score, float)
                and sample_weight == 1.0
                and self._below < y_score
                and y_score < self._above
            ):
                return self._label_of[y_true], y_score, 1.0
        except UNUSUAL:
            pass
        return self._as_any_row(y_true, y_score, sample_weight)

    @property
    def plain_scores(self) -> tuple[float, float]:
        is_own = not overrides(type(self), BinaryMetrics, "as_row")
        return (self._below, self._above) if is_own else super().plain_scores

    def _as_any_row(self, y_true: Any, y_score: Any, sample_weight: Any) -> tuple[Any, ...] | None:
        """For a weight, or numbers of another type. An event to skip has NaN for its score."""
        try:
            if type(y_score) in _NUMBERS and type(sample_weight) in _NUMBERS:
                score, weight = float(y_score), float(sample_weight)
                if self._below < score < self._above and 0.0 <= weight <= MAX_WEIGHT:
                    return self._label_of[y_true], score, weight
        except UNUSUAL:
            pass
        if self._missing == "skip":
            with suppress(InputError):
                label, _, weight, labels = self._check_one(y_true, y_score, sample_weight)
                if label is None and labels is self._labels:
                    return labels.positive, math.nan, weight
        return None

    def _flush(self) -> None:
        """Send the buffered events through the kernel."""
        with self._lock:
            self._recent_sums = self._auc_cache = None
            for label, buffer in enumerate((self._negatives, self._positives)):
                if buffer:
                    scores = as_floats(buffer)
                    labels = np.full(len(scores), label, np.uint8)
                    self._state = accumulate(self._state, labels, scores, NO_WEIGHTS, at.UNWEIGHTED)
                    del buffer[: len(scores)]
            if self._weighted:
                events = as_floats(self._weighted).reshape(-1, 3)
                labels, scores, weights = (
                    contiguous(events[:, 0], np.uint8),
                    *contiguous(events.T[1:]),
                )
                self._state = accumulate(self._state, labels, scores, weights, at.SAMPLED)
                del self._weighted[: events.size]

    def revert(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> None:
        """Take back one event. Counts and bounds hold, but lost resolution does not return."""
        with self._lock:
            label, score, weight, labels = self._check_one(y_true, y_score, sample_weight)
            self._sums()  # the quick way to flush a single event
            if label is None and self.skipped:
                self._state.view(np.int64)[at.SKIPPED] -= 1
                return
            self._recent_sums, is_positive = None, label == labels.positive
            if label is None or not take_back(self._state, int(is_positive), score, weight):
                raise uncounted_error((scalar(y_true), score, weight))
            ints = self._state.view(np.int64)
            self._count_at_auc -= 1  # so that the next reading sees how many events came
            if not ints[at.NEGATIVE_COUNT] and not ints[at.POSITIVE_COUNT]:
                self._state, self._auc_cache = (
                    emptied(self._state),
                    None,
                )  # sheds error and coarseness
                self._state.view(np.int64)[at.SKIPPED] = ints[at.SKIPPED]
            elif self._auc_cache is not None:
                self._update_running_auc(self._auc_cache, bool(is_positive), score, True)

    # Taking batches: `check` then `add`, or both in one pass where all turns out valid

    def check(self, y_true: Any, y_score: Any, sample_weight: Any = None) -> Batch:
        scores = as_numbers(y_score, "y_score")
        weights = as_weights(sample_weight)
        if weights is not None:
            check_lengths(y_score=scores, sample_weight=weights)
        is_positive, skipped, labels = self._labels.read(
            y_true, scores, self._score_type, self._missing
        )
        return Batch((is_positive, scores), weights, skipped, None, labels)

    def check_counts(self, positives: Any, trials: Any, y_score: Any) -> Batch:
        """`check`, for what `update_counts` takes."""
        given = {"positives": positives, "trials": trials, "y_score": y_score}
        columns = {
            field: as_numbers(values if np.ndim(values) else [scalar(values)], field)
            for field, values in given.items()
        }
        check_lengths(**columns)
        positives, trials, scores = columns.values()
        check_counts(positives, trials)
        check_scores(scores, self._score_type)
        absent = {field: np.isnan(column) for field, column in columns.items()}
        skipped = skipped_events(self._missing, **absent)
        return Batch(
            (contiguous(positives), scores), None, skipped, contiguous(trials), self._labels
        )

    def add(self, batch: Batch) -> None:
        ((labels, scores), weights, _, trials, seen), skipped = batch.kept()
        with self._lock:
            self._recent_sums = self._auc_cache = None
            if seen is not self._labels and seen is not None:
                self._set_labels(self._labels.joined(seen))
            meaning = at.UNWEIGHTED if weights is None else at.SAMPLED
            if trials is not None:
                weights, meaning = np.concatenate((trials - labels, labels)), at.REPEATED
                labels, scores = np.repeat(_BOTH_LABELS, len(scores)), np.tile(scores, 2)
            self._state = add_events(
                self._state, contiguous(labels, np.uint8), scores, weights, meaning
            )
            if skipped:
                self._state.view(np.int64)[at.SKIPPED] += skipped

    def update_counts(self, positives: Any, trials: Any, y_score: Any) -> None:
        """Count `positives` out of `trials` events at each score: one row, or columns of rows."""
        with self._lock:
            self.add(self.check_counts(positives, trials, y_score))

    @shortcut
    def update_many(self, y_true: Any, y_score: Any, sample_weight: Any = None) -> None:
        """Count a batch, whole or not at all: lists, NumPy, pandas, Polars, Arrow or tensors."""
        self._lock.acquire()  # `with` would be a twentieth of a short batch's time
        try:
            if sample_weight is not None or not self._add_if_valid(y_true, y_score, self._limits):
                self.add(self.check(y_true, y_score, sample_weight))
        finally:
            self._lock.release()

    def _add_if_valid(self, y_true: Any, y_score: Any, limits: np.ndarray) -> bool:
        """Check and count in one pass. False, with nothing done, leaves it to the two halves."""
        if not (
            type(y_true) is _ARRAY
            and type(y_score) is _ARRAY
            and y_true.dtype in _LABEL_TYPES
            and y_score.dtype in FLOAT_TYPES
            and y_true.ndim == 1
            and y_score.ndim == 1
        ):
            return self._convert_and_add_if_valid(y_true, y_score)
        events = len(y_true)
        if events != len(y_score):
            return False
        self._recent_sums = self._auc_cache = None
        if events > SHORT:
            return events >= LONG and self._add_long_if_valid(y_true, y_score)
        valid, moved = accumulate_if_valid(self._state, y_true, y_score, limits)
        if moved is not None:
            self._state = moved
        return valid

    def _convert_and_add_if_valid(self, y_true: Any, y_score: Any) -> bool:
        if not (events := size_of(y_true)) or events != size_of(y_score):
            return False
        if events > SHORT:
            labels, scores = as_native(y_true), as_native(y_score)
            is_new = labels is not y_true or scores is not y_score
            return is_new and self._add_if_valid(labels, scores, self._limits)
        scores = contiguous(as_numbers(y_score, "y_score"))
        labels, names = self._labels.numbered(y_true)
        limits = self._limits if names is None else self._labels.limits(self._score_type, names)
        return self._add_if_valid(labels.astype(np.float64), scores, limits)

    def _add_long_if_valid(self, y_true: np.ndarray, y_score: np.ndarray) -> bool:
        try:
            labels = self.check(y_true[:SHORT], y_score[:SHORT]).context
        except InputError:  # the whole batch's check words it
            return False
        limits = labels.limits(self._score_type)
        self._state, valid = add_long(self._state, y_true, y_score, None, at.UNWEIGHTED, limits)
        if valid:
            self._set_labels(labels)
        return valid

    # Reading the kernel state

    def kernel_state(self) -> State:
        """The state's own array, with every event in it. It is valid until the next call."""
        with self._lock:
            return self._flush_and_fit()

    def set_kernel_state(self, state: State) -> None:
        """Take the array that a kernel returned in place of `kernel_state`."""
        with self._lock:
            self._state, self._recent_sums, self._auc_cache = state, None, None

    def _flush_and_fit(self) -> State:
        """The kernel state with every event in it, sorted and fitted. The caller holds the lock."""
        self.flush()
        self._state = fit_to_budget(self._state)
        return self._state

    def bins(self) -> Bins:
        """A snapshot of the histogram's occupied bins, by rising score."""
        with self._lock:
            return read_bins(self._flush_and_fit())

    def _sums(self) -> tuple[float, ...]:
        """tn, fp, fn, tp, then the sums of log loss, squared error and probability."""
        if self._deferred:
            self.flush()
        if not (self._negatives or self._positives or self._weighted) and (
            sums := self._recent_sums
        ):
            return sums
        self._lock.acquire()  # a read after every event comes this way, and `with` costs more
        try:
            self._recent_sums = sums = None
            few = (
                1 if self._auc_cache is None else MAX_RUNNING_GAP
            )  # these are sooner counted one by one
            while (buffer := self._negatives or self._positives) and len(buffer) <= few:
                label, score = buffer is self._positives, buffer[0]
                moved, sums = _accumulate_one.call(self._state, label, score)
                del buffer[0]
                if moved is not None:
                    self._state, self._auc_cache = moved, None
                elif self._auc_cache is not None:
                    self._update_running_auc(self._auc_cache, label, score, False)
                few -= 1
            if buffer or self._weighted:
                self._flush()
                sums = None
            self._recent_sums = sums = sums or _SUMS(self._state)
            return sums
        finally:
            self._lock.release()

    def _roc_auc(self) -> float:
        """A full pass, unless the AUC is read so often that it pays to keep it running."""
        self._sums()
        if self._auc_cache is not None:
            return self._auc
        with self._lock:
            before, self._count_at_auc = self._count_at_auc, self.count
            since = self._count_at_auc - before
            is_frequent = before > MAX_RUNNING_GAP and 0 < since <= MAX_RUNNING_GAP
            state = self._flush_and_fit()
            if is_frequent and not self.is_weighted:
                auc_cache, auc = running_auc.build_cache(state)
                if auc != running_auc.STALE:
                    self._auc, self._auc_cache = auc, auc_cache
                    return auc
            return ranking.roc_auc_with_bounds(read_bins(state))[0]

    def _update_running_auc(
        self, auc_cache: Floats, label: bool, score: float, is_revert: bool
    ) -> None:
        auc = _update_auc.call(self._state, auc_cache, label, score, is_revert)
        if auc == running_auc.STALE:
            self._auc_cache = None
        else:
            self._auc = auc

    # Metrics at the threshold

    def with_threshold(self, threshold: float) -> Self:
        """A copy at another threshold, from the histogram.

        A threshold inside a bin of several scores moves to that bin's nearer edge. The counts are
        exact for `threshold_used`.

        >>> m = BinaryMetrics()
        >>> m.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
        >>> m.with_threshold(0.35).recall()
        1.0
        """
        twin = self.copy()
        threshold = check_threshold(threshold, self._score_type)
        if threshold != self._threshold:
            twin._threshold = twin._state[at.THRESHOLD] = threshold
            twin._threshold_used, counts, squares = ranking.confusion_at(twin.bins(), threshold)
            for start, sums in ((at.TN, counts), (at.CONFUSION_SQUARES, squares)):
                twin._state[start : start + 4] = sums
                twin._state[start + at.SUM_COUNT :][:4] = 0.0
        return twin

    def confusion_matrix(self) -> np.ndarray:
        """The counts [[tn, fp], [fn, tp]], or sums of weights once any were given."""
        with self._lock:
            matrix = np.array(self.confusion_counts()).reshape(2, 2)
            return matrix if self.is_weighted else matrix.astype(np.int64)

    # Uncertainty, and the report

    def score_histogram(self) -> Self:
        return self

    def approximations(self) -> dict[str, Any]:
        moved = {"threshold_used": self._threshold_used} if self.threshold_is_approximate else {}
        return {"roc_auc_bounds": self.roc_auc_bounds(), **moved}

    def class_counts(self) -> tuple[int, int]:
        """How many negatives and positives were counted, whatever their weights."""
        return self._field(at.NEGATIVE_COUNT), self._field(at.POSITIVE_COUNT)

    def _squares(self) -> tuple[float, ...]:
        return _SQUARES(self._state)

    def spreads(self) -> dict[str, Spread]:
        return self._at_one_moment(BinaryMetrics._spreads)

    def _spreads(self) -> dict[str, Spread]:
        known = self._known()
        return self._spreads_from(self._read_errors(self.bins(), known), known)

    def as_columns(self, states: list[State]) -> BinaryColumns:
        """Fitted kernel states with these settings, to read together if `reads_in_bulk`."""
        return BinaryColumns(states, self._score_type, self._threshold)

    def report(self) -> Report:
        state = self.copy()
        best = state.best_threshold()
        best_f1 = math.nan if math.isnan(best) else state.with_threshold(best).f1()
        report = Report(state, "Binary classification", state.figures(), state.intervals())
        report.details = {
            "total_weight": state.total_weight,
            "roc_auc_bounds": state.roc_auc_bounds(),
            "threshold_used": state.threshold_used,
            "best_threshold": best,
            "best_f1": best_f1,
        }
        if state.threshold is not None:
            report.matrix = Matrix(state.binary_labels.names, state.confusion_matrix())
        report.notes = [*threshold_notes(report), *ranking_notes(state), *state.caveats()]
        return report

    # Copying, merging and serializing. A subclass may add sub-states, hence the calls to `super`

    def with_state(self, state: State, *, is_retuned: bool = False) -> Self:
        """An accumulator like this one around a kernel state with like settings, which it takes.

        `is_retuned` says that its counts were cut from its bins, as `with_threshold` does.
        """
        if self._HAS_OWN_CONSTRUCTOR:
            twin = self.empty()
            twin._state = state
            twin._set_labels(self._labels)
        else:  # the settings need no second check
            twin = object.__new__(type(self))
            twin._start(state, self._score_type, self._threshold, self._missing, self._labels)
            twin._bin_budget = self._bin_budget
        if is_retuned and self._threshold is not None:
            twin._threshold_used = ranking.confusion_at(twin.bins(), self._threshold)[0]
        return twin

    def copy(self) -> Self:
        with self._lock:
            if not self.is_kernel_state:
                return super().copy()
            self.flush()
            twin = self.with_state(self._state.copy())
            twin._threshold_used = self._threshold_used
            return twin

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        self._labels.joined(other._labels)

    def _merge(self, other: Self) -> None:
        super()._merge(other)  # flushes it, and adds the sub-states of a subclass
        self._recent_sums = self._auc_cache = None
        if other._labels != self._labels:
            self._set_labels(self._labels.joined(other._labels))
        self._state = merged(self._state, other._state)
        if other.threshold_is_approximate:  # of two moved cuts, own up to the farther
            cuts: Any = (self._threshold_used, other._threshold_used)
            self._threshold_used = max(sorted(cuts), key=lambda cut: abs(cut - self._threshold))

    def scale(self, factor: float) -> None:
        factor = as_weight(factor)
        with self._lock:
            super().scale(factor)
            self._state = scaled(self._state, factor)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            self._lower_limits(check_max_bins(max_bins), BIN_LIMIT)
            super().limit_bins(max_bins)

    def budget_bins(self, bins: int) -> None:
        with self._lock:
            self._lower_limits(BIN_LIMIT, check_max_bins(bins))
            super().budget_bins(bins)

    def _lower_limits(self, max_bins: int, budget: int) -> None:
        self._auc_cache = None
        if lower_limits(self._state, max_bins, budget):
            self._flush_and_fit()

    def _dump(self) -> dict[str, Any]:
        return super()._dump() | {
            "negative_label": self._labels.negative,
            "events": packed(self._flush_and_fit()),
            "threshold_used": self._threshold_used,
        }

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        if fields["negative_label"] is not None:
            self._set_labels(self._labels.admitting(fields["negative_label"]))
        self._recent_sums = self._auc_cache = None
        self._state = unpacked(self._state, fields["events"])
        if self._threshold is not None:
            self._threshold_used = float(fields["threshold_used"])


def check_same_events(first: BinaryMetrics, *others: BinaryMetrics) -> None:
    """For restoring the parts of one state, which must all have counted its events."""
    if any(
        (m.binary_labels, m.count, m.skipped) != (first.binary_labels, first.count, first.skipped)
        for m in others
    ):
        raise ValueError("its parts have counted different events")
