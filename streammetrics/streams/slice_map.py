"""`SliceMap`: which cell of a state array has each slice, and how events get there.

A key of several fields may overflow while each field alone has few values. So the overflow's
events, and only those, are counted again by each field, in further cells of the same array.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain, compress, count, filterfalse
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np

from ..core.batch import Batch
from ..core.layout import Ints
from .copying import shallow_copy
from .grouping import first_rows
from .slice_index import Listing, SliceIndex
from .slice_keys import Coded, keys_at, matches, one_key
from .state_array import StateArray

Conditions = Mapping[int, Any]  # the value wanted at each of some positions in the key


class Storage(NamedTuple):
    """The array that a map describes, and what its holder decides."""

    parts: StateArray
    new_part: Callable[[], Any]
    fit_budget: Callable[[int], None]  # to this many slices
    can_merge: Callable[[], bool]


class Contents(NamedTuple):
    """Slices to add to a map, and how their overflow divides by each field, where that is known."""

    slices: Listing
    fields: Mapping[int, Listing] = {}

    def overflow_by(self, place: int) -> Listing:
        return self.fields.get(place) or Listing(overflow=self.slices.overflow)


class SliceMap:
    def __init__(self, capacity: int, pinned: frozenset[Hashable], n_fields: int) -> None:
        self.index = SliceIndex(capacity, pinned)
        self._n_fields = n_fields
        self._field_indexes: list[SliceIndex] = []  # none until the index overflows
        self.n_cells = 1

    def copy(self) -> Self:
        twin = shallow_copy(self)
        twin.index, *twin._field_indexes = (each.copy() for each in self._indexes())
        return twin

    def _indexes(self) -> list[SliceIndex]:
        return [self.index, *self._field_indexes]

    # Adding

    def add(self, storage: Storage, batch: Batch, coded: Coded) -> None:
        codes, names = coded
        present = codes[first_rows(codes, len(names), not isinstance(names, range))]
        keys: list[Any] = keys_at(names, present)

        def add_rows(index: SliceIndex, keys: list[Hashable]) -> Ints:
            def arriving() -> np.ndarray:
                return np.bincount(codes + 1, batch.trials, len(names) + 1)[present + 1]

            cells = self._admit(storage, index, Listing(keys), arriving)
            targets, groups = cells, np.arange(len(cells))
            if self.index.has_overflow:
                targets, groups = np.unique(cells, return_inverse=True)
            group_of = np.empty(len(names) + 1, np.int32)
            group_of[present + 1] = groups
            storage.parts.add(batch, codes, group_of, targets)
            return cells

        cells = add_rows(self.index, keys)
        if self._field_indexes and (spilled := cells == self.index.overflow_cell).any():
            keys, present = [keys[i] for i in np.flatnonzero(spilled).tolist()], present[spilled]
            is_spilled = np.zeros(len(names) + 1, bool)
            is_spilled[present + 1] = True
            rows = np.flatnonzero(is_spilled[codes + 1])
            batch, codes = batch.take(rows), codes[rows]
            for place, index in enumerate(self._field_indexes):
                add_rows(index, [key[place] for key in keys])

    def merge(self, storage: Storage, contents: Contents, source: StateArray) -> None:
        """Add the states of another array, as `contents` lists them."""
        if contents.slices.overflow:
            source = source.unpacked()
            self._index_fields(storage)
        self._pour(storage, self.index, contents.slices, source)
        for place, index in enumerate(self._field_indexes if contents.slices.overflow else ()):
            self._pour(storage, index, contents.overflow_by(place), source)

    def _pour(
        self, storage: Storage, index: SliceIndex, listing: Listing, source: StateArray
    ) -> None:
        sources = np.array(listing.cells, np.int64)
        cells = self._admit(storage, index, listing, lambda: source.unpacked().traffic()[sources])
        targets = np.append(cells, np.full(len(listing.overflow), index.overflow_cell))
        storage.parts.merge(
            targets, source, np.array([*listing.cells, *listing.overflow], np.int64)
        )
        index.has_overflow |= bool(listing.overflow)
        if index is self.index and len(spilled := np.flatnonzero(cells == index.overflow_cell)):
            keys = [listing.keys[i] for i in spilled.tolist()]
            self._count_by_field(storage, Listing(keys, sources[spilled].tolist()), source)

    def _count_by_field(self, storage: Storage, spilled: Listing, source: StateArray) -> None:
        for place, index in enumerate(self._field_indexes):
            values = [key[place] for key in spilled.keys]
            self._pour(storage, index, Listing(values, spilled.cells), source)

    def _admit(
        self,
        storage: Storage,
        index: SliceIndex,
        incoming: Listing,
        arriving: Callable[[], np.ndarray],
    ) -> Ints:
        """The cell for each incoming key. Those that get one may take it from a rarer key."""
        cells = index.find_cells(incoming.keys, -1)
        unknown = [*compress(incoming.keys, (cells < 0).tolist())]
        new, freed = index.expect(incoming, unknown), []
        if not index.has_room(new):
            if index is self.index:
                self._index_fields(storage)
            if storage.can_merge():
                held = storage.parts.traffic()
                listed = self._count_listed(index, held)
                losers = index.choose_losers(new, incoming.keys, arriving(), held, listed)
            else:
                losers = index.choose_latest(new)
            new = list(filterfalse(set(losers).__contains__, new))
            freed = self._evict(storage, index, losers)
        if new:
            index.cells.update(zip(new, chain(freed, count(self.n_cells)), strict=False))
            self.n_cells += len(new) - len(freed)
            storage.fit_budget(len(self.index.cells))
            storage.parts.grow(self.n_cells, storage.new_part)
        return index.find_cells(incoming.keys) if unknown else cells

    def _count_listed(self, index: SliceIndex, held: Ints) -> dict[Hashable, int]:
        """For a field's index, each value's events outside the overflow."""
        events: dict[Hashable, int] = {}
        if index is not self.index:
            place, counts, slices = (
                self._field_indexes.index(index),
                held.tolist(),
                self.index.listing(),
            )
            for key, cell in zip(slices.keys, slices.cells, strict=True):
                events[key[place]] = events.get(key[place], 0) + counts[cell]
        return events

    def _evict(self, storage: Storage, index: SliceIndex, losers: list[Hashable]) -> list[int]:
        """Move any slices of these keys into the overflow. Returns their cells, now empty."""
        evicted, parts = index.listing([key for key in losers if key in index.cells]), storage.parts
        index.drop(losers)
        if evicted.keys:
            cells = np.array(evicted.cells, np.int64)
            parts.merge(np.full(len(cells), index.overflow_cell), parts, cells)
            if index is self.index:
                self._count_by_field(storage, evicted, parts)
            parts.clear(cells, storage.new_part)
        return list(evicted.cells)

    @staticmethod
    def align(sides: Sequence[tuple[SliceMap, Storage]]) -> None:
        """Leave to the overflow every key that the first lacks or any may miss, and so by field.

        The cells that this frees are not used again.
        """
        for each, storage in sides:
            each._index_fields(storage)
        for indexes in zip(*(each._indexes() for each, _ in sides), strict=True):
            whole = {x for x in indexes[0].cells if not any(own.may_miss(x) for own in indexes)}
            for (each, storage), index in zip(sides, indexes, strict=True):
                if losers := [key for key in index.cells if key not in whole]:
                    each._evict(storage, index, losers)

    def _index_fields(self, storage: Storage) -> None:
        if self._n_fields < 2 or self._field_indexes:
            return
        cells = range(self.n_cells, self.n_cells + self._n_fields)
        self.n_cells = cells.stop
        self._field_indexes = [SliceIndex(self.index.capacity, overflow_cell=i) for i in cells]
        storage.parts.grow(self.n_cells, storage.new_part)
        if overflow := self.index.listing().overflow:  # saved without its fields
            for index in self._field_indexes:
                self._pour(storage, index, Listing(overflow=overflow), storage.parts)

    # Reading

    def contents(self) -> Contents:
        fields = {place: index.listing() for place, index in enumerate(self._field_indexes)}
        return Contents(self.index.listing(), fields)

    def pair_cells(self, other: SliceMap) -> tuple[Ints, Ints]:
        """For each of another map's cells, the one here that takes its key; and those cells."""
        ours, theirs = list[int](), list[int]()
        for own, their in zip(self._indexes(), other._indexes(), strict=False):
            ours += [own.overflow_cell, *own.find_cells([*their.cells]).tolist()]
            theirs += their.all_cells()
        return np.array(ours, np.int64), np.array(theirs, np.int64)

    def project(self, places: Sequence[int | None], absent: Hashable) -> list[Contents]:
        """The contents under keys of these positions. A place of None has the value `absent`."""
        whole = self.contents()
        slices, fields = whole.slices, {}

        def rename(keys: Iterable[Hashable]) -> list[Any]:
            rows: Any = [*keys]
            if self._n_fields < 2:
                rows = [key if isinstance(key, tuple) else (key,) for key in rows]
            columns = [
                [absent] * len(rows) if at is None else [*map(itemgetter(at), rows)]
                for at in places
            ]
            return columns[0] if len(places) == 1 else list(zip(*columns, strict=True))

        keys = rename(slices.keys)
        is_known = self._n_fields and slices.dropped is not None
        dropped = dict.fromkeys(rename(slices.dropped or ())) if is_known else None
        for place, at in enumerate(places):
            constant = Listing([absent] * len(slices.overflow), slices.overflow)
            fields[place] = constant if at is None else whole.overflow_by(at)
        if self._n_fields and set(places) >= set(range(self._n_fields)):  # no two slices meet
            renamed = dict(zip(slices.keys, keys, strict=True))
            missed = {renamed[key]: events for key, events in slices.missed.items()}
            return [Contents(slices._replace(keys=keys, missed=missed, dropped=dropped), fields)]
        if len(places) == 1:
            return [Contents(Listing(keys, slices.cells)), Contents(fields[0])]
        missed = {}
        if slices.overflow:
            known = [(set(each.keys), bool(each.overflow)) for each in fields.values()]
            for key in keys:
                pairs = zip(key, known, strict=True)
                if all(is_open or value in values for value, (values, is_open) in pairs):
                    missed[key] = 0
        return [Contents(Listing(keys, slices.cells, slices.overflow, missed, 0, dropped), fields)]

    def select(self, conditions: Conditions) -> tuple[Contents, bool]:
        """The slices that meet the conditions, and whether other events may do so too."""
        index, keys = self.index, list[Any](self.index.cells)
        if self._n_fields < 2:
            keys = index.find_keys(conditions[0])
            return Contents(index.listing(keys)), index.may_lack(keys)
        for place, wanted in conditions.items():
            values = {value for value in {key[place] for key in keys} if matches(value, wanted)}
            keys = [key for key in keys if key[place] in values]
        slices = index.listing(keys)
        if not self._field_indexes:
            is_whole_key = len(conditions) == self._n_fields
            return Contents(slices), index.may_lack(keys if is_whole_key else ())
        found = {at: self._field_indexes[at].find_keys(value) for at, value in conditions.items()}
        if len(conditions) == 1:
            [(place, spilled_values)] = found.items()
            field = self._field_indexes[place]
            spilled = field.listing(spilled_values)
            slices = slices._replace(overflow=spilled.cells)
            return Contents(slices, {place: spilled}), field.may_lack(spilled_values)
        may_lack = all(found[at] or self._field_indexes[at].has_overflow for at in found)
        is_whole_key = len(conditions) == self._n_fields
        return Contents(slices), may_lack and index.may_lack(keys if is_whole_key else ())

    # Serializing

    def dump(self) -> dict[str, Any]:
        fields = [index.dump() for index in self._field_indexes]
        return self.index.dump() | ({"fields": fields} if fields else {})

    def restore(self, fields: dict[str, Any], by: tuple[str, ...] | None) -> None:
        self.index.restore(fields, lambda key: one_key(key, by))
        for each in fields.get("fields", ()):
            self._field_indexes.append(index := SliceIndex(self.index.capacity))
            index.restore(each, lambda value: one_key(value, None))
        cells = sorted(chain.from_iterable(index.all_cells() for index in self._indexes()))
        if cells != list(range(len(cells))) or len(self._field_indexes) not in (0, self._n_fields):
            raise ValueError("its slices do not match its keys")
        self.n_cells = len(cells)

    def adds_up(self, counts: list[int], total: int) -> bool:
        """Whether the slices have the total's events, and each field those of the overflow."""
        sums = [sum(counts[cell] for cell in index.all_cells()) for index in self._indexes()]
        return sums == [total] + [counts[self.index.overflow_cell]] * len(self._field_indexes)
