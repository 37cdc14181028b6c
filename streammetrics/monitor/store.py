"""The SQLite file behind a monitor: its layout, its one writer and its readers."""

from __future__ import annotations

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from .errors import StoreError

Database = sqlite3.Connection
SCHEMA_VERSION = 3
APPLICATION_ID = 0x534D4D4E
BUSY_SECONDS = 5
PAGE_BYTES = 16384
MIN_SQLITE = (3, 24)  # for upserts, which must name their conflict target before 3.35

# Times are microseconds since 1970. Bulky columns come last, so that a scan does not read them.
_INCIDENTS = """
create table incidents (
    id integer primary key autoincrement, model integer, since integer, until integer, body blob);
create index incidents_by_end on incidents (model, until);
create index alerts_by_incident on alerts (incident, until);
"""
_JOINS = """
-- A join's rows, a few hundred to a block. `owner` is a model and one of its three tables.
-- `stages` has a digit for each row. `pending` is the earliest time of a pending row, and `ended`
-- of any other that is not gone. `columns` never changes, except as the last block fills up.
create table blocks (
    id integer primary key, model integer, owner integer, layout integer, width integer,
    latest integer, size integer, stages text, pending integer, ended integer);
create index blocks_pending on blocks (owner, pending, id, latest) where pending is not null;
create index blocks_ended on blocks (owner, ended, id, latest) where ended is not null;
create index blocks_gone on blocks (owner) where coalesce(pending, ended) is null;
create table columns (id integer primary key, times blob, ids blob, data blob);
create trigger block_deleted after delete on blocks
    begin delete from columns where id = old.id; end;
create table dictionary (
    model integer, owner integer, code integer, latest integer, text text, unique (owner, code));
create index dictionary_by_time on dictionary (owner, latest);
"""
_SCHEMA = f"""
create table models (id integer primary key, name text not null unique);

-- A model's metadata, and the checkpoints of its join and of its alert rules.
create table saved (model integer, name text, value blob, primary key (model, name));

-- States, which never change. Rows with one span and start add up; span 0 is the whole lifetime,
-- and span -1 the events that no other span has.
-- Large `slices` are compressed with Zstandard, and `size` is from before that.
-- A rolled row is also part of some row of the next longer span.
create table states (
    id integer primary key autoincrement, model integer, span integer, start integer,
    rolled integer, count integer, size integer, total blob, slices blob);
create index states_by_time on states (model, span, start, rolled, count, size);
create index states_unrolled on states (model, span, start) where rolled = 0;

-- What makes a retry count once.
create table receipts (model integer, feed text, key blob, time integer, digest blob, receipt blob,
    first integer, last integer, unique (model, feed, key));
create table senders (model integer, name text, time integer, events integer, sequences blob,
    stopped integer,
    primary key (model, name));
create index senders_by_time on senders (model, time);

create table dead_letters (
    model integer, number integer, time integer, feed text, origin text, reason text, event blob,
    primary key (model, number));
create table alerts (
    id integer primary key autoincrement, model integer, identity text, since integer,
    until integer, fired blob, resolved blob, incident integer);
create index alerts_by_time on alerts (model, since);
create index alerts_firing on alerts (model, identity) where until is null;
create table outbox (id integer primary key autoincrement, model integer, alert blob);
{_INCIDENTS}{_JOINS}"""
# By the version that is found. The receipts of version 1 do not tell the times of their events.
_UPGRADES = {
    1: f"""
alter table receipts add first integer; alter table receipts add last integer;
alter table alerts add incident integer; {_INCIDENTS}{_JOINS}""",
    2: _JOINS,
}
OLD_JOIN_TABLES = ("predictions", "carried", "parked")  # until `migrate_join` has emptied them
MODEL_TABLES = ("saved", "states", "blocks", "dictionary", "receipts", "senders", *OLD_JOIN_TABLES)


class Store:
    """Holds a state folder for one monitor. Only the writer's thread may use `writer`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "monitor.sqlite"
        self._open: list[Database] = []
        self._idle: list[Database] = []
        _check_sqlite()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            # A lock that SQLite takes works on every system, and goes with a killed process.
            lock = self._connect(folder / "lock", timeout=0)
            lock.executescript("pragma journal_mode = off; begin exclusive")
            self.writer = self._connect(self.path)
            self.writer.execute(f"pragma page_size = {PAGE_BYTES}")
            self._prepare(self.writer)
        except (OSError, sqlite3.Error, ValueError) as error:
            self.close()
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise StoreError(
                    f"Another monitor is using {folder}. Stop it, or choose another state folder."
                ) from None
            reason = str(getattr(error, "strerror", error)).rstrip(".")
            raise StoreError(f"{folder} cannot hold this monitor's state: {reason}.") from None

    def _connect(self, path: Path, timeout: float = BUSY_SECONDS) -> Database:
        db = sqlite3.connect(path, timeout, isolation_level=None, check_same_thread=False)
        self._open.append(db)
        return db

    @staticmethod
    def _prepare(db: Database) -> None:
        found = one(db, "pragma application_id"), one(db, "pragma user_version")
        is_new = not one(db, "select count(*) from sqlite_master")
        if not is_new and not (found[0] == APPLICATION_ID and 1 <= found[1] <= SCHEMA_VERSION):
            raise StoreError(
                f"its store has layout version {found[1]}, and this streammetrics reads version "
                f"{SCHEMA_VERSION}. Use the release that wrote it, or another state folder"
            )
        if is_new:
            db.execute("pragma auto_vacuum = incremental")  # to give free space back
        db.executescript(
            "pragma journal_mode = wal; pragma synchronous = full; pragma cache_size = -16384;"
            "pragma journal_size_limit = 67108864; pragma wal_autocheckpoint = 2000;"
            "pragma temp_store = memory; pragma secure_delete = off"
        )
        if is_new or found[1] < SCHEMA_VERSION:
            db.executescript(
                f"begin; {_SCHEMA if is_new else _UPGRADES[found[1]]}"
                f"pragma application_id = {APPLICATION_ID};"
                f"pragma user_version = {SCHEMA_VERSION}; commit"
            )

    @contextmanager
    def writing(self) -> Iterator[Database]:
        """One transaction, which is on the disk when the block ends."""
        self.writer.execute("begin immediate")
        try:
            yield self.writer
            self.writer.execute("commit")
        except BaseException:
            self.writer.rollback()
            raise

    @contextmanager
    def reading(self) -> Iterator[Database]:
        """The store as of one commit. It never waits for the writer."""
        try:
            db = self._idle.pop()
        except IndexError:
            db = self._connect(self.path)
        db.execute("begin")
        try:
            yield db
        finally:
            db.rollback()
            self._idle.append(db)

    def free_log(self) -> None:
        """Give the write-ahead log's room back to the disk, if its pages fit in the file."""
        self.writer.execute("pragma busy_timeout = 0")  # a reader, such as a backup, may take long
        with suppress(sqlite3.Error):
            self.writer.execute("pragma wal_checkpoint(truncate)")
        self.writer.execute(f"pragma busy_timeout = {BUSY_SECONDS * 1000}")

    @property
    def nbytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.parent.glob(f"{self.path.name}*"))

    def close(self) -> None:
        while self._open:
            self._open.pop().close()


def _check_sqlite() -> None:
    with closing(sqlite3.connect(":memory:")) as db, suppress(sqlite3.OperationalError):
        if sqlite3.sqlite_version_info >= MIN_SQLITE and one(db, "select json_array()"):
            return
    raise StoreError(
        f"The monitor needs SQLite {MIN_SQLITE[0]}.{MIN_SQLITE[1]} or later with JSON functions, "
        f"which this Python's SQLite {sqlite3.sqlite_version} is not. Use a newer build of Python."
    )


def number_series(model: int) -> range:
    """What stands for a joined model's number, in `states`, in each of its further series."""
    return range(-8 * model, -8 * model + 8)


def is_disk_full(error: BaseException) -> bool:
    """A quota, or a shared-memory file that cannot grow, shows as an I/O error."""
    codes = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE
    return getattr(error, "sqlite_errorcode", None) in codes


@contextmanager
def as_store_error() -> Iterator[None]:
    """Make a failure to write a file beside the store the same as one to write the store."""
    try:
        yield
    except OSError as error:
        failure = sqlite3.OperationalError(error.strerror)
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        failure.sqlite_errorcode = sqlite3.SQLITE_FULL if is_full else sqlite3.SQLITE_IOERR
        raise failure from error


def has_table(db: Database, name: str) -> bool:
    return bool(one(db, "select count(*) from sqlite_master where name = ?", name))


def one(db: Database, query: str, *values: Any) -> Any:
    """The first value that a query gives, or None."""
    rows = db.execute(query, values).fetchall()
    return rows[0][0] if rows else None


def numbers(db: Database, columns: str, query: str, *values: Any) -> list[list[int]]:
    """Whole-number `columns` of a query, as a list for each, with the rows in no promised order.

    They come as one row, because Python gives up the GIL for every row that it fetches, and on
    a busy monitor getting it back costs more than the row.
    """
    lists = ", ".join(f"json_group_array({name})" for name in columns.split(","))
    [found] = db.execute(f"select {lists} from ({query})", values)
    return [*map(msgspec.json.decode, found)]


def load(db: Database, model: int, name: str) -> bytes | None:
    return one(db, "select value from saved where model = ? and name = ?", model, name)


def save(db: Database, model: int, name: str, value: bytes) -> None:
    db.execute(
        "insert into saved values (?, ?, ?) "
        "on conflict (model, name) do update set value = excluded.value",
        (model, name, value),
    )
