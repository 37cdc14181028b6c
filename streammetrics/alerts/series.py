"""One metric of one slice through time, and whether its latest blocks stand out from its past.

A block is a run of windows that together hold enough events to judge. Its metric is kept on a
scale where the noise depends on the block's size and hardly on its outcome, so a bad block cannot
vouch for itself with a small variance.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from ..formulas.intervals import Spread
from .mix import Weights, add_weights, scale_weights
from .noise import INDEPENDENT, Difference, NoiseCurve

# Blocks tested together, few for a sharp change and more for a slight one, and each test's share
# of the significance level.
HORIZONS = {1: 0.1, 3: 0.6, 8: 0.3}
RECENT_BLOCKS = max(HORIZONS)
RECOVERY_BLOCKS = 3  # blocks that must look well before an alert resolves
REFERENCE_BLOCKS, HISTORY_BLOCKS, MIN_BASELINE = 20, 40, 3
DAY = 24  # hours
WAITING_DAYS, SETTLED_DAYS = 3, 28  # before a day joins the settled baseline, and in that
MIN_SETTLED = 8  # blocks
PRIOR_DEGREES_OF_FREEDOM = 6.0
MAX_SAY = 3.0  # times the common noise, past which a slice's own says no more of the others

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

    @property
    def overdispersion(self) -> float:
        """`scatter`, over that of independent events."""
        return self.scatter * self.blocks / self.unit


def add_blocks(blocks: Sequence[BlockSums]) -> BlockSums:
    """Without the mix, which is costly and seldom read."""
    if len(blocks) == 1:
        return blocks[0]
    return _block_sums(*map(sum, zip(*(_fields(each)[:-1] for each in blocks), strict=True)))


def add_mixes(blocks: Sequence[BlockSums]) -> Weights:
    return reduce(add_weights, (each.mix for each in blocks), {})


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


class Deviation(NamedTuple):
    """Some recent blocks against the nearest value that would be no fault, the `edge`."""

    tested: BlockSums
    against: Baseline | None  # None for a limit
    runs: tuple[list[BlockSums], list[BlockSums]]  # what the baseline and `tested` are sums of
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
        self.recent.append(block)
        self.keep_last(RECENT_BLOCKS, retire=not is_frozen)

    def list_differences(self, noise: NoiseCurve) -> Iterator[Difference]:
        """Read once before each `add`. The latest block is left out: it may yet prove a fault."""
        blocks = self.recent[:-1]
        past, excess = add_blocks([self.history, *blocks]), 1.0
        if past.unit and past.blocks >= MIN_BASELINE:
            excess = max(past.overdispersion / MAX_SAY / noise.of_run(past.span).factor, 1.0)
        for run in range(1, len(blocks) // 2 + 1):
            old, new = add_blocks(blocks[-2 * run : -run]), add_blocks(blocks[-run:])
            if variance := excess * (old.variance + new.variance):
                square = (new.mean - old.mean) * (new.mean - old.mean) / variance
                yield Difference(square, 1, run, (old.windows + new.windows) / 2.0)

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

    def has_baseline(self, against: str | None) -> bool:
        blocks = self.history.blocks + len(self.recent)
        return (self.is_given and against != "history") or blocks >= MIN_BASELINE

    def list_baselines(self, against: str | None) -> tuple[Baseline, ...]:
        if against == "reference" or (self.is_given and against is None):
            return ("reference",)
        is_settled = against is None and self.settled.blocks >= MIN_SETTLED
        return ("history", "settled") if is_settled else ("history",)

    def _list_baseline(self, horizon: int, against: Baseline, is_frozen: bool) -> list[BlockSums]:
        earlier = [] if is_frozen else self.recent[:-horizon]
        if against == "reference":
            room = 0 if self.is_given else REFERENCE_BLOCKS - round(self.reference.blocks)
            return [self.reference, *earlier[:room]]
        return [self.settled] if against == "settled" else [self.history, *earlier]

    def _sum_past(self, horizon: int, against: Baseline, is_frozen: bool) -> BlockSums:
        """The blocks that tell this slice's own noise. Those of a fault must not pass for it."""
        if against == "settled":  # a slide may have begun since
            return self.settled
        spare = round(self.history.blocks) + len(self.recent) - MIN_BASELINE
        left_out = max(horizon, min(RECOVERY_BLOCKS, spare))  # not every fault fires at once
        return add_blocks(self._list_baseline(left_out, "history", is_frozen))

    def change(
        self, horizon: int, against: Baseline, noise: NoiseCurve, is_frozen: bool = False
    ) -> Deviation | None:
        runs = self._list_baseline(horizon, against, is_frozen), self.recent[-horizon:]
        baseline, tested = map(add_blocks, runs)
        is_given = self.is_given and against == "reference"
        if baseline.blocks < (1 if is_given else MIN_BASELINE):
            return None
        if against == "history" and not is_frozen:  # neighbours share some of their luck
            ours = theirs = noise.of_run(tested.windows, baseline.windows)
        else:
            ours, theirs = noise.of_run(tested.windows), noise.of_run(baseline.windows)
        past = self._sum_past(horizon, against, is_frozen)
        between_variance, degrees = _measure_own_noise(tested, past, noise, ours.degrees_of_freedom)
        variance = ours.factor * _sampling(tested, baseline) + theirs.factor * baseline.variance
        variance += between_variance * (1.0 + 1.0 / baseline.blocks)
        if not is_given:  # a young slice may move of itself, whatever others have seen
            degrees = min(degrees, PRIOR_DEGREES_OF_FREEDOM + 2.0 * baseline.blocks**2)
        usual = unstabilize(baseline.mean, self.scale)
        return Deviation(tested, against, runs, self.scale, usual, usual, variance, degrees)

    def breach(self, horizon: int, low: float, high: float, noise: NoiseCurve) -> Deviation:
        """The recent blocks against the nearer of two limits."""
        tested = add_blocks(blocks := self.recent[-horizon:])
        value = unstabilize(tested.mean, self.scale)
        limit = low if high == math.inf or value - low < high - value else high
        past = self._sum_past(horizon, "history", is_frozen=False)
        factor, degrees = noise.of_run(tested.windows)
        between_variance, degrees = _measure_own_noise(tested, past, noise, degrees)
        variance = factor * _sampling(tested, past) + between_variance
        return Deviation(tested, None, ([], blocks), self.scale, limit, limit, variance, degrees)


def _sampling(tested: BlockSums, baseline: BlockSums) -> float:
    """The variance that the baseline implies for so many events. Their own can only raise it."""
    implied = baseline.unit / baseline.blocks / tested.size if baseline.blocks else 0.0
    return max(implied, tested.variance)


def _measure_own_noise(
    tested: BlockSums, past: BlockSums, noise: NoiseCurve, shared_degrees: float
) -> tuple[float, float]:
    """A variance that no pooling of blocks removes, and the test's degrees of freedom."""
    degrees = max(past.blocks - 1.0, 0.0)
    if not (tested.unit or past.unit):  # the spread between blocks is all there is to go by
        if past.blocks < MIN_BASELINE:
            return 0.0 if noise is INDEPENDENT else math.inf, 1.0
        return past.scatter * past.blocks / past.size, degrees
    if degrees and past.unit:
        own, common = past.overdispersion, noise.of_run(past.span).factor
        if own > common * (1.0 + 4.0 * math.sqrt(2.0 / degrees)):  # this slice moves of itself
            return (own - common) * past.unit / past.size, degrees
    return 0.0, shared_degrees
