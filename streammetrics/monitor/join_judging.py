"""The judges of a joined model: on arrival, at an early age, and when the wait is over.

Each sees the same predictions later than the one before. So an alert is held back for as long as
it only repeats what people have been told, and is published if it outlasts that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from ..alerts import Alert, Alerts, Rule
from ..alerts import rules as kinds
from ..alerts.explanation import Where, overlaps
from ..alerts.metrics import FLAG_RATE, IDEAL, LABEL_FREE, read_metric
from ..alerts.states import check_applicable
from ..streams.projection import RATE_FREE
from ..streams.provisional import Pending, Provisional, count_so_far
from ..streams.times import EARLIEST, format_duration, instant
from ..streams.unobservable import hidden_metrics
from ..streams.watermark import FOREVER, NEVER
from . import problems
from .arrivals import AGES_TO_TIMEOUT, Arrivals
from .config import Model
from .diagnosis import HistoryDiagnoser, add_totals
from .history import History, ceiling, floor
from .incidents import IS_ACCEPTED, MIX, MODEL, Diagnosis, kind_of, read_incidents
from .judging import Judge, Place, start_timer
from .label_pace import BINS, Pace, compare_pace
from .notices import identify

PROVISIONAL = "provisional "  # begins the title of an early rule
STALLED = "stalled labels"  # the rule that stands in for one on that: blindness is always told
MIN_WINDOWS = 5  # in a timeout, for an early look to be worth having
MIN_EARLY_SHARE = 0.1  # of all labels: with fewer by the early age, it is raised
SLACK_STEPS = 10  # by which two judges may differ on when a fault began or ended
RELEARNING_STEPS = 10  # for which a new pace of labels is a problem
MIN_FLAG_CHANGE, SURE_FLAG_RATIO = 0.01, 20  # of which the default rules need one
_FINAL_STEPS = 40  # that tell how far a metric usually is from its ideal
_MAX_INCIDENTS = 100
# Without labels, these are the only signs of a moved threshold, or of one slice's broken feature.
_ARRIVAL_DEFAULTS = (
    kinds.Change(FLAG_RATE, "100%", "rises"),
    kinds.Change(FLAG_RATE, "50%", "falls"),
    kinds.SkippedShare(),
)


def new_judges(place: Place, history: History, arrivals: Arrivals) -> list[Judge]:
    """The earliest first."""
    model, probe = place.model, Alerts(place.model.alerts)
    probe.expect(history.template)
    rules = probe.rules
    for rule in _ARRIVAL_DEFAULTS if model.alerts is None else ():
        try:
            check_applicable([rule], history.plain)
        except kinds.RuleError:
            continue
        rules += [rule] * all(rule.title != each.title for each in rules)
    at_once, final = ([r for r in rules if _is_label_free(r) == wanted] for wanted in (True, False))
    ahead = final if _can_look_early(arrivals) else []
    early = [*filter(None, (_as_early(rule, model) for rule in ahead))]
    estimated = [*filter(None, (_as_estimated(rule, model, arrivals) for rule in ahead))]
    if arrivals.join.on_timeout == "unknown":  # where only labelled events are counted
        volume = (rule for rule in at_once if isinstance(rule, kinds.VolumeFall))
        final += [msgspec.structs.replace(r, name=problems.LABELLED + r.title) for r in volume]
    if not any(isinstance(rule, kinds.StalledLabels) for rule in final):
        final.append(kinds.StalledLabels(name=STALLED))
    first = ArrivalJudge(place, arrivals.all, at_once, arrivals, [])
    second = EarlyJudge(place, arrivals.early, early, arrivals, at_once)
    second.final, second.is_needed = history, bool(early or estimated)
    third = EstimateJudge(place, arrivals.early, estimated, arrivals, at_once + early)
    last = JoinJudge(place, history, final, arrivals, at_once + early + estimated)
    return [first, second, third, last]


def _is_label_free(rule: Rule) -> bool:
    if isinstance(rule, kinds.Limit | kinds.Change | kinds.Detector | kinds.VersionGap):
        return rule.figure in LABEL_FREE
    return not isinstance(rule, kinds.StalledLabels)


def _as_early(rule: Rule, model: Model) -> Rule | None:
    """Only a comparison with other events of the same age is free of how fast labels come."""
    if not isinstance(rule, kinds.Change | kinds.Detector | kinds.VersionGap):
        return None
    if isinstance(rule, kinds.Change) and rule.against == "reference" and model.baseline:
        return None
    is_two_sided = rule.direction == "worse" and rule.figure in IDEAL
    direction = "changes" if is_two_sided else rule.direction
    return msgspec.structs.replace(rule, name=PROVISIONAL + rule.title, direction=direction)


def _as_estimated(rule: Rule, model: Model, arrivals: Arrivals) -> Rule | None:
    """A limit and a reference are about final values."""
    if not isinstance(rule, kinds.Limit | kinds.Change):
        return None
    if arrivals.join.on_timeout == "unknown" and rule.figure not in RATE_FREE:
        return None  # nothing makes up for a class whose labels come sooner
    if isinstance(rule, kinds.Limit):
        return msgspec.structs.replace(rule, name=PROVISIONAL + rule.title)
    if rule.against == "history" or not model.baseline:
        return None
    name = PROVISIONAL + rule.title + " from reference" * (rule.against is None)
    return msgspec.structs.replace(rule, name=name, against="reference")


def _can_look_early(arrivals: Arrivals) -> bool:
    empty = arrivals.all.template
    state = count_so_far(Pending(0, 1, empty.empty(), empty.empty()), arrivals.join.on_timeout)
    return state is not None and arrivals.timeout >= MIN_WINDOWS * arrivals.step


class _Told(NamedTuple):
    """An incident that an earlier judge opened or joined."""

    kind: str
    cause: list[Where]
    since: int
    until: int
    is_accepted: bool


class JoinJudge(Judge):
    """The final one, and what all share. `earlier` are the rules of the judges before it."""

    def __init__(
        self,
        place: Place,
        history: History,
        rules: list[Rule],
        arrivals: Arrivals,
        earlier: list[Rule],
    ) -> None:
        super().__init__(place, history, rules)
        self._arrivals, self._earlier = arrivals, {rule.title for rule in earlier}
        self._own = arrivals.metadata
        self._held = self._own.held.setdefault(self.NAME, set())
        self._told: list[_Told] | None = None

    def tell(self, alerts: Sequence[Alert]) -> None:
        """A new alert is held until `_review` has seen it. One that ends while held is dropped."""
        self.is_changed = True
        for alert in alerts:
            if alert.status == "firing" and alert.figure != "label_lag":
                self._held.add(identify(alert))
            elif identify(alert) in self._held:
                self._held.remove(identify(alert))
            else:
                self.news.append(alert)

    def close(self, until: int, fresh: dict[int, Any]) -> bool:
        self._told = None
        if self._own.unobservable and until > self.closed:
            self.tell(self.alerts.hide_metrics(self._find_hidden()))
        return super().close(until, fresh)

    def _find_hidden(self) -> list[str]:
        """Rules must not judge what reports give as undefined."""
        total = add_totals(self.db, self.history, self.history.total_rows(self.db))
        return hidden_metrics(total, self._own.unobservable)

    def _list_held(self) -> list[Alert]:
        return [x for x in self.alerts.active if identify(x) in self._held] if self._held else []

    def _review(self, start: int, state: Any) -> None:
        for alert in self._find_untold(start):
            self._release(alert)

    def _release(self, alert: Alert) -> None:
        self._held.discard(identify(alert))
        self.news.append(alert)

    def _find_untold(self, now: int) -> list[Alert]:
        """The held alerts that repeat no incident. What was accepted there is accepted here."""
        if not (held := self._list_held()):
            return []
        self._told = self._read_told(held) if self._told is None else self._told
        locate, untold = self.new_diagnoser().locate, []
        for alert in held:
            same = [x for x in self._told if self._is_repeat(alert, locate(alert), x, now)]
            if not same:
                untold.append(alert)
            elif any(each.is_accepted for each in same):
                self.tell(self.alerts.accept(alert))
        return untold

    def _read_told(self, held: list[Alert]) -> list[_Told]:
        query = (
            f"select distinct json_extract(cast(fired as text), '$.rule'), {IS_ACCEPTED} "
            "from alerts where incident = ?"
        )
        start, told = min(instant(alert.since) for alert in held) - self._arrivals.timeout, []
        for each in read_incidents(self.db, self.number, start, FOREVER, _MAX_INCIDENTS):
            rows = [x for x in self.db.execute(query, (each["id"],)) if x[0] in self._earlier]
            early = [is_accepted for rule, is_accepted in rows if rule.startswith(PROVISIONAL)]
            # One that is open on other signs takes the alert in, and so tells nobody again.
            if early or (rows and each["until"]):
                until = instant(each["until"]) if each["until"] else FOREVER // 4
                kind = MODEL if each["kind"] == MIX else each["kind"]
                told.append(_Told(kind, each["cause"], instant(each["since"]), until, any(early)))
        return told

    def _is_repeat(self, alert: Alert, where: Where, told: _Told, now: int) -> bool:
        since, slack = instant(alert.since), SLACK_STEPS * self._arrivals.step
        end = told.until + min(told.until - told.since, self._arrivals.timeout) + slack
        # An alert that was slow to fire, as in a small slice, is also slow to resolve.
        is_in_time = told.since - slack <= since <= end and now <= end + 4 * abs(since - told.since)
        is_there = any(overlaps(where, cause) for cause in told.cause or [{}])
        return is_in_time and is_there and told.kind == kind_of(alert)


class _BeforeFinal(JoinJudge):
    """Its history is rolled up and expires as it goes."""

    def close(self, until: int, fresh: dict[int, Any]) -> bool:
        before, is_done = self.closed, super().close(until, fresh)
        if self.closed > before:
            for history in self._list_histories():
                is_done &= history.roll(self.db, self.closed, start_timer())
                history.expire(self.db, self.closed, [])
        return is_done

    def _list_histories(self) -> list[History]:
        return [self.history]

    def new_diagnoser(self) -> HistoryDiagnoser:
        metadata = msgspec.structs.replace(self.metadata, expired=self.closed)
        diagnoser = _ProvisionalDiagnoser(self.db, self.number, self.history, metadata, self.alerts)
        diagnoser.remark = self._remark
        return diagnoser

    @property
    def _remark(self) -> str:
        return ""


class _ProvisionalDiagnoser(HistoryDiagnoser):
    """Its incidents link to the provisional view."""

    remark = ""

    def _mark(self, found: Diagnosis) -> Diagnosis:
        found.message = found.message.replace(self.remark, "") + self.remark
        found.view.append(("provisional", "true"))
        return found

    def explain(self, alert: Alert, kind: str, known: Sequence[Where]) -> Diagnosis | None:
        found = super().explain(alert, kind, known)
        return found and self._mark(found)

    def restate(self, alerts: Sequence[Alert], kind: str) -> Diagnosis:
        return self._mark(super().restate(alerts, kind))


class ArrivalJudge(_BeforeFinal):
    """Applies the rules that need no labels to each window of predictions."""

    NAME = "arrival alerts"
    SETTINGS = {"positives": 2}  # with one class, that makes a block of 2,500 predictions  # noqa: RUF012

    @property
    def closed(self) -> int:
        return self._own.closed

    @closed.setter
    def closed(self, time: int) -> None:
        self._own.closed = time

    def _list_histories(self) -> list[History]:
        return self._arrivals.of_predictions

    def _find_hidden(self) -> list[str]:
        return []  # unobservable predictions are among the arrivals

    def _review(self, start: int, state: Any) -> None:
        for alert in self._list_held():
            if self.model.alerts is None and _is_slight(alert):
                self.tell(self.alerts.accept(alert))
            elif not (self.model.alerts is None and self._is_problem(alert)):
                self._release(alert)

    def _is_problem(self, alert: Alert) -> bool:
        """Missing values throughout the feed have been told already."""
        firing = problems.firing(self.db, self.number) if alert.figure == "skipped_share" else []
        return any(each["rule"] == "skipped predictions" for each in firing)


def _is_slight(alert: Alert) -> bool:
    """A flag rate far out in the tail doubles and halves with the time of day."""
    low, high = sorted((alert.value, alert.expected))
    return (
        alert.figure == FLAG_RATE and high - low < MIN_FLAG_CHANGE and high < SURE_FLAG_RATIO * low
    )


class _AtEarlyAge(_BeforeFinal):
    SETTINGS = {"false_alerts": 0.1}  # which come on top of the final rules'  # noqa: RUF012

    @property
    def _remark(self) -> str:
        age = format_duration(self._own.age)
        return f" This is provisional: it rests on the labels that came within {age}."

    def _release(self, alert: Alert) -> None:
        super()._release(dataclasses.replace(alert, message=alert.message + self._remark))

    def _read_steps(self, until: int) -> Iterator[Pending]:
        """The steps that are next to be judged, with their early labels."""
        db, step, awaited = self.db, self.history.window, self._arrivals.awaited
        for start, rows in sorted(awaited.steps(db, step, self.closed, until, FOREVER).items()):
            stretch = start, start + step
            if not any(first < stretch[1] and start < end for first, end in self._own.gaps):
                early = self.history.merged(db, self.history.covering(db, *stretch, start))
                yield Pending(*stretch, awaited.merged(db, rows), early)


class EarlyJudge(_AtEarlyAge):
    """Judges each step once, with the labels that came within the early age.

    Its baseline was seen at the same age, so delays that differ by slice or score cancel. Event
    times alone decide which labels count, so a backlog is judged as the live feed would have been.
    """

    NAME = "early alerts"
    final: History
    is_needed: bool  # by its own rules, or by the next judge's diagnoses

    @property
    def closed(self) -> int:
        return self._own.judged

    @closed.setter
    def closed(self, time: int) -> None:
        own = self._own
        own.judged, own.timings = time, {at: x for at, x in own.timings.items() if at >= time}

    def set_reference(self, state: Any) -> None:
        """A reference has all its labels, so it is for the later judges."""

    def restart(self) -> None:
        super().restart()
        self._own.usual_pace, self._own.recent_pace = Pace(), Pace()

    def close(self, until: int, fresh: dict[int, Any]) -> bool:
        own, step = self._own, self.history.window
        if self.closed < until and own.final >= own.age_checked + self._arrivals.timeout:
            share_by = self._arrivals.read_curve(self.db, own).share_by
            if not math.isnan(share := share_by(own.age)):
                own.age_checked = own.final
            unit = self._arrivals.timeout // AGES_TO_TIMEOUT
            ages = (unit * count for count in range(2, AGES_TO_TIMEOUT - 1))
            age = next((each for each in ages if share_by(each) >= 2 * MIN_EARLY_SHARE), None)
            if share < MIN_EARLY_SHARE and age:  # too few have come by then: look later
                self.restart()
                self.history.rewrite(self.db, (EARLIEST, FOREVER // 2))
                own.age = age
                own.estimated = ceiling(own.newest + 1, step)
                self.rewind(own.estimated)
        return super().close(until, fresh)

    def _read_windows(self, until: int, fresh: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        for pending in self._read_steps(until) if self.is_needed else ():
            start, state = pending.start, count_so_far(pending, self._arrivals.join.on_timeout)
            self.history.rewrite(self.db, (start, pending.end), state)
            delays = [*map(float, self._own.timings.get(start, [0] * BINS))]
            self._pace = Pace(1, pending.arrivals.count, delays)
            yield start, state

    def _review(self, start: int, state: Any) -> None:
        if state is None:
            return
        own, step = self._own, self.history.window
        untold = [alert for alert in self._find_untold(start) if not self._accept_gain(alert)]
        if not untold:
            own.usual_pace.add(self._pace)
            own.recent_pace = Pace()
            return
        own.recent_pace.add(self._pace)
        # How many positives there are hardly moves a ranking, so that need not wait for evidence.
        is_last = own.recent_pace.steps > max(own.age / step, 2)
        verdict = compare_pace(own.usual_pace, own.recent_pace, is_last)
        if verdict == "changed":
            rates = (sum(x.delays) / x.predictions for x in (own.usual_pace, own.recent_pace))
            if (ratio := 1 / next(rates) * next(rates)) < 1:
                own.slow_labels = start + RELEARNING_STEPS * step, ratio
            self.restart()
        elif verdict == "usual" or any(alert.figure == "roc_auc" for alert in untold):
            for alert in untold:
                self._release(alert)

    def _accept_gain(self, alert: Alert) -> bool:
        """Early values have no ideal, but final ones tell whether a move is towards it."""
        rule = alert.rule.removeprefix(PROVISIONAL)
        closed, step = self.metadata.closed, self.history.window
        if not rule.endswith("worsens") or alert.figure not in IDEAL or closed == NEVER:
            return False
        start = floor(closed - _FINAL_STEPS * step, step)
        final = self.final.merged(self.db, self.final.covering(self.db, start, closed, closed))
        where = self.new_diagnoser().locate(alert)
        usual = read_metric((final.where(where) if where else final).overall(), alert.figure)
        now, ideal = usual * alert.value / (alert.expected or math.nan), IDEAL[alert.figure]
        if is_gain := abs(now - ideal) < abs(usual - ideal):
            self.tell(self.alerts.accept(alert))
        return is_gain


class EstimateJudge(_AtEarlyAge):
    """Applies limits and a reference to the final metrics that a step's early labels foretell."""

    NAME = "estimate alerts"

    @property
    def closed(self) -> int:
        return self._own.estimated

    @closed.setter
    def closed(self, time: int) -> None:
        self._own.estimated = time

    def _list_histories(self) -> list[History]:
        return []  # the early judge keeps it

    def _read_windows(self, until: int, fresh: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        if not self.rules:
            return
        own, curve = self._own, self._arrivals.read_curve(self.db, self._own)
        is_uncorrected = curve.doubt or curve.on_timeout == "unknown"
        if is_uncorrected and curve.is_slower_for_high_scores:
            return
        for step in self._read_steps(until):
            if step.start < own.slow_labels[0]:
                continue
            if curve.doubt and curve.on_timeout == "negative":
                step.labelled.scale(_guess_growth(step.labelled.overall()))
            aged = step._replace(start=curve.clock - own.age, end=curve.clock - own.age)
            yield step.start, Provisional(self.history.template.empty(), [aged], curve)


def _guess_growth(so_far: Any) -> float:
    """Of the positives, where delays are unknown. Too low a guess would understate the ranking."""
    if not (seen := so_far.actual_rate()) > 0.0:
        return 1.0
    expected = so_far.figures().get("predicted_rate", 0.5)
    return max(min(expected / seen, 0.5 / seen, 1.0 / MIN_EARLY_SHARE), 1.0)
