"""States as the store holds them, read back whole or one slice at a time, at today's threshold.

They come with the slice fields of the `template`. A class of the user's own comes from that too.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import streammetrics as sm

from ..core import codec
from ..core.errors import StateError
from ..core.inputs import KEY
from ..streams.slice_keys import key_name
from .config import Model
from .slice_fields import regroup_state


def fit_window(state: Any, model: Model) -> None:
    """Give a window, or a roll-up of several, the model's budgets of bins."""
    state.budget_bins(model.window_bins)
    if KEY in state.inputs:
        state.budget_part_bins(model.slice_bins)


def _retune(state: Any, leaf: Any) -> Any:
    threshold = leaf.settings.get("threshold")
    is_same = state.leaf().settings.get("threshold") == threshold
    return state if is_same else state.with_threshold(threshold)


def _kinds(leaf: Any) -> codec.FindKind:
    """Kinds that the model cannot take are refused before they are built."""
    kinds = {kind.__name__: kind for kind in (sm.Windowed, sm.Sliced, type(leaf))}

    def find_kind(name: str) -> Any:
        if name not in kinds:
            raise StateError(f"The state holds a {name[:80]}; this model takes {', '.join(kinds)}.")
        return kinds[name]

    return find_kind


def read_state(data: bytes, template: Any) -> Any:
    leaf = template.leaf()
    return regroup_state(_retune(sm.from_bytes(data, [type(leaf)]), leaf), template)


def read_slice(data: bytes, template: Any, name: str) -> list[Any]:
    """The slices that people know by this name. A sender's key 7 and an event's "7" share one."""
    leaf = template.leaf()
    settings, fields = codec.decode_fields(data, _kinds(leaf))
    if tuple(settings.get("by") or ()) != template.slice_fields:
        state = read_state(data, template)
        return [state[key] for key in state if key_name(key) == name]
    slices = sm.Sliced(**settings).restore_slices(fields, lambda key: key_name(key) == name)
    return [_retune(state, leaf) for state in slices]


def read_sent(data: bytes, leaf: Any) -> Any:
    return codec.decode(data, _kinds(leaf))


def add_up(template: Any, states: Iterable[Any]) -> Any:
    """Stored states added up. They were checked on their way in, and `max_slices` may differ."""
    total = template.empty()
    for state in states:
        total.add_state(state)
    return total
