"""Reading what was stored under other slice fields than a model has today."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any

import msgspec

from ..streams.stored import Columns, objects
from .clocks import shown

NOT_RECORDED = "(not recorded)"  # a field's value in the events from before it was a slice field


class FieldChange(msgspec.Struct):
    """The slice fields were `before` until a join's `serial` and an event `time`."""

    before: list[str]
    after: list[str]
    serial: int
    time: int


def regroup_key(before: Sequence[str], after: Sequence[str], key: Any = None) -> Hashable:
    """
    >>> regroup_key(["site", "app"], ["site", "device"], ("uk", "news"))
    ('uk', '(not recorded)')
    """
    known = dict(zip(before, key if len(before) > 1 else [key], strict=False))
    parts = tuple(known.get(field, NOT_RECORDED) for field in after)
    return parts[0] if len(parts) == 1 else parts


def regroup_state(state: Any, template: Any) -> Any:
    """A stored state, which says what fields it has, under those of the template."""
    before, after = state.slice_fields, template.slice_fields
    if before == after:
        return state
    if not after:
        return state.overall()
    if not before:
        return template.with_slice(regroup_key(before, after), state)
    return state.regroup(after, NOT_RECORDED)


def regroup_columns(columns: Columns, serial: int, changes: Sequence[FieldChange]) -> Columns:
    """What a join's predictions from `serial` on carry, with keys of today's fields."""
    before = next((change.before for change in changes if serial < change.serial), None)
    if before is None:
        return columns
    others = {name: column for name, column in columns.items() if name != "key"}
    if not (after := changes[-1].after):
        return others
    keys = columns["key"].tolist() if before else [None] * len(columns["y_score"])
    return others | {"key": objects([*map(cache(partial(regroup_key, before, after)), keys)])}


def note_added_fields(changes: Sequence[FieldChange], start: int | None) -> list[str]:
    """A sentence for each of today's fields that was added after `start`, or at all."""
    added = {
        field: change.time
        for change in changes
        for field in change.after
        if field not in change.before and field in changes[-1].after
    }
    return [
        f"{field!r} has been a slice field only since {shown(time)}. "
        f"Earlier events have the value {NOT_RECORDED} for it."
        for field, time in added.items()
        if start is None or start < time
    ]
