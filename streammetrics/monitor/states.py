"""States as the store holds them, read back whole or one slice at a time, at today's threshold.

They come with the slice fields of the `template`. A class of the user's own comes from that too.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

import streammetrics as sm

from ..core import codec
from ..core.errors import StateError
from ..core.inputs import KEY
from .config import Model
from .slice_choice import SliceChoice
from .slice_fields import regroup_state

_MIN_COMPRESSED = 1 << 20  # bytes
_ZSTD, _ZSTD_MAGIC = pa.Codec("zstd", 1), b"\x28\xb5\x2f\xfd"


def fit_window(state: Any, model: Model) -> None:
    """Give a window, or a roll-up of several, the model's budgets of bins."""
    state.budget_bins(model.window_bins)
    if KEY in state.inputs:
        state.budget_part_bins(model.slice_bins)


def compress_state(data: bytes) -> bytes:
    """A large state has many sparse slices, which shrink by a third or more."""
    return _ZSTD.compress(data, asbytes=True) if len(data) >= _MIN_COMPRESSED else data


def decompress_state(data: bytes) -> bytes:
    if data.startswith(_ZSTD_MAGIC):
        return pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()
    return data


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


def read_slice(data: bytes, template: Any, choice: SliceChoice) -> tuple[list[Any], bool]:
    """The plain states of the chosen events, and whether they may lack some.

    A sender's key 7 and an event's "7" are two slices with one name.
    """
    if choice.where:
        found = read_state(data, template).where(dict(choice.where))
        return [found.overall()], found.is_partial
    leaf = template.leaf()
    settings, fields = codec.decode_fields(data, _kinds(leaf))
    if tuple(settings.get("by") or ()) != template.slice_fields:
        settings, fields = codec.decode_fields(read_state(data, template).to_bytes(), _kinds(leaf))
    slices, is_partial = sm.Sliced(**settings).restore_slices(fields, choice.name)
    return [_retune(state, leaf) for state in slices], is_partial


def read_sent(data: bytes, leaf: Any) -> Any:
    return codec.decode(data, _kinds(leaf))


def add_up(template: Any, states: Iterable[Any]) -> Any:
    """Stored states added up. They were checked on their way in, and `max_slices` may differ."""
    total = template.empty()
    for state in states:
        total.add_state(state)
    return total
