"""Streaming files through a job, a few chunks at a time."""

from __future__ import annotations

import copy
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streammetrics.core.columns import as_column
from streammetrics.core.errors import InputError, Message, StreamMetricsError
from streammetrics.core.names import normalize_name
from streammetrics.io.columns import dates
from streammetrics.io.columns.arrays import concatenate, nbytes_of, text_array, types_of
from streammetrics.io.columns.names import (
    DECISION_NAMES,
    ColumnError,
    column_title,
    has_column,
    marked,
)
from streammetrics.io.columns.nested import NestedInputError
from streammetrics.io.columns.values import is_text
from streammetrics.io.files.finding import check_outside_tables
from streammetrics.io.files.opening import display_name, naming_errors, open_path
from streammetrics.io.files.parts import check_parts, with_named_columns
from streammetrics.io.files.storage import locate
from streammetrics.io.files.table import Chunk, FileError, Source, TableReader
from streammetrics.io.job import VERSION_TIMES_ADVICE, Cleaned, Job
from streammetrics.io.spec import ReadOptions
from streammetrics.streams.time_formats import EPOCH

# One thread cuts the chunks and counts them, and cannot keep more parsers than this busy.
_THREADS = min(os.cpu_count() or 1, 4)
# Each batch costs a state some time for every slice in it, so short ones are counted together.
_RUN_BYTES, _SLICED_RUN_BYTES = 1 << 19, 1 << 24
_MAX_RUN_CHUNKS = 16  # each keeps its text, of which the job may read little, to word an error
_MAX_FILES_NAMED = 3
_DECISIONS = frozenset(map(normalize_name, DECISION_NAMES[0]))
_FOR_CLASSES = marked("prediction") + ", or a " + marked("score") + " for each"
_IF_NO_LABEL = (
    " If the labels are in another file, give " + marked("label_files") + "; if nowhere, "
) + (marked("unlabelled") + ".")
_IF_NO_SCORE = " For classes, give " + _FOR_CLASSES + ", as in " + marked("score") + " 'p*'."
_IF_ONLY_IDS = (
    " If every row is a positive, such as a click, give " + marked("positives_only") + "."
)

Progress = Callable[[int, int], None]  # takes the bytes and the rows read so far


class _Layout(NamedTuple):
    """Where a job's columns are in a header, and their titles, by field."""

    job: Job
    names: Sequence[str]
    found: dict[str, int]
    titles: dict[str, str]
    indices: list[int]  # each once


class _Task(NamedTuple):
    path: Source
    layout: _Layout
    chunk: Chunk
    bytes_read: int  # of all files, once this chunk was cut

    def clean(self) -> _Batch:
        job, _, found, titles, indices = self.layout
        parsed = dict(zip(indices, self.chunk.parse(), strict=True))
        columns = {field: parsed[index] for field, index in found.items()}
        classes = {field: role for field, role in job.roles().items() if role.type == "class"}
        if any(role.setting == "prediction" for role in classes.values()):  # any word is a class
            _check_repeated_header({field: columns[field] for field in classes}, titles)
        times = columns.pop("time", None)
        cleaned = job.clean(columns)
        readings = {} if times is None else dates.readings(times, job.time_format)
        return _Batch(self, len(parsed[indices[0]]), cleaned, times, readings)

    @contextmanager
    def wording_errors(self) -> Iterator[None]:
        with naming_errors(self.path):
            try:
                yield
            except InputError as error:
                raise FileError(self.format_error(error)) from error

    def format_error(self, error: InputError) -> Message:
        return _format_error(error, self.layout.titles, self.chunk, self.layout.job)


class _Batch(NamedTuple):
    task: _Task
    size: int
    cleaned: Cleaned
    times: Any  # as the file has them
    readings: dates.Readings


class Reading:
    """One pass over files into one state, which `new_state` makes when a header has been seen.

    While dates could be read in several ways, each way has a copy of the state, and the row that
    tells them apart drops the others. So nothing is read twice or held back, even from a pipe.
    """

    def __init__(
        self,
        new_state: Callable[[Job], Any],
        count: Callable[[Job, Any, Cleaned], None] = Job.count,
        options: ReadOptions | None = None,
        on_progress: Progress | None = None,
    ) -> None:
        self.notes: list[str] = []
        self.rounded = 0  # how many scores were just outside 0 to 1
        self.titles: dict[str, str] = {}  # of the columns, by the argument that each fed
        self._new_state, self._count, self._on_progress = new_state, count, on_progress
        self._options = options or ReadOptions()
        self._states: dict[str | None, Any] = {}  # by time format
        self._ambiguity = Message()
        self._taken: dict[str, dict[str, None]] = {}  # the values are ordered sets
        self._layout: _Layout | None = None  # the last file's, which the next is likely to share
        self._bytes = self._rows = 0
        self._pool = ThreadPoolExecutor(_THREADS)  # its threads end when it is dropped

    def read(
        self,
        job: Job,
        paths: Sequence[Source],
        fit: Callable[[Job, Sequence[str]], Job] = Job.for_header,
        prepare: Callable[[Job, TableReader], TableReader] = lambda job, table: table,
        before: Callable[[Job], None] = lambda job: None,
    ) -> Job:
        """Count these files. Returns the job as `fit` settled it on the first header.

        `before` gets that job ahead of the first row, and may read other files.
        """
        paths = [locate(path) if isinstance(path, str) else path for path in paths]
        files = [path for path in paths if isinstance(path, str)]
        self.notes += check_outside_tables(files, self._options.plain_files)
        empty, is_fitted = [], False
        has_value: dict[str, bool] = {}

        def list_tasks() -> Generator[_Task, None, None]:
            """Threads clean one file's last chunks while the next is opened."""
            nonlocal job, is_fitted
            for path in paths:
                with ExitStack() as stack:
                    opened = open_path(path, self._options, job.expected_names)
                    table, bytes_read = stack.enter_context(opened)
                    if not table.names:
                        empty.append(path)
                        continue
                    table = with_named_columns(table, path, job.roles().values(), has_value)
                    if is_first := not is_fitted:
                        job, is_fitted = fit(job, table.names), True
                    try:
                        self._states = self._states or {None: self._new_state(job)}
                        if is_first:
                            before(job)
                    except StreamMetricsError:
                        stack.close()  # that is no fault of this file's, so do not name it
                        raise
                    table = prepare(job, table)
                    layout = self._find_layout(job, table)
                    for chunk in table.chunks(layout.indices):
                        yield _Task(path, layout, chunk, self._bytes + bytes_read())
                    self._bytes += bytes_read()

        with closing(list_tasks()) as tasks:
            for run in _gather(_prefetch(self._pool, tasks)):
                self._count_run(run)
        if not is_fitted and not self._states:
            raise FileError(f"{listed(paths)}: There are no rows.")
        check_parts(has_value, listed(paths))
        if empty:
            self.notes.append(f"Nothing is in {listed(empty)}.")
        return job

    @property
    def columns(self) -> dict[str, str]:
        """The columns that each option took."""
        return {option: _format_titles(list(titles)) for option, titles in self._taken.items()}

    def state(self) -> Any:
        """The state, once every file has been read."""
        states, setting = self._states, marked("time_format")
        if len(states) == 2 and EPOCH in states:  # seconds would hardly all fit another format
            del states[EPOCH]
            *_, meaning = dates.ALTERNATIVES[str(*states)]
            self.notes.append(f"Times were read as {meaning}. For seconds: " + setting + " epoch.")
        elif list(states) == [EPOCH]:
            self.notes.append("Times were read as seconds since 1970. For others: " + setting + ".")
        if len(states) > 1:
            raise FileError(self._ambiguity)
        return next(iter(states.values()))

    def _find_layout(self, job: Job, table: TableReader) -> _Layout:
        if table.sheet is not None:
            self._taken.setdefault("sheet", {})[table.sheet] = None
        if self._layout and self._layout.job is job and self._layout.names == table.names:
            return self._layout
        try:
            found = job.find_columns(table.names)
        except ColumnError as error:
            raise ColumnError(error.message + _suggest_settings(job, table.names)) from None
        titles = {field: column_title(table.names, index) for field, index in found.items()}
        self.titles |= titles
        for field, role in job.roles().items():
            taken, title = (
                self._taken.setdefault(role.setting.replace("_", " "), {}),
                titles[field],
            )
            for earlier in taken if role.wanted is None else ():
                if normalize_name(earlier) != normalize_name(title) and has_column(
                    table.names, earlier
                ):
                    setting = marked(role.setting)
                    problem = f"{title!r} is the obvious " + setting
                    problem += f", but an earlier file gave {earlier!r}, which is here too."
                    raise ColumnError(problem + " Give " + setting + " a name.")
            taken[title] = None
        self._layout = _Layout(job, table.names, found, titles, [*dict.fromkeys(found.values())])
        return self._layout

    def _count_run(self, run: list[_Batch]) -> None:
        task, _, _, times, readings = run[0]
        with task.wording_errors():
            if ambiguity := self._follow(readings, times):
                self._ambiguity = f"{display_name(task.path)}: " + task.format_error(ambiguity)
        for name, state in self._states.items():
            try:
                self._add(run, name, state)
            except (StreamMetricsError, pa.ArrowException):
                # A refusal counts nothing, so the chunks can go one by one to find the row.
                for batch in run:
                    with batch.task.wording_errors():
                        self._add([batch], name, state)
        self._rows += sum(batch.size for batch in run)
        self.rounded += sum(batch.cleaned.rounded for batch in run)
        if self._on_progress:
            self._on_progress(run[-1].task.bytes_read, self._rows)

    def _add(self, run: list[_Batch], time_format: str | None, state: Any) -> None:
        cleaned = Cleaned(concatenate([batch.cleaned for batch in run]))
        if run[0].readings:
            reading = None if None in run[0].readings else time_format
            cleaned["time"] = concatenate([batch.readings[reading] for batch in run]).view("M8[us]")
        self._count(run[0].task.layout.job, state, cleaned)

    def _follow(self, readings: dates.Readings, times: Any) -> InputError | None:
        """Keep a state for each time format that still fits. Returns any doubt that begins here."""
        if not readings or None in readings:
            return None
        if None not in self._states:
            if not (kept := {name: s for name, s in self._states.items() if name in readings}):
                raise dates.conflict(times, list(self._states))
            self._states = kept
            return None
        state, (first, *others) = self._states[None], readings
        self._states = {first: state} | {name: copy.deepcopy(state) for name in others}
        return dates.ambiguity(times, readings) if others else None


def listed(paths: Sequence[Source]) -> str:
    """What messages call these files."""
    named = ", ".join(map(display_name, paths[:_MAX_FILES_NAMED]))
    rest = len(paths) - _MAX_FILES_NAMED
    return f"{named} and {rest:,} more" if rest > 0 else named


def _format_titles(titles: Sequence[str]) -> str:
    if len(titles) <= 8:
        return ", ".join(titles)
    return f"{titles[0]} to {titles[-1]} ({len(titles):,} columns)"


def _prefetch(
    pool: Executor, tasks: Iterator[_Task]
) -> Iterator[tuple[_Task, Callable[[], _Batch]]]:
    """Each task in order, while threads work on the next few. `Executor.map` would read all."""
    waiting: deque[tuple[_Task, Callable[[], _Batch]]] = deque()
    try:
        for task in tasks:
            # The first is left to the caller, so a small input starts no thread.
            waiting.append((task, pool.submit(task.clean).result if waiting else task.clean))
            if len(waiting) > _THREADS + 1:
                yield waiting.popleft()
    except StreamMetricsError:
        yield from waiting  # an earlier row's error comes first
        raise
    yield from waiting


def _gather(tasks: Iterator[tuple[_Task, Callable[[], _Batch]]]) -> Iterator[list[_Batch]]:
    """Runs of batches to count as one. Each is cleaned apart, as its file has its own spellings."""
    run: list[_Batch] = []
    run_types, run_bytes = None, 0
    try:
        for task, get_batch in tasks:
            with task.wording_errors():
                batch = get_batch()
            columns = batch.cleaned, batch.readings
            if (types := types_of(columns)) != run_types and run:
                yield run
                run, run_bytes = [], 0
            run.append(batch)
            run_types, run_bytes = types, run_bytes + (nbytes := nbytes_of(columns))
            max_bytes = _SLICED_RUN_BYTES if task.layout.job.by else _RUN_BYTES
            if run_bytes + nbytes > max_bytes or len(run) == _MAX_RUN_CHUNKS:
                yield run
                run, run_bytes = [], 0
    except StreamMetricsError:
        yield from filter(None, [run])  # an earlier row's error comes first
        raise
    yield from filter(None, [run])


def _check_repeated_header(columns: dict[str, Any], titles: dict[str, str]) -> None:
    fields = list(columns)
    if all(is_text(columns[field].type) for field in fields):
        found = (pc.is_in(columns[field], text_array([titles[field]])) for field in fields)
        rows = np.flatnonzero(as_column(reduce(pc.and_, found), "rows"))
        if len(rows):
            raise InputError(fields[-1], titles[fields[-1]], "the column's own name", int(rows[0]))


def _suggest_settings(job: Job, header: Sequence[str]) -> str:
    """What else to try, where the file may lack a label or a score altogether."""
    ways = {"label": _IF_NO_LABEL, "score": _IF_NO_SCORE}
    if job.feed == "labels":
        ways = {"label": _IF_ONLY_IDS}
    for role in job.roles().values():
        if role.wanted is None and not has_column(header, None, role.obvious):
            return ways.get(role.setting, "") if job.trials is None and not job.versus else ""
    return ""


def _format_error(error: InputError, titles: dict[str, str], chunk: Chunk, job: Job) -> Message:
    title = titles.get(error.field)
    place = repr(title)
    if isinstance(error, NestedInputError):
        error = error.naming(title or error.field)
    if title is None:  # the fault lies in several columns together
        parts = [name for field, name in titles.items() if field.startswith(error.field + "[")]
        place = _format_titles(parts) or error.field
    if error.position is not None:
        place = f"At {chunk.place(error.position)}, {place}"
    message = error.message_at(place)
    if (
        title
        and isinstance(error.value, str)
        and normalize_name(error.value) == normalize_name(title)
    ):
        return message + " The header is repeated there: give the files one by one, not joined."
    if error.field == "time" and job.has_version_windows:
        return message + " " + VERSION_TIMES_ADVICE
    roles = job.roles()
    outputs = [role for role in roles.values() if role.setting in ("score", "versus", "prediction")]
    if [role.setting for role in outputs] != ["score"] or job.unlabelled:
        return message
    if error.setting == "pos_label" and job.feed is None:
        return message + " For more classes, give " + _FOR_CLASSES + "."
    is_guessed = roles.get(error.field) == outputs[0] and outputs[0].wanted is None
    if is_guessed and normalize_name(title or "") in _DECISIONS:
        return message + " If the column holds classes, give it as " + marked("prediction") + "."
    return message
