"""A state's counts, sums and rows in few bytes, and back. docs/format.md has the layout."""

from __future__ import annotations

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from ..formulas.jit import bits_of, borrowed, float_from, kernel, step
from . import layout as at
from .checks import MAX_COUNT, MAX_MEAN_WEIGHT, is_rounding_error
from .histogram import blank_like, claim_row, fit_to_budget, is_occupied, views
from .keys import HALF, MAGNITUDE
from .layout import State

_FINITE = 0x7FF0000000000000  # the bits of infinity: every real score's key lies within them
_MAX_ROW_BYTES = 80
_MAX_HEAD_BYTES = 72 + 20 * at.SUM_COUNT  # with room to write a whole word for the last number
_MORE = ~0x7F7F7F7F7F7F7F7F  # the top bit of each byte, which says that a varint goes on
# Three steps part 56 bits into groups of 7: each moves up the groups that its mask leaves out.
_GROUPS = (0x000000000FFFFFFF, 4), (0x00003FFF00003FFF, 2), (0x007F007F007F007F, 1)


@step(forceinline=True)
def _put_bytes(data: np.ndarray, end: int, bits: int, count: int) -> int:
    """Writes all eight bytes, which compile to one store. The next write covers the spare ones."""
    for byte in range(8):
        data[uint64(end) + uint64(byte)] = bits >> (8 * byte) & 255
    return end + count


@step(forceinline=True)
def _spread(bits: int) -> int:
    for mask, by in _GROUPS:
        bits = bits & mask | (bits & ~mask) << by
    return bits


@step(forceinline=True)
def _put_varint(data: np.ndarray, end: int, number: int) -> int:
    """A word at a time, since a loop over bytes would often mispredict its end."""
    if number >> 56:
        end = _put_bytes(data, end, _spread(number & ~(-1 << 56)) | _MORE, 8)
        number = number >> 56 & 255
    if number < 128:
        data[uint64(end)] = number
        return end + 1
    more = int64(uint64(63 - leading_zeros(number)) // uint64(7))
    return _put_bytes(data, end, _spread(number) | _MORE & ~(-1 << 8 * more), more + 1)


# Past the end of the data these read zeros, and go on counting: the caller checks the position.


@step(forceinline=True)
def _get_word(data: np.ndarray, position: int) -> int:
    bits = int64(0)
    if position + 8 <= len(data):  # one load
        for byte in range(8):
            bits |= int64(data[uint64(position) + uint64(byte)]) << (8 * byte)
    else:
        for byte in range(len(data) - position):
            bits |= int64(data[uint64(position + byte)]) << (8 * byte)
    return bits


@step(forceinline=True)
def _get_varint(data: np.ndarray, position: int) -> tuple[int, int]:
    word = _get_word(data, position)
    if not word & 128:
        return word & 127, position + 1
    stops = ~word & _MORE
    number = word & (stops ^ (stops - 1)) & ~_MORE
    for mask, by in _GROUPS[::-1]:
        number = number & mask | (number & ~mask) >> by
    if stops:
        return number, position + 1 + (int64(trailing_zeros(stops)) >> 3)
    top = _get_word(data, position + 8)
    tenth = top >> 7 & 1  # whether there is one: its only bit is the number's highest
    return number | (top & 127) << 56 | (top >> 8 & tenth) << 63, position + 9 + tenth


@step(forceinline=True)
def _get_bytes(data: np.ndarray, position: int, count: int) -> tuple[int, int]:
    return _get_word(data, position) & ~(-256 << 8 * (count - 1)), position + count


@kernel(interpretable=True)
def pack(state: State) -> np.ndarray:
    """A fitted state's bytes, without its settings."""
    data = np.empty(most_bytes(state), np.uint8)
    return data[: pack_into(data, state)]


@step(forceinline=True)
def most_bytes(state: State) -> int:
    return _MAX_HEAD_BYTES + _MAX_ROW_BYTES * borrowed(state).view(np.int64)[at.SIZE]


@step()
def pack_into(data: np.ndarray, state: State) -> int:
    """`pack`, into memory that has `most_bytes`. Returns how many it took."""
    data, state = borrowed(data), borrowed(state)
    ints, order, _ = views(state)
    shift, is_weighted = ints[at.SHIFT], ints[at.ROW_WIDTH] == at.WEIGHTED_ROW
    rows, width = 0, ints[at.ROW_WIDTH]
    for row in range(at.HEADER, at.HEADER + ints[at.SIZE] * width, width):  # and fill the cache
        rows += is_occupied(state, row)
    end = int64(0)
    for number in (shift, int64(is_weighted), rows):
        end = _put_varint(data, end, number)
    for field in range(at.NEGATIVE_COUNT, at.SKIPPED + 1):
        end = _put_varint(data, end, ints[field])
    # Small states are mostly whole numbers and zeros, whose low bytes are empty: reversed, they
    # make short varints.
    for field in range(at.SUMS, at.SUMS + 2 * at.SUM_COUNT):
        end = _put_varint(data, end, _reversed_bytes(ints[field]))
    previous, within_bin = 0, ~(-1 << shift)
    top_bytes = np.zeros(6, np.int64)
    for position in range(ints[at.SIZE]):
        row = int64(order[position])
        if not is_occupied(state, row):
            continue
        low, high = ints[row + at.LOW], ints[row + at.HIGH]
        end = _put_varint(data, end, (low >> shift) - previous)
        previous = low >> shift
        # Both distances shrink as a bin fills, which pays for its longer counts.
        end = _put_varint(data, end, low & within_bin)
        from_end = (low | within_bin) - high  # negative for a row that reaches past its bin
        end = _put_varint(data, end, 0 if high == low else from_end + (from_end >= 0))
        if not is_weighted:
            for field in range(at.WEIGHT, at.PLAIN_ROW):
                end = _put_varint(data, end, int64(state[row + field]))
            continue
        flags_at, flags, end = end, 0, end + 1
        for field in range(6):
            if state[row + at.WEIGHT + field % 2] > 0.0:
                # Refining a table subtracts from its offsets, which can round to just below zero.
                bits = bits_of(max(0.0, state[row + at.WEIGHT + field]))
                is_new_top = int64(bits >> 56 != top_bytes[field])
                flags |= 64 << field % 2 | is_new_top << field
                top_bytes[field] = bits >> 56
                end = _put_bytes(data, end, bits, 7 + is_new_top)
        data[flags_at] = flags
    return end


@step(forceinline=True)
def _reversed_bytes(bits: int) -> int:
    flipped = 0
    for byte in range(8):
        flipped = flipped << 8 | (bits >> (8 * byte)) & 255
    return flipped


@kernel(interpretable=True)
def unpack(template: State, data: np.ndarray) -> tuple[State, bool]:
    """The state in `data` under the template's settings, and whether the data were valid."""
    data = borrowed(data)  # or every number read counts a reference, which takes most of the time
    shift, position = _get_varint(data, int64(0))
    is_weighted, position = _get_varint(data, position)
    rows, position = _get_varint(data, position)
    if not (0 <= shift < 64 and 0 <= rows <= min(len(data), template.view(np.int64)[at.MAX_BINS])):
        return template, False
    state = blank_like(template, rows, int64(at.WEIGHTED_ROW if is_weighted else at.PLAIN_ROW))
    ints, order, index = views(state)
    ints[at.SHIFT] = shift
    valid = True
    for field in range(at.NEGATIVE_COUNT, at.SKIPPED + 1):
        ints[field], position = _get_varint(data, position)
        valid &= 0 <= ints[field] < MAX_COUNT
    for field in range(at.SUMS, at.SUMS + 2 * at.SUM_COUNT):
        flipped, position = _get_varint(data, position)
        ints[field] = _reversed_bytes(flipped)
    is_probability = ints[at.SCORE_TYPE] == at.PROBABILITY
    above, highest = (-1, 2 * HALF) if is_probability else (~_FINITE, _FINITE - 1)
    current, within_bin = 0, ~(-1 << shift)
    top_bytes = np.zeros(6, np.int64)
    for done in range(rows):
        gap, position = _get_varint(data, position)
        from_start, position = _get_varint(data, position)
        from_end, position = _get_varint(data, position)
        current += gap
        low = current << shift | from_start & within_bin
        high = (low | within_bin) - (from_end - (from_end > 0)) if from_end else low
        if not above < low <= high <= highest:
            return template, False
        above = low | within_bin
        row = claim_row(ints, order, index, low, high)
        ints[at.SORTED] = done + 1
        if not is_weighted:
            for field in range(at.WEIGHT, at.PLAIN_ROW):
                number, position = _get_varint(data, position)
                state[row + field] = number & MAGNITUDE
            continue
        flags, position = _get_bytes(data, position, int64(1))
        for field in range(6):
            if flags & 64 << field % 2:
                bits, position = _get_bytes(data, position, 7 + (flags >> field & 1))
                if flags >> field & 1:
                    top_bytes[field] = bits >> 56
                bits |= top_bytes[field] << 56
                state[row + at.WEIGHT + field] = float_from(bits)
                valid &= 0 <= bits < _FINITE
    return state, valid and position == len(data) and _adds_up(state)


@step()
def _adds_up(state: State) -> bool:
    """Whether events could have left these sums. Each bound also holds for a sum of states."""
    ints, order, _ = views(state)
    count = float(ints[at.NEGATIVE_COUNT] + ints[at.POSITIVE_COUNT])
    most, in_cells, in_bins, valid = count * MAX_MEAN_WEIGHT, 0.0, 0.0, True
    for field in range(at.SUMS, at.SUMS + at.SUM_COUNT):
        size, error = abs(state[field]), state[field + at.SUM_COUNT]
        valid &= field == at.LOSS or (
            is_rounding_error(error, size) and 1e-12 * size <= most * most
        )
    for field in range(at.TN, at.TP + 1):
        valid &= state[field] >= 0.0
        in_cells += state[field]
    for row in order[: ints[at.SIZE]]:
        in_bins += state[row + at.WEIGHT] + state[row + at.WEIGHT + 1]
    if ints[at.ROW_WIDTH] == at.WEIGHTED_ROW:
        return valid and in_cells <= most and in_bins <= most
    return valid and abs(in_cells - count) + abs(in_bins - count) <= 1e-9 * count


def packed(state: State) -> bytes:
    return pack(fit_to_budget(state)).tobytes()


def unpacked(template: State, data: bytes) -> State:
    state, valid = unpack(template, np.frombuffer(data, np.uint8))
    if not valid:
        raise ValueError("its histogram is malformed")
    return state
