"""A hash table from ids to row numbers, in temporary files, so that it takes no memory of its own.

It is only a guide. It never lacks a row, but may name rows that were rolled back or dropped, or
that have another id, so what it finds must be checked against the store.
"""

from __future__ import annotations

import math
import mmap
import tempfile
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from numba import int64, uint64

from ..core.layout import Ints
from ..formulas.jit import borrowed, kernel, prefetch, step
from ..streams.join_ids import AHEAD, Prints
from .store import as_store_error

ROW_BITS = 32  # of a row's number that are kept. The rest of a slot is a tag: part of the id.
BLOCK_BITS = 9  # of a row's number that give its place in its block
WHOLE_BLOCK = (1 << BLOCK_BITS) - 1  # as a place: the id is in several rows of the block
_BLOCKS = 1 << ROW_BITS - BLOCK_BITS  # that a slot tells apart
_SHARDS = 16  # each is rewritten alone, so that growing holds nothing up
_MIN_LOAD, _NEW_LOAD, _MAX_LOAD = 0.35, 0.66, 0.82
_GROWTH, _STRIDE = 1.5, 3
_MIN_SLOTS = 1 << 13  # a sparse table soon tells that an id is not in it, as most are not
_MAX_MEMORY_SLOTS = 1 << 18  # a shard with more is in a file
_MAX_SHRUNK_SLOTS = 1 << 23  # in one step


@step(forceinline=True)
def _home(slots: np.ndarray, word: int) -> int:
    """It rises with the tag, so that a rewrite reads and writes in order."""
    return ((word >> uint64(ROW_BITS)) * uint64(len(slots))) >> uint64(ROW_BITS)


@step(forceinline=True)
def _next(slots: np.ndarray, slot: int) -> int:
    return slot + uint64(1) if slot + uint64(1) < uint64(len(slots)) else uint64(0)


@kernel()
def _enter(slots: np.ndarray, entries: np.ndarray) -> int:
    """Returns how many slots were filled. A repeated id takes one a block, to keep probes short."""
    slots, filled = borrowed(slots), 0
    for i in range(len(entries)):
        if i + AHEAD < len(entries):
            prefetch(slots, _home(slots, entries[i + AHEAD]))
        entry, slot = entries[i], _home(slots, entries[i])
        while slots[slot] and (slots[slot] ^ entry) >> uint64(BLOCK_BITS):
            slot = _next(slots, slot)
        filled += slots[slot] == 0
        slots[slot] = entry if slots[slot] in (uint64(0), entry) else entry | uint64(WHOLE_BLOCK)
    return filled


@kernel()
def _match(slots: np.ndarray, tags: np.ndarray, found: Ints) -> int:
    """Count the slots that have each tag, and list as many as fit: its position, and their row."""
    slots, found, count = borrowed(slots), borrowed(found), 0
    for i in range(len(tags)):
        if i + AHEAD < len(tags):
            prefetch(slots, _home(slots, tags[i + AHEAD]))
        slot = _home(slots, tags[i])
        while slots[slot]:
            row = uint64(slots[slot] ^ tags[i])
            if row >> uint64(ROW_BITS) == 0:
                if count < len(found):
                    found[count, 0], found[count, 1] = i, int64(row)
                count += 1
            slot = _next(slots, slot)
    return count


@kernel()
def _gather(slots: np.ndarray, is_live: np.ndarray, first: int, entries: np.ndarray) -> int:
    """Copy and count the entries of live blocks, from `first` on. `entries` has one to spare."""
    count = 0
    for entry in slots:
        entries[count] = entry
        block = (int64(entry >> uint64(BLOCK_BITS)) - first) & (_BLOCKS - 1)
        count += (entry != 0) & is_live[min(block, len(is_live) - 1)]
    return count


@kernel()
def _sort_by_shard(ids: Prints) -> tuple[Ints, np.ndarray, Ints]:
    """The ids' positions and tags, and where each shard's end. No tag is 0, as an empty slot is."""
    ends = np.zeros(_SHARDS + 1, np.int64)
    for word in ids[:, 0]:
        ends[word % uint64(_SHARDS) + uint64(1)] += 1
    ends, positions, tags = ends.cumsum(), np.empty(len(ids), np.int64), np.empty_like(ids[:, 0])
    for i, word in enumerate(ids[:, 0]):
        place = uint64(ends[word % uint64(_SHARDS)])
        ends[word % uint64(_SHARDS)] += 1
        positions[place] = i
        tags[place] = max(word >> uint64(ROW_BITS), uint64(1)) << uint64(ROW_BITS)
    return positions, tags, ends[:-1]


def _split(ids: Prints) -> Iterator[tuple[int, Ints, np.ndarray]]:
    """Each shard that has some of the ids, with their positions and tags."""
    positions, tags, ends = _sort_by_shard(np.ascontiguousarray(ids))
    for shard, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end:
            yield shard, positions[start:end], tags[start:end]


class IdIndex:
    """`live_blocks` lists the blocks that are in the store, or that a rollback could bring back."""

    def __init__(self, folder: Path, live_blocks: Callable[[], Ints], rows: int) -> None:
        """It starts with room for so many rows."""
        self._folder, self._live_blocks = folder, live_blocks
        none = np.empty(0, np.uint64)
        self._slots, self._filled = [none] * _SHARDS, [0] * _SHARDS
        for shard in range(_SHARDS):
            self._build(shard, none, rows // _SHARDS)

    @property
    def file_bytes(self) -> int:
        return sum(slots.nbytes for slots in self._slots if len(slots) > _MAX_MEMORY_SLOTS)

    def add(self, ids: Prints, rows: Ints) -> None:
        for shard, positions, tags in _split(ids):
            if self._filled[shard] + len(tags) > _MAX_LOAD * len(self._slots[shard]):
                self._rewrite(shard, len(tags))
            entries = tags | rows[positions].astype(np.uint32)
            self._filled[shard] += _enter(self._slots[shard], entries)

    def find(self, ids: Prints) -> tuple[Ints, Ints]:
        """For each row that may have one of the ids: the id's position, and its ROW_BITS."""
        parts = [np.empty((0, 2), np.int64)]
        for shard, positions, tags in _split(ids):
            found = np.empty((len(tags) + 16, 2), np.int64)
            while (count := _match(self._slots[shard], tags, found)) > len(found):
                found = np.empty((count, 2), np.int64)
            if count:
                found[:count, 0] = positions[found[:count, 0]]
                parts.append(found[:count])
        positions, rows = np.concatenate(parts).T
        return positions, rows

    def shrink(self, rows: int) -> None:
        """Give back some space, if there is far more than so many rows need."""
        left = _MAX_SHRUNK_SLOTS
        for shard, slots in enumerate(self._slots):
            if left > 0 and len(slots) > max(rows / _SHARDS / _MIN_LOAD, _MAX_MEMORY_SLOTS):
                self._rewrite(shard, 0)
                left -= len(slots)

    def _rewrite(self, shard: int, to_come: int) -> None:
        blocks = self._live_blocks()
        first = int(blocks[0]) if len(blocks) else 0
        is_live = np.append(np.bincount((blocks - first) % _BLOCKS) > 0, False)
        entries = np.empty(self._filled[shard] + 1, np.uint64)
        count = _gather(self._slots[shard], is_live, first, entries)
        self._build(shard, entries[:count], to_come)

    def _build(self, shard: int, entries: np.ndarray, to_come: int) -> None:
        # Each shard has sizes of its own, so that they do not all fill up at once.
        wanted, phase = max((len(entries) + to_come) / _NEW_LOAD, _MIN_SLOTS), shard / _SHARDS
        size = math.ceil(_GROWTH ** (math.ceil(math.log(wanted, _GROWTH) - phase) + phase))
        if len(entries) and to_come:  # a small shard grows in strides, since a rewrite costs more
            size = max(size, min(_STRIDE * size, _MAX_MEMORY_SLOTS))
        slots = np.zeros(size, np.uint64)
        filled = _enter(slots, entries)
        if size > _MAX_MEMORY_SLOTS:
            # Written out first, since a full disk would kill a process that filled a hole.
            with as_store_error(), tempfile.TemporaryFile(dir=self._folder) as file:
                file.write(slots.data)
                file.flush()
                slots = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint64)
        self._slots[shard], self._filled[shard] = slots, filled
