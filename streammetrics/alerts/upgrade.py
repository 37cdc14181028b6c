"""Saved `Alerts` from before `Pools`, when each slice kept its own waiting windows."""

from __future__ import annotations

from typing import Any

import msgspec

from .pools import Pools
from .states import restore_key


def upgrade_watches(dumps: list[Any], pools: Pools, template: Any) -> list[Any]:
    """Move what waits into `pools`. Returns the rest, as `Watch.dump` would give it."""
    if template is not None:
        pools.add_keys([restore_key(each[0]) for each in dumps])
    upgraded = []
    for key, saved, pool, active, *typical in dumps:
        volume, series, scores, detections, pending, rate, last_seen, *accepted = (
            msgspec.msgpack.decode(saved)
        )
        negatives, positives, events, windows, *_ = pending
        state = None
        if pool is not None:
            (state := template.empty()).restore(pool)
        if restore_key(key) in pools.cells:
            weight = 0.0 if state is None else state.total_weight
            peak = max(volume[0], default=0)  # of its last windows
            columns = negatives, positives, events, weight, windows, rate, *last_seen, peak
            pools.put(restore_key(key), columns, state)
        # Each series also had two measures of its noise, which is now measured for all together.
        series = {name: fields[:5] + fields[7:] for name, fields in series.items()}
        history = msgspec.msgpack.encode([volume, series, scores, detections, *accepted])
        upgraded.append([key, history, active, next(iter(typical), None)])
    return upgraded
