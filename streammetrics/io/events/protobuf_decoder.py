"""The decoder of Protobuf, plain or from a Schema Registry serializer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from streammetrics.core.errors import import_extra
from streammetrics.io.events.decoder import settings_error
from streammetrics.io.events.framing import HEADER_BYTES
from streammetrics.io.events.transcoder import (
    EVERYTHING,
    Paths,
    Transcoder,
    paths_within,
    read_decimal,
    read_records,
)

_descriptors = import_extra("google.protobuf.descriptor_pb2", "protobuf")
_factory = import_extra("google.protobuf.message_factory", "protobuf")
_pools = import_extra("google.protobuf.descriptor_pool", "protobuf")
_json_format = import_extra("google.protobuf.json_format", "protobuf")
_DecodeError = import_extra("google.protobuf.message", "protobuf").DecodeError

_Parse = Callable[[list[bytes]], list[Any]]


def protobuf_decoder(fields: Sequence[str], /, **settings: Any) -> Transcoder:
    """`descriptor` is the path of a descriptor set, and `message` the events' type in it."""
    path, name = settings.pop("descriptor"), settings.pop("message", None)
    if settings:
        raise settings_error(f"Protobuf takes descriptor and message, not {min(settings)}.")
    read = partial(_read, *_load(str(path), name))

    def transcode(messages: list[bytes], paths: Paths, reasons: dict[int, str]) -> bytes:
        return read_records(partial(read, paths), messages, reasons)

    return Transcoder(fields, "protobuf", transcode)


def _load(path: str, name: str | None) -> tuple[Any, _Parse, bytes]:
    """The message's descriptor, its parser, and the indexes that name its type in a header."""
    pool = _pools.DescriptorPool()
    try:
        files = _descriptors.FileDescriptorSet.FromString(Path(path).read_bytes()).file
        for file in files:
            pool.Add(file)
            str.encode(file.name)  # one that is not UTF-8 comes as bytes
    except OSError as error:
        raise settings_error(f"{path}: {error.strerror}.") from None
    except (_DecodeError, TypeError, ValueError):
        raise settings_error(
            f"{path} is not a whole descriptor set. Make one with: "
            "protoc --include_imports --descriptor_set_out=events.desc events.proto"
        ) from None
    places = {n: at for file in files for n, at in _list_types(file.package, file.message_type)}
    if not isinstance(name, str) or name not in places:
        own = [each for each in reversed(places) if not each.startswith("google.")]
        raise settings_error(f"Set message to a type in {path}: {', '.join(own[:20])}.")
    indexes = [0] if places[name] == (0,) else [len(places[name]), *places[name]]
    return pool.FindMessageTypeByName(name), _batch_parser(pool, name), _zigzag(indexes)


def _batch_parser(pool: Any, name: str) -> _Parse:
    """A list of bytes is written as a list of messages is, and so many parse in one call."""
    needed = pool.FindMessageTypeByName(name).file.name
    file = _descriptors.FileDescriptorProto(
        name="streammetrics.proto", package="streammetrics", dependency=[needed]
    )
    batch = file.message_type.add(name="Batch")
    batch.field.add(name="events", number=1, label="LABEL_REPEATED", type_name=f".{name}")
    raw = file.message_type.add(name="RawBatch")
    raw.field.add(name="events", number=1, label="LABEL_REPEATED", type="TYPE_BYTES")
    pool.Add(file)
    types = pool.FindFileByName(file.name).message_types_by_name
    parsed, unparsed = (_factory.GetMessageClass(types[each.name]) for each in (batch, raw))
    return lambda bodies: [*parsed.FromString(unparsed(events=bodies).SerializeToString()).events]


def _list_types(scope: str, types: Any, *above: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    for index, each in enumerate(types):
        name = f"{scope}.{each.name}".lstrip(".")
        yield name, (*above, index)
        yield from _list_types(name, each.nested_type, *above, index)


def _zigzag(numbers: list[int]) -> bytes:
    """Protobuf writes a packed list after a byte for its tag and one for its length."""
    packed = _descriptors.SourceCodeInfo.Location(path=[2 * number for number in numbers])
    return packed.SerializeToString()[2:]


def _read(
    kind: Any, parse: _Parse, indexes: bytes, paths: Paths, messages: list[bytes]
) -> list[Any]:
    """No field has the number 0, so a message that starts with a zero has the registry's header."""
    name, start = kind.full_name, HEADER_BYTES + len(indexes)
    framed = {each[HEADER_BYTES:start] for each in messages if each and not each[0]}
    if framed - {indexes}:
        raise ValueError(f"The event's header names another message type than {name}.")
    if framed:
        messages = [each[start:] if each and not each[0] else each for each in messages]
    try:
        return _records(parse(messages), kind, paths)
    except (_DecodeError, _json_format.Error, ValueError, ArithmeticError) as error:
        reason = str(error).rpartition("': ")[2].rstrip(".")
        raise ValueError(f"The event is not a valid {name}: {reason}.") from None


def _records(messages: list[Any], descriptor: Any, paths: Paths) -> list[Any]:
    """A column at a time, so that Python runs little for each message."""
    row, wanted = _plan(descriptor, paths)
    columns = [_column(messages, field, within) for field, within in wanted]
    return [*map(row, *columns)] if columns else [{}] * len(messages)


@lru_cache(1024)
def _plan(descriptor: Any, paths: Paths) -> tuple[Any, list[tuple[Any, Paths]]]:
    wanted = [(f, within) for f in descriptor.fields if (within := paths_within(paths, f.name))]
    names = {f"f{i}": field.name for i, (field, _) in enumerate(wanted)}
    return msgspec.defstruct("Row", names, rename=names, gc=False), wanted


def _column(messages: list[Any], field: Any, paths: Paths) -> list[Any]:
    name = field.name
    cells = [*map(attrgetter(name), messages)]
    if field.message_type and field.message_type.GetOptions().map_entry:
        value = field.message_type.fields_by_name["value"]
        return [
            dict(zip(map(str, cell), _values([*cell.values()], value, EVERYTHING), strict=True))
            for cell in cells
        ]
    if field.is_repeated:
        return [_values([*cell], field, EVERYTHING) for cell in cells]
    if not field.has_presence or all(is_set := [each.HasField(name) for each in messages]):
        return _values(cells, field, paths)
    found = iter(_values([c for c, has in zip(cells, is_set, strict=True) if has], field, paths))
    return [next(found) if has else None for has in is_set]


def _values(cells: list[Any], field: Any, paths: Paths) -> list[Any]:
    if field.enum_type:
        names = {each.number: each.name for each in reversed(field.enum_type.values)}
        return [*map(names.get, cells, cells)]
    if not cells or not (kind := field.message_type):
        return cells
    if kind.file.name == "google/protobuf/wrappers.proto":
        return [cell.value for cell in cells]
    if convert := _WELL_KNOWN.get(kind.full_name):
        return convert(cells)
    return _records(cells, kind, paths)


def _read_timestamps(cells: list[Any]) -> list[Any]:
    micros = [cell.seconds * 1_000_000 + cell.nanos // 1000 for cell in cells]
    times = np.array(micros, np.int64).view("M8[us]").tolist()
    if {*map(type, times)} & {int, type(None)}:  # NumPy's answer where there is no such date
        raise ValueError("a timestamp is outside the years 1 to 9999")
    return times


_WELL_KNOWN: dict[str, Callable[[list[Any]], list[Any]]] = {
    "google.protobuf.Timestamp": _read_timestamps,
    "confluent.type.Decimal": lambda cells: [read_decimal(c.value, c.scale) for c in cells],
    "google.type.Decimal": lambda cells: [cell.value for cell in cells],
} | {
    f"google.protobuf.{name}": lambda cells: [*map(_json_format.MessageToDict, cells)]
    for name in ("Struct", "Value", "ListValue")
}
