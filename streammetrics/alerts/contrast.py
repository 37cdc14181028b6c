"""The same slices before and after, brought to one traffic mix, and how far a metric has moved."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..accumulators.unlabelled import score_drift
from ..streams.matching import Matching, Pair, SliceArray
from ..streams.slice_keys import Overflow
from ..streams.state_array import ObjectArray
from .metrics import IDEAL, describe_metric, read_metric, read_spreads
from .rules import Change, ScoreDrift, SkippedShare, VolumeFall
from .series import measure_block
from .states import class_counts

Measure = Change | ScoreDrift | SkippedShare | VolumeFall  # a metric, and the move that matters

BINS = 256  # of the states that are compared; more would only be slower
MIN_RARER = 10  # events of the rarer class, under which a variance cannot be trusted
MIN_SCORES = 100  # for a PSI, which cuts them into ten parts
PSI_DEGREES_OF_FREEDOM = 9


class Move(NamedTuple):
    """A metric before and after. `score` is the harm in standard errors: negative is a gain."""

    figure: str
    before: float
    after: float
    score: float = 0.0
    size: float = 0.0  # the harm, as a multiple of the least that would raise an alert

    @property
    def is_large(self) -> bool:
        """Half will do, since the events may include some from before the fault."""
        return self.size > 0.5


def match_slices(before: Any, after: Any) -> Matching:
    """Each slice of either state is a stratum. States sliced differently have only one, `()`."""
    old, new = before.slice_array(), after.slice_array()
    if not (old and old.cells and new and new.cells) or before.slice_fields != after.slice_fields:
        totals = (state.overall().copy() for state in (before, after))
        old, new = (SliceArray({(): 0}, ObjectArray({0: total}), total) for total in totals)

    def list_strata(ours: SliceArray, theirs: SliceArray) -> dict[Hashable, Hashable]:
        is_whole = Overflow.KEY not in theirs.cells  # else the keys that it lacks may be there
        return {key: key if is_whole or key in theirs.cells else Overflow.KEY for key in ours.cells}

    return Matching((old, list_strata(old, new)), (new, list_strata(new, old)))


def measure_moves(
    pair: Pair, measures: Sequence[Measure], duration_ratio: float, only_large: bool = False
) -> list[Move]:
    """`duration_ratio` is the time that `after` spans, over that of `before`.

    With `only_large`, a metric's small move gets no score, which spares its costly variance.
    """
    moves = []
    names = [each.figure for each in measures if isinstance(each, Change)]
    spreads = functools.cache(lambda: [read_spreads(state, *names) for state in pair])
    for measure in measures:
        if isinstance(measure, VolumeFall):
            moves.append(_measure_volume(pair, measure, duration_ratio))
        elif isinstance(measure, SkippedShare):
            moves.append(_measure_skipped(pair, measure))
        elif isinstance(measure, ScoreDrift):
            moves.append(_measure_drift(pair, measure))
        else:
            moves.append(_measure_metric(pair, measure, spreads, only_large))
    return moves


def _measure_metric(
    pair: Pair, rule: Change, read_both: Callable[[], list[Any]], only_large: bool
) -> Move:
    name, about = rule.figure, describe_metric(pair.after, rule.figure)
    before, after = (read_metric(state, name) for state in pair)
    rarer = min(class_counts(pair.before))
    # Positives that should have come count too, or a slice that lost them all could not be tested.
    due = max(min(class_counts(pair.after)), rarer * pair.after.count / max(pair.before.count, 1))
    if min(rarer, due) < MIN_RARER:
        return Move(name, before, after)
    harm, tested = max(sign * (after - before) for sign in rule.signs(about)), 1.0
    if rule.direction == "worse" and name in IDEAL:  # a move towards it is no harm
        low, high = sorted((before, IDEAL[name]))
        harm = max(after - high, low - after)
        if 0.0 < harm < abs(after - before):  # only the part beyond it is tested
            tested = harm / abs(after - before)
    harm = math.inf if math.isnan(harm) else harm  # a ratio to no positives
    move = Move(name, before, after, size=_over(harm, rule.size(about, before)))
    if only_large and not move.is_large:
        return move
    spreads = read_both()
    old, new = (measure_block(state, name, own) for state, own in zip(pair, spreads, strict=True))
    if old is None or new is None:
        return Move(name, before, after)
    # A small sample that was lucky also underrates its variance, so take the noisier side's.
    variance = max(old.unit, new.unit) * (1.0 / old.size + 1.0 / new.size)
    if name not in spreads[1]:  # take one event's noise to be as large as the metric itself
        variance = max(before**2, after**2) * (1.0 / rarer + 1.0 / due)
    gap = abs(new.mean - old.mean)
    score = tested * gap / math.sqrt(variance) if variance else 0.0
    return move._replace(score=math.copysign(score, harm))


def _measure_drift(pair: Pair, rule: ScoreDrift) -> Move:
    old, new = (sum(state.effective_counts() or [state.count]) for state in pair)
    if min(old, new) < MIN_SCORES or not (pair.before.total_weight and pair.after.total_weight):
        return Move("psi", 0.0, math.nan)
    psi = score_drift(pair.before.served_scores(), pair.after.served_scores()).psi
    chi_square = psi / (1.0 / old + 1.0 / new)
    score = max(math.sqrt(chi_square) - math.sqrt(PSI_DEGREES_OF_FREEDOM), 0.0)
    return Move("psi", 0.0, psi, score, psi / rule.psi)


def _measure_volume(pair: Pair, rule: VolumeFall, duration_ratio: float) -> Move:
    """The root of a Poisson count has a variance of a quarter."""
    expected, count = pair.before.count * duration_ratio, pair.after.count
    score = 2.0 * (math.sqrt(expected) - math.sqrt(count)) / math.sqrt(1.0 + duration_ratio)
    return Move("count", expected, count, score, _over(expected - count, rule.share * expected))


def _measure_skipped(pair: Pair, rule: SkippedShare) -> Move:
    """The angle of a binomial share has a variance of a quarter over its trials."""
    old, new = (state.count + state.skipped for state in pair)
    if not (old and new):
        return Move("skipped_share", math.nan, math.nan)
    before, after = pair.before.skipped / old, pair.after.skipped / new
    gap = math.asin(math.sqrt(after)) - math.asin(math.sqrt(before))
    score = 2.0 * gap / math.sqrt(1.0 / old + 1.0 / new)
    return Move("skipped_share", before, after, score, _over(after - before, rule.share))


def _over(harm: float, least: float) -> float:
    return harm / least if least else math.inf if harm > 0.0 else 0.0
