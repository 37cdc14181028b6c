"""A job's settings, checked, and what its accumulator declares about them."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from streammetrics.core.class_names import match_columns
from streammetrics.core.errors import StreamMetricsError
from streammetrics.core.inputs import KEY, TIME, Input
from streammetrics.core.names import normalize_name
from streammetrics.io.columns import classes as class_names
from streammetrics.io.columns import names, values
from streammetrics.io.columns.names import marked
from streammetrics.io.job.conditions import Condition, parse_conditions
from streammetrics.io.job.plugins import load_accumulator
from streammetrics.io.job.states import (
    choose_built_in,
    constructor_defaults,
    nested_templates,
)
from streammetrics.io.spec import JobSpec, Length, check_types
from streammetrics.streams.time_formats import NAMED_FORMATS

COLUMN_SETTINGS = ("label", "score", "versus", "prediction", "group")
ARRAYS_ADVICE = (
    'Options name columns. To give arrays, name them: evaluate({"label": y, "score": p}).'
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(JobSpec):
    """What a `Job` knows before any event comes. It needs no state to answer."""

    template: Any = None
    keeps_types: bool = True  # False to read even a template's labels and keys as in a file
    retention: Length | None = None
    feed: Literal["predictions", "labels", "positives"] | None = None  # one side of a `LabelJoin`
    id: str | None = None  # of a feed
    timed: bool = True  # False for a feed that has no time column
    header: tuple[str, ...] = field(default=(), compare=False)  # that it was fitted to

    def __post_init__(self) -> None:
        for setting in (*COLUMN_SETTINGS, "weight", "trials", "where", "by", "version", "time"):
            _check_names(setting, getattr(self, setting))
        check_types(self)
        if self.weight is not None and self.trials is not None:
            raise StreamMetricsError("Rows can have a weight or a number of trials, but not both.")
        if self.decimal not in (None, ".", ","):
            raise StreamMetricsError(marked("decimal") + f" is {self.decimal!r}. Use '.' or ','.")
        if self.score_type not in (None, *names.SCORE_NAMES):
            kinds = ", ".join(names.SCORE_NAMES)
            raise StreamMetricsError(
                marked("score_type") + f" is {self.score_type!r}. Use one of {kinds}."
            )
        if self.time_format not in (None, *NAMED_FORMATS) and "%" not in str(self.time_format):
            raise StreamMetricsError(
                marked("time_format") + f" is {self.time_format!r}. "
                f"Use {', '.join(NAMED_FORMATS)}, or a pattern such as '%d/%m/%Y %H:%M'."
            )
        if len(labels := as_tuple(self.label)) == 1:
            object.__setattr__(self, "label", labels[0])
        self._set_slices()
        object.__setattr__(self, "where", as_tuple(self.where) or None)
        parse_conditions(as_tuple(self.where))
        if isinstance(rates := self.negative_sampling_rate, Sequence):
            rate = rates[0] if len(rates) == 1 else tuple(rates)
            object.__setattr__(self, "negative_sampling_rate", rate)
        if self.accumulator is not None:
            if self.template is not None:
                raise StreamMetricsError(
                    "Give a template or " + marked("accumulator") + ", not both."
                )
            object.__setattr__(self, "accumulator", load_accumulator(self.accumulator))

    def _set_slices(self) -> None:
        """The version is a slice field: the last, unless `by` has it already."""
        by = as_tuple(self.by)
        if self.version is not None:
            wanted = normalize_name(self.version)
            same = [name for name in by if normalize_name(name) == wanted]
            by = by if same else (*by, self.version)
            object.__setattr__(self, "version", same[0] if same else self.version)
        object.__setattr__(self, "by", by or None)

    @cached_property
    def kind(self) -> tuple[Any, str]:
        """The class inside any slices and windows, and how messages describe it."""
        kind: Any = self.accumulator if self.template is None else type(self.template.leaf())
        return (kind, kind.__name__) if kind else choose_built_in(self, len(self.scores))

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        """The accumulator's inputs, and those that its slices and windows add."""
        own = (self.kind[0] if self.template is None else self.template).inputs
        added = [KEY] * bool(self.by) + [TIME] * self.adds_windows
        added += [Input("y_pred", "prediction", "binary")] * self.compares_confidences
        return (*own, *(each for each in added if all(x.role != each.role for x in own)))

    @property
    def adds_windows(self) -> bool:
        return self.window not in (None, "none")

    @property
    def compares_confidences(self) -> bool:
        """Then `prediction` lists a column for each model, which serves only to convert scores."""
        return self.score_type == "confidence" and self.versus is not None

    def type_of(self, name: str) -> str:
        """How a field's cells are read: see `Input`."""
        return self._types.get(name.partition("[")[0], "number")

    @cached_property
    def _types(self) -> dict[str, str]:
        return {each.name: each.type for each in self.inputs} | {"id": "id", TIME.name: TIME.type}

    @cached_property
    def by_role(self) -> dict[str, Input]:
        return {each.role: each for each in reversed(self.inputs)}

    def takes(self, role: str, kind: str) -> bool:
        """Whether the accumulator has an input of this role and type."""
        return role in self.by_role and self.by_role[role].type == kind

    @property
    def has_classes(self) -> bool:
        """Whether labels are any number of classes, rather than a positive and a negative."""
        return self.takes("label", "class")

    @cached_property
    def kinds(self) -> list[type]:
        """The classes that `from_bytes` needs for this job's states, which may be a user's."""
        if self.template is None:
            return [self.kind[0]]
        return [type(layer) for layer in nested_templates(self.template)]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, as the template has them or a new state would by default."""
        if self.template is not None:
            return self.template.leaf().settings
        return constructor_defaults(self.kind[0])

    @cached_property
    def applies_softmax(self) -> bool:
        """Logits for classes become probabilities here, unless the accumulator takes logits."""
        is_for_classes = self.has_classes and self.takes("score", "row")
        return is_for_classes and self.score_type == "logit" and "score_type" not in self.arguments

    @cached_property
    def has_probabilities(self) -> bool:
        """Whether the score columns hold probabilities, once any percentages are divided."""
        if "score_type" not in self.arguments and not self.has_classes:
            return False
        return (self.score_type or self.arguments.get("score_type")) not in ("logit", "rank")

    @cached_property
    def conditions(self) -> dict[str, Condition]:
        """Those of `where`, by their fields among the roles."""
        return parse_conditions(as_tuple(self.where))

    @cached_property
    def scores(self) -> tuple[str, ...]:
        """The score columns that were named."""
        return as_tuple(self.score)

    @cached_property
    def slice_columns(self) -> tuple[str, ...]:
        """`by`, or else the names that a sliced template gives its keys."""
        return as_tuple(self.by) or (() if self.template is None else self.template.slice_fields)

    @cached_property
    def positive(self) -> Any:
        """The positive label, as it is in cleaned columns."""
        if self.pos_label is None or self.template is not None:
            return self.arguments.get("pos_label")
        label = self.pos_label
        return values.parse_label(label) if isinstance(label, str) else label

    @cached_property
    def known_classes(self) -> list[Hashable]:
        """The classes, where the job fixes them, in the order of any score columns."""
        if self.classes and self.template is None:
            return [class_names.parse_class(c) if isinstance(c, str) else c for c in self.classes]
        declared = self.arguments.get("labels")
        if declared and declared is not inspect.Parameter.empty:
            return list(declared)
        return class_names.classes_of(self.scores) if self.has_class_columns else []

    @property
    def has_class_columns(self) -> bool:
        return len(self.scores) > 1 and self.takes("score", "row")

    def parse_label(self, label: Hashable) -> Hashable:
        """A label from an option, as it is in cleaned columns."""
        if not isinstance(label, str) or self.keeps_text:
            return label
        return (class_names.parse_class if self.has_classes else values.parse_label)(label)

    def wanted(self, role: str) -> tuple[str, ...]:
        """The columns that were named for a role. A second score may stand for `versus`."""
        if role in ("score", "versus") and "versus" in self.by_role and self.versus is None:
            return self.scores[:1] if role == "score" else self.scores[1:]
        if role == "prediction" and self.compares_confidences and self.prediction:
            return tuple(name.strip() for name in self.prediction.split(","))
        return self.slice_columns if role == "by" else as_tuple(getattr(self, role))

    @property
    def is_typed(self) -> bool:
        return self.template is not None and self.keeps_types

    @cached_property
    def keeps_text(self) -> bool:
        """Whether a label that is text stays so, because the accumulator's own are text."""
        if not self.has_classes:
            label = self.positive
            return isinstance(label, str) and (self.is_typed or values.parse_label(label) != label)
        classes = self.known_classes
        return self.is_typed and (not classes or any(isinstance(each, str) for each in classes))

    @cached_property
    def aliases(self) -> dict[Hashable, Hashable]:
        """Other spellings of the classes that are named after the score columns."""
        is_named = self.has_class_columns and not self.classes
        if is_named and self.known_classes == class_names.classes_of(self.scores):
            return class_names.aliases(self.scores, self.known_classes)
        return {}

    @cached_property
    def column_order(self) -> list[int] | None:
        """Where score columns are named after the classes, their names count, not their order."""
        with suppress(StreamMetricsError):  # where only some are, the order that was given holds
            named = match_columns([*self.scores], self.known_classes, "score")
            if named and named != self.known_classes and set(named) == set(self.known_classes):
                return [named.index(label) for label in self.known_classes]
        return None


def _check_names(setting: str, given: Any) -> None:
    is_several = isinstance(given, Sequence | Set) and not isinstance(given, str)
    for name in given if is_several else [] if given is None else [given]:
        if not isinstance(name, str):
            advice = ARRAYS_ADVICE if hasattr(name, "__len__") else f'Write "{name}".'
            problem = f" takes a name as text, not {type(name).__name__}. "
            raise StreamMetricsError(marked(setting) + problem + advice)


def as_tuple(columns: str | Sequence[str] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(columns or ())
