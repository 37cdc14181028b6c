"""The numbered states behind a `Sliced`. There is always a cell 0."""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ..accumulators.binary import BinaryMetrics
from ..core import layout as at
from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.layout import Ints
from ..core.state import emptied
from ..core.threads import in_parallel, parts_for
from . import cell_kernels as kernels
from .grouping import runs, sorted_events

MOST_SORTED = 1 << 24  # events sorted at a time, which bounds the scratch memory


class ObjectCells:
    """Accumulators of any kind, each an object of its own."""

    def __init__(self, first: Accumulator) -> None:
        self.states = [first]

    def grow(self, size: int, new: Callable[[], Accumulator]) -> None:
        self.states += [new() for _ in range(size - len(self.states))]

    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, cells: Ints) -> None:
        """Add each row to `cells[group_of[code + 1]]`. No two groups have the same cell."""
        for group, rows in runs(group_of[codes + 1]):
            self.states[cells[group]].add(batch.take(rows))

    def snapshot(self, cell: int, total: Any) -> Any:
        return self.states[cell].copy()

    def merge(self, targets: Ints, other: Self) -> None:
        for target, state in zip(targets.tolist(), other.states, strict=True):
            self.states[target]._merge(state)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin.states = [state.copy() for state in self.states]
        return twin

    def scale(self, factor: float) -> None:
        for state in self.states:
            state.scale(factor)

    def counts(self) -> list[int]:
        return [state.count for state in self.states]

    @property
    def nbytes(self) -> int:
        return sum(getattr(state, "nbytes", 0) for state in self.states)

    def dump(self) -> Any:
        return [state.__getstate__()[1] for state in self.states]

    def restore(self, dumped: Any) -> None:
        for state, fields in zip(self.states, dumped, strict=True):
            state._restore(fields)


class KernelCells:
    """The same for `BinaryMetrics`, as bare kernel states. The total keeps the labels for all."""

    def __init__(self, first: BinaryMetrics) -> None:
        self._blank = emptied(first._state)
        self._states, self._size = kernels.new_states(self._blank), 1

    def grow(self, size: int, new: Callable[[], Accumulator]) -> None:
        if size > self._size:
            kernels.grow(self._states, self._blank, size)
            self._size = size

    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, cells: Ints) -> None:
        if batch.skipped is not None:
            kernels.skip(self._states, cells[group_of[codes[batch.skipped] + 1]])
            codes = codes[~batch.skipped]
        (labels, scores), weights, _, trials, _ = batch.kept()[0]
        meaning = at.UNWEIGHTED if weights is None else at.SAMPLED
        if trials is not None:
            weights, meaning = np.concatenate((trials - labels, labels)), at.REPEATED
            labels = np.arange(2 * len(codes)) >= len(codes)
            codes, scores = np.tile(codes, 2), np.tile(scores, 2)
        for start in range(0, len(codes), MOST_SORTED):
            rows = slice(start, start + MOST_SORTED)
            events = labels[rows], scores[rows], None if weights is None else weights[rows]
            self._absorb(cells, meaning, *sorted_events(codes[rows], group_of, len(cells), *events))

    def _absorb(self, cells: Ints, meaning: int, edges: Ints, *events: np.ndarray) -> None:
        def absorb(span: tuple[int, int]) -> None:
            first, last = span
            own = cells[first:last], edges[first : last + 1]
            kernels.absorb_runs(self._states, *own, *events, meaning)

        threads = len(parts_for(edges[-1]))
        if threads == 1:
            return absorb((0, len(cells)))
        # An event in a small slice costs more than one in a large, so threads take work as they go.
        cuts = np.searchsorted(edges, np.linspace(0, edges[-1], 32 * threads)[:-1]).tolist()
        spans = iter(list(pairwise([*cuts, len(cells)])))
        in_parallel(lambda _: [absorb(span) for span in spans], range(threads))

    def snapshot(self, cell: int, total: Any) -> Any:
        return total.with_state(kernels.fitted_copy(self._states, cell))

    def merge(self, targets: Ints, other: Self) -> None:
        kernels.merge_into(self._states, targets, other._states)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._blank, twin._states = self._blank.copy(), kernels.copies(self._states)
        return twin

    def limit_bins(self, max_bins: int) -> None:
        ints = self._blank.view(np.int64)
        if max_bins < ints[at.MAX_BINS]:
            ints[at.MAX_BINS] = max_bins
            kernels.limit(self._states, max_bins)

    def scale(self, factor: float) -> None:
        kernels.scale(self._states, float(factor))

    def counts(self) -> list[int]:
        return kernels.sizes(self._states)[0].tolist()

    @property
    def nbytes(self) -> int:
        return int(kernels.sizes(self._states)[1].sum())

    def dump(self) -> Any:
        data, lengths = kernels.pack_all(self._states)
        return [data.tobytes(), lengths.astype(np.uint32)]

    def restore(self, dumped: Any) -> None:
        data, lengths = np.frombuffer(dumped[0], np.uint8), dumped[1].astype("u4").astype(np.int64)
        is_whole = lengths.shape == (self._size,) and lengths.sum() == len(data)
        if not (is_whole and kernels.unpack_all(self._states, data, lengths)):
            raise ValueError("a slice's histogram is malformed")
