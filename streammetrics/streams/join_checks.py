"""What a join refuses: settings, batches that it has no room or no place for, and damaged rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.checks import first
from ..core.columns import as_numbers
from ..core.errors import InputError, Setting, StreamMetricsError
from .join_rules import PENDING, UNOBSERVABLE, Ledger, Marks
from .stored import Columns
from .times import duration


class JoinFullError(StreamMetricsError):
    """A batch that would take a join past `max_pending`. None of it was taken."""


def check_on_timeout(on_timeout: str) -> str:
    if on_timeout not in ("negative", "unknown"):
        raise StreamMetricsError(
            Setting("on_timeout") + f" is {on_timeout!r}; it must be 'negative' (no label "
            "means no click) or 'unknown' (a prediction with no label is left out)."
        )
    return on_timeout


def check_max_pending(max_pending: Any, limit: int) -> int:
    if not isinstance(max_pending, int | np.integer) or not 1 <= max_pending <= limit:
        raise StreamMetricsError(
            Setting("max_pending") + f" is {max_pending!r}, not a whole number from 1 to {limit:,}."
        )
    return int(max_pending)


def check_timeout(timeout: Any) -> int:
    if not (length := duration(timeout, Setting("timeout"))):
        raise StreamMetricsError(
            Setting("timeout") + " is 0; it must be the longest that a label may take."
        )
    return length


def check_room(what: str, held: int, to_come: int, max_pending: int) -> None:
    if held + to_come > max_pending:
        raise JoinFullError(
            f"The join holds {held:,} {what}, and {to_come:,} more would pass "
            + Setting("max_pending")
            + f" ({max_pending:,}), so none were taken. Let the other feed catch up, call "
            "advance, shorten the timeout, or raise " + Setting("max_pending") + "."
        )


def check_layout(columns: Columns, earlier: list[str]) -> list[str]:
    """What these predictions carry, if it is what any earlier ones did."""
    layout = [
        name + "".join(f" of {width} columns" for width in column.shape[1:])
        for name, column in sorted(columns.items())
        if name != "sample_weight"
    ]
    if earlier and layout != earlier:
        raise StreamMetricsError(
            f"These predictions have {', '.join(layout)}, but earlier ones had "
            f"{', '.join(earlier)}."
        )
    return layout


def check_observable(observable: Any, size: int) -> np.ndarray:
    """Returns the stage at which each prediction starts."""
    if observable is None:
        return np.full(size, PENDING, np.uint8)
    flags = as_numbers(observable, "observable")
    if (position := first((flags != 0) & (flags != 1))) is not None:
        raise InputError("observable", float(flags[position]), "not true or false", position)
    return np.where(flags, PENDING, UNOBSERVABLE).astype(np.uint8)


def check_restored(
    ledger: Ledger, pending: Marks, remembered: int, parked: np.ndarray, first_labels: list[Any]
) -> None:
    """Saved rows must agree with the checkpoint, whose labels must start with `first_labels`."""
    held = [ledger.counts[name] for name in ("pending", "remembered", "waiting_labels")]
    labels = np.concatenate((pending.label, parked))
    is_valid = held == [len(pending.time), remembered, len(parked)]
    is_valid = is_valid and ledger.labels[: len(first_labels)] == first_labels
    if not is_valid or (parked < 0).any() or (labels >= len(ledger.labels)).any():
        raise ValueError("the join's rows do not match its counts or its labels")
