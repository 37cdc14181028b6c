"""The state behind a metric, which stays as sharp under a rolling window as a fresh one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from ...core.errors import InputError
from .running import RunningState

Event = tuple[Any, Any, Any]  # label, prediction, weight; a dict is frozen as its items

FIRST_REVIEW = 1 << 16  # different events kept before asking whether they are really a window
MAX_UNREAD = 64  # events that a running metric follows with nobody reading it


class LiveState:
    """`add` goes straight to a state, until the first `remove`.

    A histogram never regains the resolution that it has lost, so from then on new events are kept
    as they are, and a reading builds a state from those still there. The earlier state empties as
    its own events are removed, which takes one turn of the window.

    `running` makes one of the `running` module's metrics from the state. `reading` is what to read
    a metric from, or None until `start_reading`; whoever reads it sets `unread` to 0.
    """

    add: Callable[[Any, Any, Any], None]

    def __init__(self, state: Any, running: Callable[[Any], Any] | None = None) -> None:
        self._new_running = running
        self._start(state)

    def _count_with(self, count: Callable[[Any, Any, Any], None]) -> None:
        self.add = self._count = count
        self._running: Any = None
        self.reading: Any = None
        self.unread = 0

    def start_reading(self) -> Any:
        if self._new_running is not None:
            self.reading = self._running = self._new_running(self.state)
        elif self._is_keeping:
            self._running = RunningState(self.state)
            self.reading = self._running.state
        else:
            self.reading = self._earlier
            return self.reading
        self.add = self._add_and_follow
        return self.reading

    def _add_and_follow(self, label: Any, prediction: Any, weight: Any) -> None:
        count, running = self._count, self._running
        count(label, prediction, weight)
        self.unread += 1
        if self.unread > MAX_UNREAD or not running.follow(label, prediction, weight, 1.0):
            self._count_with(self._count)

    def _start(self, state: Any) -> None:
        self._count_with(state.update)
        self._earlier = state
        self._is_keeping = False
        self._kept: dict[Event, int] = {}
        self._twins: Counter[Event] = Counter()
        self._adopted: Counter[Event] = Counter()
        self._built: Any = None
        self._takes_dicts = state.inputs[1].type == "row"
        self._has_bins = "max_bins" in state.settings

    def _start_keeping(self) -> None:
        self._count_with(self._keep)
        self._is_keeping = True
        self._checker = self._earlier.empty()
        self._in_earlier = self._left_of_turn = self._earlier.count
        self._review_at, self._removed = FIRST_REVIEW, 0

    def _keep(self, label: Any, prediction: Any, weight: Any) -> None:
        frozen = tuple(prediction.items()) if self._takes_dicts else prediction
        event, kept = (label, frozen, weight), self._kept
        copies = kept.get(event, 0)
        if not copies and self._checker.as_row(label, prediction, weight) is None:
            self._checker.update(label, prediction, weight)  # refuses it now, not at a reading
        kept[event] = copies + 1
        self._built = None
        if len(kept) > self._review_at:
            self._review()

    def _review(self) -> None:
        """Events that pile up with hardly a removal are no window, and must not fill the memory."""
        if self._removed < len(self._kept) // 10:
            self._start(self.state)
        else:
            self._review_at, self._removed = 2 * len(self._kept), 0

    def remove(self, label: Any, prediction: Any, weight: Any) -> None:
        if not self._is_keeping:
            self._start_keeping()
        frozen = tuple(prediction.items()) if self._takes_dicts else prediction
        event, kept = (label, frozen, weight), self._kept
        copies = kept.pop(event, 0)
        if copies > 1:
            kept[event] = copies - 1
        elif not copies:
            self._remove_earlier(event)
        self._built = None
        self._removed += 1
        if self._in_earlier:
            self._follow_turn(event if copies else None)
        if self._running is not None and not self._running.follow(label, prediction, weight, -1.0):
            self._count_with(self._count)

    def _remove_earlier(self, event: Event) -> None:
        try:
            self._revert(event)
        except InputError:
            # It may have been adopted under the score of a neighbour in its bin.
            alike = [e for e in +self._adopted if e[::2] == event[::2] and e in self._kept]
            if not alike:
                raise
            nearest = min(alike, key=lambda other: _distance(other[1], event[1]))
            self._adopted[nearest] -= 1
            self._kept[nearest] -= 1
            if not self._kept[nearest]:
                del self._kept[nearest]

    def _revert(self, event: Event) -> None:
        label, prediction, weight = event
        self._earlier.revert(label, dict(prediction) if self._takes_dicts else prediction, weight)
        self._in_earlier -= 1
        if not self._in_earlier:
            self._earlier = self._earlier.empty()

    def _follow_turn(self, taken: Event | None) -> None:
        """A wide bin cannot tell its events apart, so `remove` takes a kept event if it can.

        With tied scores that leaves a twin behind. Each turn ends by moving those among the kept.
        """
        if taken is not None and self._has_bins:
            self._twins[taken] += 1
        self._left_of_turn -= 1
        if self._left_of_turn > 0:
            return
        for event, copies in self._twins.items():
            with suppress(InputError):
                for _ in range(copies if event in self._kept else 0):
                    self._revert(event)
                    self._kept[event] += 1
                    self._adopted[event] += 1
        self._twins.clear()
        self._left_of_turn = self._in_earlier + sum(self._kept.values())

    def merge(self, state: Any) -> None:
        self._earlier.merge(state)
        self._count_with(self._count)
        self._in_earlier, self._built = self._earlier.count, None

    @property
    def state(self) -> Any:
        if not self._is_keeping:
            return self._earlier
        if self._built is None:
            self._built = self._build()
        return self._built

    def _build(self) -> Any:
        state = self._earlier.copy()
        if self._kept:
            events = chain.from_iterable(map(repeat, self._kept, self._kept.values()))
            labels, predictions, weights = map(list, zip(*events, strict=True))
            if self._takes_dicts:
                predictions = list(map(dict, predictions))
            is_weighted = weights.count(1.0) < len(weights)
            state.update_many(labels, predictions, weights if is_weighted else None)
        return state


def _distance(one: Any, other: Any) -> float:
    if type(one) is not tuple:
        return abs(one - other)
    scores = dict(other)
    return sum(abs(score - scores.get(label, 0.0)) for label, score in one)
