"""Moving a join's rows out of the tables of layouts 1 and 2, which had a row for each."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core import codec
from ..core.layout import Ints
from ..streams.join_rules import AMENDABLE, PENDING, RELEASED, UNOBSERVABLE
from ..streams.stored import Columns, unpacked
from ..streams.watermark import NEVER
from .metadata import Metadata
from .pending import StoredRows
from .slice_fields import regroup_columns
from .store import OLD_JOIN_TABLES, Database, has_table, numbers, one

_ROWS = 1 << 16  # at a time


def migrate_join(db: Database, model: int, metadata: Metadata, rows: StoredRows) -> None:
    """The old tables go once no model has rows in them."""
    if not has_table(db, OLD_JOIN_TABLES[0]):
        return
    for stage in (PENDING, RELEASED, UNOBSERVABLE, AMENDABLE):
        source = f"predictions where model = {model} and stage = {stage}"
        for part in _read_parts(db, source, "time, serial", "high, low, label, label_time"):
            times, serials, ids = part[:, 0].copy(), part[:, 1], part[:, 2:4].astype(np.uint64)
            columns = {"nothing": np.zeros(len(part), bool)}
            if stage in (PENDING, AMENDABLE):
                columns = _read_carried(db, model, metadata, serials)
            rows.insert(ids, times, np.full(len(part), stage, np.uint8), columns)
            found, marks = rows.find(ids)
            marks.label[found], marks.label_time[found] = part[:, 4], part[:, 5]
            rows.save(marks)
    source = f"(select rowid as turn, * from parked not indexed) where model = {model}"
    for part in _read_parts(db, source, "turn, time", "high, low, label"):
        rows.park(part[:, 2:4].astype(np.uint64), part[:, 1].copy(), part[:, 4])
    query = "select exists (select 1 from {} where model != ?)"
    is_needed = any(one(db, query.format(table), model) for table in OLD_JOIN_TABLES)
    for table in OLD_JOIN_TABLES:
        db.execute(
            f"delete from {table} where model = {model}" if is_needed else f"drop table {table}"
        )


def _read_parts(db: Database, source: str, key: str, others: str) -> Iterator[Ints]:
    """Rows in the order of a key of two columns, which come first."""
    query = f"select * from {source} and ({key}) > (?, ?) order by {key} limit {_ROWS}"
    after = [NEVER, NEVER]
    while len(part := np.array(numbers(db, f"{key}, {others}", query, *after), np.int64).T):
        yield (part := part[np.lexsort((part[:, 1], part[:, 0]))])
        after = part[-1, :2].tolist()


def _read_carried(db: Database, model: int, metadata: Metadata, serials: Ints) -> Columns:
    """A row of `carried` has the columns of the predictions from `first` on."""
    query = "select first, columns from carried where model = ? and first <= ? order by 1 desc"
    order = np.argsort(serials)
    rising, done, parts = serials[order], 0, []
    while done < len(rising):
        [(first, data)] = db.execute(f"{query} limit 1", (model, int(rising[done])))
        _, fields = codec.decode_fields(data, lambda name: None)
        columns = {name: unpacked(column) for name, column in fields.items()}
        columns = regroup_columns(columns, first, metadata.field_changes)
        stop = int(np.searchsorted(rising, first + len(next(iter(columns.values())))))
        parts.append({name: each[rising[done:stop] - first] for name, each in columns.items()})
        done = stop
    back = np.argsort(order)
    return {name: np.concatenate([part[name] for part in parts])[back] for name in parts[0]}
