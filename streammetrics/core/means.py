"""`Means`: the sub-state of any metric that is a mean over events."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

from ..formulas.intervals import MIN_CLASS_COUNT, Spread, effective
from .batch import Batch
from .codec import saved_count
from .errors import MergeError
from .summary import Summary

# The rows of the table, with weights w and deviations d from the mean: the sum of w, the mean, and
# the sums of w²·d², w²·d and w². Sums about the mean lose no precision to a large offset.
WEIGHT, MEAN, SCATTER, LEAN, SQUARES = range(5)


class Means(Summary):
    """The weighted means of some named values of each event, with their sampling variances.

    >>> means = Means("error")
    >>> means.add(Batch((np.zeros(2),), weights=np.array([1.0, 3.0])), error=[2.0, 6.0])
    >>> means.count, means["error"]
    (2, 5.0)
    """

    def __init__(self, *names: str) -> None:
        self._names = list(names)
        self._table = np.zeros((5, len(names)))  # replaced whole, so a reader needs no lock
        self.count = self.skipped = 0

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    @property
    def total_weight(self) -> float:
        """The sum of the events' weights."""
        return self._table.item(WEIGHT, 0)

    def __getitem__(self, name: str) -> float:
        return self.spread(name).value

    def spread(self, name: str) -> Spread:
        """A mean with its sampling variance, for `Accumulator.spreads`. NaN with no events."""
        weight, mean, scatter, _, squares = self._table[:, self._names.index(name)].tolist()
        if not weight:
            return Spread(math.nan, math.nan, "plain", thin=True)
        events = effective(weight, squares)
        variance = scatter / weight / weight * events / (events - 1) if events > 1 else math.nan
        return Spread(mean, variance, "plain", thin=events < MIN_CLASS_COUNT)

    def add(self, batch: Batch, **values: Any) -> None:
        """Count a batch, given a column of values for each name. Its skipped rows are left out."""
        columns = tuple(np.asarray(values[name], np.float64) for name in self._names)
        kept, skipped = batch._replace(columns=columns).kept()
        weights = np.ones(kept.size) if kept.weights is None else kept.weights.astype(np.float64)
        if total := weights.sum():
            rows, squares = np.array(kept.columns), weights * weights
            means = rows @ (weights / total)
            rows -= means[:, None]
            sums = total, means, (rows * rows) @ squares, rows @ squares, squares.sum()
            self._table = _pooled(self._table, np.array(np.broadcast_arrays(*sums)))
        self.count += kept.size
        self.skipped += skipped

    def check_merge(self, other: Any) -> None:
        if self._names != other._names:
            raise MergeError(f"The states keep the means of {self._names} and {other._names}.")

    def add_state(self, other: Self) -> None:
        self._table = _pooled(self._table, other._table)
        self.count += other.count
        self.skipped += other.skipped

    def scale(self, factor: float) -> None:
        self._table = self._table * np.array([factor, 1.0, *[factor * factor] * 3])[:, None]

    def dump(self) -> dict[str, Any]:
        counts = {"count": self.count, "skipped": self.skipped}
        return counts | {"names": list(self._names), "table": self._table.copy()}

    def restore(self, fields: dict[str, Any]) -> None:
        if fields["names"] != self._names:
            raise ValueError(f"it has the means of {fields['names']}, not of {self._names}")
        table = np.array(fields["table"], np.float64).reshape(self._table.shape)
        if (table[[WEIGHT, SCATTER, SQUARES]] < 0).any():
            raise ValueError("its means are malformed")
        self._table = table
        self.count, self.skipped = saved_count(fields["count"]), saved_count(fields["skipped"])


def _pooled(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Two tables as one: move each one's sums to the common mean, then add them."""
    if not (a[WEIGHT, 0] and b[WEIGHT, 0]):
        return (a if a[WEIGHT, 0] else b).copy()
    table = a + b
    table[MEAN] = a[MEAN] + (b[MEAN] - a[MEAN]) * (b[WEIGHT] / table[WEIGHT])
    for side in (a, b):
        offset = side[MEAN] - table[MEAN]
        table[SCATTER] += offset * (2.0 * side[LEAN] + offset * side[SQUARES])
        table[LEAN] += offset * side[SQUARES]
    table[SCATTER] = np.maximum(table[SCATTER], 0.0)
    return table
