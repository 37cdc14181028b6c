"""Finding from a sample how coarse a histogram must become, which spares many steps on the way."""

from __future__ import annotations

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from ..formulas.bins import Floats
from ..formulas.jit import kernel, step
from . import layout as at
from .histogram import rebuilt
from .keys import key_of_probability, key_of_real
from .layout import State


@step()
def _least_shift(state: State, scores: Floats) -> tuple[int, int]:
    """A shift that a state with these scores must reach (0 if they do not tell), and their bins.

    The scores are marked in a bitmap 8 times finer than the histogram, and its set bits stand in
    for the sorted rows from which `fitted` would find the shift.
    """
    ints = state.view(np.int64)
    keys = np.empty(len(scores), np.int64)
    low, high = (1 << 63) - 1, -(1 << 63)
    is_probability, max_bins = ints[at.SCORE_TYPE] == at.PROBABILITY, ints[at.MAX_BINS]
    for i in range(len(keys)):
        keys[i] = key_of_probability(scores[i]) if is_probability else key_of_real(scores[i])
        low, high = min(low, keys[i]), max(high, keys[i])
    shift = 1
    while (high >> shift) - (low >> shift) >= 8 * max_bins:
        shift += 1
    first = low >> shift
    bitmap = np.zeros(((high >> shift) - first) // 64 + 1, np.int64)
    for key in keys:
        bit = uint64((key >> shift) - first)
        bitmap[bit >> uint64(6)] |= 1 << (bit & uint64(63))
    joined_at = np.zeros(130, np.int64)
    bins, previous = 0, first
    for word in range(len(bitmap)):
        bits = bitmap[word]
        while bits:
            current = first + 64 * word + trailing_zeros(bits)
            joined_at[shift + 64 - leading_zeros(current ^ previous)] += 1
            bins, previous, bits = bins + 1, current, bits & (bits - 1)
    if bins <= max_bins:
        return 0, 0
    while bins > max_bins:
        shift += 1
        bins -= joined_at[shift]
    return shift, bins


@kernel()
def prepared(state: State, scores: Floats, weights: Floats) -> State:
    """An exact state that these events will overfill, coarsened at once. Weights may be empty."""
    ints = state.view(np.int64)
    max_bins = ints[at.MAX_BINS]
    if ints[at.SHIFT] or len(scores) <= max_bins or state[at.SAMPLING_RATE] != 1.0:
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
