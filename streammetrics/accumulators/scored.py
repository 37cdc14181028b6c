"""Taking in events that have a binary label and a score. Figures are in the subclasses."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Hashable
from itertools import product
from typing import Any, Self

import numpy as np

from ..core import layout as at
from ..core import running_auc
from ..core.absorb import SHORT, absorb, absorb_if_sound, absorb_one, take_back
from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.checks import (
    MOST_WEIGHT,
    as_weight,
    as_weights,
    check_counts,
    check_missing_policy,
    check_scores,
    missing_error,
    score_error,
    score_range,
    skipped_events,
)
from ..core.columns import (
    FLOAT_TYPES,
    as_floats,
    as_hashable,
    as_number,
    as_numbers,
    check_lengths,
    is_missing,
    scalar,
    size_of,
)
from ..core.errors import UNUSUAL, InputError, uncounted_error
from ..core.histogram import fitted, merged, read_bins, scaled
from ..core.labels import BinaryLabels
from ..core.layout import State
from ..core.packing import packed, unpacked
from ..core.state import (
    LONG,
    NO_WEIGHTS,
    add_events,
    add_long,
    check_max_bins,
    emptied,
    entry_point,
    plain,
)
from ..formulas.bins import Bins, Floats
from ..formulas.ranking import roc_auc_with_bounds

MOST_WAITING = 1024  # single events wait for the kernel in buffers of this many
_SUMS: Any = struct.Struct(f"{8 * at.TN}x7d").unpack_from
MOST_FOLLOWED = 32  # events between readings of the AUC, up to which it is kept running
_NUMBERS = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.int32))
_COMMON_TYPES = frozenset(product(map(np.dtype, "?bBiqfd"), FLOAT_TYPES))
_BOTH_LABELS = np.array((0, 1), np.uint8)
_OPEN_RANGE = {"probability": (-5e-324, math.nextafter(1.0, 2.0))}


@functools.cache
def _absorb_one() -> Callable[[State, int, float], Any]:
    return entry_point(absorb_one, np.empty(1), 0, 0.0)


@functools.cache
def _followed() -> Callable[[State, Floats, int, float, int], float]:
    return entry_point(running_auc.followed, np.empty(1), np.empty((2, 2)), 0, 0.0, 0)


class ScoredEvents(Accumulator):
    """A kernel state, the labels that it has met, and the single events that wait to enter it."""

    def __init__(self, state: State, pos_label: Hashable, missing: str) -> None:
        super().__init__()
        self._state = state
        self._missing = check_missing_policy(missing)
        self._score_type = at.SCORE_TYPES[self._field(at.SCORE_TYPE)]
        self._below, self._above = _OPEN_RANGE.get(self._score_type, (-math.inf, math.inf))
        # Appending is atomic, so `update` needs no lock. Only the lock's holder removes.
        self._negatives: list[float] = []
        self._positives: list[float] = []
        self._weighted: list[float] = []  # label, score, weight, label, ...
        # What the last reading found. Whoever changes the state sets these two to None.
        self._recent_sums: tuple[float, ...] | None = None
        self._memo: Floats | None = None
        self._auc, self._count_at_auc = math.nan, 0
        self._set_labels(BinaryLabels(scalar(pos_label)))

    def _set_labels(self, labels: BinaryLabels) -> None:
        self._labels = labels
        self._buffer_of = {labels.positive: self._positives}
        if labels.negative is not None:
            self._buffer_of[labels.negative] = self._negatives
        self._limits = labels.limits(self._score_type)

    def _number_of(self, label: Hashable) -> float:
        """1 for the positive label, 0 for the negative one, and KeyError for one not yet met."""
        return 1.0 if self._buffer_of[label] is self._positives else 0.0

    def _field(self, field: int) -> int:
        return int(self._state.view(np.int64)[field])

    @property
    def score_type(self) -> str:
        return self._score_type

    @property
    def max_bins(self) -> int:
        return self._field(at.MAX_BINS)

    @property
    def count(self) -> int:
        with self._lock:
            self._sums()
            return self._field(at.NEGATIVE_COUNT) + self._field(at.POSITIVE_COUNT)

    @property
    def skipped(self) -> int:
        return self._field(at.SKIPPED)

    @property
    def is_weighted(self) -> bool:
        with self._lock:
            return bool(self._weighted) or self._field(at.ROW_WIDTH) == at.WEIGHTED_ROW

    @property
    def nbytes(self) -> int:
        """The memory that the counts and the histogram take."""
        waiting = len(self._negatives) + len(self._positives) + len(self._weighted)
        return self._state.nbytes + 32 * waiting + getattr(self._memo, "nbytes", 0)

    def update(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        try:
            if (
                isinstance(y_score, float)
                and sample_weight == 1.0
                and self._below < y_score  # two comparisons are quicker than a chain
                and y_score < self._above
            ):
                waiting = self._buffer_of[y_true]
                waiting.append(y_score)
                if len(waiting) >= MOST_WAITING:
                    self._flush()
                return
        except UNUSUAL:
            pass
        self._update_any(y_true, y_score, sample_weight)

    def _update_any(self, y_true: Any, y_score: Any, sample_weight: Any) -> None:
        """An event with a weight, or with numbers of another type than float."""
        if type(y_score) in _NUMBERS and type(sample_weight) in _NUMBERS:
            try:
                waiting = self._buffer_of[y_true]
                score, weight = float(y_score), float(sample_weight)
            except UNUSUAL:
                pass
            else:
                if self._below < score < self._above and 0.0 <= weight <= MOST_WEIGHT:
                    if weight == 1.0:
                        waiting.append(score)
                    else:
                        event = (waiting is self._positives, score, weight)
                        waiting = self._weighted
                        waiting.extend(event)
                    if len(waiting) >= MOST_WAITING:
                        self._flush()
                    return
        self._update_carefully(y_true, y_score, sample_weight)

    def _update_carefully(self, y_true: Any, y_score: Any, sample_weight: Any) -> None:
        """An event with a new label, a missing value, an unusual type, or a fault."""
        with self._lock:
            label, score, weight, labels = self._check_one(y_true, y_score, sample_weight)
            self._set_labels(labels)
            if label is None:
                self._state.view(np.int64)[at.SKIPPED] += 1
            else:
                self.update(label, score, weight)

    def _check_one(
        self, y_true: Any, y_score: Any, sample_weight: Any
    ) -> tuple[Hashable, float, float, BinaryLabels]:
        """The label (None if the event is to be skipped), score and weight; the labels after it."""
        is_plain = type(y_score) is type(sample_weight) is float and type(y_true) in (
            bool,
            int,
            str,
        )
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

    def _flush(self) -> None:
        """Send the waiting events through the kernel."""
        with self._lock:
            self._recent_sums = self._memo = None
            for label, waiting in enumerate((self._negatives, self._positives)):
                if waiting:
                    scores = as_floats(waiting)
                    labels = np.full(len(scores), label, np.uint8)
                    self._state = absorb(self._state, labels, scores, NO_WEIGHTS, at.UNWEIGHTED)
                    del waiting[: len(scores)]
            if self._weighted:
                events = as_floats(self._weighted).reshape(-1, 3)
                labels, scores, weights = plain(events[:, 0], np.uint8), *plain(events.T[1:])
                self._state = absorb(self._state, labels, scores, weights, at.SAMPLED)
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
                self._state, self._memo = emptied(self._state), None  # sheds error and coarseness
                self._state.view(np.int64)[at.SKIPPED] = ints[at.SKIPPED]
            elif self._memo is not None:
                self._follow(self._memo, bool(is_positive), score, True)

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
        return Batch((plain(positives), scores), None, skipped, plain(trials), self._labels)

    def add(self, batch: Batch) -> None:
        ((labels, scores), weights, _, trials, seen), skipped = batch.kept()
        with self._lock:
            self._recent_sums = self._memo = None
            if seen is not self._labels:
                self._set_labels(self._labels.joined(seen))
            meaning = at.UNWEIGHTED if weights is None else at.SAMPLED
            if trials is not None:
                weights, meaning = np.concatenate((trials - labels, labels)), at.REPEATED
                labels, scores = np.repeat(_BOTH_LABELS, len(scores)), np.tile(scores, 2)
            self._state = add_events(self._state, plain(labels, np.uint8), scores, weights, meaning)
            if skipped:
                self._state.view(np.int64)[at.SKIPPED] += skipped

    def update_many(self, y_true: Any, y_score: Any, sample_weight: Any = None) -> None:
        """Count a batch, whole or not at all: lists, NumPy, pandas, Polars, Arrow or tensors."""
        with self._lock:
            if sample_weight is not None or not self._add_if_sound(y_true, y_score):
                self.add(self.check(y_true, y_score, sample_weight))

    def _add_if_sound(self, y_true: Any, y_score: Any) -> bool:
        """Check and count in one pass. False, with nothing done, leaves it to the two halves."""
        limits = self._limits
        if not (
            type(y_true) is type(y_score) is np.ndarray
            and y_true.ndim == y_score.ndim == 1
            and (y_true.dtype, y_score.dtype) in _COMMON_TYPES
        ):
            if not (events := size_of(y_true)) or events > SHORT or events != size_of(y_score):
                return False
            scores = as_numbers(y_score, "y_score")
            labels, names = self._labels.numbered(y_true)
            y_true, y_score = labels.astype(np.float64), plain(scores)
            limits = limits if names is None else self._labels.limits(self._score_type, names)
        if len(y_true) != len(y_score):
            return False
        self._recent_sums = self._memo = None
        if len(y_true) > SHORT:
            return len(y_true) >= LONG and self._add_long_if_sound(y_true, y_score)
        sound, moved = absorb_if_sound(self._state, y_true, y_score, limits)
        if moved is not None:
            self._state = moved
        return sound

    def _add_long_if_sound(self, y_true: np.ndarray, y_score: np.ndarray) -> bool:
        try:
            labels = self.check(y_true[:SHORT], y_score[:SHORT]).context
        except InputError:  # the whole batch's check words it
            return False
        limits = labels.limits(self._score_type)
        self._state, sound = add_long(self._state, y_true, y_score, None, at.UNWEIGHTED, limits)
        if sound:
            self._set_labels(labels)
        return sound

    def update_counts(self, positives: Any, trials: Any, y_score: Any) -> None:
        """Count `positives` out of `trials` events at each score: one row, or columns of rows."""
        with self._lock:
            self.add(self.check_counts(positives, trials, y_score))

    def scale(self, factor: float) -> None:
        factor = as_weight(factor)
        with self._lock:
            self._flush()
            self._state = scaled(self._state, factor)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            self._state.view(np.int64)[at.MAX_BINS] = min(check_max_bins(max_bins), self.max_bins)
            self._fit()

    def _fit(self) -> State:
        """The kernel state with every event in it, sorted and fitted. The caller holds the lock."""
        self._flush()
        self._state = fitted(self._state)
        return self._state

    def bins(self) -> Bins:
        """A snapshot of the histogram's occupied bins, by rising score."""
        with self._lock:
            return Bins(*read_bins(self._fit()))

    def _sums(self) -> tuple[float, ...]:
        """tn, fp, fn, tp, then the sums of log loss, squared error and probability."""
        waiting = self._negatives or self._positives
        if not (waiting or self._weighted) and (sums := self._recent_sums):
            return sums
        self._lock.acquire()  # a read after every event comes this way, and `with` costs more
        try:
            self._recent_sums = None
            sums = self._absorb_first(waiting) if len(waiting) == 1 else None
            if sums is None or self._positives or self._weighted:
                self._flush()
                sums = _SUMS(self._state)
            self._recent_sums = sums
            return sums
        finally:
            self._lock.release()

    def _absorb_first(self, waiting: list[float]) -> tuple[float, ...]:
        """Count the oldest event of one label, and return the sums. The caller holds the lock."""
        label, score = waiting is self._positives, waiting[0]
        moved, sums = _absorb_one()(self._state, label, score)
        del waiting[0]
        if moved is not None:
            self._state, self._memo = moved, None
        elif self._memo is not None:
            self._follow(self._memo, label, score, False)
        return sums

    def _follow(self, memo: Floats, label: bool, score: float, went: bool) -> None:
        self._auc = _followed()(self._state, memo, label, score, went)
        if self._auc == running_auc.STALE:
            self._memo = None

    def _roc_auc(self) -> float:
        """A full pass, unless the AUC is read so often that it pays to keep it running."""
        with self._lock:
            if self._memo is not None and not self._weighted:
                negatives, positives = self._negatives, self._positives
                if (events := len(negatives) + len(positives)) <= MOST_FOLLOWED:
                    for _ in range(events):
                        self._recent_sums = None
                        self._recent_sums = self._absorb_first(negatives or positives)
                    if self._memo is not None:
                        return self._auc
            before, self._count_at_auc = self._count_at_auc, self.count
            is_frequent = (
                before > MOST_FOLLOWED and 0 < self._count_at_auc - before <= MOST_FOLLOWED
            )
            state = self._fit()
            if is_frequent and not self.is_weighted:
                memo, self._auc = running_auc.started(state)
                if self._auc != running_auc.STALE:
                    self._memo = memo
                    return self._auc
            return roc_auc_with_bounds(Bins(*read_bins(state)))[0]

    def _check_merge(self, other: Any) -> None:
        super()._check_merge(other)
        self._labels.joined(other._labels)

    def _merge(self, other: Self) -> None:
        other._flush()
        self._recent_sums = self._memo = None
        self._set_labels(self._labels.joined(other._labels))
        self._state = merged(self._state, other._state)

    def copy(self) -> Self:
        with self._lock:
            self._flush()
            return self.with_state(self._state.copy())

    def with_state(self, state: State) -> Self:
        """An accumulator like this one around a kernel state with like settings, which it takes."""
        twin = self.empty()
        twin._state = state
        twin._set_labels(self._labels)
        return twin

    def _dump(self) -> dict[str, Any]:
        return {"negative_label": self._labels.negative, "events": packed(self._fit())}

    def _restore(self, fields: dict[str, Any]) -> None:
        if fields["negative_label"] is not None:
            self._set_labels(self._labels.admitting(fields["negative_label"]))
        self._recent_sums = self._memo = None
        self._state = unpacked(self._state, fields["events"])
