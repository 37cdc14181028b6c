"""What a monitor keeps for people to read: alerts, their outbox, and dead letters."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import msgspec

from ..alerts import Alert
from ..streams.slice_keys import key_name, one_key
from ..streams.times import instant
from .clocks import wall_time
from .incidents import Diagnoser, Fired, Incidents, Record, forget_empty
from .metadata import Metadata
from .store import Database, load, one, save

MAX_ALERTS = 20_000  # that are resolved, for each model
MAX_UNSENT = 20_000
MAX_DEAD_LETTERS = 1000  # for each model
MAX_STORED_EVENT_BYTES = 2048


_SERVICE = 0  # in `saved` and `outbox`, where no model has this number
_REFUSAL, _PROGRESS = "refusal", "progress"


class Refusal(msgspec.Struct):
    """Why a webhook last refused an alert for good, and whether it has taken none since."""

    reason: str
    time: int
    is_newest: bool = True
    webhook: str = ""  # its digest


def read_refusal(db: Database) -> Refusal | None:
    saved = load(db, _SERVICE, _REFUSAL)
    return None if saved is None else msgspec.json.decode(saved, type=Refusal)


def _digest(url: str) -> str:
    """What stands for a webhook in the store, since its URL is a secret."""
    return hashlib.sha256(url.encode()).hexdigest()


def _read_progress(db: Database, urls: Sequence[str]) -> dict[str, int]:
    """The last id that each webhook is done with. A new one is due all that the outbox holds."""
    saved = msgspec.json.decode(load(db, _SERVICE, _PROGRESS) or b"{}")
    return {digest: saved.get(digest, 0) for digest in map(_digest, urls)}


def read_unsent(db: Database, url: str, limit: int) -> list[Record]:
    query = (
        "select outbox.id, name, alert from outbox left join models on model = models.id "
        "where outbox.id > ? order by outbox.id limit ?"
    )
    rows = db.execute(query, (*_read_progress(db, [url]).values(), limit)).fetchall()
    return [{"id": id, "model": name} | msgspec.json.decode(alert) for id, name, alert in rows]


def count_unsent(db: Database, urls: Sequence[str]) -> int:
    """The alerts that any webhook has yet to take."""
    done = min(_read_progress(db, urls).values(), default=0)
    return one(db, "select count(*) from outbox where id > ?", done)


def mark_sent(db: Database, urls: Sequence[str], url: str, last: int, refusal: str | None) -> None:
    """Note that `url` is done with the alerts up to `last`. Delete those that all `urls` are."""
    progress, own = _read_progress(db, [*urls, url]), _digest(url)
    progress[own] = max(progress[own], last)
    save(db, _SERVICE, _PROGRESS, msgspec.json.encode(progress))
    db.execute("delete from outbox where id <= ?", (min(progress.values()),))
    if refusal:
        kept = Refusal(refusal, wall_time(), webhook=own)
        save(db, _SERVICE, _REFUSAL, msgspec.json.encode(kept))
    elif (known := read_refusal(db)) and known.webhook not in progress.keys() - {own}:
        known.is_newest = False
        save(db, _SERVICE, _REFUSAL, msgspec.json.encode(known))


def described(alert: Alert) -> dict[str, Any]:
    """An alert as JSON, with the name by which queries know its slice."""
    return alert.to_dict() | {"slice": None if alert.overall else key_name(alert.key)}


def identify_firing(record: Mapping[str, Any]) -> str:
    """What tells a `described` alert from any other, an earlier one of its rule and slice too."""
    return repr([record[name] for name in ("rule", "overall", "key", "since")])


def publish(
    db: Database,
    model: int,
    alerts: Sequence[Alert],
    has_outbox: bool,
    diagnoser: Diagnoser | None = None,
) -> int:
    """Store alerts in their incidents, and queue for the webhook those that began or ended.

    Only problems may come without a `diagnoser`. Returns how many unsent notices made room.
    """
    if not alerts:
        return 0
    incidents = Incidents(db, model, diagnoser)
    for time, together in groupby(alerts, lambda alert: instant(alert.time)):
        fired = []
        for alert in together:
            if alert.status == "firing":
                fired.append(Fired(_keep_fired(db, model, alert), alert, described(alert)))
            elif number := _find_firing(db, model, alert):
                values = time, msgspec.json.encode(described(alert)), number
                db.execute("update alerts set until = ?, resolved = ? where id = ?", values)
                incidents.note(number, described(alert))
        incidents.assign(fired)
        incidents.close_quiet(time)
    _delete_oldest(db, model)
    return _post(db, model, incidents.notices) if has_outbox else 0


def adopt_alerts(db: Database, model: int, diagnoser: Diagnoser | None) -> None:
    """Give incidents to alerts that fired under version 0.1.0. People were told of them then."""
    query = "select id, fired from alerts where model = ? and incident is null and until is null"
    fired = []
    for number, saved in db.execute(query, (model,)).fetchall():
        record = msgspec.json.decode(saved)
        numbers = {name: record[name] or 0.0 for name in ("value", "expected")}  # null if undefined
        key = {"key": one_key(record["key"], None)}
        fired.append(Fired(number, msgspec.convert(record | numbers | key, Alert), record))
    Incidents(db, model, diagnoser).assign(fired)


def withdraw_all(db: Database, model: int, name: str, has_outbox: bool) -> None:
    """Tell the webhook that a deleted model's incidents are over, after what it has yet to hear."""
    query = "select id, alert from outbox where model = ?"
    for row, unsent in db.execute(query, (model,)).fetchall():
        named = msgspec.json.encode(msgspec.json.decode(unsent) | {"model": name})
        db.execute("update outbox set model = ?, alert = ? where id = ?", (_SERVICE, named, row))
    adopt_alerts(db, model, None)
    incidents = Incidents(db, model, None)
    incidents.withdraw(wall_time(), "The incident is withdrawn: its model was deleted.")
    if has_outbox:
        _post(db, _SERVICE, [notice | {"model": name} for notice in incidents.notices])


def revise_alert(db: Database, model: int, alert: Alert) -> None:
    """Replace what a firing alert says."""
    number, record = _find_firing(db, model, alert), described(alert)
    db.execute("update alerts set fired = ? where id = ?", (msgspec.json.encode(record), number))
    Incidents(db, model, None).note(number, record)


def identify(alert: Alert) -> str:
    """Its rule and slice, of which only one alert can be firing."""
    return repr((alert.rule, alert.overall, alert.key))


def _find_firing(db: Database, model: int, alert: Alert) -> int:
    query = "select id from alerts where model = ? and identity = ? and until is null"
    return one(db, query, model, identify(alert)) or 0


def _keep_fired(db: Database, model: int, alert: Alert) -> int:
    values = model, identify(alert), instant(alert.time), msgspec.json.encode(described(alert))
    added = db.execute("insert into alerts values (null, ?, ?, ?, null, ?, null, null)", values)
    return added.lastrowid or 0


def _delete_oldest(db: Database, model: int) -> None:
    query = (
        "delete from alerts where model = ?1 and until is not null and since < "
        "(select since from alerts where model = ?1 order by since desc limit 1 offset ?2)"
    )
    if db.execute(query, (model, MAX_ALERTS)).rowcount:
        forget_empty(db, model)


def _post(db: Database, model: int, notices: Sequence[Record]) -> int:
    rows = [(model, msgspec.json.encode(notice)) for notice in notices]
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
