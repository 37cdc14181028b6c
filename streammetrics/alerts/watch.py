"""One slice under watch: its history and its firing alerts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple, Self

import msgspec

from ..accumulators.class_metrics import DECISIONS
from ..core.figures import THRESHOLD
from ..formulas.bins import Bins
from . import judge
from .alert import Alert, Transition
from .metrics import describe_metric, is_near_chance, read_spreads
from .mix import TYPICAL_BINS, TYPICAL_BLOCKS, Mix, Weights, scale_weights
from .noise import Difference, ScoreGroups
from .pools import Full
from .rules import Change, Detector, Limit, Rule, ScoreDrift, SkippedShare, VolumeFall
from .scores import ScoreHistory
from .series import RECOVERY_BLOCKS, Series, measure_block, scale_of, unstabilize
from .states import Overall, dump_key, place_of, restore_key
from .volume import Volume, VolumeHistory


class RuleGroups(NamedTuple):
    """Rules, sorted by what they read."""

    metrics: dict[str, list[Limit | Change | Detector]]
    drift: list[ScoreDrift]
    volume: list[VolumeFall]
    skipped: list[SkippedShare]

    @classmethod
    def of(cls, rules: list[Rule]) -> Self:
        groups = cls({}, [], [], [])
        for rule in rules:
            if isinstance(rule, Limit | Change | Detector):
                groups.metrics.setdefault(rule.figure, []).append(rule)
            elif isinstance(rule, ScoreDrift):
                groups.drift.append(rule)
            elif isinstance(rule, VolumeFall):
                groups.volume.append(rule)
            elif isinstance(rule, SkippedShare):
                groups.skipped.append(rule)
        return groups


class Block(NamedTuple):
    """Windows that together hold enough events to judge."""

    state: Any
    windows: int
    mix: Mix | None  # if it is made up of slices
    immature: set[str]
    bins: Bins | None  # of its scores


class SliceHistory(msgspec.Struct, array_like=True):
    volume: VolumeHistory = msgspec.field(default_factory=VolumeHistory)
    series: dict[str, Series] = {}
    scores: ScoreHistory | None = None
    detections: dict[str, judge.Detection] = {}
    accepted: list[str] = []  # metrics that may be at chance here
    groups: ScoreGroups | None = None
    # Of the windows that wait to make a block:
    mix: Weights = {}
    immature: set[str] = set()  # the metrics that one of them could not estimate
    # Of the baselines:
    tainted: set[str] = set()  # the metrics for which they were begun during a fault
    steps: dict[str, tuple[float, float]] = {}  # by metric: from what to what was last accepted


class Watch:
    def __init__(self, key: Any) -> None:
        self.key = key
        self.history = SliceHistory()
        self.active: dict[str, Alert] = {}  # by the rule's title
        self.typical: Any = None  # a coarse, fading sum of a slice's blocks

    def set_reference(self, state: Any, groups: RuleGroups, mix: Weights) -> None:
        spreads = read_spreads(state, *groups.metrics)
        shares = scale_weights(mix, 1.0 / state.total_weight)
        if not mix:
            self._learn_typical(state)
        # Every metric that has a variance is kept, for rules that are added later.
        for name in dict.fromkeys((*spreads, *groups.metrics)):
            if block := measure_block(state, name, spreads, shares=shares):
                series = self.history.series.setdefault(name, Series(scale_of(name, spreads)))
                series.reference, series.is_given = block, True
        if (histogram := state.served_scores()) is not None:
            self.history.scores = ScoreHistory.of(histogram.distribution(), True, shares)

    def take_block(self, full: Full, new_mix: Callable[[Weights], Mix]) -> Block:
        history, state = self.history, full.state
        if not history.mix:
            self._learn_typical(state)
        shares = scale_weights(history.mix, 1.0 / full.weight) if full.weight else {}
        scores = state.served_scores()
        bins = None if scores is None else scores.distribution()
        mix, immature = new_mix(shares) if shares else None, history.immature
        history.mix, history.immature = {}, set()
        return Block(state, full.windows, mix, immature, bins)

    def _learn_typical(self, block: Any) -> None:
        if self.key is Overall:
            return
        if self.typical is None:
            self.typical = _new_typical(block)
        elif self.typical.total_weight > TYPICAL_BLOCKS * block.total_weight:
            self.typical.scale(0.5)
        self.typical.add_state(block)

    def forget_threshold(self, like: Any) -> None:
        """Drop what was counted at another threshold than that of this plain state."""
        self.typical, self.history.mix, self.history.immature = None, {}, set()
        for name in list(self.history.series):
            if describe_metric(like, name).group in (THRESHOLD, DECISIONS):
                del self.history.series[name]

    def has_sound_baseline(self, figure: str) -> bool:
        history = self.history
        known = history.scores if figure == "psi" else history.series.get(figure)
        return known is not None and known.has_baseline(None) and figure not in history.tainted

    def review_baseline(self, figure: str, is_in_fault: Callable[[], bool]) -> None:
        """One that was begun during a fault goes when that ends, or the recovery would be news."""
        if self.has_sound_baseline(figure):
            return
        if is_in_fault():
            self.history.tainted.add(figure)
        elif figure in self.history.tainted:
            self._drop_baseline(figure)

    def _drop_baseline(self, figure: str) -> None:
        self.history.series.pop(figure, None)
        self.history.tainted.discard(figure)
        if figure == "psi":
            self.history.scores = None
        elif figure == "count":
            self.history.volume = VolumeHistory()

    def expect_volume(self, count: int, hour: int) -> Volume:
        if hour != self.history.volume.hour:
            self.history.volume.enter(hour)
        return Volume(count, self.history.volume.expected(hour))

    def judge_volume(
        self, rules: list[VolumeFall], own: Volume, whole: Volume, alpha: float, time: datetime
    ) -> list[Alert]:
        volume, alerts = self.history.volume, []
        for rule in rules:
            is_firing = bool(self.active) and rule.title in self.active
            if transition := judge.judge_volume(rule, volume, own, whole, is_firing, alpha):
                alerts += self.record(rule, transition, time)
        is_frozen = self._is_frozen(rules)
        if alerts and not is_frozen:  # the fall may have ended in a new, lower normal
            volume.last.clear()
        volume.learn(own.events, is_frozen)
        return alerts

    def judge_skipped(
        self, rules: list[SkippedShare], count: int, skipped: int, alpha: float, time: datetime
    ) -> list[Alert]:
        alerts = []
        for rule in rules:
            transition = judge.judge_skipped(rule, count, skipped, rule.title in self.active, alpha)
            alerts += self.record(rule, transition, time)
        return alerts

    def measure_noise(
        self, groups: RuleGroups, block: Block, contexts: dict[str, judge.Context]
    ) -> Iterator[tuple[str | None, Iterable[Difference]]]:
        """By metric, and under None by groups of scores, what a new block tells of the noise."""
        history, counts = self.history, block.state.effective_counts()
        for name, rules in groups.metrics.items():
            is_due = name in history.series and name not in block.immature
            if is_due and not self._is_frozen([r for r in rules if not isinstance(r, Limit)]):
                yield name, history.series[name].list_differences(contexts[name].noise)
        if self.active or block.immature:  # neither a fault nor its end is noise
            history.groups = None
        elif groups.metrics and (bins := block.bins) and counts and min(counts) > 0.0:
            history.groups = history.groups or ScoreGroups.of(bins)
            usual = next(iter(contexts.values())).noise
            yield None, history.groups.add(bins, counts, block.windows, usual)

    def judge_metrics(
        self,
        groups: RuleGroups,
        block: Block,
        contexts: dict[str, judge.Context],
        hour: int,
        alpha: float,
        time: datetime,
    ) -> list[Alert]:
        state, windows, mix, immature, _ = block
        shares = mix.shares if mix else {}
        spreads, alerts = read_spreads(state, *groups.metrics) if groups.metrics else {}, []
        for name, rules in groups.metrics.items():
            if name in immature or not (
                latest := measure_block(state, name, spreads, windows, shares)
            ):
                continue
            series = self.history.series.setdefault(name, Series(scale_of(name, spreads)))
            moves, about = (
                [r for r in rules if not isinstance(r, Limit)],
                describe_metric(state, name),
            )
            series.add(latest, hour, self._is_frozen(moves))
            has_peers = self.key is not Overall and name not in self.history.accepted
            noise, peers, _ = contexts[name]
            context = judge.Context(noise, peers if has_peers else None, mix)
            for rule in rules:
                is_firing = rule.title in self.active
                if isinstance(rule, Detector):
                    detection = self.history.detections.setdefault(rule.title, judge.Detection())
                    transition = detection.transition(rule, about, series, is_firing)
                elif is_firing and judge.lacks_baseline(rule, about, series, context):
                    alerts.append(self.withdraw(rule.title, time))
                    continue
                elif is_firing:
                    transition = judge.judge_resolving(rule, about, series, context)
                else:
                    is_frozen = self._is_frozen(moves)
                    transition = judge.judge_firing(rule, about, series, context, alpha, is_frozen)
                alerts += self.record(rule, transition, time)
            if name in self.history.steps and not self._is_frozen(moves):
                self._note_recovery(name, series)
        return alerts

    def _note_recovery(self, name: str, series: Series) -> None:
        """Learn afresh once an accepted fault ends, or the step would pass for noise."""
        history, (old, new) = self.history, self.history.steps[name]
        values = [unstabilize(x.mean, series.scale) for x in series.recent[-RECOVERY_BLOCKS:]]
        if len(values) == RECOVERY_BLOCKS and all(abs(x - old) < abs(x - new) for x in values):
            self._drop_baseline(name)
            history.accepted = [each for each in history.accepted if each != name]
            del history.steps[name]

    def judge_scores(
        self,
        rules: list[ScoreDrift],
        block: Block,
        cycle_psi: float | None,
        alpha: float,
        time: datetime,
    ) -> list[Alert]:
        state, mix, bins = block.state, block.mix, block.bins
        if not (rules and bins and len(bins.low)):
            return []
        self.history.scores = scores = self.history.scores or ScoreHistory.of(bins, is_given=False)
        counts, alerts = scores.counts(bins), []
        for rule in rules:
            is_firing = rule.title in self.active
            if is_firing and not scores.has_baseline(rule.against):
                alerts.append(self.withdraw(rule.title, time))
                continue
            transition = judge.judge_drift(
                rule, scores, counts, state.count, mix, cycle_psi, is_firing, alpha
            )
            alerts += self.record(rule, transition, time)
        if not self._is_frozen(rules):
            scores.learn(counts, mix.shares if mix else {})
        return alerts

    def _is_frozen(self, rules: list[Any]) -> bool:
        return bool(self.active) and any(rule.title in self.active for rule in rules)

    def record(self, rule: Rule, transition: Transition | None, time: datetime) -> list[Alert]:
        if transition is None:
            return []
        since = time if transition.is_firing else self.active.pop(rule.title).since
        alert = transition.alert(rule.title, place_of(self.key), time, since)
        if transition.is_firing:
            self.active[rule.title] = alert
        return [alert]

    def withdraw(self, title: str, time: datetime | None, how: str = "Withdrawn") -> Alert:
        """Resolve an alert whose fault has not been seen to end."""
        alert = self.active.pop(title)
        time = max(filter(None, (time, alert.time)))
        message = f"{how}: {alert.message}"
        return dataclasses.replace(alert, status="resolved", message=message, time=time)

    def forget(self, alert: Alert) -> None:
        """Drop the history behind an alert."""
        if alert.figure in self.history.series:
            self.history.steps[alert.figure] = alert.expected, alert.value
        self._drop_baseline(alert.figure)
        if is_near_chance(alert.figure, alert.value, alert.expected):
            self.history.accepted.append(alert.figure)
        self.history.detections.pop(alert.rule, None)

    def dump(self) -> list[Any]:
        return [
            dump_key(self.key),
            msgspec.msgpack.encode(self.history),
            [vars(alert) | {"key": None} for alert in self.active.values()],
            None if self.typical is None else self.typical.dump(),
        ]

    @classmethod
    def from_dump(cls, dumped: list[Any], template: Any) -> Self:
        key, history, active, typical = dumped
        watch = cls(restore_key(key))
        watch.history = msgspec.msgpack.decode(history, type=SliceHistory)
        if typical is not None:
            watch.typical = _new_typical(template)
            watch.typical.restore(typical)
        if template is None and watch.history.series:
            raise ValueError("it has a history of metrics, but no kind of state")
        for name in watch.history.series:
            describe_metric(template, name)
        for fields in active:
            alert = msgspec.convert(fields | {"key": place_of(watch.key).key}, Alert)
            if not (alert.time and alert.time.tzinfo and alert.since and alert.since.tzinfo):
                raise ValueError("a firing alert has no time")
            watch.active[alert.rule] = alert
        return watch


def _new_typical(like: Any) -> Any:
    typical = like.empty()
    typical.budget_bins(TYPICAL_BINS)
    return typical
