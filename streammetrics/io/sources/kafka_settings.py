"""The settings of a Kafka client: the user's, with the monitor's defaults and its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from streammetrics.io.sources.base import SourceError

_DEFAULTS = {
    "client.id": "streammetrics",
    "group.id": "streammetrics",  # the client demands one, though no group is joined
    "fetch.queue.backoff.ms": 10,  # the client's own default idles a second when its queue fills
    "fetch.wait.max.ms": 100,
    "reconnect.backoff.max.ms": 2000,
    "session.timeout.ms": 3000,  # how long an unsent commit holds up closing
    "socket.keepalive.enable": True,
    "topic.metadata.refresh.interval.ms": 5000,
}
_REQUIRED = {
    "auto.offset.reset": "error",  # a silent reset would hide a loss, or count events twice
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "group.protocol": "classic",  # the other refuses a session timeout, and no group is joined
}
_TOKEN_URL = "sasl.oauthbearer.token.endpoint.url"
_OTHER_TOKEN_SOURCES = {
    "sasl.oauthbearer.method",
    "enable.sasl.oauthbearer.unsecure.jwt",
    "oauth_cb",
}
MECHANISM_ADVICE = (
    'Set "sasl.mechanism" to the one that the brokers use: PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or '
    "OAUTHBEARER. The default, GSSAPI (Kerberos), needs confluent-kafka built from source."
)


def flatten(settings: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `sasl.username = ...` as a table within a table."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{above}{key}.")
        else:
            yield above + key, value


def complete(given: dict[str, Any], servers: str) -> dict[str, Any]:
    """All the settings for a client of `servers`."""
    settings = _DEFAULTS | given | _REQUIRED | {"bootstrap.servers": servers}
    mechanism = given.get("sasl.mechanism") or given.get("sasl.mechanisms")
    if mechanism == "OAUTHBEARER" and not given.keys() & _OTHER_TOKEN_SOURCES:
        # The client's default is to wait for ever for a callback, which no file can give.
        if _TOKEN_URL not in given:
            raise SourceError(
                f'OAUTHBEARER needs the settings "{_TOKEN_URL}", "sasl.oauthbearer.client.id" and '
                '"sasl.oauthbearer.client.secret".'
            )
        settings["sasl.oauthbearer.method"] = "oidc"
    return settings
