"""Where a join keeps its rows: what it asks of a store, and the store in memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from ..core.columns import check_lengths
from ..core.layout import Ints
from ..formulas.jit import kernel
from .join_ids import Prints, enter_rows, find_rows
from .join_rules import NO_LABEL, PENDING, RELEASED, UNOBSERVABLE, Marks
from .stored import Columns, packed, unpacked
from .times import EARLIEST, LATEST
from .watermark import NEVER

GONE = 0
BLOCK = 4096  # rows that share one note of their earliest time
MAX_ROWS = 2**31
CHEAP_ROWS = 1 << 19  # spare rows whose memory matters less than the rebuilds that they save
MAX_RELEASED = 1 << 20  # rows handed over at a time
_NONE_DUE = 2**63 - 1


class JoinStore(Protocol):
    """Two tables: predictions, one for each id, and labels that wait for theirs.

    A store decides nothing. Ids are fingerprints of two uint64 each, times are microseconds, and
    every array is contiguous and writable. A store keeps no array that it is given.
    """

    def insert(self, ids: Prints, times: Ints, stages: np.ndarray, columns: Columns) -> np.ndarray:
        """Add, with NO_LABEL, each prediction whose id is new; mark those in a boolean array.

        Of repeats within a call, the first is new. `columns` is to come back as it went in. A
        `sample_weight` that only some rows were given is 1 for the others.
        """

    def find(self, ids: Prints) -> tuple[Ints, Marks]:
        """Each id's row in the marks, or -1. An id that is repeated gets the same row."""

    def save(self, marks: Marks) -> None:
        """Keep `label` and `label_time` of the marks that `find` has just returned."""

    def due(self, until: int) -> Iterator[tuple[Marks, Columns]]:
        """PENDING predictions up to and at a time, in parts, by time and then order of arrival.

        A part becomes RELEASED when the next is asked for, so one that the sink refuses stays.
        """

    def forget(self, until: int) -> tuple[int, int]:
        """Drop predictions up to a time, unless PENDING. Returns how many, and the newest time."""

    def park(self, ids: Prints, times: Ints, labels: np.ndarray) -> None:
        """Keep labels that have no prediction yet. An id may have several."""

    def claim(self, ids: Prints) -> tuple[Ints, Ints, np.ndarray]:
        """Remove the labels parked for distinct ids; return each id's in the order they came.

        That is each one's position in `ids`, its time and its int32 label.
        """

    def drop_parked(self, until: int) -> tuple[int, int]:
        """`forget`, for parked labels."""


@kernel()
def _up_to(
    time: Ints, stage: np.ndarray, size: int, earliest: Ints, pending: bool, until: int
) -> Ints:
    """Rows up to a time that are pending, or that are not. Refreshes the blocks' `earliest`."""
    blocks = 0
    for block in range(len(earliest)):
        blocks += earliest[block] <= until
    rows, found = np.empty(blocks * BLOCK, np.int64), 0
    for block in range(len(earliest)):
        if earliest[block] > until:
            continue
        least = _NONE_DUE
        for row in range(block * BLOCK, min((block + 1) * BLOCK, size)):
            if stage[row] != GONE and (stage[row] == PENDING) == pending:
                rows[found] = row
                found += time[row] <= until
                least = min(least, time[row])
        earliest[block] = least
    return rows[:found]


@kernel()
def _update_earliest(time: Ints, stage: np.ndarray, earliest: Ints, rows: Ints) -> None:
    for row in rows:
        which = 1 if stage[row] == PENDING else 0
        earliest[which, row // BLOCK] = min(earliest[which, row // BLOCK], time[row])


class _Table:
    """Columns in order of arrival, with an index by id. Rows that are gone go when room runs out.

    Feeds come roughly in order of time, so each block's earliest time finds what is due without a
    heap, and without reading the rest.
    """

    def __init__(self, repeats: bool) -> None:
        self.repeats, self.size = repeats, 0
        self.own: Columns = {
            "id": np.empty((0, 2), np.uint64),
            "time": np.empty(0, np.int64),
            "stage": np.empty(0, np.uint8),
            "label": np.empty(0, np.int32),
            # With repeats, the same id's row before this one.
            "earlier" if repeats else "label_time": np.empty(0, np.int64),
        }
        self.carried: Columns = {}
        self._rebuild(0)

    def _index(self) -> tuple[Any, ...]:
        return self.slots, self.row_mask, self.own["id"], self.own["stage"]

    def live(self) -> np.ndarray:
        return self.own["stage"][: self.size] != GONE

    def _rebuild(self, to_come: int) -> None:
        live = self.live()
        size = int(np.count_nonzero(live))
        first = int(live.argmax()) if size else 0
        kept = None if live[first : first + size].all() else np.flatnonzero(live)
        wanted = size + to_come
        spare = max(wanted // 2, min(wanted, CHEAP_ROWS))
        capacity = min(max(wanted + spare, BLOCK), MAX_ROWS)
        self.slots = np.zeros(capacity * 4 // 3, np.uint32)
        # One column at a time, so that memory never doubles. Room is not resident until it is used.
        for columns in (self.own, self.carried):
            for name, old in columns.items():
                columns[name] = np.empty((capacity, *old.shape[1:]), old.dtype)
                if kept is None:  # a feed in order of time leaves one stretch
                    columns[name][:size] = old[first : first + size]
                else:  # any other mode would fill a copy first
                    old.take(kept, 0, columns[name][:size], mode="clip")
        del old
        self.size, self.row_mask = size, (1 << capacity.bit_length()) - 1
        self.earliest = np.full((2, -(-capacity // BLOCK)), _NONE_DUE)
        for start in range(0, size, MAX_RELEASED):
            stop = min(start + MAX_RELEASED, size)
            earlier = enter_rows(*self._index(), start, self.own["id"][start:stop], True)
            if self.repeats:
                self.own["earlier"][start:stop] = earlier
            self.note(np.arange(start, stop))

    def note(self, rows: Ints) -> None:
        _update_earliest(self.own["time"], self.own["stage"], self.earliest, rows)

    def _admit(self, name: str, values: np.ndarray) -> None:
        """Make sure of a column that can hold the values."""
        if name not in self.carried:
            column = np.empty((len(self.own["time"]), *values.shape[1:]), values.dtype)
            column[: self.size] = 1
            self.carried[name] = column
        elif (dtype := np.result_type(self.carried[name], values)) != self.carried[name].dtype:
            column = np.empty(self.carried[name].shape, dtype)
            column[: self.size] = self.carried[name][: self.size]
            self.carried[name] = column

    def append(self, ids: Prints, own: Columns, carried: Columns) -> np.ndarray:
        """Returns which of the ids were new."""
        if self.size + len(ids) > len(self.own["time"]):
            self._rebuild(len(ids))
        for name, values in carried.items():
            self._admit(name, values)
        self.own["stage"][self.size : self.size + len(ids)] = PENDING
        earlier = enter_rows(*self._index(), self.size, ids, self.repeats)
        is_new = earlier < 0
        added = len(ids) if self.repeats else int(np.count_nonzero(is_new))
        rows = slice(self.size, self.size + added)
        if self.repeats:
            own = own | {"earlier": earlier}
        for columns, given in ((self.own, own), (self.carried, carried)):
            for name, values in given.items():
                columns[name][rows] = values if added == len(ids) else values[is_new]
        for name in self.carried.keys() - carried.keys():
            self.carried[name][rows] = 1
        self.size += added
        self.note(np.arange(rows.start, rows.stop))
        return is_new

    def find(self, ids: Prints) -> Ints:
        return find_rows(*self._index(), ids, self.repeats)

    def up_to(self, until: int, pending: bool) -> Ints:
        earliest = self.earliest[int(pending)]
        return _up_to(self.own["time"], self.own["stage"], self.size, earliest, pending, until)

    def drop(self, until: int, pending: bool) -> tuple[int, int]:
        rows = self.up_to(until, pending)
        if not len(rows):
            return 0, NEVER
        self.own["stage"][rows] = GONE
        return len(rows), int(self.own["time"][rows].max())

    def dump(self) -> dict[str, Any]:
        live = self.live()
        own = {name: self.own[name][: self.size][live] for name in self.own if name != "earlier"}
        carried = {name: packed(column[: self.size][live]) for name, column in self.carried.items()}
        return {"own": own, "carried": carried}

    def restore(self, fields: dict[str, Any]) -> None:
        # Kernels trust these shapes, so the columns go in as any others do.
        own = dict(fields["own"])
        ids = np.array(own.pop("id"), np.uint64).reshape(-1, 2)
        if own.keys() != self.own.keys() - {"id", "earlier"}:
            raise ValueError("the join's rows lack a column")
        if not np.isin(own["stage"], (PENDING, RELEASED, UNOBSERVABLE)).all():
            raise ValueError("a row of the join is at an unknown stage")
        carried = {name: unpacked(saved) for name, saved in fields["carried"].items()}
        check_lengths(id=ids, **own, **carried)
        if not ((own["time"] >= EARLIEST) & (own["time"] <= LATEST)).all():
            raise ValueError("a row of the join is off the calendar")
        self.append(ids, own, carried)


class MemoryStore:
    """A `JoinStore` in NumPy columns."""

    def __init__(self) -> None:
        self._predictions, self._parked = _Table(repeats=False), _Table(repeats=True)

    def _marks(self) -> Marks:
        return Marks(*map(self._predictions.own.__getitem__, Marks._fields))

    def insert(self, ids: Prints, times: Ints, stages: np.ndarray, columns: Columns) -> np.ndarray:
        table = self._predictions
        is_new = table.append(ids, {"time": times, "stage": stages}, columns)
        rows = slice(table.size - np.count_nonzero(is_new), table.size)
        table.own["label"][rows], table.own["label_time"][rows] = NO_LABEL, NEVER
        return is_new

    def find(self, ids: Prints) -> tuple[Ints, Marks]:
        return self._predictions.find(ids), self._marks()

    def save(self, marks: Marks) -> None:
        """The marks are the columns themselves, so they are already changed."""

    def due(self, until: int) -> Iterator[tuple[Marks, Columns]]:
        table = self._predictions
        due = table.up_to(until, pending=True)
        if not len(due):
            return
        due = due[np.argsort(table.own["time"][due], kind="stable")]
        for start in range(0, len(due), MAX_RELEASED):
            rows = due[start : start + MAX_RELEASED]
            yield self._taken(rows)
            table.own["stage"][rows] = RELEASED
            table.note(rows)

    def forget(self, until: int) -> tuple[int, int]:
        return self._predictions.drop(until, pending=False)

    def park(self, ids: Prints, times: Ints, labels: np.ndarray) -> None:
        self._parked.append(ids, {"time": times, "label": labels}, {})

    def claim(self, ids: Prints) -> tuple[Ints, Ints, np.ndarray]:
        own = self._parked.own
        newest = self._parked.find(ids)
        positions = np.flatnonzero(newest >= 0)
        rows, owners = _chains(own["earlier"], own["stage"], newest[positions], positions)
        return owners, own["time"][rows], own["label"][rows]

    def drop_parked(self, until: int) -> tuple[int, int]:
        return self._parked.drop(until, pending=True)

    def has_parked(self, ids: Prints) -> np.ndarray:
        """True for each id that has a parked label, and for some that had one."""
        return self._parked.find(ids) >= 0

    def holds_older(self, ids: Prints, predictions_until: int, labels_until: int) -> np.ndarray:
        """True for each id that has a prediction, or a parked label, up to that time."""
        rows, parked = self._predictions.find(ids), self._parked
        is_old = rows >= 0
        is_old[is_old] = self._predictions.own["time"][rows[is_old]] <= predictions_until
        if len(old_labels := parked.up_to(labels_until, pending=True)):
            is_old |= np.isin(parked.find(ids), parked.find(parked.own["id"][old_labels]))
        return is_old

    @property
    def nbytes(self) -> int:
        return sum(
            table.slots.nbytes
            + sum(column[: table.size].nbytes for column in (table.own | table.carried).values())
            for table in (self._predictions, self._parked)
        )

    def rows(self) -> tuple[tuple[Marks, Columns], int, np.ndarray]:
        """The pending predictions, how many others are remembered, and the parked labels."""
        table, parked = self._predictions, self._parked
        pending = self._taken(table.up_to(LATEST, pending=True))
        labels = parked.own["label"][parked.up_to(LATEST, pending=True)]
        return pending, len(table.up_to(LATEST, pending=False)), labels

    def _taken(self, rows: Ints) -> tuple[Marks, Columns]:
        marks = Marks._make(column[rows] for column in self._marks())
        return marks, {name: column[rows] for name, column in self._predictions.carried.items()}

    def dump(self) -> dict[str, Any]:
        return {"predictions": self._predictions.dump(), "parked": self._parked.dump()}

    def restore(self, fields: dict[str, Any]) -> None:
        self._predictions.restore(fields["predictions"])
        self._parked.restore(fields["parked"])


@kernel()
def _chains(earlier: Ints, stage: np.ndarray, newest: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """Remove every row of some ids. Returns them, each id's oldest first, and whose they are."""
    count = 0
    for row in newest:
        while row >= 0:
            count += stage[row] != GONE
            row = earlier[row]
    rows, owners = np.empty(count, np.int64), np.empty(count, np.int64)
    for i in range(len(newest) - 1, -1, -1):
        row = newest[i]
        while row >= 0:
            if stage[row] != GONE:
                count -= 1
                rows[count], owners[count], stage[row] = row, positions[i], GONE
            following, earlier[row] = earlier[row], -1
            row = following
    return rows, owners
