"""How a monitor's feeds stand, and where every event has gone, as plain data."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from ..core.report import jsonable
from ..io.job import Job
from ..io.job.evidence import find_doubts
from ..io.sources import Status
from ..streams.times import SECOND, duration
from .clocks import shown, wall_time
from .errors import DiskFull
from .history import LIFETIME, History
from .pipeline import Pipeline
from .pump import Pump
from .runner import Runner
from .states import add_up, read_state
from .store import Database, one

log = logging.getLogger("streammetrics")

MAX_SENDERS_SHOWN = 200
SENDERS_SHOWN_FOR = duration("1d")
SILENT_AFTER = duration("2m")
_RETOLD_AFTER = duration("10m")
_FEW = 100  # events, which show nothing about a feed


def snapshot(pipeline: Pipeline) -> dict[str, Any]:
    """A model as of the commit that the writer has just made."""
    metadata, join = pipeline.metadata, pipeline.join
    feeds = [_feed(pipeline, name) for name in pipeline.clocks]
    return {
        "name": pipeline.model.name,
        "number": pipeline.number,
        "misread": partial(
            _find_misreading, pipeline.history, next(iter(pipeline.intakes.values())).job
        ),
        "received": sum(feed["received"] for feed in feeds) + metadata.from_states,
        "counted": metadata.counted,
        "skipped": metadata.skipped,
        "rejected": sum(feed["rejected"] for feed in feeds),
        "last_rejection": pipeline.rejection,
        "late": metadata.late,
        "set_aside": metadata.ahead + metadata.lost_ahead,
        "from_states": metadata.from_states,
        "repeated_states": metadata.repeated_states,
        "dropped_alerts": metadata.dropped_alerts,
        "closed_until": shown(metadata.closed),
        "rules": pipeline.rules,
        "feeds": feeds,
        "join": join
        and jsonable(
            join.counts
            | {"coverage": join.coverage(), "clock": join.clock, "stalled": join.stalled}
            | {"label_lag_seconds": join.label_lag}
        ),
    }


def _feed(pipeline: Pipeline, name: str) -> dict[str, Any]:
    counts, clock = pipeline.metadata.feeds[name], pipeline.clocks[name]
    return {
        "name": name,
        "fields": counts.fields,
        "unseen": [counts.fields[role] for role in counts.unseen if counts.fields],
        "received": counts.received,
        "rejected": counts.rejected,
        "rejected_share": counts.rejected_share,
        "lost": counts.lost,
        **pipeline.intakes[name].tally,
        "gaps": counts.gaps,
        "last_gap": counts.last_gap,
        "repeated_requests": counts.repeated_requests,
        "last_event": shown(counts.heard),
        "event_time": shown(clock.newest),
        "caught_up": clock.is_caught_up,
        "ended": clock.status.ended,
        "partitions": [
            {"name": partition, "event_time": shown(now), "idle": is_idle}
            for partition, (now, is_idle) in sorted(clock.partitions(wall_time()).items())
        ],
    }


def _find_misreading(history: History, job: Job, db: Database) -> str | None:
    """What would stop a report on the model's events. A feed cannot stop, so it is a problem."""
    if job.known_classes or not job.header:  # nothing to doubt, or only states have come
        return None
    rows = [row for row, _ in history.rows(db, LIFETIME, 0, 1)]
    states = (read_state(data, history.plain) for data in history.blobs(db, rows, "total"))
    doubts = find_doubts(job, add_up(history.plain, states))
    return next((str(doubt.message) for doubt in doubts if doubt.stops), None)


def _source(pump: Pump | None) -> dict[str, Any]:
    status = pump.status() if pump else Status(connected=True)
    named = ("connected", "error", "lag", "lag_unit", "denied", "blocked")
    return {
        "source": pump.source.name if pump else None,
        "durable": pump.source.durable if pump else True,
        **{name: getattr(status, name) for name in named},
    }


def _senders(db: Database, model: int) -> list[dict[str, Any]]:
    now = wall_time()
    recent = "select * from senders where model = ? and time > ? order by time desc limit ?"
    query = f"select json_group_array(json_array(name, time, events, stopped)) from ({recent})"
    found = one(db, query, model, now - SENDERS_SHOWN_FOR, MAX_SENDERS_SHOWN)
    return [
        {"name": name, "last_seen": shown(time), "events": events, "stopped": bool(stopped)}
        | {"silent_seconds": (now - time) / SECOND}
        | {"silent": not stopped and now - time > SILENT_AFTER}
        for name, time, events, stopped in sorted(msgspec.json.decode(found))
    ]


def problems_of(model: Mapping[str, Any]) -> Iterator[str]:
    for feed in model["feeds"]:
        if feed["error"]:
            yield f"{feed['source']}: {feed['error']}"
    yield from _faults_in_events(model)
    if model["misread"]:
        yield f"The events of {model['name']} may be misread. {model['misread']}"
    if model["join"] and model["join"]["stalled"]:
        yield f"The labels of {model['name']} are more than a timeout behind its predictions."


def _faults_in_events(model: Mapping[str, Any]) -> Iterator[str]:
    for feed in model["feeds"]:
        if feed["rejected_share"] > 0.5:
            yield f"Most {feed['name']} of {model['name']} are rejected. See the dead letters."
        if feed["left_out"] > _FEW and not feed["received"]:
            yield f"All {feed['name']} of {model['name']} are left out. Check its `where`."
        for field in feed["unseen"] if feed["received"] > _FEW else ():
            yield f"No event of {model['name']} has had the field {field!r}. Check its spelling."
    if model["set_aside"] > max(model["counted"] / 2, _FEW):
        yield f"Most events of {model['name']} are stamped in the future. Check their time zone."


class ProblemLog:
    """Logs each fault in a model's events as it appears, and now and then why one was rejected."""

    def __init__(self) -> None:
        self._faults: set[str] = set()
        self._told: dict[str, tuple[int, int]] = {}  # by model: how many were rejected, and when

    def note(self, snapshots: Mapping[str, Mapping[str, Any]]) -> None:
        faults = {fault for model in snapshots.values() for fault in _faults_in_events(model)}
        for fault in sorted(faults - self._faults):
            log.warning("%s", fault)
        self._faults, now = faults, wall_time()
        for name, model in snapshots.items():
            told, then = self._told.get(name, (0, 0))
            if model["last_rejection"] and model["rejected"] > told and now - then > _RETOLD_AFTER:
                self._told[name] = model["rejected"], now
                text = "%s has rejected %s events. The newest: %.500s"
                log.warning(text, name, f"{model['rejected']:,}", model["last_rejection"])


def overall(
    db: Database,
    runners: Sequence[Runner],
    failure: Exception | None,
) -> dict[str, Any]:
    """The snapshots, with what has to be fresh even when nothing can be committed."""
    pump_of = {(each.model.name, pump.feed): pump for each in runners for pump in each.pumps}
    snapshots = {each.model.name: saved for each in runners if (saved := each.snapshot)}
    stopped = {each.model.name: reason for each in runners if (reason := each.stopped)}
    firing = "select count(*) from alerts where model = ? and until is null"
    models = []
    for name, saved in snapshots.items():
        model = dict(saved)
        number = model.pop("number")
        feeds = [feed | _source(pump_of.get((name, feed["name"]))) for feed in model["feeds"]]
        more = {"feeds": feeds, "senders": _senders(db, number), "firing": one(db, firing, number)}
        models.append(model | more | {"misread": model["misread"](db)})
    problems = [str(failure)] if failure else []
    problems += [*stopped.values(), *filter(None, (each.fault for each in runners))]
    problems += [problem for model in models for problem in problems_of(model)]
    return {
        "ok": not problems,
        "problems": problems,
        "writable": failure is None,
        "disk_full": isinstance(failure, DiskFull),
        "unsent_alerts": one(db, "select count(*) from outbox"),
        "stopped": stopped,
        "models": models,
    }
