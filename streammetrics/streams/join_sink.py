"""The far side of a join: what its sink accepts, and released events in the form that it takes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..accumulators.binary import BinaryMetrics
from ..core.checks import first
from ..core.columns import factorize
from ..core.errors import InputError, Setting, StreamMetricsError
from ..core.layout import Ints
from .slice_keys import PLAIN_KEYS, is_one_value
from .stored import (
    Columns,
    all_settings,
    as_given,
    as_stored,
    layers,
    named,
    parameters,
    takes_time,
)
from .watermark import NEVER

MAX_LABELS = 100_000  # distinct values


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
        nested = layers(sink)
        if nested and type(nested[-1]).__name__ == "MultilabelMetrics":
            raise StreamMetricsError(
                "A join gives each prediction one label, so it cannot feed MultilabelMetrics."
            )
        self._takes_time = not nested or takes_time(sink)
        self._settings = all_settings(sink)
        self._probe = nested[-1].empty() if nested else None
        self._plain_keys: set[str] | None = None
        if type(self._probe) is BinaryMetrics and len(self._settings.get("by") or ()) < 2:
            self._plain_keys = {"key"} if "max_slices" in self._settings else set()
        self._follows, self._told = hasattr(sink, "follow_clock"), NEVER
        if self._follows:
            sink.follow_clock()

    def is_plain(self, score: Any, keys: dict[str, Any]) -> bool:
        """True for one prediction that the sink is sure to take, with no need to ask it."""
        if self._plain_keys != keys.keys() or not (isinstance(score, float) and 0 <= score <= 1):
            return False
        return not keys or type(keys["key"]) in PLAIN_KEYS

    def _arguments(self, columns: Columns, times: Ints) -> tuple[np.ndarray, dict[str, Any]]:
        options: dict[str, Any] = dict(columns)
        if self._takes_time:
            options["time"] = times.view("M8[us]")
        return options.pop("y_score"), options

    def _any_label(self, known: list[Any]) -> Hashable:
        declared = self._settings.get("labels") or [self._settings.get("pos_label")]
        return next(label for label in (*known, *declared, 1) if label is not None)

    def check_predictions(self, given: dict[str, Any], times: Ints, known: list[Any]) -> Columns:
        """The columns as a store keeps them, if the sink would take them."""
        # To slices, a key of None is the slice of missing keys.
        needed = ("y_score", "key") if "max_slices" in self._settings else ("y_score",)
        given = {name: v for name, v in given.items() if v is not None or name in needed}
        if hasattr(self.sink, "check"):
            labels = label_column(np.zeros(len(times), np.intp), [self._any_label(known)])
            scores, options = self._arguments(given, times)
            try:
                self.sink.check(labels, scores, **options)
            except StreamMetricsError as error:
                if type(error) is not StreamMetricsError:
                    raise
                # The labels are stand-ins, one for each id.
                raise StreamMetricsError(str(error).replace("y_true has", "id has")) from None
        size = len(times)
        return {
            name: as_stored(values, name, size, self._settings) for name, values in given.items()
        }

    def read_labels(self, y_true: Any, size: int, known: list[Any]) -> tuple[np.ndarray, list[Any]]:
        """Each label's position in the list of known labels, and that list with any new ones."""
        if type(y_true) is list and size == len(y_true) == 1 and type(y_true[0]) in PLAIN_KEYS:
            y_true = y_true[0]
        if type(y_true) in PLAIN_KEYS and y_true in known:
            return np.full(size, known.index(y_true), np.int32), known
        if is_one_value(y_true):
            codes, names = factorize([y_true], "y_true")
            codes = codes.repeat(size)
        else:
            codes, names = factorize(y_true, "y_true")
        if (position := first(codes < 0)) is not None:
            remedy = "Add a label only once the outcome is known."
            raise InputError("y_true", None, "a missing value", position, remedy)
        places = {label: place for place, label in enumerate(known)}
        recoded = np.zeros(len(names), np.int32)
        for code in np.flatnonzero(np.bincount(codes, minlength=len(names))).tolist():
            recoded[code] = places.setdefault(names[code], len(places))
        if len(places) > MAX_LABELS:
            raise StreamMetricsError(f"y_true has more than {MAX_LABELS:,} distinct labels.")
        if len(places) > len(known):
            try:
                self.check_labels(list(places))
            except InputError as error:
                refused = error.at(first(recoded[codes] == error.position))
                hint = " If timeouts are negatives, they have the join's "
                refused.remedy += hint + Setting("negative_label") + "."
                raise refused from None
        return recoded[codes], list(places)

    def check_labels(self, labels: list[Any]) -> None:
        """The sink would take all of these labels. An error's position is one in the list."""
        if self._probe is None or not labels:
            return
        classes = self._settings.get("labels")
        if parameters(self._probe)[1] == "y_pred":
            scores: Any = labels
        elif "pos_label" in self._settings:
            scores = np.zeros(len(labels))
        elif classes:
            scores = np.full((len(labels), len(classes)), 1 / len(classes))
        else:  # its classes are whichever come, up to its limit
            scores = [{labels[0]: 1.0}] * len(labels)
        options = {name: scores for name in ("group", "score_b") if name in parameters(self._probe)}
        self._probe.check(labels, scores, **options)

    def send(self, labels: np.ndarray, columns: Columns, times: Ints) -> None:
        scores, options = self._arguments(as_given(columns), times)
        self.sink.update_many(labels, scores, **options)

    def close_windows(self, time: int) -> None:
        if self._follows and time > self._told:
            self.sink.advance(np.datetime64(time, "us"))
            self._told = time
