"""What the monitor asks of a source of events."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.events import Decoder

Positions = Mapping[str, Any]
"""By partition name, where to resume. Only the source reads a position, and JSON can hold it."""


class SourceError(StreamMetricsError):
    """A source that cannot work as it is described. An outage is not one: see `Status.error`."""


class Gap(NamedTuple):
    """Events that went before they could be read. `lost` is 0 if their number is not known."""

    description: str
    lost: int = 0


class Fault(NamedTuple):
    """Why a source cannot be read, and the remedy. `denied` means a refused login or right."""

    message: str
    denied: bool = False


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive events of one partition, and the position after them.

    `events` is one buffer of whole lines, or a list of messages, for a `Decoder`. It may be
    empty, when only the position moved. `gaps` lie before the position: stored with it, each is
    counted once. `timestamps`, if asked for, are when a broker got each event, in milliseconds
    since 1970.
    """

    partition: str
    events: bytes | list[bytes]
    position: Any
    gaps: Sequence[Gap] = ()
    timestamps: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class Status:
    """How a source stands after its last poll.

    `error` and `denied` are those of a `Fault`. `caught_up` has every known partition, and is true
    for those that had nothing more to read. While a source is not connected, none is caught up.
    `lag` is what remains to be read, in `lag_unit`, where that is known. `blocked` says why it has
    long been held back from a working source. `ended` is true once no event can ever follow.
    """

    connected: bool = False
    error: str | None = None
    caught_up: Mapping[str, bool] = field(default_factory=dict)
    lag: int | None = None
    lag_unit: str = "events"
    denied: bool = False
    blocked: str | None = None
    ended: bool = False

    @classmethod
    def failing(cls, fault: Fault, partitions: Iterable[str], lag_unit: str = "events") -> Self:
        caught_up = dict.fromkeys(partitions, False)
        return cls(False, fault.message, caught_up, None, lag_unit, fault.denied)


class Source(Protocol):
    """A feed of raw events. It knows nothing of the store, and is used on one thread.

    `name` is fit to show and to log: it holds no secret. Positions are good for any source of
    the same `identity`, which outlasts a change of host or of how a path is written. `durable` says
    whether the source can give again what follows a position, as exactly-once counting needs.
    """

    name: str
    identity: str
    durable: bool

    def open(self, positions: Positions, decoder: Decoder) -> Positions:
        """Resume after `positions`, and read any other partition from its start.

        It returns any starting positions that a later run could not work out: store them at once.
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
