"""One slice's distribution of scores through time."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from ..formulas import drift
from ..formulas.bins import Bins, Floats
from .mix import Mix, Weights, add_weights, scale_weights
from .series import (
    HISTORY_BLOCKS,
    MIN_BASELINE,
    PRIOR_DEGREES_OF_FREEDOM,
    REFERENCE_BLOCKS,
    Amount,
    Count,
)


class Shift(NamedTuple):
    """`ratio` is the distance over what independent events would give with no shift."""

    psi: float
    ratio: float
    groups: int

    def p_value(
        self, overdispersion: float = 1.0, blocks: float = 1e9, has_cycle: bool = False
    ) -> float:
        """`overdispersion` is the usual `ratio`, as measured on so many blocks."""
        from scipy.special import fdtrc

        free, factor = max(self.groups - 1.0, 1.0), max(overdispersion, 1.0)
        if has_cycle:  # which moves the groups together (Satterthwaite's rule)
            joint = factor * factor / (1.0 / free + (factor - 1.0) * (factor - 1.0))
            free = max(joint, min(free, 2.0))
        return float(fdtrc(free, PRIOR_DEGREES_OF_FREEDOM + blocks * free, self.ratio / factor))


def shift(baseline: Floats, counts: Floats) -> Shift:
    before, now = float(baseline.sum()), float(counts.sum())
    if not (before and now):
        return Shift(0.0, 0.0, 1)
    psi = drift.psi(baseline / before, counts / now, before, now)
    is_held = (pooled := (baseline + counts) / (before + now)) > 0.0
    pearson = float(((baseline / before - counts / now)[is_held] ** 2 / pooled[is_held]).sum())
    # The two agree in large samples. PSI overstates few events, and Pearson's a rare group.
    chi_square, groups = min(psi, pearson) / (1.0 / before + 1.0 / now), int(is_held.sum())
    return Shift(psi, chi_square / max(groups - 1, 1), groups)


class ScoreHistory(msgspec.Struct, array_like=True):
    """Effective counts of events between `edges`, which are the first block's deciles."""

    edges: list[float]
    reference: list[Amount]
    history: list[Amount]
    is_given: bool
    blocks: Count = 0
    dispersion: float = 1.0
    reference_mix: Weights = {}
    history_mix: Weights = {}
    usual_psi: float = 0.0  # beyond that of noise

    def __post_init__(self) -> None:
        if not len(self.edges) + 1 == len(self.reference) == len(self.history):
            raise ValueError("a history of scores is malformed")

    @classmethod
    def of(cls, bins: Bins, is_given: bool, shares: Weights | None = None) -> Self:
        edges = drift.group_edges(bins).tolist()
        scores = cls(edges, [0.0] * (len(edges) + 1), [0.0] * (len(edges) + 1), is_given)
        if is_given:
            scores.reference, scores.reference_mix = scores.counts(bins).tolist(), shares or {}
        return scores

    def counts(self, bins: Bins) -> Floats:
        return drift.group_shares(bins, np.array(self.edges)) * drift.effective_events(bins)

    def has_baseline(self, against: str | None) -> bool:
        return (self.is_given and against != "history") or self.blocks >= MIN_BASELINE

    def test(self, counts: Floats, against: str | None, mix: Mix | None = None) -> Shift:
        """With a `mix`, the baseline is first brought to it."""
        is_fixed = against == "reference" or (self.is_given and against is None)
        baseline = np.array(self.reference if is_fixed else self.history)
        before = self.reference_mix if is_fixed else self.history_mix
        effect = mix and mix.effect(
            self._read_shares, before, mix.shares, is_fixed and self.is_given
        )
        if effect is not None:
            baseline = np.maximum(baseline + effect * baseline.sum(), 0.0)
        return shift(baseline, counts)

    def _read_shares(self, state: Any) -> Floats:
        return drift.group_shares(state.served_scores().distribution(), np.array(self.edges))

    def p_value(self, found: Shift, cycle_psi: float | None) -> float:
        """`cycle_psi` is what slices have seen of cycles, or None if a block outlasts them."""
        overdispersion = max(self.dispersion, 1.0 + (cycle_psi or 0.0) * found.ratio / found.psi)
        blocks = min(max(self.blocks - 1, 0), HISTORY_BLOCKS)
        return found.p_value(overdispersion, blocks, has_cycle=cycle_psi is not None)

    def learn(self, counts: Floats, shares: Weights) -> None:
        history = np.array(self.history)
        if self.blocks:
            found = shift(history, counts)
            ratio, pull = found.ratio, 1.0 / min(self.blocks, HISTORY_BLOCKS)
            if self.blocks > MIN_BASELINE:  # a shift too slight to fire is still not noise
                ratio = min(ratio, 4.0 * max(self.dispersion, 1.0))
            self.dispersion += (ratio - self.dispersion) * pull
            excess = (ratio - 1.0) * found.psi / found.ratio if found.ratio else 0.0
            self.usual_psi += (excess - self.usual_psi) * pull
        self.blocks += 1
        fade = 1.0 if self.blocks <= HISTORY_BLOCKS else 1.0 - 1.0 / HISTORY_BLOCKS
        self.history = (history * fade + counts).tolist()
        weights = scale_weights(shares, float(counts.sum()))
        self.history_mix = add_weights(scale_weights(self.history_mix, fade), weights)
        if not self.is_given and self.blocks <= REFERENCE_BLOCKS:
            self.reference, self.reference_mix = self.history, self.history_mix
