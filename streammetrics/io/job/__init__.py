"""What to measure, and the one path from a batch of columns to a state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

import streammetrics as sm
from streammetrics.core.errors import InputError, StreamMetricsError
from streammetrics.core.names import normalize_name
from streammetrics.io.columns import names
from streammetrics.io.columns.arrays import mask
from streammetrics.io.columns.names import marked
from streammetrics.io.columns.nested import Parts, check_reached
from streammetrics.io.job import building, evidence
from streammetrics.io.job.cleaning import Cleaned, Columns, clean, one_array
from streammetrics.io.job.conditions import rows_meeting
from streammetrics.io.job.plan import Plan, as_tuple
from streammetrics.io.job.roles import Role, find_columns, roles_of
from streammetrics.io.spec import (
    SETTING_OF_ARGUMENT,
    JoinSpec,
    given,
    in_job_terms,
)

__all__ = ["VERSION_TIMES_ADVICE", "Cleaned", "Job", "Role"]

VERSION_WINDOW = "1h"  # within which versions count as concurrent, if no window is given
VERSION_TIMES_ADVICE = (
    "Versions are compared within windows, so each row needs a time. To compare them on all "
    "their events, give " + marked("window") + " none."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Job(Plan):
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
    `version` is one more slice field. If events have times, it brings windows of an hour,
    unless `window` is "none".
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

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in given(self).items() if name != "header")
        return f"Job({', '.join(settings)})"

    # Fitting the job to its data

    def for_header(self, header: Sequence[str]) -> Job:
        """This job, with comma lists and patterns such as "p*" in `score` and `by` expanded.

        It must come before `new_state`, as the number of scores decides the kind of state.
        """
        label, version = self.label, self.version
        if version is not None:
            version = names.unique_name(header, names.find_column(header, version, "version"))
        if self.takes("label", "row"):
            label = names.expanded(header, as_tuple(label), "label") or None
        by = names.expanded(header, as_tuple(self.by), "by")
        taken = [*filter(None, (self.prediction, self.weight, self.time, self.id)), *by]
        scores = names.expanded(header, self.scores, "score", [*taken, *as_tuple(label)])
        # States from other files must agree on the keys' names, however they were typed.
        by = tuple(names.unique_name(header, names.find_column(header, x, "by")) for x in by)
        by = by if version is None else tuple(dict.fromkeys(by))
        job = replace(
            self, label=label, score=scores or None, by=by, version=version, header=tuple(header)
        )
        has_time = self.time is not None or names.has_column(header, None, names.TIME_NAMES)
        if version and has_time and "time" not in self.by_role and self.window is None:
            job = replace(job, window=VERSION_WINDOW)
        if job.has_class_columns and not self.classes and not set(scores) <= set(header):
            found, field = job.find_columns(header), job.by_role["score"].name
            titles = tuple(header[found[f"{field}[{i}]"]] for i in range(len(scores)))
            if all(titles) and len(set(titles)) == len(titles):
                return replace(job, score=titles)
            if self.template is None and "labels" in job.arguments:
                return replace(job, classes=tuple(range(len(scores))))
        return job

    @property
    def has_version_windows(self) -> bool:
        """Whether it may read times for no other reason than to compare versions."""
        is_named = self.time is not None or self.feed is not None
        return bool(self.version) and self.window == VERSION_WINDOW and not is_named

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
            where=None,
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
        if not (self.has_classes or self.takes("label", "binary")):
            raise StreamMetricsError(
                f"A join gives each prediction one class, which {self.kind[1]} does not take as "
                "its label. Put the labels in the same rows as the predictions."
            )

    # Making states

    def new_state(self) -> Any:
        """An empty state. Unless it is a template's, it skips and counts incomplete rows."""
        with _in_job_terms():
            return building.wrap(self, self.new_accumulator())

    def new_accumulator(self) -> Any:
        """`new_state`, without the slices and windows that the job adds."""
        return building.new_accumulator(self)

    def new_join(self, timeout: Any, on_timeout: str, **settings: Any) -> Any:
        """A `LabelJoin` into `new_state`, which jobs that have a `feed` update."""
        return sm.LabelJoin(self.new_state(), timeout, on_timeout, **settings)

    # From columns to a state

    def update(self, state: Any, batch: pa.RecordBatch | pa.Table) -> None:
        """Count a batch. An `InputError` gives the position in it, and leaves `state` as it was.

        This is `find_columns`, `select`, `clean` and `count`, which a caller may also run apart, to
        read no other columns and to clean on other threads. A dotted name must lead to a value in
        some row of a state's first batch.
        """
        has_value: dict[str, bool] = {}
        parts = Parts(batch.schema.names, [role.wanted for role in self.roles().values()])
        found = self.find_columns(parts.names)
        columns = {field: parts.read(i, batch, has_value) for field, i in found.items()}
        if has_value and not self._has_counted(state):
            check_reached(has_value)
        if not self.conditions:
            return self.count(state, self.clean(columns))
        is_kept = self.select(columns)
        kept = {field: column.filter(mask(is_kept)) for field, column in columns.items()}
        try:
            self.count(state, self.clean(kept))
        except InputError as error:
            rows = np.flatnonzero(is_kept)
            raise error.at(None if error.position is None else int(rows[error.position])) from None

    def roles(self) -> dict[str, Role]:
        """The columns to read, by the argument that each feeds: `key[1]` is part of `key`."""
        return self._roles

    @cached_property
    def _roles(self) -> dict[str, Role]:
        return roles_of(self)

    @cached_property
    def expected_names(self) -> frozenset[str]:
        """The `normalize_name` names by which a header can be told from a title above it."""
        expected: set[str] = set()
        for role in self.roles().values():
            if role.wanted is None:
                expected.update(*role.obvious)
            else:
                expected.update({role.wanted, *role.wanted.split(",")})
        return frozenset(normalize_name(name) for name in expected if not name.strip().isdecimal())

    def find_columns(self, header: Sequence[str]) -> dict[str, int]:
        """The index in `header` of each of `roles`."""
        return find_columns(self, header)

    def select(self, columns: Columns) -> np.ndarray:
        """A mask of the rows that `where` keeps, for a job that has `conditions`."""
        return rows_meeting(self.conditions, {f: one_array(columns[f]) for f in self.conditions})

    def clean(self, columns: Columns) -> Cleaned:
        """The columns of `roles`, as the state's keyword arguments. Safe on any thread."""
        return clean(self, columns)

    def count(self, state: Any, cleaned: Mapping[str, Any]) -> None:
        """Add what `clean` gave to `state`, which is a `LabelJoin` if the job has a `feed`."""
        with _in_job_terms():
            try:
                self._count(state, dict(cleaned))
            except InputError as error:
                evidence.advise(self, error)
                raise

    def check_meaning(self, state: Any) -> list[str]:
        """Refuse a finished state whose events contradict how the job read its columns.

        Returns the lesser doubts, as notes.
        """
        doubts = list(evidence.find_doubts(self, state))
        for doubt in doubts:
            if doubt.stops:
                raise names.ColumnError(doubt.message)
        return [doubt.message for doubt in doubts]

    def _has_counted(self, state: Any) -> bool:
        if self.feed is None:
            return bool(state.count)
        return bool(state.counts["predictions" if self.feed == "predictions" else "labels"])

    def _count(self, state: Any, arguments: dict[str, Any]) -> None:
        if self.feed is None:
            (state.update_many if self.trials is None else state.update_counts)(**arguments)
            return
        ids, label = arguments.pop("id"), self.by_role["label"].name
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
