"""What a monitor keeps for people to read: alerts, their outbox, and dead letters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from ..alerts import Alert
from ..streams.slice_keys import key_name
from ..streams.times import instant
from .metadata import Metadata
from .store import Database

MAX_ALERTS = 20_000  # that are resolved, for each model
MAX_UNSENT = 20_000
MAX_DEAD_LETTERS = 1000  # for each model
MAX_STORED_EVENT_BYTES = 2048


def described(alert: Alert) -> dict[str, Any]:
    """An alert as JSON, with the name by which queries know its slice."""
    return alert.to_dict() | {"slice": None if alert.overall else key_name(alert.key)}


def keep_alerts(db: Database, model: int, alerts: Sequence[Alert]) -> None:
    for alert in alerts:
        identity = repr((alert.rule, alert.overall, alert.key))
        values = model, identity, instant(alert.time), msgspec.json.encode(described(alert))
        if alert.status == "firing":
            db.execute("insert into alerts values (null, ?1, ?2, ?3, null, ?4, null)", values)
        else:
            db.execute(
                "update alerts set until = ?3, resolved = ?4 "
                "where model = ?1 and identity = ?2 and until is null",
                values,
            )
    db.execute(
        "delete from alerts where model = ?1 and until is not null and since < "
        "(select since from alerts where model = ?1 order by since desc limit 1 offset ?2)",
        (model, MAX_ALERTS),
    )


def post_alerts(db: Database, model: int, alerts: Sequence[Alert]) -> int:
    """Put alerts in the outbox. Returns how many old ones had to make room."""
    rows = [(model, msgspec.json.encode(described(alert))) for alert in alerts]
    db.executemany("insert into outbox values (null, ?, ?)", rows)
    surplus = "delete from outbox where id <= (select max(id) from outbox) - ?"
    return db.execute(surplus, (MAX_UNSENT,)).rowcount


def keep_dead_letters(
    db: Database,
    model: int,
    metadata: Metadata,
    letters: Sequence[tuple[int, str, str, str, bytes]],
) -> None:
    """Each is a time, a feed, a partition, a reason and the event."""
    kept = letters[-MAX_DEAD_LETTERS:]
    rows = [
        (
            model,
            number,
            *about,
            reason.encode(errors="replace").decode(),
            event[:MAX_STORED_EVENT_BYTES],
        )
        for number, (*about, reason, event) in enumerate(kept, metadata.dead_letters + 1)
    ]
    db.executemany("insert into dead_letters values (?, ?, ?, ?, ?, ?, ?)", rows)
    metadata.dead_letters += len(kept)
    old = model, metadata.dead_letters - MAX_DEAD_LETTERS
    db.execute("delete from dead_letters where model = ? and number <= ?", old)
