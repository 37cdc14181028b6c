"""The two labels of a binary problem."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .checks import check_scores, first, score_range, skipped_events, validate_events
from .columns import KERNEL_TYPES, as_arrow, as_column, as_native, check_lengths, factorize, scalar
from .errors import InputError, MergeError
from .threads import EVENTS_PER_THREAD, in_parallel, parts_for


def _as_float(label: Hashable) -> float:
    """NaN, which equals nothing, for a label that float64 cannot stand for."""
    return float(label) if isinstance(label, int | float) and abs(label) < 2**53 else math.nan


class BinaryLabels(NamedTuple):
    """`pos_label` as it was set, and the negative label, which is None until one is seen."""

    pos_label: Hashable = None
    negative: Hashable = None

    @property
    def positive(self) -> Hashable:
        return 1 if self.pos_label is None else self.pos_label

    @property
    def names(self) -> list[Hashable]:
        """What a report calls the negative class and the positive one."""
        if self.pos_label is None:
            return ["negative", "positive"]
        return ["other" if self.negative is None else self.negative, self.pos_label]

    def admitting(self, label: Hashable, position: int | None = None) -> BinaryLabels:
        """These labels once `label` has been seen."""
        if label == self.positive or label == self.negative:
            return self
        if self.negative is None and (self.pos_label is not None or label in (0, -1)):
            return self._replace(negative=label if self.pos_label is not None else int(label))  # type: ignore[call-overload]
        if self.negative is None:
            remedy = "Name the positive label with {setting}."
            raise InputError("y_true", label, "not 0, 1 or -1", position, remedy, "pos_label")
        problem = f"a third label beside {self.positive!r} (positive) and {self.negative!r}"
        remedy = "A binary problem has two labels, and {setting} names the positive one."
        raise InputError("y_true", label, problem, position, remedy, "pos_label")

    def joined(self, other: BinaryLabels) -> BinaryLabels:
        if None not in (self.negative, other.negative) and self.negative != other.negative:
            raise MergeError(
                f"The states have different negative labels, {self.negative!r} and "
                f"{other.negative!r}; with {self.positive!r} that makes three."
            )
        return other if self.negative is None else self

    def read(
        self, y_true: Any, scores: np.ndarray, score_type: str, missing: str
    ) -> tuple[np.ndarray, np.ndarray | None, BinaryLabels]:
        """Check a batch. Returns 1 or 0 for each event, which to skip, and the labels after it."""
        values, names = self.numbered(y_true)
        if len(values) != len(scores):
            check_lengths(y_true=values, y_score=scores)
        is_positive = np.empty(len(values), np.uint8)
        labels = self
        if labels.negative is None:  # nearly always, the first few events settle it
            with suppress(InputError):  # it is raised below, where all the events are looked at
                labels = labels._with_labels_of(values[:1024], names)
        limits = labels.limits(score_type, names)
        if len(values) < EVENTS_PER_THREAD:
            valid = validate_events(values, scores, limits, is_positive)
        else:
            valid = all(
                in_parallel(
                    lambda part: validate_events(
                        values[part], scores[part], limits, is_positive[part]
                    ),
                    parts_for(len(values)),
                )
            )
        if valid:
            return is_positive, None, labels
        check_scores(scores, score_type)
        labels = labels._with_labels_of(values, names)
        skipped = skipped_events(missing, y_true=_absent(values, names), y_score=np.isnan(scores))
        return is_positive, skipped, labels

    def limits(self, score_type: str, names: list[Hashable] | None = None) -> np.ndarray:
        """What `validate_events` checks a batch against. It is shared, so only to be read."""
        return (
            _cached_limits(self, score_type) if names is None else self._limits(score_type, names)
        )

    def _limits(self, score_type: str, names: list[Hashable] | None = None) -> np.ndarray:
        return np.array((*self._numbers(names), *score_range(score_type)))

    def numbered(self, y_true: Any) -> tuple[np.ndarray, list[Hashable] | None]:
        """Numeric labels as they are, or else codes and the labels that they stand for."""
        if self.pos_label is None or not math.isnan(_as_float(self.pos_label)):
            if type(y_true) is np.ndarray and y_true.dtype in KERNEL_TYPES and y_true.ndim == 1:
                return y_true, None
            y_true = y_true if (native := as_native(y_true)) is None else native
            arrow = as_arrow(y_true)
            if arrow is None or str(arrow.type).startswith(
                ("bool", "int", "uint", "float", "double")
            ):
                y_true = as_column(y_true if arrow is None else arrow, "y_true")
                if y_true.dtype in KERNEL_TYPES:
                    return y_true, None
        return factorize(y_true, "y_true")

    def _numbers(self, names: list[Hashable] | None) -> tuple[float, float]:
        """The values that stand for the positive and the negative label in a numbered column."""
        if names is None:
            return _as_float(self.positive), _as_float(self.negative)
        positive, negative = (
            float(names.index(label)) if label in names else math.nan
            for label in (self.positive, self.negative)
        )
        return positive, negative

    def _with_labels_of(self, values: np.ndarray, names: list[Hashable] | None) -> BinaryLabels:
        labels = self
        unknown = (values != np.float64(self._numbers(names)[0])) & ~_absent(values, names)
        while (position := first(unknown)) is not None:
            value = values[position]
            try:
                labels = labels.admitting(
                    scalar(value) if names is None else names[value], position
                )
            except InputError as error:
                for negative in (0, -1) if labels.negative is None else (labels.negative,):
                    unknown &= values != labels._replace(negative=negative)._numbers(names)[1]
                raise error.among(unknown) from None
            unknown &= values != value
        return labels


_cached_limits = functools.lru_cache(64)(BinaryLabels._limits)


def _absent(values: np.ndarray, names: list[Hashable] | None) -> np.ndarray:
    return values != values if names is None else values < 0
