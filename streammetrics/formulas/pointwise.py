"""What one score means: its probability, its loss, and its correction for down-sampling.

`math.log` and `math.exp` are library calls that stop a loop from being vectorised. The two series
here are plain arithmetic, accurate to a few units in the last place, and about ten times as fast.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .jit import bits_of, float_from, jitable, step

EPSILON = float(np.finfo(np.float64).eps)
LN2 = math.log(2)
# ln 2 in two parts, the first with enough zero bits that its product with an exponent is exact.
_LN2_HEAD = math.floor(LN2 * 2**32) / 2**32
_LN2_TAIL = 1.9082149292705877e-10
_ROOT_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_ATANH_TERMS = np.array([2 / odd for odd in range(19, 0, -2)])
_EXP_TERMS = np.array([1 / math.factorial(power) for power in range(13, -1, -1)])

inlined = step(fastmath={"contract"}, forceinline=True)


@inlined
def mantissa_and_exponent(x: float) -> tuple[float, int]:
    """A normal positive x as m * 2^e, with m within a factor of the square root of 2 from 1."""
    exponent = (bits_of(x) - _ROOT_HALF) >> 52
    return float_from(bits_of(x) - (exponent << 52)), exponent


@inlined
def log(x: float) -> float:
    """ln x = e ln 2 + 2 atanh((m - 1) / (m + 1))."""
    mantissa, exponent = mantissa_and_exponent(x)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = _ATANH_TERMS[0]
    for term in range(1, 10):
        series = series * (s * s) + _ATANH_TERMS[term]
    return np.int32(exponent) * LN2 + s * series


@inlined
def _exp_of_minus(x: float) -> float:
    """e^-x, for x >= 0: with -x = r - k ln 2 and r small, it is e^r / 2^k."""
    x = x if x < 708.0 else 708.0
    halvings = np.int32(x * (1 / LN2) + 0.5)
    rest = (halvings * _LN2_HEAD - x) + halvings * _LN2_TAIL
    series = _EXP_TERMS[0]
    for term in range(1, 14):
        series = series * rest + _EXP_TERMS[term]
    return series * float_from((1023 - np.int64(halvings)) << 52)


@inlined
def clipped(probability: float) -> float:
    """Kept an epsilon away from 0 and 1, as scikit-learn keeps it before it takes a logarithm."""
    above = probability if probability > EPSILON else EPSILON
    return above if above < 1.0 - EPSILON else 1.0 - EPSILON


def loss_of(likelihood: float) -> float:
    """One event's log loss, for Python, from the probability that was given to what happened."""
    is_inside = EPSILON < likelihood < 1.0 - EPSILON
    return -math.log(likelihood if is_inside else clipped.py_func(likelihood))


@inlined
def probability_and_loss_of_logit(logit: float, positive: bool) -> tuple[float, float]:
    """The sigmoid, and the log loss with no clipping."""
    size = abs(logit)
    odds = _exp_of_minus(size)
    total = 1.0 + odds
    share = 1.0 / total
    # The second term restores the digits of tiny odds that the addition rounded away.
    loss = log(total) + (odds - (total - 1.0)) * share
    says_positive = logit >= 0.0
    return (
        share if says_positive else odds * share,
        loss if says_positive == positive else loss + size,
    )


@jitable(error_model="numpy", fastmath=False)
def correct_downsampling(probability: Any, negative_sampling_rate: float) -> Any:
    """The true probability behind a score of a model that trained on a share of the negatives.

    >>> correct_downsampling(0.5, negative_sampling_rate=0.25)
    0.2
    """
    return probability / (probability + (1.0 - probability) / negative_sampling_rate)
