"""A join's rows in the store, so that memory does not grow with the wait for labels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core import codec
from ..core.layout import Ints
from ..streams.join_ids import Prints
from ..streams.join_rules import AMENDABLE, NO_LABEL, PENDING, Marks
from ..streams.stored import Columns, packed, unpacked
from ..streams.watermark import FOREVER, NEVER
from .delta import MAX_TURN_WINDOWS
from .history import Stretch
from .metadata import Metadata
from .slice_fields import regroup_columns
from .store import Database, numbers, one

_STATEMENT_ROWS = 1024
_CARRIED_ROWS = 4096
MAX_ROWS = 1 << 14  # that a commit releases, replays or drops, beyond keeping up with new ones
_MARKS = "time, stage, label, label_time"
_HOLDING = "from carried where model = ? and first <= ? order by first desc limit 1"
_BY_ID = "model = {model} and high = column2 and low = column3"

Place = tuple[int, int]  # a prediction's time and serial


class _Carried:
    """The scores, keys and weights of consecutive predictions, which never change."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {name: packed(column) for name, column in self.columns.items()}

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self._restore(saved[1])

    def _restore(self, fields: dict[str, Any]) -> None:
        self.columns = {name: unpacked(column) for name, column in fields.items()}


def _marks(rows: Ints) -> Marks:
    types = np.int64, np.uint8, np.int32, np.int64
    return Marks(*(rows[:, i].astype(kind, order="C") for i, kind in enumerate(types)))


def _statements(*columns: np.ndarray) -> Iterator[tuple[str, list[int]]]:
    """Rows as `values` lists. Lengths are powers of two, so that few statements are compiled."""
    rows, done = np.column_stack(columns).astype(np.int64), 0
    row = f"({','.join('?' * rows.shape[1])})"
    while left := len(rows) - done:
        size = min(1 << left.bit_length() - 1, _STATEMENT_ROWS)
        yield f"values {','.join([row] * size)}", rows[done : done + size].ravel().tolist()
        done += size


def _distinct(ids: Prints) -> tuple[Ints, Ints]:
    """Where each id first stands, in the order of the index; and which of those each row is."""
    high, low = ids.view(np.int64).T
    order = np.lexsort((low, high))
    is_first = np.ones(len(ids), bool)
    is_first[1:] = (np.diff(high[order]) != 0) | (np.diff(low[order]) != 0)
    which = np.empty(len(ids), np.int64)
    which[order] = is_first.cumsum() - 1
    return order[is_first], which


class StoredRows:
    """A `JoinStore` for one transaction, with bounded work. `StoredJoin` says what to forget.

    A released prediction is AMENDABLE, and keeps what it carries until it is forgotten. Only those
    that version 0.1.0 released are RELEASED, and carry nothing.
    """

    def __init__(self, db: Database, model: int, metadata: Metadata, window: int) -> None:
        self._db, self._model, self._metadata, self._window = db, model, metadata, window
        self._rows_left, self._windows_left = MAX_ROWS, MAX_TURN_WINDOWS
        self._drops_left = MAX_ROWS
        self._by_id = _BY_ID.format(model=model)
        self._found = np.empty((0, 6), np.int64)

    def _rows(self, columns: str, query: str, *values: int) -> Ints:
        return np.array(numbers(self._db, columns, query, *values), np.int64).T

    def _look_up(self, table: str, columns: str, ids: Prints, positions: Ints) -> Ints:
        """For each match of the ids at these positions: the position, then the columns."""
        found = [np.empty((0, columns.count(",") + 2), np.int64)]
        for rows, values in _statements(positions, ids[positions].view(np.int64)):
            query = f"select column1, {columns} from ({rows}) cross join {table} on {self._by_id}"
            found.append(self._rows(f"column1, {columns}", query, *values))
        return np.concatenate(found)

    def insert(self, ids: Prints, times: Ints, stages: np.ndarray, columns: Columns) -> np.ndarray:
        firsts, _ = _distinct(ids)
        is_new = np.zeros(len(ids), bool)
        is_new[firsts] = True
        is_new[self._look_up("predictions", "stage", ids, firsts)[:, 0]] = False
        first, rows = self._metadata.serial, firsts[is_new[firsts]]
        serials = first + is_new.cumsum() - 1
        given = ids[rows].view(np.int64), serials[rows], times[rows], stages[rows]
        for listed, values in _statements(*given):
            new = f"select {self._model}, *, {NO_LABEL}, {NEVER} from ({listed})"
            self._db.execute(f"insert or fail into predictions {new}", values)
        self._metadata.serial += len(rows)
        self._rows_left += 2 * len(rows)
        self._drops_left += 2 * len(rows)
        rows = np.flatnonzero(is_new)
        for start in range(0, len(rows), _CARRIED_ROWS):
            part = rows[start : start + _CARRIED_ROWS]
            if waiting := int((stages[part] == PENDING).sum()):
                data = codec.encode(_Carried({name: each[part] for name, each in columns.items()}))
                row = self._model, first + start, waiting, data
                self._db.execute("insert into carried values (?, ?, ?, ?)", row)
        return is_new

    def find(self, ids: Prints) -> tuple[Ints, Marks]:
        firsts, which = _distinct(ids)
        found = self._look_up("predictions", f"{_MARKS}, high, low", ids, firsts)
        row_of = np.full(len(ids), -1)
        row_of[found[:, 0]] = np.arange(len(found))
        self._found = found[:, 1:]
        return row_of[firsts[which]], _marks(self._found)

    def save(self, marks: Marks) -> None:
        found = self._found
        changed = (marks.label != found[:, 2]) | (marks.label_time != found[:, 3])
        given = marks.label[changed], found[changed, 4:], marks.label_time[changed]
        for rows, values in _statements(*given):
            change = f"set label = column1, label_time = column4 from ({rows})"
            self._db.execute(f"update or fail predictions {change} where {self._by_id}", values)

    def _in_order(self, stage: int, after: Place, end: int, limit: int) -> Ints:
        """Marks and serials of the first predictions at a stage between a place and a time."""
        query = (
            "select * from predictions where model = ? and stage = ? and (time, serial) > (?, ?) "
            "and time < ? order by time, serial limit ?"
        )
        rows = self._rows(f"{_MARKS}, serial", query, self._model, stage, *after, end, limit)
        return rows[np.lexsort((rows[:, 4], rows[:, 0]))]

    def due(self, until: int) -> Iterator[tuple[Marks, Columns]]:
        if min(self._rows_left, self._windows_left) <= 0:
            return
        rows = self._in_order(PENDING, (NEVER, 0), until + 1, self._rows_left)
        windows, firsts = np.unique(rows[:, 0] // self._window, return_index=True)
        if len(windows) > self._windows_left:
            rows = rows[: firsts[self._windows_left]]
        if len(rows):
            self._rows_left -= len(rows)
            self._windows_left -= len(windows)
            yield _marks(rows), self._carried(rows[:, 4])
            self._db.execute(
                f"update predictions set stage = {AMENDABLE} "
                f"where model = ? and stage = {PENDING} and (time, serial) <= (?, ?)",
                (self._model, *rows[-1, [0, 4]].tolist()),
            )

    def released(self, after: Place, end: int, limit: int) -> tuple[Marks, Columns, Place]:
        """The next amendable predictions before a time, and the place of the last."""
        if not len(rows := self._in_order(AMENDABLE, after, end, limit)):
            return _marks(rows), {}, after
        return _marks(rows), self._carried(rows[:, 4]), (int(rows[-1, 0]), int(rows[-1, 4]))

    def oldest_pending(self) -> int:
        query = "select min(time) from predictions where model = ? and stage = ?"
        oldest = one(self._db, query, self._model, PENDING)
        return FOREVER if oldest is None else oldest

    def _carried(self, serials: Ints) -> Columns:
        order = np.argsort(serials)
        rising, done, parts = serials[order], 0, []
        while done < len(rising):
            query = f"select first, columns {_HOLDING}"
            [(first, data)] = self._db.execute(query, (self._model, int(rising[done]))).fetchall()
            columns = codec.decode(data, lambda name: _Carried).columns
            columns = regroup_columns(columns, first, self._metadata.field_changes)
            stop = int(np.searchsorted(rising, first + len(next(iter(columns.values())))))
            parts.append({name: each[rising[done:stop] - first] for name, each in columns.items()})
            done = stop
        back = np.argsort(order)
        return {name: np.concatenate([p[name] for p in parts])[back] for name in parts[0]}

    def _drop_carried(self, serials: Ints) -> None:
        """`waiting` is how many predictions still need a row of `carried`."""
        lowest = one(self._db, f"select first {_HOLDING}", self._model, int(serials.min()))
        among = "carried where model = ? and first between ? and ?"
        values = self._model, lowest, int(serials.max())
        firsts = np.sort(self._rows("first", f"select first from {among}", *values)[:, 0])
        places, counts = np.unique(firsts.searchsorted(serials, "right") - 1, return_counts=True)
        own = f"model = {self._model} and first = ?2"
        changes = np.column_stack((counts, firsts[places])).tolist()
        self._db.executemany(f"delete from carried where {own} and waiting = ?1", changes)
        self._db.executemany(f"update carried set waiting = waiting - ?1 where {own}", changes)

    def drop(self, stage: int, stretch: Stretch, is_bounded: bool = True) -> int:
        """Drop the predictions of a stretch that are at one stage. Returns how many."""
        among = "predictions where model = ? and stage = ? and time >= ? and time < ?"
        query = f"select time, serial from {among} order by time, serial limit ?"
        values = self._model, stage, *stretch
        rows = self._rows("time, serial", query, *values, self._drops_left if is_bounded else -1)
        if len(rows):
            time = int(rows[:, 0].max())
            last = time, int(rows[rows[:, 0] == time, 1].max())
            # The end is narrowed too, so that the index is read no further.
            query = f"delete from {among} and (time, serial) <= (?, ?)"
            self._db.execute(query, (*values[:3], time + 1, *last))
            self._drops_left -= len(rows) * is_bounded
            if stage in (PENDING, AMENDABLE):
                self._drop_carried(rows[:, 1])
        return len(rows)

    def count_labels(self, stretch: Stretch) -> int:
        query = "select count(*) from parked where model = ? and time >= ? and time < ?"
        return one(self._db, query, self._model, *stretch)

    def drop_labels(self, stretch: Stretch, is_bounded: bool = True) -> int:
        """`drop`, for parked labels."""
        some = "select rowid from parked where model = ? and time >= ? and time < ? limit ?"
        values = self._model, *stretch, MAX_ROWS + self._drops_left if is_bounded else -1
        return self._db.execute(f"delete from parked where rowid in ({some})", values).rowcount

    def park(self, ids: Prints, times: Ints, labels: np.ndarray) -> None:
        for rows, values in _statements(ids.view(np.int64), times, labels):
            new = f"select {self._model}, * from ({rows})"
            self._db.execute(f"insert or fail into parked {new}", values)

    def claim(self, ids: Prints) -> tuple[Ints, Ints, np.ndarray]:
        table = "(select rowid as turn, * from parked)"
        found = self._look_up(table, "turn, time, label", ids, np.arange(len(ids)))
        positions, turns, times, labels = found[np.lexsort((found[:, 1], found[:, 0]))].T.copy()
        query = "delete from parked where rowid in (select value from json_each(?))"
        self._db.execute(query, (str(turns.tolist()),))
        return positions, times, labels.astype(np.int32)
