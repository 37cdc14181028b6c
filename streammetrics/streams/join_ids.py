"""Ids as 128-bit fingerprints, and the compiled table that finds a row by one.

A fingerprint is SipHash-2-4 (Aumasson and Bernstein) of the id's text, under a secret that each
join draws at random. Among a billion ids held at once, the chance that any two are confused is
below 1e-20, and nobody without the secret can choose ids that collide or that crowd the table.
"""

from __future__ import annotations

import uuid
from itertools import accumulate
from typing import Any

import numpy as np
from numba import int64, uint32, uint64
from numpy.typing import NDArray

from ..core.checks import first
from ..core.columns import as_arrow, as_column, is_missing, scalar
from ..core.errors import InputError
from ..core.layout import Ints
from ..core.threads import in_parallel, parts_for
from ..formulas.jit import borrowed, kernel, prefetch, step

Prints = NDArray[np.uint64]  # two words a row
AHEAD = 16  # how many ids before its turn a slot is asked for, so that cache misses overlap
FEW_IDS = 48  # Python spells this many as fast as Arrow starts
_REMEDY = "An id is text, bytes, a whole number or a UUID."


@step(forceinline=True)
def _rotated(word: int, bits: int) -> int:
    return (word << uint64(bits)) | (word >> uint64(64 - bits))


@step(forceinline=True)
def _two_rounds(a: int, b: int, c: int, d: int) -> tuple[int, int, int, int]:
    for _ in range(2):
        a, c = a + b, c + d
        b, d = _rotated(b, 13) ^ a, _rotated(d, 16) ^ c
        a, c = _rotated(a, 32) + d, c + b
        b, d = _rotated(b, 17) ^ c, _rotated(d, 21) ^ a
        c = _rotated(c, 32)
    return a, b, c, d


@kernel()
def siphash(text: np.ndarray, ends: Ints, secret: Prints, prints: Prints) -> None:
    """Fingerprint each `text[ends[i] : ends[i + 1]]`."""
    text = borrowed(text)
    for i in range(len(prints)):
        a, b = secret[0] ^ uint64(0x736F6D6570736575), secret[1] ^ uint64(0x646F72616E646F83)
        c, d = secret[0] ^ uint64(0x6C7967656E657261), secret[1] ^ uint64(0x7465646279746573)
        length = ends[i + 1] - ends[i]
        for start in range(ends[i], ends[i + 1] + 1, 8):
            word = uint64(0)
            if start + 8 <= ends[i + 1]:
                for byte in range(8):  # compiles to one load
                    word |= uint64(text[uint64(start + byte)]) << uint64(8 * byte)
            else:
                word = uint64(length) << uint64(56)
                for byte in range(length & 7):
                    word |= uint64(text[uint64(start + byte)]) << uint64(8 * byte)
            a, b, c, d = _two_rounds(a, b, c, d ^ word)
            a ^= word
        c ^= uint64(0xEE)
        for half in range(2):
            a, b, c, d = _two_rounds(a, b, c, d)
            a, b, c, d = _two_rounds(a, b, c, d)
            prints[i, half] = a ^ b ^ c ^ d
            b ^= uint64(0xDD)


def _spelling(value: Any, position: int | None = None) -> bytes:
    """7, 7.0 and "7" are one id, since two feeds often give the same id different types."""
    value = value if type(value) is str or type(value) is int else scalar(value)
    if isinstance(value, float) and value.is_integer():
        if abs(value) >= 2**53:
            problem = "a float that may have lost digits"
            raise InputError("id", value, problem, position, "Read ids as text or integers.")
        value = int(value)
    if isinstance(value, str | int | uuid.UUID) and not isinstance(value, bool):
        value = str(value).encode(errors="surrogatepass")
    if not (isinstance(value, bytes) and value):
        problem = (
            "a missing value" if isinstance(value, bytes) or is_missing(value) else "not an id"
        )
        raise InputError("id", value or None, problem, position, _REMEDY)
    return value


def plain_id(value: Any) -> str:
    """The text of an id that is sure to be valid, or else ""."""
    kind = type(value)
    is_plain = kind is str or kind is uuid.UUID or (kind is int and abs(value) < 2**128)
    return str(value) if is_plain else ""


def _as_binary(ids: Any) -> Any:
    import pyarrow as pa

    array = as_arrow(ids)
    if array is None:
        ids = ids if isinstance(ids, list) else as_column(ids, "id")
        try:
            is_text = len(ids) and type(ids[0]) is str  # Arrow would read them all to tell
            array = pa.array(ids, pa.large_string() if is_text else None)
        except (pa.ArrowException, OverflowError, UnicodeError):  # mixed types, or huge integers
            array = pa.nulls(len(ids))
        if isinstance(array, pa.ChunkedArray):  # more than 2 GB of text
            array = array.cast(pa.large_binary()).combine_chunks()
    else:
        ids = array
    if pa.types.is_dictionary(array.type):
        names = array.dictionary  # Arrow cannot take from the views that Polars hands over
        names = names.cast(pa.large_binary()) if "view" in str(names.type) else names
        array = names.take(array.indices)
    if pa.types.is_integer(array.type):
        array = array.cast(pa.large_string())
    if str(array.type).removeprefix("large_").startswith(("string", "binary")) and (
        not array.null_count
    ):
        return array.cast(pa.large_binary())
    spelt = [_spelling(value, position) for position, value in enumerate(ids)]
    return pa.array(spelt, pa.large_binary())


def _spelt(ids: Any) -> tuple[np.ndarray, Ints]:
    """The ids' bytes end to end, and the edges between them."""
    if type(ids) is list and len(ids) <= FEW_IDS:
        spellings = [*map(_spelling, ids, range(len(ids)))]
        edges = np.array([0, *accumulate(map(len, spellings))], np.int64)
        return np.frombuffer(b"".join(spellings), np.uint8), edges
    if not len(array := _as_binary(ids)):
        return _spelt([])
    _, edges, text = array.buffers()
    edges = np.frombuffer(edges, np.int64, len(array) + 1, 8 * array.offset)
    if (position := first(edges[1:] == edges[:-1])) is not None:
        _spelling("", position)
    return np.frombuffer(text, np.uint8), edges


def fingerprints(ids: Any, secret: Prints) -> Prints:
    text, ends = _spelt(ids)
    prints = np.empty((len(ends) - 1, 2), np.uint64)
    text.flags.writeable = ends.flags.writeable = False  # one signature, wherever they came from
    in_parallel(
        lambda part: siphash(text, ends[part.start : part.stop + 1], secret, prints[part]),
        parts_for(len(prints), cost=8),
    )
    return prints


# The table is open-addressed. A slot is 0, or a row plus one under `row_mask`; its spare high bits
# hold part of the fingerprint, so that a probe seldom reads a row that is not the one it wants.


@step(forceinline=True)
def _home(slots: np.ndarray, word: int) -> int:
    return ((word >> uint64(32)) * uint64(len(slots))) >> uint64(32)


@step(forceinline=True)
def _probe(
    slots: np.ndarray, row_mask: int, held: Prints, prints: Prints, i: int
) -> tuple[int, int]:
    """The slot for `prints[i]`, and the row that it names or -1."""
    if i + AHEAD < len(prints):
        prefetch(slots, _home(slots, prints[i + AHEAD, 0]))
    low, high = prints[i, 0], prints[i, 1]
    slot, tag = _home(slots, low), uint32(low) & ~row_mask
    while slots[slot]:
        if slots[slot] & ~row_mask == tag:
            row = int64(slots[slot] & row_mask) - 1
            if held[row, 0] == low and held[row, 1] == high:
                return slot, row
        slot = slot + uint64(1) if slot + uint64(1) < uint64(len(slots)) else uint64(0)
    return slot, -1


@kernel()
def find_rows(
    slots: np.ndarray, row_mask: int, held: Prints, stage: np.ndarray, prints: Prints, repeats: bool
) -> Ints:
    """The newest row of each fingerprint, or -1.

    A row at stage 0 is gone, but with `repeats` it is still the way to the id's earlier rows.
    """
    slots, held, prints = borrowed(slots), borrowed(held), borrowed(prints)
    rows = np.empty(len(prints), np.int64)
    for i in range(len(prints)):
        _, row = _probe(slots, row_mask, held, prints, i)
        rows[i] = row if row >= 0 and (repeats or stage[row] != 0) else -1
    return rows


@kernel()
def enter_rows(
    slots: np.ndarray,
    row_mask: int,
    held: Prints,
    stage: np.ndarray,
    size: int,
    prints: Prints,
    repeats: bool,
) -> Ints:
    """Give the fingerprints rows from `size` on, and return the row that each had, or -1.

    Without `repeats`, one that has a row gets no other. The caller has set the new rows' stages.
    """
    slots, held, prints = borrowed(slots), borrowed(held), borrowed(prints)
    earlier = np.empty(len(prints), np.int64)
    for i in range(len(prints)):
        slot, row = _probe(slots, row_mask, held, prints, i)
        earlier[i] = row if row >= 0 and (repeats or stage[row] != 0) else -1
        if repeats or earlier[i] < 0:
            held[size, 0], held[size, 1] = prints[i, 0], prints[i, 1]
            size += 1
            slots[slot] = (uint32(prints[i, 0]) & ~row_mask) | size
    return earlier


class IdSet:
    """Fingerprints that are never forgotten. The caller keeps to about `max_size` of them."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self.expected = 0  # the size that it is likely to reach, which spares growing in steps
        self._allocate(0)

    def _allocate(self, capacity: int) -> None:
        self._held, self._size = np.empty((capacity, 2), np.uint64), 0
        self._slots = np.zeros(capacity * 4 // 3 + 1, np.uint32)
        self._stage, self._row_mask = np.empty(capacity, np.uint8), (1 << capacity.bit_length()) - 1

    def add(self, prints: Prints) -> np.ndarray:
        """True for each that is new."""
        if (needed := self._size + len(prints)) > len(self._held):
            # Room is not resident until it is used, so long strides cost little but slots.
            old = self._held[: self._size]
            wanted = 4 * needed if needed > self.expected else self.expected * 5 // 4
            self._allocate(max(min(wanted, self._max_size), needed))
            for start in range(0, len(old), 1 << 20):
                self.add(old[start : start + (1 << 20)])
        self._stage[self._size : needed] = 1
        index = self._slots, self._row_mask, self._held, self._stage
        is_new = enter_rows(*index, self._size, prints, False) < 0
        self._size += int(np.count_nonzero(is_new))
        return is_new
