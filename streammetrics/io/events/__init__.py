"""Raw events, decoded into a batch of columns. Malformed ones are set apart with a reason."""

from streammetrics.io.events.decoder import (
    MAX_EVENT_BYTES,
    BodyError,
    DecodedEvents,
    Decoder,
    Malformed,
    UnavailableError,
)
from streammetrics.io.events.json_decoder import EventParser
from streammetrics.io.events.json_kernels import MAX_DEPTH

__all__ = [
    "MAX_DEPTH",
    "MAX_EVENT_BYTES",
    "BodyError",
    "DecodedEvents",
    "Decoder",
    "EventParser",
    "Malformed",
    "UnavailableError",
]
