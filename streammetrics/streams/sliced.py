"""`Sliced`: one state for each key, beside the total."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import count, filterfalse, repeat
from typing import Any, ClassVar, Self

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.errors import Setting, StreamMetricsError
from ..core.inputs import KEY
from ..core.layout import Ints
from ..core.report import Report
from ..core.state import BIN_LIMIT
from . import tables
from .grouping import first_rows
from .partitioned import Partitioned
from .slice_keys import Overflow, key_name, keys_at, one_key
from .state_array import new_array
from .versions import add_versions, split_versions

OVERFLOW_CELL = 0
BYTES_TO_PACK = 1 << 27  # in all the windows; less is not worth the time that packing takes


class Sliced(Partitioned):
    """The template's metrics for each key, such as a campaign or a (country, device) pair.

    Missing keys are the slice `None`. Past `max_slices`, new keys share the slice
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
        self._cell_of: dict[Hashable, int] = {}  # in the order of their cells, from 1
        self._incomplete: set[Hashable] = set()
        self._has_overflow = False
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
        codes, names = column
        present = codes[first_rows(codes, len(names), not isinstance(names, range))]
        cells = self._cells_for(keys_at(names, present))
        groups: Any = np.arange(len(cells))
        if self._has_overflow:
            cells, groups = np.unique(cells, return_inverse=True)
        group_of = np.empty(len(names) + 1, np.int32)
        group_of[present + 1] = groups
        self._parts.add(batch, codes, group_of, cells)

    def _cells_for(self, keys: list[Hashable]) -> Ints:
        """The cell of each of these distinct keys. New keys get one while there is room."""
        cell_of = self._cell_of
        if new := list(filterfalse(cell_of.__contains__, keys)):
            self._admit(new)
        return np.fromiter(map(cell_of.get, keys, repeat(OVERFLOW_CELL)), np.int64, len(keys))

    def _admit(self, keys: list[Hashable]) -> None:
        cell_of, pinned = self._cell_of, self._pinned
        room = self._max_slices - len(cell_of) + sum(key in cell_of for key in pinned)
        others = [key for key in keys if key not in pinned] if pinned else keys
        admitted = others[:room]
        if self._has_overflow:  # some of their events may be there already
            self._incomplete.update(admitted)
        self._has_overflow |= len(others) > room
        if pinned:
            admitted += [key for key in keys if key in pinned]
        cell_of.update(zip(admitted, count(len(cell_of) + 1)))
        self._fit_budget(len(cell_of))
        self._parts.grow(len(cell_of) + 1, self._new_part)

    def _new_part(self) -> Any:
        part = super()._new_part()
        if self.has_windows:
            part.start_from(self._total)
        return part

    def compact(self, n_siblings: int) -> None:
        with self._lock:
            if self._parts.nbytes * n_siblings >= BYTES_TO_PACK:
                self._parts.compact()

    def _windows(self) -> list[Any]:
        """The total and then the state of each cell, if the template has windows."""
        self.flush()
        parts: Any = self._parts
        return [self._total, *parts.states.values()] if self.has_windows else []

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
            closed = (state.pop_closed() for state in self._windows()[1:])
            keys = (self.OVERFLOW, *self._cell_of)
            return {key: windows for key, windows in zip(keys, closed, strict=True) if windows}

    def recent(self, length: Any) -> Self:
        with self._lock:
            if not self.has_windows:
                return self.copy()
            total, *parts = (state.recent(length) for state in self._windows())
            twin = type(self)(**self.settings | {"template": total})
            twin._total, twin._has_overflow = total, self._has_overflow
            twin._cell_of, twin._incomplete = self._cell_of.copy(), self._incomplete.copy()
            twin._fit_budget(bins=self._part_bins)
            twin._fill_parts(parts)
            return twin

    def _fill_parts(self, parts: list[Any]) -> None:
        for part in parts:
            self._fit_part(part)
        self._parts.fill(dict(enumerate(parts)))

    def _cell(self, key: Any) -> int | None:
        self.flush()
        if key is self.OVERFLOW:
            return OVERFLOW_CELL if self._has_overflow else None
        return self._cell_of.get(one_key(key, None if not isinstance(key, dict) else self._by))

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
            return len(self._cell_of) + self._has_overflow

    def __bool__(self) -> bool:
        return True

    def keys(self) -> list[Hashable]:
        """The keys, from the largest slice to the smallest. The overflow slice, if any, is last."""
        with self._lock:
            self.flush()
            counts, cell_of = self._parts.counts(), self._cell_of
            keys = sorted(cell_of, key=lambda key: (-counts[cell_of[key]], key_name(key)))
            return keys + [self.OVERFLOW] * self._has_overflow

    def items(self) -> list[tuple[Hashable, Any]]:
        """Each key with a snapshot of its slice, all as of one moment."""
        with self._lock:
            return list(self._snapshots(self.keys()))

    def slices(self) -> dict[Hashable, Any]:
        return dict(self.items())

    @property
    def slice_fields(self) -> tuple[str, ...]:
        return self._by or ()

    @property
    def version_field(self) -> str | None:
        return self._version

    def _snapshots(self, keys: list[Hashable]) -> Iterator[tuple[Hashable, Any]]:
        for key in keys:
            yield key, self._parts.get(self._cell_of.get(key, OVERFLOW_CELL), self._total)

    @property
    def incomplete(self) -> frozenset[Hashable]:
        """The keys that may have more events in the overflow slice, after a merge or a roll-up."""
        with self._lock:
            return frozenset(self._incomplete)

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
            self._template.check_merge(self._template)
            keys = [key if isinstance(key, tuple) else (key,) for key in self._cell_of]
            width = len(self._by) if self._by else min(map(len, keys), default=None)
            places = [self._place(column, width) for column in columns or [None]]
            by = self._by and [self._by[place] for place in places]
            shorter = {
                key: one_key([parts[place] for place in places], None)
                for key, parts in zip(self._cell_of, keys, strict=True)
            }
            return self.regroup(by, shorter.__getitem__)

    def regroup(self, by: Sequence[str] | None, rekey: Callable[[Any], Hashable]) -> Self:
        """The same events, with each slice under the key that `rekey` gives for its own."""
        with self._lock:
            self.flush()
            rolled = type(self)(
                self._template,
                self._max_slices + len(self._pinned),
                by=by,
                slice_bins=self._fixed_bins,
                strict_bins=self._strict_bins,
            )
            rolled._total.add_state(self._total)
            rolled._fit_budget(bins=self._part_bins)
            rolled._has_overflow = self._has_overflow
            keys = [*map(rekey, self._cell_of)]
            rolled._admit(list(dict.fromkeys(keys)))
            rolled._merge_cells(keys, self)
            return rolled

    def with_slice(self, key: Hashable, state: Any) -> Self:
        """A state with these settings, whose only events are those of `state`, under one key."""
        twin = self.empty()
        twin._total.add_state(state)
        twin._fit_budget(bins=state.leaf().settings.get("max_bins", BIN_LIMIT))
        [cell] = twin._cells_for([key])
        twin._fill_parts([*(twin._new_part() for _ in range(cell)), state.copy()])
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
        """A row for each of the `limit` largest slices."""
        with self._lock:
            slices = self._snapshots(self.keys()[:limit])
            return tables.slice_rows(self.overall(), slices, self._incomplete, intervals)

    def report(self) -> Report:
        """The total's report, with a row for each slice in `tables["slices"]`."""
        state = self.copy()
        report: Report = state._total.report()
        tables.add_slices(report, state.table_rows(), self.settings)
        if self._version:
            add_versions(report, [split_versions(state, self._version)])
        return report

    def to_frame(self, library: str = "pandas") -> Any:
        """A row for each slice, as a "pandas" or "polars" data frame or a "pyarrow" table."""
        return tables.as_frame(self.copy().table_rows(intervals=False), self._by, library)

    def _merge_parts(self, other: Self) -> None:
        if other._has_overflow:
            self._incomplete |= self._cell_of.keys() - other._cell_of.keys() - self._pinned
        self._merge_cells(list(other._cell_of), other)
        self._incomplete |= other._incomplete & self._cell_of.keys()
        self._has_overflow |= other._has_overflow

    def _merge_cells(self, keys: list[Hashable], other: Self) -> None:
        """Add the other's cells, in their order, to the slices of these keys."""
        self._parts.merge(np.concatenate(([OVERFLOW_CELL], self._cells_for(keys))), other._parts)

    def copy(self) -> Self:
        with self._lock:
            twin = super().copy()
            twin._cell_of, twin._incomplete = self._cell_of.copy(), self._incomplete.copy()
            return twin

    def _dump(self) -> dict[str, Any]:
        return super()._dump() | {
            "keys": list(self._cell_of),
            "incomplete": sorted(map(self._cell_of.__getitem__, self._incomplete)),
            "has_overflow": self._has_overflow,
            "cells": self._parts.dump(),
        }

    def _restore(self, fields: dict[str, Any]) -> None:
        super()._restore(fields)
        keys = [one_key(key, self._by) for key in fields["keys"]]
        self._cell_of = {key: cell for cell, key in enumerate(keys, 1)}
        if len(self._cell_of) != len(keys) or len(set(keys) - self._pinned) > self._max_slices:
            raise ValueError("its slices do not match its keys")
        self._fit_budget(len(keys))
        self._incomplete = {keys[cell - 1] for cell in fields["incomplete"]}
        self._has_overflow = bool(fields["has_overflow"])
        self._parts.restore(fields["cells"], len(keys) + 1, self._restore_part)
        if self._template.is_kernel_state and sum(self._parts.counts()) != self._total.count:
            raise ValueError("its slices do not add up to its total")

    def restore_slices(self, fields: dict[str, Any], is_wanted: Callable[[Any], bool]) -> list[Any]:
        """Some of the slices in what `dump` gave, by their keys. Far quicker than `restore`."""
        with self._lock:
            self._fit_budget(bins=fields["part_bins"])
            return [
                self._restore_part(self._parts.part_fields(fields["cells"], cell, fields["total"]))
                for cell, key in enumerate([self.OVERFLOW, *fields["keys"]])
                if is_wanted(key)
            ]
