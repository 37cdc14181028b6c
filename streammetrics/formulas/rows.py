"""What a row of class probabilities says: whether it is one, its top class, and a class's rank."""

from __future__ import annotations

import numpy as np
from numba import uint64

from .bins import Floats
from .jit import kernel

SLACK = 0.0100001  # how far a row's sum may always be from 1: three times 0.33 passes
MOST_ROUNDING = 0.05
UNRANKED = 1 << 15


@kernel(fastmath={"reassoc"})
def mark_doubtful(rows: np.ndarray, doubtful: np.ndarray) -> None:
    """Mark the rows with a value that is NaN or negative, or a sum that is not near 1."""
    for event in range(len(rows)):
        total, is_negative = 0.0, False
        for column in range(rows.shape[1]):
            total += rows[event, column]
            is_negative |= rows[event, column] < 0
        doubtful[event] = is_negative | (not abs(total - 1.0) <= SLACK)


def sums_to_one(rows: Floats) -> np.ndarray:
    """Whether each row does, within the slack or what rounding to its decimals explains."""
    allowed = np.full(len(rows), SLACK)
    for unit in (1e-4, 1e-3, 1e-2):
        is_rounded = (np.abs(rows - np.round(rows / unit) * unit) < 1e-7).all(axis=1)
        allowed[is_rounded] = min(max(rows.shape[1] * unit / 2, SLACK), MOST_ROUNDING) + 1e-7
    return np.abs(rows.sum(axis=1) - 1.0) <= allowed


@kernel()
def spread(rows: np.ndarray, codes: np.ndarray, by_class: Floats) -> None:
    """Copy each column of `rows` to its class's row, a strip at a time to stay in cache."""
    for start in range(0, len(rows), 128):
        for column in range(len(codes)):
            code = uint64(codes[column])
            for event in range(uint64(start), uint64(min(start + 128, len(rows)))):
                by_class[code, event] = min(rows[event, column], 1.0)


@kernel()
def judge(
    by_class: Floats, order: np.ndarray, places: np.ndarray, actual: np.ndarray
) -> tuple[np.ndarray, Floats, Floats, np.ndarray]:
    """Each event's top class, its probability, the actual class's probability, and its rank.

    `order` lists the classes as they are shown, and `places` is its inverse. As in scikit-learn, of
    tied classes the first is the top one, but the last ranks highest. A class scored 0 ties with
    classes that are still to come, so its rank is UNRANKED plus the earlier classes that beat it;
    the reader adds all the later ones.
    """
    events = len(actual)
    top, ranks = np.empty(events, np.int64), np.empty(events, np.int64)
    own_place = np.empty(events, np.int64)
    highest, own = np.empty(events), np.empty(events)
    for start in range(0, events, 512):
        first, last = uint64(start), uint64(min(start + 512, events))
        for event in range(first, last):
            own[event], own_place[event] = by_class[actual[event], event], places[actual[event]]
            highest[event], top[event] = -1.0, 0
            ranks[event] = 0 if own[event] > 0.0 else UNRANKED
        for place in range(len(order)):
            code = order[place]
            for event in range(first, last):
                score, mine = by_class[uint64(code), event], own[event]
                top[event] = code if score > highest[event] else top[event]
                highest[event] = score if score > highest[event] else highest[event]
                is_later = place > own_place[event]
                ranks[event] += ((score > mine) & ~is_later) | (
                    (score >= mine) & is_later & (mine > 0.0)
                )
    return top, highest, own, ranks
