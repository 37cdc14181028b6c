"""The main kernel: checked events into a state, a block at a time.

A block is small enough to stay in the first-level cache through three steps: measure each score
(vectorised), add up the sums (vectorised), and scatter the keys into the histogram. Single events
take the same steps, as a block of one. Labels are uint8, 0 or 1; scores and weights are float64.
"""

from __future__ import annotations

import math

import numpy as np
from numba import carray, int64, uint64
from numba.np.unsafe.ndarray import to_fixed_tuple

from ..formulas.bins import Floats
from ..formulas.crowding import MAX_KEPT_SHARE
from ..formulas.jit import borrowed, kernel, prefetch, stack, step
from ..formulas.pointwise import (
    LN2,
    clipped,
    correct_downsampling,
    log,
    mantissa_and_exponent,
    probability_and_loss_of_logit,
)
from . import layout as at
from .checks import validate_events
from .histogram import (
    add_to_sum,
    at_shift,
    can_refine,
    claim_row,
    find_slot,
    is_row_crowded,
    offset_of,
    slot_of,
    views,
    with_room,
    with_weights,
)
from .keys import key_of_probability, key_of_real
from .layout import BLOCK, Ints, State
from .write_cache import hold

SHORT = 4096  # the longest batch that is checked and added in one call

# Letting the compiler reorder additions is what vectorises a sum. Only a block allows it.
reduction = step(fastmath={"reassoc", "contract", "nsz"})


@step(forceinline=True)
def _likelihood(label: int, probability: float) -> float:
    return clipped(probability if label else 1.0 - probability)


@reduction
def _weighted_sums(
    labels: np.ndarray, weights: Floats, probabilities: Floats, losses: Floats
) -> tuple[float, float, float]:
    loss = squared_error = predicted = 0.0
    for i in range(len(labels)):
        error = probabilities[i] - labels[i]
        loss += weights[i] * losses[i]
        squared_error += weights[i] * (error * error)
        predicted += weights[i] * probabilities[i]
    return loss, squared_error, predicted


@reduction
def _plain_sums(labels: np.ndarray, probabilities: Floats) -> tuple[float, float, float]:
    """Without weights, a sum of logarithms is one logarithm of a product.

    Exponents are added apart, so that the product of a block cannot underflow.
    """
    product, exponents, squared_error, predicted = 1.0, 0, 0.0, 0.0
    for i in range(len(labels)):
        mantissa, exponent = mantissa_and_exponent(_likelihood(labels[i], probabilities[i]))
        error = probabilities[i] - labels[i]
        product *= mantissa
        exponents += exponent
        squared_error += error * error
        predicted += probabilities[i]
    return -log(product) - exponents * LN2, squared_error, predicted


@reduction
def _weighted_cell(
    labels: np.ndarray, scores: Floats, weights: Floats, threshold: float, cell: int
) -> tuple[float, float]:
    total = squares = 0.0
    for i in range(len(labels)):
        weight = weights[i] if 2 * labels[i] + (scores[i] >= threshold) == cell else 0.0
        total += weight
        squares += weight * weight
    return total, squares


@step()
def _add_confusion(
    state: State, labels: np.ndarray, scores: Floats, weights: Floats, meaning: int, sign: int
) -> None:
    ints, threshold = state.view(np.int64), state[at.THRESHOLD]
    positives = flagged = hits = 0
    for i in range(len(labels)):
        positives += int64(labels[i])
        flagged += scores[i] >= threshold
        hits += int64(labels[i] & (scores[i] >= threshold))
    misses = positives - hits
    counts = (len(labels) - flagged - misses, flagged - hits, misses, hits)
    for cell in range(4):
        count = counts[cell]
        if not count:
            continue
        total = squares = float(count)
        if meaning != at.UNWEIGHTED:
            total, squares = _weighted_cell(labels, scores, weights, threshold, cell)
        if meaning == at.REPEATED:
            count, squares = int64(total), total
        ints[at.NEGATIVE_COUNT + cell // 2] += sign * count
        add_to_sum(state, at.TN + cell, sign * total)
        add_to_sum(state, at.CONFUSION_SQUARES + cell, sign * squares)


@step()
def compute_keys(state: State, raw_scores: Floats, scores: Floats, keys: Ints) -> None:
    """Fill in the scores, corrected for down-sampling, and their keys."""
    is_probability = state.view(np.int64)[at.SCORE_TYPE] == at.PROBABILITY
    rate = state[at.SAMPLING_RATE]
    if not is_probability:
        log_rate = math.log(rate)
        for i in range(len(keys)):
            scores[i] = raw_scores[i] + log_rate
            keys[i] = key_of_real(scores[i])
    elif rate == 1.0:
        for i in range(len(keys)):
            scores[i] = raw_scores[i]
            keys[i] = key_of_probability(scores[i])
    else:
        for i in range(len(keys)):
            scores[i] = correct_downsampling(raw_scores[i], rate)
            keys[i] = key_of_probability(scores[i])


@step()
def score_keys(state: State, raw_scores: Floats) -> Ints:
    keys = np.empty(len(raw_scores), np.int64)
    compute_keys(state, raw_scores, np.empty(len(keys)), keys)
    return keys


@step()
def _add_losses(
    state: State, labels: np.ndarray, scores: Floats, weights: Floats, meaning: int, sign: int
) -> None:
    score_type = state.view(np.int64)[at.SCORE_TYPE]
    losses = carray(stack(BLOCK, np.float64), len(labels))
    probabilities = carray(stack(BLOCK, np.float64), len(labels))
    if score_type == at.RANK:
        return
    if score_type == at.LOGIT:
        for i in range(len(labels)):
            probabilities[i], losses[i] = probability_and_loss_of_logit(scores[i], labels[i] != 0)
        loss, squared_error, predicted = _weighted_sums(labels, weights, probabilities, losses)
    elif meaning == at.UNWEIGHTED:
        loss, squared_error, predicted = _plain_sums(labels, scores)
    else:
        for i in range(len(labels)):
            losses[i] = -log(_likelihood(labels[i], scores[i]))
        loss, squared_error, predicted = _weighted_sums(labels, weights, scores, losses)
    add_to_sum(state, at.LOSS, sign * loss)
    add_to_sum(state, at.SQUARED_ERROR, sign * squared_error)
    add_to_sum(state, at.PREDICTED, sign * predicted)


@step()
def _scatter(
    state: State,
    labels: np.ndarray,
    keys: Ints,
    scores: Floats,
    weights: Floats,
    meaning: int,
    start: int,
) -> int:
    """Add events to their rows. Returns where room ran out, or the length of the block.

    This leaves main memory idle, so it also fetches what follows `scores` and `weights`.
    """
    ints, order, index = views(state)
    shift, slot_bits = ints[at.SHIFT], ints[at.SLOT_BITS]
    keeps_squares = ints[at.ROW_WIDTH] == at.WEIGHTED_ROW
    first, end = uint64(start), uint64(len(keys))
    rows, offsets = carray(stack(BLOCK, np.uint32), BLOCK), carray(stack(BLOCK, np.float64), BLOCK)
    for i in range(first, end):  # the arithmetic, in a loop that vectorises
        rows[i] = slot_of(keys[i], shift, slot_bits)
        offsets[i] = weights[i] * offset_of(keys[i], shift)
    # Looking rows up apart from adding to them lets the cache misses of many events overlap.
    for i in range(first, end):
        rows[i] = index[rows[i]]
        prefetch(ints, rows[i])
    bin_width = uint64(1) << uint64(shift & 63)
    for i in range(first, end):
        key, weight, row = keys[i], weights[i], uint64(rows[i])
        if not i & uint64(7):  # once for each cache line
            prefetch(scores, end + i)
            prefetch(weights, end + i)
        if meaning != at.UNWEIGHTED and weight == 0.0:
            continue
        if not row or uint64(ints[row] ^ key) >= bin_width:
            row = uint64(claim_row(ints, order, index, key, key))
            if not row:
                return int64(i)
        ints[row] = min(ints[row], key)
        ints[row + uint64(at.HIGH)] = max(ints[row + uint64(at.HIGH)], key)
        row += uint64(labels[i])
        state[row + uint64(at.WEIGHT)] += weight
        state[row + uint64(at.OFFSETS)] += offsets[i]
        if keeps_squares:
            state[row + uint64(at.SQUARES)] += weight * weight if meaning == at.SAMPLED else weight
    return len(keys)


@step()
def _meets_crowd(state: State, keys: Ints) -> bool:
    """Whether a table that was coarsened to its budget is too coarse for these keys.

    A sudden crowd shows in how often a key shares a bin with the one before, and a slow one in
    the row of any of its keys.
    """
    ints, _, index = views(state)
    if ints[at.BUDGET] == ints[at.MAX_BINS] or not (can_refine(ints) and len(keys)):
        return False
    last_offset, shared = (uint64(1) << uint64(ints[at.SHIFT] & 63)) - uint64(1), 0
    for i in range(uint64(1), uint64(len(keys))):
        shared += uint64(keys[i] ^ keys[i - uint64(1)]) - uint64(1) < last_offset  # ties wrap round
    if shared > 6 + MAX_KEPT_SHARE * len(keys):
        return True
    row = int64(index[find_slot(ints, index, keys[0])])
    totals = state[at.TN] + state[at.FP], state[at.FN] + state[at.TP]
    return is_row_crowded(state, row, totals, MAX_KEPT_SHARE)


@step(inline="always")
def _add_sums(
    state: State,
    labels: np.ndarray,
    raw_scores: Floats,
    weights: Floats,
    meaning: int,
    scores: Floats,
    keys: Ints,
) -> None:
    """All but the histogram, for which it fills in `scores` and `keys`."""
    compute_keys(state, raw_scores, scores, keys)
    _add_confusion(state, labels, scores, weights, meaning, int64(1))
    _add_losses(state, labels, scores, weights, meaning, int64(1))


@kernel()
def accumulate_cached(
    cache: Ints,
    state: State,
    labels: np.ndarray,
    raw_scores: Floats,
    raw_weights: Floats,
    meaning: int,
    limits: Floats | None,
) -> tuple[State, bool]:
    """`accumulate`, through a write-back cache unless `cache` is empty. Flush it afterwards.

    With `limits`, the events are unchecked: each block is validated while in cache, which saves
    a pass over memory. The first that fails ends the work half done, and False is returned.
    """
    if meaning == at.SAMPLED:
        state = with_weights(state)
    label_space, key_space = stack(BLOCK, np.uint8), stack(BLOCK, np.int64)
    score_space, weight_space = stack(BLOCK, np.float64), stack(BLOCK, np.float64)
    for start in range(0, len(labels), BLOCK):
        size = min(BLOCK, len(labels) - start)
        block, keys = carray(label_space, size), carray(key_space, size)
        scores, weights = carray(score_space, size), carray(weight_space, size)
        given, raw = borrowed(labels)[start:][:size], borrowed(raw_scores)[start:][:size]
        if limits is None:
            for i in range(size):
                block[i] = given[i]
        elif not validate_events(given, raw, borrowed(limits), block):
            return state, False
        if meaning != at.UNWEIGHTED:
            weights = borrowed(raw_weights)[start:][:size]
        elif not start:
            for i in range(size):
                weights[i] = 1.0
        _add_sums(borrowed(state), block, raw, weights, meaning, scores, keys)
        if len(cache):
            size = hold(cache, block, keys, given, raw)
            keys = carray(key_space, size)
        done = int64(0)
        while done < size:
            if _meets_crowd(borrowed(state), keys[done:]):
                state = at_shift(state, int64(0))  # the next fit finds how fine it must be
            done = _scatter(borrowed(state), block, keys, raw, weights, meaning, done)
            if done < size:
                state = with_room(state, len(labels) - start - done)
    return state, True


@kernel(interpretable=True)
def accumulate(
    state: State, labels: np.ndarray, scores: Floats, weights: Floats, meaning: int
) -> State:
    """`state` with the events added, in place if there is room. UNWEIGHTED reads no weights."""
    no_front = carray(stack(1, np.int64), 0)
    return accumulate_cached(no_front, state, labels, scores, weights, meaning, None)[0]


@step(inline="always")
def _block_of_one(label: int, score: float, weight: float) -> tuple[np.ndarray, Floats, Floats]:
    labels = carray(stack(1, np.uint8), 1)
    scores, weights = carray(stack(1, np.float64), 1), carray(stack(1, np.float64), 1)
    labels[0], scores[0], weights[0] = label, score, weight
    return labels, scores, weights


# The next two serve calls so short that handing an array back to Python would be much of their
# cost, and handing the GIL to another thread far more. They return the state only if it moved.


@kernel(interpretable=True, nogil=False)
def accumulate_one(
    state: State, label: int, score: float
) -> tuple[State | None, tuple[float, ...]]:
    """Also returns the sums from TN to PREDICTED."""
    labels, scores, weights = _block_of_one(label, score, 1.0)
    keys, meaning = carray(stack(1, np.int64), 1), int64(at.UNWEIGHTED)
    _add_sums(borrowed(state), labels, scores, weights, meaning, scores, keys)
    sums = to_fixed_tuple(borrowed(state)[at.TN :], 7)
    if _scatter(borrowed(state), labels, keys, scores, weights, meaning, int64(0)):
        return None, sums
    moved = with_room(state, int64(1))
    _scatter(moved, labels, keys, scores, weights, meaning, int64(0))
    return moved, sums


@kernel(interpretable=True, nogil=False)
def accumulate_if_valid(
    state: State, y_true: np.ndarray, y_score: np.ndarray, limits: Floats
) -> tuple[bool, State | None]:
    """Validate a batch of at most SHORT events, and add it if it passes."""
    labels = carray(stack(SHORT, np.uint8), len(y_true))
    scores = carray(stack(SHORT, np.float64), len(y_true))
    for i in range(len(scores)):
        scores[i] = y_score[i]
    valid = validate_events(y_true, scores, limits, labels)
    after = accumulate(state, labels, scores, scores, int64(at.UNWEIGHTED)) if valid else state
    return valid, None if after.ctypes.data == state.ctypes.data else after


@step()
def _rounding(state: State, label: int, weight: float) -> float:
    """The most that a sum can keep of `weight` by rounding, once it is taken back.

    Errors pile up over many reverts, so this is generous, unless the label's other events are so
    light that they would be mistaken for an error.
    """
    others = state.view(np.int64)[at.NEGATIVE_COUNT + label] - 1
    if not others:
        return np.inf
    typical = (state[at.TN + 2 * label] + state[at.FP + 2 * label] - weight) / others
    return min(max(1e-4 * typical, 1e-14 * weight), 1e-9 * weight)


@step()
def _row_holding(state: State, key: int, label: int, weight: float) -> int:
    """The row of the key's bin, or else a wide one, that can have counted this event. 0 if none."""
    ints, order, index = views(state)
    row = int64(index[find_slot(ints, index, key)])
    for position in range(ints[at.SIZE] + 1):
        is_within = ints[row + at.LOW] <= key <= ints[row + at.HIGH]
        if is_within and state[row + at.WEIGHT + label] >= weight:
            return row
        row = int64(order[position]) if position < ints[at.SIZE] else 0
    return 0


@kernel(nogil=False)
def take_back(state: State, label: int, score: float, weight: float) -> bool:
    """Remove one event. False, with nothing changed, if the state cannot have seen it."""
    labels, scores, weights = _block_of_one(label, score, weight)
    keys = carray(stack(1, np.int64), 1)
    compute_keys(state, scores, scores, keys)
    ints = state.view(np.int64)
    is_weighted = ints[at.ROW_WIDTH] == at.WEIGHTED_ROW
    cell = 2 * label + (scores[0] >= state[at.THRESHOLD])
    rounding = _rounding(state, label, weight)
    if not ints[at.NEGATIVE_COUNT + label] or (weight != 1.0 and not is_weighted):
        return False
    if weight:
        row = _row_holding(state, keys[0], label, 0.999 * weight)
        if not row or state[at.TN + cell] < 0.999 * weight:
            return False
        low = ints[row + at.LOW]
        offset = offset_of(low, ints[at.SHIFT])
        offset += (keys[0] >> at.OFFSET_SHIFT) - (low >> at.OFFSET_SHIFT)
        row += label
        # What is left of a weight after its last event has gone is rounding error.
        left = 1.0 if state[row + at.WEIGHT] - weight > rounding else 0.0
        state[row + at.WEIGHT] = left * (state[row + at.WEIGHT] - weight)
        state[row + at.OFFSETS] = left * max(state[row + at.OFFSETS] - weight * offset, 0.0)
        if is_weighted:
            state[row + at.SQUARES] = left * max(state[row + at.SQUARES] - weight * weight, 0.0)
    _add_confusion(state, labels, scores, weights, int64(at.SAMPLED), int64(-1))
    _add_losses(state, labels, scores, weights, int64(at.SAMPLED), int64(-1))
    if state[at.TN + cell] <= rounding:
        for field in (at.TN + cell, at.CONFUSION_SQUARES + cell):
            state[field] = state[field + at.SUM_COUNT] = 0.0
    if not ints[at.NEGATIVE_COUNT] + ints[at.POSITIVE_COUNT]:  # any sum left is rounding error
        for field in range(at.SUMS, at.SUMS + 2 * at.SUM_COUNT):
            state[field] = 0.0
    return True
