"""Running a job over files, and merging the states that such runs saved."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import IO, Any

import streammetrics
from streammetrics.core.errors import InputError
from streammetrics.io.files import display_name, open_binary, open_table
from streammetrics.io.formats.table import Chunk, FileError, ReadOptions, Table
from streammetrics.io.job import Job
from streammetrics.io.names import column_title, plain

# One thread cuts the chunks and counts them, and cannot keep more parsers than this busy.
_MOST_THREADS = 4
_MOST_FILES_NAMED = 3


@dataclass
class Evaluation:
    """A state, with what its report should say of where it came from."""

    state: Any
    source: dict[str, str]
    notes: list[str] = field(default_factory=list)


def evaluate_files(
    job: Job,
    paths: Sequence[str],
    options: ReadOptions | None = None,
    on_progress: Callable[[int, int], None] = lambda bytes_read, events: None,
) -> Evaluation:
    """Stream files through a job. An error names the file, the row and the option that helps."""
    state = job.new_state()
    taken: dict[str, dict[str, None]] = {}  # the values are ordered sets
    empty = []
    bytes_before = 0
    for path in paths:
        with (
            open_binary(path) as file,
            open_table(file, options or ReadOptions(), job.expected_names()) as table,
        ):
            if not table.names:
                empty.append(path)
                continue
            found = job.find_columns(table.names, option_prefix="--")
            if table.sheet is not None:
                taken.setdefault("sheet", {})[table.sheet] = None
            for name, role in job.roles().items():
                taken.setdefault(role.setting, {})[column_title(table.names, found[name])] = None
            for _ in _count_chunks(job, state, table, found):
                on_progress(bytes_before + _position(file), state.count)
            bytes_before += _position(file)
    if not state.count:
        lack = "No row has both a label and a score" if state.skipped else "There are no rows"
        raise FileError(f"{_listed(paths)}: {lack}.")
    source = {"file" if len(paths) == 1 else "files": _listed(paths)}
    source |= {setting: ", ".join(titles) for setting, titles in taken.items()}
    return Evaluation(state, source, [f"Nothing is in {_listed(empty)}."] if empty else [])


def merge_files(paths: Sequence[str]) -> Evaluation:
    """Add up saved states, holding one at a time."""
    total = None
    for path in paths:
        with open_binary(path) as file:
            state = streammetrics.from_bytes(file.read())
            if total is None:
                total = state
            else:
                total.merge(state)
    return Evaluation(total, {"state" if len(paths) == 1 else "states": _listed(paths)})


def _count_chunks(job: Job, state: Any, table: Table, found: dict[str, int]) -> Iterator[None]:
    """Count a table, pausing after each chunk."""

    def clean(chunk: Chunk) -> dict[str, Any]:
        return job.clean(dict(zip(found, chunk.parse(), strict=True)))

    with closing(_work_ahead(clean, table.chunks(list(found.values())))) as cleaned:
        for chunk, result in cleaned:
            try:
                job.count(state, result.result())
            except InputError as error:
                title = column_title(table.names, found[error.field])
                raise FileError(_worded(error, title, chunk)) from error
            yield


def _work_ahead(
    work: Callable[[Chunk], Any], chunks: Iterable[Chunk]
) -> Generator[tuple[Chunk, Future[Any]], None, None]:
    """Each chunk in order, while threads work on the next few. `Executor.map` would read all."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    waiting: deque[tuple[Chunk, Future[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in chunks:
            waiting.append((chunk, pool.submit(work, chunk)))
            if len(waiting) > threads + 1:
                yield waiting.popleft()
        yield from waiting


def _worded(error: InputError, title: str, chunk: Chunk) -> str:
    place = repr(title)
    if error.position is not None:
        place = f"At {chunk.place(error.position)}, {place}"
    message = error.worded(place, "--" + error.setting.replace("_", "-"))
    if isinstance(error.value, str) and plain(error.value) == plain(title):
        message += " The header is repeated there: give the files one by one, not joined."
    return message


def _position(file: IO[bytes]) -> int:
    return file.tell() if not file.closed and file.seekable() else 0


def _listed(paths: Sequence[str]) -> str:
    named = ", ".join(map(display_name, paths[:_MOST_FILES_NAMED]))
    rest = len(paths) - _MOST_FILES_NAMED
    return f"{named} and {rest:,} more" if rest > 0 else named
