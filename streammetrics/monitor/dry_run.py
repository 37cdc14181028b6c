"""What would become of some events, found on a state that is then thrown away."""

from __future__ import annotations

from typing import Any

from ..io.events import BodyError
from ..streams.join import LabelJoin
from .clocks import wall_time
from .delta import Delta
from .engine import Monitor, check_feed
from .intake import Intake
from .pipeline import MAX_ERRORS
from .repeats import Receipt


def check_events(monitor: Monitor, body: bytes, name: str | None, feed: str | None) -> Receipt:
    """They are read as the model would read them, but settle neither field names nor labels."""
    model = monitor.model(name)
    check_feed(model, feed := feed or "events")
    health = next(each for each in monitor.health()["models"] if each["name"] == model.name)
    fields = next(each["fields"] for each in health["feeds"] if each["name"] == feed)
    intake = Intake(model, feed, dict(fields))
    [parsed] = intake.parse_bodies([body])
    if isinstance(parsed, BodyError):
        raise parsed
    labels = list(monitor.total(model.name).label_space)
    delta, join = Delta(model, model.template(), labels, lambda _: None), model.join
    state: Any = delta
    if join:
        state = LabelJoin(delta, join.timeout, join.on_timeout, negative_label=join.negative_label)
    times, rejected, letters, _, skipped, reasons = intake.count(parsed, state, wall_time())
    errors = [*reasons, *(reason for _, reason, _ in letters)][:MAX_ERRORS]
    return Receipt(len(times) - skipped, rejected, errors=errors, skipped=skipped)
