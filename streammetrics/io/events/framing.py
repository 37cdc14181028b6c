"""The Schema Registry's wire format, and telling a message's format from its first bytes."""

from __future__ import annotations

import re

HEADER_BYTES = 5  # a zero, and the schema's ID
NO_HEADER = "The event does not start with the Schema Registry's header."

# The first that fits. After the header, Protobuf has a zero for its file's first message, and then
# a tag. A plain one starts with the tag of a low field, and has bytes that text has not.
_LIKELY = [
    (rb'\s*\{\s*["}]', "JSON", ["json"]),
    (rb'\0.{4}\{\s*["}]', "JSON from a Schema Registry serializer", ["json-schema"]),
    (
        rb"\0\0.{3}\0[\x08-\x1d]",
        "Protobuf or Avro from a Schema Registry serializer",
        ["protobuf", "avro"],
    ),
    (rb"\0\0.{4}", "Avro from a Schema Registry serializer", ["avro"]),
    (
        rb"(?=.{0,200}[\0-\x08\x10-\x1a])[\x08-\x0a\x0d\x10-\x12\x15\x18-\x1a\x1d]",
        "Protobuf",
        ["protobuf"],
    ),
]


def has_header(message: bytes) -> bool:
    return len(message) >= HEADER_BYTES and message[0] == 0


def suggest_format(message: bytes, configured: str) -> str:
    """A sentence to follow the reason for a bad event, if another format is likely.

    >>> suggest_format(b'{"label": 1}', "avro")
    ' It looks like JSON: try format = "json".'
    """
    if message.startswith(b"Obj\x01"):
        return " It looks like an Avro file, which `streammetrics report` reads."
    for start, title, names in _LIKELY:
        if re.match(start, message, re.DOTALL):
            others = " or ".join(f'"{name}"' for name in names if name != configured)
            return others and f" It looks like {title}: try format = {others}."
    return ""
