"""Raw JSON events, turned into a batch of columns. Malformed ones are set apart with a reason."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.events import json_kernels as kernels
from streammetrics.io.events.json_kernels import MAX_DEPTH, MAX_EVENT_BYTES

MAX_BODY_EVENTS = 2_000_000  # each takes a hundred bytes to count, however short it is
_MAX_BATCH_BYTES = 2**31 - 1  # Arrow's offsets into text have 32 bits
_REASONS = {
    kernels.EMPTY: "The event is empty.",
    kernels.TOO_LONG: f"The event is longer than the limit of {MAX_EVENT_BYTES:,} bytes.",
    kernels.TOO_DEEP: f"The event is nested deeper than the limit of {MAX_DEPTH} levels.",
    kernels.NOT_OBJECT: "The event is not a JSON object.",
    kernels.NOT_JSON: "The event is not valid JSON at byte {byte:,}.",
    kernels.TRAILING: "More text follows the event's JSON object, at byte {byte:,}.",
    kernels.NOT_UTF8: "The event is not UTF-8 text.",
}

_Indices = NDArray[np.int64]


class BodyError(StreamMetricsError):
    """Bytes that cannot be cut into events, so that none of them is read."""


@dataclass(frozen=True, slots=True)
class Malformed:
    """An event that gave no row. `index` is its place among all the events, from 0."""

    raw: bytes
    reason: str
    index: int


@dataclass(frozen=True, slots=True)
class Events:
    """Parsed events. `batch` has a row for each sound one, in order, and a column for each field.

    Every column is text, as in a CSV file, so `1`, `true` and `"1"` are cleaned as they are there
    and a value reads the same whatever shares its batch. An absent or `null` field is null.
    """

    batch: pa.RecordBatch
    malformed_count: int
    _data: bytes
    _starts: _Indices
    _ends: _Indices
    _faults: NDArray[np.uint8]
    _details: _Indices
    _sound: _Indices | range

    def __len__(self) -> int:
        """How many events there were, sound or not."""
        return len(self._starts)

    @property
    def nbytes(self) -> int:
        """The size of the raw events, and of the notes on where each one lies."""
        return len(self._data) + 3 * self._starts.nbytes

    def index(self, row: int) -> int:
        """The place of a row's event among all the events, from 0."""
        return int(self._sound[row])

    def rows_before(self, indices: Sequence[int]) -> list[int]:
        """For each of these places among all the events, how many rows come from before it."""
        if not self.malformed_count:
            return list(indices)
        return np.searchsorted(self._sound, indices).tolist()

    def of_rows(self, each: _Indices) -> _Indices:
        """Of a value for each event, those of the rows."""
        return each[self._sound] if self.malformed_count else each

    def raw(self, row: int) -> bytes:
        """The event that a row of `batch` came from."""
        return self._raw(self.index(row))

    def malformed(self, last: int | None = None) -> list[Malformed]:
        """The events that gave no row, or only the `last` so many of them."""
        if not self.malformed_count:
            return []
        skipped = 0 if last is None else max(0, self.malformed_count - last)
        indices = np.flatnonzero(self._faults)[skipped:].tolist()
        return [Malformed(self._raw(i), self._reason(i), i) for i in indices]

    def field_names(self, rows: int = 100) -> list[str]:
        """The dotted name of every field in the first `rows`, for `Job.find_columns` to choose."""
        raw = (
            self.raw(row).removeprefix(codecs.BOM_UTF8) for row in range(len(self._sound))[:rows]
        )
        records = json.loads(b"[%b]" % b",".join(raw), parse_int=str)
        return list(dict.fromkeys(name for record in records for name in _names(record)))

    def _raw(self, index: int) -> bytes:
        return self._data[self._starts[index] : self._ends[index]]

    def _reason(self, index: int) -> str:
        fault, detail = int(self._faults[index]), int(self._details[index])
        if fault == kernels.NOT_SCALAR:
            name = self.batch.schema.names[detail]
            return f"The field {name!r} holds a list or an object, where one value is needed."
        if fault == kernels.NOT_JSON and detail == self._ends[index]:
            return "The event ends before its JSON object does."
        return _REASONS[fault].format(byte=detail - self._starts[index] + 1)


class EventParser:
    """Reads these fields from JSON events. Safe on any number of threads.

    A field is named exactly, with dots for nesting. With no fields, the events are only checked.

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
        self._schema = pa.schema([(field, pa.string()) for field in self.fields])

    def parse(self, events: bytes | list[bytes]) -> Events:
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

    def parse_body(self, body: bytes) -> Events:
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

    def _read_array(self, body: bytes) -> Events:
        marks = np.empty(min(len(body), MAX_BODY_EVENTS + 2), np.int64)
        marks = marks[: kernels.array_marks(np.frombuffer(body, np.uint8), marks)].copy()
        _check_count(len(marks) - 1, "items")
        if not len(marks) or body[marks[-1]] != ord("]"):
            raise BodyError("The JSON array is cut short, or its quotes or brackets do not pair.")
        if marks[-1] != len(body) - 1:
            raise BodyError("More text follows the JSON array. Send one array, or JSON Lines.")
        return self._read(body, marks[:-1] + 1, marks[1:], skip_blank=len(marks) == 2)

    def _read(
        self, data: bytes, starts: _Indices, ends: _Indices, skip_blank: bool = False
    ) -> Events:
        if len(data) > _MAX_BATCH_BYTES:
            raise BodyError("The events come to 2 GiB or more. Parse fewer at once.")
        faults, details = np.zeros(len(starts), np.uint8), np.zeros(len(starts), np.int64)
        if not _is_utf8(data):
            for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
                if end - start <= MAX_EVENT_BYTES and not _is_utf8(data[start:end]):
                    faults[i] = kernels.NOT_UTF8
        buffer = np.frombuffer(data, np.uint8)
        spans = np.empty((len(starts), len(self.fields), 2), np.int32)
        rows = kernels.scan(buffer, starts, ends, self._names, spans, faults, details)
        columns = [
            pa.Array.from_buffers(
                pa.string(), rows, [*map(pa.py_buffer, kernels.gather(buffer, spans[:rows], field))]
            )
            for field in range(len(self.fields))
        ]
        if rows < len(starts) and skip_blank:
            kept = faults != kernels.EMPTY
            starts, ends, faults, details = starts[kept], ends[kept], faults[kept], details[kept]
        valid = range(rows) if rows == len(starts) else np.flatnonzero(faults == kernels.SOUND)
        batch = pa.RecordBatch.from_arrays(columns, schema=self._schema)
        return Events(batch, len(starts) - rows, data, starts, ends, faults, details, valid)


def is_event(raw: bytes) -> bool:
    """Whether this is one whole JSON object, within the limits.

    >>> is_event(b'{"score": 0.5}'), is_event(b'{"model": {"score": 0.5}')
    (True, False)
    """
    return raw.rstrip().endswith(b"}") and not EventParser([]).parse([raw]).malformed_count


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
        if isinstance(value, dict):
            yield from _names(value, f"{name}.")
        else:
            yield name
