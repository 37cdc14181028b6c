"""`Alert`: a rule that fired or resolved, with the sentence that says so."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from ..core.report import jsonable
from ..streams.times import SECOND, format_duration


@dataclass(frozen=True)
class Alert:
    """A rule that fired or resolved, which prints as its one-sentence `message`.

    `key` is the slice's, unless the alert is `overall`. `value` was seen where `expected` was the
    baseline or the limit. `time` is the start of the window that changed its status, and `since`
    that of the one in which the alert fired. `rule`, `overall`, `key` and `since` identify it.
    """

    status: Literal["firing", "resolved"]
    rule: str
    figure: str
    overall: bool
    key: Any
    value: float
    expected: float
    events: int
    message: str
    time: datetime | None = None
    since: datetime | None = None

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, Any]:
        """The fields, in JSON's types."""
        return jsonable(vars(self))


class Transition(NamedTuple):
    """What a rule found. `words` has `{where}` in place of the slice."""

    is_firing: bool
    figure: str
    value: float
    expected: float
    events: float
    words: str
    windows: float = 0

    def alert(self, rule: str, place: Place, *times: datetime | None) -> Alert:
        words = self.words.replace("{where}", place.words)
        events, windows = round(self.events), round(self.windows)
        basis = f", on {events:,} events" if self.figure not in ("count", "label_lag") else ""
        if windows > 1:
            basis += f" in {windows:,} windows"
        return Alert(
            "firing" if self.is_firing else "resolved",
            *(rule, self.figure, place.overall, place.key, self.value, self.expected, events),
            f"{words}{basis}.",
            *times,
        )


class Place(NamedTuple):
    overall: bool = True
    key: Any = None
    words: str = "overall"


def format_apart(*values: float) -> list[str]:
    """In as few digits as tell them apart, and at least three."""
    for digits in range(3, 10):
        texts = [f"{value:#.{digits}g}".rstrip(".") for value in values]
        if len(set(texts)) == len(set(values)):
            break
    named = {"inf": "infinity", "nan": "undefined"}
    return [named.get(text, text) for text in texts]


def describe_change(title: str, value: float, expected: float, is_firing: bool) -> str:
    now, before = format_apart(value, expected)
    if not is_firing:
        return f"{title} {{where}} is back at {now}, against a usual {before}"
    return f"{title} {{where}} {'fell' if value < expected else 'rose'} from {before} to {now}"


def describe_mix(title: str, value: float, expected: float) -> str:
    now, before = format_apart(value, expected)
    return f"{title} {{where}} is {now} against a usual {before}, which the traffic mix explains"


def describe_chance(title: str, value: float, peers: float, is_firing: bool) -> str:
    now, usual = format_apart(value, peers)
    state = "near chance or worse" if is_firing else "clear of chance"
    return f"{title} {{where}} is {now}, {state}, against {usual} in a typical slice"


def describe_limit(title: str, value: float, limit: float, is_firing: bool) -> str:
    now = format_apart(value, limit)[0]
    if math.isnan(value):
        return f"{title} {{where}} is undefined, so it does not meet its limit of {limit:g}"
    if not is_firing:
        return f"{title} {{where}} is back at {now}, within its limit of {limit:g}"
    side = "below" if value < limit else "above"
    return f"{title} {{where}} is {now}, {side} its limit of {limit:g}"


def describe_drift(psi: float, limit: float, is_firing: bool) -> str:
    verb, side = ("have drifted", "above") if is_firing else ("are back to usual", "within")
    shown = format_apart(psi, limit)[0] if f"{psi:.2g}" == f"{limit:g}" else f"{psi:.2g}"
    return f"Scores {{where}} {verb}: their PSI is {shown}, {side} the limit of {limit:g}"


def describe_volume(count: int, expected: int, is_firing: bool) -> str:
    if not is_firing:
        return f"Volume {{where}} is as expected again: {count:,} events against {expected:,}"
    share = 1 - count / expected
    return f"Volume {{where}} fell by {share:.0%}, from {expected:,} events to {count:,}"


def describe_skipped(share: float, limit: float, is_firing: bool) -> str:
    side = "above" if is_firing else "back within"
    return (
        f"{100 * share:.3g}% of events {{where}} were skipped for a missing value, "
        f"{side} the limit of {100 * limit:g}%"
    )


def describe_stall(lag: float, pending: int, is_firing: bool) -> str:
    behind = format_duration(round(lag if lag < 120 else lag - lag % 60) * SECOND)
    if not is_firing:
        return f"The label feed is moving again, {behind} behind the predictions"
    return (
        f"The label feed has stalled {behind} behind the predictions, and {pending:,} are waiting"
    )
