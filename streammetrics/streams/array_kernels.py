"""Kernels over a list of kernel states, so that a slice costs no Python object and no Python call.

Python must not index such a list or take its length: Numba would compile that in every process.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import int64, uint64
from numba.typed import List

from ..core import layout as at
from ..core.accumulate import accumulate
from ..core.histogram import fit_to_budget, laid_out, merged, scaled, words_for
from ..core.layout import Ints, State
from ..core.packing import most_bytes, pack_into, unpack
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
    return min(events, ints[at.BUDGET], MAX_FIRST_ROWS), row_width


@kernel()
def first_table_edges(states: States, indices: Ints, edges: Ints, meaning: int) -> Ints:
    """Where each run's table would lie in one block of memory, for the states that have none."""
    words = np.zeros(len(edges), np.int64)
    for run in range(len(indices)):
        words[run + 1], state = words[run], states[indices[run]]
        if not state.view(np.int64)[at.CAPACITY]:
            capacity, row_width = _first_table(state, edges[run + 1] - edges[run], meaning)
            words[run + 1] += words_for(capacity, row_width)
    return words


@kernel()
def accumulate_runs(
    states: States,
    indices: Ints,
    edges: Ints,
    block: Floats,
    labels: np.ndarray,
    scores: Floats,
    weights: Floats,
    meaning: int,
) -> None:
    """Add the events between each two edges to a state. Threads must have different indices.

    `block` is zeroed memory for the states' first tables, or else empty.
    """
    used = 0
    for run in range(len(indices)):
        rows, state = slice(edges[run], edges[run + 1]), states[indices[run]]
        own = borrowed(scores)[rows]
        if len(block) and not state.view(np.int64)[at.CAPACITY]:
            capacity, row_width = _first_table(state, len(own), meaning)
            start, used = used, used + words_for(capacity, row_width)
            state = laid_out(block[start:used], state, capacity, row_width)
        own_weights = borrowed(weights)[rows]
        state = with_estimated_shift(state, own, own_weights)
        states[indices[run]] = accumulate(state, borrowed(labels)[rows], own, own_weights, meaning)


@kernel()
def skip(states: States, indices: Ints) -> None:
    for index in indices:
        states[index].view(np.int64)[at.SKIPPED] += 1


@kernel()
def merge_into(states: States, targets: Ints, others: States, sources: Ints) -> None:
    for index in range(len(targets)):
        states[targets[index]] = merged(states[targets[index]], others[sources[index]])


@kernel()
def blend(states: States, indices: Ints, factors: Floats, total: State) -> State:
    for index in range(len(indices)):
        total = merged(total, scaled(states[indices[index]].copy(), factors[index]))
    return fit_to_budget(total)


@kernel()
def weights(states: States) -> Floats:
    found = np.zeros(len(states))
    for index in range(len(states)):
        for field in range(at.SUMS, at.SUMS + 4):  # the cells of the confusion matrix
            found[index] += states[index][field] + states[index][field + at.SUM_COUNT]
    return found


@kernel()
def headers(states: States) -> Floats:
    found = np.empty((len(states), at.HEADER))
    for index in range(len(states)):
        for field in range(at.HEADER):
            found[index, field] = states[index][field]
    return found


@kernel()
def clear(states: States, indices: Ints, blank: State) -> None:
    for index in indices:
        states[index] = blank.copy()


@kernel()
def copies(states: States) -> States:
    twins = new_states(states[0])
    for index in range(1, len(states)):
        twins.append(states[index].copy())
    return twins


@kernel()
def fit_and_list(states: States, indices: Ints) -> list[State]:
    """Some of the states, fitted. They are not copies."""
    for index in indices:
        states[index] = fit_to_budget(states[index])
    return [states[index] for index in indices]


def limit(states: States, blank: State) -> None:
    """Lower each state's limits to those of `blank`."""
    if _set_limits(states, blank):  # coarsening takes seconds to compile, and is seldom needed
        _fit_all(states)


@kernel()
def _set_limits(states: States, blank: State) -> bool:
    """Returns whether any state is now over its budget."""
    is_over = False
    for index in range(len(states)):
        ints = states[index].view(np.int64)
        for field in (at.MAX_BINS, at.BUDGET):
            ints[field] = min(ints[field], blank.view(np.int64)[field])
        is_over |= ints[at.SIZE] > ints[at.BUDGET]
    return is_over


@kernel()
def _fit_all(states: States) -> None:
    for index in range(len(states)):
        ints = states[index].view(np.int64)
        if ints[at.SIZE] > ints[at.BUDGET]:
            states[index] = fit_to_budget(states[index])


@kernel()
def scale(states: States, factor: float) -> None:
    for index in range(len(states)):
        states[index] = scaled(states[index], factor)


@kernel()
def count_bytes(states: States) -> int:
    words = 0
    for index in range(len(states)):
        words += len(states[index])
    return 8 * words


@kernel()
def tally_rows(labels: np.ndarray, indices: np.ndarray, size: int) -> Ints:
    """A row of each state's negatives, one of its positives, and one of zeros for the skipped."""
    found = np.zeros((3, size), np.int64)
    for row in range(len(labels)):
        found[labels[row], uint64(indices[row])] += 1
    return found


@kernel()
def pack_all(states: States) -> tuple[np.ndarray, Ints]:
    """The states' bytes end to end, and the length of each."""
    most = 0
    for index in range(len(states)):
        most += most_bytes(states[index])
    data, end = np.empty(most, np.uint8), 0  # pages that are never written take no memory
    lengths = np.empty(len(states), np.int64)
    for index in range(len(states)):
        states[index] = fit_to_budget(states[index])
        lengths[index] = pack_into(data[end:], states[index])
        end += lengths[index]
    return data[:end], lengths


@kernel()
def unpack_all(states: States, data: np.ndarray, lengths: Ints) -> bool:
    """Fill blank states. The lengths must add up to the data's. False if any state is malformed."""
    start = int64(0)
    for index in range(len(lengths)):
        states[index], valid = unpack(states[index], data[start : start + lengths[index]])
        if not valid:
            return False
        start += lengths[index]
    return True
