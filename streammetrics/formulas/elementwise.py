"""Arithmetic on one state's float, or on an array with an entry for each of many states.

NumPy alone would do, but it takes ten times as long over a single float.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

Number = Any  # float, or an array of them


def where(condition: Any, chosen: Number, other: Number) -> Number:
    if type(condition) is np.ndarray:
        return np.where(condition, chosen, other)
    return chosen if condition else other


def at_least(value: Number, least: Number) -> Number:
    """A `value` of NaN stays so, and a `least` of NaN sets no limit."""
    is_below = value < least
    return value if is_below is False else where(is_below, least, value)


def at_most(value: Number, most: Number) -> Number:
    is_above = value > most
    return value if is_above is False else where(is_above, most, value)


def sqrt(value: Number) -> Number:
    return np.sqrt(value) if type(value) is np.ndarray else math.sqrt(value)


def exp(value: Number) -> Number:
    return np.exp(value) if type(value) is np.ndarray else math.exp(value)
