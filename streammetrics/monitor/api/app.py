"""The routes of a running `Monitor`, behind the guards, as one ASGI app."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from streammetrics import __version__
from streammetrics.core.errors import MergeError, StreamMetricsError
from streammetrics.monitor.api import dashboard, reading, status, writing
from streammetrics.monitor.api.bodies import RETRY_SOON, Bodies
from streammetrics.monitor.api.guards import Guard, refusal
from streammetrics.monitor.api.pages import page_routes
from streammetrics.monitor.api.selection import Json
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.errors import ConflictError, Overloaded, Unavailable, UnknownNameError

_STATUSES: dict[type[Exception], int] = {
    StreamMetricsError: 400,
    UnknownNameError: 404,
    ConflictError: 409,
    MergeError: 409,
    Overloaded: 429,
    Unavailable: 503,
}
_REFUSAL = {"type": "object", "properties": {"detail": {"type": "string"}}}


def create_app(monitor: Monitor) -> Guard:
    """`monitor` must stay open for as long as the app is served."""
    app = writing.EventsFirst(
        title="streammetrics",
        summary="Events in; metrics, alerts and health out. Times are UTC.",
        version=__version__,
        docs_url=None,  # FastAPI's own pages load their scripts from another site
        redoc_url=None,
        default_response_class=Json,
        redirect_slashes=False,
        servers=[{"url": "."}],  # so that /docs sends its requests under a proxy's prefix
        responses={
            "4XX": {
                "description": "Refused. `detail` says why.",
                "content": {"application/json": {"schema": _REFUSAL}},
            }
        },
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.monitor, app.state.webhooks, app.state.bodies = monitor, [], defaultdict(Bodies)
    for router in (writing.router, reading.router, status.router, dashboard.router):
        app.include_router(router)
    app.router.routes.extend(page_routes())
    for kind in _STATUSES:
        app.add_exception_handler(kind, _refused)
    app.add_exception_handler(RequestValidationError, _invalid_query)

    def describe() -> dict[str, Any]:
        schema = FastAPI.openapi(app)
        if monitor.config.token is None:
            return schema
        schemes = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        components = schema.get("components", {}) | schemes
        return schema | {"components": components, "security": [{"token": []}]}

    app.openapi = describe  # type: ignore[method-assign]
    return Guard(app, lambda: monitor.config)


async def _refused(request: Request, error: Exception) -> Response:
    code = next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
    return refusal(code, str(error), RETRY_SOON if isinstance(error, Unavailable) else None)


async def _invalid_query(request: Request, error: Any) -> Response:
    fault = error.errors()[0]
    name = str(fault["loc"][-1])[:80]
    if fault["type"] == "extra_forbidden":
        return refusal(400, f"There is no parameter {name!r}. /docs lists those that there are.")
    return refusal(400, f"{name}: {fault['msg'].removeprefix('Value error, ')}.")
