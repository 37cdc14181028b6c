"""The decoder of JSON events."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from streammetrics.core.layout import Ints
from streammetrics.io.columns import nested
from streammetrics.io.events import json_kernels as kernels
from streammetrics.io.events.decoder import MAX_EVENT_BYTES, TOO_LONG, BodyError, DecodedEvents
from streammetrics.io.events.framing import suggest_format
from streammetrics.io.events.json_kernels import MAX_DEPTH

MAX_BODY_EVENTS = 2_000_000  # each takes a hundred bytes to count, however short it is
_MAX_BATCH_BYTES = 2**31 - 1  # Arrow's offsets into text have 32 bits
_encode_json = json.JSONEncoder(default=str).encode
_REASONS = {
    kernels.EMPTY: "The event is empty.",
    kernels.TOO_LONG: TOO_LONG,
    kernels.TOO_DEEP: f"The event is nested deeper than the limit of {MAX_DEPTH} levels.",
    kernels.NOT_OBJECT: "The event is not a JSON object.",
    kernels.NOT_JSON: "The event is not valid JSON at byte {byte:,}.",
    kernels.TRAILING: "More text follows the event's JSON object, at byte {byte:,}.",
    kernels.NOT_UTF8: "The event is not UTF-8 text.",
}


class EventParser:
    """The `Decoder` that reads these fields from JSON events.

    Every column is text, as in a CSV file, so `1`, `true` and `"1"` are cleaned as they are there
    and a value reads the same whatever shares its batch. An absent or `null` field is null.

    >>> parser = EventParser(["label", "model.score"])
    >>> events = parser.parse([b'{"label": true, "model": {"score": 0.9}}', b'{"label": 0', b"{}"])
    >>> events.batch.to_pydict()
    {'label': ['true', None], 'model.score': ['0.9', None]}
    >>> events.malformed()
    [Malformed(raw=b'{"label": 0', reason='The event ends before its JSON object does.', index=1)]
    """

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields = tuple(dict.fromkeys(fields))
        self._names = kernels.name_automaton(self.fields)
        # The kernel cannot tell a Spark vector from an object, or read a string and its inside.
        self._is_nested = any(
            nested.has_index(name) or any(other.startswith(f"{name}.") for other in self.fields)
            for name in self.fields
        )
        self._schema = pa.schema([(field, pa.string()) for field in self.fields])

    def select(self, fields: Sequence[str]) -> EventParser:
        return EventParser(fields)

    def parse(self, events: bytes | list[bytes]) -> DecodedEvents:
        """Read a buffer of JSON Lines, whose blank lines are no events, or a list of events."""
        if isinstance(events, bytes):
            breaks = np.flatnonzero(np.frombuffer(events, np.uint8) == ord("\n"))
            marks = np.empty(len(breaks) + 2, np.int64)
            marks[0], marks[1:-1], marks[-1] = -1, breaks, len(events)
            if events.endswith(b"\n"):
                marks = marks[:-1]
            return self._read(events, marks[:-1] + 1, marks[1:], skip_blank=True)
        # MessagePack gathers the bytes and their lengths far faster than `join` and `len`.
        packed, (starts, ends) = bytearray(), np.empty((2, len(events)), np.int64)
        msgspec.msgpack.Encoder().encode_into(events, packed)
        kernels.item_spans(np.frombuffer(packed, np.uint8), starts, ends)
        return self._read(bytes(packed), starts, ends)

    def parse_body(self, body: bytes) -> DecodedEvents:
        """Read JSON Lines, a JSON array of events, or one event spread over several lines.

        An array that is cut short or followed by more text is a `BodyError`.
        """
        body = body.removeprefix(codecs.BOM_UTF8).lstrip()
        if body.startswith(b"["):
            return self._read_array(body.rstrip())
        _check_count(body.count(b"\n"), "lines")
        lines = self.parse(body)
        if lines.malformed_count > 1 and not (whole := self.parse([body])).malformed_count:
            return whole
        return lines

    def field_names(self, events: list[bytes]) -> list[str]:
        bare = (event.removeprefix(codecs.BOM_UTF8) for event in events)
        records = json.loads(b"[%b]" % b",".join(bare), parse_int=str)
        return list(dict.fromkeys(name for record in records for name in _names(record)))

    def is_complete(self, line: bytes) -> bool:
        """Nothing that is written later can belong to an object that has closed."""
        return line.rstrip().endswith(b"}") and not self.select(()).parse([line]).malformed_count

    def message_from(self, entry: Mapping[bytes, bytes]) -> bytes:
        """Its only part if that is an object, or else an object of all its parts."""
        if len(entry) == 1:
            (value,) = entry.values()
            if value.lstrip().startswith(b"{"):
                return value
        return msgspec.json.encode(
            {key.decode(errors="replace"): self._nest(value) for key, value in entry.items()}
        )

    def _nest(self, value: bytes) -> str | msgspec.Raw:
        """A part that holds an object is nested, so that `data.score` reaches into it."""
        if value.startswith(b"{") and self.is_complete(value):
            return msgspec.Raw(value)
        return value.decode(errors="replace")

    def _read_array(self, body: bytes) -> DecodedEvents:
        marks = np.empty(min(len(body), MAX_BODY_EVENTS + 2), np.int64)
        marks = marks[: kernels.array_marks(np.frombuffer(body, np.uint8), marks)].copy()
        _check_count(len(marks) - 1, "items")
        if not len(marks) or body[marks[-1]] != ord("]"):
            raise BodyError("The JSON array is cut short, or its quotes or brackets do not pair.")
        if marks[-1] != len(body) - 1:
            raise BodyError("More text follows the JSON array. Send one array, or JSON Lines.")
        return self._read(body, marks[:-1] + 1, marks[1:], skip_blank=len(marks) == 2)

    def _read(
        self, data: bytes, starts: Ints, ends: Ints, skip_blank: bool = False
    ) -> DecodedEvents:
        if len(data) > _MAX_BATCH_BYTES:
            raise BodyError("The events come to 2 GiB or more. Parse fewer at once.")
        faults, details = np.zeros(len(starts), np.uint8), np.zeros(len(starts), np.int64)
        if not _is_utf8(data):
            for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
                if end - start <= MAX_EVENT_BYTES and not _is_utf8(data[start:end]):
                    faults[i] = kernels.NOT_UTF8
        rows, columns = self._scan(data, starts, ends, faults, details)
        reasons: list[str] = []
        if len(starts) and (self._is_nested or details.min() == kernels.NESTED):
            flat = self._flatten(data, starts, ends, faults, details, reasons)
            rows, columns = self._scan(*flat, faults, details)
        if rows < len(starts) and skip_blank:
            kept = faults != kernels.EMPTY
            starts, ends, faults, details = starts[kept], ends[kept], faults[kept], details[kept]
        valid = range(rows) if rows == len(starts) else np.flatnonzero(faults == kernels.VALID)
        batch = pa.RecordBatch.from_arrays(columns, schema=self._schema)

        def raw_at(index: int) -> bytes:
            return data[starts[index] : ends[index]]

        def reason_at(index: int) -> str:
            fault, detail = int(faults[index]), int(details[index])
            if fault == kernels.BAD_CELL:
                return reasons[detail]
            if fault == kernels.NOT_JSON and detail == ends[index]:
                return "The event ends before its JSON object does."
            is_array = fault == kernels.NOT_OBJECT and data[detail] == ord("[")
            advice = " Pipe a JSON array through: jq -c '.[]'" if is_array else ""
            advice = advice or suggest_format(raw_at(index), "json")
            return _REASONS[fault].format(byte=detail - starts[index] + 1) + advice

        nbytes = len(data) + 3 * starts.nbytes
        return DecodedEvents(batch, len(starts), valid, raw_at, reason_at, nbytes)

    def _scan(
        self, data: bytes, starts: Ints, ends: Ints, faults: Any, details: Ints
    ) -> tuple[int, list[pa.Array]]:
        buffer = np.frombuffer(data, np.uint8)
        spans = np.empty((len(starts), len(self.fields), 2), np.int32)
        rows = kernels.scan(buffer, starts, ends, self._names, spans, faults, details)
        gathered = (kernels.gather(buffer, spans[:rows], i) for i in range(len(self.fields)))
        return rows, [
            pa.Array.from_buffers(pa.string(), rows, [*map(pa.py_buffer, each)])
            for each in gathered
        ]

    def _flatten(
        self, data: bytes, starts: Ints, ends: Ints, faults: Any, details: Ints, reasons: list[str]
    ) -> tuple[bytes, Ints, Ints]:
        """The events, with each nested one rewritten as a flat one or else given a fault."""
        events = [data[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        is_nested = (faults == kernels.VALID) & (self._is_nested | (details == kernels.NESTED))
        for i in np.flatnonzero(is_nested).tolist():
            record, flat = nested.decode_json(events[i].decode().removeprefix("\ufeff")), {}
            try:
                for name in self.fields:
                    flat[name] = nested.only_value(nested.follow(record, name))
            except nested.CellError as error:
                faults[i], details[i] = kernels.BAD_CELL, len(reasons)
                held = f"is {error}. {error.remedy(name)}"
                held = f"is inside text {error}." if error.value is None else held
                reasons.append(f"The field {name!r} {held}")
            events[i] = _encode_json(flat).encode()
        marks = np.cumsum([0, *map(len, events)])
        return b"".join(events), marks[:-1], marks[1:]


def _check_count(count: int, what: str) -> None:
    if count > MAX_BODY_EVENTS:
        raise BodyError(f"A body may have {MAX_BODY_EVENTS:,} {what}. Split it among several.")


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _names(record: dict[str, Any], above: str = "") -> Iterator[str]:
    for key, value in record.items():
        name = above + key.encode(errors="replace").decode()
        if isinstance(value, dict) and not nested.is_vector(value):
            yield from _names(value, f"{name}.")
        else:
            yield name
