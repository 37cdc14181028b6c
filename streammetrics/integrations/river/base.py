"""What all the drop-in metrics share."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Self

from river.metrics.base import ClassificationMetric

from .events import Events


class StateMetric(ClassificationMetric):
    """A river metric that reads its value off a streammetrics state."""

    def __init__(self, events: Events) -> None:
        self._events = events

    @property
    def state(self) -> Any:
        """The state of the events so far: to read, save or add to others, but not to update."""
        return self._events.state

    def merge(self, other: Any) -> Self:
        """Add the events of another metric, or of a state, to this metric, which is returned."""
        self._events.merge(getattr(other, "state", other))
        return self

    @abstractmethod
    def _read(self, state: Any) -> float:
        """The figure, from what `Events` has for reading."""

    def get(self) -> float:
        """The figure, which is 0 where undefined, as in river, so that models always compare."""
        events = self._events
        events.unread = 0
        value = self._read(events.reading or events.start_reading())
        return value if value == value else 0.0
