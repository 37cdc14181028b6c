"""Numbering the distinct values of a column by their bytes, in order of first appearance."""

from __future__ import annotations

import numpy as np
from numba import uint64

from ..formulas.jit import kernel
from .histogram import GOLDEN


@kernel()
def _number(
    words: np.ndarray, codes: np.ndarray, slots: np.ndarray, firsts: np.ndarray, start: int
) -> int:
    """Fill in `codes` from `start`. Returns where room ran out, or the number of rows.

    `slots` is an empty hash table. `firsts` holds each value's first row, and then -1.
    """
    width, mask = words.shape[1], uint64(len(slots) - 1)
    known = 0
    while firsts[known] >= 0:
        known += 1
    # The values seen before the table grew go back in first, and get their old codes.
    size = 0
    for turn in range(known + len(words) - start):
        row = uint64(firsts[turn] if turn < known else start + turn - known)
        mixed = uint64(0)
        for word in range(width):
            mixed = ((mixed >> uint64(29)) ^ mixed ^ uint64(words[row, word])) * GOLDEN
        slot = (mixed >> uint64(32)) & mask
        while slots[slot]:
            first, differing = uint64(firsts[uint64(slots[slot] - 1)]), uint64(0)
            for word in range(width):
                differing |= uint64(words[row, word] ^ words[first, word])
            if not differing:
                break
            slot = (slot + uint64(1)) & mask
        if not slots[slot]:
            if size == len(firsts) - 1:
                return start + turn - known
            firsts[size] = row
            size += 1
            slots[slot] = size
        codes[row] = slots[slot] - 1
    return len(words)


def numbered(column: np.ndarray, max_distinct: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Each row's code and each code's first row, or None past about `max_distinct` values.

    The bytes of an object are its address, so equal objects may still get different codes.
    """
    raw = np.frombuffer(np.ascontiguousarray(column).data.toreadonly(), np.uint8)
    word = next(size for size in (8, 4, 1) if column.itemsize % size == 0)
    words = raw.view(f"u{word}").reshape(len(column), -1)
    codes, firsts = np.empty(len(column), np.int32), np.empty(0, np.int64)
    done, room = 0, 256
    while done < len(column):
        if len(firsts) > max_distinct:
            return None
        firsts = np.concatenate((firsts[:-1], np.full(room + 1 - len(firsts[:-1]), -1)))
        sparseness = 16 if room <= 4096 else 4  # a collision costs a mispredicted branch
        done = _number(words, codes, np.zeros(sparseness * room, np.int32), firsts, done)
        room *= 4
    return codes, firsts[firsts >= 0]
