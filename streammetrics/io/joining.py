"""Predictions in some files and their labels in others, joined by id."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import streammetrics as sm
from streammetrics.core.columns import as_column, factorize
from streammetrics.core.errors import InputError, StreamMetricsError
from streammetrics.io.columns import names, values
from streammetrics.io.columns.names import marked
from streammetrics.io.evaluate import Evaluation, named_files
from streammetrics.io.files.reading import Progress, Reading, listed
from streammetrics.io.files.table import FileError
from streammetrics.io.job import Cleaned, Job
from streammetrics.io.spec import NO_TIMEOUT, JoinSpec, ReadOptions, given, options_of
from streammetrics.streams.join import LabelJoin
from streammetrics.streams.join_report import FOREVER
from streammetrics.streams.times import EARLIEST, as_datetime, instant

_FEEDS = ("predictions", "labels")
_END_OF_TIME = "9000-01-01"


class _FileJoin:
    """A join, and what the files have shown beyond it."""

    def __init__(self, join: LabelJoin) -> None:
        self.join, self.newest_label = join, EARLIEST
        self.incomplete: Counter[str] = Counter()


def join_files(
    job: Job,
    paths: Sequence[str],
    labels: JoinSpec,
    options: ReadOptions | None = None,
    on_progress: Progress | None = None,
    new_state: Callable[[Job], Any] = Job.new_state,
    is_final: bool = False,
) -> Evaluation:
    """All the predictions are held until all the labels are in, so any order of rows will do.

    The labels are complete up to `labels_until`, by default their newest. A state that `is_final`,
    as a saved one is, may leave out pending predictions only where `labels_until` is given.
    """
    job.check_joinable()
    if not (label_paths := labels.label_files):
        raise StreamMetricsError("A join of files needs " + marked("label_files") + ".")
    if unused := given(labels).keys() - options_of(JoinSpec).keys():
        raise StreamMetricsError(marked(min(unused)) + " is for a monitor's join, not for files.")
    until = None
    if labels.labels_until is not None:
        until = instant(labels.labels_until, marked("labels_until"))

    def new_join(job: Job) -> _FileJoin:
        join = LabelJoin(
            new_state(job),
            labels.timeout if labels.has_timeout else FOREVER,
            labels.on_timeout,
            lateness=None,
            grace=FOREVER,  # so that a label counts as late, however late it is
            negative_label=job.parse_label(labels.negative_label),
            max_pending=labels.max_pending,
        )
        return _FileJoin(join)

    reading = Reading(new_join, _count, options, on_progress)
    job = reading.read(
        job.for_feed("predictions", labels), paths, partial(_fit_predictions, labels)
    )
    label_job = reading.read(
        job.for_feed("labels", labels), label_paths, partial(_fit_labels, labels)
    )
    joined = reading.state()
    join, notes = joined.join, reading.notes
    if not join.counts["predictions"]:
        raise FileError(f"{listed(paths)}: No row has an id, and a time if one is needed.")
    if not labels.has_timeout:
        join.advance(_END_OF_TIME)
    elif until is not None or joined.newest_label > EARLIEST:
        join.advance(as_datetime(joined.newest_label if until is None else until))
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
        report = join.report()
        report.details["join"] |= {f"incomplete_{f}": joined.incomplete[f] for f in _FEEDS}
        if not labels.has_timeout:
            report.details["join"]["settings"]["timeout"] = report.details["join"]["clock"] = None
        if not (job.timed and label_job.timed):
            report.tables.pop("label_delays", None)
        return report

    source = named_files("file", paths) | named_files("label file", label_paths)
    return Evaluation(join.sink, source | reading.columns, notes, reading.titles, make_report)


def _fit_predictions(labels: JoinSpec, job: Job, header: Sequence[str]) -> Job:
    is_needed = labels.has_timeout or job.time is not None or job.window is not None
    return replace(job.for_header(header), timed=is_needed)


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
    rows = np.flatnonzero(is_whole)
    if lacking := len(is_whole) - len(rows):
        joined.incomplete[_FEEDS[job.feed != "predictions"]] += lacking
        cleaned = {field: _filter_rows(column, is_whole) for field, column in cleaned.items()}
    if not len(rows):
        return
    try:
        job.count(joined.join, cleaned)
    except InputError as error:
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
    return column[rows] if isinstance(column, np.ndarray) else column.filter(values.mask(rows))
