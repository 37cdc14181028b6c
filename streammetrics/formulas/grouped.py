"""AUC within each of many groups, in one sweep over the events."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .bins import Floats
from .jit import kernel

EVENTS, NEGATIVES, POSITIVES, WINS = range(4)
_SCORE, _TIED = 4, 5  # the group's newest score, and each label's weight at it


@kernel()
def sweep(
    groups: NDArray[np.int32], labels: np.ndarray, scores: Floats, weights: Floats, sums: Floats
) -> None:
    """Add events that come by rising score to their groups' rows of `sums`, which has 7 columns.

    WINS is the weight of the pairs that rank the positive higher, with ties as halves.
    """
    for i in range(len(groups)):
        group, label, weight = groups[i], labels[i], weights[i]
        if scores[i] != sums[group, _SCORE]:
            sums[group, _SCORE] = scores[i]
            sums[group, _TIED] = sums[group, _TIED + 1] = 0.0
        if label:
            sums[group, WINS] += weight * (sums[group, NEGATIVES] - sums[group, _TIED] / 2)
        else:
            sums[group, WINS] += weight * sums[group, _TIED + 1] / 2
        sums[group, EVENTS] += 1.0
        sums[group, NEGATIVES + label] += weight
        sums[group, _TIED + label] += weight


def group_sums(
    groups: NDArray[np.int32], labels: np.ndarray, scores: Floats, weights: Floats | None, size: int
) -> Floats:
    """The columns EVENTS to WINS, for each of `size` groups."""
    sums, order = np.zeros((size, 7)), scores.argsort()
    for start in range(0, len(order), 1 << 16):
        rows = order[start : start + (1 << 16)]
        part = np.ones(len(rows)) if weights is None else weights[rows]
        sweep(groups[rows], labels[rows], scores[rows], part, sums)
    return sums[:, : WINS + 1]
