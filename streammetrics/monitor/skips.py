"""Which events a state skips for a missing value, and what their producer can do about it."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns import factorize
from ..core.layout import Ints
from ..io.columns import names
from ..io.job import Role

MAX_FIELDS = 10  # that a reason lists


def missing_rows(column: Any) -> Ints:
    """The rows of a cleaned column that lack a value, or one of a row of values."""
    if isinstance(column, pa.Array):
        if not (column.null_count or pa.types.is_floating(column.type)):
            return np.empty(0, np.int64)
        return np.flatnonzero(column.is_null(nan_is_null=True))
    if column.dtype == object:
        return np.flatnonzero(factorize(column, "value")[0] < 0)
    is_missing = column != column  # NaN and NaT
    return np.flatnonzero(is_missing.any(axis=1) if column.ndim > 1 else is_missing)


def explain_skip(
    role: Role, field: str, count: int, present: Sequence[str], read: Mapping[str, str]
) -> str:
    """`present` are the fields of one of the `count` events that have no value for `field`.

    >>> print(explain_skip(Role("score", None), "score", 1, ["scroe", "label"], {"y": "label"}))
    1 event has no field 'score', but has 'scroe'. Send it as 'score'. To read 'scroe' instead,
    set `score` to it, and start the model afresh with DELETE /api/models/NAME.
    """
    events, has = ("1 event", "has") if count == 1 else (f"{count:,} events", "have")
    if field in present:
        remedy = "If labels come later, set `join`." if role.setting == "label" else ""
        return f"{events} {has} no value in {field!r}. Check what fills it. {remedy}".rstrip()
    unread = [name[:60] for name in present if name not in read.values()]
    alike = [name for name in unread if names.has_column([name], None, role.obvious)]
    if not (alike := alike or difflib.get_close_matches(field, unread, 1)):
        others = ", ".join(map(repr, unread[:MAX_FIELDS]))
        listed = f" The fields that are not read are {others}." if unread else ""
        return f"{events} {has} no field {field!r}.{listed} Send the {role.setting} as {field!r}."
    return (
        f"{events} {has} no field {field!r}, but {has} {alike[0]!r}. Send it as {field!r}. To read "
        f"{alike[0]!r} instead, set `{role.setting}` to it, and start the model afresh with "
        "DELETE /api/models/NAME."
    )
