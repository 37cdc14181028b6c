"""Taking in batches of events that have a binary label and a score."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import layout as at
from ..core.accumulate import SHORT, accumulate_if_valid
from ..core.accumulator import shortcut
from ..core.batch import Batch
from ..core.checks import (
    as_weights,
    check_counts,
    check_scores,
    skipped_events,
)
from ..core.columns import (
    FLOAT_TYPES,
    as_native,
    as_numbers,
    check_lengths,
    scalar,
    size_of,
)
from ..core.errors import InputError
from ..core.state import (
    LONG,
    add_events,
    add_long,
    contiguous,
)
from .scored import ScoredEvents

_ARRAY, _LABEL_TYPES = np.ndarray, frozenset(map(np.dtype, "?bBiqfd"))
_BOTH_LABELS = np.array((0, 1), np.uint8)


class ScoredBatches(ScoredEvents):
    """The ways in for columns: in two halves, or in one pass where they turn out sound."""

    as_row, update = ScoredEvents.as_row, ScoredEvents.update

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
            self._recent_sums = self._memo = None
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
        self._recent_sums = self._memo = None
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

    def update_counts(self, positives: Any, trials: Any, y_score: Any) -> None:
        """Count `positives` out of `trials` events at each score: one row, or columns of rows."""
        with self._lock:
            self.add(self.check_counts(positives, trials, y_score))
