"""`Wrapper`: an accumulator that is made from a template, and takes the template's events."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from itertools import chain, repeat
from types import NoneType
from typing import Any, ClassVar

import numpy as np

from ..core.accumulator import Accumulator, no_row
from ..core.batch import Batch
from ..core.columns import as_floats, check_lengths
from ..core.errors import StreamMetricsError
from ..core.inputs import KEY, TIME, Input, as_arguments
from ..core.row_buffer import RowBuffer
from ..formulas.intervals import Spread
from .grouping import runs
from .slice_keys import PLAIN_KEYS, coded_keys, keys_at, numbered_keys, one_key
from .stored import event_times, one_row
from .times import MISSING, SECOND, as_datetime, instant

ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "<required>"})()
_NO_KEY = frozenset((type(ABSENT),))
TIME_FIELD = 1  # of a buffered row: a key, a time, and then the leaf's own row
MAX_BUFFERED = 65_536  # rows; a batch costs a call for each part, so it must be long
MAX_BUFFERED_TIME = 2.0**32  # rows have seconds, which float64 holds to the microsecond up to this


class Wrapper(Accumulator):
    """What `Sliced`, `Windowed`, `Decayed` and `Rolling` share: views, and buffered events.

    `_total` is a state like the template that checks the events. In a nest of wrappers only the
    outermost buffers them, and the others get batches.
    """

    MAX_SHORT_BATCH: ClassVar[int] = 256  # up to this length, a batch is buffered as single events
    table: ClassVar[str | None] = None  # the table of a report that `table_rows` fills
    n_siblings = 1  # what `share_bins` was last told

    def __init__(self, template: Accumulator, *own: Input) -> None:
        if not isinstance(template, Accumulator):
            raise StreamMetricsError(
                f"The template is {template!r}; it must be an accumulator, like BinaryMetrics()."
            )
        leaf = template.leaf()
        super().__init__(missing=leaf.settings.get("missing", "error"))
        self._template: Any = template.empty()  # never changed in place
        self._is_nested = leaf is not template
        # A wrapper is far quicker to copy than to build.
        self._total: Any = self._template.copy() if self._is_nested else template.empty()
        self.inputs = (*template.inputs, *own)
        self.FIGURES = template.FIGURES  # type: ignore[misc]
        self.is_retunable, self.has_windows = template.is_retunable, template.has_windows
        self._row_inputs = (KEY, TIME, *leaf.inputs)
        self._buffer = RowBuffer(len(self._row_inputs) + 1)
        self._max_buffered, self._lowest_budget = MAX_BUFFERED, math.inf
        # A template before and after each budget. Copies, such as windows, share these.
        self._budgeted: dict[int, tuple[Any, Any]] = {}
        self._takes_key, self._takes_time = KEY in self.inputs, TIME in self.inputs
        self._guards: tuple[Any, ...] = no_row, (), 0.0, [], 0  # the first event sets them

    @property
    def recency(self) -> str | None:
        """The name of any wrapper in this nest that decides which events are recent."""
        return self._template.recency if self._is_nested else None

    def _refuse_recency(self, template: Any) -> None:
        is_nested = isinstance(template, Accumulator) and template.leaf() is not template
        if is_nested and (inner := template.recency):
            raise StreamMetricsError(
                f"A {inner} inside a {type(self).__name__} has no meaning, "
                "since each decides which events are recent. Update the two side by side."
            )

    # Views

    @abstractmethod
    def _described(self) -> Any:
        """A state like the template, of the events that `figures` describes. Only to be read."""

    def leaf(self) -> Accumulator:
        self._flush_deferred()
        return self._total.leaf()

    def overall(self) -> Accumulator:
        return self._described().overall()

    def slices(self) -> dict[Hashable, Any]:
        with self._lock:
            return self._described().slices()

    @property
    def incomplete(self) -> frozenset[Hashable]:
        with self._lock:
            return self._described().incomplete

    def slice_array(self) -> Any:
        with self._lock:
            return self._described().slice_array()

    def match_versions(self) -> list[Any]:
        with self._lock:
            return self._described().match_versions()

    def where(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Accumulator:
        with self._lock:
            return self._described().where(values, **more)

    def rollup(self, *columns: str | int) -> Accumulator:
        with self._lock:
            return self._described().rollup(*columns)

    @property
    def slice_fields(self) -> tuple[str, ...]:
        return self._template.slice_fields

    @property
    def version_field(self) -> str | None:
        return self._template.version_field

    @property
    def total_weight(self) -> float:
        return self.overall().total_weight

    @property
    def score_columns(self) -> int:
        return self._total.score_columns

    @property
    def label_space(self) -> list[Hashable]:
        self._flush_deferred()
        return self._total.label_space

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        with self._lock:
            self._total.admit_labels(labels)

    def figures(self, names: Iterable[str] | None = None) -> dict[str, float]:
        with self._lock:
            return self._described().figures(names)

    def spreads(self) -> dict[str, Spread]:
        with self._lock:
            return self._described().spreads()

    @property
    def room(self) -> float:
        return self._total.room

    # What a wrapper asks of the wrappers that are its parts

    def share_bins(self, n_siblings: int) -> None:
        """Take only a share of the bin budget, as one of this many parts."""

    def compact(self, n_siblings: int, is_passed: bool) -> None:
        """Few events are expected from now on, so memory matters more than speed.

        `is_passed` says that a feed has moved on, and not a merge, whose result is soon read.
        """

    # Single events and short batches

    def update(
        self,
        first: Any = ABSENT,
        second: Any = ABSENT,
        /,
        *rest: Any,
        key: Any = ABSENT,
        time: Any = ABSENT,
        **options: Any,
    ) -> None:
        """Count one event: the template's arguments, with any `key=` and `time=`."""
        as_row, plain_keys, max_time, values, capacity = self._guards
        if rest or options or second is ABSENT:
            row = as_row(*positional(first, second, rest), **options)
        else:  # a call without stars is quicker
            row = as_row(first, second)
        if type(key) not in plain_keys:
            key = self._read_key(key)
        if (type(time) is float or type(time) is int) and time > 0 and time < max_time:
            seconds = time
        elif time is ABSENT and not self._takes_time:
            seconds = 0.0
        elif abs(seconds := self._read_time(time) / SECOND) >= MAX_BUFFERED_TIME:  # or missing
            row = None
        if row is None:
            return self._update_unbuffered(positional(first, second, rest), options, key, time)
        values += (key, seconds) + row  # noqa: RUF005 - unpacking is slower
        if len(values) >= capacity:
            self.flush()

    def _read_key(self, key: Any) -> Hashable:
        if self._takes_key == (key is ABSENT):
            raise self._wrong_call(KEY)
        by = self.slice_fields
        is_plain = type(key) is tuple and len(key) > 1 and PLAIN_KEYS.issuperset(map(type, key))
        if key is ABSENT or (is_plain and len(by) in (0, len(key))):
            return key
        return one_key(key, by or None)

    def _read_time(self, time: Any) -> int:
        if self._takes_time == (time is ABSENT):
            raise self._wrong_call(TIME)
        return instant(time, "time", self._missing)

    def _wrong_call(self, each: Input) -> TypeError:
        if each in self.inputs:
            return TypeError(f"{type(self).__name__} needs {each.name}= with every event.")
        if each == KEY:
            return TypeError("key= needs slices: wrap the template in Sliced.")
        return TypeError("time= needs windows: wrap the state in Windowed.")

    def _update_unbuffered(
        self, event: tuple[Any, ...], options: dict[str, Any], key: Hashable, time: Any
    ) -> None:
        options = {name: one_row(value) for name, value in options.items()}
        if self._takes_key:
            options["key"] = key
        if self._takes_time:
            moment = self._read_time(time)
            options["time"] = None if moment == MISSING else as_datetime(moment)
        self._update_alone(*map(one_row, event), **options)

    def update_many(self, *columns: Any, **options: Any) -> None:
        """Count a batch, whole or not at all: the template's columns, with any keys and times."""
        if (rows := self._as_rows(columns, options)) is None:
            super().update_many(*columns, **options)
        else:
            self._buffer.append(rows)

    def _as_rows(self, columns: tuple[Any, ...], options: dict[str, Any]) -> list[Any] | None:
        """A short batch as rows end to end, if all of them can be buffered and they fit."""
        if not columns or len(options) != self._takes_key + self._takes_time:
            return None
        if ("key" in options, "time" in options) != (self._takes_key, self._takes_time):
            return None
        lists = []
        for column in columns:
            is_array = type(column) is np.ndarray and column.ndim and column.dtype.kind in "biuf"
            if not (is_array or type(column) is list) or len(column) != len(columns[0]):
                return None
            if not 0 < len(column) <= self.MAX_SHORT_BATCH:
                return None
            if not is_array and NoneType in map(type, column):
                return None  # it is a missing value here, but in a row it leaves an input out
            lists.append(column.tolist() if is_array else column)
        as_row, _, _, values, capacity = self._guards
        rows, size = list(map(as_row, *lists)), len(lists[0])
        if None in rows or len(values) + size * self._buffer.width > capacity:
            return None
        keys: Iterable[Any] = repeat(ABSENT, size)
        times: Iterable[Any] = repeat(ABSENT, size)
        if self._takes_key:
            codes, names = coded_keys(options["key"], size, self.slice_fields or None)
            keys = keys_at(names, codes)
        if self._takes_time:
            micros = event_times(options["time"], size, self._missing)
            times = (micros / SECOND).tolist()
            check_lengths(y_true=rows, time=times)
            if not -MAX_BUFFERED_TIME < min(times) <= max(times) < MAX_BUFFERED_TIME:
                return None
        return list(chain.from_iterable(zip(keys, times, *zip(*rows, strict=True), strict=True)))

    def _flush(self) -> None:
        if not self._buffer.values:
            return
        for given in as_arguments(self._row_inputs, self._drain()):
            keys, times = given.pop("key"), given.pop("time")
            if self._takes_key:
                given["key"] = numbered_keys(keys)
            if self._takes_time:
                given["time"] = np.rint(as_floats(times) * SECOND).astype(np.int64).view("M8[us]")
            self._add_buffered(given)

    def _drain(self) -> list[list[Any]]:
        return self._buffer.drain()

    def _add_buffered(self, given: dict[str, Any]) -> None:
        self.add(self.check(**given))

    # Batches

    @abstractmethod
    def _add(self, batch: Batch) -> None: ...

    def add(self, batch: Batch) -> None:
        with self._lock:
            self.flush()
            self._add(batch)
            self._update_guards()

    def _update_guards(self) -> None:
        """Decide which single events may be buffered from now on.

        All that `update` needs is in one tuple, since each attribute would cost it time.
        """
        rows = int(min(self.room, self._max_buffered))
        as_row = self.leaf().as_row if rows > 0 else no_row
        key_types = PLAIN_KEYS if self._takes_key else _NO_KEY
        plain_keys = key_types if len(self.slice_fields) < 2 else ()
        max_time = MAX_BUFFERED_TIME if self._takes_time else 0.0
        self._guards = as_row, plain_keys, max_time, self._buffer.values, rows * self._buffer.width

    def update_counts(self, *columns: Any, **options: Any) -> None:
        """Count pre-aggregated rows, as the template does, with any keys and times."""
        with self._lock:
            self.add(self.check_counts(*columns, **options))

    def _add_weighted(self, state: Any, batch: Batch) -> None:
        """Pre-aggregated rows take no weights, so those of one weight are counted and scaled."""
        if batch.trials is None or batch.weights is None:
            return state.add(batch)
        weights, codes = np.unique(batch.weights, return_inverse=True)
        for code, rows in runs(codes):
            part = self._template.empty()
            part.add(batch.take(rows)._replace(weights=None))
            part.scale(weights[code])
            state.add_state(part)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            self._template = self._template.empty()
            self._template.limit_bins(max_bins)
            self._total.limit_bins(max_bins)

    def budget_bins(self, bins: int) -> None:
        with self._lock:
            if bins >= self._lowest_budget:
                return
            source, budgeted = self._budgeted.get(bins, (None, None))
            if source is not self._template:
                (budgeted := self._template.empty()).budget_bins(bins)
                self._budgeted[bins] = self._template, budgeted
            self._template, self._lowest_budget = budgeted, bins
            self._total.budget_bins(bins)


def positional(first: Any, second: Any, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """The positional arguments of a call that names its first two for speed."""
    return (first, second, *rest) if second is not ABSENT else (first,) * (first is not ABSENT)
