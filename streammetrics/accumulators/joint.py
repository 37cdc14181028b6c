"""A bounded histogram of pairs of scores, which says how two models' errors go together.

A cell is a label and the two scores' keys, both cut by one shift: the smallest at which the cells
fit. It keeps its events' squared weights, and the means and covariance of their scores.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from numba import carray, farray, int64, uint64

from ..core.keys import key_of_probability, key_of_real
from ..core.layout import Ints
from ..core.summary import Summary
from ..formulas.bins import Floats
from ..formulas.jit import borrowed, kernel, prefetch, stack
from ..formulas.paired import COVARIANCE, MEAN_A, MEAN_B, MOMENTS, SQUARES, VARIANCE_A, VARIANCE_B
from ..formulas.pointwise import inlined

MIN_CELLS = 8  # two labels by two signs of each score, which no shift joins
_LARGEST_SCORE = 1e150  # its square is finite
_STRIP = 256  # cells that are looked up together
_CELL_WORDS, _MOMENT_WORDS = 3 * _STRIP, MOMENTS * _STRIP
# 2^64 over the plastic number and its square: they spread a patch of cells with few collisions.
_STEP_A, _STEP_B = np.uint64(0xC13FA9A902A6328F), np.uint64(0x91E10DA5C79E7B1D)
Table = tuple[Ints, Floats, np.ndarray]  # cells, their moments, and a hash index of rows from 1


def _new_table(rows: int) -> Table:
    index = np.zeros(2 << (rows + rows // 2).bit_length(), np.uint32)
    return np.empty((rows, 3), np.int64), np.empty((rows, MOMENTS)), index


class JointHistogram(Summary):
    """Its table has spare rows, and is fitted to `max_bins` when they run out or it is read."""

    def __init__(self, max_bins: int, is_probability: bool) -> None:
        self._max_cells, self._is_probability = max(max_bins, MIN_CELLS), is_probability
        self._table, self._size, self._shift = _new_table(0), 0, 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._table)

    def add(self, labels: np.ndarray, a: Floats, b: Floats, squares: Floats) -> None:
        self._fill(partial(_pool_events, self._is_probability), labels, a, b, squares)

    def _fill(self, pool: Callable[..., tuple[int, int]], *columns: np.ndarray) -> None:
        while True:
            self._size, done = pool(*self._table, self._size, self._shift, *columns)
            if done == len(columns[0]):
                return
            columns = tuple(column[done:] for column in columns)
            self._fit()
            wanted = self._size + max(len(columns[0]), self._size)
            self._rebuild(min(wanted, self._max_rows()), self._shift)

    def _max_rows(self) -> int:
        return self._max_cells + self._max_cells // 4

    def _rows(self) -> tuple[Ints, Floats]:
        return self._table[0][: self._size], self._table[1][: self._size]

    def _rebuild(self, rows: int, shift: int) -> None:
        table = _new_table(rows)
        self._table, self._size = table, _pool_cells(*table, 0, shift, *self._rows())[0]
        self._shift = shift

    def _fit(self) -> None:
        def fits(shift: int) -> bool:
            table = _new_table(self._max_cells)
            return _pool_cells(*table, 0, shift, *self._rows())[1] == self._size

        if self._size > self._max_cells:
            shift = self._shift + 1  # a table that was fitted before seldom moves further
            if not fits(shift):
                shift = bisect_left(range(63), True, shift + 1, key=fits)
            self._rebuild(self._max_cells, shift)

    def read(self) -> tuple[Ints, Floats]:
        """Each cell's label and two keys, and its moments. They are valid until the next change."""
        self._fit()
        return self._rows()

    def add_state(self, other: Self) -> None:
        rows = other.read()
        if other._shift > self._shift:
            self._rebuild(len(self._table[0]), other._shift)
        self.limit_bins(other._max_cells)
        self._fill(_pool_cells, *rows)

    def budget_bins(self, bins: int) -> None:
        self.limit_bins(bins)

    def limit_bins(self, max_bins: int) -> None:
        if max_bins < self._max_cells:
            self._max_cells = max(int(max_bins), MIN_CELLS)
            self._fit()
            self._rebuild(self._size, self._shift)

    def scale(self, factor: float) -> None:
        squares = self._rows()[1][:, SQUARES]
        squares *= factor * factor
        if not squares.all():  # such cells are dropped
            self._rebuild(self._size, self._shift)

    def dump(self) -> tuple[Ints, Floats, int]:
        cells, moments = self.read()
        order = np.lexsort(cells.T)
        return cells[order], moments[order], self._shift

    def restore(self, fields: Any) -> None:
        cells, moments, shift = fields
        cells = np.array(cells, np.int64).reshape(-1, 3)
        cells[:, 0] &= 1  # with more labels than two, no shift would make the cells fit
        moments = np.array(moments, np.float64).reshape(len(cells), MOMENTS)
        if not (0 <= shift < 64 and (moments[:, [SQUARES, VARIANCE_A, VARIANCE_B]] >= 0).all()):
            raise ValueError("its joint histogram is malformed")
        self._shift = int(shift)
        self._fill(_pool_cells, cells, moments)


@inlined
def _differs(kept: Ints, row: int, label: int, a: int, b: int) -> int:
    return (kept[row, 0] ^ label) | (kept[row, 1] ^ a) | (kept[row, 2] ^ b)


@inlined
def _pool_spread(pooled: Floats, row: int, field: int, own: float, new: float, gaps: float) -> None:
    pooled[row, field] = (1.0 - new) * (pooled[row, field] + new * gaps) + new * own


@inlined
def _pool_moments(pooled: Floats, row: int, moments: Floats, i: int) -> None:
    # Means move by a share of a gap, so a cell of one score keeps that score exactly.
    squares = pooled[row, SQUARES] + moments[i, SQUARES]
    new = moments[i, SQUARES] / squares
    mean_a, mean_b = pooled[row, MEAN_A], pooled[row, MEAN_B]
    gap_a, gap_b = moments[i, MEAN_A] - mean_a, moments[i, MEAN_B] - mean_b
    pooled[row, SQUARES] = squares
    pooled[row, MEAN_A], pooled[row, MEAN_B] = mean_a + new * gap_a, mean_b + new * gap_b
    _pool_spread(pooled, row, VARIANCE_A, moments[i, VARIANCE_A], new, gap_a * gap_a)
    _pool_spread(pooled, row, VARIANCE_B, moments[i, VARIANCE_B], new, gap_b * gap_b)
    _pool_spread(pooled, row, COVARIANCE, moments[i, COVARIANCE], new, gap_a * gap_b)


@kernel()
def _pool_cells(
    kept: Ints,
    pooled: Floats,
    index: np.ndarray,
    size: int,
    shift: int,
    cells: Ints,
    moments: Floats,
) -> tuple[int, int]:
    """Add cells to a table. Returns its new size, and how many of them there was room for."""
    kept, pooled = borrowed(kept), borrowed(pooled)
    cells, moments = borrowed(cells), borrowed(moments)
    slots, rows = carray(stack(_STRIP, np.uint64), _STRIP), carray(stack(_STRIP, np.uint32), _STRIP)
    shift, one, half = shift & 63, uint64(1), uint64(32)
    cut, last_slot = -1 << shift, uint64(len(index) - 1)
    # Each step has a short loop of its own, so that the waits of many cells overlap.
    for start in range(0, len(cells), _STRIP):
        strip = done = min(_STRIP, len(cells) - start)
        for place in range(strip):
            i = uint64(start + place)
            spot = uint64(cells[i, 1] >> shift) * _STEP_A + uint64(cells[i, 2] >> shift) * _STEP_B
            slots[place] = ((spot ^ uint64(cells[i, 0] << 63)) >> half) * uint64(len(index)) >> half
        for place in range(strip):
            rows[place] = index[slots[place]]
            prefetch(kept, 3 * int64(rows[place]) - 2)
        for place in range(strip):
            i, slot, row = uint64(start + place), slots[place], uint64(rows[place])
            label, a, b = cells[i, 0], cells[i, 1] & cut, cells[i, 2] & cut
            row = row or uint64(index[slot])  # an earlier cell of this strip may have taken it
            while row and _differs(kept, row - one, label, a, b):
                slot = (slot + one) & last_slot
                row = uint64(index[slot])
            if not row and moments[i, SQUARES] > 0.0:
                if size == len(kept):
                    done = place
                    break
                kept[size, 0], kept[size, 1], kept[size, 2] = label, a, b
                for field in range(MOMENTS):
                    pooled[size, field] = 0.0
                size += 1
                index[slot] = row = uint64(size)
            rows[place] = row
            prefetch(pooled, MOMENTS * int64(row) - MOMENTS)
            prefetch(pooled, MOMENTS * int64(row) - 1)
        for place in range(done):
            if moments[uint64(start + place), SQUARES] > 0.0:
                _pool_moments(pooled, uint64(rows[place]) - one, moments, uint64(start + place))
        if done < strip:
            return size, start + done
    return size, len(cells)


@kernel()
def _pool_events(
    is_probability: bool,
    kept: Ints,
    pooled: Floats,
    index: np.ndarray,
    size: int,
    shift: int,
    labels: np.ndarray,
    a: Floats,
    b: Floats,
    squares: Floats,
) -> tuple[int, int]:
    """`_pool_cells`, with each event as a cell of its own."""
    cell_space, moment_space = stack(_CELL_WORDS, np.int64), stack(_MOMENT_WORDS, np.float64)
    for start in range(0, len(a), _STRIP):
        strip = min(_STRIP, len(a) - start)
        # By column, so that the loops vectorise.
        cells, moments = farray(cell_space, (strip, 3)), farray(moment_space, (strip, MOMENTS))
        for i in range(strip):
            cells[i, 0], moments[i, SQUARES] = labels[uint64(start + i)], squares[uint64(start + i)]
        for side, scores in enumerate((borrowed(a), borrowed(b))):
            for i in range(strip):
                score = scores[uint64(start + i)]
                key = key_of_probability(score) if is_probability else key_of_real(score)
                cells[i, 1 + side] = key
                moments[i, MEAN_A + side] = min(max(score, -_LARGEST_SCORE), _LARGEST_SCORE)
        for field in range(VARIANCE_A, MOMENTS):
            for i in range(strip):
                moments[i, field] = 0.0
        size, done = _pool_cells(kept, pooled, index, size, shift, cells, moments)
        if done < strip:
            return size, start + done
    return size, len(a)
