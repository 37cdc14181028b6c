"""Figures of how well scores order the two classes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .bins import Bins, Floats
from .confusion import magnified, ratio
from .jit import kernel


@kernel()
def _pairs(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    negative_place: Floats,
    positive_place: Floats,
) -> tuple[float, float, float, float]:
    """Weights of positive-negative pairs: surely in order, unknown, likely in order, and all."""
    known = unknown = likely = negatives_below = all_positives = 0.0
    for at in range(len(low)):
        shared = positives[at] * negatives[at]
        tied = shared if low[at] == high[at] else 0.0
        known += positives[at] * negatives_below + 0.5 * tied
        unknown += shared - tied
        # Where scores are spread evenly over a bin, a place is a rank, and the AUC within the bin
        # is exactly one half plus the gap between the classes' mean ranks.
        lead = min(max(positive_place[at] - negative_place[at], -0.5), 0.5)
        likely += (shared - tied) * (0.5 + lead)
        negatives_below += negatives[at]
        all_positives += positives[at]
    return known, unknown, likely, all_positives * negatives_below


def roc_auc_with_bounds(bins: Bins) -> tuple[float, float, float]:
    """The best estimate of the AUC, then two bounds that surely hold the exact one."""
    known, unknown, likely, pairs = _pairs(*bins[:6])
    if pairs < 1e-100:
        weights = magnified(bins.negatives, bins.positives)
        known, unknown, likely, pairs = _pairs(*bins[:2], *weights, *bins[4:6])
    if not pairs:
        return math.nan, math.nan, math.nan
    rounding = 1e-13 if unknown else 0.0
    return (
        min((known + likely) / pairs, 1.0),
        min(max(known / pairs - rounding, 0.0), 1.0),
        min((known + unknown) / pairs + rounding, 1.0),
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
    def running(weights: Floats) -> Floats:
        return np.concatenate(([0.0], np.cumsum(weights)))

    return Sweep(
        np.concatenate(([np.inf], bins.low[::-1])),
        tn=running(bins.negatives)[::-1],
        fp=running(bins.negatives[::-1]),
        fn=running(bins.positives)[::-1],
        tp=running(bins.positives[::-1]),
    )


def roc_curve(bins: Bins, drop_intermediate: bool) -> tuple[Floats, Floats, Floats]:
    thresholds, _, fp, _, tp = sweep(bins)
    keep = np.ones(len(tp), dtype=bool)
    if drop_intermediate:
        keep[2:-1] = (np.diff(fp[1:], 2) != 0) | (np.diff(tp[1:], 2) != 0)
    return ratio(fp[keep], fp[-1]), ratio(tp[keep], tp[-1]), thresholds[keep]


def precision_recall_curve(bins: Bins) -> tuple[Floats, Floats, Floats]:
    thresholds, _, fp, _, tp = sweep(bins)
    precision = np.concatenate(([1.0], tp[1:] / (tp[1:] + fp[1:])))
    return precision[::-1], ratio(tp, tp[-1])[::-1], thresholds[:0:-1]


def average_precision(bins: Bins) -> float:
    positives, mass = bins.positives[::-1], bins.mass[::-1]
    found, flagged = np.cumsum(positives), np.cumsum(mass)
    # Tied events are flagged together. In a bin of several scores they are flagged one by one, so
    # its average positive is met when part of the bin is still to come.
    to_come = np.where(bins.low < bins.high, bins.positive_place, 0.0)[::-1]
    squares = (bins.negative_squares + bins.positive_squares)[::-1]
    own = np.minimum(squares / mass, positives)
    # Extreme weights can round what is flagged by then down to nothing.
    flagged = np.maximum(flagged - to_come * (mass - own), np.finfo(np.float64).tiny)
    precision = np.minimum(found - to_come * (positives - own), flagged) / flagged
    return ratio(float(np.sum(positives * precision)), float(np.sum(positives)))


def ks(bins: Bins) -> float:
    false_positive_rate, true_positive_rate, _ = roc_curve(bins, drop_intermediate=False)
    return float(np.max(np.abs(true_positive_rate - false_positive_rate)))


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
