"""What all the drop-in metrics share."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Self

from river.metrics.base import ClassificationMetric

from .live_state import LiveState


class StateMetric(ClassificationMetric):
    """A river metric that reads its value off a streammetrics state."""

    def __init__(self, live: LiveState) -> None:
        self._live = live

    @property
    def state(self) -> Any:
        """The state of the events so far: to read, save or add to others, but not to update."""
        return self._live.state

    def merge(self, other: Any) -> Self:
        """Add the events of another metric, or of a state, to this metric, which is returned."""
        self._live.merge(getattr(other, "state", other))
        return self

    @abstractmethod
    def _read(self, state: Any) -> float:
        """The value, from what `LiveState` has for reading."""

    def get(self) -> float:
        """The value, which is 0 where undefined, as in river, so that models always compare."""
        live = self._live
        live.unread = 0
        value = self._read(live.reading or live.start_reading())
        return value if value == value else 0.0
