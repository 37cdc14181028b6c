"""What the monitor asks of a source of events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.events import Decoder

Positions = Mapping[str, Any]
"""By partition name, where to resume. Only the source reads a position, and JSON can hold it."""


class SourceError(StreamMetricsError):
    """A source that cannot work as it is described. An outage is not one: see `Status.error`."""


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive events of one partition, and the position after them.

    `events` is one buffer of whole lines, or a list of messages, for a `Decoder`. It may be
    empty, when only the position moved. `lost` counts events just before these that were deleted
    before they could be read. Stored with the position, it is counted once. `timestamps`, if
    asked for, are when a broker got each event, in milliseconds since 1970.
    """

    partition: str
    events: bytes | list[bytes]
    position: Any
    lost: int = 0
    timestamps: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Status:
    """How a source stands after its last poll.

    `caught_up` has every known partition, and is true for those that had nothing more to read.
    While a source is not connected, none is caught up. `lag` is what remains to be read, in
    `lag_unit`, where that is known. `lost` is the sum of `Piece.lost` since `open`; `gaps` counts
    the times that something may have been lost, also those of unknown size, and `last_gap`
    describes the latest. `ended` is true once no event can ever follow.
    """

    connected: bool = False
    error: str | None = None
    caught_up: Mapping[str, bool] = field(default_factory=dict)
    lag: int | None = None
    lag_unit: str = "events"
    lost: int = 0
    gaps: int = 0
    last_gap: str | None = None
    ended: bool = False


class Gaps:
    """A source's running account of what it could not read."""

    def __init__(self) -> None:
        self._lost = self._count = 0
        self._last: str | None = None

    def note(self, description: str, lost: int = 0) -> None:
        self._lost += lost
        self._count += 1
        self._last = description

    def status(
        self,
        error: str | None,
        caught_up: Mapping[str, bool],
        lag: int | None,
        unit: str = "events",
    ) -> Status:
        """The status of a source that is connected unless it has an `error`."""
        connected = error is None
        caught_up = {name: connected and idle for name, idle in caught_up.items()}
        return Status(connected, error, caught_up, lag, unit, self._lost, self._count, self._last)


class Source(Protocol):
    """A feed of raw events. It knows nothing of the store, and is used on one thread.

    `name` is fit to show and to log: it holds no secret. Positions are good for any source of
    the same `identity`, which outlasts a change of host or of how a path is written. `durable` says
    whether the source can give again what follows a position, as exactly-once counting needs.
    """

    name: str
    identity: str
    durable: bool

    def open(self, positions: Positions, decoder: Decoder) -> None:
        """Resume after `positions`, and read any other partition from its start.

        A source asks `decoder` only where an event begins and ends.
        This does not wait for a broker or a file. After `close`, it may be called again.
        """

    def poll(self, timeout: float) -> list[Piece]:
        """A bounded amount of what has arrived, after waiting up to `timeout` seconds for any.

        Not polling is the backpressure. An outage raises nothing: it shows in `status`, and
        later polls reconnect.
        """

    def committed(self, positions: Positions) -> None:
        """Hear that everything up to `positions` is stored."""

    def status(self) -> Status:
        """How things stood at the end of the last poll. This alone is safe on any thread."""

    def close(self) -> None:
        """Let go of files and connections."""
