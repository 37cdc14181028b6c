"""A join's rows in the store, so that memory does not grow with the wait for labels."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core import codec
from ..core.layout import Ints
from ..streams.join_ids import Prints
from ..streams.join_rules import NO_LABEL, PENDING, RELEASED, UNOBSERVABLE, Marks
from ..streams.stored import Columns, packed, unpacked
from ..streams.watermark import NEVER
from .metadata import Metadata
from .slice_fields import regroup_columns
from .store import Database, numbers, one

_STATEMENT_ROWS = 1024
_CARRIED_ROWS = 4096
_MAX_RELEASED = 1 << 16
_MARKS = "time, stage, label, label_time"
_BY_ID = "model = {model} and high = column2 and low = column3"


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
    """A `JoinStore` inside the writer's transaction."""

    def __init__(self, db: Database, model: int, metadata: Metadata) -> None:
        self._db, self._model, self._metadata = db, model, metadata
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

    def due(self, until: int) -> Iterator[tuple[Marks, Columns]]:
        pending = f"model = {self._model} and stage = {PENDING}"
        query = f"select * from predictions where {pending} and time <= ? order by time, serial"
        query += f" limit {_MAX_RELEASED}"
        while len(rows := self._rows(f"{_MARKS}, serial", query, until)):
            rows = rows[np.lexsort((rows[:, 4], rows[:, 0]))]
            columns, taken = self._carried(rows[:, 4])
            yield _marks(rows), columns
            self._db.execute(
                f"update predictions set stage = {RELEASED} "
                f"where {pending} and (time, serial) <= (?, ?)",
                rows[-1, [0, 4]].tolist(),
            )
            for row, left in taken:
                change = f"update carried set waiting = {left}" if left else "delete from carried"
                self._db.execute(f"{change} where rowid = ?", (row,))

    def _carried(self, serials: Ints) -> tuple[Columns, list[tuple[int, int]]]:
        """These predictions' columns, and each row of `carried` read, with how many it has left."""
        order = np.argsort(serials)
        rising, done, parts, taken = serials[order], 0, [], []
        query = (
            "select rowid, first, waiting, columns from carried where model = ? and first <= ? "
            "order by first desc limit 1"
        )
        while done < len(rising):
            found = self._db.execute(query, (self._model, int(rising[done])))
            row, first, waiting, data = found.fetchall()[0]
            columns = codec.decode(data, lambda name: _Carried).columns
            columns = regroup_columns(columns, first, self._metadata.field_changes)
            stop = int(np.searchsorted(rising, first + len(next(iter(columns.values())))))
            parts.append({name: each[rising[done:stop] - first] for name, each in columns.items()})
            taken.append((row, waiting - (stop - done)))
            done = stop
        back = np.argsort(order)
        return {name: np.concatenate([p[name] for p in parts])[back] for name in parts[0]}, taken

    def _drop(self, rows: str, until: int) -> tuple[int, int]:
        rows = f"{rows} model = {self._model} and time <= ?"
        newest = one(self._db, f"select max(time) from {rows}", until)
        if newest is None:
            return 0, NEVER
        return self._db.execute(f"delete from {rows}", (until,)).rowcount, newest

    def forget(self, until: int) -> tuple[int, int]:
        return self._drop(f"predictions where stage in ({RELEASED}, {UNOBSERVABLE}) and", until)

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

    def drop_parked(self, until: int) -> tuple[int, int]:
        return self._drop("parked where", until)
