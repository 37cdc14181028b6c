"""When each kind of rule fires, and when it resolves.

Firing needs a move that is both large and beyond noise. Resolving needs a return to within half
that size. In between nothing changes, which is what keeps an alert from flapping.
"""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import msgspec

from ..core.figures import Figure
from ..formulas.bins import Floats
from ..streams.times import SECOND, duration
from .alert import Transition, drifted, limited, moved, stalled, thinned
from .rules import Change, Detector, Limit, ScoreDrift, StalledLabels, VolumeFall
from .scores import Scores
from .series import CALM, HORIZONS, Dispersion, Finding, Series, restored
from .volume import Volume

MAX_REPLAYED = 500  # values that a river detector is fed again after a restart


def _find(
    rule: Change | Limit, series: Series, horizon: int, shared: Dispersion, is_held: bool
) -> Finding | None:
    if isinstance(rule, Limit):
        return series.breach(horizon, *rule.ends, shared)
    return series.change(horizon, rule.against, shared, is_held)


def _excess(rule: Change | Detector | Limit, about: Figure, value: float, usual: float) -> float:
    """How far a value lies in the direction of trouble."""
    if isinstance(rule, Limit):
        return usual - value if usual == rule.below else value - usual
    return max(sign * (value - usual) for sign in rule.signs(about))


def _news(rule: Change | Limit, about: Figure, found: Finding, is_trouble: bool) -> Transition:
    say = limited if isinstance(rule, Limit) else moved
    words = say(about.title, found.value, found.expected, is_trouble)
    events, windows = found.tested.events, found.tested.windows
    return Transition(is_trouble, rule.figure, found.value, found.expected, events, words, windows)


def figure_fires(
    rule: Change | Limit,
    about: Figure,
    series: Series,
    shared: Dispersion,
    chance: float,
    is_held: bool = False,
) -> Transition | None:
    """`chance` is how often this look may be wrong."""
    horizons = [horizon for horizon in HORIZONS if horizon <= len(series.recent)]
    sides = 1 if isinstance(rule, Limit) else len(rule.signs(about))

    def large() -> Iterator[Finding]:
        for horizon in horizons:
            if found := _find(rule, series, horizon, shared, is_held):
                size = 0.0 if isinstance(rule, Limit) else rule.size(about, found.expected)
                if _excess(rule, about, found.value, found.expected) > size:
                    yield found

    found = min(large(), key=lambda found: found.chance, default=None)
    if found is None or not found.chance * sides * len(horizons) < chance:
        return None
    # What came before the trouble joins the baseline, so it cannot pass for a recovery.
    series.keep_last(round(found.tested.blocks), retire=not is_held)
    return _news(rule, about, found, is_trouble=True)


def lacks_baseline(rule: Change | Limit, series: Series) -> bool:
    """After a new threshold or figure. None is learnt while the alert fires, so it cannot end."""
    return isinstance(rule, Change) and series.change(1, rule.against, Dispersion(), True) is None


def figure_resolves(
    rule: Change | Limit, about: Figure, series: Series, shared: Dispersion
) -> Transition | None:
    if len(series.recent) < CALM:
        return None
    short, long = (_find(rule, series, blocks, shared, True) for blocks in (CALM, HORIZONS[-1]))
    if short is None or long is None:
        return None
    size = 0.0 if isinstance(rule, Limit) else rule.size(about, short.expected)
    excess, long_excess = (
        _excess(rule, about, each.value, each.expected) for each in (short, long)
    )
    error = abs(short.value - short.expected) / short.score if short.score else 0.0
    # Three lucky blocks are not enough: they must be clearly well, or the longer run must agree.
    if not (excess <= size / 2 and (excess + 1.5 * error <= size or long_excess <= size / 2)):
        return None
    series.keep_last(CALM, retire=False)
    return _news(rule, about, short, is_trouble=False)


def drift_news(
    rule: ScoreDrift, scores: Scores, counts: Floats, events: int, is_firing: bool, chance: float
) -> Transition | None:
    found = scores.test(counts, rule.against)
    if found is None:
        return None
    if is_firing and found.psi > rule.psi / 2:
        return None
    if not is_firing and not (found.psi > rule.psi and scores.chance(found) < chance):
        return None
    words = drifted(found.psi, rule.psi, not is_firing)
    return Transition(not is_firing, "psi", found.psi, rule.psi, events, words)


def volume_news(
    rule: VolumeFall, volume: Volume, count: int, hour: int, is_firing: bool, chance: float
) -> Transition | None:
    expected = volume.expected(hour)
    if is_firing and count < max((1.0 - rule.share / 2) * expected, 1):
        return None
    if not is_firing and not (
        count < (1.0 - rule.share) * expected and volume.chance(count, expected) < chance
    ):
        return None
    words = thinned(count, expected, not is_firing)
    return Transition(not is_firing, "count", count, expected, count, words)


def stall_news(rule: StalledLabels, join: Any, is_firing: bool) -> Transition | None:
    limit = duration(join.settings["timeout"] if rule.after is None else rule.after) / SECOND
    lag, pending = join.label_lag, join.counts["pending"]
    if lag > limit / 2 if is_firing else lag <= limit:
        return None
    words = stalled(lag, pending, not is_firing)
    return Transition(not is_firing, "label_lag", lag, limit, pending, words)


class Detection(msgspec.Struct, array_like=True, dict=True):
    """A river detector and its inputs. Only they are saved, so nothing is pickled."""

    values: list[float] = []
    usual: float = 0.0  # the level before the change that is being reported

    def news(
        self, rule: Detector, about: Figure, series: Series, is_firing: bool
    ) -> Transition | None:
        if getattr(self, "rule", None) != rule:
            vars(self).update(rule=rule, detector=rule.new())
            for value in self.values:
                vars(self)["detector"].update(value)
        detector: Any = vars(self)["detector"]
        self.values.append(restored(series.recent[-1].mean, series.scale))
        del self.values[:-MAX_REPLAYED]
        detector.update(self.values[-1])
        latest = sum(series.recent[-CALM:-1], series.recent[-1])
        value = restored(latest.mean, series.scale)
        if not is_firing:
            if not detector.drift_detected:
                return None
            self.usual = fmean(self.values[: max(len(self.values) // 2, 1)])
        excess, size = _excess(rule, about, value, self.usual), rule.size(about, self.usual)
        if (excess > size / 2) if is_firing else (excess <= size):
            return None
        if is_firing:  # begin afresh, or the recovery would be the next change
            self.values.clear()
            vars(self).clear()
        words = moved(about.title, value, self.usual, not is_firing)
        return Transition(
            not is_firing, rule.figure, value, self.usual, latest.events, words, latest.windows
        )
