"""The numbered states behind a `Sliced`. There is always a cell 0."""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from ..accumulators.binary import BinaryMetrics
from ..core import layout as at
from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.layout import Ints, State
from ..core.packing import packed
from ..core.state import emptied
from ..core.threads import EVENTS_PER_THREAD, in_parallel, parts_for
from ..formulas.ranking import confusion_at
from . import cell_kernels as kernels
from .grouping import add_runs, first_rows, runs, sorted_events
from .wrapper import retuned

MAX_SORTED = 1 << 24  # events sorted at a time, which bounds the scratch memory


class ObjectCells:
    """Accumulators of any kind, each an object of its own."""

    def __init__(self, first: Accumulator) -> None:
        self.states = [first]

    def grow(self, size: int, new: Callable[[], Accumulator]) -> None:
        self.states += [new() for _ in range(size - len(self.states))]

    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, cells: Ints) -> None:
        """Add each row to `cells[group_of[code + 1]]`. No two groups have the same cell."""
        found = runs(group_of[codes + 1])
        add_runs(batch, [(self.states[cells[group]], rows) for group, rows in found])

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

    def restore(self, dumped: Any, size: int, new: Callable[[], Accumulator]) -> None:
        """Each is made only once its fields are at hand, so that few bytes claim little memory."""
        for cell, fields in zip(range(size), dumped, strict=True):
            self.grow(cell + 1, new)
            self.states[cell]._restore(fields)

    def retune(self, threshold: float, template: Any) -> None:
        self.states = [retuned(state, threshold) for state in self.states]


class Packed(NamedTuple):
    """Cells as bytes, end to end. `blank` has the settings that they were packed under."""

    blank: State
    data: np.ndarray
    lengths: Ints


class KernelCells:
    """The same for `BinaryMetrics`, as bare kernel states. The total keeps the labels for all.

    At rest, as in a window that the feed has left, the cells are packed into a fifth of the
    memory. Rows that still come then wait until they are worth unpacking for.
    """

    def __init__(self, first: BinaryMetrics) -> None:
        self._blank, self._size = emptied(first._state), 1
        self._states = kernels.new_states(self._blank)
        self._packed: Packed | None = None
        self._waiting: list[Batch] = []  # with each row's cell as a last column
        self._waiting_bytes = 0
        self._is_recut = False  # some cell's threshold was moved to the edge of a bin

    def rest(self) -> None:
        if self._packed is None:
            self._pack(self._states)

    def _pack(self, states: kernels.States) -> None:
        data, lengths = kernels.pack_all(states)
        self._packed, self._states = Packed(self._blank, data.copy(), lengths), None
        self._waiting, self._waiting_bytes = [], 0

    def _read(self) -> kernels.States:
        """The states, which are only a copy while the cells are at rest."""
        if self._packed is None:
            return self._states
        blank, data, lengths = self._packed
        states = kernels.new_states(blank)
        kernels.grow(states, blank, self._size)
        if not kernels.unpack_all(states, data, lengths):
            raise ValueError("a slice's histogram is malformed")
        kernels.limit(states, self._blank.view(np.int64)[at.MAX_BINS])
        for batch in self._waiting:
            *columns, codes = batch.columns
            cells = codes[first_rows(codes, self._size, False)].astype(np.int64)
            group_of = np.empty(self._size + 1, np.int32)
            group_of[cells + 1] = np.arange(len(cells))
            _add(states, batch._replace(columns=tuple(columns)), codes, group_of, cells)
        return states

    def _wake(self) -> kernels.States:
        self._states, self._packed = self._read(), None
        self._waiting, self._waiting_bytes = [], 0
        return self._states

    def grow(self, size: int, new: Callable[[], Accumulator]) -> None:
        if size > self._size and self._packed is None:
            kernels.grow(self._states, self._blank, size)
        self._size = size

    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, cells: Ints) -> None:
        if self._packed is None:
            return _add(self._states, batch, codes, group_of, cells)
        own = batch.take(np.arange(batch.size))  # a copy, since the caller may reuse its arrays
        row_cells = cells[group_of[codes + 1]].astype(np.int32)
        self._waiting.append(own._replace(columns=(*own.columns, row_cells)))
        self._waiting_bytes += 16 * batch.size + 1024
        if self._waiting_bytes > len(self._packed.data):
            self._pack(self._read())

    def snapshot(self, cell: int, total: Any) -> Any:
        state = total.with_state(kernels.fitted_copy(self._wake(), cell))
        if self._is_recut:
            state._threshold_used = confusion_at(state.bins(), state.threshold)[0]
        return state

    def retune(self, threshold: float, template: Any) -> None:
        cells = [
            self.snapshot(cell, template).with_threshold(threshold) for cell in range(self._size)
        ]
        self._blank = emptied(cells[0]._state)
        self._is_recut |= any(cell.threshold_is_approximate for cell in cells)
        data = [packed(cell._state) for cell in cells]
        self._unpack(b"".join(data), np.array([*map(len, data)]))

    def merge(self, targets: Ints, other: Self) -> None:
        kernels.merge_into(self._wake(), targets, other._read())
        self._is_recut |= other._is_recut

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._waiting = self._waiting.copy()
        twin._states = kernels.copies(self._states) if self._packed is None else None
        return twin

    def limit_bins(self, max_bins: int) -> None:
        if max_bins < self._blank.view(np.int64)[at.MAX_BINS]:
            self._blank = self._blank.copy()
            self._blank.view(np.int64)[at.MAX_BINS] = max_bins
            if self._packed is None:
                kernels.limit(self._states, max_bins)

    def scale(self, factor: float) -> None:
        kernels.scale(self._wake(), float(factor))

    def counts(self) -> list[int]:
        return kernels.sizes(self._wake())[0].tolist()

    @property
    def nbytes(self) -> int:
        if self._packed is None:
            return int(kernels.sizes(self._states)[1].sum())
        return self._packed.data.nbytes + self._packed.lengths.nbytes + self._waiting_bytes

    def dump(self) -> Any:
        if self._packed and (self._waiting or self._packed.blank is not self._blank):
            self._pack(self._read())
        data, lengths = self._packed[1:] if self._packed else kernels.pack_all(self._states)
        return [data.tobytes(), lengths.astype(np.uint32), *[True] * self._is_recut]

    def restore(self, dumped: Any, size: int, new: Callable[[], Accumulator]) -> None:
        data, lengths, *marks = dumped
        self._size, self._is_recut = size, any(marks)
        self._unpack(data, lengths.astype(np.uint32))

    def _unpack(self, data: bytes, lengths: np.ndarray) -> None:
        if lengths.shape != (self._size,) or lengths.sum() != len(data) or not lengths.all():
            raise ValueError("its slices do not match its keys")
        array = np.frombuffer(bytearray(memoryview(data)), np.uint8)
        self._packed = Packed(self._blank, array, lengths.astype(np.int64))
        self._wake()


def _add(
    states: kernels.States, batch: Batch, codes: np.ndarray, group_of: np.ndarray, cells: Ints
) -> None:
    if batch.skipped is not None:
        kernels.skip(states, cells[group_of[codes[batch.skipped] + 1]])
        codes = codes[~batch.skipped]
    (labels, scores), weights, _, trials, _ = batch.kept()[0]
    meaning = at.UNWEIGHTED if weights is None else at.SAMPLED
    if trials is not None:
        weights, meaning = np.concatenate((trials - labels, labels)), at.REPEATED
        labels = np.arange(2 * len(codes)) >= len(codes)
        codes, scores = np.tile(codes, 2), np.tile(scores, 2)
    for start in range(0, len(codes), MAX_SORTED):
        rows = slice(start, start + MAX_SORTED)
        events = labels[rows], scores[rows], None if weights is None else weights[rows]
        _accumulate(
            states, cells, meaning, *sorted_events(codes[rows], group_of, len(cells), *events)
        )


def _accumulate(
    states: kernels.States, cells: Ints, meaning: int, edges: Ints, *events: np.ndarray
) -> None:
    threads = len(parts_for(edges[-1]))
    if edges[-1] < EVENTS_PER_THREAD:
        return kernels.accumulate_runs(states, cells, edges, np.empty(0), *events, meaning)
    # Threads that ask for thousands of small arrays wait on each other in the system's allocator,
    # so new cells share one block. A cell takes from it only once, which bounds what lies unused.
    words = kernels.first_table_edges(states, cells, edges, meaning)
    block = np.zeros(words[-1])
    # An event in a small slice costs more than one in a large, so threads take work as they go.
    cuts = np.searchsorted(edges, np.linspace(0, edges[-1], 32 * threads)[:-1]).tolist()
    spans = iter(list(pairwise([*cuts, len(cells)])))

    def work(thread: int) -> None:
        for first, last in spans:
            own = cells[first:last], edges[first : last + 1], block[words[first] : words[last]]
            kernels.accumulate_runs(states, *own, *events, meaning)

    in_parallel(work, range(threads))
