"""Telling labels that come at another pace from a change in how many there will be.

Either moves the number that has come by the early age. Only a new pace also moves their delays.
"""

from __future__ import annotations

import math
from typing import Literal

import msgspec
import numpy as np

from ..core.layout import Ints
from ..formulas.bins import Floats

BINS = 16  # of delay, up to the early age
USUAL_STEPS = 40  # over which the usual pace fades
SAME_RATE = 0.1  # a log ratio of labels to predictions, within which their pace is not in question
DECISIVE = 3.0  # a log likelihood ratio, and a number of standard errors
NOISE = 0.005  # in the mean delay as a share of the age, however many labels there are
_EDGES = np.linspace(0.0, 1.0, BINS + 1)
_MIDDLES = _EDGES[:-1] + 0.5 / BINS

Verdict = Literal["usual", "changed", "unclear"]


def note_delays(timings: dict[int, list[int]], starts: Ints, delays: Floats) -> None:
    """Count delays, as shares of the early age, by the step of their predictions."""
    steps, which = np.unique(starts, return_inverse=True)
    cells = which * BINS + np.clip(delays * BINS, 0, BINS - 1).astype(np.int64)
    counts = np.bincount(cells, minlength=len(steps) * BINS).reshape(-1, BINS)
    for start, own in zip(steps.tolist(), counts, strict=True):
        timings[start] = (own + timings.get(start, 0)).tolist()


class Pace(msgspec.Struct):
    """Some steps' predictions, and their early labels by delay."""

    steps: float = 0.0
    predictions: float = 0.0
    delays: list[float] = msgspec.field(default_factory=lambda: [0.0] * BINS)

    def add(self, other: Pace) -> None:
        kept = 1.0 - 1.0 / USUAL_STEPS
        self.steps += other.steps
        self.predictions = kept * self.predictions + other.predictions
        self.delays = (kept * np.array(self.delays) + other.delays).tolist()


def compare_pace(usual: Pace, recent: Pace, is_last: bool) -> Verdict:
    """Whether labels come as fast as they did. With `is_last`, the likelier answer is given."""
    before, after = np.array(usual.delays), np.array(recent.delays)
    if not (before.sum() and after.sum() and usual.predictions and recent.predictions):
        return "usual" if is_last else "unclear"
    ratio = (after.sum() / recent.predictions) / (before.sum() / usual.predictions)
    if abs(math.log(ratio)) < SAME_RATE:
        return "usual"
    mean = np.average(_MIDDLES, weights=before)
    variance = np.average((_MIDDLES - mean) ** 2, weights=before)
    error = math.sqrt(variance * (1.0 / before.sum() + 1.0 / after.sum()) + NOISE**2)
    seen = np.average(_MIDDLES, weights=after) - mean
    expected = _find_shift(before, ratio) if ratio < 1.0 else -_find_shift(after, 1.0 / ratio)
    evidence = (seen**2 - (seen - expected) ** 2) / (2.0 * error**2)
    if evidence > (0.0 if is_last and abs(expected) > error else DECISIVE):
        return "changed"
    if evidence < -DECISIVE or is_last:
        return "usual"
    return "unclear"


def _find_shift(delays: Floats, ratio: float) -> float:
    """How the mean moves if all delays grow until only this share of them is within the age."""
    shares = np.concatenate(([0.0], delays.cumsum() / delays.sum()))
    kept = np.diff(np.interp(_EDGES * np.interp(ratio, shares, _EDGES), _EDGES, shares))
    return float(np.average(_MIDDLES, weights=kept) - np.average(_MIDDLES, weights=delays))
