"""Metrics from confusion counts.

Each count is a float, or an array with one entry for each class, threshold or slice. A metric whose
denominator is zero is NaN. Arguments come in the order of the flattened matrix: tn, fp, fn, tp.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .elementwise import sqrt, where

Count = Any  # float, or an array of them


def ratio(part: Count, whole: Count) -> Count:
    if type(whole) is float and type(part) is float:
        return part / whole if whole else math.nan
    if whole.all() if type(whole) is np.ndarray else whole:  # as a rule, and far quicker
        return part / whole
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(whole != 0, np.true_divide(part, whole), np.nan)[()]


def accuracy(tn: Count, fp: Count, fn: Count, tp: Count) -> Count:
    return ratio(tn + tp, tn + fp + fn + tp)


def error_rate(tn: Count, fp: Count, fn: Count, tp: Count) -> Count:
    return ratio(fp + fn, tn + fp + fn + tp)


def precision(tn: Count, fp: Count, fn: Count, tp: Count) -> Count:
    return ratio(tp, tp + fp)


def recall(tn: Count, fp: Count, fn: Count, tp: Count) -> Count:
    return ratio(tp, tp + fn)


def specificity(tn: Count, fp: Count, fn: Count, tp: Count) -> Count:
    return ratio(tn, tn + fp)


def false_positive_rate(tn: Count, fp: Count, fn: Count, tp: Count) -> Count:
    return ratio(fp, tn + fp)


def fbeta(tn: Count, fp: Count, fn: Count, tp: Count, beta: float = 1.0) -> Count:
    hits = (1.0 + beta * beta) * tp
    whole = hits + beta * beta * fn + fp
    return hits / whole if type(whole) is float and whole else ratio(hits, whole)  # spares a call


def jaccard(tn: Count, fp: Count, fn: Count, tp: Count) -> Count:
    return ratio(tp, tp + fp + fn)


def mean_of_defined(metrics: Any) -> Count:
    """The mean over the classes that are present. Of recalls, it is the balanced accuracy."""
    total = present = 0.0
    for metric in metrics:
        total = total + where(is_defined := metric == metric, metric, 0.0)
        present = present + is_defined
    return ratio(total, present)


def geometric_mean(recalls: Any) -> Count:
    return math.prod(recall ** (1 / len(recalls)) for recall in recalls)


# The next three take every class's one-against-rest counts or, if `is_binary`, only the positive
# class's. Summing over classes in this form subtracts no large totals, so a rare class keeps its
# digits.


def _total(count: Count, is_binary: bool) -> Count:
    return count if is_binary else float(np.sum(count))


def _magnify(counts: tuple[Count, ...], is_binary: bool) -> tuple[Count, ...]:
    """Counts in the same proportions, whose products do not underflow."""
    total = _total(sum(counts), is_binary)
    if (is_tiny := (total > 0.0) & (total < 1e-50)) is False:
        return counts
    return tuple(count / where(is_tiny, total, 1.0) for count in counts)


def mcc(tn: Count, fp: Count, fn: Count, tp: Count, is_binary: bool = False) -> Count:
    tn, fp, fn, tp = _magnify((tn, fp, fn, tp), is_binary)
    predicted_spread = sqrt(_total((tp + fp) * (tn + fn), is_binary))
    actual_spread = sqrt(_total((tp + fn) * (tn + fp), is_binary))
    return ratio(_total(tp * tn - fp * fn, is_binary), predicted_spread * actual_spread)


def kappa(tn: Count, fp: Count, fn: Count, tp: Count, is_binary: bool = False) -> Count:
    tn, fp, fn, tp = _magnify((tn, fp, fn, tp), is_binary)
    chance_disagreement = _total((tp + fp) * (fp + tn) + (tp + fn) * (fn + tn), is_binary)
    return ratio(2.0 * _total(tp * tn - fp * fn, is_binary), chance_disagreement)
