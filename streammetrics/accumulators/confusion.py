"""`ConfusionMatrix`: hard predictions of any number of classes."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from ..core.batch import Batch
from ..core.checks import MOST_WEIGHT, as_weight, as_weights, skipped_events
from ..core.classes import as_label
from ..core.columns import as_integers, check_lengths, factorize
from ..core.errors import InputError
from ..core.layout import Ints
from ..core.state import CHUNK, plain
from ..core.tally import PART_BITS, count_pairs, counted_rows
from .decisions import Decisions, uncounted_error
from .scored import MOST_WAITING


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

    def __init__(self, labels: Iterable[Hashable] | None = None, *, missing: str = "error") -> None:
        super().__init__(labels, missing)
        # A cell's key is the sum of these two. Appending is atomic, so `update` needs no lock.
        self._row_of: dict[Hashable, int] = {}
        self._column_of = self._classes.code_of
        self._waiting = array("Q")
        self._weighted = array("d")  # key, weight, key, ...

    @property
    def nbytes(self) -> int:
        """The memory that the counts take."""
        return self._cells.nbytes + 8 * (len(self._waiting) + len(self._weighted))

    def update(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        try:
            if sample_weight == 1.0:
                waiting = self._waiting
                waiting.append(self._row_of[y_true] + self._column_of[y_pred])
            elif type(sample_weight) is float and 0.0 <= sample_weight <= MOST_WEIGHT:
                waiting = self._weighted  # type: ignore[assignment]
                waiting.extend((self._row_of[y_true] + self._column_of[y_pred], sample_weight))  # type: ignore[arg-type]
            else:
                raise ValueError
            if len(waiting) < MOST_WAITING:
                return
        except (KeyError, TypeError, ValueError):
            waiting = None
        with self._lock:
            if waiting is None:
                self._update_carefully(y_true, y_pred, sample_weight)
            else:
                self._flush()

    def _update_carefully(self, y_true: Any, y_pred: Any, sample_weight: Any) -> None:
        """An event with a new label, a missing value, an unusual type, or a fault."""
        actual, predicted = as_label(y_true, "y_true"), as_label(y_pred, "y_pred")
        weight = as_weight(sample_weight)
        if self._skips(y_true=actual is None, y_pred=predicted is None):
            self._skipped += 1
            return
        self._classes.check(y_true=[actual], y_pred=[predicted])
        self._row_of[actual] = self._classes.admit(actual) << PART_BITS
        self._classes.admit(predicted)
        self.update(actual, predicted, weight)

    def _flush(self) -> None:
        if self._waiting:
            keys = np.frombuffer(self._waiting[:], np.int64)
            self._cells.add(keys)
            del self._waiting[: len(keys)]
        if self._weighted:
            events = np.frombuffer(self._weighted[:]).reshape(-1, 2)
            self._cells.add(events[:, 0].astype(np.int64), plain(events[:, 1]))
            del self._weighted[: events.size]

    def revert(self, y_true: Any, y_pred: Any, sample_weight: Any = 1.0) -> None:
        """Take back one event."""
        weight, code_of = as_weight(sample_weight), self._column_of
        with self._lock:
            try:
                key = code_of[y_true] << PART_BITS | code_of[y_pred]
            except (KeyError, TypeError):
                actual, predicted = as_label(y_true, "y_true"), as_label(y_pred, "y_pred")
                if self._skips(y_true=actual is None, y_pred=predicted is None):
                    return self._unskip((actual, predicted, weight))
                key = code_of.get(actual, -1) << PART_BITS | code_of.get(predicted, -1)
            self._flush()
            if not self._cells.holds(key, weight):
                raise uncounted_error((y_true, y_pred, weight))
            self._cells.take_back(key, weight)

    def check(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Batch:
        actual, actual_names = factorize(y_true, "y_true")
        predicted, predicted_names = factorize(y_pred, "y_pred")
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

    def _keys(self, actual: np.ndarray, predicted: np.ndarray, names: Sequence[Any]) -> Ints:
        recode = self._classes.recode
        return recode(actual, names[0]) << PART_BITS | recode(predicted, names[1])

    def add(self, batch: Batch) -> None:
        ((actual, predicted), weights, _, _, names), skipped = batch.kept()
        pairs = None
        if weights is None and len(actual) > MOST_WAITING:
            pairs = count_pairs(actual, predicted, max(map(len, names)) - 1)
        with self._lock:
            self._skipped += skipped
            if pairs is not None:
                self._cells.add_rows(counted_rows(self._keys(*pairs[:2], names), pairs[2]))
                return
            for start in range(0, len(actual), CHUNK):
                chunk = slice(start, start + CHUNK)
                keys = self._keys(actual[chunk], predicted[chunk], names)
                self._cells.add(keys, None if weights is None else plain(weights[chunk]))

    def update_many(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count a batch, whole or not at all: lists, NumPy, pandas, Polars, Arrow or tensors."""
        with self._lock:
            if sample_weight is not None or not self._add_small_integers(y_true, y_pred):
                self.add(self.check(y_true, y_pred, sample_weight))

    def _add_small_integers(self, y_true: Any, y_pred: Any) -> bool:
        """Such labels are their own codes, so one pass counts them. False if nothing was done."""
        actual, predicted = as_integers(y_true), as_integers(y_pred)
        if actual is None or predicted is None or not MOST_WAITING < len(actual) == len(predicted):
            return False
        sample = slice(None, None, len(actual) // 256)
        highest = int(max(actual[sample].max(), predicted[sample].max(), 15))
        pairs = count_pairs(actual, predicted, highest)
        if pairs is None:
            return False
        try:
            self._classes.check(label=np.union1d(*pairs[:2]).tolist())
        except InputError:  # `check` will find the position
            return False
        names = range(2 * highest + 1)
        self._cells.add_rows(counted_rows(self._keys(*pairs[:2], (names, names)), pairs[2]))
        return True
