"""Turning some of a state's negatives into positives, as labels that are yet to come will."""

from __future__ import annotations

import numpy as np

from ..formulas.bins import Floats
from ..formulas.final_value import Positives
from ..formulas.jit import kernel
from ..formulas.variances import probabilities_and_losses
from . import layout as at
from .accumulate import compute_keys
from .histogram import scaled
from .layout import Ints, State


@kernel()
def correct_scores(state: State, raw_scores: Floats) -> tuple[Floats, Ints]:
    """Scores as the state's bins have them, after any down-sampling is undone, and their keys."""
    scores, keys = np.empty(len(raw_scores)), np.empty(len(raw_scores), np.int64)
    compute_keys(state, raw_scores, scores, keys)
    return scores, keys


def relabel(original: State, positives: Positives, count: int) -> State:
    """A copy of a state in which this much of the negatives' weight is positive instead.

    `count` is the number of events that stand for that weight.
    """
    if not (count and original[at.TN] + original[at.FP]):
        return original.copy()
    state = scaled(original.copy(), 1.0)  # which gives its rows their squared weights
    ints = state.view(np.int64)
    count = min(count, ints[at.NEGATIVE_COUNT])
    ints[at.NEGATIVE_COUNT] -= count
    ints[at.POSITIVE_COUNT] += count
    _move_sums(state, positives)
    _move_weights(state, positives)
    return state


def _move_sums(state: State, positives: Positives) -> None:
    scores, weights, squares = positives.scores, positives.weights, positives.squares
    for negative, positive, share in (
        (at.TN, at.FN, 1.0 - positives.flagged),
        (at.FP, at.TP, positives.flagged),
    ):
        if (held := state[negative]) and (moved := np.clip((weights * share).sum(), 0.0, held)):
            state[negative], state[positive] = held - moved, state[positive] + moved
            state[negative - at.TN + at.CONFUSION_SQUARES] *= 1.0 - moved / held
            state[positive - at.TN + at.CONFUSION_SQUARES] += max((squares * share).sum(), 0.0)
            state[negative + at.SUM_COUNT] = 0.0
    if (kind := state.view(np.int64)[at.SCORE_TYPE]) != at.RANK:
        (predicted, before), (_, after) = (
            probabilities_and_losses(scores, np.full(1, label), kind == at.LOGIT)
            for label in (0.0, 1.0)
        )
        for field, gain in ((at.LOSS, after - before), (at.SQUARED_ERROR, 1.0 - 2.0 * predicted)):
            state[field] = max(state[field] + (weights * gain).sum(), 0.0)


def _move_weights(state: State, positives: Positives) -> None:
    size = state.view(np.int64)[at.SIZE]
    table = state[at.HEADER :][: size * at.WEIGHTED_ROW].reshape(size, -1)
    order = np.argsort(table.view(np.int64)[:, at.LOW])
    rows = table[order]
    low, high = rows.view(np.int64)[:, at.LOW], rows.view(np.int64)[:, at.HIGH]

    uncorrected = state[: at.HEADER].copy()  # the positives' scores are corrected already
    uncorrected[at.SAMPLING_RATE] = 1.0
    keys = correct_scores(uncorrected, positives.scores)[1]
    homes = np.maximum(np.searchsorted(low, keys, "right") - 1, 0)
    first = (low & ~(-1 << state.view(np.int64)[at.SHIFT])) >> at.OFFSET_SHIFT
    widths = (high >> at.OFFSET_SHIFT) - (low >> at.OFFSET_SHIFT)
    depths = np.clip((keys >> at.OFFSET_SHIFT) - (low[homes] >> at.OFFSET_SHIFT), 0, widths[homes])
    weights, deep, squares = (
        np.maximum(np.bincount(homes, each, size), 0.0)
        for each in (positives.weights, positives.weights * depths, positives.squares)
    )
    offsets = weights * first + np.minimum(deep, weights * widths)

    mass = rows[:, at.WEIGHT].copy()
    left = _without_deficits(mass - weights)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean_offset = np.nan_to_num((rows[:, at.OFFSETS] - offsets) / (mass - weights))
        rows[:, at.SQUARES] *= np.nan_to_num(left / mass)
    rows[:, at.WEIGHT] = left
    rows[:, at.OFFSETS] = left * np.clip(mean_offset, first, first + widths)
    for field, column in ((at.WEIGHT, weights), (at.OFFSETS, offsets), (at.SQUARES, squares)):
        rows[:, field + 1] += column * (weights > 0.0)
    table[order] = rows


def _without_deficits(weights: Floats) -> Floats:
    """A positive may stand for more than its bin holds. The bins on each side share the debt."""
    through = np.clip(weights.cumsum(), 0.0, max(weights.sum(), 0.0))
    rising = np.maximum.accumulate(through) + np.minimum.accumulate(through[::-1])[::-1]
    left = np.diff(rising / 2.0, prepend=0.0)
    return np.where(left > 1e-12 * through[-1], left, 0.0)  # the rest is rounding error
