"""Who may ask: the tokens, and the checks that keep another site's page out."""

from __future__ import annotations

import base64
import functools
import hmac
import ipaddress
import re
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streammetrics.core.errors import StreamMetricsError
from streammetrics.monitor.config import Config
from streammetrics.render.page import style_hashes

TOKEN_VARIABLE = "STREAMMETRICS_TOKEN"
SHORTEST_TOKEN = 16
_SENDABLE = re.compile(f"[!-~]{{{SHORTEST_TOKEN},}}")
PROBES = frozenset(("/healthz", "/readyz"))  # they say yes or no, and nothing of any model
READING_METHODS = frozenset(("GET", "HEAD"))  # no route with these changes anything
POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' {style_hashes()}; "
    "connect-src 'self'; img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", POLICY.encode()),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]
# A browser answers this by asking its user, and sends the reply to this origin alone. A cookie
# would go to every other port of the host too, and a token in the URL would stay in histories.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="streammetrics: the password is the token"'}
# It has no stylesheet, since that would need the token too.
_SIGN_IN = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Sign in</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<h1>The monitor needs its token</h1>
<p><a href="">Sign in</a> with any name, and the token as the password.</p></html>"""


@functools.lru_cache(64)
def is_loopback(host: str) -> bool:
    """True for an address that only this machine can reach. No name but localhost is trusted.

    >>> is_loopback("127.0.0.1"), is_loopback("::1"), is_loopback("0.0.0.0")
    (True, True, False)
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_exposure(host: str, token: str | None, read_token: str | None = None) -> None:
    """Refuse to listen where other machines can ask with no token, or one that is soon guessed."""
    recipe = f'export {TOKEN_VARIABLE}="$(openssl rand -hex 24)"'
    if token is None and not is_loopback(host):
        raise StreamMetricsError(
            f"Other machines can reach {host!r}, so it needs a token. Set one with: {recipe}"
        )
    if read_token is not None and token in (None, read_token):
        raise StreamMetricsError(
            f"A read-only token needs another token, for writing. Set one with: {recipe}"
        )
    for name, each in (("token", token), ("read-only token", read_token)):
        if each is not None and not _SENDABLE.fullmatch(each):
            raise StreamMetricsError(
                f"The {name} must be at least {SHORTEST_TOKEN} ASCII characters, with no spaces. "
                "Make one with: openssl rand -hex 24"
            )


def refusal(status: int, reason: str, headers: dict[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": reason}, status, headers)


class Guard:
    """ASGI middleware that every request passes before its body is read."""

    def __init__(self, app: ASGIApp, get_config: Callable[[], Config]) -> None:
        self.app, self._get_config = app, get_config  # a reload may change the tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        answer = self._refusal(scope) if scope["type"] == "http" else None
        await (answer or self.app)(scope, receive, send_guarded)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, config = dict(scope["headers"]), self._get_config()
        # A site can point its own name at 127.0.0.1, but it cannot know a token.
        if config.token is None and not is_loopback(_host_name(headers.get(b"host", b""))):
            return refusal(
                403, "With no token, the monitor answers only as localhost or 127.0.0.1."
            )
        if _is_from_another_site(scope["method"], headers):
            return refusal(403, "Another site's page may not use the monitor.")
        if config.token is None or scope["path"] in PROBES:
            return None
        offered = _offered_token(headers.get(b"authorization", b""))
        if hmac.compare_digest(offered, config.token.encode()):
            return None
        if config.read_token and hmac.compare_digest(offered, config.read_token.encode()):
            is_reading = scope["method"] in READING_METHODS
            return None if is_reading else refusal(403, "This token may only read.")
        if b"text/html" in headers.get(b"accept", b""):
            return HTMLResponse(_SIGN_IN, 401, _CHALLENGE)
        return refusal(401, "Send the token as `Authorization: Bearer TOKEN`.", _CHALLENGE)


@functools.lru_cache(64)
def _host_name(header: bytes) -> str:
    try:
        return urlsplit(f"//{header.decode()}").hostname or ""
    except ValueError:
        return ""


def _is_from_another_site(method: str, headers: dict[bytes, bytes]) -> bool:
    site = headers.get(b"sec-fetch-site")
    if site in (b"same-origin", b"none"):  # still true behind a proxy that rewrites Host
        return False
    if site is not None:  # a link may be followed: the page that has it cannot read the answer
        return not (method == "GET" and headers.get(b"sec-fetch-dest") == b"document")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host")


def _offered_token(header: bytes) -> bytes:
    scheme, _, value = header.partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip() if scheme.lower() == b"bearer" else b""
