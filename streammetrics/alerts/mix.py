"""What a shift of traffic between slices would do, if every slice stayed as it typically is."""

from __future__ import annotations

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Annotated, Any

import msgspec

from ..streams.slice_keys import key_name
from .states import class_counts

MIN_SHARE = 0.001  # of a mix, under which a slice is left out of it
MIN_RARER = 10  # events of the rarer class that tell what a slice is like
TYPICAL_BINS, TYPICAL_BLOCKS = 48, 16

Weights = dict[int, Annotated[float, msgspec.Meta(ge=0.0, le=1e300)]]  # by `slice_id`


@functools.lru_cache(1 << 15, typed=True)
def slice_id(key: Any) -> int:
    """Short, and the same in every process."""
    return zlib.crc32(key_name(key).encode(errors="replace"))


def add_weights(first: Weights, second: Weights) -> Weights:
    if not (first and second):
        return first or second
    return first | {each: first.get(each, 0.0) + weight for each, weight in second.items()}


def scale_weights(weights: Weights, factor: float) -> Weights:
    least = MIN_SHARE * sum(weights.values())
    return {each: factor * weight for each, weight in weights.items() if weight >= least}


def share_within(weights: Weights, ids: Any) -> float:
    """The share of a mix that these slices hold. An empty mix has no others."""
    total = sum(weights.values())
    return sum(weight for each, weight in weights.items() if each in ids) / total if total else 1.0


class Mix:
    """The slices of one block. `typical` gives a slice's typical state, or None.

    With a version field, `stratum` gives a slice's values of the other fields.
    """

    def __init__(
        self,
        shares: Weights,
        typical: Callable[[int], Any],
        stratum: Callable[[int], Hashable] | None = None,
    ) -> None:
        self.shares, self._typical, self._stratum = shares, typical, stratum

    def hold_versions(self, before: Weights, after: Weights) -> Weights:
        """`after`, with each stratum's traffic split among the versions as it was `before`.

        A worse version is a worse model, so its rollout must not pass for a shift in the mix.
        """
        if (stratum := self._stratum) is None:
            return after
        old, new = defaultdict[Hashable, float](float), defaultdict[Hashable, float](float)
        for sums, weights in ((old, before), (new, after)):
            for each, weight in weights.items():
                sums[stratum(each)] += weight
        held = {x: w * new[stratum(x)] / old[stratum(x)] for x, w in before.items() if w}
        return held | {x: weight for x, weight in after.items() if not old[stratum(x)]}

    def effect(
        self, read: Callable[[Any], Any], before: Weights, after: Weights, is_given: bool = False
    ) -> Any:
        """How far `read(state)` moves from one mix to another, or None if that is not known.

        Both are mixes of the same states, so whatever has changed within slices cancels.
        A reference that `is_given` vouches only for its own slices, so others excuse nothing.
        """
        if not (before and after):
            return None
        parts = {each: self._typical(each) for each in (before if is_given else before | after)}
        counts = {each: class_counts(part) for each, part in parts.items() if part is not None}
        # Before labels come, all events are of one class, and only their scores are read.
        rarer = min if any(map(min, counts.values())) else max
        parts = {each: parts[each] for each in counts if rarer(counts[each]) >= MIN_RARER}
        known = min(share_within(before, parts), share_within(after, parts))
        if not known:
            return None
        return known * (read(_blend(parts, after)) - read(_blend(parts, before)))


def _blend(parts: dict[int, Any], weights: Weights) -> Any:
    total, whole = next(iter(parts.values())).empty(), sum(weights.values())
    least = min(part.total_weight for part in parts.values())  # so that no factor is above 1
    for each in sorted(parts.keys() & weights):
        part = parts[each].copy()
        part.scale(weights[each] / whole * least / part.total_weight)
        total.add_state(part)
    return total
