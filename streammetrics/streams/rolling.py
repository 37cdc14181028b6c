"""`Rolling`: exactly the last N events."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.checks import as_weight, as_weights
from ..core.columns import check_lengths
from ..core.errors import MergeError, Setting, StreamMetricsError
from ..core.inputs import WEIGHT, positional_names
from ..core.report import Report
from .slice_keys import is_one_value
from .stored import Columns, as_given, packed, store_column, unpacked
from .wrapper import Wrapper

MAX_SIZE = 2**31
MAX_CHECKED = 1024  # events in the state that checks, which needs only their labels


def _length(part: Columns) -> int:
    return len(next(iter(part.values())))


def _layout(part: Columns) -> list[Any]:
    return [(name, column.dtype, column.shape[1:]) for name, column in part.items()]


class Rolling(Wrapper):
    """The template's metrics for the last `size` events, in the order that they were added.

    It keeps those events and counts them afresh when read, so nothing drifts, and no resolution is
    lost to scores that have left. A skipped event takes its place among them. Two streams have no
    common order, so rolling states do not merge.

    >>> from streammetrics import BinaryMetrics
    >>> recent = Rolling(BinaryMetrics(), size=2)
    >>> recent.update_many([1, 0], [0.2, 0.3])
    >>> recent.update(1, 0.9)
    >>> recent.current().accuracy()
    1.0
    """

    def __init__(self, template: Accumulator, size: int = 10_000) -> None:
        self._refuse_recency(template)
        super().__init__(template)
        if (
            isinstance(size, bool)
            or not isinstance(size, int | np.integer)
            or not 0 < size <= MAX_SIZE
        ):
            raise StreamMetricsError(
                Setting("size") + f" is {size!r}, not a count from 1 to {MAX_SIZE:,}."
            )
        self._size = int(size)
        self._parts: deque[Columns] = deque()
        self._held = 0
        self._max_buffered = 2 * self._size + 1024  # so that most are dropped unread
        needed = max(self._size, 2 * MAX_CHECKED)
        if needed > template.leaf().settings.get("max_events", needed):
            raise StreamMetricsError(
                f"A size of {size:,} needs " + Setting("max_events") + f" of at least {needed:,}."
            )

    @property
    def settings(self) -> dict[str, Any]:
        return {"template": self._template, "size": self._size}

    @property
    def recency(self) -> str:
        return type(self).__name__

    @property
    def count(self) -> int:
        with self._lock:
            self._flush_deferred()
            return min(self._held + len(self._buffer), self._size) - self.skipped

    @property
    def skipped(self) -> int:
        return self.current().skipped if self.leaf().settings.get("missing") != "error" else 0

    @property
    def room(self) -> float:
        return math.inf

    @property
    def nbytes(self) -> int:
        with self._lock:
            self.flush()
            return sum(column.nbytes for part in self._parts for column in part.values())

    def _drain(self) -> list[list[Any]]:
        return [column[-self._size :] for column in super()._drain()]

    def _add_buffered(self, given: dict[str, Any]) -> None:
        """They need no check, since they bring no new label."""
        size = next(len(values) for values in given.values() if values is not None)
        self._append(self._store(given, size))

    def check(self, *columns: Any, **options: Any) -> Batch:
        batch = self._total.check(*columns, **options)
        given = dict(zip(positional_names(self.inputs), columns, strict=False)) | options
        return self._with_columns(batch, given | {WEIGHT: None})

    def check_counts(self, *columns: Any, **options: Any) -> Batch:
        batch = self._total.check_counts(*columns, **options)
        given: dict[str, Any] = {"positives": batch.columns[0], "y_score": batch.columns[1]}
        if "key" in options:
            is_one_row = is_one_value(columns[0] if columns else options["positives"])
            given["key"] = [options["key"]] if is_one_row else options["key"]
        return self._with_columns(batch, given)

    def _store(self, given: dict[str, Any], size: int) -> Columns:
        return {
            name: store_column(values, name, size, self._template)
            for name, values in given.items()
            if values is not None or name == "key"
        }

    def _with_columns(self, batch: Batch, given: dict[str, Any]) -> Batch:
        """The checked batch with the columns as they were given, and its first row as context."""
        stored = self._store(given, batch.size)
        context = (tuple(stored), batch.take(slice(0, 1)))
        return Batch(tuple(stored.values()), batch.weights, batch.skipped, batch.trials, context)

    def _add(self, batch: Batch) -> None:
        names, first_row = batch.context
        last = batch.take(slice(-self._size, None)) if batch.trials is None else self._trials(batch)
        part = {name: column.copy() for name, column in zip(names, last.columns, strict=True)}
        if last.weights is not None:
            part[WEIGHT] = last.weights.astype(np.float64)
        self._append(part)
        self._total.add(first_row)  # so that it learns the labels
        if self._total.count > MAX_CHECKED:
            self._keep_labels_of(self._total)

    def _keep_labels_of(self, state: Any) -> None:
        total = self._template.empty()
        total.admit_labels(state.label_space)
        self._total = total

    def _trials(self, batch: Batch) -> Batch:
        """The last events of pre-aggregated rows. Each row's positives are spread evenly in it."""
        trials: Any = batch.trials
        trials = trials if batch.skipped is None else np.where(batch.skipped, 1.0, trials)
        ends = trials.cumsum()
        total = ends[-1] if len(ends) else 0.0
        events = np.arange(max(total - self._size, 0.0), total)
        rows = ends.searchsorted(events, "right")
        last, to_come = batch.take(rows), ends[rows] - events
        rate = last.columns[0] / trials[rows]
        hits = np.rint(to_come * rate) - np.rint((to_come - 1.0) * rate)
        if last.skipped is not None:
            hits[last.skipped] = np.nan
        return last._replace(columns=(hits, *last.columns[1:]))

    def _append(self, part: Columns) -> None:
        parts = self._parts
        if not _length(part):
            return
        self._held += _length(part)
        # Joining parts of like size leaves few to read, and copies each event only a few times.
        while parts and _length(parts[-1]) <= _length(part) and _layout(parts[-1]) == _layout(part):
            part = {name: np.concatenate((old, part[name])) for name, old in parts.pop().items()}
        parts.append(part)
        while self._held > self._size:
            oldest = parts.popleft()
            leaving = min(self._held - self._size, _length(oldest))
            self._held -= leaving
            if leaving < _length(oldest):
                parts.appendleft({name: column[leaving:] for name, column in oldest.items()})

    def current(self) -> Any:
        """A state like the template that holds the last `size` events. It is yours to keep."""
        with self._lock:
            self.flush()
            return self._count_parts()

    def _count_parts(self) -> Any:
        state: Any = self._template.empty()
        for part in map(as_given, self._parts):
            if "positives" not in part:
                state.update_many(**part)
                continue
            weights = part.pop(WEIGHT, None)
            batch = state.check_counts(**part, trials=np.ones(len(part["positives"])))
            self._add_weighted(state, batch._replace(weights=as_weights(weights)))
        return state

    def with_threshold(self, threshold: float) -> Self:
        """A copy at another threshold, which is exact since the events are kept."""
        twin = type(self)(self._template.with_threshold(threshold), self._size)
        with self._lock:
            twin._merge(self)
        return twin

    def _described(self) -> Any:
        return self.current()

    def recent(self, length: Any) -> Any:
        return self.current()

    def event_counts(self) -> dict[str, Any]:
        return {}

    def report(self) -> Report:
        """The report of `current`."""
        report: Report = self.current().report()
        report.title += f", last {self._size:,} events"
        return report

    def scale(self, factor: float) -> None:
        factor = as_weight(factor)
        with self._lock:
            self.flush()
            for part in self._parts:
                part[WEIGHT] = part.get(WEIGHT, np.ones(_length(part))) * factor

    def check_merge(self, other: Any) -> None:
        raise MergeError(
            "Rolling states do not merge, since two streams have no common last events. "
            "Merge their current() states, or use Windowed or Decayed."
        )

    def _merge(self, other: Self) -> None:
        if self._held or self._buffer.values:  # a copy is a merge into nothing, which has a meaning
            self.check_merge(other)
        other.flush()
        self._refill(list(map(dict, other._parts)))

    def _refill(self, parts: list[Columns]) -> None:
        for part in parts:
            check_lengths(**part)
            self._append(part)
        self._keep_labels_of(self.current())
        self._update_guards()

    def _dump(self) -> dict[str, Any]:
        self.flush()
        return {"parts": [{name: packed(c) for name, c in part.items()} for part in self._parts]}

    def _restore(self, fields: dict[str, Any]) -> None:
        self._refill([{name: unpacked(c) for name, c in part.items()} for part in fields["parts"]])
