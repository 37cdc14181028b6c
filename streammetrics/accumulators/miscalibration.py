"""Predicted rates that are far from the actual one, and what down-sampling has to do with it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..core.errors import Setting

GROSS = 1.5  # a factor between the predicted and the actual rate
_STANDARD_ERRORS = 3.0


class Miscalibration(NamedTuple):
    ratio: float  # the predicted rate over the actual one
    negative_sampling_rate: float

    @property
    def extent(self) -> str:
        return f"predicts {self.ratio:.3g} times the actual rate"

    @property
    def cause(self) -> str:
        """The mistake with down-sampling that would explain it, if one would."""
        setting, is_corrected = Setting("negative_sampling_rate"), self.negative_sampling_rate < 1
        if is_corrected and self.ratio < 1.0:
            return (
                "If these events were down-sampled like the training data, leave out " + setting
            ) + (
                ", or give each negative a weight of "
                f"{1 / self.negative_sampling_rate:.6g}. If the scores are already corrected, "
                "leave it out."
            )
        if not is_corrected and self.ratio > 1.0:
            return "If a model trained on a share of the negatives, give that as " + setting + "."
        return ""


def gross_miscalibration(state: Any) -> Miscalibration | None:
    """How a `BinaryMetrics` is off by more than `GROSS` and noise, if it is."""
    if state.score_type == "rank" or not min(counts := state.effective_counts()) > 0:
        return None
    # The relative error of a count of positives is one over its root.
    limit = GROSS * math.exp(_STANDARD_ERRORS / math.sqrt(counts[1]))
    ratio = state.calibration_ratio()
    if ratio > limit or ratio < 1.0 / limit:
        return Miscalibration(ratio, state.settings["negative_sampling_rate"])
    return None
