"""What files, sources and the monitor ask of a format of events."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.core.layout import Ints

MAX_EVENT_BYTES = 1 << 20
TOO_LONG = f"The event is longer than the limit of {MAX_EVENT_BYTES:,} bytes."


class BodyError(StreamMetricsError):
    """Bytes that cannot be cut into events, so that none of them is read."""


class UnavailableError(Exception):
    """A service that a decoder needs does not answer, or `denied` its login. No event is bad."""

    def __init__(self, message: str, denied: bool = False) -> None:
        super().__init__(message)
        self.denied = denied


def settings_error(problem: str) -> StreamMetricsError:
    """For settings that a decoder cannot take."""
    return StreamMetricsError("In " + Setting("format_settings") + f": {problem}")


@dataclass(frozen=True, slots=True)
class Malformed:
    """An event that gave no row. `index` is its place among all the events, from 0."""

    raw: bytes
    reason: str
    index: int


@dataclass(frozen=True, slots=True)
class DecodedEvents:
    """`batch` has a row for each valid event, in order, and a column for each field.

    A column may have any type that a file's may, but the same one whatever shares the batch.
    An absent field is null. An index is a place among all the events, from 0.
    """

    batch: pa.RecordBatch
    count: int  # valid or not
    valid: Ints | Sequence[int]  # the index of each row
    raw_at: Callable[[int], bytes]  # the event at an index, as `Decoder.parse` takes it in a list
    reason_at: Callable[[int], str]  # why the event at an index gave no row
    nbytes: int  # the memory that this holds, for backpressure

    def __len__(self) -> int:
        return self.count

    @property
    def malformed_count(self) -> int:
        return self.count - len(self.valid)

    def index(self, row: int) -> int:
        """The index of a row's event."""
        return int(self.valid[row])

    def raw(self, row: int) -> bytes:
        """The event that a row came from."""
        return self.raw_at(self.index(row))

    def rows_before(self, indices: Sequence[int]) -> list[int]:
        """For each of these indices, how many rows come from before it."""
        if not self.malformed_count:
            return list(indices)
        return np.searchsorted(self.valid, indices).tolist()

    def of_rows(self, each: Ints) -> Ints:
        """Of a value for each event, those of the rows."""
        return each[self.valid] if self.malformed_count else each

    def malformed(self, last: int | None = None) -> list[Malformed]:
        """The events that gave no row, or only the `last` so many of them."""
        if not self.malformed_count:
            return []
        skipped = 0 if last is None else max(0, self.malformed_count - last)
        indices = np.delete(np.arange(self.count), self.valid)[skipped:].tolist()
        return [Malformed(self.raw_at(i), self.reason_at(i), i) for i in indices]


class Decoder(Protocol):
    """Reads some fields of events in one format, on any number of threads.

    Its class takes those fields, and its settings as keywords. Fields are named exactly, with dots
    for nesting as in `columns.nested`; with none, events are only checked. A bad event raises
    nothing: it is malformed. After an `UnavailableError`, the same events are given again.
    """

    def select(self, fields: Sequence[str]) -> Decoder:
        """A decoder like this one, for other fields."""

    def parse(self, events: bytes | list[bytes]) -> DecodedEvents:
        """Read a buffer of whole lines, whose blank ones are no events, or a list of messages."""

    def parse_body(self, body: bytes) -> DecodedEvents:
        """Read a request's body. This may raise `BodyError`."""

    def field_names(self, events: list[bytes]) -> list[str]:
        """Every field that these valid events have, for a job to choose from."""

    def is_complete(self, line: bytes) -> bool:
        """Whether a line that still lacks its newline is sure to be a whole event."""

    def message_from(self, entry: Mapping[bytes, bytes]) -> bytes:
        """The event in a broker's entry that has named parts, as those of Redis do."""
