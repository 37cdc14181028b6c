"""`Pools`: the windows that wait to make a block, for every key at once.

Most slices are too small to judge at each window, so until they fill they cost no Python.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import count, repeat
from typing import Any, NamedTuple

import numpy as np

from ..core.layout import Ints
from ..streams.kernel_array import new_array
from ..streams.matching import as_slice_array
from ..streams.slice_keys import Overflow, key_name, one_key
from ..streams.state_array import StateArray
from .series import DAY
from .states import EVENTS_TO_A_POSITIVE, Overall
from .window import Window

MIN_BINS, MAX_BINS, BIN_BUDGET = 64, 256, 1 << 17  # for one pool, and for all
UNSEEN_RATE = 0.001  # of the rarer class, in a slice that has shown none
UNWATCHED = -1
EVICTION_RATIO = 2.0  # of a new key's events to the peak of the key whose place it takes

# `negatives` and `positives` are effective counts.
PENDING = ["negatives", "positives", "events", "weight", "windows"]
# `rate` is the rarer class's share of recent blocks. The rest is about the last window with events.
# `peak` is the traffic of the largest window until then, halved for each day since.
LASTING = ["rate", "last_hour", "last_window", "peak"]
COLUMNS = np.dtype([(name, "<f8") for name in (*PENDING, *LASTING)])


class Full(NamedTuple):
    """A key's plain state, of windows that together hold enough events to judge."""

    key: Any
    state: Any
    windows: int
    weight: float


class Arrivals(NamedTuple):
    """What one window brought to each cell, and the keys that it `evicted`."""

    events: Ints
    skipped: Ints
    is_present: np.ndarray
    full: list[Full]
    evicted: list[Any]


class Pools:
    """`cells` numbers the keys that are watched: the whole, and up to `capacity` more."""

    def __init__(self, capacity: float) -> None:
        self.cells: dict[Any, int] = {Overall: 0}
        self.keys: list[Any] = [Overall]
        self.unwatched = 0  # of the last window's keys
        self._capacity = capacity
        self._columns = np.zeros(1, COLUMNS)
        self._template: Any = None

    def restart(self, template: Any) -> None:
        """Empty every pool, to hold states like this plain one."""
        self._template, self._bins, self._states = template, MAX_BINS, new_array(template)
        self._columns[PENDING] = 0.0
        self._grow()

    def _grow(self) -> None:
        size = len(self.keys)
        self._bins = min(max(BIN_BUDGET >> (size - 1).bit_length(), MIN_BINS), MAX_BINS)
        self._states.fit(lambda part: part.budget_bins(self._bins))
        self._states.grow(size, self._new_pool)
        self._columns = np.append(self._columns, np.zeros(size - len(self._columns), COLUMNS))

    def _new_pool(self) -> Any:
        pool = self._template.empty()
        pool.budget_bins(self._bins)
        return pool

    def _find_cells(self, keys: list[Any]) -> Ints:
        return np.fromiter(map(self.cells.get, keys, repeat(UNWATCHED)), np.int64, len(keys))

    def _admit(
        self, keys: list[Any], traffic: np.ndarray, hour: int, pinned: Iterable[Any]
    ) -> tuple[Ints, list[Any]]:
        """The cell for each of a window's states, and the keys that gave up theirs."""
        cells, sizes, evicted = self._find_cells(keys), defaultdict[Any, float](float), []
        for row in np.flatnonzero(cells == UNWATCHED).tolist():
            sizes[keys[row]] += 0.0 if keys[row] is Overflow.KEY else traffic.item(row)
        if sizes:
            new = sorted(sizes, key=lambda key: (-sizes[key], key_name(key)))
            if room := int(self._capacity) + 1 - len(self.keys):
                self.add_keys(new)
            if left := {key: sizes[key] for key in new[room:]}:
                peaks = self._read_peaks(self._find_cells(keys), traffic, hour)
                peaks[[self.cells.get(key, 0) for key in (Overall, *pinned)]] = np.inf
                evicted = self._evict(left, peaks)
            cells = self._find_cells(keys)
        self.unwatched = len({keys[row] for row in np.flatnonzero(cells == UNWATCHED).tolist()})
        return cells, evicted

    def _read_peaks(self, cells: Ints, traffic: np.ndarray, hour: int) -> np.ndarray:
        own, latest = self._columns, np.bincount(cells + 1, traffic, len(self.keys) + 1)[1:]
        days = np.maximum(hour - own["last_hour"], 0.0) / DAY
        return np.maximum(own["peak"] * 0.5**days, latest)

    def _evict(self, sizes: dict[Any, float], peaks: np.ndarray) -> list[Any]:
        """Give the cells of the smallest keys to far larger ones, which come largest first."""
        cells, evicted = [], []
        for (key, size), cell in zip(sizes.items(), peaks.argsort(kind="stable"), strict=False):
            if size <= EVICTION_RATIO * peaks[cell]:
                break
            evicted.append(self.keys[cell])
            cells.append(self.cells.pop(evicted[-1]))
            self.keys[cell], self.cells[key] = key, cells[-1]
        if cells:
            self._columns[cells] = 0.0
            self._states.clear(np.array(cells), self._new_pool)
        return evicted

    def add_keys(self, keys: list[Any]) -> None:
        """As many as there is room for."""
        self.keys += [key for key in keys if key not in self.cells]
        del self.keys[int(self._capacity) + 1 :]
        self.cells = dict(zip(self.keys, count()))
        self._grow()

    def add(
        self, window: Window, minimum: float, hour: int, number: int, pinned: Iterable[Any] = ()
    ) -> Arrivals:
        """Pool a window, and take out the pools that it fills to `minimum` of the rarer class.

        Keys that are `pinned` keep their cells.
        """
        keys = [key for route in window.routes for key in route.keys]
        arrays = {array.parts: array.total for array, *_ in window.routes}  # which routes share
        sizes = {parts: _read_sizes(parts, total) for parts, total in arrays.items()}
        read = np.hstack([sizes[array.parts][:, at] for array, _, at in window.routes])
        cells, evicted = self._admit(keys, traffic := read[2] + read[4], hour, pinned)
        targets = np.split(cells, np.cumsum([len(route.keys) for route in window.routes]))[:-1]
        size, own = len(self.keys), self._columns
        *sums, skipped, sources = (np.bincount(cells + 1, x, size + 1)[1:] for x in read)
        has_events = (events := sums[2]) > 0
        for name, column in zip(PENDING, (*sums, has_events), strict=True):
            own[name] += column
        is_seen = has_events | (skipped > 0) | (own["last_window"] == 0)
        own["peak"][is_seen] = self._read_peaks(cells, traffic, hour)[is_seen]
        own["last_hour"][is_seen], own["last_window"][is_seen] = hour, number

        rarer = np.minimum(own["negatives"], own["positives"])
        # Positives that should have come count too, or a slice that lost them all would never fill.
        due = 0.8 * own["events"] * np.where(own["rate"], own["rate"], UNSEEN_RATE)
        is_full = has_events & (np.maximum(rarer, due) >= minimum)
        # What fills in one window is judged as it is, with all its bins. The last is for UNWATCHED.
        is_direct = np.append(is_full & (own["windows"] == 1) & (sources == 1), False)
        is_pooled, states = np.append(has_events, False) & ~is_direct, {}
        for ((_, parts, total), _, at), to in zip(window.routes, targets, strict=True):
            if (rows := is_pooled[to]).any():
                self._states.merge(to[rows], parts, at[rows])
            for row in np.flatnonzero(is_direct[to]).tolist():
                states[to.item(row)] = parts.get(at.item(row), total)
        full = [*self._take(np.flatnonzero(is_full), rarer, states)]
        counts = events.astype(np.int64), skipped.astype(np.int64)
        return Arrivals(*counts, sources > 0, full, evicted)

    def _take(self, cells: Ints, rarer: np.ndarray, states: dict[int, Any]) -> Iterator[Full]:
        own = self._columns
        for cell in cells.tolist():
            _, _, events, weight, windows, rate, *_ = own.item(cell)
            own["rate"][cell] += (rarer[cell] / events - rate) * (0.1 if rate else 1.0)
            state = states[cell] if cell in states else self._states.get(cell, self._template)
            yield Full(self.keys[cell], state, int(windows), weight)
        if len(cells):
            own[PENDING][cells] = 0.0
            self._states.clear(cells, self._new_pool)

    def read(self, key: Any) -> Any:
        """A snapshot of what waits for a key."""
        return self._states.get(self.cells[key], self._template)

    def list_silent(self, hour: float, number: int) -> list[Any]:
        """The slices that have had no events since both that hour and that window."""
        own = self._columns
        cells = np.flatnonzero((own["last_hour"] < hour) & (own["last_window"] < number)).tolist()
        return [self.keys[cell] for cell in cells if cell]

    def forget(self, keys: Container[Any]) -> None:
        kept = np.flatnonzero([key not in keys for key in self.keys])
        if len(kept) < len(self.keys):
            states, self._states = self._states, new_array(self._template)
            names, self.keys, self.cells, self._columns = self.keys, [], {}, self._columns[kept]
            self.add_keys([names[cell] for cell in kept.tolist()])
            self._states.merge(np.arange(len(kept)), states, kept)

    def put(self, key: Any, columns: tuple[float, ...], state: Any) -> None:
        """Fill the pool of a key that has been added. `state` is a plain one, or None."""
        self._columns[self.cells[key]] = columns
        if state is not None:
            cells, parts, _ = as_slice_array({key: state}, state)
            self._states.merge(np.array([self.cells[key]]), parts, np.array([cells[key]]))

    def dump(self) -> list[Any] | None:
        """None if all is blank, so that a new monitor need not compile the packing to start."""
        if len(self.keys) == 1 and not any(self._columns.item(0)):
            return None
        keys, overflow = self.keys.copy(), self.cells.get(Overflow.KEY, 0)
        keys[overflow] = ""  # a list of plain keys is saved far sooner
        return [keys[1:], overflow, self._columns.tobytes(), self._states.dump()]

    def restore(self, dumped: list[Any]) -> None:
        keys, overflow, columns, states = dumped
        self.add_keys(
            [Overflow.KEY if at == overflow else one_key(x, None) for at, x in enumerate(keys, 1)]
        )
        self._columns = np.frombuffer(columns, COLUMNS).copy()
        if len(self._columns) != len(self.keys) or not np.all(
            abs(self._columns.view("<f8")) < 1e40
        ):
            raise ValueError("its pools of windows are malformed")
        self._states.restore(states, len(self.keys), self._restore_pool)

    def _restore_pool(self, fields: Any) -> Any:
        (pool := self._new_pool()).restore(fields)
        return pool


def _read_sizes(parts: StateArray, total: Any) -> np.ndarray:
    """For each state: the first four of PENDING, its skipped events, and 1."""
    events, classes = np.array(parts.counts()), parts.effective_counts(total)
    classes = np.where(np.isnan(classes), events / EVENTS_TO_A_POSITIVE, classes)
    columns = *classes, events, parts.weights(), parts.traffic() - events, np.ones(len(events))
    return np.array(columns)
