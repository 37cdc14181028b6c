"""Posting alerts to a webhook, from an outbox that outlives the process."""

from __future__ import annotations

import html
import http.client
import json
import logging
import random
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

from streammetrics import __version__
from streammetrics.core.errors import StreamMetricsError
from streammetrics.monitor import alertmanager

log = logging.getLogger("streammetrics")

MAX_ALERTS = 20  # in one message
MAX_LINE = 1000
TIMEOUT = 10.0
PACE = 1.0  # Slack takes one message a second
MAX_WAIT = 300.0
MAX_REASON = 200  # bytes of the receiver's own words
REFUSALS = (400, 413, 415, 422)  # statuses about the message itself, which no retry changes

Notice = dict[str, Any]  # `Alert.to_dict`, with "id", "model" and, if it has one, "incident"


def check_webhook(url: str) -> None:
    """The error does not quote the URL, which is a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not all("!" <= letter <= "~" for letter in url) or "@" in parts.netloc:
        raise StreamMetricsError(
            "The webhook must be an http:// or https:// URL in ASCII, with no spaces or user name."
        )


def message(notices: Sequence[Notice], dashboard: str = "") -> dict[str, Any]:
    """What Slack reads as `text`, and the same as data. Links start from the `dashboard`'s URL.

    >>> message([{"model": "ctr", "status": "firing", "message": "AUC in '<!here>' fell."}])["text"]
    "[FIRING] ctr: AUC in '&lt;!here&gt;' fell."
    """
    lines, alerts = [], []
    for notice in notices:
        words, link = notice["message"], ""
        if incident := notice.get("incident"):
            words, link = (
                incident["resolution"] or incident["message"],
                dashboard + incident["link"],
            )
            notice = notice | {"incident": incident | {"link": link}}
        lines.append(f"[{notice['status'].upper()}] {notice['model']}: {words[:MAX_LINE]} {link}")
        alerts.append(notice)
    # Slack takes <...> for a link or a mention, and a slice's name may hold anything.
    text = html.escape("\n".join(line.rstrip() for line in lines), quote=False)
    return {"text": text, "mrkdwn": False, "unfurl_links": False, "alerts": alerts}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST becomes a GET with no body, whose success would lose the alert."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


class Webhook:
    """A thread that posts what `take` gives, in order, until each message is accepted.

    `mark_sent` is called only after the answer, so a crash between the two repeats a message.
    An alert that is refused for good is passed over, and `mark_sent` is then given the reason.
    An Alertmanager forgets an alert, and so is also sent what `list_firing` gives, each minute.
    """

    def __init__(
        self,
        url: str,
        take: Callable[[int], Sequence[Notice]],
        mark_sent: Callable[[Sequence[Notice], str | None], object],
        pace: float = PACE,
        dashboard: Callable[[], str] = str,
        list_firing: Callable[[], Sequence[Notice]] = list,
        name: str = "The webhook",
    ) -> None:
        check_webhook(url)
        self.name = name  # for messages, which must not show the URL
        self.sent = self.failures = 0
        self.error: str | None = None
        self._url, self._take, self._mark_sent, self._pace = url, take, mark_sent, pace
        self._dashboard = dashboard  # gives its URL
        self._is_alertmanager = alertmanager.is_alertmanager(url)
        self._list_firing, self._resend_at = list_firing, 0.0
        self._singly = 0  # alerts to post one by one, since a message of them all was refused
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="webhook", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._thread.join(2.0)  # what is unsent stays in the outbox

    def _run(self) -> None:
        backoff = self._pace
        delivered: Sequence[Notice] = ()  # kept until it is marked, which a full disk may delay
        refusal = None
        while True:
            wait = self._pace
            try:
                if self._is_alertmanager and time.monotonic() >= self._resend_at:
                    self._resend()
                if not delivered and (notices := self._take(1 if self._singly else MAX_ALERTS)):
                    delivered, refusal = self._deliver(notices)
                if delivered:
                    self._mark_sent(delivered, refusal)
                delivered, backoff, self.error = (), self._pace, None
            except Exception as error:  # whatever went wrong, alerts must go on being tried
                self.failures += 1
                self.error = self._explain(error)
                wait = min(max(backoff * random.uniform(1, 1.25), _asked_wait(error)), MAX_WAIT)
                backoff = min(2 * backoff, MAX_WAIT)
                log.warning("%s failed (%s). Trying again in %.0f s.", self.name, self.error, wait)
            if self._stopping.wait(wait):
                return

    def _resend(self) -> None:
        try:
            if firing := self._list_firing():
                self._post(firing)
        except urllib.error.HTTPError as error:
            if error.code not in REFUSALS:
                raise
            self.failures += 1  # it keeps the valid ones, and the outbox must not be held up
            log.error("%s refused a firing alert (%s).", self.name, self._explain(error))
        self._resend_at = time.monotonic() + alertmanager.RESEND_SECONDS

    def _deliver(self, notices: Sequence[Notice]) -> tuple[Sequence[Notice], str | None]:
        """The alerts that are done with, and the reason if that is because they were refused."""
        refusal = None
        try:
            self._post(notices)
            self.sent += len(notices)
        except urllib.error.HTTPError as error:
            if error.code not in REFUSALS:
                raise
            self.failures += 1
            if len(notices) > 1:
                self._singly = len(notices)
                return (), None
            refusal = f"{self.name} refused an alert of {notices[0]['model']} "
            refusal += f"({self._explain(error)}), which was passed over."
            log.error("%s It said: %s", refusal, notices[0]["message"])
        self._singly = max(self._singly - 1, 0)
        return notices, refusal

    def _explain(self, error: Exception) -> str:
        """The cause, with the receiver's own words less any part of the URL that they quote."""
        said = ""
        if isinstance(error, urllib.error.HTTPError):
            with suppress(OSError, http.client.HTTPException), error:
                said = error.read(MAX_REASON + len(self._url)).decode(errors="replace")
        parts = urlsplit(self._url)
        for secret in re.findall(r"[\w-]{4,}", f"{parts.path} {parts.query}"):
            said = said.replace(secret, "***")
        said = " ".join("".join(c if c.isprintable() else " " for c in said).split())[:MAX_REASON]
        return _cause(error) + f": {said}" * bool(said)

    def _post(self, notices: Sequence[Notice]) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": f"streammetrics/{__version__}"}
        dashboard = self._dashboard()
        body = (
            [alertmanager.format_alert(notice, dashboard) for notice in notices]
            if self._is_alertmanager
            else message(notices, dashboard)
        )
        request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
        self._opener.open(request, timeout=TIMEOUT).close()


def _cause(error: Exception) -> str:
    """Not the error's own text, which may quote the URL."""
    if isinstance(error, urllib.error.HTTPError):
        return f"{error.code} {http.client.responses.get(error.code, '')}".rstrip()
    reason = error.reason if isinstance(error, urllib.error.URLError) else error
    return getattr(reason, "strerror", None) or type(reason).__name__


def _asked_wait(error: Exception) -> float:
    asked = (
        error.headers.get("Retry-After", "") if isinstance(error, urllib.error.HTTPError) else ""
    )
    return float(asked) if asked.isdecimal() else 0.0
