"""Versions of a model, compared on the traffic that they served at the same time.

In each window, and each slice of the other fields, two versions are scaled to one weight and added
to a pair of running states. Both then have the same mix of times and slices, however the traffic
was routed.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

from ..accumulators.difference import unpaired_difference
from ..core.errors import MergeError, Setting
from ..core.report import Report, Table
from ..formulas.intervals import Interval
from ..formulas.paired import sequence_z
from .matching import Matching, SliceArray
from .slice_keys import Overflow, field_values, key_name

Pair = tuple[Hashable, Hashable]  # the newer version, and the older

MAX_CONCURRENT = 6  # the largest versions of a window are compared, each with each
PAIR_BINS = 1024
MAX_STEP = 20  # times a version's share in the next window or the last, if it ran throughout
_OUTCOMES = {-1: "worse", 0: "no verdict yet", 1: "better"}
_NONE_SHARED = "No two versions share"
_NOT_COMPARED = "Not compared:"
_NO_WINDOWS = (
    "With no times, versions are compared on all their events. If they ran at different times, "
    "give " + Setting("time") + "."
)


class Standing(NamedTuple):
    """A version's metric beside that of an older one. `interval` holds the gap at every look."""

    version: Hashable
    against: Hashable
    figure: str
    value: float
    expected: float
    interval: Interval
    events: int

    @property
    def sign(self) -> int:
        """Whether the version's metric is surely higher (1) or lower (-1). Otherwise 0."""
        return 0 if self.interval.thin else (self.interval[0] > 0) - (self.interval[1] < 0)


def compared_metric(state: Any) -> str | None:
    """The first headline metric of a plain state that has a variance and a better direction."""
    spreads = state.empty().spreads()
    names = (name for name in state.headline or state.FIGURES if name in spreads)
    return next((name for name in names if state.FIGURES[name].better), None)


class VersionWindow(NamedTuple):
    """A window's largest versions and their shares, and each pair's states on shared slices."""

    versions: dict[Hashable, float]  # largest first
    pairs: list[dict[Hashable, Any]]


class _Side(NamedTuple):
    """One version's slices in an array, each with its values of the other fields."""

    array: SliceArray
    strata: dict[Hashable, Hashable]


def split_versions(state: Any, field: str) -> VersionWindow:
    """`state` is sliced by the version's field, and perhaps by others."""
    sides, listed = pooled, sizes = _find_sides(state, field)
    if len(state.slice_fields) > 1 and listed.total() < state.overall().count:
        with suppress(MergeError):  # as where each slice has its own last events
            pooled, sizes = _find_sides(state.rollup(field), field)
    versions, pairs = sorted(sizes, key=lambda x: (-sizes[x], key_name(x)))[:MAX_CONCURRENT], []
    for pair in combinations(versions, 2):
        is_listed = all(2 * listed[x] >= sizes[x] for x in pair)  # or the overflow would hide one
        matching = Matching(*((sides if is_listed else pooled)[version] for version in pair))
        if len(matching.shared):
            states = matching.add_strata(matching.shared, PAIR_BINS)
            pairs.append(dict(zip(pair, states, strict=True)))
    return VersionWindow({x: sizes[x] / sizes.total() for x in versions}, pairs)


def _find_sides(state: Any, field: str) -> tuple[dict[Hashable, _Side], Counter[Hashable]]:
    """Each version's slices, and the events in them."""
    array, fields = state.slice_array(), state.slice_fields
    sides: dict[Hashable, _Side] = defaultdict(lambda: _Side(array, {}))
    counts, sizes = array.parts.counts(), Counter[Hashable]()
    for key, cell in array.cells.items():
        if key is not Overflow.KEY and counts[cell]:
            values = field_values(fields, key)
            version = values.pop(field)
            sides[version].strata[key] = tuple(values.values())
            sizes[version] += counts[cell]
    return sides, sizes


class ConcurrentVersions:
    """`ages` lists versions as they first appeared. `pairs` has two states for each."""

    def __init__(self) -> None:
        self.ages: list[Hashable] = []
        self.pairs: dict[Pair, list[Any]] = {}

    def add_window(self, window: VersionWindow) -> list[Pair]:
        """Take the next window. Returns the pairs that it fed."""
        self.ages += [key for key in window.versions if key not in self.ages]
        fed = []
        for states in window.pairs:
            older, newer = sorted(states, key=self.ages.index)
            fed.append((newer, older))
            sides = states[newer], states[older]
            totals = self.pairs.setdefault((newer, older), [side.empty() for side in sides])
            for total, side in zip(totals, sides, strict=True):
                total.add_state(side)
                total.limit_bins(PAIR_BINS)
        return fed

    def standing(
        self, pair: Pair, name: str, confidence: float, overdispersion: float = 1.0
    ) -> Standing:
        """`name` is a metric that has a variance, which `overdispersion` multiplies."""
        newer, older = self.pairs[pair]
        ours, theirs = newer.spreads()[name], older.spreads()[name]
        counts = newer.count, older.count
        events = math.prod(counts) / sum(counts) / overdispersion
        z = math.sqrt(overdispersion) * sequence_z(events, confidence)
        interval = unpaired_difference(ours.value - theirs.value, ours, theirs, z).interval
        return Standing(*pair, name, ours.value, theirs.value, interval, newer.count)


def compare_versions(
    windows: Iterable[VersionWindow],
) -> tuple[ConcurrentVersions, ConcurrentVersions]:
    """The pairs that share whole windows, and the others. `windows` come oldest first.

    In a window where a version starts or stops, the two may have run one after the other.
    """
    whole, partial = ConcurrentVersions(), ConcurrentVersions()
    busy = [window for window in windows if window.versions]
    for place, window in enumerate(busy):
        near = busy[max(place - 1, 0) : place + 2]
        least = {key: min(x.versions.get(key, 0.0) for x in near) for key in window.versions}
        steady = {key for key, share in window.versions.items() if share <= MAX_STEP * least[key]}
        for versions, wanted in ((whole, True), (partial, False)):
            pairs = [pair for pair in window.pairs if steady.issuperset(pair) == wanted]
            versions.add_window(window._replace(pairs=pairs))
    for pair, sides in whole.pairs.items():  # unless a stray event is all that the two share
        if MAX_STEP * _count_fewer(sides) >= _count_fewer(partial.pairs.get(pair, sides)):
            partial.pairs.pop(pair, None)
    return whole, partial


def _count_fewer(sides: list[Any]) -> int:
    return min(side.count for side in sides)


def add_versions(
    report: Report, windows: Iterable[VersionWindow], length: str | None = None
) -> None:
    """Give a report the table "versions", in place of any that it has.

    `windows` come oldest first. With no `length`, one holds all the events.
    """
    if (name := compared_metric(report.state)) is None:
        return
    about, (versions, partial) = report.state.FIGURES[name], compare_versions(windows)
    standings = [versions.standing(pair, name, 0.95) for pair in reversed(versions.pairs)]
    standings.sort(key=lambda each: each.interval.thin)  # a stray value must not lead
    rows = [_row(each, about.title, 1 if about.better == "higher" else -1) for each in standings]
    title = f"Versions by {about.title}" + (f", in shared windows of {length}" if length else "")
    columns = {"name": "Version", "count": "Events", "value": "Value", "against": "Against"}
    columns |= {"against_value": "Its value", "outcome": "Verdict"}
    remove_versions(report)
    report.tables["versions"] = Table(title, columns, rows)
    notes = [row["verdict"] for row in rows[:MAX_CONCURRENT]]
    if rows and not length:
        notes.append(_NO_WINDOWS)
    elif not (rows or partial.pairs) and len(versions.ages) > 1:
        shared = f"a window of {length}, in any slice" if length else "a slice of the other fields"
        notes.append(f"{_NONE_SHARED} {shared}, so none are compared.")
    for pair in [*reversed(partial.pairs)][:MAX_CONCURRENT]:
        found = partial.standing(pair, name, 0.95)
        if not (rows and found.interval.thin):  # such as a stray value
            notes.append(_describe_partial(found, about.title, str(length)))
    report.notes = [*notes, *report.notes]


def remove_versions(report: Report) -> None:
    """Take out what `add_versions` added."""
    earlier = report.tables.pop("versions", Table("", {}, []))
    outdated = {_NO_WINDOWS, *(row["verdict"] for row in earlier.rows)}
    starts = _NONE_SHARED, _NOT_COMPARED
    report.notes = [x for x in report.notes if x not in outdated and not x.startswith(starts)]


def _describe_partial(found: Standing, title: str, length: str) -> str:
    ours, theirs = (repr(key_name(key)[:100]) for key in (found.version, found.against))
    return (
        f"{_NOT_COMPARED} versions {ours} and {theirs} share only windows of {length} in which one "
        f"starts or stops. There their {title} is {found.value:.3g} and {found.expected:.3g}. If "
        "they ran side by side, use shorter windows or a shorter range."
    )


def _row(found: Standing, title: str, better: int) -> dict[str, Any]:
    outcome = _OUTCOMES[found.sign * better]
    return {
        "name": key_name(found.version),
        "against": key_name(found.against),
        "count": found.events,
        "figure": found.figure,
        "value": found.value,
        "against_value": found.expected,
        "sequence_bounds": found.interval,
        "outcome": outcome,
        "verdict": _sentence(found, title, outcome),
    }


def _sentence(found: Standing, title: str, outcome: str) -> str:
    ours, theirs = (repr(key_name(key)[:100]) for key in (found.version, found.against))
    (low, high), events = found.interval, f"{found.events:,} events"
    if found.interval.thin or math.isnan(low):
        return f"No verdict yet: versions {ours} and {theirs} share too few events to compare."
    if not found.sign:
        return (
            f"No verdict yet: on {events}, the {title} of version {ours} may differ from that of "
            f"{theirs} by anything from {low:+.2g} to {high:+.2g}."
        )
    return (
        f"Version {ours} is {outcome} than {theirs}: on {events}, its {title} differs by "
        f"{found.value - found.expected:+.2g} ({low:+.2g} to {high:+.2g})."
    )
