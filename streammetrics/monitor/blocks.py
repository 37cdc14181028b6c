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
_EXTRA, _STAGES, _PENDING, _ENDED = (f"json_extract(value, '$[{i}]')" for i in range(4))
_DESCRIBED = (  # the columns of `blocks` from `size` on
    f"length({_STAGES}), {_STAGES}, nullif({_PENDING}, {FOREVER}), nullif({_ENDED}, {FOREVER})"
)

Place = tuple[int, int]  # a row's time and number


class Rows(NamedTuple):
    """A row's `number` is its block's, and then its place there. Numbers rise as rows are added."""

    number: Ints
    time: Ints
    stage: np.ndarray

    def take(self, which: Any) -> Rows:
        return Rows._make(column[which] for column in self)

    def keep(self, is_kept: np.ndarray) -> Rows:
        return self if is_kept.all() else self.take(is_kept.nonzero()[0])


class _Read(NamedTuple):
    """Runs of rows, and the bytes of some of their columns, end to end."""

    firsts: Ints
    sizes: Ints
    layouts: Ints
    widths: Ints
    stages: np.ndarray
    columns: list[np.ndarray]

    def locate(self, wanted: Ints, in_bytes: bool = False) -> tuple[Ints, Ints]:
        """The run of each of these rows, or -1; and how many rows, or bytes of data, precede it."""
        widths = self.widths if in_bytes else np.ones_like(self.widths)
        return _locate(self.firsts, self.sizes, widths, wanted)


@kernel()
def _locate(firsts: Ints, sizes: Ints, widths: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    starts = (sizes * widths).cumsum() - sizes * widths
    runs, offsets, run = np.empty_like(wanted), np.empty_like(wanted), 0
    for i, row in enumerate(wanted):
        if not 0 <= row - firsts[run] < sizes[run]:  # most rows are in the run of the one before
            run = max(np.searchsorted(firsts, row, "right") - 1, 0)
        runs[i] = run if 0 <= row - firsts[run] < sizes[run] else -1
        offsets[i] = starts[run] + (row - firsts[run]) * widths[run]
    return runs, offsets


@kernel()
def _cover(rising: Ints, max_gap: int) -> tuple[Ints, Ints]:
    """The first rows and the sizes of runs that hold these rows, each within a block."""
    firsts, sizes, run = np.empty_like(rising), np.empty_like(rising), -1
    for i, row in enumerate(rising):
        if i == 0 or row - rising[i - 1] > max_gap or (row ^ rising[i - 1]) >> BLOCK_BITS:
            run += 1
            firsts[run] = row
        sizes[run] = row - firsts[run] + 1
    return firsts[: run + 1], sizes[: run + 1]


@kernel()
def _find_earliest(times: Ints, stages: np.ndarray, sizes: Ints) -> Ints:
    """For blocks of these sizes, the earliest time of a PENDING row, and of any other."""
    earliest, start = np.empty((len(sizes), 2), np.int64), 0
    for block, size in enumerate(sizes):
        pending = ended = FOREVER
        for row in range(start, start + size):
            pending = min(pending, times[row] if stages[row] == PENDING else FOREVER)
            ended = min(ended, times[row] if stages[row] > PENDING else FOREVER)
        earliest[block, 0], earliest[block, 1], start = pending, ended, start + size
    return earliest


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


def _rising(values: Ints) -> Ints:
    return np.sort(values) if (values[1:] < values[:-1]).any() else values


def _blocks_of(rows: Ints) -> Ints:
    return _cover(_rising(rows), WHOLE_BLOCK)[0] >> BLOCK_BITS


def _describe(extra: Ints, times: Ints, stages: np.ndarray, sizes: Ints) -> str:
    """JSON with a list for each block: something extra, and then what `_DESCRIBED` reads."""
    text, edges = (stages + _DIGIT).tobytes().decode(), pairwise([0, *sizes.cumsum().tolist()])
    earliest = _find_earliest(times, stages, sizes).T.tolist()
    listed = zip(extra.tolist(), (text[start:end] for start, end in edges), *earliest, strict=True)
    return msgspec.json.encode([*listed]).decode()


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
        return self._read(*_cover(_rising(wanted), _MAX_GAP), *columns)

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
        return positions[is_found], Rows(guesses, times[at], read.stages[at]).keep(is_found)

    def columns(self, rows: Ints) -> Iterator[tuple[Ints, Columns]]:
        """For each layout among some rows: their positions, and what they carry."""
        if not len(rows):
            return
        read = self._read_rows(rows, "data")
        runs, starts = read.locate(rows, in_bytes=True)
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
            yield rows.keep(wanted), (following[0], following[1] - self._base << BLOCK_BITS)
            count = min(2 * count, _SCANNED_BLOCKS)

    def count(self, stage: int, stretch: Stretch) -> int:
        return sum(len(rows.time) for rows, _ in self._scan(stage, stretch))

    def in_order(self, stage: int, after: Place, end: int, limit: int, may_stop: bool) -> Rows:
        """The first rows at a stage between a place and a time, by time and then by number.

        With `may_stop`, it gives fewer rather than read for long.
        """
        parts, held = [Rows(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.uint8))], 0
        for turn, (rows, following) in enumerate(self._scan(stage, (after[0], end))):
            parts.append(rows := rows.keep(~_is_before(rows, (after[0], after[1] + 1))))
            held += len(rows.time)
            is_long = may_stop and turn * _SCANNED_BLOCKS >= MAX_BLOCKS
            if held >= limit or is_long:
                sure = [_is_before(part, following) for part in parts]
                if sum(map(np.count_nonzero, sure)) >= (1 if is_long else limit):
                    parts = [*map(Rows.keep, parts, sure)]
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
        starts, first, width = np.arange(0, len(times), room), self._base + block, data.shape[1]
        sizes, latest = np.minimum(len(times) - starts, room), np.maximum.reduceat(times, starts)
        self._db.execute(
            f"insert or replace into blocks select ? + key, ?, ?, ?, ?, {_EXTRA}, {_DESCRIBED} "
            "from json_each(?)",
            (
                first,
                self._model,
                self._owner,
                layout,
                width,
                _describe(latest, times, stages, sizes),
            ),
        )
        self._db.execute(
            "insert or replace into columns select ?1 + key, substr(?3, 1 + value * 8, ?2 * 8), "
            "substr(?4, 1 + value * 16, ?2 * 16), substr(?5, 1 + value * ?6, ?2 * ?6) "
            "from json_each(?7)",
            (first, room, times.data, ids.data, data.data, width, str(starts.tolist())),
        )

    def move(self, rows: Ints, stage: int) -> int:
        """Put distinct rows at a stage other than PENDING. Returns how many blocks they are in."""
        touched = _blocks_of(rows := _rising(rows))
        blocks = np.setdiff1d(touched, self._move_whole(touched, rows, stage), assume_unique=True)
        for start in range(0, len(blocks), _SCANNED_BLOCKS):
            some = blocks[start : start + _SCANNED_BLOCKS]
            read = self._read_blocks(some, "times")
            first, end = rows.searchsorted([some[0] << BLOCK_BITS, some[-1] + 1 << BLOCK_BITS])
            runs, places = read.locate(rows[first:end])
            read.stages[places[runs >= 0]] = stage
            times = read.columns[0].view(np.int64)
            self._db.execute(
                "insert or replace into blocks select blocks.id, model, owner, layout, width, "
                f"latest, {_DESCRIBED} from json_each(?) cross join blocks on blocks.id = {_EXTRA}",
                (_describe(self._base + some, times, read.stages, read.sizes),),
            )
        return len(touched)

    def _move_whole(self, blocks: Ints, rows: Ints, stage: int) -> Ints:
        """Move the blocks that have only these rows, all PENDING, unread. Returns them."""
        counts = np.diff(rows.searchsorted(blocks << BLOCK_BITS), append=len(rows))
        query = (
            f"select blocks.id as id from json_each(?) cross join blocks on blocks.id = ? + "
            f"(value >> {BLOCK_BITS}) where size = value & {WHOLE_BLOCK} "
            f"and not stages glob '*[^{PENDING}]*'"
        )
        listed = str((blocks << BLOCK_BITS | counts).tolist())
        [whole] = numbers(self._db, "id", query, listed, self._base)
        ended = "null" if stage == GONE else "pending"
        self._db.execute(
            f"update blocks set stages = replace(stages, '{PENDING}', '{stage}'), "
            f"ended = {ended}, pending = null where id in (select value from json_each(?))",
            (str(whole),),
        )
        return np.array(whole, np.int64) - self._base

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
            blocks += self.move(rows.number, GONE)
            dropped += len(rows.number)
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
    for name in ("number", "time"):
        if ((column := getattr(rows, name))[1:] < column[:-1]).any():
            rows = rows.take(column.argsort(kind="stable"))
    return rows.take(slice(limit))
