"""How far one distribution of scores lies from another, and what scores alone foretell."""

from __future__ import annotations

import numpy as np

from .bins import Bins, Floats
from .intervals import effective

GROUPS = 10


def effective_events(bins: Bins) -> float:
    """At least one, even where decay has left weights too small to square."""
    squares = bins.negative_squares.sum() + bins.positive_squares.sum()
    return max(effective(float(bins.mass.sum()), float(squares)), 1.0)


def shares_through(bins: Bins, scores: Floats) -> Floats:
    """The share of events at or below each score. A bin's events are taken to lie evenly."""
    mass = bins.mass
    through = mass.cumsum()
    at = np.maximum(bins.low.searchsorted(scores, side="right") - 1, 0)
    low, high = bins.low[at], bins.high[at]
    above = (high - np.minimum(np.maximum(scores, low), high)) / np.where(low < high, high - low, 1)
    return np.where(scores < low, 0.0, through[at] - mass[at] * above) / through[-1]


def group_edges(reference: Bins) -> Floats:
    """The upper edges of the reference's deciles. A score that fills one is a group of its own."""
    mass = reference.mass
    through = mass.cumsum()
    at = np.unique(through.searchsorted(np.arange(1, GROUPS) / GROUPS * through[-1] * (1 - 1e-12)))
    heavy = at[mass[at] >= through[-1] / GROUPS]
    return np.union1d(reference.high[at], np.nextafter(reference.low[heavy], -np.inf))


def group_shares(bins: Bins, edges: Floats) -> Floats:
    through = np.concatenate(([0.0], shares_through(bins, edges), [1.0]))
    return np.maximum(through[1:] - through[:-1], 0.0)


def psi(reference: Floats, current: Floats, reference_events: float, events: float) -> float:
    """The population stability index. A group that one side lacks counts as half an event."""
    held = (reference > 0.0) | (current > 0.0)
    before, now = reference[held], current[held]
    before = np.where(before > 0.0, before, np.minimum(0.5 / reference_events, now))
    now = np.where(now > 0.0, now, np.minimum(0.5 / events, before))
    return float(((now - before) * np.log(now / before)).sum())


def jensen_shannon(reference: Floats, current: Floats) -> float:
    """The distance, in base 2: 0 for the same shares, 1 for shares with no group in common."""
    middle = (reference + current) / 2.0
    bits = sum(
        np.sum(shares[shares > 0] * np.log2(shares[shares > 0] / middle[shares > 0]))
        for shares in (reference, current)
    )
    return float(np.sqrt(max(bits / 2.0, 0.0)))


def ks_distance(reference: Bins, current: Bins) -> float:
    """The widest gap between the two cumulative distributions."""
    scores = np.concatenate((reference.high, current.high))
    return float(np.abs(shares_through(reference, scores) - shares_through(current, scores)).max())


def expected_labels(reference: Bins, current: Bins) -> Bins:
    """`current`, with each bin split between the classes as the reference leads one to expect.

    The rate of positives is fitted to rise with the score, and then interpolated between the
    centres of its flat steps, which would otherwise tie scores that differ.
    """
    from scipy.optimize import isotonic_regression

    mass = reference.mass
    fit = isotonic_regression(reference.positives / mass, weights=mass)
    starts = fit.blocks[:-1]
    centres = np.add.reduceat(mass * reference.means(), starts) / fit.weights
    rates = np.interp(current.means(), centres, fit.x[starts])
    positives, negatives = current.mass * rates, current.mass * (1.0 - rates)
    middle = np.full(len(rates), 0.5)
    return Bins(
        current.low, current.high, negatives, positives, middle, middle, negatives, positives
    )
