"""The routes that answer questions. They run on worker threads, and never wait for the writer."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from streammetrics.monitor.api.selection import (
    InRange,
    Json,
    MaybeProvisional,
    OfModel,
    Selection,
    TheMonitor,
    UpToNow,
)
from streammetrics.monitor.notices import MAX_ALERTS, MAX_DEAD_LETTERS
from streammetrics.monitor.queries import MAX_POINTS, POINTS
from streammetrics.render.export import to_csv

router = APIRouter(prefix="/api", tags=["Read"])


class ReportQuery(MaybeProvisional):
    format: Literal["json", "csv"] = "json"
    by: list[str] = Field([], description="List the slices of only this slice field, or these.")


class ArrivalsQuery(UpToNow):
    points: int = Field(POINTS, ge=1, le=MAX_POINTS, description="About this many steps at most.")


class SeriesQuery(MaybeProvisional, ArrivalsQuery):
    pass


class AlertsQuery(InRange):
    firing: bool = Field(False, description="Only those that are firing now.")
    limit: int = Field(200, ge=1, le=MAX_ALERTS)


class DeadLettersQuery(OfModel):
    limit: int = Field(100, ge=1, le=MAX_DEAD_LETTERS)


@router.get("/models")
def models(monitor: TheMonitor) -> Json:
    """Each model's settings and metrics, and the `start` and `end` of its history."""
    return Json(monitor.models())


@router.get("/report")
def report(monitor: TheMonitor, query: Annotated[ReportQuery, Query()]) -> Response:
    """What `streammetrics report --format json` gives. With no range, it is of all events ever."""
    found = monitor.report(*query.chosen(monitor), by=query.by, provisional=query.provisional)
    if query.format == "csv":
        return Response(to_csv(found), media_type="text/csv")
    return Json(found.to_dict())


@router.get("/series")
def series(monitor: TheMonitor, query: Annotated[SeriesQuery, Query()]) -> Json:
    """Metrics with intervals over time, at a `step` that suits the range."""
    return Json(monitor.series(*query.chosen(monitor), query.points, provisional=query.provisional))


@router.get("/arrivals")
def arrivals(monitor: TheMonitor, query: Annotated[ArrivalsQuery, Query()]) -> Json:
    """A joined model's volume, scores, flag rate and missing values, as predictions come."""
    return Json(monitor.arrivals(*query.chosen(monitor), query.points))


@router.get("/state", response_class=Response)
def state(monitor: TheMonitor, query: Annotated[Selection, Query()]) -> Response:
    """The chosen events as a state, for `streammetrics.from_bytes` or `streammetrics merge`."""
    found, is_partial = monitor.answer(*query.chosen(monitor))
    headers = {"Streammetrics-Incomplete": "true"} if is_partial else {}
    return Response(found.to_bytes(), 200, headers, "application/octet-stream")


@router.get("/alerts")
def alerts(monitor: TheMonitor, query: Annotated[AlertsQuery, Query()]) -> Json:
    """The alerts that fired during the range: those still firing, and then the newest."""
    return Json(monitor.alerts(*query.stretch(monitor), firing=query.firing, limit=query.limit))


@router.get("/incidents")
def incidents(monitor: TheMonitor, query: Annotated[AlertsQuery, Query()]) -> Json:
    """Alerts grouped by their cause: the incidents still open, and then the newest."""
    found = monitor.incidents(*query.stretch(monitor), firing=query.firing, limit=query.limit)
    return Json({"incidents": found})


@router.get("/dead-letters")
def dead_letters(monitor: TheMonitor, query: Annotated[DeadLettersQuery, Query()]) -> Json:
    """The newest events that could not be counted, each with its reason."""
    return Json(monitor.dead_letters(query.model, query.limit))
