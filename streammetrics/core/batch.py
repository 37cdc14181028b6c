"""Events that have passed their checks."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """What `check` hands to `add`. Every array has one entry for each row that came in.

    Rows to skip stay in place, so that a wrapper can line the batch up with its keys or times.
    `trials` is set for pre-aggregated rows, whose first column then counts their positives.
    `context` is what the check found, such as the labels that the batch brings.
    """

    columns: tuple[np.ndarray, ...]
    weights: np.ndarray | None = None
    skipped: np.ndarray | None = None
    trials: np.ndarray | None = None
    context: Any = None

    @property
    def size(self) -> int:
        return len(self.columns[0])

    def take(self, rows: np.ndarray | slice) -> Batch:
        by_position = type(rows) is np.ndarray and rows.dtype != bool

        def taken(array: Any) -> Any:
            if array is None:
                return None
            # On a matrix, `take` is several times as fast as indexing.
            return array.take(rows, axis=0) if by_position and array.ndim > 1 else array[rows]

        weights, skipped, trials = map(taken, (self.weights, self.skipped, self.trials))
        columns = tuple(map(taken, self.columns))
        return Batch(columns, weights, skipped, trials, self.context)

    def kept(self) -> tuple[Batch, int]:
        """The rows to count, and how many others there were."""
        if self.skipped is None:
            return self, 0
        kept = self._replace(skipped=None).take(~self.skipped)
        return kept, self.size - kept.size


def concatenate(batches: list[Batch]) -> Batch:
    """The rows of batches that have the same arrays, in new ones. It has the first's context."""
    fields = ((*batch.columns, batch.weights, batch.skipped, batch.trials) for batch in batches)
    joined: list[Any] = [
        None if arrays[0] is None else np.concatenate(arrays)
        for arrays in zip(*fields, strict=True)
    ]
    *columns, weights, skipped, trials = joined
    return Batch(tuple(columns), weights, skipped, trials, batches[0].context)
