"""Matplotlib plots: `streammetrics.plot.roc(state)` and the like. They need the "plot" extra."""

from .render.plot import (
    calibration,
    confusion_matrix,
    distribution,
    gain,
    over_time,
    precision_recall,
    roc,
    thresholds,
)

__all__ = [
    "calibration",
    "confusion_matrix",
    "distribution",
    "gain",
    "over_time",
    "precision_recall",
    "roc",
    "thresholds",
]
