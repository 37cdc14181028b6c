"""A state's counts, sums and rows in few bytes, and back. docs/format.md has the layout."""

from __future__ import annotations

import numpy as np
from numba import int64, uint64

from ..formulas.jit import bits_of, borrowed, float_from, kernel, step
from . import layout as at
from .checks import MAX_COUNT, MAX_MEAN_WEIGHT, is_rounding_error
from .histogram import blank_like, claim_row, fit_to_budget, is_occupied, views
from .keys import HALF, MAGNITUDE
from .layout import State

_FINITE = 0x7FF0000000000000  # the bits of infinity: every real score's key lies within them
_MAX_ROW_BYTES = 80
_MAX_HEAD_BYTES = 64 + 16 * at.SUM_COUNT


@step(forceinline=True)
def _put_varint(data: np.ndarray, end: int, number: int) -> int:
    rest = uint64(number)
    while rest > uint64(127):
        data[end] = rest & uint64(127) | uint64(128)
        rest >>= uint64(7)
        end += 1
    data[end] = rest
    return end + 1


@step(forceinline=True)
def _put_bytes(data: np.ndarray, end: int, bits: int, count: int) -> int:
    for byte in range(count):
        data[end + byte] = bits >> (8 * byte) & 255
    return end + count


# Past the end of the data these two read zeros, and go on counting: the caller checks the position.


@step(forceinline=True)
def _get_varint(data: np.ndarray, position: int) -> tuple[int, int]:
    number = 0
    for bit in range(0, 64, 7):
        byte = int64(data[uint64(position)]) if position < len(data) else 0
        number |= (byte & 127) << bit
        position += 1
        if byte < 128:
            break
    return number, position


@step(forceinline=True)
def _get_bytes(data: np.ndarray, position: int, count: int) -> tuple[int, int]:
    bits = 0
    if position + count <= len(data):
        for byte in range(count):
            bits |= int64(data[uint64(position + byte)]) << (8 * byte)
    return bits, position + count


@kernel(interpretable=True)
def pack(state: State) -> np.ndarray:
    """A fitted state's bytes, without its settings."""
    ints, order, _ = views(state)
    shift, is_weighted = ints[at.SHIFT], ints[at.ROW_WIDTH] == at.WEIGHTED_ROW
    data = np.empty(_MAX_HEAD_BYTES + _MAX_ROW_BYTES * ints[at.SIZE], np.uint8)
    rows = 0
    for position in range(ints[at.SIZE]):
        rows += is_occupied(state, int64(order[position]))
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
    return data[:end]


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
