"""The decoder of Avro from a Schema Registry serializer."""

from __future__ import annotations

import io
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from streammetrics.io.events.avro_schema import WriterSchema, explain, fastavro
from streammetrics.io.events.framing import HEADER_BYTES, NO_HEADER, has_header
from streammetrics.io.events.registry import Registry
from streammetrics.io.events.transcoder import Paths, Transcoder, read_records

# Avro marks no record's end, so a bad one would shift the next. This follows each, and no
# producer can know it.
_MARKER = os.urandom(8)


def avro_decoder(fields: Sequence[str], /, **settings: Any) -> Transcoder:
    """The settings are the registry's."""
    registry = Registry(settings)

    def transcode(messages: list[bytes], paths: Paths, reasons: dict[int, str]) -> bytes:
        return read_records(partial(_read, registry, paths), messages, reasons)

    return Transcoder(fields, "avro", transcode)


def _read(registry: Registry, paths: Paths, messages: list[bytes]) -> list[Any]:
    headers = [each[:HEADER_BYTES] for each in messages]
    if headers.count(headers[0]) == len(headers):
        return _read_alike(registry, paths, messages)
    groups = defaultdict(list)
    for header, message in zip(headers, messages, strict=True):
        groups[header].append(message)
    records = {header: iter(_read_alike(registry, paths, own)) for header, own in groups.items()}
    return [next(records[header]) for header in headers]


def _read_alike(registry: Registry, paths: Paths, messages: list[bytes]) -> list[Any]:
    """Messages with one header, as one Avro array."""
    if not has_header(header := messages[0][:HEADER_BYTES]):
        raise ValueError(NO_HEADER)
    number = int.from_bytes(header)
    schema, data = registry.schema(number), io.BytesIO()
    fastavro.schemaless_writer(data, "long", len(messages))
    data.write(_MARKER.join([*messages, header + b"\0"])[HEADER_BYTES:])
    data.seek(0)
    try:
        items = fastavro.schemaless_reader(data, _array_schema(schema, paths))["items"]
        if [item["end"] for item in items] != [_MARKER + header] * len(messages):
            raise ValueError("its length is wrong")
    except Exception as error:  # fastavro raises whatever the fault leads to
        raise ValueError(
            f"The event does not fit Avro schema {number}: {explain(error)}."
        ) from None
    return [item["event"] for item in items]


@lru_cache(256)
def _array_schema(schema: WriterSchema, paths: Paths) -> Any:
    end = {"type": "fixed", "name": "end", "size": len(_MARKER) + HEADER_BYTES}
    fields = [{"name": "event", "type": schema.project(paths)}, {"name": "end", "type": end}]
    array = {"type": "array", "items": {"type": "record", "name": "item", "fields": fields}}
    whole = {"type": "record", "name": "whole", "fields": [{"name": "items", "type": array}]}
    return fastavro.parse_schema(whole)
