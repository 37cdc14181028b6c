"""`GroupedAUC` (GAUC): how well a model ranks each user's own events."""

from __future__ import annotations

import math
from array import array
from collections.abc import Hashable
from typing import Any, Self

import numpy as np

from ..accumulators.binary import BinaryMetrics
from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.checks import MAX_WEIGHT, all_within, skipped_events
from ..core.columns import as_hashable, check_lengths, factorize, is_missing
from ..core.errors import MergeError, Setting, StreamMetricsError
from ..core.figures import RANKING, figure
from ..core.inputs import BINARY_LABEL, SCORE, Input
from ..core.report import Report
from ..core.state import contiguous
from ..core.summary import SubState, Summary
from ..formulas.bins import Floats
from ..formulas.confusion import ratio
from ..formulas.grouped import EVENTS, NEGATIVES, POSITIVES, WINS, group_sums
from .grouping import first_rows

MAX_EVENTS = 2**31 - 1  # so that a group's number fits in 32 bits
_TYPES = {"groups": np.int32, "labels": np.uint8, "scores": np.float64, "weights": np.float64}


class _GroupedEvents(Summary):
    """Every event, in columns that grow. `weights` stays empty while every event's is 1."""

    def __init__(self) -> None:
        self.code_of: dict[Hashable, int] = {}
        self._columns: dict[str, Any] = {
            name: array(np.dtype(kind).char) for name, kind in _TYPES.items()
        }
        self._sums: Floats | None = None

    def __len__(self) -> int:
        return len(self._columns["scores"])

    @property
    def nbytes(self) -> int:
        """Without the groups' names."""
        return sum(len(column) * column.itemsize for column in self._columns.values())

    def add(
        self, names: list[Any], codes: np.ndarray, labels: Any, scores: Any, weights: Any
    ) -> None:
        # A wrapper hands over a few rows with the names of a whole batch, so look up only theirs.
        used = codes[first_rows(contiguous(codes, np.int32), len(names), False)]
        code_of, ours = self.code_of, np.empty(len(names), np.int32)
        ours[used] = [code_of.setdefault(names[code], len(code_of)) for code in used.tolist()]
        given = {"groups": ours[codes], "labels": labels, "scores": scores}
        if weights is not None or self._columns["weights"]:
            self._fill_weights()
            given["weights"] = np.ones(len(codes)) if weights is None else weights
        for name, values in given.items():
            self._columns[name].frombytes(np.asarray(values, _TYPES[name]).tobytes())
        self._sums = None

    def _fill_weights(self) -> None:
        weights = self._columns["weights"]
        weights.extend(array("d", [1.0]) * (len(self) - len(weights)))

    def _views(self) -> tuple[np.ndarray, np.ndarray, Floats, Floats | None]:
        """The columns cannot grow while these last, so they must not outlive the lock."""
        groups, labels, scores, weights = (
            np.frombuffer(self._columns[name], kind) for name, kind in _TYPES.items()
        )
        return groups, labels, scores, weights if len(weights) else None

    def sums(self) -> Floats:
        """A row for each group, as `group_sums` gives it."""
        if self._sums is None:
            self._sums = group_sums(*self._views(), len(self.code_of))
        return self._sums

    def add_state(self, other: Self) -> None:
        self.add(list(other.code_of), *other._views())

    def scale(self, factor: float) -> None:
        self._fill_weights()
        np.frombuffer(self._columns["weights"])[:] *= factor
        self._sums = None

    def dump(self) -> dict[str, Any]:
        events = [None if column is None else column.copy() for column in self._views()]
        return {"names": list(self.code_of), "events": events}

    def restore(self, fields: dict[str, Any]) -> None:
        groups, labels, scores, weights = fields["events"]
        check_lengths(groups=groups, labels=labels, scores=scores, weights=weights)
        is_valid = weights is None or all_within(weights.reshape(len(groups)), 0.0, MAX_WEIGHT)
        is_valid &= ((groups >= 0) & (groups < len(fields["names"]))).all()  # kernels trust them
        if not (is_valid and np.isin(labels, (0, 1)).all() and groups.ndim == labels.ndim == 1):
            raise ValueError("its events are malformed")
        self.add(fields["names"], groups, labels, scores.reshape(len(groups)), weights)


class GroupedAUC(Accumulator):
    """The mean of each group's exact AUC, weighted by its impressions. A group is usually a user.

    Groups with one class have no AUC and are left out. A group's events may be spread over any
    batches and shards. The price is that every event is kept: 13 bytes, or 21 with weights, and
    about 150 bytes for each group. An update or a merge that would pass `max_events` is refused.

    >>> m = GroupedAUC()
    >>> m.update_many([0, 1, 0, 1], [0.1, 0.2, 0.8, 0.9], group=["ann", "ann", "bo", "bo"])
    >>> m.grouped_auc(), m.roc_auc()
    (1.0, 0.75)
    """

    inputs = (BINARY_LABEL, SCORE, Input("group", "group", "key", keyword=True))
    headline = ("grouped_auc", "roc_auc", "grouped_share")

    _pooled = SubState[BinaryMetrics]()
    _events = SubState[_GroupedEvents]()

    def __init__(
        self, pos_label: Hashable = None, *, missing: str = "error", max_events: int = 50_000_000
    ) -> None:
        if not isinstance(max_events, int | np.integer) or not 0 < max_events <= MAX_EVENTS:
            raise StreamMetricsError(
                Setting("max_events")
                + f" is {max_events!r}, not a whole number from 1 to {MAX_EVENTS:,}."
            )
        self._max_events = int(max_events)
        pooled, events = BinaryMetrics(None, pos_label, "rank", missing=missing), _GroupedEvents()
        pos_label = pooled.settings["pos_label"]
        super().__init__(pos_label=pos_label, missing=missing, max_events=self._max_events)
        self._pooled, self._events = pooled, events
        self._row_of, self._count_kept = pooled.as_row, events.__len__  # a sub-state would flush

    @property
    def room(self) -> int:
        return self._max_events - self.count

    def _check_room(self, to_come: int, error: type[Exception] = StreamMetricsError) -> None:
        if self.count + to_come > self._max_events:
            raise error(
                f"GroupedAUC keeps every event. It holds {self.count:,}, and {to_come:,} more "
                "would pass "
                + Setting("max_events")
                + f" ({self._max_events:,}), so none were taken. Raise that, "
                "take a sample of the groups, or wrap it in Rolling."
            )

    def update(self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, *, group: Any) -> None:
        """Count one event."""
        with self._lock:
            if self._count_kept() + len(self._buffer) < self._max_events:
                return super().update(y_true, y_score, sample_weight, group=group)
            self._update_alone(y_true, y_score, sample_weight, group=group)

    def as_row(
        self, y_true: Any, y_score: Any, sample_weight: Any = 1.0, *, group: Any
    ) -> tuple[Any, ...] | None:
        if type(group) not in (str, int):
            group = as_hashable(group, "group", "a name")
            if is_missing(group) and self._missing == "error":
                return None
        row = self._row_of(y_true, y_score, sample_weight)
        return row and (row[0], row[1], group, row[2])

    def check(self, y_true: Any, y_score: Any, sample_weight: Any = None, *, group: Any) -> Batch:
        batch = self._pooled.check(y_true, y_score, sample_weight)
        if type(group) is list and group and type(group[0]) in (int, float, bool):
            group = np.fromiter(group, object, len(group))  # as floats, long ids would collide
        codes, names = factorize(group, "group")
        check_lengths(y_score=batch.columns[1], group=codes)
        skipped = skipped_events(self._missing, group=codes < 0)
        if batch.skipped is not None:
            skipped = batch.skipped if skipped is None else skipped | batch.skipped
        self._check_room(batch.size - (0 if skipped is None else int(skipped.sum())))
        return Batch((*batch.columns, codes), batch.weights, skipped, None, (batch.context, names))

    def update_many(
        self, y_true: Any, y_score: Any, sample_weight: Any = None, *, group: Any
    ) -> None:
        """Count a batch, whole or not at all."""
        super().update_many(y_true, y_score, sample_weight, group=group)

    def add(self, batch: Batch) -> None:
        seen, names = batch.context
        (labels, scores, codes), weights, *_ = batch.kept()[0]
        with self._lock:
            self._pooled.add(batch._replace(columns=batch.columns[:2], context=seen))
            self._events.add(names, codes, labels, scores, weights)

    def limit_bins(self, max_bins: int) -> None:
        """Does nothing: every event is kept, so fewer bins would save little and blur the AUC."""

    def budget_bins(self, bins: int) -> None:
        """Does nothing, like `limit_bins`."""

    def _by_group(self) -> tuple[Floats, Floats]:
        """Each group's sums, and its AUC or NaN."""
        with self._lock:
            sums = self._events.sums()
        pairs = sums[:, NEGATIVES] * sums[:, POSITIVES]
        return sums, np.divide(sums[:, WINS], pairs, np.full(len(pairs), np.nan), where=pairs > 0)

    @figure("Grouped AUC", RANKING)
    def grouped_auc(self, weight_by: str = "impressions") -> float:
        """The groups' mean AUC, each weighted by its "impressions", "positives", or "equal"."""
        sums, aucs = self._by_group()
        shares = {
            "impressions": sums[:, NEGATIVES] + sums[:, POSITIVES],
            "positives": sums[:, POSITIVES],
            "equal": np.ones(len(sums)),
        }
        if weight_by not in shares:
            raise StreamMetricsError(f"weight_by is {weight_by!r}, not one of {', '.join(shares)}.")
        defined = ~np.isnan(aucs)
        share = shares[weight_by][defined]
        return ratio(math.fsum(share * aucs[defined]), math.fsum(share))

    @figure("ROC AUC", RANKING)
    def roc_auc(self) -> float:
        """The AUC of all the events together, which also rewards telling users apart."""
        return self._pooled.roc_auc()

    @figure("Share of events in groups with an AUC", RANKING, None)
    def grouped_share(self) -> float:
        """The share of the events that are in groups with both classes."""
        sums, aucs = self._by_group()
        return ratio(float(sums[~np.isnan(aucs), EVENTS].sum()), float(sums[:, EVENTS].sum()))

    def by_group(self) -> dict[Hashable, float]:
        """Each group's AUC, which is NaN for a group with one class."""
        with self._lock:
            return dict(zip(self._events.code_of, self._by_group()[1].tolist(), strict=True))

    def report(self) -> Report:
        state = self.copy()
        report = Report(state, "Ranking within groups", state.figures(), notes=state.caveats())
        groups, ranked = len(state._events.code_of), int(np.isfinite(state._by_group()[1]).sum())
        report.details = {"groups": groups, "groups_with_auc": ranked}
        if ranked < groups:
            report.notes += [
                f"{groups - ranked:,} of {groups:,} groups have only one class, so they have no "
                "AUC and are left out."
            ]
        return report

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        self._check_room(other.count, MergeError)

    def _dump(self) -> dict[str, Any]:
        """The format has the pooled state whole, and the events' fields beside it."""
        fields = super()._dump()
        events = fields.pop("events")
        return fields | {"pooled": self._pooled.copy()} | events

    def _restore(self, fields: dict[str, Any]) -> None:
        self._pooled.check_merge(pooled := fields["pooled"])
        self._check_room(pooled.count)
        super()._restore(fields | {"pooled": pooled.dump(), "events": fields})
        if len(self._events) != self.count:
            raise ValueError("its parts have counted different events")
