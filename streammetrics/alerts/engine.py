"""`Alerts`: rules applied to closed windows, one after another."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from datetime import datetime
from statistics import median
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from ..accumulators.difference import overall_snapshot
from ..core import codec
from ..core.errors import Setting, StreamMetricsError
from ..core.locks import new_lock
from ..core.names import normalize_name
from ..formulas.intervals import MIN_CLASS_COUNT
from ..streams.slice_keys import Overflow, field_values
from ..streams.times import SECOND, as_datetime, duration, instant
from ..streams.unobservable import count_unobservable, hidden_metrics
from ..streams.versions import compared_metric, split_versions
from .alert import Alert
from .explanation import Where, overlaps
from .judge import Context, judge_stall
from .metrics import CHANCE
from .mix import Mix, add_weights, share_within, slice_id
from .noise import AllanSums, NoiseCurve, fit_noise
from .pools import Arrivals, Full, Pools
from .rules import (
    Change,
    Limit,
    Rule,
    RuleError,
    ScoreDrift,
    SkippedShare,
    StalledLabels,
    VersionGap,
    rules_of,
)
from .series import DAY, MIN_BASELINE, Amount, BlockSums, Count, unstabilize
from .states import (
    EVENTS_TO_A_POSITIVE,
    FEED_RULES,
    Overall,
    check_applicable,
    check_versioned,
    class_counts,
    default_rules,
    has_version,
    is_field_key,
    is_hidden,
    rename_key,
)
from .upgrade import upgrade_watches
from .versions import MAX_APART, VersionWatch, key_of_version
from .volume import WEEK, VolumeHistory
from .watch import RuleGroups, Watch
from .window import Window

PER_WINDOWS = 1000  # that `false_alerts` is counted over
# In time, so many windows share one's allowance of false alerts: an hour's, within these limits.
MIN_PACE, MAX_PACE, PACE_WINDOWS = 8, 60, 10  # and how soon one more does
VOLUME_MARGIN = 4  # a slice's volume is followed from this many times under a rule's `min_share`
SILENT_HOURS, SILENT_WINDOWS = 8 * DAY, 30  # past both, a slice with no events is forgotten
MIN_PEERS = 3  # slices, for their median to mean something
MAX_FORGOTTEN = 0.1  # of a settled baseline's traffic, in slices that have been forgotten
MAX_EMPTY_WINDOWS = 200  # that `watch` fills in for one gap
_HOUR = 3600 * SECOND

Groups = tuple[RuleGroups, RuleGroups]  # for the whole, and for slices


class Alerts:
    """Watches closed windows, overall and in each slice, and says when rules fire and resolve.

    `rules` are rule objects, phrases or tables; None takes the states' `default_rules`.
    `reference` is a state of good events to compare with, in place of recent history. A slice's
    windows are pooled until they hold `positives` of the rarer class. Noise may raise each rule
    `false_alerts` times in 1,000 windows at first, over all slices together, and later far more
    seldom. Past `max_slices`, the smallest slices are watched only as part of the whole.

    >>> import streammetrics as sm
    >>> alerts, window = Alerts(["roc_auc below 0.7"]), sm.BinaryMetrics()
    >>> window.update_counts([4000, 6000], [10_000, 10_000], [0.4, 0.6])
    >>> print(*alerts.observe("2025-01-01T09:00", window))
    ROC AUC overall is 0.600, below its limit of 0.7, on 20,000 events.
    """

    def __init__(
        self,
        rules: Any = None,
        reference: Any = None,
        *,
        positives: int = 200,
        false_alerts: float = 0.4,
        max_slices: int = 10_000,
    ) -> None:
        numbers = {"positives": positives, "false_alerts": false_alerts, "max_slices": max_slices}
        for name, number in numbers.items():
            if not isinstance(number, int | float) or not 0 < number < 1e12:
                raise StreamMetricsError(
                    Setting(name) + f" is {number!r}; it must be a number above 0."
                )
        self._positives, self._false_alerts, self._max_slices = positives, false_alerts, max_slices
        self._lock = new_lock()
        self._watches: dict[Any, Watch] = {Overall: Watch(Overall)}
        self._pools = Pools(max_slices)
        self._noise: dict[str | None, AllanSums] = defaultdict(AllanSums)
        self._template: Any = None  # an empty plain state like the windows'
        self._start: int | None = None  # of the last window
        self._mean_tested, self._windows = 0.0, 0
        self._fields: tuple[str, ...] = ()  # of the slices, if one of them is the version
        self._version_field: str | None = None
        self._reference_fields: tuple[str, ...] = ()
        self._versions = VersionWatch()
        self._hidden: list[str] = []
        self.retune(rules)
        if reference is not None:
            self.set_reference(reference)

    @property
    def rules(self) -> list[Rule]:
        """The rules in force. Which defaults are depends on the kind of state that is seen."""
        return [rule for rule in self._rules if not self._is_hidden(rule)]

    def _is_hidden(self, rule: Rule) -> bool:
        return bool(self._hidden) and is_hidden(rule, self._template, self._hidden)

    @property
    def active(self) -> list[Alert]:
        """The alerts that are firing, oldest first."""
        with self._lock:
            alerts = [alert for watch in self._watches.values() for alert in watch.active.values()]
        return sorted(alerts, key=lambda alert: alert.since or 0)

    @property
    def last_window(self) -> datetime | None:
        """The start of the newest window that was observed."""
        return None if self._start is None else as_datetime(self._start)

    @property
    def has_baseline(self) -> bool:
        """Whether enough has been seen for a rule on a metric's change to fire."""
        with self._lock:
            every = self._watches[Overall].history.series.values()
            return any(each.recent and each.has_baseline(None) for each in every)

    @property
    def unwatched(self) -> int:
        """How many slices of the last window were past `max_slices`."""
        return self._pools.unwatched

    def estimate_overdispersion(self, metric: str, windows: float, before: float) -> float:
        """How many times noisier than independent events the feed has made such a comparison.

        It is of a metric in so many windows, against that in the windows just `before` them.
        """
        with self._lock:
            if metric not in self._noise:
                return 1.0
            return self._fit_noise(metric).of_run(windows, before).factor

    def retune(self, rules: Any) -> list[Alert]:
        """Put other rules in force, keeping all history. Returns the alerts that this resolves."""
        chosen = None if rules is None else rules_of(rules)
        titles = Counter(rule.title for rule in chosen or ())
        if twice := next((title for title, count in titles.items() if count > 1), None):
            raise RuleError(f"Two rules are both called {twice!r}. Give one a `name`.")
        with self._lock:
            self._rules = _in_force(chosen, self._template, self._version_field)
            self._chosen = chosen
            alerts = []
            for key, watch in self._watches.items():
                kept = {rule.title for rule in self._rules if rule.slices or key is Overall}
                for title in watch.history.detections.keys() - kept:
                    del watch.history.detections[title]
                gone = [title for title in watch.active if title not in kept]
                alerts += [watch.withdraw(title, self.last_window) for title in gone]
            return alerts

    def hide_metrics(self, names: list[str]) -> list[Alert]:
        """Suspend the rules on metrics that unobservable predictions leave undefined.

        Returns the alerts that this withdraws.
        """
        with self._lock:
            self._hidden = names
            titles = [rule.title for rule in self._rules if self._is_hidden(rule)]
            found = [(w, x) for w in self._watches.values() for x in titles if x in w.active]
            return [watch.withdraw(title, self.last_window) for watch, title in found]

    def change_fields(self, before: Sequence[str], after: Sequence[str]) -> list[Alert]:
        """Windows will have other slice fields. Returns the slices' alerts, which are withdrawn.

        Those slices keep the baselines of their metrics if the new fields can name them, so that
        a fault that lasts fires again. The others learn afresh.
        """
        with self._lock:
            self._versions.forget_pairs()
            self._pools.forget({*self._pools.keys[1:]})
            self._reference_fields = ()
            old = [self._watches.pop(key) for key in [*self._watches] if key is not Overall]
            kept = {key: x for x in old if x.active for key in rename_key(x.key, before, after)}
            how, time = "Withdrawn, as the slice fields changed", self.last_window
            alerts = [each.withdraw(title, time, how) for each in old for title in [*each.active]]
            self._pools.add_keys([*kept])
            for key in filter(self._pools.cells.__contains__, kept):
                self._watches[key] = watch = kept[key]
                watch.key, watch.history.mix, watch.history.volume = key, {}, VolumeHistory()
            return alerts

    def validate(self, state: Any) -> None:
        """Raise RuleError unless the rules can be applied to states like this one."""
        rules = _in_force(self._chosen, overall_snapshot(state), None)
        _check_same_fields(state.slice_fields, self._reference_fields)
        if any(isinstance(rule, VersionGap) for rule in rules):
            check_versioned(state)

    def expect(self, state: Any) -> None:
        """Say what the windows will be like, which puts their default rules in force at once."""
        with self._lock:
            self._adopt(overall_snapshot(state))
            self._adopt_versions(state.slice_fields, state.version_field)

    def set_reference(self, state: Any) -> None:
        """Compare with these events from now on. A slice with too few of them uses its history."""
        window = Window(state)
        if min(class_counts(total := window.total)) < MIN_CLASS_COUNT:
            needed = f"{MIN_CLASS_COUNT} of each class"
            if total.effective_counts() is None:
                needed = f"{MIN_CLASS_COUNT * EVENTS_TO_A_POSITIVE}"
            raise StreamMetricsError(
                f"The reference's {total.count:,} events are too few to compare with. "
                f"It needs {needed}."
            )
        with self._lock:
            self._adopt(total)
            self._reference_fields = window.fields
            (pools := Pools(self._max_slices)).restart(self._template)
            full = pools.add(window, MIN_CLASS_COUNT, 0, 0).full
            parts = {x.key: x.state for x in full if min(class_counts(x.state)) >= MIN_CLASS_COUNT}
            self._pools.add_keys([*parts])
            for key in filter(self._pools.cells.__contains__, parts):
                mix = window.mixes.get(key, {})
                self._watch(key).set_reference(parts[key], RuleGroups.of(self._rules), mix)

    def accept(self, alert: Alert) -> list[Alert]:
        """Take what a firing alert reports as the new normal: resolve it, and learn afresh."""
        with self._lock:
            watch = self._watches.get(Overall if alert.overall else alert.key)
            if watch is None or alert.rule not in watch.active:
                return []
            if any(isinstance(r, VersionGap) and r.title == alert.rule for r in self._rules):
                for version in self._versions.challengers:
                    if self._key_of(version) == alert.key:
                        self._versions.accept(version)
            kinds = Limit | SkippedShare | VersionGap  # which have no baseline, to learn or to lose
            apart = {rule.title for rule in self._rules if isinstance(rule, kinds)}
            titles = [alert.rule]
            if alert.rule not in apart:
                watch.forget(alert)
                # Those that measure the same move from the same baseline go with it.
                same = (title for title, x in watch.active.items() if x.figure == alert.figure)
                titles = [title for title in same if title not in apart]
            return [watch.withdraw(title, self.last_window, "Accepted") for title in titles]

    def observe(self, start: Any, state: Any) -> list[Alert]:
        """Take the next closed window, plain or `Sliced`. Returns what fired or resolved with it.

        Windows must not overlap. Pass an empty state for one that had no events. Of a
        `Provisional`, only the metrics that it can estimate are judged, and versions are not.
        """
        moment, window = instant(start, "start"), Window(state, self._pools.cells)
        with self._lock:
            if self._start is not None and moment <= self._start:
                raise StreamMetricsError(
                    f"The window at {as_datetime(moment)} is not after the last one, at "
                    f"{self.last_window}. Alerts takes each window once, oldest first."
                )
            _check_same_fields(window.fields, self._reference_fields)
            self._adopt(window.total)
            step, self._start = _HOUR if self._start is None else moment - self._start, moment
            if state.version_field:
                self._adopt_versions(state.slice_fields, state.version_field)
            alerts, time = self._judge(window, moment, step), as_datetime(moment)
            return alerts + ([] if window.immature else self._judge_versions(state, time))

    def _judge_versions(self, state: Any, time: datetime) -> list[Alert]:
        rules, alerts = [rule for rule in self.rules if isinstance(rule, VersionGap)], []
        if not rules or self._version_field not in state.slice_fields:
            return []
        self._versions.add_window(split_versions(state, str(self._version_field)))
        live = {self._key_of(version): version for version in self._versions.challengers}
        for rule in rules:
            for key, version in live.items():
                watch, noise = self._watch(key), self._fit_noise(rule.figure)
                transition = self._versions.judge(rule, version, rule.title in watch.active, noise)
                alerts += watch.record(rule, transition, time)
            for key, watch in self._watches.items():  # after a rollback, or a finished rollout
                if rule.title in watch.active and key not in live:
                    alerts.append(watch.withdraw(rule.title, time))
        return alerts

    def _key_of(self, version: Any) -> Any:
        return key_of_version(self._fields, self._version_field, version)

    def _judge(self, window: Window, moment: int, step: int) -> list[Alert]:
        time, hour, pools = as_datetime(moment), moment // _HOUR, self._pools
        self._windows += 1
        firing = (key for key, watch in self._watches.items() if watch.active)
        arrivals = pools.add(window, self._positives, hour, self._windows, firing)
        for key in arrivals.evicted:
            self._watches.pop(key, None)
        for key in filter(pools.cells.__contains__, window.mixes):
            history = self._watch(key).history
            history.mix = add_weights(history.mix, window.mixes[key])
        for key, names in window.immature.items():
            if names and key in pools.cells:
                self._watch(key).history.immature.update(names)
        # Once the noise is well known, a stricter test finds as much.
        pace = min(max(_HOUR / step, MIN_PACE), MAX_PACE, max(self._windows / PACE_WINDOWS, 1.0))
        allowance = self._false_alerts / PER_WINDOWS / pace
        rules = self.rules
        groups = RuleGroups.of(rules), RuleGroups.of([rule for rule in rules if rule.slices])
        alerts = self._judge_traffic(window, arrivals, groups, allowance / len(pools.keys), moment)
        # Weighted Bonferroni: the tests of an average window share the allowance by their events.
        tested = sum(each.state.count for each in arrivals.full)
        self._mean_tested += (tested - self._mean_tested) / min(self._windows, 100)
        if arrivals.full:
            self._review_baselines(arrivals.full, rules, window.fields or ("key",))
            per_event = allowance / max(self._mean_tested, tested / 2)
            alerts += self._judge_blocks(arrivals.full, groups, per_event, moment, step)
        if self._version_field and window.total.count:
            alerts += self._retire_versions(time)
        return alerts + self._retire(hour, time)

    def _judge_traffic(
        self, window: Window, arrivals: Arrivals, groups: Groups, alpha: float, moment: int
    ) -> list[Alert]:
        time, hour, pools, alerts = as_datetime(moment), moment // _HOUR, self._pools, []
        events, skipped, is_listed, *_ = arrivals
        whole = self._watches[Overall].expect_volume(window.total.count, hour)
        share = min((rule.min_share for rule in groups[1].volume), default=1.0) / VOLUME_MARGIN
        is_due = (events > share * whole.events) | (skipped > 0) * bool(groups[1].skipped)
        for cell in np.flatnonzero(is_due).tolist():
            self._watch(pools.keys[cell]).expect_volume(0, hour)
        for key, watch in self._watches.items():
            if watch.history.volume.hour is None or key not in pools.cells:
                continue
            cell, rules = pools.cells[key], groups[key is not Overall]
            count, is_present = events.item(cell), is_listed[cell]
            # A missing slice or a pair may have events in the overflow. A field alone has none.
            is_pair = isinstance(key, tuple) and len(key) < len(window.fields)
            is_whole = (is_present and not is_pair) or is_field_key(window.fields, key)
            is_counted = is_whole or not window.has_overflow
            if is_counted and not has_version(self._fields, self._version_field, key):
                own = watch.expect_volume(count, hour)
                alerts += watch.judge_volume(rules.volume, own, whole, alpha, time)
            if is_present:
                alerts += watch.judge_skipped(rules.skipped, count, skipped.item(cell), alpha, time)
        return alerts

    def _review_baselines(
        self, full: list[Full], rules: list[Rule], fields: tuple[str, ...]
    ) -> None:
        """For the rules that fire on a move either way, and so would on the end of a fault."""
        figures = {rule.title: "psi" for rule in rules if isinstance(rule, ScoreDrift)}
        changes = (rule for rule in rules if isinstance(rule, Change))
        figures |= {rule.title: rule.figure for rule in changes if rule.direction == "changes"}

        def locate(key: Any) -> Where:
            return {} if key is Overall else field_values(fields, key)

        def is_in_fault(key: Any, faults: list[Where]) -> bool:
            return bool(faults) and any(map(functools.partial(overlaps, locate(key)), faults))

        firing = [w for w in self._watches.values() if w.active and w.key is not Overflow.KEY]
        for figure in {*figures.values()}:
            sound = (watch for watch in firing if watch.has_sound_baseline(figure))
            faults = [locate(w.key) for w in sound if figure in map(figures.get, w.active)]
            for key, *_ in full:
                test = functools.partial(is_in_fault, key, faults)
                self._watch(key).review_baseline(figure, test)

    def _judge_blocks(
        self, full: list[Full], groups: Groups, alpha_per_event: float, moment: int, step: int
    ) -> list[Alert]:
        time, hour, alerts = as_datetime(moment), moment // _HOUR, []
        keys = functools.cache(lambda: {slice_id(key): key for key in self._pools.keys[1:]})

        def read_typical(number: int) -> Any:
            """A plain state of what a slice has lately been like, or None."""
            if number not in keys():
                return None
            typical = getattr(self._watches.get(key := keys()[number]), "typical", None)
            return self._pools.read(key) if typical is None else typical

        @functools.cache
        def find_stratum(number: int) -> Hashable:
            values = field_values(self._fields, keys().get(number, Overflow.KEY))
            others = (x for field, x in values.items() if field != self._version_field)
            return tuple(others) if values else number

        stratum = find_stratum if self._version_field else None
        new_mix = functools.partial(Mix, typical=read_typical, stratum=stratum)
        blocks = {each.key: self._watch(each.key).take_block(each, new_mix) for each in full}
        contexts = {name: self._share(name) for name in groups[0].metrics}
        usual_psi = self._share_psi() if groups[0].drift else 0.0
        for key, block in blocks.items():
            watch, rules = self._watches[key], groups[key is not Overall]
            for name, differences in watch.measure_noise(rules, block, contexts):
                usual = contexts[name or next(iter(contexts))].noise
                self._noise[name].add(differences, usual)
            alpha = alpha_per_event * block.state.count
            alerts += watch.judge_metrics(rules, block, contexts, hour, alpha, time)
            # A block of a week or more holds whole cycles, so they cannot excuse its scores.
            cycle_psi = usual_psi if block.windows * step < WEEK * _HOUR else None
            alerts += watch.judge_scores(rules.drift, block, cycle_psi, alpha, time)
        return alerts

    def _retire_versions(self, time: datetime) -> list[Alert]:
        """A rollback ends the alerts of a version's slices. If it returns, it is judged afresh."""
        alerts, field = [], str(self._version_field)
        firing = [watch for watch in self._watches.values() if watch.active]
        silent = {*self._pools.list_silent(math.inf, self._windows - MAX_APART)} if firing else ()
        for watch in firing:
            if has_version(self._fields, field, watch.key) and (
                self._key_of(field_values(self._fields, watch.key)[field]) in silent
            ):
                how = "Withdrawn, as the version has stopped"
                alerts += [watch.withdraw(title, time, how) for title in [*watch.active]]
                del self._watches[watch.key]
        return alerts

    def _retire(self, hour: int, time: datetime) -> list[Alert]:
        """A slice with no events loses its alerts on metrics after a day, and later its history."""
        pools, alerts = self._pools, []
        if not (silent := pools.list_silent(hour - DAY, self._windows - SILENT_WINDOWS // 2)):
            return []
        gone = {*pools.list_silent(hour - SILENT_HOURS, self._windows - SILENT_WINDOWS)}
        for watch in filter(None, map(self._watches.get, silent)):
            if is_gone := watch.key in gone:
                del self._watches[watch.key]
            ended = [title for title, x in watch.active.items() if is_gone or x.figure != "count"]
            alerts += [watch.withdraw(title, time) for title in ended]
        if gone:
            pools.forget(gone)
            ids = {*map(slice_id, pools.keys[1:])}
            for series in (s for w in self._watches.values() for s in w.history.series.values()):
                if share_within(series.settled.mix, ids) < 1.0 - MAX_FORGOTTEN:
                    series.settled = BlockSums()  # its mix can no longer be allowed for
        return alerts

    def watch(self, windowed: Any) -> list[Alert]:
        """`observe` what a `Windowed` has closed since the last call, empty windows too."""
        source = windowed
        if (windowed := source.closing_windows()) is None:
            raise StreamMetricsError(
                "Alerts need windows that close and do not overlap: a Windowed on the outside, "
                "with no step, that has a lateness or is behind a LabelJoin."
            )
        settings = windowed.settings
        size, empty, alerts = duration(settings["size"]), settings["template"], []
        with self._lock:
            self.validate(empty)  # before any window is taken
            if unobservable := count_unobservable(source):
                self.expect(empty)
                alerts += self.hide_metrics(hidden_metrics(source.overall(), unobservable))
            # Read first: a window that another thread closes meanwhile must not pass for a gap.
            if (until := windowed.closed_until) is not None:
                self.rewind(until)
            for start, state in [*windowed.pop_closed(), (until, None)]:
                if start is not None:
                    alerts += self.observe_gap(start, size, empty)
                if state is not None:
                    alerts += self.observe(start, state)
        return alerts

    def rewind(self, time: Any) -> None:
        """Take windows from `time` again, after a watermark has undone a jump. History is kept."""
        with self._lock:
            if self._start is not None and self._start >= instant(time):
                self._start = None

    def observe_gap(self, until: Any, microseconds: int, empty: Any) -> list[Alert]:
        """`observe` an empty state for each window of this length from the last up to a time."""
        with self._lock:
            if self._start is None:
                return []
            gap = range(self._start + microseconds, instant(until), microseconds)
            starts = map(as_datetime, gap[:MAX_EMPTY_WINDOWS])
            return [alert for start in starts for alert in self.observe(start, empty)]

    def observe_join(self, time: Any, join: Any) -> list[Alert]:
        """Check a `LabelJoin` for a stalled label feed, behind which no window closes."""
        now, watch, alerts = as_datetime(instant(time)), self._watches[Overall], []
        with self._lock:
            for rule in self._rules:
                if isinstance(rule, StalledLabels):
                    alerts += watch.record(
                        rule, judge_stall(rule, join, rule.title in watch.active), now
                    )
        return alerts

    def _adopt(self, state: Any) -> None:
        """Refuse a state unlike the earlier ones. A new threshold voids only what rests on it."""
        known, threshold = self._template, state.settings.get("threshold")
        has_both = known is not None and "threshold" in known.settings.keys() & state.settings
        is_retuned = has_both and threshold != known.settings["threshold"]
        if is_retuned:
            known = type(known)(**known.settings | {"threshold": threshold})
        if known is not None:
            known.check_merge(state)
        if known is None or is_retuned:
            self._rules = _in_force(self._chosen, state, self._version_field)
            self._template = state.empty()
            self._pools.restart(self._template)
            self._versions.forget_pairs()
        for watch in self._watches.values() if is_retuned else ():
            watch.forget_threshold(state)

    def _adopt_versions(self, fields: tuple[str, ...], field: str | None) -> None:
        self._fields = fields if field else ()
        if field != self._version_field:
            self._version_field, self._versions = field, VersionWatch()
            self._rules = _in_force(self._chosen, self._template, field)

    def _watch(self, key: Any) -> Watch:
        """A slice gets one only when it has something to remember."""
        if key not in self._watches:
            self._watches[key] = Watch(key)
        return self._watches[key]

    def _fit_noise(self, name: str) -> NoiseCurve:
        return fit_noise(self._noise[name], [x for each, x in self._noise.items() if each != name])

    def _share(self, name: str) -> Context:
        """What the slices have in common: their noise, and a metric's usual value."""
        noise = self._fit_noise(name)
        every = (w.history.series.get(name) for w in self._watches.values() if w.key is not Overall)
        slices = [each for each in every if each] if name in CHANCE else []
        # One that is made up of others has some skill just from telling them apart.
        sums = [part for s in slices for part in (s.history, *s.recent[:1]) if not part.mix]
        if not (size := sum(part.size for part in sums)):
            return Context(noise)
        return Context(noise, unstabilize(sum(part.total for part in sums) / size, slices[0].scale))

    def _share_psi(self) -> float:
        """How far the scores of a slice usually stray."""
        every = (watch.history.scores for key, watch in self._watches.items() if key is not Overall)
        usual = [each.usual_psi for each in every if each and each.blocks > MIN_BASELINE]
        return median(usual) if len(usual) >= MIN_PEERS else 0.0

    def to_bytes(self) -> bytes:
        """Rules, history and firing alerts, for `streammetrics.from_bytes`."""
        return codec.encode(self)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        with self._lock:
            settings = {
                "rules": msgspec.to_builtins(self._chosen),
                "positives": self._positives,
                "false_alerts": self._false_alerts,
                "max_slices": self._max_slices,
            }
            return settings, {
                "template": self._template,
                "progress": [self._start, self._mean_tested, self._windows, self.unwatched],
                "pools": self._pools.dump(),
                "noise": [[name, *astuple(sums)] for name, sums in self._noise.items()],
                "watches": [watch.dump() for watch in self._watches.values()],
                "versions": [self._fields, self._version_field, self._versions.dump()],
                "reference_fields": self._reference_fields,
            }

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        Alerts.__init__(self, **saved[0])
        self._restore(saved[1])

    def _restore(self, fields: dict[str, Any]) -> None:
        if fields["template"] is not None:
            self._adopt(overall_snapshot(fields["template"]))
        progress = msgspec.convert(fields["progress"], tuple[int | None, Amount, Count, Count])
        self._start, self._mean_tested, self._windows, self._pools.unwatched = progress
        dumps = fields["watches"]
        if "pools" not in fields:
            dumps = upgrade_watches(dumps, self._pools, self._template)
        elif fields["pools"] is not None:
            self._pools.restore(fields["pools"])
        for name, *sums in fields.get("noise", ()):
            self._noise[name] = msgspec.convert(sums, AllanSums)
        watches = (Watch.from_dump(dumped, self._template) for dumped in dumps)
        self._watches |= {watch.key: watch for watch in watches}
        self._reference_fields = msgspec.convert(
            fields.get("reference_fields", ()), tuple[str, ...]
        )
        if "versions" in fields:
            *named, pairs = fields["versions"]
            self._adopt_versions(*msgspec.convert(named, tuple[tuple[str, ...], str | None]))
            self._versions = VersionWatch.from_dump(pairs, self._template)

    def __repr__(self) -> str:
        return f"<Alerts of {len(self._rules)} rules: {len(self.active)} firing>"


def _check_same_fields(ours: tuple[str, ...], theirs: tuple[str, ...]) -> None:
    """Keys of different lengths cannot be taken for each other."""
    if len(ours) == len(theirs) and [*map(normalize_name, ours)] != [*map(normalize_name, theirs)]:
        raise StreamMetricsError(
            f"The window is sliced by {ours}, but the reference by {theirs}. "
            "Give the reference's `rollup` by the window's fields, or its `overall()`."
        )


def _in_force(chosen: list[Rule] | None, state: Any, version_field: str | None) -> list[Rule]:
    """The chosen rules, which must all fit a plain `state`, or else the defaults that do."""
    if chosen is None:
        if state is None:
            return list(FEED_RULES)
        metric = version_field and compared_metric(state)
        return default_rules(state) + ([VersionGap(metric)] if metric else [])
    if state is not None:
        check_applicable(chosen, state)
    return chosen
