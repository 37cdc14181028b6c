"""One figure of one slice through time, and whether its latest blocks stand out from its past.

A block is a run of windows that together hold enough events to judge. Its figure is kept on a
scale where the noise depends on the block's size and hardly on its outcome, so a bad block cannot
vouch for itself with a small variance.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from ..formulas.intervals import Spread

HORIZONS = (1, 3, 8)  # blocks tested together: few for a sharp change, more for a slight one
CALM = 3  # blocks that must look well before an alert resolves
REFERENCE_BLOCKS, HISTORY_BLOCKS, MIN_BASELINE = 20, 40, 3
PRIOR_FREEDOM, MAX_BORROWED_FREEDOM = 6.0, 60.0
SPANS = (2, 4, 8, 16, 32, 64)  # windows to a block, from which the dispersion is measured apart
UNMEASURED_GROWTH = 0.4
SERIAL_BLOCKS = 200  # over which the correlation of one block with the next is measured

# These bounds are checked only when saved history is read.
Amount = Annotated[float, msgspec.Meta(ge=0.0, le=1e40)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Scale = Literal["angle", "root", "inverse root", "plain"]


class Tally(msgspec.Struct, frozen=True, array_like=True):
    """Sums over blocks of size n whose figure is y, with a variance v if events are independent."""

    blocks: Amount = 0.0
    size: Amount = 0.0  # n
    total: float = 0.0  # n y
    squares: float = 0.0  # n y^2
    unit: float = 0.0  # n v
    noise: float = 0.0  # n^2 v
    events: Amount = 0.0
    windows: Amount = 0.0

    def __add__(self, other: Tally) -> Tally:
        return Tally(*map(float.__add__, _fields(self), _fields(other)))

    @property
    def is_valid(self) -> bool:
        """Whether it is empty, or blocks could have added up to it."""
        is_filled = self.blocks >= 1.0 and self.size > 0.0
        return self == Tally() or (is_filled and not (self.unit < 0.0 or self.noise < 0.0))

    def faded(self, factor: float) -> Tally:
        return Tally(*(factor * field for field in _fields(self)))

    @property
    def mean(self) -> float:
        return self.total / self.size

    @property
    def span(self) -> float:
        """Windows to a block."""
        return self.windows / self.blocks

    @property
    def variance(self) -> float:
        """Of the mean, if events are independent."""
        return self.noise / self.size / self.size

    @property
    def scatter(self) -> float:
        """The variance that was seen between blocks, for a block of size 1."""
        return max(self.squares - self.total * self.mean, 0.0) / (self.blocks - 1.0)


_fields = msgspec.structs.astuple
_SCALES: dict[str, Scale] = {
    "share": "angle",
    "f1": "angle",
    "logit": "angle",
    "log": "root",
    "plain": "plain",
}


def scale_of(name: str, spreads: dict[str, Spread]) -> Scale:
    if name == "calibration_ratio" and "predicted_rate" in spreads:
        return "inverse root"  # turned over, so that it stays finite with no positives
    return _SCALES[spreads[name].scale] if name in spreads else "plain"


def stabilize_variance(value: float, scale: str) -> float:
    if scale == "plain":
        return value
    root = math.sqrt(max(value, 0.0))
    if scale == "angle":
        return math.asin(min(root, 1.0))
    return root if scale == "root" else 1.0 / root if root else math.inf


def restored(y: float, scale: str) -> float:
    if scale == "plain":
        return y
    if scale == "angle":
        return math.sin(min(abs(y), math.pi)) ** 2
    return y * y if scale == "root" else 1.0 / (y * y) if y * y else math.inf


def reading(state: Any, name: str, spreads: dict[str, Spread], windows: int = 1) -> Tally | None:
    """One block's figure, or None if it is undefined. One with no known variance is given 0."""
    scale, count = scale_of(name, spreads), float(state.count)
    spread = spreads.get(name) or Spread(state.figures([name])[name], 0.0, "plain", thin=False)
    value, variance, size = spread.value, spread.variance, spread.trials or count
    if name in spreads and (bounds := state.approximations().get(f"{name}_bounds")):
        variance += ((bounds[1] - bounds[0]) / 8.0) ** 2  # a coarse histogram blurs the AUC
    if scale == "inverse root":
        size = count * spreads["predicted_rate"].value
        if not size > 0.0:
            return None
        value = math.inf if math.isnan(value) else value
        variance = variance / value / value / value / 4.0 if 0.0 < value < math.inf else 0.25 / size
    elif scale == "angle":
        has_variance = 0.0 < value < 1.0 and variance >= 0.0
        variance = variance / (4.0 * value * (1.0 - value)) if has_variance else 0.25 / max(size, 1)
    elif scale == "root" and value > 0.0:
        variance /= 4.0 * value
    y = stabilize_variance(value, scale)
    if not math.isfinite(y + variance) or math.isnan(value):
        return None
    sums = (size, size * y, size * y * y, size * variance, size * size * variance)
    return Tally(*map(float, (1, *sums, count, windows)))


class Dispersion(NamedTuple):
    """How many times the variance between blocks exceeds that of independent events.

    Users who come back make that grow with the time that a block spans, so `longer` has a factor
    for each of SPANS.
    """

    factor: float = 1.0
    freedom: float = PRIOR_FREEDOM
    longer: tuple[float, ...] = ()

    def over(self, windows: float) -> float:
        return max((1.0, self.factor, *self.longer[: bisect_right(SPANS, windows)]))


class Serial(msgspec.Struct, array_like=True):
    """Fading sums that tell whether one block's luck carries over to the next."""

    last: float = 0.0
    products: float = 0.0
    squares: float = 0.0
    blocks: Amount = 0.0

    def add(self, deviation: float) -> None:
        fade = 1.0 - 1.0 / SERIAL_BLOCKS
        self.products = self.products * fade + deviation * self.last
        self.squares = self.squares * fade + deviation * deviation
        self.last, self.blocks = deviation, self.blocks * fade + 1.0

    def growth(self, blocks: float) -> float:
        """How many times this raises the variance of a run of blocks."""
        if not (self.squares > 0.0 and self.blocks):
            return 1.0
        # Less a standard error, and more at first, so that chance alone seldom dulls a rule.
        doubt = 1.0 / math.sqrt(self.blocks) + 3.0 / self.blocks
        correlation = max(self.products / self.squares - doubt, 0.0)
        # Users outstay a block, so the correlation at one block's distance is taken to last.
        return 1.0 + correlation * (min(blocks, HORIZONS[-1]) - 1.0)


INDEPENDENT = Dispersion(1.0, math.inf)  # for one batch, which has no past to learn from


def shared_dispersion(measured: list[tuple[float, float, float]]) -> Dispersion:
    """What slices have in common, from each one's factor, its freedom and its windows to a block.

    A few wild slices do not speak for all.
    """
    if not measured:
        return Dispersion()
    factors, freedoms, spans = np.array(measured).T
    totals = np.minimum(factors, 4.0 * max(np.median(factors), 1.0)) * freedoms

    def pooled(span: float, prior: float, weight: float) -> float:
        chosen = spans >= span
        return float((prior * weight + totals[chosen].sum()) / (weight + freedoms[chosen].sum()))

    by_span = [pooled(0.0, 1.0, PRIOR_FREEDOM)]
    for span in SPANS:
        # Until it is measured, an excess over a few windows is taken to go on growing.
        prior = by_span[-1] + max(by_span[-1] - 1.0, 0.0) * (UNMEASURED_GROWTH if span > 2 else 0.0)
        by_span.append(pooled(span, prior, MAX_BORROWED_FREEDOM))
    freedom = min(PRIOR_FREEDOM + float(freedoms.sum() - freedoms.max()), MAX_BORROWED_FREEDOM)
    return Dispersion(by_span[0], freedom, tuple(by_span[1:]))


class Finding(NamedTuple):
    """Some recent blocks against what was expected of them, `score` standard errors away."""

    value: float
    expected: float
    score: float
    freedom: float
    tested: Tally

    @property
    def chance(self) -> float:
        return tail(self.score, self.freedom)


def tail(score: float, freedom: float) -> float:
    """The chance of a score this high by Student's t."""
    from scipy.special import stdtr

    return float(stdtr(freedom, -score))


class Series(msgspec.Struct, array_like=True):
    """`recent` blocks retire into `history`, which fades, and at first into `reference` too."""

    scale: Scale
    is_given: bool = False
    reference: Tally = Tally()
    history: Tally = Tally()
    recent: list[Tally] = []
    dispersion: tuple[float, Amount, Amount] | None = None
    serial: Serial = msgspec.field(default_factory=Serial)

    def __post_init__(self) -> None:
        tallies = (self.reference, self.history, *self.recent)
        if not all(each.is_valid for each in tallies) or Tally() in self.recent:
            raise ValueError("a figure's history is malformed")

    def add(self, block: Tally, is_held: bool) -> None:
        """While an alert is firing the baseline is held, or trouble would become the norm."""
        self.recent.append(block)
        self.keep_last(HORIZONS[-1], retire=not is_held)
        past = self.history if is_held else sum(self.recent[:-CALM], self.history)
        if past.blocks > 1.0 and past.unit:
            self.dispersion = past.scatter * past.blocks / past.unit, past.blocks - 1.0, past.span

    def keep_last(self, count: int, retire: bool) -> None:
        for block in self.recent[:-count] if retire else ():
            if not self.is_given and self.reference.blocks < REFERENCE_BLOCKS:
                self.reference += block
            if self.history.blocks >= MIN_BASELINE:
                self.serial.add((block.mean - self.history.mean) * math.sqrt(block.size))
            self.history += block
            if self.history.blocks > HISTORY_BLOCKS:
                self.history = self.history.faded(HISTORY_BLOCKS / self.history.blocks)
        del self.recent[:-count]

    def _split(
        self, horizon: int, against: str | None, is_held: bool
    ) -> tuple[Tally, Tally, Tally]:
        """The blocks to test, all those before them, and those that make the baseline."""
        earlier = [] if is_held else self.recent[:-horizon]
        tested = sum(self.recent[-horizon:], Tally())
        past = baseline = sum(earlier, self.history)
        if self.is_given and against != "history":
            baseline = self.reference
        elif against == "reference":
            room = REFERENCE_BLOCKS - round(self.reference.blocks)
            baseline = sum(earlier[:room], self.reference)
        return tested, past, baseline

    def change(
        self, horizon: int, against: str | None, shared: Dispersion, is_held: bool = False
    ) -> Finding | None:
        tested, past, baseline = self._split(horizon, against, is_held)
        if baseline.blocks < (1 if self.is_given and against != "history" else MIN_BASELINE):
            return None
        factor, wobble, freedom = _noise(past, shared, tested.unit > 0.0)
        variance = factor * _sampling(tested, baseline) * self._growth(tested, shared)
        variance += factor * baseline.variance * self._growth(baseline, shared)
        variance += wobble * (1.0 + 1.0 / baseline.blocks)
        return self._finding(tested, baseline.mean, variance, freedom)

    def breach(self, horizon: int, low: float, high: float, shared: Dispersion) -> Finding:
        """The recent blocks against the nearer of two limits."""
        tested, past, _ = self._split(horizon, "history", is_held=False)
        value = restored(tested.mean, self.scale)
        limit = low if high == math.inf or value - low < high - value else high
        factor, wobble, freedom = _noise(past, shared, tested.unit > 0.0)
        variance = factor * _sampling(tested, past) * self._growth(tested, shared) + wobble
        finding = self._finding(tested, stabilize_variance(limit, self.scale), variance, freedom)
        return finding._replace(expected=limit)

    def _growth(self, run: Tally, shared: Dispersion) -> float:
        """How many times noisier a run of blocks is than if each had users of its own."""
        return max(self.serial.growth(run.blocks), shared.over(run.windows) / shared.over(run.span))

    def _finding(self, tested: Tally, expected: float, variance: float, freedom: float) -> Finding:
        gap = abs(tested.mean - expected)
        score = gap / math.sqrt(variance) if variance else math.inf if gap else 0.0
        values = restored(tested.mean, self.scale), restored(expected, self.scale)
        return Finding(*values, score, freedom, tested)


def _sampling(tested: Tally, baseline: Tally) -> float:
    """The variance that the baseline implies for so many events. Their own can only raise it."""
    implied = baseline.unit / baseline.blocks / tested.size if baseline.blocks else 0.0
    return max(implied, tested.variance)


def _noise(past: Tally, shared: Dispersion, has_variance: bool) -> tuple[float, float, float]:
    """A factor for the sampling variance, a variance that no pooling removes, and their freedom."""
    freedom = max(past.blocks - 1.0, 0.0)
    if not (has_variance or past.unit):  # the spread between blocks is all there is to go by
        if past.blocks < MIN_BASELINE:
            return 0.0, 0.0 if shared is INDEPENDENT else math.inf, 1.0
        return 0.0, past.scatter * past.blocks / past.size, freedom
    common = shared.over(past.span if past.blocks else 1.0)
    if not (freedom and past.unit):
        return common, 0.0, shared.freedom
    own = past.scatter * past.blocks / past.unit
    if own > common * (1.0 + 4.0 * math.sqrt(2.0 / freedom)):  # this slice moves of itself
        return common, (own - common) * past.unit / past.size, freedom
    blend = (common * shared.freedom + own * freedom) / (shared.freedom + freedom)
    return max(blend, 1.0), 0.0, shared.freedom + freedom
