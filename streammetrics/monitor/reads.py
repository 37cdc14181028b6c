"""A source's read that is too much for one turn: cut into parts, which wait in the store.

A source has a position only for the end of a read. So the parts are stored with that position, and
each leaves the store in the commit that counts it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from ..core.layout import Ints
from . import store
from .delta import MAX_TURN_WINDOWS
from .intake import Parsed
from .pipeline import Pipeline

MAX_JOIN_EVENTS = 4096  # in a part: each is a row to insert or to find


class Read(NamedTuple):
    """`cuts` are the places among the events where each partition after the first begins."""

    partitions: list[str]
    cuts: list[int]
    events: bytes | list[bytes]
    timestamps: list[int]


def split_read(pipeline: Pipeline, feed: str, read: Read, parsed: Parsed) -> list[Read]:
    """Parts that each fit in a turn. Safe on any thread."""
    events = parsed.events
    if pipeline.model.join:
        part_of = np.arange(len(events)) // MAX_JOIN_EVENTS
    else:
        windows = np.zeros(len(events), np.int64)
        windows[events.valid] = pipeline.intakes[feed].read_times(parsed) // pipeline.history.window
        part_of = _assign_parts(windows)
    if not part_of.any():
        return [read]
    order, parts = np.argsort(part_of, kind="stable"), []
    for indices in np.split(order, np.flatnonzero(np.diff(part_of[order])) + 1):
        owners, starts = np.unique(np.searchsorted(read.cuts, indices, "right"), return_index=True)
        places = indices.tolist()
        parts.append(
            Read(
                [read.partitions[owner] for owner in owners],
                starts[1:].tolist(),
                [bytes(events.raw_at(place)) for place in places],
                [read.timestamps[place] for place in places] if read.timestamps else [],
            )
        )
    return parts


def _assign_parts(windows: Ints) -> Ints:
    """A part for each event, such that a part has few windows."""
    if not len(windows) or np.ptp(windows) < MAX_TURN_WINDOWS:
        return np.zeros(len(windows), np.int64)
    distinct, firsts, ranks = np.unique(windows, return_index=True, return_inverse=True)
    # The order is kept if it can be: gathered together, outliers would move the watermark.
    in_order = np.sort(firsts).searchsorted(np.arange(len(windows)), "right") - 1
    in_order //= MAX_TURN_WINDOWS
    touched = np.bincount(np.unique(in_order * len(distinct) + ranks) // len(distinct))
    return in_order if touched.max() <= 2 * MAX_TURN_WINDOWS else ranks // MAX_TURN_WINDOWS


def keep_parts(pipeline: Pipeline, feed: str, parts: Sequence[Read]) -> None:
    """Any earlier ones must have been counted."""
    for left, part in enumerate(reversed(parts), 1):
        store.save(pipeline.db, pipeline.number, _name(feed, left), msgspec.msgpack.encode(part))
    pipeline.metadata.feeds[feed].parts_left = len(parts)


def drop_part(pipeline: Pipeline, feed: str) -> None:
    """Forget the first part, which this transaction counts."""
    metadata = pipeline.metadata.feeds[feed]
    query = "delete from saved where model = ? and name = ?"
    pipeline.db.execute(query, (pipeline.number, _name(feed, metadata.parts_left)))
    metadata.parts_left -= 1


def count_kept_parts(pipeline: Pipeline) -> None:
    """Finish the read that a kill cut short."""
    for feed, intake in pipeline.intakes.items():
        while left := pipeline.metadata.feeds[feed].parts_left:
            saved = store.load(pipeline.db, pipeline.number, _name(feed, left))
            part = Read(*msgspec.msgpack.decode(saved or b""))
            parsed = intake.parse(part.events, part.timestamps)
            pipeline.take_events(feed, part.partitions, parsed, part.cuts)
            drop_part(pipeline, feed)


def _name(feed: str, left: int) -> str:
    return f"part {left} of {feed}"
