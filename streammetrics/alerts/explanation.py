"""Why a metric changed between two states: the fewest field values, or the traffic mix.

The method is a scan statistic, in three steps:

1. Each slice is given the same weight before and after, so that the mix cannot move a metric.
2. Every group of slices that field values can name is tested for harm, and so is the whole. Where
   a fault lies, the score is highest: a wider group dilutes it, and a narrower has fewer events.
3. The best group is a cause. Its slices are set aside and the rest are scanned again.

If that finds nothing and traffic has moved between versions, the scan is repeated with the versions
pooled: the new one must be as good as what it replaced.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Literal, NamedTuple

from ..accumulators.difference import overall_snapshot
from ..core.figures import NotApplicableError
from ..core.report import jsonable
from ..formulas.intervals import z_of
from ..streams.matching import Pair
from ..streams.slice_keys import Overflow, field_values, key_name
from .alert import format_apart
from .contrast import BINS, Measure, Move, match_slices, measure_moves
from .metrics import describe_metric
from .rules import Change, Detector, Limit, Rule, ScoreDrift, SkippedShare, VolumeFall
from .states import MAX_KEY_TEXT, check_applicable, default_rules

FALSE_CAUSES = 0.002  # the chance that noise alone gives a cause
VALUE_COST = 4.0  # of the squared score: one more field value must earn two standard errors
MAX_FIELDS, MAX_CAUSES = 3, 5  # values in a cause, and causes
MIN_ROLLOUT = 0.03  # of the events, which a version must gain to be blamed for moving the whole
MAX_GROUPS = 200  # of several slices that are tested: the largest

Where = dict[str, Any]  # field values, which name the slices that have them all
_NO_MOVE = Move("", math.nan, math.nan)
_TITLES = {"psi": "Score drift (PSI)", "count": "Volume", "skipped_share": "Skipped share"}


class Finding(NamedTuple):
    """Some slices, their shares of the events before and after, and their metrics."""

    where: Where
    shares: tuple[float, float]
    moves: list[Move]  # as reports show them, with no reweighting; the clearest harm is first
    message: str


@dataclass(frozen=True)
class Explanation:
    """What changed between two states, which prints as a sentence for each finding.

    `verdict` is "fault" if some slices got worse, and `findings` then has each cause. It is "mix"
    if the whole got worse only because traffic moved, and `findings` has the field value whose
    share moved most. Otherwise it is "none". `overall` has the metrics of all the events, and
    `same_mix` has them with each slice weighted alike on both sides.
    """

    verdict: Literal["fault", "mix", "none"]
    findings: list[Finding]
    overall: list[Move]
    same_mix: list[Move]
    message: str

    @property
    def cause(self) -> list[Where]:
        """The field values of each fault. It is empty if that is everywhere, or there is none."""
        return [each.where for each in self.findings if each.where and self.verdict == "fault"]

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, Any]:
        """The fields, in JSON's types."""
        findings = [
            {"where": where, "shares": shares, "metrics": list_metrics(moves)}
            for where, shares, moves, _ in self.findings
        ]
        return jsonable(
            {"verdict": self.verdict, "cause": self.cause, "message": self.message}
            | {"findings": findings, "overall": list_metrics(self.overall)}
            | {"same_mix": list_metrics(self.same_mix)}
        )


def list_metrics(moves: Sequence[Move]) -> dict[str, dict[str, float]]:
    return {move.figure: {"before": move.before, "after": move.after} for move in moves}


def explain(
    before: Any,
    after: Any,
    *metrics: str | Rule,
    known: Sequence[Where] = (),
    suspect: Where | None = None,
    duration_ratio: float = 1.0,
    overdispersion: float = 1.0,
) -> Explanation:
    """Say where a model got worse between two states with the same slice fields, if it did.

    `metrics` are names, or rules, which also say what size of move matters. By default they are
    those of the state's default rules. Causes that are `known` already are left out of the search,
    and so is the overflow slice, which may hold some of their events.
    With a `suspect`, the only small groups that are tried are those that take it in: that is quick.
    Only a rule on volume needs `duration_ratio`: the time that `after` spans, over `before`'s.
    `overdispersion` is how many times noisier the metrics are than if events were independent.

    >>> import streammetrics as sm
    >>> before, after = (sm.Sliced(sm.BinaryMetrics(), by="device") for _ in range(2))
    >>> for state, tablet in ((before, [100, 400]), (after, [250, 250])):
    ...     state.update_counts([100, 400], [500, 500], [0.2, 0.8], key="phone")
    ...     state.update_counts(tablet, [500, 500], [0.2, 0.8], key="tablet")
    >>> explanation = explain(before, after)
    >>> explanation.cause
    [{'device': 'tablet'}]
    >>> print(explanation)
    Where device is 'tablet' (50% of events): ROC AUC fell from 0.800 to 0.500.
    """
    measures = _choose_measures(before, after, metrics)
    scan = _Scan(before, after, measures, duration_ratio)
    scans = [scan]
    if Overflow.KEY in scan.keys and len(scan.fields) > 1:  # a field alone may have lost nothing
        apart = [x for x in scan.fields if all(where.keys() == {x} for where in known)]
        rolled = ((before.rollup(field), after.rollup(field)) for field in apart)
        scans += [_Scan(*states, measures, duration_ratio) for states in rolled]
    found = {each: each.find_causes(known, suspect, overdispersion) for each in scans}
    best = max(scans, key=lambda each: sum(move.score**2 for move in found[each].values()))
    overall = measure_moves(Pair(before.overall(), after.overall()), measures, duration_ratio)
    same_mix = scan.measure(frozenset(range(len(scan.keys))), False)
    if findings := [best.describe(group) for group in found[best]]:
        message = " ".join(each.message for each in findings)
        return Explanation("fault", findings, overall, same_mix, message)
    if pooled := _explain_rollout(scan, known, suspect, overdispersion):
        return pooled
    for whole, within in zip(overall, same_mix, strict=True):
        if _is_mix(whole, within) and (group := scan.find_shift()):
            finding = scan.describe(group)
            message = _describe_mix(finding, whole, after.overall())
            return Explanation(
                "mix", [finding._replace(message=message)], overall, same_mix, message
            )
    message = "No slice is clearly worse." if scan.is_shared else "No slice is on both sides."
    return Explanation("none", [], overall, same_mix, message)


def _explain_rollout(
    scan: _Scan, known: Sequence[Where], suspect: Where | None, overdispersion: float
) -> Explanation | None:
    """With the versions pooled, if traffic has moved between them. A fault names the worst."""
    before, after = scan.states
    field, changes = after.version_field, [x for x in scan.measures if isinstance(x, Change)]
    if not (changes and field in scan.fields) or any(field in where for where in known):
        return None
    old, new = (state.rollup(field).slices() for state in scan.states)
    shares = {
        key: (old[key].count / before.overall().count if key in old else 0.0, x.count / total)
        for key, x in new.items()
        if key is not Overflow.KEY and x.count and (total := after.overall().count)
    }
    if not (gained := [key for key, (was, now) in shares.items() if now - was >= MIN_ROLLOUT]):
        return None
    sides = without_version(before, field), without_version(after, field)
    suspect = suspect and {name: x for name, x in suspect.items() if name != field}
    found = explain(*sides, *changes, known=known, suspect=suspect, overdispersion=overdispersion)
    if found.verdict != "fault":
        return found

    def measure_harm(key: Hashable) -> float:
        moves = measure_moves(Pair(before.overall(), new[key].overall()), changes, 1.0)
        return max(move.score for move in moves)

    where = {field: (worst := max(gained, key=measure_harm))}
    *others, last = (
        x if x.where else x._replace(where=where, shares=shares[worst]) for x in found.findings
    )
    moved = " " + _describe_shift(where, shares[worst])
    findings = [*others, last._replace(message=last.message + moved)]
    return replace(found, findings=findings, message=found.message + moved)


def without_version(state: Any, field: str) -> Any:
    """A sliced state with all its versions together."""
    others = [name for name in state.slice_fields if name != field]
    return state.rollup(*others) if others else state.overall()


def rank_slices(before: Any, after: Any, *metrics: str | Rule) -> list[tuple[Hashable, Move]]:
    """The slices that got worse beyond noise, each with its clearest harm, the clearest first."""
    measures, matching = _choose_measures(before, after, metrics), match_slices(before, after)
    threshold = z_of(1.0 - FALSE_CAUSES / len(matching.strata) / len(measures))
    worst = {
        key: _by_harm(measure_moves(matching.add_strata([place], BINS), measures, 1.0))[0]
        for place, key in enumerate(matching.strata)
    }
    worse = [(key, move) for key, move in worst.items() if move.is_large and move.score > threshold]
    return sorted(worse, key=lambda each: -each[1].score)


def _by_harm(moves: list[Move]) -> list[Move]:
    return sorted(moves, key=lambda move: (not move.is_large, -move.score))


def as_measure(metric: str | Rule) -> Measure | None:
    """A rule as a move from a baseline, if it is one. A limit is crossed by a move towards it."""
    if isinstance(metric, str):
        return Change(metric)
    if isinstance(metric, Limit):
        way: Any = "falls" if metric.above is None else "rises" if metric.below is None else None
        return Change(metric.figure, None, way or "changes")
    if isinstance(metric, Change | Detector):
        return Change(metric.figure, metric.by, metric.direction)
    return metric if isinstance(metric, ScoreDrift | SkippedShare | VolumeFall) else None


def _choose_measures(before: Any, after: Any, metrics: Sequence[str | Rule]) -> list[Measure]:
    measures = [*filter(None, map(as_measure, metrics or shared_measures(before, after)))]
    if not measures:
        raise NotApplicableError("Name a metric to explain: these states declare none in common.")
    for state in (before, after):
        check_applicable(measures, overall_snapshot(state))
    return list(dict.fromkeys(measures))


def shared_measures(before: Any, after: Any) -> list[Change]:
    """The default rules on metrics that both states have, or else the first such loss."""
    old, new = (overall_snapshot(state).empty() for state in (before, after))
    known = old.figures().keys() & new.figures()
    rules = [each for each in default_rules(new) if isinstance(each, Change)]
    losses = [Change(name) for name in new.losses if name in known]
    return [rule for rule in rules if rule.figure in known] or losses[:1]


def is_within(where: Where, wider: Where) -> bool:
    """Whether every slice that `where` names is one of those that `wider` does."""
    return wider.keys() <= where.keys() and overlaps(where, wider)


def overlaps(one: Where, other: Where) -> bool:
    """Whether some slice could have the field values of both."""
    return all(key_name(one[field]) == key_name(other[field]) for field in one.keys() & other)


def select(state: Any, where: Where) -> Any:
    """The plain state of the events that have these field values. To be read, and not changed."""
    if not where:
        return state.overall()
    if not state.slice_fields:  # so the key is one value, whatever its columns
        return state.slices().get(where["key"], state.overall().empty()).overall()
    return state.where(where).overall()


_Group = tuple[tuple[str, Any], ...]  # a `Where` that can be a key


class _Scan:
    def __init__(
        self, before: Any, after: Any, measures: Sequence[Measure], duration_ratio: float
    ) -> None:
        self.states, self.measures = (before, after), measures
        self._duration_ratio = duration_ratio
        self._matching = match_slices(before, after)
        self.keys, self.is_shared = self._matching.strata, len(self._matching.shared) > 0
        self.fields = () if self.keys == [()] else after.slice_fields or ("key",)
        self._groups: dict[_Group, set[int]] = defaultdict(set)  # with places in `keys`
        for place, key in enumerate(self.keys):
            for group in _list_groups(field_values(self.fields, key)):
                self._groups[group].add(place)
        totals = [[max(state.overall().count, 1)] for state in self.states]
        self._slice_shares = (self._matching.counts / totals).tolist()
        self.measure = functools.cache(self._measure)

    def _shares(self, group: _Group) -> tuple[float, float]:
        before, after = (sum(map(x.__getitem__, self._groups[group])) for x in self._slice_shares)
        return before, after

    def _measure(self, places: frozenset[int], only_large: bool) -> list[Move]:
        total = self._matching.add_strata(places, BINS)
        return measure_moves(total, self.measures, self._duration_ratio, only_large)

    def _worst(self, places: set[int]) -> Move:
        return _by_harm(self.measure(frozenset(places), True))[0] if places else _NO_MOVE

    def find_causes(
        self, known: Sequence[Where], suspect: Where | None, overdispersion: float
    ) -> dict[_Group, Move]:
        """Each cause with its clearest harm, outside the slices that are `known`."""
        groups = sorted(self._groups, key=lambda group: -max(self._shares(group)))
        small = [each for each in groups[MAX_GROUPS:] if len(self._groups[each]) == 1]
        n_tests = (len(groups[:MAX_GROUPS]) + len(small)) * len(self.measures)
        threshold = z_of(1.0 - FALSE_CAUSES / n_tests) * math.sqrt(overdispersion)  # Bonferroni
        cost = VALUE_COST * overdispersion
        if suspect is not None:
            small = [each for each in groups[MAX_GROUPS:] if is_within(suspect, dict(each))]
        groups[MAX_GROUPS:] = small
        causes: dict[_Group, Move] = {}
        explained = {
            place
            for place, key in enumerate(self.keys)
            for where in known
            if key is Overflow.KEY or is_within(field_values(self.fields, key), where)
        }
        for _ in range(MAX_CAUSES):
            moves = {group: self._worst(self._groups[group] - explained) for group in groups}
            groups = [g for g in groups if moves[g].is_large and moves[g].score > threshold]
            if not groups:
                break
            best = max(groups, key=lambda group: moves[group].score ** 2 - cost * len(group))
            explained |= self._groups[best]
            # A wider group whose other slices are nearly as bad is the same fault, in fewer values.
            parts = [
                g for g in causes if set(best) < set(g) and causes[g].size <= 2 * moves[best].size
            ]
            if parts or not causes or moves[best].size > 1.0:
                causes[best] = max([moves[best], *map(causes.pop, parts)], key=lambda m: m.score)
        return dict(sorted(causes.items(), key=lambda each: -each[1].score))

    def find_shift(self) -> _Group | None:
        """The field value that gained the most of the traffic."""
        singles = (group for group in self._groups if len(group) == 1)
        return max(
            singles,
            key=lambda g: self._shares(g)[1] - self._shares(g)[0],
            default=None,
        )

    def describe(self, group: _Group) -> Finding:
        total = Pair(*(select(state, dict(group)) for state in self.states))
        moves = measure_moves(total, self.measures, self._duration_ratio)
        found = dict(group), self._shares(group), _by_harm(moves)
        return Finding(*found, _describe_fault(*found, total.after))


def _list_groups(values: Where) -> Iterator[_Group]:
    for size in range(MAX_FIELDS + 1):
        yield from combinations(values.items(), size)


def _is_mix(whole: Move, within: Move) -> bool:
    """Whether a clear harm to the whole is mostly gone once the mix is held still."""
    is_clear = whole.is_large and whole.score > z_of(1.0 - FALSE_CAUSES)
    left = (within.after - within.before) / (whole.after - whole.before) if is_clear else math.nan
    return left < 0.5


def describe_where(where: Where) -> str:
    """Such as "country is 'de' and device is 'tablet'"."""
    names = {field: key_name(value)[:MAX_KEY_TEXT] for field, value in where.items()}
    return " and ".join(
        f"{field} is {'missing' if where[field] is None else repr(name)}"
        for field, name in names.items()
    )


def _describe_move(move: Move, state: Any) -> str:
    title = _TITLES.get(move.figure) or describe_metric(state, move.figure).title
    before, after = format_apart(move.before, move.after)
    if move.figure == "psi":
        return f"{title} is {move.after:.2g}"
    if move.figure == "count":
        before, after = f"{move.before:,.0f}", f"{move.after:,.0f} events"
    verb = "fell" if move.after < move.before else "rose"
    return f"{title} {verb} from {before} to {after}"


def _describe_fault(
    where: Where, shares: tuple[float, float], moves: list[Move], state: Any
) -> str:
    first, *others = moves
    clear = [move for move in others if move.is_large and move.score > z_of(1.0 - FALSE_CAUSES)]
    changes = "; ".join(_describe_move(move, state) for move in (first, *clear))
    if not where:
        return f"Everywhere: {changes}."
    share = shares[first.figure != "count"]
    return f"Where {describe_where(where)} ({100 * share:.3g}% of events): {changes}."


def _describe_shift(where: Where, shares: tuple[float, float]) -> str:
    before, after = (f"{100 * share:.3g}%" for share in shares)
    return f"Events where {describe_where(where)} went from {before} to {after}."


def _describe_mix(finding: Finding, whole: Move, state: Any) -> str:
    return (
        f"{_describe_move(whole, state)} because the traffic mix moved, and no slice is clearly "
        f"worse. {_describe_shift(finding.where, finding.shares)}"
    )
