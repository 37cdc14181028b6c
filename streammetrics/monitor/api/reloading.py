"""Taking up a new configuration while the server runs."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from streammetrics.core.errors import StreamMetricsError
from streammetrics.monitor.api.guards import check_exposure
from streammetrics.monitor.config import Config
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.webhook import Webhook, check_webhook

log = logging.getLogger("streammetrics")


def check_config(config: Config) -> None:
    check_exposure(config.host, config.token, config.read_token)
    for url in config.webhooks:
        check_webhook(url)


class Reloader:
    """Reloads on a thread of its own, and keeps the app's webhooks in step with the settings."""

    def __init__(self, read_config: Callable[[], Config]) -> None:
        self._read_config = read_config
        self._requests = queue.SimpleQueue[bool]()  # False ends the thread
        self._webhooks = ExitStack()

    def request(self) -> None:
        """This is safe in a signal handler."""
        self._requests.put(True)

    @contextmanager
    def watching(self, monitor: Monitor, app: Any, url: str) -> Iterator[None]:
        """`url` is where the server listens."""
        self._url = url
        thread = threading.Thread(target=self._run, args=(monitor, app), name="reload", daemon=True)
        with self._webhooks:
            self._replace_webhooks(monitor, app)
            thread.start()
            try:
                yield
            finally:
                self._requests.put(False)
                thread.join()

    def _run(self, monitor: Monitor, app: Any) -> None:
        while self._requests.get():
            was = monitor.config
            try:
                check_config(config := self._read_config())
                monitor.reload(config)
            except Exception as error:  # also whatever a user's own accumulator raises
                is_known = isinstance(error, StreamMetricsError)
                cause = str(error) if is_known else f"{type(error).__name__}; the log has more."
                log.error("The configuration was not reloaded: %s", cause, exc_info=not is_known)
                monitor.note_reload(cause)
            else:
                if config.webhooks != was.webhooks:
                    self._replace_webhooks(monitor, app)
                log.info("The configuration was reloaded.")
                monitor.note_reload(None)

    def _locate_dashboard(self, config: Config) -> str:
        return (config.public_url or self._url).rstrip("/") + "/"

    def _replace_webhooks(self, monitor: Monitor, app: Any) -> None:
        self._webhooks.close()
        urls = monitor.config.webhooks
        app.state.webhooks = [
            self._webhooks.enter_context(
                Webhook(
                    url,
                    partial(monitor.outbox, url=url),
                    partial(monitor.mark_sent, url=url),
                    dashboard=lambda: self._locate_dashboard(monitor.config),
                    list_firing=partial(monitor.list_firing, url),
                    name=f"Webhook {number}" if len(urls) > 1 else "The webhook",
                )
            )
            for number, url in enumerate(urls, 1)
        ]
