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
from ..formulas.bins import Floats
from ..formulas.intervals import CONFIDENCE, Interval, z_of
from .binary_figures import CALIBRATION_BINS, BinaryFigures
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
    def read(self, names: Iterable[str], intervals: bool) -> Readings:
        known = self._known()
        binned = self._read_bins(known, intervals)
        auc, (precision, ks, gain, *calibration_error), errors = binned
        of_bins = {"roc_auc": auc[0], "average_precision": precision, "ks": ks}
        of_bins["lift"] = gain / TOP_SHARE
        of_bins |= zip(["expected_calibration_error"], calibration_error, strict=False)
        columns = {"count": sum(self.class_counts()), "skipped": self._ints[at.SKIPPED]}
        for name in names:
            with contextlib.suppress(NotApplicableError):
                columns[name] = of_bins[name] if name in of_bins else getattr(self, name)()
        lists: dict[str, Any] = {name: column.tolist() for name, column in columns.items()}
        lists["roc_auc_bounds"] = _pair(*auc[1:])
        if intervals:
            z, spreads = z_of(CONFIDENCE), self._spreads_from(auc, errors, known)
            lists["intervals"] = rows_of(
                {
                    name: map(Interval, _pair(*spread.ends(z)), np.asarray(spread.thin).tolist())
                    for name, spread in spreads.items()
                }
            )
        weights = list(map(math.fsum, self._headers[at.TN : at.TP + 1].T.tolist()))
        return Readings(rows_of(lists), weights, _pair(*self.base_rates()))

    def _read_bins(self, known: list[Floats], intervals: bool) -> list[Floats]:
        """Columns of the AUC and its bounds, of the other metrics of bins, and of their errors."""
        aucs, others, errors = [], [], []
        each_known = np.reshape(known, (-1, len(self._states))).T.copy()
        for index, state in enumerate(self._states):
            bins = read_bins(state)
            aucs.append(auc := ranking.roc_auc_with_bounds(bins))
            found = [
                ranking.average_precision(bins),
                ranking.ks(bins),
                ranking.gain(bins, TOP_SHARE),
            ]
            if known:
                grouping = self._to_calibrate(bins, CALIBRATION_BINS, "quantile")
                found.append(calibration.expected_calibration_error(*grouping))
            others.append(found)
            if intervals:
                errors.append(self._read_errors(bins, auc, each_known[index]))
        return [np.array(each).T for each in (aucs, others, errors)]

    def bins(self) -> Any:
        raise NotApplicableError("Each state has bins of its own.")


def _pair(first: Any, second: Any) -> list[tuple[float, float]]:
    return list(zip(first.tolist(), second.tolist(), strict=True))
