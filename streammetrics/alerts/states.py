"""What rules need to know of a state, whichever kind it is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..accumulators.binary import BinaryMetrics
from ..accumulators.binary_spreads import effective_classes
from ..accumulators.comparison import Comparison
from ..accumulators.difference import inside, whole
from ..accumulators.histogram import ScoreHistogram
from ..accumulators.ranking import RankingMetrics
from ..core.errors import StreamMetricsError
from ..streams.slice_keys import key_name
from ..streams.sliced import Sliced
from .alert import Place
from .rules import Change, Detector, Limit, Rule, RuleError, ScoreDrift

EVENTS_TO_A_POSITIVE = 5  # where there are no two classes, this many events count as one
MAX_KEY_TEXT = 100


class Overall:
    """Stands for all the events together, where slices have their keys."""


def parts(state: Any) -> dict[Any, Any]:
    """The plain state of all the events, under `Overall`, and that of each slice."""
    found: dict[Any, Any] = {Overall: whole(state)}
    state = getattr(state, "sink", state)
    while not isinstance(state, Sliced) and (inner := inside(state)) is not None:
        state = inner
    if isinstance(state, Sliced):
        is_nested = "template" in state.settings["template"].settings
        found.update((key, whole(part) if is_nested else part) for key, part in state.items())
    return found


def place_of(key: Any) -> Place:
    if key is Overall:
        return Place()
    name = key_name(key)[:MAX_KEY_TEXT]
    is_marker = key is None or key is Sliced.OVERFLOW
    return Place(False, key, f"in slice {name if is_marker else repr(name)}")


def classes(state: Any) -> tuple[float, float]:
    """The effective negatives and positives. The rarer decide how much a state can tell."""
    if isinstance(state, Comparison):
        state = state._a
    elif isinstance(state, ScoreHistogram) and not state.unlabelled:
        state = state._labelled
    if isinstance(state, BinaryMetrics):
        return effective_classes(state)
    share = state.count / EVENTS_TO_A_POSITIVE
    return share, share


def check_applicable(rules: Iterable[Rule], state: Any) -> None:
    """`state` is a plain one."""
    for rule in rules:
        if isinstance(rule, ScoreDrift) and not isinstance(state, RankingMetrics):
            raise RuleError(f"A {type(state).__name__} has no single distribution of scores.")
        if isinstance(rule, Limit | Change | Detector):
            try:
                state.empty().figures([rule.figure])
            except StreamMetricsError as error:
                raise RuleError(f"In the rule {rule.title!r}: " + error.message) from None
