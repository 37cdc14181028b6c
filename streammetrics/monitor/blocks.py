"""A table of rows with ids, times and stages, kept in the store as appended blocks of columns."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..core.layout import Ints
from ..formulas.jit import kernel
from ..streams.join_ids import Prints
from ..streams.join_rules import PENDING
from ..streams.stored import Columns
from ..streams.watermark import FOREVER, NEVER
from .history import Stretch
from .id_index import BLOCK_BITS, ROW_BITS, WHOLE_BLOCK, IdIndex
from .records import Records
from .store import PAGE_BYTES, Database, numbers, one

GONE = 0
MAX_BLOCKS = 4096  # that one step reads, drops or frees
_SCANNED_BLOCKS = 256  # at a time, at most
_BLOCK_BYTES = PAGE_BYTES - 64  # so that a block and its bookkeeping fill one page
_MAX_GAP = 32  # rows between two that are wanted, which cost less to read than to skip
_OWNER_BITS = 40  # of a block's id that are its number. The rest say whose it is.
_WIDTHS = {"times": "8", "ids": "16", "data": "width"}
_DIGIT = ord("0")

Place = tuple[int, int]  # a row's time and number


class Rows(NamedTuple):
    """A row's `number` is its block's, and then its place there. Numbers rise as rows are added."""

    number: Ints
    time: Ints
    stage: np.ndarray

    def take(self, which: Any) -> Rows:
        return Rows._make(column[which] for column in self)


class _Read(NamedTuple):
    """Runs of rows, and the bytes of some of their columns, end to end."""

    firsts: Ints
    sizes: Ints
    layouts: Ints
    widths: Ints
    stages: np.ndarray
    columns: list[np.ndarray]

    def locate(self, wanted: Ints) -> tuple[Ints, Ints]:
        """The run of each of these rows, or -1; and the row's position among those read."""
        runs = self.firsts.searchsorted(wanted, "right") - 1
        places = wanted - self.firsts[runs]
        starts = self.sizes.cumsum() - self.sizes
        return np.where(places < self.sizes[runs], runs, -1), starts[runs] + places


@kernel()
def _unhex(text: np.ndarray) -> np.ndarray:
    data = np.empty(len(text) // 2, np.uint8)
    for i in range(len(data)):
        high, low = text[2 * i], text[2 * i + 1]
        data[i] = ((high & 15) + 9 * (high >> 6)) << 4 | ((low & 15) + 9 * (low >> 6))
    return data


def _expand(firsts: Ints, sizes: Ints) -> Ints:
    """Every number of these runs."""
    return np.repeat(firsts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())


def _starts(values: Ints) -> Ints:
    """Where each run of equal values starts."""
    return np.flatnonzero(np.r_[len(values) > 0, values[1:] != values[:-1]])


def _headers(rows: Rows, starts: Ints) -> Iterator[tuple[str, int | None, int | None]]:
    """For the blocks that start at these rows: stages, earliest pending time, earliest other."""
    text, edges = (rows.stage + _DIGIT).tobytes().decode(), [*starts.tolist(), len(rows.time)]
    pending, ended = (
        [None if time == FOREVER else time for time in earliest.tolist()]
        for among in (rows.stage == PENDING, rows.stage > PENDING)
        for earliest in [np.minimum.reduceat(np.where(among, rows.time, FOREVER), starts)]
    )
    return zip((text[a:b] for a, b in pairwise(edges)), pending, ended, strict=True)


def _earliest(stage: int) -> str:
    return "pending" if stage == PENDING else "ended"


class Blocks:
    """One of a model's tables. Only a row's stage ever changes. A block goes once all are GONE.

    It outlasts transactions, and a rollback needs nothing of it. Making it reads every id.
    """

    def __init__(self, db: Database, model: int, table: int) -> None:
        self._db, self._model, self._owner = db, model, model << 2 | table
        self._base = self._owner << _OWNER_BITS
        self._own = f"id between {self._base} and {self._base + (1 << _OWNER_BITS) - 1}"
        self._records = Records(db, model, self._owner)
        folder = Path(one(db, "select file from pragma_database_list where name = 'main'")).parent
        self._size = 0  # rows, of which some may have been rolled back
        blocks = self._list_blocks()
        self.index = IdIndex(folder, self._list_blocks, self._size)
        for start in range(0, len(blocks), MAX_BLOCKS):
            read = self._read_blocks(blocks[start : start + MAX_BLOCKS], "ids")
            ids = read.columns[0].view(np.uint64).reshape(-1, 2)
            self.index.add(ids, _expand(read.firsts, read.sizes))

    def _list_blocks(self) -> Ints:
        ids, sizes = numbers(self._db, "id, size", f"select id, size from blocks where {self._own}")
        self._size = sum(sizes)
        return np.sort(np.array(ids, np.int64)) - self._base

    # Reading

    def _read(self, firsts: Ints, sizes: Any, *columns: str) -> _Read:
        """What there is of some rising runs, each within a block.

        It comes as one row of text, since Python gives up the GIL for every row that it fetches.
        """
        place, size = f"(value >> {BLOCK_BITS} & {WHOLE_BLOCK})", f"(value & {WHOLE_BLOCK})"
        parts = [
            f"substr(stages, 1 + {place}, {size})",
            *(
                f"hex(substr({name}, 1 + {place} * {_WIDTHS[name]}, {size} * {_WIDTHS[name]}))"
                for name in columns
            ),
        ]
        listed = f"value >> {BLOCK_BITS}", f"min({size}, size - {place})", "layout", "width"
        wanted = [f"json_group_array({each})" for each in listed]
        wanted += [f"cast(group_concat({each}, '') as blob)" for each in parts]
        [found] = self._db.execute(
            f"select {', '.join(wanted)} from json_each(?) "
            f"cross join blocks on blocks.id = ? + (value >> {2 * BLOCK_BITS}) "
            f"cross join columns on columns.id = blocks.id where {place} < size",
            (msgspec.json.encode((firsts << BLOCK_BITS | sizes).tolist()).decode(), self._base),
        )
        firsts, sizes, layouts, widths = (
            np.array(msgspec.json.decode(each), np.int64) for each in found[:4]
        )
        stages, *texts = (np.frombuffer(each or b"", np.uint8) for each in found[4:])
        return _Read(firsts, sizes, layouts, widths, stages - _DIGIT, [*map(_unhex, texts)])

    def _read_blocks(self, blocks: Ints, *columns: str) -> _Read:
        return self._read(blocks << BLOCK_BITS, WHOLE_BLOCK, *columns)

    def _read_rows(self, wanted: Ints, *columns: str) -> _Read:
        rising = np.sort(wanted)
        is_apart = (np.diff(rising) > _MAX_GAP) | (np.diff(rising >> BLOCK_BITS) > 0)
        firsts, lasts = rising[np.r_[True, is_apart]], rising[np.r_[is_apart, True]]
        return self._read(firsts, lasts - firsts + 1, *columns)

    def _rows_of(self, blocks: Ints) -> Rows:
        read = self._read_blocks(np.sort(blocks), "times")
        return Rows(_expand(read.firsts, read.sizes), read.columns[0].view(np.int64), read.stages)

    def _guess(self, ids: Prints) -> tuple[Ints, Ints]:
        """What the index has for these ids: a position among them, and a whole row number."""
        positions, low = self.index.find(ids)
        if not len(low):
            return positions, low
        first, last = (
            (one(self._db, f"select {end}(id) from blocks where {self._own}") or self._base)
            - self._base
            for end in ("min", "max")
        )
        shift = ROW_BITS - BLOCK_BITS
        laps = np.arange(first >> shift, (last >> shift) + 1)
        positions, rows = np.tile(positions, len(laps)), ((laps << ROW_BITS)[:, None] | low).ravel()
        is_whole = (rows & WHOLE_BLOCK) == WHOLE_BLOCK
        sizes = np.where(is_whole, WHOLE_BLOCK, 1)
        return positions.repeat(sizes), _expand(rows - WHOLE_BLOCK * is_whole, sizes)

    def find(self, ids: Prints) -> tuple[Ints, Rows]:
        """The rows of some distinct ids, in no order, and each one's position among the ids."""
        positions, guesses = self._guess(ids)
        if not len(guesses) or not len((read := self._read_rows(guesses, "times", "ids")).firsts):
            return positions[:0], Rows(guesses[:0], guesses[:0], np.empty(0, np.uint8))
        runs, at = read.locate(guesses)
        positions, guesses, at = positions[runs >= 0], guesses[runs >= 0], at[runs >= 0]
        times, held = read.columns[0].view(np.int64), read.columns[1].view(np.uint64)
        is_found = (held[2 * at] == ids[positions, 0]) & (held[2 * at + 1] == ids[positions, 1])
        is_found &= read.stages[at] != GONE
        return positions[is_found], Rows(guesses, times[at], read.stages[at]).take(is_found)

    def columns(self, rows: Ints) -> Iterator[tuple[Ints, Columns]]:
        """For each layout among some rows: their positions, and what they carry."""
        if not len(rows):
            return
        read = self._read_rows(rows, "data")
        runs, _ = read.locate(rows)
        lengths = read.sizes * read.widths
        starts = (lengths.cumsum() - lengths)[runs] + (rows - read.firsts[runs]) * read.widths[runs]
        for layout in np.unique(read.layouts).tolist():
            own = np.flatnonzero((read.layouts == layout)[runs])
            yield own, self._records.unpack(layout, read.columns[0], starts[own])

    def width(self, row: int) -> int:
        """The bytes that a row carries."""
        query = "select width from blocks where id = ?"
        return one(self._db, query, self._base + (row >> BLOCK_BITS))

    def earliest(self, stage: int) -> int:
        """The first time of a PENDING row, or else of any other."""
        name = _earliest(stage)
        query = f"select min({name}) from blocks where owner = ? and {name} is not null"
        time = one(self._db, query, self._owner)
        return FOREVER if time is None else time

    def _scan(self, stage: int, stretch: Stretch) -> Iterator[tuple[Rows, Place]]:
        """The rows of a stretch at a stage, in parts. Later parts have none before the place."""
        name, (start, end) = _earliest(stage), stretch
        query = (
            f"select {name}, id from blocks where owner = ? and ({name}, id) >= (?, ?) "
            f"and {name} < ? and latest >= ? and instr(stages, '{stage}') "
            f"order by {name}, id limit ?"
        )
        following, count = (NEVER, 0), _SCANNED_BLOCKS // 16
        while following[0] < FOREVER:
            values = self._owner, *following, end, start, count + 1
            found = sorted(zip(*numbers(self._db, f"{name}, id", query, *values), strict=True))
            if not found:
                return
            following = found.pop() if len(found) > count else (FOREVER, self._base)
            rows = self._rows_of(np.array([block for _, block in found]) - self._base)
            wanted = (rows.stage == stage) & (start <= rows.time) & (rows.time < end)
            yield rows.take(wanted), (following[0], following[1] - self._base << BLOCK_BITS)
            count = min(2 * count, _SCANNED_BLOCKS)

    def count(self, stage: int, stretch: Stretch) -> int:
        return sum(len(rows.time) for rows, _ in self._scan(stage, stretch))

    def in_order(self, stage: int, after: Place, end: int, limit: int, may_stop: bool) -> Rows:
        """The first rows at a stage between a place and a time, by time and then by number.

        With `may_stop`, it gives fewer rather than read for long.
        """
        parts, held = [Rows(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint8))], 0
        for turn, (rows, following) in enumerate(self._scan(stage, (after[0], end))):
            parts.append(rows := rows.take(~_is_before(rows, (after[0], after[1] + 1))))
            held += len(rows.time)
            is_long = may_stop and turn * _SCANNED_BLOCKS >= MAX_BLOCKS
            if held >= limit or is_long:
                sure = [_is_before(part, following) for part in parts]
                if sum(map(np.count_nonzero, sure)) >= (1 if is_long else limit):
                    parts = [*map(Rows.take, parts, sure)]
                    break
            if held > 4 * limit:
                parts, held = [_first(parts, limit)], limit
        return _first(parts, limit)

    # Writing

    def append(
        self,
        ids: Prints,
        times: Ints,
        stages: np.ndarray,
        columns: Columns,
        era: int = 0,
        unused: int = 0,
    ) -> int:
        """Rows go in by time, so that what is due is in few blocks. The last block is filled up.

        No two eras share a block. So that no number is used twice, pass what the last call
        returned as `unused`.
        """
        layout, data = self._records.pack(columns, int(times.max()), era)
        width = data.shape[1]
        given = [times, np.ascontiguousarray(ids), data, stages]
        if (times[1:] < times[:-1]).any():
            order = times.argsort(kind="stable")
            given = [column.take(order, 0) for column in given]
        room = min(max(_BLOCK_BYTES // (24 + width), 1), WHOLE_BLOCK)
        block, held = self._find_end(layout, room, unused)
        places = held + np.arange(len(times))
        row_numbers = (block + places // room << BLOCK_BITS) + places % room
        self.index.add(given[1], row_numbers)
        self._size += len(times)
        if held:
            read = self._read_blocks(np.array([block]), "times", "ids", "data")
            given = [
                np.concatenate((old.view(new.dtype).reshape(held, *new.shape[1:]), new))
                for old, new in zip([*read.columns, read.stages], given, strict=True)
            ]
        self._write(block, room, layout, *given)
        return int(row_numbers[-1] | WHOLE_BLOCK) + 1

    def _find_end(self, layout: int, room: int, unused: int) -> tuple[int, int]:
        """The block that new rows go in, and how many it has."""
        query = (
            "select id, size, layout = ? and coalesce(pending, ended) is not null from blocks "
            f"where {self._own} order by id desc limit 1"
        )
        found = self._db.execute(query, (layout,)).fetchall()
        last, size, is_open = found[0] if found else (self._base, 0, False)
        new = max(last - self._base + 1, unused + WHOLE_BLOCK >> BLOCK_BITS)
        if is_open and size < room and new == last - self._base + 1:
            return new - 1, size
        return new, 0

    def _write(self, block: int, room: int, layout: int, *given: np.ndarray) -> None:
        times, ids, data, stages = given
        starts = np.arange(0, len(times), room)
        latest = np.maximum.reduceat(times, starts).tolist()
        headers = _headers(Rows(times, times, stages), starts)
        listed = [(len(header[0]), *header) for header in headers]
        first = self._base + block
        self._db.execute(
            "insert or replace into blocks select ? + key, ?, ?, ?, ?, "
            + ", ".join(f"json_extract(value, '$[{i}]')" for i in range(5))
            + " from json_each(?)",
            (
                first,
                self._model,
                self._owner,
                layout,
                data.shape[1],
                msgspec.json.encode(
                    [(time, *each) for time, each in zip(latest, listed, strict=True)]
                ).decode(),
            ),
        )
        self._db.execute(
            "insert or replace into columns select ?1 + key, substr(?3, 1 + value * 8, ?2 * 8), "
            "substr(?4, 1 + value * 16, ?2 * 16), substr(?5, 1 + value * ?6, ?2 * ?6) "
            "from json_each(?7)",
            (first, room, times.data, ids.data, data.data, data.shape[1], str(starts.tolist())),
        )

    def move(self, moved: Ints, stage: int) -> None:
        """Put some rows at another stage."""
        blocks = np.unique((moved >> BLOCK_BITS)[_starts(moved >> BLOCK_BITS)])
        for start in range(0, len(blocks), MAX_BLOCKS):
            some = blocks[start : start + MAX_BLOCKS]
            read = self._read_blocks(some, "times")
            runs, at = read.locate(moved)
            read.stages[at[runs >= 0]] = stage
            times = read.columns[0].view(np.int64)
            headers = _headers(Rows(times, times, read.stages), read.sizes.cumsum() - read.sizes)
            listed = [(self._base + a, *b) for a, b in zip(some.tolist(), headers, strict=True)]
            self._db.execute(
                "insert or replace into blocks select blocks.id, model, owner, layout, width, "
                "latest, size, "
                + ", ".join(f"json_extract(value, '$[{i}]')" for i in (1, 2, 3))
                + " from json_each(?) cross join blocks on blocks.id = json_extract(value, '$[0]')",
                (msgspec.json.encode(listed).decode(),),
            )

    def drop(self, stage: int, stretch: Stretch, is_bounded: bool = True) -> int:
        """Drop the rows of a stretch that are at one stage. Returns how many."""
        name, left = _earliest(stage), f"replace(stages, '{stage}', '{GONE}')"
        # Most blocks are wholly inside the stretch, and need not be read.
        inside = (
            f"id in (select id from blocks where owner = ?1 and {name} >= ?2 and {name} < ?3 "
            f"and latest < ?3 and instr(stages, '{stage}') order by {name}, id limit ?4)"
        )
        values = self._owner, *stretch, MAX_BLOCKS if is_bounded else -1
        count = f"sum(size - length(replace(stages, '{stage}', '')))"
        query = f"select count(*), {count} from blocks where {inside}"
        [(blocks, dropped)] = self._db.execute(query, values)
        if blocks:
            others = f"case when stages glob '*[^{GONE}{PENDING}{stage}]*' then ended end"
            change = "pending = null" if stage == PENDING else f"ended = {others}"
            self._db.execute(f"update blocks set stages = {left}, {change} where {inside}", values)
        dropped = dropped or 0
        for rows, _ in self._scan(stage, stretch):
            if is_bounded and blocks >= MAX_BLOCKS:
                break
            self.move(rows.number, GONE)
            dropped += len(rows.number)
            blocks += len(_starts(rows.number >> BLOCK_BITS))
        return dropped

    def free_space(self) -> None:
        """Delete some blocks whose rows are gone. Call it only at the start of a transaction.

        The index then forgets no row that a rollback could bring back.
        """
        some = "select id, size from blocks where owner = ? and coalesce(pending, ended) is null"
        ids, sizes = numbers(self._db, "id, size", f"{some} limit ?", self._owner, MAX_BLOCKS)
        if ids:
            query = "delete from blocks where id in (select value from json_each(?))"
            self._db.execute(query, (str(ids),))
            self._size -= sum(sizes)
        self._records.forget(self.oldest())
        self.index.shrink(self._size)

    def oldest(self) -> int:
        """No row is before this time."""
        return min(self.earliest(PENDING), self.earliest(GONE))


def _is_before(rows: Rows, place: Place) -> np.ndarray:
    return (rows.time < place[0]) | ((rows.time == place[0]) & (rows.number < place[1]))


def _first(parts: list[Rows], limit: int) -> Rows:
    rows = Rows._make(map(np.concatenate, zip(*parts, strict=True)))
    rows = rows.take(rows.number.argsort(kind="stable"))
    return rows.take(rows.time.argsort(kind="stable")[:limit])
