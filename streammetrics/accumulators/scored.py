"""The state of events with a binary label and a score, and taking them in one at a time."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self

import numpy as np

from ..core import layout as at
from ..core import running_auc
from ..core.accumulate import accumulate, accumulate_one, take_back
from ..core.accumulator import Accumulator, shortcut
from ..core.checks import (
    MAX_WEIGHT,
    as_weight,
    check_missing_policy,
    missing_error,
    score_error,
    score_range,
)
from ..core.columns import (
    as_floats,
    as_hashable,
    as_number,
    is_missing,
    scalar,
)
from ..core.errors import UNUSUAL, uncounted_error
from ..core.histogram import fit_to_budget, merged, read_bins, scaled
from ..core.labels import BinaryLabels
from ..core.layout import State
from ..core.packing import packed, unpacked
from ..core.state import (
    NO_WEIGHTS,
    check_max_bins,
    contiguous,
    emptied,
    entry_point,
)
from ..formulas.bins import Bins, Floats
from ..formulas.ranking import roc_auc_with_bounds

MAX_WAITING = 1024  # single events wait for the kernel in buffers of this many
_SUMS: Any = struct.Struct(f"{8 * at.TN}x7d").unpack_from
MAX_FOLLOWED = 32  # events between readings of the AUC, up to which it is kept running
_NUMBERS = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.int32))
_OPEN_RANGE = {"probability": (-5e-324, math.nextafter(1.0, 2.0))}


@functools.cache
def _accumulate_one() -> Callable[[State, int, float], Any]:
    return entry_point(accumulate_one, np.empty(1), 0, 0.0)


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
        self._set_labels(BinaryLabels(as_hashable(pos_label, "pos_label")))

    def _set_labels(self, labels: BinaryLabels) -> None:
        self._labels = labels
        self._buffer_of = {labels.positive: self._positives}
        if labels.negative is not None:
            self._buffer_of[labels.negative] = self._negatives
        self._label_of = {label: label for label in self._buffer_of}
        self._limits = labels.limits(self._score_type)

    def _number_of(self, label: Hashable) -> float:
        """1 for the positive label, 0 for the negative one, and KeyError for one not yet met."""
        return 1.0 if self._buffer_of[label] is self._positives else 0.0

    def _field(self, field: int) -> int:
        return int(self._state.view(np.int64)[field])

    @property
    def score_type(self) -> str:
        """What the scores are: "probability", "logit" or "rank"."""
        return self._score_type

    @property
    def max_bins(self) -> int:
        """The most bins that a histogram keeps."""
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
        """True once any event has come with a weight."""
        with self._lock:
            return bool(self._weighted) or self._field(at.ROW_WIDTH) == at.WEIGHTED_ROW

    @property
    def nbytes(self) -> int:
        """The memory that the counts and the histogram take."""
        waiting = len(self._negatives) + len(self._positives) + len(self._weighted)
        return self._state.nbytes + 32 * waiting + getattr(self._memo, "nbytes", 0)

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
                waiting = self._buffer_of[y_true]
                waiting.append(y_score)
                if len(waiting) >= MAX_WAITING:
                    self._flush()
                return
        except UNUSUAL:
            pass
        self._update_any(y_true, y_score, sample_weight)

    def as_row(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> tuple[Any, ...] | None:
        try:
            if (
                type(y_score) in _NUMBERS
                and self._below < y_score < self._above
                and (type(sample_weight) in _NUMBERS and 0.0 <= sample_weight <= MAX_WEIGHT)
            ):
                return self._label_of[y_true], float(y_score), float(sample_weight)
        except UNUSUAL:
            pass
        return None

    @property
    def label_space(self) -> list[Hashable]:
        return [] if self._labels.negative is None else [self._labels.negative]

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        with self._lock:
            known = self._labels
            for position, label in enumerate(labels):
                known = known.admitting(label, position)
            self._set_labels(known)

    def _update_any(self, y_true: Any, y_score: Any, sample_weight: Any) -> None:
        """An event with a weight, or with numbers of another type than float."""
        if type(y_score) in _NUMBERS and type(sample_weight) in _NUMBERS:
            try:
                waiting = self._buffer_of[y_true]
                score, weight = float(y_score), float(sample_weight)
            except UNUSUAL:
                pass
            else:
                if self._below < score < self._above and 0.0 <= weight <= MAX_WEIGHT:
                    if weight == 1.0:
                        waiting.append(score)
                    else:
                        event = (waiting is self._positives, score, weight)
                        waiting = self._weighted
                        waiting.extend(event)
                    if len(waiting) >= MAX_WAITING:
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
                    self._state = accumulate(self._state, labels, scores, NO_WEIGHTS, at.UNWEIGHTED)
                    del waiting[: len(scores)]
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
                self._state, self._memo = emptied(self._state), None  # sheds error and coarseness
                self._state.view(np.int64)[at.SKIPPED] = ints[at.SKIPPED]
            elif self._memo is not None:
                self._follow(self._memo, bool(is_positive), score, True)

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
        self._state = fit_to_budget(self._state)
        return self._state

    @property
    def binary_labels(self) -> BinaryLabels:
        """The positive label, and the negative one once it has been seen."""
        return self._labels

    def kernel_state(self) -> State:
        """The state's own array, with every event in it. It is valid until the next call."""
        with self._lock:
            return self._fit()

    def set_kernel_state(self, state: State) -> None:
        """Take the array that a kernel returned in place of `kernel_state`."""
        with self._lock:
            self._state, self._recent_sums, self._memo = state, None, None

    def bins(self) -> Bins:
        """A snapshot of the histogram's occupied bins, by rising score."""
        with self._lock:
            return Bins(*read_bins(self._fit()))

    def _sums(self) -> tuple[float, ...]:
        """tn, fp, fn, tp, then the sums of log loss, squared error and probability."""
        if not (self._negatives or self._positives or self._weighted) and (
            sums := self._recent_sums
        ):
            return sums
        self._lock.acquire()  # a read after every event comes this way, and `with` costs more
        try:
            self._recent_sums = sums = None
            few = 1 if self._memo is None else MAX_FOLLOWED  # these are sooner counted one by one
            while (waiting := self._negatives or self._positives) and len(waiting) <= few:
                label, score = waiting is self._positives, waiting[0]
                moved, sums = _accumulate_one()(self._state, label, score)
                del waiting[0]
                if moved is not None:
                    self._state, self._memo = moved, None
                elif self._memo is not None:
                    self._follow(self._memo, label, score, False)
                few -= 1
            if waiting or self._weighted:
                self._flush()
                sums = None
            self._recent_sums = sums = sums or _SUMS(self._state)
            return sums
        finally:
            self._lock.release()

    def _follow(self, memo: Floats, label: bool, score: float, went: bool) -> None:
        auc = _followed()(self._state, memo, label, score, went)
        if auc == running_auc.STALE:
            self._memo = None
        else:
            self._auc = auc

    def _roc_auc(self) -> float:
        """A full pass, unless the AUC is read so often that it pays to keep it running."""
        self._sums()
        if self._memo is not None:
            return self._auc
        with self._lock:
            before, self._count_at_auc = self._count_at_auc, self.count
            since = self._count_at_auc - before
            is_frequent = before > MAX_FOLLOWED and 0 < since <= MAX_FOLLOWED
            state = self._fit()
            if is_frequent and not self.is_weighted:
                memo, auc = running_auc.started(state)
                if auc != running_auc.STALE:
                    self._auc, self._memo = auc, memo
                    return auc
            return roc_auc_with_bounds(Bins(*read_bins(state)))[0]

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        self._labels.joined(other._labels)

    def _check_twin(self, other: ScoredEvents) -> None:
        """For restoring two states that must have counted the same events."""
        if (self._labels, self.count, self.skipped) != (other._labels, other.count, other.skipped):
            raise ValueError("its parts have counted different events")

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
