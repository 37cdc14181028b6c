"""What makes an event countable, and the errors for one that is not."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..formulas.jit import jitable, kernel
from .columns import as_number, as_numbers
from .errors import InputError, Setting, StreamMetricsError
from .figures import NotApplicableError

MAX_WEIGHT = 1e100  # products of weights must not overflow
# Bounds on a saved state. Scaling may take an event's weight well past MAX_WEIGHT.
MAX_COUNT, MAX_MEAN_WEIGHT = 1 << 61, 1e150 / 2**62
MAX_TRIALS = 2**53  # the last whole number that float64 counts to


def score_range(score_type: str) -> tuple[float, float]:
    return (0.0, 1.0) if score_type == "probability" else (-sys.float_info.max, sys.float_info.max)


def check_missing_policy(missing: str) -> str:
    if missing not in ("error", "skip"):
        raise StreamMetricsError(
            Setting("missing") + f" is {missing!r}; it must be 'error' or 'skip'."
        )
    return missing


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not isinstance(value, Hashable) or value not in choices:
        told = ", ".join(map(repr, choices))
        raise StreamMetricsError(Setting(name) + f" is {value!r}. Choose from: {told}.")


def as_within(name: str, value: Any, highest: float) -> float:
    """An argument that must be a number from 0 to `highest`."""
    number = as_number(value, name)
    if not 0.0 <= number <= highest:
        raise StreamMetricsError(
            Setting(name) + f" is {value!r}; it must be from 0 to {highest:g}."
        )
    return number


def check_beta(beta: Any) -> float:
    return as_within("beta", beta, math.sqrt(MAX_WEIGHT))


def check_threshold(threshold: Any, score_type: str) -> float:
    """Infinity is allowed, since curves start there."""
    number = as_number(threshold, "threshold")
    if math.isnan(number):
        raise StreamMetricsError(Setting("threshold") + " is NaN; it must be a number.")
    if score_type == "probability" and not (0.0 <= number <= 1.0 or number == math.inf):
        raise StreamMetricsError(
            Setting("threshold") + f" is {number!r}, but probabilities lie in 0 to 1."
        )
    return number


def check_probabilities(score_type: str) -> None:
    if score_type == "rank":
        raise NotApplicableError(
            "Ranks have no loss or calibration. These need "
            + Setting("score_type")
            + " probability or logit."
        )


def missing_error(field: str, position: int | None) -> InputError:
    remedy = 'To skip and count such events, set {setting} to "skip".'
    return InputError(field, None, "a missing value", position, remedy, "missing")


def score_error(field: str, score: float, position: int | None) -> InputError:
    if score != score:
        return missing_error(field, position)
    if abs(score) == np.inf:
        return InputError(field, score, "not finite", position)
    remedy = "If the scores are not probabilities, set {setting} to logit or rank."
    return InputError(field, score, "outside 0 to 1", position, remedy, "score_type")


def weight_error(weight: float, position: int | None) -> InputError:
    return InputError("sample_weight", weight, f"not a weight from 0 to {MAX_WEIGHT:g}", position)


@kernel(interpretable=True)
def all_within(values: np.ndarray, low: float, high: float) -> bool:
    """False for a NaN. With no early exit, the loop vectorises."""
    within = True
    for i in range(len(values)):
        within &= (low <= values[i]) & (values[i] <= high)
    return within


@kernel(interpretable=True)
def validate_events(
    labels: np.ndarray, scores: np.ndarray, limits: np.ndarray, is_positive: np.ndarray
) -> bool:
    """Mark the positives. True if every label is one of the two and every score is in range.

    `limits` holds the positive label, the negative one, and the lowest and highest score.
    """
    positive, negative, low, high = limits[0], limits[1], limits[2], limits[3]
    valid = True
    for i in range(len(labels)):
        label = np.float64(labels[i])
        is_positive[i] = label == positive
        valid &= (label == positive) | (label == negative)
        valid &= (low <= scores[i]) & (scores[i] <= high)
    return valid


@jitable()
def is_rounding_error(error: Any, total: Any) -> Any:
    """Whether a saved sum of this size could carry this error."""
    return abs(error) - 1e-300 <= 1e-12 * total


def outside(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Which values are out of range or NaN."""
    return ~((values >= np.float64(low)) & (values <= np.float64(high)))


def first(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def as_weight(sample_weight: Any) -> float:
    """One event's weight."""
    if type(sample_weight) is not float:
        sample_weight = 1.0 if sample_weight is None else as_number(sample_weight, "sample_weight")
    if not 0.0 <= sample_weight <= MAX_WEIGHT:
        raise weight_error(sample_weight, None)
    return sample_weight


def as_weights(sample_weight: Any) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = as_numbers(sample_weight, "sample_weight")
    if not all_within(weights, 0.0, MAX_WEIGHT):
        position = first(wrong := outside(weights, 0.0, MAX_WEIGHT))
        raise weight_error(float(weights[position]), position).among(wrong)
    return weights


def skipped_events(missing: str, **absent: np.ndarray) -> np.ndarray | None:
    """Which events lack a value in any field, if some do and the policy lets them be skipped."""
    skipped = np.logical_or.reduce(list(absent.values()))
    position = first(skipped)
    if position is None:
        return None
    if missing == "error":
        raise missing_error(next(field for field in absent if absent[field][position]), position)
    return skipped


def check_scores(scores: np.ndarray, score_type: str, field: str = "y_score") -> None:
    """Every score that is not missing is in range."""
    position = first(wrong := outside(scores, *score_range(score_type)) & ~np.isnan(scores))
    if position is not None:
        raise score_error(field, float(scores[position]), position).among(wrong)


def check_counts(positives: np.ndarray, trials: np.ndarray) -> None:
    for field, counts in (("positives", positives), ("trials", trials)):
        wrong = outside(counts, 0, MAX_TRIALS) | (counts != np.floor(counts))
        if (position := first(wrong & ~np.isnan(counts))) is not None:
            raise InputError(field, float(counts[position]), "not a count of events", position)
    if (position := first(positives > trials)) is not None:
        problem = f"more than its {int(trials[position]):,} trials"
        raise InputError("positives", int(positives[position]), problem, position)
    if np.nansum(trials, dtype=np.float64) > MAX_TRIALS:
        raise StreamMetricsError(f"The trials add up to more than the limit of {MAX_TRIALS:,}.")
