"""A direct-mapped cache in front of the histogram, for long batches without weights.

The table costs two scattered memory reads an event. Here neighbouring bins are neighbours in
memory, so the busy ones share a few hundred kilobytes, and an event is one read and one addition.
An entry is the lowest key, the span of keys, and a tally for each label; a tally packs the count
of events above the sum of their offsets.
"""

from __future__ import annotations

import numpy as np
from numba import carray, int64, uint64

from ..formulas.jit import kernel, prefetch, stack, step
from . import layout as at
from .histogram import claim_row, offset_of, views, with_room
from .layout import BLOCK, Ints, State

ENTRIES, ENTRY_WORDS = 1 << 15, 4
LOW, SPAN, TALLY = 0, 1, 2
COUNT_SHIFT = 41
# Within these two limits, neither half of a tally overflows between drains.
MAX_EVENTS, MAX_SHIFT = 1 << 21, 52
SHIFT, HELD = -2, -1  # the cache's last words
# Until a bin has had some dozens of events, whether the next one widens it cannot be predicted.
YOUNG = 1 << 19
NO_CACHE = np.empty(0, np.int64)


def new_cache(shift: int) -> Ints:
    """An empty cache for bins of this shift."""
    if not 0 < shift <= MAX_SHIFT:
        return NO_CACHE
    words = ENTRIES * ENTRY_WORDS + 2
    space = np.zeros(words + ENTRY_WORDS, np.int64)
    cache = space[-space.ctypes.data // 8 % ENTRY_WORDS :][:words]  # no entry spans two cache lines
    cache[SHIFT] = shift
    return cache


@step()
def hold(
    cache: Ints, labels: np.ndarray, keys: Ints, y_true: np.ndarray, y_score: np.ndarray
) -> int:
    """Tally a block. Events whose entry another bin has taken move to its start; says how many.

    This loop leaves main memory idle, so it also fetches what follows `y_true` and `y_score`.
    """
    shift, is_young = cache[SHIFT] & 63, cache[HELD] < YOUNG
    cache[HELD] += len(keys)
    tallies = carray(stack(BLOCK, np.uint64), len(keys))
    increments = carray(stack(BLOCK, np.int64), len(keys))
    for i in range(len(keys)):  # the arithmetic, in a loop that vectorises
        # Negative scores take the other half, or a logit and its opposite would collide.
        slot = (keys[i] >> shift) ^ ((keys[i] >> 63) & (ENTRIES // 2))
        tallies[i] = (slot & (ENTRIES - 1)) * ENTRY_WORDS + TALLY + labels[i]
        increments[i] = (1 << COUNT_SHIFT) + offset_of(keys[i], shift)
    left = uint64(0)
    for i in range(len(keys)):
        key, tally = keys[i], tallies[i]
        entry = tally & uint64(-ENTRY_WORDS)
        if not i & 7:  # once for each cache line
            prefetch(y_true, BLOCK + i)
            prefetch(y_score, BLOCK + i)
        low, span = cache[entry], cache[entry + uint64(SPAN)]
        if is_young or uint64(key - low) >= uint64(span):
            if not span:
                low = key
            elif (low ^ key) >> shift:
                labels[left], keys[left] = labels[i], key
                left += uint64(1)
                continue
            cache[entry] = min(low, key)
            cache[entry + uint64(SPAN)] = max(low + span, key + 1) - min(low, key)
        cache[tally] += increments[i]
    return int64(left)


@step()
def _move(state: State, cache: Ints, start: int) -> int:
    """Move tallies to the table. Returns the entry at which room ran out, or ENTRIES."""
    ints, order, index = views(state)
    for slot in range(start, ENTRIES):
        entry = slot * ENTRY_WORDS
        if not cache[entry + TALLY] | cache[entry + TALLY + 1]:
            continue
        low = cache[entry + LOW]
        row = claim_row(ints, order, index, low, low + cache[entry + SPAN] - 1)
        if not row:
            return slot
        moved = offset_of(low, ints[at.SHIFT]) - offset_of(low, cache[SHIFT])
        for label in range(2):
            count = cache[entry + TALLY + label] >> COUNT_SHIFT
            offsets = cache[entry + TALLY + label] - (count << COUNT_SHIFT)
            state[row + at.WEIGHT + label] += count
            state[row + at.OFFSETS + label] += offsets + count * moved
            cache[entry + TALLY + label] = 0
    return ENTRIES


@kernel()
def flush_cache(state: State, cache: Ints) -> State:
    """An unweighted `state` with the cache's events. The cache keeps its ranges, so stays warm."""
    done = _move(state, cache, int64(0))
    while done < ENTRIES:
        state = with_room(state, ENTRIES - done)
        done = _move(state, cache, done)
    return state
