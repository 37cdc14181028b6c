"""The routes that change something. Each answers only once its change is durable."""

import asyncio
from concurrent.futures import Future
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, FastAPI, HTTPException, Path, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from streammetrics.io.events import MAX_DEPTH, MAX_EVENT_BYTES
from streammetrics.monitor.api.bodies import MAX_BODY, MIB
from streammetrics.monitor.api.selection import Between, Json, OfModel, TheMonitor
from streammetrics.monitor.dry_run import check_events
from streammetrics.monitor.repeats import Receipt

MAX_KEY_LENGTH = 255
_KEY = "Idempotency-Key"

router = APIRouter(prefix="/api", tags=["Write"])

_RECEIPT = msgspec.json.schema(Receipt)["$defs"]["Receipt"]
_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"description": "Stored.", "content": {"application/json": {"schema": _RECEIPT}}},
    400: {"description": "The body cannot be read. Nothing was counted."},
    404: {"description": "There is no such model or feed."},
    409: {"description": "It clashes with what is stored. Nothing was counted."},
    413: {"description": f"The body is over {MAX_BODY // MIB} MiB, as sent or decompressed."},
    429: {"description": "Overloaded (backpressure). Send it again after `Retry-After`."},
    503: {"description": "It cannot be stored just now. Send it again after `Retry-After`."},
}
_EXAMPLE = [{"label": 1, "score": 0.9}, {"label": 0, "score": 0.2}]
_EVENTS = {
    "application/json": {
        "schema": {"type": "array", "items": {"type": "object"}},
        "example": _EXAMPLE,
    },
    # As application/x-ndjson, the documentation's page would send the lines as one quoted string.
    "text/plain": {
        "schema": {"type": "string"},
        "example": b"\n".join(map(msgspec.json.encode, _EXAMPLE)).decode(),
    },
}
_STATE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class ToFeed(OfModel):
    feed: Literal["events", "predictions", "labels"] | None = Field(
        None, description="For a model with a label join: `predictions` or `labels`."
    )
    dry_run: bool = Field(False, description="Only say what would become of them. Nothing is kept.")


class FromSender(OfModel):
    sender: str = Field(description="A name of this process's own. Choose a new one at each start.")
    sequence: int = Field(description="The number of this state among the sender's, from 0.")
    last: bool = Field(False, description="The sender is stopping, so its silence is no fault.")
    digest: str = Field(
        "", max_length=64, description="Of this batch. Then only the newest batch may be repeated."
    )


class Deletion(BaseModel, extra="forbid"):
    keep_positions: bool = Field(
        False, description="Go on from where its sources were, in place of reading them again."
    )


async def _await_commit(stored: Future[Any]) -> Any:
    """`asyncio.wrap_future` at half the cost, for a future that cannot be cancelled."""
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake() -> None:
        if not woken.cancelled():
            woken.set_result(None)

    stored.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(wake))
    await woken
    return stored.result()


@lru_cache(256)
def _read_query(text: bytes) -> ToFeed:
    try:
        return ToFeed.model_validate(dict(QueryParams(text)))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


@router.post(
    "/events",
    responses=_ANSWERS,
    openapi_extra={
        "parameters": [
            *(
                {
                    "name": name,
                    "in": "query",
                    "description": schema["description"],
                    "schema": schema,
                }
                for name, schema in ToFeed.model_json_schema()["properties"].items()
            ),
            {
                "name": _KEY,
                "in": "header",
                "description": "A retry with the same key and events counts once.",
                "schema": {"type": "string", "maxLength": MAX_KEY_LENGTH},
            },
        ],
        "requestBody": {"required": True, "content": _EVENTS},
    },
    description=(
        "JSON Lines or a JSON array, with `Content-Encoding: gzip` if you like. An event that is "
        f"malformed, over {MAX_EVENT_BYTES:,} bytes or nested deeper than {MAX_DEPTH} levels "
        "becomes a dead letter, and the rest count."
    ),
)
async def post_events(request: Request) -> Json:
    query = _read_query(request.scope["query_string"])
    key = request.headers.get(_KEY)
    if key is not None and not 0 < len(key) <= MAX_KEY_LENGTH:
        raise HTTPException(400, f"An {_KEY} is 1 to {MAX_KEY_LENGTH} characters.")
    service = request.app.state
    async with service.bodies[service.monitor.model(query.model).name].read(request) as body:
        if query.dry_run:
            asked = service.monitor, body, query.model, query.feed
            return Json(await asyncio.to_thread(check_events, *asked))
        stored = service.monitor.submit(body, query.model, query.feed, key)
        return Json(await _await_commit(stored))


class EventsFirst(FastAPI):
    """It calls `post_events` itself, since FastAPI's routing costs more than an event does."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] != "/api/events":
            return await super().__call__(scope, receive, send)
        scope["app"] = self
        request = Request(scope, receive)
        try:
            response = await post_events(request)
        except Exception as error:
            handlers: Any = self.exception_handlers
            if not (kinds := [kind for kind in type(error).__mro__ if kind in handlers]):
                raise
            response = await handlers[kinds[0]](request, error)
        await response(scope, receive, send)


@router.post(
    "/states",
    responses=_ANSWERS,
    openapi_extra={"requestBody": {"required": True, "content": _STATE}},
)
async def post_state(
    request: Request, monitor: TheMonitor, query: Annotated[FromSender, Query()]
) -> Json:
    """A state's `to_bytes()`. Each `sender` and `sequence` counts once, in whatever order."""
    async with request.app.state.bodies[monitor.model(query.model).name].read(request) as body:
        sent = query.model, query.sender, query.sequence, body, query.last, query.digest
        stored = await asyncio.to_thread(monitor.submit_state, *sent)  # it decodes the state
        return Json(await _await_commit(stored))


@router.post("/alerts/{id}/accept")
async def accept_alert(monitor: TheMonitor, id: Annotated[int, Path(ge=0, lt=2**63)]) -> Json:
    """Take what a firing alert reports as the new normal: it resolves, and its rule relearns."""

    def is_firing() -> bool:
        alerts = (monitor.alerts(m["name"], firing=True, limit=-1) for m in monitor.models())
        return any(alert["id"] == id for of_model in alerts for alert in of_model)

    if not await asyncio.to_thread(is_firing):
        raise HTTPException(404, f"No alert with the id {id} is firing.")
    await _await_commit(monitor.accept_alert(id))
    return Json({"accepted": id})


@router.post("/incidents/{id}/accept")
async def accept_incident(monitor: TheMonitor, id: Annotated[int, Path(ge=0, lt=2**63)]) -> Json:
    """Accept every firing alert of an incident, which then resolves."""
    await _await_commit(await asyncio.to_thread(monitor.accept_incident, id))
    return Json({"accepted": id})


@router.delete("/events")
async def delete_events(monitor: TheMonitor, query: Annotated[Between, Query()]) -> Json:
    """Forget the events from `start` to `end`, both required, so as to send them again."""
    deleted = monitor.delete_events(query.model, query.start, query.end)
    return Json(await _await_commit(deleted))


@router.delete("/models/{name}")
async def delete_model(monitor: TheMonitor, name: str, query: Annotated[Deletion, Query()]) -> Json:
    """Forget all that a model has counted and learnt. One that is configured starts afresh."""
    events = await asyncio.to_thread(monitor.delete_model, name, query.keep_positions)
    return Json({"deleted": name, "events": events})
