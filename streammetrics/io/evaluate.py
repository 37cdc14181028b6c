"""Running a job over files, and merging the states that such runs saved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import streammetrics
from streammetrics.core.errors import MergeError
from streammetrics.io.files import open_binary
from streammetrics.io.formats.table import FileError, ReadOptions
from streammetrics.io.job import Job
from streammetrics.io.reading import Progress, Reading, listed


@dataclass
class Evaluation:
    """A state, with what its report should say of where it came from."""

    state: Any
    source: dict[str, str]
    notes: list[str] = field(default_factory=list)
    titles: dict[str, str] = field(default_factory=dict)  # of the columns, by `Job.roles`
    make_report: Callable[[], Any] | None = None  # in place of the state's own

    def report(self) -> Any:
        report = (self.make_report or self.state.report)()
        report.source.update(self.source)
        report.notes.extend(self.notes)
        return report


def evaluate_files(
    job: Job,
    paths: Sequence[str],
    options: ReadOptions | None = None,
    on_progress: Progress | None = None,
    new_state: Callable[[Job], Any] = Job.new_state,
) -> Evaluation:
    """Stream files through a job. An error names the file, the row and the option that helps."""
    reading = Reading(new_state, options=options, on_progress=on_progress)
    job = reading.read(job, paths)
    state = reading.state()
    if not state.count:
        needed = dict.fromkeys(role.setting for role in job.roles().values())
        *others, last = (f"a {name}" for name in needed if name not in ("by", "weight"))
        lack = (
            f"both {others[0]} and "
            if len(others) == 1
            else ", ".join(others) + " and " * bool(others)
        )
        problem = f"No row has {lack}{last}" if state.skipped else "There are no rows"
        raise FileError(f"{listed(paths)}: {problem}.")
    source = named_files("file", paths) | reading.columns
    return Evaluation(state, source, reading.notes, reading.titles)


def read_state(path: str) -> Any:
    """The state that was saved in a file."""
    with open_binary(path) as file:
        return streammetrics.from_bytes(file.read())


def merge_files(paths: Sequence[str]) -> Evaluation:
    """Add up saved states, holding one at a time."""
    total = read_state(paths[0])
    if not hasattr(total, "report"):
        raise FileError(f"{paths[0]}: It holds a {type(total).__name__}, which has no report.")
    for path in paths[1:]:
        try:
            if not hasattr(total, "merge"):
                raise MergeError(f"A {type(total).__name__} does not merge. Save its sink instead.")
            total.merge(read_state(path))
        except MergeError as error:
            raise FileError(f"{listed([path])}: {error}") from error
    return Evaluation(total, named_files("state", paths))


def named_files(kind: str, paths: Sequence[str]) -> dict[str, str]:
    """A line of a report's source."""
    return {kind if len(paths) == 1 else f"{kind}s": listed(paths)}
