"""`ConfusionMatrix`: hard predictions of any number of classes."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import repeat
from operator import length_hint
from typing import Any

import numpy as np

from ..core.batch import Batch
from ..core.checks import MAX_WEIGHT, as_weight, as_weights, skipped_events
from ..core.classes import as_label
from ..core.columns import as_floats, as_integers, check_lengths, size_of
from ..core.errors import UNUSUAL, InputError, uncounted_error
from ..core.inputs import CLASS_LABEL, Input
from ..core.layout import Ints
from ..core.pairs import count_pairs
from ..core.state import CHUNK, contiguous
from ..core.tally import PART_BITS, counted_rows
from .decisions import Decisions
from .scored import MAX_WAITING

MAX_OPEN_CELLS = 1 << 14
UNREAD = 32  # events in a row with no reading, after which it pays to open cells
SHORT = 1 << 14  # events that are counted one by one sooner than a matrix is set up


class _OpenCell:
    """The single events of one cell that wait to be tallied.

    An event is a step of `countdown`: unlike an addition, that makes no new Python object.
    """

    __slots__ = ("countdown", "reverted")

    def __init__(self) -> None:
        self.countdown, self.reverted = repeat(None, sys.maxsize), 0

    @property
    def events(self) -> int:
        return sys.maxsize - length_hint(self.countdown) - self.reverted


class ConfusionMatrix(Decisions):
    """The confusion matrix of a stream of hard predictions, and every figure that follows from it.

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

    def __init__(self, labels: Iterable[Hashable] | None = None, *, missing: str = "error") -> None:
        super().__init__(labels, missing)
        # No other thread runs between finding a cell and adding to it, so `update` needs no lock.
        self._open: dict[Hashable, dict[Hashable, Iterator[None]]] = {}
        self._open_cells: dict[int, _OpenCell] = {}
        self._keys: list[int] = []
        self._weighted: list[float] = []  # key, weight, key, ...
        self._code_of = self._classes.code_of

    @property
    def nbytes(self) -> int:
        """The memory that the counts take."""
        waiting = len(self._keys) + len(self._weighted)
        return self._cells.nbytes + 32 * waiting + 250 * len(self._open_cells)

    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        try:
            if sample_weight == 1.0:
                return next(self._open[y_true][y_pred])
            if isinstance(sample_weight, float) and 0.0 <= sample_weight <= MAX_WEIGHT:
                return self._wait(
                    self._code_of[y_true] << PART_BITS | self._code_of[y_pred], sample_weight
                )
        except UNUSUAL:
            pass
        self._update_carefully(y_true, y_pred, as_weight(sample_weight))

    def _wait(self, key: int, weight: float) -> None:
        self._weighted += (key, weight)
        if len(self._weighted) >= 2 * MAX_WAITING:
            with self._lock:
                self._flush()

    def _update_carefully(self, y_true: Any, y_pred: Any, weight: float) -> None:
        """An event of a cell that is not open, or with a missing value, an odd type, or a fault."""
        with self._lock:
            key = self._key(y_true, y_pred, admit=True)
            if key is None:
                self._skipped += 1
            elif weight != 1.0:
                self._wait(key, weight)
            elif len(self._keys) < UNREAD:
                self._keys.append(key)
            else:
                self._open_cell(key)
            if len(self._open_cells) >= MAX_OPEN_CELLS:
                self._flush()

    def _key(self, y_true: Any, y_pred: Any, admit: bool) -> int | None:
        """An event's cell: None if it is to be skipped, and negative if a class is not known."""
        code_of = self._code_of
        try:
            return code_of[y_true] << PART_BITS | code_of[y_pred]
        except (KeyError, TypeError):
            pass
        actual, predicted = as_label(y_true, "y_true"), as_label(y_pred, "y_pred")
        if self._skips(y_true=actual is None, y_pred=predicted is None):
            return None
        if admit:
            self._classes.check(y_true=[actual], y_pred=[predicted])
            self._admit_all([actual, predicted])
        return code_of.get(actual, -1) << PART_BITS | code_of.get(predicted, -1)

    def _open_cell(self, key: int) -> None:
        actual, predicted = (self._classes.names[code] for code in divmod(key, 1 << PART_BITS))
        countdown = self._open_cells.setdefault(key, _OpenCell()).countdown
        self._open.setdefault(actual, {})[predicted] = countdown
        next(countdown)

    def _flush(self) -> None:
        if self._open_cells:
            while self._open:  # from here on, no `update` can reach the cells
                self._open.popitem()[1].clear()
            cells = np.array([(key, cell.events) for key, cell in self._open_cells.items()])
            self._cells.add_rows(counted_rows(*cells.T))
            self._open_cells.clear()
        if self._keys:
            self._cells.add(np.array(self._keys, np.int64))
            self._keys.clear()
        if self._weighted:
            keys, weights = as_floats(self._weighted).reshape(-1, 2).T
            self._cells.add(keys.astype(np.int64), contiguous(weights))
            del self._weighted[: 2 * len(keys)]

    def revert(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> None:
        """Take back one event."""
        weight = as_weight(sample_weight)
        with self._lock:
            key = self._key(y_true, y_pred, admit=False)
            if key is None:
                return self._unskip((y_true, y_pred, weight))
            if weight == 1.0 and (cell := self._open_cells.get(key)) and cell.events:
                cell.reverted += 1
                return
            if self._weighted or not self._cells.holds(key, weight):
                self._flush()
                if not self._cells.holds(key, weight):
                    raise uncounted_error((y_true, y_pred, weight))
            self._cells.take_back(key, weight)

    def check(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Batch:
        actual, actual_names = self._classes.factorize(y_true, "y_true")
        predicted, predicted_names = self._classes.factorize(y_pred, "y_pred")
        weights = as_weights(sample_weight)
        check_lengths(y_true=actual, y_pred=predicted, sample_weight=weights)
        skipped = None
        if min(actual.min(initial=0), predicted.min(initial=0)) < 0:
            skipped = skipped_events(self._missing, y_true=actual < 0, y_pred=predicted < 0)
        with self._lock:
            self._classes.check_columns(
                skipped, y_true=(actual, actual_names), y_pred=(predicted, predicted_names)
            )
        return Batch((actual, predicted), weights, skipped, None, (actual_names, predicted_names))

    def add(self, batch: Batch) -> None:
        ((actual, predicted), weights, _, _, names), skipped = batch.kept()
        matrix, recode = None, self._classes.recode
        if weights is None and len(actual) > MAX_WAITING:
            matrix = count_pairs(actual, predicted, max(map(len, names)) - 1)
        with self._lock:
            self._skipped += skipped
            if matrix is not None:
                return self._add_matrix(matrix, *names)
            for start in range(0, len(actual), CHUNK):
                chunk = slice(start, start + CHUNK)
                rows, columns = map(recode, (actual[chunk], predicted[chunk]), names)
                some = None if weights is None else contiguous(weights[chunk])
                self._cells.add(rows << PART_BITS | columns, some)

    def _add_matrix(self, matrix: Ints, *names: Sequence[Hashable]) -> None:
        met = np.flatnonzero(matrix.any(axis=1)), np.flatnonzero(matrix.any(axis=0))
        rows, columns = map(self._classes.recode, met, names)
        self._cells.add_matrix(rows, columns, matrix[met[0]].take(met[1], axis=1))

    def update_many(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count a batch, whole or not at all: lists, NumPy, pandas, Polars, Arrow or tensors."""
        with self._lock:
            weights = as_weights(sample_weight)
            if not self._add_if_plain(y_true, y_pred, weights):
                self.add(self.check(y_true, y_pred, weights))

    def _add_if_plain(self, y_true: Any, y_pred: Any, weights: np.ndarray | None) -> bool:
        """Count labels that need no numbering first. False if nothing was done."""
        events = size_of(y_true)
        if events is None or (weights is not None and len(weights) != events):
            return False
        if events > SHORT:
            matrix, names = self._count_small_integers(y_true, y_pred)
            if matrix is not None and weights is None:
                self._add_matrix(matrix, names, names)
                return True
            if matrix is not None:
                self._admit_all([names[code] for code in _met(matrix)])
        keys = self._classes.keys(y_true, y_pred)
        if keys is not None:
            self._cells.add(keys, None if weights is None else contiguous(weights))
        return keys is not None

    def _count_small_integers(self, y_true: Any, y_pred: Any) -> tuple[Ints | None, Sequence[Any]]:
        """Such labels are their own codes, so one pass counts them. No matrix for any others."""
        actual, predicted = as_integers(y_true), as_integers(y_pred)
        if actual is None or predicted is None or len(actual) != len(predicted):
            return None, ()
        sample = slice(None, None, len(actual) // 256)
        highest = int(max(actual[sample].max(), predicted[sample].max(), 15))
        matrix = count_pairs(actual, predicted, highest)
        if matrix is None:
            return None, ()
        names = (False, True) if actual.dtype == predicted.dtype == bool else range(len(matrix))
        try:
            self._classes.check(label=[names[code] for code in _met(matrix)])
        except InputError:  # `check` will find the position
            return None, ()
        return matrix, names


def _met(matrix: Ints) -> list[int]:
    return np.flatnonzero(matrix.any(axis=0) | matrix.any(axis=1)).tolist()
