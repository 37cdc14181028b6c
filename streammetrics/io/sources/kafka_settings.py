"""The settings of a Kafka client: the user's, with the monitor's defaults and its own."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from streammetrics.core.errors import import_extra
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
    'Set "sasl.mechanism" to the one that the brokers use: PLAIN, SCRAM-SHA-256, SCRAM-SHA-512, '
    "OAUTHBEARER or AWS_MSK_IAM. The default, GSSAPI (Kerberos), needs confluent-kafka built from "
    "source."
)
_MSK_REGION = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")


def complete(given: dict[str, Any], servers: str) -> dict[str, Any]:
    """All the settings for a client of `servers`."""
    settings = _DEFAULTS | given | _REQUIRED | {"bootstrap.servers": servers}
    mechanism = given.get("sasl.mechanism") or given.get("sasl.mechanisms")
    if mechanism == "AWS_MSK_IAM":
        return _with_msk_iam(settings, servers)
    if mechanism == "OAUTHBEARER" and not given.keys() & _OTHER_TOKEN_SOURCES:
        # The client's default is to wait for ever for a callback, which no file can give.
        if _TOKEN_URL not in given:
            raise SourceError(
                f'OAUTHBEARER needs the settings "{_TOKEN_URL}", "sasl.oauthbearer.client.id" and '
                '"sasl.oauthbearer.client.secret".'
            )
        settings["sasl.oauthbearer.method"] = "oidc"
    return settings


def _with_msk_iam(settings: dict[str, Any], servers: str) -> dict[str, Any]:
    """That is the Java client's name. To librdkafka it is OAuth, with tokens that we sign."""
    signer = import_extra("aws_msk_iam_sasl_signer.MSKAuthTokenProvider", "msk")
    found = _MSK_REGION.search(servers)
    if not (region := settings.pop("aws.region", found and found[1])):
        raise SourceError('AWS_MSK_IAM needs the setting "aws.region", such as "eu-west-1".')
    _sign_token(signer, region, "")  # the client would wait ten seconds, and not say why
    settings.pop("sasl.mechanisms", None)
    oauth = {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": partial(_sign_token, signer, region)}
    return {"security.protocol": "SASL_SSL"} | settings | oauth


def _sign_token(signer: Any, region: str, _: str) -> tuple[str, float]:
    try:
        token, expiry_ms = signer.generate_auth_token(region)
    except Exception as error:  # with no credentials at all, the signer has no error of its own
        raise SourceError(
            f"Cannot sign an MSK token ({type(error).__name__}). Check the AWS credentials, as "
            "with: aws sts get-caller-identity"
        ) from None
    return token, expiry_ms / 1000
