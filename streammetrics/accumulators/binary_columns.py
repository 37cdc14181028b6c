"""`BinaryColumns`: the metrics of many slices or windows at once, with no object for each."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..core import layout as at
from ..core.figures import NotApplicableError
from ..core.histogram import read_bins
from ..core.layout import State
from ..core.rows import Readings, rows_of
from ..formulas import calibration, ranking
from ..formulas.bins import Bins, Floats
from ..formulas.intervals import CONFIDENCE, Interval, z_of
from .binary_figures import BinaryFigures
from .ranking import TOP_SHARE


class BinaryColumns(BinaryFigures):
    """Fitted kernel states, whose sums are arrays with an entry for each."""

    def __init__(self, states: list[State], score_type: str, threshold: float | None) -> None:
        self._states, self._score_type, self._threshold = states, score_type, threshold
        self._headers = np.array([state[: at.HEADER] for state in states]).T.copy()
        self._ints, self._sum_columns = self._headers.view(np.int64), (*self._headers[at.TN :][:7],)

    def _sums(self) -> tuple[Floats, ...]:
        return self._sum_columns

    def _squares(self) -> tuple[Floats, ...]:
        return (*self._headers[at.CONFUSION_SQUARES :][:4],)

    def class_counts(self) -> tuple[Any, Any]:
        return self._ints[at.NEGATIVE_COUNT], self._ints[at.POSITIVE_COUNT]

    def _at_one_moment(self, read: Callable[[Any], Any]) -> Any:
        return read(self)

    @np.errstate(all="ignore")  # both sides of a `where` are worked out
    def read(self, names: Iterable[str]) -> Readings:
        """The counts, the bounds of the AUC, and those of these metrics that apply."""
        auc, low, high, precision, ks, gain, error = self._map_bins(self._read_bins)
        of_bins = {
            "roc_auc": auc,
            "average_precision": precision,
            "ks": ks,
            "lift": gain / TOP_SHARE,
        }
        if self._score_type != "rank":
            of_bins["expected_calibration_error"] = error
        columns = {"count": sum(self.class_counts()), "skipped": self._ints[at.SKIPPED]}
        for name in names:
            with contextlib.suppress(NotApplicableError):
                columns[name] = of_bins[name] if name in of_bins else getattr(self, name)()
        lists = {name: column.tolist() for name, column in columns.items()}
        rows = rows_of(lists | {"roc_auc_bounds": _pair(low, high)})
        weights = list(map(math.fsum, self._headers[at.TN : at.TP + 1].T.tolist()))
        return Readings(rows, weights, _pair(*self.base_rates()))

    def _read_bins(self, bins: Bins) -> tuple[float, ...]:
        error = math.nan
        if self._score_type != "rank":
            error = calibration.expected_calibration_error(self._of_probabilities(bins))
        return (
            *ranking.roc_auc_with_bounds(bins),
            ranking.average_precision(bins),
            ranking.ks(bins),
            ranking.gain(bins, TOP_SHARE),
            error,
        )

    @np.errstate(all="ignore")
    def intervals(self) -> list[dict[str, Interval]]:
        known, z = self._known(), z_of(CONFIDENCE)
        each_known = np.reshape(known, (len(known), len(self._states))).T.copy()
        spreads = self._spreads_from(self._map_bins(self._read_errors, each_known), known)
        return rows_of(
            {
                name: map(Interval, _pair(*spread.ends(z)), np.asarray(spread.thin).tolist())
                for name, spread in spreads.items()
            }
        )

    def _map_bins(self, read: Callable[..., tuple[float, ...]], *others: Any) -> Floats:
        """A column for each number that `read` gives of one state's bins."""
        return np.array(list(map(read, map(read_bins, self._states), *others))).T

    def bins(self) -> Any:
        raise NotApplicableError("Each state has bins of its own.")


def _pair(first: Any, second: Any) -> list[tuple[float, float]]:
    return list(zip(first.tolist(), second.tolist(), strict=True))
