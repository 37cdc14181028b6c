"""Where things lie in a state: one float64 array, so that it copies, moves and nests cheaply.

    | header | CAPACITY rows | order: CAPACITY uint32 | index: 2^SLOT_BITS uint32 |

A row is one occupied bin, and is known by its offset in the array. `index` is an open-addressed
hash table from a bin to its row. `order` lists the rows, the first SORTED of them by rising score.
A row lies in the bin of its lowest key. It is wider than that only if the shift was lowered.
Integer fields are read through `state.view(np.int64)`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

State = NDArray[np.float64]
Ints = NDArray[np.int64]

# A row. LOW and HIGH are the keys of its extreme scores. Add the label to reach a positive's field.
LOW, HIGH, WEIGHT, OFFSETS, SQUARES = 0, 1, 2, 4, 6
PLAIN_ROW, WEIGHTED_ROW = 6, 8

# OFFSETS sums how far keys lie above the start of their bin, in units of 2^32. Whole numbers that
# small add exactly in float64, so the sum does not depend on the order of the events.
OFFSET_SHIFT = 32

# The header. Its first two words are a row that holds no key: empty slots of the index point there.
MAX_BINS, SHIFT, SIZE, CAPACITY, SORTED, SLOT_BITS, ROW_WIDTH, SCORE_TYPE = range(2, 10)
NEGATIVE_COUNT, POSITIVE_COUNT, SKIPPED = 10, 11, 12
THRESHOLD, SAMPLING_RATE = 13, 14  # floats, like all that follows

# Running sums. The rounding error of each is carried SUM_COUNT words further on.
TN, FP, FN, TP, LOSS, SQUARED_ERROR, PREDICTED = range(15, 22)
CONFUSION_SQUARES = 22  # four words, like TN to TP
SUMS, SUM_COUNT = TN, 11
BUDGET = 37  # an integer: the bins to keep if none is then crowded, at most MAX_BINS
HEADER = 38

SCORE_TYPES = ("probability", "logit", "rank")
PROBABILITY, LOGIT, RANK = range(3)

# What the weights of a batch mean: nothing, a sampling weight, or a number of like events.
UNWEIGHTED, SAMPLED, REPEATED = range(3)

BLOCK = 1024  # events that the main kernel takes through its steps together
