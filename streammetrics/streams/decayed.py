"""`Decayed`: events that fade by a half-life."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.checks import as_weight
from ..core.columns import check_lengths
from ..core.errors import Setting, StreamMetricsError
from ..core.inputs import TIME
from ..core.report import Report
from .grouping import runs
from .recent import Recent
from .stored import all_settings, event_times
from .times import MISSING, as_datetime, duration, format_duration, instant
from .watermark import saved_time
from .wrapper import ABSENT, check_part, checked_counts, retuned, with_times

# An event is stored with the weight that it will have at the end of its pane of time. So nothing
# stored is ever rescaled, no weight overflows, and panes merge by their numbers.
PANE_HALF_LIVES = 16
READ_PANES = 5  # what is not read is 64 half-lives old, and weighs 5e-20 of new
# A lone event is doubted if it is this many half-lives ahead of a feed that has this many events.
WILD_HALF_LIVES, BUSY = 8, 10
# A feed may have this many such events ahead of it, or one for every so many of its own.
MIN_WILD, MAX_WILD, EVENTS_TO_A_WILD_ONE = 3, 64, 20
MAX_PANES = MAX_WILD + READ_PANES


def _given(time: Any) -> Any:
    if time is ABSENT:
        raise TypeError(
            "Decayed needs time= with every event. Inside Windowed it gets none, since windows "
            "that also fade have no meaning: update the two side by side."
        )
    return time


class Decayed(Recent):
    """The template's figures, with weights that halve each `half_life` of event time.

    The order of events makes no difference, and shards merge. A lone event stamped far ahead of a
    busy feed would wipe out all else, so it is set aside until another bears it out.

    >>> from streammetrics import BinaryMetrics
    >>> fading = Decayed(BinaryMetrics(), half_life="1h")
    >>> fading.update(0, 0.9, time="2025-01-01T09:00")
    >>> fading.update(1, 0.9, time="2025-01-01T11:00")
    >>> fading.current().precision()
    0.8
    """

    OWN = "time"

    def __init__(self, template: Accumulator, half_life: Any = "1h") -> None:
        super().__init__(template)
        self.inputs = (*self.inputs, TIME)
        self._half_life = duration(half_life, Setting("half_life"))
        if not self._half_life:
            raise StreamMetricsError(
                Setting("half_life") + " is 0; it must be a length of time, such as '1h'."
            )
        self._width = PANE_HALF_LIVES * self._half_life
        self._missing = self._inner_settings.get("missing", "error")
        self._weight_at = self._arguments.index("sample_weight")
        self._total: Any = self._template.empty()
        self._panes: dict[int, Accumulator] = {}
        self._newest: dict[int, int] = {}  # each pane's latest time

    @property
    def settings(self) -> dict[str, Any]:
        return {"template": self._template, "half_life": format_duration(self._half_life)}

    @property
    def count(self) -> int:
        return self._total.count

    @property
    def skipped(self) -> int:
        return self._total.skipped

    def total(self) -> Any:
        """A copy of every event at its full weight."""
        with self._lock:
            return self._total.copy()

    def _pane(self, number: int, time: int) -> Accumulator | None:
        """None for a time that has faded past every pane."""
        if number not in self._panes:
            self._panes[number], self._newest[number] = self._template.empty(), time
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

    def update(self, *event: Any, time: Any = ABSENT, **options: Any) -> None:
        """Count one event, with the template's own arguments."""
        if (at := instant(_given(time), missing=self._missing)) == MISSING:
            columns = {name: [value] for name, value in options.items()}
            return self.update_many(*([value] for value in event), **columns, time=None)
        number, offset = divmod(at, self._width)
        factor = 2.0 ** ((offset - self._width) / self._half_life)
        with self._lock:
            self._total.update(*event, **options)
            if options or len(event) > self._weight_at:
                given = event[self._weight_at :] or (options.pop("sample_weight", None),)
                event, factor = event[: self._weight_at], factor * as_weight(given[0])
            if (pane := self._pane(number, at)) is not None:
                if options or len(event) < self._weight_at:
                    pane.update(*event, sample_weight=factor, **options)
                else:  # twice as quick as by name
                    pane.update(*event, factor)

    def check(self, *columns: Any, time: Any = ABSENT, **options: Any) -> Batch:
        return self._tag(self._total.check(*columns, **options), time)

    def check_counts(self, *columns: Any, time: Any = ABSENT, **options: Any) -> Batch:
        return self._tag(checked_counts(self._total, *columns, **options), time)

    def _tag(self, batch: Batch, time: Any) -> Batch:
        times = event_times(_given(time), batch.size, self._missing)
        check_lengths(**{self._arguments[1]: batch.columns[0]}, time=times)
        return with_times(batch, times)

    def add(self, batch: Batch) -> None:
        times = batch.columns[-1]
        batch = whole = batch._replace(columns=batch.columns[:-1])
        if self._missing == "skip" and not (is_timed := times != MISSING).all():
            batch, times = batch.take(is_timed), times[is_timed]
        # Older panes than these would be dropped at once.
        found = list(runs(times, self._width))[-MAX_PANES:]
        with self._lock:
            self._total.add(whole)
            for number, rows in reversed(found):
                own, part = times[rows], batch.take(rows)
                if (pane := self._pane(number, int(own.max()))) is None:  # so are the older ones
                    break
                factors = np.exp2((own - (number + 1) * self._width) / self._half_life)
                weights = factors if part.weights is None else factors * part.weights
                self._add_weighted(pane, part._replace(weights=weights))

    def _believed(self) -> list[int]:
        """The panes' numbers, newest first, without those that hold only a wild event."""
        numbers = sorted(self._panes, reverse=True)
        for lone, number in enumerate(numbers[: MAX_WILD + 1]):
            events = self._events(number) + self._events(number - 1)
            if events >= BUSY and 0 < lone <= max(events // EVENTS_TO_A_WILD_ONE, MIN_WILD):
                gap = self._newest[numbers[lone - 1]] - self._newest[number]
                if gap > WILD_HALF_LIVES * self._half_life:
                    return numbers[lone:]
            if self._events(number) > 1:
                break
        return numbers

    @property
    def set_aside(self) -> int:
        """How many events are too far ahead to believe yet. They are in `total` alone."""
        with self._lock:
            return len(self._panes) - len(self._believed())

    def current(self, at: Any = None) -> Any:
        """A state like the template, weighted as of the newest event or of a later time `at`."""
        state = self._template.empty()
        with self._lock:
            numbers = self._believed()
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
                    state._merge(pane)
        return state

    def with_threshold(self, threshold: float) -> Self:
        """A copy at another threshold, which moves to a bin's nearer edge if it falls in one."""
        with self._lock:
            twin = type(self)(retuned(self._template, threshold), format_duration(self._half_life))
            panes = {number: retuned(pane, threshold) for number, pane in self._panes.items()}
            twin._take(retuned(self._total, threshold), panes, self._newest)
            return twin

    def _described(self) -> str:
        return f"with a half-life of {format_duration(self._half_life)}"

    def report(self) -> Report:
        with self._lock:
            report, set_aside = super().report(), self.set_aside
        report.details["set_aside"] = set_aside
        if set_aside:
            report.notes.append(
                f"Events stamped far ahead of the rest are set aside: {set_aside}. "
                "They count once others bear their times out."
            )
        return report

    def scale(self, factor: float) -> None:
        with self._lock:
            for state in (self._total, *self._panes.values()):
                state.scale(factor)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            for state in (self._total, *self._panes.values()):
                state.limit_bins(max_bins)
            super().limit_bins(max_bins)

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        self._total.check_merge(other._total)

    def _merge(self, other: Self) -> None:
        if max_bins := all_settings(other).get("max_bins"):
            self.limit_bins(max_bins)
        self._take(other._total, other._panes, other._newest)

    def _take(self, total: Any, panes: dict[int, Any], newest: dict[int, int]) -> None:
        self._total._merge(total)
        for number, theirs in panes.items():
            if (pane := self._pane(int(number), int(newest[number]))) is not None:
                pane._merge(theirs)

    def _dump(self) -> dict[str, Any]:
        if self._panes:
            self._prune()
        panes = {number: pane.copy() for number, pane in self._panes.items()}
        return {"total": self._total.copy(), "panes": panes, "newest": dict(self._newest)}

    def _restore(self, fields: dict[str, Any]) -> None:
        if any(saved_time(at) // self._width != number for number, at in fields["newest"].items()):
            raise ValueError("its panes do not match their times")
        self._total.check_merge(fields["total"])
        for pane in fields["panes"].values():
            self._total.check_merge(pane)
            check_part(pane, fields["total"])
        self._take(**fields)
