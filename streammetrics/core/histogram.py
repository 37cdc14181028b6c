"""The score histogram's table: finding rows, growing, coarsening and merging.

A table may hold half as many rows again as its BUDGET, and is fitted when that room runs out or
when it is read. Fitting late gives the same bins as fitting at once, and takes far fewer passes.

A slice or a window has a BUDGET below its MAX_BINS, and exceeds it rather than crowd a bin. If a
crowd comes after it was coarsened, its shift is lowered again, and the old rows stay as wide as
they are. Only such a table depends on the order of its events.

A function that may need a larger array returns the state, which the caller must keep.
"""

from __future__ import annotations

import numpy as np
from numba import int64, uint32, uint64
from numba.cpython.unsafe.numbers import leading_zeros

from ..formulas.bins import Bins, Floats
from ..formulas.crowding import MAX_KEPT_SHARE, MAX_SHARE, MAX_SPIKE, NEARBY, is_crowded, separate
from ..formulas.jit import borrowed, kernel, step
from ..formulas.ranking import add_unrounded
from . import layout as at
from .keys import score_of
from .layout import Ints, State

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # spreads runs of neighbouring bins with few collisions
FEW_KEYS, MAX_BUCKET_BITS = 24, 13  # are sorted by insertion; so the buckets stay in cache


@step(forceinline=True)
def slot_of(key: int, shift: int, slot_bits: int) -> int:
    return (uint64(key >> (shift & 63)) * GOLDEN) >> uint64((64 - slot_bits) & 63)


@step(forceinline=True)
def offset_of(key: int, shift: int) -> int:
    return (key & ~(-1 << (shift & 63))) >> at.OFFSET_SHIFT


@step(forceinline=True)
def views(state: State) -> tuple[Ints, np.ndarray, np.ndarray]:
    """The state as integers, its order, and its index, all borrowed."""
    ints = borrowed(state).view(np.int64)
    words = borrowed(state).view(np.uint32)
    order = 2 * (at.HEADER + ints[at.CAPACITY] * ints[at.ROW_WIDTH])
    index = order + ints[at.CAPACITY]
    return ints, words[order:index], words[index:]


@step(forceinline=True)
def is_occupied(state: State, row: int) -> bool:
    """False once all of a row's events have been reverted."""
    return state[row + at.WEIGHT] + state[row + at.WEIGHT + 1] > 0.0


@step(forceinline=True)
def _is_wide(ints: Ints, row: int) -> bool:
    return (ints[row + at.LOW] ^ ints[row + at.HIGH]) >> ints[at.SHIFT] != 0


@step(forceinline=True)
def squares_field(ints: Ints) -> int:
    """Without weights, the squared weights are the counts."""
    return at.SQUARES if ints[at.ROW_WIDTH] == at.WEIGHTED_ROW else at.WEIGHT


@step(forceinline=True)
def find_slot(ints: Ints, index: np.ndarray, key: int) -> int:
    """The slot of the key's bin, or the empty slot where it belongs."""
    shift, slot_bits = ints[at.SHIFT], ints[at.SLOT_BITS]
    slot = slot_of(key, shift, slot_bits)
    while index[slot] and (ints[index[slot]] ^ key) >> shift:
        slot = (slot + uint64(1)) & uint64((1 << slot_bits) - 1)
    return slot


@step(forceinline=True)
def claim_row(ints: Ints, order: np.ndarray, index: np.ndarray, low: int, high: int) -> int:
    """The row for keys of one bin, widened to hold them. 0 if it is new and the table is full."""
    slot = find_slot(ints, index, low)
    row = int64(index[slot])
    if row:
        ints[row + at.LOW] = min(ints[row + at.LOW], low)
        ints[row + at.HIGH] = max(ints[row + at.HIGH], high)
    elif ints[at.SIZE] < ints[at.CAPACITY]:
        row = at.HEADER + ints[at.SIZE] * ints[at.ROW_WIDTH]
        ints[row + at.LOW], ints[row + at.HIGH] = low, high
        index[slot] = order[ints[at.SIZE]] = uint32(row)
        ints[at.SIZE] += 1
    return row


@step(forceinline=True)
def _slot_bits(capacity: int) -> int:
    slot_bits = 1
    while 1 << slot_bits < 2 * capacity:
        slot_bits += 1
    return slot_bits


@step(forceinline=True)
def words_for(capacity: int, row_width: int) -> int:
    return at.HEADER + capacity * row_width + (capacity + (1 << _slot_bits(capacity)) + 1) // 2


@kernel(interpretable=True)
def blank_like(state: State, capacity: int, row_width: int) -> State:
    """A table with no rows, under a copy of the state's header."""
    return laid_out(np.zeros(words_for(capacity, row_width)), state, capacity, row_width)


@step()
def laid_out(blank: State, state: State, capacity: int, row_width: int) -> State:
    """`blank_like`, in zeroed memory of the caller's."""
    slot_bits = _slot_bits(capacity)
    ints, source = blank.view(np.int64), state.view(np.int64)
    for word in range(at.HEADER):
        ints[word] = source[word]
    ints[at.LOW], ints[at.HIGH] = 1, 0
    ints[at.SIZE] = ints[at.SORTED] = 0
    ints[at.CAPACITY], ints[at.SLOT_BITS], ints[at.ROW_WIDTH] = capacity, slot_bits, row_width
    return blank


@step()
def _pour(target: State, source: State, start: int) -> int:
    """Add the source's rows to a table. Returns where room ran out."""
    ints, order, index = views(target)
    source_ints, source_order, _ = views(source)
    squares = squares_field(source_ints)
    for position in range(start, source_ints[at.SIZE]):
        old = int64(source_order[position])
        if not is_occupied(source, old):
            continue
        low = source_ints[old + at.LOW]
        row = claim_row(ints, order, index, low, source_ints[old + at.HIGH])
        if not row:
            return position
        moved = offset_of(low, ints[at.SHIFT]) - offset_of(low, source_ints[at.SHIFT])
        for label in range(2):
            weight = source[old + at.WEIGHT + label]
            target[row + at.WEIGHT + label] += weight
            target[row + at.OFFSETS + label] += source[old + at.OFFSETS + label] + weight * moved
            if ints[at.ROW_WIDTH] == at.WEIGHTED_ROW:
                target[row + at.SQUARES + label] += source[old + squares + label]
    return source_ints[at.SIZE]


@kernel(interpretable=True)
def rebuilt(state: State, capacity: int, row_width: int, shift: int) -> State:
    """The same events in a new table, which must have room for them."""
    old = state.view(np.int64)
    fresh = blank_like(state, capacity, row_width)
    ints = fresh.view(np.int64)
    ints[at.SHIFT] = shift
    _pour(fresh, state, int64(0))
    if old[at.SORTED] == old[at.SIZE]:
        ints[at.SORTED] = ints[at.SIZE]
    return fresh


@step()
def with_weights(state: State) -> State:
    ints = state.view(np.int64)
    if ints[at.ROW_WIDTH] == at.WEIGHTED_ROW:
        return state
    return rebuilt(state, ints[at.CAPACITY], int64(at.WEIGHTED_ROW), ints[at.SHIFT])


@step()
def _bucket_sort(keys: Ints, rows: Ints) -> None:
    """Sort distinct keys, and their rows with them.

    Keys are dealt into about twice as many buckets, by value. A bucket that is still long is dealt
    again, so that one pass of insertion can finish.
    """
    count = len(keys)
    scratch = np.empty(2 * count + min(4 * count, 1 << MAX_BUCKET_BITS) + 2, np.int64)
    old_keys, old_rows, ends = scratch[:count], scratch[count : 2 * count], scratch[2 * count :]
    spans, waiting = np.empty((count // FEW_KEYS + 1, 2), np.int64), int64(count > FEW_KEYS)
    spans[0, 0], spans[0, 1] = 0, count
    while waiting:
        waiting -= 1
        start, stop = uint64(spans[waiting, 0]), uint64(spans[waiting, 1])
        low = high = keys[start]
        for i in range(start, stop):
            old_keys[i], old_rows[i] = keys[i], rows[i]
            low, high = min(low, keys[i]), max(high, keys[i])
        bits = min(65 - int64(leading_zeros(stop - start)), MAX_BUCKET_BITS)
        shift = max(64 - int64(leading_zeros(high - low)) - bits, 0)
        first = low >> shift
        buckets = uint64((high >> shift) - first + 1)
        for bucket in range(buckets):
            ends[bucket] = 0
        for i in range(start, stop):
            ends[uint64((keys[i] >> shift) - first)] += 1
        end = int64(stop)
        for bucket in range(int64(buckets) - 1, -1, -1):
            size, ends[uint64(bucket)] = ends[uint64(bucket)], end
            if size > FEW_KEYS:
                spans[waiting, 0], spans[waiting, 1] = end - size, end
                waiting += 1
            end -= size
        for i in range(start, stop):
            bucket = uint64((old_keys[i] >> shift) - first)
            ends[bucket] -= 1
            to = uint64(ends[bucket])
            keys[to], rows[to] = old_keys[i], old_rows[i]
    for i in range(uint64(1), uint64(count)):
        key, row, to = keys[i], rows[i], uint64(i)
        while to and keys[to - uint64(1)] > key:
            keys[to], rows[to] = keys[to - uint64(1)], rows[to - uint64(1)]
            to -= uint64(1)
        keys[to], rows[to] = key, row


@step()
def _sort(state: State) -> None:
    """Sort the rows that are new since the last sort, and merge them into the order."""
    ints, order, _ = views(state)
    done, count = ints[at.SORTED], ints[at.SIZE] - ints[at.SORTED]
    if not count:
        return
    scratch = np.empty(2 * count, np.int64)
    keys, rows = scratch[:count], scratch[count:]
    for i in range(count):
        rows[i] = order[done + i]
        keys[i] = ints[uint64(rows[i])]
    _bucket_sort(keys, rows)
    for i in range(count - 1, -1, -1):
        while done and ints[order[done - 1]] > keys[i]:
            done -= 1
            order[done + i + 1] = order[done]
        order[done + i] = rows[i]
    ints[at.SORTED] = ints[at.SIZE]


@step(forceinline=True)
def _most_rows(ints: Ints, fitted_rows: int) -> int:
    bins = max(ints[at.BUDGET], fitted_rows)
    return bins + bins // 2


@step(forceinline=True)
def can_refine(ints: Ints) -> bool:
    """Whether it is coarser than MAX_BINS demands. One more shift at most halves the rows."""
    return ints[at.SHIFT] > 0 and 2 * ints[at.SIZE] <= ints[at.MAX_BINS]


@step(forceinline=True)
def _weight_at(state: State, key: int, label: int) -> float:
    ints, _, index = views(state)
    row = int64(index[find_slot(ints, index, key)])
    return state[row + at.WEIGHT + label] if row else 0.0


@step(forceinline=True)
def is_row_crowded(state: State, row: int, totals: tuple[float, float], max_share: float) -> bool:
    """`totals` are the weights of the two classes."""
    ints = borrowed(state).view(np.int64)
    low, reach = ints[row + at.LOW], NEARBY << ints[at.SHIFT]
    for label in range(2):
        weight, squares = state[row + at.WEIGHT + label], state[row + squares_field(ints) + label]
        total = totals[label]
        if (
            low < ints[row + at.HIGH]
            and is_crowded(weight, squares, 0.0, total, max_share)  # spares most look-ups
            and is_crowded(weight, squares, _weight_at(state, low - reach, label), total, max_share)
            and is_crowded(weight, squares, _weight_at(state, low + reach, label), total, max_share)
        ):
            return True
    return False


@step()
def has_crowd(state: State, max_share: float) -> bool:
    ints = state.view(np.int64)
    rows = range(at.HEADER, at.HEADER + ints[at.SIZE] * ints[at.ROW_WIDTH], ints[at.ROW_WIDTH])
    negatives = positives = 0.0
    for row in rows:
        negatives += state[row + at.WEIGHT]
        positives += state[row + at.WEIGHT + 1]
    for row in rows:
        is_heavy = state[row + at.WEIGHT] > MAX_SPIKE * negatives
        is_heavy |= state[row + at.WEIGHT + 1] > MAX_SPIKE * positives
        if is_heavy and is_row_crowded(borrowed(state), row, (negatives, positives), max_share):
            return True
    return False


@step()
def at_shift(state: State, shift: int) -> State:
    ints = state.view(np.int64)
    return rebuilt(state, ints[at.CAPACITY], ints[at.ROW_WIDTH], shift)


@step()
def fitting_shift(rising_keys: Ints, max_bins: int) -> tuple[int, int]:
    """The smallest shift at which the keys fit, and how many bins they then take."""
    # Two neighbours fall into one bin as soon as the shift passes their highest differing bit.
    joined_at = np.zeros(65, np.int64)
    for i in range(1, len(rising_keys)):
        joined_at[64 - leading_zeros(rising_keys[i] ^ rising_keys[i - 1])] += 1
    shift, bins = 0, len(rising_keys) - joined_at[0]
    while bins > max_bins:
        shift += 1
        bins -= joined_at[shift]
    return shift, bins


@step()
def _would_crowd(state: State, shift: int) -> bool:
    """Whether a bin would be crowded at this shift.

    The events since the shift was lowered are also judged alone. Or else a growing crowd would be
    blurred again and again, until it stood out from all that came before.
    """
    ints = state.view(np.int64)
    if has_crowd(rebuilt(state, ints[at.SIZE], ints[at.ROW_WIDTH], shift), MAX_SHARE):
        return True
    recent = state.copy()
    for row in range(at.HEADER, at.HEADER + ints[at.SIZE] * ints[at.ROW_WIDTH], ints[at.ROW_WIDTH]):
        if _is_wide(ints, row):
            recent[row + at.WEIGHT] = recent[row + at.WEIGHT + 1] = 0.0
    return has_crowd(rebuilt(recent, ints[at.SIZE], ints[at.ROW_WIDTH], shift), MAX_SHARE)


@step()
def _widest_uncrowded(state: State, finest: int, crowded: int) -> int:
    """By bisection, a shift below a crowded one that is not, or else `finest`."""
    shift = finest + 1  # a table that was fitted before seldom moves
    while finest + 1 < crowded:
        if _would_crowd(state, shift):
            crowded = shift
        else:
            finest = shift
        shift = (finest + crowded) // 2
    return finest


@kernel(interpretable=True)
def fit_to_budget(state: State) -> State:
    """Sorted, and at the smallest shift at which the occupied bins fit the BUDGET.

    If that crowds a bin, the shift is as much smaller as it takes, within MAX_BINS.
    """
    _sort(state)
    ints, order, _ = views(state)
    if ints[at.SIZE] <= ints[at.BUDGET]:
        return state
    keys, bins, is_refined = np.empty(ints[at.SIZE], np.int64), 0, False
    for position in range(ints[at.SIZE]):
        keys[bins] = ints[order[position]]
        bins += is_occupied(state, int64(order[position]))
        is_refined |= _is_wide(ints, int64(order[position]))
    shift = max(ints[at.SHIFT], fitting_shift(keys[:bins], ints[at.BUDGET])[0])
    capacity = min(ints[at.CAPACITY], _most_rows(ints, 0))
    fitted = rebuilt(state, capacity, ints[at.ROW_WIDTH], shift)
    if ints[at.BUDGET] == ints[at.MAX_BINS]:
        return fitted
    if not (_would_crowd(state, shift) if is_refined else has_crowd(fitted, MAX_SHARE)):
        return fitted
    finest = max(ints[at.SHIFT], fitting_shift(keys[:bins], ints[at.MAX_BINS])[0])
    shift, rows = _widest_uncrowded(state, finest, shift), 1
    for i in range(1, bins):
        rows += (keys[i] ^ keys[i - 1]) >> shift != 0
    capacity = _most_rows(ints, rows)
    if shift == ints[at.SHIFT] and rows == ints[at.SIZE] and ints[at.CAPACITY] <= capacity:
        return state
    return rebuilt(state, capacity, ints[at.ROW_WIDTH], shift)


@step()
def with_room(state: State, to_come: int) -> State:
    """A full table, grown or fitted to take at least one of the `to_come` rows."""
    ints = state.view(np.int64)
    size = ints[at.SIZE]
    if size >= _most_rows(ints, 0):
        state = fit_to_budget(state)
        ints = state.view(np.int64)
        if ints[at.SIZE] < ints[at.CAPACITY]:
            return state
    # Many small states live side by side, so their growth follows what is known to be coming.
    least = size // 4 + 4 if size < 1024 else size * (1 if size < 2048 else 3)
    capacity = size + max(min(to_come, 3 * size + 4096), least)
    most = _most_rows(ints, size if size >= _most_rows(ints, 0) else 0)
    return rebuilt(state, min(capacity, most), ints[at.ROW_WIDTH], ints[at.SHIFT])


@step(forceinline=True)
def two_sum(before: float, error: float, value: float) -> tuple[float, float]:
    """A sum and its rounding error after an addition, so that long sums do not drift."""
    total, error = add_unrounded(before, error, value)
    return total + error, error - ((total + error) - total)


@step(forceinline=True)
def add_to_sum(state: State, field: int, value: float) -> None:
    carry = field + at.SUM_COUNT
    state[field], state[carry] = two_sum(state[field], state[carry], value)


@step()
def _has_heavy_bin(state: State, shift: int) -> bool:
    """A quick test that spares most merges a rebuild. Bins that share a slot only look heavier."""
    ints = borrowed(state).view(np.int64)
    weights, squares, total = np.zeros(256), np.zeros(256), 0.0
    for row in range(at.HEADER, at.HEADER + ints[at.SIZE] * ints[at.ROW_WIDTH], ints[at.ROW_WIDTH]):
        slot = uint64(ints[row + at.LOW] >> shift) & uint64(255)
        for label in range(2):
            weights[slot] += state[row + at.WEIGHT + label]
            squares[slot] += state[row + squares_field(ints) + label]
            total += state[row + at.WEIGHT + label]
    found = False
    for slot in range(256):
        found |= is_crowded(weights[slot], squares[slot], 0.0, total, MAX_KEPT_SHARE)
    return found


@step()
def _shared_shift(state: State, other: State) -> int:
    """The coarser table's shift, unless that would blur a crowd for which there is room."""
    is_coarser = state.view(np.int64)[at.SHIFT] > other.view(np.int64)[at.SHIFT]
    coarse, fine = (state, other) if is_coarser else (other, state)
    shift, finer = coarse.view(np.int64)[at.SHIFT], fine.view(np.int64)[at.SHIFT]
    if shift == finer or not (can_refine(coarse.view(np.int64)) and fine.view(np.int64)[at.SIZE]):
        return shift
    if _has_heavy_bin(fine, shift) and has_crowd(at_shift(fine, shift), MAX_KEPT_SHARE):
        return finer
    return finer if has_crowd(coarse, MAX_KEPT_SHARE) else shift


@kernel(interpretable=True)
def merged(state: State, other: State) -> State:
    """`state` with the events of `other`, a different array, added in place if there is room."""
    ints, theirs = state.view(np.int64), other.view(np.int64)
    shift = _shared_shift(state, other)
    for field in (at.MAX_BINS, at.BUDGET):
        ints[field] = min(ints[field], theirs[field])
    for field in range(at.NEGATIVE_COUNT, at.SKIPPED + 1):
        ints[field] += theirs[field]
    for field in range(at.SUMS, at.SUMS + at.SUM_COUNT):
        add_to_sum(state, field, other[field])
        add_to_sum(state, field, other[field + at.SUM_COUNT])
    row_width = max(ints[at.ROW_WIDTH], theirs[at.ROW_WIDTH])
    ours = (ints[at.MAX_BINS], row_width, shift)
    if not ints[at.SIZE] and ours == (theirs[at.MAX_BINS], theirs[at.ROW_WIDTH], theirs[at.SHIFT]):
        twin = other.copy()  # far quicker than hashing each row
        for word in range(at.SCORE_TYPE, at.HEADER):
            twin.view(np.int64)[word] = ints[word]
        return twin
    if row_width != ints[at.ROW_WIDTH] or shift != ints[at.SHIFT]:
        state = rebuilt(state, ints[at.CAPACITY], row_width, shift)
    done = _pour(state, other, int64(0))
    if done == theirs[at.SIZE]:
        return state
    # Rows come by rising score, so fitting must wait for the last: the crowd may be there.
    ints = state.view(np.int64)
    size, to_come = ints[at.SIZE], theirs[at.SIZE] - done
    state = rebuilt(state, size + max(to_come, size // 4), row_width, shift)
    _pour(state, other, done)
    ints = state.view(np.int64)
    most = _most_rows(ints, int64(0))
    if ints[at.SIZE] > most:
        return fit_to_budget(state)
    return state if ints[at.CAPACITY] <= most else rebuilt(state, most, row_width, shift)


@kernel()
def scaled(state: State, factor: float) -> State:
    """Every weight multiplied by `factor`."""
    state = with_weights(state)
    ints, order, _ = views(state)
    for position in range(ints[at.SIZE]):
        row = int64(order[position])
        for field in range(at.WEIGHT, at.WEIGHTED_ROW):
            state[row + field] *= factor if field < at.SQUARES else factor * factor
    for field in range(at.SUMS, at.SUMS + at.SUM_COUNT):
        by = factor if field < at.CONFUSION_SQUARES else factor * factor
        state[field] *= by
        state[field + at.SUM_COUNT] *= by
    return state


@step(forceinline=True)
def place_of(state: State, ints: Ints, row: int, label: int) -> float:
    """Where the mean score of a row's class lies from its lowest score, 0, to its highest, 1."""
    low, weight = ints[row + at.LOW], state[row + at.WEIGHT + label]
    unit = float(1 << at.OFFSET_SHIFT)
    start = (low & ~(-1 << ints[at.SHIFT])) / unit - 0.5
    width = (ints[row + at.HIGH] - low) / unit
    place = (state[row + at.OFFSETS + label] - start * weight) / (width * weight)
    # A bin only a few units wide says nothing about where its scores lie.
    return min(max(place, 0.0), 1.0) if (width >= 4.0) & (weight > 0.0) else 0.5


def read_bins(state: State) -> Bins:
    """The bins of a fitted state."""
    columns, overlaps = _read_rows(state)
    return separate(Bins(*columns)) if overlaps else Bins(*columns)


@kernel(interpretable=True, pure=True)
def _read_rows(state: State) -> tuple[Floats, bool]:
    """The columns of `Bins`, and whether any bin reaches over the next."""
    ints, order, _ = views(state)
    size = 0
    for position in range(ints[at.SIZE]):
        size += is_occupied(state, int64(order[position]))
    columns = np.empty((8, size))
    is_probability = ints[at.SCORE_TYPE] == at.PROBABILITY
    squares, out, overlaps = squares_field(ints), 0, False
    for position in range(ints[at.SIZE]):
        row = int64(order[position])
        if not is_occupied(state, row):
            continue
        low, high = ints[row + at.LOW], ints[row + at.HIGH]
        columns[0, out] = score_of(low, is_probability)
        columns[1, out] = score_of(high, is_probability)
        for label in range(2):
            columns[2 + label, out] = state[row + at.WEIGHT + label]
            columns[4 + label, out] = place_of(state, ints, row, label)
            columns[6 + label, out] = state[row + squares + label]
        overlaps |= out > 0 and columns[1, out - 1] >= columns[0, out]
        out += 1
    return columns, overlaps
