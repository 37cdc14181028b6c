"""What a reporter has yet to send: events as they were recorded, and the state that they enter."""

from __future__ import annotations

import logging
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from streammetrics.core.errors import StreamMetricsError
from streammetrics.core.inputs import KEY, TIME, WEIGHT, as_arguments
from streammetrics.core.locks import new_lock
from streammetrics.core.row_buffer import RowBuffer
from streammetrics.io.columns import keys, values
from streammetrics.io.sending import link
from streammetrics.streams.slice_keys import one_key

log = logging.getLogger("streammetrics")

_WINDOW_BYTES = 4096  # that a window takes beside its counts


class Backlog:
    """Anyone may append rows to `buffer`, which is atomic. All else holds `lock`.

    A row has a key, a time, the plain state's inputs and a weight. It is checked here, off
    the serving path.
    """

    def __init__(self, template: Any, max_bytes: int) -> None:
        self._inputs = (KEY, TIME, *template.leaf().inputs)
        self.buffer = RowBuffer(len(self._inputs) + 1)
        self.lock = new_lock()
        self.unwindowed = self.rejected = 0
        self.is_stuck = False  # the monitor is out of reach, so only `max_bytes` bounds the state
        self._rejecting = threading.Lock()  # apart from `lock`, as the serving path may take it
        self._state, self._max_bytes = template.empty(), max_bytes
        self.by = template.slice_fields

    @property
    def size(self) -> int:
        with self.lock:
            return len(self.buffer) + self._state.count + self._state.skipped

    def reject(self, error: Exception, events: int = 1) -> None:
        """Logs less and less often, so that a fault in every event does not flood the log."""
        with self._rejecting:
            before = self.rejected
            self.rejected = after = before + events
        if after.bit_length() > before.bit_length():
            log.warning("The reporter has rejected %s events. The latest: %s", after, error)

    def count(self) -> None:
        """Move the buffered events into the state."""
        with self.lock:
            if not self.buffer.values:
                return
            columns, counted = self.buffer.drain(), 0
            try:
                for given in as_arguments(self._inputs, columns):
                    size = len(given[TIME.name])
                    self._count_together(given)
                    counted += size
            except Exception:  # that batch was not counted, and one bad event must not cost others
                for row in zip(*(column[counted:] for column in columns), strict=True):
                    self._count_one(row)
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

    def _count_together(self, given: dict[str, Any]) -> None:
        column = given.pop(KEY.name)
        if self.by or column.count(None) < len(column):
            texts = {key: self._as_text(key) for key in set(column)}
            given[KEY.name] = np.fromiter(map(texts.__getitem__, column), object, len(column))
        self._state.update_many(**given)

    def _count_one(self, row: tuple[Any, ...]) -> None:
        given = dict(zip((*(each.name for each in self._inputs), WEIGHT), row, strict=True))
        try:
            if (key := given.pop(KEY.name)) is not None or self.by:
                given[KEY.name] = self._as_text(key)
            if given[WEIGHT] is None:
                del given[WEIGHT]
            self._state.update(**given)
        except Exception as error:
            self.reject(error)

    def _as_text(self, key: Any) -> Hashable:
        """As the monitor spells the keys of posted events, so that both land in one slice."""
        if not self.by:
            raise TypeError("key= needs slices: give the reporter `by`.")
        key = one_key(key, self.by)
        return tuple(map(_format_key, key)) if isinstance(key, tuple) else _format_key(key)

    def _drop_old_windows(self) -> None:
        """Their events stay in the state's total, whose size is bounded."""
        windows = self._state.split()[1]
        surplus = sum(map(_bytes_of, windows.values())) - self._max_bytes
        for start, window in [*windows.items()][:-1]:
            if surplus <= 0:
                break
            self._state.remove_panes([start])
            surplus -= _bytes_of(window)
            self.unwindowed += window.count + window.skipped


def _bytes_of(window: Any) -> int:
    return window.nbytes + _WINDOW_BYTES


def _format_key(part: Hashable) -> str | None:
    return None if (text := values.spelling(part)) in keys.ABSENT else text
