"""What a reporter has yet to send: events as they were recorded, and the state that they enter."""

from __future__ import annotations

import logging
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.columns import keys, values
from streammetrics.io.sending import link
from streammetrics.streams.slice_keys import one_key

log = logging.getLogger("streammetrics")

FIELDS = 5  # of a waiting event: label, score, weight, key, time
_WINDOW_BYTES = 4096  # that a window takes beside its counts


class Backlog:
    """Anyone may extend `waiting` by whole events, which is atomic. All else holds `lock`."""

    def __init__(self, template: Any, max_bytes: int) -> None:
        self.waiting: list[Any] = []
        self.lock = threading.RLock()
        self.unwindowed = self.rejected = 0
        self.is_stuck = False  # the monitor is out of reach, so only `max_bytes` bounds the state
        self._rejecting = threading.Lock()  # apart from `lock`, as the serving path may take it
        self._state, self._max_bytes = template.empty(), max_bytes
        self.by = template.slice_fields
        self._takes_unlabelled = template.inputs[0].optional

    @property
    def size(self) -> int:
        with self.lock:
            return len(self.waiting) // FIELDS + self._state.count + self._state.skipped

    def reject(self, error: Exception, events: int = 1) -> None:
        """Logs less and less often, so that a fault in every event does not flood the log."""
        with self._rejecting:
            before = self.rejected
            self.rejected = after = before + events
        if after.bit_length() > before.bit_length():
            log.warning("The reporter has rejected %s events. The latest: %s", after, error)

    def count(self) -> None:
        """Move the waiting events into the state."""
        with self.lock:
            if not (end := len(self.waiting)):
                return
            columns = [self.waiting[field:end:FIELDS] for field in range(FIELDS)]
            del self.waiting[:end]
            try:
                self._count_together(*columns)
            except Exception:  # nothing was counted, and one bad event must not cost the others
                for event in zip(*columns, strict=True):
                    self._count_one(*event)
            if self.is_stuck:
                self._drop_old_windows()

    def take(self) -> tuple[int, list[bytes]]:
        """How many events there were, and their messages. The backlog is then empty."""
        with self.lock:
            self.count()
            state, self._state = self._state, self._state.empty()
            events = state.count + state.skipped
            try:
                return events, list(link.messages(state))
            except StreamMetricsError as error:  # a class label that the byte format cannot hold
                self.reject(error, events)
                return 0, []

    def _count_together(self, *columns: list[Any]) -> None:
        labels, scores, weights, given_keys, times = columns
        options: dict[str, Any] = {"time": times}
        if weights.count(1.0) < len(weights):
            options["sample_weight"] = weights
        if self.by or given_keys.count(None) < len(given_keys):
            spelt = {key: self._as_text(key) for key in set(given_keys)}
            options["key"] = np.fromiter(map(spelt.__getitem__, given_keys), object, len(labels))
        if not (self._takes_unlabelled and None in labels):
            self._state.update_many(labels, scores, **options)
        elif labels.count(None) == len(labels):
            self._state.update_many(None, scores, **options)
        else:
            raise ValueError("a batch is either labelled or not")

    def _count_one(self, label: Any, score: Any, weight: Any, key: Any, time: Any) -> None:
        try:
            options = {} if key is None and not self.by else {"key": self._as_text(key)}
            if weight is not None and weight != 1.0:
                options["sample_weight"] = weight
            self._state.update(label, score, time=time, **options)
        except Exception as error:
            self.reject(error)

    def _as_text(self, key: Any) -> Hashable:
        """As the monitor spells the keys of posted events, so that both land in one slice."""
        if not self.by:
            raise TypeError("key= needs slices: give the reporter `by`.")
        key = one_key(key, self.by)
        return tuple(map(_spelt, key)) if isinstance(key, tuple) else _spelt(key)

    def _drop_old_windows(self) -> None:
        """Their events stay in the state's total, whose size is bounded."""
        panes = self._state._panes
        surplus = sum(map(_bytes_of, panes.values())) - self._max_bytes
        for pane in sorted(panes)[:-1]:
            if surplus <= 0:
                break
            dropped = panes.pop(pane)
            surplus -= _bytes_of(dropped)
            self.unwindowed += dropped.count + dropped.skipped


def _bytes_of(window: Any) -> int:
    return getattr(window, "nbytes", 0) + _WINDOW_BYTES


def _spelt(part: Hashable) -> str | None:
    return None if (text := values.spelling(part)) in keys._ABSENT else text
