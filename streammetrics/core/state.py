"""States from Python: making one, and adding arrays of any size and float type to it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import layout as at
from .accumulate import SHORT, accumulate, accumulate_cached
from .errors import Setting, StreamMetricsError
from .histogram import fit_to_budget, merged
from .layout import State
from .shift_estimate import with_estimated_shift
from .threads import EVENTS_PER_THREAD, in_parallel, parts_for
from .write_cache import MAX_EVENTS, NO_CACHE, SHIFT, flush_cache, new_cache

BIN_LIMIT = 1 << 24
CHUNK = 1 << 16  # events converted to float64 at a time: they stay in cache, and memory stays flat
LONG = EVENTS_PER_THREAD
NO_WEIGHTS = np.empty(0)
_NO_ROWS = at.HEADER + 1  # the words of a state whose index has two empty slots


def check_max_bins(max_bins: Any) -> int:
    if not isinstance(max_bins, int | np.integer) or not 2 <= max_bins <= BIN_LIMIT:
        raise StreamMetricsError(
            Setting("max_bins")
            + f" is {max_bins!r}; it must be a whole number from 2 to {BIN_LIMIT:,}."
        )
    return int(max_bins)


def new_state(
    max_bins: int, score_type: str, threshold: float | None, sampling_rate: float = 1.0
) -> State:
    if score_type not in at.SCORE_TYPES:
        raise StreamMetricsError(
            Setting("score_type")
            + f" is {score_type!r}; it must be 'probability', 'logit' or 'rank'."
        )
    state = np.zeros(_NO_ROWS)
    ints = state.view(np.int64)
    ints[at.LOW], ints[at.SLOT_BITS], ints[at.ROW_WIDTH] = 1, 1, at.PLAIN_ROW
    ints[at.MAX_BINS] = ints[at.BUDGET] = check_max_bins(max_bins)
    ints[at.SCORE_TYPE] = at.SCORE_TYPES.index(score_type)
    state[at.THRESHOLD] = math.inf if threshold is None else threshold
    state[at.SAMPLING_RATE] = sampling_rate
    return state


def emptied(state: State) -> State:
    """A state with the same settings and no events."""
    ints = state.view(np.int64)
    score_type = at.SCORE_TYPES[ints[at.SCORE_TYPE]]
    blank = new_state(ints[at.MAX_BINS], score_type, state[at.THRESHOLD], state[at.SAMPLING_RATE])
    blank.view(np.int64)[at.BUDGET] = ints[at.BUDGET]
    return blank


def lower_limits(state: State, max_bins: int, budget: int) -> bool:
    """Lower whichever is higher than these. Returns whether the state must now be fitted."""
    ints = state.view(np.int64)
    ints[at.MAX_BINS] = min(ints.item(at.MAX_BINS), max_bins)
    ints[at.BUDGET] = budget = min(ints.item(at.BUDGET), max_bins, budget)
    return ints.item(at.SIZE) > budget


def contiguous(column: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    """Contiguous and writable, copied if need be, so that a kernel is compiled only once."""
    if column.dtype == dtype and column.flags.carray:
        return column
    if column.size < CHUNK // 4 or not _is_plain(column, dtype):
        return np.array(column, dtype=dtype, order="C")
    # pandas, Polars and Arrow lend their memory read-only. No kernel writes to its input.
    as_writable = column.__array_interface__ | {"data": (column.ctypes.data, False)}
    return np.asarray(SimpleNamespace(owner=column, __array_interface__=as_writable))


def _is_plain(column: np.ndarray, dtype: Any) -> bool:
    return column.dtype == dtype and column.flags.c_contiguous and column.flags.aligned


def add_events(
    state: State, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None, meaning: int
) -> State:
    """`state` with checked events added."""
    if len(labels) >= LONG:
        return add_long(state, labels, scores, weights, meaning)[0]
    weights = NO_WEIGHTS if weights is None else contiguous(weights)
    scores = contiguous(scores)
    if len(scores) > SHORT:
        state = with_estimated_shift(state, scores, weights)
    return accumulate(state, labels, scores, weights, meaning)


def add_long(
    state: State,
    labels: np.ndarray,
    scores: np.ndarray,
    weights: np.ndarray | None,
    meaning: int,
    limits: np.ndarray | None = None,
) -> tuple[State, bool]:
    """Count on several cores, apart from the state, so that a failure leaves it as it was.

    With `limits`, the events are validated on the way. If any fails, none is added: False.
    """
    blank, ints = emptied(state), state.view(np.int64)
    # The cache would blur a crowd unseen, so a budget is applied only by the last merge.
    blank.view(np.int64)[at.BUDGET] = ints[at.MAX_BINS]
    if 2 * ints[at.SIZE] > ints[at.MAX_BINS]:
        blank.view(np.int64)[at.SHIFT] = ints[at.SHIFT]
    head_weights = NO_WEIGHTS if weights is None else contiguous(weights[:CHUNK])
    blank = with_estimated_shift(blank, contiguous(scores[:CHUNK]), head_weights)
    first_stretch = 4 * CHUNK if blank.view(np.int64)[at.SHIFT] else CHUNK // 2
    columns = [(labels, labels.dtype), (scores, np.float64), (weights, np.float64)]
    needs_copies = not all(column is None or _is_plain(column, to) for column, to in columns)
    chunk_size = CHUNK if needs_copies else MAX_EVENTS

    def add_apart(span: slice) -> tuple[State, bool]:
        part, cache = blank.copy(), NO_CACHE
        for stretch in _stretches(span, first_stretch):
            shift = part.view(np.int64)[at.SHIFT]
            if weights is None and not (len(cache) and cache[SHIFT] == shift):
                cache = new_cache(shift)
            for start in range(stretch.start, stretch.stop, chunk_size):
                chunk = slice(start, min(start + chunk_size, stretch.stop))
                chunk_weights = NO_WEIGHTS if weights is None else contiguous(weights[chunk])
                events = (
                    contiguous(labels[chunk], labels.dtype),
                    contiguous(scores[chunk]),
                    chunk_weights,
                )
                part, valid = accumulate_cached(cache, part, *events, meaning, limits)
                if not valid:
                    return part, False
            part = fit_to_budget(flush_cache(part, cache) if len(cache) else part)
        return part, True

    spans = parts_for(len(labels), cost=1 if weights is None else 2)
    parts, valid = zip(*in_parallel(add_apart, spans), strict=True)
    if not all(valid):
        return state, False
    return fit_to_budget(reduce(merged, (*parts, state))), True


def _stretches(span: slice, length: int) -> Iterator[slice]:
    """They start short and grow, since the first events are the ones that settle the shift."""
    start = span.start
    while start < span.stop:
        yield slice(start, min(start + length, span.stop))
        start, length = start + length, min(8 * length, MAX_EVENTS)
