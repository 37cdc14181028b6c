"""Predictions in some files and their labels in others, joined by id."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import streammetrics as sm
from streammetrics.core.columns import as_column, factorize
from streammetrics.core.errors import InputError, StreamMetricsError
from streammetrics.io.columns import names, values
from streammetrics.io.columns.classes import parse_class
from streammetrics.io.evaluate import Evaluation, named_files
from streammetrics.io.files.reading import Progress, Reading, listed
from streammetrics.io.files.table import FileError, ReadOptions
from streammetrics.io.job import Cleaned, Job
from streammetrics.streams.join import LabelJoin
from streammetrics.streams.times import EARLIEST, as_datetime, instant

NO_TIMEOUT = "none"
_FEEDS = ("predictions", "labels")
_FOREVER, _END_OF_TIME = "365000d", "9000-01-01"


@dataclass(frozen=True, kw_only=True)
class Labels:
    """Where the labels are, and how long a prediction waits for one.

    `label_id` and `label_time` name these files' columns, where they differ from the job's. The
    labels are complete up to `labels_until`, by default their newest. With `all_positive`, each row
    is a positive, as in a log of clicks. A state that `is_final`, as a saved one is, may leave out
    pending predictions only where `labels_until` has drawn that line.
    """

    paths: Sequence[str]
    on_timeout: str
    timeout: str | None = None
    label_id: str | None = None
    label_time: str | None = None
    labels_until: str | None = None
    all_positive: bool = False
    negative_label: str = "0"
    max_pending: int = 50_000_000
    is_final: bool = False

    @property
    def waits(self) -> bool:
        return self.timeout not in (None, NO_TIMEOUT)


class _Joined:
    """A join, and what the files have shown beyond it."""

    def __init__(self, join: LabelJoin) -> None:
        self.join, self.newest_label = join, EARLIEST
        self.incomplete: Counter[str] = Counter()


def join_files(
    job: Job,
    paths: Sequence[str],
    labels: Labels,
    options: ReadOptions | None = None,
    on_progress: Progress | None = None,
    new_state: Callable[[Job], Any] = Job.new_state,
) -> Evaluation:
    """All the predictions are held until all the labels are in, so any order of rows will do."""
    if job.trials is not None or job.unlabelled:
        raise StreamMetricsError("`labels` does not go with `trials` or `unlabelled`.")
    until = None if labels.labels_until is None else instant(labels.labels_until, "`labels_until`")

    def new_join(job: Job) -> _Joined:
        parse = parse_class if job.has_classes else values.parse_label
        join = LabelJoin(
            new_state(job),
            labels.timeout if labels.waits else _FOREVER,
            labels.on_timeout,
            lateness=None,
            grace=_FOREVER,  # so that a label counts as late, however late it is
            negative_label=parse(labels.negative_label),
            max_pending=labels.max_pending,
        )
        return _Joined(join)

    reading = Reading(new_join, _count, options, on_progress)
    job = reading.read(replace(job, feed="predictions"), paths, partial(_predictions, labels))
    label_job = replace(
        job, feed="labels", id=labels.label_id or job.id, time=labels.label_time or job.time
    )
    label_job = reading.read(label_job, labels.paths, partial(_labels, labels))
    joined = reading.state()
    join, notes = joined.join, reading.notes
    if not join.counts["predictions"]:
        raise FileError(f"{listed(paths)}: No row has an id, and a time if one is needed.")
    if not labels.waits:
        join.advance(_END_OF_TIME)
    elif until is not None or joined.newest_label > EARLIEST:
        join.advance(as_datetime(joined.newest_label if until is None else until))
    if (pending := join.counts["pending"]) and until is None:
        if labels.is_final:
            raise StreamMetricsError(
                f"A saved state would lose {pending:,} predictions whose wait ends after the "
                "newest label. Add later labels, or say with `labels_until` when these end."
            )
        notes.append("If the labels are complete past their newest, say so with `labels_until`.")
    notes += [
        f"{count:,} {feed} lack an id, a time or a label, and were left out."
        for feed, count in joined.incomplete.items()
    ]

    def make_report() -> Any:
        report = join.report()
        report.details["join"] |= {f"incomplete_{f}": joined.incomplete[f] for f in _FEEDS}
        # Files have no limit on how early or late a label may be.
        endless = f", and that labels come within {_FOREVER} of their predictions"
        report.notes = [note.replace(endless, "") for note in report.notes]
        if not labels.waits:
            report.details["join"]["settings"]["timeout"] = report.details["join"]["clock"] = None
        if not (job.timed and label_job.timed):
            report.tables.pop("label_delays", None)
        return report

    source = named_files("file", paths) | named_files("label file", labels.paths)
    return Evaluation(join.sink, source | reading.columns, notes, reading.titles, make_report)


def _predictions(labels: Labels, job: Job, header: Sequence[str]) -> Job:
    is_needed = labels.waits or job.time is not None or job.window is not None
    return replace(job.for_header(header, "--"), timed=is_needed)


def _labels(labels: Labels, job: Job, header: Sequence[str]) -> Job:
    """Label files may call their time something else, have none, and hold only positives."""
    time = job.time if labels.label_time or names.has_column(header, job.time) else None
    has_time = time is not None or names.has_column(header, None, names.TIME_NAMES)
    if has_time and labels.timeout is None:
        raise StreamMetricsError(
            "These labels have times, so give `timeout`: how long after its prediction a label "
            f"may come, such as 30m, or {NO_TIMEOUT}."
        )
    job = replace(job, time=time, timed=has_time or labels.waits)
    # With no column but the id and the time, a row can only mean that the event happened.
    is_bare = len(header) == 1 + job.timed and labels.on_timeout == "negative"
    return replace(job, feed="positives") if labels.all_positive or is_bare else job


def _count(job: Job, joined: _Joined, cleaned: Cleaned) -> None:
    is_whole = as_column(cleaned["id"].is_valid(), "id")
    if "time" in cleaned:
        is_whole = is_whole & ~np.isnat(cleaned["time"])
    if "y_true" in cleaned:
        is_whole = is_whole & (factorize(cleaned["y_true"], "y_true")[0] >= 0)
    rows = np.flatnonzero(is_whole)
    if lacking := len(is_whole) - len(rows):
        joined.incomplete[_FEEDS[job.feed != "predictions"]] += lacking
        cleaned = {field: _kept(column, is_whole) for field, column in cleaned.items()}
    if not len(rows):
        return
    try:
        job.count(joined.join, cleaned)
    except InputError as error:
        raise error.at(None if error.position is None else int(rows[error.position])) from None
    except sm.JoinFullError:
        limit = f"{joined.join.max_pending:,} rows"
        raise StreamMetricsError(f"A join holds at most {limit}. Raise `max_pending`.") from None
    if job.feed != "predictions" and "time" in cleaned:
        joined.newest_label = max(joined.newest_label, int(cleaned["time"].view(np.int64).max()))


def _kept(column: Any, rows: np.ndarray) -> Any:
    if isinstance(column, tuple):
        return tuple(_kept(part, rows) for part in column)
    return column[rows] if isinstance(column, np.ndarray) else column.filter(values.mask(rows))
