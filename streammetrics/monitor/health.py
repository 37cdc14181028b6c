"""How a monitor's feeds stand, and where every event has gone, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from ..alerts import Alert
from ..core.report import jsonable
from ..io.job import Job
from ..io.job.evidence import find_doubts
from ..io.sources import Status
from ..streams.join_report import format_delay
from ..streams.times import SECOND, duration, format_duration
from ..streams.watermark import NEVER
from . import notices, problems
from .clocks import shown, wall_time
from .config import Model
from .diagnosis import add_totals
from .errors import DiskFull
from .history import History
from .pipeline import Pipeline
from .pump import Pump
from .runner import Runner
from .store import Database, one

MAX_SENDERS_SHOWN = 200
SENDERS_SHOWN_FOR = duration("1d")
REFUSAL_SHOWN_FOR = duration("1d")  # as a problem, unless the webhook takes a message sooner
SILENT_AFTER = duration("2m")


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
        "last_rejection": next(filter(None, (feed["last_rejection"] for feed in feeds)), None),
        "late": metadata.late,
        "deleted": metadata.deleted,
        "set_aside": metadata.ahead + metadata.lost_ahead,
        "from_states": metadata.from_states,
        "states": metadata.states,
        "repeated_states": metadata.repeated_states,
        "dropped_alerts": metadata.dropped_alerts,
        "closed_until": shown(metadata.closed),
        "has_judged": pipeline.has_judged,
        "rules": pipeline.rules,
        "rule_error": metadata.rule_error,
        "feeds": feeds,
        "join": join
        and jsonable(
            join.counts
            | {"coverage": join.coverage(), "clock": join.clock, "stalled": join.stalled}
            | {"label_lag_seconds": join.label_lag}
            | {"amended_labels": metadata.amended_labels, "expired_labels": metadata.expired_labels}
            | {"overdue_labels": metadata.overdue_labels}
            | {"delays": {f"p{n}": join.delay_quantile(n / 100) for n in (50, 90, 99)}}
            | {"provisional": _describe_provisional(pipeline)}
        ),
    }


def _describe_provisional(pipeline: Pipeline) -> dict[str, Any]:
    """Whether a joined model's rules that need labels can fire yet, and if not, why."""
    own: Any = pipeline.metadata.arrivals
    join: Any = pipeline.join
    _, early, estimate, final = pipeline.judges
    age, timeout = format_duration(own.age), join.settings["timeout"]
    only = "Only volume, scores and missing values are judged"
    if not pipeline.rules:
        status, message = "unavailable", "There are no rules, so nothing is judged."
    elif not (early.rules or estimate.rules):
        status = "judging" if pipeline.has_judged else "unavailable"
        message = f"{only} until a prediction's wait of {timeout} has ended."
    elif join.counts["labels"] == join.counts["unmatched_labels"]:
        status, message = "learning", f"No prediction has had a label yet. {only}."
    elif join.label_lag * SECOND > own.age + own.step:
        behind = format_delay(join.label_lag, ".0f")
        status, message = "unavailable", f"Labels are {behind} behind. {only} since then."
    elif own.judged <= own.oldest:
        status, message = "learning", f"No prediction has had {age} for its label yet. {only}."
    elif not (early.alerts.has_baseline or estimate.alerts.has_baseline):
        status = "judging" if final.alerts.has_baseline else "learning"
        message = f"Too few labels have come within {age} to know what is usual. {only} early."
    else:
        status = "judging"
        message = f"Rules that need labels judge predictions after {age}, and again at {timeout}."
    until, share = own.slow_labels
    return {
        "status": status,
        "message": message,
        "age": age,
        "judged_until": shown(own.judged) if early.rules or estimate.rules else None,
        "arrivals_judged_until": shown(own.closed),
        "maturity_known": own.age_checked > NEVER,
        "slowed_to": share if own.judged < until else None,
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
        "last_rejection": counts.last_rejection,
        "skipped": counts.skipped,
        "last_skip": counts.last_skip,
        "lost": counts.lost,
        **pipeline.intakes[name].tally,
        "gaps": counts.gaps,
        "last_gap": counts.last_gap,
        "repeated_requests": counts.repeated_requests,
        "watched_since": shown(clock.started),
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
    doubts = find_doubts(job, add_totals(db, history, history.total_rows(db)))
    return next((str(doubt.message) for doubt in doubts if doubt.stops), None)


def _source(pump: Pump | None, is_read: bool) -> dict[str, Any]:
    status = pump.status() if pump else Status(connected=not is_read)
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


def _with_sources(saved: Mapping[str, Any], model: Model, pumps: Sequence[Pump]) -> dict[str, Any]:
    pump_of = {pump.feed: pump for pump in pumps}
    feeds = [
        feed | _source(pump_of.get(feed["name"]), model.feeds.get(feed["name"]) is not None)
        for feed in saved["feeds"]
    ]
    return {**saved, "feeds": feeds}


def review(
    pipeline: Pipeline, pumps: Sequence[Pump], fault: str | None
) -> tuple[dict[str, Any], list[Alert]]:
    """A model's `snapshot`, and the problems that it fires or resolves in this transaction."""
    saved = snapshot(pipeline)
    return saved, pipeline.review(_with_sources(saved, pipeline.model, pumps) | {"fault": fault})


def overall(
    db: Database,
    runners: Sequence[Runner],
    failure: Exception | None,
) -> dict[str, Any]:
    """The snapshots, with what has to be fresh even when nothing can be committed."""
    stopped = {each.model.name: reason for each in runners if (reason := each.stopped)}
    firing = "select count(*) from alerts where model = ? and until is null"
    models: list[dict[str, Any]] = []
    found = [str(failure)] if failure else []
    refusal = notices.read_refusal(db)
    if refusal and refusal.is_newest and wall_time() - refusal.time < REFUSAL_SHOWN_FOR:
        found.append(f"{refusal.reason} Check that the receiver takes Slack's form of message.")
    for runner in runners:
        found += filter(None, (runner.stopped, runner.fault))  # which the store may not hold
        if saved := runner.snapshot:
            model = _with_sources(saved, runner.model, runner.pumps)
            number = model.pop("number")
            own = {each["rule"]: each["message"] for each in problems.firing(db, number)}
            found += [f"{model['name']}: {text}" for text in own.values() if text != runner.fault]
            misread = problems.read_misreading(db, number)
            more = {"senders": _senders(db, number), "firing": one(db, firing, number)}
            models.append(model | more | {"problems": own, "misread": misread})
    return {
        "ok": not found,
        "problems": found,
        "notes": [
            f"{each['name']}: {each['join']['provisional']['message']}"
            for each in models
            if each["join"] and each["join"]["provisional"]["status"] != "judging"
        ],
        "writable": failure is None,
        "disk_full": isinstance(failure, DiskFull),
        "last_webhook_refusal": refusal and refusal.reason,
        "stopped": stopped,
        "models": models,
    }
