"""Avro schemas from a Schema Registry."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from streammetrics.core.errors import import_extra
from streammetrics.io.events.avro_schema import WriterSchema
from streammetrics.io.events.decoder import UnavailableError, settings_error
from streammetrics.io.secrets import without_secrets

_registry = import_extra("confluent_kafka.schema_registry", "avro")

_DEFAULTS = {"timeout": 5, "max.retries": 0}  # the monitor retries, and shows that it does
_NO_SUCH_SCHEMA = 40403  # a bare 404 may be a proxy's, or come of a wrong URL
_REFUSAL_SECONDS = 10  # until an ID that gave no schema is asked for again
_MAX_REFUSALS = 10_000


class Registry:
    """Each schema is fetched once. The settings are those of `SchemaRegistryClient`."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = _DEFAULTS | dict(settings)
        self._schemas: dict[int, WriterSchema] = {}
        self._refusals: dict[int, tuple[float, str]] = {}
        try:
            if not re.fullmatch(r"(https?://[^\s,@]+(, *|$))+", str(settings["url"])):
                raise ValueError("url is http(s)://host:port. A login goes in basic.auth.user.info")
            self._client = _registry.SchemaRegistryClient(self._settings)
        except (ValueError, TypeError, AttributeError, OSError) as error:
            reason = without_secrets(str(error), self._settings)
            raise settings_error(f"{reason}.") from None

    def schema(self, number: int) -> WriterSchema:
        """A `ValueError` is the event's fault, and an `UnavailableError` is the registry's."""
        if number not in self._schemas:
            until, reason = self._refusals.get(number, (0.0, ""))
            if time.monotonic() < until:
                raise ValueError(reason)
            try:
                self._schemas[number] = self._fetch(number)
            except ValueError as error:
                reason = f"The event's schema has the ID {number}, which is {error}."
                if len(self._refusals) >= _MAX_REFUSALS:
                    self._refusals.clear()
                self._refusals[number] = time.monotonic() + _REFUSAL_SECONDS, reason
                raise ValueError(reason) from None
        return self._schemas[number]

    def _fetch(self, number: int) -> WriterSchema:
        try:
            found = self._client.get_schema(number)
            references = [*self._fetch_references(found, set())]
        except Exception as error:  # of HTTP, TLS or OAuth, or an answer that is not a registry's
            if getattr(error, "error_code", None) == _NO_SUCH_SCHEMA:
                raise ValueError("not in the Schema Registry") from None
            denied = getattr(error, "http_status_code", None) in (401, 403)
            reason = without_secrets(str(error) or type(error).__name__, self._settings)[:300]
            raise UnavailableError(
                f"Cannot get schema {number} from the Schema Registry: {reason}. Events wait until "
                f"it answers. Check the {'login' if denied else 'url'} in format_settings.",
                denied,
            ) from None
        if found.schema_type not in (None, "AVRO"):
            raise ValueError(f"of the type {found.schema_type}, not AVRO")
        return WriterSchema(found.schema_str, references)

    def _fetch_references(self, schema: Any, seen: set[str]) -> Iterator[str]:
        for each in schema.references or ():
            if each.name not in seen:
                seen.add(each.name)
                found = self._client.get_version(each.subject, each.version, deleted=True).schema
                yield from self._fetch_references(found, seen)
                yield found.schema_str
