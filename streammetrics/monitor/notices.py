"""What a monitor keeps for people to read: alerts, their outbox, and dead letters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from ..alerts import Alert
from ..streams.slice_keys import key_name
from ..streams.times import instant
from .clocks import shown, wall_time
from .metadata import Metadata
from .store import Database, load, save

MAX_ALERTS = 20_000  # that are resolved, for each model
MAX_UNSENT = 20_000
MAX_DEAD_LETTERS = 1000  # for each model
MAX_STORED_EVENT_BYTES = 2048


_SERVICE, _REFUSAL = 0, "refusal"  # in `saved` and `outbox`, where no model has this number


class Refusal(msgspec.Struct):
    """Why the webhook last refused an alert for good, and whether it has taken none since."""

    reason: str
    time: int
    is_newest: bool = True


def read_refusal(db: Database) -> Refusal | None:
    saved = load(db, _SERVICE, _REFUSAL)
    return None if saved is None else msgspec.json.decode(saved, type=Refusal)


def remove_sent(db: Database, ids: Sequence[int], refusal: Refusal | None) -> None:
    """Take alerts out of the outbox, once they are delivered or refused."""
    db.executemany("delete from outbox where id = ?", [(each,) for each in ids])
    if refusal is None and (refusal := read_refusal(db)):
        refusal.is_newest = False
    if refusal:
        save(db, _SERVICE, _REFUSAL, msgspec.json.encode(refusal))


def described(alert: Alert) -> dict[str, Any]:
    """An alert as JSON, with the name by which queries know its slice."""
    return alert.to_dict() | {"slice": None if alert.overall else key_name(alert.key)}


def publish(db: Database, model: int, alerts: Sequence[Alert], has_outbox: bool) -> int:
    """Store alerts, and queue them for the webhook. Returns how many unsent ones made room."""
    if not alerts:
        return 0
    _keep_alerts(db, model, alerts)
    return _post_alerts(db, model, alerts) if has_outbox else 0


def withdraw_all(db: Database, model: int, name: str, has_outbox: bool) -> None:
    """Tell the webhook that a deleted model's alerts are over, after what it has yet to hear."""
    query = "select id, alert from outbox where model = ?"
    for row, unsent in db.execute(query, (model,)).fetchall():
        named = msgspec.json.encode(msgspec.json.decode(unsent) | {"model": name})
        db.execute("update outbox set model = ?, alert = ? where id = ?", (_SERVICE, named, row))
    query = "select fired from alerts where model = ? and until is null order by id"
    for (fired,) in db.execute(query, (model,)).fetchall() if has_outbox else ():
        alert = msgspec.json.decode(fired)
        where = "" if alert["slice"] is None else f" in {alert['slice']}"
        message = f"The alert '{alert['rule']}'{where} is withdrawn: its model was deleted."
        alert |= {"model": name, "status": "resolved", "message": message}
        alert["time"] = shown(wall_time())
        db.execute("insert into outbox values (null, ?, ?)", (_SERVICE, msgspec.json.encode(alert)))


def revise_alert(db: Database, model: int, alert: Alert) -> None:
    """Replace what a firing alert says."""
    query = "update alerts set fired = ? where model = ? and identity = ? and until is null"
    db.execute(query, (msgspec.json.encode(described(alert)), model, _identity(alert)))


def _identity(alert: Alert) -> str:
    return repr((alert.rule, alert.overall, alert.key))


def _keep_alerts(db: Database, model: int, alerts: Sequence[Alert]) -> None:
    for alert in alerts:
        values = model, _identity(alert), instant(alert.time), msgspec.json.encode(described(alert))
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


def _post_alerts(db: Database, model: int, alerts: Sequence[Alert]) -> int:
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
