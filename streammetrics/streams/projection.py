"""From the positives so far, and how mature they are, to the state that is expected in the end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..core.layout import THRESHOLD
from ..core.relabel import correct_scores, relabel
from ..formulas import final_value
from ..formulas.bins import Floats
from ..formulas.confusion import ratio
from ..formulas.final_value import Positives
from ..formulas.intervals import MIN_OUTCOMES, Interval, Spread, z_of
from .delays import Band, DelayCurve
from .slice_keys import Overflow

MIN_MATURITY = 0.02  # below this, nothing that needs the number of positives is estimated
POOLED_MATURITY = 0.1  # the youngest predictions are pooled until they are this mature together
# These need only the scores, or a fair sample of the positives.
RATE_FREE = ("roc_auc", "ks", "recall", "predicted_rate")


class Pending(NamedTuple):
    """Predictions that still wait, spread from `start` to `end` (microseconds), as three states.

    `arrivals` has them all as negatives, and `labelled` those whose label has come. A label that
    is corrected stays there beside its correction, and is added to `retracted` as well.
    """

    start: int
    end: int
    arrivals: Any
    labelled: Any
    retracted: Any = None

    def map(self, function: Callable[[Any], Any]) -> Pending:
        states = (None if state is None else function(state) for state in self[2:])
        return Pending(self.start, self.end, *states)


@dataclass
class Projection:
    """A plain state as it is expected to end, and how far from that it may."""

    state: Any
    maturity: float
    notes: list[str]
    hidden: list[str] = field(default_factory=list)
    positives: Positives | None = None  # of the pending predictions, if they were estimated
    seen: float = 0.0  # the weight of those that have come
    unit: float = 1.0  # of one event
    prior: float = 0.0  # the weight to come after half a positive more, as Jeffreys' prior has it
    arrived: float = 0.0  # the pending predictions' weight, times their maturity

    def intervals(self, confidence: float) -> dict[str, Interval]:
        """For the final values."""
        state, positives, z = self.state, self.positives, z_of(confidence)
        if positives is None or not state.total_weight:
            return {name: self._narrow(each, z) for name, each in state.spreads().items()}
        known, spreads = state.figures(), state.spreads()
        is_open = self.prior > 0.0
        thin = is_open and state.effective_counts()[1] < MIN_OUTCOMES
        found = {}
        for name, slopes in self._slopes(positives, known):
            if name in spreads and name not in self.hidden:
                variance = max(float((slopes**2 * positives.variances).sum()), 0.0)
                scale = "log" if spreads[name].scale == "log" else "logit"
                spread = spreads[name]._replace(variance=variance, scale=scale, bounds=None)
                is_settled = not is_open or name == "predicted_rate"
                ends = (spread.value,) * 2 if is_settled else spread.interval(z)
                found[name] = Interval(ends, thin and not is_settled)
        low, high = found["actual_rate"] = self._rate_interval(positives, known["actual_rate"], z)
        if "calibration_ratio" in known:
            predicted = known["predicted_rate"]
            ends = ratio(predicted, high), predicted / low if low else math.inf
            found["calibration_ratio"] = Interval(ends)
        return found

    def _narrow(self, spread: Spread, z: float) -> Interval:
        """The events so far are a sample of the final ones, drawn without replacement."""
        if not (rest := 1.0 if math.isnan(self.maturity) else 1.0 - self.maturity):
            return Interval((spread.value, spread.value))
        narrow = spread._replace(variance=spread.variance * rest, trials=spread.trials / rest)
        return narrow.interval(z)

    def _slopes(
        self, positives: Positives, known: dict[str, float]
    ) -> Iterator[tuple[str, Floats]]:
        state = self.state
        if not 0.0 < known["actual_rate"] < 1.0:
            return
        if not math.isnan(auc := known["roc_auc"]):
            yield "roc_auc", final_value.auc_slopes(state.bins(), auc, positives.scores)
        if state.threshold is not None:
            counts = state.confusion_counts()
            yield from final_value.confusion_slopes(counts, positives.flagged).items()
        if state.score_type != "rank":
            is_logit, weight = state.score_type == "logit", state.total_weight
            slopes = final_value.probability_slopes(positives.scores, is_logit, known, weight)
            yield from slopes.items()

    def _rate_interval(self, positives: Positives, rate: float, z: float) -> Interval:
        weight = self.state.total_weight
        unseen = max(float(positives.weights.sum()) - self.seen, 0.0)
        so_far = max(rate - unseen / weight, 0.0)
        if self.hidden:
            return Interval((so_far, 1.0))
        mean, variance = unseen + self.prior, float(positives.variances.sum())
        ends = final_value.unseen_range(mean, variance, self.unit, z)
        low, high = (min(so_far + end / weight, 1.0) for end in ends)
        return Interval((min(low, rate), max(high, rate)))


def project(
    final: Any, pending: Sequence[Pending], curve: DelayCurve, slices: Sequence[Projection] = ()
) -> Projection:
    """All the states are plain ones, and the youngest stretch of time comes first.

    `slices`, if given, are those of the same events, and their positives are used.
    """
    if not pending:
        return Projection(final, 1.0, [])
    if curve.on_timeout == "unknown":
        return _count_labelled(final, pending, curve)
    arrivals = _add_up(final.empty(), [part.arrivals for part in pending])
    if not final.is_kernel_state or arrivals.actual_rate() == 1.0:
        note = (
            "Pending predictions are left out, since the labels so far lack those that will time "
            "out. Only binary metrics in which a timeout is a negative can make up for that."
        )
        return Projection(final, math.nan, [note])
    return _estimate_positives(final, arrivals, pending, curve, slices)


def count_so_far(pending: Pending, on_timeout: str) -> Any:
    """A state like the template, of the events as they would be if every wait ended now.

    None for a kind of state in which a label cannot take the place of a timeout.
    """
    if on_timeout == "unknown":
        return pending.labelled
    if not (arrivals := pending.arrivals).leaf().is_kernel_state:
        return None

    def apply_labels(arrivals: Any, *labelled: Any) -> Any:
        seen, _, count = _read_positives([Pending(0, 0, arrivals, *labelled)])
        return arrivals.with_state(relabel(arrivals.kernel_state(), seen, count))

    if arrivals.leaf() is arrivals:
        return apply_labels(*pending[2:])
    arrivals, *labelled = (state for state in align_slices(pending)[2:] if state is not None)
    return arrivals.combine(apply_labels, *labelled)


def align_slices(pending: Pending) -> Pending:
    """With each slice's labels those of its own arrivals, though keys have overflowed."""
    states = [x for x in pending[2:] if x is not None and x.leaf() is not x]
    if not any(Overflow.KEY in state for state in states):
        return pending
    aligned = iter(states[0].align(*states[1:]))
    return pending.map(lambda _: next(aligned))


def _add_up(total: Any, states: Iterable[Any]) -> Any:
    for state in states:
        if state is not None:
            total.add_state(state)
    return total


def _measure_ages(pending: Sequence[Pending], curve: DelayCurve) -> tuple[Floats, Floats]:
    """Each stretch's span of ages, and its weight."""
    times = np.array([(part.end, part.start) for part in pending], np.float64)
    weights = [0.0 if part.arrivals is None else part.arrivals.total_weight for part in pending]
    return curve.clock - times, np.array(weights, np.float64)


def _mean_shares(bands: list[Band], ages: Floats) -> tuple[Floats, Floats]:
    """The share of labels that should have come, for each stretch: by band, and of all bands."""
    shares = np.column_stack([band.shares(ages) for band in bands])
    return shares, np.average(shares, 1, [len(band.delays) for band in bands])


def _count_labelled(final: Any, pending: Sequence[Pending], curve: DelayCurve) -> Projection:
    """With no label, a prediction is left out, so the labelled ones are a sample of the rest."""
    state, maturity = _add_up(final.copy(), [part.labelled for part in pending]), math.nan
    if not curve.doubt:
        shares = _mean_shares(curve.bands[1], _measure_ages(pending, curve)[0])[1]
        counts = np.array([0 if part.labelled is None else part.labelled.count for part in pending])
        expected = final.count + float((counts / np.maximum(shares, MIN_MATURITY)).sum())
        maturity = (state.count + float(shares.min())) / (
            expected + 1.0
        )  # and one label more, the latest
    note = (
        f"These are the labelled events so far, {state.count - final.count:,} of them still within "
        "their wait. If one class's labels come sooner, it has too large a share of them."
    )
    return Projection(state, maturity, [note])


def _estimate_positives(
    final: Any,
    arrivals: Any,
    pending: Sequence[Pending],
    curve: DelayCurve,
    slices: Sequence[Projection],
) -> Projection:
    ages, weights = _measure_ages(pending, curve)
    if not (total := float(weights.sum())):
        return Projection(_add_up(final.copy(), [arrivals]), 1.0, [])
    seen, stretches, count = _read_positives(pending)
    unit = total / sum(arrivals.effective_counts())
    if slices:
        positives = Positives(*np.concatenate([each.positives for each in slices], axis=1))
        maturity, doubt = sum(each.arrived for each in slices) / total, None
    else:
        maturity, doubt = _find_maturity(curve, ages, weights)
        # With no curve, they may be a small sample of the final positives.
        positives = seen._replace(variances=seen.squares)
        if not doubt:
            positives = _weigh_up(seen, stretches, curve, ages, weights, arrivals)
    if (excess := float(positives.weights.sum()) / total) > 1.0:
        positives = positives._replace(weights=positives.weights / excess)
    prior = math.inf if doubt else 0.5 * unit * max(1.0 - maturity, 0.0) / maturity

    state = final.copy()
    state.add_state(arrivals.with_state(relabel(arrivals.kernel_state(), positives, count)))
    of_all = (maturity * total + final.total_weight) / (total + final.total_weight)
    found = Projection(state, of_all, [], [], positives, float(seen.weights.sum()), unit, prior)
    found.arrived = maturity * total
    waiting = f"{arrivals.count:,} predictions are still within their wait"
    if doubt:
        found.hidden = [name for name in state.FIGURES if name not in RATE_FREE]
        found.notes = [
            f"{waiting}, and too little is known to estimate their positives. {doubt} Metrics "
            f"that need the positive rate are undefined, and the rest take the {count:,} positives "
            "so far as typical. Those to come count as negatives, so if they are a large share of "
            "the events, the AUC is too low."
        ]
    else:
        found.notes = [
            f"{waiting}. They have {count:,} positives so far, which should be {maturity:.0%} of "
            "all if labels keep to their earlier pace. Metrics are estimates of the final values, "
            "and intervals say where those should lie."
        ]
    return found


def _read_positives(pending: Sequence[Pending]) -> tuple[Positives, np.ndarray, int]:
    """The positives so far, each one's stretch, and their number. Retractions weigh below 0."""
    parts, stretches, count = [np.empty((5, 0))], [np.empty(0, np.intp)], 0
    for place, part in enumerate(pending):
        for state, sign in ((part.labelled, 1), (part.retracted, -1)):
            if state is None:
                continue
            bins = state.bins()
            scores, weights, squares = (
                column[bins.positives > 0.0]
                for column in (bins.class_means()[1], bins.positives, bins.positive_squares)
            )
            # A bin may straddle the threshold, but the weight above that is known exactly.
            above = 0.0 if state.threshold is None else state.confusion_counts()[3]
            flagged = np.clip((above - weights.sum() + weights.cumsum()) / weights, 0.0, 1.0)
            parts.append(np.array((scores, flagged, sign * weights, sign * squares, 0 * scores)))
            stretches.append(np.full(len(scores), place))
            count += sign * state.class_counts()[1]
    return Positives(*np.concatenate(parts, axis=1)), np.concatenate(stretches), max(count, 0)


def _pool_youngest(maturities: Floats, weights: Floats) -> Floats:
    """Each stretch's share of the pool, or 0. Alone, a young one's estimate is mostly noise."""
    is_mature = (maturities * weights).cumsum() > POOLED_MATURITY * weights.cumsum()
    pooled = weights * (is_mature.cumsum() - is_mature == 0)
    return pooled / pooled.sum()


def _find_maturity(curve: DelayCurve, ages: Floats, weights: Floats) -> tuple[float, str | None]:
    """That of the stretches together, and why they cannot be estimated, if they cannot."""
    if curve.doubt:
        return math.nan, curve.doubt
    maturity = float(np.average(_mean_shares(curve.bands[1], ages)[1], weights=weights))
    too_young = f"Under {MIN_MATURITY:.0%} of them should have come so far."
    return maturity, too_young if maturity < MIN_MATURITY else None


def _weigh_up(
    seen: Positives,
    stretches: np.ndarray,
    curve: DelayCurve,
    ages: Floats,
    masses: Floats,
    arrivals: Any,
) -> Positives:
    """Let each positive stand for those of its stretch and its band of scores that are to come."""
    (edges, bands), state = curve.bands, arrivals.kernel_state()
    edges, typical = (correct_scores(state, raw)[0] for raw in (edges, curve.typical_scores))
    shares, overall = _mean_shares(bands, ages)
    pool, sizes = _pool_youngest(overall, masses), np.array([len(band.delays) for band in bands])
    is_pooled, cells = pool > 0.0, (stretches, np.searchsorted(edges, seen.scores, "right"))
    shares = np.where(is_pooled[:, None], (shares * pool[:, None]).sum(axis=0), shares)
    shares = (shares * sizes + 1.0) / (sizes + 1.0)  # whose inverse is all but unbiased
    maturity = shares[cells]
    weights, squares = seen.weights / maturity, seen.squares / maturity**2
    variances = squares * (1.0 - maturity)

    # The curve is an estimate too, and its error is common to all the stretches.
    slopes = np.zeros(shares.shape)
    np.add.at(slopes, cells, weights / maturity)
    slopes[is_pooled] = pool[is_pooled, None] * slopes[is_pooled].sum(axis=0)
    error = sum(band.variance(ages, slopes[:, at]) for at, band in enumerate(bands))
    extra = variances * (error / own if (own := variances.sum()) > 0.0 else 0.0)
    found = seen.scores, seen.flagged, weights, squares + extra, variances + extra

    # Few positives, or none, understate the variance. Add that of one more, at any likely score.
    maturity = np.average(shares, 0, masses)[np.searchsorted(edges, typical, "right")]
    unit = masses.sum() / sum(arrivals.effective_counts())
    variances = unit**2 * np.maximum(1.0 - maturity, 0.0) / maturity**2 / len(typical)
    flagged = typical >= state[THRESHOLD]
    more = typical, flagged, 0.0 * variances, 0.0 * variances, variances
    return Positives(*np.concatenate((found, more), axis=1))
