"""Taking in events that have any number of labels, and a score for every label."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.bank import bins_each, take_back_all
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
from ..core.codec import saved_count
from ..core.columns import FLOAT_TYPES, KERNEL_TYPES, as_array, check_lengths, scalar
from ..core.errors import UNUSUAL, InputError, Setting, StreamMetricsError, uncounted_error
from ..core.layout import Ints, State
from ..core.score_rows import as_rows, column_labels, is_frame
from ..core.state import CHUNK, check_max_bins, contiguous
from ..core.tally import (
    PART_BITS,
    Tally,
    packed_rows,
    unpacked_rows,
)
from ..core.waiting_rows import WaitingRows
from ..formulas.bins import Floats
from .binary import BinaryMetrics
from .class_scores import CHUNK_SCORES, SHORT_SCORES

_TRUTHS, _ROWS = frozenset((0, 1)), (list, tuple)


class LabelScores(Accumulator):
    """A binary state for each label, and a tally of whole events. Figures are in the subclass."""

    def __init__(
        self,
        labels: Iterable[Hashable],
        threshold: float | None = None,
        score_type: str = "probability",
        max_bins: int = 16384,
        *,
        missing: str = "error",
    ) -> None:
        super().__init__()
        self._classes = Classes([] if labels is None else labels)
        self._max_bins = check_max_bins(max_bins)
        bins = bins_each(self._max_bins, len(self._classes.names))
        like = BinaryMetrics(threshold, None, score_type, bins, missing=missing)
        if like.threshold is None:
            raise StreamMetricsError(
                "Ranks have no default " + Setting("threshold") + ". Give one."
            )
        self._threshold, self._score_type, self._missing = like.threshold, score_type, missing
        self._parts = [like.empty() for _ in self._classes.names]
        self._outcomes = Tally()  # events by their numbers of false, missed and found labels
        self._skipped = 0
        self._waiting = WaitingRows(1 + 2 * len(self._parts))  # the weight, truths and scores
        self._range = score_range(score_type)
        self._pick = operator.itemgetter(*self._classes.names)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "labels": self.labels,
            "threshold": self._threshold,
            "score_type": self._score_type,
            "max_bins": self._max_bins,
            "missing": self._missing,
        }

    @property
    def labels(self) -> list[Any]:
        """The labels, in the order of every row and array."""
        return list(self._classes.names)

    @property
    def count(self) -> int:
        with self._lock:
            self._flush()
            return self._outcomes.count

    @property
    def skipped(self) -> int:
        return self._skipped

    @property
    def is_weighted(self) -> bool:
        """True once any event has come with a weight."""
        with self._lock:
            self._flush()
            return self._outcomes.is_weighted

    @property
    def total_weight(self) -> float:
        """The sum of the events' weights, which is `count` if none were given."""
        with self._lock:
            self._flush()
            return self._parts[0].total_weight

    @property
    def nbytes(self) -> int:
        """The memory that the counts and the histograms take."""
        parts: Any = (self._outcomes, *self._parts)
        return sum(part.nbytes for part in parts) + len(self._waiting.rows)

    def _as_row(self, item: Any, field: str, position: int | None = None) -> Any:
        """A dict or a collection of labels as a row. Any other row stays as it is."""
        if type(item) is np.ndarray and item.dtype.kind in "biuf":
            return item.tolist()
        if type(item) is list and item and not isinstance(item[0], str):
            return item
        if type(item) is dict and len(item) == len(self._parts) > 1:
            try:
                return self._pick(item)
            except KeyError:
                pass
        if hasattr(item, "toarray"):  # a row of a sparse matrix
            return item.toarray().ravel().tolist()
        is_named = hasattr(item, "to_dict") and hasattr(item, "keys")
        if is_named and not self._classes.code_of.keys().isdisjoint(item.keys()):
            item = item.to_dict()  # a row of a pandas frame, whose columns may be in any order
        is_names = isinstance(item, list | tuple) and all(isinstance(name, str) for name in item)
        if not (is_names or isinstance(item, Set | Mapping)):
            return item
        is_partial = not isinstance(item, Mapping) or len(item) < len(self._parts)
        if is_partial and field == "y_score" and self._score_type != "probability":
            raise InputError(field, item, f"but every label needs a {self._score_type}", position)
        values = item if isinstance(item, Mapping) else dict.fromkeys(item, 1.0)
        if not self._classes.code_of.keys() >= values.keys():
            label = next(label for label in values if label not in self._classes.code_of)
            raise InputError(
                field, label, "not a label", position, "Add it to {setting}.", "labels"
            )
        return [values.get(label, 0.0) for label in self._classes.names]

    def _as_matrix(self, values: Any, field: str) -> np.ndarray:
        is_matrix = type(values) is np.ndarray and values.shape[1:] == (len(self._parts),)
        if is_matrix and values.dtype in (KERNEL_TYPES if field == "y_true" else FLOAT_TYPES):
            return values
        if not (is_frame(values) or isinstance(values, Mapping) or hasattr(values, "toarray")):
            values = values if isinstance(values, list) else as_array(values, field)
            if isinstance(values, list) or (values.ndim == 1 and values.dtype == object):
                values = [self._as_row(item, field, at) for at, item in enumerate(values)]
        rows, names = as_rows(values, field)
        if names == []:  # no event has a row
            return np.full((len(rows), len(self._parts)), np.nan)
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
            position = cell // len(self._parts)
            raise InputError("y_true", float(truths.flat[cell]), "not 0 or 1", position, remedy)
        if (cell := first(outside(scores, *self._range) & ~no_score)) is not None:
            raise score_error("y_score", float(scores.flat[cell]), cell // len(self._parts))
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
        return is_present.view(np.uint8), scores, (false << PART_BITS | missed) << PART_BITS | found

    def add(self, batch: Batch) -> None:
        kept, skipped = batch.kept()
        with self._lock:
            self._skipped += skipped
            if kept.weights is not None or kept.columns[1].size > SHORT_SCORES:
                return self._accumulate(kept)
            self._waiting.rows += np.concatenate(
                (np.ones((kept.size, 1)), *kept.columns), 1
            ).tobytes()
            if len(self._waiting.rows) >= self._waiting.most:
                self._flush()

    def _accumulate(self, batch: Batch) -> None:
        step = min(CHUNK_SCORES // len(self._parts), CHUNK)
        for start in range(0, batch.size, step):
            columns, weights, *_ = batch.take(slice(start, start + step))
            weights = None if weights is None else contiguous(weights)
            *by_label, keys = self._by_label(*columns)
            self._outcomes.add(keys, weights)
            for part, *pair in zip(self._parts, *by_label, strict=True):
                part.add(Batch(tuple(pair), weights, context=part._labels))

    def _flush(self) -> None:
        """Count the events that wait. The caller holds the lock."""
        if self._waiting.rows:
            events, labels = self._waiting.drain(), len(self._parts)
            weights = events[:, 0] if np.count_nonzero(events[:, 0] != 1.0) else None
            self._accumulate(Batch((events[:, 1 : 1 + labels], events[:, 1 + labels :]), weights))

    def update_many(self, y_true: Any, y_score: Any, sample_weight: Any = None) -> None:
        """Count a batch, whole or not at all: matrices, data frames, or lists of sets or dicts."""
        super().update_many(y_true, y_score, sample_weight)

    def _check_one(self, y_true: Any, y_score: Any, sample_weight: Any) -> Batch:
        weight = scalar(sample_weight)
        try:
            return self.check([y_true], [y_score], None if weight in (None, 1.0) else [weight])
        except InputError as error:
            raise error.at(None) from None

    def update(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> None:
        """Count one event."""
        (low, high), waiting = self._range, self._waiting
        try:
            truths, scores = self._as_row(y_true, "y_true"), self._as_row(y_score, "y_score")
            is_plain = (
                type(truths) in _ROWS
                and type(scores) in _ROWS
                and len(truths) == len(scores)
                and _TRUTHS.issuperset(truths)
                and low <= min(scores)
                and max(scores) <= high
                and not math.isnan(sum(scores))
            )
            event = is_plain and waiting.pack(as_weight(sample_weight), *truths, *scores)
        except UNUSUAL:
            event = False
        if not event:
            return self.add(self._check_one(y_true, y_score, sample_weight))
        waiting.rows += event
        if len(waiting.rows) >= waiting.most:
            with self._lock:
                self._flush()

    def revert(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0) -> None:
        """Take back one event. Counts and bounds hold, but lost resolution does not return."""
        (is_present, scores), weights, skipped, *_ = self._check_one(y_true, y_score, sample_weight)
        key = self._by_label(is_present, scores)[2].item()
        weight = 1.0 if weights is None else weights[0]
        with self._lock:
            if skipped is not None and self._skipped:
                self._skipped -= 1
                return
            states = self._class_states()
            pairs = enumerate(zip(is_present[0].tolist(), scores[0].tolist(), strict=True))
            entries = [(states, code, *pair) for code, pair in pairs]
            is_held = skipped is None and self._outcomes.holds(key, float(weight))
            if not (is_held and take_back_all(entries, float(weight))):
                for part, state in zip(self._parts, states, strict=True):
                    part._state = state  # putting an event back may have moved it
                raise uncounted_error((y_true, y_score, sample_weight))
            self._outcomes.take_back(key, float(weight))

    def _class_states(self) -> list[State]:
        self._flush()
        return [part._fit() for part in self._parts]

    def scale(self, factor: float) -> None:
        factor = as_weight(factor)
        with self._lock:
            self._flush()
            for part in self._parts:
                part.scale(factor)
            self._outcomes.scale(factor)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            self._max_bins = min(check_max_bins(max_bins), self._max_bins)
            for part in self._parts:
                part.limit_bins(max_bins)

    def _merge(self, other: Self) -> None:
        other._flush()
        self._max_bins = min(self._max_bins, other._max_bins)
        for part, theirs in zip(self._parts, other._parts, strict=True):
            part._merge(theirs)
        self._outcomes.add_rows(other._outcomes.rows(), other._outcomes.is_weighted)
        self._skipped += other._skipped

    def _dump(self) -> dict[str, Any]:
        self._flush()
        return {
            "parts": [part._dump() for part in self._parts],
            "outcomes": packed_rows(self._outcomes.rows(), self._outcomes.is_weighted),
            "skipped": self._skipped,
        }

    def _restore(self, fields: dict[str, Any]) -> None:
        for part, saved in zip(self._parts, fields["parts"], strict=True):
            part._restore(saved)
        self._outcomes.add_rows(*unpacked_rows(fields["outcomes"]))
        self._skipped = saved_count(fields["skipped"])
