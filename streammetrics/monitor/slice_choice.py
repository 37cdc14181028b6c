"""Which of a model's events a query asks for: one slice by name, or any values of its fields."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..core.errors import StreamMetricsError
from ..io.columns.keys import ABSENT
from ..io.columns.values import spelling
from ..streams.slice_keys import Overflow, check_fields, field_key, field_values, key_name
from .errors import UnknownNameError


class SliceChoice(NamedTuple):
    """`where` has fields and their values as text. If it is empty, `name` is that of a slice."""

    name: str
    where: tuple[tuple[str, str], ...] = ()


def choose_slice(fields: Sequence[str], asked: Any) -> SliceChoice | None:
    """`asked` is a slice's name or key, a `field_key`, a mapping of fields to values, or None."""
    if asked is None or asked == {}:
        return None
    if isinstance(asked, Mapping):
        _require_fields(asked, fields)
        where = {field: _spell(asked[field]) for field in fields if field in asked}
        names = [field_key(field, value) for field, value in where.items()]
        name = key_name(tuple(where.values())) if len(where) == len(fields) else ", ".join(names)
        return SliceChoice(name, tuple(where.items()))
    _require_fields((), fields)
    name = key_name(tuple(asked) if type(asked) is list else asked)
    is_whole = isinstance(asked, tuple | list) and len(asked) == len(fields)
    if len(fields) > 1 and not is_whole and (values := _read_conditions(fields, name)):
        return choose_slice(fields, values)
    if name != str(Overflow.KEY) and name.count(" / ") < len(fields) - 1:
        alone = ", ".join(field_key(field, "VALUE") for field in fields)
        raise UnknownNameError(
            f"No slice can be named {name[:80]!r}. A name has a value for each of "
            f"{key_name(tuple(fields))!r}, in that form, or is one of: {alone}, {Overflow.KEY}."
        )
    return SliceChoice(name)


def select_events(state: Any, choice: SliceChoice, is_sliced: bool) -> Any:
    """The chosen events of a `Sliced`: with their slices, or as a plain state."""
    if choice.where:
        found = state.where(dict(choice.where))
        return found if is_sliced else found.overall()
    found = state.overall().empty()
    for key in state:
        if key_name(key) == choice.name:
            found.add_state(state[key])
    return found


def _spell(value: Any) -> str:
    """As events' own values are read, so that what was sent as 7.0 is found as that."""
    text = spelling(key_name(value))
    return key_name(None if text in ABSENT else text)


def _read_conditions(fields: Sequence[str], name: str) -> dict[str, str]:
    """Of one `field_key`, or several as alerts and reports join them. A value may hold " / "."""
    if not field_values(fields, name):
        return {}
    parts = re.split(f"(?: / |, )(?=(?:{'|'.join(map(re.escape, fields))})=)", name)
    values = {field: x for part in parts for field, x in field_values(fields, part).items()}
    if len(values) < len(parts):
        raise UnknownNameError(f"No slice can be named {name[:80]!r}: it has a field twice.")
    return values


def choose_fields(
    fields: Sequence[str], by: str | Sequence[str], choice: SliceChoice | None
) -> tuple[str, ...]:
    """The fields whose slices a report of these events is to list, or none for the model's own."""
    asked = (by,) if isinstance(by, str) else tuple(dict.fromkeys(by))
    if asked:
        _require_fields(asked, fields)
        if choice and not choice.where:
            raise StreamMetricsError("One slice has no slices to list: give by with where.")
    return asked


def _require_fields(names: Iterable[str], fields: Sequence[str]) -> None:
    if not fields:
        raise UnknownNameError("This model has no slices. Name their fields with `by`.")
    try:
        check_fields(names, fields)
    except StreamMetricsError as error:
        raise UnknownNameError(error.message) from None
