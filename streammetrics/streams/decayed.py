"""`Decayed`: events that decay exponentially, by a half-life."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.errors import Setting, StreamMetricsError
from ..core.inputs import TIME
from ..core.report import Report
from ..core.state import BIN_LIMIT
from .grouping import runs
from .partitioned import Partitioned
from .state_array import ObjectArray
from .times import MISSING, as_datetime, duration, format_duration, instant
from .watermark import saved_time

# An event is stored with the weight that it will have at the end of its pane of time. So nothing
# stored is ever rescaled, no weight overflows, and panes merge by their numbers.
PANE_HALF_LIVES = 16
READ_PANES = 5  # what is not read is 64 half-lives old, and weighs 5e-20 of new
# A lone event is an outlier if it is this many half-lives ahead of a feed of this many events.
OUTLIER_HALF_LIVES, MIN_EVENTS = 8, 10
# A feed may have this many outliers ahead of it, or one for every so many of its own.
MIN_OUTLIERS, MAX_OUTLIERS, EVENTS_PER_OUTLIER = 3, 64, 20
MAX_PANES = MAX_OUTLIERS + READ_PANES


class Decayed(Partitioned):
    """The template's metrics, with weights that halve each `half_life` of event time.

    The order of events makes no difference, and shards merge. A lone event stamped far ahead of a
    busy feed would wipe out all else, so it is set aside until another confirms it.

    >>> from streammetrics import BinaryMetrics
    >>> fading = Decayed(BinaryMetrics(), half_life="1h")
    >>> fading.update(0, 0.9, time="2025-01-01T09:00")
    >>> fading.update(1, 0.9, time="2025-01-01T11:00")
    >>> fading.current().precision()
    0.8
    """

    _parts: ObjectArray

    def __init__(self, template: Accumulator, half_life: Any = "1h") -> None:
        self._refuse_recency(template)
        super().__init__(template, TIME, BIN_LIMIT)  # so few panes need no bin budget
        self._half_life = duration(half_life, Setting("half_life"))
        if not self._half_life:
            raise StreamMetricsError(
                Setting("half_life") + " is 0; it must be a length of time, such as '1h'."
            )
        self._width = PANE_HALF_LIVES * self._half_life
        self._parts = ObjectArray({})
        self._newest: dict[int, int] = {}  # each pane's latest time

    @property
    def settings(self) -> dict[str, Any]:
        return {"template": self._template, "half_life": format_duration(self._half_life)}

    @property
    def _panes(self) -> dict[int, Any]:
        """By their start over their length."""
        return self._parts.states

    @property
    def recency(self) -> str:
        return type(self).__name__

    def _open_pane(self, number: int, time: int) -> Accumulator | None:
        """None for a time that has faded past every pane."""
        if number not in self._panes:
            self._panes[number], self._newest[number] = self._new_part(), time
            self._prune()
        elif time > self._newest[number]:
            self._newest[number] = time
        return self._panes.get(number)

    def _events(self, number: int) -> int:
        return 0 if (pane := self._panes.get(number)) is None else pane.count + pane.skipped

    def _prune(self) -> None:
        """Drop the panes that no later event could make worth reading."""
        numbers = sorted(self._panes, reverse=True)
        sure = next((number for number in numbers if self._events(number) > 1), numbers[-1])
        for place, number in enumerate(numbers):
            if place >= MAX_PANES or sure - number >= READ_PANES:
                del self._panes[number], self._newest[number]

    def _route(self, batch: Batch, times: Any) -> None:
        if self._missing == "skip" and not (is_timed := times != MISSING).all():
            batch, times = batch.take(is_timed), times[is_timed]
        # Older panes than these would be dropped at once.
        for number, rows in reversed(list(runs(times, self._width))[-MAX_PANES:]):
            own, part = times[rows], batch.take(rows)
            if (pane := self._open_pane(number, int(own.max()))) is None:  # so are the older ones
                break
            factors = np.exp2((own - (number + 1) * self._width) / self._half_life)
            weights = factors if part.weights is None else factors * part.weights
            self._add_weighted(pane, part._replace(weights=weights))

    def _trusted_panes(self) -> list[int]:
        """The panes' numbers, newest first, without those that hold only an outlier."""
        numbers = sorted(self._panes, reverse=True)
        for lone, number in enumerate(numbers[: MAX_OUTLIERS + 1]):
            events = self._events(number) + self._events(number - 1)
            if events >= MIN_EVENTS and 0 < lone <= max(events // EVENTS_PER_OUTLIER, MIN_OUTLIERS):
                gap = self._newest[numbers[lone - 1]] - self._newest[number]
                if gap > OUTLIER_HALF_LIVES * self._half_life:
                    return numbers[lone:]
            if self._events(number) > 1:
                break
        return numbers

    @property
    def set_aside(self) -> int:
        """The number of events too far in the future to trust yet. They are in `total` alone."""
        with self._lock:
            self.flush()
            return len(self._panes) - len(self._trusted_panes())

    def current(self, at: Any = None) -> Any:
        """A state like the template, weighted as of the newest event or of a later time `at`."""
        state = self._template.empty()
        with self._lock:
            self.flush()
            numbers = self._trusted_panes()
            if not numbers:
                return state
            now = self._newest[numbers[0]]
            if at is not None and instant(at, "at") < now:
                newest = as_datetime(now).isoformat()
                raise StreamMetricsError(f"at is {at!r}, before the newest event at {newest}.")
            now = now if at is None else instant(at, "at")
            for number in numbers:
                if numbers[0] - number < READ_PANES:
                    pane = self._panes[number].copy()
                    pane.scale(2.0 ** (((number + 1) * self._width - now) / self._half_life))
                    state.add_state(pane)
        return state

    def _described(self) -> Any:
        return self.current()

    def recent(self, length: Any) -> Any:
        return self.current()

    def event_counts(self) -> dict[str, Any]:
        return {}

    def report(self) -> Report:
        """The report of `current`."""
        with self._lock:
            state, set_aside = self.current(), self.set_aside
        report: Report = state.report()
        report.title += f", with a half-life of {format_duration(self._half_life)}"
        report.details["set_aside"] = set_aside
        if set_aside:
            report.notes.append(
                f"Events stamped far ahead of the rest are set aside: {set_aside}. "
                "They count once other events confirm their times."
            )
        return report

    def _merge_parts(self, other: Self) -> None:
        self._add_panes(other._panes, other._newest)

    def _add_panes(self, panes: dict[int, Any], newest: dict[int, int]) -> None:
        for number, theirs in panes.items():
            if (pane := self._open_pane(int(number), int(newest[number]))) is not None:
                pane.add_state(theirs)

    def copy(self) -> Self:
        with self._lock:
            twin = super().copy()
            twin._newest = self._newest.copy()
            return twin

    def _dump(self) -> dict[str, Any]:
        """The format has whole states here, each with its settings."""
        self.flush()
        if self._panes:
            self._prune()
        panes = self._parts.copy().states
        return {"total": self._total.copy(), "panes": panes, "newest": dict(self._newest)}

    def _restore(self, fields: dict[str, Any]) -> None:
        if any(saved_time(at) // self._width != number for number, at in fields["newest"].items()):
            raise ValueError("its panes do not match their times")
        self._total.merge(fields["total"])
        for pane in fields["panes"].values():
            self._template.check_merge(pane)
            self._check_labels(pane)
        self._add_panes(fields["panes"], fields["newest"])
