"""What can be said before labels arrive: `score_drift` and `estimate`."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..core.checks import check_threshold
from ..core.errors import Setting, StreamMetricsError
from ..core.report import jsonable
from ..formulas import confusion, drift, ranking
from ..formulas.bins import Bins, quantiles
from .binary import DEFAULT_THRESHOLDS
from .difference import overall_snapshot
from .histogram import REPORTED_QUANTILES

CAVEAT = (
    "These are estimates, not measurements. They assume that a score still means what it meant in "
    "the reference, so they cannot see a model that has become wrong about the same inputs."
)


@dataclass(frozen=True)
class Drift:
    """How far a distribution of scores has moved from a reference.

    `quantiles` maps a share of events to its score in the reference, and now.

    `p_value` is the Kolmogorov-Smirnov test's. On many events it is tiny for shifts too small to
    matter, so judge by size: a PSI under 0.1 is commonly called stable.
    """

    psi: float
    ks: float
    jensen_shannon: float
    p_value: float
    count: int
    reference_count: int
    quantiles: dict[float, tuple[float, float]]

    def to_dict(self) -> dict[str, Any]:
        """The same in JSON's types, with None for what is undefined."""
        return jsonable(asdict(self))


@dataclass(frozen=True)
class Estimate:
    """Metrics estimated from scores alone. `outside` is the share beyond the reference's range."""

    estimated_roc_auc: float
    estimated_precision: float
    estimated_recall: float
    estimated_actual_rate: float
    threshold: float | None
    count: int
    outside: float
    caveat: str = CAVEAT

    def to_dict(self) -> dict[str, Any]:
        """The same in JSON's types, with None for what is undefined."""
        return jsonable(asdict(self))

    def __str__(self) -> str:
        def shown(metric: float) -> str:
            return "undefined" if math.isnan(metric) else f"{metric:.3f}"

        metrics = f"AUC {shown(self.estimated_roc_auc)}"
        if self.threshold is not None:
            metrics += (
                f", precision {shown(self.estimated_precision)} and recall "
                f"{shown(self.estimated_recall)} at threshold {self.threshold:g}"
            )
        outside = f" {self.outside:.0%} of the scores lie outside the reference's range."
        return (
            f"Estimated from {self.count:,} scores without labels: {metrics}. {self.caveat}"
            + outside * (self.outside >= 0.01)
        )


def scored(*states: Any) -> list[Any]:
    """A snapshot of each state's score histogram. They must all hold one type of score."""
    histograms = []
    for state in map(overall_snapshot, states):
        histograms.append(state.score_histogram())
        if histograms[-1] is None:
            raise StreamMetricsError(
                f"A {type(state).__name__} has no single distribution of scores. "
                "Use a ScoreHistogram or a BinaryMetrics."
            )
    if len(kinds := dict.fromkeys(state.score_type for state in histograms)) > 1:
        raise StreamMetricsError(
            "The states differ in " + Setting("score_type") + f": {' and '.join(kinds)}."
        )
    return histograms


def score_drift(reference: Any, current: Any) -> Drift:
    """How far the scores in `current` have moved from those in `reference`. Labels play no part.

    PSI and the Jensen-Shannon distance are over the reference's deciles.

    >>> import streammetrics as sm
    >>> before, now = sm.ScoreHistogram(), sm.ScoreHistogram()
    >>> before.update_many(y_score=[0.1, 0.2, 0.3, 0.4])
    >>> now.update_many(y_score=[0.3, 0.4, 0.5, 0.6])
    >>> score_drift(before, now).ks
    0.5
    """
    from scipy.special import kolmogorov

    reference, current = scored(reference, current)
    before, now = reference.distribution(), current.distribution()
    both = (quantiles(bins, REPORTED_QUANTILES).tolist() for bins in (before, now))
    levels = dict(zip(REPORTED_QUANTILES, zip(*both, strict=True), strict=True))
    if not (len(before.low) and len(now.low)):
        return Drift(math.nan, math.nan, math.nan, math.nan, current.count, reference.count, levels)
    edges = drift.group_edges(before)
    shares = drift.group_shares(before, edges), drift.group_shares(now, edges)
    events = drift.effective_events(before), drift.effective_events(now)
    ks = drift.ks_distance(before, now)
    return Drift(
        psi=drift.psi(*shares, *events),
        ks=ks,
        jensen_shannon=drift.jensen_shannon(*shares),
        p_value=float(kolmogorov(ks * math.sqrt(math.prod(events) / sum(events)))),
        count=current.count,
        reference_count=reference.count,
        quantiles=levels,
    )


def estimate(reference: Any, current: Any, threshold: float | None = None) -> Estimate:
    """The AUC, precision and recall to expect of `current`, whose labels are not known yet.

    Its scores are calibrated on `reference`, which has labels and gives the default threshold.
    This follows a change in who is being scored. It cannot see a change in what a score means.

    >>> import streammetrics as sm
    >>> reference, now = sm.BinaryMetrics(), sm.ScoreHistogram()
    >>> reference.update_counts([10, 80], [100, 100], [0.3, 0.6])
    >>> now.update_many(y_score=[0.3, 0.3, 0.6])
    >>> round(estimate(reference, now).estimated_recall, 2)
    0.8
    """
    reference, current = scored(reference, current)
    if threshold is None:
        default = DEFAULT_THRESHOLDS.get(reference.score_type)
        threshold = reference.settings.get("threshold", default)
    else:
        threshold = check_threshold(threshold, reference.score_type)
    known, now = reference.bins(), current.distribution()
    if not (known.positives.any() and known.negatives.any()):
        raise StreamMetricsError("The reference needs labelled events of both classes.")
    expected = drift.expected_labels(known, now)
    counts = [math.nan] * 4 if threshold is None else ranking.confusion_at(expected, threshold)[1]
    return Estimate(
        estimated_roc_auc=ranking.roc_auc_with_bounds(expected)[0],
        estimated_precision=confusion.precision(*counts),
        estimated_recall=confusion.recall(*counts),
        estimated_actual_rate=_share(expected.positives, now),
        threshold=threshold,
        count=current.count,
        outside=_share(now.mass[(now.high < known.low[0]) | (now.low > known.high[-1])], now),
    )


def _share(weights: np.ndarray, of: Bins) -> float:
    return confusion.ratio(float(weights.sum()), float(of.mass.sum()))
