"""`KernelArray`: a `StateArray` of bare kernel states, or of the rows that will make them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import numpy as np

from ..core import layout as at
from ..core.batch import Batch, concatenate
from ..core.layout import Ints, State
from ..core.packing import packed
from ..core.rows import Readings
from ..core.state import BIN_LIMIT, contiguous, emptied, lower_limits
from ..core.threads import EVENTS_PER_THREAD, in_parallel, parts_for
from . import array_kernels as kernels
from .copying import shallow_copy
from .grouping import first_rows, sorted_events
from .saved_rows import pack_one, read_rows, save_rows
from .state_array import ObjectArray, StateArray, read_together

MAX_SORTED = 1 << 24  # events sorted at a time, which bounds the scratch memory
SLICED_EVENT_COST = 4  # in events of one state, whose table stays in the processor's cache
FULL_RUN = 256  # rows for each state, from which longer runs are counted little faster
MAX_PENDING = 1 << 19  # rows, which bounds what a reading must count first
ROW_BYTES, BATCH_ROWS = 13, 64  # of a pending row; a batch's own objects take as much as this many


def new_array(template: Any) -> StateArray:
    """The quickest array for states like the template. It holds an empty one at index 0."""
    return KernelArray(template) if template.is_kernel_state else ObjectArray({0: template.empty()})


class Packed(NamedTuple):
    """States as bytes, end to end. `blank` has the settings that they were packed under."""

    blank: State
    data: np.ndarray
    lengths: Ints


_NO_DATA, _NO_LENGTHS = np.empty(0, np.uint8), np.empty(0, np.int64)


class KernelArray(StateArray):
    """For a template that `is_kernel_state`: no Python objects. The total keeps the labels for all.

    Rows are pending until they make long runs, or the states are read. A row takes a fifth of the
    memory of its bin, so a window of sparse slices is often never more than its rows.

    Once compacted, as in a window that the feed has left, the states are packed into bytes. Rows
    that still come are then pending until they are worth unpacking for.

    Copies share their states until one has to change them, as most copies are only partly read.
    """

    def __init__(self, template: Any) -> None:
        self._blank, self._size = emptied(template.kernel_state()), 1
        # There are states or there are bytes, and a new array has bytes for none of its states.
        self._states: kernels.States = None
        self._sharers: Any = None  # the arrays that have these very states
        self._packed: Packed | None = Packed(self._blank, _NO_DATA, _NO_LENGTHS)
        self._pending: list[Batch] = []  # with each row's index as a last column
        self._pending_rows = 0
        self._is_retuned = False  # some state's threshold was moved to the edge of a bin

    @property
    def indices(self) -> Iterable[int]:
        return range(self._size)

    @property
    def _packed_bytes(self) -> int:
        return len(self._packed.data) if self._packed else 0

    @property
    def _has_only_rows(self) -> bool:
        return bool(self._packed) and not self._packed_bytes

    def _plain_rows(self) -> Batch | None:
        """All its events, if they are pending rows with no weights and none to skip."""
        is_plain = all(x is None for batch in self._pending for x in batch[1:4])
        if not (self._has_only_rows and self._pending and is_plain):
            return None
        if len(self._pending) > 1:
            self._pending = [concatenate(self._pending)]
        return self._pending[0]

    def compact(self) -> None:
        if not self._packed_bytes:
            self._pack(self._own())

    def _pack(self, states: kernels.States) -> None:
        data, lengths = kernels.pack_all(states)
        self._hold(None, Packed(self._blank, data.copy(), lengths))

    def _hold(self, states: kernels.States, packed: Packed | None = None) -> None:
        """Take states of its own, or else bytes, in place of all that it had."""
        if self._sharers:  # only now may the last sharer, in any thread, change the old states
            self._sharers.discard(self)
        self._states, self._sharers, self._packed = states, None, packed
        self._pending, self._pending_rows = [], 0

    def _read(self) -> kernels.States:
        """The states, to be read only. They are only a copy while the array is packed."""
        if self._packed is None:
            return self._own() if self._pending else self._states
        blank, data, lengths = self._packed
        states = kernels.new_states(blank if len(data) else self._blank)
        kernels.grow(states, blank if len(data) else self._blank, self._size)
        if len(data) and not kernels.unpack_all(states, data, lengths):
            raise ValueError("a slice's histogram is malformed")
        if len(data) and blank is not self._blank:
            kernels.limit(states, self._blank)
        return self._add_pending(states)

    def _add_pending(self, states: kernels.States) -> kernels.States:
        for _, alike in groupby(self._pending, lambda batch: [x is None for x in batch[1:4]]):
            batch, *more = alike
            *columns, codes = (batch := concatenate([batch, *more]) if more else batch).columns
            targets = codes[first_rows(codes, self._size, False)].astype(np.int64)
            group_of = np.empty(self._size + 1, np.int32)
            group_of[targets + 1] = np.arange(len(targets))
            _add(states, batch._replace(columns=tuple(columns)), codes, group_of, targets)
        return states

    def _expand(self) -> kernels.States:
        """`_read`, and the array stays unpacked."""
        return self._own() if self._packed else self._read()

    def _own(self) -> kernels.States:
        """The states, to be changed. Sorting or fitting one is a change."""
        if self._packed:
            self._hold(self._read())
        elif self._sharers and len(self._sharers) > 1:
            self._hold(self._add_pending(kernels.copies(self._states)))
        elif self._pending:
            self._hold(self._add_pending(self._states))
        return self._states

    def grow(self, size: int, new: Callable[[], Any]) -> None:
        if size > self._size and self._packed is None:
            is_shared = self._sharers and len(self._sharers) > 1
            kernels.grow(self._own() if is_shared else self._states, self._blank, size)
        self._size = size

    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, targets: Ints) -> None:
        if not self._packed_bytes and batch.size >= self._most_pending():
            return _add(self._own(), batch, codes, group_of, targets)
        # A copy, since the caller may reuse its arrays.
        self._defer(concatenate([batch]), targets.astype(np.int32).take(group_of.take(codes + 1)))
        self._limit_pending()

    def _defer(self, batch: Batch, indices: np.ndarray) -> None:
        self._pending.append(Batch((*batch.columns[:2], indices), *batch[1:4]))
        self._pending_rows += len(indices) + BATCH_ROWS

    def _most_pending(self) -> int:
        run = min(FULL_RUN, self._blank.view(np.int64).item(at.BUDGET))
        return self._packed_bytes // ROW_BYTES or min(run * self._size, MAX_PENDING)

    def _limit_pending(self) -> None:
        if self._pending_rows > self._most_pending():
            if self._packed_bytes:
                self._pack(self._read())
            else:
                self._own()

    def get(self, index: int, total: Any) -> Any:
        state = kernels.fit_and_list(self._own(), np.array([index]))[0].copy()
        return total.with_state(state, is_retuned=self._is_retuned)

    def read(self, indices: Ints, total: Any, intervals: bool) -> Readings:
        if self._is_retuned or not (total.reads_in_bulk and len(indices)):
            return super().read(indices, total, intervals)
        states = kernels.fit_and_list(self._own(), indices)
        return read_together(total, states, intervals, is_lazy=True)

    def weights(self) -> list[float]:
        if self._plain_rows():
            return self.traffic().astype(float).tolist()
        return kernels.weights(self._expand()).tolist()

    def effective_counts(self, total: Any) -> np.ndarray:
        if not total.reads_in_bulk:
            return super().effective_counts(total)
        if self._plain_rows():
            return self._tally()[:2].astype(float)
        return np.array(total.as_columns(kernels.headers(self._expand())).effective_counts())

    def blend(self, indices: Ints, factors: np.ndarray, total: Any, bins: int) -> Any:
        blank = self._blank.copy()
        lower_limits(blank, BIN_LIMIT, bins)
        state = kernels.blend(self._expand(), indices, factors, blank)
        return total.with_state(state, is_retuned=self._is_retuned)

    def fill(self, states: dict[int, Any]) -> None:
        arrays = [state.kernel_state() for state in states.values()]
        self._blank, self._size = emptied(arrays[0]), len(arrays)
        self._is_retuned |= any(state.threshold_is_approximate for state in states.values())
        data = [*map(packed, arrays)]
        self._unpack(b"".join(data), np.array([*map(len, data)]))

    def merge(self, targets: Ints, other: Self, sources: Ints) -> None:
        self._is_retuned |= other._is_retuned
        limits = [each._blank.view(np.int64)[[at.MAX_BINS, at.BUDGET]] for each in (self, other)]
        if other is self or not other._has_only_rows or (limits[0] > limits[1]).any():
            return _merge(self._own(), targets, other._read(), sources, other is self)
        target_of = np.full(other._size, -1, np.int32)
        target_of[sources] = targets
        for batch in other._pending:
            indices = target_of.take(batch.columns[-1])
            rows = slice(None) if (indices >= 0).all() else np.flatnonzero(indices >= 0)
            self._defer(batch.take(rows), indices[rows])
        self._limit_pending()

    def clear(self, indices: Ints, new: Callable[[], Any]) -> None:
        kernels.clear(self._own(), indices, self._blank)

    def copy(self) -> Self:
        if self._packed is None:
            self._read()  # or each copy would count the pending rows again
            self._sharers = self._sharers or WeakSet([self])
        twin = shallow_copy(self)
        twin._pending = self._pending.copy()
        if self._sharers:
            self._sharers.add(twin)
        return twin

    def fit(self, fit_part: Callable[[Any], None]) -> None:
        fit_part(self)  # all the states have one limit, so the array can stand in for them

    def limit_bins(self, max_bins: int) -> None:
        if max_bins < self._blank.view(np.int64)[at.MAX_BINS]:
            self._lower_limits(max_bins, max_bins)
            if self._plain_rows():  # saved as rows, they would come back finer than this
                self._own()

    def budget_bins(self, bins: int) -> None:
        if bins < self._blank.view(np.int64)[at.BUDGET]:
            self._lower_limits(BIN_LIMIT, bins)

    def _lower_limits(self, max_bins: int, budget: int) -> None:
        self._blank = self._blank.copy()
        lower_limits(self._blank, max_bins, budget)
        if self._packed is None:
            kernels.limit(self._own(), self._blank)
        self._limit_pending()

    def scale(self, factor: float) -> None:
        kernels.scale(self._own(), float(factor))

    def counts(self) -> list[int]:
        return self._tally()[:2].sum(axis=0).tolist()

    def traffic(self) -> Ints:
        return self._tally().sum(axis=0)

    def _tally(self) -> Ints:
        """A row each of the states' negative, positive and skipped events. Rows need no bins."""
        if rows := self._plain_rows():
            return kernels.tally_rows(
                contiguous(rows.columns[0], np.uint8), rows.columns[2], self._size
            )
        return kernels.headers(self._expand()).view(np.int64).T[at.NEGATIVE_COUNT : at.SKIPPED + 1]

    def unpacked(self) -> Self:
        if self._packed is None:
            return self
        twin = self.copy()
        twin._expand()
        return twin

    @property
    def nbytes(self) -> int:
        held = self._packed[1:] if self._packed else ()
        nbytes = sum(x.nbytes for x in held) if held else kernels.count_bytes(self._states)
        return int(nbytes) + ROW_BYTES * self._pending_rows

    def dump(self) -> Any:
        if (rows := self._plain_rows()) and (saved := save_rows(rows, self._size, self._blank)):
            return saved
        if not (self._packed and self._packed_bytes):
            data, lengths = kernels.pack_all(self._read() if self._packed else self._own())
        else:
            is_whole = len(self._packed.lengths) == self._size and not self._pending
            if not is_whole or self._packed.blank is not self._blank:
                self._pack(self._read())
            _, data, lengths = self._packed
        return [data.tobytes(), lengths.astype(np.uint32), *[True] * self._is_retuned]

    def restore(self, dumped: Any, size: int, restore_part: Callable[[Any], Any]) -> None:
        if type(dumped) is dict:
            self._size, rows = size, read_rows(dumped, size, self._blank)
            return self._defer(rows, rows.columns[-1])
        if _is_list_of_parts(dumped):
            return super().restore(dumped, size, restore_part)
        data, lengths, *marks = dumped
        self._size, self._is_retuned = size, any(marks)
        self._unpack(data, lengths.astype(np.uint32))

    def part_fields(self, dumped: Any, index: int, total: dict[str, Any]) -> Any:
        if type(dumped) is dict:
            return total | {"events": pack_one(dumped, index, self._blank)}
        if _is_list_of_parts(dumped):
            return super().part_fields(dumped, index, total)
        data, lengths = dumped[:2]
        start = int(lengths[:index].sum())
        return total | {"events": data[start : start + int(lengths[index])]}

    def _unpack(self, data: bytes, lengths: np.ndarray) -> None:
        if lengths.shape != (self._size,) or lengths.sum() != len(data) or not lengths.all():
            raise ValueError("its slices do not match its keys")
        array = np.frombuffer(bytearray(memoryview(data)), np.uint8)
        self._hold(None, Packed(self._blank, array, lengths.astype(np.int64)))
        self._expand()


def _is_list_of_parts(dumped: Any) -> bool:
    """The format allows that for any template, and it is what subclasses were first saved as."""
    return type(dumped[0]) is dict


def _merge(
    states: kernels.States, targets: Ints, others: kernels.States, sources: Ints, is_same: bool
) -> None:
    threads = 1 if is_same else len(parts_for(len(sources), FULL_RUN * SLICED_EVENT_COST))

    def work(thread: int) -> None:
        own = targets % threads == thread
        kernels.merge_into(states, targets[own], others, sources[own])

    in_parallel(work, range(threads))


def _add(
    states: kernels.States, batch: Batch, codes: np.ndarray, group_of: np.ndarray, targets: Ints
) -> None:
    if batch.skipped is not None:
        kernels.skip(states, targets[group_of[codes[batch.skipped] + 1]])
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
            states, targets, meaning, *sorted_events(codes[rows], group_of, len(targets), *events)
        )


def _accumulate(
    states: kernels.States, targets: Ints, meaning: int, edges: Ints, *events: np.ndarray
) -> None:
    threads = len(parts_for(SLICED_EVENT_COST * edges[-1]))
    if threads == 1 and edges[-1] < EVENTS_PER_THREAD:
        return kernels.accumulate_runs(states, targets, edges, np.empty(0), *events, meaning)
    # Threads that ask for thousands of small arrays wait on each other in the system's allocator,
    # so new states share one block. A state takes from it only once, which bounds what lies unused.
    words = kernels.first_table_edges(states, targets, edges, meaning)
    block = np.zeros(words[-1])
    # An event in a small slice costs more than one in a large, so threads take work as they go.
    cuts = np.searchsorted(edges, np.linspace(0, edges[-1], 8 * threads)[:-1]).tolist()
    spans = iter(list(pairwise([*cuts, len(targets)])))

    def work(thread: int) -> None:
        for first, last in spans:
            own = targets[first:last], edges[first : last + 1], block[words[first] : words[last]]
            kernels.accumulate_runs(states, *own, *events, meaning)

    in_parallel(work, range(threads))
