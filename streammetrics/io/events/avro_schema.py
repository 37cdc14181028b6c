"""A writer's Avro schema, rewritten so that fastavro reads only what is wanted, and always ends.

As written, a schema may let a few bytes claim endless items that take no space, or nest until the
stack overflows. A reader's schema would guard against neither, and it doubles fastavro's time.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from streammetrics.core.errors import import_extra
from streammetrics.io.events.json_kernels import MAX_DEPTH
from streammetrics.io.events.transcoder import EVERYTHING, Paths, paths_within, read_decimal

fastavro = import_extra("fastavro", "avro")

_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
_UNWANTED = ""  # fields of one name overwrite each other


# Under names of our own, since the table is shared with any other user of fastavro.
_OWN = "streammetrics-"
_OWN_READERS = {
    "decimal": lambda data, schema, _: read_decimal(data, schema.get("scale", 0)),
    "timestamp-millis": lambda n, _, __: _EPOCH + _MICROSECOND * (n * 1000),
    "timestamp-micros": lambda n, _, __: _EPOCH + _MICROSECOND * n,
    "timestamp-nanos": lambda n, _, __: _EPOCH + _MICROSECOND * (n // 1000),
}
fastavro.read.LOGICAL_READERS.update(
    (f"{kind}-{_OWN}{name}", reader)
    for name, reader in _OWN_READERS.items()
    for kind in (("bytes", "fixed") if name == "decimal" else ("long",))
)


class WriterSchema:
    """`references` define the types that it names, each after those that it needs itself."""

    def __init__(self, text: str | bytes, references: Iterable[str] = ()) -> None:
        self._named: dict[str, Any] = {}
        try:
            for each in (*references, text):
                schema = json.loads(each, object_hook=_prepare_part)
                self._root = fastavro.parse_schema(schema, self._named)
        except Exception as error:  # fastavro raises whatever the fault leads to
            raise ValueError(f"not a valid Avro schema ({str(error)[:200]})") from None

    def project(self, paths: Paths) -> Any:
        """A schema of the same bytes, or "null" if its records take none."""
        return _Projection(self._named).rewrite(self._root, paths, 0)


def _prepare_part(part: dict[str, Any]) -> dict[str, Any]:
    """Reading needs no default, and Java writes some that fastavro refuses."""
    if "type" in part and not (
        isinstance(name := part.get("name", ""), str) and name.isprintable()
    ):
        raise ValueError(f"{name!r} is no name")  # fastavro lets a field have any
    return {key: value for key, value in part.items() if key != "default"}


class _Projection:
    def __init__(self, named: dict[str, Any]) -> None:
        self._named, self._count = named, 0
        self._records: dict[tuple[str, Paths, int], str] = {}

    def rewrite(self, schema: Any, paths: Paths, depth: int) -> Any:
        if isinstance(schema, list):
            return [self.rewrite(branch, paths, depth) for branch in schema]
        if isinstance(schema, str):
            schema = self._named.get(schema, {"type": schema})
        kind = schema["type"]
        if kind not in ("record", "error", "array", "map"):
            return self._rewrite_value(schema, bool(paths))
        if depth >= MAX_DEPTH:
            return self._unreadable()
        if kind in ("record", "error"):
            return self._rewrite_record(schema, paths, depth)
        key = "items" if kind == "array" else "values"
        inner = self.rewrite(schema[key], paths and EVERYTHING, depth + 1)
        is_endless = kind == "array" and inner == "null"
        return {"type": kind, key: self._unreadable() if is_endless else inner}

    def _rewrite_record(self, schema: dict[str, Any], paths: Paths, depth: int) -> Any:
        """A recursive one is unrolled, to a record for each depth."""
        if (key := (schema["name"], paths, depth)) in self._records:
            return self._records[key]
        fields = []
        for field in schema["fields"]:
            wanted = paths_within(paths, field["name"])
            if (kind := self.rewrite(field["type"], wanted, depth + 1)) != "null":
                fields.append({"name": field["name"] if wanted else _UNWANTED, "type": kind})
        if paths and any(field["name"] == _UNWANTED for field in fields):
            fields.append({"name": _UNWANTED, "type": "null"})
        record = self._define(type="record", fields=fields)
        self._records[key] = record["name"] if fields else "null"
        return record if fields else "null"

    def _rewrite_value(self, schema: dict[str, Any], is_wanted: bool) -> Any:
        kind, logical = schema["type"], str(schema.get("logicalType", "")).removeprefix("local-")
        own = {key: x for key, x in schema.items() if key in ("type", "size", "symbols", "scale")}
        if kind == "null" or (kind == "fixed" and int(schema["size"]) <= 0):
            return "null"
        if is_wanted and logical:
            own["logicalType"] = _OWN + logical if logical in _OWN_READERS else logical
        if kind in ("fixed", "enum"):
            return self._define(**own)
        return own if "logicalType" in own else kind

    def _unreadable(self) -> dict[str, Any]:
        return self._define(type="enum", symbols=[])

    def _define(self, **schema: Any) -> dict[str, Any]:
        self._count += 1
        return schema | {"name": f"t{self._count}"}


def explain(error: Exception) -> str:
    """Why fastavro could not read a record, to follow a colon."""
    if isinstance(error, IndexError):
        return (
            f"an enum or a union has no such choice, or it is nested deeper than {MAX_DEPTH} levels"
        )
    if isinstance(error, EOFError | MemoryError):
        return "it ends too soon"
    return str(error)[:200]
