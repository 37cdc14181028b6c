"""A bounded histogram of pairs of scores, which says how two models' errors go together.

A cell is a label and the two scores' keys, both cut by one shift: the smallest at which the cells
fit. It keeps its events' squared weights, and the means and covariance of their scores.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numba import uint64

from ..core.histogram import GOLDEN
from ..core.keys import key_of_probability, key_of_real
from ..core.layout import Ints
from ..core.summary import Summary
from ..formulas.bins import Floats
from ..formulas.jit import kernel
from ..formulas.paired import COVARIANCE, MEAN_A, MEAN_B, MOMENTS, SQUARES, VARIANCE_A, VARIANCE_B

MIN_CELLS = 8  # two labels by two signs of each score, which no shift joins
_ROWS_PER_ARRAY = 4  # what a batch's two array objects weigh
_LARGEST_SCORE = 1e150  # its square is finite


class JointHistogram(Summary):
    """Its arrays are never changed in place, so states may share them.

    Pooling is a pass over every cell, so new events lie unpooled until they outnumber the cells.
    """

    def __init__(self, max_bins: int, is_probability: bool) -> None:
        self._max_bins, self._is_probability, self._shift = max_bins, is_probability, 0
        self._pooled = np.empty((0, 3), np.int64), np.empty((0, MOMENTS))  # cells and moments
        self._unpooled: list[tuple[Ints, Floats]] = []
        self._unpooled_count = 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for part in (self._pooled, *self._unpooled) for array in part)

    def add(self, labels: np.ndarray, a: Floats, b: Floats, squares: Floats) -> None:
        self._unpooled.append(_cells_of_events(labels, a, b, squares, self._is_probability))
        self._unpooled_count += len(labels) + _ROWS_PER_ARRAY
        if self._unpooled_count > len(self._pooled[0]):
            self._pool()

    def read(self) -> tuple[Ints, Floats]:
        """Each cell's label and two keys, and its moments."""
        if self._unpooled:
            self._pool()
        return self._pooled

    def _pool(self) -> None:
        cells, moments = map(np.concatenate, zip(self._pooled, *self._unpooled, strict=True))
        max_cells = max(self._max_bins, MIN_CELLS)
        cells, moments, self._shift = _pooled(cells, moments, self._shift, max_cells)
        self._pooled, self._unpooled, self._unpooled_count = (cells, moments), [], 0

    def add_state(self, other: Self) -> None:
        self._unpooled.append(other.read())
        self._shift = max(self._shift, other._shift)
        self.limit_bins(other._max_bins)

    def budget_bins(self, bins: int) -> None:
        self.limit_bins(bins)

    def limit_bins(self, max_bins: int) -> None:
        self._max_bins = min(self._max_bins, int(max_bins))
        self._pool()

    def scale(self, factor: float) -> None:
        cells, moments = self.read()
        moments = moments.copy()
        moments[:, SQUARES] *= factor * factor
        self._pooled = cells, moments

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
        self._pooled, self._shift = (cells, moments), int(shift)


@kernel()
def _cells_of_events(
    labels: np.ndarray, a: Floats, b: Floats, squares: Floats, is_probability: bool
) -> tuple[Ints, Floats]:
    cells, moments = np.empty((len(a), 3), np.int64), np.zeros((len(a), MOMENTS))
    for i in range(len(a)):
        cells[i, 0], moments[i, SQUARES] = labels[i], squares[i]
        for side, score in enumerate((a[i], b[i])):
            cells[i, 1 + side] = key_of_probability(score) if is_probability else key_of_real(score)
            moments[i, MEAN_A + side] = min(max(score, -_LARGEST_SCORE), _LARGEST_SCORE)
    return cells, moments


@kernel()
def _pooled(cells: Ints, moments: Floats, shift: int, max_cells: int) -> tuple[Ints, Floats, int]:
    room = min(max_cells, len(cells))
    slot_bits = 1
    while 1 << slot_bits < 4 * room:
        slot_bits += 1
    kept, pooled = np.empty((room, 3), np.int64), np.empty((room, MOMENTS))
    index = np.zeros(1 << slot_bits, np.int32)  # a row, counted from 1
    size = i = 0
    while i < len(cells):
        if moments[i, SQUARES] <= 0.0:
            i += 1
            continue
        label, a, b = cells[i, 0], cells[i, 1] >> shift, cells[i, 2] >> shift
        mixed = uint64(a) * GOLDEN
        mixed = (mixed ^ (mixed >> uint64(29)) ^ uint64(2 * b + label)) * GOLDEN
        slot, a, b = np.int64(mixed >> uint64(64 - slot_bits)), a << shift, b << shift
        row = index[slot] - 1
        while row >= 0 and (kept[row, 0] != label or kept[row, 1] != a or kept[row, 2] != b):
            slot = (slot + 1) & (len(index) - 1)
            row = index[slot] - 1
        if row >= 0:
            # Means move by a share of a gap, so a cell of one score keeps that score exactly.
            pooled[row, SQUARES] += moments[i, SQUARES]
            new = moments[i, SQUARES] / pooled[row, SQUARES]
            gap_a = moments[i, MEAN_A] - pooled[row, MEAN_A]
            gap_b = moments[i, MEAN_B] - pooled[row, MEAN_B]
            pooled[row, MEAN_A] += new * gap_a
            pooled[row, MEAN_B] += new * gap_b
            for field, product in (
                (VARIANCE_A, gap_a * gap_a),
                (VARIANCE_B, gap_b * gap_b),
                (COVARIANCE, gap_a * gap_b),
            ):
                old = pooled[row, field] + new * product
                pooled[row, field] = (1.0 - new) * old + new * moments[i, field]
        elif size < room:
            kept[size, 0], kept[size, 1], kept[size, 2] = label, a, b
            for field in range(MOMENTS):
                pooled[size, field] = moments[i, field]
            size += 1
            index[slot] = size
        else:  # one cell too many: start again, half as fine
            for each in range(len(index)):
                index[each] = 0
            shift, size, i = shift + 1, 0, -1
        i += 1
    return kept[:size].copy(), pooled[:size].copy(), shift
