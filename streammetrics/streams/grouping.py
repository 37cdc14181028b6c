"""Bringing together the rows of a batch that share a slice or a pane."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numba import uint64

from ..core.layout import Ints
from ..core.state import NO_WEIGHTS, plain
from ..core.threads import in_parallel, parts_for
from ..formulas.bins import Floats
from ..formulas.jit import kernel, prefetch


@kernel()
def first_rows(codes: np.ndarray, size: int, has_missing: bool) -> Ints:
    """The row at which each code first appears, in order. Codes are below `size`; -1 is missing."""
    seen = np.zeros(size + 1, np.uint8)
    rows = np.empty(min(size + 1, len(codes)), np.int64)
    found = 0
    for row in range(len(codes)):
        if not seen[uint64(codes[row] + 1)]:
            seen[uint64(codes[row] + 1)] = 1
            rows[found] = row
            found += 1
            if found == size and not has_missing:
                break
    return rows[:found]


def runs(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Each group with its rows, in their order. Rows that are together already are not copied."""
    if not len(groups):
        return
    order = None
    if (groups[1:] < groups[:-1]).any():
        lowest = groups.min()
        is_narrow = groups.max() - lowest < 2**16  # NumPy sorts 16-bit keys in linear time
        order = np.argsort((groups - lowest).astype("u2") if is_narrow else groups, kind="stable")
        groups = groups[order]
    edges = [0, *(np.flatnonzero(groups[1:] != groups[:-1]) + 1).tolist(), len(groups)]
    for start, stop in pairwise(edges):
        yield int(groups[start]), slice(start, stop) if order is None else order[start:stop]


@kernel()
def _tally(codes: np.ndarray, group_of: np.ndarray, counts: Ints) -> None:
    for row in range(len(codes)):
        counts[uint64(group_of[uint64(codes[row] + 1)])] += 1


@kernel()
def _deal(
    codes: np.ndarray,
    group_of: np.ndarray,
    cursors: Ints,
    source: tuple[np.ndarray, Floats, Floats],
    target: tuple[np.ndarray, Floats, Floats],
) -> None:
    (labels, scores, weights), (to_labels, to_scores, to_weights) = source, target
    for row in range(len(codes)):
        group = uint64(group_of[uint64(codes[row] + 1)])
        to = uint64(cursors[group])
        cursors[group] += 1
        to_labels[to], to_scores[to] = labels[row], scores[row]
        # The processor cannot foresee writes to thousands of places by itself.
        prefetch(to_scores, to + uint64(8))
        prefetch(to_labels, to + uint64(32))
        if len(weights):
            to_weights[to] = weights[row]


def sorted_events(
    codes: np.ndarray,
    group_of: np.ndarray,
    groups: int,
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray | None,
) -> tuple[Ints, np.ndarray, Floats, Floats]:
    """A counting sort by `group_of[code + 1]`: the groups' edges, then the three columns."""
    parts = parts_for(len(codes))
    counts = np.zeros((len(parts), groups), np.int64)
    threads = range(len(parts))
    in_parallel(lambda thread: _tally(codes[parts[thread]], group_of, counts[thread]), threads)
    edges = np.zeros(groups + 1, np.int64)
    np.cumsum(counts.sum(axis=0), out=edges[1:])
    cursors = edges[:-1] + counts.cumsum(axis=0) - counts
    target = (
        np.empty(len(codes), np.uint8),
        np.empty(len(codes)),
        NO_WEIGHTS if weights is None else np.empty(len(codes)),
    )

    def deal(thread: int) -> None:
        part = parts[thread]
        for start in range(part.start, part.stop, 1 << 16):  # conversions stay in cache
            rows = slice(start, min(start + (1 << 16), part.stop))
            dealt_weights = NO_WEIGHTS if weights is None else plain(weights[rows])
            source = (plain(labels[rows], np.uint8), plain(scores[rows]), dealt_weights)
            _deal(codes[rows], group_of, cursors[thread], source, target)

    in_parallel(deal, threads)
    return edges, *target
