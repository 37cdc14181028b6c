"""Metrics of how well scores order the two classes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .bins import Bins, Floats, sum_of
from .confusion import ratio
from .jit import kernel, step


@step(forceinline=True)
def pairs_inside(is_one_score: bool, pairs: float, lead: float) -> tuple[float, float, float]:
    """Of one bin's pairs: half the tied ones, the unknown ones, and those likely in order.

    Where scores are spread evenly over a bin, a place is a rank, and the AUC within the bin is
    exactly one half plus `lead`, the gap between the classes' places.
    """
    unknown = 0.0 if is_one_score else pairs
    return 0.5 * (pairs - unknown), unknown, unknown * (0.5 + min(max(lead, -0.5), 0.5))


@step(forceinline=True)
def add_unrounded(total: float, error: float, value: float) -> tuple[float, float]:
    """A sum, and all that rounding has taken from it (Knuth)."""
    after = total + value
    seen = after - total
    return after, error + ((total - (after - seen)) + (value - seen))


@step()
def _pairs(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    negative_place: Floats,
    positive_place: Floats,
    scale: float,
) -> tuple[float, float, float, float]:
    """Weights of positive-negative pairs: surely in order, unknown, likely in order, and all."""
    known = unknown = likely = error = negatives_below = all_positives = 0.0
    for at in range(len(low)):
        lead = positive_place[at] - negative_place[at]
        misses, hits = negatives[at] * scale, positives[at] * scale
        inside = pairs_inside(low[at] == high[at], hits * misses, lead)
        known += hits * negatives_below + inside[0]
        unknown += inside[1]
        likely, error = add_unrounded(likely, error, inside[2])
        negatives_below += misses
        all_positives += hits
    return known, unknown, likely + error, all_positives * negatives_below


def roc_auc_with_bounds(bins: Bins) -> tuple[float, float, float]:
    """The best estimate of the AUC, then two bounds that surely hold the exact one."""
    return _auc(*bins[:6], bins.guessed)


@kernel(interpretable=True)
def _auc(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    negative_place: Floats,
    positive_place: Floats,
    guessed: float,
) -> tuple[float, float, float]:
    total = sum_of(negatives) + sum_of(positives)
    scale = 1.0 / max(total, 1e-300) if total < 1e-50 else 1.0  # or products would underflow
    known, unknown, likely, pairs = _pairs(
        low, high, negatives, positives, negative_place, positive_place, scale
    )
    if not pairs:
        return math.nan, math.nan, math.nan
    margin = guessed + (1e-13 if unknown or guessed else 0.0)
    return (
        min((known + likely) / pairs, 1.0),
        min(max(known / pairs - margin, 0.0), 1.0),
        min((known + unknown) / pairs + margin, 1.0),
    )


class Sweep(NamedTuple):
    """Confusion counts at each threshold that the bins resolve, from infinity downwards."""

    thresholds: Floats
    tn: Floats
    fp: Floats
    fn: Floats
    tp: Floats

    @property
    def counts(self) -> tuple[Floats, Floats, Floats, Floats]:
        return self.tn, self.fp, self.fn, self.tp


def sweep(bins: Bins) -> Sweep:
    return Sweep(*_swept(bins.low, bins.negatives, bins.positives))


@kernel(interpretable=True)
def _swept(low: Floats, negatives: Floats, positives: Floats) -> Floats:
    """Each count is summed from its own end, so a small one keeps its digits."""
    size = len(low)
    columns = np.empty((5, size + 1))
    columns[0, 0] = np.inf
    columns[1, size] = columns[2, 0] = columns[3, size] = columns[4, 0] = 0.0
    tn = fp = fn = tp = 0.0
    for up in range(size):
        down = size - 1 - up
        tn, fp = tn + negatives[up], fp + negatives[down]
        fn, tp = fn + positives[up], tp + positives[down]
        columns[0, up + 1], columns[2, up + 1], columns[4, up + 1] = low[down], fp, tp
        columns[1, down], columns[3, down] = tn, fn
    return columns


def roc_curve(bins: Bins, drop_intermediate: bool) -> tuple[Floats, Floats, Floats]:
    thresholds, _, fp, _, tp = sweep(bins)
    keep: np.ndarray | slice = slice(None)
    if drop_intermediate:
        keep = np.ones(len(tp), dtype=bool)
        keep[2:-1] = (np.diff(fp[1:], 2) != 0) | (np.diff(tp[1:], 2) != 0)
    return ratio(fp[keep], fp[-1]), ratio(tp[keep], tp[-1]), thresholds[keep]


def precision_recall_curve(bins: Bins) -> tuple[Floats, Floats, Floats]:
    thresholds, _, fp, _, tp = sweep(bins)
    precision = np.concatenate(([1.0], tp[1:] / (tp[1:] + fp[1:])))
    return precision[::-1], ratio(tp, tp[-1])[::-1], thresholds[:0:-1]


def average_precision(bins: Bins) -> float:
    return ratio(*_precisions(*bins[:4], *bins[5:]))


@kernel(interpretable=True)
def _precisions(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    positive_place: Floats,
    negative_squares: Floats,
    positive_squares: Floats,
) -> tuple[float, float]:
    """The sum of the precisions at which the positives are found, and their weight."""
    total = found = flagged = 0.0
    for at in range(len(low) - 1, -1, -1):
        hits, mass = positives[at], negatives[at] + positives[at]
        found, flagged = found + hits, flagged + mass
        # Tied events are flagged together. In a bin of several scores they are flagged one by one,
        # so its average positive is met when part of the bin is still to come.
        to_come = positive_place[at] if low[at] < high[at] else 0.0
        own = min((negative_squares[at] + positive_squares[at]) / mass, hits)
        # Extreme weights can round what is flagged by then down to nothing.
        by_then = max(flagged - to_come * (mass - own), np.finfo(np.float64).tiny)
        total += hits * (min(found - to_come * (hits - own), by_then) / by_then)
    return total, found


def ks(bins: Bins) -> float:
    return _widest_gap(bins.negatives, bins.positives)


@kernel(interpretable=True)
def _widest_gap(negatives: Floats, positives: Floats) -> float:
    all_negatives, all_positives = sum_of(negatives), sum_of(positives)
    if not (all_negatives and all_positives):
        return math.nan
    tn = fn = widest = 0.0
    for at in range(len(negatives)):
        tn, fn = tn + negatives[at], fn + positives[at]
        widest = max(widest, abs(tn / all_negatives - fn / all_positives))
    return min(widest, 1.0)


def gain(bins: Bins, share: float) -> float:
    """The height of the `gain_curve` where this share is flagged."""
    return _gain(bins.negatives, bins.positives, share)


@kernel(interpretable=True)
def _gain(negatives: Floats, positives: Floats, share: float) -> float:
    all_positives = sum_of(positives)
    if not all_positives:
        return math.nan
    wanted, flagged, found = share * (sum_of(negatives) + all_positives), 0.0, 0.0
    for at in range(len(negatives) - 1, -1, -1):
        mass = negatives[at] + positives[at]
        if flagged + mass > wanted and share < 1.0:
            return min((found + (wanted - flagged) / mass * positives[at]) / all_positives, 1.0)
        flagged, found = flagged + mass, found + positives[at]
    return 1.0


def gain_curve(bins: Bins) -> tuple[Floats, Floats, Floats]:
    thresholds, _, fp, _, tp = sweep(bins)
    return ratio(fp + tp, fp[-1] + tp[-1]), ratio(tp, tp[-1]), thresholds


def confusion_at(bins: Bins, threshold: float) -> tuple[float, list[float], list[float]]:
    """The nearest threshold that the bins resolve; its four counts; their squared weights."""
    cut = int(np.searchsorted(bins.high, threshold))
    if cut < len(bins.low) and bins.low[cut] < threshold:
        if threshold - bins.low[cut] <= bins.high[cut] - threshold:
            threshold = float(bins.low[cut])
        else:
            threshold = math.nextafter(bins.high[cut], math.inf)
            cut += 1

    def split(*classes: Floats) -> list[float]:
        return [float(side.sum()) for each in classes for side in (each[:cut], each[cut:])]

    return (
        threshold,
        split(bins.negatives, bins.positives),
        split(bins.negative_squares, bins.positive_squares),
    )
