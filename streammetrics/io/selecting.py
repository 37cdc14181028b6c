"""Leaving out a file's rows by `where`, and counting what was left out or rounded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streammetrics.io.columns.arrays import mask
from streammetrics.io.columns.names import marked
from streammetrics.io.files.reading import listed
from streammetrics.io.files.table import Chunk, FileError, Source, TableReader
from streammetrics.io.job import Job
from streammetrics.io.job.cleaning import one_array
from streammetrics.io.job.conditions import find_lookalikes
from streammetrics.io.job.scores import ROUNDING


class Tally:
    """What became of a run's rows on their way to the state."""

    def __init__(self) -> None:
        self.rounded = 0
        self._left_out: list[int] = []  # by chunk, since threads add to it
        self._lookalikes: set[tuple[str, str]] = set()

    @property
    def left_out(self) -> int:
        return sum(self._left_out)

    def select(self, job: Job, table: TableReader) -> TableReader:
        """The table's rows that meet the job's conditions. The others are never cleaned."""
        if not job.conditions:
            return table

        def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
            found = {field: indices.index(i) for field, i in job.find_columns(table.names).items()}
            return (self._filter(job, found, chunk) for chunk in table.chunks(indices))

        return replace(table, chunks=chunks)

    def _filter(self, job: Job, found: dict[str, int], chunk: Chunk) -> Chunk:
        rows = None  # until it is parsed, and an error in parsing counts every row

        def parse() -> list[Any]:
            nonlocal rows
            columns = chunk.parse()
            tested = {field: one_array(columns[found[field]]) for field in job.conditions}
            is_kept = job.select(tested)
            self._lookalikes.update(sorted(find_lookalikes(job.conditions, tested))[:1])
            rows = np.flatnonzero(is_kept)
            if job.feed in (None, "predictions"):
                self._left_out.append(len(is_kept) - len(rows))
            return [column.filter(mask(is_kept)) for column in columns]

        return Chunk(parse, lambda at: chunk.place(at if rows is None else int(rows[at])))

    def check_any_kept(self, job: Job, paths: Sequence[Source], kept: int) -> None:
        if self.left_out and not kept:
            raise FileError(
                f"{listed(paths)}: None of the {self.left_out:,} rows meets " + marked("where")
                + f" {self.source(job)['where']}. Letter case counts."
            )  # fmt: skip

    @property
    def details(self) -> dict[str, int]:
        """The counts that there are, for a report's JSON."""
        counts = {"left_out": self.left_out} if self._left_out else {}
        return counts | ({"rounded_scores": self.rounded} if self.rounded else {})

    def source(self, job: Job) -> dict[str, str]:
        return {"where": ", ".join(job.where)} if job.where else {}

    def notes(self, job: Job) -> Iterator[str]:
        if job.where:
            rows = "1 row was" if self.left_out == 1 else f"{self.left_out:,} rows were"
            yield f"{rows} left out by " + marked("where") + "."
        for cell, word in sorted(self._lookalikes)[:1]:
            yield (
                f"{cell!r} is spelt almost like {word!r} in "
                + marked("where")
                + ", and is no match."
            )
        if self.rounded:
            scores = "1 score was" if self.rounded == 1 else f"{self.rounded:,} scores were"
            yield f"{scores} outside 0 to 1 by at most {ROUNDING:g}, and taken as 0 or 1."
