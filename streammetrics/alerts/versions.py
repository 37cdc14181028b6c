"""Whether a version of the model is worse than an older one that runs beside it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, Self

import msgspec

from ..streams.slice_keys import field_key, key_name, one_key
from ..streams.versions import ConcurrentVersions, Pair, Standing, VersionWindow
from .alert import Transition, format_apart
from .noise import NoiseCurve
from .rules import VersionGap
from .series import Count
from .states import MAX_KEY_TEXT

CONFIDENCE = 0.95  # over a pair's whole life. A rule's size makes false alerts rarer still
MAX_APART = 10  # windows with events that two versions may not share, before they are parted
MAX_PARTED = 32  # pairs that are kept in case they meet again, as a sparse canary does
MAX_VERSIONS = 1000  # whose order of appearance is remembered


class VersionWatch:
    """The running comparison of each pair of versions, for as long as both have traffic."""

    def __init__(self) -> None:
        self._versions = ConcurrentVersions()
        self._apart: dict[Pair, int] = {}  # windows since each pair last shared one
        self._shared: Counter[Pair] = Counter()  # windows

    def add_window(self, found: VersionWindow) -> None:
        if not found.versions:
            return
        versions, apart = self._versions, self._apart
        apart |= {pair: windows + 1 for pair, windows in apart.items()}
        apart |= dict.fromkeys(fed := versions.add_window(found), 0)
        self._shared.update(fed)
        parted = sorted((pair for pair in apart if apart[pair] > MAX_APART), key=apart.__getitem__)
        self._drop(parted[MAX_PARTED:])
        del versions.ages[:-MAX_VERSIONS]

    def _drop(self, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            del self._apart[pair], self._shared[pair], self._versions.pairs[pair]

    @property
    def challengers(self) -> list[Hashable]:
        """The versions that now run beside an older one."""
        live = (pair[0] for pair, windows in self._apart.items() if windows <= MAX_APART)
        return list(dict.fromkeys(live))

    def judge(
        self, rule: VersionGap, version: Hashable, is_firing: bool, noise: NoiseCurve
    ) -> Transition | None:
        """It fires if any older version is better, by the rule's size and beyond noise."""
        live = {
            pair: noise.of_run(self._shared[pair]).factor
            for pair, windows in self._apart.items()
            if pair[0] == version and windows <= (MAX_APART if is_firing else 0)
        }
        return judge_pairs(rule, self._versions, live, is_firing, CONFIDENCE)

    def accept(self, version: Hashable) -> None:
        """Make it the version that the others are measured against."""
        self._drop([pair for pair in self._apart if version in pair])
        self._versions.ages = [version, *(key for key in self._versions.ages if key != version)]

    def forget_pairs(self) -> None:
        """Start the comparisons afresh, as after a new threshold."""
        self._drop([*self._apart])

    def dump(self) -> dict[str, Any]:
        pairs = self._versions.pairs.items()
        return {
            "ages": list(self._versions.ages),
            "pairs": [
                [*pair, self._apart[pair], self._shared[pair], *sides] for pair, sides in pairs
            ],
        }

    @classmethod
    def from_dump(cls, dumped: dict[str, Any], template: Any) -> Self:
        watch = cls()
        watch._versions.ages = [one_key(key, None) for key in dumped["ages"]]
        for newer, older, *windows, ours, theirs in dumped["pairs"]:
            if template is None:
                raise ValueError("its versions have no kind of state")
            template.check_merge(ours)
            template.check_merge(theirs)
            pair = one_key(newer, None), one_key(older, None)
            watch._versions.pairs[pair] = [ours, theirs]
            watch._apart[pair], watch._shared[pair] = msgspec.convert(windows, tuple[Count, Count])
        return watch


def key_of_version(fields: tuple[str, ...], field: str | None, version: Hashable) -> Hashable:
    """The key under which alerts name a version."""
    return field_key(str(field), version) if len(fields) > 1 else version


def judge_pairs(
    rule: VersionGap,
    versions: ConcurrentVersions,
    pairs: dict[Pair, float],
    is_firing: bool,
    confidence: float,
) -> Transition | None:
    """`pairs` has each one's overdispersion."""
    worst, excess = None, -math.inf
    for pair, overdispersion in pairs.items():
        found = versions.standing(pair, rule.figure, confidence, overdispersion)
        about = versions.pairs[pair][0].FIGURES[rule.figure]
        signs, size = rule.signs(about), rule.size(about, found.expected)
        harm = max(sign * (found.value - found.expected) for sign in signs)
        harm -= size / 2 if is_firing else size
        if (is_firing or found.sign in signs) and harm > excess:
            worst, excess = (found, about.title), harm
    if worst is None or (excess > 0) == is_firing:
        return None
    return _transition(*worst, is_firing=not is_firing)


def _transition(found: Standing, title: str, is_firing: bool) -> Transition:
    ours, theirs = format_apart(found.value, found.expected)
    version, against = (repr(key_name(key)[:MAX_KEY_TEXT]) for key in found[:2])
    words = (
        f"{title} of version {version} is {'' if is_firing else 'back at '}{ours}, "
        f"against {theirs} for {against} on concurrent traffic"
    )
    return Transition(is_firing, found.figure, found.value, found.expected, found.events, words)
