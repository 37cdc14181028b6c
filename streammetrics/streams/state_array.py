"""`StateArray`: the numbered parts of a partitioned state, as objects or as bare kernel states."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import numpy as np

from ..core import layout as at
from ..core.batch import Batch
from ..core.layout import Ints, State
from ..core.packing import packed
from ..core.rows import LazyRow, LazyRows, Readings, Row
from ..core.state import BIN_LIMIT, emptied, lower_limits
from ..core.threads import EVENTS_PER_THREAD, in_parallel, parts_for
from . import array_kernels as kernels
from .grouping import add_runs, first_rows, runs, sorted_events

MAX_SORTED = 1 << 24  # events sorted at a time, which bounds the scratch memory
SLICED_EVENT_COST = 4  # in events of one state, whose table stays in the processor's cache
READ_AT_ONCE = 64  # snapshots, which are held meanwhile


class StateArray(ABC):
    """States of one kind, each known by a whole number. Its holder has the lock."""

    @property
    @abstractmethod
    def indices(self) -> Iterable[int]: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def counts(self) -> list[int]:
        """Each state's count of events, in the order of `indices`."""

    @abstractmethod
    def traffic(self) -> Ints:
        """`counts`, with the skipped events too."""

    @abstractmethod
    def weights(self) -> list[float]:
        """Each state's total weight, in the order of `indices`."""

    @abstractmethod
    def blend(self, indices: Ints, factors: np.ndarray, total: Any, bins: int) -> Any:
        """The sum of some plain states, each times a factor, with a budget of bins."""

    @abstractmethod
    def get(self, index: int, total: Any) -> Any:
        """A snapshot of one state. `total` is the sum of them all."""

    def read(self, indices: Ints, total: Any, intervals: bool) -> Readings:
        """What a table shows of each of these plain states. Intervals may be read later."""
        return read_states((self.get(index, total) for index in indices.tolist()), intervals)

    @abstractmethod
    def grow(self, size: int, new: Callable[[], Any]) -> None:
        """Add empty states, so that every index from 0 up to `size` has one."""

    @abstractmethod
    def fill(self, states: dict[int, Any]) -> None:
        """Hold these states in place of its own."""

    @abstractmethod
    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, targets: Ints) -> None:
        """Add each row to the state `targets[group_of[code + 1]]`. The targets are distinct."""

    @abstractmethod
    def merge(self, targets: Ints, other: Self, sources: Ints) -> None:
        """Add an array's states at `sources` to those at `targets`. None is added to itself."""

    @abstractmethod
    def clear(self, indices: Ints, new: Callable[[], Any]) -> None:
        """Put empty states in place of these."""

    @abstractmethod
    def copy(self) -> Self: ...

    @abstractmethod
    def scale(self, factor: float) -> None: ...

    @abstractmethod
    def fit(self, fit_part: Callable[[Any], None]) -> None:
        """Coarsen every state, as `fit_part` does one."""

    @abstractmethod
    def compact(self) -> None:
        """Save memory at the cost of speed, if it can."""

    def unpacked(self) -> Self:
        """The same states, to be read several times. A compacted array stays so."""
        return self

    @abstractmethod
    def dump(self) -> list[Any]: ...

    def restore(self, dumped: Any, size: int, restore_part: Callable[[Any], Any]) -> None:
        """Each is made only once its fields are at hand, so that few bytes claim little memory."""
        self.fill({i: restore_part(fields) for i, fields in zip(range(size), dumped, strict=True)})

    def part_fields(self, dumped: Any, index: int, total: dict[str, Any]) -> Any:
        """One state's fields, out of what `dump` gave. `total` has the total's."""
        return dumped[index]


def read_states(states: Iterable[Any], intervals: bool, is_lazy: bool = True) -> Readings:
    """What a table shows of plain snapshots of one kind. `is_lazy` may keep them for later."""
    whole: Any = Readings([], [], [])
    states = iter(states)
    while some := list(islice(states, READ_AT_ONCE)):
        if some[0].reads_in_bulk and not any(state.threshold_is_approximate for state in some):
            arrays = [state.kernel_state() for state in some]
            found = _read_together(some[0], arrays, intervals, is_lazy)
        else:
            found = Readings(
                [_read_row(state, intervals) for state in some],
                [state.total_weight for state in some],
                [state.base_rates() for state in some],
            )
        for column, more in zip(whole, found, strict=True):
            column.extend(more)
    return whole


def _read_together(template: Any, states: list[State], intervals: bool, is_lazy: bool) -> Readings:
    columns = template.as_columns(states)
    found, table = columns.read(template.FIGURES), LazyRows(columns.intervals)
    for place, row in enumerate(found.rows if intervals else ()):
        row["intervals"] = LazyRow(partial(table.__getitem__, place)) if is_lazy else table[place]
    return found


def _read_row(state: Any, intervals: bool) -> Row:
    row = {"count": state.count, "skipped": state.skipped, **state.figures()}
    return row | state.approximations() | ({"intervals": state.intervals()} if intervals else {})


def new_array(template: Any) -> StateArray:
    """The quickest array for states like the template. It holds an empty one at index 0."""
    return KernelArray(template) if template.is_kernel_state else ObjectArray({0: template.empty()})


class ObjectArray(StateArray):
    """Accumulators of any kind, each an object of its own. Indices may have gaps."""

    def __init__(self, states: dict[int, Any]) -> None:
        self.states = states

    @property
    def indices(self) -> Iterable[int]:
        return self.states.keys()

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states.values())

    def counts(self) -> list[int]:
        return [state.count for state in self.states.values()]

    def traffic(self) -> Ints:
        return np.array([state.count + state.skipped for state in self.states.values()], np.int64)

    def weights(self) -> list[float]:
        return [state.total_weight for state in self.states.values()]

    def blend(self, indices: Ints, factors: np.ndarray, total: Any, bins: int) -> Any:
        found = total.empty()
        found.budget_bins(bins)
        for index, factor in zip(indices.tolist(), factors.tolist(), strict=True):
            part = self.get(index, total)
            part.scale(factor)
            found.add_state(part)
        return found

    def get(self, index: int, total: Any) -> Any:
        return self.states[index].copy()

    def grow(self, size: int, new: Callable[[], Any]) -> None:
        self.states |= {index: new() for index in range(len(self.states), size)}

    def fill(self, states: dict[int, Any]) -> None:
        self.states = states

    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, targets: Ints) -> None:
        found = runs(group_of[codes + 1])
        add_runs(batch, [(self.states[targets.item(group)], rows) for group, rows in found])

    def merge(self, targets: Ints, other: Self, sources: Ints) -> None:
        for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
            self.states[target].add_state(other.states[source])

    def clear(self, indices: Ints, new: Callable[[], Any]) -> None:
        self.states |= {index: new() for index in indices.tolist()}

    def copy(self) -> Self:
        return type(self)({index: state.copy() for index, state in self.states.items()})

    def scale(self, factor: float) -> None:
        for state in self.states.values():
            state.scale(factor)

    def fit(self, fit_part: Callable[[Any], None]) -> None:
        for state in self.states.values():
            fit_part(state)

    def compact(self) -> None:
        """Objects have no smaller form."""

    def dump(self) -> list[Any]:
        return [state.dump() for state in self.states.values()]


class Packed(NamedTuple):
    """States as bytes, end to end. `blank` has the settings that they were packed under."""

    blank: State
    data: np.ndarray
    lengths: Ints


class KernelArray(StateArray):
    """For a template that `is_kernel_state`: no Python objects. The total keeps the labels for all.

    Once compacted, as in a window that the feed has left, the states are packed into a fifth of
    the memory. Rows that still come are then buffered until they are worth unpacking for.

    Copies share their states until one has to change them, as most copies are only partly read.
    """

    def __init__(self, template: Any) -> None:
        self._blank, self._size = emptied(template.kernel_state()), 1
        self._states = kernels.new_states(self._blank)
        self._sharers = WeakSet([self])
        self._packed: Packed | None = None
        self._pending: list[Batch] = []  # with each row's index as a last column
        self._pending_bytes = 0
        self._is_retuned = False  # some state's threshold was moved to the edge of a bin

    @property
    def indices(self) -> Iterable[int]:
        return range(self._size)

    def compact(self) -> None:
        if self._packed is None:
            self._pack(self._own())

    def _pack(self, states: kernels.States) -> None:
        data, lengths = kernels.pack_all(states)
        self._packed, self._states = Packed(self._blank, data.copy(), lengths), None
        self._pending, self._pending_bytes = [], 0

    def _read(self) -> kernels.States:
        """The states, which are only a copy while the array is packed."""
        if self._packed is None:
            return self._states
        blank, data, lengths = self._packed
        states = kernels.new_states(blank)
        kernels.grow(states, blank, self._size)
        if not kernels.unpack_all(states, data, lengths):
            raise ValueError("a slice's histogram is malformed")
        if blank is not self._blank:
            kernels.limit(states, self._blank)
        for batch in self._pending:
            *columns, codes = batch.columns
            targets = codes[first_rows(codes, self._size, False)].astype(np.int64)
            group_of = np.empty(self._size + 1, np.int32)
            group_of[targets + 1] = np.arange(len(targets))
            _add(states, batch._replace(columns=tuple(columns)), codes, group_of, targets)
        return states

    def _expand(self) -> kernels.States:
        """The states, to be read only."""
        self._states, self._packed = self._read(), None
        self._pending, self._pending_bytes = [], 0
        return self._states

    def _own(self) -> kernels.States:
        """The states, to be changed. Sorting or fitting one is a change."""
        self._expand()
        if len(self._sharers) > 1:
            self._states = kernels.copies(self._states)
            self._stop_sharing()  # only now may the last sharer, in any thread, change the old ones
        return self._states

    def _stop_sharing(self) -> None:
        self._sharers.discard(self)
        self._sharers = WeakSet([self])

    def grow(self, size: int, new: Callable[[], Any]) -> None:
        if size > self._size and self._packed is None:
            kernels.grow(self._own(), self._blank, size)
        self._size = size

    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, targets: Ints) -> None:
        if self._packed is None:
            return _add(self._own(), batch, codes, group_of, targets)
        own = batch.take(np.arange(batch.size))  # a copy, since the caller may reuse its arrays
        indices = targets[group_of[codes + 1]].astype(np.int32)
        self._pending.append(own._replace(columns=(*own.columns, indices)))
        self._pending_bytes += 16 * batch.size + 1024
        if self._pending_bytes > len(self._packed.data):
            self._pack(self._read())

    def get(self, index: int, total: Any) -> Any:
        state = kernels.fit_and_list(self._own(), np.array([index]))[0].copy()
        return total.with_state(state, is_retuned=self._is_retuned)

    def read(self, indices: Ints, total: Any, intervals: bool) -> Readings:
        if self._is_retuned or not (total.reads_in_bulk and len(indices)):
            return super().read(indices, total, intervals)
        states = kernels.fit_and_list(self._own(), indices)
        return _read_together(total, states, intervals, is_lazy=True)

    def weights(self) -> list[float]:
        return kernels.weights(self._expand()).tolist()

    def blend(self, indices: Ints, factors: np.ndarray, total: Any, bins: int) -> Any:
        blank = self._blank.copy()
        lower_limits(blank, BIN_LIMIT, bins)
        state = kernels.blend(self._expand(), indices, factors, blank)
        return total.with_state(state, is_retuned=self._is_retuned)

    def fill(self, states: dict[int, Any]) -> None:
        arrays = [state.kernel_state() for state in states.values()]
        self._blank, self._size, self._pending = emptied(arrays[0]), len(arrays), []
        self._is_retuned |= any(state.threshold_is_approximate for state in states.values())
        data = [*map(packed, arrays)]
        self._unpack(b"".join(data), np.array([*map(len, data)]))

    def merge(self, targets: Ints, other: Self, sources: Ints) -> None:
        kernels.merge_into(self._own(), targets, other._read(), sources)
        self._is_retuned |= other._is_retuned

    def clear(self, indices: Ints, new: Callable[[], Any]) -> None:
        kernels.clear(self._own(), indices, self._blank)

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._pending = self._pending.copy()
        if self._packed is None:
            self._sharers.add(twin)
        else:
            twin._sharers = WeakSet([twin])
        return twin

    def fit(self, fit_part: Callable[[Any], None]) -> None:
        fit_part(self)  # all the states have one limit, so the array can stand in for them

    def limit_bins(self, max_bins: int) -> None:
        if max_bins < self._blank.view(np.int64)[at.MAX_BINS]:
            self._lower_limits(max_bins, max_bins)

    def budget_bins(self, bins: int) -> None:
        if bins < self._blank.view(np.int64)[at.BUDGET]:
            self._lower_limits(BIN_LIMIT, bins)

    def _lower_limits(self, max_bins: int, budget: int) -> None:
        self._blank = self._blank.copy()
        lower_limits(self._blank, max_bins, budget)
        if self._packed is None:
            kernels.limit(self._own(), self._blank)

    def scale(self, factor: float) -> None:
        kernels.scale(self._own(), float(factor))

    def counts(self) -> list[int]:
        return kernels.sizes(self._expand())[0].tolist()

    def traffic(self) -> Ints:
        counted, _, skipped = kernels.sizes(self._expand())
        return counted + skipped

    def unpacked(self) -> Self:
        if self._packed is None:
            return self
        twin = self.copy()
        twin._expand()
        return twin

    @property
    def nbytes(self) -> int:
        if self._packed is None:
            return int(kernels.sizes(self._states)[1].sum())
        return self._packed.data.nbytes + self._packed.lengths.nbytes + self._pending_bytes

    def dump(self) -> list[Any]:
        if self._packed and (self._pending or self._packed.blank is not self._blank):
            self._pack(self._read())
        data, lengths = self._packed[1:] if self._packed else kernels.pack_all(self._own())
        return [data.tobytes(), lengths.astype(np.uint32), *[True] * self._is_retuned]

    def restore(self, dumped: Any, size: int, restore_part: Callable[[Any], Any]) -> None:
        if _is_list_of_parts(dumped):
            return super().restore(dumped, size, restore_part)
        data, lengths, *marks = dumped
        self._size, self._is_retuned = size, any(marks)
        self._unpack(data, lengths.astype(np.uint32))

    def part_fields(self, dumped: Any, index: int, total: dict[str, Any]) -> Any:
        if _is_list_of_parts(dumped):
            return super().part_fields(dumped, index, total)
        data, lengths = dumped[:2]
        start = int(lengths[:index].sum())
        return total | {"events": data[start : start + int(lengths[index])]}

    def _unpack(self, data: bytes, lengths: np.ndarray) -> None:
        if lengths.shape != (self._size,) or lengths.sum() != len(data) or not lengths.all():
            raise ValueError("its slices do not match its keys")
        array = np.frombuffer(bytearray(memoryview(data)), np.uint8)
        self._stop_sharing()
        self._packed = Packed(self._blank, array, lengths.astype(np.int64))
        self._expand()


def _is_list_of_parts(dumped: Any) -> bool:
    """The format allows that for any template, and it is what subclasses were first saved as."""
    return type(dumped[0]) is dict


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
