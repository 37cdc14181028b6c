"""What all the drop-in metrics share."""

from __future__ import annotations

import math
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
        """The figure, from what `Events.reading` gives."""

    def get(self) -> float:
        """As in river, an undefined figure is 0, so that models can always be compared."""
        value = float(self._read(self._events.reading()))
        return 0.0 if math.isnan(value) else value
