"""The formats that events come in. A new one is a `Decoder` in `events/`, and a line here."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.io.secrets import flatten

if TYPE_CHECKING:
    from streammetrics.io.events.decoder import Decoder


class Format(NamedTuple):
    decoder: str  # imported when first used, so that reading a CSV file waits for none
    lines_title: str = ""  # for a format whose files hold an event on each line
    lines_start: bytes = b""  # a pattern for how such a file starts
    needs: str = ""  # a setting that it cannot do without; otherwise it takes none


JSON = "json"
FORMATS = {
    JSON: Format(
        "streammetrics.io.events.json_decoder:EventParser",
        "JSON Lines",
        rb'([#/`].*\n)*+\s*+(\[\s*+)?\{\s*["}]',
    ),
    "json-schema": Format("streammetrics.io.events.json_schema_decoder:json_schema_decoder"),
    "avro": Format("streammetrics.io.events.avro_decoder:avro_decoder", needs="url"),
    "protobuf": Format(
        "streammetrics.io.events.protobuf_decoder:protobuf_decoder", needs="descriptor"
    ),
}


def new_decoder(name: str = JSON, settings: Mapping[str, Any] | None = None) -> Decoder:
    """A decoder that reads no fields yet."""
    if name not in FORMATS:
        choices = ", ".join(FORMATS)
        raise StreamMetricsError(Setting("`format`") + f" is {name!r}. Use one of: {choices}.")
    flat, needs = dict(flatten(settings or {})), FORMATS[name].needs
    if needs not in flat if needs else flat:
        problem = f"needs {needs} in " if needs else "takes no "
        raise StreamMetricsError(
            f"The format {name!r} {problem}" + Setting("format_settings") + "."
        )
    return pkgutil.resolve_name(FORMATS[name].decoder)((), **flat)


def detect_line_format(head: bytes) -> str | None:
    """The format of a text file that starts with `head`, if its lines are events."""
    starts = {name: each.lines_start for name, each in FORMATS.items() if each.lines_start}
    return next((name for name, start in starts.items() if re.match(start, head)), None)
