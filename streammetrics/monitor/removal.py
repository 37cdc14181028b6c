"""Giving space back. A deleted model loses its name in one commit, and its rows a few at a time."""

from __future__ import annotations

from . import notices
from .errors import UnknownNameError
from .metadata import FeedMetadata, Metadata, number_model, read_metadata, write_metadata
from .store import Database, Store, number_series, one

_DELETED = "/deleted/"  # begins no model's name
MAX_ROWS, MAX_BULKY_ROWS, MAX_PAGES = 5_000, 100, 500  # in one commit
_BULKY = ("states", "carried")
_MAX_FREE_SHARE, _MIN_FREE_PAGES = 0.2, 64  # of the file, which is kept for new rows


def forget_model(db: Database, name: str, keep_positions: bool, has_outbox: bool) -> int:
    """Returns how many events the model had counted."""
    number = one(db, "select id from models where name = ?", name)
    if number is None or name.startswith(_DELETED):
        raise UnknownNameError(f"There is no model {name[:80]!r}, in the store or the settings.")
    notices.withdraw_all(db, number, name, has_outbox)
    db.execute("update models set name = ? || id where id = ?", (_DELETED, number))
    metadata = read_metadata(db, number)
    if keep_positions:
        feeds = metadata.feeds.items()
        kept = {feed: FeedMetadata(positions=each.positions) for feed, each in feeds}
        write_metadata(db, number_model(db, name), Metadata(feeds=kept))
    return metadata.counted - metadata.deleted


def purge_some(store: Store) -> bool:
    """Free some space, first a deleted model's. Returns whether there may be more."""
    number = one(store.writer, "select id from models where name like ?", f"{_DELETED}%")
    if number is None:
        return _trim(store)
    with store.writing() as db:
        if any(_delete_rows(db, each) for each in (number, *number_series(number))) or _shrink(db):
            return True
        db.execute("delete from models where id = ?", (number,))
    store.free_log()
    return True


def _trim(store: Store) -> bool:
    """Shrink a file of which much is free, as after a join has dropped its rows."""
    free, pages = (one(store.writer, f"pragma {name}_count") for name in ("freelist", "page"))
    spare = max(_MAX_FREE_SHARE * pages, _MIN_FREE_PAGES)
    if free <= spare or not one(store.writer, "pragma auto_vacuum"):
        return False
    with store.writing() as db:
        _shrink(db)
    if free - MAX_PAGES <= spare:  # the file is cut only when the log is written into it
        store.free_log()
    return True


def _delete_rows(db: Database, model: int) -> bool:
    tables = (
        "select m.name from sqlite_master m, pragma_table_info(m.name) c "
        "where m.type = 'table' and c.name = 'model'"
    )
    keys = "select group_concat(name) from pragma_table_info(?) where pk"
    for (table,) in db.execute(tables).fetchall():
        key = one(db, keys, table) or "rowid"
        limit = MAX_BULKY_ROWS if table in _BULKY else MAX_ROWS
        some = f"select {key} from {table} where model = ? limit ?"
        if db.execute(f"delete from {table} where ({key}) in ({some})", (model, limit)).rowcount:
            return True
    return False


def _shrink(db: Database) -> bool:
    """A store from version 0.1.0 cannot shrink, and uses its free pages again instead."""
    pages = one(db, "pragma auto_vacuum") and one(db, "pragma freelist_count")
    for _ in range(min(pages, MAX_PAGES)):
        db.execute("pragma incremental_vacuum(1)").close()
    return pages > MAX_PAGES
