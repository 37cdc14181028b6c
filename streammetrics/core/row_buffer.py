"""Single events, held back until there are enough of them to count as a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

MAX_ROWS = 1024


class RowBuffer:
    """Rows of `width` values, end to end in one list.

    Extending a list is atomic, so writers need no lock. Only the holder of the owner's lock drains.
    """

    __slots__ = ("capacity", "values", "width")

    def __init__(self, width: int, max_rows: int = MAX_ROWS) -> None:
        self.values: list[Any] = []
        self.width, self.capacity = width, width * max_rows

    def __len__(self) -> int:
        return len(self.values) // self.width

    def append(self, row: Sequence[Any]) -> bool:
        """Add a row, or several end to end. True if the buffer is now full."""
        values = self.values
        values += row
        return len(values) >= self.capacity

    def drain(self) -> list[list[Any]]:
        """Remove the rows, and return them as columns."""
        values, width, end = self.values, self.width, len(self.values)
        columns = [values[field:end:width] for field in range(width)]
        del values[:end]
        return columns
