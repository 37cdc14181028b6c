"""Predictions in some files and their labels in others, joined by id or by row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import streammetrics as sm
from streammetrics.core.columns import as_column, factorize
from streammetrics.core.errors import InputError, StreamMetricsError
from streammetrics.io.columns import names
from streammetrics.io.columns.arrays import mask
from streammetrics.io.columns.names import marked
from streammetrics.io.evaluate import Evaluation, evaluate_files, named_files
from streammetrics.io.files.finding import STANDARD_INPUT, table_format
from streammetrics.io.files.reading import Progress, Reading, listed
from streammetrics.io.files.table import FileError, TableReader
from streammetrics.io.job import Cleaned, Job, Role
from streammetrics.io.job.conditions import parse_conditions
from streammetrics.io.label_columns import ColumnsById, LabelsInOrder, absent_columns
from streammetrics.io.selecting import Tally
from streammetrics.io.spec import NO_TIMEOUT, JoinSpec, ReadOptions, given, options_of
from streammetrics.streams.join_report import FOREVER
from streammetrics.streams.labels_first import LabelsFirstJoin
from streammetrics.streams.times import EARLIEST, as_datetime, instant

_FEEDS = ("predictions", "labels")
_END_OF_TIME = "9000-01-01"
MAX_DUPLICATE_SHARE, _MIN_DUPLICATES = 0.2, 10  # more than retries explain


class _FileJoin:
    """A join, and what the files have shown beyond it."""

    def __init__(self, join: LabelsFirstJoin, until: int | None) -> None:
        self.join, self._until, self.newest_label = join, until, EARLIEST
        self.incomplete: Counter[str] = Counter()

    def advance(self, close_windows: bool) -> None:
        """To where the labels end, once they are all in."""
        if self._until is not None or self.newest_label > EARLIEST:
            until = self.newest_label if self._until is None else self._until
            self.join.advance(as_datetime(until), close_windows=close_windows)


class _Predictions:
    """Fits a job to the predictions' files, and adds the columns that only the labels have."""

    def __init__(self, labels: JoinSpec, options: ReadOptions | None, tally: Tally) -> None:
        self._labels, self._options, self._tally = labels, options, tally
        self._borrowed: ColumnsById | None = None
        self.label_conditions: list[str] = []
        self.rows = self.files = 0  # of those opened so far

    def fit(self, job: Job, header: Sequence[str]) -> Job:
        labels = self._labels
        if job.id is None and not names.has_column(header, None, names.ID_NAMES):
            unmatched = names.UnmatchedColumnError("id", None, header, [])
            by_row = " To match the labels by row instead, give " + marked("same_order") + "."
            raise names.ColumnError(unmatched.message + by_row)
        if job.version is not None:  # no label file can say which version scored an event
            names.find_column(header, job.version, "version")
        if absent := [x for x in absent_columns(job, header) if x.setting in ("by", "where")]:
            self._borrow(job, absent, header)
        added = self._borrowed.added if self._borrowed else []
        job = job.for_header([*header, *added])
        is_timed = labels.has_timeout or job.time is not None or job.adds_windows
        return replace(job, timed=is_timed)

    def _borrow(self, job: Job, absent: list[Role], header: Sequence[str]) -> None:
        labels, paths, role = self._labels, self._labels.label_files or [], absent[0]
        lacking = names.UnmatchedColumnError(role.setting, role.wanted, header, []).message
        if labels.on_timeout != "unknown":
            raise names.ColumnError(
                lacking + " A label file's column will not do with " + marked("on_timeout")
                + " negative, since a prediction with no label has no value for it."
            )  # fmt: skip
        if any(path == STANDARD_INPUT or Path(path).is_fifo() for path in paths):
            raise names.ColumnError(lacking + " Labels in a pipe cannot be read twice for it.")
        try:
            reader = job.for_feed("labels", labels)
            self._borrowed = ColumnsById(reader, absent, paths, self._options)
        except StreamMetricsError as error:
            raise names.ColumnError(lacking + " As for the labels, " + error.message) from None
        for text in job.where or ():
            (condition,) = parse_conditions([text]).values()
            if names.has_column(self._borrowed.added, condition.column):
                self.label_conditions.append(text)

    def prepare(self, job: Job, table: TableReader) -> TableReader:
        self.rows, self.files = self.rows + table.rows, self.files + 1
        if self._borrowed:
            table = self._borrowed.add_to(table, job.roles()["id"].find(table.names))
        return self._tally.select(job, table)


def join_files(
    job: Job,
    paths: Sequence[str],
    labels: JoinSpec,
    options: ReadOptions | None = None,
    on_progress: Progress | None = None,
    new_state: Callable[[Job], Any] = Job.new_state,
    is_final: bool = False,
) -> Evaluation:
    """All the labels are read first and held, so any order of rows will do.

    The labels are complete up to `labels_until`, by default their newest. A state that `is_final`,
    as a saved one is, may leave out pending predictions only where `labels_until` is given.
    """
    if not (label_paths := labels.label_files):
        raise StreamMetricsError("A join of files needs " + marked("label_files") + ".")
    if unused := given(labels).keys() - options_of(JoinSpec).keys():
        raise StreamMetricsError(marked(min(unused)) + " is for a monitor's join, not for files.")
    if labels.same_order:
        _check_same_order(job, labels, [*paths, *label_paths])
        in_order = LabelsInOrder(label_paths, options)
        evaluation = evaluate_files(job, paths, options, on_progress, new_state, in_order)
        evaluation.source |= named_files("label file", label_paths)
        return evaluation
    job.check_joinable()
    until = None
    if labels.labels_until is not None:
        until = instant(labels.labels_until, marked("labels_until"))

    def new_join(job: Job) -> _FileJoin:
        join = LabelsFirstJoin(
            new_state(job),
            labels.timeout if labels.has_timeout else FOREVER,
            labels.on_timeout,
            negative_label=job.parse_label(labels.negative_label),
            max_pending=labels.max_pending,
        )
        return _FileJoin(join, until if labels.has_timeout else instant(_END_OF_TIME))

    def count(job: Job, joined: _FileJoin, cleaned: Cleaned) -> None:
        joined.join.expect(predictions.rows * len(paths) // max(predictions.files, 1))
        _count(job, joined, cleaned)

    tally = Tally()
    reading = Reading(new_join, count, options, on_progress)
    predictions = _Predictions(labels, options, tally)
    label_jobs: list[Job] = []

    def read_labels(job: Job) -> None:
        job = replace(job.for_feed("labels", labels), where=predictions.label_conditions)
        label_jobs.append(
            reading.read(job, label_paths, partial(_fit_labels, labels), tally.select)
        )

    job = job.for_feed("predictions", labels)
    job = reading.read(job, paths, predictions.fit, predictions.prepare, read_labels)
    joined, tally.rounded = reading.state(), reading.rounded
    join, notes = joined.join, reading.notes
    if not join.counts["predictions"]:
        tally.check_any_kept(job, paths, joined.incomplete["predictions"])
        raise FileError(f"{listed(paths)}: No row has an id, and a time if one is needed.")
    _check_duplicates(job, join.counts, paths)
    joined.advance(close_windows=True)
    if (pending := join.counts["pending"]) and until is None:
        if is_final:
            raise StreamMetricsError(
                f"A saved state would lose {pending:,} predictions whose wait ends after the "
                "newest label. Add later labels, or say with "
                + marked("labels_until")
                + " when these end."
            )
        notes.append(
            "If the labels are complete past their newest, say so with "
            + marked("labels_until")
            + "."
        )
    notes += [
        f"{count:,} {feed} lack an id, a time or a label, and were left out."
        for feed, count in joined.incomplete.items()
    ]

    def make_report() -> Any:
        report = join.report(provisional=labels.provisional)
        report.details["join"] |= {f"incomplete_{f}": joined.incomplete[f] for f in _FEEDS}
        if not labels.has_timeout:
            report.details["join"]["settings"]["timeout"] = report.details["join"]["clock"] = None
        if not (job.timed and label_jobs[0].timed):
            report.tables.pop("label_delays", None)
        return report

    source = named_files("file", paths) | named_files("label file", label_paths)
    columns = sorted(reading.columns.items(), key=lambda item: item[0].startswith("label"))
    source |= dict(columns) | tally.source(job)
    notes += [*tally.notes(job), *job.check_meaning(join.sink)]
    judged = join.provisional() if labels.provisional else None
    return Evaluation(join.sink, source, notes, reading.titles, make_report, tally.details, judged)


def _check_duplicates(job: Job, counts: dict[str, int], paths: Sequence[str]) -> None:
    """Only an id's first row counts. If many have more, whole models may be lost."""
    repeats, rows = counts["duplicate_predictions"], counts["predictions"]
    if job.version is None and repeats >= max(MAX_DUPLICATE_SHARE * rows, _MIN_DUPLICATES):
        raise StreamMetricsError(
            f"{listed(paths)}: {repeats:,} of {rows:,} predictions repeat an id, and would be left "
            "out. If several models scored each id, name the column that says which with "
            + marked("version")
            + ". Otherwise, check " + marked("id") + " or remove the repeats."
        )  # fmt: skip


def _check_same_order(job: Job, labels: JoinSpec, paths: Sequence[str]) -> None:
    """Every row has its label, so `on_timeout` changes nothing, and may stay."""
    if tables := [path for path in paths if table_format(path)]:
        raise FileError(f"{listed(tables)}: A table's rows have no order. Match them by id.")
    unused = given(labels).keys() - {"label_files", "same_order", "on_timeout"}
    if unused := unused | ({"unlabelled"} if job.unlabelled else set()):
        raise StreamMetricsError(
            marked(min(unused)) + " does not go with " + marked("same_order") + "."
        )


def _fit_labels(labels: JoinSpec, job: Job, header: Sequence[str]) -> Job:
    """Label files may call their time something else, have none, and hold only positives."""
    time = job.time if labels.label_time or names.has_column(header, job.time) else None
    has_time = time is not None or names.has_column(header, None, names.TIME_NAMES)
    if has_time and labels.timeout is None:
        raise StreamMetricsError(
            "These labels have times, so give " + marked("timeout") + ": how long after its "
            f"prediction a label may come, such as 30m, or {NO_TIMEOUT}."
        )
    job = replace(job, time=time, timed=has_time or labels.has_timeout)
    # With no column but the id and the time, a row can only mean that the event happened.
    is_bare = len(header) == 1 + job.timed and labels.on_timeout == "negative"
    return replace(job, feed="positives") if is_bare else job


def _count(job: Job, joined: _FileJoin, cleaned: Cleaned) -> None:
    is_whole = as_column(cleaned["id"].is_valid(), "id")
    if "time" in cleaned:
        is_whole = is_whole & ~np.isnat(cleaned["time"])
    for field in (field for field, role in job.roles().items() if role.setting == "label"):
        is_whole = is_whole & (factorize(cleaned[field], field)[0] >= 0)
    if lacking := len(is_whole) - np.count_nonzero(is_whole):
        cleaned = Cleaned({field: _filter_rows(x, is_whole) for field, x in cleaned.items()})
    if lacking < len(is_whole):
        _add(job, joined, cleaned, is_whole)
    if lacking:
        joined.incomplete[_FEEDS[job.feed != "predictions"]] += int(lacking)


def _add(job: Job, joined: _FileJoin, cleaned: Cleaned, is_whole: np.ndarray) -> None:
    if job.feed == "predictions":
        joined.advance(close_windows=False)
    try:
        job.count(joined.join, cleaned)
    except InputError as error:
        rows = np.flatnonzero(is_whole)
        raise error.at(None if error.position is None else int(rows[error.position])) from None
    except sm.JoinFullError:
        limit = f"{joined.join.max_pending:,} rows"
        raise StreamMetricsError(
            f"A join holds at most {limit}. Raise " + marked("max_pending") + "."
        ) from None
    if job.feed != "predictions" and "time" in cleaned:
        joined.newest_label = max(joined.newest_label, int(cleaned["time"].view(np.int64).max()))


def _filter_rows(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, tuple):
        return tuple(_filter_rows(part, rows) for part in column)
    return column[rows] if isinstance(column, np.ndarray) else column.filter(mask(rows))
