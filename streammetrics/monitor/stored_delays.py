"""A join's sample of delays in the store. A commit appends its own, so it costs what it adds."""

from __future__ import annotations

from typing import Any

from ..core import codec
from ..streams.delays import DelaySample
from ..streams.stored import unpacked
from . import store

MAX_PARTS = 32  # before they are made one
_PARTS = "from saved where model = ? and name between 'delays 00' and 'delays 99'"


class _Part:
    def __init__(self, sample: DelaySample) -> None:
        self.fields = sample.dump()

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, self.fields

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self._restore(saved[1])

    def _restore(self, fields: dict[str, Any]) -> None:
        self.fields = fields


def read_delays(db: store.Database, model: int, sample: DelaySample) -> DelaySample:
    """Fill an empty sample."""
    rows = db.execute(f"select value {_PARTS} order by name", (model,)).fetchall()
    for place, (data,) in enumerate(rows):
        part = codec.decode(data, lambda name: _Part).fields
        if place:
            times = part["time"]
            sample.add(times, times + part["delay"], part["score"], unpacked(part["key"]))
        else:
            sample.restore(part)
    return sample


def append_delays(db: store.Database, model: int, new: DelaySample) -> None:
    parts = store.one(db, f"select count(*) {_PARTS}", model)
    store.save(db, model, f"delays {parts:02}", codec.encode(_Part(new)))
    if parts >= MAX_PARTS:
        whole = read_delays(db, model, DelaySample(new.timeout, new.on_timeout))
        db.execute(f"delete {_PARTS}", (model,))
        append_delays(db, model, whole)
