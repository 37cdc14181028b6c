"""What `Rolling` and `Decayed` share: both stand for one state, made of the recent events."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.errors import StreamMetricsError
from ..core.report import Report
from ..formulas.intervals import Spread
from .grouping import runs
from .stored import all_settings, layers, parameters, takes_time


class Recent(Accumulator):
    def __init__(self, template: Accumulator) -> None:
        super().__init__()
        if not isinstance(template, Accumulator):
            raise StreamMetricsError(
                f"template is {template!r}; it must be an accumulator, such as BinaryMetrics()."
            )
        nested = layers(template)
        for layer in reversed(nested):
            if isinstance(layer, Recent) or takes_time(layer):
                raise StreamMetricsError(
                    f"A {type(layer).__name__} inside a {type(self).__name__} has no meaning, "
                    "since each decides which events are recent. Update the two side by side."
                )
        self._template = template.empty()
        self.inputs = template.inputs
        self._arguments = parameters(nested[-1])
        self._inner_settings = all_settings(template)
        self.FIGURES = template.FIGURES  # type: ignore[misc]

    @abstractmethod
    def current(self) -> Any:
        """A state like the template, with the recent events."""

    @abstractmethod
    def _described(self) -> str:
        """Which events those are, for a report's title."""

    def leaf(self) -> Accumulator:
        return self._template.leaf()

    def overall(self) -> Accumulator:
        return self.current().overall()

    def slices(self) -> dict[Hashable, Any]:
        return self.current().slices()

    @property
    def slice_fields(self) -> tuple[str, ...]:
        return self._template.slice_fields

    def figures(self, names: Iterable[str] | None = None) -> dict[str, float]:
        return self.current().figures(names)

    def spreads(self) -> dict[str, Spread]:
        return self.current().spreads()

    def report(self) -> Report:
        """The report of the recent events."""
        report: Report = self.current().report()
        report.title += f", {self._described()}"
        return report

    @abstractmethod
    def check_counts(self, *columns: Any, **options: Any) -> Batch:
        """Refuse what `update_counts` would refuse, and change nothing."""

    def update_counts(self, *columns: Any, **options: Any) -> None:
        """Count pre-aggregated rows, as the template does."""
        with self._lock:
            self.add(self.check_counts(*columns, **options))

    def _add_weighted(self, state: Any, batch: Batch) -> None:
        """Pre-aggregated rows take no weights, so those of one weight are counted and scaled."""
        if batch.trials is None or batch.weights is None:
            return state.add(batch)
        weights, codes = np.unique(batch.weights, return_inverse=True)
        for code, rows in runs(codes):
            part = self._template.empty()
            part.add(batch.take(rows)._replace(weights=None))
            part.scale(weights[code])
            state._merge(part)

    def limit_bins(self, max_bins: int) -> None:
        with self._lock:
            self._template.limit_bins(max_bins)
