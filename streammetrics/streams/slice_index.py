"""`SliceIndex`: which keys have a slice, by the Space-Saving algorithm for heavy hitters.

A key's events are at most those in its slice plus those that it may have `missed`. When there are
too many keys, those with the highest such bound stay, and the highest bound of the others becomes
the `floor`. Of n events and k slices, no key misses more than n / (k + 1), under any order of
batches and merges (Agarwal et al., "Mergeable Summaries", 2012).

With few slices that is a lot, and a new key would miss it all while it outgrew the old ones. So the
largest new keys get a slice on trial, whatever their rank. The k in the bound is then the rest.

The keys that were left to the overflow are remembered, up to a limit, as all others are whole.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import count, filterfalse, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from ..core.layout import Ints
from .copying import shallow_copy
from .slice_keys import matches

TRIAL_SHARE = 10  # at most one slice in this many goes to a key on trial, in each batch or merge
SURE_CAPACITY = 10_000  # from here, the bound alone leaves a key with 1% of the events 99% of them
DROPPED_PER_SLICE = 4  # keys of the overflow that are remembered; past that, any key may be there

Dropped = Mapping[Hashable, None] | None  # an ordered set that is never changed, or None if unknown


class Listing(NamedTuple):
    """Slices on their way to another index. Keys may repeat."""

    keys: Sequence[Any] = ()
    cells: Sequence[int] = ()  # one for each key
    overflow: Sequence[int] = ()  # the cells whose events have no key
    missed: Mapping[Hashable, int] = {}
    floor: int = 0
    dropped: Dropped = None


class SliceIndex:
    """The cell of each key in an array of states, and that of the overflow, which has the rest."""

    def __init__(
        self, capacity: int, pinned: frozenset[Hashable] = frozenset(), overflow_cell: int = 0
    ) -> None:
        self.capacity, self.pinned, self.overflow_cell = capacity, pinned, overflow_cell
        self.cells: dict[Hashable, int] = {}
        self.has_overflow = False
        self.missed: dict[Hashable, int] = {}  # only for the keys that came after an overflow
        self.floor = 0  # the most events that a key without a cell can have
        self.dropped: Dropped = {}

    def copy(self) -> Self:
        twin = shallow_copy(self)
        twin.cells, twin.missed = self.cells.copy(), self.missed.copy()
        return twin

    def listing(self, keys: Sequence[Hashable] | None = None) -> Listing:
        """All the slices, or only these and no overflow."""
        if keys is None:
            overflow = [self.overflow_cell] * self.has_overflow
            slices = [*self.cells], [*self.cells.values()]
            return Listing(*slices, overflow, self.missed, self.floor, self.dropped)
        missed = {key: self.missed[key] for key in keys if key in self.missed}
        return Listing(keys, [self.cells[key] for key in keys], (), missed, 0, self.dropped)

    def find_cells(self, keys: Sequence[Hashable], default: int | None = None) -> Ints:
        """A key with no cell gets the `default`, or else the overflow's."""
        return _look_up(self.cells, keys, default or self.overflow_cell)

    def find_keys(self, wanted: Any) -> list[Hashable]:
        return [key for key in self.cells if matches(key, wanted)]

    def is_incomplete(self, key: Hashable) -> bool:
        return key in self.missed and (self.dropped is None or key in self.dropped)

    def may_miss(self, key: Hashable) -> bool:
        """Whether the overflow may have events of a key, which need not have a cell."""
        if key in self.cells:
            return self.is_incomplete(key)
        return self.has_overflow and (self.dropped is None or key in self.dropped)

    def may_lack(self, keys: Sequence[Hashable]) -> bool:
        """Whether the overflow may have events of what was asked for, if these keys were found."""
        return any(map(self.is_incomplete, keys)) if keys else self.has_overflow

    def expect(self, incoming: Listing, unknown: list[Hashable]) -> list[Hashable]:
        """Record what each key may miss once these slices are added. Returns the new keys.

        `unknown` has those of its keys that have no cell.
        """
        new = list(dict.fromkeys(unknown))
        missed = self.missed
        if self.has_overflow:
            missed |= dict.fromkeys(self._unpinned(new), self.floor)
        if incoming.overflow:
            for key in self._unpinned(self.cells.keys() - incoming.keys):
                missed[key] = missed.get(key, 0) + incoming.floor
        for key, events in incoming.missed.items():
            missed[key] = missed.get(key, 0) + events
        self.floor += incoming.floor
        if incoming.overflow or incoming.missed:
            self._remember(incoming.dropped)
        return new

    def _remember(self, keys: Collection[Hashable] | None) -> None:
        limit = DROPPED_PER_SLICE * self.capacity
        if keys is None or self.dropped is None or len(keys) > limit:
            self.dropped = None
        else:
            dropped = {**self.dropped, **dict.fromkeys(keys)}
            self.dropped = dropped if len(dropped) <= limit else None

    def _unpinned(self, keys: Iterable[Hashable]) -> list[Hashable]:
        return list(filterfalse(self.pinned.__contains__, keys))

    def has_room(self, new: list[Hashable]) -> bool:
        if len(self.cells) + len(new) <= self.capacity:
            return True
        taken = len(self.cells) - sum(key in self.cells for key in self.pinned)
        return not new or taken + len(self._unpinned(new)) <= self.capacity

    def choose_losers(
        self,
        new: list[Hashable],
        keys: Sequence[Hashable],
        arriving: np.ndarray,
        held: Ints,
        elsewhere: Mapping[Hashable, int],
    ) -> list[Hashable]:
        """The keys, old or new, for which there is no room. In a tie, the older key stays.

        `arriving` has the events that come with each of `keys`, and `held` those in each cell.
        Events that a key has `elsewhere` count towards its rank, but are not at stake.
        """
        old = self._unpinned(self.cells)
        rivals = old + self._unpinned(new)
        places = _look_up(dict(zip(rivals, count(1))), keys)
        bounds = np.bincount(places, arriving, len(rivals) + 1)[1:] + _look_up(self.missed, rivals)
        bounds[: len(old)] += held[self.find_cells(old)]
        ranks = bounds + _look_up(elsewhere, rivals)
        n_trials = self.capacity // TRIAL_SHARE if self.capacity < SURE_CAPACITY else 0
        on_trial = len(old) + np.argsort(-ranks[len(old) :], kind="stable")[:n_trials]
        ranks[on_trial] = np.inf
        losers = np.argsort(-ranks, kind="stable")[self.capacity :]
        rise = max(int(bounds[losers].max()) - self.floor, 0)
        self.floor += rise
        for place in on_trial[bounds[on_trial] < self.floor].tolist():  # or it would be next to go
            self.missed[rivals[place]] = self.missed.get(rivals[place], 0) + rise
        return [rivals[place] for place in losers.tolist()]

    def choose_latest(self, new: list[Hashable]) -> list[Hashable]:
        """The new keys for which there is no room, if no slice can give up its place."""
        return self._unpinned([*self.cells, *new])[self.capacity :]

    def drop(self, losers: list[Hashable]) -> None:
        """Leave these keys to the overflow."""
        for key in losers:
            self.cells.pop(key, None)
            self.missed.pop(key, None)
        self.has_overflow = True
        self._remember(losers)

    def all_cells(self) -> list[int]:
        return [self.overflow_cell, *self.cells.values()]

    def dump(self) -> dict[str, Any]:
        keys = list(self.cells)
        incomplete = [place for place, key in enumerate(keys, 1) if key in self.missed]
        fields = {"keys": keys, "incomplete": incomplete, "has_overflow": self.has_overflow}
        cells = self.all_cells()
        if self.floor or cells != list(range(len(cells))):
            missed = [self.missed[keys[place - 1]] for place in incomplete]
            fields |= {"order": cells, "missed": missed, "floor": self.floor}
        return fields | ({"dropped": [*self.dropped]} if self.dropped else {})

    def restore(self, fields: dict[str, Any], read_key: Callable[[Any], Hashable]) -> None:
        keys = list(map(read_key, fields["keys"]))
        self.overflow_cell, *cells = map(_whole, fields.get("order", range(len(keys) + 1)))
        self.cells = dict(zip(keys, cells, strict=True))
        if len(self.cells) != len(keys) or len(self._unpinned(keys)) > self.capacity:
            raise ValueError("its slices do not match its keys")
        incomplete = [keys[place - 1] for place in fields["incomplete"]]
        missed = map(_whole, fields.get("missed", [0] * len(incomplete)))
        self.missed = dict(zip(incomplete, missed, strict=True))
        self.has_overflow, self.floor = bool(fields["has_overflow"]), _whole(fields.get("floor", 0))
        is_known = "dropped" in fields or not (self.has_overflow or self.missed)
        self.dropped = dict.fromkeys(map(read_key, fields.get("dropped", ()))) if is_known else None


def _look_up(numbers: Mapping[Hashable, int], keys: Sequence[Hashable], default: int = 0) -> Ints:
    return np.fromiter(map(numbers.get, keys, repeat(default)), np.int64, len(keys))


def _whole(number: Any) -> int:
    if type(number) is not int or number < 0:
        raise ValueError("its slices do not match its keys")
    return number
