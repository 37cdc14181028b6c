"""Generated data, for the demo, the examples and the benchmarks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_LOGIT_SPREAD = 1.0  # gives an AUC of about 0.75, as real click models have


def click_feed(
    n: int, seed: int = 0, rate: float = 0.01
) -> tuple[NDArray[np.int8], NDArray[np.float64]]:
    """`n` generated impressions: whether each was clicked, and a model's predicted click rate.

    The scores are logit-normal and calibrated, and their mean is `rate`.

    >>> click, pctr = click_feed(100_000)
    >>> round(float(pctr.mean()), 3), round(float(click.mean()), 2)
    (0.01, 0.01)
    """
    if not 0 < rate < 1:
        raise ValueError(f"rate is {rate!r}, but must be between 0 and 1.")
    random = np.random.default_rng(seed)
    pctr = _sigmoid(random.normal(_mean_logit(rate), _LOGIT_SPREAD, n))
    return (random.random(n) < pctr).view(np.int8), pctr


def _sigmoid(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return 1 / (1 + np.exp(-logits))


def _mean_logit(rate: float) -> float:
    """The centre at which the scores average `rate`. It has no closed form, so iterate."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(32)
    centre = 0.0
    for _ in range(30):
        mean = np.average(_sigmoid(centre + _LOGIT_SPREAD * nodes), weights=weights)
        centre += float(np.log(rate / (1 - rate)) - np.log(mean / (1 - mean)))
    return centre
