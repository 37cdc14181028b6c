"""States as the store holds them, read back whole or one slice at a time, at today's threshold."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

import streammetrics as sm

from ..core import codec
from ..core.errors import StateError
from ..streams.slice_keys import key_name
from ..streams.sliced import Sliced


class _SavedSlices:
    """A `Sliced` whose cells are still packed."""

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self.settings, self.fields = saved
        self.template = self.settings["template"]

    def _restore(self, fields: dict[str, Any]) -> None:
        """The codec knows a state by this method."""

    def cell(self, number: int) -> Any:
        cells, state = self.fields["cells"], self.template.empty()
        state.limit_bins(self.fields["part_bins"])
        if type(state) is sm.BinaryMetrics:
            start = int(cells[1][:number].sum())
            events = cells[0][start : start + int(cells[1][number])]
            state._restore(self.fields["total"] | {"events": events})
        else:
            state._restore(cells[number])
        return state

    def whole(self, threshold: float | None) -> Sliced:
        settings, fields = self.settings, self.fields
        if self.template.settings.get("threshold") != threshold:
            total = self.template.empty()
            total._restore(fields["total"])
            total = total.with_threshold(threshold)
            cells = (self.cell(number) for number in range(len(fields["keys"]) + 1))
            packed = [cell.with_threshold(threshold)._dump()["events"] for cell in cells]
            settings = settings | {"template": total}
            lengths = np.array([*map(len, packed)])
            fields = fields | {"total": total._dump(), "cells": [b"".join(packed), lengths]}
        sliced = Sliced(**settings)
        sliced._restore(fields)
        return sliced


def _decoded(data: bytes) -> Any:
    return codec.decode(data, lambda name: _SavedSlices if name == "Sliced" else getattr(sm, name))


def _retuned(state: Any, threshold: float | None) -> Any:
    is_same = state.settings.get("threshold") == threshold
    return state if is_same else state.with_threshold(threshold)


def read_state(data: bytes, threshold: float | None) -> Any:
    state = _decoded(data)
    return state.whole(threshold) if isinstance(state, _SavedSlices) else _retuned(state, threshold)


def read_slice(data: bytes, threshold: float | None, name: str) -> list[Any]:
    """The slices that people know by this name. A sender's key 7 and an event's "7" share one."""
    saved = _decoded(data)
    keys = enumerate([Sliced.OVERFLOW, *saved.fields["keys"]])
    return [_retuned(saved.cell(cell), threshold) for cell, key in keys if key_name(key) == name]


def read_sent(data: bytes, plain: Any) -> Any:
    """A sender's state. Kinds that the model cannot take are refused before they are built."""
    kinds = {kind.__name__: kind for kind in (sm.Windowed, Sliced, type(plain))}

    def find_kind(name: str) -> Any:
        if name not in kinds:
            raise StateError(f"The state holds a {name[:80]}; this model takes {', '.join(kinds)}.")
        return kinds[name]

    return codec.decode(data, find_kind)


def summed(template: Any, states: Iterable[Any]) -> Any:
    """Stored states added up. They were checked on their way in, and `max_slices` may differ."""
    total = template.empty()
    for state in states:
        total._merge(state)
    return total
