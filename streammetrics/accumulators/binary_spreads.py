"""The sampling variance of a binary classifier's figures, from one reading of its state."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from ..core import layout as at
from ..formulas.intervals import (
    Spread,
    confusion_spreads,
    effective,
    is_thin,
    proportion,
    unevenness,
)
from ..formulas.ranking import roc_auc_with_bounds
from ..formulas.variances import delong, probability_variances

if TYPE_CHECKING:
    from .binary import BinaryMetrics

_SQUARES: Any = struct.Struct(f"{8 * at.CONFUSION_SQUARES}x4d").unpack_from
_OF_PROBABILITIES = (
    "log_loss",
    "brier_score",
    "normalized_entropy",
    "actual_rate",
    "predicted_rate",
    "calibration_ratio",
)


def effective_classes(state: BinaryMetrics) -> tuple[float, float]:
    """How many negatives and positives of equal weight would tell as much as the state's."""
    tn, fp, fn, tp = state._sums()[:4]
    tn2, fp2, fn2, tp2 = _SQUARES(state._state)
    return effective(tn + fp, tn2 + fp2), effective(fn + tp, fn2 + tp2)


def _class_counts(state: BinaryMetrics) -> tuple[int, int]:
    return state._field(at.NEGATIVE_COUNT), state._field(at.POSITIVE_COUNT)


def has_thin_class(state: BinaryMetrics) -> bool:
    return any(map(is_thin, effective_classes(state), _class_counts(state)))


def binary_spreads(state: BinaryMetrics) -> dict[str, Spread]:
    """The caller holds the state's lock."""
    bins = state.bins()
    tn, fp, fn, tp = counts = state._sums()[:4]
    tn2, fp2, fn2, tp2 = squares = _SQUARES(state._state)
    thin, classes = has_thin_class(state), effective_classes(state)
    uneven = max(map(unevenness, classes, _class_counts(state)))
    auc = roc_auc_with_bounds(bins)[0]
    spreads = {} if state.threshold is None else confusion_spreads(counts, squares, uneven)
    if state.score_type != "rank":
        known = state.figures(_OF_PROBABILITIES)
        variances = probability_variances(bins, state.score_type == "logit", known)
        spreads |= {name: Spread(known[name], variances[name], "log", thin) for name in variances}
        spreads["predicted_rate"] = spreads["predicted_rate"]._replace(scale="logit")
        spreads["brier_score"] = spreads["brier_score"]._replace(scale="logit")
    spreads["actual_rate"] = proportion(fn + tp, tn + fp, fn2 + tp2, tn2 + fp2, uneven)
    spreads["roc_auc"] = Spread(auc, delong(bins, auc), "logit", thin, min(classes))
    return spreads
