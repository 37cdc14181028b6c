"""Counting pairs of small integers, such as an actual and a predicted class."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import carray, int64, uint32, uint64

from ..formulas.bins import Floats
from ..formulas.jit import kernel, stack
from .layout import BLOCK, Ints
from .tally import KEY, PART, PART_BITS, Tally, counted_rows, keys_of
from .threads import in_parallel, parts_for

MOST_DENSE_CELLS = 1 << 22
FEW_CELLS = 1 << 12


@kernel()
def _count_pairs(firsts: np.ndarray, seconds: np.ndarray, bits: int, cells: Ints) -> bool:
    """False if some value does not fit in `bits`. `cells` has one or more copies of each cell."""
    copies = len(cells) >> (2 * bits)
    space = stack(BLOCK, np.uint32)
    for start in range(0, len(firsts), BLOCK):
        places = carray(space, min(BLOCK, len(firsts) - start))
        seen = 0
        for i in range(len(places)):
            first, second = int64(firsts[uint64(start + i)]), int64(seconds[uint64(start + i)])
            seen |= first | second
            # Events take turns over the copies, so a busy cell does not wait on its last addition.
            places[i] = uint32(((i & (copies - 1)) << bits | first) << bits | second)
        if seen >> bits:
            return False
        for i in range(len(places)):
            cells[places[i]] += 1
    return True


def count_pairs(firsts: np.ndarray, seconds: np.ndarray, highest: int) -> Ints | None:
    """How often each pair occurs in two integer columns, as a matrix.

    None if that matrix would outweigh the columns, or a value needs more bits than `highest`.
    """
    bits = highest.bit_length()
    copies = 4 if bits <= 5 else 1
    if copies << 2 * bits > min(4 * len(firsts), MOST_DENSE_CELLS):
        return None

    def count(part: slice) -> tuple[bool, Ints]:
        cells = np.zeros((copies, 1 << bits, 1 << bits), np.int64)
        return _count_pairs(firsts[part], seconds[part], bits, cells.ravel()), cells

    fits, parts = zip(*in_parallel(count, parts_for(len(firsts))), strict=True)
    total, *others = (matrix for cells in parts for matrix in cells)
    for matrix in others:
        total += matrix
    return total if all(fits) else None


def pairs_of(rows: Floats) -> tuple[Ints, Ints]:
    keys = keys_of(rows)
    return keys >> PART_BITS, keys & PART


def recoded(rows: Floats, firsts: Ints, seconds: Ints | None = None) -> Floats:
    """A tally's rows, changed in place to other codes for the halves of their keys."""
    first, second = pairs_of(rows)
    rows[:, KEY] = firsts[first] << PART_BITS | (second if seconds is None else seconds[second])
    return rows


def _occupied(matrix: Ints) -> tuple[Ints, Ints, Ints]:
    is_occupied = matrix != 0
    firsts, seconds = is_occupied.nonzero()
    return firsts, seconds, matrix[is_occupied]


class PairTally(Tally):
    """A tally of pairs. Large and well-filled matrices of counts stay dense while they can."""

    def __init__(self) -> None:
        super().__init__()
        self._dense = np.zeros((0, 0), np.int64)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._dense.nbytes

    @property
    def count(self) -> int:
        return super().count + int(self._dense.sum())

    def add_matrix(self, firsts: Ints, seconds: Ints, counts: Ints) -> None:
        """`firsts` and `seconds` are the codes of the matrix's rows and columns."""
        side = 1 + int(max(firsts.max(), seconds.max()))
        if np.count_nonzero(counts) < max(FEW_CELLS, side * side // 16):
            rows, columns, counts = _occupied(counts)
            self.add_rows(counted_rows(firsts[rows] << PART_BITS | seconds[columns], counts))
            return
        if side > len(self._dense):
            self._dense = np.pad(self._dense, (0, side - len(self._dense)))
        self._dense[np.ix_(firsts, seconds)] += counts

    def cells(self, field: int) -> tuple[Ints, Ints, Floats]:
        """The pairs that hold events and one of their sums. A pair may come twice."""
        rows = self._table_rows()
        if self.is_weighted:  # so that sums over cells round alike, however the table was filled
            rows = rows[rows[:, KEY].argsort()]
        cells = (*pairs_of(rows), rows[:, field])
        if not self._dense.size:
            return cells
        both: Any = zip(cells, _occupied(self._dense), strict=True)
        firsts, seconds, sums = map(np.concatenate, both)
        return firsts, seconds, sums

    def _settle(self) -> None:
        if self._dense.size:
            firsts, seconds, counts = _occupied(self._dense)
            self.add_rows(counted_rows(firsts << PART_BITS | seconds, counts))
            self._dense = np.zeros((0, 0), np.int64)

    def rows(self) -> Floats:
        self._settle()
        return super().rows()

    def holds(self, key: int, weight: float) -> bool:
        self._settle()
        return super().holds(key, weight)

    def scale(self, factor: float) -> None:
        self._settle()
        super().scale(factor)
