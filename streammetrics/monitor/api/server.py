"""Running the monitor as a process: its socket, its log and its signals."""

from __future__ import annotations

import asyncio
import errno
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from streammetrics.core.errors import StreamMetricsError
from streammetrics.monitor.api.app import create_app
from streammetrics.monitor.api.banner import startup_banner
from streammetrics.monitor.api.reloading import Reloader, check_config
from streammetrics.monitor.config import Config
from streammetrics.monitor.engine import Monitor

log = logging.getLogger("streammetrics")

MAX_HEAD = 64 * 1024
STOP_SECONDS = 10
# Longer than clients and proxies keep an idle connection, so that it is they who close it.
KEEP_ALIVE_SECONDS = 75


def run(
    config: Config,
    alongside: Callable[[Monitor], AbstractContextManager[object]] | None = None,
    banner: Callable[[Monitor, str], str] = startup_banner,
    read_config: Callable[[], Config] | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C, then answer the requests in progress and close the store.

    `alongside(monitor)` is entered before the first request, and left before the monitor closes.
    `banner(monitor, url)` gives the text to print once requests are taken.
    `read_config()` gives the configuration to take up at each SIGHUP. Without it, that signal
    is left to the caller.
    """
    check_config(config)
    reloader = Reloader(read_config or (lambda: config))
    if read_config and hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: reloader.request())
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        # The port comes first: were it taken, what had been read from a pipe would be lost.
        listener = stack.enter_context(_listen(config.host, config.port))
        _start_log()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        monitor = stack.enter_context(Monitor(config))
        app = create_app(monitor)
        stack.enter_context(reloader.watching(monitor, app.app, _url(listener)))
        if alongside is not None:
            stack.enter_context(alongside(monitor))
        settings = uvicorn.Config(
            app,
            http=_BoundedHeads,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        server = uvicorn.Server(settings)
        # Uvicorn hands a signal on once it has stopped, which must not break into the closing.
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, server.handle_exit)
        gc.freeze()  # or each full collection stalls requests to search all that was imported
        print(banner(monitor, _url(listener)), file=sys.stderr, flush=True)
        server.run([listener])
        _allow_forced_stop()
    log.info("Stopped.")


def _allow_forced_stop() -> None:
    """A first run may be compiling. The store survives a kill, but a pipe's events would not."""
    log.info("Stopping, once all that was read is stored. Ctrl-C again stops without waiting.")
    earliest = time.monotonic() + 1.0  # a launcher may hand the first Ctrl-C on a second time

    def stop(*_: object) -> None:
        if time.monotonic() > earliest:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, stop)


def _start_log() -> None:
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StreamMetricsError(
                f"Port {port} is in use, perhaps by another monitor. Choose another with --port."
            ) from None
        raise StreamMetricsError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _BoundedHeads(HttpToolsProtocol):
    """Uvicorn's fast parser would buffer endless headers, before any token is checked."""

    transport: Any
    _unparsed = 0  # bytes since the parser last handed anything over

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.transport = _Corked(transport)

    def on_response_complete(self) -> None:
        self.transport.flush()
        super().on_response_complete()

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > MAX_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers may be {MAX_HEAD // 1024} KiB.")

    def on_headers_complete(self) -> None:
        self._unparsed = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)


class _Corked:
    """A transport that sends an answer's head with its body, to save a system call and a packet."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing  # asked for each request

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        head, self._head = self._head, b""
        if not head and data[:13] == b"HTTP/1.1 200 ":
            self._head = data
        else:
            self._transport.write(head + data)

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()
