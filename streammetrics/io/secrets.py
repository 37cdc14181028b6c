"""The settings of a broker's or a store's client, and keeping their secrets out of messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_SETTING = re.compile(
    r"password|passphrase|secret|token|jaas|user\.info|^proxy$|\.config$|key[._]pem", re.I
)


def flatten(settings: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `sasl.username = ...` as a table within a table."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{above}{key}.")
        else:
            yield above + key, value


def without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    """`text` without the value of any setting that is secret.

    >>> without_secrets("Invalid value hunter2", {"sasl.password": "hunter2"})
    'Invalid value ***'
    """
    secrets = [
        str(value) for key, value in settings.items() if value and _SECRET_SETTING.search(key)
    ]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
