"""One window as rules see it: the whole, each field's values, large pairs of them, and slices."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ..accumulators.difference import overall_snapshot
from ..core.layout import Ints
from ..streams.grouping import runs
from ..streams.matching import SliceArray, as_slice_array
from ..streams.slice_keys import Overflow, field_key, field_rollups
from .mix import Weights, slice_id
from .states import Overall, find_immature

MIN_PAIR_SHARE = 0.025  # of a window's events, from which on a pair of values is watched


class Route(NamedTuple):
    """Distinct states of an array, and the key that each belongs to. A key may have several."""

    array: SliceArray
    keys: list[Any]
    cells: Ints

    @classmethod
    def of(cls, array: SliceArray, cells: list[tuple[Any, int]]) -> Route:
        return cls(array, [key for key, _ in cells], np.array([at for _, at in cells], np.int64))


class Window:
    """`mixes` has the weights of the slices in each wider key. `watched` pairs are always listed.

    Of a provisional state, `immature` has the metrics that each key cannot estimate yet.
    """

    def __init__(self, state: Any, watched: Container[Hashable] = ()) -> None:
        self.total, self.fields = overall_snapshot(state), state.slice_fields
        whole = as_slice_array({Overall: self.total}, self.total)
        self.routes = [Route.of(whole, [*whole.cells.items()])]
        self.mixes: dict[Any, Weights] = {}
        rolled = field_rollups(state)
        self.immature, self.has_overflow = find_immature(state, rolled), False
        if (array := state.slice_array()) is not None and array.cells:
            self.has_overflow = Overflow.KEY in array.cells
            slices = Route.of(array, [*array.cells.items()])
            self.routes += [_route_values(field, x.slice_array()) for field, x in rolled.items()]
            self._add_mixes_and_pairs(slices, watched)
            self.routes.append(slices)

    def _add_mixes_and_pairs(self, slices: Route, watched: Container[Hashable]) -> None:
        array, keys, cells = slices
        ids = np.fromiter(map(slice_id, keys), np.int64, len(keys))
        weights, counts = (
            np.array(x)[cells] for x in (array.parts.weights(), array.parts.counts())
        )
        self.mixes[Overall] = dict(zip(ids.tolist(), weights.tolist(), strict=True))
        pairs = defaultdict[Any, list[Any]](list)  # by fields, since a route has a slice only once
        for fields, key, rows in self._group_slices(keys, counts, watched):
            self.mixes[key] = dict(zip(ids[rows].tolist(), weights[rows].tolist(), strict=True))
            if len(fields) > 1:
                pairs[fields] += [(key, cell) for cell in cells[rows].tolist()]
                if self.immature:
                    self.immature[key] = [m for at in rows for m in self.immature[keys[at]]]
        self.routes += [Route.of(array, each) for each in pairs.values()]

    def _group_slices(
        self, keys: list[Any], counts: Ints, watched: Container[Hashable]
    ) -> Iterator[tuple[tuple[str, ...], Any, Ints]]:
        """For each field's value and each pair to watch: its fields, key and slices' rows."""
        rows = np.flatnonzero([key is not Overflow.KEY for key in keys])
        if len(self.fields) < 2 or not len(rows):
            return
        columns = zip(*map(keys.__getitem__, rows.tolist()), strict=True)
        coded = {x: _number_values(x, each) for x, each in zip(self.fields, columns, strict=True)}
        for field, (names, codes) in coded.items():
            yield from (((field,), names[code], rows[at]) for code, at in runs(codes))
        least = max(math.ceil(MIN_PAIR_SHARE * self.total.count), 1)
        for fields in combinations(coded, 2) if len(coded) > 2 else ():
            first, second = map(coded.__getitem__, fields)
            width = len(second[0])
            found, codes = np.unique(first[1] * width + second[1], return_inverse=True)
            sizes = np.bincount(codes, counts[rows]).tolist()
            for code, (both, size) in enumerate(zip(found.tolist(), sizes, strict=True)):
                key = first[0][both // width], second[0][both % width]
                if size >= least or key in watched:
                    yield fields, key, rows[codes == code]


def _route_values(field: str, array: SliceArray) -> Route:
    cells = array.cells.items()
    return Route.of(array, [(field_key(field, x), at) for x, at in cells if x is not Overflow.KEY])


def _number_values(field: str, values: tuple[Hashable, ...]) -> tuple[list[str], Ints]:
    """The distinct `field_key`s, and each value's place among them."""
    keys = {value: field_key(field, value) for value in dict.fromkeys(values)}
    names = {key: place for place, key in enumerate(dict.fromkeys(keys.values()))}
    places = {value: names[key] for value, key in keys.items()}
    return [*names], np.fromiter(map(places.__getitem__, values), np.int64, len(values))
