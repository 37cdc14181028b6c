"""What a label, a duplicate, a correction and a timeout mean, wherever the rows are kept."""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..core.codec import saved_count
from ..core.layout import Ints
from ..formulas.jit import bits_of, kernel
from .times import SECOND
from .watermark import NEVER, Watermark, saved_time

PENDING, RELEASED, UNOBSERVABLE = 1, 2, 3
AMENDABLE = 4  # released to a sink that can count it again, so it takes labels as if pending
NO_LABEL, ONLY_LATE = -1, -2

# What became of labels; `apply_labels` counts them in this order.
LABEL_OUTCOMES = (
    "accepted_labels",
    "duplicate_labels",
    "corrected_labels",
    "late_labels",
    "missed_labels",
)
ACCEPTED, DUPLICATE, CORRECTED, LATE, MISSED = range(5)
COUNTS = (
    "predictions",
    "pending",
    "matched",
    "timed_out",
    "unobservable",
    "duplicate_predictions",
    "stale_predictions",
    "labels",
    *LABEL_OUTCOMES,
    "waiting_labels",
    "remembered",
    "forgotten_early",
)

# A delay's bin is the exponent and first five mantissa bits of its microseconds: 3% wide at most.
_DELAY_SHIFT, _FIRST_DELAY_BIN, DELAY_BINS = 47, 1023 << 5, 64 << 5
MAX_LEAP = 3600 * SECOND


class Marks(NamedTuple):
    """What the rules know of predictions. `label` is a position in `Ledger.labels`, or below 0."""

    time: Ints
    stage: NDArray[np.uint8]
    label: NDArray[np.int32]
    label_time: Ints


@kernel()
def apply_labels(
    marks: Marks,
    rows: Ints,
    times: Ints,
    labels: np.ndarray,
    timeout: int,
    grace: int,
    delays: Ints,
) -> Ints:
    """Apply labels, in their feed's order, to their predictions' `rows` of `marks`.

    Returns the count of each of LABEL_OUTCOMES; the rest are unmatched. Only event times decide, so
    it makes no difference whether a label waited for its prediction or came after it.
    """
    outcomes = np.zeros(MISSED + 1, np.int64)
    time, stage, label, label_time = marks
    for i in range(len(rows)):
        row = rows[i]
        if row < 0 or stage[row] == UNOBSERVABLE:
            continue
        delay = times[i] - time[row]
        if not -timeout <= delay <= timeout + grace:
            continue
        if label[row] == NO_LABEL:
            delays[(bits_of(float(max(delay, 1))) >> _DELAY_SHIFT) - _FIRST_DELAY_BIN] += 1
        if delay > timeout or stage[row] == RELEASED:
            too_late = LATE if delay > timeout else MISSED
            outcomes[DUPLICATE if labels[i] == label[row] else too_late] += 1
            if label[row] == NO_LABEL:
                label[row] = ONLY_LATE
            continue
        if label[row] < 0:
            outcomes[ACCEPTED] += 1
        else:
            outcomes[DUPLICATE if labels[i] == label[row] else CORRECTED] += 1
        if label[row] < 0 or times[i] >= label_time[row]:
            label[row], label_time[row] = labels[i], times[i]
    return outcomes


def delay_edges() -> NDArray[np.float64]:
    """The DELAY_BINS + 1 edges of the bins, in seconds."""
    edges = ((np.arange(DELAY_BINS + 1) + _FIRST_DELAY_BIN) << _DELAY_SHIFT).view(np.float64)
    return np.concatenate(([0.0], edges[1:] / SECOND))


class Ledger:
    """A join's checkpoint: all but its rows and its sink, in about 17 kB. Its name is stored."""

    def __init__(self) -> None:
        self.secret = np.frombuffer(secrets.token_bytes(16), np.uint64).copy()
        self.counts = dict.fromkeys(COUNTS, 0)
        self.delays = np.zeros(DELAY_BINS, np.int64)
        self.labels: list[Any] = []
        self.columns: list[str] = []  # what predictions carry, weights apart
        self.versions: dict[str, int] = {}  # those that may have rows, and when each was last seen
        self.prediction_clock, self.label_clock = [NEVER], [NEVER]  # as `Watermark` dumps them
        self.first_time = NEVER  # of the first prediction
        self.advanced = NEVER  # the label feed is known to be complete up to here
        self.both_advanced = NEVER  # and as far as windows go, the prediction feed too
        self.predictions_advanced = NEVER  # the prediction feed is, for every purpose
        self.forgotten = NEVER  # the newest time of a row that is no longer kept
        self.oldest = NEVER  # of any prediction
        # A feed may come newest first. Its clock counts only once it has run on to these times.
        self.predictions_proven = self.labels_proven = NEVER

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, vars(self)

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        Ledger.__init__(self)
        self._restore(saved[1])

    def _restore(self, fields: dict[str, Any]) -> None:
        fields = {"versions": {}} | fields  # version 0.1.0 had none
        for name, blank in vars(self).items():
            value = fields[name]
            if type(value) is not type(blank) or (
                isinstance(blank, np.ndarray)
                and (value.shape, value.dtype) != (blank.shape, blank.dtype)
            ):
                raise ValueError(f"the join's {name} is malformed")
            setattr(self, name, saved_time(value) if type(value) is int else value.copy())
        self.counts = {name: saved_count(self.counts[name]) for name in COUNTS}
        self.columns = msgspec.convert(self.columns, list[str])
        self.versions = msgspec.convert(self.versions, dict[str, int])
        for dumped in (self.prediction_clock, self.label_clock):
            Watermark(pane=1, lateness=0, leap=0, dumped=dumped)  # which refuses a malformed one
        if len(set(self.labels)) < len(self.labels) or (self.delays >> 52).any():
            raise ValueError("the join's labels or their delays are malformed")
