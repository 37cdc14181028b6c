"""The one route that the dashboard's page polls. Its shape follows the page, so /docs omits it."""

import gzip
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import FiniteFloat

from streammetrics.monitor.api.banner import curl_command
from streammetrics.monitor.api.selection import Json, Selection, TheMonitor
from streammetrics.monitor.api.status import health_of
from streammetrics.monitor.dashboard.view import Choice, usual_range, view

router = APIRouter(prefix="/api", include_in_schema=False)


class ViewQuery(Selection):
    figure: str | None = None
    threshold: FiniteFloat | None = None


@router.get("/dashboard")
def dashboard(
    request: Request, monitor: TheMonitor, query: Annotated[ViewQuery, Query()]
) -> Response:
    """By default, the first model that runs and a recent range. `last=all` is all time."""
    health = health_of(request)
    names = [*(each["name"] for each in health["models"]), *health["stopped"]]
    model = monitor.model(query.model or next(iter(names), None))
    last = query.last or (usual_range(model.window) if query.start is None else None)
    query.model, query.last = model.name, None if last == "all" else last
    choice = Choice(*query.chosen(monitor), query.figure, query.threshold)
    command = curl_command(monitor, model, str(request.base_url).rstrip("/"))
    answer = Json(view(monitor, health, choice) | {"last": last, "first_steps": command})
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return answer
    packed = gzip.compress(answer.body, 1)  # hundreds of kilobytes of curves, every few seconds
    return Response(packed, 200, {"Content-Encoding": "gzip"}, answer.media_type)
