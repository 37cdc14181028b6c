"""Tallies by class: of actual and predicted classes, and of the actual class's rank."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np
from numba import carray, int64, uint32, uint64

from ..formulas.bins import Floats
from ..formulas.classes import ClassCounts
from ..formulas.jit import kernel, prefetch, stack, step
from .checks import MAX_WEIGHT, all_within
from .classes import Classes
from .errors import InputError, MergeError
from .layout import BLOCK, Ints
from .state import CHUNK, contiguous
from .tally import (
    COUNT,
    KEY,
    PART,
    PART_BITS,
    SQUARES,
    WEIGHT,
    Tally,
    counted_rows,
    keys_of,
    packed_rows,
    unpacked_rows,
)
from .threads import in_parallel, parts_for

MAX_DENSE_CELLS = 1 << 22
FEW_CELLS = 1 << 12
SUMS = 3
Matrices = list[np.ndarray]  # the counts, and if events have weights, their sums and squares


@kernel()
def _count_pairs(
    firsts: np.ndarray, seconds: np.ndarray, weights: Floats | None, bits: int, cells: np.ndarray
) -> bool:
    """False if a value does not fit in `bits`, or a weight is invalid.

    `cells` has one or more copies of each cell. With weights, a cell is SUMS words long.
    """
    copies = (len(cells) if weights is None else len(cells) // SUMS) >> (2 * bits)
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
        if weights is None:
            for i in range(len(places)):
                cells[places[i]] += 1
        else:
            for i in range(len(places)):
                cell, weight = uint64(SUMS) * places[i], weights[uint64(start + i)]
                if not i & 7:  # this loop leaves main memory idle, so it fetches the next block
                    prefetch(firsts, start + BLOCK + i)
                    prefetch(seconds, start + BLOCK + i)
                    prefetch(weights, start + BLOCK + i)
                cells[cell] += 1.0
                cells[cell + uint64(1)] += weight
                cells[cell + uint64(2)] += weight * weight
            if not all_within(weights[start : start + BLOCK], 0.0, MAX_WEIGHT):
                return False
    return True


def count_pairs(
    firsts: np.ndarray, seconds: np.ndarray, weights: np.ndarray | None, highest: int
) -> Matrices | None:
    """How often each pair occurs in two integer columns. The weights need not have been checked.

    None if a matrix would outweigh the columns, a value needs more bits than `highest`, or a weight
    is invalid.
    """
    bits = highest.bit_length()
    copies, (width, dtype) = 4 if bits <= 5 else 1, (1, int) if weights is None else (SUMS, float)
    size = width * copies << 2 * bits
    if size > min(4 * len(firsts), MAX_DENSE_CELLS):
        return None
    # Weights are summed a stretch at a time, so that rounding errors do not pile up.
    stretch = len(firsts) if weights is None else max(CHUNK, 4 * size)

    def count(part: slice) -> tuple[bool, np.ndarray]:
        total: Any = None
        for start in range(part.start, part.stop, stretch):
            some, cells = slice(start, min(start + stretch, part.stop)), np.zeros(size, dtype)
            their_weights = None if weights is None else contiguous(weights[some])
            if not _count_pairs(firsts[some], seconds[some], their_weights, bits, cells):
                return False, cells
            total = cells if total is None else np.add(total, cells, out=total)
        return True, total.reshape(copies, 1 << bits, 1 << bits, width)

    fits, parts = zip(*in_parallel(count, parts_for(len(firsts))), strict=True)
    if not all(fits):
        return None
    total, *others = (matrix for cells in parts for matrix in cells)
    for matrix in others:
        total += matrix
    return list(total.transpose(2, 0, 1))


@step(forceinline=True)
def _add_cell(sums: Floats, actual: int, predicted: int, weight: float) -> None:
    sums[3 if actual == predicted else 2, actual] += weight
    sums[1, predicted] += 0.0 if actual == predicted else weight
    sums[4, actual] = sums[4, predicted] = 1.0


@kernel()
def _one_vs_rest(rows: Floats, field: int, dense: Ints, order: Ints) -> Floats:
    """For the classes in `order`: tn, fp, fn and tp, then 1 if any event has the class."""
    sums, ordered = np.zeros((5, len(order))), np.zeros((5, len(order)))
    for row in range(len(rows)):
        if rows[row, COUNT]:
            key = int64(rows[row, KEY])
            _add_cell(sums, key >> PART_BITS, key & PART, rows[row, field])
    for actual in range(len(dense)):
        for predicted in range(len(dense)):
            if dense[actual, predicted]:
                _add_cell(sums, actual, predicted, float(dense[actual, predicted]))
    # The others' weight is summed from both sides: taken from the total, it would lose its digits
    # beside a class that has nearly all the weight.
    before = after = 0.0
    for place in range(len(order)):
        for line in range(1, 5):
            ordered[line, place] = sums[line, order[place]]
        ordered[0, place] = before
        before += ordered[2, place] + ordered[3, place]
    for place in range(len(order) - 1, -1, -1):
        ordered[0, place] = max(ordered[0, place] + after - ordered[1, place], 0.0)
        after += ordered[2, place] + ordered[3, place]
    return ordered


@kernel(nogil=False)
def _agreement(rows: Floats, field: int) -> tuple[float, float]:
    wrong = right = 0.0
    for row in range(len(rows)):
        key = int64(rows[row, KEY])
        is_right = key >> PART_BITS == key & PART
        wrong += 0.0 if is_right else rows[row, field]
        right += rows[row, field] if is_right else 0.0
    return wrong, right


def _split_keys(rows: Floats) -> tuple[Ints, Ints]:
    keys = keys_of(rows)
    return keys >> PART_BITS, keys & PART


def _recode(rows: Floats, firsts: Ints, seconds: Ints | None = None) -> Floats:
    """A tally's rows, changed in place to other codes for the halves of their keys."""
    first, second = _split_keys(rows)
    rows[:, KEY] = firsts[first] << PART_BITS | (second if seconds is None else seconds[second])
    return rows


def _occupied(matrix: Ints) -> tuple[Ints, Ints, Ints]:
    is_occupied = matrix != 0
    firsts, seconds = is_occupied.nonzero()
    return firsts, seconds, matrix[is_occupied]


@kernel()
def _add_at(matrix: np.ndarray, rows: Ints, columns: Ints, counts: Ints) -> None:
    """`matrix[np.ix_(rows, columns)] += counts`, ten times as fast."""
    for row in range(counts.shape[0]):
        for column in range(counts.shape[1]):
            matrix[rows[row], columns[column]] += counts[row, column]


class PairTally(Tally):
    """A sparse confusion matrix, in the codes of `classes`. It merges and is saved by label.

    Large and well-filled matrices of counts stay dense while they can. A class that is neither
    declared nor in any event is left out, unless `keeps_unused`.
    """

    def __init__(self, classes: Classes, keeps_unused: bool) -> None:
        super().__init__()
        self._classes, self._keeps_unused = classes, keeps_unused
        self._dense = np.zeros((0, 0), np.int64)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._dense.nbytes

    @property
    def count(self) -> int:
        return super().count + int(self._dense.sum())

    @property
    def label_space(self) -> list[Hashable]:
        return [] if self._classes.is_declared else list(self._classes.names)

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        labels = list(labels)
        try:
            self._classes.check(y_true=labels)
        except InputError as error:
            raise error.at(labels.index(error.value)) from None
        self._classes.admit_all(labels)

    def add_matrix(self, firsts: Ints, seconds: Ints, counts: np.ndarray, *sums: Floats) -> None:
        """Add `Matrices`. `firsts` and `seconds` are the codes of their rows and columns."""
        side = 1 + int(max(firsts.max(), seconds.max()))
        if sums or np.count_nonzero(counts) < max(FEW_CELLS, side * side // 16):
            down, across, counts = _occupied(counts)
            rows = counted_rows(firsts[down] << PART_BITS | seconds[across], counts)
            for field, matrix in zip((WEIGHT, SQUARES), sums, strict=False):
                rows[:, field] = matrix[down, across]
            return self.add_rows(rows, bool(sums))
        if side > len(self._dense):
            self._dense = np.pad(self._dense, (0, side - len(self._dense)))
        _add_at(self._dense, firsts, seconds, counts)

    def _in_summing_order(self) -> Floats:
        """Weights go by key, so that their sums round alike however the table was filled."""
        if not self.is_weighted:
            return self._table
        rows = self._table_rows()
        return rows[rows[:, KEY].argsort()]

    def class_counts(self, field: int = WEIGHT) -> ClassCounts:
        """Each class's sums against the rest, in the order in which classes are shown."""
        order, names = self._classes.order(), self._classes.names
        lines = _one_vs_rest(self._in_summing_order(), field, self._dense, order)
        if self._classes.is_declared:
            lines[4] = 1.0
        elif not self._keeps_unused and np.count_nonzero(lines[4]) < len(order):
            lines, order = lines[:, lines[4] > 0], order[lines[4] > 0]
        return ClassCounts([names[code] for code in order.tolist()], *lines)

    def _places(self) -> tuple[list[Any], Ints]:
        """The labels that are shown, and each code's place among them."""
        labels, places = self.class_counts().labels, np.zeros(len(self._classes.names), np.int64)
        places[self._classes.admit_all(labels)] = np.arange(len(labels))
        return labels, places

    def agreement(self, field: int = WEIGHT) -> tuple[float, float]:
        """The sums of the pairs whose halves differ, and of those whose halves are equal."""
        wrong, right = _agreement(self._in_summing_order(), field)
        if self._dense.size:
            hits = int(self._dense.trace())
            return wrong + (int(self._dense.sum()) - hits), right + hits
        return wrong, right

    def matrix(self, field: int) -> np.ndarray:
        """One of the pairs' sums, as a square in the order of `class_counts`."""
        (labels, places), rows = self._places(), self._table_rows()
        matrix = np.zeros((len(labels), len(labels)), np.float64 if self.is_weighted else np.int64)
        matrix[tuple(places[codes] for codes in _split_keys(rows))] = rows[:, field]
        if self._dense.size:
            _add_at(matrix, places, places, self._dense)
        return matrix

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

    def check_merge(self, other: Self) -> None:
        try:
            self._classes.check(label=other._classes.names)
        except InputError as error:
            raise MergeError(error.message_at("A class of the other state")) from None

    def add_state(self, other: Self) -> None:
        codes = self._classes.admit_all(other._classes.names)
        self.add_rows(_recode(other.rows(), codes, codes), other.is_weighted)

    def dump(self) -> dict[str, Any]:
        labels, places = self._places()
        cells = packed_rows(_recode(self.rows(), places, places), self.is_weighted)
        return {"classes": labels, "cells": cells}

    def restore(self, fields: dict[str, Any]) -> None:
        if self._classes.declared not in (None, fields["classes"]):
            raise ValueError("its classes are not its labels")
        self._classes.check(label=fields["classes"])
        codes = self._classes.admit_all(fields["classes"])
        rows, is_weighted = unpacked_rows(fields["cells"])
        self.add_rows(_recode(rows, codes, codes), is_weighted)


class RankTally(Tally):
    """Events by actual class and the rank of its score. It merges and is saved by label."""

    def __init__(self, classes: Classes) -> None:
        super().__init__()
        self._classes = classes

    def add_state(self, other: Self) -> None:
        codes = self._classes.admit_all(other._classes.names)
        self.add_rows(_recode(other.rows(), codes), other.is_weighted)

    def dump(self) -> Any:
        places = self._classes.order().argsort()
        return packed_rows(_recode(self.rows(), places), self.is_weighted)

    def restore(self, fields: Any) -> None:
        rows, is_weighted = unpacked_rows(fields)
        self.add_rows(_recode(rows, self._classes.order()), is_weighted)
