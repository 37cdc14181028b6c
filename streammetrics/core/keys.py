"""Scores as integers that keep their order, so that a bin is `key >> shift`."""

from __future__ import annotations

from ..formulas.jit import bits_of, float_from, step

HALF = 0x3FE0000000000000  # the bits of 0.5
MAGNITUDE = 0x7FFFFFFFFFFFFFFF


@step(forceinline=True)
def key_of_probability(probability: float) -> int:
    """Mirrored about 0.5, so that scores near 1 get bins as fine as those near 0."""
    lower = bits_of(probability) & MAGNITUDE  # -0.0 is 0.0
    return lower if lower <= HALF else 2 * HALF - bits_of(1.0 - probability)


@step(forceinline=True)
def key_of_real(score: float) -> int:
    bits = bits_of(score + 0.0)  # -0.0 + 0.0 is 0.0
    return bits ^ ((bits >> 63) & MAGNITUDE)


@step(forceinline=True)
def score_of(key: int, is_probability: bool) -> float:
    if is_probability and key > HALF:
        return 1.0 - float_from(2 * HALF - key)
    return float_from(key ^ ((key >> 63) & MAGNITUDE))
