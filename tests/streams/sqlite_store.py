"""A `JoinStore` in SQLite, which shows that the join's rules need nothing else of a store."""

import json
import sqlite3

import numpy as np

from streammetrics.streams.join_rules import NO_LABEL, PENDING, RELEASED, Marks
from streammetrics.streams.watermark import NEVER

MARKS = "time, stage, label, label_time"


def as_marks(rows):
    types = (np.int64, np.uint8, np.int32, np.int64)
    return Marks(*(np.array([row[i] for row in rows], kind) for i, kind in enumerate(types)))


class SqliteStore:
    def __init__(self):
        self.run = sqlite3.connect(":memory:").execute
        self.run(f"create table prediction (id blob primary key, {MARKS}, carried)")
        self.run("create table parked (id blob, time, label)")

    def insert(self, ids, times, stages, columns):
        values = {name: column.tolist() for name, column in columns.items()}
        is_new = np.zeros(len(ids), bool)
        for i, id in enumerate(ids):
            carried = json.dumps({name: column[i] for name, column in values.items()})
            row = (id.tobytes(), int(times[i]), int(stages[i]), NO_LABEL, NEVER, carried)
            is_new[i] = self.run(
                "insert or ignore into prediction values (?,?,?,?,?,?)", row
            ).rowcount
        return is_new

    def find(self, ids):
        names = [id.tobytes() for id in ids]
        query = f"select {MARKS} from prediction where id = ?"
        self.found = {name: row for name in names if (row := self.run(query, (name,)).fetchone())}
        places = {name: place for place, name in enumerate(self.found)}
        rows = np.array([places.get(name, -1) for name in names], np.int64)
        return rows, as_marks(self.found.values())

    def save(self, marks):
        for row in zip(marks.label.tolist(), marks.label_time.tolist(), self.found, strict=True):
            self.run("update prediction set label = ?, label_time = ? where id = ?", row)

    def due(self, until):
        query = (
            f"select {MARKS}, carried, id from prediction where stage = {PENDING} and time <= ? "
            "order by time, rowid limit 7"
        )
        while rows := self.run(query, (until,)).fetchall():
            carried = [json.loads(row[4]) for row in rows]
            columns = {name: np.array([row[name] for row in carried]) for name in carried[0]}
            yield as_marks(rows), columns
            for row in rows:
                self.run(f"update prediction set stage = {RELEASED} where id = ?", row[5:])

    def _drop(self, rows, until):
        times = self.run(f"delete from {rows} time <= ? returning time", (until,)).fetchall()
        return len(times), max(times, default=(NEVER,))[0]

    def forget(self, until):
        return self._drop(f"prediction where stage != {PENDING} and", until)

    def park(self, ids, times, labels):
        for id, time, label in zip(ids, times.tolist(), labels.tolist(), strict=True):
            self.run("insert into parked values (?,?,?)", (id.tobytes(), time, label))

    def claim(self, ids):
        query = "delete from parked where id = ? returning rowid, time, label"
        rows = [
            (position, time, label)
            for position, id in enumerate(ids)
            for _, time, label in sorted(self.run(query, (id.tobytes(),)))
        ]
        positions, times, labels = np.array(rows, np.int64).reshape(-1, 3).T.copy()
        return positions, times, labels.astype(np.int32)

    def drop_parked(self, until):
        return self._drop("parked where", until)
