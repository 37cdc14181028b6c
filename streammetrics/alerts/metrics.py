"""The metrics that rules can name: a state's own, its served model's, and two derived ones."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any

import numpy as np

from ..core.errors import StreamMetricsError
from ..core.figures import RANKING, THRESHOLD, Figure, NotApplicableError
from ..formulas.intervals import MIN_CLASS_COUNT, Spread, effective

FLAG_RATE = "flag_rate"
_QUANTILES = {"low_score": 0.05, "median_score": 0.5, "high_score": 0.95}
LABEL_FREE = (FLAG_RATE, "predicted_rate", *_QUANTILES)
CHANCE = {"roc_auc": 0.5}  # what a model with no skill gets, whatever the data
IDEAL = {"calibration_ratio": 1.0}  # of metrics for which neither higher nor lower is better
_RECALL_AT_FPR = re.compile(r"recall_at_fpr(?:\((.*)\))?")
_FLAG_INPUTS = {"actual_rate", "recall", "false_positive_rate"}


def describe_metric(state: Any, name: str) -> Figure:
    """Its title and its better direction. `state` is a plain one."""
    if name in state.FIGURES:
        return state.FIGURES[name]
    if _is_served(state, name):
        return state.served_scores().FIGURES[name]
    if name == FLAG_RATE and state.FIGURES.keys() >= _FLAG_INPUTS:
        return Figure("Flag rate", THRESHOLD, None)
    if (fpr := _parse_fpr(name)) is not None:
        return Figure(f"Recall at {100 * fpr:g}% false positives", RANKING, "higher")
    known = [*state.FIGURES, *[FLAG_RATE] * (state.FIGURES.keys() >= _FLAG_INPUTS)]
    known += ["recall_at_fpr(RATE)"] * (state.served_scores() is not None)
    raise StreamMetricsError(f"{name!r} is not a metric. Choose from: {', '.join(known)}.")


def read_metric(state: Any, name: str) -> float:
    """Raises an error that says why, if such states do not give it."""
    state = state.served_scores() if _is_served(state, name) else state
    return state.figures([name])[name] if name in state.FIGURES else _derive(state, name).value


def read_label_free(state: Any) -> dict[str, float]:
    """What a plain state says of its events, whatever their labels are."""
    count, skipped = state.count, state.skipped
    found = {"count": count, "skipped": skipped, "skipped_share": skipped / (count + skipped or 1)}
    for name in ("predicted_rate", FLAG_RATE) if count else ():
        with contextlib.suppress(StreamMetricsError):  # as where scores are ranks
            found[name] = read_metric(state, name)
    if count and (scores := state.score_histogram()) is not None:
        found |= {name: scores.quantile(share) for name, share in _QUANTILES.items()}
    return found


def read_spreads(state: Any, *names: str) -> dict[str, Spread]:
    """The state's `spreads` and those of the named metrics, allowing for a coarse histogram."""
    spreads, known = dict(state.spreads()), state.approximations()
    for name, spread in spreads.items():
        if bounds := known.get(f"{name}_bounds"):
            blur = ((bounds[1] - bounds[0]) / 8.0) ** 2
            spreads[name] = spread._replace(variance=spread.variance + blur)
    if any(_is_served(state, name) for name in names):
        spreads = read_spreads(state.served_scores()) | spreads
    derived = (name for name in names if name not in state.FIGURES and name not in spreads)
    return spreads | {name: _derive(state, name) for name in derived}


def _is_served(state: Any, name: str) -> bool:
    """Whether a metric with an interval is not the state's own, but that of its served model."""
    if name in state.FIGURES or (served := state.served_scores()) is None:
        return False
    return name in served.FIGURES and name in served.empty().spreads()


def is_near_chance(name: str, value: float, usual: float) -> bool:
    """Whether a value is nearer to chance than to the usual one."""
    return name in CHANCE and value < (CHANCE[name] + usual) / 2


def _parse_fpr(name: str) -> float | None:
    if not (said := _RECALL_AT_FPR.fullmatch(name)):
        return None
    text = said[1] or ""
    try:
        fpr = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        fpr = math.nan
    if not 0.0 < fpr < 1.0:
        raise StreamMetricsError(
            f"{name!r} needs a false-positive rate between 0 and 1, as in recall_at_fpr(0.01)."
        )
    return fpr


def _derive(state: Any, name: str) -> Spread:
    describe_metric(state, name)
    fpr = _parse_fpr(name)
    return _flag_rate(state) if fpr is None else _recall_at_fpr(state.served_scores(), fpr)


def _flag_rate(state: Any) -> Spread:
    known = state.figures(_FLAG_INPUTS)
    shares = 1.0 - known["actual_rate"], known["actual_rate"]
    flagged = known["false_positive_rate"], known["recall"]
    rate = sum(share * own for share, own in zip(shares, flagged, strict=True) if share)
    counts = zip(
        shares, state.effective_counts() or [share * state.count for share in shares], strict=True
    )
    trials = effective(1.0, sum(share * share / count for share, count in counts if count))
    variance = rate * (1.0 - rate) / trials if trials else math.nan
    return Spread(rate, variance, "share", trials < MIN_CLASS_COUNT, trials)


def _recall_at_fpr(scores: Any, fpr: float) -> Spread:
    """Its variance is binomial, plus the threshold's own error times the ROC curve's slope."""
    if scores is None:
        raise NotApplicableError("recall_at_fpr needs a model with one score for each event.")
    recall = scores.recall_at_fpr(fpr)
    negatives, positives = scores.effective_counts() or (0.0, 0.0)
    if math.isnan(recall) or not (negatives and positives):
        return Spread(math.nan, math.nan, "share", thin=True)
    reach = min(fpr, 1.0 - fpr) / 2.0
    low, high = np.interp([fpr - reach, fpr + reach], *scores.roc_curve()[:2])
    slope = float(high - low) / (2.0 * reach)
    variance = recall * (1.0 - recall) / positives + slope**2 * fpr * (1.0 - fpr) / negatives
    return Spread(recall, variance, "share", positives < MIN_CLASS_COUNT, positives)
