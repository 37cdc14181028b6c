"""What a comparison comes to, in words."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from ..formulas.confusion import ratio
from ..formulas.intervals import Interval
from .difference import Difference
from .miscalibration import Miscalibration


@dataclass(frozen=True)
class Verdict:
    """Which of two models has the lower log loss.

    `winner` is "a", "b", or None while either may be better. It prints as a sentence.

    `interval` holds A's log loss minus B's at every look at once. `miscalibration` says of
    each model how it is grossly miscalibrated, if it is. Log loss then mostly measures that.
    """

    winner: Literal["a", "b"] | None
    interval: Interval
    log_loss_a: float
    log_loss_b: float
    count: int
    miscalibration: tuple[Miscalibration | None, ...] = (None, None)

    def sentence(self, names: tuple[str, str] = ("A", "B")) -> str:
        """The verdict in words, under the models' `names`."""
        return " ".join(self.sentences(names))

    def sentences(self, names: tuple[str, str]) -> list[str]:
        faults = [
            (name, each) for name, each in zip(names, self.miscalibration, strict=True) if each
        ]
        if not faults:
            return [self._outcome(names, "is better than")]
        return [
            *(f"{name} is grossly miscalibrated: it {each.extent}." for name, each in faults),
            "Log loss then says little about which model ranks better.",
            *dict.fromkeys(each.cause for _, each in faults if each.cause),
            self._outcome(names, "fits these events better than"),
        ]

    def _outcome(self, names: tuple[str, str], beats: str) -> str:
        events = f"{self.count:,} events"
        if self.interval.thin:
            return f"No verdict yet: {events} hold too few of one class to compare log loss."
        first, second = names[::-1] if self.winner == "b" else names
        sign, base = (1.0, self.log_loss_a) if self.winner == "b" else (-1.0, self.log_loss_b)
        # The sequence is symmetric, but no loss is more than 100% lower than another.
        least, most = sorted(min(ratio(sign * end, base), 1.0) for end in self.interval)
        if least == most == 0.0:
            return f"{first} and {second} have the same log loss on each of {events}."
        if self.winner is None:
            return (
                f"No verdict yet: on {events}, the log loss of {first} may be anything from "
                f"{_percent(most)} lower to {_percent(-least)} higher than that of {second}."
            )
        seen = ratio(sign * (self.log_loss_a - self.log_loss_b), base)
        return (
            f"{first} {beats} {second}: on {events}, its log loss is "
            f"{_percent(seen)} lower ({_percent(least)} to {_percent(most)})."
        )

    def __str__(self) -> str:
        return self.sentence()


def _percent(share: float) -> str:
    return f"{share:,.0%}" if abs(share) >= 0.1 else f"{100 * abs(share):.2g}%"


def verdict_of(
    interval: Interval,
    loss_a: float,
    loss_b: float,
    count: int,
    faults: tuple[Miscalibration | None, ...],
) -> Verdict:
    if interval.thin or not (interval[1] < 0.0 or interval[0] > 0.0):
        return Verdict(None, interval, loss_a, loss_b, count, faults)
    return Verdict("a" if interval[1] < 0.0 else "b", interval, loss_a, loss_b, count, faults)


def ranking_sentence(auc: Difference, names: tuple[str, str]) -> str:
    if math.isnan(auc.p_value) or auc.interval.thin:
        return "There are too few events of one class to say which model ranks better."
    if not auc.is_clear:
        return f"Neither model clearly ranks better (p = {auc.p_value:.2g} for the AUCs)."
    p = "p < 0.001" if auc.p_value < 0.001 else f"p = {auc.p_value:.2g}"
    better = names[auc.value < 0.0]
    return f"{better} ranks better: its AUC is {abs(auc.value):.2g} higher ({p})."
