"""The AUC of an unweighted state, kept up event by event for those who read it that often.

A cache holds the weight below each bin as of its start, and the bins of the events since. An
event's pairs with other bins are then one search and one short scan, and only its own bin is
worked out again. No sum is rounded, so the result is that of a full pass, bit for bit.
"""

from __future__ import annotations

import math

import numpy as np
from numba import carray, int64

from ..formulas.bins import Floats
from ..formulas.jit import borrowed, kernel, stack, step
from ..formulas.ranking import add_unrounded, pairs_inside
from . import layout as at
from .accumulate import compute_keys
from .histogram import find_slot, place_of, views
from .layout import State

# A cache's lines. BINS and BELOW go by rising score, TIED and LIKELY by the state's rows.
# Add the label to reach a positive's BELOW.
BINS, BELOW, TIED, LIKELY, HEAD, LINES = 0, 1, 3, 4, 5, 6
# The HEAD line. It ends with four lists of the bins of recent events, whose lengths are at SINCE:
# for each label, those that came and those that went.
KNOWN, ALL_LIKELY, ERROR, ROWS, SINCE, RECENT = 0, 1, 2, 3, 4, 8
MAX_RECENT = 1024
MAX_PAIRS = 2.0**51  # float64 counts halves exactly to twice this
STALE = -1.0


@step(forceinline=True)
def _recount(state: State, cache: Floats, row: int) -> None:
    """Replace what the pairs inside one bin add to the sums."""
    ints = state.view(np.int64)
    tied, _, likely = pairs_inside(
        ints[row + at.LOW] == ints[row + at.HIGH],
        state[row + at.WEIGHT] * state[row + at.WEIGHT + 1],
        place_of(state, ints, row, 1) - place_of(state, ints, row, 0),
    )
    place = (row - at.HEADER) // ints[at.ROW_WIDTH]
    total, error = add_unrounded(cache[HEAD, ALL_LIKELY], cache[HEAD, ERROR], -cache[LIKELY, place])
    cache[HEAD, ALL_LIKELY], cache[HEAD, ERROR] = add_unrounded(total, error, likely)
    cache[HEAD, KNOWN] += tied - cache[TIED, place]
    cache[TIED, place], cache[LIKELY, place] = tied, likely


@step(forceinline=True)
def _auc(state: State, cache: Floats) -> float:
    pairs = (state[at.TN] + state[at.FP]) * (state[at.FN] + state[at.TP])
    if pairs > MAX_PAIRS:
        return STALE
    in_order = cache[HEAD, KNOWN] + (cache[HEAD, ALL_LIKELY] + cache[HEAD, ERROR])
    return min(in_order / pairs, 1.0) if pairs else math.nan


@kernel(interpretable=True)
def build_cache(state: State) -> tuple[Floats, float]:
    """The cache of a fitted state, and its AUC or STALE."""
    ints, order, _ = views(state)
    owner = np.zeros((LINES, ints[at.CAPACITY] + 8 * RECENT))
    state, cache = borrowed(state), borrowed(owner)
    whole = cache.view(np.int64)
    whole[HEAD, ROWS] = ints[at.SIZE]
    for position in range(ints[at.SIZE]):
        row = int64(order[position])
        whole[BINS, position] = ints[row + at.LOW] >> ints[at.SHIFT]
        if whole[BINS, position] != ints[row + at.HIGH] >> ints[at.SHIFT]:
            return owner, STALE  # rows may overlap
        for label in range(2):
            below = cache[BELOW + label, position]
            cache[BELOW + label, position + 1] = below + state[row + at.WEIGHT + label]
        cache[HEAD, KNOWN] += state[row + at.WEIGHT + 1] * cache[BELOW, position]
        if state[row + at.WEIGHT] * state[row + at.WEIGHT + 1]:
            _recount(state, cache, row)
    return owner, _auc(state, cache)


@kernel(interpretable=True, nogil=False)
def update_auc(state: State, cache: Floats, label: int, score: float, is_revert: int) -> float:
    """The AUC once the state has taken this event in place, or given it back; or else STALE."""
    state, cache = borrowed(state), borrowed(cache)
    (ints, _, index), whole = views(state), cache.view(np.int64)
    room, other, own_list = (
        min((cache.shape[1] - RECENT) // 4, MAX_RECENT),
        1 - label,
        2 * label + is_revert,
    )
    if ints[at.SIZE] > ints[at.BUDGET] or whole[HEAD, SINCE + own_list] == room:
        return STALE
    scores, keys = carray(stack(1, np.float64), 1), carray(stack(1, np.int64), 1)
    scores[0] = score
    compute_keys(state, scores, scores, keys)
    # A positive is in order with the negatives below it, a negative with all but the positives
    # up to its own bin.
    own = keys[0] >> ints[at.SHIFT]
    edge, low, high = own + other, 0, whole[HEAD, ROWS]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if whole[BINS, middle] < edge else (low, middle)
    below = cache[BELOW + other, low]
    for gone in range(2):
        recent, lately = whole[HEAD][RECENT + (2 * other + gone) * room :], 0
        for i in range(whole[HEAD, SINCE + 2 * other + gone]):
            lately += recent[i] < edge
        below += -lately if gone else lately
    in_order = below if label else state[at.FN] + state[at.TP] - below
    cache[HEAD, KNOWN] += -in_order if is_revert else in_order
    whole[HEAD, RECENT + own_list * room + whole[HEAD, SINCE + own_list]] = own
    whole[HEAD, SINCE + own_list] += 1
    _recount(state, cache, int64(index[find_slot(ints, index, keys[0])]))
    return _auc(state, cache)
