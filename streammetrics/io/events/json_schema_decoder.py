"""The decoder of JSON from a Schema Registry serializer, which needs no schema to be read."""

from __future__ import annotations

from collections.abc import Sequence

from streammetrics.io.events.framing import HEADER_BYTES, NO_HEADER, has_header
from streammetrics.io.events.transcoder import Paths, Transcoder


def json_schema_decoder(fields: Sequence[str]) -> Transcoder:
    return Transcoder(fields, "json-schema", _strip_headers)


def _strip_headers(messages: list[bytes], paths: Paths, reasons: dict[int, str]) -> list[bytes]:
    bodies = [each[HEADER_BYTES:] if each and not each[0] else b"" for each in messages]
    if not all(bodies):
        reasons |= {i: NO_HEADER for i, each in enumerate(messages) if not has_header(each)}
    return bodies
