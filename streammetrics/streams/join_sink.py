"""The far side of a join: what its sink accepts, and released events in the form that it takes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..core.errors import InputError, StreamMetricsError
from ..core.layout import Ints
from .recent import layers, parameters
from .stored import Columns, as_stored, named


def label_column(codes: np.ndarray, labels: list[Any]) -> np.ndarray:
    if all(type(label) in (bool, int) and abs(label) < 128 for label in labels):
        is_boolean = all(type(label) is bool for label in labels)
        return np.array(labels, bool if is_boolean else np.int8)[codes]
    return named(codes, labels)


class Outlet:
    """Asks the sink about events as they arrive, so that none is refused a timeout later."""

    def __init__(self, sink: Any) -> None:
        if not hasattr(sink, "update_many"):
            raise StreamMetricsError(
                f"The sink is a {type(sink).__name__}, which has no update_many. "
                "Pass an accumulator, as in LabelJoin(Windowed(BinaryMetrics(), '5m'), ...)."
            )
        self.sink = sink
        nested = list(layers(sink))
        if nested and type(nested[-1]).__name__ == "MultilabelMetrics":
            raise StreamMetricsError(
                "A join gives each prediction one label, so it cannot feed MultilabelMetrics."
            )
        self._takes_time = not nested or any("time" in parameters(layer) for layer in nested)
        self._innermost = nested[-1].settings if nested else {}
        self._probe = nested[-1].empty() if nested else None
        self._follows = hasattr(sink, "follow_clock")
        if self._follows:
            sink.follow_clock()

    def _arguments(self, columns: Columns, times: Ints) -> tuple[np.ndarray, dict[str, Any]]:
        options: dict[str, Any] = dict(columns)
        if self._takes_time:
            options["time"] = times.view("M8[us]")
        return options.pop("y_score"), options

    def _any_label(self, known: list[Any]) -> Hashable:
        declared = self._innermost.get("labels") or [self._innermost.get("pos_label")]
        return next(label for label in (*known, *declared, 1) if label is not None)

    def check_predictions(self, given: dict[str, Any], times: Ints, known: list[Any]) -> Columns:
        """The columns as a store keeps them, if the sink would take them."""
        if hasattr(self.sink, "check"):
            labels = label_column(np.zeros(len(times), np.intp), [self._any_label(known)])
            scores, options = self._arguments(given, times)
            self.sink.check(labels, scores, **options)
        classes = self._innermost.get("labels")
        return {name: as_stored(values, name, classes) for name, values in given.items()}

    def check_labels(self, labels: list[Any]) -> None:
        """The sink would take all of these labels. An error's position is one in the list."""
        if self._probe is None:
            return
        classes = self._innermost.get("labels")
        if parameters(self._probe)[1] == "y_pred":
            scores: Any = labels
        elif "pos_label" in self._innermost:
            scores = np.zeros(len(labels))
        elif classes:
            scores = np.full((len(labels), len(classes)), 1 / len(classes))
        else:
            return
        options = {name: scores for name in ("group", "score_b") if name in parameters(self._probe)}
        self._probe.check(labels, scores, **options)

    def send(self, labels: np.ndarray, columns: Columns, times: Ints) -> None:
        scores, options = self._arguments(columns, times)
        self.sink.update_many(labels, scores, **options)

    def close_windows(self, time: int) -> None:
        if self._follows:
            self.sink.advance(np.datetime64(time, "us"))


def at_position(error: InputError, position: int | None) -> InputError:
    return InputError(
        error.field, error.value, error.problem, position, error.remedy, error.setting
    )
