"""`GroupedAUC`: how well a model ranks each user's own events."""

from __future__ import annotations

import math
from array import array
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np

from ..accumulators.binary import BinaryMetrics
from ..core.accumulator import Accumulator
from ..core.batch import Batch
from ..core.checks import MAX_WEIGHT, all_within, missing_error, skipped_events
from ..core.columns import check_lengths, factorize, is_missing, scalar
from ..core.errors import InputError, MergeError, Setting, StreamMetricsError
from ..core.figures import RANKING, figure
from ..core.inputs import BINARY_LABEL, SCORE, Input
from ..core.report import Report
from ..core.state import contiguous
from ..formulas.bins import Floats
from ..formulas.confusion import ratio
from ..formulas.grouped import EVENTS, NEGATIVES, POSITIVES, WINS, group_sums
from .grouping import first_rows

MAX_EVENTS = 2**31 - 1  # so that a group's number fits in 32 bits
_TYPES = {"groups": np.int32, "labels": np.uint8, "scores": np.float64, "weights": np.float64}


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

    def __init__(
        self, pos_label: Hashable = None, *, missing: str = "error", max_events: int = 50_000_000
    ) -> None:
        super().__init__()
        if not isinstance(max_events, int | np.integer) or not 0 < max_events <= MAX_EVENTS:
            raise StreamMetricsError(
                Setting("max_events")
                + f" is {max_events!r}, not a whole number from 1 to {MAX_EVENTS:,}."
            )
        self._max_events = int(max_events)
        self._pooled = BinaryMetrics(None, pos_label, "rank", missing=missing)
        self._missing = missing
        self._code_of: dict[Hashable, int] = {}
        # `weights` stays empty while every event's is 1.
        self._columns: dict[str, Any] = {
            name: array(np.dtype(kind).char) for name, kind in _TYPES.items()
        }
        self._sums: Floats | None = None

    @property
    def settings(self) -> dict[str, Any]:
        pos_label = self._pooled.settings["pos_label"]
        return {"pos_label": pos_label, "missing": self._missing, "max_events": self._max_events}

    @property
    def count(self) -> int:
        return len(self._columns["scores"])

    @property
    def skipped(self) -> int:
        return self._pooled.skipped

    @property
    def nbytes(self) -> int:
        """The memory that the events take, without the groups' names."""
        return self._pooled.nbytes + sum(len(c) * c.itemsize for c in self._columns.values())

    @property
    def label_space(self) -> list[Hashable]:
        return self._pooled.label_space

    def admit_labels(self, labels: Iterable[Hashable]) -> None:
        self._pooled.admit_labels(labels)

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
        group = scalar(group)
        if not isinstance(group, Hashable):
            raise InputError("group", group, "not a name", remedy="For many, call update_many.")
        with self._lock:
            label, score, weight, labels = self._pooled._check_one(y_true, y_score, sample_weight)
            if is_missing(group) and self._missing == "error":
                raise missing_error("group", None)
            if label is None or is_missing(group):
                self._pooled.update(y_true, None)
                return
            self._check_room(1)
            self._pooled.update(label, score, weight)
            groups, is_positive, scores, weights = self._columns.values()
            if weights or weight != 1.0:
                self._fill_weights()
                weights.append(weight)
            groups.append(self._code_of.setdefault(group, len(self._code_of)))
            is_positive.append(label == labels.positive)
            scores.append(score)
            self._sums = None

    def check(self, y_true: Any, y_score: Any, sample_weight: Any = None, *, group: Any) -> Batch:
        batch = self._pooled.check(y_true, y_score, sample_weight)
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
            self._extend(names, codes, labels, scores, weights)

    def _fill_weights(self) -> None:
        weights = self._columns["weights"]
        weights.extend(array("d", [1.0]) * (self.count - len(weights)))

    def _extend(
        self, names: list[Any], codes: np.ndarray, labels: Any, scores: Any, weights: Any
    ) -> None:
        # A wrapper hands over a few rows with the names of a whole batch, so look up only theirs.
        used = codes[first_rows(contiguous(codes, np.int32), len(names), False)]
        code_of, ours = self._code_of, np.empty(len(names), np.int32)
        ours[used] = [code_of.setdefault(names[code], len(code_of)) for code in used.tolist()]
        given = {"groups": ours[codes], "labels": labels, "scores": scores}
        if weights is not None or self._columns["weights"]:
            self._fill_weights()
            given["weights"] = np.ones(len(codes)) if weights is None else weights
        for name, values in given.items():
            self._columns[name].frombytes(np.asarray(values, _TYPES[name]).tobytes())
        self._sums = None

    def _views(self) -> tuple[np.ndarray, np.ndarray, Floats, Floats | None]:
        """The columns cannot grow while these last, so they must not outlive the lock."""
        groups, labels, scores, weights = (
            np.frombuffer(self._columns[name], kind) for name, kind in _TYPES.items()
        )
        return groups, labels, scores, weights if len(weights) else None

    def scale(self, factor: float) -> None:
        with self._lock:
            self._pooled.scale(factor)
            self._fill_weights()
            np.frombuffer(self._columns["weights"])[:] *= factor
            self._sums = None

    def _by_group(self) -> tuple[Floats, Floats]:
        """Each group's sums, and its AUC or NaN."""
        with self._lock:
            if self._sums is None:
                self._sums = group_sums(*self._views(), len(self._code_of))
            sums = self._sums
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
            return dict(zip(self._code_of, self._by_group()[1].tolist(), strict=True))

    def report(self) -> Report:
        state = self.copy()
        report = Report(state, "Ranking within groups", state.figures())
        groups, ranked = len(state._code_of), int(np.isfinite(state._by_group()[1]).sum())
        report.details = {"groups": groups, "groups_with_auc": ranked}
        if ranked < groups:
            report.notes = [
                f"{groups - ranked:,} of {groups:,} groups have only one class, so they have no "
                "AUC and are left out."
            ]
        return report

    def check_merge(self, other: Any) -> None:
        super().check_merge(other)
        self._pooled.check_merge(other._pooled)
        self._check_room(other.count, MergeError)

    def _merge(self, other: Self) -> None:
        self._pooled._merge(other._pooled)
        self._extend(list(other._code_of), *other._views())

    def _dump(self) -> dict[str, Any]:
        events = [None if column is None else column.copy() for column in self._views()]
        return {"pooled": self._pooled.copy(), "names": list(self._code_of), "events": events}

    def _restore(self, fields: dict[str, Any]) -> None:
        self._pooled.merge(fields["pooled"])
        groups, labels, scores, weights = fields["events"]
        check_lengths(groups=groups, labels=labels, scores=scores, weights=weights)
        is_valid = weights is None or all_within(weights.reshape(len(groups)), 0.0, MAX_WEIGHT)
        is_valid &= ((groups >= 0) & (groups < len(fields["names"]))).all()  # kernels trust them
        if not (is_valid and np.isin(labels, (0, 1)).all() and groups.ndim == labels.ndim == 1):
            raise ValueError("its events are malformed")
        self._check_room(len(groups))
        self._extend(fields["names"], groups, labels, scores.reshape(len(groups)), weights)
