"""The byte format of every state. docs/format.md describes it."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import enum
import functools
import re
import struct
import uuid
import zlib
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from .errors import StateError, StreamMetricsError

MAGIC, VERSION = b"SMST", 1
_HEAD, _CHECKSUM = struct.Struct("<4sHQ"), struct.Struct("<I")
MAX_DEPTH = 32
FindKind = Callable[[str], Any]  # gives the class of a name, or raises StateError

STATE, ARRAY, TUPLE, TEXT, PAIRS = range(1, 6)  # MessagePack extension types
_ARRAY_TYPES = frozenset(np.dtype(code).newbyteorder("<").str for code in "?bBhHiIqQfd")
# Labels and keys that MessagePack has no type for are written as text. A datetime is also a date,
# so it comes first.
_AS_TEXT: dict[str, tuple[type, Callable[[str], Any]]] = {
    "int": (int, int),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "uuid": (uuid.UUID, uuid.UUID),
    "escaped": (str, lambda text: text.encode().decode("unicode_escape")),
}
_PLAIN = frozenset((type(None), bool, float, bytes))
_TEXT = frozenset((str,))
_MAX_CACHED_KEYS, _MAX_CACHED_LENGTH = 1 << 14, 128
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_utf8(text: str) -> bool:
    """False for lone surrogates, which JSON and file names can bring and UTF-8 cannot hold."""
    return text.isascii() or not _SURROGATE.search(text)


def _extension(code: int, *parts: Any) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(code, msgspec.msgpack.encode([*map(_packable, parts)]))


@functools.lru_cache(_MAX_CACHED_KEYS)
def _pack_key(key: Any) -> Any:
    """Every window has the same keys. Only short text is cached, since 1 equals True."""
    if type(key) not in (tuple, str) or len("".join(key)) > _MAX_CACHED_LENGTH:
        raise TypeError  # as `join` does for what is not text
    return _packable(key)


@functools.lru_cache(_MAX_CACHED_KEYS)
def _unpack_key(data: bytes) -> tuple[str, ...] | None:
    """None unless it is a tuple of text."""
    try:
        msgspec.msgpack.decode(data, type=msgspec.Raw)  # as in `_unpack`
        return msgspec.msgpack.decode(data, type=tuple[str, ...])
    except msgspec.ValidationError:
        return None


def _packable(value: Any) -> Any:
    """The value in MessagePack's types, such that it comes back equal."""
    kind = type(value)
    if kind in _PLAIN or (kind is int and -(2**63) <= value < 2**63):
        return value
    if kind is str:
        if value.isascii() or is_utf8(value):
            return value
        return _extension(TEXT, "escaped", value.encode("unicode_escape").decode())
    if isinstance(value, list):
        if value and type(value[0]) in (tuple, str):
            with contextlib.suppress(TypeError):
                return [*map(_pack_key, value)]
        return [*map(_packable, value)]
    if isinstance(value, dict):
        if _TEXT.issuperset(map(type, value)) and is_utf8("".join(value)):
            return dict(zip(value, map(_packable, value.values()), strict=True))
        return _extension(PAIRS, list(value), list(value.values()))
    if isinstance(value, tuple):
        return _extension(TUPLE, *value)
    if isinstance(value, np.ndarray):
        little = value.astype(value.dtype.newbyteorder("<"), copy=False)
        if (code := little.dtype.str) in _ARRAY_TYPES:
            parts = code, little.shape, little.tobytes()
            return msgspec.msgpack.Ext(ARRAY, msgspec.msgpack.encode(parts))
    if isinstance(value, np.generic):
        return _packable(value.item())
    if isinstance(value, enum.Enum) and isinstance(value, int | str):
        return _packable(value.value)
    if isinstance(value, str):  # of a subclass
        return _packable(str.__str__(value))
    if hasattr(value, "_restore"):
        return _extension(STATE, type(value).__name__, *value.__getstate__())
    for name, (kind, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return _extension(TEXT, name, str(value))
    raise StreamMetricsError(
        f"A {type(value).__name__} cannot be saved as bytes. Use text, numbers, dates or tuples "
        "of them as labels and keys, or use pickle."
    )


def saved_count(value: Any) -> int:
    """A field that must be a count."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("a count is not a whole number from 0")
    return value


def encode(state: Any) -> bytes:
    body = msgspec.msgpack.encode(_packable(state))
    head = _HEAD.pack(MAGIC, VERSION, len(body))
    return b"".join((head, body, _CHECKSUM.pack(zlib.crc32(body, zlib.crc32(head)))))


def _unpack(body: memoryview, find_kind: FindKind, depth: int, build: bool = True) -> Any:
    def extension(code: int, data: memoryview) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
        if code == TUPLE and len(data) <= _MAX_CACHED_LENGTH and (key := _unpack_key(bytes(data))):
            return key
        parts = _unpack(data, find_kind, depth + 1)
        if code == STATE:
            name, settings, fields = parts
            if not build:
                return settings, fields
            state = object.__new__(find_kind(name))
            state.__setstate__((settings, fields))
            return state
        if code == ARRAY and parts[0] in _ARRAY_TYPES:
            dtype, shape, raw = parts
            array = np.frombuffer(raw, dtype).reshape(shape)
            return array.view(np.uint8) != 0 if array.dtype == bool else array.copy()
        if code == TUPLE:
            return tuple(parts)
        if code == TEXT:
            return _AS_TEXT[parts[0]][1](parts[1])
        if code == PAIRS:
            return dict(zip(*parts, strict=True))
        raise ValueError(f"unknown extension type {code}")

    # A first pass builds nothing, so a list cannot claim more items than the bytes hold.
    msgspec.msgpack.decode(body, type=msgspec.Raw)
    return msgspec.msgpack.decode(body, ext_hook=extension)


def decode(data: bytes, find_kind: FindKind) -> Any:
    """The state in `data`."""
    state = _decode(data, find_kind, build=True)
    if not hasattr(state, "_restore"):
        raise StateError("The state is corrupt: it holds no accumulator.")
    return state


def decode_fields(data: bytes, find_kind: FindKind) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the fields of a trusted state, for a reader that needs only part of it."""
    return _decode(data, find_kind, build=False)


def _decode(data: bytes, find_kind: FindKind, build: bool) -> Any:
    view = memoryview(data)
    if view[: len(MAGIC)] != MAGIC[: len(view)] or not view:
        raise StateError("This is not a streammetrics state: it does not start with 'SMST'.")
    if len(view) < _HEAD.size:
        raise StateError(f"The state is truncated: it has only {len(view)} bytes.")
    _, version, length = _HEAD.unpack_from(view)
    if version > VERSION:
        raise StateError(
            f"The state has format version {version}, newer than this streammetrics reads "
            f"({VERSION}). Upgrade streammetrics."
        )
    end = _HEAD.size + length
    if len(view) != end + _CHECKSUM.size:
        fault = "truncated" if len(view) < end + _CHECKSUM.size else "corrupt"
        raise StateError(
            f"The state is {fault}: it has {len(view):,} bytes, not {end + _CHECKSUM.size:,}."
        )
    if zlib.crc32(view[:end]) != _CHECKSUM.unpack_from(view, end)[0]:
        raise StateError("The state is corrupt: its checksum does not match.")
    try:
        return _unpack(view[_HEAD.size : end], find_kind, 0, build)
    except StateError:
        raise
    except Exception as error:  # the checksum held, so whatever fails is in the content
        raise StateError(f"The state is corrupt: {error!s:.300}") from error
