"""The one route that the dashboard's page polls. Its shape follows the page, so /docs omits it."""

import gzip
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field, FiniteFloat

from streammetrics.monitor.api.banner import curl_command
from streammetrics.monitor.api.selection import Json, MaybeProvisional, Selection, TheMonitor
from streammetrics.monitor.api.status import health_of
from streammetrics.monitor.dashboard.scope import Choice
from streammetrics.monitor.dashboard.view import usual_range, view

router = APIRouter(prefix="/api", include_in_schema=False)


class ViewQuery(MaybeProvisional):
    provisional: bool = True
    arrival: str | None = None
    by: list[str] = Field([])
    figure: str | None = None
    threshold: FiniteFloat | None = None
    recall: float | None = Field(None, gt=0, le=1)
    incident: int | None = None
    alert: int | None = None
    paused: str | None = None  # a time, at which the range then ends


@router.get("/dashboard")
def dashboard(
    request: Request, monitor: TheMonitor, query: Annotated[ViewQuery, Query()]
) -> Response:
    """By default, the first model that runs and a recent range. `last=all` is all time."""
    if monitor.preparing:
        return Json({"detail": monitor.preparing}, 202)
    health = health_of(request)
    names = [*(each["name"] for each in health["models"]), *health["stopped"]]
    model = monitor.model(query.model or next(iter(names), None))
    has_start = query.start is not None or query.incident is not None
    last = query.last or (None if has_start else usual_range(model.window))
    query.model, query.last = model.name, None if last == "all" else last
    is_past, paused = query.end is not None, query.paused if "T" in (query.paused or "") else None
    query.end = query.end or paused
    choice = Choice(
        *query.chosen(monitor),
        **query.model_dump(exclude={*Selection.model_fields, "paused"}),
        is_past=is_past,
        is_paused=paused is not None,
    )
    command = curl_command(monitor, model, str(request.base_url).rstrip("/"))
    answer = Json(view(monitor, health, choice) | {"last": last, "first_steps": command})
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return answer
    packed = gzip.compress(answer.body, 1)  # hundreds of kilobytes of curves, every few seconds
    return Response(packed, 200, {"Content-Encoding": "gzip"}, answer.media_type)
