"""One slice under watch: its windows pooled into blocks, its history and its firing alerts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple, Self

import msgspec

from ..accumulators.class_metrics import DECISIONS
from ..core.figures import THRESHOLD
from ..streams.slice_keys import Overflow, one_key
from . import judge
from .alert import Alert, Transition
from .metrics import describe_metric, is_near_chance, read_spreads
from .mix import TYPICAL_BINS, TYPICAL_BLOCKS, Mix, Weights, add_weights, scale_weights, slice_id
from .rules import Change, Detector, Limit, Rule, ScoreDrift, SkippedShare, VolumeFall
from .scores import ScoreHistory
from .series import Amount, Count, Series, measure_block, scale_of
from .states import Overall, class_counts, place_of
from .volume import Volume, VolumeHistory

POOL_BINS = 256
_UNSEEN_RATE = 0.001  # of the rarer class, in a slice that has shown none
_MARKERS = (Overall, Overflow.KEY)  # keys that are saved as their position here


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


class PendingBlock(msgspec.Struct, array_like=True):
    """The windows that wait to make a block."""

    negatives: Amount = 0.0
    positives: Amount = 0.0
    events: Count = 0
    windows: Count = 0
    weight: Amount = 0.0
    mix: Weights = {}
    immature: set[str] = set()  # the metrics that one of them could not estimate


class Block(NamedTuple):
    """Windows that together hold enough events to judge."""

    state: Any
    windows: int
    mix: Mix | None  # if it is made up of slices
    immature: set[str]


class SliceHistory(msgspec.Struct, array_like=True):
    volume: VolumeHistory = msgspec.field(default_factory=VolumeHistory)
    series: dict[str, Series] = {}
    scores: ScoreHistory | None = None
    detections: dict[str, judge.Detection] = {}
    pending: PendingBlock = msgspec.field(default_factory=PendingBlock)
    rate: Amount = 0.0  # the rarer class's share of recent blocks
    last_seen: tuple[int, int] = (0, 0)  # the hour and the number of the last window with events
    accepted: list[str] = []  # metrics that may be at chance here


class Watch:
    def __init__(self, key: Any) -> None:
        self.key, self.id = key, None if key is Overall else slice_id(key)
        self.history = SliceHistory()
        self.active: dict[str, Alert] = {}  # by the rule's title
        self._pool: Any = None
        self._typical: Any = None  # a coarse, fading sum of a slice's blocks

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

    def pool_window(
        self, state: Any, mix: Weights, minimum: int, typical: Callable[[int], Any]
    ) -> Block | None:
        """The block that a window completes, if it does. `mix` has the weights of its slices."""
        history, pending = self.history, self.history.pending
        negatives, positives = class_counts(state)
        pending.negatives += negatives
        pending.positives += positives
        pending.events += state.count
        pending.weight += state.total_weight
        pending.mix = add_weights(pending.mix, mix)
        pending.windows += 1
        rarer = min(pending.negatives, pending.positives)
        # Positives that should have come count too, or a slice that lost them all would never fill.
        is_full = max(rarer, 0.8 * pending.events * (history.rate or _UNSEEN_RATE)) >= minimum
        if self._pool is not None or not is_full:
            if self._pool is None:
                self._pool = _new_pool(state)
            self._pool.add_state(state)  # a snapshot, with the settings of a total that has passed
            state = self._pool
        if not is_full:
            return None
        history.rate += (rarer / pending.events - history.rate) * (0.1 if history.rate else 1.0)
        self.drop_pool()
        if not pending.mix:
            self._learn_typical(state)
        shares = scale_weights(pending.mix, 1.0 / pending.weight) if pending.weight else {}
        parts = Mix(shares, typical) if shares else None
        return Block(state, pending.windows, parts, pending.immature)

    def _learn_typical(self, block: Any) -> None:
        if self.key is Overall:
            return
        if self._typical is None:
            self._typical = _new_pool(block, TYPICAL_BINS)
        elif self._typical.total_weight > TYPICAL_BLOCKS * block.total_weight:
            self._typical.scale(0.5)
        self._typical.add_state(block)

    def read_typical(self) -> Any:
        """A plain state of what this slice has lately been like, or None."""
        return self._pool if self._typical is None else self._typical

    def forget_threshold(self, like: Any) -> None:
        """Drop what was counted at another threshold than that of this plain state."""
        self.drop_pool()
        self._typical = None
        for name in list(self.history.series):
            if describe_metric(like, name).group in (THRESHOLD, DECISIONS):
                del self.history.series[name]

    def drop_pool(self) -> None:
        self._pool, self.history.pending = None, PendingBlock()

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
        self, rules: list[SkippedShare], state: Any, alpha: float, time: datetime
    ) -> list[Alert]:
        alerts = []
        for rule in rules:
            transition = judge.judge_skipped(rule, state, rule.title in self.active, alpha)
            alerts += self.record(rule, transition, time)
        return alerts

    def judge_metrics(
        self,
        groups: RuleGroups,
        block: Block,
        contexts: dict[str, judge.Context],
        hour: int,
        alpha: float,
        time: datetime,
    ) -> list[Alert]:
        state, windows, mix, immature = block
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
            shared, peers, _ = contexts[name]
            context = judge.Context(shared, peers if has_peers else None, mix)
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
        return alerts

    def judge_scores(
        self,
        rules: list[ScoreDrift],
        block: Block,
        cycle_psi: float | None,
        alpha: float,
        time: datetime,
    ) -> list[Alert]:
        state, mix = block.state, block.mix
        if not rules or not len((bins := state.served_scores().distribution()).low):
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
        self.history.series.pop(alert.figure, None)
        if is_near_chance(alert.figure, alert.value, alert.expected):
            self.history.accepted.append(alert.figure)
        self.history.detections.pop(alert.rule, None)
        if alert.figure == "psi":
            self.history.scores = None
        elif alert.figure == "count":
            self.history.volume = VolumeHistory()

    def dump(self) -> list[Any]:
        return [
            _MARKERS.index(self.key) if self.key in _MARKERS else [self.key],
            msgspec.msgpack.encode(self.history),
            None if self._pool is None else self._pool.dump(),
            [vars(alert) | {"key": None} for alert in self.active.values()],
            None if self._typical is None else self._typical.dump(),
        ]

    @classmethod
    def from_dump(cls, dumped: list[Any], template: Any) -> Self:
        key, history, pool, active, *typical = dumped  # version 0.1.0 kept no typical state
        watch = cls(one_key(key[0], None) if isinstance(key, list) else _MARKERS[key])
        watch.history = msgspec.msgpack.decode(history, type=SliceHistory)
        if pool is not None:
            watch._pool = _new_pool(template)
            watch._pool.restore(pool)
        if any(typical):
            watch._typical = _new_pool(template, TYPICAL_BINS)
            watch._typical.restore(*typical)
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


def _new_pool(like: Any, bins: int = POOL_BINS) -> Any:
    pool = like.empty()
    pool.budget_bins(bins)
    return pool
