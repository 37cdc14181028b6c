"""The dashboard's files and the API's own documentation. Nothing comes from another site."""

from __future__ import annotations

import gzip
import hashlib
from collections.abc import Callable
from functools import cache, partial
from importlib import resources
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from streammetrics.render.page import plotly_script

_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".png": "image/png",
    ".svg": "image/svg+xml",
}
_MONITOR = Path(__file__).parents[1]


def page_routes() -> list[Route]:
    """A route for each file, so that no part of a request is ever taken for a path."""
    swagger = resources.files("fastapi_offline") / "static"
    files: dict[str, Callable[[], bytes]] = {
        "/assets/plotly.min.js": lambda: plotly_script().encode(),
        "/assets/swagger-ui-bundle.js": (swagger / "swagger-ui-bundle.js").read_bytes,
        "/assets/swagger-ui.css": (swagger / "swagger-ui.css").read_bytes,
    }
    folders = [
        ("/assets", _MONITOR.parent / "render/assets"),
        ("/assets", _MONITOR / "api/assets"),
        ("/assets", _MONITOR / "dashboard/assets"),
    ]
    for prefix, folder in folders:
        for path in folder.rglob("*"):
            if path.suffix in _TYPES:
                files[f"{prefix}/{path.relative_to(folder).as_posix()}"] = path.read_bytes
    pages = {"/": _MONITOR / "dashboard/assets/index.html"}
    pages["/docs"] = _MONITOR / "api/assets/docs.html"
    return [
        *(_route(url, path.suffix, path.read_bytes) for url, path in pages.items()),
        *(_route(url, Path(url).suffix, read) for url, read in files.items()),
    ]


def _route(url: str, suffix: str, read: Callable[[], bytes]) -> Route:
    @cache
    def packed() -> tuple[bytes, str]:
        content = read()
        return gzip.compress(content, 1), f'W/"{hashlib.sha256(content).hexdigest()[:32]}"'

    return Route(url, partial(_answer, packed, _TYPES[suffix]), include_in_schema=False)


def _answer(packed: Callable[[], tuple[bytes, str]], kind: str, request: Request) -> Response:
    content, tag = packed()
    headers = {"ETag": tag, "Cache-Control": "private, no-cache", "Vary": "Accept-Encoding"}
    if request.headers.get("if-none-match") == tag:
        return Response(None, 304, headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(content, 200, headers | {"Content-Encoding": "gzip"}, kind)
    return Response(gzip.decompress(content), 200, headers, kind)
