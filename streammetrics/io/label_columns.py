"""Columns of label files, added to the predictions' table: by the order of rows, or by id."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streammetrics.core.errors import InputError
from streammetrics.core.names import normalize_name
from streammetrics.io.columns import keys, names
from streammetrics.io.files.opening import open_path
from streammetrics.io.files.parts import check_parts, with_named_columns
from streammetrics.io.files.reading import listed
from streammetrics.io.files.table import Chunk, FileError, TableReader
from streammetrics.io.job import Job, Role
from streammetrics.io.job.cleaning import one_array
from streammetrics.io.spec import ReadOptions

# From a label file's header, the indices of the columns to read.
Finder = Callable[[Sequence[str]], list[int]]


def read_columns(
    paths: Sequence[str],
    options: ReadOptions | None,
    job: Job,
    find: Finder,
    more: Sequence[Role] = (),
) -> Iterator[list[pa.Array]]:
    """Some columns of label files, a chunk at a time. `more` are roles beyond the job's."""
    has_value: dict[str, bool] = {}
    for path in paths:
        with open_path(path, options or ReadOptions(), job.expected_names) as (table, _):
            if not table.names:
                continue
            table = with_named_columns(table, path, [*more, *job.roles().values()], has_value)
            wanted = find(table.names)
            indices = list(dict.fromkeys(wanted))
            for chunk in table.chunks(indices):
                try:
                    parsed = dict(zip(indices, map(one_array, chunk.parse()), strict=True))
                except InputError as error:
                    raise FileError(error.message_at(chunk.place(error.position or 0))) from None
                yield [parsed[index] for index in wanted]
    check_parts(has_value, listed(paths))


def with_columns(
    table: TableReader,
    added: Sequence[str],
    extend: Callable[[Chunk, list[int]], Iterator[Chunk]],
    needed: Sequence[int] = (),
) -> TableReader:
    """The table with more columns. `extend` gives a chunk's own columns, and then the added."""
    width = len(table.names)

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        own = list(dict.fromkeys([*(i for i in indices if i < width), *needed])) or [0]
        places = [own.index(i) if i < width else len(own) + i - width for i in indices]
        for whole in table.chunks(own):
            yield from (_pick(chunk, places) for chunk in extend(whole, own))

    return replace(table, names=[*table.names, *added], chunks=chunks)


def _pick(chunk: Chunk, places: Sequence[int]) -> Chunk:
    def parse() -> list[Any]:
        columns = chunk.parse()
        return [columns[place] for place in places]

    return replace(chunk, parse=parse)


def absent_columns(job: Job, header: Sequence[str]) -> list[Role]:
    """The roles, other than a model's own, whose columns are not among the predictions'."""
    absent = {}
    for role in job.roles().values():
        if role.setting in ("by", "where", "group", "weight", "trials", "time") and role.wanted:
            for name in [role.wanted] if role.wanted in header else role.wanted.split(","):
                if not (name.isdecimal() or "*" in name or names.has_column(header, name)):
                    absent[normalize_name(name)] = replace(role, wanted=name)
    return list(absent.values())


class LabelsInOrder:
    """Hands out the rows of label files as predictions come, holding one chunk of them."""

    def __init__(self, paths: Sequence[str], options: ReadOptions | None) -> None:
        self._paths, self._options = paths, options
        self._batches: Iterator[list[pa.Array]] = iter(())
        self._held: list[pa.Array] = []
        self._added: list[str] = []
        self._ids: tuple[str, str] | None = None  # the predictions' column, and the labels'
        self._labels = self._predictions = 0

    def fit(self, job: Job, header: Sequence[str]) -> Job:
        """The job for the predictions' columns followed by those that the label files add."""
        labels = [role for role in job.roles().values() if role.setting == "label"]

        def find(own: Sequence[str]) -> list[int]:
            is_alone = len(own) == 1 and labels[0].wanted is None
            indices = [0] if is_alone else [role.find(own) for role in labels]
            titles = [_title_beside(header, own[index]) for index in indices]
            others = absent_columns(job, [*header, *titles])
            self._added = [*titles, *(str(role.wanted) for role in others)]
            if not self._labels:
                self._ids = _find_ids(header, own)
            ids = [names.find_column(own, self._ids[1], "label_id")] if self._ids else []
            return [*indices, *(role.find(own) for role in others), *ids]

        self._batches = read_columns(self._paths, self._options, job, find)
        if not (first := next(self._batches, [])):
            raise FileError(f"{listed(self._paths)}: There are no rows.")
        self._held = first
        fitted = replace(job, label=self._added[: len(labels)])
        if len(header) == 1 and not job.scores and "score" in job.by_role:
            fitted = replace(fitted, score=names.unique_name(header, 0))
        return fitted.for_header([*header, *self._added])

    def add_to(self, table: TableReader) -> TableReader:
        ids = [names.find_column(table.names, self._ids[0], "id")] if self._ids else []
        return with_columns(table, self._added, partial(self._extend, ids), ids)

    def _extend(self, ids: list[int], chunk: Chunk, own: list[int]) -> Iterator[Chunk]:
        """Predictions past the last label are only counted, so that the refusal has both sizes."""
        try:
            columns = chunk.parse()
        except InputError:
            yield chunk  # its reader words the error
            return
        start, size = 0, len(columns[0])
        self._predictions += size
        while start < size and (labels := self._take(size - start)):
            end = start + len(labels[0])
            mine = [column[start:end] for column in columns]
            part = _part(chunk, [*mine, *labels], start)
            if self._ids:
                _check_ids(self._ids, one_array(mine[own.index(ids[0])]), labels[-1], part)
            yield part
            start = end

    def _take(self, limit: int) -> list[pa.Array]:
        while not (self._held and len(self._held[0])):
            self._held = next(self._batches, [])
            if not self._held:
                return []
        taken = [column[:limit] for column in self._held]
        self._held = [column[limit:] for column in self._held]
        self._labels += len(taken[0])
        return taken

    def check_lengths(self) -> None:
        """Call this when the predictions have ended."""
        while self._take(1 << 30):
            pass
        if self._labels != self._predictions:
            raise FileError(
                f"There are {self._predictions:,} rows of predictions and {self._labels:,} in "
                f"{listed(self._paths)}. " + names.marked("same_order") + " needs equally many, "
                "and a blank line is no row."
            )


def _find_ids(header: Sequence[str], other: Sequence[str]) -> tuple[str, str] | None:
    """The obvious id column of each header, if both have one. A name that they share is surest."""
    shared = [
        [name]
        for group in names.ID_NAMES
        for name in group
        if names.has_column(header, name) and names.has_column(other, name)
    ]
    obvious = [*shared, *names.ID_NAMES]
    with suppress(names.ColumnError):
        first, second = (x[names.find_column(x, None, "id", obvious)] for x in (header, other))
        return first, second
    return None


def _check_ids(titles: tuple[str, str], own: pa.Array, labels: pa.Array, chunk: Chunk) -> None:
    """Refuse a row whose label has another id. A missing id says nothing."""
    if own.equals(labels):
        return
    own, labels = (keys.ids(each).cast(pa.large_string()) for each in (own, labels))
    if len(rows := pc.indices_nonzero(pc.not_equal(own, labels))):
        row = rows[0].as_py()
        raise FileError(
            f"{chunk.place(row)}: The id is {own[row].as_py()!r:.100}, but that row of the labels "
            f"has {labels[row].as_py()!r:.100}. Leave out " + names.marked("same_order")
            + ". To match by id, give " + names.marked("id") + f" {titles[0]!r}, "
            + names.marked("label_id") + f" {titles[1]!r} and " + names.marked("on_timeout")
            + " unknown. If the two columns are unrelated, rename one instead."
        )  # fmt: skip


def _title_beside(header: Sequence[str], name: str) -> str:
    """A name for the label's column that none of the predictions' has."""
    name = name.strip() or "label"
    return f"{name} (labels)" if names.has_column(header, name) else name


def _part(chunk: Chunk, columns: list[Any], start: int) -> Chunk:
    return Chunk(lambda: columns, lambda position: chunk.place(start + position))


class ColumnsById:
    """Columns of label files as slice keys, in memory. An id's first row counts."""

    def __init__(
        self, job: Job, roles: Sequence[Role], paths: Sequence[str], options: ReadOptions | None
    ) -> None:
        """`job` reads the labels, and `roles` are the columns to take."""
        self.added = [str(role.wanted) for role in roles]
        self._row_of: dict[str, int] = {}
        wanted, size = [job.roles()["id"], *roles], 0
        parts: list[list[pa.Array]] = [[] for _ in roles]
        for ids, *columns in read_columns(
            paths, options, job, lambda own: [role.find(own) for role in wanted], roles
        ):
            for row, each in enumerate(keys.ids(ids).to_pylist(), size):
                self._row_of.setdefault(each, row)
            size += len(ids)
            for part, column in zip(parts, columns, strict=True):
                part.append(keys.keys(column, "key").cast(pa.large_string()))
        self._columns = [one_array(pa.chunked_array(part, pa.large_string())) for part in parts]

    def add_to(self, table: TableReader, id_index: int) -> TableReader:
        """A prediction that has no label gets missing values."""

        def extend(chunk: Chunk, own: list[int]) -> Iterator[Chunk]:
            def parse() -> list[Any]:
                columns = chunk.parse()
                ids = keys.ids(one_array(columns[own.index(id_index)])).to_pylist()
                rows = pa.array([*map(self._row_of.get, ids)], pa.int64())
                return [*columns, *(column.take(rows) for column in self._columns)]

            yield replace(chunk, parse=parse)

        return with_columns(table, self.added, extend, [id_index])
