"""Kernels over a list of kernel states, so that a slice costs no Python object and no Python call.

Python must not index such a list or take its length: Numba would compile that in every process.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import int64
from numba.typed import List

from ..core import layout as at
from ..core.accumulate import accumulate
from ..core.histogram import fit_to_budget, laid_out, merged, scaled, words_for
from ..core.layout import Ints, State
from ..core.packing import pack, unpack
from ..core.shift_estimate import with_estimated_shift
from ..formulas.bins import Floats
from ..formulas.jit import borrowed, kernel, step

States = Any
MAX_FIRST_ROWS = 2048


@kernel()
def new_states(first: State) -> States:
    states = List()
    states.append(first.copy())
    return states


@kernel()
def grow(states: States, blank: State, size: int) -> None:
    while len(states) < size:
        states.append(blank.copy())


@step(forceinline=True)
def _first_table(state: State, events: int, meaning: int) -> tuple[int, int]:
    """The capacity and the row width for a state's first events."""
    ints = borrowed(state).view(np.int64)
    row_width = at.WEIGHTED_ROW if meaning == at.SAMPLED else ints[at.ROW_WIDTH]
    return min(events, ints[at.MAX_BINS], MAX_FIRST_ROWS), row_width


@kernel()
def first_table_edges(states: States, cells: Ints, edges: Ints, meaning: int) -> Ints:
    """Where each run's table would lie in one block of memory, for the cells that have none."""
    words = np.zeros(len(edges), np.int64)
    for run in range(len(cells)):
        words[run + 1], state = words[run], states[cells[run]]
        if not state.view(np.int64)[at.CAPACITY]:
            capacity, row_width = _first_table(state, edges[run + 1] - edges[run], meaning)
            words[run + 1] += words_for(capacity, row_width)
    return words


@kernel()
def accumulate_runs(
    states: States,
    cells: Ints,
    edges: Ints,
    block: Floats,
    labels: np.ndarray,
    scores: Floats,
    weights: Floats,
    meaning: int,
) -> None:
    """Add the events between each two edges to a cell. Threads may share `states`, not cells.

    `block` is zeroed memory for the cells' first tables, or else empty.
    """
    used = 0
    for run in range(len(cells)):
        rows, state = slice(edges[run], edges[run + 1]), states[cells[run]]
        own = borrowed(scores)[rows]
        if len(block) and not state.view(np.int64)[at.CAPACITY]:
            capacity, row_width = _first_table(state, len(own), meaning)
            start, used = used, used + words_for(capacity, row_width)
            state = laid_out(block[start:used], state, capacity, row_width)
        own_weights = borrowed(weights)[rows]
        state = with_estimated_shift(state, own, own_weights)
        states[cells[run]] = accumulate(state, borrowed(labels)[rows], own, own_weights, meaning)


@kernel()
def skip(states: States, cells: Ints) -> None:
    for cell in cells:
        states[cell].view(np.int64)[at.SKIPPED] += 1


@kernel()
def merge_into(states: States, targets: Ints, others: States) -> None:
    for cell in range(len(targets)):
        states[targets[cell]] = merged(states[targets[cell]], others[cell])


@kernel()
def copies(states: States) -> States:
    twins = new_states(states[0])
    for cell in range(1, len(states)):
        twins.append(states[cell].copy())
    return twins


@kernel()
def fitted_copy(states: States, cell: int) -> State:
    states[cell] = fit_to_budget(states[cell])
    return states[cell].copy()


@kernel()
def limit(states: States, max_bins: int) -> None:
    for cell in range(len(states)):
        ints = states[cell].view(np.int64)
        ints[at.MAX_BINS] = min(ints[at.MAX_BINS], max_bins)
        if ints[at.SIZE] > max_bins:
            states[cell] = fit_to_budget(states[cell])


@kernel()
def scale(states: States, factor: float) -> None:
    for cell in range(len(states)):
        states[cell] = scaled(states[cell], factor)


@kernel()
def sizes(states: States) -> Ints:
    """Each cell's count of events, and its bytes."""
    found = np.empty((2, len(states)), np.int64)
    for cell in range(len(states)):
        ints = states[cell].view(np.int64)
        found[0, cell] = ints[at.NEGATIVE_COUNT] + ints[at.POSITIVE_COUNT]
        found[1, cell] = 8 * len(ints)
    return found


@kernel()
def pack_all(states: States) -> tuple[np.ndarray, Ints]:
    """The cells' bytes end to end, and the length of each."""
    data, end = np.empty(4096, np.uint8), 0
    lengths = np.empty(len(states), np.int64)
    for cell in range(len(states)):
        states[cell] = fit_to_budget(states[cell])
        own = pack(states[cell])
        if end + len(own) > len(data):
            old, data = data[:end], np.empty(2 * (end + len(own)), np.uint8)
            for byte in range(len(old)):
                data[byte] = old[byte]
        room = data[end:]  # an index that counts from 0 lets the copy vectorise
        for byte in range(len(own)):
            room[byte] = own[byte]
        lengths[cell] = len(own)
        end += len(own)
    return data[:end], lengths


@kernel()
def unpack_all(states: States, data: np.ndarray, lengths: Ints) -> bool:
    """Fill blank cells. The lengths must add up to the data's. False if any cell is malformed."""
    start = int64(0)
    for cell in range(len(lengths)):
        states[cell], valid = unpack(states[cell], data[start : start + lengths[cell]])
        if not valid:
            return False
        start += lengths[cell]
    return True
