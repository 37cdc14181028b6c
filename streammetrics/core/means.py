"""`Means`: the sub-state of any metric that is a mean over events."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

from ..formulas.intervals import MIN_CLASS_COUNT, Spread, effective
from ..formulas.jit import kernel
from .batch import Batch
from .codec import saved_count
from .errors import MergeError
from .state import contiguous
from .summary import Summary

# The rows of the table, with weights w and deviations d from the mean: the sum of w, the mean, and
# the sums of w²·d², w²·d and w². Sums about the mean lose no precision to a large offset.
# The last row counts the events that a mean leaves out.
WEIGHT, MEAN, SCATTER, LEAN, SQUARES, UNDEFINED = range(6)
_POWERS = np.array((1, 0, 2, 2, 2, 0))  # of the weight, in each row
MAX_VALUE = 1e300  # the gap between two means must not overflow


class Means(Summary):
    """The weighted means of some named values of each event, with their sampling variances.

    A value that is NaN or infinite, as after a division by zero, would spoil its mean for good. It
    is left out of that one mean, and the report says how many were.

    >>> means = Means("error")
    >>> means.add(Batch((np.zeros(2),), weights=np.array([1.0, 3.0])), error=[2.0, 6.0])
    >>> means.count, means["error"]
    (2, 5.0)
    """

    def __init__(self, *names: str) -> None:
        self._names = list(names)
        self._table = np.zeros((6, len(names)))  # replaced whole, so a reader needs no lock
        self.total_weight = 0.0
        self.count = self.skipped = 0

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def __getitem__(self, name: str) -> float:
        return self.spread(name).value

    def spread(self, name: str) -> Spread:
        """A mean with its sampling variance, for `Accumulator.spreads`. NaN with no events."""
        weight, mean, scatter, _, squares, _ = self._table[:, self._names.index(name)].tolist()
        if not weight:
            return Spread(math.nan, math.nan, "plain", thin=True)
        events = effective(weight, squares)
        is_known = events > 1 and scatter < math.inf
        variance = scatter / weight / weight * events / (events - 1) if is_known else math.nan
        return Spread(mean, variance, "plain", thin=events < MIN_CLASS_COUNT)

    def add(self, batch: Batch, **values: Any) -> None:
        """Count a batch, given a column of values for each name. Its skipped rows are left out."""
        columns = tuple(np.asarray(values.get(name), np.float64) for name in self._names)
        if len(values) != len(columns) or {each.shape for each in columns} != {(batch.size,)}:
            raise TypeError(f"Means.add needs one value for each event, for each of {self._names}.")
        kept, skipped = batch._replace(columns=columns).kept()
        weights = np.ones(kept.size) if kept.weights is None else contiguous(kept.weights)
        table = np.array([_sums_of(contiguous(each), weights) for each in kept.columns]).T.copy()
        self._table = _pooled(self._table, table)
        self.total_weight += float(weights.sum())
        self.count += kept.size
        self.skipped += skipped

    def caveats(self) -> list[str]:
        return [
            f"The mean of {name!r} leaves out {count:,.0f} of {self.count:,} events, "
            "for which it is NaN or infinite."
            for name, count in zip(self._names, self._table[UNDEFINED], strict=True)
            if count
        ]

    def check_merge(self, other: Any) -> None:
        if self._names != other._names:
            raise MergeError(f"The states keep the means of {self._names} and {other._names}.")

    def add_state(self, other: Self) -> None:
        self._table = _pooled(self._table, other._table)
        self.total_weight += other.total_weight
        self.count += other.count
        self.skipped += other.skipped

    def scale(self, factor: float) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            self._table = self._table * (factor**_POWERS)[:, None]
        self.total_weight *= factor

    def dump(self) -> dict[str, Any]:
        counts = {"count": self.count, "skipped": self.skipped, "weight": self.total_weight}
        return counts | {"names": list(self._names), "table": self._table.copy()}

    def restore(self, fields: dict[str, Any]) -> None:
        if fields["names"] != self._names:
            raise ValueError(f"it has the means of {fields['names']}, not of {self._names}")
        table = np.array(fields["table"], np.float64).reshape(self._table.shape)
        weight = float(fields["weight"])
        is_finite = np.isfinite(table[[WEIGHT, MEAN, UNDEFINED]]).all() and 0 <= weight < math.inf
        if not is_finite or (table[[WEIGHT, SCATTER, SQUARES, UNDEFINED]] < 0).any():
            raise ValueError("its means are malformed")
        self._table, self.total_weight = table, weight
        self.count, self.skipped = saved_count(fields["count"]), saved_count(fields["skipped"])


@kernel()
def _sums_of(values: np.ndarray, weights: np.ndarray) -> tuple[float, ...]:
    """A column of the table, in three passes: the weight, the mean, and the sums about it."""
    total = mean = scatter = lean = squares = undefined = 0.0
    for i in range(len(values)):
        if abs(values[i]) <= MAX_VALUE:
            total += weights[i]
        elif weights[i]:
            undefined += 1.0
    origin = math.nan  # sums from the first value lose nothing to an offset that all share
    for i in range(len(values)):
        if abs(values[i]) <= MAX_VALUE and weights[i]:
            origin = values[i] if math.isnan(origin) else origin
            mean += (values[i] - origin) * (weights[i] / total)
    mean += origin if total else 0.0
    for i in range(len(values)):
        if abs(values[i]) <= MAX_VALUE:
            deviation = weights[i] * (values[i] - mean)
            scatter += deviation * deviation
            lean += weights[i] * deviation
            squares += weights[i] * weights[i]
    return total, mean, scatter, lean, squares, undefined


@kernel()
def _pooled(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Two tables as one: move each one's sums to the common mean, then add them."""
    table = a + b
    for i in range(a.shape[1]):
        heavy, light = (a, b) if a[WEIGHT, i] >= b[WEIGHT, i] else (b, a)
        table[MEAN, i] = heavy[MEAN, i]
        if not light[WEIGHT, i]:
            continue
        table[MEAN, i] += (light[MEAN, i] - heavy[MEAN, i]) * (light[WEIGHT, i] / table[WEIGHT, i])
        for side in (a, b):
            offset = side[MEAN, i] - table[MEAN, i]
            table[SCATTER, i] += offset * (2.0 * side[LEAN, i] + offset * side[SQUARES, i])
            table[LEAN, i] += offset * side[SQUARES, i]
        if table[SCATTER, i] < 0.0:  # by rounding
            table[SCATTER, i] = 0.0
    return table
