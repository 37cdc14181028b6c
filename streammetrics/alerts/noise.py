"""How much noisier a feed's metrics are than independent events would make them.

Users who come back make that overdispersion grow with the time over which a metric is averaged. So
it is measured by time scale, as an Allan variance: from the squared difference between two
neighbouring runs of blocks. That uses no mean, so a young baseline does not bias it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Annotated, NamedTuple, Self

import msgspec
import numpy as np

from ..formulas.bins import Bins, Floats
from ..formulas.drift import GROUPS

OCTAVES = np.arange(14.0)  # the time scales, as log2 of a number of windows
MAX_OCTAVE = 10  # that is measured
SUMMED_OCTAVES = np.arange(6.0)  # past these, a scale adds next to nothing to a test
MAX_WEIGHT = 1000.0  # degrees of freedom at one scale, past which old differences fade
MIN_DEGREES = 6.0  # of freedom: with fewer, Student's tail is far heavier than a log-normal's
MAX_OUTLIER = 8.0  # standard errors: a step that does not fire is still not noise
OVERLAP = 0.6  # a difference shares blocks with the next, so it weighs less by this for each
RUNS = np.array([1, 2, 4, 8])  # the lengths in blocks at which groups of scores are compared
MIN_VARIANCE = 1.0  # of a group's count of positives, for its chi-square to hold

Sums = Annotated[
    list[Annotated[float, msgspec.Meta(ge=0.0, le=1e40)]],
    msgspec.Meta(min_length=MAX_OCTAVE + 1, max_length=MAX_OCTAVE + 1),
]


def _covariance(level_error: float, slope_error: float) -> Floats:
    """Of a curve with an unknown level, and a slope that changes over some three octaves."""
    slopes = slope_error**2 * np.exp(-abs(OCTAVES - OCTAVES[:, None]) / 3.0)
    is_below = OCTAVES[:, None] > OCTAVES
    return level_error**2 + is_below @ slopes @ is_below.T


# What is expected of the logarithm of the overdispersion. Most feeds have some repeat users.
PRIOR_MEAN = math.log(1.3) + 0.05 * OCTAVES
PRIOR_COVARIANCE = _covariance(0.5, 0.2)
METRIC_COVARIANCE = _covariance(0.1, 0.03)  # the part that one metric does not share with others
SLICE_VARIANCE = 0.01  # by which one slice differs from the rest


class Overdispersion(NamedTuple):
    factor: float
    degrees_of_freedom: float


class NoiseCurve:
    """The overdispersion at each octave, from its logarithm and the covariance of their errors."""

    def __init__(self, logs: Floats, covariance: Floats) -> None:
        self.factors, self._covariance = np.exp(logs), covariance
        self._known: dict[tuple[int, int], Overdispersion] = {}

    def of_run(self, windows: float, before: float = math.inf) -> Overdispersion:
        """For the mean of so many windows, less that of the windows just `before` them."""
        shorter = max(min(windows, before), 1.0)
        reach = min(math.log2(max((windows + before) / shorter, 2.0)), len(SUMMED_OCTAVES))
        quarters = round(4.0 * math.log2(shorter)), round(4.0 * reach)
        if (found := self._known.get(quarters)) is None:
            parts = _weigh_octaves(*quarters) * self.factors
            factor = float(parts.sum())
            variance = float(parts @ self._covariance @ parts) / factor**2
            degrees = max(2.0 / variance, MIN_DEGREES) if variance else math.inf
            found = Overdispersion(max(factor, 1.0), degrees)
            self._known[quarters] = found
        return found


INDEPENDENT = NoiseCurve(0.0 * OCTAVES, 0.0 * PRIOR_COVARIANCE)  # for one batch, with no past


@functools.cache
def _weigh_octaves(first: int, reach: int) -> Floats:
    """Both are in quarters of an octave.

    By Haar's decomposition, a run's mean has half its variance at the run's own scale, a quarter
    at twice that, and so on up to the length of all that it is compared with.
    """
    shares = 0.5**SUMMED_OCTAVES * np.clip(reach / 4.0 - SUMMED_OCTAVES, 0.0, 1.0)
    return shares / shares.sum() @ _interpolate(first / 4.0 + SUMMED_OCTAVES)


def _interpolate(octaves: Floats) -> Floats:
    """For each of these, the weights of the two whole octaves around it."""
    return np.maximum(1.0 - abs(np.minimum(octaves, OCTAVES[-1])[:, None] - OCTAVES), 0.0)


class Difference(NamedTuple):
    """Between two neighbouring runs, each of so many blocks and windows."""

    chi_square: float  # if events are independent
    degrees_of_freedom: int
    blocks: int
    windows: float

    @property
    def octave(self) -> float:
        return min(math.log2(max(self.windows, 1.0)), MAX_OCTAVE)

    def limit(self, usual: NoiseCurve) -> float:
        """The largest chi-square that passes for noise."""
        degrees, factor = self.degrees_of_freedom, usual.factors.item(round(self.octave))
        return max(factor, 1.0) * (degrees + MAX_OUTLIER * math.sqrt(2.0 * degrees))


def _zeros() -> list[float]:
    return [0.0] * (MAX_OCTAVE + 1)


class AllanSums(msgspec.Struct, array_like=True):
    """By nearest octave, weighted sums over the differences of one metric in all slices."""

    weights: Sums = msgspec.field(default_factory=_zeros)
    squares: Sums = msgspec.field(default_factory=_zeros)
    octaves: Sums = msgspec.field(default_factory=_zeros)

    def add(self, differences: Iterable[Difference], usual: NoiseCurve) -> None:
        for each in differences:
            octave, degrees = each.octave, each.degrees_of_freedom
            at, weight = round(octave), degrees / (1.0 + OVERLAP * each.blocks)
            square = min(each.chi_square, each.limit(usual)) / degrees
            fade = min(MAX_WEIGHT / (self.weights[at] + weight), 1.0)
            self.weights[at] = fade * (self.weights[at] + weight)
            self.squares[at] = fade * (self.squares[at] + weight * square)
            self.octaves[at] = fade * (self.octaves[at] + weight * octave)


def fit_noise(own: AllanSums, others: Iterable[AllanSums]) -> NoiseCurve:
    """Smooth one metric's measurements across octaves, by Gaussian process regression.

    Repeat users affect all metrics alike, so those of the others count too, for a little less.
    """
    every = np.array([msgspec.structs.astuple(each) for each in (own, *others)])
    metrics, places = np.nonzero(every[:, 0] >= 1.0)
    weights, squares, octaves = every[metrics, :, places].T
    # The logarithm of a mean of squares is too low by 1 / weight, and has twice that variance.
    seen = np.log(np.maximum(squares / weights, 0.5)) + 1.0 / weights
    at = _interpolate(octaves / weights)
    whole, unshared = PRIOR_COVARIANCE @ at.T, METRIC_COVARIANCE @ at.T
    across = whole - unshared * (metrics > 0)
    among = at @ whole - at @ unshared * (metrics[:, None] != metrics) + np.diag(2.0 / weights)
    gain = np.linalg.solve(among, across.T).T
    logs = PRIOR_MEAN + gain @ (seen - at @ PRIOR_MEAN)
    return NoiseCurve(logs, PRIOR_COVARIANCE - gain @ across.T + SLICE_VARIANCE)


class ScoreGroups(msgspec.Struct, array_like=True):
    """One slice's last blocks, as each class's effective counts in ten groups of scores.

    Luck moves each group's rate of positives, so a block measures noise nine times over, where a
    metric does once. A young monitor needs that to tell luck that lasts from a fault.
    """

    edges: Annotated[list[float], msgspec.Meta(max_length=GROUPS - 1)]
    # A block's negatives, positives and windows. Their roots fit half floats, closely enough.
    rows: bytes = b""

    def __post_init__(self) -> None:
        if not (np.isfinite(self._read_rows()).all() and self.edges == sorted(self.edges)):
            raise ValueError("a history of scores and labels is malformed")

    def _read_rows(self) -> Floats:
        return np.frombuffer(self.rows, "<f2").reshape(-1, 2 * GROUPS + 1).astype(float) ** 2

    @classmethod
    def of(cls, bins: Bins) -> Self:
        """The groups are the deciles of the rarer class, so each tells as much as another."""
        through = min(bins.negatives, bins.positives, key=np.count_nonzero).cumsum()
        at = through.searchsorted(np.arange(1, GROUPS) / GROUPS * through[-1])
        return cls(bins.high[np.unique(at)].tolist())

    def add(
        self, bins: Bins, counts: tuple[float, float], windows: int, usual: NoiseCurve
    ) -> list[Difference]:
        """`counts` are the effective negatives and positives of the block with these bins."""
        groups = np.searchsorted(self.edges, bins.low)
        classes = (np.bincount(groups, each, GROUPS) for each in (bins.negatives, bins.positives))
        row = np.concatenate(
            [*(n * x / x.sum() for x, n in zip(classes, counts, strict=True)), [windows]]
        )
        roots = np.minimum(np.sqrt(row), np.finfo("<f2").max).astype("<f2")
        self.rows += roots.tobytes()
        latest = self._read_rows()[::-1].cumsum(axis=0)
        self.rows = self.rows[(1 - 2 * RUNS[-1]) * roots.nbytes :]
        runs = RUNS[len(latest) >= 2 * RUNS]
        new, both = latest[runs - 1], latest[2 * runs - 1]
        columns = *_compare_odds(new[:, :-1], both[:, :-1]), runs, both[:, -1] / 2.0
        every = map(Difference, *(column.tolist() for column in columns))
        found = [each for each in every if each.degrees_of_freedom > 0]
        if len(latest) > 2 and found and found[0].chi_square > found[0].limit(usual):
            # A step, which must not hide itself by passing for noise. Noise would strike again.
            self.rows = roots.tobytes()
            return []
        return found


def _compare_odds(new: Floats, both: Floats) -> tuple[Floats, np.ndarray]:
    """For each row, Zelen's chi-square and its degrees of freedom: did the groups' odds move apart?

    `new` is a part of `both`. A move that all groups share is left to the metrics' own differences.
    """
    negatives, positives = both[:, :GROUPS], both[:, GROUPS:]
    events = np.maximum(negatives + positives, 2.0)
    share = (new[:, :GROUPS] + new[:, GROUPS:]) / events
    variances = share * (1.0 - share) * negatives * positives / (events - 1.0)
    is_used = variances >= MIN_VARIANCE
    gaps = is_used * (new[:, GROUPS:] - share * positives)
    variances = np.where(is_used, variances, 1e-9)
    common = gaps.sum(axis=1) ** 2 / variances.sum(axis=1)
    return np.maximum((gaps * gaps / variances).sum(axis=1) - common, 0.0), is_used.sum(axis=1) - 1
