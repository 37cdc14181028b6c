"""When each kind of rule fires, and when it resolves.

Firing needs a move that is both large and beyond noise. Resolving needs a return to within half
that size. In between nothing changes: this hysteresis keeps an alert from flapping.
"""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean
from typing import Any

import msgspec

from ..core.figures import Figure
from ..formulas.bins import Floats
from ..streams.times import SECOND, duration
from .alert import (
    Transition,
    describe_change,
    describe_drift,
    describe_limit,
    describe_skipped,
    describe_stall,
    describe_volume,
)
from .rules import Change, Detector, Limit, ScoreDrift, SkippedShare, StalledLabels, VolumeFall
from .scores import ScoreHistory
from .series import HORIZONS, RECOVERY_BLOCKS, Deviation, Dispersion, Series, unstabilize
from .volume import VolumeHistory

MAX_REPLAYED = 500  # values that a river detector is fed again after a restart


def _find(
    rule: Change | Limit, series: Series, horizon: int, shared: Dispersion, is_frozen: bool
) -> Deviation | None:
    if isinstance(rule, Limit):
        return series.breach(horizon, *rule.ends, shared)
    return series.change(horizon, rule.against, shared, is_frozen)


def _excess(rule: Change | Detector | Limit, about: Figure, value: float, usual: float) -> float:
    """How far a value lies in the harmful direction."""
    if isinstance(rule, Limit):
        return usual - value if usual == rule.below else value - usual
    return max(sign * (value - usual) for sign in rule.signs(about))


def _transition(
    rule: Change | Limit, about: Figure, found: Deviation, is_firing: bool
) -> Transition:
    say = describe_limit if isinstance(rule, Limit) else describe_change
    words = say(about.title, found.value, found.expected, is_firing)
    events, windows = found.tested.events, found.tested.windows
    return Transition(is_firing, rule.figure, found.value, found.expected, events, words, windows)


def judge_firing(
    rule: Change | Limit,
    about: Figure,
    series: Series,
    shared: Dispersion,
    alpha: float,
    is_frozen: bool = False,
) -> Transition | None:
    """`alpha` is the significance level of this test."""
    horizons = [horizon for horizon in HORIZONS if horizon <= len(series.recent)]
    sides = 1 if isinstance(rule, Limit) else len(rule.signs(about))

    def large() -> Iterator[Deviation]:
        for horizon in horizons:
            if found := _find(rule, series, horizon, shared, is_frozen):
                size = 0.0 if isinstance(rule, Limit) else rule.size(about, found.expected)
                if _excess(rule, about, found.value, found.expected) > size:
                    yield found

    found = min(large(), key=lambda found: found.p_value, default=None)
    if found is None or not found.p_value * sides * len(horizons) < alpha:
        return None
    # What came before the fault joins the baseline, so it cannot pass for a recovery.
    series.keep_last(round(found.tested.blocks), retire=not is_frozen)
    return _transition(rule, about, found, is_firing=True)


def lacks_baseline(rule: Change | Limit, series: Series) -> bool:
    """After a new threshold or metric. None is learnt while the alert fires, so it cannot end."""
    return isinstance(rule, Change) and series.change(1, rule.against, Dispersion(), True) is None


def judge_resolving(
    rule: Change | Limit, about: Figure, series: Series, shared: Dispersion
) -> Transition | None:
    if len(series.recent) < RECOVERY_BLOCKS:
        return None
    short, long = (
        _find(rule, series, blocks, shared, True) for blocks in (RECOVERY_BLOCKS, HORIZONS[-1])
    )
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
    series.keep_last(RECOVERY_BLOCKS, retire=False)
    return _transition(rule, about, short, is_firing=False)


def judge_drift(
    rule: ScoreDrift,
    scores: ScoreHistory,
    counts: Floats,
    events: int,
    is_firing: bool,
    alpha: float,
) -> Transition | None:
    found = scores.test(counts, rule.against)
    if found is None:
        return None
    if is_firing and found.psi > rule.psi / 2:
        return None
    if not is_firing and not (found.psi > rule.psi and scores.p_value(found) < alpha):
        return None
    words = describe_drift(found.psi, rule.psi, not is_firing)
    return Transition(not is_firing, "psi", found.psi, rule.psi, events, words)


def judge_volume(
    rule: VolumeFall, volume: VolumeHistory, count: int, hour: int, is_firing: bool, alpha: float
) -> Transition | None:
    expected = volume.expected(hour)
    if is_firing and count < max((1.0 - rule.share / 2) * expected, 1):
        return None
    if not is_firing and not (
        count < (1.0 - rule.share) * expected and volume.p_value(count, expected) < alpha
    ):
        return None
    words = describe_volume(count, expected, not is_firing)
    return Transition(not is_firing, "count", count, expected, count, words)


def judge_skipped(
    rule: SkippedShare, state: Any, is_firing: bool, alpha: float
) -> Transition | None:
    """The test is binomial. An `alpha` of 1 takes the share at its word."""
    from scipy.special import bdtr, bdtrc  # slow to import

    skipped, limit = state.skipped, rule.share
    events = state.count + skipped
    if is_firing:
        is_clear = skipped <= limit / 2 * events or bdtr(skipped, events, limit) < 0.05
    else:
        is_clear = skipped > limit * events and bdtrc(skipped - 1, events, limit) <= alpha
    if not (events and is_clear):
        return None
    words = describe_skipped(skipped / events, limit, not is_firing)
    return Transition(not is_firing, "skipped_share", skipped / events, limit, events, words)


def judge_stall(rule: StalledLabels, join: Any, is_firing: bool) -> Transition | None:
    limit = duration(join.settings["timeout"] if rule.after is None else rule.after) / SECOND
    lag, pending = join.label_lag, join.counts["pending"]
    if lag > limit / 2 if is_firing else lag <= limit:
        return None
    words = describe_stall(lag, pending, not is_firing)
    return Transition(not is_firing, "label_lag", lag, limit, pending, words)


class Detection(msgspec.Struct, array_like=True, dict=True):
    """A river detector and its inputs. Only they are saved, so nothing is pickled."""

    values: list[float] = []
    usual: float = 0.0  # the level before the change that is being reported

    def transition(
        self, rule: Detector, about: Figure, series: Series, is_firing: bool
    ) -> Transition | None:
        if getattr(self, "rule", None) != rule:
            vars(self).update(rule=rule, detector=rule.new())
            for value in self.values:
                vars(self)["detector"].update(value)
        detector: Any = vars(self)["detector"]
        self.values.append(unstabilize(series.recent[-1].mean, series.scale))
        del self.values[:-MAX_REPLAYED]
        detector.update(self.values[-1])
        latest = sum(series.recent[-RECOVERY_BLOCKS:-1], series.recent[-1])
        value = unstabilize(latest.mean, series.scale)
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
        words = describe_change(about.title, value, self.usual, not is_firing)
        return Transition(
            not is_firing, rule.figure, value, self.usual, latest.events, words, latest.windows
        )
