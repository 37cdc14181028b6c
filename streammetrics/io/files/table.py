"""What every reader takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streammetrics.core.errors import StreamMetricsError

ROWS_PER_CHUNK = 1 << 18


class FileError(StreamMetricsError):
    """A file that cannot be read or written."""


@dataclass(frozen=True)
class Chunk:
    """Some rows of a file. Chunks come in order, but may be parsed on any thread."""

    parse: Callable[[], Sequence[pa.Array | pa.ChunkedArray]]
    place: Callable[[int], str]  # from a position among the parsed rows to, say, "line 12"


@dataclass(frozen=True)
class TableReader:
    """An open file. `chunks` goes through it once, reading only the columns at given indices."""

    names: Sequence[str]  # none at all in an empty file
    chunks: Callable[[Sequence[int]], Iterator[Chunk]]
    sheet: str | None = None
    rows: int = 0  # if it is known before they are read
    # The table with more columns, named by paths into its cells, if it finds those by itself.
    with_paths: Callable[[Sequence[str]], TableReader] | None = None
    # The table with these columns as categories, if it stores them so and can spare decoding them.
    with_categories: Callable[[Sequence[str]], TableReader] | None = None


Source = str | TableReader  # a path, or a data frame that was opened as a table

EMPTY = TableReader((), lambda indices: iter(()))


def place_row(rows_before: int, position: int) -> str:
    """A `Chunk.place` for a format that has no lines."""
    return f"row {rows_before + position + 1:,}"
