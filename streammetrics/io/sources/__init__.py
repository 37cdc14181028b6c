"""Feeds of raw events: a growing file, standard input, Kafka and Redis Streams."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streammetrics.io.sources.base import Piece, Positions, Source, SourceError, Status

__all__ = ["Piece", "Positions", "Source", "SourceError", "Status", "open_source"]


def open_source(
    spec: str, settings: Mapping[str, Any] | None = None, with_timestamps: bool = False
) -> Source:
    """The source that `spec` describes, ready for its `open`. Nothing is read or reached yet.

    `spec` is a path, `-` for standard input, `kafka://host:port/topic` or
    `redis://host:port/stream`. `settings` go to the broker's client.
    `with_timestamps` asks a broker for the time of each event.

    >>> open_source("-").name
    'standard input'
    """
    settings = settings or {}
    scheme = spec.partition("://")[0].lower() if "://" in spec else None
    if scheme == "kafka":
        from streammetrics.io.sources.kafka import KafkaSource

        return KafkaSource(spec, settings, with_timestamps)
    if scheme in ("redis", "rediss"):
        from streammetrics.io.sources.redis import RedisSource

        return RedisSource(spec, settings, with_timestamps)
    if scheme is not None:
        raise SourceError(
            f"There is no {scheme}:// source. Use a file's path, - for standard input, "
            "kafka://host:port/topic or redis://host:port/stream."
        )
    if settings:
        raise SourceError(f"Only Kafka and Redis take settings, and {spec!r} is neither.")
    if spec == "-":
        from streammetrics.io.sources.stdin import StdinSource

        return StdinSource()
    from streammetrics.io.sources.file import FileSource

    return FileSource(Path(spec))
