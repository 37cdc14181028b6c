"""What to measure, and the one path from a batch of columns to a state."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

import streammetrics as sm
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.columns import as_column, factorize
from streammetrics.core.errors import InputError, Setting, StreamMetricsError
from streammetrics.core.inputs import KEY, TIME, WEIGHT, Input
from streammetrics.io.columns import classes as class_names
from streammetrics.io.columns import dates, keys, names, values
from streammetrics.io.columns.names import marked
from streammetrics.io.job.plugins import load_accumulator
from streammetrics.io.job.states import (
    ARGUMENTS,
    choose_built_in,
    constructor_defaults,
    nested_templates,
)
from streammetrics.io.spec import (
    SETTING_OF_ARGUMENT,
    JobSpec,
    JoinSpec,
    Length,
    given,
    in_job_terms,
)
from streammetrics.streams.time_formats import NAMED_FORMATS

Columns = Mapping[str, pa.Array | pa.ChunkedArray]
Cleaned = dict[str, Any]

_COLUMN_SETTINGS = ("label", "score", "versus", "prediction", "group")


@dataclass(frozen=True)
class Role:
    """A part that a column plays."""

    setting: str  # the one that chooses the column
    wanted: str | None
    obvious: names.ObviousNames = ()
    type: str = "number"  # how its cells are read: see `Input`


@dataclass(frozen=True, kw_only=True, repr=False)
class Job(JobSpec):
    """Which columns to read, and which state they feed. It holds no events, and pickles.

    The settings are `JobSpec`'s. A column is a name, in any case and spacing, or a position from 1.
    `label`, `score`, `time` and `id` may be left out where their names are obvious. `accumulator`
    is a class, or "MODULE:CLASS". Without it, the columns decide:

    - one `score`: `BinaryMetrics`. With `trials`, a row stands for that many events, and `label`
      holds the positives among them. With `prediction`, the decisions are those that were logged.
    - `prediction` alone: `ConfusionMatrix`, or with `pos_label`, `BinaryDecisions`.
    - several scores: `MulticlassMetrics`, of the `classes` given or else of the columns' names.
    - `score` and `versus`: a `Comparison` of the two. `unlabelled`: a `ScoreHistogram`.

    `by` and `window` put that in a `Sliced` and a `Windowed`, whose settings these also are.
    The accumulator's `inputs` say which columns are read and how, and its constructor says which
    settings it takes.

    A `template` is a ready-made state to use instead. Labels and keys then keep their own types,
    unless the labels are text and the template's are not. Otherwise they are read as in a file.

    >>> job = Job(by="site")
    >>> state = job.new_state()
    >>> rows = {"Click": ["no", "YES", "no"], "pCTR": ["0,1", "0,8", "NA"], "Site": [7, 7, 8]}
    >>> job.update(state, pa.table(rows))
    >>> state.count, state.skipped, state["7"].roc_auc()
    (2, 1, 1.0)
    """

    template: Any = None
    keeps_types: bool = True  # False to read even a template's labels and keys as in a file
    retention: Length | None = None
    feed: Literal["predictions", "labels", "positives"] | None = None  # one side of a `LabelJoin`
    id: str | None = None  # of a feed
    timed: bool = True  # False for a feed that has no time column

    def __post_init__(self) -> None:
        if self.weight is not None and self.trials is not None:
            raise StreamMetricsError("Rows can have a weight or a number of trials, but not both.")
        if self.decimal not in (None, ".", ","):
            raise StreamMetricsError(marked("decimal") + f" is {self.decimal!r}. Use '.' or ','.")
        if self.score_type not in names.SCORE_NAMES:
            kinds = ", ".join(names.SCORE_NAMES)
            raise StreamMetricsError(
                marked("score_type") + f" is {self.score_type!r}. Use one of {kinds}."
            )
        if self.time_format not in (None, *NAMED_FORMATS) and "%" not in str(self.time_format):
            raise StreamMetricsError(
                marked("time_format") + f" is {self.time_format!r}. "
                f"Use {', '.join(NAMED_FORMATS)}, or a pattern such as '%d/%m/%Y %H:%M'."
            )
        if len(labels := _as_tuple(self.label)) == 1:
            object.__setattr__(self, "label", labels[0])
        object.__setattr__(self, "by", _as_tuple(self.by) or None)
        if self.accumulator is not None:
            if self.template is not None:
                raise StreamMetricsError(
                    "Give a template or " + marked("accumulator") + ", not both."
                )
            object.__setattr__(self, "accumulator", load_accumulator(self.accumulator))

    def __repr__(self) -> str:
        return f"Job({', '.join(f'{name}={value!r}' for name, value in given(self).items())})"

    # What the accumulator declares. None of it needs a state, since `for_header` may change it.

    @cached_property
    def _kind(self) -> tuple[Any, str]:
        """The class inside any slices and windows, and how messages describe it."""
        kind: Any = self.accumulator if self.template is None else type(self.template.leaf())
        return (kind, kind.__name__) if kind else choose_built_in(self, len(self.scores))

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        """The accumulator's inputs, and those that its slices and windows add."""
        own = (self._kind[0] if self.template is None else self.template).inputs
        added = [KEY] * bool(self.by) + [TIME] * (self.window is not None)
        return (*own, *(each for each in added if all(x.role != each.role for x in own)))

    def _type_of(self, field: str) -> str:
        return self._types.get(field.partition("[")[0], "number")

    @cached_property
    def _types(self) -> dict[str, str]:
        return {each.name: each.type for each in self.inputs} | {"id": "id", TIME.name: TIME.type}

    @cached_property
    def _by_role(self) -> dict[str, Input]:
        return {each.role: each for each in reversed(self.inputs)}

    def _takes(self, role: str, kind: str) -> bool:
        return role in self._by_role and self._by_role[role].type == kind

    @property
    def has_classes(self) -> bool:
        """Whether labels are any number of classes, rather than a positive and a negative."""
        return self._takes("label", "class")

    @cached_property
    def kinds(self) -> list[type]:
        """The classes that `from_bytes` needs for this job's states, which may be a user's."""
        if self.template is None:
            return [self._kind[0]]
        return [type(layer) for layer in nested_templates(self.template)]

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments, as the template has them or a new state would by default."""
        if self.template is not None:
            return self.template.leaf().settings
        return constructor_defaults(self._kind[0])

    @cached_property
    def _applies_softmax(self) -> bool:
        """Logits for classes become probabilities here, unless the accumulator takes logits."""
        is_for_classes = self.has_classes and self._takes("score", "row")
        return is_for_classes and self.score_type == "logit" and "score_type" not in self._arguments

    @cached_property
    def scores(self) -> tuple[str, ...]:
        """The score columns that were named."""
        return _as_tuple(self.score)

    @cached_property
    def slice_columns(self) -> tuple[str, ...]:
        """`by`, or else the names that a sliced template gives its keys."""
        return _as_tuple(self.by) or (() if self.template is None else self.template.slice_fields)

    @cached_property
    def positive(self) -> Any:
        """The positive label, as it is in cleaned columns."""
        if self.pos_label is None or self.template is not None:
            return self._arguments.get("pos_label")
        label = self.pos_label
        return values.parse_label(label) if isinstance(label, str) else label

    @cached_property
    def known_classes(self) -> list[Hashable]:
        """The classes, where the job fixes them, in the order of any score columns."""
        if self.classes and self.template is None:
            return [class_names.parse_class(c) if isinstance(c, str) else c for c in self.classes]
        declared = self._arguments.get("labels")
        if declared and declared is not inspect.Parameter.empty:
            return list(declared)
        return class_names.classes_of(self.scores) if self._has_class_columns else []

    @property
    def _has_class_columns(self) -> bool:
        return len(self.scores) > 1 and self._takes("score", "row")

    def parse_label(self, label: Hashable) -> Hashable:
        """A label from an option, as it is in cleaned columns."""
        if not isinstance(label, str) or self._keeps_text:
            return label
        return (class_names.parse_class if self.has_classes else values.parse_label)(label)

    # Fitting the job to its data

    def for_header(self, header: Sequence[str]) -> Job:
        """This job, with comma lists and patterns such as "p*" in `score` and `by` expanded.

        It must come before `new_state`, as the number of scores decides the kind of state.
        """
        label = self.label
        if self._takes("label", "row"):
            label = names.expanded(header, _as_tuple(label), "label") or None
        by = names.expanded(header, _as_tuple(self.by), "by")
        taken = [*filter(None, (self.prediction, self.weight, self.time, self.id)), *by]
        scores = names.expanded(header, self.scores, "score", [*taken, *_as_tuple(label)])
        # States from other files must agree on the keys' names, however they were typed.
        by = tuple(_by_name(header, names.find_column(header, x, "by")) for x in by)
        job = replace(self, label=label, score=scores or None, by=by)
        if job._has_class_columns and not self.classes and not set(scores) <= set(header):
            found, field = job.find_columns(header), job._by_role["score"].name
            titles = tuple(header[found[f"{field}[{i}]"]] for i in range(len(scores)))
            if all(titles) and len(set(titles)) == len(titles):
                return replace(job, score=titles)
            if self.template is None and "labels" in job._arguments:
                return replace(job, classes=tuple(range(len(scores))))
        return job

    def for_feed(self, feed: str, join: JoinSpec | None) -> Job:
        """The job that reads a join's "predictions" or its "labels". With no join, this one."""
        if join is None:
            return self
        if feed == "predictions":
            return replace(self, feed="predictions", id=join.id or self.id)
        return replace(
            self,
            feed="positives" if join.positives_only else "labels",
            id=join.label_id or join.id or self.id,
            time=join.label_time or self.time,
        )

    def check_joinable(self) -> None:
        """Refuse a job whose events do not each have one label."""
        for name in ("trials", "unlabelled"):
            if getattr(self, name):
                raise StreamMetricsError(
                    "A join gives each prediction one label, so it does not go with "
                    + marked(name)
                    + "."
                )
        if not (self.has_classes or self._takes("label", "binary")):
            raise StreamMetricsError(
                f"A join gives each prediction one class, which {self._kind[1]} does not take as "
                "its label. Put the labels in the same rows as the predictions."
            )

    # Making states

    def new_state(self) -> Any:
        """An empty state. Unless it is a template's, it skips and counts incomplete rows."""
        with _in_job_terms():
            return self._wrap(self.new_accumulator())

    def new_accumulator(self) -> Any:
        """`new_state`, without the slices and windows that the job adds."""
        arguments = self._given_arguments()
        self._check_columns()
        if self.template is not None:
            return self.template.empty()
        kind, description = self._kind
        if "labels" in self._arguments and self.known_classes:
            arguments["labels"] = self.known_classes
        if self.classes and self._has_class_columns and len(self.scores) != len(self.classes):
            raise StreamMetricsError(
                marked("classes") + f" names {len(self.classes)} classes, but "
                + marked("score") + f" has {len(self.scores)} columns."
            )  # fmt: skip
        if "missing" in self._arguments:
            arguments["missing"] = "skip"
        for name, default in self._arguments.items():
            if default is inspect.Parameter.empty and name not in arguments:
                raise StreamMetricsError(
                    f"{description} needs " + marked(name) + ". Set it, or give it a default."
                )
        return kind(**arguments)

    def _given_arguments(self) -> dict[str, Any]:
        """Only those that were set, so that a subclass's own defaults hold."""
        arguments = {}
        for name, value in given(self).items():
            if name not in ARGUMENTS or (name == "score_type" and self._applies_softmax):
                continue
            if ARGUMENTS[name] not in self._arguments:
                raise self._misfit_error(name)
            if self.template is not None and value != self._arguments[ARGUMENTS[name]]:
                raise StreamMetricsError(
                    marked(name) + " would be ignored. Set it on the template."
                )
            arguments[ARGUMENTS[name]] = self.positive if name == "pos_label" else value
        return arguments

    def _check_columns(self) -> None:
        """Refuse a column that the accumulator has no input for."""
        kind, description = self._kind
        if self.unlabelled and any(x.role == "label" and not x.optional for x in self.inputs):
            raise self._misfit_error("unlabelled")
        takes_counts = kind.check_counts is not Accumulator.check_counts and not self.unlabelled
        if self.trials is not None and not takes_counts:
            raise self._misfit_error("trials")
        for role in _COLUMN_SETTINGS:
            count = len(self._wanted(role))
            if count and role not in self._by_role:
                raise self._misfit_error(role)
            if count > 1 and not self._takes(role, "row"):
                raise StreamMetricsError(marked(role) + f" takes one column, with {description}.")
        if "versus" in self._by_role and not self._wanted("versus"):
            raise StreamMetricsError(
                f"{description} compares two models. Give " + marked("score") + " two columns."
            )

    def _misfit_error(self, setting: str) -> StreamMetricsError:
        return StreamMetricsError(marked(setting) + f" does not go with {self._kind[1]}.")

    def _wrap(self, state: Any) -> Any:
        roles = {each.role for each in state.inputs}
        if self.by and "by" not in roles:
            state = sm.Sliced(state, self.max_slices, by=self.slice_columns)
        if self.window is not None:
            return sm.Windowed(state, self.window, self.step, self.lateness, self.retention)
        unused = ["step", "lateness", "retention"]
        if self.feed is None and self.id is None and "time" not in roles:
            unused.append("time")
        for name in unused:
            if getattr(self, name) is not None:
                raise StreamMetricsError(
                    marked(name) + " needs " + marked("window") + ", a length such as 1h or 7d."
                )
        return state

    def new_join(self, timeout: Any, on_timeout: str, **settings: Any) -> Any:
        """A `LabelJoin` into `new_state`, which jobs that have a `feed` update."""
        return sm.LabelJoin(self.new_state(), timeout, on_timeout, **settings)

    # From columns to a state

    def update(self, state: Any, batch: pa.RecordBatch | pa.Table) -> None:
        """Count a batch. An `InputError` gives the position in it, and leaves `state` as it was.

        This is `find_columns`, `clean` and `count`, which a caller may also run apart, so as to
        read no other columns and to clean on other threads.
        """
        found = self.find_columns(batch.schema.names)
        self.count(state, self.clean({field: batch.column(i) for field, i in found.items()}))

    def roles(self) -> dict[str, Role]:
        """The columns to read, by the argument that each feeds: `key[1]` is part of `key`."""
        is_labels = self.feed in ("labels", "positives")
        roles: dict[str, Role] = {}
        if self.feed is not None:
            roles["id"] = Role("label_id" if is_labels else "id", self.id, names.ID_NAMES, "key")
        for each in self.inputs:
            if each.role == "label" and self.trials is not None:
                wanted = next(iter(self._wanted("label")), None)
                roles["positives"] = Role("label", wanted, names.POSITIVES_NAMES)
                roles["trials"] = Role("trials", self.trials)
            elif each.role == "label":
                if not self.unlabelled and self.feed in (None, "labels"):
                    roles |= self._roles_of(each)
            elif each.role in _COLUMN_SETTINGS and not is_labels:
                is_read = self._wanted(each.role) or not each.optional
                roles |= self._roles_of(each) if is_read else {}
        if self.weight is not None and not is_labels:
            roles[WEIGHT] = Role("weight", self.weight)
        if "by" in self._by_role and not is_labels:
            roles |= self._roles_of(self._by_role["by"])
        if self.timed and (self.time or self.feed or "time" in self._by_role):
            setting = "label_time" if is_labels else "time"
            roles[TIME.name] = Role(setting, self.time, names.TIME_NAMES, TIME.type)
        return roles

    def _wanted(self, role: str) -> tuple[str, ...]:
        """The columns that were named for a role. A second score may stand for `versus`."""
        if role in ("score", "versus") and "versus" in self._by_role and self.versus is None:
            return self.scores[:1] if role == "score" else self.scores[1:]
        return self.slice_columns if role == "by" else _as_tuple(getattr(self, role))

    def _roles_of(self, each: Input) -> dict[str, Role]:
        setting = "score" if each.role == "versus" else each.role
        wanted = self._wanted(each.role)
        if len(wanted) > 1:
            return {
                f"{each.name}[{i}]": Role(setting, name, (), each.type)
                for i, name in enumerate(wanted)
            }
        score_type = given(self).get("score_type") or self._arguments.get("score_type")
        obvious = {
            "label": names.LABEL_NAMES,
            "score": names.SCORE_NAMES.get(str(score_type), names.SCORE_NAMES[self.score_type]),
            "prediction": names.DECISION_NAMES,
        }.get(each.role, ())
        return {each.name: Role(setting, next(iter(wanted), None), obvious, each.type)}

    @cached_property
    def expected_names(self) -> frozenset[str]:
        """The `normalize_name` names by which a header can be told from a title above it."""
        expected: set[str] = set()
        for role in self.roles().values():
            if role.wanted is None:
                expected.update(*role.obvious)
            else:
                expected.update({role.wanted, *role.wanted.split(",")})
        return frozenset(
            names.normalize_name(name) for name in expected if not name.strip().isdecimal()
        )

    def find_columns(self, header: Sequence[str]) -> dict[str, int]:
        """The index in `header` of each of `roles`."""
        found: dict[str, int] = {}
        taken_by: dict[int, Setting] = {}
        for field, role in self.roles().items():
            setting = marked(role.setting)
            index = found[field] = names.find_column(
                header, role.wanted, role.setting, role.obvious
            )
            if role.setting in ("by", "group"):  # any column can also be a key
                continue
            if index in taken_by:
                title, other = names.column_title(header, index), taken_by[index]
                both = (
                    setting + " twice" if other == setting else "both " + other + " and " + setting
                )
                raise names.ColumnError(f"{title!r} cannot be " + both + ".")
            taken_by[index] = setting
        return found

    def clean(self, columns: Columns) -> Cleaned:
        """The columns of `roles`, as the state's keyword arguments. Safe on any thread."""
        arrays = {field: _one_array(column) for field, column in columns.items()}
        time = arrays.pop("time", None)
        cleaned = self._clean_labels(self._pop(arrays, "binary"), self._pop(arrays, "class"))
        for field, column in self._pop(arrays, "key").items():
            cleaned[field] = column if self._is_typed else keys.keys(column, field)
        if "id" in arrays:
            cleaned["id"] = keys.ids(arrays.pop("id"))
        for field, column in list(arrays.items()):  # a cell may hold a whole row of scores
            if pa.types.is_nested(column.type) and self._type_of(field) == "row":
                cleaned[field] = arrays.pop(field)
        cleaned |= values.number_columns(arrays, self.decimal)
        if WEIGHT in cleaned:
            cleaned[WEIGHT] = self._clean_weights(cleaned)
        if time is not None:
            cleaned["time"] = dates.parse_times(time, self.time_format).view("M8[us]")
        return self._gather(cleaned)

    def _pop(self, columns: dict[str, pa.Array], kind: str) -> dict[str, pa.Array]:
        return {
            field: columns.pop(field) for field in list(columns) if self._type_of(field) == kind
        }

    @property
    def _is_typed(self) -> bool:
        return self.template is not None and self.keeps_types

    @cached_property
    def _keeps_text(self) -> bool:
        """Whether a label that is text stays so, because the accumulator's own are text."""
        if not self.has_classes:
            label = self.positive
            return isinstance(label, str) and (self._is_typed or values.parse_label(label) != label)
        classes = self.known_classes
        return self._is_typed and (not classes or any(isinstance(each, str) for each in classes))

    def _clean_labels(self, binary: dict[str, pa.Array], classes: dict[str, pa.Array]) -> Cleaned:
        def stays(column: pa.Array) -> bool:
            return self._keeps_text or (self._is_typed and not values.is_text(column.type))

        cleaned = {
            field: column if stays(column) else values.labels(column, self.positive, field)
            for field, column in binary.items()
        }
        if all(map(stays, classes.values())):
            return cleaned | classes
        return cleaned | class_names.class_columns(classes, self.known_classes, self._aliases)

    @cached_property
    def _aliases(self) -> dict[Hashable, Hashable]:
        """Other spellings of the classes that are named after the score columns."""
        is_named = self._has_class_columns and not self.classes
        if is_named and self.known_classes == class_names.classes_of(self.scores):
            return class_names.aliases(self.scores, self.known_classes)
        return {}

    def _clean_weights(self, cleaned: Cleaned) -> Any:
        """A row that is skipped for lack of a label or a score may lack its weight too."""
        weights = cleaned[WEIGHT]
        if len(rows := np.flatnonzero(np.isnan(weights))):
            weights = weights.copy()
            for field, column in cleaned.items():
                is_nested = isinstance(column, pa.Array) and pa.types.is_nested(column.type)
                if field != WEIGHT and self._type_of(field) not in ("key", "id") and not is_nested:
                    codes, _ = factorize(as_column(column, field)[rows], field)
                    weights[rows[codes < 0]] = 0.0
        return weights

    def _gather(self, cleaned: Cleaned) -> Cleaned:
        """Put the parts of each argument together: a key as a tuple, and a row as a matrix."""
        for each in self.inputs:
            parts = [cleaned.pop(x) for x in list(cleaned) if x.startswith(f"{each.name}[")]
            if parts:
                cleaned[each.name] = tuple(parts) if each.type == "key" else np.column_stack(parts)
            if parts and each.role == "score" and self.has_classes:
                if self._applies_softmax:
                    cleaned[each.name] = class_names.softmax(cleaned[each.name])
                if self._column_order:
                    cleaned[each.name] = cleaned[each.name].take(self._column_order, axis=1)
        return cleaned

    @cached_property
    def _column_order(self) -> list[int] | None:
        """Where score columns are named after the classes, their names count, not their order."""
        spellings: list[list[Hashable]] = [[*self.scores], class_names.classes_of(self.scores)]
        for named in spellings:
            if named != self.known_classes and set(named) == set(self.known_classes):
                return [named.index(label) for label in self.known_classes]
        return None

    def count(self, state: Any, cleaned: Mapping[str, Any]) -> None:
        """Add what `clean` gave to `state`, which is a `LabelJoin` if the job has a `feed`."""
        with _in_job_terms():
            self._count(state, dict(cleaned))

    def _count(self, state: Any, arguments: Cleaned) -> None:
        if self.feed is None:
            (state.update_many if self.trials is None else state.update_counts)(**arguments)
            return
        ids, label = arguments.pop("id"), self._by_role["label"].name
        arguments.setdefault("time", np.zeros(len(ids), "M8[us]"))
        if self.feed == "predictions":
            leading = next(each.name for each in self.inputs if each.name != label)
            state.add_predictions(ids, arguments.pop(leading), **arguments)
        else:  # a feed of "positives", such as clicks, has no label column
            positive = 1 if self.positive is None else self.positive
            labels = arguments[label] if self.feed == "labels" else np.full(len(ids), positive)
            state.add_labels(ids, labels, time=arguments["time"])


@contextmanager
def _in_job_terms() -> Iterator[None]:
    """A state's errors name its own arguments, such as `size` for a job's `window`."""
    try:
        yield
    except InputError as error:
        error.setting = SETTING_OF_ARGUMENT.get(error.setting, error.setting)
        raise
    except StreamMetricsError as error:
        error.args = (in_job_terms(error.message),)
        raise


def _as_tuple(columns: str | Sequence[str] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(columns or ())


def _by_name(header: Sequence[str], index: int) -> str:
    name = header[index]
    return name if name.strip() and header.count(name) == 1 else str(index + 1)


def _one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
