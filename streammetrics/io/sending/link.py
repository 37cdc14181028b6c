"""Sending states to a monitor: what a sender counts in, how it is cut up, and one request."""

from __future__ import annotations

import http.client
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec

import streammetrics as sm
from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.io.job.states import skipping
from streammetrics.io.sending.resolution import LIFETIME_BINS, MAX_SLICES, SLICE_BINS, WINDOW_BINS

MAX_BYTES = 32 << 20  # that the monitor takes in a request
TIMEOUT = 30.0
MAX_WAIT = 15.0  # between tries: less than a monitor's `idle`, for which it waits for senders
_MIN_SLICE_BINS = 32
_FINAL_STATUSES = (400, 409, 413)  # these judge the state; the others may mend with time
_MAX_ANSWER_BYTES = 1 << 16


class RefusedError(StreamMetricsError):
    """The monitor will never take this state, as when its settings differ."""


class UnreachableError(ConnectionError):
    """The state may or may not have been counted. It is safe to send it again."""


class _Answer(msgspec.Struct):
    accepted: int | None = None
    duplicate: bool = False
    detail: str = ""


class Link:
    """Where states go. It follows no redirect and uses no proxy, so only `url` sees the token."""

    def __init__(self, url: str, model: str | None = None, token: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https") or parts.username is not None:
            raise StreamMetricsError(
                "The monitor's URL must be like http://host:8000. Pass any token as `token`."
            )
        token = (os.environ.get("STREAMMETRICS_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise StreamMetricsError("The token must be one line of ASCII characters.")
        self._headers = {"Content-Type": "application/octet-stream"}
        self._headers |= {"Authorization": f"Bearer {token}"} if token else {}
        self._path, self._is_secure = parts.path.rstrip("/"), parts.scheme == "https"
        self._address = f"The monitor at {parts.netloc}"
        self._model = {} if model is None else {"model": model}

    def send(
        self,
        sender: str,
        sequence: int,
        saved: bytes,
        timeout: float = TIMEOUT,
        last: bool = False,
        digest: str = "",
    ) -> bool:
        """Return once the monitor has stored this state. True if it had this sequence before."""
        if len(saved) > MAX_BYTES:
            raise RefusedError(
                f"A state of {len(saved):,} bytes is too large for the monitor. "
                "Lower " + Setting("max_slices") + " or " + Setting("max_bins") + "."
            )
        query = {**self._model, "sender": sender, "sequence": sequence}
        query |= {"last": "true"} if last else {}
        query |= {"digest": digest} if digest else {}
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        try:
            port = self._port or kind.default_port
            with closing(kind(self._host, port, timeout=timeout)) as connection:
                target = f"{self._path}/api/states?{urlencode(query)}"
                connection.request("POST", target, saved, self._headers)
                response = connection.getresponse()
                body = response.read(_MAX_ANSWER_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise UnreachableError(f"{self._address} cannot be reached: {error}") from None
        try:
            answer = msgspec.json.decode(body, type=_Answer)
        except msgspec.DecodeError:
            answer = _Answer()
        if response.status in _FINAL_STATUSES and answer.detail:
            raise RefusedError(f"The monitor refused the state. {answer.detail}")
        if response.status != 200 or answer.accepted is None:
            reason = answer.detail or "That is not a monitor's receipt."
            raise UnreachableError(f"{self._address} answered {response.status}. {reason}")
        return answer.duplicate


def sender_template(
    template: Any,
    by: str | Sequence[str] | None,
    window: Any,
    max_slices: int = MAX_SLICES,
    window_bins: int = WINDOW_BINS,
    slice_bins: int = SLICE_BINS,
) -> Any:
    """The nest in which a monitor keeps events: windows, of slices, of the template."""
    template = skipping(sm.BinaryMetrics() if template is None else template)
    if template.leaf() is not template:
        raise StreamMetricsError(
            "Give a plain template, like BinaryMetrics(), and set `by` and `window` beside it."
        )
    if by:
        bins = LIFETIME_BINS * slice_bins
        template = sm.Sliced(template, max_slices, by=by, slice_bins=bins, strict_bins=False)
    return sm.Windowed(template, window, window_bins=window_bins, strict_bins=False)


def messages(state: Any) -> Iterator[bytes]:
    """A `Windowed` as one message a window. The first also has the total.

    So no backlog is too large to send, and the same events are always cut in the same way.
    """
    total, windows = state.split()
    for start in [*windows] or [None]:
        message = state.empty()
        message.add_split(total, {} if start is None else {start: windows[start]})
        total, (own_total, own) = total.empty(), message.split()
        sliced = [own_total, *own.values()] if state.slice_fields else []
        for window in sliced[1:]:  # the monitor would keep no more
            window.budget_part_bins(window.settings["slice_bins"] // LIFETIME_BINS)
        saved, bins = message.to_bytes(), state.leaf().settings.get("max_bins", 0)
        while len(saved) > MAX_BYTES and sliced and bins > _MIN_SLICE_BINS:
            bins //= 2
            for each in sliced:
                each.limit_part_bins(bins)
            saved = message.to_bytes()
        yield saved
