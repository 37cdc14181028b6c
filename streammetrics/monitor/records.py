"""Columns as records of one width, so that one row of a block can be read without the others."""

from __future__ import annotations

import hashlib
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from ..core import codec
from ..core.layout import Ints
from ..core.numbering import numbered
from ..streams.stored import Columns, objects
from .store import Database, one

_MAX_CACHED = 1 << 14  # values
_TEXT_TYPES = {str, type(None)}
_MAX_FORGOTTEN = 1 << 14  # in one step
_TIME_BITS = 30  # a value's time is rounded up by as much as 18 minutes, so it is seldom rewritten


class _Value:
    """What the byte format needs around a plain value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"value": self.value}

    def _restore(self, fields: dict[str, Any]) -> None:
        self.value = fields["value"]


def _encode(value: Any) -> tuple[int, str]:
    """Its code, and its text in the store."""
    data = codec.encode(_Value(value))
    digest = hashlib.blake2b(data, digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True), data.hex()


_encode_text = lru_cache(_MAX_CACHED)(_encode)


def _is_text(value: Any) -> bool:
    """Other values may be equal and yet differ, as 1 and True do, so no cache may hold them."""
    return type(value) is str or (type(value) is tuple and {*map(type, value)} <= _TEXT_TYPES)


@lru_cache(_MAX_CACHED)
def _decode(text: str) -> Any:
    return codec.decode_fields(bytes.fromhex(text), lambda name: _Value)[1]["value"]


def _number(column: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """Each row's position in a list of the column's values."""
    codes, firsts = numbered(column, len(column)) or (np.arange(len(column)), slice(None))
    return codes, column[firsts].tolist()


def _record_type(fields: list[list[Any]]) -> np.dtype:
    return np.dtype([(name, kind.replace("|O", "<i8"), (*shape,)) for name, kind, shape in fields])


class Records:
    """Numbers are kept as they are. Any other value, such as a key, is a code in `dictionary`.

    So is a record's layout: the name, type and shape of each field.
    """

    def __init__(self, db: Database, model: int, owner: int) -> None:
        self._db, self._model, self._owner = db, model, owner

    def pack(self, columns: Columns, latest: int, era: int) -> tuple[int, np.ndarray]:
        """The layout, and a row of bytes for each record. No two eras share a layout."""
        fields = [[name, each.dtype.str, each.shape[1:]] for name, each in columns.items()]
        layout, text = _encode_text(msgspec.json.encode([era, fields]).decode())
        texts, size = {layout: text}, len(next(iter(columns.values())))
        records = np.empty(size, _record_type(fields))
        for name, column in columns.items():
            if column.dtype != object:
                records[name] = column
                continue
            which, values = _number(column.ravel())
            coded = [(_encode_text if _is_text(each) else _encode)(each) for each in values]
            records[name] = np.array([code for code, _ in coded])[which].reshape(column.shape)
            texts.update(coded)
        self._db.execute(
            "insert into dictionary select ?, ?, cast(key as integer), ?, value from json_each(?) "
            "where true on conflict (owner, code) do update set latest = excluded.latest "
            "where latest < excluded.latest",
            (
                self._model,
                self._owner,
                latest | (1 << _TIME_BITS) - 1,
                msgspec.json.encode(texts).decode(),
            ),
        )
        return layout, records.view(np.uint8).reshape(size, -1)

    def unpack(self, layout: int, data: np.ndarray, starts: Ints) -> Columns:
        """The columns of the records that start at these bytes."""
        _, fields = msgspec.json.decode(*self._look_up([layout]))
        kind = _record_type(fields)
        everywhere = np.ndarray(len(data) - kind.itemsize + 1, f"V{kind.itemsize}", data, 0, (1,))
        records, columns = everywhere[starts].view(kind), {}
        for name, stored, _ in fields:
            columns[name] = column = records[name].copy()
            if stored == "|O":
                which, codes = _number(column.ravel())
                columns[name] = objects(self._look_up(codes))[which].reshape(column.shape)
        return columns

    def _look_up(self, codes: list[int]) -> list[Any]:
        query = (
            "select json_group_object(cast(code as text), text) from json_each(?) "
            "cross join dictionary on owner = ? and code = value"
        )
        texts = msgspec.json.decode(one(self._db, query, str(codes), self._owner))
        return [_decode(texts[str(code)]) for code in codes]

    def forget(self, before: int) -> None:
        """Drop some of the values that only rows from before a time had."""
        some = "select rowid from dictionary where owner = ? and latest < ? limit ?"
        values = self._owner, before, _MAX_FORGOTTEN
        self._db.execute(f"delete from dictionary where rowid in ({some})", values)
