"""What to measure, and the one path from a batch of columns to a state."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

import streammetrics as sm
from streammetrics.core.columns import as_column, factorize
from streammetrics.core.errors import StreamMetricsError
from streammetrics.io.columns import classes as class_names
from streammetrics.io.columns import keys, names, values
from streammetrics.io.job.states import kind_of, layers_of, new_state, settings_of

Columns = Mapping[str, pa.Array | pa.ChunkedArray]
Cleaned = dict[str, Any]

_UNSCORED = ("ConfusionMatrix", "BinaryDecisions")


@dataclass(frozen=True)
class Role:
    """A part that a column plays."""

    setting: str  # the attribute of `Job` that chooses the column
    wanted: str | None
    obvious: names.ObviousNames = ()


@dataclass(frozen=True, kw_only=True)
class Job:
    """Which columns to read, and which state they feed. It holds no events, and pickles.

    A column is a name, in any case and spacing, or a position from 1. `label`, `score`, `time` and
    `id` may be left out where their names are obvious. The columns decide the accumulator:

    - one `score`: `BinaryMetrics`. With `trials`, a row stands for that many events, and `label`
      holds the positives among them. With `prediction`, the decisions are those that were logged.
    - `prediction` alone: `ConfusionMatrix`, or with `pos_label`, `BinaryDecisions`.
    - several scores: `MulticlassMetrics`, of the `classes` given or else of the columns' names.
    - `score` and `versus`: a `Comparison` of the two. `unlabelled`: a `ScoreHistogram`.

    `by` and `window` put that in a `Sliced` and a `Windowed`, whose settings these also are.
    `decimal` and `time_format` say how text is written, where it does not show that itself.

    A `template` is a ready-made state to use instead. Labels and keys then keep their own types;
    otherwise they are read as in a file, and keys are text.

    >>> job = Job(by="site")
    >>> state = job.new_state()
    >>> rows = {"Click": ["no", "YES", "no"], "pCTR": ["0,1", "0,8", "NA"], "Site": [7, 7, 8]}
    >>> job.update(state, pa.table(rows))
    >>> state.count, state.skipped, state["7"].roc_auc()
    (2, 1, 1.0)
    """

    label: str | Sequence[str] | None = None  # several only for a multilabel template
    score: str | Sequence[str] | None = None
    prediction: str | None = None
    versus: str | None = None
    weight: str | None = None
    trials: str | None = None
    group: str | None = None  # for a `GroupedAUC` template
    by: str | Sequence[str] | None = None
    time: str | None = None
    id: str | None = None
    unlabelled: bool = False
    feed: Literal["predictions", "labels", "positives"] | None = None  # one side of a `LabelJoin`
    timed: bool = True  # False for a feed that has no time column

    decimal: str | None = None
    time_format: str | None = None

    template: Any = None
    classes: Sequence[Hashable] | None = None
    pos_label: values.Label | None = None
    threshold: float | None = None
    score_type: str = "probability"
    max_bins: int = 16384
    negative_sampling_rate: float = 1.0
    one_vs_one: bool = False
    max_slices: int = 10_000
    window: Any = None
    step: Any = None
    lateness: Any = None
    retention: Any = None

    def __post_init__(self) -> None:
        if self.weight is not None and self.trials is not None:
            raise StreamMetricsError("Rows can have a weight or a number of trials, but not both.")
        if self.decimal not in (None, ".", ","):
            raise StreamMetricsError(f"`decimal` is {self.decimal!r}. Use '.' or ','.")
        if self.score_type not in names.SCORE_NAMES:
            kinds = ", ".join(names.SCORE_NAMES)
            raise StreamMetricsError(f"`score_type` is {self.score_type!r}. Use one of {kinds}.")
        if self.time_format is not None and "%" not in self.time_format:
            from streammetrics.io.columns.dates import NAMED_FORMATS

            if self.time_format not in NAMED_FORMATS:
                raise StreamMetricsError(
                    f"`time_format` is {self.time_format!r}. Use {', '.join(NAMED_FORMATS)}, "
                    "or a pattern such as '%d/%m/%Y %H:%M'."
                )

    @cached_property
    def scores(self) -> tuple[str, ...]:
        """The score columns that were named."""
        return _several(self.score)

    @cached_property
    def slice_columns(self) -> tuple[str, ...]:
        """`by`, or else the names that a sliced template gives its keys."""
        return _several(self.by or settings_of(self.template).get("by"))

    @cached_property
    def kind(self) -> str:
        """The name of the accumulator's class, inside any slices and windows."""
        return kind_of(self)

    @property
    def has_classes(self) -> bool:
        """Whether labels are any number of classes, rather than a positive and a negative."""
        return self.kind in ("ConfusionMatrix", "MulticlassMetrics")

    @cached_property
    def positive(self) -> values.Label | None:
        """`pos_label`, as cleaned columns spell it."""
        label = self.pos_label
        return values.parse_label(label) if isinstance(label, str) else label

    @cached_property
    def known_classes(self) -> list[Hashable]:
        """The classes, where the job fixes them, in the order of any score columns."""
        if declared := settings_of(self.template).get("labels"):
            return list(declared)
        if self.classes:
            return [class_names.parse_class(c) if isinstance(c, str) else c for c in self.classes]
        return class_names.classes_of(self.scores) if len(self.scores) > 1 else []

    def for_header(self, header: Sequence[str], option_prefix: str = "") -> Job:
        """This job, with comma lists and patterns such as "p*" in `score` and `by` spelt out.

        It must come before `new_state`, as the number of scores decides the kind of state.
        """
        others = (self.prediction, self.weight, self.time, self.id, *_several(self.label))
        by = names.expanded(header, _several(self.by), option_prefix + "by")
        taken = [*filter(None, others), *by]
        scores = names.expanded(header, self.scores, option_prefix + "score", taken)
        job = replace(self, score=scores or None, by=by or None)
        if by:  # states from other files must agree on these names, however they were typed
            places = (names.find_column(header, name, option_prefix + "by") for name in by)
            job = replace(job, by=tuple(_by_name(header, place) for place in places))
        if len(scores) > 1 and not self.classes and not set(scores) <= set(header):
            found = job.find_columns(header, option_prefix)
            titles = tuple(header[found[f"y_score[{i}]"]] for i in range(len(scores)))
            if all(titles) and len(set(titles)) == len(titles):
                return replace(job, score=titles)
            return replace(job, classes=tuple(range(len(scores))))
        return job

    def new_state(self) -> Any:
        """An empty state. Unless it is a template's, it skips and counts incomplete rows."""
        return new_state(self)

    def new_join(self, timeout: Any, on_timeout: str, **settings: Any) -> Any:
        """A `LabelJoin` into `new_state`, which jobs that have a `feed` update."""
        return sm.LabelJoin(self.new_state(), timeout, on_timeout, **settings)

    def update(self, state: Any, batch: pa.RecordBatch | pa.Table) -> None:
        """Count a batch. An `InputError` gives the position in it, and leaves `state` as it was.

        This is `find_columns`, `clean` and `count`, which a caller may also run apart, so as to
        read no other columns and to clean on other threads.
        """
        found = self.find_columns(batch.schema.names)
        self.count(state, self.clean({field: batch.column(i) for field, i in found.items()}))

    def roles(self) -> dict[str, Role]:
        """The columns to read, by the argument that each feeds: `key[1]` is part of `key`."""
        roles: dict[str, Role] = {}
        side = "label-" if self.feed in ("labels", "positives") else ""
        if self.feed is not None:
            roles["id"] = Role(side + "id", self.id, names.ID_NAMES)
        if self.trials is not None:
            roles |= _roles("positives", "label", _several(self.label), names.POSITIVES_NAMES)
            roles["trials"] = Role("trials", self.trials)
        elif not self.unlabelled and self.feed in (None, "labels"):
            roles |= _roles("y_true", "label", _several(self.label), names.LABEL_NAMES)
        if self.feed in (None, "predictions"):
            roles |= self._prediction_roles()
        takes_time = {"Windowed", "Decayed"}.intersection(layers_of(self.template))
        if self.timed and (self.time or self.window is not None or self.feed or takes_time):
            roles["time"] = Role(side + "time", self.time, names.TIME_NAMES)
        return roles

    def _prediction_roles(self) -> dict[str, Role]:
        obvious = names.SCORE_NAMES[settings_of(self.template).get("score_type", self.score_type)]
        roles = {}
        if self.kind == "Comparison":
            a, b = (*(self.scores or [None]), self.versus)[:2]
            roles = {"score_a": Role("score", a, obvious), "score_b": Role("score", b)}
        elif self.kind not in _UNSCORED:
            roles = _roles("y_score", "score", self.scores, obvious)
        if self.prediction is not None or self.kind in (*_UNSCORED, "LoggedDecisions"):
            roles["y_pred"] = Role("prediction", self.prediction, names.DECISION_NAMES)
        if self.weight is not None:
            roles["sample_weight"] = Role("weight", self.weight)
        if self.kind == "GroupedAUC":
            roles["group"] = Role("group", self.group)
        if self.slice_columns or "Sliced" in layers_of(self.template):
            roles |= _roles("key", "by", self.slice_columns)
        return roles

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

    def find_columns(self, header: Sequence[str], option_prefix: str = "") -> dict[str, int]:
        """The index in `header` of each of `roles`. Errors put `option_prefix` before a setting."""
        found: dict[str, int] = {}
        taken_by: dict[int, str] = {}
        for field, role in self.roles().items():
            option = option_prefix + role.setting
            index = found[field] = names.find_column(header, role.wanted, option, role.obvious)
            if role.setting in ("by", "group"):  # any column can also be a key
                continue
            if index in taken_by:
                title, other = names.column_title(header, index), taken_by[index]
                both = f"{option} twice" if other == option else f"both {other} and {option}"
                raise names.ColumnError(f"{title!r} cannot be {both}.")
            taken_by[index] = option
        return found

    def clean(self, columns: Columns) -> Cleaned:
        """The columns of `roles`, as the state's keyword arguments. Safe on any thread.

        Dates that could have the day or the month first are refused, unless a row tells which.
        """
        found = self.readings(columns)
        if "epoch" in found:  # only a whole file can show that numbers are Excel's dates
            return found["epoch"]
        if len(found) > 1:
            from streammetrics.io.columns.dates import ambiguity

            raise ambiguity(columns["time"], {name: c["time"] for name, c in found.items()})
        return found.popitem()[1]

    def readings(self, columns: Columns) -> dict[str | None, Cleaned]:
        """What `clean` gives with each `time_format` that fits; under None if it is no matter."""
        arrays = {field: _one_array(column) for field, column in columns.items()}
        time = arrays.pop("time", None)
        cleaned = self._clean_labels(_taken(arrays, "y_true", "y_pred"))
        for field, column in _taken(arrays, "key", "group").items():
            cleaned[field] = column if self.template is not None else keys.keys(column, field)
        if "id" in arrays:
            cleaned["id"] = keys.ids(arrays.pop("id"))
        if self.template is not None:  # it may take a row of scores from each cell
            cleaned |= {f: arrays.pop(f) for f in [*arrays] if pa.types.is_nested(arrays[f].type)}
        cleaned |= values.number_columns(arrays, self.decimal)
        if "sample_weight" in cleaned and self.template is None:
            cleaned["sample_weight"] = _weights(cleaned)
        cleaned = self._gathered(cleaned)
        if time is None:
            return {None: cleaned}
        from streammetrics.io.columns import dates

        found = dates.readings(time, self.time_format)
        return {name: cleaned | {"time": times.view("M8[us]")} for name, times in found.items()}

    def _clean_labels(self, columns: dict[str, pa.Array]) -> Cleaned:
        if self.template is not None:
            return dict(columns)
        if self.has_classes:
            return class_names.class_columns(columns, self.known_classes, self._aliases)
        return {field: values.labels(c, self.positive, field) for field, c in columns.items()}

    @cached_property
    def _aliases(self) -> dict[Hashable, Hashable]:
        is_named = len(self.scores) > 1 and not self.classes
        return class_names.aliases(self.scores, self.known_classes) if is_named else {}

    def _gathered(self, cleaned: Cleaned) -> Cleaned:
        """The parts of each argument together: a key as a tuple, and the others as a matrix."""
        for field in ("y_true", "y_score", "key"):
            if field not in cleaned and (parts := list(_taken(cleaned, field).values())):
                cleaned[field] = tuple(parts) if field == "key" else np.column_stack(parts)
        if self.has_classes and len(self.scores) > 1 and "y_score" in cleaned:
            if self.score_type == "logit":
                cleaned["y_score"] = class_names.softmax(cleaned["y_score"])
            if self._column_order:
                cleaned["y_score"] = cleaned["y_score"].take(self._column_order, axis=1)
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
        arguments = dict(cleaned)
        if self.feed is None:
            (state.update_many if self.trials is None else state.update_counts)(**arguments)
            return
        ids = arguments.pop("id")
        arguments.setdefault("time", np.zeros(len(ids), "M8[us]"))
        if self.feed == "predictions":
            leading = next(f for f in ("y_score", "score_a", "y_pred") if f in arguments)
            state.add_predictions(ids, arguments.pop(leading), **arguments)
        else:  # a feed of "positives", such as clicks, has no label column
            positive = 1 if self.positive is None else self.positive
            labels = arguments["y_true"] if self.feed == "labels" else np.full(len(ids), positive)
            state.add_labels(ids, labels, time=arguments["time"])


def _several(columns: str | Sequence[str] | None) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(columns or ())


def _by_name(header: Sequence[str], index: int) -> str:
    name = header[index]
    return name if name.strip() and header.count(name) == 1 else str(index + 1)


def _roles(
    field: str, setting: str, wanted: Sequence[str], obvious: names.ObviousNames = ()
) -> dict[str, Role]:
    if len(wanted) > 1:
        return {f"{field}[{i}]": Role(setting, name) for i, name in enumerate(wanted)}
    return {field: Role(setting, wanted[0] if wanted else None, obvious)}


def _weights(cleaned: Cleaned) -> Any:
    """A row that is skipped for lack of a label or a score may lack its weight too."""
    weights = cleaned["sample_weight"]
    if len(rows := np.flatnonzero(np.isnan(weights))):
        weights = weights.copy()
        for field in (field for field in cleaned if field.startswith(("y_", "score_"))):
            codes, _ = factorize(as_column(cleaned[field], field)[rows], field)
            weights[rows[codes < 0]] = 0.0
    return weights


def _taken(columns: dict[str, Any], *fields: str) -> dict[str, Any]:
    """Remove and return these arguments, or their parts."""
    return {name: columns.pop(name) for name in list(columns) if name.split("[")[0] in fields}


def _one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
