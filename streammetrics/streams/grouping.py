"""Bringing together the rows of a batch that share a slice or a pane."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numba import int64, uint64

from ..core.batch import Batch
from ..core.columns import factorize
from ..core.layout import Ints
from ..core.state import NO_WEIGHTS, contiguous
from ..core.threads import in_parallel, parts_for, thread_count
from ..formulas.bins import Floats
from ..formulas.jit import kernel, prefetch

LONG_RUN = 8192  # events, from which a part's time goes in kernels and not in Python
MAX_SPARE_PAIRS = 1 << 16  # in a table of all possible pairs, beyond one for each row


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


def number_pairs(
    first: np.ndarray, first_size: int, second: np.ndarray, second_size: int
) -> tuple[np.ndarray, Ints]:
    """A code for each row's pair of codes, in order of appearance, and the row where each appears.

    Codes are below their sizes; -1 is missing.
    """
    width = second_size + 1
    if (first_size + 1) * width > len(first) + MAX_SPARE_PAIRS:  # number those that occur first
        first, pairs = factorize(first.astype(np.int64) * width + second.astype(np.int64), "key")
        first_size, second, width = len(pairs), np.full(len(first), -1, np.int32), 1
    table, codes = np.zeros((first_size + 1, width), np.int32), np.empty(len(first), np.int32)
    rows = _number_pairs(contiguous(first, np.int32), contiguous(second, np.int32), table, codes)
    return codes, rows


@kernel()
def _number_pairs(
    first: np.ndarray, second: np.ndarray, table: np.ndarray, codes: np.ndarray
) -> Ints:
    rows, found = np.empty(min(table.size, len(codes)), np.int64), 0
    for row in range(len(codes)):
        pair = uint64(first[row] + 1), uint64(second[row] + 1)
        if not table[pair]:
            rows[found] = row
            found += 1
            table[pair] = found
        codes[row] = table[pair] - 1
    return rows[:found]


@kernel()
def _edges(values: Ints, width: int) -> Ints:
    """Where each run starts, and the last ends. Empty if the runs are not in rising order."""
    edges, start, stop = [int64(0)], int64(0), int64(0)
    for row in range(len(values)):
        if not start <= values[row] < stop:  # so that few rows cost a division
            if row and values[row] < start:
                return np.empty(0, np.int64)
            start = values[row] // width * width
            stop = start + width
            edges.append(row)
    edges.append(len(values))
    return np.array(edges[1:])


@kernel()
def _in_order(groups: Ints, lowest: int, highest: int) -> tuple[Ints, Ints]:
    """A counting sort: the rows by group, and where each group ends."""
    order, cursors = np.empty(len(groups), np.int64), np.zeros(highest - lowest + 2, np.int64)
    for group in groups:
        cursors[uint64(group - lowest + 1)] += 1
    for group in range(1, len(cursors)):
        cursors[group] += cursors[group - 1]
    for row in range(len(groups)):
        group = uint64(groups[row] - lowest)
        order[uint64(cursors[group])] = row
        cursors[group] += 1
    return order, cursors


def runs(values: np.ndarray, width: int = 1) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Each `value // width` with its rows, in their order. Sorted rows are not copied."""
    values, order = contiguous(values, np.int64), None
    if not len(edges := _edges(values, width)):
        groups = values // width
        lowest, highest = int(groups.min()), int(groups.max())
        if highest - lowest <= 4 * len(groups):
            order, ends = _in_order(groups, lowest, highest)
            edges = np.unique(np.append(ends, 0))
        else:
            order = np.argsort(groups, kind="stable")
            edges = _edges(groups[order], 1)
    for start, stop in pairwise(edges.tolist()):
        group = values.item(start if order is None else order[start]) // width
        yield group, slice(start, stop) if order is None else order[start:stop]


def add_runs(batch: Batch, parts: list[tuple[Any, np.ndarray | slice]]) -> None:
    """Add to each of these different states its rows, on several cores if the runs are long."""
    events = sum(len(range(batch.size)[rows] if type(rows) is slice else rows) for _, rows in parts)
    for_each(lambda part: part[0].add(batch.take(part[1])), parts, events)


def for_each(work: Callable[[Any], Any], parts: Sequence[Any], events: int) -> list[Any]:
    """`work` on each part, on several cores if they have enough `events` between them."""
    is_long = events >= LONG_RUN * max(len(parts), 8)
    results, to_do = [None] * len(parts), iter([*enumerate(parts)])

    def take_turns(thread: int) -> None:
        for place, part in to_do:
            results[place] = work(part)

    in_parallel(take_turns, range(min(thread_count(), len(parts)) if is_long and parts else 1))
    return results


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
            prefetch(to_weights, to + uint64(8))


def sorted_events(
    codes: np.ndarray,
    group_of: np.ndarray,
    groups: int,
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray | None,
) -> tuple[Ints, np.ndarray, Floats, Floats]:
    """A counting sort by `group_of[code + 1]`: the groups' edges, then the three columns."""
    parts = parts_for(len(codes), cost=2)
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
            dealt_weights = NO_WEIGHTS if weights is None else contiguous(weights[rows])
            source = (contiguous(labels[rows], np.uint8), contiguous(scores[rows]), dealt_weights)
            _deal(codes[rows], group_of, cursors[thread], source, target)

    in_parallel(deal, threads)
    return edges, *target


def count_events(batch: Batch, rows: np.ndarray | slice) -> int:
    """How many events these rows stand for, without those that are skipped."""
    if batch.skipped is batch.trials is None:
        return len(batch.columns[0][rows])
    kept = Batch(batch.columns[:1], skipped=batch.skipped, trials=batch.trials).take(rows).kept()[0]
    return kept.size if kept.trials is None else int(kept.trials.sum())
