"""One metric of one slice through time, and whether its latest blocks stand out from its past.

A block is a run of windows that together hold enough events to judge. Its metric is kept on a
scale where the noise depends on the block's size and hardly on its outcome, so a bad block cannot
vouch for itself with a small variance.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from ..formulas.intervals import Spread
from .mix import Weights, add_weights, scale_weights

# Blocks tested together, few for a sharp change and more for a slight one, and each test's share
# of the significance level.
HORIZONS = {1: 0.15, 3: 0.7, 8: 0.15}
RECENT_BLOCKS = max(HORIZONS)
RECOVERY_BLOCKS = 3  # blocks that must look well before an alert resolves
REFERENCE_BLOCKS, HISTORY_BLOCKS, MIN_BASELINE = 20, 40, 3
DAY = 24  # hours
WAITING_DAYS, SETTLED_DAYS = 3, 28  # before a day joins the settled baseline, and in that
MIN_SETTLED = 8  # blocks
PRIOR_DEGREES_OF_FREEDOM, MAX_BORROWED_DEGREES_OF_FREEDOM = 6.0, 120.0
PRIOR_OVERDISPERSION, PRIOR_BLOCKS = 1.3, 20.0  # most feeds have repeat users
SPAN_PRIOR_BLOCKS = 60.0
SPANS = (2, 4, 8, 16, 32, 64)  # windows to a block, from which the dispersion is measured apart
UNMEASURED_GROWTH = 0.4
VARIOGRAM_BLOCKS = 200  # over which noise is measured
FAR_BLOCKS = 3  # the oldest recent blocks, with which a new one is compared
UNSEEN_LASTING = 1.5  # those share some of its luck too, which hides that part
MAX_OUTLIER = 16.0  # times the usual variance

# These bounds are checked only when saved history is read.
Amount = Annotated[float, msgspec.Meta(ge=0.0, le=1e40)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Baseline = Literal["history", "settled", "reference"]
Scale = Literal["angle", "root", "inverse root", "plain"]


class BlockSums(msgspec.Struct, frozen=True, array_like=True):
    """Sums over blocks of size n whose metric is y, with a variance v if events are independent."""

    blocks: Amount = 0.0
    size: Amount = 0.0  # n
    total: float = 0.0  # n y
    squares: float = 0.0  # n y^2
    unit: float = 0.0  # n v
    noise: float = 0.0  # n^2 v
    events: Amount = 0.0
    windows: Amount = 0.0
    mix: Weights = {}  # n times each slice's share of the traffic

    def __add__(self, other: BlockSums) -> BlockSums:
        sums = map(float.__add__, _fields(self)[:-1], _fields(other))
        return _block_sums(*sums, add_weights(self.mix, other.mix))

    @property
    def is_valid(self) -> bool:
        """Whether it is empty, or blocks could have added up to it."""
        is_filled = self.blocks >= 1.0 and self.size > 0.0
        return self == BlockSums() or (is_filled and not (self.unit < 0.0 or self.noise < 0.0))

    def decayed(self, factor: float) -> BlockSums:
        sums = (factor * field for field in _fields(self)[:-1])
        return _block_sums(*sums, scale_weights(self.mix, factor))

    def limited(self, blocks: float) -> BlockSums:
        """Faded, if need be, to weigh as much as so many blocks."""
        return self.decayed(blocks / self.blocks) if self.blocks > blocks else self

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
_block_sums: Any = BlockSums  # for fields that are unpacked, whose types cannot be checked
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


def unstabilize(y: float, scale: str) -> float:
    if scale == "plain":
        return y
    if scale == "angle":
        return math.sin(min(abs(y), math.pi)) ** 2
    return y * y if scale == "root" else 1.0 / (y * y) if y * y else math.inf


def measure_block(
    state: Any,
    name: str,
    spreads: dict[str, Spread],
    windows: int = 1,
    shares: Weights | None = None,
) -> BlockSums | None:
    """One block's metric, or None if it is undefined. One with no known variance is given 0."""
    scale, count = scale_of(name, spreads), float(state.count)
    spread = spreads.get(name) or Spread(state.figures([name])[name], 0.0, "plain", thin=False)
    value, variance, size = spread.value, spread.variance, spread.trials or count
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
    return _block_sums(*map(float, (1, *sums, count, windows)), scale_weights(shares or {}, size))


class Dispersion(NamedTuple):
    """Overdispersion: the variance between blocks, over that of independent events.

    Users who come back make that grow with the time that a block spans, so `longer` has a factor
    for each of SPANS.
    """

    overdispersion: float = 1.0
    degrees_of_freedom: float = PRIOR_DEGREES_OF_FREEDOM
    longer: tuple[float, ...] = ()
    correlation: float = 0.0  # of one block with the next
    error: float = 0.0  # the correlation's standard error

    def over(self, windows: float) -> float:
        return max((1.0, self.overdispersion, *self.longer[: bisect_right(SPANS, windows)]))

    def shrunk_to(self, wider: Dispersion) -> Dispersion:
        """Moved towards a wider pool's, by a standard error at most (limited translation)."""
        reach = 1.0 + math.sqrt(2.0) * self.error
        factor = min(max(wider.overdispersion / self.overdispersion, 1.0 / reach), reach)
        step = min(max(wider.correlation - self.correlation, -self.error), self.error)
        return self._replace(
            overdispersion=factor * self.overdispersion,
            longer=tuple(factor * each for each in self.longer),
            # Less a standard error, so that chance alone seldom dulls a rule.
            correlation=self.correlation + step - wider.error,
        )


class Variogram(msgspec.Struct, array_like=True):
    """Decaying sums of how far a block lies from the one before it, and from older ones.

    It uses no mean, so a young baseline does not bias it, and a slide hardly does.
    """

    unused: float = 0.0  # holds a place in saved history
    lasting: float = 0.0  # the part of `variance` that neighbours share
    variance: float = 0.0  # for a block of size 1
    blocks: Amount = 0.0

    def add(self, blocks: Sequence[BlockSums]) -> None:
        """Compare the last of three or more blocks with the others."""
        *earlier, block = blocks
        *older, near = (
            (block.mean - each.mean) ** 2 / (1.0 / block.size + 1.0 / each.size) for each in earlier
        )
        far, fade = fmean(older[:FAR_BLOCKS]), 1.0 - 1.0 / VARIOGRAM_BLOCKS
        if self.blocks > MIN_BASELINE:  # a step that does not fire is still not noise
            limit = MAX_OUTLIER * max(self.variance / self.blocks, block.unit)
            far, near = min(far, limit or far), min(near, limit or near)
        self.lasting = self.lasting * fade + far - near
        self.variance = self.variance * fade + far
        self.blocks = self.blocks * fade + 1.0


def estimate_correlation(variograms: Sequence[Variogram]) -> tuple[float, float]:
    """Of one block with the next, and its standard error. Each series counts by its blocks."""
    lasting = variance = blocks = 0.0
    for each in variograms:
        if (scale := each.variance - each.lasting / 2.0) > 0.0:
            lasting += each.blocks * each.lasting / scale
            variance += each.blocks * each.variance / scale
            blocks += each.blocks
    error = 1.0 / math.sqrt(PRIOR_DEGREES_OF_FREEDOM + blocks)
    return UNSEEN_LASTING * lasting / variance if variance else 0.0, error


INDEPENDENT = Dispersion(1.0, math.inf)  # for one batch, which has no past to learn from


def shared_dispersion(
    measured: list[tuple[float, float, float]], variograms: Sequence[Variogram] = ()
) -> Dispersion:
    """What slices have in common, from each one's overdispersion, degrees of freedom and span.

    A few outlying slices do not speak for all.
    """
    if not measured:
        return Dispersion(PRIOR_OVERDISPERSION)
    factors, degrees, spans = np.array(measured).T
    totals = np.minimum(factors, 4.0 * max(np.median(factors), 1.0)) * degrees

    def pool(span: float, prior: float, weight: float) -> float:
        chosen = spans >= span
        return float((prior * weight + totals[chosen].sum()) / (weight + degrees[chosen].sum()))

    by_span = [pool(0.0, PRIOR_OVERDISPERSION, PRIOR_BLOCKS)]
    for span in SPANS:
        # Until it is measured, an excess over a few windows is taken to go on growing.
        prior = by_span[-1] + max(by_span[-1] - 1.0, 0.0) * (UNMEASURED_GROWTH if span > 2 else 0.0)
        by_span.append(pool(span, prior, SPAN_PRIOR_BLOCKS))
    degrees_of_freedom = min(
        PRIOR_DEGREES_OF_FREEDOM + float(degrees.sum() - degrees.max()),
        MAX_BORROWED_DEGREES_OF_FREEDOM,
    )
    correlation, error = estimate_correlation(variograms)
    # At most, the whole excess of variance lasts from one block to the next.
    correlation = min(correlation, 1.0 - 1.0 / max(by_span[0], 1.0))
    return Dispersion(by_span[0], degrees_of_freedom, tuple(by_span[1:]), correlation, error)


def pool_noise(every: Sequence[Series]) -> Dispersion:
    measured = [each.dispersion for each in every if each.dispersion]
    return shared_dispersion(measured, [each.variogram for each in every])


class Deviation(NamedTuple):
    """Some recent blocks against the nearest value that would be no fault, the `edge`."""

    tested: BlockSums
    against: Baseline | None  # None for a limit
    baseline: BlockSums
    scale: Scale
    expected: float  # what an alert quotes
    edge: float
    variance: float
    degrees_of_freedom: float

    @property
    def value(self) -> float:
        return unstabilize(self.tested.mean, self.scale)

    @property
    def score(self) -> float:
        """In standard errors."""
        gap = abs(self.tested.mean - stabilize_variance(self.edge, self.scale))
        return gap / math.sqrt(self.variance) if self.variance else math.inf if gap > 1e-12 else 0.0

    @property
    def p_value(self) -> float:
        return upper_tail(self.score, self.degrees_of_freedom)

    def allowing(self, value: float, variance: float = 0.0) -> Deviation:
        """With everything from the edge to this value taken as no fault."""
        edge = sorted((self.edge, value, self.value))[1]
        return (
            self
            if edge == self.edge
            else self._replace(edge=edge, variance=self.variance + variance)
        )


def upper_tail(score: float, degrees_of_freedom: float) -> float:
    """The one-sided p-value of a score, by Student's t."""
    from scipy.special import stdtr

    return float(stdtr(degrees_of_freedom, -score))


class Series(msgspec.Struct, array_like=True):
    """`recent` blocks retire into `history`, which fades, and at first into `reference` too.

    They also make up `days`, which wait before they join `settled`. So that baseline has seen
    nothing of a slide that began in the last few days.
    """

    scale: Scale
    is_given: bool = False
    reference: BlockSums = BlockSums()
    history: BlockSums = BlockSums()
    recent: list[BlockSums] = []
    dispersion: tuple[float, Amount, Amount] | None = None
    variogram: Variogram = msgspec.field(default_factory=Variogram)
    settled: BlockSums = BlockSums()
    days: list[BlockSums] = []
    day_start: int = 0  # the hour at which the last of `days` began

    def __post_init__(self) -> None:
        tallies = (self.reference, self.history, self.settled, *self.days, *self.recent)
        if not all(each.is_valid for each in tallies) or BlockSums() in self.recent:
            raise ValueError("a metric's history is malformed")

    def add(self, block: BlockSums, hour: int, is_frozen: bool) -> None:
        """While an alert is firing the baseline is frozen, or the fault would become the norm."""
        if not (is_frozen or (self.days and 0 <= hour - self.day_start < DAY)):
            self._start_day(hour)
        if len(self.recent) > RECOVERY_BLOCKS and not is_frozen:
            self._learn_noise(self.recent[:-1])  # later blocks may yet be tested together
        self.recent.append(block)
        self.keep_last(RECENT_BLOCKS, retire=not is_frozen)

    def _learn_noise(self, blocks: list[BlockSums]) -> None:
        seen, past = self.variogram, sum(blocks, self.history)
        seen.add(blocks)
        if past.unit:
            overdispersion = seen.variance / seen.blocks * past.blocks / past.unit
            self.dispersion = overdispersion, min(seen.blocks, past.blocks) + 1.0, past.span

    def _start_day(self, hour: int) -> None:
        """Days wait less at first, so that the older half of all blocks has settled."""
        while self.days and (
            len(self.days) > WAITING_DAYS
            or self.settled.blocks < max(sum(day.blocks for day in self.days), MIN_SETTLED)
        ):
            day = self.days.pop(0)
            self.settled = (self.settled + day).limited(
                max(SETTLED_DAYS * day.blocks, self.settled.blocks, HISTORY_BLOCKS)
            )
        self.days.append(BlockSums())
        self.day_start = hour

    def return_to_settled(self) -> None:
        """Forget the blocks that followed a slide down, so that only a true recovery ends it."""
        self.history, self.days = self.settled.limited(HISTORY_BLOCKS), []

    def list_slices(self) -> set[int]:
        """Those that any baseline has seen."""
        return {
            each
            for sums in (self.reference, self.history, self.settled, *self.days)
            for each in sums.mix
        }

    def keep_last(self, count: int, retire: bool) -> None:
        for block in self.recent[:-count] if retire else ():
            if not self.is_given and self.reference.blocks < REFERENCE_BLOCKS:
                self.reference += block
            self.history = (self.history + block).limited(HISTORY_BLOCKS)
            if self.days:
                self.days[-1] += block
        del self.recent[:-count]

    def list_baselines(self, against: str | None) -> tuple[Baseline, ...]:
        if against == "reference" or (self.is_given and against is None):
            return ("reference",)
        is_settled = against is None and self.settled.blocks >= MIN_SETTLED
        return ("history", "settled") if is_settled else ("history",)

    def _split(
        self, horizon: int, against: Baseline, is_frozen: bool
    ) -> tuple[BlockSums, BlockSums, BlockSums]:
        """The blocks to test, those that tell their noise, and those that make the baseline."""
        earlier = [] if is_frozen else self.recent[:-horizon]
        tested = sum(self.recent[-horizon:], BlockSums())
        if against == "settled":  # a slide would pass for noise in the blocks since
            return tested, self.settled, self.settled
        past = baseline = sum(earlier, self.history)
        if against == "reference":
            room = 0 if self.is_given else REFERENCE_BLOCKS - round(self.reference.blocks)
            baseline = sum(earlier[:room], self.reference)
        return tested, past, baseline

    def change(
        self, horizon: int, against: Baseline, shared: Dispersion, is_frozen: bool = False
    ) -> Deviation | None:
        tested, past, baseline = self._split(horizon, against, is_frozen)
        is_given = self.is_given and against == "reference"
        if baseline.blocks < (1 if is_given else MIN_BASELINE):
            return None
        overdispersion, between_variance, degrees_of_freedom = _variance_components(
            past, shared, tested.unit > 0.0
        )
        variance = overdispersion * _sampling(tested, baseline) * self._growth(tested, shared)
        variance += overdispersion * baseline.variance * self._growth(baseline, shared)
        variance += between_variance * (1.0 + 1.0 / baseline.blocks)
        if not is_given:  # a young baseline may be one run of luck, whatever others have seen
            trusted = PRIOR_DEGREES_OF_FREEDOM + baseline.blocks**2 / 3.0
            degrees_of_freedom = min(degrees_of_freedom, trusted)
        usual = unstabilize(baseline.mean, self.scale)
        return Deviation(
            tested, against, baseline, self.scale, usual, usual, variance, degrees_of_freedom
        )

    def breach(self, horizon: int, low: float, high: float, shared: Dispersion) -> Deviation:
        """The recent blocks against the nearer of two limits."""
        tested, past, _ = self._split(horizon, "history", is_frozen=False)
        value = unstabilize(tested.mean, self.scale)
        limit = low if high == math.inf or value - low < high - value else high
        overdispersion, between_variance, degrees_of_freedom = _variance_components(
            past, shared, tested.unit > 0.0
        )
        variance = (
            overdispersion * _sampling(tested, past) * self._growth(tested, shared)
            + between_variance
        )
        return Deviation(
            tested, None, BlockSums(), self.scale, limit, limit, variance, degrees_of_freedom
        )

    def _growth(self, run: BlockSums, shared: Dispersion) -> float:
        """How many times noisier a run of blocks is than if each had users of its own."""
        own, error = estimate_correlation([self.variogram])
        correlation = min(max(own - 3.0 * error, shared.correlation, 0.0), 1.0)
        return max(
            # Users outstay a block, so the correlation at one block's distance is taken to last.
            1.0 + correlation * (min(run.blocks, RECENT_BLOCKS) - 1.0),
            shared.over(run.windows) / shared.over(run.span),
        )


def _sampling(tested: BlockSums, baseline: BlockSums) -> float:
    """The variance that the baseline implies for so many events. Their own can only raise it."""
    implied = baseline.unit / baseline.blocks / tested.size if baseline.blocks else 0.0
    return max(implied, tested.variance)


def _variance_components(
    past: BlockSums, shared: Dispersion, has_variance: bool
) -> tuple[float, float, float]:
    """The overdispersion, a variance that no pooling removes, and their degrees of freedom."""
    degrees_of_freedom = max(past.blocks - 1.0, 0.0)
    if not (has_variance or past.unit):  # the spread between blocks is all there is to go by
        if past.blocks < MIN_BASELINE:
            return 0.0, 0.0 if shared is INDEPENDENT else math.inf, 1.0
        return 0.0, past.scatter * past.blocks / past.size, degrees_of_freedom
    common = shared.over(past.span if past.blocks else 1.0)
    if not (degrees_of_freedom and past.unit):
        return common, 0.0, shared.degrees_of_freedom
    own = past.scatter * past.blocks / past.unit
    if own > common * (
        1.0 + 4.0 * math.sqrt(2.0 / degrees_of_freedom)
    ):  # this slice moves of itself
        return common, (own - common) * past.unit / past.size, degrees_of_freedom
    blend = (common * shared.degrees_of_freedom + own * degrees_of_freedom) / (
        shared.degrees_of_freedom + degrees_of_freedom
    )
    return max(blend, 1.0), 0.0, shared.degrees_of_freedom + degrees_of_freedom
