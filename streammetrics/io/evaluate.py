"""Running a job over files or a data frame, and merging the states that such runs saved."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import streammetrics
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.codec import MAGIC
from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.io.files.finding import expand
from streammetrics.io.files.frames import open_frame
from streammetrics.io.files.opening import PARQUET, open_binary
from streammetrics.io.files.reading import Progress, Reading, listed
from streammetrics.io.files.table import FileError, Source
from streammetrics.io.job import VERSION_TIMES_ADVICE, Job
from streammetrics.io.job.plan import ARRAYS_ADVICE
from streammetrics.io.job.states import skipping
from streammetrics.io.label_columns import LabelsInOrder
from streammetrics.io.selecting import Tally
from streammetrics.io.spec import Length, Names, ReadOptions
from streammetrics.streams.tables import list_breakdowns

log = logging.getLogger("streammetrics")

_AT_THRESHOLD = ("precision", "recall")
_FILE_OPTIONS = [each.name for each in fields(ReadOptions)]


@dataclass
class Evaluation:
    """A state, with what its report should say of where it came from."""

    state: Any
    source: dict[str, str]
    notes: list[str] = field(default_factory=list)
    titles: dict[str, str] = field(default_factory=dict)  # of the columns, by `Job.roles`
    make_report: Callable[[], Any] | None = None  # in place of the state's own
    details: dict[str, Any] = field(default_factory=dict)
    judged: Any = None  # what rules and a reference should read, if not `state`

    def report(self, at_threshold: bool = False) -> Any:
        """With `at_threshold`, slices and windows also show what depends on the threshold."""
        report = (self.make_report or self.state.report)()
        names = [name for name in _AT_THRESHOLD if at_threshold and name in report.figures]
        for part in list_breakdowns(report):
            report.tables[part].columns.update({n: report.described[n].title for n in names})
        report.source.update(self.source)
        report.details.update(self.details)
        report.notes.extend(self.notes)
        report.notes.extend(_note_lookalikes(report.matrix.labels if report.matrix else []))
        return report


def _note_lookalikes(classes: Sequence[Any]) -> Iterator[str]:
    seen: dict[str, str] = {}
    for name in (name for name in classes if isinstance(name, str)):
        if (twin := seen.setdefault(name.casefold().strip(".,;"), name)) != name:
            yield f"The classes {twin!r} and {name!r} are spelt almost alike, and count as two."
            return


def evaluate(
    data: Any,
    template: Any = None,
    *,
    label: Names | None = None,
    score: Names | None = None,
    by: Names | None = None,
    time: str | None = None,
    window: Length | None = None,
    **options: Any,
) -> Any:
    """The state of all the rows in a data frame, a query or files.

    `data` is a pandas or Polars data frame, lazy or not, an Arrow table, data set or stream, a
    DuckDB relation, a dict of columns, or one or more paths, globs or URLs. Only the columns that
    are needed are read, a batch at a time.

    `template` is an accumulator whose settings to use. The options are the column, metric, slice
    and file options of `streammetrics report`, with underscores; see `io.job.Job`. Obvious column
    names may be left out. Incomplete rows are skipped and counted, and notes go to the log.

    >>> rows = {"click": [0, 1, 1, 0], "pctr": [0.1, 0.4, 0.35, 0.8], "site": list("aabb")}
    >>> state = evaluate(rows, label="click", score="pctr", by="site")
    >>> state.overall().roc_auc(), state["a"].roc_auc()
    (0.5, 1.0)
    """
    if hasattr(template, "__array__"):
        raise StreamMetricsError(ARRAYS_ADVICE)
    reading = {name: options.pop(name) for name in _FILE_OPTIONS if name in options}
    if unknown := options.keys() - {each.name for each in fields(Job)}:
        raise StreamMetricsError(f"There is no option {min(unknown)!r}.")
    template = None if template is None else skipping(template)
    job = Job(
        template=template, label=label, score=score, by=by, time=time, window=window, **options
    )
    given = data if isinstance(data, list | tuple) else [data]
    sources: Sequence[Source]
    if given and all(isinstance(each, str | os.PathLike) for each in given):
        sources = expand(map(os.fspath, given))
    elif reading:
        raise StreamMetricsError(Setting(f"`{min(reading)}`") + " is only for files.")
    else:
        sources = [open_frame(data)]
    evaluation = evaluate_files(job, sources, ReadOptions(**reading))
    for note in evaluation.notes:
        log.warning("%s", note)
    return evaluation.state


def evaluate_files(
    job: Job,
    paths: Sequence[Source],
    options: ReadOptions | None = None,
    on_progress: Progress | None = None,
    new_state: Callable[[Job], Any] = Job.new_state,
    labels: LabelsInOrder | None = None,
) -> Evaluation:
    """Stream files through a job. An error names the file, the row and the option that helps."""
    tally = Tally()
    reading = Reading(new_state, Job.count, options, on_progress)
    if labels is None:
        job = reading.read(job, paths, prepare=tally.select)
    else:
        job = reading.read(job, paths, labels.fit, lambda j, t: tally.select(j, labels.add_to(t)))
        labels.check_lengths()
    state, tally.rounded = reading.state(), reading.rounded
    advice = [VERSION_TIMES_ADVICE] * (job.has_version_windows and state.skipped > 0)
    if not state.count:
        tally.check_any_kept(job, paths, state.skipped)
        needed = dict.fromkeys(role.setting for role in job.roles().values())
        *others, last = (f"a {name}" for name in needed if name not in ("by", "weight", "where"))
        lack = (
            f"both {others[0]} and "
            if len(others) == 1
            else ", ".join(others) + " and " * bool(others)
        )
        problem = f"No row has {lack}{last}" if state.skipped else "There are no rows"
        raise FileError(f"{listed(paths)}: {problem}." + (" " + advice[0] if advice else ""))
    source = named_files("file", paths) | reading.columns
    notes = [*reading.notes, *tally.notes(job), *job.check_meaning(state), *advice]
    return Evaluation(state, source | tally.source(job), notes, reading.titles, None, tally.details)


def read_state(path: str, kinds: Sequence[type] = ()) -> Any:
    """The state that was saved in a file. `kinds` is as for `from_bytes`."""
    with open_binary(path) as file:
        return streammetrics.from_bytes(_state_bytes(file), kinds)


def _state_bytes(file: Any) -> bytes:
    """Only the start of a file that is no state, since it may be a huge one of events."""
    start = file.read(len(MAGIC))
    return start + file.read() if start == MAGIC else start


def merge_files(paths: Sequence[str], kinds: Sequence[type] = ()) -> Evaluation:
    """Add up saved states, holding one at a time. `kinds` is as for `from_bytes`."""
    total = None
    for path in paths:
        with open_binary(path) as file:
            for saved in _saved_states(file):
                total = _add_state(total, streammetrics.from_bytes(saved, kinds))
    if total is None:
        raise FileError(f"{listed(paths)}: There are no states.")
    return Evaluation(total, named_files("state", paths))


def _saved_states(file: Any) -> Iterator[bytes]:
    """The one that `--save` wrote, or those in the Parquet that Spark's `evaluate_by` gives."""
    if not file.peek(len(PARQUET)).startswith(PARQUET):
        yield _state_bytes(file)
        return
    from streammetrics.io.files.parquet import binary_cells

    yield from binary_cells(file, "state_bytes")


def _add_state(total: Any, state: Any) -> Any:
    kind = type(state).__name__
    if not hasattr(state, "report"):
        raise FileError(f"It holds a {kind}, which has no report.")
    if total is None:
        return state
    if not isinstance(total, Accumulator):
        raise FileError(f"A {type(total).__name__} does not merge. Save its sink instead.")
    total.merge(state)
    return total


def named_files(kind: str, paths: Sequence[Source]) -> dict[str, str]:
    """A line of a report's source."""
    return {kind if len(paths) == 1 else f"{kind}s": listed(paths)}
