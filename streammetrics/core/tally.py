"""Counts and weights by key, for only the keys that occur: the cells of a sparse matrix."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numba import int64, uint64

from ..formulas.bins import Floats
from ..formulas.jit import kernel, step
from .checks import MAX_COUNT, MAX_MEAN_WEIGHT, is_rounding_error
from .codec import saved_count
from .errors import uncounted_error
from .histogram import GOLDEN, two_sum
from .layout import Ints
from .state import NO_WEIGHTS
from .summary import Summary

# A row of the hash table. A sum's rounding error is carried in the word after it.
KEY, COUNT, WEIGHT, SQUARES, WIDTH = 0, 1, 2, 4, 6
EMPTY = -1.0
PART_BITS = 16  # a key packs small numbers, such as an actual and a predicted class
PART = (1 << PART_BITS) - 1


@step(forceinline=True)
def _find(table: Floats, key: float) -> int:
    """The key's row, or the empty row where it belongs."""
    mask = uint64(len(table) - 1)
    row = (uint64(int64(key)) * GOLDEN >> uint64(32)) & mask
    while table[row, KEY] != key and table[row, KEY] != EMPTY:
        row = (row + uint64(1)) & mask
    return row


@step(forceinline=True)
def _add(table: Floats, row: int, field: int, value: float) -> None:
    table[row, field], table[row, field + 1] = two_sum(
        table[row, field], table[row, field + 1], value
    )


@kernel()
def _add_rows(table: Floats, size: int, rows: Floats) -> int:
    """Add the rows of another table to one with room for them. Returns its new size."""
    for source in range(len(rows)):
        row = _find(table, rows[source, KEY])
        size += table[row, KEY] == EMPTY
        table[row, KEY] = rows[source, KEY]
        table[row, COUNT] += rows[source, COUNT]
        for field in range(WEIGHT, WIDTH):
            _add(table, row, field & ~1, rows[source, field])
    return size


@kernel()
def _add_events(table: Floats, size: int, keys: Ints, weights: Floats) -> tuple[int, int]:
    """Returns the new size, and how many events there was room for."""
    for event in range(len(keys)):
        row = _find(table, float(keys[event]))
        if table[row, KEY] == EMPTY:
            if 2 * size >= len(table):
                return size, event
            table[row, KEY] = keys[event]
            size += 1
        table[row, COUNT] += 1.0
        if len(weights):
            _add(table, row, WEIGHT, weights[event])
            _add(table, row, SQUARES, weights[event] * weights[event])
        else:
            table[row, WEIGHT] += 1.0
            table[row, SQUARES] += 1.0
    return size, len(keys)


@kernel(nogil=False)
def _take_back(table: Floats, key: int, weight: float, really: bool) -> bool:
    row = _find(table, float(key))
    if not table[row, COUNT] or table[row, WEIGHT] < weight * (1.0 - 1e-9):
        return False
    if really:
        table[row, COUNT] -= 1.0
        _add(table, row, WEIGHT, -weight)
        _add(table, row, SQUARES, -weight * weight)
        if not table[row, COUNT] or table[row, WEIGHT] < 0.0 or table[row, SQUARES] < 0.0:
            first = WEIGHT if not table[row, COUNT] or table[row, WEIGHT] < 0.0 else SQUARES
            for field in range(first, WIDTH):  # what is left is rounding error
                table[row, field] = 0.0
    return True


def _blank(rows: int) -> Floats:
    table = np.zeros((1 << (2 * rows + 1).bit_length(), WIDTH))
    table[:, KEY] = EMPTY
    return table


def keys_of(rows: Floats) -> Ints:
    return rows[:, KEY].astype(np.int64)


def counted_rows(keys: Ints, counts: np.ndarray) -> Floats:
    """The rows for events without weights."""
    rows = np.zeros((len(keys), WIDTH))
    rows[:, KEY] = keys
    rows[:, COUNT] = rows[:, WEIGHT] = rows[:, SQUARES] = counts
    return rows


class Tally(Summary):
    """For each key, the number of its events, their weight and their squared weight."""

    def __init__(self) -> None:
        self._table, self._size = _blank(0), 0
        self.is_weighted = False

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    @property
    def count(self) -> int:
        return int(self._table[:, COUNT].sum())

    def rows(self) -> Floats:
        """A copy of the rows that hold events, in no order."""
        return self._table_rows()

    def _table_rows(self) -> Floats:
        return self._table.compress(self._table[:, COUNT] > 0, axis=0)

    def _reserve(self, more: int) -> None:
        if 2 * (self._size + more) > len(self._table):
            rows = self._table_rows()
            table = _blank(len(rows) + more)
            self._table, self._size = table, _add_rows(table, 0, rows)

    def add(self, keys: Ints, weights: Floats | None = None) -> None:
        self.is_weighted |= weights is not None
        weights = NO_WEIGHTS if weights is None else weights
        while True:
            self._size, done = _add_events(self._table, self._size, keys, weights)
            if done == len(keys):
                return
            keys, weights = keys[done:], weights[done:]
            self._reserve(self._size // 2 + 7)

    def add_rows(self, rows: Floats, is_weighted: bool = False) -> None:
        self.is_weighted |= is_weighted
        self._reserve(len(rows))
        self._size = _add_rows(self._table, self._size, rows)

    def add_state(self, other: Self) -> None:
        self.add_rows(other.rows(), other.is_weighted)

    def holds(self, key: int, weight: float) -> bool:
        """Whether such an event can have been counted."""
        return (self.is_weighted or weight == 1.0) and _take_back(self._table, key, weight, False)

    def take_back(self, key: int, weight: float) -> None:
        """Remove an event that the tally `holds`."""
        _take_back(self._table, key, weight, True)

    def scale(self, factor: float) -> None:
        self.is_weighted = True
        self._table[:, WEIGHT:SQUARES] *= factor
        self._table[:, SQUARES:] *= factor * factor

    def dump(self) -> Any:
        return packed_rows(self.rows(), self.is_weighted)

    def restore(self, fields: Any) -> None:
        self.add_rows(*unpacked_rows(fields))


class SkipCount(Summary):
    """How many events were skipped for a missing value. They have no weight to scale."""

    nbytes = 0

    def __init__(self) -> None:
        self.count = 0

    def take_back(self, event: tuple[Any, ...]) -> None:
        if not self.count:
            raise uncounted_error(event)
        self.count -= 1

    def add_state(self, other: Self) -> None:
        self.count += other.count

    def scale(self, factor: float) -> None:
        pass

    def dump(self) -> int:
        return self.count

    def restore(self, fields: int) -> None:
        self.count = saved_count(fields)


def packed_rows(rows: Floats, is_weighted: bool) -> dict[str, np.ndarray | None]:
    rows = rows[np.argsort(rows[:, KEY])]

    def narrow(column: Floats) -> np.ndarray:
        return column.astype(np.min_scalar_type(int(column.max(initial=0))))

    sums = rows[:, WEIGHT:] if is_weighted else None
    return {"keys": narrow(rows[:, KEY]), "counts": narrow(rows[:, COUNT]), "sums": sums}


def unpacked_rows(fields: dict[str, np.ndarray]) -> tuple[Floats, bool]:
    """The rows, and whether they are weighted."""
    keys, counts, sums = fields["keys"], fields["counts"], fields["sums"]
    rows = counted_rows(keys, counts)
    if sums is not None:
        rows[:, WEIGHT:] = sums
    is_whole = keys.dtype.kind == counts.dtype.kind == "u" and (keys < 2**53).all()
    totals, errors = rows[:, WEIGHT::2], rows[:, WEIGHT + 1 :: 2]
    max_weight = rows[:, COUNT] * MAX_MEAN_WEIGHT  # holds for a sum of states too
    is_possible = is_rounding_error(errors, totals).all() and rows[:, COUNT].sum() < MAX_COUNT
    is_possible &= (totals >= 0).all() and (
        totals <= np.column_stack((max_weight, max_weight * max_weight))
    ).all()
    if not (is_whole and is_possible):
        raise ValueError("its counts are malformed")
    return rows, sums is not None
