"""`Rolling`: exactly the last N events."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.checks import as_weight, as_weights
from ..core.columns import check_lengths
from ..core.errors import MergeError, StreamMetricsError
from .recent import Recent
from .slice_keys import is_one_value
from .stored import Columns, as_given, as_stored, one_row, packed, unpacked
from .wrapper import checked_counts, retuned

MAX_SIZE = 2**31
_UNCHANGING = frozenset((bool, int, float, str, type(None), np.float64, np.float32, np.int64))


def _length(part: Columns) -> int:
    return len(next(iter(part.values())))


def _layout(part: Columns) -> list[Any]:
    return [(name, column.dtype, column.shape[1:]) for name, column in part.items()]


class Rolling(Recent):
    """The template's figures for the last `size` events, in the order that they were added.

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
        super().__init__(template)
        if (
            isinstance(size, bool)
            or not isinstance(size, int | np.integer)
            or not 0 < size <= MAX_SIZE
        ):
            raise StreamMetricsError(f"size is {size!r}, not a count from 1 to {MAX_SIZE:,}.")
        self._size = int(size)
        self._parts: deque[Columns] = deque()
        self._held = 0
        self._has_rows = "labels" in self._inner_settings
        # Appending is atomic, so `update` needs no lock. Only the lock's holder removes.
        self._singles: list[tuple[Any, ...]] = []
        self._most_singles = 2 * self._size + 1024
        self._checker: Any = self._template.empty()  # refuses what the template would, at once
        self._keeps_events = "max_events" in self._inner_settings
        if self._keeps_events and 6 * self._size + 4096 > self._inner_settings["max_events"]:
            raise StreamMetricsError(
                f"A size of {size:,} needs max_events of at least {6 * self._size + 4096:,}."
            )

    @property
    def settings(self) -> dict[str, Any]:
        return {"template": self._template, "size": self._size}

    @property
    def count(self) -> int:
        with self._lock:
            return min(self._held + len(self._singles), self._size) - self.skipped

    @property
    def skipped(self) -> int:
        return self.current().skipped if self._inner_settings.get("missing") != "error" else 0

    def update(self, *event: Any, **options: Any) -> None:
        """Count one event, with the template's own arguments."""
        self._checker.update(*event, **options)
        for value in event:
            if type(value) not in _UNCHANGING:
                event = tuple(map(one_row, event, self._arguments))
                break
        if options:  # marked by an Ellipsis, which no event holds
            event = (*event, *map(one_row, options.values(), options), tuple(options), ...)
        singles = self._singles
        singles.append(event)
        if len(singles) > self._most_singles:
            with self._lock:
                del singles[: max(len(singles) - self._size, 0)]
                if self._keeps_events:
                    self._flush()

    def _flush(self) -> None:
        """Turn the single events into columns. The caller holds the lock."""
        waiting = len(self._singles)
        events = self._singles[max(waiting - self._size, 0) : waiting]
        shape = _shape_and_types if self._has_rows else _shape
        for (width, options, *_), run in itertools.groupby(events, shape):
            positional = width - len(options) - 2 if options else width
            names = (*self._arguments[:positional], *options)
            part = {}
            for name, values in zip(names, zip(*run, strict=True), strict=False):
                if name == "sample_weight":
                    values = tuple(map(as_weight, values))
                part[name] = as_stored(list(values), name, len(values), self._inner_settings)
            self._append(part)
        del self._singles[:waiting]
        if self._keeps_events and self._checker.count > self._most_singles:
            self._checker = self._counted()

    def check(self, *columns: Any, **options: Any) -> Batch:
        batch = self._checker.check(*columns, **options)
        return self._stored(batch, dict(zip(self._arguments, columns, strict=False)) | options)

    def check_counts(self, *columns: Any, **options: Any) -> Batch:
        batch = checked_counts(self._checker, *columns, **options)
        given: dict[str, Any] = {"positives": batch.columns[0], "y_score": batch.columns[1]}
        if "key" in options:
            is_one_row = is_one_value(columns[0] if columns else options["positives"])
            given["key"] = [options["key"]] if is_one_row else options["key"]
        return self._stored(batch, given)

    def _stored(self, batch: Batch, given: dict[str, Any]) -> Batch:
        stored = {
            name: as_stored(values, name, batch.size, self._inner_settings)
            for name, values in given.items()
            if name == "key" or (values is not None and name != "sample_weight")
        }
        context = (tuple(stored), batch.take(slice(0, 0)))
        return Batch(tuple(stored.values()), batch.weights, batch.skipped, batch.trials, context)

    def add(self, batch: Batch) -> None:
        names, no_rows = batch.context
        last = batch.take(slice(-self._size, None)) if batch.trials is None else self._trials(batch)
        part = {name: column.copy() for name, column in zip(names, last.columns, strict=True)}
        if last.weights is not None:
            part["sample_weight"] = last.weights.astype(np.float64)
        with self._lock:
            self._checker.add(no_rows)  # so that it learns the labels
            self._flush()
            self._append(part)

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
            self._flush()
            return self._counted()

    def _counted(self) -> Any:
        state: Any = self._template.empty()
        for part in map(as_given, self._parts):
            if "positives" not in part:
                state.update_many(**part)
                continue
            weights = part.pop("sample_weight", None)
            batch = state.check_counts(**part, trials=np.ones(len(part["positives"])))
            self._add_weighted(state, batch._replace(weights=as_weights(weights)))
        return state

    def with_threshold(self, threshold: float) -> Self:
        """A copy at another threshold, which is exact since the events are kept."""
        twin = type(self)(retuned(self._template, threshold), self._size)
        with self._lock:
            twin._merge(self)
        return twin

    def _described(self) -> str:
        return f"last {self._size:,} events"

    def scale(self, factor: float) -> None:
        factor = as_weight(factor)
        with self._lock:
            self._flush()
            for part in self._parts:
                part["sample_weight"] = part.get("sample_weight", np.ones(_length(part))) * factor

    def check_merge(self, other: Any) -> None:
        raise MergeError(
            "Rolling states do not merge, since two streams have no common last events. "
            "Merge their current() states, or use Windowed or Decayed."
        )

    def _merge(self, other: Self) -> None:
        if self._held or self._singles:  # a copy is a merge into nothing, which has a meaning
            self.check_merge(other)
        other._flush()
        self._refill(list(map(dict, other._parts)))

    def _refill(self, parts: list[Columns]) -> None:
        for part in parts:
            check_lengths(**part)
            self._append(part)
        self._checker = self.current()

    def _dump(self) -> dict[str, Any]:
        self._flush()
        return {"parts": [{name: packed(c) for name, c in part.items()} for part in self._parts]}

    def _restore(self, fields: dict[str, Any]) -> None:
        self._refill([{name: unpacked(c) for name, c in part.items()} for part in fields["parts"]])


def _shape(event: tuple[Any, ...]) -> tuple[int, tuple[str, ...]]:
    """How many values a single event has, and which of them were passed by name."""
    return len(event), event[-2] if event[-1] is ... else ()


def _shape_and_types(event: tuple[Any, ...]) -> tuple[Any, ...]:
    """A column of class scores cannot hold both dicts and lists."""
    return *_shape(event), *map(type, event)
