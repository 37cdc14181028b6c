"""Kernels that check JSON events and cut the wanted values out of them, as text.

A library's parser stops at a batch's first bad event and wants one type for a field, or else it
makes a Python object of every value. These do neither, and do not hold the GIL.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from streammetrics.formulas.jit import borrowed, kernel, stack, step
from streammetrics.io.events.decoder import MAX_EVENT_BYTES

MAX_DEPTH = 64

VALID, EMPTY, TOO_LONG, TOO_DEEP, NOT_OBJECT, NOT_JSON, TRAILING, BAD_CELL, NOT_UTF8 = range(9)
NESTED = -1  # in place of a position, for a valid event whose wanted values need a closer look

_QUOTE, _BACKSLASH, _COMMA, _COLON, _DOT, _MINUS, _PLUS, _ZERO = b'"\\,:.-+0'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST, _CLOSE_LIST = b"{}[]"
_E, _U, _N, _NEWLINE = b"eun\n"
_LIST_16, _BYTES_8 = 0xDC, 0xC4  # MessagePack's tags, each followed by the tags of wider lengths
_LOWER = 0x20  # the bit that makes an ASCII letter small
_END = -1  # what is read past an event's end

# Python writes the last three for floats, and files that hold them are read too.
_WORDS = np.frombuffer(b"null true false NaN Infinity -Infinity ", np.uint8)
_MARKS = np.isin(np.arange(256), list(b"{}[],"))
_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')

# States of the automaton that reads a field's dotted name, and its column for "which field".
_NO_FIELD, _TOP, _IN_LIST, _FIELD = 0, 1, -1, 256
_ABOVE_FIELD = -2  # in that column: not a field, but some field's name goes on from here


def name_automaton(names: Sequence[str]) -> NDArray[np.int32]:
    """A table from state and byte to state, which ends at a name's index.

    Entering an object counts as reading a dot, so `a.b` finds both a nested and a dotted key.
    """
    encoded = [name.encode() for name in names]
    table = np.zeros((2 + sum(map(len, encoded)), _FIELD + 1), np.int32)
    table[:, _FIELD] = -1
    last = _TOP
    for index, name in enumerate(encoded):
        state = _TOP
        for byte in name:
            if table[state, byte] == _NO_FIELD:
                table[state, byte] = last = last + 1
            state = table[state, byte]
        table[state, _FIELD] = index
    table[(table[:, _DOT] != _NO_FIELD) & (table[:, _FIELD] < 0), _FIELD] = _ABOVE_FIELD
    return table


@step(forceinline=True)
def _byte(data: Any, at: int, end: int) -> Any:
    # An unsigned index spares the test for counting from the end.
    return np.int64(data[np.uint64(at)]) if at < end else _END


@step(forceinline=True)
def _after_space(data: Any, at: int, end: int) -> int:
    while True:
        byte = _byte(data, at, end)
        if byte > 32 or not (byte == 32 or byte == 10 or byte == 13 or byte == 9):
            return at
        at += 1


@step()
def _hex(data: Any, at: int, end: int) -> int:
    """The value of four hexadecimal digits, or -1."""
    value = 0
    for i in range(at, at + 4):
        byte = _byte(data, i, end)
        if 48 <= byte <= 57:
            value = 16 * value + byte - 48
        elif 97 <= byte | _LOWER <= 102:
            value = 16 * value + (byte | _LOWER) - 87
        else:
            return -1
    return value


# Each `_after_...` takes where a token starts. It gives where it ends, or `~position` of a fault.


@step(forceinline=True)
def _after_string(data: Any, at: int, end: int) -> int:
    while True:
        at += 1
        byte = _byte(data, at, end)
        if byte == _QUOTE:
            return at + 1
        if byte < 32:
            return ~at
        if byte == _BACKSLASH:
            at += 1
            byte = _byte(data, at, end)
            if byte == _U and _hex(data, at + 1, end) >= 0:
                at += 4
            elif byte == _END or not _UNESCAPED[byte]:
                return ~at


@step(forceinline=True)
def _after_digits(data: Any, at: int, end: int) -> int:
    start = at
    while np.uint64(_byte(data, at, end) - _ZERO) < np.uint64(10):
        at += 1
    return at if at > start else ~at


@step(forceinline=True)
def _after_number(data: Any, at: int, end: int) -> int:
    at += _byte(data, at, end) == _MINUS
    at = at + 1 if _byte(data, at, end) == _ZERO else _after_digits(data, at, end)
    if at >= 0 and _byte(data, at, end) == _DOT:
        at = _after_digits(data, at + 1, end)
    if at >= 0 and _byte(data, at, end) | _LOWER == _E:
        sign = _byte(data, at + 1, end)
        at = _after_digits(data, at + 1 + ((sign == _PLUS) | (sign == _MINUS)), end)
    return at


@step()
def _after_word(data: Any, at: int, end: int) -> int:
    length, alike = 0, True
    for letter in _WORDS:
        if letter != 32:
            alike &= letter == _byte(data, at + length, end)
            length += 1
        elif alike:
            return at + length
        else:
            length, alike = 0, True
    return ~at


@step()
def _unescape(data: Any, at: int, end: int, out: Any, size: int) -> tuple[int, int]:
    """Append the UTF-8 of the escape at `at`. Gives the position after it, and the new size."""
    if data[at + 1] != _U:
        out[size] = _UNESCAPED[data[at + 1]]
        return at + 2, size + 1
    code = _hex(data, at + 2, end)
    at += 6
    if 0xD800 <= code < 0xDC00 and _byte(data, at, end) == _BACKSLASH and data[at + 1] == _U:
        low = _hex(data, at + 2, end)
        if 0xDC00 <= low < 0xE000:
            code = 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00
            at += 6
    if 0xD800 <= code < 0xE000:  # half of a pair stands for no character
        code = 0xFFFD
    following = np.int64(code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    out[size] = code >> 6 * following | (0xF80 >> following if following else 0)
    for i in range(1, following + 1):
        out[size + i] = 0x80 | (code >> 6 * (following - i)) & 0x3F
    return at, size + following + 1


@step(forceinline=True)
def _read_name(data: Any, at: int, end: int, names: Any, state: int, character: Any) -> int:
    while at < end and state != _NO_FIELD:
        byte = _byte(data, at, end)
        if byte == _BACKSLASH:
            at, size = _unescape(data, at, end, character, np.int64(0))
            for i in range(size):
                state = names[state, character[i]]
        else:
            state = names[np.uint64(state), np.uint64(byte)]
            at += 1
    return state


@step(forceinline=True)
def _scan_event(data: Any, at: int, end: int, names: Any, spans: Any) -> tuple[int, int]:
    """Note each wanted value's span. Gives the fault and its position, or `NESTED`."""
    above = numba.carray(stack(MAX_DEPTH, np.int64), MAX_DEPTH)
    character = numba.carray(stack(4, np.uint8), 4)
    if end - at > MAX_EVENT_BYTES:
        return TOO_LONG, at
    if _byte(data, at, end) == 0xEF and at + 2 < end and data[at + 1] == 0xBB:
        at += 3 * (data[at + 2] == 0xBF)  # a byte order mark
    at = _after_space(data, at, end)
    if _byte(data, at, end) != _OPEN_OBJECT:
        return EMPTY if at == end else NOT_OBJECT, at
    at += 1
    depth, inside, just_opened = 1, _TOP, True
    above[0] = 0  # the detail of a valid event: the loop has no register to spare for it
    while True:
        at = _after_space(data, at, end)
        byte = _byte(data, at, end)
        if byte == (_CLOSE_LIST if inside == _IN_LIST else _CLOSE_OBJECT):
            at += 1
            depth -= 1
            if depth == 0:
                at = _after_space(data, at, end)
                return (VALID, above[0]) if at == end else (TRAILING, at)
            inside, just_opened = above[depth], False
            continue
        if not just_opened:
            if byte != _COMMA:
                return NOT_JSON, at
            at = _after_space(data, at + 1, end)

        name = _NO_FIELD
        if inside != _IN_LIST:
            after = _after_string(data, at, end) if _byte(data, at, end) == _QUOTE else ~at
            if after < 0:
                return NOT_JSON, ~after
            name = _read_name(data, at + 1, after - 1, names, inside, character)
            at = _after_space(data, after, end)
            if _byte(data, at, end) != _COLON:
                return NOT_JSON, at
            at = _after_space(data, at + 1, end)
        field = names[np.uint64(name), _FIELD]

        byte = _byte(data, at, end)
        just_opened = (byte == _OPEN_OBJECT) | (byte == _OPEN_LIST)
        if just_opened:
            if field >= 0 or (field == _ABOVE_FIELD and byte == _OPEN_LIST):
                above[0] = NESTED
            if depth == MAX_DEPTH:
                return TOO_DEEP, at
            above[depth] = inside
            inside = _IN_LIST if byte == _OPEN_LIST else names[name, _DOT]
            depth += 1
            at += 1
            continue
        after = _after_string(data, at, end) if byte == _QUOTE else _after_number(data, at, end)
        if after < 0 and byte != _QUOTE:
            after = _after_word(data, at, end)
        if after < 0:
            return NOT_JSON, ~after
        if field >= 0:
            quoted = byte == _QUOTE
            spans[np.uint64(field), 0] = 0 if byte == _N else at + quoted
            spans[np.uint64(field), 1] = 0 if byte == _N else after - quoted
        elif field == _ABOVE_FIELD and byte == _QUOTE:
            above[0] = NESTED
        at = after


@kernel()
def scan(
    data: Any, starts: Any, ends: Any, names: Any, spans: Any, faults: Any, details: Any
) -> int:
    """Check each event that has no fault yet, and give how many are valid.

    `spans[row, field]` becomes where a valid event's value starts and ends, or zeros for none.
    """
    data, names, spans = borrowed(data), borrowed(names), borrowed(spans)
    rows = 0
    for event in range(len(starts)):
        if faults[event] == VALID:
            found = spans[rows]
            for field in range(len(found)):
                found[field, 0] = found[field, 1] = 0
            fault, detail = _scan_event(data, starts[event], ends[event], names, found)
            faults[event], details[event] = fault, detail
            rows += fault == VALID
    return rows


@kernel()
def gather(data: Any, spans: Any, field: int) -> tuple[Any, Any, Any]:
    """One field's values as Arrow's three buffers for text: validity, offsets and characters."""
    rows, room = len(spans), 0
    for row in range(rows):
        room += spans[row, field, 1] - spans[row, field, 0]
    validity = np.empty((rows + 7) // 8, np.uint8)
    offsets, characters = np.empty(rows + 1, np.int32), np.empty(room, np.uint8)
    data, out = borrowed(data), borrowed(characters)
    offsets[0] = 0
    size: Any = 0
    bits: Any = 0
    for row in range(rows):
        at, end = np.int64(spans[row, field, 0]), np.int64(spans[row, field, 1])
        bits = (bits if row & 7 else 0) | (end > 0) << (row & 7)
        validity[row >> 3] = bits
        while at < end:
            byte = data[np.uint64(at)]
            if byte == _BACKSLASH:
                at, size = _unescape(data, at, end, out, np.int64(size))
            else:
                out[np.uint64(size)] = byte
                at += 1
                size += 1
        offsets[row + 1] = size
    return validity, offsets, characters


@kernel()
def array_marks(data: Any, marks: Any) -> int:
    """Note where an array's brackets and its own commas stand. Gives how many, or 0 if it is open.

    Only quotes and brackets are followed: `scan` judges what lies between the marks. It stops
    early if `marks` is full.
    """
    end = len(data)
    count = depth = at = 0
    while at < end:
        byte = data[np.uint64(at)]
        if byte == _QUOTE:
            at += 1
            while at < end and data[np.uint64(at)] != _QUOTE:
                if data[np.uint64(at)] == _BACKSLASH:
                    at += 1
                at += 1
        elif _MARKS[byte]:
            opens, closes = byte | _LOWER == _OPEN_OBJECT, byte | _LOWER == _CLOSE_OBJECT
            depth += opens
            if depth == 1:
                marks[count] = at
                count += 1
                if closes or count == len(marks):
                    return count
            depth -= closes
        at += 1
    return 0


@kernel()
def item_spans(data: Any, starts: Any, ends: Any) -> None:
    """Note where each item lies in a MessagePack list of bytes, and blank out what is between."""
    at: Any = 1 if data[0] < _LIST_16 else 3 if data[0] == _LIST_16 else 5
    data[:at] = _NEWLINE
    for item in range(len(starts)):
        width = np.int64(data[at]) - _BYTES_8
        if not 0 <= width <= 2:
            raise TypeError("An event must be bytes.")
        start, length = at + 1 + (1 << width), 0
        data[at] = _NEWLINE
        for i in range(at + 1, start):
            length = length << 8 | data[i]
            data[i] = _NEWLINE
        starts[item] = start
        ends[item] = at = start + length
