"""When each kind of rule fires, and when it resolves.

Firing needs a move that is both large and beyond noise. Resolving needs a return to within half
that size. In between nothing changes: this hysteresis keeps an alert from flapping.
"""

from __future__ import annotations

import math
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from ..core.figures import Figure
from ..formulas.bins import Floats
from ..streams.times import SECOND, duration
from .alert import (
    Transition,
    describe_chance,
    describe_change,
    describe_drift,
    describe_limit,
    describe_mix,
    describe_skipped,
    describe_stall,
    describe_volume,
)
from .metrics import CHANCE, IDEAL, read_metric
from .mix import Mix, share_within
from .noise import NoiseCurve
from .rules import Change, Detector, Limit, ScoreDrift, SkippedShare, StalledLabels, VolumeFall
from .scores import ScoreHistory, Shift
from .series import (
    HORIZONS,
    RECENT_BLOCKS,
    RECOVERY_BLOCKS,
    Deviation,
    Series,
    add_blocks,
    add_mixes,
    stabilize_variance,
    unstabilize,
)
from .volume import Volume, VolumeHistory

MAX_REPLAYED = 500  # values that a river detector is fed again after a restart
MIN_SKILL = 1 / 3  # of its peers' lead over chance, which a slice must have
# For a new slice, and less with each block. A sound one is far above that floor, so the test needs
# no share of the allowance.
CHANCE_ALPHA = 0.025
MIX_ERROR = 0.25  # the standard error of a mix's effect, as a share of it


class Context(NamedTuple):
    """What the other slices tell about one metric."""

    noise: NoiseCurve
    peers: float | None = None  # its usual value within slices
    mix: Mix | None = None  # of the slices that make up this one


def _compare(
    rule: Change | Limit,
    about: Figure,
    series: Series,
    horizon: int,
    context: Context,
    is_frozen: bool,
) -> list[Deviation]:
    """The last blocks against each of the rule's baselines, and against chance."""
    if isinstance(rule, Limit):
        return [series.breach(horizon, *rule.ends, context.noise)]
    baselines = series.list_baselines(rule.against)
    changes = (series.change(horizon, each, context.noise, is_frozen) for each in baselines)
    found = [each for each in changes if each]
    if rule.direction == "worse" and rule.figure in IDEAL:
        found = [each.allowing(IDEAL[rule.figure]) for each in found]
    is_learnt = rule.against is None and not series.is_given
    chance, peers = CHANCE.get(rule.figure, math.inf), context.peers
    if is_learnt and -1 in rule.signs(about) and peers is not None and peers > chance:
        floor = series.breach(
            horizon, chance + MIN_SKILL * (peers - chance), math.inf, context.noise
        )
        found.append(floor._replace(expected=peers, edge=max(floor.edge, floor.value)))
    return found


def _allow_for_mix(name: str, series: Series, found: Deviation, mix: Mix | None) -> Deviation:
    """Traffic that moves between slices is no fault, unless new ones have just taken over."""
    if mix is None:
        return found
    before, after = map(add_mixes, found.runs)
    if share_within(after, series.list_slices() or mix.shares) < 0.5:
        return found
    effect = mix.effect(
        lambda state: stabilize_variance(read_metric(state, name), series.scale),
        before,
        mix.hold_versions(before, after),
        series.is_given and found.against == "reference",
    )
    if effect is None or not math.isfinite(effect):
        return found
    value = unstabilize(add_blocks(found.runs[0]).mean + effect, series.scale)
    return found.allowing(value, (MIX_ERROR * effect) ** 2)


def _size(rule: Change | Limit, about: Figure, found: Deviation) -> float:
    return 0.0 if isinstance(rule, Limit) else rule.size(about, found.edge)


def _excess(rule: Change | Detector | Limit, about: Figure, value: float, usual: float) -> float:
    """How far a value lies in the harmful direction."""
    if isinstance(rule, Limit):
        return usual - value if usual == rule.below else value - usual
    return max(sign * (value - usual) for sign in rule.signs(about))


def _transition(
    rule: Change | Limit, about: Figure, found: Deviation, is_firing: bool
) -> Transition:
    say: Any = describe_change if found.against else describe_chance
    say = describe_limit if isinstance(rule, Limit) else say
    words = say(about.title, found.value, found.expected, is_firing)
    events, windows = found.tested.events, found.tested.windows
    return Transition(is_firing, rule.figure, found.value, found.expected, events, words, windows)


def judge_firing(
    rule: Change | Limit,
    about: Figure,
    series: Series,
    context: Context,
    alpha: float,
    is_frozen: bool = False,
) -> Transition | None:
    """`alpha` is the significance level of this test."""
    shares: dict[int, float] = defaultdict(float)
    for horizon, share in HORIZONS.items():
        shares[min(horizon, len(series.recent))] += share
    sides = 1 if isinstance(rule, Limit) else len(rule.signs(about))

    def level(found: Deviation) -> float:
        horizon = len(found.runs[1])
        if isinstance(rule, Change) and not found.against and horizon == len(series.recent):
            return max(CHANCE_ALPHA / (1.0 + series.history.blocks), alpha)
        return alpha * shares[horizon]

    def is_fault(found: Deviation) -> bool:
        is_large = _excess(rule, about, found.value, found.edge) > _size(rule, about, found)
        return is_large and found.p_value * sides < level(found)

    tests = (_compare(rule, about, series, horizon, context, is_frozen) for horizon in shares)
    suspects = (each for test in tests for each in test if is_fault(each))
    # The mix is costly to work out, so it comes last.
    allowed = (_allow_for_mix(rule.figure, series, each, context.mix) for each in suspects)
    if not (faults := [*filter(is_fault, allowed)]):
        return None
    found = min(faults, key=lambda each: (not each.against, each.p_value))
    # What came before the fault joins the baseline, so it cannot pass for a recovery.
    series.keep_last(len(found.runs[1]), retire=not is_frozen)
    if found.against == "settled":
        series.return_to_settled()
    return _transition(rule, about, found, is_firing=True)


def lacks_baseline(rule: Change | Limit, about: Figure, series: Series, context: Context) -> bool:
    """After a new threshold or metric. None is learnt while the alert fires, so it cannot end."""
    return not _compare(rule, about, series, 1, context, is_frozen=True)


def judge_resolving(
    rule: Change | Limit, about: Figure, series: Series, context: Context
) -> Transition | None:
    if len(series.recent) < RECOVERY_BLOCKS:
        return None

    def compare(horizon: int) -> list[Deviation]:
        found = _compare(rule, about, series, horizon, context, is_frozen=True)
        kept = (each for each in found if each.against != "settled")
        return [_allow_for_mix(rule.figure, series, each, context.mix) for each in kept]

    def is_well(short: Deviation, long: Deviation) -> bool:
        size = _size(rule, about, short)
        excess, long_excess = (
            _excess(rule, about, each.value, each.edge) for each in (short, long)
        )
        error = abs(short.value - short.edge) / short.score if short.score else 0.0
        if long.against and long.score < 1.0 and long.tested.blocks >= RECENT_BLOCKS:
            return True  # within noise: a baseline that was lucky may never be reached again
        # Three lucky blocks are not enough: they must be clearly well, or the long run must agree.
        return excess <= size / 2 and (excess + 1.5 * error <= size or long_excess <= size / 2)

    shorts = compare(RECOVERY_BLOCKS)
    if not (shorts and all(map(is_well, shorts, compare(RECENT_BLOCKS)))):
        return None
    series.keep_last(RECOVERY_BLOCKS, retire=False)
    found, plain = shorts[0], _compare(rule, about, series, RECOVERY_BLOCKS, context, True)[0]
    transition = _transition(rule, about, found, is_firing=False)
    is_still_off = _excess(rule, about, plain.value, plain.edge) > _size(rule, about, plain)
    if is_still_off and found.edge != plain.edge:
        words = describe_mix(about.title, found.value, found.expected)
        return transition._replace(words=words)
    return transition


def judge_drift(
    rule: ScoreDrift,
    scores: ScoreHistory,
    counts: Floats,
    events: int,
    mix: Mix | None,
    cycle_psi: float | None,
    is_firing: bool,
    alpha: float,
) -> Transition | None:
    def is_drifted(found: Shift) -> bool:
        if is_firing:
            return found.psi > rule.psi / 2
        return found.psi > rule.psi and scores.p_value(found, cycle_psi) < alpha

    if not scores.has_baseline(rule.against):
        return None
    found = scores.test(counts, rule.against)
    if mix is not None and is_drifted(found):
        found = min(found, scores.test(counts, rule.against, mix))
    if is_drifted(found) == is_firing:
        return None
    words = describe_drift(found.psi, rule.psi, not is_firing)
    return Transition(not is_firing, "psi", found.psi, rule.psi, events, words)


def is_volume_lost(rule: VolumeFall, own: Volume, whole: Volume) -> bool:
    """Past `min_share`, a slice must be large, and its events must not have moved to others."""
    is_missed = own.expected >= rule.min_share * whole.expected and whole.lost >= own.lost / 2
    return own.lost > rule.share * own.expected and (is_missed or not rule.min_share)


def judge_volume(
    rule: VolumeFall,
    history: VolumeHistory,
    own: Volume,
    whole: Volume,
    is_firing: bool,
    alpha: float,
) -> Transition | None:
    count, expected = own
    if is_firing and count < max((1.0 - rule.share / 2) * expected, 1):
        return None
    if not is_firing and not (is_volume_lost(rule, own, whole) and history.p_value(*own) < alpha):
        return None
    words = describe_volume(count, expected, not is_firing)
    return Transition(not is_firing, "count", count, expected, count, words)


def judge_skipped(
    rule: SkippedShare, count: int, skipped: int, is_firing: bool, alpha: float
) -> Transition | None:
    """The test is binomial. An `alpha` of 1 takes the share at its word."""
    from scipy.special import bdtr, bdtrc  # slow to import

    events, limit = count + skipped, rule.share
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
