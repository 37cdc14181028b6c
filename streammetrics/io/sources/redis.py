"""A Redis stream, read from an entry ID that the store keeps."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from streammetrics.core.errors import import_extra
from streammetrics.io.events import Decoder
from streammetrics.io.secrets import without_secrets
from streammetrics.io.sources.base import Fault, Gap, Piece, Positions, SourceError, Status
from streammetrics.io.sources.lines import READ_BYTES

_redis = import_extra("redis", "redis")

_PARTITION = "stream"
_START = "0-0"
_MAX_ENTRIES = 10_000
_MAX_WAIT = 1.0
_DEFAULTS = {"socket_connect_timeout": 2, "socket_timeout": 10, "socket_keepalive": True}
_USAGE = "A Redis source is redis://host:port/stream, or rediss:// for TLS, and may end in ?db=N."


class RedisSource:
    """Reads one stream, with no consumer group. `settings` are arguments of `redis.Redis`.

    The position holds the last ID read, and how many entries the stream had been given up to it.
    Set against the stream's own count, that tells exactly how many were deleted unread.
    """

    durable = True

    def __init__(self, url: str, settings: Mapping[str, Any], with_timestamps: bool) -> None:
        try:
            parts = urlsplit(url)
            query = dict(parse_qsl(parts.query))
            has_db = "db" in query or "db" in settings
            port, db = parts.port or 6379, int(query.pop("db", 0))
        except ValueError:
            raise SourceError(_USAGE) from None
        self._stream, self._with_timestamps = unquote(parts.path[1:]), with_timestamps
        # An unescaped / or # in a password would otherwise put the rest of it in the shown name.
        if not parts.hostname or not self._stream or query or "@" in parts.path + parts.fragment:
            raise SourceError(f"{_USAGE} Percent-encode @, /, ? and # in a password or a name.")
        if not has_db and (number := re.fullmatch(r"(\d{1,2})(/.*)?", self._stream)):
            raise SourceError(
                f"The path of a Redis source names a stream, not a database. Write redis://host:port"
                f"/STREAM?db={number[1]}. For a stream of that name, add ?db=0."
            )
        address = {"host": parts.hostname, "port": port, "db": db, "ssl": parts.scheme == "rediss"}
        login = {"username": parts.username, "password": parts.password}
        address |= {key: unquote(value) for key, value in login.items() if value}
        self._settings: dict[str, Any] = _DEFAULTS | address | dict(settings)
        place = f"{parts.netloc.rpartition('@')[2]}/{self._stream}"
        database = f"?db={self._settings['db']}" if self._settings["db"] else ""
        self.name = f"{parts.scheme}://{place}{database}"
        self.identity = f"redis {self._stream}"
        self._client: Any = None
        self._status = Status()

    def open(self, positions: Positions, decoder: Decoder) -> Positions:
        self._decoder = decoder
        position = positions.get(_PARTITION, {})
        self._id: str = position.get("id", _START)
        self._passed: int | None = position.get("passed")
        self._given = position
        self._lag = 0
        self._count = 16
        self._gaps: list[Gap] = []
        self._is_ahead = False  # of the stream's newest ID
        try:
            self._connect()
        except (TypeError, ValueError, _redis.RedisError) as error:
            raise SourceError(f"{self.name} has a bad setting: {self._text(error)}") from None
        return {}

    def poll(self, timeout: float) -> list[Piece]:
        wait = min(timeout, _MAX_WAIT)
        try:
            events, timestamps = self._read()
            if not events and not self._gaps and wait >= 0.001 and self._arrives_within(wait):
                events, timestamps = self._read()
        except (_redis.RedisError, OSError) as error:
            self._status = Status.failing(self._describe(error), [_PARTITION])
            if self._node:  # ask the given address again which node has the stream
                self._connect()
            time.sleep(wait)
            return []
        blocked = (
            f"The IDs of {self._stream!r} have gone back below {self._id}, so its new entries are "
            "not read. Let Redis choose IDs, with *, or use a stream of another name."
        )
        self._status = Status(
            True,
            None,
            {_PARTITION: not self._lag},
            self._lag,
            blocked=blocked if self._is_ahead else None,
        )
        position = {"id": self._id, "passed": self._passed}
        if position == self._given and not self._gaps:
            return []
        gaps, self._gaps, self._given = self._gaps, [], position
        return [Piece(_PARTITION, events, position, gaps, timestamps)]

    def committed(self, positions: Positions) -> None:
        pass

    def status(self) -> Status:
        return self._status

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    def _arrives_within(self, seconds: float) -> bool:
        try:
            return bool(self._client.xread({self._stream: self._id}, 1, int(seconds * 1000)))
        except _redis.RedisError:
            return False  # the next read meets the same fault, and shows it

    def _connect(self, **node: Any) -> None:
        self.close()
        no_retry = _redis.retry.Retry(_redis.backoff.NoBackoff(), 0)  # the next poll is the retry
        required = {"decode_responses": False, "protocol": 2, "retry": no_retry}
        self._client, self._node = _redis.Redis(**self._settings | node | required), node

    def _stream_info(self) -> Mapping[str, Any]:
        try:
            try:
                info = self._client.xinfo_stream(self._stream)
            except _redis.exceptions.MovedError as moved:  # to another node of a cluster
                self._connect(host=moved.host or self._settings["host"], port=moved.port)
                info = self._client.xinfo_stream(self._stream)
        except _redis.ResponseError as error:
            if "no such key" not in str(error):
                raise
            return {"entries-added": 0, "length": 0, "last-generated-id": _START.encode()}
        if "entries-added" not in info:
            raise _redis.RedisError("Redis 7.0 or later is needed, to count trimmed entries")
        return info

    def _read(self) -> tuple[list[bytes], list[int]]:
        """The next events and their timestamps."""
        # Entries are read only up to the counts' newest ID, so the two agree with no MULTI,
        # which a user who may only read is refused.
        info = self._stream_info()
        newest = info["last-generated-id"].decode()
        entries = self._client.xrange(self._stream, f"({self._id}", newest, self._count)
        self._account(info, entries)
        events = [self._decoder.message_from(parts) for _, parts in entries]
        if events:
            self._id = entries[-1][0].decode()
            fitting = READ_BYTES * len(events) // (1 + sum(map(len, events)))
            self._count = max(1, min(fitting, 8 * self._count, _MAX_ENTRIES))
        # An ID starts with the server's time, unless the producer chose it, as a count perhaps.
        starts = (int(entry.partition(b"-")[0]) for entry, _ in entries if self._with_timestamps)
        return events, [start if 10**12 < start < 10**13 else 0 for start in starts]

    def _account(self, info: Mapping[str, Any], entries: list[Any]) -> None:
        """Move the count of passed entries over `entries`, and note any that went unread."""
        added, passed, at = info["entries-added"], self._passed, _order(self._id)
        newest = _order(info["last-generated-id"].decode())
        first = _order(info["first-entry"][0].decode()) if info["length"] else newest
        at_end = len(entries) < self._count
        before = None  # entries deleted from the middle show once the end is reached
        if at_end:
            before = added - len(entries)
        elif first > at:
            before = added - info["length"]
        if passed and (newest < at or (added if before is None else before) < passed):
            text = (
                f"The stream {self._stream!r} was deleted, or restored from an older copy. Reading "
                f"goes on with IDs after {self._id}. Send again any entries that it lost unread."
            )
            self._gaps.append(Gap(text))
            passed = 0 if first > at else None  # all that a new stream was given is ours to read
        if before is None:
            before = passed
        elif passed is not None and (lost := before - passed) > 0:
            text = f"Redis deleted {lost:,} unread entries of {self._stream!r}. Trim it less."
            self._gaps.append(Gap(text, lost))
        self._is_ahead = added > 0 and newest < at
        self._passed = None if before is None or self._is_ahead else before + len(entries)
        self._lag = 0 if at_end else max(1, added - (self._passed or 0))

    def _describe(self, error: Exception) -> Fault:
        kinds, reason = _redis.exceptions, self._text(error).rstrip(".")
        if isinstance(error, kinds.AuthenticationError):
            advice = "Check the user name and password."
        elif isinstance(error, kinds.NoPermissionError):
            advice = f"Grant the user +@read +select ~{self._stream}."
        elif isinstance(error, kinds.AskError | kinds.ClusterDownError):
            reason, advice = "no node serves the stream now", "Check the cluster's health."
        elif "WRONGTYPE" in reason:
            advice = "Name a key that is a stream."
        else:
            advice = "Check the address, and that the server is running."
        is_denied = isinstance(error, kinds.AuthenticationError | kinds.NoPermissionError)
        return Fault(f"Cannot read {self.name}: {reason}. {advice}", is_denied)

    def _text(self, error: Exception) -> str:
        return without_secrets(str(error), self._settings)


def _order(entry_id: str) -> list[int]:
    return [int(part) for part in entry_id.split("-")]
