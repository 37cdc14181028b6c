"""One slice's distribution of scores through time."""

from __future__ import annotations

from typing import NamedTuple, Self

import msgspec
import numpy as np

from ..formulas import drift
from ..formulas.bins import Bins, Floats
from .series import (
    HISTORY_BLOCKS,
    MIN_BASELINE,
    PRIOR_DEGREES_OF_FREEDOM,
    REFERENCE_BLOCKS,
    Amount,
    Count,
)


class Shift(NamedTuple):
    """`ratio` is the PSI over what independent events would give with no shift."""

    psi: float
    ratio: float
    groups: int

    def p_value(self, overdispersion: float = 1.0, degrees_of_freedom: float = 1e9) -> float:
        from scipy.special import fdtrc

        return float(
            fdtrc(
                max(self.groups - 1, 1), degrees_of_freedom, self.ratio / max(overdispersion, 1.0)
            )
        )


def shift(baseline: Floats, counts: Floats) -> Shift:
    before, now = float(baseline.sum()), float(counts.sum())
    if not (before and now):
        return Shift(0.0, 0.0, 1)
    psi = drift.psi(baseline / before, counts / now, before, now)
    groups = int(np.count_nonzero(baseline + counts))
    return Shift(psi, psi / (1.0 / before + 1.0 / now) / max(groups - 1, 1), groups)


class ScoreHistory(msgspec.Struct, array_like=True):
    """Effective counts of events between `edges`, which are the first block's deciles."""

    edges: list[float]
    reference: list[Amount]
    history: list[Amount]
    is_given: bool
    blocks: Count = 0
    dispersion: float = 1.0

    def __post_init__(self) -> None:
        if not len(self.edges) + 1 == len(self.reference) == len(self.history):
            raise ValueError("a history of scores is malformed")

    @classmethod
    def of(cls, bins: Bins, is_given: bool) -> Self:
        edges = drift.group_edges(bins).tolist()
        scores = cls(edges, [0.0] * (len(edges) + 1), [0.0] * (len(edges) + 1), is_given)
        if is_given:
            scores.reference = scores.counts(bins).tolist()
        return scores

    def counts(self, bins: Bins) -> Floats:
        return drift.group_shares(bins, np.array(self.edges)) * drift.effective_events(bins)

    def has_baseline(self, against: str | None) -> bool:
        return (self.is_given and against != "history") or self.blocks >= MIN_BASELINE

    def test(self, counts: Floats, against: str | None) -> Shift | None:
        if not self.has_baseline(against):
            return None
        is_given = self.is_given and against != "history"
        baseline = self.reference if is_given or against == "reference" else self.history
        return shift(np.array(baseline), counts)

    def p_value(self, found: Shift) -> float:
        measured = min(max(self.blocks - 1, 0), HISTORY_BLOCKS) * (found.groups - 1)
        return found.p_value(self.dispersion, PRIOR_DEGREES_OF_FREEDOM + measured)

    def learn(self, counts: Floats) -> None:
        history = np.array(self.history)
        if self.blocks:
            ratio = shift(history, counts).ratio
            if self.blocks > MIN_BASELINE:  # a shift too slight to fire is still not noise
                ratio = min(ratio, 4.0 * max(self.dispersion, 1.0))
            self.dispersion += (ratio - self.dispersion) / min(self.blocks, HISTORY_BLOCKS)
        self.blocks += 1
        fade = 1.0 if self.blocks <= HISTORY_BLOCKS else 1.0 - 1.0 / HISTORY_BLOCKS
        self.history = (history * fade + counts).tolist()
        if not self.is_given and self.blocks <= REFERENCE_BLOCKS:
            self.reference = self.history
