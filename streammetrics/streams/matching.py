"""Two sets of slices brought to one traffic mix, so that the mix cannot move any metric."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.layout import Ints
from .kernel_array import new_array
from .state_array import StateArray


class Pair(NamedTuple):
    """Plain states of the same slices."""

    before: Any
    after: Any


class SliceArray(NamedTuple):
    """A snapshot of plain slices, which add up to `total`, with no Python object for each."""

    cells: Mapping[Hashable, int]
    parts: StateArray
    total: Any


def as_slice_array(states: Mapping[Hashable, Any], total: Any) -> SliceArray:
    """Of plain snapshots, which it may keep."""
    parts = new_array(total)
    parts.fill(dict(enumerate((total.empty(), *states.values()))))
    return SliceArray({key: cell for cell, key in enumerate(states, 1)}, parts, total)


class _Side:
    def __init__(self, array: SliceArray, places: Mapping[Hashable, int], size: int) -> None:
        self._array = array
        self._cells = np.array([array.cells[key] for key in places], np.int64)
        self._places = np.array([*places.values()], np.int64)
        self.counts, self.weights = (
            np.bincount(self._places, np.array(each)[self._cells], size)
            for each in (array.parts.counts(), array.parts.weights())
        )

    def blend(self, is_chosen: np.ndarray, factors: np.ndarray, bins: int) -> Any:
        rows = is_chosen[self._places]
        _, parts, total = self._array
        return parts.blend(self._cells[rows], factors[self._places[rows]], total, bins)


class Matching:
    """Each side's slices, sorted into strata that get the same weight on both sides.

    A side is its slices, and the stratum of each that counts. The weight is Mantel and Haenszel's:
    a stratum that one side lacks gets none. Counts of events stay as they are.
    """

    def __init__(self, *sides: tuple[SliceArray, Mapping[Hashable, Hashable]]) -> None:
        self.strata = list(dict.fromkeys(each for _, own in sides for each in own.values()))
        places = {stratum: place for place, stratum in enumerate(self.strata)}
        self._sides = [
            _Side(array, {key: places[each] for key, each in own.items()}, len(places))
            for array, own in sides
        ]
        self.counts = np.array([side.counts for side in self._sides])  # by side and stratum
        weights = np.array([side.weights for side in self._sides])
        self.shared: Ints = np.flatnonzero(weights.all(axis=0))
        both = weights.sum(axis=0)
        self._factors = weights[::-1] / np.where(both, both, 1.0)

    def add_strata(self, places: Iterable[int], bins: int) -> Pair:
        """Each side's sum of the strata at these places in `strata`."""
        is_chosen = np.zeros(len(self.strata), bool)
        is_chosen[[*places]] = True
        sides = zip(self._sides, self._factors, strict=True)
        return Pair(*(side.blend(is_chosen, factors, bins) for side, factors in sides))
