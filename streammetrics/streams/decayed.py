"""`Decayed`: events that decay exponentially, by a half-life."""

from __future__ import annotations

from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.codec import saved_count
from ..core.errors import Setting, StreamMetricsError
from ..core.inputs import TIME
from ..core.report import Report
from ..core.state import BIN_LIMIT
from ..core.threads import in_parallel, parts_for
from .grouping import count_events, runs
from .panes import joined
from .partitioned import Partitioned
from .state_array import ObjectArray
from .times import MISSING, as_datetime, duration, format_duration, instant
from .watermark import MAX_DOUBT, MAX_PANES_AHEAD, NEVER, Arrivals, saved_time

# An event is stored with the weight that it will have at the end of its period. So nothing stored
# is ever rescaled, no weight overflows, and the panes of one period simply add. They stay apart
# near the watermark and after it, so that a read can leave outliers out.
PANE_HALF_LIVES, PERIOD_PANES = 2, 8
READ_PERIODS = 5  # what is not read is 64 half-lives old, and weighs 5e-20 of new
LEAP_PANES = 4
COUNTED_PANES = 256  # behind the watermark, whose counts are kept as its evidence


class Decayed(Partitioned):
    """The template's metrics, with weights that halve each `half_life` of event time.

    The order of events makes no difference, and shards merge. Outliers, stamped ahead of the feed,
    would outweigh all else, so they are set aside until the feed reaches them.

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
        super().__init__(template, TIME, BIN_LIMIT, False)  # so few panes need no bin budget
        self._half_life = duration(half_life, Setting("half_life"))
        if not self._half_life:
            raise StreamMetricsError(
                Setting("half_life") + " is 0; it must be a length of time, such as '1h'."
            )
        self._width = PANE_HALF_LIVES * self._half_life
        self._parts = ObjectArray({})
        self._evidence: dict[int, tuple[int, int]] = {}  # each pane's latest time, and its count
        self._arrivals = Arrivals()
        self._max_panes = LEAP_PANES  # before it prunes again

    @property
    def settings(self) -> dict[str, Any]:
        return {"template": self._template, "half_life": format_duration(self._half_life)}

    @property
    def _panes(self) -> dict[int, Any]:
        """By their start over their length."""
        return self._parts.own_all()

    @property
    def recency(self) -> str:
        return type(self).__name__

    def _note(self, time: int, count: int) -> None:
        newest, earlier = self._evidence.get(time // self._width, (time, 0))
        self._evidence[time // self._width] = max(newest, time), earlier + count

    def _open_pane(self, number: int) -> Accumulator:
        if number not in self._panes:
            self._panes[number] = self._new_part()
        return self._panes[number]

    def _watermark(self, known: int = NEVER, arrivals: Arrivals | None = None) -> int:
        """The newest time that is no outlier. One that is `known` to be right vouches for more."""
        if not self._evidence:
            return NEVER
        times, counts = np.array(sorted(self._evidence.values())).T
        doubt = min(MAX_DOUBT, (MAX_PANES_AHEAD - COUNTED_PANES // 2) * self._width)
        supported = (arrivals or self._arrivals).watermark_of(
            times, counts, self._total.count, LEAP_PANES * self._width, doubt
        )
        # So little ahead, an outlier weighs no more than two other events.
        return int(times[times <= max(supported + self._half_life, known)][-1])

    def _prune(self) -> dict[int, int]:
        """Drop faded panes and add up older ones. Returns where each one's events now go."""
        newest = self._watermark() // self._width
        behind = sorted(number for number in self._evidence if number <= newest)[-COUNTED_PANES:]
        ahead = sorted(number for number in self._evidence if number > newest)
        ahead = sorted(ahead, key=lambda number: -self._evidence[number][1])[:MAX_PANES_AHEAD]
        self._evidence = {number: self._evidence[number] for number in (*behind, *ahead)}
        homes, periods = {}, dict[int, int]()
        for number in sorted(self._evidence, reverse=True):
            if number > newest - LEAP_PANES:
                homes[number] = number
            elif _age(number, newest) < READ_PERIODS:
                homes[number] = periods.setdefault(number // PERIOD_PANES, number)
        panes: dict[int, Any] = {}
        for number in sorted(homes.keys() & self._panes.keys()):
            pane = self._panes[number]
            if (whole := panes.setdefault(homes[number], pane)) is not pane:
                whole.add_state(pane)
        self._parts.fill(panes)
        size = len(set(homes.values()))
        self._max_panes = size + max(size // 4, LEAP_PANES)
        return homes

    def _route(self, batch: Batch, times: Any) -> None:
        if self._missing == "skip" and not (is_timed := times != MISSING).all():
            batch, times = batch.take(is_timed), times[is_timed]
        self._arrivals = self._arrivals.followed_by(times)
        found = dict(runs(times, self._width))
        for rows in found.values():
            self._note(int(times[rows].max()), count_events(batch, rows))
        if len(found.keys() | self._panes.keys()) > self._max_panes:
            homes, shares = self._prune(), dict[int, list[Any]]()
            for number in sorted(found.keys() & homes.keys()):
                shares.setdefault(homes[number], []).append(found[number])
            found = {home: _join_rows(rows) for home, rows in shares.items()}
        to_do = iter([(self._open_pane(n), self._period_end(n), rows) for n, rows in found.items()])

        def fill_panes(thread: int) -> None:
            for pane, end, rows in to_do:
                columns, weights, *rest = batch.take(rows)
                factors = (times[rows] - end) / self._half_life
                np.exp2(factors, out=factors)
                if weights is not None:
                    factors *= weights
                self._add_weighted(pane, Batch(columns, factors, *rest))

        # A weighted event costs about as much as four plain ones.
        in_parallel(fill_panes, range(min(len(parts_for(4 * batch.size)), len(found) or 1)))

    def _period_end(self, number: int) -> int:
        return (number // PERIOD_PANES + 1) * PERIOD_PANES * self._width

    @property
    def set_aside(self) -> int:
        """The number of events too far in the future to trust yet. They are in `total` alone."""
        with self._lock:
            self.flush()
            now = self._watermark()
            return sum(count for time, count in self._evidence.values() if time > now)

    def current(self, at: Any = None) -> Any:
        """A state like the template, weighted as of the newest event or of a later time `at`."""
        state, known = self._template.empty(), NEVER if at is None else instant(at, "at")
        with self._lock:
            self.flush()
            now = self._watermark(known)
            if at is not None and known < now:
                shown = as_datetime(now).isoformat()
                raise StreamMetricsError(f"at is {at!r}, before the newest event at {shown}.")
            newest, now = now // self._width, max(now, known)
            read = (n for n in self._panes if n <= newest and _age(n, newest) < READ_PERIODS)
            for end, numbers in groupby(sorted(read, reverse=True), self._period_end):
                period = joined(self._panes[number] for number in numbers)
                period.scale(2.0 ** ((end - now) / self._half_life))
                state.add_state(period)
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
        self._arrivals = self._arrivals.joined(other._arrivals)
        for time, count in other._evidence.values():
            self._note(time, count)
        for number, pane in other._panes.items():
            self._open_pane(number).add_state(pane)
        self._prune()

    def copy(self) -> Self:
        with self._lock:
            twin = super().copy()
            twin._evidence = self._evidence.copy()
            return twin

    def _dump(self) -> dict[str, Any]:
        """The format has whole states here, each with its settings."""
        self.flush()
        self._prune()
        panes = {number: pane.copy() for number, pane in self._parts.states.items()}
        # Only where they matter, so that the order of events otherwise leaves no trace.
        is_trickle = self._watermark() != self._watermark(arrivals=Arrivals())
        return ({"arrivals": list(self._arrivals.times)} if is_trickle else {}) | {
            "total": self._total.copy(),
            "panes": panes,
            "newest": {number: self._evidence[number][0] for number in panes},
            "counts": [list(each) for each in sorted(self._evidence.values())],
        }

    def _restore(self, fields: dict[str, Any]) -> None:
        newest, counts = fields["newest"], fields.get("counts")
        width = self._width * (PERIOD_PANES if counts is None else 1)  # else each is a whole period
        if any(saved_time(at) // width != number for number, at in newest.items()):
            raise ValueError("its panes do not match their times")
        self._total.merge(fields["total"])
        self._arrivals = Arrivals(tuple(map(saved_time, fields.get("arrivals", ()))))
        for time, count in counts or ():
            self._note(saved_time(time), saved_count(count))
        for number, pane in fields["panes"].items():
            self._template.check_merge(pane)
            self._check_labels(pane)
            self._note(newest[number], pane.count if counts is None else 0)
            self._open_pane(newest[number] // self._width).add_state(pane)


def _join_rows(parts: list[Any]) -> np.ndarray | slice:
    """The rows of several runs. Those of sorted times, end to end, need no copy."""
    if type(parts[0]) is not slice:
        return np.concatenate(parts)
    if all(before.stop == after.start for before, after in pairwise(parts)):
        return slice(parts[0].start, parts[-1].stop)
    return np.r_[tuple(parts)]


def _age(number: int, newest: int) -> int:
    """By how many periods one pane is older than another."""
    return newest // PERIOD_PANES - number // PERIOD_PANES
