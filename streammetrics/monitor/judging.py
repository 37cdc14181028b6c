"""`Judge`: alert rules applied to the windows of one history, as they close."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import thread_time
from typing import Any, ClassVar, NamedTuple

import numpy as np

import streammetrics as sm

from ..alerts import Alert, Alerts, Change, Detector, Rule, ScoreDrift
from ..streams.times import EARLIEST, as_datetime
from . import notices, store
from .config import Model
from .diagnosis import HistoryDiagnoser
from .history import History
from .incidents import MAX_DIAGNOSES, read_accepted
from .metadata import Metadata

log = logging.getLogger("streammetrics")

STEP_SECONDS = 0.1  # of the writer's own time, for closing windows and again for rolling them up


def start_timer() -> Callable[[], bool]:
    deadline = thread_time() + STEP_SECONDS
    return lambda: thread_time() > deadline


class Place(NamedTuple):
    """A model in the store."""

    db: store.Database
    model: Model
    number: int
    metadata: Metadata


class Judge:
    """`news` gathers the alerts that fire or resolve. After a rollback, make a new one.

    `rules` are as `Alerts` takes them.
    """

    NAME: ClassVar[str] = "alerts"  # of its checkpoint
    SETTINGS: ClassVar[dict[str, Any]] = {}  # of its `Alerts`

    def __init__(self, place: Place, history: History, rules: Any) -> None:
        self.db, self.model, self.number, self.metadata = db, model, _, metadata = place
        self.history = history
        self.news: list[Alert] = []
        self.error = metadata.rule_error if self.NAME == Judge.NAME else None
        self._has_rules = model.alerts is None or bool(model.alerts)
        self.is_changed, self._rules = False, rules
        saved = store.load(db, self.number, self.NAME)
        self.is_new = saved is None
        if saved is None:
            self._begin()
        else:
            self.alerts: Alerts = sm.from_bytes(saved, model.job.kinds)
            self.alerts.expect(history.template)

    def _begin(self) -> None:
        self.alerts = Alerts(self._rules, **self.SETTINGS)
        self.alerts.expect(self.history.template)

    def restart(self) -> None:
        """Withdraw every alert, and forget all that was learnt."""
        self.tell(self.alerts.retune([]))
        self._begin()

    def retune(self, has_new_slices: bool) -> None:
        self.tell(self.alerts.retune(self._rules))
        if has_new_slices:
            change = self.metadata.field_changes[-1]
            self.tell(self.alerts.change_fields(change.before, change.after))

    def set_reference(self, state: Any) -> None:
        self.alerts.set_reference(state)

    def tell(self, alerts: Sequence[Alert]) -> None:
        self.news += alerts
        self.is_changed = True

    @property
    def rules(self) -> list[Rule]:
        return self.alerts.rules

    @property
    def closed(self) -> int:
        """The windows before this have been judged."""
        return self.metadata.closed

    @closed.setter
    def closed(self, time: int) -> None:
        self.metadata.closed = time

    def rewind(self, time: int) -> None:
        self.closed, self.is_changed = time, True
        self.alerts.rewind(np.datetime64(max(time, EARLIEST), "us"))

    def close(self, until: int, fresh: dict[int, Any]) -> bool:
        """Judge the windows before a time, for a bounded while. False if some are left."""
        if until <= max(self.closed, EARLIEST):
            return True
        must_stop, is_done = start_timer(), True
        for start, state in self._read_windows(until, fresh):
            self._judge(start, state)
            if must_stop():
                until, is_done = start + self.history.window, False
                break
        self._judge(until, None)
        self.closed = until
        return is_done

    def _read_windows(self, until: int, fresh: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        return self.history.windows(self.db, self.closed, until, fresh)

    def _judge(self, start: int, state: Any) -> None:
        """Show the rules the empty windows before a time, and then any window that starts there."""
        alerts, time = self.alerts, as_datetime(start)
        if not (alerts.rules and self._has_rules):
            self.error = None
            return
        try:
            self.tell(alerts.observe_gap(time, self.history.window, self.history.plain))
            self.tell([] if state is None else alerts.observe(time, state))
            self._review(start, state)
        except Exception as error:  # a window that the rules cannot read must not stop the counting
            self.error = type(error).__name__
            log.exception("The alerts of %s skipped the window at %s.", self.model.name, time)
        else:
            self.error = self.error if state is None else None

    def _review(self, start: int, state: Any) -> None:
        """For a subclass: the rules have seen all up to this window."""

    def accept(self, fired: Sequence[Mapping[str, Any]]) -> None:
        wanted = set(map(notices.identify_firing, fired))
        for alert in self.alerts.active:
            if notices.identify_firing(notices.described(alert)) in wanted:
                self.tell(self.alerts.accept(alert))

    def _accept_echoes(self) -> None:
        """Accepting an incident covers the alerts that it would have gone on to raise."""
        kinds = Change | Detector | ScoreDrift  # which can learn a new normal
        learning = {rule.title for rule in self.rules if isinstance(rule, kinds)}
        fired = [x for x in self.news if x.status == "firing" and x.rule in learning]
        if not fired or not (accepted := read_accepted(self.db, self.number)):
            return
        is_echo, others = self.new_diagnoser().is_echo, 0
        for alert in fired:
            if any(is_echo(alert, each) for each in accepted):
                self.news.remove(alert)
                self.tell(self.alerts.accept(alert))
            elif (others := others + 1) > MAX_DIAGNOSES:  # a new fault, and each look is costly
                break

    def save(self) -> None:
        """Settle the `news`, and store the rules. The windows that they saw must be stored."""
        self._accept_echoes()
        if self.is_changed:
            store.save(self.db, self.number, self.NAME, self.alerts.to_bytes())
        self.is_changed = False

    def new_diagnoser(self) -> HistoryDiagnoser:
        return HistoryDiagnoser(self.db, self.number, self.history, self.metadata, self.alerts)
