"""When a bin is too coarse for its scores, and how to read bins that were refined too late.

Ranking metrics take the scores in a bin to be spread smoothly over it. A bin is crowded if there is
reason to doubt that: it has a large share of a class, or far more than the bins near it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .bins import Bins, Floats, sum_of
from .jit import borrowed, jitable, kernel, step

MAX_SHARE = 1 / 16  # of a class in one bin, for a histogram to be coarsened
MAX_KEPT_SHARE = 1 / 5  # for it to stay so. The gap keeps chance from undoing a choice
MAX_SPIKE = 1 / 256  # of a class, over twice what the bins nearby have
NEARBY = 2  # bins away, since a crowd may straddle an edge


@jitable()
def is_crowded(weight: Any, squares: Any, nearby: Any, total: float, max_share: float) -> Any:
    """Whether a bin's weight of one class is too much, by three standard errors. Takes arrays."""
    most = np.minimum(max_share * total, MAX_SPIKE * total + 2.0 * nearby)
    return weight - 3.0 * np.sqrt(squares) > most


def binning_error(bins: Bins) -> float:
    """How far binning may have moved the AUC: the share of pairs whose order is a mere guess."""
    return _crowded_pairs(*bins[:4], *bins[6:], bins.guessed)


@step(forceinline=True)
def _is_crowded_at(weights: Floats, squares: Floats, at: int, total: float) -> bool:
    below = weights[at - NEARBY] if at >= NEARBY else 0.0
    above = weights[at + NEARBY] if at + NEARBY < len(weights) else 0.0
    return is_crowded(weights[at], squares[at], max(below, above), total, MAX_KEPT_SHARE)


@kernel(interpretable=True)
def _crowded_pairs(
    low: Floats,
    high: Floats,
    negatives: Floats,
    positives: Floats,
    negative_squares: Floats,
    positive_squares: Floats,
    guessed: float,
) -> float:
    all_negatives, all_positives, share = sum_of(negatives), sum_of(positives), 0.0
    if not (all_negatives and all_positives):
        return 0.0
    for at in range(len(low)):
        if (negatives[at] > 0.0) & (positives[at] > 0.0) & (low[at] < high[at]) and (
            _is_crowded_at(borrowed(negatives), borrowed(negative_squares), at, all_negatives)
            or _is_crowded_at(borrowed(positives), borrowed(positive_squares), at, all_positives)
        ):
            share += negatives[at] / all_negatives * (positives[at] / all_positives)
    return share + guessed


class _SplitBins(Bins):
    """Bins among which the events of wider ones were shared out."""

    guessed = 0.0


def separate(bins: Bins) -> Bins:
    """Disjoint bins, from ones sorted by `low` of which some reach over those that follow."""
    is_wide = np.append(bins.high[:-1] >= bins.low[1:], False)
    # Each narrow bin stays whole, and the gaps between them are cut where a wide one ends.
    ends = np.nextafter(bins.high, np.inf)
    starts, stops = bins.low[~is_wide], ends[~is_wide]
    cuts = np.concatenate((bins.low[is_wide], ends[is_wide]))
    before = np.searchsorted(starts, cuts) - 1
    cuts = cuts[(before < 0) | (cuts >= stops[before])]
    edges = np.unique(np.concatenate((starts, stops, cuts)))
    columns = _spread_out(np.array(bins), edges)
    split = _SplitBins(*columns.compress(columns[2] + columns[3] > 0.0, axis=1))
    split.guessed = _overlapping_pairs(bins, is_wide)
    return split


def _overlapping_pairs(bins: Bins, is_wide: np.ndarray) -> float:
    """At least the share of positive-negative pairs that a wide bin has with those it overlaps."""
    by_high, share = np.argsort(bins.high), 0.0
    started = np.searchsorted(bins.low, bins.high[is_wide], side="right")
    ended = np.searchsorted(bins.high[by_high], bins.low[is_wide])
    if not (bins.negatives.any() and bins.positives.any()):
        return 0.0
    shares = [weights / weights.sum() for weights in (bins.negatives, bins.positives)]
    for own, other in (shares, shares[::-1]):
        by_start, by_end = (np.append(0.0, each.cumsum()) for each in (other, other[by_high]))
        share += own[is_wide] @ (by_start[started] - by_end[ended])
    return float(share)


@step()
def _share_below(depth: float, place: float) -> float:
    """The distribution function of a power law on 0 to 1 whose mean is `place`."""
    if not 0.0 < depth < 1.0:
        return 0.0 if depth <= 0.0 else 1.0
    if place <= 0.5:
        return 1.0 - (1.0 - depth) ** (1.0 / max(place, 1e-9) - 1.0)
    return depth ** (1.0 / max(1.0 - place, 1e-9) - 1.0)


@kernel()
def _spread_out(old: Floats, edges: Floats) -> Floats:
    """The columns of `Bins`, with each old bin's events shared among the spans that it covers."""
    new = np.zeros((8, len(edges) - 1))
    for span in range(len(edges) - 1):
        new[0, span], new[1, span] = edges[span], np.nextafter(edges[span + 1], -np.inf)
    first = 0
    for row in range(old.shape[1]):
        low, high = old[0, row], old[1, row]
        while new[1, first] < low:
            first += 1
        for label in range(2):
            weight, place, squares = old[2 + label, row], old[4 + label, row], old[6 + label, row]
            span, given = first, 0.0
            while given < weight:
                through = weight
                if new[1, span] < high:
                    through *= _share_below((new[1, span] - low) / (high - low), place)
                    through = np.rint(through) if weight == squares else through  # whole events
                part = max(min(through, weight) - given, 0.0)
                is_own = new[0, span] == low and new[1, span] == high
                new[2 + label, span] += part
                new[4 + label, span] += part * (place if is_own else 0.5)
                new[6 + label, span] += part * (squares / weight)
                span, given = span + 1, max(given, through)
    for label in range(2):
        for span in range(len(edges) - 1):
            weight = new[2 + label, span]
            new[4 + label, span] = new[4 + label, span] / weight if weight else 0.5
    return new
