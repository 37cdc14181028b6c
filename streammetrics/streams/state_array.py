"""`StateArray`: the numbered parts of a partitioned state. `ObjectArray` holds any kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

from ..core.batch import Batch
from ..core.layout import Ints, State
from ..core.rows import LazyRow, LazyRows, Readings, Row
from .grouping import add_runs, runs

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

    def effective_counts(self, total: Any) -> np.ndarray:
        """A row of each plain state's effective negatives, and one of positives. NaN for none."""
        each = (self.get(index, total).effective_counts() for index in self.indices)
        return np.array([counts or (np.nan, np.nan) for counts in each]).T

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
        """Add an array's states at `sources` to those at `targets`. The sources are distinct.

        None is added to itself.
        """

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
    def dump(self) -> Any: ...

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
            found = read_together(some[0], arrays, intervals, is_lazy)
        else:
            found = Readings(
                [_read_row(state, intervals, is_lazy) for state in some],
                [state.total_weight for state in some],
                [state.base_rates() for state in some],
            )
        for column, more in zip(whole, found, strict=True):
            column.extend(more)
    return whole


def read_together(template: Any, states: list[State], intervals: bool, is_lazy: bool) -> Readings:
    columns = template.as_columns(states)
    found, table = columns.read(template.FIGURES), LazyRows(columns.intervals)
    for place, row in enumerate(found.rows if intervals else ()):
        row["intervals"] = LazyRow(partial(table.__getitem__, place)) if is_lazy else table[place]
    return found


def _read_row(state: Any, intervals: bool, is_lazy: bool) -> Row:
    row = {"count": state.count, "skipped": state.skipped, **state.figures()}
    row |= state.approximations()
    if intervals:
        row["intervals"] = LazyRow(state.intervals) if is_lazy else state.intervals()
    return row


def copy_part(state: Any) -> Any:
    """A copy that keeps the share of the bin budget which its holder gave it."""
    twin = state.copy()
    if state.leaf() is not state:
        twin.share_bins(state.n_siblings)
    return twin


class ObjectArray(StateArray):
    """Accumulators of any kind, each an object of its own. Indices may have gaps.

    Copies share their objects, so those in `states` are only to be read. `own` gives one to change.
    """

    def __init__(self, states: dict[int, Any]) -> None:
        self.states, self._shared = states, set[int]()

    def own(self, index: int) -> Any:
        if index in self._shared:
            self.states[index] = copy_part(self.states[index])
            self._shared.remove(index)
        return self.states[index]

    def own_all(self) -> dict[int, Any]:
        for index in self._shared & self.states.keys():
            self.own(index)
        self._shared.clear()
        return self.states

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

    def read(self, indices: Ints, total: Any, intervals: bool) -> Readings:
        self._shared.update(indices.tolist())  # which makes them snapshots, with no copy
        return read_states(map(self.states.get, indices.tolist()), intervals)

    def grow(self, size: int, new: Callable[[], Any]) -> None:
        self.states |= {index: new() for index in range(len(self.states), size)}

    def fill(self, states: dict[int, Any]) -> None:
        self.states = states

    def add(self, batch: Batch, codes: np.ndarray, group_of: np.ndarray, targets: Ints) -> None:
        found = runs(group_of[codes + 1])
        add_runs(batch, [(self.own(targets.item(group)), rows) for group, rows in found])

    def merge(self, targets: Ints, other: Self, sources: Ints) -> None:
        for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
            self.own(target).add_state(other.states[source])

    def clear(self, indices: Ints, new: Callable[[], Any]) -> None:
        self.states |= {index: new() for index in indices.tolist()}

    def copy(self) -> Self:
        twin = type(self)(self.states.copy())
        self._shared, twin._shared = set(self.states), set(self.states)
        return twin

    def scale(self, factor: float) -> None:
        for state in self.own_all().values():
            state.scale(factor)

    def fit(self, fit_part: Callable[[Any], None]) -> None:
        for state in self.own_all().values():
            fit_part(state)

    def compact(self) -> None:
        """Objects have no smaller form."""

    def dump(self) -> list[Any]:
        return [state.dump() for state in self.states.values()]
