"""A join's sink: what it accepts, and released events in the form that it takes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ..core.accumulator import Accumulator, no_row
from ..core.checks import first
from ..core.columns import check_lengths, factorize
from ..core.errors import InputError, Setting, StreamMetricsError
from ..core.inputs import KEY, TIME, positional_names
from ..core.layout import Ints
from ..core.locks import new_lock
from ..core.report import Report
from ..core.score_rows import as_rows
from .slice_keys import PLAIN_KEYS, NumberedKeys, is_one_value
from .stored import Columns, as_given, named, read_column, store_column
from .watermark import NEVER
from .wrapper import ABSENT

MAX_LABELS = 100_000  # distinct values


def decode_labels(codes: np.ndarray, labels: list[Any]) -> np.ndarray:
    if all(type(label) in (bool, int) and abs(label) < 128 for label in labels):
        is_boolean = all(type(label) is bool for label in labels)
        return np.array(labels, bool if is_boolean else np.int8)[codes]
    return named(codes, labels)


def adapt_sink(sink: Any) -> SinkAdapter:
    if isinstance(sink, Accumulator):
        return AccumulatorAdapter(sink)
    if not hasattr(sink, "update_many"):
        raise StreamMetricsError(
            f"The sink is a {type(sink).__name__}, which has no update_many. "
            "Pass an accumulator, as in LabelJoin(Windowed(BinaryMetrics(), '5m'), ...)."
        )
    return SinkAdapter(sink, has_windows=hasattr(sink, "follow_clock"))


class SinkAdapter:
    """Asks the sink about events as they arrive, so that none is refused a timeout later.

    This class serves any object with `update_many`, whose other methods are optional.
    """

    takes_key = False  # whether every event must have one
    version_field: str | None = None  # the part of a key that tells rows with one id apart

    def __init__(self, sink: Any, has_windows: bool) -> None:
        self.sink, self._has_windows, self._advanced_to = sink, has_windows, NEVER
        self.lock = new_lock()
        # A single prediction needs no check with such a key, and a float between these two.
        self.plain_keys: frozenset[type] = frozenset()
        self.low, self.high = 0.0, 0.0
        if has_windows:
            sink.follow_clock()

    def is_plain_score(self, score: Any) -> bool:
        """True for a score that the sink is sure to take."""
        return False

    def is_plain_key(self, key: Any) -> bool:
        """True for a key of several fields that the sink is sure to take."""
        return False

    def may_defer(self, events: int) -> bool:
        """Whether the sink has `defer`, and this many events that wait for it cannot be refused."""
        return False

    def check_labels(self, labels: list[Any]) -> None:
        """Refuse labels that the sink would. An error's position is one in the list."""

    def _store(self, values: Any, name: str, size: int) -> np.ndarray:
        return store_column(values, name, size, None)

    def _placeholder_label(self, known: list[Any], scores: Any) -> Hashable:
        """A label that the sink takes, since `check` needs one before the true one has come."""
        return known[0] if known else 1

    def _call(self, method: Callable[..., Any], labels: Any, given: Columns, times: Ints) -> None:
        options = dict(given)
        method(labels, options.pop("y_score"), time=times.view("M8[us]"), **options)

    def check_predictions(self, given: dict[str, Any], times: Ints, known: list[Any]) -> Columns:
        """The columns as a store keeps them, if the sink would take them."""
        # To slices, a key of None is the slice of missing keys.
        needed = ("y_score", "key") if self.takes_key else ("y_score",)
        given = {name: v for name, v in given.items() if v is not None or name in needed}
        columns = {name: self._store(values, name, len(times)) for name, values in given.items()}
        check_lengths(id=times, **columns)
        if check := getattr(self.sink, "check", None):
            label = self._placeholder_label(known, given["y_score"])
            self._call(check, decode_labels(np.zeros(len(times), np.intp), [label]), given, times)
        return columns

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

    def send(self, labels: np.ndarray, columns: Columns, times: Ints) -> None:
        self._call(self.sink.update_many, labels, as_given(columns), times)

    def close_windows(self, time: int) -> None:
        if self._has_windows and time > self._advanced_to:
            self.sink.advance(np.datetime64(time, "us"))
            self._advanced_to = time

    def copy_sink(self) -> Any:
        return self.sink.copy() if hasattr(self.sink, "copy") else self.sink

    def report(self) -> Report:
        if not hasattr(self.sink, "report"):
            raise StreamMetricsError(
                "The join's sink has no report. Read the join's counts instead."
            )
        return self.sink.report()


class AccumulatorAdapter(SinkAdapter):
    """An accumulator declares its inputs and labels. A join's `y_score` is its first non-label."""

    def __init__(self, sink: Accumulator) -> None:
        self._leaf = leaf = sink.leaf().empty()
        self._twin = leaf.empty()
        self._tried: list[Any] | None = []  # the twin's labels; None after a refusal
        self._names = _label_and_score(leaf)
        self._is_in_order = not leaf.inputs or positional_names(leaf.inputs)[:2] == self._names
        self.takes_key, self._takes_time = KEY in sink.inputs, TIME in sink.inputs
        self.version_field = sink.version_field
        settings = leaf.settings
        self._declared = (settings.get("labels") or [settings.get("pos_label")])[0]
        self._guard_label = 1 if self._declared is None else self._declared
        self._key_width = len(sink.slice_fields)
        super().__init__(sink, sink.has_windows)
        self.lock = sink.lock  # a reading of the sink may flush the join, so two could deadlock
        is_one_number = [each.type for each in leaf.inputs[1:]] == ["number"]
        self._is_plain = is_one_number and self._is_in_order and type(leaf).as_row is not no_row
        if self._is_plain:
            self.low, self.high = leaf.plain_scores
        if self._key_width < 2:
            self.plain_keys = PLAIN_KEYS if self.takes_key else frozenset((type(ABSENT),))

    def is_plain_score(self, score: Any) -> bool:
        is_plain = self._is_plain and isinstance(score, float)
        return is_plain and self._leaf.as_row(self._guard_label, score) is not None

    def is_plain_key(self, key: Any) -> bool:
        is_row = type(key) is tuple and len(key) == self._key_width > 1
        return is_row and PLAIN_KEYS.issuperset(map(type, key))

    def may_defer(self, events: int) -> bool:
        return self._is_plain and self.sink.room > events

    def send(self, labels: np.ndarray, columns: Columns, times: Ints) -> None:
        given: dict[str, Any] = dict(columns)
        if isinstance(given.get("key"), np.ndarray):  # read as they came; rows share their objects
            given["key"] = NumberedKeys(factorize(given["key"], "key"))
        self._call(self.sink.update_many, labels, given, times)

    def check_labels(self, labels: list[Any]) -> None:
        # A batch may yet be refused, so an empty twin of the sink takes the labels. It is reused
        # while they only grow, since each class may cost it a histogram.
        twin, tried, self._tried = self._twin, self._tried, None
        if tried is None or labels[: len(tried)] != tried:
            twin = self._twin = self._leaf.empty()
        twin.admit_labels(self.sink.label_space)
        twin.admit_labels(labels)
        self._tried = list(labels)

    def _store(self, values: Any, name: str, size: int) -> np.ndarray:
        name = self._names[1] if name == "y_score" else name
        return read_column(values, name, size, self.sink)

    def _placeholder_label(self, known: list[Any], scores: Any) -> Hashable:
        if self._declared is not None:
            return self._declared
        if not known and any(each.type == "row" for each in self._leaf.inputs[1:2]):
            known = as_rows(scores, "y_score")[1] or []  # scores may name their classes
        return super()._placeholder_label(known or self.sink.label_space, scores)

    def _call(self, method: Callable[..., Any], labels: Any, given: Columns, times: Ints) -> None:
        options = dict(given)
        if self._takes_time:
            options["time"] = times.view("M8[us]")
        event = labels, options.pop("y_score")
        if self._is_in_order:  # wrappers buffer a short batch only if it is passed by position
            method(*event, **options)
        else:
            method(**dict(zip(self._names, event, strict=True)), **options)


def _label_and_score(leaf: Accumulator) -> tuple[str, str]:
    """The names of the two inputs that a join fills."""
    if not leaf.inputs:
        return "y_true", "y_score"
    label = next((each for each in leaf.inputs if each.role == "label"), None)
    score = next((each for each in leaf.inputs if each.role != "label"), None)
    kind = type(leaf).__name__
    if label is None or score is None:
        raise StreamMetricsError(f"A join pairs predictions with labels, but {kind} lacks one.")
    if label.type == "number":
        raise StreamMetricsError(
            f"A join keeps labels as classes, so it cannot feed {kind}, whose {label.name} is "
            "real-valued. Join the two feeds beforehand, or if the labels are classes, declare "
            "that input with type='binary' or type='class'."
        )
    if label.type == "row":
        raise StreamMetricsError(
            f"A join gives each prediction one label, so it cannot feed {kind}."
        )
    return label.name, score.name
