"""A join's rows in the store, so that memory does not grow with the wait for labels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.layout import Ints
from ..core.numbering import numbered
from ..streams.join_ids import Prints
from ..streams.join_rules import AMENDABLE, NO_LABEL, PENDING, Marks
from ..streams.stored import Columns
from ..streams.watermark import NEVER
from .blocks import GONE, Blocks, Place, Rows
from .delta import MAX_TURN_WINDOWS
from .history import Stretch
from .metadata import Metadata
from .slice_fields import regroup_columns
from .store import Database

MAX_ROWS = 1 << 18  # that a commit releases, beyond keeping up with new ones
_MAX_BYTES = 32 << 20  # that they carry
_PART_ROWS = 1 << 17  # handed over at a time
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class JoinTables(NamedTuple):
    """`labels` has what the rules have made of a prediction's labels, so that it is not rewritten.

    Its rows have the prediction's time, and an id that is made from the prediction's number.
    """

    predictions: Blocks
    labels: Blocks
    parked: Blocks

    @classmethod
    def open(cls, db: Database, model: int) -> JoinTables:
        return cls._make(Blocks(db, model, table) for table in range(len(cls._fields)))

    def free_space(self) -> None:
        """Call it only at the start of a transaction."""
        self.labels.drop(PENDING, (NEVER, self.predictions.oldest()))
        for table in self:
            table.free_space()

    @property
    def index_bytes(self) -> int:
        return sum(table.index.file_bytes for table in self)


def _distinct(ids: Prints) -> tuple[np.ndarray, Ints]:
    """Which of the distinct ids each one is, and where each of those first stands."""
    words, found = np.sort(ids[:, 0]), None
    if (words[1:] == words[:-1]).any():  # seldom, and sorting is far quicker than numbering
        found = numbered(np.ascontiguousarray(ids).view("S16")[:, 0], len(ids))
    return found or (np.arange(len(ids)), np.arange(len(ids)))


def _label_ids(predictions: Ints) -> Prints:
    ids = predictions.astype(np.uint64).repeat(2).reshape(-1, 2)
    words = ids[:, 0] * _MIXER
    words = (words ^ words >> 32) * _MIXER
    ids[:, 0] = words ^ words >> 32
    return ids


def _merge(parts: list[tuple[Ints, Columns]]) -> Columns:
    """Columns from parts, each with the positions of its rows."""
    if len(parts) < 2:
        return parts[0][1] if parts else {}
    back = np.concatenate([positions for positions, _ in parts]).argsort()
    return {name: np.concatenate([part[name] for _, part in parts])[back] for name in parts[0][1]}


def _waiting(size: int) -> np.ndarray:
    return np.full(size, PENDING, np.uint8)


class StoredRows:
    """A `JoinStore` for one transaction, with bounded work. `StoredJoin` says what to forget.

    A released prediction is AMENDABLE, and keeps what it carries until it is forgotten. Only those
    that version 0.1.0 released are RELEASED, and carry nothing.
    """

    def __init__(self, tables: JoinTables, metadata: Metadata, window: int) -> None:
        self._predictions, self._labels, self._parked = tables
        self._metadata, self._window = metadata, window
        self._rows_left, self._windows_left = MAX_ROWS, MAX_TURN_WINDOWS

    def insert(self, ids: Prints, times: Ints, stages: np.ndarray, columns: Columns) -> np.ndarray:
        metadata, (_, firsts) = self._metadata, _distinct(ids)
        is_new = np.zeros(len(ids), bool)
        is_new[firsts] = True
        known, _ = self._predictions.find(ids if len(firsts) == len(ids) else ids[firsts])
        is_new[firsts[known]] = False
        if not is_new.all():
            ids, times, stages = ids[is_new], times[is_new], stages[is_new]
            columns = {name: column[is_new] for name, column in columns.items()}
        if len(ids):
            era = len(metadata.field_changes)
            given = ids, times, stages, columns
            metadata.serial = self._predictions.append(*given, era, metadata.serial)
            self._rows_left += 2 * len(ids)
        return is_new

    def _read_marks(self, rows: Rows) -> tuple[Marks, Ints]:
        """Also each prediction's row of `labels`, or -1."""
        size = len(rows.time)
        marks = Marks(
            rows.time, rows.stage, np.full(size, NO_LABEL, np.int32), np.full(size, NEVER)
        )
        positions, found = self._labels.find(_label_ids(rows.number))
        for own, columns in self._labels.columns(found.number):
            marks.label[positions[own]] = columns["label"]
            marks.label_time[positions[own]] = columns["label_time"]
        label_rows = np.full(size, -1)
        label_rows[positions] = found.number
        return marks, label_rows

    def find(self, ids: Prints) -> tuple[Ints, Marks]:
        which, firsts = _distinct(ids)
        positions, rows = self._predictions.find(ids[firsts])
        self._found = rows.number
        self._marks, self._label_rows = self._read_marks(rows)
        row_of = np.full(len(firsts), -1)
        row_of[positions] = np.arange(len(positions))
        return row_of[which], Marks._make(column.copy() for column in self._marks)

    def save(self, marks: Marks) -> None:
        was = self._marks
        changed = np.flatnonzero((marks.label != was.label) | (marks.label_time != was.label_time))
        if len(changed):
            columns: Columns = {
                "label": marks.label[changed],
                "label_time": marks.label_time[changed],
            }
            ids = _label_ids(self._found[changed])
            self._labels.append(ids, was.time[changed], _waiting(len(changed)), columns)
            outdated = self._label_rows[changed]
            self._labels.move(outdated[outdated >= 0], GONE)

    def columns_of(self, rows: Ints) -> Columns:
        """What some rows of the marks that `find` has just returned carry."""
        return self._read_columns(self._found[rows])

    def _read_columns(self, numbers: Ints) -> Columns:
        changes = self._metadata.field_changes
        return _merge(
            [
                (own, regroup_columns(columns, int(numbers[own[0]]), changes))
                for own, columns in self._predictions.columns(numbers)
            ]
        )

    def due(self, until: int) -> Iterator[tuple[Marks, Columns]]:
        if min(self._rows_left, self._windows_left) <= 0:
            return
        table = self._predictions
        if table.earliest(PENDING) > until:
            return
        rows = table.in_order(PENDING, (NEVER, 0), until + 1, self._rows_left, may_stop=True)
        rows = rows.take(slice(_MAX_BYTES // table.width(int(rows.number[0])) + 1))
        firsts = np.flatnonzero(np.diff(rows.time // self._window, prepend=NEVER))
        if len(firsts) > self._windows_left:
            rows = rows.take(slice(firsts[self._windows_left]))
        self._rows_left -= len(rows.time)
        self._windows_left -= len(firsts)
        for start in range(0, len(rows.time), _PART_ROWS):
            part = rows.take(slice(start, start + _PART_ROWS))
            yield self._read_marks(part)[0], self._read_columns(part.number)
        table.move(rows.number, AMENDABLE)

    def released(self, after: Place, end: int, limit: int) -> tuple[Marks, Columns, Place]:
        """The next amendable predictions before a time, and the place of the last."""
        rows = self._predictions.in_order(AMENDABLE, after, end, limit, may_stop=False)
        last = (int(rows.time[-1]), int(rows.number[-1])) if len(rows.time) else after
        return self._read_marks(rows)[0], self._read_columns(rows.number), last

    def oldest_pending(self) -> int:
        return self._predictions.earliest(PENDING)

    def drop(self, stage: int, stretch: Stretch, is_bounded: bool = True) -> int:
        """Drop the predictions of a stretch that are at one stage. Returns how many."""
        return self._predictions.drop(stage, stretch, is_bounded)

    def count_labels(self, stretch: Stretch) -> int:
        return self._parked.count(PENDING, stretch)

    def drop_labels(self, stretch: Stretch, is_bounded: bool = True) -> int:
        """`drop`, for parked labels."""
        return self._parked.drop(PENDING, stretch, is_bounded)

    def park(self, ids: Prints, times: Ints, labels: np.ndarray) -> None:
        if len(ids):
            # A table sorts what it is given by time, but an id's labels must keep their order.
            turns = self._metadata.parked + np.arange(len(ids))
            self._metadata.parked += len(ids)
            columns: Columns = {"label": labels.astype(np.int32), "turn": turns}
            self._parked.append(ids, times, _waiting(len(ids)), columns)

    def claim(self, ids: Prints) -> tuple[Ints, Ints, np.ndarray]:
        positions, rows = self._parked.find(ids)
        if not len(positions):
            return positions, rows.time, np.empty(0, np.int32)
        columns = _merge([*self._parked.columns(rows.number)])
        self._parked.move(rows.number, GONE)
        order = np.lexsort((columns["turn"], positions))
        return positions[order], rows.time[order], columns["label"][order]
