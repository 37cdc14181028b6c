"""Metrics from confusion counts.

Each count is a float, or an array with one entry for each class or threshold. A metric whose
denominator is zero is NaN. Arguments come in the order of the flattened matrix: tn, fp, fn, tp.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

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


def mean_of_defined(metrics: Any) -> float:
    """The mean over the classes that are present. Of recalls, it is the balanced accuracy."""
    defined = [metric for metric in metrics if metric == metric]
    return ratio(math.fsum(defined), float(len(defined)))


def geometric_mean(recalls: Any) -> float:
    return float(math.prod(recall ** (1 / len(recalls)) for recall in recalls))


# The next two take one class's counts, or every class's one-against-rest counts. Summing over
# classes in this form subtracts no large totals, so a rare class keeps its digits.


def _total(count: Count) -> float:
    return count if type(count) is float else float(np.sum(count))


def magnified(*counts: Count) -> tuple[Count, ...]:
    """Counts in the same proportions, whose products do not underflow."""
    total = _total(sum(counts))
    return tuple(count / total for count in counts) if 0.0 < total < 1e-50 else counts


def mcc(tn: Count, fp: Count, fn: Count, tp: Count) -> float:
    tn, fp, fn, tp = magnified(tn, fp, fn, tp)
    predicted_spread = math.sqrt(_total((tp + fp) * (tn + fn)))
    actual_spread = math.sqrt(_total((tp + fn) * (tn + fp)))
    return ratio(_total(tp * tn - fp * fn), predicted_spread * actual_spread)


def kappa(tn: Count, fp: Count, fn: Count, tp: Count) -> float:
    tn, fp, fn, tp = magnified(tn, fp, fn, tp)
    chance_disagreement = _total((tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))
    return ratio(2.0 * _total(tp * tn - fp * fn), chance_disagreement)
