"""Scores as tools write them, turned into probabilities of the positive class."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streammetrics.core.checks import all_within
from streammetrics.core.columns import factorize
from streammetrics.core.errors import InputError
from streammetrics.core.state import contiguous
from streammetrics.io.columns import values

ROUNDING = 1e-4  # how far outside 0 to 1 a probability may be. fastText writes 1.00001.


def strip_percent_signs(column: pa.Array) -> pa.Array:
    """So that 12% and 12 are the same, in a column of percentages."""
    return pc.replace_substring(column, "%", "") if values.is_text(column.type) else column


def scale_confidences(scores: np.ndarray) -> np.ndarray:
    """The likelier of two classes has 0.5 to 1, or 50 to 100, so each value shows its own scale.

    >>> scale_confidences(np.array([0.75, 75, 7, 750])).tolist()
    [0.75, 0.75, 7.0, 750.0]
    """
    return np.where((scores >= 50) & (scores <= 100 * (1 + ROUNDING)), scores / 100, scores)


def clip_rounding(scores: np.ndarray) -> tuple[np.ndarray, int]:
    """The scores, with those just outside 0 to 1 moved in, and how many these were.

    >>> clip_rounding(np.array([0.5, 1.00001, 1.7]))
    (array([0.5, 1. , 1.7]), 1)
    """
    if all_within(contiguous(scores), 0.0, 1.0):
        return scores, 0
    clipped = scores.clip(0.0, 1.0)
    is_rounded = (clipped != scores) & (abs(clipped - scores) <= ROUNDING)
    return np.where(is_rounded, clipped, scores), int(is_rounded.sum())


def check_predictions(predictions: Any, labels: Any, positive: Hashable, field: str) -> np.ndarray:
    """Refuse a third class among a batch's labels and predictions. Returns the missing ones."""
    codes, classes = factorize(predictions, field)
    negatives = [x for x in (*factorize(labels, "y_true")[1], *classes) if x != positive]
    for code, each in enumerate(classes):
        if each != positive and each != negatives[0] and (codes == code).any():
            problem = f"a third label beside {positive!r} (positive) and {negatives[0]!r}"
            raise InputError(field, each, problem, int((codes == code).argmax()))
    return codes < 0


def from_confidence(scores: np.ndarray, predictions: Any, positive: Hashable) -> np.ndarray:
    """An impossible score stays as it is, for the error to show.

    >>> from_confidence(np.array([0.75, 0.75, 7]), np.array([1, 0, 0]), 1).tolist()
    [0.75, 0.25, 7.0]
    """
    codes, classes = factorize(predictions, "y_pred")
    is_negative = np.array([*(each != positive for each in classes), False])[codes]
    return np.where(is_negative & (scores >= 0) & (scores <= 1), 1 - scores, scores)
