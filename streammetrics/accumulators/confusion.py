"""`ConfusionMatrix`: hard predictions of any number of classes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..core.accumulator import shortcut
from ..core.batch import Batch
from ..core.checks import as_weight, as_weights, skipped_events
from ..core.classes import Classes, as_label
from ..core.columns import as_floats, as_integers, as_numbers, check_lengths, size_of
from ..core.errors import UNUSUAL, InputError, uncounted_error
from ..core.inputs import CLASS_LABEL, Input
from ..core.pairs import Matrices, count_pairs
from ..core.row_buffer import MAX_ROWS, RowBuffer
from ..core.state import CHUNK, contiguous
from ..core.tally import PART_BITS
from .decisions import DecisionMetrics

BUFFER_CAPACITY, MAX_CACHED_CELLS = 8192, 1 << 14
LONG = 1 << 14  # events that repay setting up a matrix before their labels are numbered


class ConfusionMatrix(DecisionMetrics):
    """The confusion matrix of a stream of hard predictions, and every metric that follows from it.

    Labels are any hashable values, and a class may first appear at any time. Giving `labels` fixes
    the classes and their order. `missing="skip"` counts events that lack a label or a prediction
    instead of refusing them.

    >>> m = ConfusionMatrix()
    >>> m.update_many(["cat", "cat", "dog"], ["cat", "dog", "dog"])
    >>> m.update("bird", "bird")
    >>> m.labels, m.accuracy(), m.recall(average=None)
    (['bird', 'cat', 'dog'], 0.75, array([1. , 0.5, 1. ]))
    """

    inputs = (CLASS_LABEL, Input("y_pred", "prediction", "class"))
    headline = ("f1", "accuracy", "balanced_accuracy", "mcc")
    breakdown = ("accuracy", "f1", "error_rate", "balanced_accuracy")
    losses = ("error_rate",)

    __slots__ = ("_buffered", "_cell_of")  # `update` finds these sooner than other attributes

    def __init__(self, labels: Iterable[Hashable] | None = None, *, missing: str = "error") -> None:
        super().__init__(Classes(labels), has_scores=False, missing=missing)
        self._label_of, self._code_of = self._classes.label_of, self._classes.code_of
        self._buffer = RowBuffer(2, BUFFER_CAPACITY // 2)  # an event's cell and weight
        self._buffered: list[float] = []  # or only its cell. Floats are the quickest to convert
        self._cell_of: dict[Hashable, dict[Hashable, float]] = {}
        self._cached_cells = 0
        self._tally = self._cells  # to be added to without a flush

    @property
    def nbytes(self) -> int:
        return super().nbytes + 128 * self._cached_cells + 8 * len(self._buffered)

    # Single events

    def as_row(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> tuple[Any, ...] | None:
        try:
            weight = 1.0 if sample_weight == 1.0 else as_weight(sample_weight)
            return self._label_of[y_true], self._label_of[y_pred], weight
        except UNUSUAL:
            return None

    @shortcut
    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        try:  # a call to `as_row` for each event would halve the speed
            if sample_weight == 1.0:
                cells = self._buffered
                cells.append(self._cell_of[y_true][y_pred])
            else:
                cells = self._buffer.values
                cells += self._cell_of[y_true][y_pred], as_weight(sample_weight)
        except UNUSUAL:
            pass
        else:
            if len(cells) >= BUFFER_CAPACITY:
                self.flush()
            return
        self._update_new_cell(y_true, y_pred, sample_weight)

    def _update_new_cell(self, y_true: Any, y_pred: Any, sample_weight: Any) -> None:
        with self._lock:
            if (row := self.as_row(y_true, y_pred, sample_weight)) is None:
                return self.add(self._check_pair(y_true, y_pred, sample_weight))
            actual, predicted, weight = row
            cell = float(self._code_of[actual] << PART_BITS | self._code_of[predicted])
            if self._cached_cells < MAX_CACHED_CELLS:
                self._cell_of.setdefault(actual, {})[predicted] = cell
                self._cached_cells += 1
            if self._buffer.append((cell, weight)):
                self.flush()

    def _check_pair(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Batch:
        actual, predicted = as_label(y_true, "y_true"), as_label(y_pred, "y_pred")
        return self._check_event(sample_weight, y_true=actual, y_pred=predicted)

    def _flush(self) -> None:
        if self._buffered:
            cells = as_floats(self._buffered)
            del self._buffered[: len(cells)]
            self._tally.add(cells.astype(np.int64))
        if self._buffer.values:
            cells, weights = map(as_floats, self._buffer.drain())
            self._tally.add(cells.astype(np.int64), None if (weights == 1.0).all() else weights)

    def revert(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> None:
        """Take back one event."""
        weight = as_weight(sample_weight)
        with self._lock:
            if self.as_row(y_true, y_pred) is None:
                if self._check_pair(y_true, y_pred, weight).skipped is not None:
                    return self._skipped.take_back((y_true, y_pred, weight))
                y_true, y_pred = as_label(y_true, "y_true"), as_label(y_pred, "y_pred")
            code_of, cells = self._code_of, self._cells
            key = code_of.get(y_true, -1) << PART_BITS | code_of.get(y_pred, -1)
            if key < 0 or not cells.holds(key, weight):
                raise uncounted_error((y_true, y_pred, weight))
            cells.take_back(key, weight)

    # Batches

    def check(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Batch:
        classes, skipped = self._classes, None
        actual, actual_names = classes.factorize(y_true, "y_true")
        predicted, predicted_names = classes.factorize(y_pred, "y_pred")
        weights = as_weights(sample_weight)
        check_lengths(y_true=actual, y_pred=predicted, sample_weight=weights)
        if min(actual.min(initial=0), predicted.min(initial=0)) < 0:
            skipped = skipped_events(self._missing, y_true=actual < 0, y_pred=predicted < 0)
        with self._lock:
            classes.check_columns(
                skipped, y_true=(actual, actual_names), y_pred=(predicted, predicted_names)
            )
        return Batch((actual, predicted), weights, skipped, None, (actual_names, predicted_names))

    def add(self, batch: Batch) -> None:
        ((actual, predicted), weights, _, _, names), skipped = batch.kept()
        matrices, recode = None, self._classes.recode
        if len(actual) > MAX_ROWS:
            matrices = count_pairs(actual, predicted, weights, max(map(len, names)) - 1)
        with self._lock:
            if skipped:
                self._skipped.count += skipped
            if matrices is not None:
                return self._add_matrix(matrices, *names)
            for start in range(0, len(actual), CHUNK):
                chunk = slice(start, start + CHUNK)
                rows, columns = recode(actual[chunk], names[0]), recode(predicted[chunk], names[1])
                some = None if weights is None else contiguous(weights[chunk])
                self._tally.add(rows << PART_BITS | columns, some)

    def _add_matrix(self, matrices: Matrices, *names: Sequence[Hashable]) -> None:
        seen = np.flatnonzero(matrices[0].any(axis=1)), np.flatnonzero(matrices[0].any(axis=0))
        rows, columns = map(self._classes.recode, seen, names)
        self._tally.add_matrix(rows, columns, *(m[seen[0]].take(seen[1], axis=1) for m in matrices))

    @shortcut
    def update_many(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count a batch, whole or not at all: lists, NumPy, pandas, Polars, Arrow or tensors."""
        with self._lock:
            weights = None if sample_weight is None else as_numbers(sample_weight, "sample_weight")
            if not self._add_if_plain(y_true, y_pred, weights):
                self.add(self.check(y_true, y_pred, weights))

    def _add_if_plain(self, y_true: Any, y_pred: Any, weights: np.ndarray | None) -> bool:
        """Count labels that need no numbering first. False if nothing was done."""
        events = size_of(y_true)
        if events is None or (weights is not None and len(weights) != events):
            return False
        if events > LONG and self._add_small_integers(y_true, y_pred, weights):
            return True
        keys = self._classes.keys(y_true, y_pred)
        if keys is not None:
            weights = as_weights(weights)
            self._tally.add(keys, None if weights is None else contiguous(weights))
        return keys is not None

    def _add_small_integers(self, y_true: Any, y_pred: Any, weights: np.ndarray | None) -> bool:
        """Such labels are their own codes, so one pass counts them. False for any others."""
        actual, predicted = as_integers(y_true), as_integers(y_pred)
        if actual is None or predicted is None or len(actual) != len(predicted):
            return False
        sample = slice(None, None, len(actual) // 256)
        highest = int(max(actual[sample].max(), predicted[sample].max(), 15))
        if (matrices := count_pairs(actual, predicted, weights, highest)) is None:
            return False
        counts = matrices[0]
        names = (False, True) if actual.dtype == predicted.dtype == bool else range(len(counts))
        seen = np.flatnonzero(counts.any(axis=0) | counts.any(axis=1)).tolist()
        try:
            self._classes.check(label=[names[code] for code in seen])
        except InputError:  # `check` will find the position
            return False
        self._add_matrix(matrices, names, names)
        return True
