"""The decoder of any binary format, whose library rewrites the wanted fields as JSON.

So a field is found, read and rejected as it is in a JSON event, and its column has one type
however the schema changes.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import msgspec

from streammetrics.io.events.decoder import MAX_EVENT_BYTES, TOO_LONG, DecodedEvents
from streammetrics.io.events.framing import suggest_format
from streammetrics.io.events.json_decoder import EventParser

Paths = frozenset[str]  # dotted names of the wanted fields
EVERYTHING: Paths = frozenset([""])
# Gives a JSON event for each message. For a bad one, that is no object, and it notes the reason.
Transcode = Callable[[list[bytes], Paths, dict[int, str]], bytes | list[bytes]]

_CHUNK = 500  # too few live objects to wake the garbage collector
_MAX_DECIMAL_BYTES = 64  # converting one takes quadratic time
_PACKED_INFINITY = (b"\xcb\x7f\xf0\0\0\0\0\0\0", b"\xcb\xff\xf0\0\0\0\0\0\0")


class Transcoder:
    """A `Decoder` of a broker's messages. What is posted is still JSON."""

    def __init__(self, fields: Sequence[str], name: str, transcode: Transcode) -> None:
        self._name, self._transcode, self._paths = name, transcode, frozenset(fields)
        self._json = EventParser(fields)

    def select(self, fields: Sequence[str]) -> Transcoder:
        return Transcoder(fields, self._name, self._transcode)

    def parse(self, events: bytes | list[bytes]) -> DecodedEvents:
        messages = [events] if isinstance(events, bytes) else events
        reasons: dict[int, str] = {}
        decoded = self._json.parse(self._transcode(messages, self._paths, reasons))

        def reason_at(index: int) -> str:
            reason = reasons.get(index) or decoded.reason_at(index)
            return reason + suggest_format(messages[index], self._name)

        nbytes = decoded.nbytes + sum(map(len, messages))
        return replace(decoded, raw_at=messages.__getitem__, reason_at=reason_at, nbytes=nbytes)

    def parse_body(self, body: bytes) -> DecodedEvents:
        return self._json.parse_body(body)

    def field_names(self, events: list[bytes]) -> list[str]:
        any_json = self._json.select(())
        posted = any_json.parse(events)
        messages = [each.raw for each in posted.malformed()]
        read = any_json.parse(self._transcode(messages, EVERYTHING, {}))
        texts = [part.raw_at(index) for part in (posted, read) for index in part.valid]
        return any_json.field_names(texts)

    def is_complete(self, line: bytes) -> bool:
        return False

    def message_from(self, entry: Mapping[bytes, bytes]) -> bytes:
        """Its only part. Several are no message, and are kept whole for the dead letter."""
        return next(iter(entry.values())) if len(entry) == 1 else self._json.message_from(entry)


def paths_within(paths: Paths, name: str) -> Paths:
    """What is wanted of one field.

    >>> paths_within(frozenset(["model.score", "label"]), "model")
    frozenset({'score'})
    """
    if "" in paths or name in paths:
        return EVERYTHING
    return frozenset(p[len(name) + 1 :] for p in paths if p.startswith(f"{name}."))


def read_decimal(unscaled: bytes, scale: int) -> Decimal:
    """A decimal as Java writes it.

    >>> read_decimal(b"\\x83", 2)
    Decimal('-1.25')
    """
    if len(unscaled) > _MAX_DECIMAL_BYTES:
        raise ValueError(f"a decimal is longer than {_MAX_DECIMAL_BYTES} bytes")
    return Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}")


def read_records(
    read: Callable[[list[bytes]], list[Any]], messages: list[bytes], reasons: dict[int, str]
) -> bytes:
    """JSON Lines of what `read` makes of the messages. It raises `ValueError` if any is bad.

    It is given many at once, which is quicker, and if that fails one at a time.
    """
    lines = []
    for start, chunk in _chunks(messages):
        try:
            records = read(chunk) if len(chunk) > 1 else None
        except ValueError:
            records = None
        if records is None:
            records = [_read_one(read, each, i, reasons) for i, each in enumerate(chunk, start)]
        lines.append(encode_records(records))
    return b"".join(lines)


def _chunks(messages: list[bytes]) -> Iterator[tuple[int, list[bytes]]]:
    """No more bytes than one event may have, since decoded they can take 200 times the memory."""
    start = 0
    while chunk := messages[start : start + _CHUNK]:
        while len(chunk) > 1 and sum(map(len, chunk)) > MAX_EVENT_BYTES:
            del chunk[len(chunk) // 2 :]
        yield start, chunk
        start += len(chunk)


def _read_one(
    read: Callable[[list[bytes]], list[Any]], message: bytes, index: int, reasons: dict[int, str]
) -> Any:
    try:
        if len(message) > MAX_EVENT_BYTES:
            raise ValueError(TOO_LONG)
        return read([message])[0]
    except ValueError as error:
        reasons[index] = str(error)
        return None


def encode_records(records: list[Any]) -> bytes:
    """JSON Lines, in which an infinity stays one. msgspec would write null, a missing value."""
    lines = msgspec.json.Encoder().encode_lines(records)
    if b"null" in lines and any(
        map(msgspec.msgpack.encode(records).__contains__, _PACKED_INFINITY)
    ):
        return "".join(f"{json.dumps(each)}\n" for each in msgspec.to_builtins(records)).encode()
    return lines
