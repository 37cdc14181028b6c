"""`Sliced`: one state for each key, beside the total."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.errors import MergeError, Setting, StreamMetricsError
from ..core.inputs import KEY
from ..core.report import Report
from ..core.state import BIN_LIMIT
from . import tables
from .kernel_array import new_array
from .matching import SliceArray, as_slice_array
from .partitioned import Partitioned
from .slice_index import Listing
from .slice_keys import Overflow, check_fields, field_rollups, key_name, one_key
from .slice_map import Conditions, Contents, SliceMap, Storage
from .versions import add_versions, split_versions

BYTES_TO_PACK = 1 << 27  # in all the windows; less is not worth the time that packing takes
SPARSE_BYTES_TO_PACK, SPARSE_BYTES_AN_EVENT = 1 << 22, 56  # with a bin for nearly every event


class Sliced(Partitioned):
    """The template's metrics for each key, such as a campaign or a (country, device) pair.

    Missing keys are the slice `None`. Past `max_slices`, the rarest keys share the slice
    `Sliced.OVERFLOW`, and the total stays right; `pinned` keys always get a slice, on top of that
    limit. `by` names the key's columns. Slices get fewer bins as they multiply, and more
    where their scores crowd. `slice_bins` fixes the number; with `strict_bins=False`, crowded
    slices still exceed it. Only the template's settings are used, not its events.
    `version` names the one of `by` that holds the model's version: reports and alerts then compare
    versions with each other.

    >>> from streammetrics import BinaryMetrics
    >>> s = Sliced(BinaryMetrics())
    >>> s.update_many([0, 1, 0], [0.1, 0.8, 0.6], key=["uk", "uk", "jp"])
    >>> s.update(1, 0.3, key="jp")
    >>> s["uk"].roc_auc(), s["jp"].roc_auc(), s.total().roc_auc()
    (1.0, 0.0, 0.75)
    """

    OVERFLOW: ClassVar[Overflow] = Overflow.KEY
    BIN_BUDGET, table = 1 << 20, "slices"

    def __init__(
        self,
        template: Accumulator,
        max_slices: int = 10_000,
        *,
        by: str | Sequence[str] | None = None,
        version: str | None = None,
        pinned: Iterable[Hashable] = (),
        slice_bins: int | None = None,
        strict_bins: bool = True,
    ) -> None:
        super().__init__(template, KEY, slice_bins, strict_bins)
        if not isinstance(max_slices, int | np.integer) or max_slices < 0:
            raise StreamMetricsError(
                Setting("max_slices") + f" is {max_slices!r}; it must be a whole number."
            )
        self._max_slices = int(max_slices)
        self._by = (by,) if isinstance(by, str) else tuple(by) if by else None
        if not all(isinstance(name, str) for name in self._by or ()):
            raise StreamMetricsError(
                Setting("by") + f" is {by!r}; it must be a column's name, or several."
            )
        if version is not None and version not in (self._by or ()):
            raise StreamMetricsError(
                Setting("version") + f" is {version!r}; it must be one of " + Setting("by") + "."
            )
        self._version = version
        pinned = [pinned] if isinstance(pinned, str) else pinned
        self._pinned = frozenset(one_key(key, self._by) for key in pinned)
        self._map = SliceMap(self._max_slices, self._pinned, len(self._by or ()))
        self._is_partial = self._was_left = self._is_packed_early = False
        self._parts = new_array(self._template)
        self._fit_budget()

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "template": self._template,
            "max_slices": self._max_slices,
            "by": self._by,
            "version": self._version,
            "pinned": tuple(sorted(self._pinned, key=repr)),
            "slice_bins": self._fixed_bins,
            "strict_bins": self._strict_bins,
        }

    def _route(self, batch: Batch, column: Any) -> None:
        if self._is_packed_early:  # the feed has come back, and may fill it yet
            self._parts, self._is_packed_early = self._parts.unpacked(), False
        self._map.add(self._storage(), batch, column)

    def _storage(self) -> Storage:
        return Storage(self._parts, self._new_part, self._fit_budget, self._can_merge)

    def _can_merge(self) -> bool:
        try:
            self._template.check_merge(self._template)
        except MergeError:
            return False
        return True

    def _new_part(self) -> Any:
        part = super()._new_part()
        if self.has_windows:
            part.start_from(self._total)
        return part

    def compact(self, n_siblings: int, is_passed: bool) -> None:
        with self._lock:
            nbytes = self._parts.nbytes
            if nbytes * n_siblings >= BYTES_TO_PACK:
                self._parts.compact()
            elif is_passed and not self._was_left and nbytes * n_siblings >= SPARSE_BYTES_TO_PACK:
                self._was_left = True
                self._is_packed_early = nbytes > SPARSE_BYTES_AN_EVENT * self._total.count
                if self._is_packed_early:
                    self._parts.compact()

    def _windows(self) -> list[Any]:
        """The total and then the state of each cell, if the template has windows."""
        self.flush()
        parts: Any = self._parts
        return [self._total, *parts.own_all().values()] if self.has_windows else []

    def advance(self, time: Any) -> None:
        """Move the watermark of every slice, if the template has one."""
        with self._lock:
            for state in self._windows():
                state.advance(time)

    def follow_clock(self) -> None:
        """Let only `advance` move the watermarks of the slices' windows, if they have any."""
        with self._lock:
            for state in self._windows():
                state.follow_clock()

    def pop_closed(self) -> dict[Hashable, Any]:
        """For a `Windowed` template: each key's windows that have closed since the last call."""
        with self._lock:
            if not self.has_windows:
                raise StreamMetricsError("These slices have no windows to close.")
            closed = [state.pop_closed() for state in self._windows()[1:]]
            return {key: closed[cell] for key, cell in self._cells().items() if closed[cell]}

    def recent(self, length: Any) -> Self:
        with self._lock:
            if not self.has_windows:
                return self.copy()
            total, *parts = (state.recent(length) for state in self._windows())
            twin = type(self)(**self.settings | {"template": total})
            twin._total, twin._map, twin._is_partial = total, self._map.copy(), self._is_partial
            twin._fit_budget(bins=self._part_bins)
            twin._fill_parts(parts)
            return twin

    def _fill_parts(self, parts: list[Any]) -> None:
        for part in parts:
            self._fit_part(part)
        self._parts.fill(dict(enumerate(parts)))

    def _cells(self) -> dict[Hashable, int]:
        index = self._map.index
        return index.cells | ({self.OVERFLOW: index.overflow_cell} if index.has_overflow else {})

    def _cell(self, key: Any) -> int | None:
        self.flush()
        index = self._map.index
        if key is self.OVERFLOW:
            return index.overflow_cell if index.has_overflow else None
        return index.cells.get(one_key(key, None if not isinstance(key, dict) else self._by))

    def __getitem__(self, key: Any) -> Any:
        """A snapshot of one slice."""
        with self._lock:
            if (cell := self._cell(key)) is None:
                raise KeyError(key)
            return self._parts.get(cell, self._total)

    def __contains__(self, key: Any) -> bool:
        with self._lock:
            return self._cell(key) is not None

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.keys())

    def __len__(self) -> int:
        with self._lock:
            self.flush()
            return len(self._map.index.cells) + self._map.index.has_overflow

    def __bool__(self) -> bool:
        return True

    def keys(self) -> list[Hashable]:
        """The keys, from the largest slice to the smallest. The overflow slice, if any, is last."""
        with self._lock:
            self.flush()
            counts, cell_of = self._parts.counts(), self._map.index.cells
            keys = sorted(cell_of, key=lambda key: (-counts[cell_of[key]], key_name(key)))
            return keys + [self.OVERFLOW] * self._map.index.has_overflow

    def items(self) -> list[tuple[Hashable, Any]]:
        """Each key with a snapshot of its slice, all as of one moment."""
        with self._lock:
            return list(self._snapshots(self.keys()))

    def slices(self) -> dict[Hashable, Any]:
        return dict(self.items())

    def slice_array(self) -> SliceArray:
        with self._lock:
            self.flush()
            total = self.overall().copy()
            if self._is_nested:
                return as_slice_array({key: part.overall() for key, part in self.items()}, total)
            return SliceArray(self._cells().copy(), self._parts.copy(), total)

    def match_versions(self) -> list[Any]:
        return [split_versions(self, self._version)] if self._version else []

    @property
    def slice_fields(self) -> tuple[str, ...]:
        return self._by or ()

    @property
    def version_field(self) -> str | None:
        return self._version

    def _snapshots(self, keys: list[Hashable]) -> Iterator[tuple[Hashable, Any]]:
        for key, cell in zip(keys, self._map.index.find_cells(keys).tolist(), strict=True):
            yield key, self._parts.get(cell, self._total)

    @property
    def incomplete(self) -> frozenset[Hashable]:
        """The keys that may have more events than their slices do, since keys overflowed."""
        with self._lock:
            self.flush()
            index = self._map.index
            return frozenset(
                index.cells if self._is_partial else filter(index.is_incomplete, index.missed)
            )

    def may_lack(self, key: Hashable) -> bool:
        """Whether the overflow slice may have events of a key, which need not have a slice."""
        with self._lock:
            self.flush()
            return self._map.index.may_miss(key)

    @property
    def is_partial(self) -> bool:
        """Whether the `where` that gave this state may have left events in the overflow slice."""
        return self._is_partial

    def rollup(self, *columns: str | int) -> Self:
        """The same events sliced by only some of the key's columns, given by name or position.

        >>> from streammetrics import BinaryMetrics
        >>> s = Sliced(BinaryMetrics(), by=["country", "device"])
        >>> s.update_many([0, 1], [0.1, 0.8], key=[("uk", "phone"), ("uk", "tablet")])
        >>> s.rollup("country")["uk"].count
        2
        """
        with self._lock:
            self.flush()
            widths = (len(key) if isinstance(key, tuple) else 1 for key in self._map.index.cells)
            width = len(self._by) if self._by else min(widths, default=None)
            places = [self._place(column, width) for column in columns or [None]]
            by = self._by and [self._by[place] for place in places]
            return self._gather(by, self._map.project(places, None), self._total)

    def regroup(self, by: Sequence[str], absent: Hashable) -> Self:
        """The same events sliced by these fields. Those that it lacks have the value `absent`."""
        with self._lock:
            self.flush()
            own = self.slice_fields
            places = [own.index(field) if field in own else None for field in by]
            return self._gather(by, self._map.project(places, absent), self._total)

    def where(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """Only the events with these values of the `by` fields, still sliced by all the fields.

        Text also matches the value that is shown as it, such as "7" or "(missing)".

        >>> from streammetrics import BinaryMetrics
        >>> s = Sliced(BinaryMetrics(), by=["country", "device"])
        >>> s.update_many([0, 1], [0.1, 0.8], key=[("uk", "phone"), ("jp", "phone")])
        >>> s.where(country="uk").count, s.where(device="phone").total().roc_auc()
        (1, 1.0)
        """
        with self._lock:
            self.flush()
            if not (conditions := self._conditions({**(values or {}), **more})):
                return self.copy()
            contents, is_partial = self._map.select(conditions)
            cells = np.array([*contents.slices.cells, *contents.slices.overflow], np.int64)
            pool = new_array(self._template)
            pool.merge(np.zeros_like(cells), self._parts, cells)
            found = self._gather(self._by, [contents], pool.get(0, self._total))
            found._is_partial |= is_partial
            return found

    def _conditions(self, values: Mapping[str, Any]) -> Conditions:
        check_fields(values, self.slice_fields)
        return {self.slice_fields.index(field): one_key(values[field], None) for field in values}

    def _gather(self, by: Sequence[str] | None, contents: list[Contents], total: Any) -> Self:
        """A state of these slices of its own, which add up to `total`."""
        self._template.check_merge(self._template)
        limit = self._max_slices + len(self._pinned)
        changes: dict[str, Any] = {"by": by, "max_slices": limit, "pinned": ()}
        changes["version"] = self._version if self._version in (by or ()) else None
        twin = type(self)(**self.settings | changes)
        twin._total.add_state(total)
        twin._is_partial = self._is_partial
        twin._fit_budget(bins=self._part_bins)
        for each in contents:
            twin._map.merge(twin._storage(), each, self._parts)
        return twin

    def with_slice(self, key: Hashable, state: Any) -> Self:
        """A state with these settings, whose only events are those of `state`, under one key."""
        twin, source = self.empty(), new_array(self._template)
        twin._total.add_state(state)
        twin._fit_budget(bins=state.leaf().settings.get("max_bins", BIN_LIMIT))
        source.fill({0: state})
        twin._map.merge(twin._storage(), Contents(Listing([key], [0])), source)
        return twin

    def align(self, *others: Self) -> list[Self]:
        """Copies of this state and of others, which have some of its events, with like overflows.

        Each overflowed by itself. In the copies, a slice is whole in all of them or is in none.
        """
        twins = [state.copy() for state in (self, *others)]
        SliceMap.align([(twin._map, twin._storage()) for twin in twins])
        return [twin._gather(twin._by, [twin._map.contents()], twin._total) for twin in twins]

    def combine(self, function: Callable[..., Any], *others: Self) -> Self:
        """A copy with `function(own, *theirs)` of the total, and of each slice, in its place.

        The others' slices that have no counterpart go with the overflow.
        """
        twin = self.copy()
        sides = [(twin._parts, twin._total)]
        for other in (each.copy() for each in others):
            (parts := new_array(self._template)).grow(twin._map.n_cells, self._new_part)
            targets, sources = twin._map.pair_cells(other._map)
            parts.merge(targets, other._parts, sources)
            sides.append((parts, other._total))
        cells = range(twin._map.n_cells)
        twin._fill_parts([function(*(x.get(cell, total) for x, total in sides)) for cell in cells])
        twin._total = function(*(total for _, total in sides))
        return twin

    def _place(self, column: str | int | None, width: int | None) -> int:
        if self._by and column in self._by:
            return self._by.index(column)
        if isinstance(column, int) and column >= 0 and (width is None or column < width):
            return column
        known = f"one of {', '.join(self._by)}" if self._by else "a name set with Sliced(by=...)"
        raise StreamMetricsError(f"The key has no column {column!r}. Give a position, or {known}.")

    def avoidable_loss(self) -> list[tuple[Hashable, float]]:
        """Each key with its share of the loss less the share its base rates explain, worst first.

        A slice with more positives has more log loss even under a perfect model. So each is held
        against a model that knows only its base rates. The loss is that of `excess_loss`.
        """
        return tables.rank_by_avoidable_loss(self.table_rows(intervals=False))

    def excess_loss(self, figure: str | None = None) -> list[tuple[Hashable, float]]:
        """Each key with its share of the total loss less its share of the events, worst first.

        A slice with 30% of the loss and 10% of the events has 0.2. The loss is `figure`, which
        must be a mean over events: by default log loss or, failing that, the error rate.

        >>> from streammetrics import BinaryMetrics
        >>> s = Sliced(BinaryMetrics())
        >>> s.update_many([1, 1, 1, 1], [0.9, 0.9, 0.9, 0.2], key=["a", "a", "a", "b"])
        >>> s.excess_loss("error_rate")
        [('b', 0.75), ('a', -0.75)]
        """
        with self._lock:
            return tables.rank_by_excess_loss(self.overall(), self._snapshots(self.keys()), figure)

    def table_rows(self, intervals: bool = True, limit: int | None = None) -> list[tables.Row]:
        """A row for each of the `limit` largest slices of a snapshot."""
        with self._lock:
            keys, total, incomplete = self.keys()[:limit], self.overall(), self.incomplete
            if self._is_nested:
                return tables.slice_rows(total, self._snapshots(keys), incomplete, intervals)
            readings = self._parts.read(self._map.index.find_cells(keys), total, intervals)
            return tables.name_slices(total, keys, readings, incomplete)

    def report(self) -> Report:
        """The total's report, with a row for each slice in `tables["slices"]`.

        With several fields, each alone has a table too, such as `tables["slices_by_country"]`.
        """
        state = self.copy()
        report: Report = state._total.report()
        for field, alone in field_rollups(state).items():
            tables.add_field_slices(report, alone.table_rows(), field)
        tables.add_slices(report, state.table_rows(), self.settings)
        if self._version:
            add_versions(report, state.match_versions())
        if state.is_partial:
            report.notes.insert(0, tables.PARTIAL_NOTE)
        return report

    def to_frame(self, library: str = "pandas") -> Any:
        """A row for each slice, as a "pandas" or "polars" data frame or a "pyarrow" table."""
        return tables.as_frame(self.copy().table_rows(intervals=False), self._by, library)

    def _merge_parts(self, other: Self) -> None:
        self._map.merge(self._storage(), other._map.contents(), other._parts)
        self._is_partial |= other._is_partial

    def copy(self) -> Self:
        with self._lock:
            twin = super().copy()
            twin._map = self._map.copy()
            return twin

    def _dump(self) -> dict[str, Any]:
        fields = super()._dump() | self._map.dump() | {"cells": self._parts.dump()}
        return fields | ({"is_partial": True} if self._is_partial else {})

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        self._map.restore(fields, self._by)
        self._is_partial = bool(fields.get("is_partial"))
        self._fit_budget(len(self._map.index.cells))
        self._parts.restore(fields["cells"], self._map.n_cells, self._restore_part)
        is_counted = self._template.is_kernel_state
        if is_counted and not self._map.adds_up(self._parts.counts(), self._total.count):
            raise ValueError("its slices do not add up to its total")

    def restore_slices(self, fields: dict[str, Any], name: str) -> tuple[list[Any], bool]:
        """The slices of this name in what `dump` gave, and whether they may lack events.

        Far quicker than `restore`.
        """
        with self._lock:
            self._fit_budget(bins=fields["part_bins"])
            self._map.restore(fields, self._by)
            found = {key: cell for key, cell in self._cells().items() if key_name(key) == name}
            dumped = fields["cells"]
            parts = [self._parts.part_fields(dumped, i, fields["total"]) for i in found.values()]
            return list(map(self._restore_part, parts)), self._map.index.may_lack(list(found))
