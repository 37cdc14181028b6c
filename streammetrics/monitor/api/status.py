"""How the monitor itself stands: for people, for probes and for Prometheus."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response
from prometheus_client import ProcessCollector
from prometheus_client.exposition import choose_encoder

from streammetrics.integrations.prometheus import Families
from streammetrics.monitor.api.selection import InRange, Json, TheMonitor, UpToNow
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.symptoms import STOPPED
from streammetrics.streams.times import SECOND, as_datetime, duration, format_duration, instant

router = APIRouter(tags=["Status"])

_PROBLEM = "1 for each thing that stops the monitor from counting or judging."


def health_of(request: Request) -> dict[str, Any]:
    found = request.app.state.monitor.health()
    for webhook in request.app.state.webhooks:
        if error := webhook.error:
            problem = f"{webhook.name} fails: {error}."
            found |= {"ok": False, "problems": [*found["problems"], problem]}
    return found


@router.get("/api/health")
def health(request: Request) -> Json:
    """Any `problems`, each feed's lag, and where every event has gone."""
    return Json(health_of(request))


@router.get("/healthz")
async def alive() -> Json:
    """200 while the process answers. It needs no token."""
    return Json({"ok": True})


@router.get("/readyz")
def ready(monitor: TheMonitor) -> Json:
    """200 while events can be stored, and otherwise 503. It needs no token."""
    if not monitor.health()["writable"]:
        raise HTTPException(503, "The store cannot be written.")
    return Json({"ok": True})


@router.get("/metrics", response_class=Response)
def metrics(
    request: Request,
    monitor: TheMonitor,
    last: Annotated[str, Query(description="The stretch that metrics are of.")] = "15m",
) -> Response:
    """Recent metrics, lag and event accounting, for Prometheus."""
    families, found = Families(), health_of(request)
    for model in found["models"]:
        _add_metrics(families, monitor, model["name"], last)
        _add_model(families, model)
        if model["join"]:
            _add_pending(families, monitor, model["name"], last, model["join"]["provisional"])
        for feed in model["feeds"]:
            _add_feed(families, feed, model=model["name"], feed=feed["name"])
    for name in found["stopped"]:
        families.gauge("problem", _PROBLEM, 1, model=name, problem=STOPPED)
    _add_service(families, found)
    if webhooks := request.app.state.webhooks:
        sent, failures = sum(x.sent for x in webhooks), sum(x.failures for x in webhooks)
        families.counter("webhook_alerts", "Alerts that a webhook accepted.", sent)
        families.counter("webhook_failures", "Attempts to post that failed.", failures)
    families.extend(ProcessCollector(registry=None).collect())
    encode, kind = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(families), headers={"Content-Type": kind})


def _add_metrics(families: Families, monitor: Monitor, model: str, last: str) -> None:
    # The newest window may have only just begun, so one alone could hold next to nothing.
    length = max(duration(last, "last"), 2 * duration(monitor.model(model).window))
    stretch = InRange(model=model, last=format_duration(length)).stretch(monitor)
    families.add_metrics(model, monitor.state(*stretch), hidden=monitor.hidden_metrics(model))


def _add_pending(
    families: Families, monitor: Monitor, model: str, last: str, early: Mapping[str, Any]
) -> None:
    """The newest predictions, and the newest that are old enough to be judged on their labels."""
    length = max(duration(last, "last"), 2 * duration(monitor.model(model).window))
    stretch = UpToNow(model=model, last=format_duration(length)).stretch(monitor)
    families.add_arrivals(model, monitor.arrived(*stretch))
    text = "1 while the rules that need labels have enough of them to fire."
    families.gauge("join_judging", text, early["status"] == "judging", model=model)
    if end := early["judged_until"]:
        found = monitor.provisional(model, as_datetime(instant(end) - length), end)
        if found.count:  # or nothing would pass for fully mature
            families.add_provisional(model, found, monitor.hidden_metrics(model))


def _add_model(families: Families, found: Mapping[str, Any]) -> None:
    model = found["name"]
    families.add_event_counts(model, found)
    firing = found["firing"] - len(found["problems"])
    families.gauge("firing_alerts", "Alerts about the model that are firing.", firing, model=model)
    for name in found["problems"]:
        families.gauge("problem", _PROBLEM, 1, model=model, problem=name)
    text = "Alerts that were dropped unsent, because the outbox was full."
    families.counter("dropped_alerts", text, found["dropped_alerts"], model=model)
    text = "Events that came in the states of replicas and engines."
    families.counter("state_events", text, found["from_states"], model=model)
    text = "Senders of states that were heard in the last day, but not lately."
    families.gauge("silent_senders", text, sum(s["silent"] for s in found["senders"]), model=model)
    text = "The event time up to which windows have been judged."
    families.gauge("closed_timestamp_seconds", text, _seconds(found["closed_until"]), model=model)


def _add_feed(families: Families, found: Mapping[str, Any], **labels: str) -> None:
    for name, key, text in (
        ("feed_received_events", "received", "Events that arrived, valid or not."),
        ("feed_lost_events", "lost", "Events that the source deleted before they were read."),
        ("feed_gaps", "gaps", "Times that events may have been lost, also in unknown number."),
        ("feed_repeated_requests", "repeated_requests", "Retries that were recognised."),
    ):
        families.counter(name, text, found[key], **labels)
    for name, value, text in (
        ("feed_connected", found["connected"], "1 while the source can be read."),
        (f"feed_lag_{found['lag_unit']}", found["lag"], "What the source has yet to give."),
        ("feed_arrival_timestamp_seconds", _seconds(found["last_event"]), "The last arrival."),
        ("feed_event_timestamp_seconds", _seconds(found["event_time"]), "The newest event time."),
    ):
        families.gauge(name, text, value, **labels)


def _add_service(families: Families, found: Mapping[str, Any]) -> None:
    for name, key, text in (
        ("healthy", "ok", "1 while /api/health lists no problem."),
        ("store_writable", "writable", "1 while events can be stored."),
        ("store_size_bytes", "store_bytes", "The size of the store on disk."),
        ("queue_size_bytes", "queued_bytes", "What is waiting to be stored."),
        ("unsent_alerts", "unsent_alerts", "Alerts that are waiting for the webhook."),
    ):
        families.gauge(name, text, found[key])


def _seconds(time: str | None) -> float | None:
    return None if time is None else instant(time) / SECOND
