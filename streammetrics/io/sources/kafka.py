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
from streammetrics.io.secrets import flatten, without_secrets
from streammetrics.io.sources import kafka_settings
from streammetrics.io.sources.base import Fault, Gap, Piece, Positions, SourceError, Status

_kafka = import_extra("confluent_kafka", "kafka")
_Error, _Message = _kafka.KafkaError, _kafka.Message

_ADDRESS = re.compile(r"kafka://([^/@?#\s]*)/([A-Za-z0-9._-]+)", re.I)
# librdkafka reports a truncation as an offset reset, and says where only in its text.
_TRUNCATED_AT = re.compile(r"broker end offset is (-?\d+)")
_MAX_MESSAGES = 100_000
_MAX_BYTES = 8 << 20
# Too few live messages to wake the garbage collector, which would cost six times the reading.
_CONSUME_BATCH = 500
_REQUEST_TIMEOUT = 2.0
_RETRY = 0.25
_ANSWER_TIMEOUT = 10.0  # for a partition to give an event or its end
_SETTLE = 1.0  # without an error, for a quiet partition to be well: two of the client's retries
_LONG_TRANSACTION = 30.0
_PAST_ANY_END = 2**62
_LATEST = ("latest", "largest", "end")

_log = logging.getLogger(__name__)


@dataclass
class _Partition:
    offset: int  # of the next message; negative while that is not known
    time: int | None = None  # the last message's timestamp
    epoch: int | None = None  # and its leader epoch, by which a broker tells a rewritten log
    markers: int = 0  # offsets passed since that message, which transaction markers took up
    at_end: bool = False
    out_of_range: bool = False
    truncated_at: int | None = None  # where a new leader's log parts from ours; -1 if not known
    cut_at: int | None = None  # where the log ended, when that was found to be before `offset`
    must_seek: bool = False  # until then, what comes is dropped, since it will come again
    heard: float = 0.0  # when its leader last gave an event or its end
    asked: float | None = None  # since when one of those is awaited
    held_since: float | None = None  # by an open transaction
    fault: Fault | None = None
    gaps: list[Gap] = field(default_factory=list)
    events: list[bytes] = field(default_factory=list)
    timestamps: list[int] = field(default_factory=list)
    moved: bool = False

    def ask(self) -> None:
        """Have the leader answer even if nothing is new: after a seek, the end is told again."""
        if self.asked is None:
            self.asked, self.must_seek = time.monotonic(), self.offset >= 0

    def note_answer(self) -> None:
        self.heard, self.asked = time.monotonic(), None


class KafkaSource:
    """Reads every partition of a topic. It joins no group, so nothing is ever rebalanced away.

    `settings` are librdkafka's. With a `group.id` among them, stored offsets are also committed to
    that group, for lag tools: they are never read back.

    librdkafka reports some faults once and others never. So a partition is taken to be well only
    while its leader answers fetches, and a quiet one is asked to at each metadata refresh interval.
    """

    durable = True

    def __init__(self, url: str, settings: Mapping[str, Any], with_timestamps: bool) -> None:
        given = dict(flatten(settings))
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
        self._settings = kafka_settings.complete(given, servers)
        self._consumer: Any = None
        self._status = Status()

    def open(self, positions: Positions, decoder: Decoder) -> Positions:
        self._stored = dict(positions)
        self._partitions: dict[int, _Partition] = {}
        self._fault: Fault | None = None  # of the cluster or the topic
        self._cause: Any = None  # the client's last word on a failed connection
        self._advertised: list[str] = []
        self._next_refresh = 0.0
        self._bytes = 0
        self._cluster: str | None = None
        hooks = {"error_cb": self._on_error, "logger": self}
        try:
            self._consumer = _kafka.Consumer(self._settings | hooks)
        except (_kafka.KafkaException, TypeError, ValueError) as error:
            reason = self._text(error)
            reason = kafka_settings.MECHANISM_ADVICE if "mechanism GSSAPI" in reason else reason
            raise SourceError(f"{self.name} has a bad setting: {reason}") from None
        interval = int(self._settings["topic.metadata.refresh.interval.ms"]) / 1000
        self._interval = interval if interval > 0 else 5
        return {}

    def poll(self, timeout: float) -> list[Piece]:
        is_drained = False
        try:
            if time.monotonic() >= self._next_refresh:
                self._refresh_metadata()
            self._seek()
            is_drained = self._consume(timeout)
            for number, partition in self._partitions.items():
                if partition.out_of_range and not self._fault:
                    self._recover(number, partition)
                self._watch(number, partition, is_drained)
        except _kafka.KafkaException as error:
            self._fault = self._describe(error.args[0])
        self._status = self._measure(is_drained)
        return list(self._pieces())

    def committed(self, positions: Positions) -> None:
        if self._commits and self._consumer and not self._fault:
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

    def _refresh_metadata(self) -> None:
        """Learn whether the cluster answers, and take on any new partitions."""
        self._next_refresh = time.monotonic() + _RETRY
        try:
            cluster = self._consumer.list_topics(self._topic, timeout=_REQUEST_TIMEOUT)
        except _kafka.KafkaException as error:
            self._note_outage(error.args[0])
            return
        topic = cluster.topics[self._topic]
        if topic.error:
            self._fault = self._describe(topic.error)
            return
        self._fault = self._cause = None
        self._next_refresh = time.monotonic() + self._interval
        self._cluster = cluster.cluster_id
        self._advertised = sorted(f"{b.host}:{b.port}" for b in cluster.brokers.values())
        is_first = not self._stored and not self._partitions
        start = _kafka.OFFSET_END if self._from_latest and is_first else _kafka.OFFSET_BEGINNING
        for number, found in topic.partitions.items():
            if (partition := self._partitions.get(number)) is None:
                partition = self._resume_partition(number) or _Partition(start)
                self._assign(number, partition)
                self._partitions[number] = partition
            if found.leader not in cluster.brokers:
                partition.ask()
                partition.fault = Fault(
                    f"Partition {number} of {self._topic!r} has no leader. "
                    "Start a broker that holds a replica of it."
                )

    def _resume_partition(self, number: int) -> _Partition | None:
        if (stored := self._stored.get(str(number))) is None:
            return None
        if stored["cluster"] != self._cluster:  # its offset means nothing here
            return _Partition(_PAST_ANY_END, stored["time"])
        return _Partition(
            stored["offset"], stored["time"], stored.get("epoch"), stored.get("markers", 0)
        )

    def _assign(self, number: int, partition: _Partition) -> None:
        """Fetch afresh from the partition's offset. Only a seek has its epoch checked."""
        if number in self._partitions:
            self._consumer.incremental_unassign([self._at(number)])
        self._consumer.incremental_assign([self._at(number, partition.offset)])
        partition.asked, partition.must_seek = time.monotonic(), partition.epoch is not None
        partition.at_end = False

    def _seek(self) -> None:
        for number, partition in self._partitions.items():
            if partition.must_seek:
                with suppress(_kafka.KafkaException):  # a new assignment takes a moment to start
                    self._consumer.seek(self._at(number, partition.offset, partition.epoch))
                    partition.must_seek = False

    def _watch(self, number: int, partition: _Partition, is_drained: bool) -> None:
        """Ask a quiet partition to answer, and blame one that does not."""
        now = time.monotonic()
        if partition.asked is not None:
            if is_drained and now - partition.asked > _ANSWER_TIMEOUT:
                partition.fault = partition.fault or Fault(
                    f"The leader of partition {number} of {self._topic!r} does not answer. "
                    + self._reaching_advice()
                )
                self._assign(number, partition)
        elif partition.fault:
            partition.fault = None if now - partition.heard > _SETTLE else partition.fault
        elif now - partition.heard > self._interval and (is_drained or partition.at_end):
            partition.ask()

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
        if partition.must_seek or partition.out_of_range:
            return
        if partition.cut_at is not None:
            if messages[0].timestamp()[1] <= (partition.time or 0):
                partition.out_of_range = True  # the old log, cut short: see `_recover`
                return
            partition.cut_at = None  # a new log
        last, values = messages[-1], list(map(_Message.value, messages))
        if not all(values):  # a tombstone deletes a key, and is no event
            messages = [message for message in messages if message.value() is not None]
            values = list(map(_Message.value, messages))
        partition.events += values
        if self._with_timestamps:
            partition.timestamps += [stamp for _, stamp in map(_Message.timestamp, messages)]
        self._bytes += sum(map(len, values))
        partition.offset, partition.time = last.offset() + 1, last.timestamp()[1]
        partition.epoch, partition.markers = last.leader_epoch(), 0
        partition.at_end, partition.moved = False, True
        partition.fault = partition.held_since = None
        partition.note_answer()

    def _take_signal(self, message: Any, partition: _Partition | None) -> None:
        error = message.error()
        if error.name() == "GROUP_AUTHORIZATION_FAILED":  # reading needs no group
            if self._commits:
                _log.warning("%s may not commit to its group.id, for lag tools.", self.name)
        elif partition is None:
            self._fault = self._describe(error)
        elif error.name() == "_PARTITION_EOF":
            if not partition.must_seek and not partition.out_of_range:
                self._take_end(message.offset(), partition)
        elif error.name() in ("_AUTO_OFFSET_RESET", "_LOG_TRUNCATION"):
            found = _TRUNCATED_AT.search(error.str())
            partition.out_of_range, partition.truncated_at = True, int(found[1]) if found else None
        else:
            partition.fault = self._describe(error)
            partition.asked = partition.asked or time.monotonic()

    def _take_end(self, end: int, partition: _Partition) -> None:
        """The end may lie past the last message: transaction markers take up offsets."""
        if end != partition.offset:
            partition.markers += end - partition.offset if partition.offset >= 0 else 0
            partition.offset, partition.moved, partition.held_since = end, True, None
        partition.at_end, partition.cut_at = True, None
        partition.note_answer()

    def _recover(self, number: int, partition: _Partition) -> None:
        """Go on from an offset that the broker does not have, or has given to another message.

        That means a topic made anew, to be read whole, or a log cut short, whose events up to the
        cut are counted already. The age of its oldest message tells which.
        """
        try:
            low, high = self._consumer.get_watermark_offsets(self._at(number), _REQUEST_TIMEOUT)
        except (_kafka.KafkaException, TypeError):  # a timeout gives None
            return
        place, offset = f"partition {number} of {self._topic!r}", partition.offset
        cut = high if partition.truncated_at is None else partition.truncated_at
        if partition.cut_at is not None:
            partition.offset, partition.cut_at = partition.cut_at, None
        elif 0 <= offset < low:
            text = f"Kafka deleted {low - offset:,} unread events of {place}. Raise its retention."
            partition.gaps.append(Gap(text, low - offset))
            partition.offset = low
        elif cut >= offset - partition.markers:  # no event that was read is gone
            partition.offset = min(offset, cut)
        elif offset > low:
            text = (
                f"The {place} no longer has the last events that were read from it: it was made "
                "anew, cut short by an unclean leader election, or is on another cluster. Send "
                "again any that it lost unread."
            )
            partition.gaps.append(Gap(text))
            partition.offset = low
            partition.cut_at = max(low, min(offset, high) if cut < 0 else cut)
        partition.epoch, partition.markers, partition.truncated_at = None, 0, None
        partition.out_of_range, partition.moved = False, partition.offset >= 0
        self._assign(number, partition)

    def _pieces(self) -> Iterator[Piece]:
        for number, partition in self._partitions.items():
            if partition.moved and partition.cut_at is None:
                position = {
                    "offset": partition.offset,
                    "time": partition.time,
                    "epoch": partition.epoch,
                    "markers": partition.markers,
                    "cluster": self._cluster,
                }
                yield Piece(
                    str(number), partition.events, position, partition.gaps, partition.timestamps
                )
                partition.events, partition.timestamps = [], []
                partition.gaps, partition.moved = [], False

    def _measure(self, is_drained: bool) -> Status:
        partitions, now = self._partitions, time.monotonic()
        faults = [self._fault, *(partition.fault for partition in partitions.values())]
        if fault := max(filter(None, faults), key=lambda fault: fault.denied, default=None):
            return Status.failing(fault, map(str, partitions))
        caught_up, lags, blocked = {}, [], None
        for number, partition in partitions.items():
            _, high = self._consumer.get_watermark_offsets(self._at(number), cached=True)
            is_fresh = now - partition.heard < self._interval + _REQUEST_TIMEOUT
            is_known = is_fresh and 0 <= partition.offset <= high and not partition.out_of_range
            caught_up[str(number)] = is_known and partition.offset == high
            lags += [high - partition.offset] if 0 <= partition.offset <= high else []
            # Under read_committed, the end that is told is where an open transaction begins.
            if is_drained and partition.at_end and partition.offset < high:
                partition.held_since = partition.held_since or now
                if now - partition.held_since > _LONG_TRANSACTION:
                    blocked = (
                        f"An open transaction holds back partition {number} of {self._topic!r}. "
                        "Have its producer finish, or abort it with kafka-transactions.sh."
                    )
        lag = sum(lags) if len(lags) == len(partitions) > 0 else None
        is_connected = any(partition.heard for partition in partitions.values())
        return Status(is_connected, None, caught_up, lag, blocked=blocked)

    def _on_error(self, error: Any) -> None:
        if error.name() == "_ALL_BROKERS_DOWN":
            self._note_outage(error)
        elif self._cause is None or not _is_denial(self._cause):
            self._cause = error  # says more: a refusal, a certificate, a password

    def _note_outage(self, error: Any) -> None:
        """Each partition must then answer, since metadata may come by another address."""
        cause = error if self._cause is None else self._cause
        login_advice = "Check the sasl settings: the mechanism, the user and the secret."
        advice = login_advice if _is_denial(cause) else self._reaching_advice()
        self._fault = Fault(f"Cannot reach Kafka: {self._text(cause)}. {advice}", _is_denial(cause))
        self._next_refresh = time.monotonic() + _RETRY
        for partition in self._partitions.values():
            partition.ask()
            partition.fault = self._fault

    def _reaching_advice(self) -> str:
        if not self._advertised:
            return "Check the address and security.protocol, and that the brokers are running."
        return (
            "Check that the brokers are running, and that this host can reach their "
            f"advertised.listeners: {', '.join(self._advertised[:8])}."
        )

    def _describe(self, error: Any) -> Fault:
        reason = f"Cannot read the topic {self._topic!r}: {self._text(error)}."
        if _is_denial(error):
            return Fault(f"{reason} Grant the monitor's user Read and Describe on it.", True)
        if "UNKNOWN_TOPIC" in error.name():
            return Fault(f"{reason} Check its name, or create it.")
        return Fault(f"{reason} The brokers' logs may say why.")

    def _at(
        self, number: int, offset: int = _kafka.OFFSET_INVALID, epoch: int | None = None
    ) -> Any:
        epoch = -1 if epoch is None else epoch
        return _kafka.TopicPartition(self._topic, number, offset, leader_epoch=epoch)

    def _text(self, error: Any) -> str:
        if isinstance(error, _kafka.KafkaException):
            error = error.args[0]
        text = error.str() if isinstance(error, _Error) else str(error)
        return without_secrets(text, self._settings)


def _is_denial(error: Any) -> bool:
    return "AUTHENTICATION" in error.name() or "AUTHORIZATION" in error.name()
