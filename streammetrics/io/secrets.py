"""Keeping passwords and keys out of the messages that a broker's or a store's client writes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_SECRET_SETTING = re.compile(r"password|passphrase|secret|token|jaas|\.config$|key[._]pem", re.I)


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
