"""DeLong's variance from the events' ranks, as an oracle for the histograms."""

import numpy as np
from scipy.stats import rankdata


def placements(labels, scores):
    ranks, is_positive = rankdata(scores), labels == 1
    return [
        (ranks[own] - rankdata(scores[own])) / np.sum(~own) for own in (is_positive, ~is_positive)
    ]


def delong_variance(labels, scores, others=None):
    """Of one AUC or, given a second model's scores, of the difference."""
    placed = placements(labels, scores)
    if others is not None:
        placed = [a - b for a, b in zip(placed, placements(labels, others), strict=True)]
    return sum(np.var(each, ddof=1) / len(each) for each in placed)
