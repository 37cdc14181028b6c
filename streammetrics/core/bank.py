"""A kernel state for each class: its scores, against whether an event belongs to it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..formulas.bins import Floats
from . import layout as at
from .accumulate import accumulate, take_back
from .histogram import fit_to_budget, merged, scaled
from .layout import State
from .packing import packed, unpacked
from .state import NO_WEIGHTS, add_events, emptied, new_state
from .threads import in_parallel, parts_for

BIN_BUDGET = 1 << 20  # for all the histograms of a kind in one accumulator


def bins_each(max_bins: int, histograms: int) -> int:
    """It only falls as classes arrive, so the bins do not depend on when they did."""
    return min(max_bins, 1 << (BIN_BUDGET // max(histograms, 1)).bit_length() - 1)


def with_bins(state: State, max_bins: int) -> State:
    ints = state.view(np.int64)
    if ints[at.MAX_BINS] <= max_bins:
        return state
    ints[at.MAX_BINS] = max_bins
    return fit_to_budget(state)


def probability_state(max_bins: int) -> State:
    return new_state(max_bins, "probability", 0.5)


def added(state: State, labels: np.ndarray, scores: Floats, weights: Floats | None) -> State:
    meaning = at.UNWEIGHTED if weights is None else at.SAMPLED
    return add_events(state, labels.view(np.uint8), scores, weights, meaning)


def take_back_all(entries: Sequence[tuple[list[State], int, bool, float]], weight: float) -> bool:
    """Remove an event, as (states, position, label, score), from every state or from none."""
    for done, (states, position, label, score) in enumerate(entries):
        if not take_back(states[position], int(label), score, weight):
            meaning = at.UNWEIGHTED if weight == 1.0 else at.SAMPLED
            weights = NO_WEIGHTS if weight == 1.0 else np.array([weight])
            for states, position, label, score in entries[:done]:
                event = np.array([label], np.uint8), np.array([score]), weights
                states[position] = accumulate(states[position], *event, meaning)
            return False
    return True


class Bank:
    """The last state is that of a class still to come: every event a negative, scored 0."""

    def __init__(self, max_bins: int) -> None:
        self.states = [probability_state(max_bins)]

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states)

    def fit(self, classes: int, max_bins: int) -> None:
        """Make room for this many classes, with at most this many bins each."""
        *known, unknown = (with_bins(state, max_bins) for state in self.states)
        self.states = [*known, *(unknown.copy() for _ in range(classes - len(known))), unknown]

    def add(self, actual: np.ndarray, scores: Floats, weights: Floats | None) -> None:
        """`scores` has a row for each class and a column for each event."""
        states = self.states

        def add_classes(codes: range) -> None:
            for code in codes:
                column = scores[code] if code < len(scores) else np.zeros(len(actual))
                states[code] = added(states[code], actual == code, column, weights)

        threads = min(len(parts_for(4 * scores.size)), len(states))
        in_parallel(add_classes, [range(first, len(states), threads) for first in range(threads)])

    def entries(
        self, actual: int, scores: list[float]
    ) -> list[tuple[list[State], int, bool, float]]:
        """One event, for `take_back_all`."""
        return [(self.states, code, code == actual, p) for code, p in enumerate([*scores, 0.0])]

    def merge(self, other: Bank, their_codes: list[int]) -> None:
        """`their_codes` has -1 for a class that the other bank has not met."""
        for code, theirs in enumerate([*their_codes, -1]):
            self.states[code] = merged(self.states[code], other.states[theirs])

    def scale(self, factor: float) -> None:
        self.states = [scaled(state, factor) for state in self.states]

    def clear(self) -> None:
        self.states = [emptied(state) for state in self.states]

    def dump(self, order: list[int]) -> list[bytes]:
        self.states = [fit_to_budget(state) for state in self.states]
        return [packed(self.states[code]) for code in (*order, -1)]

    def restore(self, saved: list[bytes], order: list[int]) -> None:
        for code, data in zip((*order, -1), saved, strict=True):
            self.states[code] = unpacked(self.states[code], data)
