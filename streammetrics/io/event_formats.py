"""The formats that events come in. A new one is a `Decoder` in `events/`, and a line here."""

from __future__ import annotations

import pkgutil
import re
from typing import TYPE_CHECKING, NamedTuple

from streammetrics.core.errors import Setting, StreamMetricsError

if TYPE_CHECKING:
    from streammetrics.io.events.decoder import Decoder


class Format(NamedTuple):
    decoder: str  # imported when first used, so that reading a CSV file waits for none
    lines_title: str = ""  # for a format whose files hold an event on each line
    lines_start: bytes = b""  # a pattern for how such a file starts


JSON = "json"
FORMATS = {
    JSON: Format(
        "streammetrics.io.events.json_decoder:EventParser",
        "JSON Lines",
        rb'([#/`].*\n)*+\s*+(\[\s*+)?\{\s*["}]',
    ),
}


def new_decoder(name: str = JSON) -> Decoder:
    """A decoder that reads no fields yet."""
    if name not in FORMATS:
        choices = ", ".join(FORMATS)
        raise StreamMetricsError(Setting("`format`") + f" is {name!r}. Use one of: {choices}.")
    return pkgutil.resolve_name(FORMATS[name].decoder)(())


def detect_line_format(head: bytes) -> str | None:
    """The format of a text file that starts with `head`, if its lines are events."""
    starts = {name: each.lines_start for name, each in FORMATS.items() if each.lines_start}
    return next((name for name, start in starts.items() if re.match(start, head)), None)
