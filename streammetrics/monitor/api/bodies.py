"""Reading a request's body in bounded memory and time."""

from __future__ import annotations

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request

MIB = 1 << 20
MAX_BODY = 32 * MIB  # as sent, and again once decompressed
MAX_HELD = 128 * MIB  # by one model's requests that have not been answered yet
MAX_MEMBERS = 10_000
MAX_SECONDS = 60.0
RETRY_SOON = {"Retry-After": "1"}


class Bodies:
    """The bodies of one model's requests in progress. Only the event loop's thread uses it."""

    def __init__(self) -> None:
        self._held = 0
        self._inflating = asyncio.Lock()  # one at a time, since its size is not known beforehand

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The decompressed body, whose size counts against `MAX_HELD` until the block ends."""
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "x-gzip"):
            raise HTTPException(415, "The only Content-Encoding that the monitor reads is gzip.")
        _check_size(int(request.headers.get("content-length", 0)))
        mine = 0

        def hold(size: int) -> None:
            nonlocal mine
            if self._held + size > MAX_HELD:
                raise HTTPException(429, "Too many large requests are in progress.", RETRY_SOON)
            self._held += size
            mine += size

        try:
            body = await _received(request, hold)
            if encoding != "identity":
                async with self._inflating:
                    body = await asyncio.to_thread(_inflated, body)
                    hold(len(body))
            elif body.startswith(b"\x1f\x8b"):
                raise HTTPException(415, "The body is gzipped. Add `Content-Encoding: gzip`.")
            yield body
        finally:
            self._held -= mine


async def _received(request: Request, hold: Callable[[int], None]) -> bytes:
    body, has_more = io.BytesIO(), True
    try:
        async with asyncio.timeout(MAX_SECONDS):
            while has_more:
                if (message := await request.receive())["type"] == "http.disconnect":
                    raise HTTPException(400, "The body was cut short.")
                chunk, has_more = message.get("body", b""), message.get("more_body", False)
                _check_size(body.tell() + len(chunk))
                hold(len(chunk))
                body.write(chunk)
    except TimeoutError:
        raise HTTPException(408, f"The body took over {MAX_SECONDS:g} s to arrive.") from None
    return body.getvalue()


def _inflated(body: bytes) -> bytes:
    if body.count(b"\x1f\x8b\x08") > MAX_MEMBERS:  # each takes time, even if it holds nothing
        raise HTTPException(413, f"A gzipped body may have {MAX_MEMBERS:,} members.")
    try:
        whole = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPException(400, f"The body is not whole gzip data: {error}.") from None
    _check_size(len(whole))
    return whole


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        limit = f"{MAX_BODY // MIB} MiB, as sent and once decompressed"
        raise HTTPException(413, f"A body may be {limit}. Split it among several requests.")
