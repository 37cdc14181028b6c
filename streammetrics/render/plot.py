"""Matplotlib plots of states and reports.

Each takes one state or report, or a dict of them by name to overlay. It draws on `ax`, or on a
new figure, and returns the axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from ..core.accumulator import Accumulator
from ..core.errors import StreamMetricsError, import_extra
from ..core.figures import NotApplicableError
from ..core.report import Report
from . import curves, text, timeline
from .chart import Chart, Line, decades
from .heat import DARK_FROM, MAX_WRITTEN, heat

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@runtime_checkable
class Reporting(Protocol):
    """A state, or a label join into one."""

    def overall(self) -> Accumulator: ...
    def report(self) -> Report: ...


Model = Reporting | Report
Models = Model | dict[Any, Model]

_DASHES = ("-", "--", ":", "-.")
_LOOKS: dict[str, dict[str, Any]] = {
    "line": {},
    "steps": {"drawstyle": "steps-pre"},
    "points": {"marker": "o", "markersize": 4},
    "dot": {"marker": "o", "markersize": 7, "linestyle": "none"},
    "bars": {"drawstyle": "steps-post"},
}


def roc(models: Models, *, ax: Axes | None = None) -> Axes:
    """ROC curves with their AUC, and the diagonal. Many classes get a curve each.

    >>> import streammetrics as sm
    >>> m = sm.BinaryMetrics()
    >>> m.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> roc({"new": m}).get_legend().get_texts()[1].get_text()
    'new (AUC 0.7500)'
    """
    return _draw(curves.roc(_states(models)), ax)


def precision_recall(models: Models, *, ax: Axes | None = None) -> Axes:
    """Precision against recall, with the average precision."""
    return _draw(curves.precision_recall(_states(models)), ax)


def gain(models: Models, *, ax: Axes | None = None) -> Axes:
    """The share of positives found against the share of events flagged."""
    return _draw(curves.gain(_states(models)), ax)


def calibration(
    models: Models, n_bins: int = 10, strategy: str = "quantile", *, ax: Axes | None = None
) -> Axes:
    """The actual rate against the predicted one, on log axes where probabilities are small."""
    return _draw(curves.calibration(_states(models), n_bins, strategy), ax)


def distribution(models: Models, *, ax: Axes | None = None) -> Axes:
    """The scores of each class, on a log or logit axis where they crowd against 0 or 1."""
    return _draw(curves.distribution(_states(models)), ax)


def thresholds(
    models: Models,
    figures: str | Sequence[str] = ("precision", "recall", "f1"),
    *,
    ax: Axes | None = None,
) -> Axes:
    """Metrics against the threshold."""
    names = [figures] if isinstance(figures, str) else figures
    return _draw(curves.by_threshold(_states(models), names), ax)


def over_time(models: Models, figure: str = "roc_auc", *, ax: Axes | None = None) -> Axes:
    """A metric, or "count", for each window of a `Windowed`, with its interval as a band."""
    reports = {name: _report(model) for name, model in _named(models).items()}
    for report in reports.values():
        if "windows" not in report.tables:
            raise NotApplicableError("This chart needs windows. Count the events in a Windowed.")
        if figure != "count":
            report.state.figures([figure])  # refuses a name that is not a metric
    return _draw(timeline.over_time(reports, figure), ax)


def confusion_matrix(model: Model, *, ax: Axes | None = None) -> Axes:
    """A heat map with actual classes down and predicted across, shaded by share of the row."""
    if isinstance(model, dict):
        raise StreamMetricsError("Heat maps cannot overlay. Draw each model on an `ax` of its own.")
    matrix = _report(*_named(model).values()).matrix
    if matrix is None or not matrix.labels:
        raise NotApplicableError("This state has no confusion matrix to draw.")
    names, shares, cells, caption = heat(matrix)
    size = len(names)
    side = min(4.0 + 0.3 * size, 11.0)
    ax = ax or _new_axes(side + 0.6, side)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ticks = [_literal(text.shortened(name, 28)) for name in names]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(size), ticks, **(slant if size * max(map(len, ticks)) > 45 else {}))
    ax.set_yticks(range(size), ticks)
    ax.set(xlabel="Predicted", ylabel="Actual", title="Confusion matrix")
    if size < len(matrix.labels):
        ax.set_xlabel(f"Predicted\n{caption}")
    ax.grid(False)
    if size <= MAX_WRITTEN:
        for (row, column), share in np.ndenumerate(shares):
            if share or size <= 6:
                colour = "white" if share >= DARK_FROM else "black"
                font = "medium" if size <= 8 else "x-small"
                ax.text(
                    column, row, cells[row][column], c=colour, size=font, ha="center", va="center"
                )
    return ax


def _named(models: Models) -> dict[str, Any]:
    named: dict[str, Any] = {"": models}
    if isinstance(models, dict):
        named = {text.label(name): model for name, model in models.items()}
    if not named or not all(isinstance(each, Report | Reporting) for each in named.values()):
        raise StreamMetricsError(
            "A plot takes a state, a report, or a dict of them, such as {'old': a, 'new': b}."
        )
    return named


def _report(model: Any) -> Report:
    return model if isinstance(model, Report) else model.report()


def _states(models: Models) -> dict[str, Accumulator]:
    """Snapshots. Slices and windows are drawn as their total."""
    states: dict[str, Accumulator] = {}
    for name, model in _named(models).items():
        if isinstance(model, Report) or (state := model.overall()).score_histogram() is None:
            states |= curves.models_of(_report(model), name)
        else:  # a report's rows for every slice and window would go unused
            states[name] = state.copy()
    return states


def _literal(words: str) -> str:
    """Matplotlib would typeset what lies between dollar signs."""
    return text.printable(words).replace("$", r"\$")


def _new_axes(width: float, height: float) -> Axes:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def _draw(chart: Chart, ax: Axes | None) -> Axes:
    """Lines join those that `ax` already has, in colours of their own."""
    is_timed = chart.x.scale == "time"
    ax = ax or (_new_axes(8, 3.6) if is_timed else _new_axes(5.6, 4.8))
    is_first = not ax.lines
    earlier = {artist.get_label() for artist in ax.lines}
    colours: dict[int | None, Any] = {None: "0.55"}
    for line in chart.lines:
        if line.colour is not None or _literal(line.name) not in earlier:
            colours[line.colour] = _add(line, ax, colours.get(line.colour))
    for axis, described in ((ax.xaxis, chart.x), (ax.yaxis, chart.y)):
        name = axis.axis_name
        axis.set_label_text(described.title)
        if is_first and described.scale in ("log", "logit"):
            getattr(ax, f"set_{name}scale")(described.scale, nonpositive="mask")
            if described.scale == "logit":  # Matplotlib's own ticks run into each other
                axis.set_ticks(*decades("logit", [line.x for line in chart.lines]))
                axis.set_ticks([], minor=True)
        if described.limits:
            low, high = described.limits
            before = (low, high) if is_first else axis.get_view_interval()
            ax.set(**{f"{name}lim": (min(low, before[0]), max(high, before[1]))})
    if is_timed:
        dates = import_extra("matplotlib.dates", "plot")
        locator = ax.xaxis.get_major_locator()
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz="UTC"))
    if chart.caption:
        ax.set_xlabel(f"{chart.x.title}\n{chart.caption}")
    ax.set_title(chart.title)
    ax.grid(alpha=0.25)
    # Named outright, since a legend left to itself skips names that start with an underscore.
    named = [artist for artist in ax.lines if not str(artist.get_label()).startswith("_child")]
    if len(named) > 1:
        labels = [str(artist.get_label()) for artist in named]
        ax.legend(named, labels, fontsize="small" if len(named) <= 6 else "x-small")
    return ax


def _add(line: Line, ax: Axes, colour: Any) -> Any:
    """Draws in `colour` or, given none, in the next one of the axes, which it returns."""
    y = np.r_[line.y, line.y[-1]] if line.shape == "bars" else line.y
    look: dict[str, Any] = {"linestyle": _DASHES[line.dash % len(_DASHES)]} | _LOOKS[line.shape]
    width = 1.0 if line.colour is None else None
    (artist,) = ax.plot(line.x, y, color=colour, linewidth=width, label=_literal(line.name), **look)
    shade = {"color": artist.get_color(), "alpha": 0.18, "linewidth": 0}
    if line.shape == "bars":
        ax.fill_between(line.x, y, step="post", **shade).sticky_edges.y.append(0)  # type: ignore[arg-type]
    if line.band:
        ax.fill_between(line.x, *line.band, **shade)  # type: ignore[arg-type]
    return artist.get_color()
