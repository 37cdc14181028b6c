"""Charts of states that keep scores. Each takes models by name, and draws them together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import StreamMetricsError
from ..core.figures import NotApplicableError
from ..core.report import Report
from ..formulas import calibration as calibrating
from ..formulas import ranking
from ..formulas.bins import Bins, Floats
from . import text
from .chart import FLOOR, Axis, Chart, Line, downsample, from_axis, score_axis, to_axis
from .thresholds import AT_THRESHOLD, tunable_scores

Models = Mapping[str, Any]

MAX_CURVES = 10
_UNIT = (-0.01, 1.01)
_BARS = 50


def models_of(report: Report, name: str = "") -> dict[str, Any]:
    """The states that a report's charts draw: its own, or the two that it compares."""
    state: Any = report.state
    if "names" not in report.details:
        return {name: state}
    first, second = map(text.label, report.details["names"])
    return {_of(name, first): state.a, _of(name, second + " (B)" * (first == second)): state.b}


def roc(models: Models) -> Chart:
    histograms, caption = _one_vs_rest(models)
    lines = [Line("Chance", np.array([0.0, 1.0]), np.array([0.0, 1.0]), dash=1)]
    for colour, (name, state) in enumerate(histograms.items()):
        fpr, tpr, thresholds = state.roc_curve()
        legend = _with_metric(name, "AUC", state.roc_auc())
        lines.append(_curve(legend, fpr, tpr, thresholds, colour))
    lines += _operating_point(models, "false_positive_rate", "recall")
    x, y = Axis("False-positive rate", limits=_UNIT), Axis("True-positive rate", limits=_UNIT)
    return Chart("roc", "ROC curve", x, y, lines, caption)


def precision_recall(models: Models) -> Chart:
    histograms, caption = _one_vs_rest(models)
    lines = []
    for colour, (name, state) in enumerate(histograms.items()):
        # The last point, a precision of 1 with nothing flagged, is only a convention.
        precision, recall, thresholds = state.precision_recall_curve()
        legend = _with_metric(name, "AP", state.average_precision())
        line = _curve(legend, recall[-2::-1], precision[-2::-1], thresholds[::-1], colour)
        if len(thresholds):
            line = line._replace(
                x=np.r_[0.0, line.x],
                y=np.r_[line.y[0], line.y],
                thresholds=np.r_[thresholds[-1], line.thresholds],
                shape="steps",
            )
        lines.append(line)
    if len(lines) == 1 and len(lines[0].y):
        lines.insert(0, Line("Chance", np.array([0.0, 1.0]), np.full(2, lines[0].y[-1]), dash=1))
    lines += _operating_point(models, "recall", "precision")
    # Where positives are rare, a few lucky events at the very top would flatten all the rest.
    top = max((line.y[line.x >= 0.01].max(initial=0) for line in lines), default=0)
    y = Axis("Precision", limits=(0, 1.15 * top) if 0 < top < 0.5 else _UNIT)
    x = Axis("Recall", limits=_UNIT)
    return Chart("precision-recall", "Precision and recall", x, y, lines, caption)


def gain(models: Models) -> Chart:
    histograms, caption = _one_vs_rest(models)
    lines = [Line("Chance", np.array([0.0, 1.0]), np.array([0.0, 1.0]), dash=1)]
    for colour, (name, state) in enumerate(histograms.items()):
        flagged, found, thresholds = state.gain_curve()
        lines.append(_curve(name or "Model", flagged, found, thresholds, colour))
    x = Axis("Share of events flagged", limits=_UNIT)
    y = Axis("Share of positives found", limits=_UNIT)
    return Chart("gain", "Cumulative gain", x, y, lines, caption)


def calibration(models: Models, n_bins: int = 10, strategy: str = "quantile") -> Chart:
    lines = []
    for colour, (name, state) in enumerate(models.items()):
        source = _probabilities(state)
        actual, predicted = source.calibration_curve(n_bins, strategy)
        legend = _with_metric(name, "ECE", source.expected_calibration_error(n_bins, strategy))
        lines.append(Line(legend, predicted, actual, colour, shape="points"))
    first = next(iter(models.values())).score_histogram()
    x, y, caption = Axis("Predicted probability", limits=_UNIT), Axis("Actual rate"), ""
    if first is not None:
        bins = first.bins()
        bins = calibrating.as_probabilities(bins) if first.score_type == "logit" else bins
        if score_axis("", bins, "probability").scale == "log":
            x = Axis(x.title, "log")
    else:
        x, y = x._replace(title="Probability of the top class"), Axis("Share correct")
    ends = np.array([0.0, 1.0])
    if x.scale == "log":
        drawn = np.concatenate([values for line in lines for values in (line.x, line.y)])
        shown = drawn[drawn >= FLOOR]
        ends = np.array([shown.min(initial=1) / 1.4, min(shown.max(initial=FLOOR) * 1.4, 1.0)])
        if len(shown) < len(drawn):
            caption = "Groups with a rate of zero are off the log axes."
            lines = [line._replace(x=np.where(line.x < FLOOR, np.nan, line.x)) for line in lines]
    lines.insert(0, Line("Calibrated", ends, ends, dash=1))
    y = x._replace(title=y.title)
    return Chart("calibration", "Calibration", x, y, lines, caption)


def distribution(models: Models) -> Chart:
    """Each class's scores as shares of that class, so that a rare one shows."""
    parts: list[tuple[str, Bins, Floats, int, int]] = []
    histograms = _histograms(models)
    for model, (name, state) in enumerate(histograms.items()):
        bins = state.distribution()
        classes = {"Negatives": bins.negatives, "Positives": bins.positives}
        if state.effective_counts() is None:  # some events have no label
            classes = {"All scores": bins.mass}
        for position, (title, weights) in enumerate(classes.items()):
            look = (position, 0) if len(models) == 1 else (model, len(classes) - 1 - position)
            if weights.any():
                parts.append((_of(name, title), bins, weights, *look))
    first = next(iter(histograms.values()))
    x = score_axis("Score", first.distribution(), first.score_type)
    lines = []
    if parts:
        places = [to_axis(bins.means(), x.scale) for _, bins, *_ in parts]
        edges = _edges(np.concatenate(places))
        for name, bins, weights, colour, dash in parts:
            ends = to_axis(np.column_stack((bins.low, bins.high)).ravel(), x.scale)
            shares = _bar_shares(edges, ends, weights)
            lines.append(Line(name, from_axis(edges, x.scale), shares, colour, dash, "bars"))
    return Chart("distribution", "Score distribution", x, Axis("Share of class"), lines)


def _bar_shares(edges: Floats, ends: Floats, weights: Floats) -> Floats:
    """Each bin is spread between its two `ends`, or coarse bins would make a comb of the bars."""
    below = np.repeat(np.r_[0.0, np.cumsum(weights) / weights.sum()], 2)[1:-1]
    # Scores beyond the ends of a log or logit axis join the outermost bars.
    inner = np.interp(edges[1:-1], np.clip(ends, edges[0], edges[-1]), below)
    return np.diff(np.r_[0.0, inner, 1.0])


def _edges(places: Floats) -> Floats:
    shown = places[np.isfinite(places)]
    low, high = (shown.min(), shown.max()) if len(shown) else (0.0, 0.0)
    room = 0.0 if high - low > 1e-9 * abs(high) else 0.01 * (abs(high) or 1.0)
    return np.linspace(low - room, high + room, _BARS + 1)


def by_threshold(models: Models, metrics: Sequence[str] = ("precision", "recall", "f1")) -> Chart:
    if unknown := [name for name in metrics if name not in AT_THRESHOLD]:
        raise StreamMetricsError(
            f"{unknown[0]!r} cannot be drawn against the threshold. "
            f"Choose from: {', '.join(AT_THRESHOLD)}."
        )
    histograms = _histograms(models)
    first = next(iter(histograms.values()))
    x, lines = score_axis("Threshold", first.bins(), first.score_type), []
    for model, (name, state) in enumerate(histograms.items()):
        points = ranking.sweep(state.bins())
        place = to_axis(points.thresholds, x.scale)
        shown = np.isfinite(place)
        for position, metric in enumerate(metrics):
            title, formula, _ = AT_THRESHOLD[metric]
            values = formula(*points.counts)[shown]
            kept = downsample(place[shown], values)
            look = (position, 0) if len(models) == 1 else (model, position)
            cuts = points.thresholds[shown][kept]
            # A threshold between two scores flags what the higher one does.
            lines.append(Line(_of(name, title), cuts[::-1], values[kept][::-1], *look, "steps"))
    threshold = _threshold(next(iter(models.values())))
    if threshold is not None and lines and len(lines[0].x) > 1:
        low, high = lines[0].x[[0, -1]]
        if low <= threshold <= high:
            cut = np.full(2, threshold)
            lines.append(Line(f"Threshold {threshold:g}", cut, np.array([0.0, 1.0]), dash=1))
    return Chart("thresholds", "Metrics by threshold", x, Axis("", limits=_UNIT), lines)


def _lacks(state: Any, what: str) -> NotApplicableError:
    return NotApplicableError(f"This chart needs {what}, which a {type(state).__name__} lacks.")


def _histograms(models: Models) -> Models:
    histograms = {name: state.score_histogram() for name, state in models.items()}
    for name, histogram in histograms.items():
        if histogram is None:
            raise _lacks(models[name], "one score for each event")
    return histograms


def _probabilities(state: Any) -> Any:
    """What has the calibration curve: the one histogram, or with many classes the state itself."""
    histogram = state.score_histogram()
    source = state if histogram is None else histogram
    if "expected_calibration_error" not in source.FIGURES or (
        histogram is None and not state.class_histograms()
    ):
        raise _lacks(state, "probabilities")
    return source


def _threshold(state: Any) -> float | None:
    scores = tunable_scores(state)
    return None if scores is None else scores.threshold


def _one_vs_rest(models: Models) -> tuple[Models, str]:
    """Each class of a many-class model as a model of its own, and a caption that says so."""
    binary, caption = {}, ""
    for name, state in models.items():
        if (histogram := state.score_histogram()) is not None:
            binary[name] = histogram
            continue
        if not (classes := state.class_histograms()):
            raise _lacks(state, "scores")
        aucs = {label: each.roc_auc() for label, each in classes.items()}
        shown = [label for label, auc in aucs.items() if not math.isnan(auc)]
        caption = "Each class against the rest."
        if len(shown) > MAX_CURVES:
            caption = f"Against the rest: the {MAX_CURVES} of {len(shown):,} with the lowest AUC."
            shown = sorted(shown, key=aucs.__getitem__)[:MAX_CURVES]
        binary |= {_of(name, text.label(label)): classes[label] for label in shown}
    return binary, caption


def _curve(name: str, x: Floats, y: Floats, thresholds: Floats, colour: int) -> Line:
    kept = downsample(x, y)
    return Line(name, x[kept], y[kept], colour, thresholds=thresholds[kept])


def _operating_point(models: Models, x: str, y: str) -> list[Line]:
    """Where a lone model's own threshold lies on its curve."""
    if len(models) != 1:
        return []
    (state,) = models.values()
    if (threshold := _threshold(state)) is None:
        return []
    point = np.array([[value] for value in state.score_histogram().figures((x, y)).values()])
    if np.isnan(point).any() or not point.any():
        return []
    return [Line(f"Threshold {threshold:g}", point[0], point[1], 0, shape="dot")]


def _with_metric(name: str, title: str, value: float) -> str:
    metric = f"{title} {text.number(value)}"
    return f"{text.shortened(name, 40)} ({metric})" if name else metric


def _of(name: str, part: str) -> str:
    return f"{name}: {part}" if name else part
