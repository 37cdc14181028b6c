"""What the engines share: a job that turns any shard of a table into a state's bytes."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

import streammetrics as sm
from streammetrics.core.errors import InputError, StreamMetricsError
from streammetrics.core.threads import EVENTS_PER_THREAD
from streammetrics.io.columns import nested
from streammetrics.io.columns.arrays import mask
from streammetrics.io.columns.names import column_title
from streammetrics.io.job import Job
from streammetrics.io.job.mergeable import mergeable_job
from streammetrics.io.job.states import skipping

log = logging.getLogger("streammetrics")

FAN_IN = 32  # states that one task of a tree merges
# Long batches take the fastest kernel. Longer ones would start threads beside the engine's own.
CHUNK_ROWS = 2 * EVENTS_PER_THREAD - 1
CHUNK_BYTES = 64 << 20
_PROBE_ROWS = 1024


@dataclass(frozen=True)
class BoundJob:
    """A job, bound to a table's columns. It goes to every task, so it holds no events."""

    job: Job
    header: tuple[str, ...]
    found: dict[str, int]
    paths: dict[str, str]  # for the fields whose values lie inside their column's cells

    @classmethod
    def of(cls, header: Iterable[Any], template: Any, options: dict[str, Any]) -> BoundJob:
        """Refuses, before any task runs, whatever can be told from names and settings."""
        header = tuple(map(str, header))
        named = Job(template=None if template is None else skipping(template), **options).roles()
        parts = nested.Parts(header, [role.wanted for role in named.values()])
        job = mergeable_job(template, options, tuple(parts.names))
        found = {field: parts.places[i] for field, i in job.find_columns(parts.names).items()}
        paths = {field: part.path for field, part in found.items() if part.path}
        return cls(job, header, {field: part.column for field, part in found.items()}, paths)

    @contextmanager
    def naming_columns(self) -> Iterator[None]:
        """A position within a shard helps nobody, so an error names the column instead."""
        try:
            yield
        except InputError as error:
            title = error.field
            if error.field in self.found:
                name = self._name_of(error.field)
                title = repr(name)
                error = error.naming(name) if isinstance(error, nested.NestedInputError) else error
            raise InputError(
                f"A value of {title}", error.value, error.problem, None, error.remedy, error.setting
            ) from None

    def _name_of(self, field: str) -> str:
        parts = (column_title(self.header, self.found[field]), self.paths.get(field))
        return ".".join(filter(None, parts))

    def probe(self, batches: Iterable[pa.RecordBatch]) -> dict[str, bool]:
        """Whether each dotted name leads anywhere in a shard. It stops once all have."""
        has_value: dict[str, bool] = {}
        with self.naming_columns():
            for rows in (x[at : at + _PROBE_ROWS] for x in batches for at in _starts(x)):
                for field, column in self._columns(rows, self.paths).items():
                    nested.note_reached(has_value, self._name_of(field), column)
                if all(has_value.values()):
                    break
        return has_value

    def select(self, chunk: pa.Table) -> pa.Table:
        """The rows that `where` keeps, of a chunk as `clean` takes it."""
        if not self.job.conditions:
            return chunk
        is_kept = self.job.select(self._columns(chunk, self.job.conditions))
        return chunk.filter(mask(is_kept))

    def clean(self, chunk: pa.Table) -> dict[str, Any]:
        """A chunk whose first columns are those of `found`, in order."""
        return self.job.clean(self._columns(chunk, self.found))

    def _columns(self, chunk: pa.Table, fields: Iterable[str]) -> dict[str, Any]:
        columns = dict(zip(self.found, chunk.columns, strict=False))
        return {
            field: nested.reach(columns[field], self.paths.get(field, ""), field)
            for field in fields
        }

    def count(self, batches: Iterable[pa.RecordBatch]) -> bytes | None:
        """The state of one shard, or None if it has no rows."""
        state = None
        with self.naming_columns():
            for chunk in chunks(batches):
                state = self.job.new_state() if state is None else state
                self.job.count(state, self.clean(self.select(chunk)))
        return None if state is None else state.to_bytes()

    def total(self, saved: Iterable[bytes | None]) -> Any:
        """The state of all the shards."""
        state = merge_states(saved, self.job.kinds)
        return self.job.new_state() if state is None else state

    def check_meaning(self, state: Any) -> Any:
        """The state of a whole table, unless its events contradict how the columns were read."""
        for note in self.job.check_meaning(state):
            log.warning("%s", note)
        return state


def _starts(batch: pa.RecordBatch) -> range:
    return range(0, len(batch), _PROBE_ROWS)


def check_probes(probes: Iterable[dict[str, bool]]) -> None:
    """Refuse a dotted name that led nowhere in any shard. It stops once all have led somewhere."""
    has_value: dict[str, bool] = {}
    for probe in probes:
        has_value |= {name: found or has_value.get(name, False) for name, found in probe.items()}
        if has_value and all(has_value.values()):
            return
    nested.check_reached(has_value)


def chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """The same rows, in tables of the size that is quickest to count."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for whole in batches:
        for start in range(0, len(whole), CHUNK_ROWS):
            batch = whole.slice(start, CHUNK_ROWS)
            if rows + len(batch) > CHUNK_ROWS or size > CHUNK_BYTES:
                yield pa.Table.from_batches(held)
                held, rows, size = [], 0, 0
            held.append(batch)
            rows, size = rows + len(batch), size + batch.get_total_buffer_size()
    if held:
        yield pa.Table.from_batches(held)


def merge_states(saved: Iterable[bytes | None], kinds: Sequence[type] = ()) -> Any:
    """The sum of these states, holding one at a time. None if there are none."""
    total = None
    for data in saved:
        if data is not None:
            state = sm.from_bytes(data, kinds)
            total = state if total is None else total.merge(state)
    return total


def merge_to_bytes(saved: Iterable[bytes | None], kinds: Sequence[type] = ()) -> bytes | None:
    """An inner step of a tree."""
    total = merge_states(saved, kinds)
    return None if total is None else total.to_bytes()


def check_frame(frame: Any, attribute: str, wanted: str) -> None:
    if not hasattr(type(frame), attribute):
        raise StreamMetricsError(
            f"This needs {wanted}, not a {type(frame).__module__}.{type(frame).__name__}. "
            "For data on one machine, call streammetrics.evaluate."
        )
