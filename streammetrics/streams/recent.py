"""What `Rolling` and `Decayed` share: both stand for one state, made of the recent events."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from ..accumulators.report import Report
from ..core.accumulator import Accumulator
from ..core.errors import StreamMetricsError


def layers(state: Any) -> Iterator[Accumulator]:
    """A wrapper, the template inside it, and so on inwards."""
    while isinstance(state, Accumulator):
        yield state
        state = state.settings.get("template")


def parameters(state: Accumulator) -> tuple[str, ...]:
    """The names of the arguments that a state takes, by position and then by name."""
    return tuple(inspect.signature(state.check).parameters)


class Recent(Accumulator):
    def __init__(self, template: Accumulator) -> None:
        super().__init__()
        if not isinstance(template, Accumulator):
            raise StreamMetricsError(
                f"template is {template!r}; it must be an accumulator, such as BinaryMetrics()."
            )
        nested = list(layers(template))
        for layer in nested:
            if isinstance(layer, Recent) or "time" in parameters(layer):
                raise StreamMetricsError(
                    f"A {type(layer).__name__} inside a {type(self).__name__} has no meaning, "
                    "since each decides which events are recent. Update the two side by side."
                )
        self._template = template.empty()
        self._arguments = parameters(nested[-1])
        self._innermost = nested[-1].settings
        self._keeps_events = getattr(nested[-1], "KEEPS_EVENTS", False)
        self.FIGURES = template.FIGURES  # type: ignore[misc]

    @abstractmethod
    def current(self) -> Any:
        """A state like the template, with the recent events."""

    @abstractmethod
    def _described(self) -> str:
        """Which events those are, for a report's title."""

    def figures(self, names: Iterable[str] | None = None) -> dict[str, float]:
        return self.current().figures(names)

    def report(self) -> Report:
        report: Report = self.current().report()
        report.title += f", {self._described()}"
        return report

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            self._template.limit_bins(max_bins)
