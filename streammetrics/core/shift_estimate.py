"""Finding from a sample how coarse a histogram must become, which spares many steps on the way."""

from __future__ import annotations

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from ..formulas.bins import Floats
from ..formulas.jit import kernel, step
from . import layout as at
from .accumulate import score_keys
from .histogram import fitting_shift, rebuilt
from .layout import State


@step()
def _least_shift(state: State, scores: Floats) -> tuple[int, int]:
    """A shift that a state with these scores must reach (0 if they do not tell), and their bins.

    The scores are marked in a bitmap 8 times finer than the histogram, and its set bits stand in
    for the sorted rows from which `fit_to_budget` would find the shift.
    """
    keys, max_bins = score_keys(state, scores), state.view(np.int64)[at.MAX_BINS]
    low = high = keys[0]
    for i in range(len(keys)):
        low, high = min(low, keys[i]), max(high, keys[i])
    shift = 1
    while (high >> shift) - (low >> shift) >= 8 * max_bins:
        shift += 1
    first = low >> shift
    bitmap = np.zeros(((high >> shift) - first) // 64 + 1, np.int64)
    for key in keys:
        bit = uint64((key >> shift) - first)
        bitmap[bit >> uint64(6)] |= 1 << (bit & uint64(63))
    marked = 0
    for word in range(len(bitmap)):
        bits = bitmap[word]
        while bits:
            keys[marked] = (first + 64 * word + trailing_zeros(bits)) << shift
            marked, bits = marked + 1, bits & (bits - 1)
    return fitting_shift(keys[:marked], max_bins)


@kernel()
def with_estimated_shift(state: State, scores: Floats, weights: Floats) -> State:
    """An exact state that these events will overfill, coarsened at once. Weights may be empty."""
    ints = state.view(np.int64)
    max_bins = ints[at.MAX_BINS]
    if ints[at.SHIFT] or len(scores) <= max_bins:
        return state
    for weight in weights[: 4 * max_bins]:
        if not weight:  # its event will occupy no bin
            return state
    shift, bins = _least_shift(state, scores[: 4 * max_bins])
    if not shift:
        return state
    if not ints[at.SIZE] and ints[at.CAPACITY] >= bins:
        ints[at.SHIFT] = shift
        return state
    return rebuilt(state, max(max_bins, ints[at.SIZE]), ints[at.ROW_WIDTH], shift)
