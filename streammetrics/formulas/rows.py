"""What a row of class probabilities says: whether it is one, its top class, and a class's rank."""

from __future__ import annotations

import numpy as np
from numba import carray, uint64

from .bins import Floats
from .jit import bits_of, float_from, kernel, stack, step

SLACK = 0.0100001  # how far a row's sum may always be from 1: three times 0.33 passes
MAX_ROUNDING = 0.05
UNRANKED = 1 << 15
STRIP = 256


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
        allowed[is_rounded] = min(max(rows.shape[1] * unit / 2, SLACK), MAX_ROUNDING) + 1e-7
    return np.abs(rows.sum(axis=1) - 1.0) <= allowed


@step()
def _turn(rows: np.ndarray, codes: np.ndarray, by_class: Floats, start: int, stop: int) -> None:
    for column in range(len(codes)):
        code = uint64(codes[column])
        for event in range(uint64(start), uint64(stop)):
            by_class[code, event] = min(rows[event, column], 1.0)


@kernel()
def judge(
    rows: np.ndarray,
    codes: np.ndarray,
    actual: np.ndarray,
    order: np.ndarray,
    span: tuple[int, int],
    by_class: Floats,
    verdicts: Floats,
) -> None:
    """Fill in `by_class` and `verdicts` for a span of events, a strip at a time to stay in cache.

    Each column of `rows` goes to the row of `by_class` that `codes` names. The rows of `verdicts`
    are the top class, its probability, the actual class's probability, and its rank.

    `order` lists the classes as they are shown. As in scikit-learn, of tied classes the first is
    the top one, but the last ranks highest. A class scored 0 ties with classes that are still to
    come, so its rank is UNRANKED plus the earlier classes that beat it; the reader adds the later.
    """
    top, highest = carray(stack(STRIP, np.float64), STRIP), carray(stack(STRIP, np.float64), STRIP)
    own, rank = carray(stack(STRIP, np.float64), STRIP), carray(stack(STRIP, np.float64), STRIP)
    to_beat = carray(stack(STRIP, np.float64), STRIP)
    for start in range(span[0], span[1], STRIP):
        size = min(STRIP, span[1] - start)
        _turn(rows, codes, by_class, start, start + size)
        for i in range(size):
            own[i] = to_beat[i] = by_class[actual[start + i], start + i]
            highest[i], top[i], rank[i] = -1.0, 0.0, 0.0 if own[i] > 0.0 else UNRANKED
        for code in order:
            for i in range(size):
                score = by_class[uint64(code), uint64(start + i)]
                top[i] = code if score > highest[i] else top[i]
                highest[i] = score if score > highest[i] else highest[i]
                rank[i] += 1.0 if score > to_beat[i] else 0.0
                # Past the actual class, a tie is enough to beat it: the bar drops by one bit.
                lowered = float_from(bits_of(score) - 1) if score > 0.0 else np.inf
                to_beat[i] = lowered if actual[uint64(start + i)] == code else to_beat[i]
        for i in range(size):
            verdicts[0, start + i], verdicts[1, start + i] = top[i], highest[i]
            verdicts[2, start + i], verdicts[3, start + i] = own[i], rank[i]
