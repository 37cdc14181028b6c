"""A `BinaryMetrics` for each class or label: its scores, against whether an event has it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import starmap
from typing import Any, Self

import numpy as np

from ..core.accumulate import SHORT
from ..core.batch import Batch
from ..core.classes import Classes
from ..core.errors import InputError
from ..core.layout import Ints
from ..core.state import check_max_bins
from ..core.summary import Summary
from ..core.threads import in_parallel, parts_for
from ..formulas.bins import Floats
from .binary import BinaryMetrics

BIN_BUDGET = 1 << 20  # for all the histograms of a kind in one accumulator
MERGED_BYTES_PER_EVENT = 8  # merging this much of a table takes as long as counting an event
Entry = tuple[BinaryMetrics, bool, float]  # a histogram, and an event's label and score in it


def bins_each(max_bins: int, histograms: int) -> int:
    """It only falls as classes arrive, so the bins do not depend on when they did."""
    return min(max_bins, 1 << (BIN_BUDGET // max(histograms, 1)).bit_length() - 1)


def sum_histograms(*histograms: BinaryMetrics) -> BinaryMetrics:
    """A new, plain `BinaryMetrics` of all their events."""
    total = BinaryMetrics(**histograms[0].settings)
    for histogram in histograms:
        total.add_state(histogram)
    return total


def add_to_each(
    histograms: Sequence[BinaryMetrics], labels: np.ndarray, scores: Floats, weights: Floats | None
) -> None:
    """Boolean `labels` and `scores` have a row for each histogram, and a column for each event."""
    batches = (
        Batch(columns, weights) for columns in zip(labels.view(np.uint8), scores, strict=True)
    )
    _call_each(BinaryMetrics.add, list(zip(histograms, batches, strict=True)), 4 * scores.size)


def _add_to_group(
    group: Sequence[BinaryMetrics], labels: np.ndarray, scores: Floats, weights: Floats | None
) -> None:
    """The last histogram's events are all alike, so many without weights go in as one row."""
    if weights is not None or scores.shape[1] <= SHORT:
        return add_to_each(group, labels, scores, weights)
    add_to_each(group[:-1], labels[:-1], scores[:-1], None)
    group[-1].add(Batch((np.zeros(1), np.zeros(1)), trials=np.array([float(scores.shape[1])])))


def _call_each(method: Callable[..., None], calls: list[Any], events: int) -> None:
    """On as many cores as would share that many events of one histogram."""
    threads = min(len(parts_for(events)), len(calls))
    shares = [calls[first::threads] for first in range(threads)]
    in_parallel(lambda share: list(starmap(method, share)), shares)


def revert_all(entries: Sequence[Entry], weight: float) -> bool:
    """Remove an event from every histogram, or from none: False."""
    for done, (histogram, label, score) in enumerate(entries):
        try:
            histogram.revert(label, score, weight)
        except InputError:
            weights = None if weight == 1.0 else np.array([weight])
            for histogram, label, score in entries[:done]:
                histogram.add(Batch((np.array([label], np.uint8), np.array([score])), weights))
            return False
    return True


class ProbabilityHistogram(BinaryMetrics):
    """One that has the default threshold and no labels of its own, so only its events are saved."""

    def dump(self) -> Any:
        return super().dump()["events"]

    def restore(self, fields: Any) -> None:
        super().restore(
            {"negative_label": None, "threshold_used": self.threshold, "events": fields}
        )


class OneVsRestHistograms(Summary):
    """Histograms for classes that may arrive at any time. They merge and are saved by label.

    A group has one for each class, by code, and a last one for a class still to come, in which
    every event is a negative scored 0. `groups[0]` has all the events. With `one_vs_one`,
    `groups[1 + code]` has those of one actual class.
    """

    def __init__(self, classes: Classes, max_bins: int, one_vs_one: bool) -> None:
        self._classes, self._max_bins, self._one_vs_one = classes, max_bins, one_vs_one
        self.groups = [[ProbabilityHistogram(max_bins=max_bins)]]
        self._budget = max_bins
        self.grow()

    def _all(self) -> Iterator[ProbabilityHistogram]:
        return (histogram for group in self.groups for histogram in group)

    @property
    def nbytes(self) -> int:
        return sum(histogram.nbytes for histogram in self._all())

    def grow(self) -> None:
        """Give each new class its histograms, within the budget."""
        classes = len(self._classes.names)
        if len(self.groups[0]) > classes:
            return
        while self._one_vs_one and len(self.groups) <= classes:
            self.groups.append([ProbabilityHistogram(max_bins=self._max_bins)])
            self.groups[-1][0].budget_bins(self._budget)
        self.limit_bins(self._max_bins)
        for group in self.groups:
            last, new = group[-1].kernel_state(), classes + 1 - len(group)
            group[-1:-1] = [group[-1].with_state(last.copy()) for _ in range(new)]

    def limit_bins(self, max_bins: int) -> None:
        self._max_bins = min(check_max_bins(max_bins), self._max_bins)
        classes = len(self._classes.names)
        for place, group in enumerate(self.groups):
            bins = bins_each(self._max_bins, classes * classes if place else classes)
            if bins < group[-1].max_bins:
                for histogram in group:
                    histogram.limit_bins(bins)

    def budget_bins(self, bins: int) -> None:
        self._budget = min(check_max_bins(bins), self._budget)
        for histogram in self._all():
            histogram.budget_bins(bins)

    def add(self, actual: Ints, scores: Floats, weights: Floats | None) -> None:
        """`scores` has a row for each histogram of a group, and a column for each event."""
        self.grow()
        labels = actual == np.arange(len(scores))[:, None]
        _add_to_group(self.groups[0], labels, scores, weights)
        for group, is_actual in zip(self.groups[1:], labels, strict=False):
            (events,) = is_actual.nonzero()
            if len(events):
                some = None if weights is None else weights[events]
                _add_to_group(group, labels.take(events, axis=1), scores.take(events, axis=1), some)

    def entries(self, actual: int, scores: list[float]) -> list[Entry]:
        """One event, for `revert_all`."""
        groups = self.groups[0], *self.groups[1 + actual : 2 + actual]
        return [(each[code], code == actual, p) for each in groups for code, p in enumerate(scores)]

    def add_state(self, other: Self) -> None:
        codes = self._classes.admit_all(other._classes.names)
        self.grow()
        self.limit_bins(other._max_bins)
        theirs = [other._classes.code_of.get(label, -1) for label in self._classes.names]
        pairs = [
            (histogram, their_group[code])
            for place, their_group in zip((0, *(1 + codes)), other.groups, strict=False)
            for histogram, code in zip(self.groups[place], (*theirs, -1), strict=True)
        ]
        nbytes = other.groups[0][0].nbytes * len(pairs)  # near enough, as they are of like size
        _call_each(BinaryMetrics.add_state, pairs, nbytes // MERGED_BYTES_PER_EVENT)

    def scale(self, factor: float) -> None:
        for histogram in self._all():
            histogram.scale(factor)

    def _by_label(self) -> list[list[ProbabilityHistogram]]:
        order = self._classes.order().tolist()
        places = (0, *(1 + code for code in order if self._one_vs_one))
        return [[self.groups[place][code] for code in (*order, -1)] for place in places]

    def dump(self) -> list[list[bytes]]:
        return [[histogram.dump() for histogram in group] for group in self._by_label()]

    def restore(self, fields: list[list[bytes]]) -> None:
        self.grow()
        for group, saved in zip(self._by_label(), fields, strict=True):
            for histogram, events in zip(group, saved, strict=True):
                histogram.restore(events)
