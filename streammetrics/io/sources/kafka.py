"""A Kafka topic, read from offsets that the store keeps."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from streammetrics.core.errors import import_extra
from streammetrics.io.events import Decoder
from streammetrics.io.sources.base import Fault, Gap, Piece, Positions, SourceError, Status
from streammetrics.io.sources.secrets import without_secrets

_kafka = import_extra("confluent_kafka", "kafka")
_Error, _Message = _kafka.KafkaError, _kafka.Message

_ADDRESS = re.compile(r"kafka://([^/@?#\s]*)/([A-Za-z0-9._-]+)", re.I)
_MAX_MESSAGES = 100_000
_MAX_BYTES = 8 << 20
# Too few live messages to wake the garbage collector, which would cost six times the reading.
_CONSUME_BATCH = 500
_REQUEST_TIMEOUT = 2.0
_RETRY = 0.25
_PAST_ANY_END = 2**62
_DEFAULTS = {
    "client.id": "streammetrics",
    "group.id": "streammetrics",  # the client demands one, though no group is joined
    "fetch.queue.backoff.ms": 10,  # the client's own default idles a second when its queue fills
    "fetch.wait.max.ms": 100,
    "reconnect.backoff.max.ms": 2000,
    "session.timeout.ms": 3000,  # how long an unsent commit holds up closing
    "socket.keepalive.enable": True,
    "topic.metadata.refresh.interval.ms": 5000,
}
_REQUIRED = {
    "auto.offset.reset": "error",  # a silent reset would hide a loss, or count events twice
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
}
_LATEST = ("latest", "largest", "end")

_log = logging.getLogger(__name__)


@dataclass
class _Partition:
    offset: int  # of the next message; negative while that is not known
    time: int | None = None  # the last message's timestamp
    at_end: bool = False
    out_of_range: bool = False
    cut_at: int | None = None  # where the log ended, when that was found to be before `offset`
    gaps: list[Gap] = field(default_factory=list)
    events: list[bytes] = field(default_factory=list)
    timestamps: list[int] = field(default_factory=list)
    moved: bool = False


class KafkaSource:
    """Reads every partition of a topic. It joins no group, so nothing is ever rebalanced away.

    `settings` are librdkafka's. With a `group.id` among them, stored offsets are also committed to
    that group, for lag tools: they are never read back.
    """

    durable = True

    def __init__(self, url: str, settings: Mapping[str, Any], with_timestamps: bool) -> None:
        given = dict(_flatten(settings))
        address = _ADDRESS.fullmatch(url)
        servers = address and (address[1] or given.get("bootstrap.servers"))
        if not address or not servers:
            raise SourceError(
                "A Kafka source is kafka://host:port/topic, with commas between several hosts. "
                "A user name, a password and other options go in its settings."
            )
        self._topic, self._with_timestamps = address[2], with_timestamps
        self.name = f"kafka://{servers}/{self._topic}"
        self.identity = f"kafka {self._topic}"
        self._from_latest = given.get("auto.offset.reset") in _LATEST
        self._commits = "group.id" in given
        self._settings: dict[str, Any] = (
            _DEFAULTS | given | _REQUIRED | {"bootstrap.servers": servers}
        )
        self._consumer: Any = None
        self._status = Status()

    def open(self, positions: Positions, decoder: Decoder) -> None:
        self._stored = dict(positions)
        self._partitions: dict[int, _Partition] = {}
        self._error: str | None = None
        self._cause: str | None = None
        self._next_refresh = 0.0
        self._bytes = 0
        self._cluster: str | None = None
        hooks = {"error_cb": self._on_error, "logger": self}
        try:
            self._consumer = _kafka.Consumer(self._settings | hooks)
        except (_kafka.KafkaException, TypeError, ValueError) as error:
            raise SourceError(f"{self.name} has a bad setting: {self._text(error)}") from None

    def poll(self, timeout: float) -> list[Piece]:
        is_drained = False
        try:
            if time.monotonic() >= self._next_refresh:
                self._refresh_metadata()
            is_drained = self._consume(timeout)
        except _kafka.KafkaException as error:
            self._error = self._text(error)
        for number, partition in self._partitions.items():
            if partition.out_of_range and not self._error:
                self._recover(number, partition)
        self._status = self._measure(is_drained)
        return list(self._pieces())

    def committed(self, positions: Positions) -> None:
        if self._commits and self._consumer and not self._error:
            offsets = [self._at(int(name), at["offset"]) for name, at in positions.items()]
            with suppress(_kafka.KafkaException):
                self._consumer.commit(offsets=offsets, asynchronous=True)

    def status(self) -> Status:
        return self._status

    def close(self) -> None:
        if self._consumer:
            self._consumer.close()
            self._consumer = None

    def log(self, level: int, message: str, *arguments: Any) -> None:
        """Take librdkafka's log lines, which would otherwise flood stderr during an outage."""
        _log.debug("%s", self._text(message % arguments))

    def _consume(self, timeout: float) -> bool:
        """Take messages into their partitions, and say whether that was all of them."""
        count, self._bytes = 0, 0
        # `consume` waits for its full count, so it is asked to wait for just one.
        messages = self._consumer.consume(1, timeout)
        while messages:
            for number, run in groupby(messages, _Message.partition):
                self._take(number, list(run))
            count += len(messages)
            if count >= _MAX_MESSAGES or self._bytes >= _MAX_BYTES:
                return False
            del messages
            messages = self._consumer.consume(min(_CONSUME_BATCH, _MAX_MESSAGES - count), 0)
        return True

    def _refresh_metadata(self) -> None:
        """Learn whether the cluster answers, and take on any new partitions."""
        self._next_refresh = time.monotonic() + _RETRY
        try:
            cluster = self._consumer.list_topics(self._topic, timeout=_REQUEST_TIMEOUT)
        except _kafka.KafkaException as error:
            self._note_outage(self._text(error))
            return
        topic = cluster.topics[self._topic]
        if topic.error:
            self._error = f"Cannot read the topic {self._topic!r}: {self._text(topic.error)}"
            return
        self._error = self._cause = None
        interval = int(self._settings["topic.metadata.refresh.interval.ms"]) / 1000
        self._next_refresh = time.monotonic() + (interval if interval > 0 else 5)
        is_first = not self._stored and not self._partitions
        start = _kafka.OFFSET_END if self._from_latest and is_first else _kafka.OFFSET_BEGINNING
        self._cluster = cluster.cluster_id
        numbers = topic.partitions.keys() - self._partitions.keys()
        new = {number: self._resume_partition(number) or _Partition(start) for number in numbers}
        if new:
            self._consumer.incremental_assign([self._at(n, new[n].offset) for n in new])
            self._partitions |= new

    def _resume_partition(self, number: int) -> _Partition | None:
        if (stored := self._stored.get(str(number))) is None:
            return None
        # Another cluster's offset means nothing here, so it is treated as one past the end.
        offset = stored["offset"] if stored["cluster"] == self._cluster else _PAST_ANY_END
        return _Partition(offset, stored["time"])

    def _on_error(self, error: Any) -> None:
        if error.name() == "_ALL_BROKERS_DOWN":
            self._note_outage(self._text(error))
        else:
            self._cause = self._text(error)  # says more: a refusal, a certificate, a password

    def _note_outage(self, reason: str) -> None:
        self._error = f"Cannot reach Kafka: {self._cause or reason}"
        self._next_refresh = time.monotonic() + _RETRY

    def _take(self, number: int | None, run: list[Any]) -> None:
        partition = self._partitions.get(-1 if number is None else number)
        if partition and not any(map(_Message.error, run)):
            self._append(run, partition)
            return
        for failed, messages in groupby(run, lambda message: message.error() is not None):
            if failed:
                for message in messages:
                    self._take_signal(message, partition)
            elif partition:
                self._append(list(messages), partition)

    def _append(self, messages: list[Any], partition: _Partition) -> None:
        if partition.cut_at is not None:
            if messages[0].timestamp()[1] <= (partition.time or 0):
                partition.out_of_range = True  # the old log, cut short: see `_recover`
            else:
                partition.cut_at = None  # a new log
        if partition.out_of_range:
            return
        values = list(map(_Message.value, messages))
        values = values if all(values) else [value or b"" for value in values]
        partition.events += values
        if self._with_timestamps:
            partition.timestamps += [stamp for _, stamp in map(_Message.timestamp, messages)]
        self._bytes += sum(map(len, values))
        partition.offset, partition.time = messages[-1].offset() + 1, messages[-1].timestamp()[1]
        partition.at_end, partition.moved = False, True

    def _take_signal(self, message: Any, partition: _Partition | None) -> None:
        name = message.error().name()
        if partition and name == "_PARTITION_EOF":
            if not partition.out_of_range:
                # The end may lie past the last message: transaction markers take up offsets.
                partition.moved |= message.offset() != partition.offset
                partition.offset, partition.at_end, partition.cut_at = message.offset(), True, None
        elif partition and name in ("_AUTO_OFFSET_RESET", "_LOG_TRUNCATION"):
            partition.out_of_range = True
        else:
            self._error = f"Cannot read the topic {self._topic!r}: {self._text(message.error())}"

    def _recover(self, number: int, partition: _Partition) -> None:
        """Go on from an offset that the broker does not have.

        An offset past the end means a topic made anew, to be read whole, or a log cut short, whose
        events are counted already. The age of its oldest message tells which.
        """
        try:
            low, high = self._consumer.get_watermark_offsets(self._at(number), _REQUEST_TIMEOUT)
        except (_kafka.KafkaException, TypeError):  # a timeout gives None
            return
        place = f"partition {number} of {self._topic!r}"
        if partition.cut_at is not None:
            partition.offset, partition.cut_at, partition.moved = partition.cut_at, None, True
        elif partition.offset > high:
            partition.gaps.append(
                Gap(
                    f"The {place} does not reach the stored offset. It is new or cut short, or "
                    "is on another cluster."
                )
            )
            partition.offset, partition.cut_at = low, high
        elif 0 <= partition.offset < low:
            lost = low - partition.offset
            partition.gaps.append(Gap(f"Kafka deleted {lost:,} unread events of {place}.", lost))
            partition.offset, partition.moved = low, True
        self._consumer.incremental_unassign([self._at(number)])
        self._consumer.incremental_assign([self._at(number, partition.offset)])
        partition.out_of_range = partition.at_end = False

    def _pieces(self) -> Iterator[Piece]:
        for number, partition in self._partitions.items():
            if partition.moved and partition.cut_at is None:
                position = {
                    "offset": partition.offset,
                    "time": partition.time,
                    "cluster": self._cluster,
                }
                yield Piece(
                    str(number), partition.events, position, partition.gaps, partition.timestamps
                )
                partition.events, partition.timestamps = [], []
                partition.gaps, partition.moved = [], False

    def _measure(self, is_drained: bool) -> Status:
        caught_up, lags = {}, []
        for number, partition in self._partitions.items():
            _, high = self._consumer.get_watermark_offsets(self._at(number), cached=True)
            known = high >= 0 and partition.offset >= 0
            # An end seen earlier says nothing while later messages may wait in the client's queue.
            idle = (known and partition.offset == high) or (partition.at_end and is_drained)
            caught_up[str(number)] = idle and not partition.out_of_range
            lags += [max(0, high - partition.offset)] if known else []
        is_known = not self._error and len(lags) == len(caught_up) > 0
        if self._error:
            return Status.failing(Fault(self._error), caught_up)
        return Status(True, None, caught_up, sum(lags) if is_known else None)

    def _at(self, number: int, offset: int = _kafka.OFFSET_INVALID) -> Any:
        return _kafka.TopicPartition(self._topic, number, offset)

    def _text(self, error: Any) -> str:
        if isinstance(error, _kafka.KafkaException):
            error = error.args[0]
        text = error.str() if isinstance(error, _Error) else str(error)
        return without_secrets(text, self._settings)


def _flatten(settings: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `sasl.username = ...` as a table within a table."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{above}{key}.")
        else:
            yield above + key, value
