"""The sampling variance of a binary classifier's figures, from one reading of its state."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core import layout as at
from ..formulas.intervals import Spread, confusion_spreads, effective, is_thin, proportion
from ..formulas.ranking import roc_auc_with_bounds
from ..formulas.variances import delong, probability_variances

if TYPE_CHECKING:
    from .binary import BinaryMetrics

_OF_PROBABILITIES = (
    "log_loss",
    "brier_score",
    "normalized_entropy",
    "actual_rate",
    "predicted_rate",
    "calibration_ratio",
)


def binary_spreads(state: BinaryMetrics) -> dict[str, Spread]:
    """The caller holds the state's lock."""
    bins = state.bins()
    tn, fp, fn, tp = counts = state._sums()[:4]
    tn2, fp2, fn2, tp2 = squares = tuple(state._state[at.CONFUSION_SQUARES :][:4].tolist())
    negatives, positives = effective(tn + fp, tn2 + fp2), effective(fn + tp, fn2 + tp2)
    thin = is_thin(negatives, state._field(at.NEGATIVE_COUNT)) or is_thin(
        positives, state._field(at.POSITIVE_COUNT)
    )
    auc = roc_auc_with_bounds(bins)[0]
    spreads = {} if state.threshold is None else confusion_spreads(counts, squares)
    if state.score_type != "rank":
        known = state.figures(_OF_PROBABILITIES)
        variances = probability_variances(bins, state.score_type == "logit", known)
        spreads |= {name: Spread(known[name], variances[name], "log", thin) for name in variances}
        spreads["predicted_rate"] = spreads["predicted_rate"]._replace(scale="logit")
        spreads["brier_score"] = spreads["brier_score"]._replace(scale="logit")
    spreads["actual_rate"] = proportion(fn + tp, tn + fp, fn2 + tp2, tn2 + fp2)
    spreads["roc_auc"] = Spread(auc, delong(bins, auc), "logit", thin, min(negatives, positives))
    return spreads
