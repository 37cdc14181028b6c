"""What a chart shows, apart from the library that draws it."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from ..formulas.bins import Bins, Floats, quantiles

MAX_POINTS = 600
FLOOR = 1e-12  # log and logit axes stop this near 0 or 1, or a few scores would stretch them
_EXTREME = 0.02  # a linear axis squeezes probabilities this near an end into a few pixels

Scale = Literal["linear", "log", "logit", "time"]


class Axis(NamedTuple):
    title: str
    scale: Scale = "linear"
    limits: tuple[float, float] | None = None


class Line(NamedTuple):
    """Lines of one `colour` belong together, and differ in `dash`. A guide has no colour.

    "steps" hold each y back to the x before it. "bars" have one more x than y: their edges.
    `thresholds` are told on hovering.
    """

    name: str
    x: Any
    y: Floats
    colour: int | None = None
    dash: int = 0
    shape: Literal["line", "steps", "points", "dot", "bars"] = "line"
    thresholds: Floats | None = None
    band: tuple[Floats, Floats] | None = None


class Chart(NamedTuple):
    key: str
    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    caption: str = ""


def score_axis(title: str, bins: Bins, score_type: str) -> Axis:
    """Linear, unless that would crowd most scores against one end, or both."""
    if not len(bins.low) or score_type == "logit":
        return Axis(title)
    inside = (bins.high >= FLOOR) & ((bins.low <= 1 - FLOOR) | (score_type == "rank"))
    if inside.sum() < 3:
        return Axis(title)
    if score_type == "rank":
        is_skewed = bins.low[0] >= 0 and quantiles(bins, 0.5) < _EXTREME * bins.high[-1]
        return Axis(title, "log" if is_skewed else "linear")
    shares = bins.mass[inside] / bins.mass[inside].sum()
    near_zero = shares[bins.high[inside] < _EXTREME].sum()
    near_one = shares[bins.low[inside] > 1 - _EXTREME].sum()
    if near_zero + near_one < 0.4:
        return Axis(title)
    return Axis(title, "log" if near_one < 0.02 else "logit")


def to_axis(values: Any, scale: Scale) -> Floats:
    """Positions along an axis. Those that it cannot show are infinite."""
    values = np.asarray(values, np.float64)
    if scale not in ("log", "logit"):
        return values
    with np.errstate(divide="ignore", invalid="ignore"):
        places = np.log10(np.where(values < FLOOR, 0, values))
        if scale == "logit":
            places -= np.log10(np.where(1 - values < FLOOR, 0, 1 - values))
    return places


def from_axis(positions: Floats, scale: Scale) -> Floats:
    if scale == "logit":
        return 1 / (1 + 10.0**-positions)
    return 10.0**positions if scale == "log" else positions


def decades(scale: Scale, columns: list[Floats]) -> tuple[list[float], list[str]]:
    """A few round scores that span these values on a log or logit axis, and how they read."""
    places = to_axis(np.concatenate([[], *columns]), scale)
    places = places[np.isfinite(places)]
    if not len(places):
        return [], []
    low, high = places.min(), places.max()
    step = max(math.ceil((high - low) / 5), 1)
    powers = range(math.floor(low / step) * step, math.ceil(high) + 1, step)
    if scale == "log":
        multiples = (1, 2, 5) if high - low < 2 else (1,)
        scores = [multiple * 10.0**power for power in powers for multiple in multiples]
        return scores, [f"{score:.3g}" for score in scores]
    gaps = {power: 10.0 ** -abs(power) if power else 0.5 for power in powers if abs(power) <= 12}
    scores = [gap if power <= 0 else 1 - gap for power, gap in gaps.items()]
    return scores, [
        f"{score:g}" if power <= 4 else f"1 - {gap:g}"
        for score, (power, gap) in zip(scores, gaps.items(), strict=True)
    ]


def downsample(x: Floats, y: Floats, limit: int = MAX_POINTS) -> np.ndarray:
    """Which points of a curve to draw: evenly along its length, and both ends of every jump."""
    if len(x) <= limit:
        return np.arange(len(x))
    length = np.zeros(len(x))
    for values in (x, y):
        moves = np.nan_to_num(np.abs(np.diff(values)))
        length[1:] += np.cumsum(moves) / (moves.sum() or 1.0)
    after = np.searchsorted(length, np.linspace(0, length[-1], limit // 2))
    return np.unique(np.clip(np.concatenate((after - 1, after, [len(x) - 1])), 0, len(x) - 1))
