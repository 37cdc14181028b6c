"""Finding from a sample how coarse a histogram must become, which spares many steps on the way."""

from __future__ import annotations

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from ..formulas.bins import Floats
from ..formulas.crowding import MAX_SHARE, NEARBY, is_crowded
from ..formulas.jit import kernel, step
from . import layout as at
from .accumulate import score_keys
from .histogram import fitting_shift, has_crowd, rebuilt
from .layout import Ints, State


@step()
def _least_shift(keys: Ints, max_bins: int) -> tuple[int, int]:
    """A shift at which these keys just fit (0 if they do not tell), and their bins.

    The keys are marked in a bitmap 8 times finer than the histogram, and its set bits stand in
    for the sorted rows from which `fit_to_budget` would find the shift.
    """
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
        bitmap[bit >> uint64(6)] |= 1 << int64(bit & uint64(63))
    rising, marked = np.empty(len(keys), np.int64), 0
    for word in range(len(bitmap)):
        bits = bitmap[word]
        while bits:
            rising[marked] = (first + 64 * word + trailing_zeros(bits)) << shift
            marked, bits = marked + 1, bits & (bits - 1)
    return fitting_shift(rising[:marked], max_bins)


@step()
def _is_sample_crowded(keys: Ints, shift: int) -> bool:
    """`shift` is from `_least_shift`, so the keys span few bins."""
    low = high = keys[0]
    for i in range(len(keys)):
        low, high = min(low, keys[i]), max(high, keys[i])
    first = (low >> shift) - NEARBY
    counts = np.zeros((high >> shift) - first + NEARBY + 1, np.int32)
    for key in keys:
        counts[uint64((key >> shift) - first)] += 1
    found = False
    for place in range(len(counts) - 2 * NEARBY):
        count = float(counts[place + NEARBY])
        nearby = float(max(counts[place], counts[place + 2 * NEARBY]))
        found |= is_crowded(count, count, nearby, float(len(keys)), MAX_SHARE)
    return found


@kernel(interpretable=True)
def with_estimated_shift(state: State, scores: Floats, weights: Floats) -> State:
    """An exact state that these events will overfill, coarsened at once. Weights may be empty."""
    ints = state.view(np.int64)
    max_bins, has_spare = ints[at.BUDGET], ints[at.BUDGET] < ints[at.MAX_BINS]
    if ints[at.SHIFT] or len(scores) <= max_bins:
        return state
    for weight in weights[: 4 * max_bins]:
        if not weight:  # its event will occupy no bin
            return state
    keys = score_keys(state, scores[: 4 * max_bins])
    shift, bins = _least_shift(keys, max_bins)
    if not shift or (has_spare and _is_sample_crowded(keys, shift)):
        return state
    if not ints[at.SIZE] and ints[at.CAPACITY] >= bins:
        ints[at.SHIFT] = shift
        return state
    coarse = rebuilt(state, max(max_bins, ints[at.SIZE]), ints[at.ROW_WIDTH], shift)
    return state if has_spare and has_crowd(coarse, MAX_SHARE) else coarse
